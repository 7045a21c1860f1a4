"""Runs small training scripts under plain Python, `run` and `check python`, each in a fork."""

import multiprocessing
import os
import re
import runpy
import subprocess
import sys
import textwrap
from pathlib import Path
from typing import NamedTuple

from fairseq_graphlog import load
from fairseq_graphlog._cli import main
from fairseq_graphlog._launch import interception, kernel
from tests.support import in_place
from tests.support.callbacks import tags
from tests.support.runs import CHECKOUT, ENVIRONMENT

_FORKS = multiprocessing.get_context("forkserver")
_FORKS.set_forkserver_preload(
    [
        __name__,
        "torch._dynamo",
        "fairseq_graphlog._launch.dry_run",
        "fairseq_graphlog._training.script.leaks",
    ]
)
_KERNEL = {
    "overlay": (kernel, "overlay"),
    "interception": (interception, "install_filter"),
    "landlock": (kernel, "landlock_version"),
}
_HEAD = """\
import copy, random, sys
import torch
import torch.nn.functional as F
from torch import nn

torch.set_num_threads(1)
torch.manual_seed(0)
random.seed(0)
X, Y = torch.randn(96, 16), torch.randint(4, (96,))
loader = torch.utils.data.DataLoader(torch.utils.data.TensorDataset(X, Y), 8, shuffle=True)

def mlp(inputs=16, outputs=4):
    return nn.Sequential(nn.Linear(inputs, 32), nn.ReLU(), nn.Dropout(0.1), nn.Linear(32, outputs))

def step(loss, optimizer):
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()  # steps

"""
_TAIL = """
modules = [x for x in globals().values() if isinstance(x, nn.Module)]
print([x.detach().double().sum().item().hex() for each in modules for x in each.parameters()])
print(torch.rand(1).item(), random.random())
"""


class Result(NamedTuple):
    folder: Path
    status: int
    out: str
    err: str

    def graph(self, tag=None):
        """Return the tagged graph, or else the first."""
        step = None if tag else [*self.recorded, 0][0]
        return load(self.folder / "runs/graphlog", step=step, tag=tag)

    @property
    def tags(self):
        return tags(self.folder / "runs/graphlog")

    @property
    def recorded(self):
        return [int(each) for each in re.findall(r"wrote the graph of update (\d+)", self.err)]

    @property
    def warnings(self):
        return re.findall("graphlog WARNING: (.*)", self.err)


def write(folder, body):
    """Write `train.py`: some data and helpers, the body, and a line that prints the bits."""
    (folder / "train.py").write_text(_HEAD + textwrap.dedent(body) + _TAIL)


def line_of(folder, marker):
    lines = (folder / "train.py").read_text().splitlines()
    (number,) = [n for n, line in enumerate(lines, 1) if line.endswith(f"# {marker}")]
    return f"train.py:{number}"


def forked(folder, *words, lacking=(), env=()):
    """Run our command or, without one, `train.py` itself. torch is imported already.

    `lacking` names the keys of `_KERNEL` that the guard is to do without, as on an old kernel.
    """
    process = _FORKS.Process(target=_in_fork, args=(folder, list(words), lacking, env))
    process.start()
    process.join(200)
    process.kill()
    return Result(folder, process.exitcode, *((folder / x).read_text() for x in ("out", "err")))


def _in_fork(folder, words, lacking, env):
    os.chdir(folder)
    for number, name in ((1, "out"), (2, "err")):
        os.dup2(os.open(name, os.O_WRONLY | os.O_CREAT | os.O_TRUNC), number)
    sys.path.insert(0, "")
    os.environ.update(env, PATH=ENVIRONMENT["PATH"])
    for name in lacking:
        setattr(*_KERNEL[name], lambda *_: 0)
    in_place.install()
    sys.exit(main(words) if words else runpy.run_path("train.py", run_name="__main__") and 0)


def logged(folder, body, *options):
    """Run a script under `run`, and see that it prints the same bits as without."""
    write(folder, body)
    plain, ours = forked(folder), forked(folder, "run", *options, "train.py")
    assert (plain.status, ours.status) == (0, 0), plain.err + ours.err
    assert ours.out == plain.out
    return ours


def checked(folder, body, *options):
    write(folder, body)
    return forked(folder, "check", *options, "python", "train.py")


def python(folder, *words, **env):
    """Run a new Python, which has imported nothing."""
    done = subprocess.run(
        [sys.executable, *map(str, words)],
        cwd=folder,
        env={**ENVIRONMENT, "PYTHONPATH": str(CHECKOUT), **env},
        capture_output=True,
        text=True,
        timeout=300,
    )
    return Result(folder, done.returncode, done.stdout, done.stderr)
