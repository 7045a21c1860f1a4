"""A result that the model throws away, while its input goes on, is named with its line."""

import contextlib

import pytest
import torch
from torch import nn
from torch.nn import functional

from fairseq_graphlog._checks.forward import discarded
from fairseq_graphlog._data.observations import Dropped
from tests.support.models import line_of, net
from tests.support.recordings import Sketch
from tests.support.silent_bugs import Step, between, lin, rows, training


@pytest.mark.parametrize(("goes_on", "count"), [(True, 1), (False, 0)])
def test_it_counts_only_if_the_input_goes_on(goes_on, count):
    sketch = Sketch()
    x = sketch.input()
    dropped = sketch.op("relu", x)
    sketch.loss(sketch.op("sum", x if goes_on else sketch.input("other")))
    sketch.recording.observations.dropped.append(Dropped(dropped, {dropped}, "a.py:1", "a.py:1"))
    assert [each.causes for each in discarded(sketch.done())] == [(dropped,)] * count


def masked_fill(self, h):
    h.masked_fill(torch.arange(16) > 11, -1e4)  # here
    return h.softmax(-1)


def dropout(self, h):
    functional.dropout(functional.gelu(h), 0.5, self.training)  # here
    return h


def relu(self, h):
    self.act(h)  # here
    return h


def add(self, h):
    h + rows()  # here
    return h


def transpose(self, h):
    h.transpose(0, 1)  # here
    return h


def clamp(self, h):
    self.head.weight.data.clamp(-1, 1)  # here
    return h


def tanh(self, h):
    squashed = h.tanh()  # noqa: F841  # here
    return h


def sigmoid(self, h):
    out = h.sigmoid()  # here
    out = h * 2
    return out  # noqa: RET504


def _halved(h):
    half = h.mul(0.5)
    return half  # noqa: RET504


def mul(self, h):
    for _ in range(3):
        _halved(h)  # here
    return h


def exp(self, h):
    try:
        grown = h.exp()  # noqa: F841  # here
        return h * 2
    except RuntimeError:
        return h


@pytest.mark.parametrize(
    "slip", [masked_fill, dropout, relu, add, transpose, clamp, tanh, sigmoid, mul, exp]
)
def test_a_result_that_is_thrown_away(slip):
    finding = training(between(slip, act=nn.ReLU())).only("discarded")
    assert (finding.op, finding.source) == (slip.__name__, line_of(slip))


def test_it_is_found_without_a_backward_pass_and_once_for_all_layers():
    model = nn.Sequential(*(between(masked_fill) for _ in range(3)))
    finding = Step(model, torch.no_grad()(lambda: model(rows()))).only("discarded")
    assert (finding.module, finding.source) == ("0", line_of(masked_fill))
    assert "2 more" in finding.message


def test_a_layer_whose_weights_starve_is_reported_once():
    def slip(self, h):
        self.norm(h)
        return h

    training(between(slip, norm=nn.LayerNorm(16))).only("no gradient")


def in_place(self, h):
    h.masked_fill_(h > 1, 0)
    h[0].mul_(2)
    functional.relu(h, inplace=True)
    return h.clone()


def asserted(self, h):
    assert h.isfinite().all()
    if h.abs().max() > 99:
        raise ValueError
    return h


def stored(self, h):
    self.last = h.detach().softmax(-1)
    self.seen = [h.detach().relu()]
    return h


def returned_too(self, h):
    h, _weights = (lambda h: (h, h.softmax(-1)))(h)
    return h


def for_another_branch(self, h):
    normed = h.tanh()
    if not self.training:
        return normed
    return h


def only_its_shape(self, h):
    flat = h.flatten()
    return h / len(flat)


def on_purpose(self, h):
    _ = h.relu()
    torch.rand(3)
    nn.Identity()(h)
    return h


def for_its_side_effect(self, h):
    def remember(h):
        self.mean = h.detach().mean(0)
        return self.mean.sum()

    remember(h)
    return h


def for_a_handler(self, h):
    fallback = h.clamp(-1, 1)
    try:
        return h * 2
    except RuntimeError:
        return fallback


def for_a_handler_from_inside(self, h):
    try:
        result = h.clamp(-1, 1)
        result = h * 2
    except RuntimeError:
        self.failed_at = result
    return result


def for_a_finally(self, h):
    try:
        last = h.tanh()
        last = h * 2
    finally:
        self.shape = last.shape
    return last


def for_after_a_with(self, h):
    result = h.tanh()
    with contextlib.suppress(RuntimeError):
        result = h * 2
    return result


def for_a_meter(self, h):
    def update(value):
        self.total = value.detach()
        return self.total / 2

    update(h)
    return h * 2


@pytest.mark.parametrize(
    "healthy",
    [
        in_place,
        asserted,
        stored,
        returned_too,
        for_another_branch,
        only_its_shape,
        on_purpose,
        for_its_side_effect,
        for_a_handler,
        for_a_handler_from_inside,
        for_a_finally,
        for_after_a_with,
        for_a_meter,
    ],
)
def test_results_that_have_their_use(healthy):
    assert training(between(healthy)).findings() == ()


def test_a_call_that_is_made_for_its_hooks():
    def forward(self, x):
        self.backbone(x)
        return self.head(caught.pop())

    caught, backbone = [], nn.Sequential(lin(), nn.ReLU(), nn.Softmax(-1))
    backbone[1].register_forward_hook(lambda module, args, out: caught.append(out))
    assert training(net(forward, backbone=backbone, head=lin())).findings() == ()


@pytest.mark.skipif(not hasattr(torch.amp, "GradScaler"), reason="no GradScaler for a CPU")
def test_a_scalers_own_work_in_a_method_of_the_model():
    def train(self):
        scaler.scale(self(rows()).square().mean()).backward()
        scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(self.parameters(), 1.0)
        scaler.step(optimizer)
        scaler.update()

    model, scaler = between(lambda self, h: h), torch.amp.GradScaler("cpu")
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    assert Step(model, lambda: train(model)).findings() == ()
