"""Real DeepSpeed on one CPU rank: its sharding is not drawn, and its loss scale is known."""

import contextlib
import copy
import importlib.util
import logging

import pytest
import torch
import torch.distributed as dist
from torch import nn

from fairseq_graphlog import record, trace
from tests.support.events import drawn
from tests.support.models import net

pytestmark = [
    pytest.mark.skipif(not importlib.util.find_spec("deepspeed"), reason="no DeepSpeed"),
    pytest.mark.filterwarnings("ignore"),
]


@pytest.fixture(scope="module")
def deepspeed():
    with pytest.MonkeyPatch.context() as patch:
        settings = {"DS_ACCELERATOR": "cpu", "GLOO_SOCKET_IFNAME": "lo", "WORLD_SIZE": "1"}
        for name, value in {**settings, "RANK": "0", "LOCAL_RANK": "0"}.items():
            patch.setenv(name, value)
        patch.setattr(nn.functional, "linear", nn.functional.linear)  # ZeRO-3 replaces it for good
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        module = importlib.import_module("deepspeed")
        logging.getLogger("DeepSpeed").setLevel(logging.ERROR)
        # Without these it refuses float16 on a CPU, and compiles an extension for several ranks.
        cpu = module.get_accelerator()
        build = cpu.create_op_builder
        patch.setattr(cpu, "is_fp16_supported", lambda: True)
        patch.setattr(cpu, "create_op_builder", lambda op: None if "Comm" in op else build(op))
        yield module
        dist.destroy_process_group()


def layers(middle=torch.relu):
    torch.manual_seed(0)
    parts = {"a": nn.Linear(8, 16), "norm": nn.LayerNorm(16), "b": nn.Linear(16, 8)}
    return net(lambda self, x: self.b(middle(self.norm(self.a(x)))), **parts)


def train(deepspeed, model, stage, scale_power=None, watch=record, before=None):
    """Take three steps, the first of them watched. Return the losses and the graph."""
    config = {
        "train_batch_size": 4,
        "fp16": {"enabled": scale_power is not None, "initial_scale_power": scale_power or 0},
        "zero_optimization": {
            "stage": stage,
            "stage3_param_persistence_threshold": 20,
            "reduce_bucket_size": 1000,
            "allgather_bucket_size": 1000,
        },
    }
    optimizer = torch.optim.AdamW(model.parameters())
    engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)
    x = batch() if scale_power is None else batch().half()

    def step():
        loss = engine(x).float().square().sum()
        engine.backward(loss)
        engine.step()
        return loss.item()

    if before is not None:
        before(engine, x)
    with watch(engine) as recording:
        first = step()
    return [first, step(), step()], getattr(recording, "graph", None)


def batch():
    return torch.randn(4, 8, generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize(("stage", "scale_power"), [(1, None), (2, 4), (3, None), (3, 4)])
def test_it_has_the_plain_models_numbers_and_keeps_its_bits(deepspeed, stage, scale_power):
    model = layers()
    with record(model) as plain:
        model(batch()).square().sum().backward()
    losses, graph = train(deepspeed, layers(), stage, scale_power)
    assert losses == train(deepspeed, layers(), stage, scale_power, contextlib.nullcontext)[0]
    assert graph.findings == ()
    assert list(graph.modules) == list(plain.graph.modules)
    for ours, usual in zip(graph.modules.values(), plain.graph.modules.values()):
        assert (ours.parameters, ours.flops) == (usual.parameters, usual.flops)
        assert ours.weight_rms == pytest.approx(usual.weight_rms, rel=0.01)
        assert ours.gradient_rms == pytest.approx(usual.gradient_rms, rel=0.01)
    assert drawn(graph).shapes(drawn(graph).parameters["module.a.weight"]) == [[16, 8]]
    assert len(drawn(graph).nodes) < 30


@pytest.mark.parametrize("stage", [2, 3])
def test_the_first_overflow_is_routine(deepspeed, stage):
    losses, graph = train(deepspeed, layers(), stage, scale_power=16)
    assert losses[0] == losses[1]  # the update was skipped
    assert graph.findings == ()


@pytest.mark.parametrize(
    ("middle", "scale_power", "found"),
    [
        (lambda h: h.detach(), None, ("no gradient", "detach")),
        (lambda h: h.log(), 4, ("NaN", "log")),
        (lambda h: (h - h.detach()).sqrt() * 0 + h, None, ("NaN", "sqrt")),
    ],
)
def test_a_real_fault_is_still_found(deepspeed, middle, scale_power, found):
    (finding,) = train(deepspeed, layers(middle), 3, scale_power)[1].findings
    assert (finding.kind, finding.op) == found


def test_trace_leaves_a_partitioned_model_as_deepspeed_expects_it(deepspeed):
    graphs = []
    usual, _ = train(deepspeed, layers(), 3)
    losses, _ = train(deepspeed, layers(), 3, before=lambda *call: graphs.append(trace(*call)))
    assert losses == usual
    assert graphs[0].modules[""].parameters == 312


def test_a_partitioned_weight_that_is_not_used_has_its_size_but_no_rms(deepspeed):
    model = layers()
    model.spare = copy.deepcopy(model.a)
    spare = train(deepspeed, model, 3)[1].modules["spare"]
    assert (spare.parameters, spare.status, spare.weight_rms) == (144, "not run", None)
