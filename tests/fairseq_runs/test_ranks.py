"""Two ranks on a CPU: one graph, no hang, the same weights."""

import sys
from pathlib import Path

import pytest
import torch

from tests.support.callbacks import free_port
from tests.support.events import run_graphs, summaries
from tests.support.runs import CHECKOUT, PLUGIN, command, planted_line

ENV = {"GLOO_SOCKET_IFNAME": "lo", "PYTHONPATH": str(CHECKOUT)}
GLOO = {"distributed_backend": "gloo", "ddp_backend": "legacy_ddp", "distributed_world_size": 2}


def launch(fairseq, launcher, entry, *extra, env=(), **settings):
    folder = fairseq.new_folder()
    settings = {**GLOO, **settings}
    if launcher == "torchrun":
        program = "fairseq-hydra-train" if entry == "hydra" else "fairseq-train"
        start = ["-m", "torch.distributed.run", "--nproc_per_node", 2, "--master_addr", "127.0.0.1"]
        # Once a rank has failed, torchrun ends the other at its next look. Let that one log first.
        start += ["--master_port", free_port(), "--monitor_interval", 5 if env else 0.1]
        start.append(Path(sys.executable).with_name(program))
    else:
        module = "fairseq_cli.hydra_train" if entry == "hydra" else "fairseq_cli.train"
        start = [CHECKOUT / "tests/support/two_gpus.py", module]
        settings["distributed_init_method"] = f"tcp://127.0.0.1:{free_port()}"
    if entry == "hydra":
        args = fairseq.arguments("hydra_transformer_lm", folder)
        args = [each for each in args if "no_save" not in each and "world_size" not in each]
        args += [f"distributed_training.{key}='{value}'" for key, value in settings.items()]
    else:
        args = [each for each in fairseq.arguments("transformer", folder) if each != "--no-save"]
        args += [f"--{key.replace('_', '-')}={value}" for key, value in settings.items()]
    return command("python", *start, *args, *extra, folder=folder, env={**ENV, **dict(env)})


def saved_weights(run):
    weights = torch.load(run.folder / "ck/checkpoint_last.pt", weights_only=False)["model"]
    return {name: each.tolist() for name, each in weights.items() if "_float_tensor" not in name}


@pytest.mark.parametrize(
    ("launcher", "entry"),
    [
        pytest.param("torchrun", "argparse", marks=pytest.mark.every_fairseq),
        pytest.param("torchrun", "hydra", marks=pytest.mark.full),
        # fairseq 0.10.2 can't spawn ranks for an address that it is given.
        pytest.param("spawn", "argparse", marks=pytest.mark.full),
        ("spawn", "hydra"),
    ],
)
def test_two_ranks_write_one_graph_and_train_the_same(fairseq, stack, launcher, entry):
    backend = {"ddp_backend": "no_c10d"} if stack == "legacy" else {}  # legacy_ddp's old name
    flag = ["common.log_graph=true"] if entry == "hydra" else [*PLUGIN, "--log-graph"]
    logged = launch(fairseq, launcher, entry, *flag, **backend).succeeded()
    stock = launch(fairseq, launcher, entry, **backend).succeeded()
    assert "training on 2 devices" in logged.log
    (graph,) = run_graphs(logged.logdir)
    assert "decoder.embed_tokens.weight" in graph.parameters
    assert "decoder" in graph.children[""]
    assert not any(name.startswith("module.") for name in graph.parameters)
    assert logged.warnings == []
    assert saved_weights(logged) == saved_weights(stock)


@pytest.mark.full
def test_a_rank_other_than_the_master_reports_its_nan(fairseq):
    env = {"FAULT": "forward nan", "FAULT_AT": "1", "FAULT_RANK": "1"}
    run = launch(fairseq, "torchrun", "argparse", *fairseq.own_model, "--log-graph", env=env)
    assert run.status != 0
    assert any(planted_line("forward nan") in warning for warning in run.warnings)


@pytest.mark.full
def test_ranks_whose_gradients_differ_are_not_said_to_have_a_nan(fairseq):
    env = {"FAULT": "unequal ranks"}
    run = launch(fairseq, "torchrun", "argparse", *fairseq.own_model, "--log-graph", env=env)
    assert "gradients are inconsistent between workers" in run.log
    assert run.warnings == []


# After an exception in `no_sync()`, stock fairseq's rank never reduces its gradients again, and the
# job dies in the next update, with or without the plugin.
MENDED_NO_SYNC = """
import contextlib
from fairseq.distributed import LegacyDistributedDataParallel

@contextlib.contextmanager
def no_sync(self):
    self.accumulate_grads = True
    try:
        yield
    finally:
        self.accumulate_grads = False

LegacyDistributedDataParallel.no_sync = no_sync
"""


@pytest.mark.full
def test_the_next_update_stands_in_for_one_that_ran_out_of_memory(fairseq, tmp_path):
    _, models, *architecture = fairseq.own_model
    (tmp_path / "__init__.py").write_text((models / "__init__.py").read_text() + MENDED_NO_SYNC)
    env = {"FAULT": "oom", "FAULT_AT": "0", "FAULT_RANK": "0"}
    flags = ["--user-dir", tmp_path, *architecture, "--log-graph-at", "0", "--update-freq", "2"]
    run = launch(fairseq, "torchrun", "argparse", *flags, env=env).succeeded()
    assert sorted(summaries(run.logdir, "graph_run_metadata")) == ["out_of_memory_0", "update_1"]
    assert "output/loss" in run.graph.downstream("input/src_tokens")
