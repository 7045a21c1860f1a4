"""An update is judged with all its micro-batches and optimizers, and "Checked" needs evidence."""

import json

import pytest
import torch
from torch import nn

from fairseq_graphlog import load, watch
from tests.library.test_run_loops import FLOPS, LOOP, SET_UP, needs_compile
from tests.support.scripts import checked, forked, line_of, logged, write

HELPERS = """
batches = list(loader) * 10
def loss(model, x=X[:8], y=Y[:8]): return F.cross_entropy(model(x), y)
def adam(*models): return torch.optim.Adam([x for each in models for x in each.parameters()])
class Heads(nn.Module):
    def __init__(self, count):
        super().__init__()
        self.trunk, self.heads = mlp(16, 8), nn.ModuleList(nn.Linear(8, 4) for _ in range(count))
    def forward(self, x, task=None):
        h = self.trunk(x)
        return [each(h) for each in self.heads] if task is None else self.heads[task](h)
class ByHand:
    def __init__(self, *models): self.weights = [x for each in models for x in each.parameters()]
    def step(self):
        for x in self.weights: x.data.add_(x.grad.data, alpha=-0.1)
    def zero_grad(self):
        for x in self.weights: x.grad is not None and x.grad.detach_().zero_()
"""
CRITIC = """
G, D = mlp(4, 16), mlp(16, 1)
for_g, for_d = adam(G), adam(D)
for _ in range(11):
    for x, _ in batches[:{}]:
        with torch.no_grad(): fake = G(torch.randn(8, 4))
        step(D(fake).mean() - D(x).mean(), for_d)
        for each in D.parameters(): each.data.clamp_(-0.01, 0.01)
    step(-D(G(torch.randn(8, 4)){}).mean(), for_g)  # generator
"""
HEALTHY = {
    "a temperature that steps first": """
actor, critic, heat = mlp(), mlp(20, 1), torch.zeros(1, requires_grad=True)
for_heat, for_actor, for_critic = torch.optim.Adam([heat]), adam(actor), adam(critic)
for x, _ in loader:
    action = actor(x)
    step((heat * action.detach()).mean(), for_heat)
    with torch.no_grad(): goal = 1 + critic(torch.cat([x, actor(x + 1)], 1))
    step(F.mse_loss(critic(torch.cat([x, x[:, :4]], 1)), goal), for_critic)
    step(-critic(torch.cat([x, action], 1)).mean(), for_actor)
""",
    "five steps of a critic that is clamped": CRITIC.format(5, ""),
    "twelve": CRITIC.format(12, ""),
    "a third optimizer for the weights of two": """
G, D = mlp(4, 16), Heads(2)
for_g, for_d, for_both = adam(G), adam(D), adam(G, D)
for x, y in loader:
    step(D(fake := G(x[:, :4]))[0].mean(), for_g)
    step(D(x)[0].mean() - D(fake.detach())[0].mean(), for_d)
    step(F.cross_entropy(D(G(x[:, 4:8]))[1], y), for_both)
""",
    "models that are frozen in turn": """
G, D = mlp(4, 16), mlp(16, 1); for_g, for_d = adam(G), adam(D)
for x, _ in loader:
    G.requires_grad_(False); D.requires_grad_(True)
    step((D(G(x[:, :4])) - D(x)).mean(), for_d)
    G.requires_grad_(True); D.requires_grad_(False)
    step(-D(G(x[:, :4])).mean(), for_g)
""",
    "two models, one after the other": """
a, b = mlp(), mlp(); for_a, for_b = adam(a), adam(b)
for x, y in loader: step(loss(a, x, y), for_a); step(loss(b, x, y), for_b)
""",
    "optimizers that are made as they step": """
model, made = mlp(), {}
for x, y in loader:
    loss(model, x, y).backward()
    for each in model.parameters():
        (made.get(each) or made.setdefault(each, torch.optim.Adam([each]))).step()
    model.zero_grad()
""",
    "a layer that is updated by hand after the step": """
model = mlp(); optimizer, rest = adam(model[0]), ByHand(model[3])
for x, y in loader: step(loss(model, x, y), optimizer); rest.step(); rest.zero_grad()
""",
    "heads in turn": """
model = Heads(3); optimizer = adam(model)
for x, y in loader:
    for task in range(3): F.cross_entropy(model(x)[task], y).backward()
    optimizer.step(); optimizer.zero_grad()
""",
    "a head whose turn comes after the recorded micro-batches": """
model = Heads(2); optimizer = adam(model)
for x, y in loader:
    for i in range(10): F.cross_entropy([x + 0 for x in model(x)][i // 9], y).backward()
    optimizer.step(); optimizer.zero_grad()
""",
    "a chunked loss": """
body, head = mlp(16, 8), nn.Linear(8, 4); optimizer = adam(body, head)
for x, y in loader:
    cut = (h := body(x)).detach().requires_grad_()
    for part, labels in zip(cut.chunk(4), y.chunk(4)): loss(head, part, labels).backward()
    h.backward(cut.grad)
    optimizer.step(); optimizer.zero_grad()
""",
    "gradients that are gathered by hand": SET_UP
    + """
for x, y in loader:
    parts = []
    for _ in range(2):
        optimizer.zero_grad(); loss(model, x, y).backward()
        parts.append([each.grad.clone() for each in model.parameters()])
    for each, a, b in zip(model.parameters(), *parts): each.grad = a + b
    nn.utils.clip_grad_norm_(model.parameters(), max_norm=1.0)
    optimizer.step()
    nn.utils.clip_grad_norm_(model.parameters(), float("inf"))
""",
    "accumulation behind a layer that starts at zero": SET_UP
    + """
nn.init.zeros_(model[3].weight)
for x, y in loader:
    for _ in range(3): loss(model, x, y).backward()
    optimizer.step(); optimizer.zero_grad()
""",
    "one of two models is clipped": """
a, b = mlp(), mlp(); optimizer = adam(a, b)
for x, y in loader:
    loss(a, x, y).backward()
    nn.utils.clip_grad_norm_(a.parameters(), 1.0)
    loss(b, x, y).backward()
    optimizer.step(); optimizer.zero_grad()
""",
    "a warm-up from zero": SET_UP
    + """
schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda n: n / 100)
for x, y in loader: step(loss(model, x, y), optimizer); schedule.step()
""",
}


