"""Finds a script's models, and which of them each call belongs to."""

from __future__ import annotations

import itertools
from types import FrameType
from typing import Any, Iterable, Iterator, NamedTuple

import torch
from torch import Tensor, nn

from ..._capture.compat import wrappers
from ..._capture.containers import attributes_of, contents_of, walk
from ..._capture.scopes.code import Code, code_cache, local_variable, local_variables
from ..._capture.scopes.inventory import Models

_code = code_cache(4096)


class ModelCall(NamedTuple):
    """A call of a module, or of compiled code, that no model's `__call__` has made."""

    model: nn.Module | None  # the outermost module with weights whose method is running
    site: int  # a hash of the stack, the module and the two modes
    has_grad: bool
    is_training: bool

    @property
    def may_train(self) -> bool:
        return self.has_grad and self.is_training


def describe_call(module: nn.Module | None, frame: FrameType) -> tuple[ModelCall, FrameType]:
    """Return the call that torch's frame belongs to, and the frame that runs the step."""
    frames = [frame]
    while (caller := frames[-1].f_back) is not None:
        frames.append(caller)
    model, outside = module, 1
    for index, each in enumerate(frames[:-1]):
        name = _code(each.f_code).receiver
        receiver: Any = name and local_variable(each, name)
        if issubclass(type(receiver), nn.Module):
            model, outside = receiver if has_weights(receiver) else model, index + 1
        elif issubclass(type(receiver), torch.optim.Optimizer):  # it calls a closure
            outside = index + 1
    modes = torch.is_grad_enabled(), getattr(model, "training", True)
    stack = (_code(each.f_code).position(each)[0] for each in frames)
    return ModelCall(model, hash((*stack, id(module), modes)), *modes), frames[outside]


# How far the variables are searched: `trainer.agent.policy` is three deep. A model beyond that is
# found when it is called.
_MAX_DEPTH, _MAX_ITEMS, _MAX_ITEMS_PER_CONTAINER = 3, 20_000, 1000


class Candidates:
    """The models that a recording may meet. Those that take part are its graph's."""

    def __init__(self, first: nn.Module | None, others: Iterable[nn.Module], frame: FrameType):
        """`first` is the model whose call begins the recording, and `frame` is the innermost."""
        variables = list(_variables(frame))
        self.models: dict[str, nn.Module] = {}
        self.root = Models({})
        self._names = {id(wrappers.unwrapped(x)): name for name, x in reversed(variables) if name}
        self._owners: dict[int, str] = {}  # the model that each module is in
        self._called: set[str] = set()
        self._differentiated: set[int] = set()
        for model in _outermost(first, [*(each for _, each in variables), *others]):
            self._add(model)

    def _knows(self, module: nn.Module) -> bool:
        return id(wrappers.unwrapped(module)) in self._owners

    def note_call(self, module: nn.Module | None) -> None:
        if module is not None:
            if not self._knows(module):
                self._add(module)
            self._called.add(self._owners[id(wrappers.unwrapped(module))])

    def note_trained(self, weights: Iterable[Tensor]) -> None:
        self._differentiated.update(map(id, weights))

    def in_step(self) -> dict[str, nn.Module]:
        """Return those that were called, or whose weights got a gradient in some other way."""
        names = set(self._called)
        left = self._differentiated - {id(x) for n in names for x in self.models[n].parameters()}
        for name, model in self.models.items() if left else ():
            if own := left.intersection(map(id, model.parameters())):
                names.add(name)
                left -= own
        return {name: model for name, model in self.models.items() if name in names}

    def narrow(self) -> dict[str, nn.Module]:
        """Leave the others out of the graph, and return the rest by their names in it."""
        models = self.in_step()
        self.root.keep(models)
        return {"": next(iter(models.values()))} if len(models) == 1 else models

    def _add(self, model: nn.Module) -> None:
        """Name a model after its variable, or else after its class."""
        plain = wrappers.unwrapped(model)
        stem = self._names.get(id(plain)) or wrappers.class_name(type(plain))
        names = itertools.chain([stem], (f"{stem}_{n}" for n in itertools.count(2)))
        name = next(each for each in names if each not in self.models)
        self.models[name] = model
        self.root.add(name, model)
        self._owners = {**dict.fromkeys(map(id, model.modules()), name), **self._owners}
        self._owners[id(plain)] = name


def has_weights(module: nn.Module) -> bool:
    """Tell a model from a loss or a transform."""
    # Its `__init__` may not have got far, and its `parameters` may be its own.
    return "_modules" in attributes_of(module) and any(True for _ in nn.Module.parameters(module))


def _outermost(first: nn.Module | None, others: list[nn.Module]) -> list[nn.Module]:
    """Return the modules with weights that are part of no other, each with its wrappers."""
    distinct = {id(x): x for x in (first, *others) if x is not None and not isinstance(x, Models)}
    modules = list(filter(has_weights, distinct.values()))
    parts = {id(part) for each in modules for part in nn.Module.modules(each) if part is not each}
    found: dict[int, nn.Module] = {}
    for each in modules:
        if id(each) not in parts:
            # What merely holds the called model, as an exporter's leftover does, is no model.
            is_holder = first is not None and _weights(each) == _weights(first)
            is_holder &= first not in wrappers.chain_of(each)
            model = first if first is not None and is_holder else each
            found.setdefault(id(wrappers.unwrapped(model)), model)
    return list(found.values())


def _weights(module: nn.Module) -> set[int]:
    return set(map(id, nn.Module.parameters(module)))


def _variables(frame: FrameType | None) -> Iterator[tuple[str, nn.Module]]:
    """Yield the modules that the running code holds, each with a name or "". Outer code first."""
    scopes: list[Any] = []
    while frame is not None:
        if not Code(frame.f_code).is_library:
            scopes[:0] = [frame.f_globals, local_variables(frame)]
        frame = frame.f_back
    for _, key, item, depth in walk(scopes, contents_of, _MAX_ITEMS, _MAX_ITEMS_PER_CONTAINER):
        if depth > _MAX_DEPTH + 1:
            break
        if issubclass(type(item), nn.Module):
            is_name = isinstance(key, str) and key.isidentifier() and key != "self"
            yield key if is_name else "", item
