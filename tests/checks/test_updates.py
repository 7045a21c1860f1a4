"""What an optimizer's step did to the weights is measured, and its silent bugs are named."""

import copy
import json

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from fairseq_graphlog import load, record
from fairseq_graphlog._cli import main
from fairseq_graphlog._probes import summaries
from fairseq_graphlog._probes.updates import tracker
from tests.support.events import drawn
from tests.support.models import net, place_of, written
from tests.support.silent_bugs import Step, chain, each_of, labels, lin, rows

needs_cpu_scaler = pytest.mark.skipif(not hasattr(torch.amp, "GradScaler"), reason="no CPU scaler")


@pytest.fixture(autouse=True, params=["at once", pytest.param("deferred", marks=pytest.mark.full)])
def summarised(request, monkeypatch):
    if request.param == "deferred":  # the way of a GPU, on a CPU
        monkeypatch.setattr(summaries, "is_immediate", lambda tensor: False)


def classifier(dtype=torch.float32):
    return chain(body=lin(), act=nn.Tanh(), head=lin()).to(dtype)


def error(model):
    x = rows().to(next(model.parameters()).dtype)
    return F.cross_entropy(model(x).float(), labels())


def sgd(model, lr=0.1, **options):
    return torch.optim.SGD(model.parameters(), lr=lr, **options)


def descend(optimizer, loss):
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()  # here


def loop(model, update, updates=4):
    return Step(model, lambda: [update(number) for number in range(updates)])


def training(model, optimizer, updates=4, rate=None):
    def update(number):
        if rate is not None:
            optimizer.param_groups[0]["lr"] = rate(number)
        descend(optimizer, error(model))

    return loop(model, update, updates)


def graph_of(step):
    with record(step.model) as recording:
        step.run()
    return recording.graph


def true_ratio(before, after):
    old, new = (
        torch.cat([p.detach().double().flatten() for p in m.parameters()]) for m in (before, after)
    )
    return ((new - old).norm() / old.norm()).item()


class MasterWeights:
    """Trains a model through float32 copies."""

    def __init__(self, model, lr=1e-3):
        self.model = model
        self.copies = [
            each.detach().float().clone().requires_grad_() for each in model.parameters()
        ]
        self.optimizer = torch.optim.Adam(self.copies, lr=lr)

    def update(self, clears=True, copies_back=True):
        (self.model if clears else self.optimizer).zero_grad()
        error(self.model).backward()
        for master, weight in zip(self.copies, self.model.parameters()):
            master.grad = weight.grad.float()
        self.optimizer.step()
        for master, weight in zip(self.copies, self.model.parameters() if copies_back else ()):
            weight.data.copy_(master.data)


# update_ratio


@each_of(
    "make",
    {
        "sgd": sgd,
        "adam": lambda model: torch.optim.AdamW(model.parameters(), lr=1e-3),
        "foreach": lambda model: torch.optim.Adam(model.parameters(), foreach=True),
    },
)
def test_the_ratio_of_small_weights_is_exact(make):
    model = classifier()
    before = copy.deepcopy(model)
    modules = graph_of(training(model, make(model), 1)).modules
    for name in ("", "body", "head"):
        expected = true_ratio(before.get_submodule(name), model.get_submodule(name))
        assert modules[name].update_ratio == pytest.approx(expected, rel=1e-4)
    assert modules["act"].update_ratio is None


def test_that_of_large_and_strided_weights_is_close():
    convolution = nn.Conv2d(64, 128, 3).to(memory_format=torch.channels_last)
    model = net(
        lambda self, x: self.wide(self.conv(self.embed(x).permute(0, 3, 1, 2)).mean((2, 3))),
        embed=nn.Embedding(8192, 64), conv=convolution, wide=nn.Linear(128, 1024),
    )  # fmt: skip
    before, optimizer = copy.deepcopy(model), torch.optim.Adam(model.parameters())
    with record(model) as recording:
        descend(optimizer, model(torch.randint(8192, (8, 8, 8))).square().mean())
    for name in ("embed", "conv", "wide"):
        expected = true_ratio(before.get_submodule(name), model.get_submodule(name))
        assert recording.graph.modules[name].update_ratio == pytest.approx(expected, rel=0.1)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_the_ratio_on_a_gpu():
    model = classifier().cuda()
    before, optimizer = copy.deepcopy(model), torch.optim.Adam(model.parameters())
    with record(model) as recording:
        descend(optimizer, model(rows().cuda()).square().mean())
    assert recording.graph.modules[""].update_ratio == pytest.approx(
        true_ratio(before, model), 1e-4
    )