def report_of(folder, body):
    report = json.loads(checked(folder, HELPERS + body, "--format", "json").out)
    warnings = [(x["kind"], x["source"]) for x in report["findings"] if x["level"] == "warning"]
    left = {x["what"]: x["detail"] for x in report["coverage"] if x["open"]}
    return warnings, {what: why for what, why in left.items() if "leak" not in what}


@pytest.mark.parametrize("case", HEALTHY)
def test_a_healthy_cycle_is_one_quiet_update(case, tmp_path):
    run = logged(tmp_path, HELPERS + HEALTHY[case])
    assert (run.recorded, run.warnings) == ([0, 9], [])
    assert [x for x in run.graph().findings if x.kind in ("no gradient", "discarded")] == []
    assert report_of(tmp_path, HEALTHY[case]) == ([], {})


def looping(*lines, optimizer="adam(model)"):
    body = "".join(f"    {each}\n" for each in lines)
    return f"model = mlp(); optimizer = {optimizer}\nfor i, (x, y) in enumerate(batches):\n{body}"


BACKWARD = "loss(model, x, y).backward()"
BUGS = {
    "zero_grad in every micro-batch": (
        "discarded",
        ["optimizer.zero_grad()", f"{BACKWARD}  # here", "if i % 4 == 3: optimizer.step()"],
    ),
    "the same, with zeros in place of None": (
        "discarded",
        [
            "model.zero_grad(set_to_none=False)",
            f"{BACKWARD}  # here",
            "if i % 4 == 3: optimizer.step()",
        ],
    ),
    "clipping before backward": (
        "discarded",
        [
            "optimizer.zero_grad(); error = loss(model, x, y)",
            "nn.utils.clip_grad_norm_(model.parameters(), 1.0)  # here",
            "error.backward(); optimizer.step()",
        ],
    ),
    "clipping before the last of several": (
        "discarded",
        [
            "if i % 4 == 3: nn.utils.clip_grad_norm_(model.parameters(), 1.0)  # here",
            BACKWARD,
            "if i % 4 == 3: optimizer.step(); optimizer.zero_grad()",
        ],
    ),
    "a NaN in a later micro-batch": (
        "NaN",
        [
            "(loss(model, x, y) - 99 * (i % 4 == 2)).log().backward()  # here",
            "if i % 4 == 3: optimizer.step(); optimizer.zero_grad()",
        ],
    ),
    "a bug in the second task": (
        "softmax twice",
        [
            "F.cross_entropy(model(x).softmax(1) if i % 2 else model(x), y).backward()  # here",
            "if i % 2: optimizer.step(); optimizer.zero_grad()",
        ],
    ),
    "another shape in the second task": (
        "broadcast",
        [
            "wanted = (x[:, :1], x[:, 0])[i % 2]",
            "(model(x)[:, :1] - wanted).square().mean().backward()  # here",
            "if i % 2: optimizer.step(); optimizer.zero_grad()",
        ],
    ),
    "no zero_grad": ("stale gradient", [f"{BACKWARD}; optimizer.step()  # here"]),
}


