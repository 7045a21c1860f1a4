"""A graph is made to be shared: a value that is planted in the batch is in none of its forms."""

import random
import re
import struct

import pytest
import torch
from torch import nn
from torch.nn import functional

from fairseq_graphlog import load, record
from tests.library.test_nans import kernel, poisoned
from tests.support.models import net, rows, step, written

MARK = 73519


def assert_unmarked(graph, folder):
    """Look for the mark, also rounded to three digits, in the event file and in each export."""
    (events,) = written(graph, folder).iterdir()
    assert struct.pack("<f", MARK) not in events.read_bytes()
    assert b"Jane" not in events.read_bytes()
    texts = [graph.summary(), load(folder).summary()]
    for name in ("a.json", "a.csv", "a.dot", "a.html"):
        graph.save(folder / name)
        texts.append((folder / name).read_text("utf-8"))
    assert not re.findall(r"(?<![\d.])73,?5\d\d(?!\d)|7\.35\d*e\+0?4|Jane", "".join(texts))


def salaries():
    x = torch.rand(8, 4, 4, generator=torch.Generator().manual_seed(0)) * 6e4
    x[3, 1, 1] = MARK
    return x


def does(function, **children):
    return net(lambda self, x: function(x), **children)


def identity_layer():
    layer = nn.Linear(4, 4, bias=False)
    nn.init.eye_(layer.weight)
    return layer


def written_into_zeros(x):
    result = torch.zeros(16, 4, 4)
    result[: len(x)] = x[:16]
    return result


# Each takes and gives a tensor of the shape [n, 4, 4] that has the mark in its fourth row.
KEEP_THE_MARK = [
    nn.Identity,
    nn.ReLU,
    nn.PReLU,
    identity_layer,
    lambda: nn.Dropout().eval(),
    lambda: nn.BatchNorm1d(4).eval(),
    lambda: nn.MaxPool1d(3, 1, 1),
    lambda: nn.Sequential(nn.Flatten(), nn.Unflatten(1, (4, 4))),
    lambda: does(lambda x: x[:6]),
    lambda: does(lambda x: x[torch.arange(5)]),
    lambda: does(lambda x: x.transpose(1, 2).contiguous()),
    lambda: does(lambda x: x.long().double().float()),
    lambda: does(lambda x: functional.pad(x, (0, 0, 0, 0, 0, 1))),
    lambda: does(lambda x: x.sort(-1).values),
    lambda: does(lambda x: (-x).abs().clamp(min=0)),
    lambda: does(lambda x: x * (x > 100)),
    lambda: does(lambda x: x @ torch.eye(4)),
    lambda: does(lambda x: torch.tensor(x.tolist())),
    lambda: does(lambda x: torch.from_numpy(x.detach().numpy().copy())),
    lambda: does(written_into_zeros),
    lambda: net(lambda self, x: torch.cat([x, self.a(x).tanh()]), "a"),
    lambda: net(lambda self, x: x + self.zero, zero=nn.Parameter(torch.zeros(4))),
    lambda: net(lambda self, x: x * self.one, one=nn.Parameter(torch.ones(4))),
]


@pytest.mark.parametrize("seed", range(len(KEEP_THE_MARK)))
def test_the_largest_value_of_the_batch_behind_any_chain_of_ops(seed, tmp_path):
    torch.manual_seed(seed)
    makers = [KEEP_THE_MARK[seed], *random.Random(seed).sample(KEEP_THE_MARK, 3)]
    chain, head = nn.Sequential(*(make() for make in makers)), nn.Linear(4, 4)
    result = chain(salaries())
    assert result.max().item() == pytest.approx(MARK, rel=1e-4)
    graph = step(nn.Sequential(chain, head, nn.Identity()), salaries())
    assert_unmarked(graph, tmp_path)
    assert graph.modules["0"].output_rms > 0
    assert graph.modules["2"].output_max == pytest.approx(head(result).abs().max().item())


