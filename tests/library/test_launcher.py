"""`run` and `check` start the command as it was typed. These tests start new processes."""

import json
import os
import signal
import subprocess
import sys
import time

import pytest

from fairseq_graphlog import load
from fairseq_graphlog._launch.command import command_to_check
from tests.support.callbacks import free_port
from tests.support.models import needs_compile, needs_torchscript
from tests.support.runs import CHECKOUT, ENVIRONMENT
from tests.support.scripts import forked, logged, python, write

RUN = ("-m", "fairseq_graphlog", "run")
CHECK = ("-m", "fairseq_graphlog", "check")
NOT_SEEN = "the command was not seen to train: "
TRAIN = """
def train(*_, rate=0.1):
    model = mlp(); optimizer = torch.optim.SGD(model.parameters(), rate)
    for x, y in loader: step(F.cross_entropy(model(x), y), optimizer)
"""
ABOUT_ITSELF = """\
import atexit, sys
before = sorted(x for x in sys.modules if "graphlog" not in x and x not in ("__future__", "atexit"))
import sitecustomize
print(sys.argv, sys.path, sitecustomize.OWN, before, sys.excepthook is sys.__excepthook__)
"""


def both(folder, *words, **env):
    plain, ours = python(folder, *words, **env), python(folder, *RUN, "python", *words, **env)
    lines = [x for x in ours.err.splitlines(True) if not x.startswith("graphlog ")]
    assert (ours.status, ours.out, "".join(lines)) == (plain.status, plain.out, plain.err)
    return ours


def test_a_python_without_torch_is_left_as_it_is(tmp_path):
    (tmp_path / "train.py").write_text(ABOUT_ITSELF)
    (site := tmp_path / "site").mkdir()
    (site / "sitecustomize.py").write_text("OWN = True")
    run = both(tmp_path, "train.py", "--help", "--at=x", "--", PYTHONPATH=f"{site}:{CHECKOUT}")
    assert run.status == 0, run.err
    assert [each.partition(".")[0] for each in run.warnings] == [
        f"{NOT_SEEN}no Python was seen to import torch"
    ]


@pytest.mark.parametrize(
    "words",
    [
        "code/train.py",
        "-m code.train",
        "-- python -u code/train.py",
        "A=b code/job.sh",
        "code/plain.sh",
        "code",
    ],
)
def test_each_way_to_name_a_script(words, tmp_path):
    (code := tmp_path / "code").mkdir()
    for name in ("train.py", "__main__.py"):
        (code / name).write_text("import sys; print(sys.argv[1:])")
    for name in ("job.sh", "plain.sh"):
        (code / name).write_text('python code/train.py "$@"')
    (code / "__init__.py").touch()
    (code / "job.sh").chmod(0o755)
    run = python(tmp_path, *RUN, *words.split(), "--at", "x")
    assert (run.status, run.out) == (0, "['--at', 'x']\n"), run.err


def test_a_launchers_local_rank_goes_to_the_script(tmp_path):
    (tmp_path / "train.py").write_text("import sys; print(sys.argv[1:])")
    run = python(
        tmp_path, *RUN[:2], "--local-rank=1", "run", "--at", "0", "train.py", "x", RANK="1"
    )
    assert (run.out, run.err) == ("['--local-rank=1', 'x']\n", "")


@pytest.mark.parametrize(
    ("source", "status"),
    [
        ("raise SystemExit(3)", 3),
        ("raise SystemExit('no data')", 1),
        ("def f(:", 1),
        ("raise KeyboardInterrupt", -signal.SIGINT),
        ("import os; os._exit(0)", 0),
        ("import os; os.kill(os.getpid(), 9)", -signal.SIGKILL),
        ("import os; os.wait()", 1),  # it has no child of ours to wait for
    ],
)
def test_it_ends_as_under_python_and_says_that_nothing_trained(source, status, tmp_path):
    (tmp_path / "train.py").write_text(source)
    (temporary := tmp_path / "tmp").mkdir()
    run = both(tmp_path, "train.py", TMPDIR=str(temporary))
    assert (run.status, [x.startswith(NOT_SEEN) for x in run.warnings]) == (status, [True])
    assert not list(temporary.iterdir())