@pytest.mark.parametrize("optimizer", ["adam(model)", "ByHand(model)"])
@pytest.mark.parametrize("case", BUGS)
def test_a_bug_is_named_at_its_line_under_any_optimizer(case, optimizer, tmp_path):
    kind, lines = BUGS[case]
    warnings, _ = report_of(tmp_path, looping(*lines, optimizer=optimizer))
    assert warnings == [(kind, line_of(tmp_path, "here"))]
    assert line_of(tmp_path, "here") in forked(tmp_path, "run", "train.py").warnings[0]


def test_a_missing_zero_grad_under_a_warm_up_from_zero(tmp_path):
    body = looping("optimizer.param_groups[0]['lr'] = i * 1e-5", *BUGS["no zero_grad"][1])
    assert report_of(tmp_path, body)[0] == [("stale gradient", line_of(tmp_path, "here"))]


def test_a_step_that_is_undone(tmp_path):
    lines = "old = copy.deepcopy(model)", f"optimizer.zero_grad(); {BACKWARD}"
    body = looping(*lines, "optimizer.step()  # here", "model.load_state_dict(old.state_dict())")
    assert report_of(tmp_path, body)[0] == [("no update", line_of(tmp_path, "here"))]


def test_clipping_after_the_step(tmp_path):
    clip = "nn.utils.clip_grad_value_(model.parameters(), clip_value=0.1)  # here"
    body = looping("step(loss(model, x, y), optimizer)", clip)
    assert report_of(tmp_path, body)[0] == [("discarded", line_of(tmp_path, "here"))]


def test_a_nan_in_a_micro_batch_that_was_not_recorded(tmp_path):
    lines = "(loss(model) - 99 * (i == 9)).log().backward()", "if i == 9: optimizer.step(); break"
    write(tmp_path, HELPERS + looping(*lines).replace(".log()", ".sqrt()"))
    run = forked(tmp_path, "run", "train.py")
    assert ["applied a gradient that is not finite" in each for each in run.warnings] == [True]
    assert "Only 8 of the update's micro-batches were recorded" in run.graph().summary()


def test_a_generator_that_is_cut_off_after_five_steps_of_the_critic(tmp_path):
    warnings, _ = report_of(tmp_path, CRITIC.format(5, ".detach()"))
    assert warnings == [("no gradient", line_of(tmp_path, "generator"))]


GENERATOR = "step(-D(G(x[:, :4]).detach()).mean(), for_g)  # generator"


@pytest.mark.parametrize(
    "lines",
    [
        ["step(D(G(x[:, :4])).mean(), for_d)", GENERATOR],
        [GENERATOR, "step(D(G(x[:, :4]).detach()).mean(), for_d)"],
    ],
)
def test_the_cut_is_that_of_the_generators_own_loss(lines, tmp_path):
    body = "G, D = mlp(4, 16), mlp(16, 1); for_g, for_d = adam(G), adam(D)\n"
    warnings, _ = report_of(tmp_path, body + looping(*lines, optimizer="None"))
    assert warnings == [("no gradient", line_of(tmp_path, "generator"))]


def test_a_generator_that_waits_longer_than_the_check_is_left_open(tmp_path):
    body = "G = mlp(4, 16); for_g = adam(G)\n"
    body += looping("step(loss(model, G(x[:, :4]), y), optimizer)")
    warnings, left = report_of(tmp_path, body)
    assert (warnings, list(left)) == ([], ["optimizer"])


def test_a_temperature_that_never_steps(tmp_path):
    body = "heat = torch.ones(1, requires_grad=True); idle = torch.optim.SGD([heat], 1)  # built\n"
    body += looping("idle.zero_grad(); step(heat * loss(model, x, y), optimizer)")
    assert report_of(tmp_path, body)[0] == [("no update", line_of(tmp_path, "built"))]


