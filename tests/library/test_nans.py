"""Every recorded step names the op that made its first NaN."""

import ctypes
import sys

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from fairseq_graphlog import load, record
from fairseq_graphlog._capture.settings import Settings
from fairseq_graphlog._checks.nan import nan
from fairseq_graphlog._data.recording import BackwardOp, Condition
from fairseq_graphlog._session import Session
from tests.support.events import drawn
from tests.support.models import line_of, net, rows, step, written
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
    ("fault", "op", "facts"),
    [
        (lambda h: torch.where(h > 99, (h - 99).sqrt(), h), "sqrt", ["NaN", "forward"]),
        (lambda h: (h + 1000).exp() * 0, "mul", ["NaN", "forward", "`exp`"]),
        (lambda h: (h * 0).sqrt(), "sqrt", ["NaN", "backward", "`mul`"]),
        (lambda h: (h * 0).detach().log() + h, "log", ["infinity", "forward"]),
        (lambda h: torch.distributions.Normal((h - 99).log(), 1).mean, "log", ["NaN", "forward"]),
        (lambda h: (h - 99).log_().t().t(), "log_", ["magnitude of 10", "at least 0"]),
        (
            lambda h: checkpoint(lambda h: (h * 0).sqrt(), h, use_reentrant=True),
            "CheckpointFunction",
            ["backward"],
        ),
    ],
)
def test_the_op_that_made_it(fault, op, facts):
    (finding,) = search(fault)
    assert (finding.level, finding.op) == ("warning", op)
    assert [each for each in facts if each not in finding.message] == []
    assert "diverged" not in finding.message


@pytest.mark.parametrize(
    ("fault", "advice"),
    [
        (lambda h: (h - 1000).sqrt(), "its input is between -100"),
        (lambda h: (h - 99).log(), "at least 0. Find what puts it so far outside"),
        (lambda h: (h / h.abs().max() * 1.001).acos(), "from -1 to 1. Clamp it"),
        (lambda h: (h / h.max() * 1.00001).atanh(), "and 1.0000"),
        (lambda h: (h * 0).sqrt(), "epsilon"),
        (lambda h: h.masked_fill(h < 99, -torch.inf).softmax(-1), "masked row"),
    ],
)
def test_the_advice_fits_the_cause(fault, advice):
    (finding,) = search(fault)
    assert advice in finding.message


def test_the_range_of_the_batch_itself_is_not_given():
    model = nn.Linear(4, 4)
    with record(model) as recording:
        model((torch.rand(8, 4) - 777).sqrt()).sum().backward()
    (finding,) = recording.graph.findings
    assert "77" not in finding.message.replace(finding.source, "")


def test_a_nan_that_was_there_before_the_step():
    (finding,) = search(torch.tanh, rows() / 0 * 0)
    assert "input x" in finding.message
    (finding,) = search(torch.tanh, spoil=lambda model: model.a.bias.data.fill_(float("nan")))
    assert (finding.module, finding.op) == ("a", "linear")
    assert "parameter a.bias" in finding.message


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
    assert "65504" in search(overflow)[0].message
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
    for fact in ("diverged", "outputs grow", "learning rate"):
        assert fact in found[0].message


def test_gradients_that_grew_on_a_sketch():
    sketch = Sketch()
    weight = sketch.weight("a.weight", gradient=Condition.NAN)
    with sketch.module("a"):
        first = sketch.op("attention", sketch.input(), weight)
    with sketch.module("b"):
        second = sketch.op("mul", first)
    sketch.loss(second)
    ops = [BackwardOp(second, Condition.FINITE, 6e16), BackwardOp(first, Condition.NAN)]
    ((finding, causes, affected, *_),) = nan(sketch.done(backward_ops=ops))
    assert (causes, affected, finding.affected) == ((first,), (weight,), ("a.weight",))
    assert (finding.module, finding.op) == ("a", "attention")
    assert "diverged" in finding.message and "6.0e+16 in b" in finding.message