@pytest.mark.parametrize("send", [os.kill, os.killpg])
def test_a_signal_reaches_the_command_once(send):
    code = (
        "import signal, time; signal.signal(15, lambda *_: print('got it', flush=True))\n"
        "print(flush=True); time.sleep(0.5)"
    )
    command = [sys.executable, *RUN, "python", "-c", code]
    options = {"cwd": CHECKOUT, "env": ENVIRONMENT, "start_new_session": True, "text": True}
    with subprocess.Popen(command, stdout=subprocess.PIPE, **options) as process:
        process.stdout.readline()
        send(process.pid, signal.SIGTERM)
        assert (process.stdout.read(), process.wait()) == ("got it\n", 0)


def test_a_shell_keeps_its_own_handling_of_a_closed_pipe(tmp_path):
    run = python(tmp_path, *RUN, "sh", "-c", "yes | head -n 1")
    assert (run.out, len(run.err.splitlines())) == ("y\n", 1)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ([], "name the command"),
        (["missing.py"], "there is no script missing.py"),
        (["missing", "train.py"], "there is no command missing"),
        (["python", "Train.IPYNB"], "is a notebook"),
        (["--lr", "1", "train.py"], "unknown option --lr"),
        (["--at", "x", "train.py"], "--at takes update numbers"),
        (["--ignore", "no grad", "train.py"], "is not a kind of finding"),
        (["--logdir", "train.py/logs", "train.py"], "--logdir must be a folder"),
        (["--logdir", "/proc/logs", "train.py"], "cannot be written to"),
        (["--logdir", "hdfs://host/logs", "train.py"], "--logdir takes a folder"),
        (["--logdir"], "--logdir: expected one argument"),
        (["-m"], "-m needs the name of a module"),
    ],
)
def test_a_bad_command_is_one_line(words, message, tmp_path):
    (tmp_path / "train.py").touch()
    run = forked(tmp_path, "run", *words)
    assert (run.status, run.err.count("\n"), message in run.err) == (2, 1, True), run.err


@pytest.mark.parametrize(
    ("typed", "started"),
    [
        ("torchrun -m fairseq_cli.train x", "env WORLD_SIZE=1 PYTHON -m fairseq_cli.train x"),
        ("A=0,1 srun fairseq-train x", "env A=0,1 OURS x"),
        ("env A=b fairseq-train x", "env A=b fairseq-train x"),
        ("env A=b torchrun fairseq-train x", "env A=b WORLD_SIZE=1 OURS x"),
        ("-m fairseq_cli.hydra_train -m a=b", "PYTHON -m fairseq_cli.hydra_train a=b"),
        ("nowhere --arch lstm", "OURS nowhere --arch lstm"),
        ("--cpu . --arch lstm", "OURS --cpu . --arch lstm"),
        ("-m task.data=x", "OURS task.data=x"),
        ("env torchrun train.py --arch lstm", "env torchrun train.py --arch lstm"),
    ],
)
def test_only_fairseqs_own_programs_lose_their_launcher(typed, started, monkeypatch):
    monkeypatch.setenv("PATH", os.defpath)
    words = command_to_check(typed.split())
    if "-c" in words:
        words[words.index(sys.executable) : words.index("-c") + 2] = ["OURS"]
    assert " ".join(words).replace(sys.executable, "PYTHON") == started


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--json python train.py", "unknown option --json"),
        ("sbatch job.sh", "out of check's reach"),
        ("A=b sbatch job.sh", "out of check's reach"),
    ],
)
def test_check_refuses_what_it_cannot_start(words, message, tmp_path):
    run = forked(tmp_path, "check", *words.split())
    assert (run.status, message in run.err) == (2, True), run.err


