"""Targets that a prediction cannot reach, or of which none counts, are named once."""

import gc
import re
import weakref

import pytest
import torch
from torch import nn
from torch.distributions import Normal
from torch.nn import functional

from fairseq_graphlog import record
from fairseq_graphlog._probes import bounds, summaries
from tests.support.models import net
from tests.support.silent_bugs import Step, chain, each_of, labels, lin, rows, training

KIND = "bad target"
mse, cross_entropy = functional.mse_loss, functional.cross_entropy
with_logits = functional.binary_cross_entropy_with_logits


@pytest.fixture(params=["at once", "as on a GPU"])
def _on_each_device(request, monkeypatch):
    if request.param == "as on a GPU":
        for module in (bounds, summaries):
            monkeypatch.setattr(module, "is_immediate", lambda tensor: False)


def wide():
    return 3 * rows()


def unit():
    return torch.rand(24, 16)


def ignored():
    return torch.full((24,), -100)


def half_missing():
    """Return targets in which -1 stands for a missing label."""
    return unit().masked_fill(rows() > 0, -1)


def squared(error):
    return (error * error).sum()


def masked_mean(losses, mask):
    return (losses * mask).sum() / mask.sum()


@pytest.mark.usefixtures("_on_each_device")
@each_of(
    "last, loss",
    {
        "logarithms of box sizes": (nn.Sigmoid(), lambda p: mse(p, rows())),
        "standardised images": (nn.Tanh(), lambda p: nn.L1Loss()(p, rows())),
        "pixels to 255": (nn.Sigmoid(), lambda p: functional.huber_loss(p, 255 * unit())),
        "swapped": (nn.Sigmoid(), lambda p: functional.smooth_l1_loss(wide(), p)),
        "moved": (nn.Tanh(), lambda p: mse(nn.Identity()(p).T.double()[2:], wide().T.double()[2:])),
        "stacked": (nn.Tanh(), lambda p: mse(torch.stack(p.unbind(1), 1), wide())),
        "scaled": (nn.Sigmoid(), lambda p: mse(4 * p + 1, -unit())),
        "flipped": (nn.Sigmoid(), lambda p: mse(-(1 - p) / 2, unit())),
        "scaled by a tensor": (nn.Tanh(), lambda p: mse(p * torch.full((16,), 0.1), unit())),
        "by hand": (nn.Sigmoid(), lambda p: ((p - wide()) ** 2).mean()),
        "absolute": (nn.Sigmoid(), lambda p: 2 * (wide() - p).abs().sum(1).mean() + p.mean()),
        "root": (nn.Tanh(), lambda p: (p - wide()).square().mean().sqrt()),
        "norm": (nn.Tanh(), lambda p: torch.norm(p - wide())),
        "product": (nn.Tanh(), lambda p: squared(p - wide())),
        "masked": (nn.Tanh(), lambda p: masked_mean(mse(p, wide(), reduction="none"), rows() > 0)),
        "one at a time": (nn.Tanh(), lambda p: sum(mse(x, x.new_full((), 9)) for x in p[:, 0])),
        "large": (nn.Tanh(), lambda p: (p.repeat(40, 9) - wide().repeat(40, 9)).abs().mean()),
    },
)
def test_targets_out_of_reach(last, loss):
    finding = training(chain(body=lin(), last=last), loss).only(KIND)
    assert (finding.module, finding.op) == ("last", type(last).__name__.lower())


def test_a_loss_that_takes_logits_has_its_own_sigmoid():
    finding = training(chain(body=lin()), lambda out: with_logits(out, rows().sign())).only(KIND)
    assert finding.op == "binary_cross_entropy_with_logits"


def test_the_message_holds_a_share_and_no_value():
    target = torch.tensor([7654.0, 0.5, 0.5, 0.5]).repeat(24, 4)
    step = training(chain(body=lin()), lambda x: mse(x.sigmoid() * target.max() / 4, target))
    assert re.findall(r"(?<![:\d])\d+", step.only(KIND).message) == ["25"]


@pytest.mark.usefixtures("_on_each_device")
@each_of(
    "loss",
    {
        "unbounded": lambda out: mse(out, wide()),
        "in range": lambda out: mse(out.sigmoid(), unit()) + mse(out.tanh(), rows().sign()),
        "a little noise": lambda out: mse(out.sigmoid(), unit().round() + 0.1 * rows()),
        "rare outliers": lambda out: mse(out.sigmoid(), unit() + 50 * (unit() < 0.03)),
        "one in a small batch": lambda out: mse(out[:3, 0].tanh(), torch.tensor([0, 0, 9.0])),
        "ratings": lambda out: mse(1 + 4 * out.sigmoid(), 1 + 4 * unit()),
        "in place": lambda out: mse(out.sigmoid().clone().mul_(255), 255 * unit()),
        "to both signs": lambda out: mse((out.sigmoid() - 0.5) / 0.1, 10 * unit() - 5),
        "action limits": lambda out: mse(out.tanh() * torch.arange(16), unit() * torch.arange(16)),
        "reciprocal": lambda out: mse(1 / out.sigmoid(), 5 + unit()),
        "alpha": lambda out: mse(torch.add(unit(), out.sigmoid(), alpha=9), 9 * unit()),
        "gate": lambda out: mse(out.sigmoid() * out, wide()),
        "residual": lambda out: (lambda x: mse(x + out.tanh(), x + unit()))(wide()),
        "partly bounded": lambda out: mse(torch.cat([out[:9].sigmoid(), out[9:]]), wide()),
        "a later layer": lambda out: mse(out.tanh() @ torch.eye(16), wide()),
        "normalised": lambda out: mse(
            (out.sigmoid() - torch.full((16,), 3.0)) / 2, -1 - unit() / 2
        ),
        "only logged": lambda out: (mse(out.sigmoid(), wide()), out.square().mean())[1],
        "switched off": lambda out: 0 * mse(out.sigmoid(), wide()) + out.square().mean(),
        "policy": lambda out: -(Normal(out.tanh(), 3).log_prob(wide()) * unit()).mean(),
        "advantages": lambda out: ((wide() - out.tanh()).square() / 18 * rows()).mean(),
        "kernel": lambda out: (-((out.tanh() - wide()) ** 2)).exp().mean(),
        "margin": lambda out: 2 * ((wide() - out.tanh()) * 3).mean(),
        "missing, weighted": lambda out: with_logits(out, x := half_missing(), (x >= 0).float()),
        "missing, masked": lambda out: masked_mean(
            with_logits(out, x := half_missing(), reduction="none"), x >= 0
        ),
        "missing, selected": lambda out: (out.sigmoid() - (x := half_missing()))[x >= 0].norm(),
    },
)
def test_targets_within_reach(loss):
    assert training(chain(body=lin()), loss).findings() == ()