def test_a_loop_gives_its_last_update_and_each_optimizer_its_own():
    model = classifier()
    first, second = sgd(model.body), sgd(model.head, 0.01)
    with record(model) as recording:
        for _ in range(3):
            before = copy.deepcopy(model)
            descend(first, error(model))
            descend(second, error(model))
    for name in ("body", "head"):
        expected = true_ratio(before.get_submodule(name), model.get_submodule(name))
        assert recording.graph.modules[name].update_ratio == pytest.approx(expected, rel=1e-4)


def test_master_weights_and_an_update_by_hand_are_seen():
    def by_hand(model):
        error(model).backward()
        for weight in model.parameters():
            weight.data -= 0.1 * weight.grad

    for update in (by_hand, lambda model: MasterWeights(model).update()):
        model = classifier(torch.bfloat16)
        before = copy.deepcopy(model)
        graph = graph_of(Step(model, lambda: update(model)))  # noqa: B023
        assert graph.modules[""].update_ratio == pytest.approx(true_ratio(before, model), rel=1e-4)
        assert graph.findings == ()


def test_no_update_is_none_and_a_frozen_layer_is_zero():
    model = classifier()
    assert graph_of(Step(model, lambda: error(model).backward())).modules[""].update_ratio is None
    model.body.requires_grad_(False)
    assert graph_of(training(model, sgd(model.head), 1)).modules["body"].update_ratio == 0


def test_empty_and_lazy_weights_hide_nothing():
    model = classifier()
    model.head.empty = nn.Parameter(torch.empty(0, 4))
    model.act.idle = nn.LazyLinear(4)
    graph = graph_of(training(model, sgd(model, 0)))
    assert graph.modules["head"].update_ratio == 0
    assert "no update" in [each.kind for each in graph.findings]


def test_a_weight_that_the_forward_pass_initialises_is_no_large_update():
    def forward(self, x):
        for each in self.parameters():
            each.data.normal_(0, 0.3)
        return self.head(self.body(x))

    model = net(forward, body=lin(), head=lin())
    graph = graph_of(training(model, sgd(model), 2))
    assert graph.findings == ()
    assert graph.modules[""].update_ratio < 0.1


def test_the_ratio_reaches_the_file_the_table_the_json_and_the_cards(tmp_path, capsys):
    model = classifier()
    graph = graph_of(training(model, sgd(model), 1))
    folder = written(graph, tmp_path)
    ratio = graph.modules["head"].update_ratio
    assert load(folder).modules["head"].update_ratio == ratio
    assert f"{ratio:.3g}" in graph.summary()
    main(["show", str(folder), "--format", "json"])
    assert json.loads(capsys.readouterr().out)["modules"][-1]["update_ratio"] == ratio
    assert "update_ratio" in drawn(graph).nodes["head/weight"].attr


def test_a_fault_of_the_watch_costs_only_the_update(monkeypatch, caplog):
    monkeypatch.setattr(tracker, "describe_optimizer", lambda *_: 1 / 0)
    model = classifier()
    graph = graph_of(training(model, sgd(model)))
    assert graph.modules[""].update_ratio is None
    assert graph.modules[""].gradient_rms > 0
    assert "The update could not be watched." in graph.summary()
    assert caplog.text.count("ZeroDivisionError") == 1


# stale gradient


@pytest.mark.parametrize("cleared", ["", "body"])
@pytest.mark.parametrize("micro_batches", [1, 2])
def test_zero_grad_is_missing(cleared, micro_batches):
    model = classifier()
    optimizer = torch.optim.Adam(model.parameters())

    def update(_):
        if cleared:
            model.body.zero_grad()
        for _ in range(micro_batches):
            error(model).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        optimizer.step()  # here

    finding = loop(model, update, 2).only("stale gradient")
    assert finding.module == ("head" if cleared else "")
    assert len(finding.affected) == (2 if cleared else 4)
    assert "zero_grad" in finding.message
    assert place_of(test_zero_grad_is_missing) in finding.message


