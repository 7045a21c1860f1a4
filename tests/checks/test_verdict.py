"""What `--ignore` accepts, and what the report of `check` claims to have checked."""

import json
import re

import pytest
import torch
from torch import nn

from fairseq_graphlog import check_leaks
from fairseq_graphlog._capture import settings
from fairseq_graphlog._checks import optimizer as optimizer_checks
from fairseq_graphlog._cli import main
from fairseq_graphlog._cli.check import text_report
from fairseq_graphlog._cli.options import CommandParser
from fairseq_graphlog._data.findings import KINDS, SUBJECTS
from fairseq_graphlog._launch.dry_run import DryRun
from fairseq_graphlog._launch.verdict import Verdict
from fairseq_graphlog._probes import PROBES
from fairseq_graphlog._probes.updates.optimizers import MasterCopies
from fairseq_graphlog._training.batches import MicroBatch
from fairseq_graphlog._training.ignores import parse_ignores
from fairseq_graphlog._training.monitor import TrainingMonitor
from tests.support.models import needs_compile, needs_torchscript, net, rows


def dry_run(model, ignore="", update=None, updates=2, others=(), **known):
    """Do what a trainer's adapter does under `check`."""
    verdict, optimizer = Verdict(), torch.optim.SGD(model.parameters(), lr=0.01)
    run = DryRun(verdict)
    monitor = run.new_monitor()
    for number in range(updates):
        optimizer.zero_grad()
        monitor.begin_update(number, lambda: {"": model}, [optimizer, *others])
        with monitor.micro_batch(MicroBatch(model, settings=lambda: settings.Settings(**known))):
            model(rows()).square().mean().backward()
        (update or optimizer.step)()
        monitor.end_update()
    run.made = updates  # as a trainer that counts them tells it
    run.conclude("", lambda: ([], []))
    verdict.accept(parse_ignores(ignore) if ignore else [])
    return verdict


def healthy():
    return net(lambda self, x: self.b(self.a(x)), "a", "b")


def two_poolers():
    """The model's own line drops the results of both, in one finding."""

    def forward(self, x):
        self.pooled = [each(x).tanh() for each in (self.pooler, self.pooler2)]
        return self.head(x)

    return nn.Sequential(net(forward, "pooler", "pooler2", "head"))


def two_cuts():
    """One line, which runs in two modules, and loses two others their gradient."""
    cuts = {name: net(lambda self, x: x.detach()) for name in ("cut", "cut2")}
    return net(
        lambda self, x: self.c(self.cut(self.a(x)) + self.cut2(self.b(x))), "a", "b", "c", **cuts
    )


def two_idle():
    return net(lambda self, x: self.a(x), "a", "idle", "idle2")


@pytest.mark.parametrize(
    ("build", "ignore", "status", "unused"),
    [
        (two_poolers, "No_Gradient", 0, ""),
        (two_poolers, "no gradient:0", 0, ""),
        (two_poolers, "'no-gradient': '0.pooler',no-gradient:0.pooler2.", 0, ""),
        (two_poolers, "no-gradient:0.pooler", 1, "is also about 0.pooler2.weight, 0.pooler2.bias"),
        (two_poolers, "no-gradient:0.pool", 1, "--ignore no-gradient:0.pool matched no finding."),
        (two_poolers, "zero-gradient", 1, "--ignore zero-gradient matched no finding."),
        (two_poolers, "no-gradient,nan", 0, "--ignore NaN matched no finding."),
        (two_cuts, "no-gradient:cut,no-gradient:cut2", 0, ""),
        (two_cuts, "no-gradient:a,no-gradient:b", 0, ""),
        (two_cuts, "no-gradient:cut", 1, "--ignore no-gradient:cut accepted nothing"),
        (two_idle, "not-run:idle", 1, "is also about idle2.weight"),
        (two_idle, "not-run:idle,not-run:idle2.weight,not-run:idle2.bias", 0, ""),
    ],
)
def test_an_ignore_accepts_no_more_than_it_names(build, ignore, status, unused):
    verdict = dry_run(build(), ignore, unused_breaks_ddp=build is two_idle)
    first, *_, last = (report := text_report(verdict)).splitlines()
    assert verdict.status == status
    left = " 4 checks left open: gradients, optimizer, modes, scale." * (build is two_idle)
    assert last == ("1 warning." if status else "No warnings, 1 accepted.") + left
    assert (first.startswith("info: ") and ": accepted by --ignore " in first) == (not status)
    assert unused in report
    assert bool(verdict.unused_ignores) == bool(unused)


def test_what_is_accepted_in_one_update_hides_nothing_in_the_next():
    def forward(self, x):
        self.calls += 1
        self.pooled = [each(x).tanh() for each in (self.pooler, self.other)[: self.calls]]
        return self.head(x)

    verdict = dry_run(net(forward, "pooler", "other", "head", calls=0), "no-gradient:pooler")
    assert verdict.status == 1
    assert "no gradient reaches pooler, other" in text_report(verdict).splitlines()[0]


@pytest.mark.parametrize(("ignore", "is_open"), [("batch-leak:0", True), ("batch-leak", False)])
def test_an_accepted_leak_may_hide_another(ignore, is_open):
    verdict = Verdict()
    verdict.add(*check_leaks(nn.Sequential(nn.Softmax(0)), rows()).findings)
    verdict.accept(parse_ignores(ignore))
    assert verdict.status == 0
    assert text_report(verdict).endswith("left open: any further batch leak.\n") == is_open