@pytest.mark.usefixtures("_on_each_device")
@each_of(
    "loss, op, is_nan",
    {
        "mean": (lambda out: cross_entropy(out, ignored()), "cross_entropy", True),
        "sum": (lambda out: cross_entropy(out, ignored(), reduction="sum"), "cross_entropy", False),
        "padding": (
            lambda out: nn.NLLLoss(ignore_index=0)(out.log_softmax(1), 0 * labels()),
            "nll_loss",
            True,
        ),
        "divided by hand": (
            lambda out: cross_entropy(out, ignored(), reduction="sum") / (ignored() > 0).sum(),
            "cross_entropy",
            True,
        ),
        "mask": (
            lambda out: masked_mean(cross_entropy(out, labels(), reduction="none"), labels() < 0),
            "mul",
            True,
        ),
        "none selected": (
            lambda out: cross_entropy(out[labels() < 0], labels()[:0]),
            "cross_entropy",
            True,
        ),
        "beside another loss": (
            lambda out: cross_entropy(out, ignored()) + cross_entropy(out, labels()),
            "cross_entropy",
            True,
        ),
    },
)
def test_no_target_counts(loss, op, is_nan):
    finding = training(chain(body=lin(), head=lin()), loss).only(KIND)
    assert (finding.op, "NaN" in finding.message) == (op, is_nan)


def test_a_head_without_labels_in_this_batch_is_info():
    def loss(outputs):
        labelled = cross_entropy(outputs[0], labels())
        return labelled + cross_entropy(outputs[1], ignored(), reduction="sum")

    model = net(lambda self, x: (self.a(x), self.b(x)), a=lin(), b=lin())
    training(model, loss).only(KIND, "info")


def test_another_nan_is_still_named():
    def loss(out):
        return cross_entropy(out, ignored(), reduction="sum") + (out - 100).log().mean()

    warnings = [x for x in training(chain(body=lin()), loss).findings() if x.level == "warning"]
    assert [(each.kind, each.op) for each in warnings] == [("NaN", "log")]


@each_of(
    "loss",
    {
        "one counts": lambda out: cross_entropy(out, labels().masked_fill(labels() != 9, -100)),
        "contrastive": lambda out: cross_entropy(out, 0 * labels()),
        "chunks": lambda out: sum(
            cross_entropy(out, each, reduction="sum") for each in (ignored(), labels())
        ),
        "no positives": lambda out: mse(out[:0], rows()[:0], reduction="sum") + out.square().mean(),
        "only logged": lambda out: (cross_entropy(out, ignored()), out.square().mean())[1],
    },
)
def test_some_target_counts(loss):
    assert training(chain(body=lin()), loss).findings() == ()


def test_counting_changes_nothing_and_keeps_no_tensor():
    model, x = chain(body=lin(), last=nn.Sigmoid()), rows()

    def run():
        torch.manual_seed(1)
        model.zero_grad()
        target, scale = wide(), torch.full((1,), 2.0)
        alive = [weakref.ref(target), weakref.ref(scale)]
        mse(model(x) * scale, target).backward()
        del target, scale
        gc.collect()
        assert [each() for each in alive] == [None, None]
        return model.body.weight.grad.clone(), torch.get_rng_state()

    plain = run()
    with record(model) as recording:
        watched = run()
    assert all(map(torch.equal, plain, watched))
    assert [each.kind for each in recording.graph.findings] == [KIND]


def test_nothing_is_read_from_a_device_before_the_step_ends(monkeypatch):
    for module in (bounds, summaries):
        monkeypatch.setattr(module, "is_immediate", lambda tensor: False)
    model, x = chain(body=lin()), rows()

    def run():
        with torch.profiler.profile() as profile:
            out = model(x)
            (mse(out.tanh() * unit(), wide()) + cross_entropy(out, labels())).backward()
        assert "aten::_local_scalar_dense" not in {each.name for each in profile.events()}

    Step(model, run).only(KIND)


@pytest.mark.skipif(not hasattr(functional, "linear_cross_entropy"), reason="no fused loss")
@pytest.mark.parametrize(("target", "ignored"), [(-100, None), (0, 0)])
def test_a_loss_that_applies_the_last_layer_too(target, ignored):
    def forward(self, x):
        targets, options = torch.full((24,), target), {"ignore_index": ignored, "reduction": "sum"}
        return functional.linear_cross_entropy(self.body(x), self.head.weight, targets, **options)

    model = net(forward, body=lin(), head=lin(bias=False))
    assert "none of the 24 targets" in training(model, lambda x: x).only(KIND).message
