"""An op has the same key in each recording of the same code, and `align` pairs by it."""

import random
import subprocess
import sys

import pytest
import torch
from torch import nn

from fairseq_graphlog import trace
from fairseq_graphlog._capture.settings import Settings
from fairseq_graphlog._checks import CHECKS, diagnose
from fairseq_graphlog._data.graph import Kind
from fairseq_graphlog._data.identity import KeyMaker, align, align_all, op_keys
from fairseq_graphlog._session import Session
from fairseq_graphlog._view.build import build_graph
from tests.support.models import net, rows
from tests.support.runs import CHECKOUT


def helper(x):
    return x.tanh()


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(4, 4)

    def forward(self, x, skip=False):
        if not skip:
            x = helper(x)
        return helper(self.fc(x)) * 2 * 3


def recorded(model, run, **settings):
    session = Session(model, Settings(**settings))
    session.start(sys._getframe())
    run()
    return session.stop_recording()


def keys_in_model(recording):
    nodes = [n for n in recording.nodes if n.kind is Kind.OP and n.module is not None]
    return op_keys(nodes)


def stack_keys():
    model = nn.Sequential(Layer(), Layer())
    return keys_in_model(recorded(model, lambda: model(rows())))


def test_the_keys_depend_on_neither_the_caller_nor_the_instance_nor_the_batch():
    model = nn.Sequential(Layer(), Layer())
    keys = stack_keys()
    assert len(set(keys)) == len(keys) == 10
    assert keys_in_model(recorded(model, lambda: model(torch.ones(7, 4)).sum().backward())) == keys
    assert keys_in_model(recorded(model, lambda: model(rows()), is_training=False)) == keys
    wrapped = nn.DataParallel(model, device_ids=None) if not torch.cuda.is_available() else model
    assert keys_in_model(recorded(wrapped, lambda: wrapped(rows()))) == keys


def test_the_keys_are_the_same_in_another_process():
    script = "from tests.library.test_identity import stack_keys; print(stack_keys())"
    printed = subprocess.check_output([sys.executable, "-c", script], cwd=CHECKOUT, text=True)
    assert printed.strip() == str(stack_keys())


def test_an_op_that_is_skipped_shifts_no_other_call_of_the_same_helper():
    model = Layer()
    whole, short = (
        keys_in_model(recorded(model, lambda skip=skip: model(rows(), skip)))
        for skip in (False, True)
    )
    assert align(whole, short) == [(0, None), (1, 0), (2, 1), (3, 2), (4, 3)]


def random_keys(rng):
    maker = KeyMaker()
    count = rng.randrange(12)
    return [maker.key(rng.choice("ab"), rng.choice("xy"), rng.randrange(2)) for _ in range(count)]


def test_each_op_is_in_exactly_one_match():
    rng = random.Random(0)
    for _ in range(200):
        a, b = random_keys(rng), random_keys(rng)
        matches = align(a, b)
        assert [i for i, _ in matches if i is not None] == list(range(len(a)))
        assert sorted(j for _, j in matches if j is not None) == list(range(len(b)))
        pairs = [(a[i], b[j]) for i, j in matches if None not in (i, j)]
        assert {*pairs} == {(key, key) for key in {*a} & {*b}}


def test_an_op_that_a_later_run_adds_keeps_its_place():
    x, y, z = (KeyMaker().key("", op, 0) for op in "xyz")
    assert align_all([[x, z], [x, y, z], [z]]) == [{0: 0, 1: 0}, {1: 1}, {0: 1, 1: 2, 2: 0}]


def looped(self, x):
    for _ in range(5):
        x = self.a(x).softmax(-1)
    return x.softmax(-1)


@pytest.mark.parametrize(
    "forward",
    [
        lambda self, x: self.b(self.a(x).detach()),
        lambda self, x: self.b(self.a(x) * 0),
        lambda self, x: self.b((self.a(x) - 100).log()),
        lambda self, x: self.b(x),
        lambda self, x: (self.a(x).sum(1, keepdim=True) - x.sum(1)) ** 2,
        looped,
    ],
)
def test_neither_a_check_nor_the_view_changes_the_recording(forward):
    model = net(forward, "a", "b")
    recording = recorded(model, lambda: model(rows()).sum().backward())
    before = repr(recording)
    for check in CHECKS:
        list(check(recording))
        assert repr(recording) == before, check
    diagnoses = diagnose(recording)
    assert diagnoses
    build_graph(recording, diagnoses)
    assert repr(recording) == before


def test_the_order_in_which_keywords_are_typed_does_not_order_the_inputs():
    def graph(subtract):
        return trace(net(lambda self, x: subtract(self.a(x), self.b(x)), "a", "b"), rows())

    plain = graph(lambda a, b: torch.sub(a, b))
    assert plain.diff(graph(lambda a, b: torch.sub(other=b, input=a))) == ()
    assert plain.diff(graph(lambda a, b: torch.sub(other=a, input=b))) != ()
