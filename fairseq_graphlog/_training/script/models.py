"""Finds a script's models, and which of them each call belongs to."""

from __future__ import annotations

import itertools
import traceback
from types import FrameType
from typing import Any, Iterable, Iterator, NamedTuple, Sequence

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from ..._capture.compat import private, wrappers
from ..._capture.compat.optimizers import held_by, live_instances
from ..._capture.containers import attributes_of, contents_of, walk
from ..._capture.scopes.code import Code, code_cache, local_variable, local_variables
from ..._capture.scopes.inventory import Models
from ..._capture.tensors import shape_of

_code = code_cache(4096)


class ModelCall(NamedTuple):
    """A call of a module, or of compiled code, that no model's `__call__` has made."""

    model: nn.Module | None  # the outermost module that holds the called one and runs a method
    module: nn.Module | None  # the called one
    site: int  # a hash of the stack, the module and the two modes
    has_grad: bool
    is_training: bool

    @property
    def may_train(self) -> bool:
        return self.has_grad and self.is_training

    def overlaps(self, other: ModelCall) -> bool:
        """Tell whether both run the same layers, unlike an agent's network and its target."""
        one, two = self.module, other.module
        is_same_part = one is None or two is None or _holds(one, two) or _holds(two, one)
        return self.model is other.model and is_same_part


def describe_call(module: nn.Module | None, frame: FrameType) -> tuple[ModelCall, FrameType]:
    """Return the call that torch's frame belongs to, and the frame that runs the step."""
    frames = _stack(frame)
    model, outside = module, 1
    for index, receiver in _receivers(frames[:-1]):
        if issubclass(type(receiver), Optimizer) or not has_weights(receiver):
            outside = index + 1  # it calls a closure, or is a loss that calls the model
        elif receiver is model or (_holds(receiver, model) and not _is_facade(frames, index)):
            model, outside = receiver, index + 1
    modes = torch.is_grad_enabled(), getattr(model, "training", True)
    stack = (_code(each.f_code).position(each)[0] for each in frames)
    return ModelCall(model, module, hash((*stack, id(module), modes)), *modes), frames[outside]


def _stack(frame: FrameType) -> list[FrameType]:
    return [each for each, _ in traceback.walk_stack(frame)]


def _receivers(frames: Sequence[FrameType]) -> Iterator[tuple[int, Any]]:
    """Yield each module and optimizer whose method is running, after the index of its frame."""
    for index, frame in enumerate(frames):
        name = _code(frame.f_code).receiver
        if name and issubclass(type(x := local_variable(frame, name)), (nn.Module, Optimizer)):
            yield index, x


def _holds(holder: nn.Module, part: nn.Module | None) -> bool:
    """Tell whether a module is inside another. Compiled code, which is None, may be."""
    pending, seen = [holder], {id(holder), id(None)}
    for each in pending:  # breadth first, since a method seldom reaches deep
        if id(part) in seen:
            break
        children = [x for x in private.children_of(each).values() if id(x) not in seen]
        seen.update(map(id, children))
        pending += children
    return id(part) in seen


def _is_facade(frames: Sequence[FrameType], index: int) -> bool:
    """Tell whether the method in this frame leaves training to code that lacks its module.

    The code that trains is that which has an optimizer.
    """
    module = local_variable(frames[index], _code(frames[index].f_code).receiver or "")
    inner = (_at_hand(each) for each in frames[:index] if not _code(each.f_code).is_library)
    loops = list(filter(_has_optimizer, inner))
    if not loops or any(each is module for values in loops for each in values):
        return False
    return not _has_optimizer(_at_hand(frames[index]))


def _at_hand(frame: FrameType) -> list[object]:
    """Return the values of a function's variables, and of its object's attributes."""
    variables = local_variables(frame)
    return [*variables.values(), *attributes_of(variables.get("self")).values()]


def _has_optimizer(values: Iterable[object]) -> bool:
    return any(issubclass(type(each), Optimizer) for each in values)


# How far the variables are searched: `trainer.agent.policy` is three deep. A model beyond that is
# found when it is called.
_MAX_DEPTH, _MAX_ITEMS, _MAX_ITEMS_PER_CONTAINER = 3, 20_000, 1000


