"""Shorthand for the small models of the tests."""

import inspect
import os

import pytest
import torch
from tensorboardX import SummaryWriter
from torch import nn

from fairseq_graphlog import record, trace
from tests.support.events import drawn

needs_torchscript = pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="no TorchScript")
needs_compile = pytest.mark.skipif(not hasattr(torch, "compile"), reason="no torch.compile")


def net(forward, *linears, **children):
    """Return a model with this forward, a Linear(4, 4) for each name, and these children."""
    model = type("Net", (nn.Module,), {"forward": forward})()
    for name, child in {**{name: nn.Linear(4, 4) for name in linears}, **children}.items():
        setattr(model, name, child)
    return model


def rows(count=3):
    return torch.randn(count, 4)


def traced(model, *args, **kwargs):
    return drawn(trace(model, args, kwargs))


def step(model, *args):
    """Record a forward and a backward pass, and return the Graph."""
    with record(model) as recording:
        model(*args).sum().backward()
    return recording.graph


def line_of(function, marker="# here"):
    """Return `file.py:line` of the line in a function that holds the marker."""
    lines, first = inspect.getsourcelines(function)
    (offset,) = [number for number, line in enumerate(lines) if marker in line]
    return f"{os.path.basename(inspect.getsourcefile(function))}:{first + offset}"


def place_of(function, marker="# here"):
    """Return that line as messages give it, with the file's path inside its package."""
    return "/".join([*function.__module__.split(".")[:-1], line_of(function, marker)])


def written(graph, folder):
    with SummaryWriter(str(folder)) as writer:
        graph.write(writer)
    return folder
