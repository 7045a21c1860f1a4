"""`check` finds what ends or spoils a job later: in validation, its checkpoint, and generation."""

import shutil
from pathlib import Path

import pytest

from tests.fairseq_runs.test_check import check, contents, found
from tests.support import runs

EXTRA = "encoder.layers.0.final_layer_norm.1"
# Copies of fairseq's `main`, Trainer and checkpoint_utils, with a loop that has its own name.
OWN_MAIN = """
import inspect, types
import fairseq.checkpoint_utils, fairseq.trainer, fairseq_cli.train

def copy(module, **changes):
    own = types.ModuleType("own")
    source = inspect.getsource(module).replace('"__main__"', '""')
    for old, new in changes.items():
        source = source.replace(old, new)
    exec(compile(source, "own.py", "exec"), vars(own))
    return own

main = copy(fairseq_cli.train, **{" train(": " one_epoch(", "(samples)": "(samples, 'mine')"})
main.checkpoint_utils = copy(fairseq.checkpoint_utils)
main.Trainer = copy(fairseq.trainer, **{"samples, raise_oom=": "samples, mine, raise_oom="}).Trainer
main.cli_main()
print("uploaded")
"""


@pytest.fixture(scope="module")
def late(fairseq, tmp_path_factory):
    folder = tmp_path_factory.mktemp("life") / "late_models"
    folder.mkdir()
    shutil.copy(Path(runs.__file__).with_name("late_faults.py"), folder / "__init__.py")

    def run(fault, *extra, validates=False, **options):
        own = ["--user-dir", folder, "--arch", "late_tiny", "--criterion", "late", *extra]
        without = ["--label-smoothing", "0.1", "--no-save", *["--disable-validation"] * validates]
        env = {"FAULT": fault, **options.pop("env", {})}
        return check(fairseq, "transformer", *own, env=env, without=without, **options)

    return run


def sweep(*cases):
    return [pytest.param(*each, marks=pytest.mark.sweep) for each in cases]


@pytest.mark.every_fairseq
def test_a_healthy_job_is_checked_to_its_end(late, fairseq):
    job, unset = fairseq.new_folder(), {"TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD": ""}
    run = late("", "--validate-after-updates", "1000", validates=True, folder=job, env=unset)
    assert run.log.endswith("\nNo warnings.\n"), run.log
    for subject in ("validation", "saving", "decoding", "beam search"):
        assert f"\nChecked: {subject} (" in run.log
    assert "process group" not in run.log
    assert contents(job) == {}


@pytest.mark.every_fairseq
def test_a_projects_own_main_and_trainer_get_the_same_checks(late, tmp_path):
    (tmp_path / "train.py").write_text(OWN_MAIN)
    faults = "metric of training, unsaved buffer, state without beams"
    run = late(faults, validates=True, before=["python", tmp_path / "train.py"])
    assert run.status == 1, run.log
    validation, checkpoint, search = sorted((x for _, x in found(run)), reverse=True)
    assert validation.startswith("validation raised at late_models/__init__.py:")
    assert validation.endswith("KeyError: 'accuracy'")
    assert checkpoint.startswith(f"saving and loading loses {EXTRA}.scale: ")
    assert search.startswith("beam search raised in decoder at late_models/__init__.py:")
    assert "\nStarted afresh" in run.log
    assert "uploaded" not in run.log


@pytest.mark.sweep
def test_a_nan_is_traced_in_a_projects_own_trainer(late, tmp_path):
    (tmp_path / "train.py").write_text(OWN_MAIN)
    run = late("nan", before=["python", tmp_path / "train.py"])
    assert run.status == 1, run.log
    assert f"`log` in {EXTRA} at " in dict(found(run))["NaN"]


@pytest.mark.sweep
def test_a_loop_that_cannot_be_taken_over_leaves_the_rest_open(late, tmp_path):
    loader = "from fairseq.checkpoint_utils import load_checkpoint"
    changes = {"checkpoint_utils.load_checkpoint(": "load_checkpoint(", "import math": loader}
    source = OWN_MAIN.partition("\nmain = ")[0] + f"\nmain = copy(fairseq_cli.train, **{changes})"
    (tmp_path / "train.py").write_text(f"{source}\nimport math\nmain.math = math\nmain.cli_main()")
    run = late("", before=["python", tmp_path / "train.py"]).succeeded()
    assert "Checked: gradients" in run.log
    assert run.log.endswith("validation, saving, decoding.\n"), run.log


@pytest.mark.parametrize(
    ("fault", "kind", "words"),
    [
        ("weight not loaded", "bad checkpoint", f"loses {EXTRA}.shift: "),
        ("parts, weight not loaded", "bad checkpoint", f"loses {EXTRA}.shift: "),
        *sweep(
            ("own step, position lost", "decoding differs", "the cache is wrong"),
            ("random table", "bad checkpoint", f"loses {EXTRA}.table: "),
            ("layer in a list", "bad checkpoint", f"{EXTRA}.hidden"),
            ("unsaved counter", "bad checkpoint", f"first at `mul` in {EXTRA} at "),
            ("renamed on loading", "bad checkpoint", f'"{EXTRA}.shift"'),
            ("inherited stub", "failed", "NotImplementedError"),
            ("no attention", "failed", "KeyError: 'attn'"),
            ("needs the sample", "failed", "ValueError: no sample"),
            ("sources swapped", "decoding differs", "its reordering is wrong"),
        ),
    ],
)
def test_a_planted_fault_is_named(late, fault, kind, words):
    run = late(fault, "--lr-scheduler", "inverse_sqrt", "--warmup-init-lr", "1e-7")
    assert (run.status, [each for each, _ in found(run)]) == (1, [kind]), run.log
    assert words in dict(found(run))[kind]
    assert "\nNot checked: validation (the job has it off).\n" in run.log


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        ("annealed", "\nChecked: saving"),
        ("own step", "\nChecked: the reordering of beams"),
        ("memory", "Not checked: saving (the model's scores depend on its earlier batches)"),
        ("asks for its rank", "process group (a job of one process has none; the check made one"),
        *sweep(("says it cannot", "info: failed: beam search raised in decoder")),
    ],
)
def test_what_may_be_meant_is_no_warning(late, fault, words):
    assert words in late(fault).succeeded().log


@pytest.mark.parametrize(
    ("fault", "kind"),
    [
        ("nan in eval mode", "NaN"),
        *sweep(("frozen by validation", "no gradient"), ("made fast by validation", "failed")),
    ],
)
def test_validation_that_spoils_the_job(late, fault, kind):
    run = late(fault, validates=True)
    assert (run.status, "validation" in dict(found(run))[kind]) == (1, True), run.log


def test_a_metric_that_validation_never_yields_is_named(late):
    run = late("", "--best-checkpoint-metric", "bleu", validates=True)
    assert run.status == 1, run.log
    assert "--best-checkpoint-metric, and validation yields only " in dict(found(run))["failed"]


@pytest.mark.sweep
def test_a_model_that_raises_in_eval_mode_fails_only_if_it_is_validated(late):
    late("raises in eval mode").succeeded()
    message = dict(found(late("raises in eval mode", validates=True)))["failed"]
    assert message.startswith(f"validation raised in {EXTRA} at ")


@pytest.mark.sweep
def test_a_launched_job_has_its_process_group(late):
    run = late("asks for its rank", before=["torchrun", "fairseq-train"]).succeeded()
    assert "process group" not in run.log
