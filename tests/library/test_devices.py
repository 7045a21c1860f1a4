"""The model stays where it is, and the batch goes to it."""

import collections
import copy
import types
import warnings

import pytest
import torch
from torch import nn

from fairseq_graphlog import trace
from tests.support.events import drawn
from tests.support.models import net, rows, step, traced

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")
DEVICES = [("meta", "/device:META:0"), pytest.param("cuda", "/device:GPU:0", marks=needs_gpu)]
Pair = collections.namedtuple("Pair", "x note")


@pytest.mark.parametrize(("device", "shown"), DEVICES)
def test_the_batch_is_moved_and_keeps_its_types(device, shown):
    received = []

    def forward(self, batch):
        received.append(batch)
        return self.a(batch.pair.x)

    x, note = rows(), object()
    batch = types.SimpleNamespace(pair=Pair(x, note), more=collections.OrderedDict(again=x))
    batch.itself = batch
    model = net(forward, "a").to(device)
    graph = traced(model, batch)

    (moved,) = received
    assert {node.device for node in graph.nodes.values()} == {shown}
    assert (type(moved.pair), type(moved.more)) == (Pair, collections.OrderedDict)
    assert moved.pair.note is note
    assert moved.more["again"] is moved.pair.x
    assert moved.itself is moved
    assert batch.pair.x is x
    assert model.a.weight.device.type == device
    assert torch.empty(1).device.type == "cpu"


@pytest.mark.parametrize(("device", "shown"), DEVICES)
def test_each_node_of_a_split_model_shows_its_own_device(device, shown):
    model = net(lambda self, x: self.b(self.a(x).to(device)), "a", b=nn.Linear(4, 4).to(device))
    graph = traced(model, rows())
    assert graph.nodes["a/linear"].device == "/device:CPU:0"
    assert graph.nodes["b/linear"].device == shown


def test_a_model_too_big_for_memory_is_drawn_on_meta():
    width = 1 << 20
    model = nn.Sequential(
        nn.Linear(4, width, device="meta"), nn.Linear(width, width, device="meta")
    )
    graph = trace(model, rows())
    assert drawn(graph).flops == 2 * 3 * (4 * width + width**2)
    assert f"{width**2 + 6 * width:,} parameters" in graph.summary()


@needs_gpu
def test_trace_restores_the_cuda_generator():
    model, x = nn.Sequential(nn.Linear(4, 4), nn.Dropout()).cuda(), rows()
    before = torch.cuda.get_rng_state()
    trace(model, x)
    assert torch.equal(torch.cuda.get_rng_state(), before)


@needs_gpu
def test_a_cuda_step_keeps_its_bits_and_gets_its_findings():
    def forward(self, x):
        h = torch.utils.checkpoint.checkpoint(self.b, self.a(x), use_reentrant=True)
        return h + self.c(x) * 0

    model, x = net(forward, "a", "b", "c").cuda(), rows().cuda()
    twin = copy.deepcopy(model)
    twin(x).sum().backward()
    (finding,) = step(model, x).findings
    assert (finding.kind, finding.op) == ("zero gradient", "mul")
    assert all(torch.equal(p.grad, q.grad) for p, q in zip(model.parameters(), twin.parameters()))


@needs_gpu
def test_the_gpu_is_not_made_to_wait_for_each_op():
    model, x = nn.Sequential(*(nn.Linear(4, 4) for _ in range(50))).cuda(), rows().cuda()
    torch.cuda.set_sync_debug_mode("warn")
    try:
        with warnings.catch_warnings(record=True) as waits:
            warnings.simplefilter("always")
            step(model, x)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert sum("synchroniz" in str(each.message) for each in waits) == 1
