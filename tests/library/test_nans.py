"""Every recorded step names the op that made its first NaN."""

import sys

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from fairseq_graphlog import record
from fairseq_graphlog._capture.settings import Settings
from fairseq_graphlog._checks import nan
from fairseq_graphlog._data.recording import BackwardOp, Condition
from fairseq_graphlog._session import Session
from tests.support.models import net, rows
from tests.support.recordings import Sketch


def nans(graph):
    return [each for each in graph.findings if each.kind == "NaN"]


def search(fault, x=None, spoil=lambda model: None, scale=lambda loss: loss):
    model = net(lambda self, x: self.b(x) + fault(self.a(x)), "a", "b")
    spoil(model)
    x = rows(8) if x is None else x
    try:
        with record(model) as recording:
            scale(model(x).sum()).backward()
    except ValueError:
        pass
    return nans(recording.graph)


@pytest.mark.parametrize(
    ("fault", "op", "words"),
    [
        (lambda h: torch.where(h > 99, (h - 99).sqrt(), h), "sqrt", "clean inputs in the forward"),
        (lambda h: (h + 1000).exp() * 0, "mul", "forward pass, from the infinity of `exp`"),
        (lambda h: (h * 0).sqrt(), "mul", "backward pass, from the infinity of `sqrt`"),
        (lambda h: (h * 0).detach().log() + h, "log", "made an infinity from clean inputs"),
        (lambda h: torch.distributions.Normal((h - 99).log(), 1).mean, "log", "clean inputs"),
        (lambda h: (h - 99).log_().t().t(), "log_", "(its inputs reach 10"),
        (
            lambda h: checkpoint(lambda h: (h * 0).sqrt(), h, use_reentrant=True),
            "CheckpointFunction",
            "in the backward pass",
        ),
    ],
)
def test_the_op_that_made_it(fault, op, words):
    (finding,) = search(fault)
    assert finding.op == op
    assert words in finding.message
    assert "diverged" not in finding.message


def test_a_nan_that_was_there_before_the_step():
    (finding,) = search(torch.tanh, rows() / 0 * 0)
    assert "the input x already held a NaN" in finding.message
    (finding,) = search(torch.tanh, spoil=lambda model: model.a.bias.data.fill_(float("nan")))
    assert "the parameter a.bias already held a NaN when `linear` in a" in finding.message


def test_a_mask_and_a_nan_that_is_masked_away_are_no_findings():
    assert search(lambda h: h.masked_fill(torch.eye(8, 4) > 0, float("-inf")).softmax(1)) == []
    assert search(lambda h: h + (h.detach() - 99).sqrt().nan_to_num()) == []


def test_a_step_with_no_backward_pass_has_nans_but_may_return_infinities():
    def found(fault):
        model = net(lambda self, x: fault(self.a(x)), "a")
        with torch.no_grad(), record(model) as recording:
            model(rows())
        return [each.op for each in nans(recording.graph)]

    assert found(lambda h: (h - 99).log()) == ["log"]
    assert found(lambda h: h.masked_fill(h > 0, float("-inf"))) == []


def overflow(h):
    return (h * 1e6).half().float()


@pytest.mark.skipif(not hasattr(torch.amp, "GradScaler"), reason="no GradScaler for a CPU")
def test_overflow_that_a_scaler_absorbs_is_no_finding_but_a_slip_is():
    scale = torch.amp.GradScaler("cpu", init_scale=2.0**20).scale
    assert search(lambda h: h.half().float(), scale=scale) == []
    assert search(overflow, scale=scale) == []
    assert "float16 ends at 65504" in search(overflow)[0].message
    assert [each.op for each in search(lambda h: (h - 99).log(), scale=scale)] == ["log"]


@pytest.mark.parametrize(("is_fatal", "count"), [(False, 0), (True, 1)])
def test_overflow_under_a_trainers_scaler_counts_once_it_has_given_up(is_fatal, count):
    model = net(lambda self, x: overflow(self.a(x)), "a")
    session = Session(model, Settings(loss_scale=2.0, overflow_is_fatal=is_fatal))
    session.start(sys._getframe())
    model(rows()).sum().backward()
    assert len(nans(session.stop())) == count


def test_a_run_that_diverged_is_told_where_its_values_grew():
    model, x = nn.Sequential(*(nn.Linear(8, 8) for _ in range(6))), torch.randn(16, 8)
    optimizer, found = torch.optim.SGD(model.parameters(), lr=10), []
    while not found:
        optimizer.zero_grad()
        with record(model) as recording:
            model(x).square().mean().backward()
        optimizer.step()
        found = nans(recording.graph)
    assert found[0].message.startswith("the run diverged: ")
    assert "outputs grow from" in found[0].message
    assert "lower learning rate" in found[0].message


def test_gradients_that_grew_on_a_sketch():
    sketch = Sketch()
    weight = sketch.weight("a.weight", gradient=Condition.NAN)
    with sketch.module("a"):
        first = sketch.op("attention", sketch.input(), weight)
    with sketch.module("b"):
        second = sketch.op("mul", first)
    sketch.loss(second)
    ops = [BackwardOp(second, Condition.FINITE, 6e16), BackwardOp(first, Condition.NAN)]
    ((finding, causes, victims),) = nan.check(sketch.done(backward_ops=ops))
    assert (causes, victims, finding.affected) == ((first,), (weight,), ("a.weight",))
    assert finding.message.startswith("the run diverged: gradients reach 6.0e+16 in b, until `att")
