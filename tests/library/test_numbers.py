"""Time, kept memory and statistics, each held against a plain measurement."""

import copy
import functools
import math
import re
import sys
import time
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from fairseq_graphlog import record, trace
from fairseq_graphlog._capture.compat import private
from fairseq_graphlog._capture.probe import Timing
from fairseq_graphlog._capture.settings import Settings
from fairseq_graphlog._graph import Graph
from fairseq_graphlog._probes import summaries, timing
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
    assert "No times: the clock raised ZeroDivisionError" in graph.summary()


class Queued(timing._HostClock):
    """Stands in for a device's clock, and takes one millisecond for everything."""

    is_queued = True

    def milliseconds(self, begin, end):
        return 1.0


@pytest.mark.parametrize(
    "move",
    [
        lambda x, there: x.to("meta"),
        lambda x, there: x.to(device=there.device),
        lambda x, there: x.to(there),
        lambda x, there: x.type_as(there),
        lambda x, there: there.copy_(x),
        lambda x, there: there.new_tensor([1.0]),
        lambda x, there: torch.tensor([1.0], device="meta"),
    ],
)
def test_a_copy_is_timed_by_the_clock_of_the_device_that_it_goes_to(move, monkeypatch):
    monkeypatch.setattr(timing, "_clock", {"cpu": timing._HostClock(), "meta": Queued()}.get)
    model, x, there = net(lambda self, *args: move(*args)), rows(), rows().to("meta")
    with record(model) as recording:
        model(x, there)
    assert recording.graph.modules[""].forward_ms == 1


@needs_gpu
def test_a_copy_to_the_gpu_is_not_billed_for_the_queue():
    def forward(self, x):
        torch.cuda._sleep(10**9)
        return self.move(x)

    model = net(forward, move=net(lambda self, x: x.cuda()))
    with record(model) as recording:
        model(rows())
    assert recording.graph.modules["move"].forward_ms < 100


def test_the_time_of_a_kernel_that_was_not_seen_is_not_zero():
    class Kernel(torch.autograd.Function):
        forward = staticmethod(lambda _, x: torch.from_numpy(x.detach().numpy() * 2))
        backward = staticmethod(lambda _, gradient: gradient * 2)

    graph = step(nn.Sequential(nn.Linear(4, 4), net(lambda self, x: Kernel.apply(x))), rows())
    whole, linear, kernel = graph.modules.values()
    assert whole.forward_ms is kernel.forward_ms is None
    assert min(linear.forward_ms, kernel.backward_ms) > 0
    assert "The forward times leave out: Kernel" in graph.summary()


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


