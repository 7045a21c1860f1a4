"""The models of the samples in this folder. `python tests/formats/samples.py FOLDER` writes one.

It uses only what release 0.1 has, so that a checkout of any release can run it.
"""

import sys

import torch
from tensorboardX import SummaryWriter
from torch import nn

from fairseq_graphlog import record


class Net(nn.Module):
    def __init__(self, run, *linears, **children):
        super().__init__()
        self.run = run
        for name, child in {**{name: nn.Linear(4, 4) for name in linears}, **children}.items():
            setattr(self, name, child)

    def forward(self, x):
        return self.run(self, x)


class Opaque(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.sin().cos()

    @staticmethod
    def backward(ctx, gradient):
        return torch.zeros_like(gradient)


def two_cuts():
    def run(self, x):
        x = self.b(self.a(x).detach())
        return self.c(x.data)

    return Net(run, "a", "b", "c")


def cut_in_each_layer():
    layers = [Net(lambda self, x: x + self.inner(x).detach(), "inner") for _ in range(2)]
    return nn.Sequential(nn.Linear(4, 4), *layers)


def zero_in_a_function():
    return Net(lambda self, x: self.b(Opaque.apply(self.a(x))), "a", "b")


def unused():
    model = Net(lambda self, x: self.a(x), "a", "spare", own=nn.Parameter(torch.ones(1)))
    model.spare.bias.requires_grad_(False)
    return model


def failed():
    return Net(lambda self, x: self.a(x) + torch.ones(5), "a")


def ties():
    shared = nn.Linear(4, 4)
    first, second = (Net(lambda self, x: self.embed(x), embed=shared) for _ in range(2))
    model = nn.Sequential(first, second, nn.Linear(4, 4))
    model[2].weight = shared.weight
    return model


def write(folder):
    torch.manual_seed(0)
    with SummaryWriter(folder) as writer:
        for build in (two_cuts, cut_in_each_layer, zero_in_a_function, unused, failed, ties):
            model = build()
            try:
                with record(model) as recording:
                    model(torch.randn(8, 4)).sum().backward()
            except RuntimeError:
                assert build is failed
            recording.graph.write(writer, tag=build.__name__)


if __name__ == "__main__":
    write(sys.argv[1])