def test_each_kind_of_micro_batch_has_a_graph(tmp_path):
    body = """
model = Heads(2); optimizer = adam(model)
for task in (0, 0, 1, 1):
    scores = model(X[:8], task)
    F.cross_entropy(scores.softmax(1) if task else scores.tanh(), Y[:8]).backward()
optimizer.step()
"""
    run = logged(tmp_path, HELPERS + body)
    (tag,) = run.tags
    assert (tag, tag in run.graph().summary()) == ("update_0_micro_batch_3", True)
    for graph, head in ((load(tmp_path / "runs/graphlog"), "heads.0"), (run.graph(tag), "heads.1")):
        assert [each.kind for each in graph.findings] == ["softmax twice"]
        assert graph.modules[head].flops == 2 * 8 * 8 * 4


IDLE = """
model = mlp(); optimizer = {}(model[0])
late = {}(model[3])  # built
for i, (x, y) in enumerate(batches):
    model.zero_grad(); loss(model, x, y).backward(); optimizer.step()
    if i >= {}: late.step()
"""


@pytest.mark.parametrize("kind", ["adam", "ByHand"])
def test_an_optimizer_that_never_steps(kind, tmp_path):
    warnings, left = report_of(tmp_path, IDLE.format(kind, kind, 1000))
    assert ([each for each, _ in warnings], list(left)) == (["no update"], ["optimizer"])
    (warning,) = forked(tmp_path, "run", "train.py").warnings
    assert warning.startswith("3 got gradients, but did not change in 120 backward passes")


@pytest.mark.parametrize("kind", ["adam", "ByHand"])
def test_one_that_begins_late_is_no_warning_in_a_run(kind, tmp_path):
    assert logged(tmp_path, HELPERS + IDLE.format(kind, kind, 60)).warnings == []


def test_a_recording_does_not_begin_in_the_middle_of_a_forward_pass(tmp_path):
    body = "judge = mlp(4, 1); late = adam(judge)\n" + looping(
        "scores = model(x)", "step(F.cross_entropy(scores, y) + 0 * judge(scores).sum(), optimizer)"
    )
    run = logged(tmp_path, HELPERS + body)
    assert (run.warnings, [each for each in run.tags if "micro_batch" in each]) == ([], [])


def test_a_first_backward_pass_that_reaches_no_model(tmp_path):
    body = looping(
        "with torch.no_grad(): cached = torch.cat([model(part) for part in x.chunk(4)])",
        "F.cross_entropy(cached.requires_grad_(), y).backward()",
        "for part, given in zip(x.chunk(4), cached.grad.chunk(4)): model(part).backward(given)",
        "optimizer.step(); optimizer.zero_grad()",
    )
    run = logged(tmp_path, HELPERS + body)
    assert (run.recorded, run.warnings) == ([1, 9, 99], [])
    assert run.graph().modules[""].update_ratio > 0


def test_updates_have_the_same_numbers_after_a_wait_in_vain(tmp_path):
    body = IDLE.format("adam", "adam", 1000) + "    print(i, file=sys.stderr)\n"
    run = logged(tmp_path, HELPERS + body, "--at", "30")
    assert run.err.partition("graphlog INFO: wrote")[0].split()[-1] == "30"


@pytest.mark.parametrize("optimizer", ["adam(model)", "ByHand(model)"])
def test_no_step_at_all(optimizer, tmp_path):
    body = looping("optimizer.zero_grad()", BACKWARD, optimizer=optimizer)
    assert "no update" in dict(report_of(tmp_path, body)[0])
    assert "did not change in 120" in forked(tmp_path, "run", "train.py").warnings[-1]


def test_gradients_that_are_measured_before_another_model_trains(tmp_path):
    body = f"teacher = mlp()\nfor _ in range(20): loss(teacher).backward()\n{SET_UP}{LOOP}"
    assert logged(tmp_path, HELPERS + body).warnings == []


def test_hundreds_of_micro_batches_are_one_update(tmp_path):
    body = f"""{SET_UP}
for _ in range(2):
    for _ in range(300): loss(model).backward()
    optimizer.step(); optimizer.zero_grad()
"""
    assert list(report_of(tmp_path, body)[1]) == ["the ops of later micro-batches"]
    run = forked(tmp_path, "run", "train.py")
    assert (run.recorded, run.tags, run.graph().modules[""].flops) == ([0], [], FLOPS)


