"""What goes wrong between recordings is named once, and what does not last is quiet."""

import random

import pytest
import torch

from fairseq_graphlog import load
from tests.support.scripts import line_of, logged
from tests.support.watched import Watched

LOOP = """
    model = mlp()
    optimizer = torch.optim.Adam(model.parameters())
    def loss(): return F.cross_entropy(model(X), Y)
    {set_up}
    for update in range({updates}):
        {body}
"""
STEP = "step(loss(), optimizer)"
needs_new_torch = pytest.mark.skipif(not hasattr(torch.amp, "GradScaler"), reason="torch is old")


def train(folder, body, set_up="", updates=90, options=()):
    result = logged(folder, LOOP.format(set_up=set_up, body=body, updates=updates), *options)
    found = [x for x in load(folder / "runs/graphlog").findings if x.level == "warning"]
    assert len(found) == len(result.warnings), result.err
    return found, result


def rate(expression):
    return f"optimizer.param_groups[0]['lr'] = {expression}; {STEP}"


# The loop's body and its set-up; then the kind, the updates at which it may begin, and its words.
FAULTS = {
    "the rate falls to 0": (
        (rate("1e-3 * (update < 30)"), "", 120),
        ("no update", [30], "the learning rate has been 0 since update 30"),
    ),
    "the rate falls to 0 just before a recording": (
        (rate("1e-3 * (update < 95)"), "", 120),
        ("no update", [95], "the learning rate is 0"),
    ),
    "the rate is always 0": ((rate(0),), ("no update", [0], "the learning rate is 0")),
    "steps stop": (
        ("optimizer.zero_grad(); loss().backward(); update < 30 and optimizer.step()", "", 120),
        ("no update", [30], "no optimizer has stepped in the 64 backward passes"),
    ),
    "steps stop near the end": (
        ("optimizer.zero_grad(); loss().backward(); update < 60 and optimizer.step()",),
        ("no update", [60], "no optimizer has stepped in the 30 backward passes"),
    ),
    "one weight's state is ruined": (
        (f"{STEP}; update == 30 and optimizer.state[model[0].weight]['exp_avg_sq'].fill_(1e38)",),
        ("no update", range(31, 45), "0.weight has not changed in any sample"),
    ),
    "a 16-bit gain never moves": (
        (STEP, "model = nn.Sequential(nn.LayerNorm(16), mlp()).bfloat16(); X = X.bfloat16();"
         "optimizer = torch.optim.Adam(model.parameters())"),
        ("no update", range(4), "0.weight has not changed"),
    ),
    "eval mode after a validation": (
        (f"{STEP}; update == 29 and model.eval()", "", 120),
        ("wrong mode", [30], "switches off the dropout in 2"),
    ),
    "a layer dies": (
        (f"{STEP}; update == 29 and model[0].bias.data.fill_(-99)", "", 120),
        ("zero gradient", range(30, 34), "through `relu` in 1"),
    ),
    "a gradient is cut": (
        (f"{STEP}; update == 29 and model[1].register_forward_hook(lambda m, x, y: y.detach())",),
        ("no gradient", range(30, 34), "is cut by `detach`"),
    ),
    "a layer is replaced": (
        (f"{STEP}; update == 29 and model.__setitem__(3, nn.Linear(32, 4))",),
        ("not optimized", range(30, 38), "no optimizer holds 3"),
    ),
    "a layer is replaced, and keeps its last gradient": (
        (
            "model.zero_grad(); loss().backward(); optimizer.step();"
            "update == 29 and model.__setitem__(3, nn.Linear(32, 4))",
        ),
        ("not optimized", range(30, 38), "no optimizer holds 3"),
    ),
    "the model is replaced": (
        (f"{STEP}; model = copy.deepcopy(model) if update == 29 else model",),
        ("not optimized", range(30, 80), "no optimizer holds the model"),
    ),
    "the rate falls to nearly 0": (
        (rate("1e-3 if update < 30 else 1e-12"),),
        ("no update", range(30, 60), "the learning rate is 1e-12"),
    ),
    "a layer is dead from the start": (
        (STEP, "model[0].bias.data.fill_(-99)"),
        ("zero gradient", [0], "through `relu` in 1"),
    ),
}  # fmt: skip


@pytest.mark.parametrize("name", FAULTS)
def test_a_slow_fault_is_named_once_with_its_beginning(tmp_path, name):
    script, (kind, updates, words) = FAULTS[name]
    if "bfloat16" in "".join(script[1:2]) and not hasattr(torch.amp, "GradScaler"):
        pytest.skip("torch is old")
    (finding,), _ = train(tmp_path, *script)
    assert (finding.kind, words in finding.message) == (kind, True), finding.message
    assert finding.update in updates


