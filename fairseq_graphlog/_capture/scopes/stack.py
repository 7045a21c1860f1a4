"""Which module, function and line an op belongs to, read from the Python stack.

Hooks would miss a module entered by `.forward()` or another method, and a stack kept
by hooks is unbalanced by any caught exception.
"""

from __future__ import annotations

import inspect
from dataclasses import dataclass, field
from types import FrameType

import torch
from torch import nn
from torch.autograd.function import BackwardCFunction

from ..._data.graph import SLOTS
from ..._data.recording import Block, Call, Recording
from ..compat import private, wrappers
from .code import DISPATCH_FILES, Code, local_variables, stable_hash

_CALL_WRAPPERS = frozenset({"__call__", "_wrapped_call_impl"})
_ENTRY_METHODS = _CALL_WRAPPERS | {"_call_impl", "forward"}
_MAX_HELPERS = 16  # a recursive function would otherwise get a box inside a box for each level
_SET_UP_METHODS = frozenset({"__init__", "_infer_parameters", "_apply"})
_AUTOGRAD_BACKWARD = inspect.unwrap(torch.autograd.backward).__code__


@dataclass(eq=False, **SLOTS)
class ModuleCall:
    """One call of a module, as long as the step is being recorded."""

    module: nn.Module | None  # None for the code around the model
    call: Call
    caller: StackFrame | None
    parent: ModuleCall | None
    first_node: int = 0
    entered_by: nn.Module | None = None  # the outermost of its wrappers, or the module itself
    is_starting: bool = False  # it has not yet come to torch's _call_impl
    runs_children_unseen: bool = False  # it did its children's work without calling them
    exits: list[int] = field(default_factory=list)  # tensors that left torch
    joined_exits: dict[int, int] = field(default_factory=dict)  # the latest, by site


class StackFrame:
    """A live frame, with what it inherits from the frames that called it."""

    __slots__ = (
        "block",
        "call",
        "code",
        "depth",
        "frame",
        "helpers",
        "in_optimizer",
        "in_wrapper_code",
        "is_outside",
        "owner",
        "parent",
        "path",
        "route",
        "unwatched",
        "user",
    )  # fmt: skip

    def __init__(self, frame: FrameType, code: Code, parent: StackFrame | None, top: ModuleCall):
        self.frame = frame
        self.code = code
        self.parent = parent
        self.is_outside = False  # it called the code that runs the step
        self.depth: int = parent.depth + 1 if parent else 0
        self.path: int = hash((parent.site(), id(code))) if parent else 0
        # Like `path`, but only from the module's own call on, so other recordings have it too.
        self.route: int = (
            parent.relative_site() if parent and parent.code.name != "_call_impl" else 0
        )
        self.call: Call = parent.call if parent else top.call
        self.owner: ModuleCall = parent.owner if parent else top
        self.helpers: int = parent.helpers if parent else 0  # boxed since the module's call
        self.block: Block | None = parent.block if parent else None
        self.unwatched: bool = parent is not None and parent.unwatched
        # An optimizer's closure is the user's step again.
        self.in_optimizer: bool = parent is not None and parent.in_optimizer and code.is_library
        # Sharding and its kin, down to the next module or to the user's code.
        self.in_wrapper_code: bool = code.is_wrapper_code or (
            parent is not None and parent.in_wrapper_code and (code.is_library or code.is_decorator)
        )
        # The nearest caller outside torch. Not `self`: a cycle would keep the frame alive.
        self.user: StackFrame | None = parent.user_frame() if parent else None

    def site(self) -> int:
        return hash((self.path, self.code.position(self.frame)[0]))

    def relative_site(self) -> int:
        return hash((self.route, self.code.position(self.frame)[0]))

    def op_site(self, op: str, variant: int = 0) -> int:
        return hash((self.relative_site(), stable_hash(op), variant))

    def user_frame(self) -> StackFrame | None:
        return self.user if self.code.is_library else self

    def source(self) -> tuple[str, str]:
        """Return the user's `file:line`, bare and with the file's path inside its package."""
        place = self.user_frame() or self
        return place.code.position(place.frame)[1:]

    @property
    def is_watched(self) -> bool:
        return not (self.unwatched or self.in_optimizer)