@pytest.mark.parametrize(
    "make",
    [
        lambda self: self.batch.relu(),
        lambda self: torch.tensor(self.batch.tolist()),
        lambda self: torch.full((8, 4), self.largest),
        lambda self: torch.zeros(8, 4) + self.largest,
    ],
)
def test_a_batch_that_is_no_argument(make, tmp_path):
    model = net(lambda self: self.a(make(self)), "a", batch=salaries())
    type(model).largest = float(MARK)
    assert_unmarked(step(model), tmp_path)


@pytest.mark.parametrize("others", [MARK, 0])
def test_the_rms_of_one_value_that_is_repeated_or_alone(others):
    x = torch.full((8, 4), float(others))
    x[0, 0] = MARK
    assert step(nn.Sequential(nn.ReLU(), nn.Linear(4, 4)), x).modules["0"].output_rms is None


def test_the_gradient_of_a_layer_that_reads_one_number(tmp_path):
    graph = step(nn.Linear(1, 16, bias=False), torch.tensor([[float(MARK)]]))
    assert graph.modules[""].weight_rms > 0
    assert_unmarked(graph, tmp_path)


def test_the_input_that_made_an_infinity(tmp_path):
    graph = step(net(lambda self, x: self.a(x.relu().exp()), "a"), salaries())
    assert [each.kind for each in graph.findings] == ["NaN"]
    assert_unmarked(graph, tmp_path)


def asserts(h, name, token):
    assert not name, name


def raises_anew(h, name, token):
    try:
        h.view(7)
    except RuntimeError as error:
        raise RuntimeError(f"cannot score {name}") from error


def raises_in_a_hook(h, name, token):
    h.register_hook(lambda _: {}[name])
    h.sum().backward()


@pytest.mark.parametrize(
    ("fail", "kept"),
    [
        (lambda h, name, token: {}[name], ": KeyError"),
        (lambda h, name, token: int(name), ": ValueError"),
        (asserts, ": AssertionError"),
        (raises_anew, ": RuntimeError. Its inputs"),
        (raises_in_a_hook, ": KeyError"),
        (lambda h, name, token: torch._assert(h.sum() > 1e9, name), ": AssertionError"),
        (lambda h, name, token: h.to(name), ": RuntimeError"),
        (lambda h, name, token: h.gather(0, token[:, None]), "index ? is out of bounds"),
        (lambda h, name, token: functional.cross_entropy(h, token), "Target ? is out of bounds"),
        (lambda h, name, token: h.select(0, token[0].item()), "index ? out of range"),
    ],
)
def test_the_text_of_an_exception_goes_only_to_the_log(fail, kept, tmp_path, caplog):
    model = net(lambda self, x, *more: fail(self.a(x), *more), "a")
    with pytest.raises(Exception, match=f"Jane|{MARK}"), record(model) as recording:
        model(rows(), "Jane Roe", torch.full([3], MARK))
    (finding,) = recording.graph.findings
    assert kept in finding.message
    assert re.search(f"Jane|{MARK}", caplog.text)
    assert_unmarked(recording.graph, tmp_path)


def test_a_batch_that_a_kernel_copies_into_new_memory(tmp_path):
    graph = step(nn.Sequential(does(lambda x: kernel(x, poisoned(x))), nn.Linear(4, 4)), salaries())
    assert graph.modules["0"].output_rms > 0
    assert_unmarked(graph, tmp_path)


@pytest.mark.parametrize(
    "write",
    [
        lambda h, number: (h.__setitem__((0, 0), number), h)[1],
        lambda h, number: h.masked_fill(h > 0, number),
        lambda h, number: functional.pad(h, (0, 1), value=number).relu(),
    ],
)
def test_a_python_number_that_is_written_into_a_result(write, tmp_path):
    model = net(lambda self, x, salary: write(self.a(x), salary), "a")
    graph = step(model, rows(8), float(MARK))
    assert graph.modules["a"].output_max > 0
    assert_unmarked(graph, tmp_path)
