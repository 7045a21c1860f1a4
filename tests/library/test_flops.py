"""FLOPs against closed formulas, and against torch's own counter."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch import randn as r

from fairseq_graphlog import record, trace
from tests.support.events import drawn
from tests.support.models import net, traced


def call(function):
    return net(lambda self, *args: function(*args))


def attention(target, source, batch, width):
    return batch * (2 * (target + source) * width**2 + 2 * target * source * width)


# Each with its multiply-adds, and whether torch's counter sees it on a CPU.
CASES = {
    "linear": (nn.Linear(5, 7), [r(2, 3, 5)], 2 * 3 * 5 * 7, True),
    "matmul": (call(lambda a, b: a @ b), [r(2, 1, 3, 5), r(4, 5, 7)], 2 * 4 * 3 * 5 * 7, True),
    "matrix and vector": (call(torch.matmul), [r(3, 5), r(5)], 15, False),
    "into a buffer": (
        call(lambda a, b: torch.mm(a, b, out=r(3, 7))),
        [r(3, 5), r(5, 7)],
        105,
        True,
    ),
    "bmm": (call(torch.bmm), [r(2, 3, 5), r(2, 5, 7)], 2 * 3 * 5 * 7, True),
    "addmm": (call(torch.addmm), [r(7), r(3, 5), r(5, 7)], 3 * 5 * 7, True),
    "baddbmm": (call(torch.baddbmm), [r(1, 1, 7), r(2, 3, 5), r(2, 5, 7)], 2 * 3 * 5 * 7, True),
    "einsum": (
        call(lambda a, b: torch.einsum("...id,...jd->...ij", a, b)),
        [r(2, 3, 5), r(2, 7, 5)],
        210,
        True,
    ),
    "tensordot": (call(torch.tensordot), [r(3, 4, 5), r(4, 5, 7)], 3 * 4 * 5 * 7, True),
    "conv1d": (nn.Conv1d(4, 6, 3, stride=2), [r(2, 4, 9)], 2 * 6 * 4 * 4 * 3, True),
    "grouped conv2d": (nn.Conv2d(4, 6, 3, groups=2), [r(2, 4, 5, 5)], 2 * 6 * 9 * 2 * 9, True),
    "transposed conv": (nn.ConvTranspose2d(4, 6, 3, 2), [r(2, 4, 5, 5)], 2 * 4 * 25 * 6 * 9, True),
    "conv_tbc": (call(torch.conv_tbc), [r(9, 2, 4), r(3, 4, 6), r(6)], 7 * 2 * 6 * 3 * 4, False),
    "attention": (
        nn.MultiheadAttention(8, 2),
        [r(3, 2, 8), r(5, 2, 8), r(5, 2, 8)],
        attention(3, 5, 2, 8),
        True,
    ),
    "lstm": (nn.LSTM(3, 5, 2, bidirectional=True), [r(7, 2, 3)], 14 * 2 * 20 * (8 + 15), False),
    "packed gru": (
        nn.GRU(3, 5),
        [nn.utils.rnn.pack_sequence([r(4, 3), r(2, 3)])],
        6 * 15 * 8,
        True,
    ),
    "rnn": (nn.RNN(3, 5, batch_first=True), [r(2, 7, 3)], 14 * 5 * 8, True),
    "lstm cell": (nn.LSTMCell(3, 5), [r(2, 3)], 2 * 20 * 8, True),
}


@pytest.mark.parametrize("name", CASES)
def test_against_the_closed_formula(name):
    model, args, multiply_adds, _ = CASES[name]
    assert traced(model, *args).flops == 2 * multiply_adds


@pytest.mark.parametrize("name", [name for name, case in CASES.items() if case[3]])
def test_against_torchs_counter(name):
    flop_counter = pytest.importorskip("torch.utils.flop_counter")
    model, args, _, _ = CASES[name]
    with flop_counter.FlopCounterMode(display=False) as counter:
        model(*args)
    assert traced(model, *args).flops == counter.get_total_flops()


@pytest.mark.skipif(not hasattr(F, "scaled_dot_product_attention"), reason="not in this torch")
def test_scaled_dot_product_attention():
    graph = traced(
        call(F.scaled_dot_product_attention), r(2, 3, 5, 8), r(2, 3, 7, 8), r(2, 3, 7, 4)
    )
    assert graph.flops == 2 * 2 * 3 * 5 * 7 * (8 + 4)


def test_a_fused_encoder_counts_the_same_as_an_open_one():
    layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
    model, x = nn.TransformerEncoder(layer, 2).eval(), r(2, 5, 8)
    with torch.no_grad(), record(model) as recording:
        model(x)
    expected = 2 * 2 * (attention(5, 5, 2, 8) + 2 * 10 * 8 * 16)
    assert drawn(recording.graph).flops == traced(model, x).flops == expected


def test_heavy_ops_without_a_formula_are_listed_not_counted_as_zero():
    model = call(lambda x: torch.fft.fft(torch.einsum("ij,jk,kl->il", x, x, x)))
    graph = trace(model, r(4, 4))
    assert drawn(graph).number("einsum", "flops") is None
    assert "FLOPs not counted for: einsum x1, fft_fft x1." in graph.summary()


@pytest.mark.parametrize("product", [torch.mm, torch.matmul, lambda a, b: torch.addmm(b, a, b)])
def test_a_product_with_a_sparse_operand_is_listed_as_not_counted(product):
    model = net(lambda self, edges, x: product(edges, x))
    graph = trace(model, (torch.eye(8).to_sparse(), torch.randn(8, 4)))
    assert not graph.modules[""].flops
    assert "FLOPs not counted for" in graph.summary()
