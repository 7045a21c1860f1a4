"""`trace` puts back what the call changed; `record` leaves the step as the user made it."""

import contextlib
import copy
import random

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from fairseq_graphlog import trace
from tests.support.models import net, rows, step

CHANGES = {
    "statistics": lambda m, x: m.norm(x),
    "in place": lambda m, x: m.a.weight.data.mul_(2),
    "through a view": lambda m, x: m.a.weight.detach()[0].zero_(),
    "assigned item": lambda m, x: m.a.bias.data.__setitem__(slice(2), x[0, :2]),
    "initialiser": lambda m, x: nn.init.normal_(m.a.weight),
    "out": lambda m, x: torch.add(x[0], 1, out=m.a.bias.data),
    "foreach": lambda m, x: torch._foreach_add_([m.a.bias.data], 1),
    "numpy": lambda m, x: m.a.bias.detach().numpy().fill(7),
    "new data": lambda m, x: setattr(m.a.weight, "data", torch.ones(4, 4)),
    "new parameter": lambda m, x: setattr(m.a, "bias", nn.Parameter(torch.ones(4))),
    "new buffer": lambda m, x: setattr(m.norm, "running_mean", x[0] + 1),
    "buffer with history": lambda m, x: m.norm.running_mean.add_(m.a(x).mean(0)),
    "max_norm": lambda m, x: m.table(torch.tensor([0, 1])),
    "backward": lambda m, x: m.norm(m.a(x)).pow(3).sum().backward(),
    "autograd.backward": lambda m, x: torch.autograd.backward(m.a(x).sum()),
    "zero_grad": lambda m, x: m.a.bias.grad.zero_(),
    "optimizer": lambda m, x: torch.optim.SGD(m.parameters(), 1).step(),
    "modes": lambda m, x: (m.eval(), m.a.requires_grad_(False), torch.set_grad_enabled(False)),
    "generators": lambda m, x: (torch.rand(1), np.random.rand(), random.random()),
}


def state(model):
    tensors = {**dict(model.named_parameters()), **dict(model.named_buffers())}
    return {
        "tensors": {name: (id(t), t.tolist(), t.requires_grad) for name, t in tensors.items()},
        "gradients": [None if p.grad is None else p.grad.tolist() for p in model.parameters()],
        "modes": [module.training for module in model.modules()] + [torch.is_grad_enabled()],
        "generators": (
            torch.get_rng_state().tolist(),
            repr(np.random.get_state()[1:3]),
            random.getstate(),
        ),
    }


@pytest.mark.parametrize("raises", [False, True])
@pytest.mark.parametrize("change", CHANGES)
def test_trace_puts_everything_back(change, raises):
    seen = []

    def forward(self, x):
        CHANGES[change](self, x)
        seen.append(x)
        if raises:
            raise KeyError("the model's own")

    model = net(forward, "a", norm=nn.BatchNorm1d(4), table=nn.Embedding(2, 4, max_norm=0.1))
    model.table.eval()
    model.a(rows()).sum().backward()
    x = rows()
    before = state(model)
    with pytest.raises(KeyError) if raises else contextlib.nullcontext():
        trace(model, x)
    assert seen
    assert state(model) == before

    with torch.enable_grad():  # the change is a real one
        CHANGES[change](model, x)
        assert state(model) != before


def test_a_parameter_is_copied_only_when_it_is_written_to():
    copied = []

    class Spy(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            if "clone" in func.__name__:
                copied.append(tuple(args[0].shape))
            return func(*args, **(kwargs or {}))

    model = net(lambda self, x: (self.a.bias.data.add_(1), self.a(x)), "a")
    with Spy():
        trace(model, rows())
    assert copied == [(4,)]


def test_a_flag_goes_back_with_the_weights_that_it_describes():
    def forward(self, x):
        if not self.initialised:
            self.scale.data.copy_(x.std(0))
            self.initialised = True
        return x / self.scale

    model = net(forward, scale=nn.Parameter(torch.ones(4)), initialised=False)
    untouched, x = copy.deepcopy(model), rows()
    trace(model, x)
    assert torch.equal(model(x), untouched(x))


def test_what_a_first_call_creates_stays():
    def forward(self, x):
        self.late, self.cache = nn.Linear(4, 4), x * 2
        return self.late(self.cache)

    model = net(forward)
    model.register_buffer("cache", None)
    trace(model, rows())
    assert set(model.state_dict()) == {"cache", "late.weight", "late.bias"}


def test_a_cache_that_began_as_an_empty_tensor_stays():
    model = net(lambda self, x: setattr(self, "mask", torch.eye(3)), mask=torch.empty(0))
    trace(model, rows())
    assert model.mask.shape == (3, 3)


def test_the_callers_grad_mode_is_kept():
    modes = []
    model = net(lambda self: modes.append(torch.is_grad_enabled()))
    trace(model)
    with torch.no_grad():
        trace(model)
    assert modes == [True, False]


def test_record_restores_nothing():
    model = nn.BatchNorm1d(4)
    step(model, rows())
    assert model.num_batches_tracked == 1
    assert model.weight.grad is not None
