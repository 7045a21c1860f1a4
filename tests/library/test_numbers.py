"""Time, kept memory and statistics, each held against a plain measurement."""

import copy
import functools
import math
import sys
import time

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from fairseq_graphlog import record, trace
from fairseq_graphlog._capture.probes import summaries, timing
from fairseq_graphlog._capture.settings import Settings, Timing
from fairseq_graphlog._graph import Graph
from fairseq_graphlog._session import Session
from tests.support.events import drawn
from tests.support.models import net, rows, step

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")
DEVICES = ["cpu", pytest.param("cuda", marks=needs_gpu)]


def rms(*tensors):
    return (
        torch.cat([each.detach().double().flatten() for each in tensors])
        .square()
        .mean()
        .sqrt()
        .item()
    )


def step_with(model, x, **settings):
    session = Session(model, Settings(**settings))
    session.start(sys._getframe())
    model(x).sum().backward()
    return Graph(session.stop())


# Time


def test_each_pass_is_booked_on_the_module_that_ran(monkeypatch):
    """The clock ticks only where this test says."""
    now = [0]
    monkeypatch.setattr(time, "perf_counter_ns", lambda: now[0])

    class Ticking(torch.utils._python_dispatch.TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            now[0] += {"tanh": 3, "tanh_backward": 5}.get(func.__name__.split(".")[0], 0) * 10**6
            return func(*args, **(kwargs or {}))

    with Ticking():
        graph = step(nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4)), rows())
    times = [(each.forward_ms, each.backward_ms) for each in graph.modules.values()]
    assert times == [(3, 5), (0, 0), (3, 5), (0, 0)]


@pytest.mark.parametrize("device", DEVICES)
def test_the_table_says_when_times_are_missing_or_may_be_cold(device):
    model, x = nn.Linear(4, 4).to(device), rows().to(device)
    off, warm = (step_with(model, x, timing=each) for each in (Timing.OFF, Timing.WARM))
    assert off.modules[""].forward_ms is off.modules[""].backward_ms is None
    assert "No times" in off.summary()
    assert "%" not in off.summary()
    assert min(warm.modules[""].forward_ms, warm.modules[""].backward_ms) > 0
    assert "times" not in warm.summary()
    assert "may be cold" in step(model, x).summary()
    assert trace(model, x).modules[""].backward_ms is None


@pytest.mark.parametrize("method", ["start", "stop", "milliseconds"])
def test_a_fault_in_the_clock_costs_only_the_times(method, monkeypatch):
    monkeypatch.setattr(timing._HostClock, method, lambda *_: 1 / 0)
    graph = step(nn.Linear(4, 8), rows())
    whole = graph.modules[""]
    assert (whole.forward_ms, whole.backward_ms, whole.flops) == (None, None, 192)
    assert whole.gradient_rms > 0
    assert "No times: division by zero" in graph.summary()


# Kept memory


def seen_by_hooks(model, x):
    weights = {each.data_ptr() for each in model.parameters()}
    storages = {}

    def pack(tensor):
        storage = getattr(tensor, "untyped_storage", tensor.storage)()
        storages[storage.data_ptr()] = storage
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
        model(x)
    return sum(each.nbytes() for key, each in storages.items() if key not in weights)


def tower(call=lambda layer, x: layer(x)):
    layers = nn.ModuleList(nn.TransformerEncoderLayer(16, 2, 64) for _ in range(3))
    forward = lambda self, x: functools.reduce(lambda x, f: call(f, x), self.layers, self.a(x))  # noqa: E731
    return net(forward, a=nn.Linear(16, 16), layers=layers)


@pytest.mark.filterwarnings("ignore:TypedStorage")
@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    "build",
    [
        tower,
        lambda: tower(functools.partial(checkpoint, use_reentrant=True)),
        lambda: tower(functools.partial(checkpoint, use_reentrant=False)),
        lambda: nn.Sequential(
            nn.Conv1d(12, 32, 3), nn.BatchNorm1d(32), nn.ReLU(True), nn.MaxPool1d(2)
        ),
        lambda: net(lambda self, x: self.rnn(x)[0][:, 1:].sigmoid_(), rnn=nn.GRU(16, 16)),
    ],
)
def test_kept_bytes_are_what_hooks_see(build, device):
    model, x = build().to(device), torch.randn(20, 12, 16, device=device)
    usual = seen_by_hooks(model, x)
    if torch.__version__ < "2" and usual < 2 * x.numel() * 4:
        pytest.skip("this torch's checkpoint keeps its inputs where no hook sees them")
    assert step(model, x).modules[""].kept_bytes == pytest.approx(usual, rel=0.03)


@pytest.mark.parametrize("reentrant", [True, False])
def test_measuring_makes_no_checkpoint_recompute(reentrant):
    calls = []

    def call(layer, x):
        return checkpoint(lambda x: calls.append(1) or layer(x), x, use_reentrant=reentrant)

    model, x = tower(call), torch.randn(20, 12, 16)
    with record(model) as recording:
        loss = model(x).sum()
        assert len(calls) == 3
        loss.backward()
    assert len(calls) == 6
    modules = recording.graph.modules
    assert modules["layers.1"].kept_bytes == x.numel() * 4
    assert modules["layers.1"].backward_ms > 0
    if reentrant:  # its backward pass is one, so that of a part is not known
        assert modules["layers.1.norm2"].backward_ms is None


