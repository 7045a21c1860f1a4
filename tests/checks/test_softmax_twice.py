"""Probabilities that reach an op which wants logits are traced to where they were made."""

import pytest
import torch
from torch import nn
from torch.distributions import Categorical
from torch.nn import functional

from fairseq_graphlog import trace
from fairseq_graphlog._checks.loss import softmax_twice
from tests.support.recordings import Sketch
from tests.support.silent_bugs import between, chain, each_of, labels, lin, rows, training

KIND = "softmax twice"


def cross_entropy(out):
    return functional.cross_entropy(out, labels())


def binary(out):
    return functional.binary_cross_entropy_with_logits(out, (rows() > 0).float())


@pytest.mark.parametrize(("position", "count"), [(0, 1), (1, 0)])
def test_only_the_first_operand_wants_logits(position, count):
    sketch = Sketch()
    maker = sketch.op("softmax", sketch.input())
    operands = [sketch.input("other")]
    operands.insert(position, sketch.op("view", maker))
    loss = sketch.op("cross_entropy", *operands)
    sketch.loss(loss)
    sketch.recording.observations.is_training = True
    assert [each.causes for each in softmax_twice(sketch.done())] == [(maker, loss)] * count


@each_of(
    "last, loss",
    {
        "cross entropy": (nn.Softmax(-1), cross_entropy),
        "module": (nn.Softmax(-1), lambda p: nn.CrossEntropyLoss()(input=p, target=labels())),
        "some rows": (nn.Softmax(-1), lambda p: cross_entropy(p[torch.arange(24)])),
        "reshaped": (
            nn.Softmax(-1),
            lambda p: cross_entropy(p.unsqueeze(0).double().flatten(0, 1)),
        ),
        "dropout": (nn.Softmax(-1), lambda p: cross_entropy(functional.dropout(p))),
        "temperature": (nn.Softmax(-1), lambda p: cross_entropy(p / 2 + 1e-8)),
        "ensemble": (nn.Softmax(-1), lambda p: cross_entropy(torch.stack([p, p / 2]).mean(0))),
        "broadcast": (nn.Softmax(-1), lambda p: cross_entropy(p.broadcast_to(2, 24, 16)[0])),
        "vstack": (nn.Softmax(-1), lambda p: cross_entropy(torch.vstack([p[:8], p[8:]]))),
        "log_softmax": (nn.Softmax(-1), lambda p: functional.nll_loss(p.log_softmax(1), labels())),
        "nll_loss": (nn.Softmax(-1), lambda p: functional.nll_loss(p, labels())),
        "kl_div": (nn.Softmax(-1), lambda p: functional.kl_div(p, rows().abs(), reduction="sum")),
        "policy": (nn.Softmax(-1), lambda p: Categorical(logits=p).log_prob(labels()).mean()),
        "gumbel": (nn.Softmax(-1), lambda p: functional.gumbel_softmax(p).square().mean()),
        "binary": (nn.Sigmoid(), binary),
        "sigmoid twice": (nn.Sigmoid(), lambda p: p.sigmoid().log().mean()),
        "sigmoid": (nn.Sigmoid(), cross_entropy),
    },
)
def test_probabilities_in_the_loss(last, loss):
    finding = training(chain(body=lin(), last=last), loss).only(KIND)
    assert (finding.module, finding.op) == ("last", type(last).__name__.lower())


def test_between_layers_only_the_same_softmax_again_is_a_warning():
    training(between(lambda self, h: h.softmax(-1).softmax(-1))).only(KIND)
    training(between(lambda self, h: functional.softmax(h.softmax(1), dim=-1))).only(KIND)
    training(between(lambda self, h: h.sigmoid().softmax(-1))).only(KIND, "info")
    training(between(lambda self, h: h.softmax(0).softmax(1))).only(KIND, "info")


def test_a_call_that_only_draws_is_not_judged():
    assert trace(between(lambda self, h: h.softmax(-1).softmax(-1)), rows()).findings == ()


@each_of(
    "loss",
    {
        "log_softmax": lambda out: cross_entropy(out.log_softmax(-1)),
        "log": lambda out: cross_entropy(out.softmax(-1).log()),
        "soft targets": lambda out: functional.cross_entropy(out, rows().softmax(-1)),
        "distillation": lambda out: functional.kl_div(
            out.log_softmax(-1), rows().softmax(-1), reduction="batchmean"
        ),
        "gated": lambda out: cross_entropy(out.sigmoid() * out),
        "bounded logits": lambda out: cross_entropy(30 * out.sigmoid()),
        "attention": lambda out: cross_entropy(out.softmax(-1) @ torch.eye(16)),
        "probabilities": lambda out: functional.binary_cross_entropy(out.sigmoid(), rows() * 0),
        "picked": lambda out: functional.nll_loss(out.softmax(1), labels(), reduction="none").sum(),
        "pooled": lambda out: out.sigmoid().logsumexp(1).mean(),
        "policy": lambda out: Categorical(out.softmax(-1)).log_prob(labels()).mean(),
        "only logged": lambda out: (out.softmax(1).softmax(1).argmax(1), cross_entropy(out))[1],
    },
)
def test_probabilities_in_their_place(loss):
    assert training(chain(body=lin()), loss).findings() == ()
