"""Shorthand for steps that run without an error, and may still train the wrong thing."""

from typing import Callable, NamedTuple

import pytest
import torch
from torch import nn

from fairseq_graphlog import record
from tests.support.models import net


class Step(NamedTuple):
    model: object
    run: Callable

    def findings(self):
        with record(self.model) as recording:
            self.run()
        assert "The probe" not in recording.graph.summary()
        return recording.graph.findings

    def only(self, kind, level="warning"):
        findings = self.findings()
        assert [(each.kind, each.level) for each in findings] == [(kind, level)], findings
        assert len(findings[0].message) < 330
        return findings[0]


def lin(n_in=16, n_out=16, **options):
    return nn.Linear(n_in, n_out, **options)


def rows():
    return torch.randn(24, 16)


def labels():
    return torch.arange(24) % 16


def chain(**parts):
    def forward(self, x):
        for part in self.children():
            x = part(x)
        return x

    return net(forward, **parts)


def between(function, **parts):
    """Return a model that calls `function(self, h)` between two layers."""
    return net(
        lambda self, x: self.head(function(self, self.body(x))), body=lin(), head=lin(), **parts
    )


def training(model, loss=lambda out: out.square().mean(), parameters=None, x=None, rate=0.1):
    optimizer = torch.optim.SGD(parameters or model.parameters(), lr=rate)
    x = rows() if x is None else x

    def run():
        optimizer.zero_grad()
        loss(model(x)).backward()
        optimizer.step()

    return Step(model, run)


def each_of(name, cases):
    """Run a test for each of these cases, under its key."""
    return pytest.mark.parametrize(name, list(cases.values()), ids=list(cases))