def test_an_offloaded_tensor_is_neither_fetched_nor_counted():
    store, fetched = [], []
    hooks = (lambda t: store.append(t) or len(store) - 1, lambda i: fetched.append(i) or store[i])
    model = nn.Sequential(nn.Linear(4, 4), nn.Tanh())
    with record(model) as recording:
        with torch.autograd.graph.saved_tensors_hooks(*hooks):
            loss = model(rows()).sum()
        assert fetched == []
        loss.backward()
    assert recording.graph.modules[""].kept_bytes == 0


# Statistics


@pytest.fixture(params=["at once", "fetched at the end", pytest.param("cuda", marks=needs_gpu)])
def device(request, monkeypatch):
    if request.param == "fetched at the end":  # the way of a GPU, on a CPU
        monkeypatch.setattr(summaries, "is_immediate", lambda tensor: False)
    return "cuda" if request.param == "cuda" else "cpu"


def test_statistics_are_taken_before_later_writes(device):
    model = nn.Sequential(nn.Linear(4, 16), nn.ReLU(inplace=True), nn.Linear(16, 4)).to(device)
    twin, x = copy.deepcopy(model), rows(8).to(device)
    before = twin[0](x)
    twin(x).sum().backward()
    with record(model) as recording:
        model(x).sum().backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1e-3)
        torch.optim.SGD(model.parameters(), lr=1e3).step()
    first, relu, whole = (recording.graph.modules[name] for name in ("0", "1", ""))
    assert first.output_rms == pytest.approx(rms(before), rel=1e-5)
    assert (first.output_max, first.output_zeros) == (pytest.approx(before.abs().max().item()), 0)
    assert relu.output_zeros == pytest.approx((before <= 0).float().mean().item())
    assert whole.weight_rms == pytest.approx(rms(*twin.parameters()), rel=1e-5)
    assert whole.gradient_rms == pytest.approx(rms(*(p.grad for p in twin.parameters())), rel=1e-5)
    assert relu.weight_rms is relu.gradient_rms is None


@pytest.mark.parametrize(
    ("dtype", "size"), [(torch.half, 6e4), (torch.bfloat16, 1e4), (torch.double, 1e100)]
)
def test_no_overflow_in_any_precision(device, dtype, size):
    x = torch.full((64, 64), size, dtype=dtype, device=device)
    model = net(lambda self, x: x.clone())
    with record(model) as recording:
        model(x)
    whole = recording.graph.modules[""]
    assert (whole.output_rms, whole.output_max) == pytest.approx((size, size), rel=0.01)


@pytest.mark.parametrize("size", [1e30, 1e-30])
def test_values_whose_squares_leave_float32_are_still_finite_and_not_zero(device, size):
    model = net(lambda self, x: x * self.scale, scale=nn.Parameter(torch.ones(16, device=device)))
    graph = step(model, torch.full((1, 16), size, device=device))
    assert graph.modules[""].output_max == pytest.approx(size, abs=0, rel=1e-5)
    assert graph.modules[""].output_rms in (None, pytest.approx(size, abs=0, rel=1e-5))
    assert [each.kind for each in graph.findings if each.kind != "scale"] == []


def test_the_gradient_of_several_backward_passes_is_their_sum():
    model = nn.Linear(4, 8)
    with record(model) as recording:
        for _ in range(3):
            model(rows()).square().sum().backward()
    gradients = (each.grad for each in model.parameters())
    assert recording.graph.modules[""].gradient_rms == pytest.approx(rms(*gradients), rel=1e-5)


def test_a_weight_with_no_gradient_counts_as_zeros_among_those_that_have_one():
    model = net(lambda self, x: self.a(x), "a", "spare")
    graph = step(model, rows())
    gradients = [each.grad for each in model.a.parameters()]
    assert graph.modules[""].gradient_rms == pytest.approx(rms(*gradients) / math.sqrt(2), rel=1e-5)
    assert graph.modules["spare"].gradient_rms is None


def test_a_loss_scale_is_divided_out():
    model, x = nn.Linear(4, 8), rows()
    usual = step(model, x).modules[""].gradient_rms
    scaled = net(lambda self, x: self.a(x) * 128, a=model)
    assert step_with(scaled, x, loss_scale=128).modules["a"].gradient_rms == pytest.approx(usual)
    if hasattr(torch.amp, "GradScaler"):
        with record(model) as recording:
            torch.amp.GradScaler("cpu").scale(model(x).sum()).backward()
        assert recording.graph.modules[""].gradient_rms == pytest.approx(usual)


def test_a_statistic_of_few_elements_would_be_a_value_and_is_left_out():
    graph = step(nn.Linear(2, 1), torch.randn(3, 2))
    whole = graph.modules[""]
    assert whole.output_max is whole.weight_rms is whole.gradient_rms is None
    assert not [key for node in drawn(graph).nodes.values() for key in node.attr if "rms" in key]


def test_a_flop_counter_does_not_see_our_looks():
    counters = pytest.importorskip("torch.utils.flop_counter")
    model, x, totals = nn.Linear(4, 16), rows(8), []
    for run in (step, lambda model, x: model(x).sum().backward()):
        with counters.FlopCounterMode(display=False) as counter:
            run(model, x)
        totals.append(counter.get_total_flops())
    assert totals[0] == totals[1]


def test_a_gradient_is_that_of_the_weight_also_when_it_is_shared_or_hooked():
    model = net(lambda self, x: self.b(self.a(self.a(x))), a=nn.Linear(4, 4), b=nn.Linear(4, 8))
    model.b.weight.register_hook(lambda gradient: gradient.mul_(3))
    graph = step(model, rows())
    for name, layer in model.named_children():
        true = rms(*(each.grad for each in layer.parameters()))
        assert graph.modules[name].gradient_rms == pytest.approx(true, rel=1e-5)
