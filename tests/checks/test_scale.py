"""Values that explode, and gradients that vanish, are traced to where that starts."""

import pytest
import torch
from torch import nn
from torch.nn import functional

from fairseq_graphlog._checks.scale import scale
from tests.support.models import net
from tests.support.recordings import Sketch
from tests.support.silent_bugs import between, chain, each_of, labels, lin, rows, training


def sketched(metric, sizes):
    """Return the findings on a row of layers, each with its size."""
    sketch = Sketch()
    last = sketch.input()
    for number, size in enumerate(sizes):
        weight = sketch.weight(f"{number}.weight", metrics={metric: size})
        with sketch.module(str(number)):
            last = sketch.op("linear", last, weight, metrics={metric: size})
    sketch.loss(last)
    return [(each.finding.level, each.finding.module) for each in scale(sketch.done())]


@pytest.mark.parametrize(
    ("metric", "sizes", "expected"),
    [
        ("output_rms", [1, 500, 900], []),
        ("output_rms", [1, 20, 2e4], [("info", "2")]),
        ("output_rms", [1, 20, 1e6, 1e6], [("warning", "2")]),
        ("output_rms", [1, 5, 25, 600, 2e4, 1e6], [("warning", "2")]),
        ("gradient_rms", [1e-6, 1e-4, 1e-2], []),
        ("gradient_rms", [1e-12, 1e-12, 1e-2, 1e-2], [("warning", "1")]),
        ("gradient_rms", [1e-2, 1e-12, 1e-2], []),
    ],
)
def test_where_it_starts(metric, sizes, expected):
    assert sketched(metric, sizes) == expected


def started(layer, std):
    nn.init.normal_(layer.weight, std=std)
    return layer


def deep(count, make):
    return chain(layers=nn.Sequential(*(make() for _ in range(count))))


@pytest.mark.parametrize("std", [3e3, 1e5, 1e9])
def test_one_layer_that_starts_huge(std):
    model = chain(first=lin(), loud=started(lin(), std), norm=nn.LayerNorm(16), head=lin())
    finding = training(model).only("scale")
    assert (finding.module, finding.op) == ("loud", "linear")
    assert f"RMS {model.loud.weight.square().mean().sqrt():.2g}"[:-5] in finding.message


def test_layers_that_each_add_a_little():
    step = training(deep(12, lambda: started(lin(), 1)), lambda out: out.abs().mean())
    assert step.only("scale").module == "layers.1"


def test_a_factor_and_an_input_that_are_huge():
    def loss(out):
        return functional.cross_entropy(out, labels())

    assert training(between(lambda self, h: h * 1e7), loss).only("scale").op == "mul"
    finding = training(chain(body=lin(), head=lin()), loss, x=rows() * 1e7).only("scale")
    assert finding.module == "body" and "the input" in finding.message


@each_of(
    "make",
    {
        "sigmoids": lambda: deep(20, lambda: nn.Sequential(lin(), nn.Sigmoid())),
        "small weights": lambda: deep(8, lambda: nn.Sequential(started(lin(), 0.01), nn.Tanh())),
        "no biases": lambda: deep(8, lambda: started(lin(bias=False), 0.01)),
        "relus": lambda: deep(30, lambda: nn.Sequential(lin(), nn.LeakyReLU())),
    },
)
def test_gradients_that_vanish(make):
    finding = training(make(), lambda out: (out - 1).square().mean()).only("scale")
    assert finding.affected[0].startswith("layers.0.")


def test_gradients_that_vanish_in_one_op():
    finding = training(between(lambda self, h: h * 1e-12 + 1)).only("scale")
    assert (finding.op, finding.affected) == ("mul", ("body.weight", "body.bias"))


def test_behind_a_small_gate_they_will_grow():
    gate = nn.Parameter(torch.full((16,), 1e-8))
    training(between(lambda self, h: rows() + self.gate * h, gate=gate)).only("scale", "info")


def test_a_faint_branch_with_a_table_of_its_own_is_healthy():
    def branch(self, h):
        return h + 1e-9 * (h + self.table[torch.arange(24) % 4])

    assert training(between(branch, table=nn.Parameter(torch.randn(4, 16)))).findings() == ()


def test_a_result_in_large_units_is_only_info():
    model = net(lambda self, x: self.body(x) * 1e6, body=lin())
    training(model, lambda out: out.abs().mean()).only("scale", "info")


MASK = torch.arange(16) > 11


@each_of(
    "function",
    {
        "filled": lambda self, h: h.masked_fill(MASK, -1e9).softmax(-1),
        "added": lambda self, h: ((h + MASK * -1e9) / 4).softmax(-1),
        "learned": lambda self, h: (h - 1e9 * h.sigmoid() * MASK).softmax(-1),
        "infinite": lambda self, h: torch.where(MASK, torch.tensor(-torch.inf), h).softmax(-1),
        "squares": lambda self, h: functional.layer_norm((h * 3000) ** 2, [16]),
        "as large as T5": lambda self, h: h * 900,
    },
)
def test_large_values_that_are_healthy(function):
    assert training(between(function), rate=1e-7).findings() == ()


def test_masked_logits_and_large_targets():
    model = net(lambda self, x: (self.body(x) + MASK * -1e9).float() / 2, body=lin())
    step = training(model, lambda out: functional.cross_entropy(out, labels() % 12))
    assert step.findings() == ()
    assert training(chain(body=lin()), lambda out: ((out - 1e6) ** 2).mean()).findings() == ()


@pytest.mark.parametrize("factor", [1, 1e-9, 1e9])
def test_residual_layers_are_healthy_at_any_size_of_the_loss(factor):
    def block():
        return net(lambda self, x: x + self.a(x).sigmoid(), a=lin())

    step = training(deep(20, block), lambda out: out.square().mean() * factor, rate=0.01 / factor)
    assert step.findings() == ()


@each_of(
    "last, loss",
    {
        "layer norm": (lambda: nn.LayerNorm(16), torch.sum),
        "its square": (lambda: nn.LayerNorm(16, 1e-12), lambda out: out.square().mean()),
        "batch norm": (lambda: nn.BatchNorm1d(16), torch.mean),
        "softmax": (lambda: nn.Softmax(-1), torch.sum),
        "by hand": (lambda: net(lambda self, h: h - h.mean(0)), lambda out: out.sum() / 7),
        "transformer": (lambda: nn.TransformerEncoderLayer(16, 2, 32), torch.sum),
    },
)
def test_a_trial_loss_that_cancels_by_construction(last, loss):
    model = chain(body=lin(), last=last(), gain=nn.PReLU(init=1))
    assert "scale" not in [each.kind for each in training(model, loss).findings()]
