"""The checks of gradients that are missing or zero, of unused weights, and of a crash."""

import pytest
import torch
from torch import nn
from torch.autograd import Variable
from torch.utils.checkpoint import checkpoint

from fairseq_graphlog._checks.failed import failed
from fairseq_graphlog._checks.gradients import no_gradient, not_run, zero_gradient
from fairseq_graphlog._data.recording import Condition, Failure, Role
from tests.support.models import net
from tests.support.recordings import Sketch
from tests.support.silent_bugs import between, each_of, lin, training

ZERO, FINITE = Condition.ZERO, Condition.FINITE


def layer(sketch, name, source, gradient=FINITE):
    weight = sketch.weight(f"{name}.weight", gradient)
    with sketch.module(name):
        return sketch.op("linear", source, weight, gradient=gradient)


def test_a_cut_is_blamed_once_with_all_that_it_starves():
    sketch = Sketch()
    hidden = layer(sketch, "b", layer(sketch, "a", sketch.input(), None), None)
    cut = sketch.op("detach", hidden, line=7, role=Role.DETACH, requires_grad=False, gradient=None)
    sketch.loss(layer(sketch, "c", cut))
    ((finding, causes, *_),) = no_gradient(sketch.done())
    assert (causes, finding.affected) == ((cut,), ("a.weight", "b.weight"))
    assert (finding.op, finding.source) == ("detach", "model.py:7")
    assert "package/model.py:7" in finding.message


def test_a_weight_that_closed_code_may_not_have_used_is_info():
    sketch = Sketch()
    weights = sketch.weight("a.weight", None), sketch.weight("b.weight")
    sketch.loss(sketch.op("Net", sketch.input(), *weights, role=Role.OPAQUE))
    ((finding, *_),) = no_gradient(sketch.done())
    assert (finding.level, finding.affected) == ("info", ("a.weight",))


def test_a_message_stays_short_however_many_layers_suffer():
    sketch = Sketch()
    x = sketch.input()
    for number in range(500):
        layer(sketch, f"heads.{number}", x, None)
    sketch.loss(layer(sketch, "heads.last", x))
    ((finding, causes, *_),) = no_gradient(sketch.done())
    assert len(causes) == len(finding.affected) == 500
    assert len(finding.message) < 250


@pytest.mark.parametrize(("gradient", "level"), [(FINITE, "info"), (ZERO, "warning")])
def test_a_zero_is_info_if_it_is_learning(gradient, level):
    sketch = Sketch()
    hidden = layer(sketch, "down", sketch.input(), ZERO)
    weight = sketch.weight("up.weight", gradient, values=ZERO)
    bias = sketch.weight("up.bias", values=ZERO, shape=(4,))
    up = sketch.op("linear", hidden, weight, bias)
    sketch.loss(up)
    ((finding, causes, *_),) = zero_gradient(sketch.done())
    assert (finding.level, causes, finding.affected) == (level, (up,), ("down.weight",))


def test_unused_weights_are_counted_and_their_layers_said_to_have_run():
    sketch = Sketch()
    last = sketch.input()
    for number in range(3):
        sketch.weight(f"encoder.{number}.fused", None)
        last = layer(sketch, f"encoder.{number}", last)
    sketch.loss(last)
    ((finding, *_),) = not_run(sketch.done())
    assert "3 of the 6" in finding.message and "did run" in finding.message
    assert (finding.level, finding.affected) == (
        "info",
        tuple(f"encoder.{n}.fused" for n in range(3)),
    )


def test_unused_weights_are_a_warning_where_they_break_ddp():
    sketch = Sketch()
    sketch.weight("spare.weight", None)
    sketch.loss(layer(sketch, "a", sketch.input()))
    ((finding, *_),) = not_run(sketch.done(unused_breaks_ddp=True))
    assert (finding.level, finding.module) == ("warning", "spare")
    assert "--find-unused-parameters" in finding.message