def test_an_optimizer_that_was_unpickled_is_known(tmp_path):
    body = f"""
import pickle
{SET_UP}
model, optimizer = pickle.loads(pickle.dumps((model, optimizer)))
for i in range(24):
    loss(model).backward()
    if i % 4 == 3: optimizer.step(); optimizer.zero_grad()
"""
    assert logged(tmp_path, HELPERS + body, "--at", "5,6").recorded == [5]


def test_new_weights_after_a_training_are_not_its_last_update(tmp_path):
    body = """
model = mlp()
for fold in range(2):
    for layer in (model[0], model[3]): layer.reset_parameters()
    optimizer = adam(model)
    for x, y in batches[:10]: step(loss(model, x, y), optimizer)
"""
    run = logged(tmp_path, HELPERS + body)
    assert (run.warnings, run.graph("update_9").modules[""].update_ratio < 0.01) == ([], True)


def test_check_goes_on_until_each_head_has_moved_twice(tmp_path):
    body = """
model = Heads({}); optimizer = adam(model)
for i, (x, y) in enumerate(batches): step(F.cross_entropy(model(x, i % 3), y), optimizer)
"""
    assert "modes and scale (update 0 to 5, cpu)" in checked(tmp_path, HELPERS + body.format(3)).out
    warnings, left = report_of(tmp_path, body.format(4))
    subjects = ("gradients", "optimizer", "modes", "scale")
    assert (warnings, left) == (
        [],
        dict.fromkeys(subjects, "seen for all but heads.3, which no update used"),
    )


def test_an_optimizer_whose_turn_does_not_come_is_left_open(tmp_path):
    body = "other = mlp(); later = torch.optim.SGD(other.parameters(), 0.1)  # built\n"
    body += looping("step(loss(model, x, y), optimizer)")
    why = "seen for all but the SGD from {}, which did not step"
    assert report_of(tmp_path, body) == ([], {"optimizer": why.format(line_of(tmp_path, "built"))})


@pytest.mark.skipif(torch.__version__ < "2.4", reason="no fused optimizer for the CPU")
def test_an_overflow_under_a_fused_optimizer_is_no_update(tmp_path):
    body = "scaler = torch.amp.GradScaler('cpu', 2.0**127, backoff_factor=2.0**-30)\n" + looping(
        "scaler.scale(loss(model, x, y) * 1e15).backward()",
        "scaler.step(optimizer); scaler.update(); optimizer.zero_grad()",
        optimizer="torch.optim.AdamW(model.parameters(), fused=True)",
    )
    assert report_of(tmp_path, body)[1] == {}


@needs_compile
@pytest.mark.parametrize(
    "how", ["model = torch.compile(model, backend=b)", "model.compile(backend=b)"]
)
def test_check_runs_a_compiled_model_eagerly_and_says_so(how, tmp_path):
    body = (
        f"{SET_UP}model.append(nn.Softmax(1))\nb = lambda *_: sys.exit('compiled')\n{how}\n{LOOP}"
    )
    out = checked(tmp_path, body).out
    assert "warning: softmax twice" in out and "it ran eagerly" in out
    assert "Checked: gradients, optimizer, loss, modes and scale" in out


@pytest.mark.parametrize("order", ["generator critic", "critic generator"])
def test_a_critic_that_starts_late_joins_the_update_of_its_own_iteration(order, tmp_path):
    generator, critic = nn.Linear(8, 8), nn.Linear(8, 1)
    optimizers = [torch.optim.SGD(each.parameters(), 1e-4) for each in (generator, critic)]

    def step(loss, optimizer):
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()

    def train_critic(n):
        if n >= 40:
            step(critic(fake.detach()).square().mean() * (1e4 if n == 70 else 1), optimizers[1])

    with watch(tmp_path) as run:
        for n in range(80):
            fake = generator(torch.randn(64, 8))
            if order.startswith("critic"):
                train_critic(n)
            step(fake.square().mean(), optimizers[0])
            if order.endswith("critic"):
                train_critic(n)
    assert [(x.kind, x.update) for x in run.graph.findings if x.level == "warning"] == [
        ("spike", 70)
    ]
    assert "Watched updates 0 to 79" in run.graph.summary()
