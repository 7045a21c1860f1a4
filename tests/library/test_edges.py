"""An edge means that values flow, also where the mode is blind."""

import subprocess
import sys

import numpy as np
import pytest
import torch
from torch import nn

from fairseq_graphlog import record, trace
from fairseq_graphlog._capture.compat.dispatch import dispatch_mode_is_safe
from fairseq_graphlog._capture.dataflow.indexing import indexing_is_hidden
from tests.support.events import drawn
from tests.support.models import needs_torchscript, net, place_of, rows, step, traced
from tests.support.runs import CHECKOUT


def traced_without_grad(model, *args):
    with torch.no_grad():
        return traced(model, *args)


def recorded(model, *args):
    return drawn(step(model, *args))


def skip_if_blind(watch):
    if watch is traced_without_grad and not dispatch_mode_is_safe():
        pytest.skip("with autograd off, old torch shows nothing of TorchScript or C++")


every_way = pytest.mark.parametrize("watch", [traced, traced_without_grad, recorded])


@every_way
@pytest.mark.parametrize(
    "borrow",
    [
        lambda h, other: h.double().to(other),
        lambda h, other: h.double().type_as(other),
        lambda h, other: h.view_as(other),
        lambda h, other: h[:1].expand_as(other),
        lambda h, other: h + torch.zeros_like(other),
        lambda h, other: h + other.new_zeros(4),
        lambda h, other: h * other.shape[0],
        lambda h, other: other.copy_(h),
        lambda h, other: torch.broadcast_tensors(h[:1], other)[0],
    ],
)
def test_a_tensor_that_lends_only_its_shape_gives_no_edge(watch, borrow):
    model = net(lambda self, x: self.c(borrow(self.a(x), self.b(x))), "a", "b", "c")
    graph = watch(model, rows())
    assert graph.flows("a", "c")
    assert not graph.reaches("b", "c")


@every_way
@pytest.mark.parametrize("dim", [0, 1])
def test_a_write_reaches_the_views_that_it_overlaps_and_no_others(watch, dim):
    def forward(self, x):
        canvas = x.new_zeros(8, 8)
        left, right = canvas.narrow(dim, 0, 4), canvas.narrow(dim, 4, 4)
        left.add_(self.a(x).sum())
        return self.b(left.reshape(-1, 4)) + self.c(right.reshape(-1, 4)) + self.d(canvas[:, :4])

    graph = watch(net(forward, "a", "b", "c", "d"), rows())
    assert graph.flows("a", "b")
    assert graph.flows("a", "d")
    assert not graph.reaches("a", "c")


@every_way
def test_indexing_keeps_both_the_source_and_the_index(watch):
    def forward(self, x, labels, keep):
        h = self.b(self.a(x)[keep])
        filled = x.new_zeros(3, 4)
        filled[keep] = self.c(labels[keep])
        return h + filled.sum()

    graph = watch(net(forward, "a", "b", "c"), rows(), rows(), torch.tensor([True, False, True]))
    assert graph.flows("a", "b")
    assert {"input/labels", "c/linear"} <= graph.upstream("sum")
    assert not graph.reaches("a", "c")
    if not (indexing_is_hidden() and watch is traced_without_grad):
        assert "input/keep" in graph.upstream("b/linear")


@every_way
def test_writes_through_detach_and_out_arrive(watch):
    def forward(self, x):
        one, two = torch.zeros(3, 4), torch.empty(3, 4)
        one.detach().add_(self.a(x).detach())
        torch.mul(self.b(x).detach(), 2, out=two)
        return self.c(one) + self.d(two)

    graph = watch(net(forward, "a", "b", "c", "d"), rows())
    assert [graph.reaches(*pair) for pair in ("ac", "ad", "bc", "bd")] == [True, False, False, True]


@needs_torchscript
@every_way
def test_a_scripted_function_keeps_its_edges(watch):
    skip_if_blind(watch)

    @torch.jit.script
    def gate(a, b):
        return torch.where(a > 0.5, a * torch.sigmoid(b), 0.0) + 1

    model = net(lambda self, x: self.c(gate(self.a(x), self.b(x))), "a", "b", "c")
    graph = watch(model, rows())
    assert graph.flows("a", "c")
    assert graph.flows("b", "c")
    assert len(graph.ops_of("c")) == 1


