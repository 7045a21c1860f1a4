"""`run` finds the models and the updates of hand-written loops, and changes no bit."""

import pytest
import torch

from fairseq_graphlog._data.graph import Kind
from tests.support.scripts import line_of, logged

SET_UP = "model = mlp(); optimizer = torch.optim.Adam(model.parameters())\n"
LOOP = "for x, y in loader: step(F.cross_entropy(model(x), y), optimizer)\n"
FLOPS = 2 * 8 * (16 * 32 + 32 * 4)  # of one batch
needs_compile = pytest.mark.skipif(not hasattr(torch, "compiler"), reason="no torch.compile")

ONE_MODEL = {
    "evaluation": "model.eval()\nwith torch.no_grad():\n"
    f"  for x, y in loader: model(x)\nmodel.train()\n{LOOP}",
    "evaluation with gradients": f"for x, y in loader: scores = model(x)\n{LOOP}",
    "a trial call": f"scores = model(X)\n{LOOP}",
    "evaluation around each step": """
for x, y in loader:
    before = model.eval()(X)
    step(F.cross_entropy(model.train()(x), y), optimizer)
    with torch.no_grad(): model(X)
""",
    "accumulation": """
for i, (x, y) in enumerate(list(loader) * 3):
    (F.cross_entropy(model(x), y) / 3).backward()
    if i % 3 == 2: optimizer.step(); optimizer.zero_grad()
""",
    "closure": """
optimizer = torch.optim.LBFGS(model.eval().parameters(), lr=0.1, max_iter=3)
model[2].p = 0
for x, y in loader:
    def closure():
        optimizer.zero_grad()
        loss = F.cross_entropy(model(x), y)
        torch.autograd.backward(loss)
        return loss
    optimizer.step(closure)
""",
    "by hand": """
del optimizer
for x, y in loader:
    model.zero_grad()
    F.cross_entropy(model(x), y).backward()
    for weight in model.parameters(): weight.data.add_(weight.grad, alpha=-0.1)
""",
    "an average, a loss module and a transform": """
average, criterion, transform = copy.deepcopy(model), nn.CrossEntropyLoss(), nn.Tanh()
for x, y in loader:
    step(criterion(model(transform(x)), y), optimizer)
    for old, new in zip(average.parameters(), model.parameters()): old.data.lerp_(new.data, 0.1)
""",
    "a saliency map": "model.eval()(X.clone().requires_grad_()).sum().backward()\n"
    f"model.train()\n{LOOP}",
    "a holder, and an idle step": f"holder = nn.ModuleList([model]); optimizer.step()\n{LOOP}",
    "through forward": LOOP.replace("model(x)", "model.forward(x)"),
    "steps inside the backward pass": """
if hasattr(X, "register_post_accumulate_grad_hook"):
    own = {each: torch.optim.SGD([each], 0.1) for each in model.parameters()}
    for each in own:
        each.register_post_accumulate_grad_hook(lambda x: own[x].step() or own[x].zero_grad())
    for x, y in loader: F.cross_entropy(model(x), y).backward()
else:
    """
    + LOOP,
    "a changed folder and logging": """
import logging.config, os
logging.config.dictConfig({"version": 1})
logging.basicConfig(stream=sys.stdout, level=logging.INFO)
os.makedirs("elsewhere", exist_ok=True); os.chdir("elsewhere")
"""
    + LOOP,
}


@pytest.mark.parametrize("case", ONE_MODEL)
def test_a_graph_is_of_one_training_batch(case, tmp_path):
    run = logged(tmp_path, SET_UP + ONE_MODEL[case])
    assert (run.recorded, run.warnings) == ([0, 9], [])
    for graph in (run.graph(), run.graph("update_9")):
        assert list(graph.modules) == ["", "0", "1", "2", "3"]
        assert (graph.modules[""].flops, graph.findings) == (FLOPS, ())
        assert graph.modules[""].update_ratio > 0


def test_no_op_of_our_own_is_drawn(tmp_path):
    run = logged(tmp_path, SET_UP + LOOP, "--at", "0,1,2")  # all three are sampled too
    for tag in ("update_0", "update_1", "update_2"):
        ops = [each.op for each in run.graph(tag)._data.nodes if each.kind is Kind.OP]
        assert ops == ["linear", "relu", "dropout", "linear", "cross_entropy"]


