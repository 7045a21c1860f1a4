"""Which module, function and line an op belongs to, read from the Python stack.

Hooks would miss a module entered by `.forward()` or another method, and a stack kept
by hooks is unbalanced by any caught exception.
"""

from __future__ import annotations

import inspect
from dataclasses import dataclass
from types import FrameType

import torch
from torch import nn
from torch.autograd.function import BackwardCFunction

from ..._data.graph import SLOTS
from ..._data.observations import UserLine
from ..._data.recording import Block, Call, Recording
from ..compat import compiled, private, wrappers
from ..compat.private import CALL_IMPL, CALL_WRAPPER, HOOK_RUNNER
from .code import CALL_WRAPPERS, DISPATCH_FILES, ENTRY_METHODS, Code, local_variable, stable_hash
from .construction import built_at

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
    # The ops that handed values to Python or numpy, each with its frame's site.
    exits: dict[int, int] | None = None
    used_exits: dict[int, int] | None = None  # by site, the latest that came back

    def add_exits(self, exits: dict[int, int]) -> None:
        self.exits = self.exits or {}
        self.exits.update(exits)


class StackFrame:
    """A live Python frame, with what it inherits from its callers. An op's is called its place."""

    __slots__ = (
        "block", "call", "code", "depth", "frame", "helpers", "in_optimizer", "in_wrapper_code",
        "is_ignored", "is_outside", "is_watched", "loop_line", "owner", "parent", "path",
        "path_in_module", "user", "user_line",
    )  # fmt: skip

    def __init__(self, frame: FrameType, code: Code, parent: StackFrame | None, top: ModuleCall):
        self.frame, self.code, self.parent = frame, code, parent
        self.is_outside = False  # it called the code that runs the step
        self.call: Call  # where its ops go
        self.owner: ModuleCall  # the innermost call of a module
        self.block: Block | None
        self.user: StackFrame | None  # the nearest caller that is no library code
        self.user_line: UserLine | None = None  # stays None in the user's own code
        # Set where a library runs the loop: the user's line that began it, or "" if none did.
        self.loop_line: str | None = None
        self.depth: int
        self.helpers: int  # the functions that got a call of their own since the module's
        self.path: int  # a hash of the calls that led here
        self.path_in_module: int  # of those since the module's call: other recordings have it too
        self.is_ignored: bool
        self.in_optimizer: bool
        self.is_watched = True  # neither of those two
        self.in_wrapper_code: bool = code.is_wrapper_code
        if parent is None:
            self.call, self.owner, self.block, self.user = top.call, top, None, None
            self.depth = self.helpers = self.path = self.path_in_module = 0
            self.is_ignored = self.in_optimizer = False
            return
        self.call, self.owner, self.block = parent.call, parent.owner, parent.block
        self.depth, self.helpers = parent.depth + 1, parent.helpers
        caller = parent.code
        if caller.is_library:  # all of such a function counts as one expression
            self.user, called_at = parent.user, caller.id
        else:
            self.user, (called_at, _, location) = parent, caller.position(parent.frame)
        if not code.is_own:
            self.user_line = UserLine(location) if caller.is_own else parent.user_line
            self.loop_line = parent.loop_line
        self.path = hash((parent.path, called_at, id(code)))
        is_forward = caller.name == "_call_impl"
        self.path_in_module = 0 if is_forward else hash((parent.path_in_module, called_at))
        self.is_ignored = parent.is_ignored
        # An optimizer's closure is the user's step again.
        self.in_optimizer = parent.in_optimizer and code.is_library
        # A wrapper's work reaches down to the next module, or to the user's code.
        if parent.in_wrapper_code and (code.is_library or code.is_decorator):
            self.in_wrapper_code = True

    def site(self) -> int:
        """Return a hash of the present expression and all the calls that led to it."""
        return hash((self.path, self.code.position(self.frame)[0]))

    def op_position(self, op: str, variant: int = 0) -> tuple[int, str, str]:
        """Return the `site`, `source` and `location` for the node of an op that runs here."""
        if self.code.is_library and self.user is not None:
            expression = self.code.id
            _, source, location = self.user.code.position(self.user.frame)
        else:
            expression, source, location = self.code.position(self.frame)
        return hash((self.path_in_module, expression, stable_hash(op), variant)), source, location

    def user_frame(self) -> StackFrame | None:
        """Return this frame, or if it runs library code, the nearest caller that does not."""
        return self.user if self.code.is_library else self

    def source(self) -> tuple[str, str]:
        """Return the user's `file:line`, bare and with the file's path inside its package."""
        return self.op_position("")[1:]