@pytest.mark.parametrize(
    ("steep", "op"),
    [
        (lambda zero: zero.pow(0.5), "pow"),
        (lambda zero: zero**0.5, "pow"),
        (lambda zero: zero.t().reshape(-1)[4:].sqrt(), "sqrt"),
        (lambda zero: (zero.sum(1, keepdim=True) + 0).mean().sqrt(), "sqrt"),
        (lambda zero: torch.cat([zero + 1, zero]).sqrt(), "sqrt"),
        (lambda zero: zero.log(), "log"),
        (lambda zero: (1 - zero).acos(), "acos"),
        (lambda zero: (1 + zero).sum(1).div(4).asin(), "asin"),
        (lambda zero: torch.div(1e-5, zero + 1e-30).mul(1e-3), "div"),
        (lambda zero: (zero - 1).relu().sqrt().sum() + zero.rsqrt().sum(), "rsqrt"),
    ],
)
def test_an_infinite_derivative_is_blamed_for_the_nan_that_follows(steep, op):
    inner = net(lambda self, zero: steep(zero))
    model = net(lambda self, x: self.inner((self.a(x) * 0).square()), "a", inner=inner)
    (finding,) = nans(step(model, rows()))
    assert (finding.op.lstrip("r"), finding.module) == (op.lstrip("r"), "inner")
    assert finding.source == line_of(steep, "lambda")


def poisoned(like):
    """Stand for torch's deterministic mode, which from 2.1 on fills new memory with NaN."""
    was_on = torch.are_deterministic_algorithms_enabled()
    torch.use_deterministic_algorithms(True)
    try:
        return torch.empty_like(like)
    finally:
        torch.use_deterministic_algorithms(was_on)


def kernel(x, result):
    ctypes.memmove(result.data_ptr(), x.data_ptr(), 4 * x.numel())
    return result


def row_by_row(x):
    result = poisoned(x)
    for number, row in enumerate(x):
        result[number] = row
    return result


def inference(function, count=8):
    model = nn.Sequential(nn.Linear(4, 1024), net(lambda self, h: function(h)))
    with record(model) as recording, torch.no_grad():
        model(rows(count))
    return recording.graph


@pytest.mark.parametrize(
    "fill",
    [lambda h: kernel(h, poisoned(h)), lambda h: kernel(h, poisoned(h).view(-1)), row_by_row],
)
def test_empty_memory_counts_as_it_is_when_it_is_read(fill):
    graph = inference(fill)
    assert graph.findings == ()
    assert graph.modules["1"].output_rms == pytest.approx(graph.modules["0"].output_rms)
    assert [each.op for each in inference(lambda h: fill(h).log()).findings] == ["log"]


@pytest.mark.skipif(not poisoned(torch.ones(64)).isnan().all(), reason="it is not filled with NaN")
@pytest.mark.parametrize("use", [lambda x: x, lambda x: x.t() * 2, lambda x: (x[0].zero_(), x)[1]])
def test_memory_that_was_never_written(use):
    (finding,) = inference(lambda h: use(poisoned(h))).findings
    assert (finding.kind, finding.op) == ("NaN", "empty_like")
    assert "never written" in finding.message


def around(fault):
    return step(nn.Sequential(nn.Linear(4, 4), net(lambda _, h: fault(h)), nn.Linear(4, 4)), rows())


def statuses(graph):
    return [each.status for each in graph.modules.values()]


def test_what_a_nan_spoils_is_marked_and_its_cause_stands_out(tmp_path):
    graph = around(lambda h: (h - 99).sqrt())
    for each in (graph, load(written(graph, tmp_path))):
        assert statuses(each) == ["not finite", "ok", "NaN", "not finite"]
        assert drawn(each).with_status("NaN") == {"1/sqrt"}
        assert drawn(each).with_status("not finite") >= {"2/linear", "2/weight", "output/loss"}
    assert set(drawn(graph).stored["nodes"]["status"]) == {"ok", "NaN"}  # for release 0.1
    assert statuses(around(lambda h: (h * 0).sqrt())) == ["not finite", "not finite", "NaN", "ok"]


def test_a_mask_and_a_nan_that_is_masked_away_mark_nothing():
    def healthy(h):
        masked = h.masked_fill(torch.eye(3, 4) > 0, float("-inf")).softmax(1)
        return masked + (h.detach() - 99).sqrt().nan_to_num()

    graph = around(healthy)
    assert set(statuses(graph)) == {"ok"}
    assert drawn(graph).with_status("not finite") == set()


def test_no_op_is_blamed_for_a_nan_that_the_gradient_held_before():
    model = nn.Linear(4, 4)
    model.weight.grad = torch.full((4, 4), torch.nan)
    with record(model) as recording:
        model(torch.randn(3, 4)).square().sum().backward()
    assert recording.graph.findings == ()