GAN = """
G, D = mlp(4, 16), nn.Sequential(nn.BatchNorm1d(16), mlp(16, 1))
for_g, for_d = torch.optim.Adam(G.parameters()), torch.optim.Adam(D.parameters())
for x, _ in loader:
    D.zero_grad()
    F.softplus(-D(x)).mean().backward()
    fake = G(torch.randn(8, 4))
    F.softplus(D(fake.detach())).mean().backward()
    for_d.step()
    step(F.softplus(-D(fake)).mean(), for_g)
"""


@pytest.mark.parametrize(("options", "updates"), [((), [0, 9]), (("--at", "5,11"), [5, 11])])
def test_a_gan_is_one_graph(options, updates, tmp_path):
    run = logged(tmp_path, GAN, *options)
    assert (run.recorded, run.warnings) == (updates, [])
    modules = run.graph(f"update_{updates[1]}").modules
    assert modules["G"].update_ratio > 0 < modules["D"].update_ratio
    assert modules["D.1"].flops == 3 * 2 * 8 * (16 * 32 + 32)


@pytest.mark.parametrize("loss", ["soft(x), student(x)", "student(x), soft(x)"])
def test_a_teacher_is_trained_and_then_distilled(loss, tmp_path):
    body = f"""
teacher, student = mlp(), mlp()
first = torch.optim.Adam(teacher.parameters())
for x, y in list(loader)[:3]: step(F.cross_entropy(teacher(x), y), first)
soft = torch.no_grad()(teacher.eval().__call__)
second = torch.optim.Adam(student.parameters())
for x, y in loader: step(F.mse_loss({loss}), second)
"""
    run = logged(tmp_path, body)
    assert (run.recorded, run.warnings) == ([0, 5, 9], [])
    modules = run.graph("update_5").modules
    assert modules["teacher"].flops == modules["student"].flops == FLOPS


def test_an_encoder_and_an_unrolled_decoder_are_one_step(tmp_path):
    body = """
encoder, decoder = mlp(), nn.GRUCell(4, 4)
optimizer = torch.optim.SGD([*encoder.parameters(), *decoder.parameters()], 0.1)
for x, y in loader:
    state = first = encoder(x)
    for _ in range(5): state = decoder(first, state)
    step(F.cross_entropy(state, y), optimizer)
"""
    run = logged(tmp_path, body)
    assert (run.graph().modules["encoder"].flops, run.graph().findings) == (FLOPS, ())


def test_the_passes_of_a_closure_are_one_update(tmp_path):
    run = logged(tmp_path, SET_UP + ONE_MODEL["closure"], "--at", "11,12")
    assert run.recorded == [11]


def test_a_model_without_layers_is_found_by_its_gradients(tmp_path):
    body = """
class Model(nn.Module):
    def loss(self, x, y): return F.cross_entropy(x @ self.weight, y)
model = Model(); model.weight = nn.Parameter(torch.randn(16, 4))
optimizer = torch.optim.Adam(model.parameters())
for x, y in loader: step(model.loss(x, y), optimizer)
"""
    run = logged(tmp_path, body)
    assert (run.recorded, run.warnings) == ([1, 9], [])
    assert run.graph().modules[""].flops == 2 * 8 * 16 * 4


@needs_compile
@pytest.mark.parametrize(
    "how",
    [
        "model = torch.compile(model, backend=b)",
        "model.compile(backend=b)",
        "model.forward = torch.compile(model.forward, backend=b)",
    ],
)
def test_a_compiled_model_is_compiled_no_more_often(how, tmp_path):
    body = f"""
class Model(nn.Sequential):
    def forward(self, x): return self[0](x).tanh()
def b(graph, inputs):
    print("compiled")
    return graph
model = Model(mlp()); optimizer = torch.optim.Adam(model.parameters())
{how}
{LOOP}"""
    run = logged(tmp_path, body)
    assert (run.recorded, run.out.count("compiled")) == ([0, 9], 1)
    assert (run.warnings, "global hooks" in run.err) == ([], False)


