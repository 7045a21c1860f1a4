"""Tells a listener what any training loop does: a few calls in each step, and none for an op."""

from __future__ import annotations

import functools
import gc
import inspect
import sys
import threading
import weakref
from types import FrameType
from typing import Any, Callable, Iterable, Iterator, Protocol

import torch
from torch import Tensor, nn
from torch.nn.utils import clip_grad
from torch.optim import Optimizer

from ..._patching import SharedPatch, Undo
from ..scopes.code import local_variable
from . import compiled, private
from .compiled import never_compiled
from .hooks import hook_modules, silence_compile_warning
from .optimizers import GRAD_SCALER, hook_steps, scale_of

LOADER_ITERATOR: Any = torch.utils.data.dataloader._BaseDataLoaderIter
_iterators: weakref.WeakSet[Any] = weakref.WeakSet()
_clipping = SharedPatch()  # only `listen_to_training` patches, or compiled code might notice


class Listener(Protocol):
    """Each method is called after the event that it names, unless it says otherwise."""

    def optimizer_made(self, optimizer: Optimizer) -> None: ...

    def optimizer_restored(self, optimizer: Optimizer, state: object) -> None: ...

    def loader_started(self) -> None: ...

    def before_new_weight(self) -> None: ...

    def before_freeing(self) -> None: ...

    def loss_scaled(self, loss: object, scaled: object, scale: object) -> None: ...

    def before_backward(self, loss: object, caller: FrameType) -> None: ...

    def after_backward(self, caller: FrameType) -> None: ...

    def gradients_clipped(self, norm: object, limit: object, weights: Iterable[Tensor]) -> None: ...

    def optimizer_stepped(self, optimizer: Optimizer, is_in_backward: bool) -> None: ...

    def step_skipped(self, optimizer: Optimizer) -> None: ...

    def scaler_updated(self) -> None: ...


def listen_to_training(listener: Listener, undo: Undo) -> None:
    """Wrap those of torch's functions until `undo` closes. A wrapper then only calls torch."""
    listeners = undo.holding(listener)  # for the wrappers, which must not keep it alive
    running: set[int] = set()  # the threads that are in a backward pass

    def wrap_backward(owner: Any) -> None:
        original = owner.backward

        @functools.wraps(original)
        @never_compiled
        def backward(*args: Any, **kwargs: Any) -> Any:
            # One calls the other, and a reentrant checkpoint calls it again, maybe in a thread.
            to = None if private.is_compiling() or running else next(iter(listeners), None)
            if to is None:
                return original(*args, **kwargs)
            to.before_backward(args[0] if args else kwargs.get("tensors"), sys._getframe(1))
            try:
                running.add(threading.get_ident())
                result = original(*args, **kwargs)
            finally:
                running.discard(threading.get_ident())
            to.after_backward(sys._getframe(1))
            return result

        undo.stand_in(owner, "backward", backward)

    on_calls = functools.partial(notify_of_calls, undo=undo)

    def loader_started(args: tuple[Any, ...], _: None) -> None:
        _iterators.add(args[0])
        listener.loader_started()

    # Those that gave their state, which accelerate loads back. By id, since one may have no hash.
    moving: weakref.WeakValueDictionary[int, Optimizer] = weakref.WeakValueDictionary()

    def state_given(args: tuple[Any, ...], _: object) -> None:
        moving[id(args[0])] = args[0]

    def state_loaded(args: tuple[Any, ...], _: None) -> None:
        if moving.pop(id(args[0]), None) is None or args[0].state:
            listener.optimizer_restored(*args[:2])

    def wrap_clipping(name: str) -> None:
        original = getattr(clip_grad, name)
        limit_name = [*inspect.signature(original).parameters][1]

        @never_compiled
        def tell(weights: Any, limit: object, norm: object) -> None:
            for each in _clipping.users:
                each(name, limit)
            for to in listeners if norm is not None else ():
                to.gradients_clipped(norm, limit, weights)

        @functools.wraps(original)
        def clip(parameters: Any, *args: Any, **kwargs: Any) -> Any:
            if private.is_compiling():
                return original(parameters, *args, **kwargs)
            weights = [parameters] if isinstance(parameters, Tensor) else parameters
            if isinstance(parameters, Iterator):  # torch warns of a generator that is used up
                weights = list(parameters)
                parameters = (each for each in weights)
            norm = original(parameters, *args, **kwargs)
            tell(weights, args[0] if args else kwargs[limit_name], norm)
            return norm

        undo.stand_in(clip_grad, name, clip)
        undo.stand_in(nn.utils, name, clip)
        undo.stand_in_everywhere(original, clip)

    def scaled(args: tuple[Any, ...], result: object) -> None:
        listener.loss_scaled(args[-1], result, scale_of(args[0]))

    offered: list[Any] = []  # the optimizer that a scaler is to step, until any has stepped

    def stepped(optimizer: Optimizer) -> None:
        offered.clear()
        listener.optimizer_stepped(optimizer, bool(running))

    def scaler_stepped(*_: object) -> None:
        if offered:
            optimizer, offered[:] = offered[0], []
            listener.step_skipped(optimizer)

    scalers: weakref.WeakSet[type] = weakref.WeakSet()

    def wrap_scaler(kind: type) -> None:
        """A subclass may replace the methods, and call none of its base's."""
        for each in kind.__mro__:
            if issubclass(each, GRAD_SCALER) and each not in scalers:
                scalers.add(each)
                if "scale" in vars(each):
                    on_calls(each, "scale", scaled)
                if "step" in vars(each):
                    on_calls(each, "step", lambda args, _: offered.append(args[1]), is_before=True)
                    on_calls(each, "step", scaler_stepped)
                if "update" in vars(each):
                    on_calls(each, "update", lambda *_: listener.scaler_updated())
        for each in type.__subclasses__(kind):
            wrap_scaler(each)

    wrap_backward(Tensor)
    wrap_backward(torch.autograd)
    # TorchScript, where torch still has it, knows the function by its identity.
    if get_table := getattr(sys.modules.get("torch.jit._builtins"), "_get_builtin_table", None):
        undo.add(get_table().pop, id(torch.autograd.backward), None)
        get_table()[id(torch.autograd.backward)] = "aten::backward"
    for name in ("__init__", "__setstate__"):  # one that is unpickled or copied gets only that
        on_calls(Optimizer, name, lambda args, _: listener.optimizer_made(args[0]))
    on_calls(Optimizer, "state_dict", state_given)
    on_calls(Optimizer, "load_state_dict", state_loaded)
    on_calls(LOADER_ITERATOR, "__init__", loader_started)
    on_calls(
        nn.Module, "register_parameter", lambda *_: listener.before_new_weight(), is_before=True
    )
    on_calls(gc, "collect", lambda *_: listener.before_freeing(), is_before=True)
    on_calls(torch.cuda, "empty_cache", lambda *_: listener.before_freeing(), is_before=True)
    on_calls(GRAD_SCALER, "__init__", lambda args, _: wrap_scaler(type(args[0])))
    wrap_scaler(GRAD_SCALER)
    wrap_clipping("clip_grad_norm_")
    wrap_clipping("clip_grad_value_")
    hook_steps(stepped, undo, is_last=True)