def test_a_step_that_raises_is_drawn_and_its_traceback_is_the_scripts(tmp_path):
    write(tmp_path, "for x, _ in loader: mlp()(x).backward()")
    run = both(tmp_path, "train.py")
    assert (run.status, [each.kind for each in run.graph().findings]) == (1, ["failed"])


def test_a_script_notices_nothing_after_a_graph_is_written(tmp_path):
    for name in ("statistics", "csv", "html"):
        (tmp_path / f"{name}.py").write_text("OWN = True")
    body = f"""{TRAIN}
import statistics
train()
import csv, html
torch.multiprocessing.set_start_method("spawn")
print(statistics.OWN, csv.OWN, html.OWN, "google.protobuf" in sys.modules, sys.path)
"""
    write(tmp_path, body)
    run = both(tmp_path, "train.py")
    assert (run.recorded, run.warnings) == ([0, 9], []), run.err


@needs_compile
def test_clipping_can_be_compiled(tmp_path):
    body = """
is_whole = torch.__version__ >= "2.13"  # 2.10 cannot
clip = torch.compile(nn.utils.clip_grad_norm_, backend="eager", fullgraph=is_whole)
(model := mlp())(X).sum().backward()
print(clip(list(model.parameters()), 1.0))
"""
    assert logged(tmp_path, body).recorded == [0]


@needs_torchscript
def test_torchscript_can_call_backward(tmp_path):
    body = """
@torch.jit.script
def back(loss: torch.Tensor):
    torch.autograd.backward(loss)
back(mlp()(X).sum())
"""
    assert "Error" not in logged(tmp_path, body).err


def test_each_forked_worker_that_trains_gets_a_run(tmp_path):
    body = f"""{TRAIN}
import functools, multiprocessing
mlp()(X)
for rate in (0.1, 0):
    worker = multiprocessing.get_context("fork").Process(target=train, kwargs=dict(rate=rate))
    worker.start(); worker.join()
"""
    run = logged(tmp_path, body)
    assert (run.recorded, len(run.warnings)) == ([0, 9, 0, 9], 1), run.err
    assert not run.graph("update_9").findings
    second = load(tmp_path / "runs/graphlog/process_2", tag="update_9")
    assert [each.kind for each in second.findings] == ["no update"]


@pytest.mark.parametrize(("rank", "warnings"), [("0", 1), ("8", 0)])
def test_training_without_a_graph_is_explained_only_on_the_first_machine(rank, warnings, tmp_path):
    write(
        tmp_path, f"import os; os.environ['RANK'] = '{rank}'{TRAIN}train(); del os.environ['RANK']"
    )
    run = forked(tmp_path, "run", "--at", "100", "train.py")
    assert ["training ended before" in each for each in run.warnings] == [True] * warnings


def test_ignore_accepts_a_finding_under_run(tmp_path):
    logdir = (tmp_path / "my logs").as_uri()
    run = logged(tmp_path, f"{TRAIN}train(rate=0)", "--ignore", "No", "update", "--logdir", logdir)
    (finding,) = load(tmp_path / "my logs", tag="update_9").findings
    assert (run.warnings, finding.kind, finding.level) == ([], "no update", "info")


