"""A script's models, its calls of them, and whether those of one recording are a training step."""

from __future__ import annotations

import functools
import itertools
import traceback
from types import FrameType
from typing import Any, Iterable, Iterator, Mapping, NamedTuple

import torch
from torch import Tensor, nn

from ..._capture.compat import private, wrappers
from ..._capture.containers import attributes_of, contents_of, walk
from ..._capture.probe import Context, Probe
from ..._capture.scopes.code import Code, local_variable, local_variables
from ..._capture.scopes.inventory import Models
from ..._data.graph import Kind
from ..._data.recording import Condition, RecordedNode, Recording, Role
from ..._data.walk import upstream_of

_code = functools.lru_cache(maxsize=4096)(Code)


class ModelCall(NamedTuple):
    """A call of a module, or of compiled code, that no model's `__call__` has made."""

    model: nn.Module | None  # the outermost module with weights whose method is running
    site: int  # a hash of the stack, the module and the two modes
    has_grad: bool
    is_training: bool

    @property
    def may_train(self) -> bool:
        return self.has_grad and self.is_training


class Step:
    """The calls of one recording. Until a backward pass, they may be of no training step."""

    def __init__(self, models: Candidates, is_sure: bool) -> None:
        self.models = models
        self.is_sure = is_sure  # it began where a step is known to begin
        self.calls: list[ModelCall] = []
        self.module_calls = 0
        self._nodes: list[RecordedNode] = []
        self._second_call = 0  # the index of its first node

    def add(self, call: ModelCall) -> None:
        if len(self.calls) == 1:
            self._second_call = len(self._nodes)
        self.calls.append(call)
        self.models.note_call(call.model)

    def probe(self, context: Context) -> Probe:
        self._nodes = context.recording.nodes
        return _StepProbe(context, self)

    @property
    def may_train(self) -> bool:
        return any(each.may_train for each in self.calls)

    def repeats(self, call: ModelCall) -> bool:
        return any(each.site == call.site for each in self.calls)

    def has_left_eval_mode(self) -> bool:
        """Tell whether none of the calls could train, and `train()` has been called since."""
        switched = (x.model is not None and x.model.training > x.is_training for x in self.calls)
        return not self.may_train and any(switched)

    def was_evaluation(self, call: ModelCall) -> bool:
        """Tell whether this call turns from evaluating to training."""
        if self.may_train:
            return False
        had_no_grad = any(each.model is call.model and not each.has_grad for each in self.calls)
        return self.has_left_eval_mode() or (call.has_grad and had_no_grad)

    def is_followed_by_evaluation(self, call: ModelCall) -> bool:
        """Tell whether this call runs a model without gradients that the step ran with them."""
        return not call.has_grad and any(x.model is call.model and x.has_grad for x in self.calls)

    def began_with_a_trial(self, recording: Recording) -> bool:
        """Tell whether the first call had gradients on, and yet did not lead to a loss."""
        nodes = recording.nodes
        first = enumerate(nodes[: self._second_call])
        ops = [index for index, node in first if node.kind is Kind.OP and node.module is not None]
        if not (ops and self.calls[0].has_grad) or any(nodes[i].gradient is not None for i in ops):
            return False
        return ops[-1] not in upstream_of(nodes, (index for index, _ in recording.losses))


class _StepProbe(Probe):
    """Tells a step which weights get a gradient."""

    def __init__(self, context: Context, step: Step) -> None:
        super().__init__(context)
        self._step = step

    def on_weight_gradient(self, index: int, weight: Tensor, gradient: Tensor) -> None:
        self._step.models.note_trained([weight])

    def finish(self, modules: Mapping[str, nn.Module]) -> None:
        step, seen = self._step, self.context.recording.observations

        def excuse_eval_mode() -> None:
            if step.has_left_eval_mode():  # as after an attack's passes: a later one trained
                seen.switched_off.clear()

        if self.context.step.update_tracker is not None:
            self.context.step.update_tracker.on_end.append(excuse_eval_mode)


def has_unseen_start(recording: Recording) -> bool:
    """Tell whether a gradient goes back through ops outside the models that were not recorded."""
    return any(
        x.role is Role.OPAQUE and x.requires_grad and x.module is None for x in recording.nodes
    )


def has_nan(recording: Recording) -> bool:
    return any(Condition.NAN in (each.values, each.gradient) for each in recording.nodes)


def is_from_model(error: BaseException, recording: Recording) -> bool:
    """Tell an error of an op or a model from one of the code that follows a trial call."""
    codes = (frame.f_code for frame, _ in traceback.walk_tb(error.__traceback__))
    return bool(recording.failure and recording.failure.operands) or private.CALL_IMPL in codes


def is_nested(frame: FrameType, own_calls: int) -> bool:
    """Tell whether a model's call is running, beyond that many of the innermost modules'."""
    current: FrameType | None = frame
    while current is not None:
        if current.f_code is private.CALL_IMPL:
            own_calls -= 1
            if own_calls < 0 and has_weights(local_variable(current, "self")):
                return True
        current = current.f_back
    return False


def is_in_closure(frame: FrameType) -> bool:
    """Tell whether an optimizer's `step` has called this code."""
    frames = (each for each, _ in traceback.walk_stack(frame) if each.f_code.co_name == "step")
    return any(isinstance(local_variable(each, "self"), torch.optim.Optimizer) for each in frames)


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
