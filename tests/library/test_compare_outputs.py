"""What `compare` takes for the same outputs: their places, shapes, integers, NaNs and masks."""

import collections
import dataclasses
import math
import types

import pytest
import torch
from torch import nn

from fairseq_graphlog import compare
from fairseq_graphlog._passes.numerics import precision_of, rms_difference
from tests.support.ports import agrees, differs

Span = collections.namedtuple("Span", "start end")
Fields = dataclasses.make_dataclass("Fields", ["start", "end", "more"])
LOWEST = torch.finfo(torch.float32).min


def distance(values, reference):
    return rms_difference(values, reference).difference


class Heads(nn.Module):
    """Returns what a function makes of the results of three layers."""

    def __init__(self, function):
        super().__init__()
        torch.manual_seed(0)
        self.function = function
        self.a, self.b, self.c = (nn.Linear(16, 16) for _ in range(3))

    def forward(self, x):
        return self.function(self.a(x), self.b(x), self.c(x))


def compared(reference, candidate, dtype=torch.float32, rows=8, **options):
    return compare(Heads(reference), Heads(candidate).to(dtype), torch.randn(rows, 16), **options)


def lines(graph, start):
    return [x for x in graph.summary().splitlines() if x.startswith(start)]


def blamed(graph):
    finding = differs(graph)
    return finding.module, finding.op


@pytest.mark.parametrize(
    ("reference", "candidate"),
    [
        (lambda a, b, c: (a, b), lambda a, b, c: (b, a)),
        (lambda a, b, c: (a, b), lambda a, b, c: (c, b, a)),
        (lambda a, b, c: (c, a, b), lambda a, b, c: [b, a]),
        (lambda a, b, c: (a, b[:, :4]), lambda a, b, c: (b[:, :4], a)),
        (lambda a, b, c: (c, (a, b)), lambda a, b, c: ((a, b), c)),
        (lambda a, b, c: {"x": (a, b)}, lambda a, b, c: {"y": (b, a)}),
        (lambda a, b, c: Span(a, b), lambda a, b, c: Fields(b, a, c)),
        (lambda a, b, c: Fields(a, b, c), lambda a, b, c: {"span": Span(b, a)}),
        (lambda a, b, c: {"h": [a], "c": [b], "x": c}, lambda a, b, c: {"h": [b], "c": [a]}),
        (lambda a, b, c: Span(a, b), lambda a, b, c: Span(a, a)),
    ],
)
def test_outputs_in_each_others_places_differ(reference, candidate):
    assert differs(compared(reference, candidate)).module in ("", "a", "b")


def test_a_swap_names_both_places():
    finding = differs(compared(lambda a, b, c: (a, b), lambda a, b, c: (b, a)))
    assert (finding.module, finding.op) == ("b", "linear")
    assert finding.message.index("`output[0]`") < finding.message.index("`output[1]`")


@pytest.mark.parametrize(
    ("reference", "candidate"),
    [
        (lambda a, b, c: (a, b), lambda a, b, c: (c, a, b)),
        (lambda a, b, c: (c.sum(), a), lambda a, b, c: (a, b)),
        (lambda a, b, c: (a, b), lambda a, b, c: {"end": b, "start": a}),
        (lambda a, b, c: Span(a, b), lambda a, b, c: {"end": b.T, "start": a, "more": c}),
        (lambda a, b, c: {"x": a, "y": b}, lambda a, b, c: {"x": a, "z": c}),
        (lambda a, b, c: {"h": [a, b, c]}, lambda a, b, c: {"h": c}),
        (lambda a, b, c: (c, [a, b, c]), lambda a, b, c: [a, b, c]),
        (lambda a, b, c: (a, a + 0), lambda a, b, c: (b, a, a + 0)),
    ],
)
def test_other_containers_and_extra_outputs_are_no_difference(reference, candidate):
    assert lines(agrees(compared(reference, candidate)), "Checked")


@pytest.mark.parametrize("width", [0, 4])
@pytest.mark.parametrize("holder", [Span, lambda *both: both])
def test_an_output_with_another_shape_differs(holder, width):
    graph = compared(lambda a, b, c: holder(a, b), lambda a, b, c: holder(a, b.narrow(1, 0, width)))
    assert blamed(graph) == ("", "narrow")


@pytest.mark.parametrize(
    ("right", "wrong", "options"),
    [
        (40_000, 40_001, {"dtype": torch.bfloat16}),
        (40_000, 40_001, {"tolerance": 0.1}),
        (2**60, 2**60 + 1, {}),
        (True, False, {}),
    ],
)
def test_one_wrong_integer_in_a_million_differs(right, wrong, options):
    ids = torch.full((1000, 1000), right)
    other = ids.clone()
    other[123, 456] = wrong
    graph = compared(
        lambda a, b, c: (a, ids.clone()), lambda a, b, c: (a, other.clone()), **options
    )
    assert "1 of 1,000,000" in differs(graph).message