@needs_new_torch
def test_a_compiled_model_in_eval_mode_is_named(tmp_path):
    set_up = "model = torch.compile(model, backend='eager')"
    (finding,), _ = train(tmp_path, f"{STEP}; update == 29 and model.eval()", set_up)
    assert "has trained in eval mode since update 30" in finding.message


def test_where_only_named_updates_are_recorded_the_rest_is_still_named(tmp_path):
    body = f"{STEP}; update == 29 and (model.eval(), model[0].bias.data.fill_(-99))"
    (finding,), result = train(tmp_path, body, options=["--at", "3"])
    assert (finding.kind, finding.update, result.tags) == ("wrong mode", 30, ["update_3"])
    assert "INFO: the gradient of 0 has been exactly zero" in result.err


@needs_new_torch
@pytest.mark.parametrize("is_fused", [False, True])
def test_a_scaler_that_skips_every_step_is_named_and_so_is_the_op(tmp_path, is_fused):
    set_up = f"scaler = torch.amp.GradScaler('cpu'); optimizer = torch.optim.Adam(model.parameters(), fused={is_fused})"  # noqa: E501
    body = (
        "optimizer.zero_grad(); extra = (model(X) * 0 + (update < 20)).sqrt().mean()  # root\n"
        "        scaler.scale(loss() + extra).backward(); scaler.step(optimizer); scaler.update()"
    )
    (skips, nan), _ = train(tmp_path, body, set_up)
    assert "has skipped every step since update 20" in skips.message
    assert (nan.kind, nan.op, nan.source) == ("NaN", "sqrt", line_of(tmp_path, "root"))


HEALTHY = {
    "a warm-up in stairs": (rate("1e-3 * (update // 30)"),),
    "a decay that ends a little early": (rate("1e-3 * max(1 - update / 96, 0)"), "", 101),
    "a satisfied margin": (
        "step(F.multi_margin_loss(model(X[:8]), Y[:8]), optimizer)",
        "model[2].p = 0; optimizer.param_groups[0]['lr'] = 0.03",
        150,
    ),
    "a satisfied margin of one head": (
        "step(loss() + (1 - head(X)).relu().mean(), optimizer)",
        "head = nn.Linear(16, 1); optimizer.add_param_group(dict(params=head.parameters(), lr=.2))",
        150,
    ),
    "a head without a match in the last batch": (
        "step(loss() + (head(X) * torch.full([96, 1], update != 9)).sum(), optimizer)",
        "head = nn.Linear(16, 1); optimizer.add_param_group({'params': head.parameters()})",
        10,
    ),
    "a head without a match in the first batch": (
        "step(loss() + (head(X) * torch.full([96, 1], update != 0)).sum(), optimizer)",
        "head = nn.Linear(16, 1); optimizer.add_param_group({'params': head.parameters()})",
    ),
    "a layer whose gradient is dropped at first": (
        "optimizer.zero_grad(); loss().backward();"
        "update < 60 and setattr(model[3].weight, 'grad', None); optimizer.step()",
    ),
    "a gain against its clamp": (
        f"{STEP}; [x.data.clamp_(-0.01, 0.01) for x in model.parameters()]",
        "model = nn.Sequential(nn.Linear(16, 4), nn.BatchNorm1d(4)); X = F.one_hot(Y, 16) * 99.0;"
        "optimizer = torch.optim.Adam(model.parameters())",
    ),
    "a second stage that warms up from 0": (
        "optimizer = optimizer if update != 30 else torch.optim.Adam(model.parameters());"
        + rate("1e-3 * (update // 30 != 1)"),
    ),
    "heads that take turns": (
        "out = torch.cat([x(X) for x in model], 1)[:, 4 * (update // 40) :][:, :4];"
        "step(F.cross_entropy(out, Y), optimizer)",
        "model = nn.ModuleList(mlp() for _ in 'abc');"
        "optimizer = torch.optim.Adam(model.parameters())",
        120,
    ),
    "a buffer that begins a sum of losses": (
        "step(model.zero + loss(), optimizer)",
        "model.register_buffer('zero', torch.zeros((), requires_grad=True))",
    ),
    "a pruned weight": (f"{STEP}; update > 20 and model[0].bias.data.zero_()",),
    "a group at a rate of 0": (
        STEP,
        "optimizer = torch.optim.Adam([{'params': model[0].parameters(), 'lr': 0},"
        "{'params': model[3].parameters()}])",
    ),
    "a temperature against its clamp": (
        "step(loss() - model.t, optimizer); model.t.data.clamp_(max=1)",
        "model.t = nn.Parameter(torch.ones(())); optimizer.add_param_group({'params': model.t})",
    ),
    "saliency maps after training": (
        f"{STEP} if update < 20 else None\n        if update >= 20: model(X).sum().backward()",
        "",
        120,
    ),
    "a larger batch with a summed loss": (
        "n = 6 if update < 50 else 96;"
        "step(F.cross_entropy(model(X[:n]), Y[:n], reduction='sum'), optimizer)",
        "",
        200,
    ),
}


