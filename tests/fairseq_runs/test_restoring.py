"""`fairseq-graphlog check` says which checkpoint it loaded, and warns of one that is missing."""

import shutil

import pytest

from tests.fairseq_runs.test_check import check, found


@pytest.fixture(scope="module")
def saved(fairseq):
    run = fairseq.train("lstm_lm", without=["--no-save"]).succeeded()
    shutil.copy(run.folder / "ck/checkpoint_last.pt", run.folder / "ck/old-a.pt")
    return run.folder / "ck"


@pytest.mark.every_fairseq
def test_a_missing_file_is_a_warning(fairseq, saved):
    run = check(fairseq, "lstm_lm", "--restore-file", "old-a.pt", folder=saved.parent)
    ((kind, message),) = found(run)
    assert (run.status, kind) == (1, "no checkpoint")
    assert message.startswith("--restore-file leads to /") and message.endswith("at --save-dir")
    assert "\nStarted afresh: there is no /" in run.log


@pytest.mark.every_fairseq
def test_a_first_launch_may_name_its_own_last_checkpoint(fairseq):
    job = fairseq.new_folder()
    run = check(fairseq, "lstm_lm", "--restore-file", job / "ck/checkpoint_last.pt", folder=job)
    assert f"\nStarted afresh: there is no {job}/ck/checkpoint_last.pt.\n" in run.succeeded().log


@pytest.mark.every_fairseq
def test_fine_tuning_names_the_pretrained_model(fairseq, saved):
    run = check(fairseq, "lstm_lm", "--finetune-from-model", saved / "old-a.pt").succeeded()
    assert f"\nLoaded: {saved}/old-a.pt (without its optimizer).\n" in run.log


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("flags", "status", "line"),
    [
        ("--restore-file {}/old.pt --checkpoint-suffix=-a", 0, "Loaded: {}/old-a.pt (at update 2)"),
        ("--restore-file {}/old-a.pt --checkpoint-suffix=-b", 1, "leads to {}/old-a-b.pt, which"),
        ("--checkpoint-suffix=-b", 0, "/ck/checkpoint_last-b.pt.\n"),
        ("--continue-once {}/old-a.pt", 0, "Loaded: {}/old-a.pt (at update 2)"),
        ("--continue-once {}/gone.pt", 1, "no checkpoint: --continue-once leads to {}/gone.pt"),
        ("--finetune-from-model {}/gone.pt", 2, "{}/gone.pt does not exist"),
        ("--restore-file {}", 1, "leads to {}, which is not a file"),
    ],
)
def test_the_file_is_the_one_that_fairseq_picks(fairseq, saved, flags, status, line):
    run = check(fairseq, "lstm_lm", *flags.format(saved).split())
    assert (run.status, line.format(saved) in run.log) == (status, True), run.log


@pytest.mark.sweep
def test_a_checkpoint_in_shards_is_not_missing(fairseq, tmp_path):
    flags = ["--ddp-backend", "fully_sharded", "--use-sharded-state"]
    flags += ["--restore-file", tmp_path / "big.pt"]
    assert [kind for kind, _ in found(check(fairseq, "lstm_lm", *flags))] == ["no checkpoint"]
    (tmp_path / "big-shard0.pt").touch()
    run = check(fairseq, "lstm_lm", *flags).succeeded()
    assert f"\nNot checked: {tmp_path}/big-shard0.pt (" in run.log


@pytest.mark.sweep
def test_under_hydra_a_relative_path_starts_at_the_jobs_folder(fairseq):
    job = fairseq.new_folder()
    run = check(fairseq, "hydra_transformer_lm", "checkpoint.restore_file=base.pt", folder=job)
    assert run.status == 1
    assert f"leads to {job}/base.pt, which" in dict(found(run))["no checkpoint"]
