"""`trace` puts back what the call changed; `record` leaves the step as the user made it."""

import collections
import contextlib
import copy
import random
import threading
import types

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from fairseq_graphlog import check_leaks, trace
from fairseq_graphlog._passes.state import ModelState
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


def test_a_weight_that_cannot_be_copied_is_an_error_even_if_the_model_catches_it(monkeypatch):
    def forward(self, x):
        with contextlib.suppress(MemoryError):
            self.a.bias.data.add_(1)
        return self.a(x)

    def out_of_memory(*args):
        raise MemoryError

    monkeypatch.setattr(ModelState, "before_write", out_of_memory)
    with pytest.raises(MemoryError):
        trace(net(forward, "a"), rows())


@pytest.mark.parametrize(("depth", "calls"), [(10, []), (11, ["called"])])
def test_containers_are_put_back_down_to_ten_levels(depth, calls):
    memory = innermost = []
    for _ in range(depth - 1):
        memory = [memory]
    trace(net(lambda self, x: innermost.append("called"), memory=memory), rows())
    assert innermost == calls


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


def test_a_cache_that_takes_only_the_batchs_size_stays():
    model = net(lambda self, x: setattr(self, "mask", x.new_ones(len(x))), mask=None)
    trace(model, rows())
    assert model.mask.shape == (3,)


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


class Cache:
    def __init__(self, *tensors):
        self.layers, self.seen = list(tensors), 0

    def update(self, x):
        self.layers.append(x)
        self.seen += len(x)


class Slotted:
    __slots__ = ("last", "unset")

    def __init__(self):
        self.last = rows()


def ones():
    return torch.ones(3, 4)


# What `self.memory` is at first, and what a call does to it.
MEMORIES = {
    "list rebound": (lambda: [ones()], lambda m, x: setattr(m, "memory", [x])),
    "list for None": (lambda: None, lambda m, x: setattr(m, "memory", [x])),
    "tensor for None": (lambda: None, lambda m, x: setattr(m, "memory", m.a(x).detach())),
    "tensor for an empty one": (torch.Tensor, lambda m, x: setattr(m, "memory", x.tanh())),
    "None for a list": (lambda: [ones()], lambda m, x: setattr(m, "memory", None)),
    "deleted": (lambda: [ones()], lambda m, x: delattr(m, "memory")),
    "item replaced": (lambda: [ones(), None], lambda m, x: m.memory.__setitem__(1, x)),
    "appended": (list, lambda m, x: m.memory.append(x)),
    "popped": (lambda: [ones(), 2], lambda m, x: m.memory.pop(0)),
    "numbers": (lambda: {"calls": 0}, lambda m, x: m.memory.update(calls=m.memory["calls"] + 1)),
    "key added": (dict, lambda m, x: m.memory.update(last=x)),
    "reordered": (
        lambda: collections.OrderedDict(a=1, b=1),
        lambda m, x: m.memory.move_to_end("a"),
    ),
    "defaultdict": (lambda: collections.defaultdict(list), lambda m, x: m.memory["a"].append(x)),
    "set": (set, lambda m, x: m.memory.add(len(x))),
    "deque": (lambda: collections.deque([ones()], maxlen=1), lambda m, x: m.memory.append(x)),
    "tuple rebound": (lambda: (ones(), ones()), lambda m, x: setattr(m, "memory", (x, x))),
    "nested": (lambda: {"a": ([ones()],)}, lambda m, x: m.memory["a"][0].append(x)),
    "nested, in place": (lambda: {"a": ([ones()],)}, lambda m, x: m.memory["a"][0][0].add_(1)),
    "object": (lambda: Cache(ones()), lambda m, x: m.memory.update(x)),
    "empty object": (Cache, lambda m, x: m.memory.update(x)),
    "object, in place": (lambda: Cache(ones()), lambda m, x: m.memory.layers[0][0].zero_()),
    "attribute added": (types.SimpleNamespace, lambda m, x: setattr(m.memory, "last", x)),
    "slots": (Slotted, lambda m, x: (setattr(m.memory, "last", x), setattr(m.memory, "unset", x))),
    "unregistered layer": (lambda: [nn.BatchNorm1d(4)], lambda m, x: m.memory[0](x)),
    "generator": (lambda: {"a": [random.Random(0)]}, lambda m, x: m.memory["a"][0].random()),
}


def described(value):
    """Return the identity and the contents of a value, at every depth."""
    if isinstance(value, torch.Tensor):
        return id(value), value.tolist()
    if isinstance(value, random.Random):
        return value.getstate()
    if isinstance(value, Slotted):
        return [described(getattr(value, name, None)) for name in value.__slots__]
    if isinstance(value, dict):
        return id(value), [(key, described(each)) for key, each in value.items()]
    if isinstance(value, (list, tuple, set, collections.deque)):
        return id(value), list(map(described, value))
    return described(vars(value)) if hasattr(value, "__dict__") else value