def test_only_the_master_weights_are_cleared():
    masters = MasterWeights(classifier(torch.bfloat16))
    finding = loop(masters.model, lambda _: masters.update(clears=False)).only("stale gradient")
    assert "master weights" in finding.message


def test_a_sparse_gradient_is_never_cleared():
    model = chain(embed=nn.Embedding(50, 16, sparse=True))
    optimizer = sgd(model)

    def update(_):
        model(labels()).square().mean().backward()
        optimizer.step()

    assert loop(model, update).only("stale gradient").affected == ("embed.weight",)


@each_of(
    "clear",
    {
        "to none": lambda p: setattr(p, "grad", None),
        "in place": lambda p: p.grad.zero_(),
        "through data": lambda p: p.grad.data.zero_(),
        "replaced": lambda p: setattr(p, "grad", torch.zeros_like(p)),
        "decayed on purpose": lambda p: p.grad.mul_(0.5),
    },
)
def test_any_way_of_clearing_will_do(clear):
    model = classifier()
    optimizer = sgd(model)

    def update(number):
        error(model).backward()
        if number % 2:
            optimizer.step()
            for weight in model.parameters():
                clear(weight)

    assert loop(model, update, 6).findings() == ()


@pytest.mark.parametrize("set_to_none", [False, True])
def test_a_critic_gathers_gradients_that_are_cleared_later(set_to_none):
    model = chain(generator=lin(), critic=lin(16, 1))
    ours, theirs = sgd(model.generator), sgd(model.critic)

    def update(_):
        theirs.zero_grad(set_to_none=set_to_none)
        fake = model.critic(model.generator(rows()).detach()).mean()
        (fake - model.critic(rows()).square().mean()).backward()
        theirs.step()
        descend(ours, -model(rows()).mean())

    assert loop(model, update).findings() == ()


def test_gradients_that_are_copied_in_are_fresh():
    model = classifier()
    optimizer = sgd(model)
    error(model).backward()

    def update(_):
        weights = list(model.parameters())
        for weight, gradient in zip(weights, torch.autograd.grad(error(model), weights)):
            weight.grad.copy_(gradient)
        optimizer.step()

    graph = graph_of(loop(model, update))
    assert graph.findings == ()
    assert graph.modules[""].update_ratio > 0


# no update


@each_of(
    "rate",
    {
        "zero": lambda n: 0.0,
        "divided twice": lambda n: 5e-12 * (n + 1),
        "decayed to nothing": lambda n: 1e-30 * 0.9**n,
        "a constant": lambda n: 1e-9,
    },
)
def test_the_rate_is_next_to_zero(rate):
    model = classifier()
    finding = training(model, torch.optim.Adam(model.parameters()), rate=rate).only("no update")
    assert f"the learning rate is {rate(3):.2g}" in finding.message
    assert place_of(descend) in finding.message


@each_of(
    "rate",
    {
        "warm-up": lambda n: 5e-5 * n / 10_000,
        "slow warm-up": lambda n: 1e-6 * n / 50_000,
        "end of a cosine": lambda n: 2.5e-12 * (3 - n) ** 2,
    },
)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_schedule_may_pass_through_zero(rate, dtype):
    model = classifier(dtype)
    assert training(model, torch.optim.Adam(model.parameters()), rate=rate).findings() == ()


def test_one_update_at_rate_zero_may_begin_a_warm_up():
    model = classifier()
    assert "warm-up" in training(model, sgd(model, 0), 1).only("no update", "info").message


def test_a_part_may_be_held_at_rate_zero():
    model = classifier()
    groups = [{"params": model.body.parameters(), "lr": 0}, {"params": model.head.parameters()}]
    assert training(model, torch.optim.SGD(groups, lr=0.1)).findings() == ()
    held, moving = sgd(model.body, 0), sgd(model.head)
    step = loop(model, lambda _: [descend(each, error(model)) for each in (held, moving)])
    assert step.only("no update", "info").module == "body"


