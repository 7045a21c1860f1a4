"""A column that meets a row of other data on the way to the loss is named with both shapes."""

import re

import pytest
import torch
from torch import nn
from torch.distributions import Normal
from torch.nn import functional

from fairseq_graphlog import record
from fairseq_graphlog._checks.loss import broadcast
from tests.support.models import net
from tests.support.recordings import Sketch
from tests.support.silent_bugs import between, chain, each_of, lin, rows, training

pytestmark = pytest.mark.filterwarnings("ignore:Using a target size")


def regression(loss):
    target = torch.randn(24)
    return training(chain(head=lin(16, 1, bias=False)), lambda out: loss(out, target))


@pytest.mark.parametrize(("after", "count"), [("mean", 1), ("diagonal", 0)])
def test_it_counts_only_if_all_pairs_are_summed(after, count):
    sketch = Sketch()
    column, row = sketch.input("a", shape=(4, 1)), sketch.input("b", shape=(4,))
    pairs = sketch.op("sub", column, row)
    sketch.loss(sketch.op(after, sketch.op("abs", pairs), shape=()))
    assert [each.causes for each in broadcast(sketch.done())] == [(pairs,)] * count


@each_of(
    "loss",
    {
        "sub": lambda out, y: (out - y).square().mean(),
        "reversed": lambda out, y: ((y - out) ** 2).sum() / 24,
        "mse_loss": functional.mse_loss,
        "module": nn.SmoothL1Loss(),
        "unreduced": lambda out, y: functional.l1_loss(out, y, reduction="none").mean(1).mean(),
        "target is the column": lambda out, y: functional.mse_loss(out.squeeze(), y.view(-1, 1)),
        "reshaped pairs": lambda out, y: (out - y).unsqueeze(0).cpu().ravel().abs().mean(),
        "row": lambda out, y: (out - y[None]).abs().mean(),
        "weighted": lambda out, y: ((out - y[:, None]) ** 2 * (y > 0)).mean(),
        "policy gradient": lambda out, y: -(functional.logsigmoid(out) * y).mean(),
        "bootstrapped": lambda out, y: functional.mse_loss(out, y + 0.9 * out.detach().exp()),
        "by hand": lambda out, y: (y * out.sigmoid().log() + (1 - y) * out.neg()).mean(),
        "likelihood": lambda out, y: -Normal(out, 1.0).log_prob(y).mean(),
    },
)
def test_a_column_meets_a_row(loss):
    finding = regression(loss).only("broadcast")
    assert "[24, 1]" in finding.message
    assert "[24, 24]" in finding.message


def test_a_channel_axis_that_the_target_lacks():
    target = torch.randn(3, 8, 8)
    model = chain(head=nn.Conv2d(2, 1, 1))
    step = training(model, lambda out: (out - target).abs().mean(), x=torch.randn(3, 2, 8, 8))
    shapes = re.findall(r"\[.*?\]", step.only("broadcast").message)
    assert shapes == ["[3, 1, 8, 8]", "[3, 8, 8]", "[3, 3, 8, 8]"]


def test_a_ranking_loss_with_one_added_axis_is_only_info():
    step = regression(lambda out, y: functional.softplus(y[:, None] - out[:, 0]).mean())
    step.only("broadcast", "info")


@each_of(
    "loss",
    {
        "same shape": lambda out, y: (out[:, 0] - y).square().mean(),
        "one tensor": lambda out, y: (out - out.T).square().mean(),
        "one tensor, squeezed": lambda out, y: (out - out.squeeze()).abs().mean(),
        "ranking": lambda out, y: ((out - out.T) * (y[:, None] - y).sign()).exp().mean(),
        "both sides": lambda out, y: (out[:, 0, None] - y.exp()[None]).square().mean(),
        "both, unsqueezed": lambda out, y: (out.flatten().unsqueeze(1) * y.view(1, -1)).sum(),
        "unflattened": lambda out, y: (out.ravel().unflatten(0, (24, 1)) * y.view(1, -1)).sum(),
        "nearest": lambda out, y: (out - y).abs().min(1).values.mean(),
        "distances": lambda out, y: (out**2 + y**2 - 2 * out @ y[None]).mean(),
        "contrastive": lambda out, y: functional.cross_entropy(out * y, torch.arange(24)),
        "masked pairs": lambda out, y: ((out - y) * torch.ones(24, 24).triu(1)).mean(),
        "other sizes": lambda out, y: (out - y[:5]).abs().mean(),
        "only logged": lambda out, y: ((out - y).abs().mean().item(), out.square().mean())[1],
    },
)
def test_pairs_that_are_meant(loss):
    assert regression(loss).findings() == ()


def test_a_weight_that_is_as_long_as_the_batch_by_chance():
    model = between(lambda self, h: h, gain=nn.Parameter(torch.ones(16)))
    step = training(model, lambda out: (out[:, :1] * model.gain).mean(), x=torch.randn(16, 16))
    assert step.findings() == ()


def test_distances_between_two_sets_of_vectors():
    def with_loss(loss):
        other = torch.randn(24, 16)
        return training(chain(a=lin()), lambda out: loss((out.unsqueeze(1) - other).norm(dim=-1)))

    assert with_loss(lambda d: d.min(1).values.mean()).findings() == ()
    assert with_loss(lambda d: functional.cross_entropy(-d, torch.arange(24))).findings() == ()
    with_loss(torch.mean).only("broadcast", "info")


def test_a_batch_that_goes_to_a_method_is_an_input():
    model, states = net(None, head=lin(16, 1)), iter([rows()])
    type(model).value_of = lambda self, state: self.head(state)
    with record(model) as recording:
        (model.value_of(next(states)) - torch.randn(24)).square().mean().backward()
    assert [each.kind for each in recording.graph.findings] == ["broadcast"]
    assert "unknown origin" not in recording.graph.summary()


def test_a_tensor_of_unknown_origin_may_be_the_batch():
    states = iter([rows()])
    model = net(lambda self, _: self.head(next(states)), head=lin(16, 1))
    training(model, lambda out: (out - torch.randn(24)).square().mean()).only("broadcast")