@pytest.mark.parametrize(
    ("typed", "ignored", "command"),
    [
        ("data --ignore-prefix-size 1", [], "data --ignore-prefix-size 1"),
        ("--ignore-prefix-size 1 data", [], "--ignore-prefix-size 1 data"),
        ("--ignore no gradient:a --ignore=scale data", ["no gradient:a", "scale"], "data"),
        ("--ignore not run,bad target -- x", ["not run,bad target"], "x"),
        ("--ignore differs python a.py --ignore x", ["differs"], "python a.py --ignore x"),
    ],
)
def test_our_options_come_ahead_of_the_command(typed, ignored, command):
    options, rest = CommandParser("check", "").split(typed.split())
    assert (options.ignore or [], rest) == (ignored, command.split())


@pytest.mark.parametrize(
    ("options", "words"),
    [
        (["--ignore", "no grad", "data"], ", ".join(KINDS)),
        (["--ignore", "scale:", "data"], "names no module"),
        (["--ignore="], "is not a kind"),
        ([], "check needs"),
    ],
)
def test_bad_options_are_an_error_in_both_formats(capsys, options, words):
    assert main(["check", *options]) == 2
    out, err = capsys.readouterr()
    assert not out and words in err
    assert main(["check", "--format", "JSON", *options]) == 2
    report = json.loads(capsys.readouterr().out)
    assert (report["status"], report["findings"], report["coverage"]) == (2, [], [])
    assert words in report["error"]


def left_open(verdict):
    found = {each.what for each in verdict.coverage if each.is_open}
    assert {each.what for each in verdict.coverage if each.is_checked} == {*SUBJECTS} - found
    last = text_report(verdict).splitlines()[-1]
    assert last.startswith(f"No warnings. {len(found)} check") if found else last == "No warnings."
    return found


def test_a_healthy_run_leaves_nothing_open():
    assert not left_open(verdict := dry_run(healthy()))
    first = "Checked: gradients, optimizer, loss, modes and scale (update 0 and 1, cpu).\n"
    assert text_report(verdict).startswith(first)


@pytest.mark.parametrize(
    ("name", "subjects"),
    [
        ("Statistics", {*SUBJECTS}),
        ("Updates", {"optimizer"}),
        ("Targets", {"loss"}),
        ("Flops", set()),
    ],
)
def test_a_failed_probe_leaves_open_what_needs_it(monkeypatch, name, subjects):
    (probe,) = [each for each in PROBES if each.__name__ == name]
    monkeypatch.setattr(probe, "is_wanted", lambda self: 1 / 0)
    assert left_open(dry_run(healthy())) == subjects


def test_a_failed_check_leaves_its_subject_open(monkeypatch):
    monkeypatch.delattr(optimizer_checks, "collections")
    assert left_open(verdict := dry_run(healthy())) == {"optimizer"}
    assert re.search(r"Not checked: optimizer \(the check `.*` failed\)", text_report(verdict))


def test_a_trainer_names_an_optimizer_whose_step_is_skipped():
    model, found = healthy(), []
    monitor = TrainingMonitor([DryRun(Verdict())], on_finding=found.append)
    copies = [{"params": [torch.ones(20)]}]
    monitor.begin_update(0, lambda: {"": model}, [MasterCopies(copies, [*model.a.parameters()])])
    with monitor.micro_batch(MicroBatch(model)):
        model(rows()).sum().backward()
    monitor.end_update()
    assert [(x.finding.kind, x.finding.module) for x in found] == [("not optimized", "b")]


def test_an_optimizer_that_is_not_seen_or_not_known():
    assert left_open(dry_run(healthy(), update=lambda: None)) == {"optimizer"}
    assert left_open(dry_run(healthy(), others=[torch.optim.SGD([torch.ones(3)], 1)])) == {
        "optimizer"
    }


def test_a_recording_that_is_cut_short(monkeypatch):
    monkeypatch.setattr(settings, "MAX_OPS", 3)
    assert left_open(dry_run(healthy())) == {*SUBJECTS}


def test_a_single_update():
    assert left_open(dry_run(healthy(), updates=1)) == {"a second update", "optimizer"}


@needs_torchscript
@pytest.mark.filterwarnings("ignore")
def test_a_scripted_part():
    (model := healthy()).a = torch.jit.script(nn.Sequential(nn.Linear(4, 4), nn.Tanh()))
    assert left_open(dry_run(model)) == {"the hidden ops of a", "modes", "scale"}


@needs_torchscript
@pytest.mark.filterwarnings("ignore")
def test_a_loss_in_scripted_code():
    loss = torch.jit.trace(lambda x: x.square().mean(), rows())
    assert "loss" in left_open(dry_run(net(lambda self, x: loss(self.a(x)), "a")))


@needs_compile
def test_a_compiled_model():
    verdict = dry_run(torch.compile(healthy(), backend="eager"))
    assert left_open(verdict) == {"gradients", "modes", "scale", "the hidden ops of the model"}


def test_ignores_come_as_none_one_text_or_several():
    both = [("spike", ""), ("not run", "head")]
    assert parse_ignores(None) == parse_ignores(()) == []
    assert (
        parse_ignores("spike,not-run:head")
        == parse_ignores(iter(["spike", "not_run:head"]))
        == both
    )
