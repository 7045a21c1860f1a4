"""fairseq's `--ddp-backend fully_sharded`, on one and two CPU ranks."""

import importlib.util
import re

import pytest

from fairseq_graphlog import load
from tests.fairseq_runs.test_ranks import ENV, free_port
from tests.support.runs import CHECKOUT, command, planted_line

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("fairscale"), reason="no fairscale")


def sharded(fairseq, ranks, *extra, **env):
    folder = fairseq.new_folder()
    start = ["-m", "torch.distributed.run", "--nproc_per_node", ranks, "--master_addr", "127.0.0.1"]
    start += ["--master_port", free_port(), CHECKOUT / "tests/support/sharded_on_cpu.py"]
    flags = ["--ddp-backend", "fully_sharded", "--distributed-backend", "gloo"]
    flags += ["--distributed-world-size", ranks, "--min-params-to-wrap", 0, "--max-update", 4]
    args = [*fairseq.arguments("transformer", folder), *fairseq.own_model, *flags, *extra]
    return command("python", *start, *args, folder=folder, env={**ENV, **env}).succeeded()


def table(run):
    fields = ("type", "status", "parameters", "trainable")
    modules = load(run.logdir, step=0).modules
    return {name: [getattr(each, field) for field in fields] for name, each in modules.items()}


def weights(graph):
    return {name: graph.shapes(node) for name, node in graph.parameters.items()}


@pytest.mark.parametrize(
    ("ranks", "extra"),
    [
        (2, []),
        pytest.param(1, [], marks=pytest.mark.full),
        pytest.param(2, ["--checkpoint-activations", "--update-freq", "2"], marks=pytest.mark.full),
    ],
)
def test_it_is_drawn_as_the_plain_model_and_trains_the_same(fairseq, ranks, extra):
    plain = fairseq.planted("", "--log-graph", *extra).succeeded()
    logged, stock = sharded(fairseq, ranks, "--log-graph", *extra), sharded(fairseq, ranks, *extra)
    assert table(logged) == table(plain)
    assert weights(logged.graph) == weights(plain.graph)
    used = [
        run.graph.upstream("output/loss") & {*run.graph.parameters.values()}
        for run in (logged, plain)
    ]
    assert used[0] == used[1]
    assert "_fpw_module" in logged.graph.text("encoder/layers/0/fc1/linear", "module")
    assert logged.warnings == []
    sums = [re.findall(r"weights of rank \d: [0-9a-f]{64}", run.log) for run in (logged, stock)]
    assert len(sums[0]) == ranks
    assert sorted(sums[0]) == sorted(sums[1])


@pytest.mark.full
def test_a_planted_detach_is_found(fairseq):
    (warning,) = sharded(fairseq, 2, "--log-graph", FAULT="detach").warnings
    assert warning.startswith("no gradient reaches adapter.down")
    assert planted_line("detach") in warning
