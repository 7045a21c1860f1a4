"""Random small models, whose true dependencies are known because they were built in."""

import collections
import dataclasses
import random
import types

import pytest
import torch
from torch import nn

from fairseq_graphlog import record, trace
from tests.support.events import drawn


@dataclasses.dataclass
class Holder:
    value: object


Named = collections.namedtuple("Named", "value note")
CONTAINERS = [
    (lambda v: [None, v], lambda c: c[1]),
    (lambda v: {"key": v, "count": 3}, lambda c: c["key"]),
    (Holder, lambda c: c.value),
    (lambda v: Named(v, "text"), lambda c: c.value),
    (lambda v: types.SimpleNamespace(value=v), lambda c: c.value),
]


def write_into_slices(a, b):
    canvas = a.new_zeros(3, 4)
    canvas[:, :2] = a[:, :2]
    canvas[:, 2:].add_(b[:, 2:])
    return canvas


def write_beside(a, b):
    canvas = torch.cat([a, a])
    top = canvas[:3]
    canvas[3:].copy_(b)
    return top * 1


class Doubled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, a, b):
        return a * 2 + b

    @staticmethod
    def backward(ctx, grad):
        return grad * 2, grad


# Each with whether its second argument's values flow into the result.
COMBINERS = [
    (lambda a, b: a + b, True),
    (lambda a, b: torch.stack([a, b]).mean(0), True),
    (lambda a, b: a.clone().mul_(b), True),
    (lambda a, b: torch.where(b > 0, a, -a), True),
    (write_into_slices, True),
    (Doubled.apply, True),
    (write_beside, False),
    (lambda a, b: a + torch.ones_like(b), False),
    (lambda a, b: a.double().type_as(b), False),
    (lambda a, b: a.t().reshape(b.shape), False),
]


class RandomModel(nn.Module):
    def __init__(self, rng, inputs):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(4, 4) for _ in range(rng.randint(3, 9)))
        self.nestings = [rng.choices(CONTAINERS, k=rng.randint(0, 3)) for _ in range(inputs)]
        self.plan, self.sources = [], [{index} for index in range(inputs)]
        for _ in self.layers:
            a, b = (rng.randrange(len(self.sources)) for _ in range(2))
            combine, reads_both = rng.choice(COMBINERS)
            self.plan.append((a, b, combine, rng.random() < 0.3))
            upstream = self.sources[a] | (self.sources[b] if reads_both else set())
            self.sources.append(upstream | {len(self.sources)})

    def example(self):
        batch = {}
        for index, nesting in enumerate(self.nestings):
            value = torch.randn(3, 4)
            for wrap, _ in nesting:
                value = wrap(value)
            batch[f"x{index}"] = value
        return batch

    def forward(self, **batch):
        values = []
        for value, nesting in zip(batch.values(), self.nestings):
            for _, unwrap in reversed(nesting):
                value = unwrap(value)
            values.append(value)
        for layer, (a, b, combine, directly) in zip(self.layers, self.plan):
            values.append((layer.forward if directly else layer)(combine(values[a], values[b])))
        return Holder({"last": values[-1]})


@pytest.mark.parametrize("real_step", [False, True])
def test_paths_are_exactly_the_dependencies_that_were_built_in(real_step):
    for seed in range(60):
        rng = random.Random(seed)
        inputs = rng.randint(1, 3)
        model = RandomModel(rng, inputs)
        if real_step:
            with record(model) as recording:
                model(**model.example())
        graph = drawn(recording.graph if real_step else trace(model, model.example()))
        names = [
            next(name for name in graph.scope("input") if name.split("/")[1] == f"x{index}")
            for index in range(inputs)
        ]
        names += [
            graph.readers[graph.parameters[f"layers.{i}.bias"]][0] for i in range(len(model.layers))
        ]
        for name, sources in zip(names, model.sources):
            found = (graph.upstream(name) | {name}) & set(names)
            assert found == {names[index] for index in sources}, f"seed {seed}, {name}"
        assert graph.cyclic_scopes() == set(), f"seed {seed}"