class CallStack:
    """Mirrors the Python stack, so that each op pays only for the frames that are new."""

    def __init__(self, recording: Recording, ignored: tuple[type, ...], is_our_call: bool) -> None:
        self.module_calls: list[ModuleCall] = []
        self.grad_enabled = True  # as last seen outside any autograd Function
        self._nodes = recording.nodes
        self._top = ModuleCall(None, recording.root, None, None)
        self._ignored = (*ignored, torch.autograd.profiler.record_function)
        self._is_our_call = is_our_call
        self._opens_compiled = is_our_call or compiled.is_switched_off()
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
            place.is_outside, place.path_in_module = each is not frame, 0
            if not place.code.is_own:
                _leave_loop_to_library(place)
                if self._is_our_call:  # so no line of the user's made it
                    place.user_line = None
        self._top_depth = len(frames) - 1

    @property
    def top(self) -> StackFrame:
        """The frame that began the recording or, if that has returned, the nearest that is left."""
        return self._places[min(self._top_depth, len(self._places) - 1)]

    @property
    def latest(self) -> StackFrame | None:
        """The innermost frame that was last located. It may have returned since."""
        return self._places[-1] if self._places else None

    def locate(self, frame: FrameType) -> StackFrame:
        """Bring the mirror up to date with the stack above this frame, and return its top."""
        live, places = self._live, self._places
        current: FrameType | None = frame
        # The op's own frames say nothing, and would keep its arguments alive.
        while current is not None and current.f_code.co_filename in DISPATCH_FILES:
            current = current.f_back
        new: list[FrameType] = []
        callee, depth = None, 0
        while current is not None:
            if (known := live.get(id(current))) is not None:
                depth = known.depth + 1
                break
            code = current.f_code  # two of the three frames of a module's call add nothing
            if not (code is HOOK_RUNNER or (code is CALL_WRAPPER and callee is CALL_IMPL)):
                new.append(current)
                callee = code
            current = current.f_back
        if depth < len(places):
            self.unwind(depth)
        while new:
            place = self._push(new.pop())
            if not place.is_ignored:
                self._classify(place)
            place.is_watched = not (place.is_ignored or place.in_optimizer)
        return places[-1]

    def unwind(self, depth: int) -> None:
        """Let go of finished frames, which keep their tensors alive."""
        places = self._places
        while len(places) > depth:
            place = places.pop()
            self._live.pop(id(place.frame), None)
            owner = place.owner
            if owner.parent is not None and owner.caller is place.parent:
                owner.caller = None
                if owner.exits:
                    owner.parent.add_exits(owner.exits)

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
        """Decide whether a new frame enters a module, a Function or a helper, or is ignored."""
        code = place.code
        # Without a callback, dynamo's wrapper only switches compiling off.
        runs_compiled = code.may_run_compiled and local_variable(place.frame, "callback")
        if code.code is _AUTOGRAD_BACKWARD or (runs_compiled and not self._opens_compiled):
            place.is_ignored = True
            return
        receiver = code.receiver and local_variable(place.frame, code.receiver)
        if isinstance(receiver, nn.Module):
            if code.name in _SET_UP_METHODS:
                place.is_ignored = True
                return
            module = receiver if receiver is place.owner.module else wrappers.unwrapped(receiver)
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
            place.owner.is_starting &= code.name in CALL_WRAPPERS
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
        elif place.in_optimizer and callable(receiver) and _is_closure(receiver, place):
            place.in_optimizer = False
        elif isinstance(receiver, self._ignored):
            place.is_ignored = True
        if code.is_helper and place.helpers < _MAX_HELPERS:
            place.helpers += 1
            self._open(place, code.name)

    def _enter_module(self, place: StackFrame, module: nn.Module, outermost: nn.Module) -> None:
        name = place.code.name
        call = self._open(place, name)
        call.through_forward = name in ENTRY_METHODS
        owner = ModuleCall(module, call, place.parent, place.owner, len(self._nodes), outermost)
        owner.is_starting = name in CALL_WRAPPERS
        place.owner, place.helpers, place.path_in_module = owner, 0, 0
        self.module_calls.append(owner)
        if not call.through_forward:
            if owner.parent is self._top and not place.code.is_own:
                _leave_loop_to_library(place)  # by a method such as `fit`
        # A module that the loop itself built goes by the one around it.
        elif place.loop_line is not None and (at := built_at(module)) not in ("", place.loop_line):
            place.user_line = UserLine(at, has_built=True)

    def _enter_function(self, place: StackFrame, name: str) -> None:
        if not place.in_wrapper_code:
            self._open(place, name).is_unit = True
        if place.block is None:
            caller = place.parent or place
            place.block = Block(name, *caller.source(), self.grad_enabled)
            place.block.user_line = caller.user_line
            place.block.differentiable = place.in_wrapper_code and self.grad_enabled

    def _open(self, place: StackFrame, name: str) -> Call:
        """Begin a call in the recording, into which the ops of this frame go."""
        call = Call(name, hash((place.path_in_module, place.code.id)), [])
        place.call.children.append(call)
        place.call = call
        return call


def _leave_loop_to_library(place: StackFrame) -> None:
    """Note that the user's line around this frame runs the loop, and so points at no layer."""
    if place.loop_line is None:
        place.loop_line = place.user_line.location if place.user_line else ""


def _is_closure(callee: object, place: StackFrame) -> bool:
    """Tell whether a running optimizer was given this object as its closure.

    Lightning's is library code, yet it divides and scales the loss, and starts the backward pass.
    """
    caller = place.parent
    while caller is not None and caller.in_optimizer:
        if local_variable(caller.frame, "closure") is callee:
            return True
        caller = caller.parent
    return False


def function_name(grad_fn: object) -> str:
    """Name the op that an autograd node differentiates: `SliceBackward0` is `Slice`."""
    name = type(grad_fn).__name__
    return name.rpartition("Backward")[0] or name
