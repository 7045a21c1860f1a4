"""State that holds on to the step's autograd graph is named."""

import pytest
import torch
from torch import nn

from fairseq_graphlog._checks.forward import graph_kept
from fairseq_graphlog._data.graph import Kind
from fairseq_graphlog._data.observations import Retained
from tests.support.recordings import Sketch
from tests.support.silent_bugs import Step, between, chain, each_of, lin, rows, training

KIND = "graph kept"


@pytest.mark.parametrize(
    ("is_buffer", "grows", "count"), [(True, False, 1), (False, False, 0), (False, True, 1)]
)
def test_a_plain_attribute_counts_only_if_it_grows(is_buffer, grows, count):
    sketch = Sketch()
    old = sketch.op("constant", kind=Kind.CONSTANT, module="", name="state")
    new = sketch.op("add", sketch.input(), *[old] * grows)
    sketch.recording.observations.retained.append(Retained(new, "", "state", is_buffer))
    assert [each.causes for each in graph_kept(sketch.done())] == [(new,)] * count


def with_buffer(store, prepare=lambda h: h):
    model = between(lambda self, h: (store(self, prepare(h)), h)[1])
    model.register_buffer("state", torch.zeros(2, 16))
    return training(chain(inner=model))


each_store = each_of(
    "store",
    {
        "average": lambda self, h: setattr(self, "state", 0.9 * self.state + 0.1 * h.mean(0)),
        "replaced": lambda self, h: setattr(self, "state", h[:2] * 1),
        "in place": lambda self, h: self.state.mul_(0.9).add_(h.mean(0)),
        "copied": lambda self, h: self.state.copy_(h[:2]),
        "queue": lambda self, h: self.state.__setitem__(0, h[0]),
        "through a view": lambda self, h: self.state[0].copy_(h[0]),
    },
)


@each_store
def test_a_buffer_that_keeps_the_graph(store):
    finding = with_buffer(store).only(KIND)
    assert finding.module == "inner" and "buffer inner.state" in finding.message


@each_store
def test_a_buffer_that_is_detached(store):
    assert with_buffer(store, torch.detach).findings() == ()


def test_an_attribute_that_grows_from_step_to_step():
    def count(self, h):
        self.total = self.total + h.mean()
        return h

    step = training(between(count, total=torch.zeros(())))
    step.only(KIND, "info")
    finding = step.only(KIND)
    assert finding.op == "add" and "attribute total" in finding.message


def test_state_that_is_detached_in_time():
    def recur(self, h):
        self.hidden = self.hidden.detach() + h
        self.attention = h.softmax(-1)
        return self.hidden

    step = training(between(recur, hidden=torch.zeros(16)))
    assert step.findings() == step.findings() == ()


def test_torchs_own_layers_with_state():
    model = chain(body=nn.utils.spectral_norm(lin()), norm=nn.BatchNorm1d(16), head=lin())
    assert training(model).findings() == ()
    assert Step(model, lambda: model(rows())).findings() == ()