def test_findings_blame_the_scripts_lines(tmp_path):
    body = """
for x, y in loader:
    F.cross_entropy(model(x).softmax(1), y).backward()  # loss
    optimizer.step()  # stale
"""
    run = logged(tmp_path, SET_UP + body)
    assert {(x.kind, x.source) for x in run.graph("update_9").findings} == {
        ("softmax twice", line_of(tmp_path, "loss")),
        ("stale gradient", line_of(tmp_path, "stale")),
    }
    assert len(run.warnings) == 2


@pytest.mark.skipif(not hasattr(torch.amp, "GradScaler"), reason="no scaler for the CPU")
def test_a_spike_is_seen_through_a_loss_scaler_and_nothing_runs_between_graphs(tmp_path):
    body = """
from torch.nn.utils import clip_grad_norm_
scaler = torch.amp.GradScaler("cpu", 2.0**127, 16, 2.0**-60, growth_interval=10)
for i, (x, y) in enumerate(list(loader) * 3):
    i == 12 and torch.no_grad()(model.eval())(X) is model.train()
    if 14 < i < 31:  # examples get fingerprints until they have all come again
        assert i < 26 or not nn.modules.module._global_forward_pre_hooks
        assert not torch._C._len_torch_function_stack()
    optimizer.zero_grad()
    scaler.scale(F.cross_entropy(model(x * 1000 if i == 31 else x), y) * 4).backward()
    scaler.unscale_(optimizer)
    clip_grad_norm_(model.parameters(), 1)
    scaler.step(optimizer)
    scaler.update()
"""
    run = logged(tmp_path, SET_UP + body)
    (warning,) = run.warnings
    assert "update 30" in warning and "loss" in warning and "gradient norm" in warning
    assert run.tags == ["spike_30", "update_8"]  # the first step overflowed
    assert "A whole step takes" in run.graph("update_8").summary()


NAN_FROM = """
for i, (x, y) in enumerate(list(loader) * 3):
    scores = model(x)
    scores = scores + (scores * 0 + (i != {})).sqrt()  # root
    step(F.cross_entropy(scores, y), optimizer)
"""


def test_a_nan_between_graphs_is_logged_and_its_advice_finds_the_op(tmp_path):
    run = logged(tmp_path, SET_UP + NAN_FROM.format(20))
    assert "to nan at update 21" in run.warnings[0]  # the loss of update 20 was still finite
    assert run.warnings[0].endswith("run again and record updates 20 and 21")
    assert run.tags == ["nan_21", "update_9"]
    run = logged(tmp_path, SET_UP + NAN_FROM.format(20), "--at", "20,21")
    assert f"`sqrt` at {line_of(tmp_path, 'root')}" in run.warnings[0]
    assert not any("run again" in each for each in run.warnings)


@pytest.mark.skipif(not hasattr(torch.amp, "GradScaler"), reason="no scaler for the CPU")
@pytest.mark.parametrize("bad", ["i in (14, 16, 17)", "i > 19"])
def test_under_a_loss_scaler_only_a_nan_that_stays_is_logged(tmp_path, bad):
    body = f"""
scaler = torch.amp.GradScaler("cpu")
for i, (x, y) in enumerate(list(loader) * 3):
    optimizer.zero_grad()
    scores = model(x) + (X[0, :4] * 0 + (-1 if {bad} else 1)).log()  # log
    scaler.scale(F.cross_entropy(scores, y)).backward()
    scaler.step(optimizer)
    scaler.update()
"""
    run = logged(tmp_path, SET_UP + body)
    if bad == "i > 19":
        onset, cause = run.warnings
        assert "to nan at update 20" in onset
        assert f"`log` at {line_of(tmp_path, 'log')}" in cause
    else:
        assert (run.recorded, run.warnings) == ([0, 9], [])


def test_a_new_training_is_no_spike(tmp_path):
    body = """
for scale in (1, 1000):
    model = mlp(); optimizer = torch.optim.Adam(model.parameters())
    for x, y in list(loader) * 2: step(scale * F.cross_entropy(model(x), y), optimizer)
"""
    run = logged(tmp_path, body)
    assert (run.recorded, run.warnings) == ([0, 9, 26], [])


def test_a_script_that_never_trains_gets_its_first_call(tmp_path):
    run = logged(tmp_path, "model = mlp().eval()\nfor x, _ in loader: model(x)")
    assert run.warnings == ["the script never trained, so its first model call is drawn"]
    assert run.graph().modules[""].flops == FLOPS