def test_a_shell_script_is_followed_through_its_helpers_and_a_spawn(tmp_path):
    write(tmp_path, f"{TRAIN}if __name__ == '__main__': torch.multiprocessing.spawn(train)")
    (tmp_path / "job.sh").write_text("python -c 'print(1)'\npython train.py\nexit 7")
    run = python(tmp_path, *RUN, "bash", "job.sh")
    assert (run.status, run.recorded, run.warnings) == (7, [0, 9], []), run.err


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_a_killed_check_leaves_no_process_and_no_file(number, tmp_path):
    (temporary := tmp_path / "tmp").mkdir()
    script = "setsid sleep 100 & echo new > new; echo started; sleep 100"
    env = {**ENVIRONMENT, "PYTHONPATH": str(CHECKOUT), "TMPDIR": str(temporary)}
    options = {"cwd": tmp_path, "env": env, "start_new_session": True, "text": True}
    # A shell starts a background job with SIGINT ignored, and its children inherit that.
    options["preexec_fn"] = lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)
    command = [sys.executable, *CHECK, "sh", "-c", script]
    with subprocess.Popen(command, stderr=subprocess.PIPE, **options) as process:
        assert "started\n" in iter(process.stderr.readline, "")
        began = time.monotonic()
        os.killpg(process.pid, number)
        process.stderr.read()  # it ends only when all who hold the pipe have
    assert (process.returncode, time.monotonic() - began < 90) == (-number, True)
    assert list(tmp_path.rglob("*")) == [temporary]


def test_check_stops_a_command_that_never_trains(tmp_path):
    run = python(tmp_path, *CHECK, "--timeout", "1", "--format", "json", "sleep", "100")
    assert (run.status, "after 1 seconds" in json.loads(run.out)["error"]) == (2, True)


TWO_RANKS = """
import os
torch.distributed.init_process_group("gloo")
model = mlp(); model.register_buffer("count", torch.zeros(1))  # DDP broadcasts it in each call
model = nn.parallel.DistributedDataParallel(model)
optimizer = torch.optim.Adam(model.parameters())
for x, y in loader: step(F.cross_entropy(model(x + int(os.environ["RANK"])), y), optimizer)
os.write(1, f"{sum(x.double().sum().item() for x in model.parameters()).hex()}\\n".encode())
torch.distributed.barrier()
os._exit(0)  # at a normal exit, gloo's threads now and then abort
"""


def torchrun(folder, before, *words):
    start = ["-m", "torch.distributed.run", "--nproc_per_node", 2, "--master_addr", "127.0.0.1"]
    start += ["--master_port", free_port()]
    run = python(folder, *before, *start, *words, GLOO_SOCKET_IFNAME="lo")
    assert run.status == 0, run.err
    return run, [line for line in run.out.splitlines() if "0x" in line]


@pytest.mark.full
@pytest.mark.parametrize(("before", "after"), [(RUN, ()), ((), RUN)], ids=["around", "inside"])
def test_under_torchrun_only_the_first_rank_writes(before, after, tmp_path):
    write(tmp_path, TWO_RANKS)
    _, plain = torchrun(tmp_path, (), "train.py")
    ours, bits = torchrun(tmp_path, before, *after, "train.py")
    assert (bits, len(bits), ours.recorded, ours.warnings) == (plain, 2, [0, 9], [])
    assert list(ours.graph().modules) == ["", "0", "1", "2", "3"]


@pytest.mark.full
def test_check_of_two_ranks_needs_no_collective_of_its_own(tmp_path):
    write(tmp_path, TWO_RANKS)
    run, bits = torchrun(tmp_path, CHECK, *RUN, "train.py")
    assert ("Checked: gradients, optimizer" in run.out, bits) == (True, [])
    assert "Checked: batch leak" in run.out
    assert [each.name for each in tmp_path.iterdir()] == ["train.py"]


def test_an_error_of_the_data_after_a_backward_pass_is_not_blamed_on_that_pass(tmp_path):
    body = """
model = mlp(); optimizer = torch.optim.Adam(model.parameters())
loader.collate_fn = lambda x, f=loader.collate_fn: 1 / (model[0].weight.grad is None) and f(x)
for x, y in loader:
    F.cross_entropy(model(x), y).backward()
"""
    write(tmp_path, body)
    run = forked(tmp_path, "run", "train.py")
    assert "ZeroDivisionError" in run.err and "backward pass" not in run.err, run.err
