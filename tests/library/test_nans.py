"""The search for a NaN, as the train hook runs it on a batch that had one."""

import sys

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from fairseq_graphlog._capture.settings import Settings
from fairseq_graphlog._session import Session
from tests.support.models import net, rows


def search(fault, x=None, spoil=lambda model: None):
    model = net(lambda self, x: self.b(x) + fault(self.a(x)), "a", "b")
    spoil(model)
    session = Session(model, Settings())
    x = rows() if x is None else x
    session.start(sys._getframe())
    try:
        model(x).sum().backward()
    except ValueError as error:
        graph = session.stop(error)
    else:
        graph = session.stop()
    return [each for each in graph.findings if each.kind == "NaN"]


@pytest.mark.parametrize(
    ("fault", "op", "words"),
    [
        (lambda h: torch.where(h > 99, (h - 99).sqrt(), h), "sqrt", "clean inputs in the forward"),
        (lambda h: (h + 1000).exp() * 0, "mul", "forward pass, from the infinity of `exp`"),
        (lambda h: (h * 0).sqrt(), "mul", "backward pass, from the infinity of `sqrt`"),
        (lambda h: (h * 0).detach().log() + h, "log", "made an infinity from clean inputs"),
        (lambda h: torch.distributions.Normal((h - 99).log(), 1).mean, "log", "clean inputs"),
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


def test_a_nan_that_was_there_before_the_step():
    (finding,) = search(torch.tanh, rows() / 0 * 0)
    assert "the input x already held a NaN" in finding.message
    (finding,) = search(torch.tanh, spoil=lambda model: model.a.bias.data.fill_(float("nan")))
    assert "the parameter a.bias already held a NaN when `linear` in a" in finding.message


def test_a_mask_and_a_nan_that_is_masked_away_are_no_findings():
    assert search(lambda h: h.masked_fill(torch.eye(3, 4) > 0, float("-inf")).softmax(1)) == []
    assert search(lambda h: h + (h.detach() - 99).sqrt().nan_to_num()) == []