def test_a_step_that_the_script_records_is_left_to_it(tmp_path):
    body = """
from fairseq_graphlog import record, trace
trace(model, X)
for i, (x, y) in enumerate(loader):
    with record(model) if i < 2 else torch.enable_grad():
        step(F.cross_entropy(model(x), y), optimizer)
"""
    run = logged(tmp_path, SET_UP + body)
    assert (run.recorded, run.warnings) == ([2, 9], [])


def test_a_mode_of_the_scripts_own_ends_where_it_should(tmp_path):
    body = """
class Mode(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function is F.cross_entropy: print("still on")
        return function(*args, **kwargs or {})
for x, y in loader:
    with Mode(): scores = model(x)
    step(F.cross_entropy(scores, y), optimizer)
"""
    run = logged(tmp_path, SET_UP + body)
    assert (run.recorded, run.graph().findings) == ([0, 9], ())


def test_what_comes_between_a_trial_call_and_training_is_not_recorded(tmp_path):
    body = """
import gc, weakref
encoder = mlp(); alive = weakref.ref(encoder)
with torch.no_grad(): encoder(X)
del encoder; gc.collect(); print(alive())
model(X)
for _ in range(6000): torch.ones(2).sum()
for x, y in loader:
    with torch.device("cpu") if torch.__version__ >= "2" else torch.enable_grad(): x = model(x)
    print(torch._C._len_torch_function_stack() > 1)
    step(F.cross_entropy(x, y), optimizer)
"""
    run = logged(tmp_path, SET_UP + body)
    assert (run.recorded, run.warnings) == ([0, 9], [])
    assert run.graph().modules[""].update_ratio > 0


def test_an_attack_in_eval_mode_is_no_wrong_mode(tmp_path):
    body = """
for x, y in loader:
    for _ in range(2):
        F.cross_entropy(model.eval()(x := x.detach().requires_grad_()), y).backward()
    step(F.cross_entropy(model.train()(x + x.grad.sign()), y), optimizer)
"""
    run = logged(tmp_path, SET_UP + body)
    assert (run.recorded, run.warnings) == ([0, 9], [])


@needs_compile
def test_a_compiled_optimizer_is_noticed_by_its_effect(tmp_path):
    body = """
optimizer = torch.optim.SGD(model.parameters(), 0.1)
optimizer.step = torch.compile(optimizer.step, backend="eager")
"""
    run = logged(tmp_path, SET_UP + body + LOOP)
    assert (run.recorded, run.warnings) == ([0, 9], [])
    assert run.graph("update_9").modules[""].update_ratio > 0


def test_training_in_another_thread_is_said_to_be_unseen(tmp_path):
    body = f"import threading\ndef train():\n  {LOOP}"
    body += "thread = threading.Thread(target=train); thread.start(); thread.join()"
    assert logged(tmp_path, SET_UP + body).warnings == [
        "the script trains in a second thread, and cannot be followed there"
    ]


def test_accumulating_in_eval_mode_is_a_wrong_mode(tmp_path):
    run = logged(tmp_path, f"{SET_UP}model.eval()\n{ONE_MODEL['accumulation']}")
    assert [each.kind for each in run.graph().findings] == ["wrong mode"]


WITHOUT_LOADER = "for _ in range({}): step(F.cross_entropy(model(X[:8]), Y[:8]), optimizer)\n"


@pytest.mark.parametrize("trial", ["model(X)", "for _ in range(3): model(X)", "mlp()(X)"])
def test_a_trial_call_that_only_the_loss_gives_away_costs_one_update(trial, tmp_path):
    set_up = f"{SET_UP}model[1] = nn.BatchNorm1d(32, affine=False)\n{trial}\n"
    run = logged(tmp_path, set_up + WITHOUT_LOADER.format(12))
    assert (run.recorded, run.warnings) == ([1, 9], [])
    assert run.graph().modules[""].flops == run.graph("update_9").modules[""].flops == FLOPS


def test_a_trial_call_before_the_optimizer_costs_none(tmp_path):
    set_up = "model = mlp(); model(X); optimizer = torch.optim.Adam(model.parameters())\n"
    run = logged(tmp_path, set_up + WITHOUT_LOADER.format(2))
    assert (run.recorded, run.graph().modules[""].flops) == ([0], FLOPS)