class Square(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x * x

    @staticmethod
    def backward(ctx, gradient):
        return 2 * ctx.saved_tensors[0] * gradient


@pytest.mark.parametrize("last", [Square.apply, lambda x: x[torch.tensor([0, 2])]])
def test_what_was_packed_stays_packed_once_the_hooks_are_off(last):
    fetched = []

    def forward(self, x):
        hooks = (lambda t: [t.detach()], lambda box: fetched.append(1) or box[0])
        with torch.autograd.graph.saved_tensors_hooks(*hooks):
            h = last(self.a(x))
        return self.b(h)

    model = net(forward, "a", "b")
    with record(model):
        model(rows())
    assert fetched == []


def test_a_checkpoint_that_ends_in_a_function_keeps_its_bits():
    def forward(self, x):
        return self.b(checkpoint(lambda x: Square.apply(self.norm(x)), x, use_reentrant=False))

    model, x = net(forward, "b", norm=nn.BatchNorm1d(4)), rows()
    twin = copy.deepcopy(model)
    twin(x).sum().backward()
    step(model, x)
    assert torch.equal(model.norm.running_mean, twin.norm.running_mean)


def test_what_a_function_saves_is_counted():
    model = nn.Sequential(net(lambda self, x: Square.apply(x)), nn.Identity())
    assert step(model, rows().requires_grad_()).modules["0"].kept_bytes == 3 * 4 * 4


@pytest.mark.skipif(torch.__version__ < "2.5", reason="no selective checkpoints")
def test_a_selective_checkpoint_keeps_its_input_and_the_chosen_results():
    select = torch.utils.checkpoint.create_selective_checkpoint_contexts
    contexts = functools.partial(select, [torch.ops.aten.addmm.default])

    def forward(self, x):
        for _ in range(2):
            x = checkpoint(self.block, x, use_reentrant=False, context_fn=contexts)
        return x

    block = nn.Sequential(nn.Linear(4, 64), nn.Tanh(), nn.Linear(64, 4), nn.Tanh())
    graph = step(net(forward, block=block), rows())
    assert graph.modules[""].kept_bytes == 2 * 3 * (4 + 64 + 4) * 4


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
    model = net(lambda self: self.x.clone(), x=nn.Parameter(x))
    with record(model) as recording:
        model()
    whole = recording.graph.modules[""]
    assert (whole.output_rms, whole.output_max) == pytest.approx((size, size), rel=0.01)


@pytest.mark.parametrize("size", [1e30, 1e-30])
def test_values_whose_squares_leave_float32_are_still_finite_and_not_zero(device, size):
    weight = nn.Parameter(torch.full((1, 16), size, device=device))
    graph = step(net(lambda self: self.weight.clone(), weight=weight))
    assert graph.modules[""].output_max == pytest.approx(size, abs=0, rel=1e-5)
    assert graph.modules[""].output_rms in (None, pytest.approx(size, abs=0, rel=1e-5))
    assert [each.kind for each in graph.findings if each.kind != "scale"] == []


def gradient_rms(model):
    return rms(*(each.grad for each in model.parameters()))


@pytest.mark.parametrize("passes", [1, 3])
@pytest.mark.parametrize("before", [None, 0.0, 100.0])
def test_the_gradient_is_what_grad_holds_after_the_last_pass(device, before, passes, monkeypatch):
    monkeypatch.setattr(summaries, "_CHUNK", 5)
    monkeypatch.setattr(summaries, "_DEVICE_CHUNK", 5)
    model = nn.Linear(4, 8).to(device)
    for each in model.parameters():
        each.grad = None if before is None else torch.full_like(each, before)
    with record(model) as recording:
        for _ in range(passes):
            model(rows().to(device)).square().sum().backward()
    assert recording.graph.modules[""].gradient_rms == pytest.approx(gradient_rms(model), rel=1e-5)


@pytest.mark.parametrize("calls", ["backward grad", "grad backward", "backward grad backward"])
def test_autograd_grad_adds_nothing_to_the_gradient(calls):
    model = nn.Linear(4, 8)
    with record(model) as recording:
        loss = model(rows()).square().sum()
        for call in calls.split():
            if call == "backward":
                loss.backward(retain_graph=True)
            else:
                torch.autograd.grad(5 * loss, list(model.parameters()), retain_graph=True)
    assert recording.graph.modules[""].gradient_rms == pytest.approx(gradient_rms(model), rel=1e-5)


@pytest.mark.skipif(torch.__version__ < "2", reason="its autograd.grad runs no hook of a leaf")
def test_without_a_backward_pass_the_gradient_is_what_autograd_grad_returned():
    model = nn.Linear(4, 8)
    model(rows()).sum().backward()
    with record(model) as recording:
        returned = torch.autograd.grad(model(rows()).square().sum(), list(model.parameters()))
    assert recording.graph.modules[""].gradient_rms == pytest.approx(rms(*returned), rel=1e-5)


@pytest.mark.skipif(torch.__version__ < "2.1", reason="no hooks after accumulation")
def test_a_gradient_that_is_cleared_inside_the_backward_pass_is_still_measured():
    def clear(weight):
        weight.grad.zero_()

    model, x = nn.Linear(4, 8), rows()
    usual = step(model, x).modules[""].gradient_rms
    for each in model.parameters():
        clear(each)
        each.register_post_accumulate_grad_hook(clear)
    graph = step(model, x)
    assert (graph.modules[""].gradient_rms, graph.findings) == (pytest.approx(usual), ())


class Allocations(torch.utils._python_dispatch.TorchDispatchMode):
    """Notes the largest new tensor, and how many elements each reduction reads."""

    def __init__(self):
        super().__init__()
        self.largest, self.read = 0, []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        name = func.__name__.split(".")[0]
        if name in ("clone", "_to_copy", "abs", "add", "sign"):
            self.largest = max(self.largest, result.numel())
        if name in ("dot", "linalg_vector_norm"):
            self.read.append(args[0].numel())
        return result


@pytest.fixture
def allocations(monkeypatch):
    if torch.__version__ < "2":
        pytest.skip("this torch refuses `.data` under a dispatch mode")
    watch = Allocations()
    # The statistics step out of dispatch modes, and now step into this one instead.
    monkeypatch.setattr(summaries, "private", SimpleNamespace(**vars(private)))
    summaries.private.disable_torch_dispatch = lambda: watch
    return watch


@pytest.mark.parametrize(
    "make",
    [
        lambda x: x.t().expand(7, 5, 40, 30),
        lambda x: x.flatten().unfold(0, 100, 3),
        lambda x: x[:, ::3],
        lambda x: torch.complex(x, x.roll(1)).conj(),
    ],
    ids=["expanded", "windows", "gaps", "complex"],
)
def test_awkward_layouts_are_measured_truly_and_never_copied(
    device, make, allocations, monkeypatch
):
    monkeypatch.setattr(summaries, "_CHUNK", 64)
    x = nn.Parameter(torch.randn(30, 40, device=device).relu(), requires_grad=False)
    model = net(lambda self: make(self.x), x=x)  # a weight, since an input has no `output_max`
    with record(model) as recording:
        model()
    whole, true = recording.graph.modules[""], make(x).abs()
    assert whole.output_rms == pytest.approx(rms(true), rel=1e-5)
    assert whole.output_max == pytest.approx(true.max().item())
    assert whole.output_zeros == pytest.approx((true == 0).float().mean().item(), abs=1e-6)
    assert allocations.largest <= 64
    assert allocations.read


def set_row(out, t, row):
    out[t] = row


def add_to_row(out, t, row):
    out[t] += row


ROW_WRITES = [
    set_row,
    add_to_row,
    lambda out, t, row: out[t].copy_(row),
    lambda out, t, row: out.index_copy_(0, torch.tensor([t], device=row.device), row[None]),
    lambda out, t, row: set_row(out.view(-1, 2, 64), t, row.view(2, 64)),
]


def filling(write, length, start=0.0, row=lambda x, t: x * 2):
    def forward(self, x):
        out = x.new_full((length, 128), start)
        for t in range(length):
            write(out, t, row(x, t))
        return self.a(out)

    return net(forward, a=nn.Linear(128, 4))


@pytest.mark.parametrize("start", [0.0, -math.inf])
@pytest.mark.parametrize("write", ROW_WRITES)
def test_a_buffer_that_is_filled_row_by_row_is_read_a_few_times(device, write, start, allocations):
    def elements_read(length):
        allocations.read.clear()
        step(filling(write, length, start).to(device), torch.randn(128, device=device))
        return sum(allocations.read)

    assert elements_read(160) < 5 * elements_read(40)


@pytest.mark.parametrize("write", ROW_WRITES)
def test_a_nan_in_one_row_of_a_buffer_is_traced_to_its_op(device, write):
    model = filling(write, 40, row=lambda x, t: x.log() if t == 30 else x * 2).to(device)
    (finding,) = step(model, torch.randn(128, device=device)).findings
    assert (finding.kind, finding.op) == ("NaN", "log")


def test_a_buffer_of_nans_that_is_overwritten_is_no_finding(device):
    model = filling(set_row, 40, start=math.nan).to(device)
    assert step(model, torch.randn(128, device=device)).findings == ()


def test_a_view_is_not_measured_again(device, allocations):
    def count_reads(views):
        model = net(lambda self, x: views(self.a(x)).tanh(), a=nn.Linear(4, 8)).to(device)
        allocations.read.clear()
        with record(model):
            model(rows().to(device))
        return len(allocations.read)

    assert count_reads(lambda h: h.view(3, 2, 4).transpose(0, 1)[None]) == count_reads(lambda h: h)


def test_a_view_has_a_nan_only_if_it_covers_one(device):
    def findings(view):
        model = net(lambda self, x: view(x.log())).to(device)
        with record(model) as recording:
            model(torch.tensor([[1.0, 2.0], [-1.0, 3.0]], device=device))
        return [each.op for each in recording.graph.findings]

    assert findings(lambda h: h.t().t()) == findings(lambda h: h.narrow(0, 1, 1)) == ["log"]
    assert findings(lambda h: h.narrow(0, 0, 1)) == []


def test_the_results_are_fetched_after_every_stream_that_computes_one(monkeypatch):
    class Stream:
        def wait_stream(self, other):
            waits.append((self, other))

    waits, main, side = [], Stream(), Stream()
    monkeypatch.setattr(summaries, "is_immediate", lambda tensor: False)
    summariser = summaries.Summariser()
    monkeypatch.setattr(private, "current_stream", lambda device: side)
    summary = summariser.summarise(torch.ones(4))
    monkeypatch.setattr(private, "current_stream", lambda device: main)
    summariser.fetch()
    assert (waits, summary.norm) == ([(main, side)], 2)


@needs_gpu
def test_the_statistics_of_a_side_stream_are_waited_for():
    def forward(self, x):
        with torch.cuda.stream(torch.cuda.Stream()):
            torch.cuda._sleep(10**9)
            return torch.full((64,), 3.0, device="cuda")

    model = net(forward)
    session = Session(model, Settings(timing=Timing.OFF))  # the clock would wait too
    session.start(sys._getframe())
    model(rows())
    assert Graph(session.stop()).modules[""].output_rms == pytest.approx(3)


def test_a_weight_that_cannot_be_measured_leaves_its_modules_without_the_number():
    weight = nn.Parameter(torch.randint(127, (4, 4), dtype=torch.int8), requires_grad=False)
    quantized = net(
        lambda self, x: x @ self.weight.float() * self.scale[:4],
        weight=weight,
        scale=nn.Parameter(torch.rand(16)),
    )
    whole, first, second = step(nn.Sequential(quantized, nn.Linear(4, 4)), rows()).modules.values()
    assert whole.weight_rms is first.weight_rms is None
    assert second.weight_rms > 0


SALARY = re.compile(r'"output_\w+": 43\d\d\.')  # a statistic near 4321.5


@pytest.mark.parametrize(
    "spread",
    [
        lambda value, x: value.expand(8, 4),
        lambda value, x: value.repeat(8, 4),
        lambda value, x: (torch.zeros_like(x) + value).abs(),
        lambda value, x: torch.full((8, 4), value.item()),
        lambda value, x: torch.stack([value] * 32).view(8, 4),
    ],
)
def test_a_value_that_is_repeated_is_not_given_away(spread, tmp_path):
    def forward(self, x, salary):
        return self.a(x) + self.spread(salary, x)

    model = net(forward, "a", spread=net(lambda self, *args: spread(*args)))
    graph = step(model, rows(8), torch.tensor([4321.5]))
    graph.save(tmp_path / "graph.json")
    assert not SALARY.search((tmp_path / "graph.json").read_text("utf-8"))
    assert graph.modules["a"].output_rms > 0


@pytest.mark.parametrize(
    "add",
    [
        lambda hidden, value: hidden + value,
        lambda hidden, value: value[None] - hidden,
        lambda hidden, value: hidden.add_(value.long()),
        lambda hidden, value: (hidden + value).t().double().relu(),
    ],
)
def test_a_value_that_dwarfs_a_sum_is_not_given_away(add, tmp_path):
    model = net(lambda self, x, salary: add(self.a(x), salary), "a")
    step(model, rows(8), torch.tensor([4321.5])).save(tmp_path / "graph.json")
    assert not SALARY.search((tmp_path / "graph.json").read_text("utf-8"))


def test_a_value_that_is_lost_in_a_sum_leaves_it_its_statistics():
    model, args = net(lambda self, x, shift: self.a(x) + shift, "a"), (rows(8), torch.tensor([0.5]))
    assert step(model, *args).modules[""].output_rms == pytest.approx(rms(model(*args)))


def test_the_layer_after_a_withheld_sum_is_not_blamed_for_its_size():
    model = net(lambda self, x, salary: self.c(self.b(self.a(x) + salary)), "a", "b", "c")
    graph = step(model, rows(8), torch.tensor([1e7]))
    assert graph.modules["b"].output_rms > 1e5
    assert [each for each in graph.findings if each.kind == "scale"] == []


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
    model.zero_grad()
    assert step_with(scaled, x, loss_scale=128).modules["a"].gradient_rms == pytest.approx(usual)
    if hasattr(torch.amp, "GradScaler"):
        model.zero_grad()
        scaler = torch.amp.GradScaler("cpu")
        with record(model) as recording:
            for _ in range(2):
                scaler.scale(model(x).sum()).backward()
            scaler.unscale_(torch.optim.SGD(model.parameters(), lr=1))
        assert recording.graph.modules[""].gradient_rms == pytest.approx(2 * usual)


def test_a_statistic_of_few_elements_would_be_a_value_and_is_left_out():
    graph = step(nn.Linear(2, 1), torch.randn(3, 2))
    whole = graph.modules[""]
    assert whole.output_max is whole.weight_rms is whole.gradient_rms is None
    assert not [key for node in drawn(graph).nodes.values() for key in node.attr if "rms" in key]


def test_a_flop_counter_does_not_see_our_summaries():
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


def test_the_gradient_of_a_recurrent_weight_is_the_sum_over_time():
    for length in list(range(3, 7)) * 25:  # it takes luck for the allocator to reuse an address
        model = nn.LSTM(4, 4)
        batch = nn.utils.rnn.pack_padded_sequence(torch.randn(length, 2, 4), [length, 2])
        with record(model) as recording:
            model(batch)[0].data.square().sum().backward()
        assert recording.graph.modules[""].gradient_rms == pytest.approx(gradient_rms(model), 1e-5)
