"""`run`, `check python` and `watch` on a script that trains with fairseq."""

import re

import pytest

from fairseq_graphlog import load
from tests.support.scripts import python

pytestmark = pytest.mark.sweep  # each run imports fairseq

SCRIPT = """
import sys, fairseq_cli.train, fairseq.trainer
train_step = fairseq.trainer.Trainer.train_step
def step(trainer, *args, **kwargs):
    result = train_step(trainer, *args, **kwargs)
    print("bits", sum(x.double().sum().item() for x in trainer.get_model().parameters()).hex())
    return result
fairseq.trainer.Trainer.train_step = step
fairseq_cli.train.cli_main()
"""
# A fork whose trainer lacks a method that we hook.
FORK = """
import importlib.machinery as m
load = m.SourceFileLoader.exec_module
def edit(loader, module):
    load(loader, module)
    if module.__name__ == "fairseq.trainer": del module.Trainer._log_oom
m.SourceFileLoader.exec_module = edit
"""


def launch(fairseq, folder, *words, updates=2):
    arguments = fairseq.arguments("transformer", folder)
    run = python(folder, *words, *arguments, "--max-update", updates, "--no-save")
    assert run.status == 0, run.err
    return run, [line for line in run.out.splitlines() if line.startswith("bits")]


@pytest.mark.parametrize("head", ["", FORK], ids=["hookable", "fork"])
def test_a_trainer_is_followed_with_or_without_its_adapter(head, fairseq, tmp_path):
    (tmp_path / "own.py").write_text(head + SCRIPT)
    run, bits = launch(fairseq, tmp_path, "-m", "fairseq_graphlog", "run", "own.py")
    assert bits == launch(fairseq, tmp_path, "own.py")[1] != []
    assert (run.recorded, "plain training loop" in run.err) == ([0], bool(head))
    assert run.graph().modules["decoder.layers.0"].update_ratio > 0
    assert [each for each in run.graph().findings if each.level == "warning"] == []
    run, bits = launch(fairseq, tmp_path, "-m", "fairseq_graphlog", "check", "python", "own.py")
    assert "Checked: gradients, optimizer" in run.out
    assert "Checked: future leak (by changing `prev_output_tokens`" in run.out


def test_with_the_flag_on_run_adds_nothing(fairseq, tmp_path):
    words = ["-m", "fairseq_graphlog", "run", "-m", "fairseq_cli.train", "--log-graph"]
    run, _ = launch(fairseq, tmp_path, *words)
    assert (run.recorded, (tmp_path / "runs").exists()) == ([0], False)
    assert load(tmp_path / "tb").modules["decoder"].flops


# Two blocks follow a trainer that has stepped before them, and it goes on after them.
WATCHED = """
import sys, fairseq.trainer, fairseq_graphlog
unwatched = fairseq.trainer.Trainer.train_step
def watched(trainer, samples):
    if trainer.get_num_updates() not in (1, 2):
        return unwatched(trainer, samples)
    with fairseq_graphlog.watch("watched") as run:
        result = unwatched(trainer, samples)
    print("watched", run.graph.modules["decoder"].update_ratio > 0, run.graph._data.run.ending)
    return result
fairseq.trainer.Trainer.train_step = watched
"""


def test_watch_follows_a_trainer_from_before_its_block(fairseq, tmp_path):
    (tmp_path / "own.py").write_text(SCRIPT)
    (tmp_path / "watched.py").write_text(WATCHED + SCRIPT)
    run, bits = launch(fairseq, tmp_path, "watched.py", updates=4)
    assert bits == launch(fairseq, tmp_path, "own.py", updates=4)[1] != []
    assert (run.recorded, run.warnings) == ([1, 2], [])
    assert re.findall("watched (True .*)", run.out) == ["True ended"] * 2