@pytest.mark.parametrize("set_to_none", [False, True])
@pytest.mark.parametrize("updates", [1, 3])
def test_the_gradients_are_cleared_before_the_step(set_to_none, updates):
    model = classifier()
    optimizer = torch.optim.AdamW(model.parameters())

    def update(_):
        error(model).backward()
        optimizer.zero_grad(set_to_none=set_to_none)
        optimizer.step()

    assert "cleared" in loop(model, update, updates).only("no update").message


def test_one_batch_may_be_dropped():
    model = classifier()
    optimizer = sgd(model)

    def update(number):
        error(model).backward()
        if number == 3:
            optimizer.zero_grad()
        optimizer.step()
        optimizer.zero_grad()

    assert "cleared" in loop(model, update).only("no update", "info").message


def test_small_updates_round_away():
    model = classifier(torch.bfloat16)
    step = training(model, torch.optim.AdamW(model.parameters(), lr=1e-5))
    assert "rounds away in bfloat16" in step.only("no update").message


def test_bfloat16_is_fine_with_large_updates_master_weights_or_stochastic_rounding():
    class Stochastic(torch.optim.SGD):
        def step(self):
            for weight in self.param_groups[0]["params"]:
                bits = (weight.data.float() - 1e-5 * weight.grad.sign().float()).view(torch.int32)
                noise = torch.randint(1 << 16, bits.shape, dtype=torch.int32)
                weight.data.copy_(((bits + noise) & -(1 << 16)).view(torch.float32))

    model = classifier(torch.bfloat16)
    assert training(model, torch.optim.AdamW(model.parameters(), lr=1e-3)).findings() == ()
    assert training(model, Stochastic(model.parameters(), lr=1e-5)).findings() == ()
    masters = MasterWeights(model, lr=1e-5)
    assert loop(model, lambda _: masters.update()).findings() == ()


def test_master_weights_never_reach_the_model():
    masters = MasterWeights(classifier(torch.bfloat16))
    finding = loop(masters.model, lambda _: masters.update(copies_back=False)).only("no update")
    assert "never reach the model" in finding.message


def test_a_twin_that_trains_holds_no_master_weights():
    teacher, student = classifier(torch.bfloat16), classifier(torch.bfloat16)
    optimizer = torch.optim.Adam(student.parameters())
    findings = loop(
        teacher, lambda _: descend(optimizer, error(student) + error(teacher))
    ).findings()
    assert "no update" not in [each.kind for each in findings]


def test_an_optimizer_stalls_after_an_empty_step():
    class Cached(torch.optim.SGD):
        is_idle = False

        def step(self):
            self.is_idle |= self.param_groups[0]["params"][0].grad is None
            if not self.is_idle:
                super().step()

    model = classifier()
    optimizer = Cached(model.parameters(), lr=0.1)

    def update(number):
        optimizer.zero_grad(set_to_none=True)
        if number != 1:
            error(model).backward()
        optimizer.step()

    assert "Cached has gradients" in loop(model, update).only("no update").message


def test_an_optimizer_may_begin_by_gathering_statistics():
    class Patient(torch.optim.SGD):
        def step(self):
            state = self.state[self.param_groups[0]["params"][0]]
            state["step"] = state.get("step", 0) + 1

    model = classifier()
    assert training(model, Patient(model.parameters(), lr=0.1)).only("no update", "info")


def test_the_loss_runs_another_copy():
    old = classifier()
    model = copy.deepcopy(old)
    optimizer = sgd(model)
    findings = loop(model, lambda _: descend(optimizer, error(old))).findings()
    (warning,) = [each for each in findings if each.level == "warning"]
    assert (warning.kind, "another copy" in warning.message) == ("no update", True)


def test_rows_that_no_token_used_are_fine():
    model = chain(embed=nn.Embedding(100_000, 16))
    optimizer = sgd(model)
    step = loop(model, lambda _: descend(optimizer, model(torch.tensor([[77]])).square().sum()))
    assert step.findings() == ()


