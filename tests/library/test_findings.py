"""Each fault is reported once, with its line, and healthy models are not."""

import dataclasses
import logging

import pytest
import torch
from tensorboardX import SummaryWriter
from torch import nn
from torch.utils.checkpoint import checkpoint

from fairseq_graphlog import _checks, add_graph, check_leaks, record
from fairseq_graphlog._checks.gradients import no_gradient
from tests.support.events import drawn, only_graph
from tests.support.models import line_of, net, place_of, rows, step


def detach(h):
    return h.detach()  # here


def data(h):
    return h.data  # here


def no_grad(h):
    with torch.no_grad():
        h = h * 2  # here
        return h + 1


def no_derivative(h):
    return h.argmax(1, keepdim=True).float().expand(3, 4)  # here


def through_python(h):
    values = h.tolist()  # here
    return torch.tensor(values)


def through_numpy(h):
    values = h.detach().numpy()  # here
    return torch.from_numpy(values)


def through_a_float(h):
    scale = h.sum().item()  # here
    return rows() * scale


def unused(h):
    h.tanh()  # here
    return rows()


def logged_only(h):
    total = h.sum()  # here
    total.item()
    return rows()


def detach_and_start_anew(h):
    h = h.detach().requires_grad_()  # here
    return h * (h > 0)


def two_layers():
    return nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))


def owners(finding):
    """Return the modules whose parameters it affects."""
    return list(dict.fromkeys(name.rpartition(".")[0] for name in finding.affected))


def with_fault(fault):
    inner = net(lambda self, h: fault(h))
    return net(
        lambda self, x: self.head(self.inner(self.body(x))), "head", body=two_layers(), inner=inner
    )


@pytest.mark.parametrize(
    ("fault", "op", "cause"),
    [
        (detach, "detach", "cut"),
        (data, "data", ".data"),
        (no_grad, "mul", "no_grad"),
        (no_derivative, "argmax", "derivative"),
        (through_python, "tolist", "numpy"),
        (through_numpy, "detach", "numpy"),
        (unused, "tanh", "nothing"),
        (logged_only, "sum", "Python"),
        (through_a_float, "item", "numpy"),
        (detach_and_start_anew, "detach", "cut"),
    ],
)
def test_a_lost_gradient_is_traced_to_its_cut(fault, op, cause, caplog):
    graph = step(with_fault(fault), rows())
    (finding,) = graph.findings
    assert dataclasses.astuple(finding)[:4] == ("no gradient", "inner", op, line_of(fault))
    assert owners(finding) == ["body.0", "body.1"]
    assert cause in finding.message
    assert [(each.levelname, each.message) for each in caplog.records] == [
        ("WARNING", finding.message)
    ]
    assert finding.message in graph.summary()
    assert drawn(graph).with_status("no gradient") == drawn(graph).scope("body") | {f"inner/{op}"}
    with pytest.raises(dataclasses.FrozenInstanceError):
        finding.kind = "other"


def test_an_activation_that_is_wrapped_as_a_parameter_is_a_cut():
    graph = step(with_fault(lambda h: nn.Parameter(h)), rows())
    assert [(each.kind, each.op) for each in graph.findings] == [("no gradient", "Parameter")]
    assert drawn(graph).reaches("body", "head")


def test_one_line_in_many_layers_is_one_finding():
    layers = [net(lambda self, h: h + detach(self.a(h)), "a") for _ in range(3)]
    (finding,) = step(nn.Sequential(nn.Linear(4, 4), *layers), rows()).findings
    assert (finding.module, finding.source) == ("1", line_of(detach))
    assert owners(finding) == ["1.a", "2.a", "3.a"]
    assert "in 2, 3" in finding.message


def test_gradients_from_before_the_step_hide_nothing():
    model = with_fault(detach)
    model.body(rows()).sum().backward()
    assert [finding.op for finding in step(model, rows()).findings] == ["detach"]


def test_no_grad_around_a_later_module_is_one_finding():
    def forward(self, x):
        h = self.a(x)
        with torch.no_grad():
            h = self.c(self.b(h))  # here
        return self.d(h)

    (finding,) = step(net(forward, *"abcd"), rows()).findings
    assert owners(finding) == ["a", "b", "c"]
    assert (finding.module, finding.source) == ("b", line_of(forward))


@pytest.mark.filterwarnings("ignore:None of the inputs have requires_grad")
def test_a_checkpoint_with_no_trainable_input_is_named():
    def forward(self, x):
        return self.head(checkpoint(self.body, x, use_reentrant=True))  # here

    (finding,) = step(net(forward, "head", body=two_layers()), rows()).findings
    assert (finding.module, finding.source) == ("body", line_of(forward))
    assert "use_reentrant=False" in finding.message


@pytest.mark.parametrize("cut", [detach, no_grad])
def test_a_cut_inside_a_checkpoint_is_found(cut):
    block = net(lambda self, h: self.b(cut(self.a(h))) + h, "a", "b")

    def forward(self, x):
        return checkpoint(self.block, self.stem(x), use_reentrant=True)

    (finding,) = step(net(forward, "stem", block=block), rows()).findings
    assert (finding.kind, finding.module, owners(finding)) == ("no gradient", "block", ["block.a"])


def times_zero(h):
    return (h * 0).exp()  # here


def dead_relu(h):
    h = h - 100
    return h.relu()  # here


def rounded(h):
    return h.round() * 2  # here