@every_way
def test_a_kernel_that_fills_an_empty_tensor_keeps_its_edges(watch):
    skip_if_blind(watch)

    class Kernel(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            out = torch.empty_like(x)
            with torch._C.DisableTorchFunction():  # as C++ code would
                torch._C._VariableFunctions.mul(x, 2, out=out)
            return out

        @staticmethod
        def backward(ctx, grad):
            return grad * 2

    graph = watch(net(lambda self, x: self.b(Kernel.apply(self.a(x))), "a", "b"), rows())
    assert graph.flows("a", "b")


@every_way
def test_operators_called_through_torch_ops_are_drawn(watch):
    model = net(lambda self, x: self.b(torch.ops.aten.silu.default(self.a(x))), "a", "b")
    assert watch(model, rows()).sources["b/linear"][0] == "silu"


@every_way
@pytest.mark.parametrize(
    "round_trip",
    [
        lambda h: torch.from_numpy(h.detach().numpy() * 2),
        lambda h: torch.tensor(np.tanh(np.asarray(h.detach()))),
        lambda h: torch.tensor(h.tolist()),
        lambda h: torch.Tensor(h.tolist()),
        lambda h: h.new_tensor([[h.sum().item()] * 4]),
    ],
)
def test_values_that_leave_torch_and_return_are_joined_as_inferred(watch, round_trip):
    graph = watch(net(lambda self, x: self.b(round_trip(self.a(x))), "a", "b"), rows())
    assert graph.flows("a", "b")
    (inferred,) = [name for name, node in graph.nodes.items() if "inferred" in node.attr]
    assert graph.text(inferred, "module") == ""


def test_an_option_is_told_from_an_equal_one_of_another_type():
    graph = traced(net(lambda self, x: x.mul(1).mul(True).mul(1)), rows())
    shown = [graph.text(name, "arguments") for name in graph.of_type("mul")]
    assert shown == ["other=1", "other=True", "other=1"]


def test_nothing_is_inferred_for_constants_or_across_module_calls():
    table = torch.ones(4)
    logs = net(lambda self, x: (x.tolist(), self.a(x))[1], "a")

    def forward(self, x):
        h = self.logs(x)
        h = h * table
        h.tolist()
        return h + self.b(torch.tensor([1.0, 2.0, 3.0, 4.0]) * self.held)

    graph = trace(net(forward, "b", logs=logs, held=torch.ones(4)), rows())
    assert not drawn(graph).reaches("logs", "b")
    assert "inferred" not in graph.summary()
    assert "Tensors of unknown origin, drawn as constants: 1." in graph.summary()


def test_the_summary_counts_inferred_tensors():
    model = net(lambda self, x: torch.tensor(x.tolist()) + torch.from_numpy(x.numpy() + 1))
    assert "origin is inferred: 2." in trace(model, rows()).summary()


@every_way
def test_a_module_made_on_the_spot_is_drawn_by_its_class(watch):
    graph = watch(net(lambda self, x: self.b(nn.Linear(4, 4)(self.a(x))), "a", "b"), rows())
    assert graph.sources["b/linear"][0] == "Linear/linear"
    assert not graph.of_type("uniform_")


def test_a_lazy_module_is_drawn_with_its_new_weights():
    model = nn.Sequential(nn.LazyLinear(5))
    graph = traced(model, rows())
    assert graph.shapes(graph.parameters["0.weight"]) == [[5, 4]]
    assert model[0].weight.shape == (5, 4)


def test_scopes_survive_a_caught_exception():
    def forward(self, x):
        with pytest.raises(RuntimeError):
            self.wrong(x)
        return self.a(x).relu()

    graph = traced(net(forward, "a", wrong=nn.Linear(9, 9)), rows())
    assert graph.sources["relu"] == ["a/linear"]
    assert not graph.with_status("failed")


@pytest.mark.skipif(not hasattr(torch, "func"), reason="no torch.func")
@every_way
def test_vmap_keeps_its_edges(watch):
    model = net(lambda self, x: self.c(torch.func.vmap(self.b)(self.a(x))), "a", "b", "c")
    graph = watch(model, rows())
    assert graph.flows("a", "b")
    assert graph.flows("b", "c")


@pytest.mark.parametrize("backward", [torch.Tensor.backward, torch.autograd.backward])
@pytest.mark.parametrize("reentrant", [True, False])
def test_a_checkpoints_recomputation_is_not_drawn(backward, reentrant):
    def forward(self, x):
        return torch.utils.checkpoint.checkpoint(self.b, self.a(x), use_reentrant=reentrant)

    model = net(forward, "a", "b")
    with record(model) as recording:
        for _ in range(2):
            backward(model(rows()).sum())
    graph = drawn(recording.graph)
    assert len(graph.of_type("linear")) == 4
    assert len(graph.sources["output/loss"]) == 2
    assert recording.graph.findings == ()


def test_a_node_tells_its_shape_dtype_device_arguments_class_and_line():
    def forward(self, x):
        return torch.softmax(self.drop(x.view(2, 6)), -1).double()  # here

    graph = traced(net(forward, drop=nn.Dropout(0.1)), rows())
    assert graph.text("drop/dropout", "arguments") == "p=0.1, training=True"
    assert graph.text("drop/dropout", "class") == "Dropout"
    assert graph.text("drop/dropout", "source") == place_of(forward)
    assert graph.text("softmax", "arguments") == "dim=-1"
    assert graph.shapes("view") == [[2, 6]]
    assert graph.text("double", "dtype") == "float64"
    assert graph.nodes["double"].device == "/device:CPU:0"


def test_a_graph_holds_no_values():
    def forward(self, x, ids):
        return x[[ids[0] % 3]] + torch.tensor(ids).sum() + x.new_tensor(ids[1])

    graph = traced(net(forward), rows(), [987654, 876543])
    assert graph.of_type("tensor")
    assert not any("876543" in graph.text(name, "arguments") for name in graph.nodes)


def test_recent_torch_is_not_taken_for_old():
    is_recent = torch.__version__ >= "2.10"
    assert not is_recent or (dispatch_mode_is_safe() and not indexing_is_hidden())


def test_a_method_that_calls_its_own_module_stays_one_call():
    model = net(lambda self, x: self.a(x), "a")
    type(model).loss = lambda self, x: self(x).sum()
    x = rows()
    with record(model) as recording:
        model.loss(x).backward()
    graph = drawn(recording.graph)
    assert graph.children[""] == {"input", "a", "sum", "output"}
    assert graph.readers["input/x"] == ["a/linear"]


def test_weights_inside_a_function_that_an_op_calls_are_joined_to_it():
    def forward(self, x):
        loss = nn.TripletMarginWithDistanceLoss(distance_function=lambda p, q: self.b(p - q).sum(1))
        return loss(self.a(x), x, -x)

    graph = recorded(net(forward, "a", "b"), rows())
    assert set(graph.parameters.values()) <= graph.upstream("output/loss")


def test_the_ops_of_a_modules_hooks_stay_in_its_box():
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))
    model[0].register_forward_hook(lambda module, args, output: output * 2)
    model[1].register_full_backward_hook(lambda *_: None)
    graph = recorded(model, rows())
    assert "1(2)" not in graph.children[""]
    assert graph.children["0"] == {"linear", "mul"}


def test_a_dispatch_mode_does_not_change_what_indexing_is_known_to_show():
    class Passing(torch.utils._python_dispatch.TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            return func(*args, **(kwargs or {}))

    with Passing():
        assert indexing_is_hidden.__wrapped__() == (torch.__version__ < "2")


def test_patched_indexing_does_not_change_what_it_is_known_to_show():
    # In a process of its own: once patched, Tensor counts as a sequence for good.
    script = (
        "from torch import Tensor\n"
        f"from {indexing_is_hidden.__module__} import indexing_is_hidden\n"
        "stock = Tensor.__getitem__\n"
        "Tensor.__getitem__ = lambda tensor, index: stock(tensor, index)\n"
        "print(indexing_is_hidden())"
    )
    answer = subprocess.check_output([sys.executable, "-c", script], cwd=CHECKOUT, text=True)
    assert answer.strip() == str(indexing_is_hidden())
