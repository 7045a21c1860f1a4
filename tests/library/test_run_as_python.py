"""`run` runs a script as Python would. These tests start new processes, most without torch."""

import signal

import pytest

from tests.support.callbacks import free_port
from tests.support.scripts import forked, python, write

RUN = ("-m", "fairseq_graphlog", "run")
ABOUT_ITSELF = """\ufeff"The docstring."\r
import atexit, multiprocessing, pickle, sys\r
import statistics, csv\r
class Own: pass\r
def work(x): return type(x).__name__\r
if __name__ == "__main__":\r
    atexit.register(lambda: print("at exit", Own.__module__))\r
    print(sys.argv, sys.path[0], __file__, __spec__ and __spec__.name, __package__, __doc__)\r
    print(sorted(globals()), statistics.OWN, csv.OWN, {"numpy", "torch"} & set(sys.modules))\r
    with multiprocessing.get_context("spawn").Pool(1) as pool:\r
        print(pool.apply(work, [pickle.loads(pickle.dumps(Own()))]))\r
"""


def both(folder, *words):
    plain, ours = python(folder, *words), python(folder, *RUN, *words)
    lines = [x for x in ours.err.splitlines(True) if not x.startswith("graphlog ")]
    assert (ours.status, ours.out, "".join(lines)) == (plain.status, plain.out, plain.err)
    return ours


@pytest.mark.parametrize("program", [["code/train.py"], ["-m", "train"], ["code"]])
def test_the_script_sees_what_it_sees_under_python(program, tmp_path):
    (code := tmp_path / "code").mkdir()
    for name in ("train.py", "__main__.py"):
        source = ABOUT_ITSELF if name == "train.py" else ABOUT_ITSELF.partition("    with")[0]
        (code / name).write_bytes(source.encode())
    for name in ("statistics.py", "csv.py"):
        (code / name).write_text("OWN = True")
    folder = code if program[0] == "-m" else tmp_path
    run = both(folder, *program, "--help", "--logdir", "own", "--at=x", "-m", "--")
    assert (run.status, run.out.splitlines()[-1]) == (0, "at exit __main__")
    assert run.warnings == ["no graph was logged: the script did not import torch"]


@pytest.mark.parametrize(
    ("source", "status"),
    [
        ("exit()", 0),
        ("raise SystemExit(3)", 3),
        ("raise SystemExit('no data')", 1),
        ("try: open('missing')\nexcept OSError: raise BrokenPipeError", 1),
        ("import sys; sys.excepthook = lambda *x: print(x[2].tb_frame.f_code.co_name); 1 / 0", 1),
        ("def f(:", 1),
        ("raise KeyboardInterrupt", -signal.SIGINT),
        ("import os; os.kill(os.getpid(), 15)", -signal.SIGTERM),
    ],
)
def test_it_ends_as_under_python(source, status, tmp_path):
    (tmp_path / "train.py").write_text(source)
    assert both(tmp_path, "train.py").status == status


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ([], "name the script"),
        (["missing.py"], "there is no script missing.py"),
        (["--lr", "1", "train.py"], "unknown option --lr"),
        (["--at", "x", "train.py"], "--at takes update numbers"),
        (["--logdir", "train.py", "train.py"], "--logdir must be a folder"),
        (["--logdir"], "--logdir needs a value"),
        (["-m"], "-m needs the name of a module"),
    ],
)
def test_a_bad_command_is_one_line(words, message, tmp_path):
    (tmp_path / "train.py").touch()
    run = forked(tmp_path, "run", *words)
    assert (run.status, run.err.count("\n"), message in run.err) == (2, 1, True)


def test_a_step_that_raises_is_drawn_and_its_traceback_is_the_scripts(tmp_path):
    write(tmp_path, "for x, _ in loader: mlp()(x).backward()")
    run = both(tmp_path, "train.py")
    assert (run.status, [each.kind for each in run.graph().findings]) == (1, ["failed"])


def test_workers_that_cannot_be_followed_are_named(tmp_path):
    write(tmp_path, "torch.multiprocessing.start_processes(print, start_method='fork')")
    (warning,) = forked(tmp_path, "run", "train.py").warnings
    assert "torchrun --nproc-per-node N -m fairseq_graphlog run" in warning


@pytest.mark.full
def test_under_torchrun_only_the_first_rank_writes(tmp_path):
    body = """
    import os
    torch.distributed.init_process_group("gloo")
    model = nn.parallel.DistributedDataParallel(mlp())
    optimizer = torch.optim.Adam(model.parameters())
    for x, y in loader: step(F.cross_entropy(model(x + int(os.environ["RANK"])), y), optimizer)
    os.write(1, f"{sum(x.double().sum().item() for x in model.parameters()).hex()}\\n".encode())
    torch.distributed.barrier()
    os._exit(0)  # at a normal exit, gloo's threads now and then abort
    """
    write(tmp_path, body)

    def launch(*words):
        start = ["-m", "torch.distributed.run", "--nproc_per_node", 2, "--master_addr", "127.0.0.1"]
        run = python(
            tmp_path, *start, "--master_port", free_port(), *words, GLOO_SOCKET_IFNAME="lo"
        )
        assert run.status == 0, run.err
        return run, [line for line in run.out.splitlines() if "0x" in line]

    (_, plain), (ours, bits) = launch("train.py"), launch(*RUN, "train.py")
    assert (bits, len(bits), ours.recorded, ours.warnings) == (plain, 2, [0, 9], [])
    assert list(ours.graph().modules) == ["", "0", "1", "2", "3"]