class Blocked(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        return grad * 0


def custom_function(h):
    return Blocked.apply(h)  # here


@pytest.mark.parametrize(
    ("fault", "op"),
    [(times_zero, "mul"), (dead_relu, "relu"), (rounded, "round"), (custom_function, "Blocked")],
)
def test_a_zero_gradient_is_traced_to_where_it_becomes_zero(fault, op):
    graph = step(with_fault(fault), rows())
    (finding,) = graph.findings
    assert dataclasses.astuple(finding)[:4] == ("zero gradient", "inner", op, line_of(fault))
    assert owners(finding) == ["body.0", "body.1"]
    assert drawn(graph).scope("body") <= drawn(graph).with_status("zero gradient")


def test_unused_parameters_are_listed_by_module_at_info(caplog):
    caplog.set_level(logging.INFO)
    model = net(lambda self, x: self.a(x), "a", "b", c=nn.Linear(4, 4).requires_grad_(False))
    (finding,) = step(model, rows()).findings
    assert (finding.kind, finding.module, owners(finding)) == ("not run", "b", ["b"])
    assert [each.levelname for each in caplog.records] == ["INFO"]


def test_many_unused_modules_are_named_in_full_only_in_affected():
    model = net(lambda self, x: self.a(x), "a", *"bcdef")
    (finding,) = step(model, rows()).findings
    assert owners(finding) == list("bcdef")
    assert "10 of the 12" in finding.message and "2 more" in finding.message


def frozen_by_no_grad(self, x):
    with torch.no_grad():
        h = self.a(x)
    return self.b(h)


def frozen_checkpoint(self, x):
    with torch.no_grad():
        h = checkpoint(self.a, x + 1, use_reentrant=True)
    return self.b(h)


@pytest.mark.filterwarnings("ignore:None of the inputs have requires_grad")
@pytest.mark.parametrize(
    "forward",
    [
        frozen_by_no_grad,
        frozen_checkpoint,
        lambda self, x: checkpoint(self.b, self.a(x), use_reentrant=True),
        lambda self, x: checkpoint(self.b, self.a(x), use_reentrant=False),
        lambda self, x: self.b((h := self.a(x)) + (h.round() - h).detach()),
        lambda self, x: self.a(x) + nn.functional.linear(x, self.b.weight, self.b.bias * 0),
    ],
)
def test_no_false_alarm(forward):
    assert step(net(forward, "a", "b"), rows()).findings == ()


def test_a_lone_bias_that_cancels_by_construction_is_no_finding():
    shift = net(lambda self, h: h + self.bias, bias=nn.Parameter(torch.zeros(1)))

    def forward(self, x):
        h = self.shift(self.a(x))
        return h[:, 0] - h[:, 1]

    model = net(forward, "a", shift=shift)
    assert step(model, rows()).findings == ()
    assert shift.bias.grad == 0


def test_a_module_under_no_grad_with_nothing_trainable_before_it_is_frozen():
    graph = drawn(step(net(frozen_by_no_grad, "a", "b"), rows()))
    assert graph.with_status("frozen") == graph.scope("a")


def mismatch(self, x):
    h = self.a(x)
    return self.wrong(h)  # here


def test_a_crash_leaves_the_graph_on_disk_and_the_error_unchanged(tmp_path, caplog):
    model = net(mismatch, "a", wrong=nn.Linear(5, 2))
    with pytest.raises(RuntimeError) as plain:
        model(rows())
    with SummaryWriter(str(tmp_path)) as writer:
        with pytest.raises(RuntimeError) as watched:
            add_graph(writer, model, rows())
        graph = only_graph(tmp_path)
    assert (str(watched.value), watched.value.__context__) == (str(plain.value), None)
    assert graph.with_status("failed") == {"wrong/linear"}
    assert "input/x" in graph.upstream("wrong/linear")
    (message,) = caplog.messages
    assert place_of(mismatch) in message and str(plain.value) in message
    assert "float32 [3, 4] on cpu, weight float32 [2, 5] on cpu" in message


def failing_step(model, error):
    with pytest.raises(error), record(model) as recording:
        model(rows()).sum().backward()
    (finding,) = recording.graph.findings
    assert finding.kind == "failed"
    return finding


def test_a_parameter_on_another_device_is_named():
    scale = nn.Parameter(torch.ones(4, device="meta"))
    model = net(lambda self, x: torch.cat([self.a(x)[0], self.scale]), "a", scale=scale)
    assert "scale is on meta" in failing_step(model, RuntimeError).message


def test_an_error_in_the_models_own_python_is_placed():
    def forward(self, h):
        raise ValueError(f"bad input {h}\nand a second line")  # here

    finding = failing_step(nn.Sequential(nn.Linear(4, 4), net(forward)), ValueError)
    assert (finding.module, finding.source) == ("1", line_of(forward))
    assert finding.message.endswith(": ValueError")


def test_an_error_in_the_backward_pass_is_placed_at_its_op():
    def forward(self, x):
        h = self.a(x).exp()  # here
        return h.add_(1)

    finding = failing_step(net(forward, "a"), RuntimeError)
    assert (finding.op, finding.source) == ("exp", line_of(forward))
    assert "the backward pass of" in finding.message


def test_a_check_that_raises_costs_only_itself(monkeypatch, caplog):
    def find(recording):
        yield from no_gradient.find(recording)
        raise ZeroDivisionError

    check = dataclasses.replace(no_gradient, kind="half done", find=find)
    monkeypatch.setattr(_checks, "CHECKS", (check, *_checks.CHECKS))
    graph = step(with_fault(detach), rows())
    (finding,) = graph.findings
    fault, message = caplog.messages
    assert "`half done`" in fault and "ZeroDivisionError" in fault
    assert message == finding.message
    for each in (graph, check_leaks(two_layers(), rows())):
        assert "`half done` failed" in each.summary()
