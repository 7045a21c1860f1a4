"""Weights behind a spare result, or behind a term of the loss with the weight 0, are info."""

import pytest
import torch
from torch import nn

from fairseq_graphlog import record
from fairseq_graphlog._checks.gradients import no_gradient
from tests.support.models import net
from tests.support.recordings import Sketch
from tests.support.silent_bugs import between, each_of, lin, rows, training


def encode(self, x):
    hidden = self.body(x)
    pooled = self.pooler(hidden).tanh() if self.pooler is not None else None
    return {"hidden": hidden, "pooled": pooled}


def encoder(forward=encode):
    return net(forward, body=lin(), pooler=nn.Sequential(lin(), nn.Identity()))


def around(forward, inner=None):
    return training(net(forward, inner=inner or encoder(), head=lin()))


def filled(self, x):
    results = {"hidden": self.body(x)}
    results["pooled"] = self.pooler(x)
    return results


def of_hidden(out):
    return out["hidden"].square().mean()


@each_of(
    "make",
    {
        "returned": lambda: training(encoder(), of_hidden),
        "put in a dict": lambda: training(encoder(filled), of_hidden),
        "only cast": lambda: training(encoder(), lambda x: of_hidden((x["pooled"].double(), x)[1])),
        "nested": lambda: around(lambda self, x: self.head(self.inner(x)["hidden"])),
        "without hooks": lambda: around(lambda self, x: self.inner.forward(x)["hidden"]),
    },
)
def test_a_result_that_is_returned_beside_the_used_one_is_info(make):
    findings = [each for each in make().findings() if each.kind == "no gradient"]
    assert [(each.level, len(each.affected)) for each in findings] == [("info", 2)]
    assert "pooler" in findings[0].affected[0]


def with_loss(self, x):
    return {"hidden": self.body(x), "balance": self.pooler(x).square().mean()}


def stored(self, x):
    self.pooled = self.pooler(x)
    return {"hidden": self.body(x), "input": x}


def also_logged(self, x):
    pooled = self.pooler(x)
    self.size = pooled.norm().item()
    return {"hidden": self.body(x), "pooled": pooled.tanh()}


def ignored_argument(self, x):
    context = self.head(x)
    return self.inner(x, context)


@each_of(
    "make",
    {
        "a loss": lambda: training(encoder(with_loss), of_hidden),
        "stored": lambda: training(encoder(stored), of_hidden),
        "stored without hooks": lambda: around(
            lambda self, x: self.inner.forward(x)["hidden"], encoder(stored)
        ),
        "logged too": lambda: training(encoder(also_logged), of_hidden),
        "an item": lambda: training(encoder(), lambda x: of_hidden(x) + x["pooled"].sum().item()),
        "detached": lambda: training(encoder(), lambda x: of_hidden((x["pooled"].detach(), x)[1])),
        "all results": lambda: around(lambda self, x: (self.inner(x), self.head(x))[1]),
        "an argument": lambda: around(ignored_argument, net(lambda s, x, _: s.a(x), a=lin())),
    },
)
def test_any_other_unused_result_is_a_warning(make):
    assert {each.level for each in make().findings() if each.kind == "no gradient"} == {"warning"}


@pytest.mark.parametrize(("ignored", "level"), [(set(), "warning"), ({"pooler.weight"}, "info")])
def test_a_spare_result_is_a_warning_where_it_breaks_ddp(ignored, level):
    sketch = Sketch()
    hidden = sketch.op("linear", sketch.input(), sketch.weight("body.weight"))
    pooled = sketch.op("linear", hidden, sketch.weight("pooler.weight", None), gradient=None)
    sketch.loss(hidden)
    sketch.recording.observations.returned = {hidden: "", pooled: ""}
    ((finding, *_),) = no_gradient(sketch.done(unused_breaks_ddp=True, ignored_by_ddp=ignored))
    assert finding.level == level
    assert ("--find-unused-parameters" in finding.message) == (level == "warning")


def two_losses(join):
    return lambda out: join(of_hidden(out), out["pooled"].square().mean())


ZERO = torch.tensor(0.0)


@each_of(
    "join",
    {
        "before": lambda main, extra: main + 0 * extra,
        "after": lambda main, extra: (main - extra * 0.0 / 3) / 2,
        "method": lambda main, extra: sum([main, extra.mul(0)]),
        "alpha": lambda main, extra: torch.add(main, extra, alpha=0),
        "in place": lambda main, extra: main.add_(extra.mul_(0)),
        "tensor": lambda main, extra: torch.stack([main, ZERO * extra]).sum(),
        "vector": lambda *terms: (torch.stack(terms) * torch.tensor([1.0, 0.0])).sum(),
        "from an item": lambda main, extra: main + ZERO.item() * extra,
    },
)
@pytest.mark.parametrize("in_model", [False, True])
def test_a_term_with_the_weight_zero_is_info(join, in_model):
    step = training(encoder(), two_losses(join))
    if in_model:
        step = training(encoder(lambda self, x: two_losses(join)(encode(self, x))), lambda x: x)
    finding = step.only("zero gradient", "info")
    assert finding.affected == ("pooler.0.weight", "pooler.0.bias")


@each_of(
    "make",
    {
        "the whole loss": lambda: training(encoder(), two_losses(lambda x, y: 0 * (x + y))),
        "every term": lambda: training(encoder(), two_losses(lambda x, y: 0 * x + 0 * y)),
        "a branch": lambda: training(between(lambda self, h: h + 0 * self.a(h), a=lin())),
        "the last branch": lambda: training(
            encoder(lambda self, x: self.body(x) + 0 * self.pooler(x)), torch.sum
        ),
        "a mask": lambda: training(
            encoder(), lambda x: of_hidden(x) + (x["pooled"] * torch.zeros(24, 1)).sum()
        ),
    },
)
def test_any_other_zero_is_a_warning(make):
    assert {(x.kind, x.level) for x in make().findings()} == {("zero gradient", "warning")}


def test_one_of_two_losses_that_is_all_zero_is_a_warning():
    model = encoder(filled)
    with record(model) as recording:
        out = model(rows())
        of_hidden(out).backward()
        (0 * out["pooled"].sum()).backward()
    assert [(x.kind, x.level) for x in recording.graph.findings] == [("zero gradient", "warning")]


@pytest.mark.parametrize(("rows", "level"), [(torch.arange(48) < 9, "info"), (slice(9), "warning")])
def test_a_head_that_this_batch_does_not_match_is_info(rows, level):
    model = encoder(lambda self, x: torch.cat([self.body(x), self.pooler(x)]).tanh())
    training(model, lambda out: out[rows].square().mean()).only("zero gradient", level)


@pytest.mark.parametrize(("part", "level"), [(1, "info"), (0, "warning")])
def test_a_layer_that_only_chooses_under_no_grad_is_info(part, level):
    def forward(self, x):
        hidden = self.body(x)
        with torch.no_grad():
            chosen = self.pooler(hidden).topk(4)[part]
        return hidden.gather(1, chosen) if part else hidden[:, :4] * chosen

    training(encoder(forward)).only("no gradient", level)