class Candidates:
    """The models that a recording may meet. Those that take part are its graph's."""

    def __init__(self, first: nn.Module | None, others: Iterable[nn.Module], frame: FrameType):
        """`first` is the model whose call begins the recording, and `frame` is the innermost."""
        # IPython's `_` and `_3` hold what a cell has shown, as after `model.to(device)`.
        variables = sorted(_variables(frame), key=lambda each: each[0].startswith("_"))
        self.models: dict[str, nn.Module] = {}
        self.root = Models({})
        self._names = {id(wrappers.unwrapped(x)): name for name, x in reversed(variables) if name}
        self._owners: dict[int, str] = {}  # the model that each module is in
        self._called: set[str] = set()
        self._ran: set[int] = set()
        self._differentiated: set[int] = set()
        frames = _stack(frame)
        facades = {id(x) for index, x in _receivers(frames) if _is_facade(frames, index)}
        found = (*(each for _, each in variables), *others)
        for model in _outermost(first, [each for each in found if id(each) not in facades]):
            self._add(model)

    def _knows(self, module: nn.Module) -> bool:
        return id(wrappers.unwrapped(module)) in self._owners

    def note_call(self, module: nn.Module | None) -> None:
        if module is not None:
            if not self._knows(module):
                self._add(module)
            self._called.add(self._owners[id(wrappers.unwrapped(module))])

    def note_run(self, module: nn.Module) -> None:
        """Note the call of any module, also from inside a model."""
        self._ran.add(id(module))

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
        for name, model in self.in_step().items():
            self._leave_out_copies(name, model)
        models = self.in_step()
        self.root.keep(models)
        return {"": next(iter(models.values()))} if len(models) == 1 else models

    def _leave_out_copies(self, name: str, holder: nn.Module) -> None:
        """If a module holds a model and an idle copy of it, put its other parts in its place."""
        if any(each is not None for each in private.parameters_of(holder).values()):
            return  # these would be in no model
        children = private.children_of(holder).items()
        parts = {key: x for key, x in children if x is not None and has_weights(x)}
        used = [each for each in parts.values() if not self._ran.isdisjoint(_modules(each))]
        trained = [each for each in used if not self._differentiated.isdisjoint(_weights(each))]
        uncalled = (each for each in parts.values() if id(each) not in self._ran)
        copies = {id(x) for x in uncalled if any(self._is_copy(x, m, used) for m in trained)}
        if copies:
            del self.models[name]
            self._called.discard(name)
            for key, part in parts.items():
                if id(part) not in copies:
                    self._names[id(wrappers.unwrapped(part))] = key
                    self._called.add(self._add(part))

    def _is_copy(self, part: nn.Module, model: nn.Module, used: Sequence[nn.Module]) -> bool:
        """Tell whether this is the model's average or template, and did not run.

        A head that never ran may look like another. So no optimizer may hold the copy, and the
        model must be all that was used, or else be a network whose copy cannot train.
        """
        shared = _weights(model)  # an average may also hold its model
        weights = [each for each in nn.Module.parameters(part) if id(each) not in shared]
        is_alike = type(part) is type(model) and type(part) not in vars(nn).values()
        is_alike = is_alike or _shapes(weights) == _shapes(nn.Module.parameters(model))
        if not (weights and is_alike and self._ran.isdisjoint(_modules(part) - _modules(model))):
            return False
        may_train = part.training and any(each.requires_grad for each in weights)
        is_network = bool(private.children_of(model))
        if not (all(_holds(each, model) for each in used) or (is_network and not may_train)):
            return False
        return set(map(id, weights)).isdisjoint(map(id, held_by(live_instances(Optimizer))))

    def _add(self, model: nn.Module) -> str:
        """Name a model after its variable, or else after its class. Return that name."""
        plain = wrappers.unwrapped(model)
        stem = self._names.get(id(plain)) or wrappers.class_name(type(plain))
        names = itertools.chain([stem], (f"{stem}_{n}" for n in itertools.count(2)))
        name = next(each for each in names if each not in self.models)
        self.models[name] = model
        self.root.add(name, model)
        self._owners = {**dict.fromkeys(map(id, model.modules()), name), **self._owners}
        self._owners[id(plain)] = name
        return name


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


def _modules(module: nn.Module) -> set[int]:
    return set(map(id, nn.Module.modules(module)))


def _shapes(weights: Iterable[Tensor]) -> list[object]:
    return [shape_of(each) for each in weights]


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