def hook_clipping(listener: Callable[[str, object], None], undo: Undo) -> None:
    """Pass on the name and the limit of each clip that `listen_to_training` hears of."""
    _clipping.use(listener, undo)


def notify_of_calls(
    owner: Any, name: str, notify: Callable[..., None], undo: Undo, is_before: bool = False
) -> None:
    """Pass the arguments, in their order, and the result of each call to `notify`, until `undo`."""
    original, notified = getattr(owner, name), undo.holding(notify)
    code = getattr(inspect.unwrap(original), "__code__", None)
    names = code.co_varnames[: code.co_argcount] if code else ()

    @never_compiled
    def tell(args: tuple[Any, ...], kwargs: dict[str, Any], result: Any) -> None:
        for each in notified:
            each((*args, *(kwargs[x] for x in names[len(args) :] if x in kwargs)), result)

    @functools.wraps(original)
    def wrapper(*args: Any, **kwargs: Any) -> Any:  # a script may compile it, as the original
        if is_before and not private.is_compiling():
            tell(args, kwargs, None)
        result = original(*args, **kwargs)
        if not (is_before or private.is_compiling()):
            tell(args, kwargs, result)
        return result

    undo.stand_in(owner, name, wrapper)


def batch_sizes() -> set[int]:
    """Return the batch size of each DataLoader that is being iterated."""
    samplers = (getattr(each, "_index_sampler", None) for each in _iterators)
    return {getattr(each, "batch_size", 0) for each in samplers}


def batches_drawn(iterator: Any) -> int:
    return int(getattr(iterator, "_num_yielded", 0))


def sampler_of(iterator: Any) -> object:
    """Return what a DataLoader's iterators share, or None if that chooses no examples."""
    is_stream = isinstance(getattr(iterator, "_dataset", None), torch.utils.data.IterableDataset)
    sampler = getattr(iterator, "_index_sampler", None)
    return sampler if isinstance(sampler, torch.utils.data.Sampler) and not is_stream else None


class CallHook:
    """While it is on, calls a listener before each module and each compiled call of this thread.

    The listener gets the module or, for compiled code, None; the arguments; and torch's frame.
    """

    def __init__(self, listener: Callable[[nn.Module | None, Any, FrameType], None]) -> None:
        self._listener = listener
        self._thread = threading.get_ident()
        self.is_on = False
        self.on_export: Callable[[], object] = bool  # it then switches itself off
        self._undo, self._hooks = Undo(), Undo()
        self._compiled: FrameType | None = None  # dynamo must not see the hook meanwhile

    @property
    def is_at_home(self) -> bool:
        return threading.get_ident() == self._thread

    @property
    def is_in_compiled_code(self) -> bool:
        return self._compiled is not None

    def after_call_of(self, module: nn.Module, listener: Callable[[], None]) -> None:
        """Call the listener once, when the running call of this module has returned."""
        awaited, undo = id(module), Undo()

        def after(called: nn.Module, *_: Any) -> None:
            if not private.is_compiling() and id(called) == awaited:
                undo.close()
                listener()

        self._hooks.add(undo.close)
        hook_modules(None, after, undo)

    def switch(self, is_on: bool) -> None:
        if is_on == self.is_on:
            return None
        self.is_on, self._compiled = is_on, None
        if not is_on:
            return self._undo.close()
        silence_compile_warning(self._undo)
        compiled.listen(self, self._undo)
        self._undo.add(self._hooks.close)
        return hook_modules(self._before_module, None, self._hooks)

    def compiled_code_starts(self, frame: FrameType) -> None:
        if self._compiled is None and self.is_at_home:
            arguments = local_variable(frame, "args"), local_variable(frame, "kwargs")
            self._listener(None, arguments, frame)
            if self.is_on:
                self._compiled = frame
                self._hooks.close()

    def export_starts(self) -> None:
        if self._compiled is None and self.is_at_home:
            self.on_export()
            self.switch(False)

    def compiled_code_ends(self, frame: FrameType) -> None:
        if self._compiled is frame:
            self._compiled = None
            hook_modules(self._before_module, None, self._hooks)

    def _before_module(self, module: nn.Module, args: tuple[Any, ...]) -> None:
        if not private.is_compiling() and self.is_at_home:
            self._listener(module, args, sys._getframe(1))
