"""`check python` stops a script in time, and gives the verdict that it gives under fairseq."""

import json

import pytest

from tests.library.test_run_loops import GAN, LOOP, ONE_MODEL, SET_UP
from tests.support.scripts import checked, forked, line_of

CHECKED = "Checked: gradients, optimizer, loss, modes and scale (update 0 and 1, cpu)."
LANGUAGE_MODEL = """
class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.out = nn.Embedding(20, 16), nn.Linear(16, 20)
        size = 8 if {looks_ahead} else 16
        self.rnn = nn.GRU(16, size, bidirectional={looks_ahead}, batch_first={batch_first})
    def forward(self, tokens): return self.out(self.rnn(self.embed(tokens))[0])
model = Model(); optimizer = torch.optim.Adam(model.parameters())
for text in torch.utils.data.DataLoader(torch.randint(20, (64, 9)), 8):
    x, y = (text[:, :-1], text[:, 1:]) if {batch_first} else (text.t()[:-1], text.t()[1:])
    step(F.cross_entropy(model(x).flatten(0, 1), y.flatten()), optimizer)
"""


def test_nothing_is_saved_however_hard_the_script_tries(tmp_path):
    body = f"""
import atexit, pathlib
save = pathlib.Path("saved").touch
atexit.register(save)
loader = type(loader)(loader.dataset, 8, num_workers=1, multiprocessing_context="fork")
print("training")
try:
    {LOOP}
except BaseException: save()
finally: save()
"""
    run = checked(tmp_path, SET_UP + body)
    assert (run.status, run.err, run.out.splitlines()[0]) == (0, "training\n", CHECKED)
    assert "Checked: batch leak" in run.out
    assert {each.name for each in tmp_path.iterdir()} == {"train.py", "out", "err"}


def test_a_worker_that_trains_is_checked_and_stopped(tmp_path):
    body = f"""
import multiprocessing
def fit(_):
    while True:
        {LOOP.strip()}
with multiprocessing.get_context("fork").Pool(2) as pool: pool.map(fit, [0, 1])
"""
    run = checked(tmp_path, SET_UP + body)
    assert (run.status, run.err, "Checked: gradients, optimizer" in run.out) == (0, "", True)


@pytest.mark.parametrize(
    "step",
    [
        "model(X); [x.data.add_(torch.randn_like(x), alpha=0.01) for x in model.parameters()]",
        "w = model[3].bias; w.data -= torch.autograd.grad(model(X).mean(), w)[0]",
    ],
    ids=["evolution", "autograd.grad"],
)
def test_a_job_whose_updates_are_not_recognised_is_stopped(step, tmp_path):
    run = checked(tmp_path, f"model = mlp()\nwhile True: {step}")
    assert (run.status, "before any update" in run.err) == (2, True), run.err


def test_an_optimizer_of_a_replaced_model_is_a_warning_and_no_error(tmp_path):
    run = checked(tmp_path, f"{SET_UP}\nmodel = mlp()\nfor _ in range(2):\n    {LOOP.strip()}")
    assert (run.status, run.out.count("warning: ")) == (1, 1), run.out + run.err
    assert "warning: not optimized: " in run.out
    assert "(update 0 to 19, cpu)" in run.out


def test_a_warning_as_json_and_accepted(tmp_path):
    body = "for x, y in loader: F.cross_entropy(model(x), y).backward(); optimizer.step()  # stale"
    run = checked(tmp_path, SET_UP + body, "--format", "json")
    found = [(each["kind"], each["source"]) for each in json.loads(run.out)["findings"]]
    assert (run.status, found) == (1, [("stale gradient", line_of(tmp_path, "stale"))])
    run = forked(tmp_path, "check", "--ignore", "Stale-Gradient", "python3", "-u", "train.py")
    assert (run.status, "No warnings, 1 accepted" in run.out) == (0, True)


@pytest.mark.parametrize(
    ("body", "reason"),
    [
        ("model(X)", "it called a model, but no backward pass"),
        ("for x, _ in loader: model(x).sum().backward()", "the script ended before any update"),
        ("model(X); open('missing')", "No such file"),
        ("sys.exit('no data')", "the command exited with 1"),
        ("model(X.t())", "mat1 and mat2"),
    ],
)
def test_a_script_without_an_update_could_not_be_checked(body, reason, tmp_path):
    run = checked(tmp_path, SET_UP + body)
    assert (run.status, reason in run.err.splitlines()[-1]) == (2, True), run.err
    assert ("Checked" in run.out, "failed" in run.out) == (False, "mat1" in reason)
    assert "fairseq_graphlog/" not in run.err


HEALTHY = {
    "gan": GAN,
    "accumulation": SET_UP + ONE_MODEL["accumulation"],
    "recorded by the script": SET_UP
    + """
import fairseq_graphlog
for x, y in loader:
    with fairseq_graphlog.record(model): step(F.cross_entropy(model(x), y), optimizer)
""",
    "batch norm": SET_UP
    + "model[1] = nn.BatchNorm1d(32, affine=False, track_running_stats=False)\n"
    + LOOP,
    "a loss for each of the pairs' rows": """
class Model(nn.Sequential):
    def forward(self, x): return -((z := super().forward(x)) @ z.t()).log_softmax(1).diagonal()
model = Model(mlp()); optimizer = torch.optim.Adam(model.parameters())
for x, _ in loader: step(model(x).mean(), optimizer)
""",
    "helpers that were never frozen": SET_UP
    + """
target, judge = mlp(), mlp(4).eval()
for x, _ in loader: step(F.mse_loss(judge(model(x)), target(x).detach()), optimizer)
""",
    "contrastive": """
class Model(nn.Sequential):
    def forward(self, a, b): return super().forward(a) @ super().forward(b).t()
model = Model(mlp()); optimizer = torch.optim.Adam(model.parameters())
for x, _ in loader: step(F.cross_entropy(model(x, x + 0.1), torch.arange(8)), optimizer)
""",
}


@pytest.mark.parametrize("case", HEALTHY)
def test_a_healthy_script(case, tmp_path):
    run = checked(tmp_path, HEALTHY[case])
    assert (run.status, CHECKED in run.out, run.err) == (0, True, ""), run.out


@pytest.mark.parametrize(
    ("looks_ahead", "batch_first", "status", "text"),
    [
        (False, True, 0, "Checked: future leak (by changing `tokens`"),
        (True, True, 1, "warning: future leak"),
        (False, False, 0, "Checked: future leak (by changing `tokens`"),
        (True, False, 1, "warning: future leak"),
    ],
)
def test_the_targets_tell_which_axis_is_time(looks_ahead, batch_first, status, text, tmp_path):
    run = checked(tmp_path, LANGUAGE_MODEL.format(looks_ahead=looks_ahead, batch_first=batch_first))
    assert (run.status, text in run.out) == (status, True), run.out


def test_a_second_model_that_the_optimizer_lacks(tmp_path):
    run = checked(tmp_path, SET_UP + "head = mlp(4)\n" + LOOP.replace("model(x)", "head(model(x))"))
    assert (run.status, "warning: not optimized: no optimizer holds head" in run.out) == (1, True)


def test_a_loader_tells_which_axis_is_the_batch(tmp_path):
    run = checked(tmp_path, SET_UP + "model[1] = nn.Softmax(0)\n" + LOOP)
    assert (run.status, "warning: batch leak" in run.out) == (1, True)