@pytest.mark.parametrize("name", HEALTHY)
def test_what_does_not_last_or_is_meant_is_quiet(tmp_path, name):
    function = torch.ones(1, requires_grad=True).sum().grad_fn
    if "summed" in name and not hasattr(function, "_input_metadata"):
        pytest.skip("this torch does not tell the size of a loss's terms")
    assert train(tmp_path, *HEALTHY[name])[0] == []


def test_a_slow_divergence_is_info_with_a_recording(tmp_path):
    body = "step(loss() * (1 + max(update - 100, 0) / 40), optimizer)"
    found, result = train(tmp_path, body, updates=220)
    (info,) = (x for x in load(tmp_path / "runs/graphlog").findings if "its best" in x.message)
    assert (found, info.level) == ([], "info")
    assert 100 < info.update < 170
    assert f"high_loss_{info.update}" in result.tags


@pytest.mark.parametrize(
    "loss",
    [
        lambda n: random.gauss(0, 1),
        lambda n: random.lognormvariate(0, 0.5),
        lambda n: 2 * 0.9**n + 1e-4 * (1 + n // 100 % 5),
        lambda n: (1, 50)[n % 2] * random.lognormvariate(0, 0.1),
    ],
)
def test_a_noisy_or_converged_loss_is_not_far_above_its_best(loss):
    random.seed(0)
    run = Watched()
    for update in range(1000):
        run.update(update, loss(update))
    assert run.end() == []


def test_a_scaler_may_search_for_its_scale():
    run = Watched()
    for update in range(60):
        run.update(update, 1.0, scale=2.0 ** max(32 - update, 0))
    assert (run.end(), run.run.skipped) == ([], 32)


def test_a_long_run_at_a_rate_of_zero_is_told_before_its_end():
    run = Watched()
    for update in range(10_001):
        assert not run.run.findings
        run.update(update, 1.0, rate=0)
    assert [each.kind for each in run.run.findings] == ["no update"]


def test_one_named_update_is_compared_with_the_one_before(tmp_path):
    (finding,), _ = train(tmp_path, "loss().backward(); optimizer.step()", "", 8, ["--at", "4"])
    assert (finding.kind, finding.update) == ("stale gradient", 4)


@needs_new_torch
def test_a_disabled_scaler_skips_nothing(tmp_path):
    body = (
        "scaler.scale(loss()).backward()\n"
        "        if update % 4 == 3: scaler.step(optimizer); optimizer.zero_grad()\n"
        "        scaler.update()"
    )
    found, result = train(tmp_path, body, "scaler = torch.amp.GradScaler('cpu', enabled=False)", 40)
    assert found == []
    assert "Watched updates 0 to 9." in result.graph().summary()
    assert "skipped" not in result.graph().summary()


@needs_new_torch
def test_a_jump_that_the_scaler_skips_is_info_and_the_loops_counter_goes_on(tmp_path):
    body = (
        "optimizer.zero_grad(); scaler.scale(loss() * (1e36 if update == 30 else 1)).backward();"
        "scaler.step(optimizer); scaler.update()"
    )
    assert train(tmp_path, body, "scaler = torch.amp.GradScaler('cpu')", 40)[0] == []
    graph = load(tmp_path / "runs/graphlog")
    assert [(x.level, x.update) for x in graph.findings if x.kind == "spike"] == [("info", 30)]
    assert "ended after update 38 (step 39)" in graph.summary()


def test_a_run_in_which_nothing_trains_marks_all_that_should(tmp_path):
    train(tmp_path, rate("1e-3 * (update < 30)"), updates=50)
    rows = load(tmp_path / "runs/graphlog").summary().splitlines()
    assert [row.split()[0] for row in rows if row.endswith("warning: no update")] == ["0", "3"]