class CallStack:
    """Mirrors the Python stack, so that each op pays only for the frames that are new."""

    def __init__(
        self, recording: Recording, ignored: tuple[type, ...], opens_compiled: bool
    ) -> None:
        self.module_calls: list[ModuleCall] = []
        self.grad_enabled = True  # as last seen outside any autograd Function
        self._nodes = recording.nodes
        self._top = ModuleCall(None, recording.root, None, None)
        self._ignored = (*ignored, torch.autograd.profiler.record_function)
        self._opens_compiled = opens_compiled
        self._codes: dict[int, Code] = {}
        self._places: list[StackFrame] = []
        self._live: dict[int, StackFrame] = {}
        self._top_depth = 0

    def start(self, frame: FrameType) -> None:
        """Take the frames that are already running as the top level."""
        frames = []
        current: FrameType | None = frame
        while current is not None:
            frames.append(current)
            current = current.f_back
        for each in reversed(frames):
            place = self._push(each)
            place.is_outside, place.route = each is not frame, 0
        self._top_depth = len(frames) - 1

    @property
    def top(self) -> StackFrame:
        """The frame that began the recording or, if that has returned, the nearest that is left."""
        return self._places[min(self._top_depth, len(self._places) - 1)]

    def locate(self, frame: FrameType) -> StackFrame:
        new = []
        current: FrameType | None = frame
        # The op's own frames say nothing, and would keep its arguments alive.
        while current is not None and current.f_code.co_filename in DISPATCH_FILES:
            current = current.f_back
        while current is not None and id(current) not in self._live:
            if current.f_code is not private.HOOK_RUNNER:  # it adds nothing to its caller
                new.append(current)
            current = current.f_back
        self.unwind(0 if current is None else self._live[id(current)].depth + 1)
        for each in reversed(new):
            place = self._push(each)
            if not place.unwatched:
                self._classify(place)
        return self._places[-1]

    def unwind(self, depth: int) -> None:
        """Let go of finished frames, which keep their tensors alive."""
        places = self._places
        while len(places) > depth:
            place = places.pop()
            self._live.pop(id(place.frame), None)
            owner = place.owner
            if owner.parent is not None and owner.caller is place.parent:
                owner.caller = None
                owner.parent.exits += owner.exits

    def _push(self, frame: FrameType) -> StackFrame:
        code = self._codes.get(id(frame.f_code))
        if code is None:
            code = self._codes[id(frame.f_code)] = Code(frame.f_code)
        place = StackFrame(frame, code, self._places[-1] if self._places else None, self._top)
        self._places.append(place)
        if not code.is_resumable:  # a generator may be resumed from elsewhere
            self._live[id(frame)] = place
        return place

    def _classify(self, place: StackFrame) -> None:
        code = place.code
        # Without a callback, dynamo's wrapper only switches compiling off.
        runs_compiled = code.may_run_compiled and local_variables(place.frame).get("callback")
        if code.code is _AUTOGRAD_BACKWARD or (runs_compiled and not self._opens_compiled):
            place.unwatched = True
            return
        receiver = code.receiver and local_variables(place.frame).get(code.receiver)
        if isinstance(receiver, nn.Module):
            if code.name in _SET_UP_METHODS:
                place.unwatched = True
                return
            module = wrappers.unwrapped(receiver)
            if module is not receiver:  # a wrapper's call is that of the module inside it
                if module is not place.owner.module or not place.owner.is_starting:
                    self._enter_module(place, module, receiver)
                    place.owner.is_starting = True
                return
            place.in_wrapper_code = code.is_wrapper_code
            # One of a module's own methods may call it anew, as in `self(batch)`.
            is_new_call = code.name == "_call_impl" and not place.owner.is_starting
            if is_new_call or receiver is not place.owner.module:
                self._enter_module(place, receiver, receiver)
                return
            place.owner.is_starting &= code.name in _CALL_WRAPPERS
        elif isinstance(receiver, BackwardCFunction):
            self._enter_function(place, function_name(receiver))
            return
        elif code.name == "forward" and code.receiver != "self" and private.in_autograd_function():
            # A Function that has setup_context takes no ctx.
            owner = getattr(code.code, "co_qualname", "").split(".")[-2:-1]
            self._enter_function(place, owner[0] if owner else "Function")
            return
        elif isinstance(receiver, torch.optim.Optimizer):
            place.in_optimizer = True
        elif isinstance(receiver, self._ignored):
            place.unwatched = True
        if code.is_named and code.name not in _ENTRY_METHODS and place.helpers < _MAX_HELPERS:
            place.helpers += 1
            self._open(place, Call(code.name))

    def _enter_module(self, place: StackFrame, module: nn.Module, outermost: nn.Module) -> None:
        name = place.code.name
        self._open(place, Call(name, through_forward=name in _ENTRY_METHODS))
        place.owner = ModuleCall(module, place.call, place.parent, place.owner, len(self._nodes))
        place.owner.entered_by = outermost
        place.helpers = place.route = 0
        place.owner.is_starting = name in _CALL_WRAPPERS
        self.module_calls.append(place.owner)

    def _enter_function(self, place: StackFrame, name: str) -> None:
        if not place.in_wrapper_code:
            self._open(place, Call(name, is_unit=True))
        if place.block is None:
            place.block = Block(name, *(place.parent or place).source(), self.grad_enabled)
            place.block.differentiable = place.in_wrapper_code and self.grad_enabled

    def _open(self, place: StackFrame, call: Call) -> None:
        call.site = hash((place.route, place.code.id))
        place.call.children.append(call)
        place.call = call


def function_name(grad_fn: object) -> str:
    """Name the op that an autograd node differentiates: `SliceBackward0` is `Slice`."""
    name = type(grad_fn).__name__
    return name.rpartition("Backward")[0] or name
