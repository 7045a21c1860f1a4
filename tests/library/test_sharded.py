"""A sharded or wrapped model is drawn as it was written, and trains to the same bits."""

import math
import os
import pickle
import subprocess
import sys
import tempfile

import pytest
import torch
import torch.distributed as dist

from fairseq_graphlog import load
from tests.support import sharded_steps
from tests.support.callbacks import free_port
from tests.support.events import drawn
from tests.support.models import net, rows, step
from tests.support.runs import CHECKOUT
from tests.support.scripts import python

pytestmark = pytest.mark.skipif(torch.__version__ < "2.10", reason="sharding needs a GPU here")
SHARDED = [way for way in sharded_steps.WAYS if way != "plain"]


@pytest.fixture(scope="module", params=[1, 2], ids=["one rank", "two ranks"])
def ranks(request, tmp_path_factory):
    folder, count = tmp_path_factory.mktemp("ranks"), request.param
    command = [sys.executable, "-m", sharded_steps.__name__]
    options = {"cwd": CHECKOUT, "env": {**os.environ, "GLOO_SOCKET_IFNAME": "lo"}}
    jobs = [
        subprocess.Popen([*command, str(n), str(count), folder], **options) for n in range(count)
    ]
    try:
        assert [job.wait(timeout=300) for job in jobs] == [0] * count
    finally:
        for job in jobs:
            job.kill()
    return [pickle.loads((folder / f"{n}.pickle").read_bytes()) for n in range(count)]


def results(ranks, way):
    for seen in ranks:
        assert not isinstance(seen[way], str), seen[way]
    return [seen[way] for seen in ranks]


def table(graph):
    fields = ("type", "status", "output_shape", "parameters", "trainable", "flops", "tied_to")
    return {name: [getattr(each, f) for f in fields] for name, each in graph.modules.items()}


@pytest.mark.parametrize("way", SHARDED)
def test_it_is_drawn_as_the_plain_model_and_keeps_its_bits(ranks, way):
    plain = ranks[0]["plain"][1][0]
    weights = {name: drawn(plain).shapes(name) for name in drawn(plain).parameters.values()}
    for has_same_bits, graphs, _ in results(ranks, way):
        assert has_same_bits
        for graph in graphs:
            assert table(graph) == table(plain)
            assert graph.findings == ()
            nodes = drawn(graph)
            assert {name: nodes.shapes(name) for name in nodes.parameters.values()} == weights
            assert nodes.scope("input") == {"input/tokens"}
            assert {"input/tokens", *weights} <= nodes.upstream(*nodes.scope("output"))
            assert "unknown origin" not in graph.summary()
            assert "not counted" not in graph.summary()


@pytest.mark.parametrize("way", SHARDED)
def test_the_update_is_measured_on_this_ranks_part(ranks, way):
    plain = ranks[0]["plain"][1][0].modules
    for _, graphs, _ in results(ranks, way):
        assert "could not be watched" not in graphs[0].summary()
        assert 0 < graphs[0].modules[""].update_ratio < 1
        for name in ("", "layers.0", "layers.1.down", "head") if len(ranks) == 1 else ():
            ratio = graphs[0].modules[name].update_ratio
            assert ratio == pytest.approx(plain[name].update_ratio, rel=1e-3)


@pytest.mark.parametrize("way", SHARDED)
def test_a_planted_detach_is_found(ranks, way):
    for _, _, graph in results(ranks, way):
        (finding,) = graph.findings
        assert (finding.kind, finding.module, finding.op) == ("no gradient", "layers.1", "detach")
        assert finding.affected == ("layers.1.up.weight", "layers.1.up.bias")


@pytest.mark.parametrize("way", [each for each in SHARDED if each != "ddp"])
def test_statistics_are_of_this_ranks_part_and_say_so(ranks, way):
    whole = ranks[0]["plain"][1][0].modules["layers.0"]
    graphs = [graphs[0] for _, graphs, _ in results(ranks, way)]
    assert all("this rank's part" in graph.summary() for graph in graphs)
    parts = [graph.modules["layers.0"] for graph in graphs]
    pooled = math.sqrt(sum(part.weight_rms**2 for part in parts) / len(parts))
    assert pooled == pytest.approx(whole.weight_rms, rel=0.02)
    if len(ranks) == 1:
        assert parts[0].gradient_rms == pytest.approx(whole.gradient_rms, rel=1e-4)
    else:
        assert parts[0].weight_rms != parts[1].weight_rms