@pytest.mark.parametrize("call", [trace, check_leaks])
@pytest.mark.parametrize("name", MEMORIES)
def test_state_in_a_container_or_an_object_is_put_back(name, call):
    make, change = MEMORIES[name]

    def forward(self, x):
        change(self, x)
        return self.a(x)

    model = net(forward, "a", memory=make())
    memory, before = model.memory, described(model.memory)
    call(model, rows())
    assert model.memory is memory
    assert described(memory) == before

    model(rows())  # the change is a real one
    assert described(getattr(model, "memory", None)) != before


def test_a_position_goes_back_with_the_memory_of_a_submodule():
    def forward(self, x):
        self.position += len(x)
        return self.layer(x)

    layer = net(lambda self, x: self.past.append(x), past=[])
    model = net(forward, layer=layer, position=0)
    trace(model, rows())
    assert (model.position, layer.past) == (0, [])


def fill_a_table(self, x):
    if not self.ready:
        self.table["mask"], self.scale, self.ready = torch.eye(4), torch.ones(4), True
    return x @ self.table["mask"] * self.scale


def build_a_layer(self, x):
    if not self.ready:
        self.layers.append(nn.Identity())
        self.table["mask"], self.ready = torch.eye(4), True
    return x @ self.table["mask"] * len(self.layers)


def fill_a_buffer(self, x):
    if self.buffer is None:
        self.buffer, self.table["mask"] = torch.ones(4), torch.eye(4)
    return x @ self.table["mask"] * self.buffer


def add_a_hook(self, x):
    if not self.ready:
        self.a.register_forward_hook(lambda module, args, output: 2 * output)
        self.table["hooked"] = self.ready = True
    return self.a(x)


@pytest.mark.parametrize("call", [trace, check_leaks])
@pytest.mark.parametrize("forward", [fill_a_table, build_a_layer, fill_a_buffer, add_a_hook])
def test_what_a_first_call_sets_up_in_a_container_stays_valid(forward, call):
    model = net(forward, "a", table={}, ready=False, layers=nn.ModuleList())
    model.register_buffer("buffer", None)
    untouched, x = copy.deepcopy(model), rows()
    call(model, x)
    assert torch.equal(model(x), untouched(x))


def test_a_memory_goes_back_beside_a_layer_that_a_first_call_makes():
    def forward(self, x):
        self.heads.setdefault("a", nn.Linear(4, 4))
        self.memory.append(x)

    model = net(forward, heads={}, memory=[ones()])
    trace(model, rows())
    assert (list(model.heads), len(model.memory)) == (["a"], 1)


@pytest.mark.parametrize("more", [{}, {"batch": ones(), "worker": threading.Thread()}])
def test_an_object_without_tensors_or_with_a_thread_is_left_as_the_call_left_it(more):
    log = types.SimpleNamespace(lines=[], **more)
    trace(net(lambda self, x: self.log.lines.append("called"), log=log), rows())
    assert log.lines == ["called"]


def without_gradients(model, x):
    with torch.no_grad():
        trace(model, x)


@pytest.mark.parametrize("call", [check_leaks, without_gradients])
@pytest.mark.parametrize("has_own_block", [False, True])
def test_the_callers_autocast_block_keeps_its_gradients(call, has_own_block):
    def forward(self, x):
        with torch.autocast("cpu", cache_enabled=True if has_own_block else None):
            return self.a(x)

    model = net(forward, "a")
    with torch.autocast("cpu"):
        call(model, rows())
        assert torch.is_autocast_cache_enabled()
        assert model(rows()).requires_grad


def test_autocast_keeps_no_cast_of_a_weight_that_was_put_back():
    model, x = net(lambda self, x: (self.a.weight.data.mul_(2), self.a(x))[1], "a"), rows()
    untouched = copy.deepcopy(model)
    with torch.autocast("cpu"):
        trace(model, x)
        assert torch.equal(model.a(x), untouched.a(x))


@pytest.mark.parametrize("call", [trace, check_leaks])
def test_the_casts_that_autocast_made_before_are_still_used(call):
    def gradient(between):
        torch.manual_seed(0)
        model, x, y = nn.Linear(4, 4), rows(), rows()
        with torch.autocast("cpu"):
            first = model(x).sum()
            between(model, x)
            (first + model(y).sum()).backward()
        return model.weight.grad

    assert torch.equal(gradient(call), gradient(lambda model, x: None))


def test_a_model_that_writes_to_its_batch_leaves_it_as_it_was():
    def forward(self, batch):
        return self.a(batch.pop("image").div_(255))

    image = rows()
    batch, before = {"image": image}, image.clone()
    trace(net(forward, "a"), (batch,))
    assert batch["image"] is image and image.equal(before)