def test_a_single_update_after_a_trial_call_still_gets_a_graph(tmp_path):
    assert logged(tmp_path, f"{SET_UP}model(X)\n{WITHOUT_LOADER.format(1)}").recorded == [0]


@pytest.mark.parametrize("fetch", ["next(others)", "next(iter(loader))"])
def test_a_loader_that_begins_inside_the_step_does_not_cut_its_graph(fetch, tmp_path):
    body = f"""
def endless():
    while True: yield from loader
others = endless()
for x, y in loader:
    first = model(x)
    step(F.cross_entropy(first + model({fetch}[0]), y), optimizer)
"""
    run = logged(tmp_path, SET_UP + body)
    assert (run.recorded, run.warnings) == ([1, 9], [])
    assert run.graph().modules[""].flops == run.graph("update_9").modules[""].flops == 2 * FLOPS


def test_a_teacher_ahead_of_a_second_loader_is_in_the_later_graphs(tmp_path):
    body = """
teacher = mlp()
for x, _ in loader:
    with torch.no_grad(): wanted = teacher(x)
    step(F.mse_loss(model(x + next(iter(loader))[0]), wanted), optimizer)
"""
    assert logged(tmp_path, SET_UP + body).graph("update_9").modules["teacher"].flops == FLOPS


@pytest.mark.parametrize(
    ("last", "names"), [("head.eval()", {"body", "head"}), ("locals()", {"Sequential", "Linear"})]
)
def test_the_models_of_a_function_are_all_drawn(last, names, tmp_path):
    body = f"""
def main():
    body, head = mlp().requires_grad_(False), nn.Linear(4, 4)
    optimizer = torch.optim.Adam(head.parameters())
    for x, y in loader:
        with torch.no_grad(): h = body(x)
        step(F.cross_entropy(head(h), y), optimizer)
    {last}
main()
"""
    modules = set(logged(tmp_path, body).graph().modules)
    assert names <= modules or {"body", "head"} <= modules  # from 3.13 on, all locals can be read


def test_a_layer_that_trains_itself_inside_a_module_without_weights(tmp_path):
    body = """
class Layer(nn.Linear):
    def fit(self):
        optimizer = torch.optim.Adam(self.parameters())
        for x, y in loader: step(F.cross_entropy(x @ self.weight.T + self.bias, y), optimizer)
class Net(nn.Module):
    def fit(self):
        for layer in self.layers: layer.fit()
net = Net(); net.layers = [Layer(16, 4)]; net.fit()
"""
    run = logged(tmp_path, body)
    assert (run.recorded, run.graph().modules[""].parameters) == ([1, 9], 68)


def test_a_model_that_no_variable_shows_is_found_by_its_call(tmp_path):
    body = """
def hidden(head): return (lambda x: head(x)), head.parameters()
head, weights = hidden(nn.Linear(4, 4))
optimizer.add_param_group({"params": weights})
for x, y in loader: step(F.cross_entropy(head(model(x)), y), optimizer)
"""
    run = logged(tmp_path, SET_UP + body)
    assert (run.recorded, run.warnings) == ([0, 9], [])
    for graph in (run.graph(), run.graph("update_9")):
        assert graph.modules["Linear"].update_ratio > 0 < graph.modules["model"].update_ratio


def test_a_target_network_that_comes_first_is_in_every_graph(tmp_path):
    body = """
target = copy.deepcopy(model)
for _ in range(12):
    with torch.no_grad(): wanted = target(X[8:16])
    step(F.mse_loss(model(X[:8]), wanted), optimizer)
"""
    run = logged(tmp_path, SET_UP + body)
    assert (run.recorded, run.warnings) == ([0, 9], [])
    for graph in (run.graph(), run.graph("update_9")):
        assert graph.modules["target"].flops == graph.modules["model"].flops == FLOPS


def test_a_model_of_the_set_up_is_freed_as_it_is_deleted(tmp_path):
    body = """
import weakref
encoder = mlp(); alive = weakref.ref(encoder)
with torch.no_grad(): encoder(X)
del encoder; print(alive())
"""
    assert logged(tmp_path, body + SET_UP + LOOP).recorded == [0, 9]