def test_the_module_attribute_keeps_the_wrappers_and_save_takes_both(ranks, tmp_path):
    ((_, (graph, *_), _), *_) = results(ranks, "ddp")
    assert drawn(graph).text("layers/0/up/linear", "module") == "module.layers.0.up"
    assert drawn(graph).text("layers/0/up/bias", "parameter") == "module.layers.0.up.bias"
    for name in ("layers.0", "module.layers.0"):
        graph.save(tmp_path / f"{name}.dot", module=name)
    assert len({each.read_text("utf-8") for each in tmp_path.iterdir()}) == 1


@pytest.fixture
def one_rank(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    with tempfile.TemporaryDirectory() as folder:
        dist.init_process_group("gloo", init_method=f"file://{folder}/store", rank=0, world_size=1)
        yield
        dist.destroy_process_group()


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("way", ["fully_shard", "first fsdp with original parameters"])
def test_compiled_layers_that_are_sharded_keep_their_weights(one_rank, way):
    model = sharded_steps.Model()
    for layer in model.layers:
        layer.compile(backend="aot_eager")
    graph = step(sharded_steps.WAYS[way](model), torch.arange(6))
    nodes = drawn(graph)
    assert graph.findings == ()
    assert set(nodes.of_type("Const")) == set(nodes.parameters.values())
    assert len(set(nodes.parameters.values()) & nodes.upstream("output/loss")) == 9


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "collective",
    [
        lambda out, x: dist.all_gather_into_tensor(out, x),
        lambda out, x: dist.all_gather([out], x),
        lambda out, x: dist.all_to_all_single(out, x),
        lambda out, x: dist.reduce_scatter_tensor(out, x),
        lambda out, x: dist.all_reduce(out.copy_(x), async_op=True).wait(),
    ],
)
def test_a_collective_keeps_its_edges(one_rank, collective):
    def forward(self, x):
        out = torch.full_like(x, math.nan)
        collective(out, x)
        return self.a(out)

    graph = step(net(forward, "a"), rows())
    assert "input/x" in drawn(graph).upstream("output/loss")
    assert graph.findings == ()


SCRIPT = """
import torch, torch.distributed as dist
from torch.distributed.fsdp import fully_shard
from tests.support.callbacks import leave_rank
dist.init_process_group("gloo")
torch.manual_seed(0)
model = torch.nn.Sequential(torch.nn.Linear(16, 32), torch.nn.ReLU(), torch.nn.Linear(32, 4))
fully_shard(model, mesh=dist.device_mesh.init_device_mesh("cpu", (2,)))
optimizer = torch.optim.AdamW(model.parameters())
for update in range(12):
    model(torch.randn(8, 16)).square().mean().backward()
    if update == 5 and not dist.get_rank():
        parts = torch.cat([x.grad.to_local().flatten() for x in model[0].parameters()])
        print(parts.square().mean().sqrt().item())
    optimizer.step()
    optimizer.zero_grad()
leave_rank()
"""


@pytest.mark.parametrize("options", [[], pytest.param(["--at", 3], marks=pytest.mark.full)])
def test_under_run_only_the_first_rank_is_followed_and_has_its_parts_curves(tmp_path, options):
    (tmp_path / "train.py").write_text(SCRIPT)
    ranks = ["--nproc-per-node", 2, "--master-addr", "127.0.0.1", "--master-port", free_port()]
    command = ["run", *options, "-m", "torch.distributed.run", *ranks, "train.py"]
    run = python(tmp_path, "-m", "fairseq_graphlog", *command, GLOO_SOCKET_IFNAME="lo")
    assert (run.status, run.warnings) == (0, []), run.err
    (file,) = (tmp_path / "runs/graphlog").iterdir()
    assert dict(load(file).curves["gradient_rms"]["0"])[5] == pytest.approx(
        float(run.out.split()[-1])
    )
