"""Tells a recording when compiled code starts and ends, so that it can detach meanwhile.

Dynamo guards on the stack of modes and on the global module hooks. With ours in place it would
compile again, and perhaps other code. Each compiled callable switches dynamo on and off through one
function of `eval_frame`, so that is where we listen: a wrapper on a module would be copied with it,
and would miss compiled functions.
"""

from __future__ import annotations

import sys
from types import CodeType, FrameType
from typing import Any, Callable, Protocol, TypeVar

from ..._patching import SharedPatch, Undo, wrap
from . import private

_Function = TypeVar("_Function", bound=Callable[..., Any])
_EVAL_FRAME = "torch._dynamo.eval_frame"
_OPERATORS = ("torch._higher_order_ops.", "torch.nn.attention.")


class Listener(Protocol):
    """What a recording does around compiled code. `frame` is that of dynamo's wrapper."""

    def compiled_code_starts(self, frame: FrameType) -> None: ...

    def compiled_code_ends(self, frame: FrameType) -> None: ...


_patch = SharedPatch()  # it waits for `look_for_dynamo`
_running: set[int] = set()  # the ids of the wrappers' frames
_never_compiled: list[CodeType] = []


def never_compiled(hook: _Function) -> _Function:
    """Keep dynamo off a hook on autograd's graph, for when compiled code calls `backward`."""
    _never_compiled.append(hook.__code__)
    return hook


def listen(listener: Listener, undo: Undo) -> None:
    """Call the listener around each compiled call, until `undo` closes."""
    _patch.use(listener, undo)
    look_for_dynamo()


def look_for_dynamo() -> None:
    """Patch dynamo if somebody has imported it by now. Importing it here would take seconds."""
    if hasattr(sys.modules.get(_EVAL_FRAME), "skip_code") and _patch.undo.is_empty:
        with _patch.lock:
            if _patch.users and _patch.undo.is_empty:
                _patch_dynamo(sys.modules[_EVAL_FRAME])


def _patch_dynamo(eval_frame: Any) -> None:
    name = next(n for n in ("_maybe_set_eval_frame", "set_eval_frame") if hasattr(eval_frame, n))
    original = getattr(eval_frame, name)

    def switch(callback: Any) -> Any:
        prior = original(None)  # or dynamo would compile the listeners
        frame = sys._getframe(1)
        try:
            if id(frame) in _running:
                _running.remove(id(frame))
                for listener in _patch.users:
                    listener.compiled_code_ends(frame)
            elif callback is not None and is_wrapper(frame.f_code):
                if is_switched_off():
                    callback = None  # old torch would still run what it has compiled before
                else:
                    _running.add(id(frame))
                    for listener in _patch.users[::-1]:
                        listener.compiled_code_starts(frame)
        finally:
            original(callback)
        return prior

    eval_frame.skip_code(switch.__code__)
    if hasattr(eval_frame, "FrameAction"):  # older torch cannot skip what a function calls
        skip = eval_frame.FrameAction.SKIP
        for code in _never_compiled:
            eval_frame.set_code_exec_strategy(code, eval_frame.FrameExecStrategy(skip, skip))
    _patch.undo.add(_running.clear)
    _patch.undo.replace(eval_frame, name, switch)
    if hasattr(converter := sys.modules.get("torch._dynamo.convert_frame"), "get_traced_fn"):
        wrap(converter, "get_traced_fn", _before_export, _patch.undo)


def _before_export(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """A strict export traces without the switch, and fails if modules have any global hook."""
    for listener in _patch.users:
        getattr(listener, "export_starts", bool)()
    return original(*args, **kwargs)


def compiles_backward() -> bool:
    """Tell whether compiled autograd is on, which would trace every hook on autograd's graph."""
    module = sys.modules.get("torch._dynamo.compiled_autograd")
    return bool(getattr(module, "compiled_autograd_enabled", False))


def run_eagerly(undo: Undo) -> None:
    """Have compiled code run as plain Python until `undo` closes."""
    dynamo: Any = sys.modules.get("torch._dynamo")
    if dynamo is None:
        return
    if hasattr(dynamo.eval_frame, "_set_stance"):
        undo.add(dynamo.eval_frame._set_stance, dynamo.eval_frame._stance)
        dynamo.set_stance("force_eager")
    elif hasattr(dynamo.config, "disable"):
        undo.replace(dynamo.config, "disable", True)


def is_switched_off() -> bool:
    """Tell whether compiled code runs as plain Python, as it does after `run_eagerly`."""
    stance = getattr(sys.modules.get(_EVAL_FRAME), "_stance", None)
    config = sys.modules.get("torch._dynamo.config")
    return stance.stance == "force_eager" if stance else bool(getattr(config, "disable", False))


def is_wrapper(code: CodeType) -> bool:
    """Tell whether this is the code in which dynamo wraps a callable."""
    file = getattr(sys.modules.get(_EVAL_FRAME), "__file__", None)
    return code.co_filename == file and "callback" in code.co_freevars


def is_running() -> bool:
    """Tell whether a compiled callable has called this code, as at a graph break."""
    frame: FrameType | None = sys._getframe(1) if _EVAL_FRAME in sys.modules else None
    while frame is not None and not (frame.f_code.co_freevars and is_wrapper(frame.f_code)):
        frame = frame.f_back
    return frame is not None


def describe(frame: FrameType, function: Any) -> tuple[Any, str, bool]:
    """Return a wrapper's function, its name, and whether it is one of torch's own."""
    if not str(getattr(function, "__module__", "")).startswith("torch."):
        return function, str(getattr(function, "__name__", type(function).__name__)), False
    # torch.cond and flex_attention compile a private helper; the user called the outermost.
    name, caller = function.__name__, frame.f_back
    while caller is not None and str(caller.f_globals.get("__name__")).startswith(_OPERATORS):
        name, caller = caller.f_code.co_name, caller.f_back
    return function, name, True


def is_call_in_place(frame: FrameType) -> bool:
    """Tell whether this frame calls a module after `Module.compile()`, which runs no hook first."""
    return frame.f_code is private.CALL_WRAPPER


def on_return(frame: FrameType, use: Callable[[Any], object]) -> None:
    """Call `use` with the result of a frame that is about to return, unless a profiler is on."""
    if sys.getprofile() is not None:
        return  # autograd's edges will have to do

    def catch(current: FrameType, event: str, value: Any) -> None:
        if current is frame and event == "return":
            sys.setprofile(None)
            use(value)

    sys.setprofile(catch)


def is_ahead_of_time(grad_fn: object) -> bool:
    """Tell whether this is a compiled backward pass, which lists every weight that was read."""
    return type(grad_fn).__name__ == "CompiledFunctionBackward"
