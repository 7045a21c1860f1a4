"""Other versions and forks of fairseq. Each is an edited copy of the installed one."""

import importlib.util
import re
import shutil
from pathlib import Path

import pytest

from tests.support.events import run_graphs
from tests.support.runs import CHECKOUT, PLUGIN, command

pytestmark = pytest.mark.every_fairseq
WARNING = "--log-graph cannot log a graph"
LIBRARY = """
import torch
model = torch.nn.Linear(2, 2)
with record(model) as recording:
    model(torch.ones(2)).sum().backward()
print(recording.graph)
"""


def fork(folder, **renamed):
    """Return the environment for a copy of fairseq in which these names are others."""
    for package in ("fairseq", "fairseq_cli"):
        source = Path(importlib.util.find_spec(package).origin).parent
        shutil.copytree(source, folder / package, ignore=shutil.ignore_patterns("examples"))
    for file in folder.rglob("*.py"):
        text = file.read_text("utf-8")
        edited = re.sub(rf"\b({'|'.join(renamed)})\b", lambda name: renamed[name[0]], text)
        if edited != text:
            file.write_text(edited, "utf-8")
    return {"PYTHONPATH": f"{folder}:{CHECKOUT}"}


@pytest.fixture(scope="module")
def too_old(tmp_path_factory):
    """fairseq 0.9 has neither of these."""
    return fork(tmp_path_factory.mktemp("fork"), NanDetector="Detector", call_main="start")


def test_on_a_fairseq_that_cannot_be_hooked_the_flag_costs_one_warning(fairseq, too_old):
    folder = fairseq.new_folder()
    args = [*fairseq.arguments("lstm", folder), *PLUGIN, "--log-graph", "--log-graph-at", "1"]
    run = command("fairseq-train", *args, folder=folder, env=too_old).succeeded()
    (warning,) = run.warnings
    assert warning.startswith(f"{WARNING} (there is no fairseq.trainer.NanDetector")
    assert run_graphs(run.logdir) == []
    assert losses(run) == losses(fairseq.stock("lstm")) != []


def losses(run):
    return re.findall(r'"loss": "[\d.]+"', run.log)


@pytest.mark.parametrize(
    "imports",
    [
        "import fairseq; from fairseq_graphlog import record",
        "from fairseq_graphlog import record; import fairseq",
    ],
)
def test_the_library_works_beside_it(tmp_path, too_old, imports):
    run = command("python", "-c", imports + LIBRARY, folder=tmp_path, env=too_old).succeeded()
    assert run.log.count(WARNING) == 1
    assert "<Graph of Linear" in run.log


def test_check_says_that_it_cannot_run_on_it(fairseq, tmp_path, too_old):
    args = ["-m", "fairseq_graphlog", "check", *fairseq.arguments("lstm", tmp_path)]
    run = command("python", *args, folder=tmp_path, env=too_old)
    assert run.status == 2
    assert re.fullmatch("fairseq-graphlog: .* 0.10.2 or later", run.log.splitlines()[-1])


def test_the_library_works_beside_a_package_that_has_only_fairseqs_name(tmp_path):
    (tmp_path / "fairseq").mkdir()
    (tmp_path / "fairseq/__init__.py").touch()
    code = f"import fairseq; from fairseq_graphlog import record{LIBRARY}"
    env = {"PYTHONPATH": str(tmp_path)}
    run = command("python", "-c", code, folder=tmp_path, env=env).succeeded()
    assert run.log.count(WARNING) == 1
    assert "<Graph of Linear" in run.log


def test_a_fork_may_import_the_library_in_a_model_of_its_own(fairseq, tmp_path):
    env = fork(tmp_path, is_fsdp="has_shards")  # a snapshot before July 2021 lacks that name
    (tmp_path / "fairseq/models/mine.py").write_text("from fairseq_graphlog import record\n")
    folder = fairseq.new_folder()
    args = [*fairseq.arguments("lstm", folder), "--log-graph"]
    run = command("fairseq-train", *args, folder=folder, env=env).succeeded()
    assert "input/src_tokens" in run.graph.upstream("output/loss")
    assert WARNING not in run.log


def test_a_user_dir_may_be_imported_through_a_link_that_is_then_removed(fairseq, tmp_path):
    folder = fairseq.new_folder()
    link = tmp_path / "fairseq_user_dir_7"
    link.symlink_to(CHECKOUT / "fairseq_graphlog")
    code = (
        "import os; from fairseq_cli.train import cli_main\n"
        f"import {link.name}; os.remove({link.name!r}); cli_main()"
    )
    args = [*fairseq.arguments("lstm", folder), "--log-graph"]
    run = command("python", "-c", code, *args, folder=folder, cwd=tmp_path).succeeded()
    assert "input/src_tokens" in run.graph.upstream("output/loss")


def test_a_nan_in_a_micro_batch_that_fairseq_does_not_rerun_is_said_to_be_missed(fairseq, stack):
    run = fairseq.planted("one nan", "--log-graph", "--update-freq", "2", FAULT_AT="2")
    (warning,) = run.warnings
    assert "did not recur" in warning
    assert warning.endswith("reruns only the last of 2 micro-batches") == (stack == "legacy")


def test_check_refuses_hydras_arguments_where_fairseq_takes_none(fairseq, stack):
    if stack != "legacy":
        pytest.skip("this fairseq has fairseq-hydra-train")
    run = fairseq.call("fairseq_graphlog._cli", "check", "fairseq-hydra-train", "task.data=x")
    assert run.status == 2
    assert run.log.strip().endswith("fairseq-hydra-train, which this fairseq lacks")