def test_a_crash_names_its_op_and_the_weight_on_another_device():
    sketch = Sketch()
    op = sketch.op("linear", sketch.input(), sketch.weight("a.weight", device="meta"), line=3)
    failure = Failure(op, "RuntimeError: no.", False, ["float32 [4] on meta"], {"cpu", "meta"})
    ((finding, causes, *_),) = failed(sketch.done(failure=failure))
    assert (causes, finding.op, finding.source) == ((op,), "linear", "model.py:3")
    for fact in ("RuntimeError: no", "float32 [4] on meta", "a.weight is on meta"):
        assert fact in finding.message


def copied_through_data(self, h):
    buffer = torch.zeros(24, 16)
    buffer.data.copy_(h)
    return buffer


@each_of(
    "cut, op",
    {
        "Variable": (lambda self, h: Variable(h), "unseen detach"),
        "a new leaf": (lambda self, h: Variable(h, requires_grad=True), "unseen detach"),
        "of data": (lambda self, h: Variable(h.data), "data"),
        "a new leaf of data": (lambda self, h: Variable(h.data, requires_grad=True), "data"),
        "a write": (copied_through_data, "unseen detach"),
    },
)
def test_a_cut_that_no_mode_hears_of_is_named(cut, op):
    finding = training(between(cut)).only("no gradient")
    assert (finding.op, finding.affected) == (op, ("body.weight", "body.bias"))


def test_a_loss_that_is_wrapped_in_a_variable_trains_nothing():
    step = training(between(lambda self, h: h), lambda out: Variable(out.sum(), requires_grad=True))
    assert len(step.only("no gradient").affected) == 4


def test_a_variable_that_cuts_off_no_weight_is_quiet():
    def gate(self, h):
        return h * Variable(h.data, requires_grad=True) + copied_through_data(self, h)

    assert training(between(gate), x=Variable(torch.randn(24, 16))).findings() == ()


def zeroed(module):
    for each in module.parameters():
        nn.init.zeros_(each)
    return module


def adapter(down, up):
    return net(lambda self, h: h + self.up(self.down(h)), down=down, up=up)


def gated(gate):
    weight = nn.Parameter(torch.zeros(16))
    return net(lambda self, h: h + gate(self.weight) * self.a(h), a=lin(), weight=weight)


def around(block, reentrant=False):
    def call(self, h):
        return checkpoint(self.block, h, use_reentrant=True) if reentrant else self.block(h)

    return training(between(call, block=block))


@each_of(
    "make",
    {
        "LoRA": lambda: around(adapter(lin(), zeroed(lin()))),
        "LoRA, reversed": lambda: around(adapter(zeroed(lin()), lin(bias=False))),
        "checkpointed": lambda: around(adapter(lin(), zeroed(lin())), reentrant=True),
        "last norm": lambda: around(adapter(lin(), zeroed(nn.BatchNorm1d(16)))),
        "gate": lambda: around(gated(torch.tanh)),
        "modulated": lambda: around(
            net(lambda self, h: h + self.gate(h) * self.a(h), a=lin(), gate=zeroed(lin()))
        ),
    },
)
def test_a_layer_that_starts_at_zero_is_info_and_does_learn(make):
    step = make()
    step.only("zero gradient", "info")
    assert step.findings() == ()


@each_of(
    "make",
    {
        "both zero": lambda: adapter(zeroed(lin()), zeroed(lin())),
        "frozen zero": lambda: adapter(lin(), zeroed(lin()).requires_grad_(False)),
        "zero under relu": lambda: adapter(zeroed(lin()), nn.Sequential(nn.ReLU(), lin())),
        "squared gate": lambda: gated(torch.square),
    },
)
def test_a_layer_that_can_never_learn_stays_a_warning(make):
    step = around(make())
    for _ in range(2):
        assert {(each.kind, each.level) for each in step.findings()} == {
            ("zero gradient", "warning")
        }


@each_of(
    "branch",
    {
        "stochastic depth": lambda self, h: h + self.a(h) * h.new_empty(24, 1).bernoulli_(1e-9),
        "idle expert": lambda self, h: h + self.a(h[h.argmax(1) > 99]).sum(0),
        "unchosen expert": lambda self, h: h + self.a(h) * (h.argmax(1, keepdim=True) > 99),
    },
)
def test_a_branch_that_this_batch_skipped_is_info(branch):
    training(between(branch, a=lin())).only("zero gradient", "info")
