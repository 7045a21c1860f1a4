"""Under the flag and `check`, a watched step lasts to the end of fairseq's update."""

import pytest
import torch

from fairseq_graphlog import load
from tests.fairseq_runs.test_check import check, found
from tests.support import zoo
from tests.support.runs import PLUGIN

pytestmark = pytest.mark.every_fairseq


def weights(run, name):
    state = torch.load(run.folder / "ck" / name, map_location="cpu", weights_only=False)["model"]
    return torch.cat(
        [x.double().flatten() for key, x in state.items() if ".0.fc1." in key if "encoder" in key]
    )


@pytest.mark.parametrize(
    "flags",
    [(), ("--update-freq", 2), ("--fp16", "--fp16-no-flatten-grads", "--fp16-init-scale", 4)],
)
def test_the_ratio_is_that_between_two_checkpoints(fairseq, flags, stack):
    if "--fp16" in flags and not zoo.trains_on("transformer_fp16", stack):
        pytest.skip("this torch has no half precision on a CPU")
    saving = ["--max-update", 2, "--save-interval-updates", 1, "--log-graph-at", 1]
    run = fairseq.train("transformer", *PLUGIN, *saving, *flags, without=["--no-save"]).succeeded()
    before, after = weights(run, "checkpoint_1_1.pt"), weights(run, "checkpoint_last.pt")
    expected = ((after - before).norm() / before.norm()).item()
    measured = load(run.logdir).modules["encoder.layers.0.fc1"].update_ratio
    assert measured == pytest.approx(expected, rel=1e-3)
    assert run.warnings == []


def test_a_rate_of_zero_is_named_once_it_lasts(fairseq, stack):
    flags = ["--log-graph", "--max-update", 10, "--lr-scheduler", "fixed", "--lr", 0]
    flags += ["--min-lr" if stack == "legacy" else "--stop-min-lr", -1]
    run = fairseq.train("transformer", *PLUGIN, *flags).succeeded()
    (warning,) = run.warnings
    assert warning.startswith("update 9: `step` at fairseq/optim/")
    assert "does not train the model: the learning rate is 0" in warning


def test_check_names_a_resume_at_a_rate_of_zero(fairseq):
    folder = fairseq.new_folder()
    decay = ["--lr-scheduler", "polynomial_decay", "--total-num-update", 2]
    fairseq.train("transformer", *decay, folder=folder, without=["--no-save"]).succeeded()
    run = check(fairseq, "transformer", *decay, "--max-update", 10, folder=folder)
    ((kind, message),) = found(run)
    assert (run.status, kind) == (1, "no update")
    assert "the learning rate is 0" in message
