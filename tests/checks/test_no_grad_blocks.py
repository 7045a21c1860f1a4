"""One block without autograd is one finding, however many layers run in it."""

import contextlib

import pytest
import torch
from torch import nn

from tests.support.models import line_of, net
from tests.support.silent_bugs import each_of, lin, training

each_switch = each_of(
    "off",
    {
        "no_grad": torch.no_grad,
        "set_grad_enabled": lambda: torch.set_grad_enabled(False),
        "inference_mode": torch.inference_mode,
    },
)


def findings(project, make=lin):
    def forward(self, x):
        h = self.a(x)
        return self.head(h + sum(project(self, h)))

    model = net(forward, a=lin(), q=make(), k=make(), v=make(), head=lin())
    found = training(model).findings()
    assert {(each.kind, each.level) for each in found} == {("no gradient", "warning")}
    return found


def starved(found):
    return ["".join(dict.fromkeys(name[0] for name in each.affected)) for each in found]


def three(self, h):
    q = self.q(h)  # here
    k = self.k(h.tanh())
    return q, k, self.v(h)


@each_switch
def test_one_block(off):
    def project(self, h):
        with off():
            return three(self, h)

    (finding,) = findings(project)
    assert (starved([finding]), finding.source) == (["qkv"], line_of(three))


@pytest.mark.parametrize("off", [torch.no_grad, torch.inference_mode])
def test_a_decorator(off):
    assert starved(findings(off()(three))) == ["qkv"]


def test_a_switch_that_is_called():
    def project(self, h):
        torch.set_grad_enabled(False)
        results = three(self, h)
        torch.set_grad_enabled(True)
        return results

    assert starved(findings(project)) == ["qkv"]


def test_the_with_statements_of_its_layers_do_not_split_a_block():
    def forward(self, h):
        with contextlib.nullcontext():
            return self.inner(h)

    assert starved(findings(torch.no_grad()(three), lambda: net(forward, inner=lin()))) == ["qkv"]


@each_switch
def test_two_blocks_in_a_row(off):
    def project(self, h):
        with off():
            q = self.q(h)
            k = self.k(h)
        with off():
            v = self.v(h)
        return q, k, v

    assert starved(findings(project)) == ["qk", "v"]


def test_decorated_functions_and_layers_are_blocks_of_their_own():
    first = torch.no_grad()(lambda self, h: self.q(h) + self.k(h))
    second = torch.no_grad()(lambda self, h: self.v(h))
    assert starved(findings(lambda self, h: (first(self, h), second(self, h)))) == ["qk", "v"]

    class Layer(nn.Linear):
        forward = torch.no_grad()(nn.Linear.forward)

    assert starved(findings(three, lambda: Layer(16, 16))) == ["q", "k", "v"]


def test_one_block_in_many_layers():
    project = torch.no_grad()(three)
    layers = [
        net(lambda self, h: h + sum(project(self, h)), q=lin(), k=lin(), v=lin()) for _ in range(3)
    ]
    assert len(training(nn.Sequential(lin(), *layers)).only("no gradient").affected) == 18
