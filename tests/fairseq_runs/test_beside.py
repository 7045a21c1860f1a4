"""Validation, checkpoints and labels in real fairseq jobs."""

import pytest

from tests.support import zoo
from tests.support.runs import PLUGIN

USER_DIR = """
import os

import torch
import fairseq_graphlog
from fairseq.criterions import label_smoothed_cross_entropy as criterion
from fairseq.models.transformer import TransformerModel
from fairseq.tasks.translation import TranslationTask
from fairseq.trainer import Trainer

FAULT = os.environ["FAULT"]
train_step, state_dict = Trainer.train_step, Trainer.state_dict
loss = criterion.label_smoothed_nll_loss


def without_eos(self, samples, **kwargs):
    for sample in samples:
        sample["target"][sample["target"] == 2] = 1
    return train_step(self, samples, **kwargs)


def padded(self, samples, **kwargs):
    for x in samples:
        for holder, key in ((x, "target"), (x["net_input"], "prev_output_tokens")):
            holder[key] = torch.nn.functional.pad(holder[key], (0, 8), value=1)
    return train_step(self, samples, **kwargs)


def train(self, mode=True):
    self.training = mode
    self.encoder.train(mode)


def build_model(self, *args, build=TranslationTask.build_model, **kwargs):
    model = build(self, *args, **kwargs)
    model.decoder.load_state_dict(model.state_dict(), strict=False)
    return model


if FAULT == "no eos":
    Trainer.train_step = without_eos
if FAULT == "padding":
    Trainer.train_step = padded
    criterion.label_smoothed_nll_loss = lambda *args, **more: loss(*args, reduce=more["reduce"])
if FAULT == "train mode":
    TransformerModel.train = train
if FAULT == "keys":
    TranslationTask.build_model = build_model
if FAULT == "empty":
    Trainer.state_dict = lambda self: {**state_dict(self), "model": {}}
"""
OFF = ["--disable-validation", "--no-save"]
HYDRA_OFF = ["dataset.disable_validation=true", "checkpoint.no_save=true"]
WARM_UP = ["--lr-scheduler", "inverse_sqrt", "--warmup-updates", "8"]
WARM_UP += ["--valid-subset", "valid,train"]


@pytest.fixture
def train(fairseq, tmp_path):
    (package := tmp_path / "faults").mkdir()
    (package / "__init__.py").write_text(USER_DIR)

    def run(fault, *flags, **options):
        flags = ["--user-dir", package, "--log-graph", "--max-update", "18", *flags]
        return fairseq.train("transformer", *flags, without=OFF, env={"FAULT": fault}, **options)

    return run


@pytest.mark.parametrize(
    ("fault", "flags", "words"),
    [
        ("no eos", ["--batch-size", "8"], "never taught to stop"),
        ("padding", ["--batch-size", "8"], "lie on padding"),
        ("train mode", [], "with decoder in train mode: dropout is on in decoder.dropout_module"),
        ("keys", [], "it has `encoder.embed_tokens.weight`, where the model has `embed_tokens"),
        ("empty", [], "wrote an empty state"),
        ("", ["--valid-subset", "train", "--batch-size-valid", "5"], "that were trained on"),
    ],
)
def test_a_fault_is_the_only_warning(train, fault, flags, words):
    run = train(fault, *flags).succeeded()
    (warning,) = run.warnings
    assert words in warning
    assert [each.message for each in run.stored_warnings] == [warning]


def test_a_whole_life_is_quiet_and_has_the_same_bits(fairseq, train):
    first = train("", *WARM_UP).succeeded()
    log = first.log
    second = train("", *WARM_UP, "--max-update", "36", folder=first.folder).succeeded()
    assert "WARNING | fairseq_graphlog" not in log and second.warnings == []
    assert "Loaded checkpoint" in second.log
    options = {"without": OFF, "plugin": False, "folder": fairseq.new_folder()}
    for updates in (18, 36):
        stock = fairseq.train("transformer", *WARM_UP, "--max-update", updates, **options)
    assert second.weights == stock.succeeded().weights


@pytest.mark.sweep
@pytest.mark.parametrize("name", zoo.NAMES)
def test_no_false_warning_in_validation_saving_and_resuming(fairseq, name, stack):
    if not zoo.trains_on(name, stack):
        pytest.skip("it does not train on this stack")
    folder = fairseq.new_folder()
    for updates in (24, 48):
        flags, more = [*PLUGIN, "--log-graph"], ["--max-update", updates, "--no-epoch-checkpoints"]
        more.append("--ignore-unused-valid-subsets")
        if zoo.is_hydra(name):
            flags, more = ["common.log_graph=true"], [f"optimization.max_update={updates}"]
            more.append("dataset.ignore_unused_valid_subsets=true")
        without = [*OFF, *HYDRA_OFF, "optimization.max_update=2"]
        run = fairseq.train(name, *flags, *more, without=without, folder=folder)
        if run.status:
            stock = fairseq.train(name, *more, without=without, folder=folder, plugin=False)
            assert stock.status, run.log[-4000:]
            pytest.xfail(f"fairseq itself fails: {stock.log.strip().splitlines()[-1][:80]}")
        known = ("zero", "spike at")  # those of test_zoo.py
        assert [x for x in run.succeeded().warnings if not any(y in x for y in known)] == []