def test_a_decision_that_rounding_tips_is_not_checked():
    def signs(scale):
        return lambda a, b, c: torch.cat([a.flatten(), torch.ones(1)]) * scale >= 1

    graph = agrees(compared(signs(1), signs(1 - 3e-7), rows=1024))
    assert lines(graph, "Not checked: 1 of 16,385")
    differs(compared(signs(1), signs(1 - 3e-7), rows=8))  # too unlikely among so few
    differs(compared(lambda a, b, c: a > 0, lambda a, b, c: a > 1e-3, rows=1024))


def test_an_argmax_in_half_precision_is_judged_in_float32():
    def best(a, b, c):
        return a.argmax(1)

    assert lines(agrees(compared(best, best, torch.bfloat16, rows=2048)), "Not checked")
    graph = compared(best, lambda a, b, c: a.argmin(1), torch.bfloat16)
    assert blamed(graph) == ("", "argmin")
    differs(compared(best, lambda a, b, c: a.argmin(1), torch.bfloat16, tolerance=0.1))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("value", [math.nan, math.inf, -math.inf])
def test_outputs_without_a_number_are_not_checked(value, dtype, caplog):
    graph = agrees(compared(lambda a, b, c: a + value, lambda a, b, c: b + value, dtype))
    assert not lines(graph, "Checked")
    assert graph.modules[""].difference is None
    assert "Not checked" in caplog.text


def test_the_numbers_beside_nans_are_compared():
    def holes(scale):
        return lambda a, b, c: (a * scale).masked_fill(b > 0, math.nan)

    graph = agrees(compared(holes(1), holes(1)))
    assert lines(graph, "Checked")
    assert lines(graph, "Not checked")
    assert blamed(compared(holes(1), holes(1.001))) == ("", "mul")


def masked(fill, scale=1, is_added=False):
    if is_added:  # twice in some places
        return lambda a, b, c: a * scale + (b > 0) * fill + (c > 0) * fill
    return lambda a, b, c: (a * scale).masked_fill((b > 0) | (c > 0), fill)


@pytest.mark.parametrize("is_added", [False, True])
@pytest.mark.parametrize("fill", [-100.0, -9999.0, -6e4, LOWEST])
def test_a_mask_neither_hides_a_fault_nor_is_one(fill, is_added):
    reference = masked(fill, is_added=is_added)
    assert blamed(compared(reference, masked(fill, 1.0005, is_added))) == ("", "mul")
    assert lines(agrees(compared(reference, masked(-1e3))), "Not checked")
    differs(compared(reference, masked(0)))


@pytest.mark.parametrize("fill", [-9999, 1e9])
@pytest.mark.parametrize("where", [slice(7, 8), slice(5, None)])
def test_a_mask_over_one_element_or_nearly_all(fill, where):
    scores = torch.randn(300_000)
    wrong = scores * 1.01
    scores[where] = wrong[where] = fill
    assert distance(wrong, scores) == pytest.approx(0.01, rel=0.01)


@pytest.mark.parametrize(
    "values", [[-300, -390, -350] * 3, [100, 100.01] * 4, [-30] * 8, [-900.5], [-100, -100.5]]
)
def test_large_values_that_are_no_mask_count(values):
    values = torch.tensor([*values, 0.001], dtype=torch.float64)
    assert distance(values + 1e-5, values) < 1e-6
    assert distance(torch.cat([values[:-1] * 1.1, values[-1:]]), values) > 0.09


@pytest.mark.parametrize("setting", ["allow_tf32", "fp32_precision"])
def test_tensorfloat_32_is_noticed_however_it_was_set(setting):
    def precision(op):
        node = types.SimpleNamespace(op=op, device="cuda:0", dtypes=("float32",))
        return precision_of([node]).name

    matmul = torch.backends.cuda.matmul
    is_new = hasattr(torch.backends.cudnn, "conv")
    if setting == "fp32_precision" and not is_new:
        pytest.skip("this torch has only allow_tf32")
    assert (precision("linear"), precision("conv2d")) == ("float32", "TensorFloat-32")
    setattr(matmul, setting, True if setting == "allow_tf32" else "tf32")
    try:
        assert precision("linear") == "TensorFloat-32"
    finally:
        matmul.allow_tf32 = False
        if is_new:
            matmul.fp32_precision = "none"
