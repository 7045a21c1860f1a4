"""Finds a script's models, and their names."""

from __future__ import annotations

import gc
import itertools
from types import FrameType
from typing import Any, Iterable, Iterator

from torch import Tensor, nn

from ..._capture.compat import private, wrappers
from ..._capture.containers import attributes_of, contents_of, walk
from ..._capture.probe import Context, Probe
from ..._capture.scopes.code import Code, local_variables
from ..._capture.scopes.models import Models

_MAX_ITEMS, _MAX_DEPTH = 20_000, 3  # of the variables that are searched for a name


class Candidates:
    """The models that are alive when a recording starts. Those that take part are its graph's."""

    def __init__(self, first: nn.Module | None, frame: FrameType) -> None:
        self.models = _named(_live_models(first), frame)
        self._owners = {
            id(module): name
            for name, model in reversed([*self.models.items()])
            for module in model.modules()
        }
        self._owners.update((id(wrappers.unwrapped(x)), name) for name, x in self.models.items())
        self._called: set[str] = set()
        self._differentiated: set[int] = set()
        self.root = Models(self.models) if self.models else nn.Module()

    def knows(self, module: nn.Module) -> bool:
        return id(wrappers.unwrapped(module)) in self._owners

    def note_call(self, module: nn.Module | None) -> None:
        if module is not None and self.knows(module):
            self._called.add(self._owners[id(wrappers.unwrapped(module))])

    def note_trained(self, weights: Iterable[Tensor]) -> None:
        self._differentiated.update(map(id, weights))

    def probe(self, context: Context) -> Probe:
        return _Differentiated(context, self._differentiated)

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
        if isinstance(self.root, Models):
            self.root.keep(models)
        return {"": next(iter(models.values()))} if len(models) == 1 else models


class _Differentiated(Probe):
    """Collects the ids of the weights that get a gradient."""

    def __init__(self, context: Context, found: set[int]) -> None:
        super().__init__(context)
        self._found = found

    def on_weight_gradient(self, index: int, weight: Tensor, gradient: Tensor) -> None:
        self._found.add(id(weight))


def has_weights(module: nn.Module) -> bool:
    """Tell a model from a loss or a transform."""
    # Its `__init__` may not have got far, and its `parameters` may be its own.
    return "_modules" in attributes_of(module) and any(True for _ in nn.Module.parameters(module))


def _live_models(first: nn.Module | None) -> list[nn.Module]:
    """Return the modules with weights that are part of no other, each with its wrappers."""
    objects: Iterator[Any] = itertools.chain([first], gc.get_objects())
    modules = [
        each
        for each in objects
        if issubclass(type(each), nn.Module) and not isinstance(each, Models)
        if "_modules" in attributes_of(each)
    ]
    parts = {id(x) for each in modules for x in private.children_of(each).values()}
    found: dict[int, nn.Module] = {}
    for each in modules:
        if id(each) not in parts and has_weights(each):
            # What merely holds the called model, as an exporter's leftover does, is no model.
            is_holder = first is not None and _weights(each) == _weights(first)
            is_holder &= first not in wrappers.chain_of(each)
            model = first if first is not None and is_holder else each
            found.setdefault(id(wrappers.unwrapped(model)), model)
    return list(found.values())


def _weights(module: nn.Module) -> set[int]:
    return set(map(id, nn.Module.parameters(module)))


def _named(models: list[nn.Module], frame: FrameType) -> dict[str, nn.Module]:
    """Name each model after its variable, or else after its class."""
    variables: dict[int, str] = {}
    for key, item in _variables(frame) if models[1:] else ():
        variables.setdefault(id(wrappers.unwrapped(item)), key)
    named: dict[str, nn.Module] = {}
    for model in models:
        plain = wrappers.unwrapped(model)
        stem = variables.get(id(plain)) or wrappers.class_name(type(plain))
        names = itertools.chain([stem], (f"{stem}_{n}" for n in itertools.count(2)))
        named[next(name for name in names if name not in named)] = model
    return named


def _variables(frame: FrameType | None) -> Iterator[tuple[str, nn.Module]]:
    """Yield the modules that the running code holds. Its outermost names come first."""
    scopes: list[Any] = []
    while frame is not None:
        if not Code(frame.f_code).is_library:
            scopes[:0] = [frame.f_globals, local_variables(frame)]
        frame = frame.f_back
    for _, key, item, depth in walk(scopes, contents_of, _MAX_ITEMS, per_container=1000):
        if depth > _MAX_DEPTH + 1:
            break
        is_name = isinstance(key, str) and key.isidentifier() and key != "self"
        if is_name and issubclass(type(item), nn.Module):
            yield key, item