@needs_cpu_scaler
@pytest.mark.parametrize("fused", [False, True])
def test_a_scaler_may_skip_updates(fused):
    model, scaler = classifier(), torch.amp.GradScaler("cpu", init_scale=2.0**30)
    optimizer = torch.optim.Adam(model.parameters(), fused=fused)

    def update(_):
        optimizer.zero_grad()
        with torch.autocast("cpu", torch.float16):
            loss = error(model)
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()

    assert loop(model, update).findings() == ()
    assert scaler.get_scale() == 2.0**26
    graph = graph_of(loop(model, update, 16))
    assert graph.findings == ()
    assert graph.modules[""].update_ratio > 0


@pytest.mark.parametrize(
    "name", ["ASGD", "Adadelta", "Adagrad", "Adamax", "NAdam", "RAdam", "RMSprop", "Rprop"]
)
def test_torchs_optimizers_are_healthy(name):
    model = classifier()
    assert training(model, getattr(torch.optim, name)(model.parameters())).findings() == ()


def test_lbfgs_is_healthy():
    model, x = classifier(), rows()
    optimizer = torch.optim.LBFGS(model.parameters(), line_search_fn="strong_wolfe")

    def closure():
        optimizer.zero_grad()
        loss = F.cross_entropy(model(x), labels())
        loss.backward()
        return loss

    findings = loop(model, lambda _: optimizer.step(closure), 2).findings()
    assert [each for each in findings if each.level == "warning"] == []


# scale


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_stale_master_weights_overwrite_a_checkpoint(dtype):
    masters = MasterWeights(classifier(dtype))
    masters.model.load_state_dict(classifier().state_dict())
    finding = loop(masters.model, lambda _: masters.update()).only("scale")
    assert "refresh the optimizer's master weights" in finding.message


def test_the_rate_is_far_too_high():
    model = classifier()
    finding = training(model, torch.optim.Adam(model.parameters(), lr=1), 1).only("scale")
    assert "Lower the learning rate" in finding.message


@pytest.mark.parametrize(
    ("factor", "updates", "level"), [(1e3, 1, "info"), (1e3, 3, "warning"), (65536, 1, "warning")]
)
def test_one_large_gradient_may_be_a_bad_batch(factor, updates, level):
    model = classifier()
    optimizer = sgd(model)
    loop(model, lambda _: descend(optimizer, error(model) * factor), updates).only("scale", level)


@pytest.mark.parametrize(("rate", "kinds"), [(0.01, []), (0.1, []), (1, ["scale"])])
@pytest.mark.parametrize("look_up", [F.embedding, lambda ids, table: table[ids]])
def test_small_embeddings_may_grow_fast(look_up, rate, kinds):
    users, items = (nn.Parameter(0.01 * torch.randn(16, 64)) for _ in range(2))

    def forward(self, ids):
        return (look_up(ids, self.users) * look_up(ids, self.items)).sum(1)

    model = net(forward, users=users, items=items)
    optimizer = torch.optim.Adam(model.parameters(), rate)
    step = Step(model, lambda: descend(optimizer, (model(labels()) - 1).square().mean()))
    assert [each.kind for each in step.findings()] == kinds


def test_the_step_makes_nans():
    model = chain(embed=nn.Embedding(50, 16))
    optimizer = torch.optim.Adam(model.parameters(), eps=0)  # as 1e-8 is in float16
    step = Step(model, lambda: descend(optimizer, model(labels()).square().mean()))
    assert "into NaN or infinity" in step.only("scale").message


def test_a_head_that_starts_at_zero_may_grow_fast():
    model = chain(body=lin(16, 64), wide=lin(64, 64), head=lin(64, 16))
    nn.init.zeros_(model.head.weight)
    findings = training(model, torch.optim.Adam(model.parameters())).findings()
    assert [each for each in findings if each.level == "warning"] == []


@pytest.mark.parametrize(("earlier", "advice"), [(0, "initialisation"), (20, "learning rate")])
def test_the_initialisation_is_blamed_only_at_the_start(earlier, advice):
    model = classifier()
    optimizer = torch.optim.Adam(model.parameters())
    training(model, optimizer, earlier).run()
    model.body.weight.data *= 1e7
    findings = training(model, optimizer, 1).findings()
    assert [each.kind for each in findings if f"Check the {advice}" in each.message] == ["scale"]
