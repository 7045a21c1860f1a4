"""The one way to call a user's model: under recording, with all that it changes restored."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import inspect
import pickle
import random
import sys
from typing import Any, Callable, Collection, Iterable, Iterator, NamedTuple, Sequence

import torch
from torch import Tensor, nn

from .._capture.binding import BoundCall
from .._capture.ops import PendingOp
from .._capture.probe import Context, Probe
from .._capture.settings import Settings
from .._capture.tensors import parameter_devices
from .._data.recording import Recording
from .._session import Session
from .state import ModelState

_torch: Any = torch  # these functions have no types in older releases


@contextlib.contextmanager
def sandbox(
    model: nn.Module, others: Collection[Any] = ()
) -> Iterator[tuple[Settings, list[Generator]]]:
    """Restore the model, the `others`, the generators and autocast's cache when the block ends.

    Yields the settings for `record_call`, with which a weight is copied just before it is written,
    and the random generators.
    """
    modules = list(model.modules())
    state = ModelState(modules, others)
    generators = [*_generators(modules, state.objects)]
    faults: list[Exception] = []

    def noting_faults(hook: Callable[..., None], *args: Any) -> None:
        try:
            hook(*args)
        except Exception as fault:
            faults.append(fault)
            raise

    with contextlib.ExitStack() as undo:
        undo.callback(torch.set_grad_enabled, torch.is_grad_enabled())
        for each in generators:
            undo.callback(each.set_state, each.get_state())
        settings = Settings(
            is_training=False,
            extra_probes=(*_keep_autocast_cache(undo), state.probe),
            before_write=functools.partial(noting_faults, state.before_write),
            before_backward=functools.partial(noting_faults, state.before_backward),
        )
        try:
            yield settings, generators
        finally:
            state.restore()
            if faults:  # the hooks run inside the model, which may catch this or be blamed for it
                raise faults[0] from None


def record_call(
    model: nn.Module,
    call: BoundCall,
    settings: Settings,
    *,
    on_error: Callable[[Session, BaseException], None],
    on_result: Callable[[Any], None] = lambda result: None,
) -> Recording:
    """Record a call of the model or of a submodule. If it raises, `on_error` stops the session."""
    session = Session(model, dataclasses.replace(settings, inputs=call.named_inputs))
    try:
        session.start(sys._getframe())
        try:
            on_result(call())
        except BaseException as error:
            on_error(session, error)
            raise
        return session.stop_recording()
    finally:
        session.close()


class Generator(NamedTuple):
    """A source of random numbers, whichever library's it is."""

    get_state: Callable[[], Any]
    set_state: Callable[[Any], object]
    draw: Callable[[], object]

    def fingerprint(self) -> bytes:
        """Return a value that changes whenever a number is drawn."""
        state = self.get_state()
        return pickle.dumps(state.tolist() if isinstance(state, Tensor) else state)


def _generators(modules: Sequence[nn.Module], held: Iterable[Any]) -> Iterator[Generator]:
    """Yield the global generators, those of the model's devices, and any among `held`."""
    devices = parameter_devices(modules)
    if _torch.cuda.is_initialized():
        devices.add(torch.device("cuda", torch.cuda.current_device()))
    for device in devices:
        if hasattr(backend := getattr(torch, device.type, None), "get_rng_state"):
            yield _device_generator(backend, device)
    numpy = sys.modules.get("numpy")
    for each in (torch.default_generator, random, numpy and numpy.random, *held):
        yield from _as_generator(each, numpy)


def _device_generator(backend: Any, device: torch.device) -> Generator:
    # Before torch 2.4, MPS's calls take no device.
    where = (device,) if inspect.signature(backend.get_rng_state).parameters else ()
    return Generator(
        lambda: backend.get_rng_state(*where),
        lambda state: backend.set_rng_state(state, *where),
        lambda: torch.rand(1, device=device),
    )


def _as_generator(item: Any, numpy: Any) -> Iterator[Generator]:
    """Yield the item if it is a generator, or a module that stands for its global one."""
    kind = type(item)  # isinstance would wake a lazy proxy
    if kind is torch.Generator:
        draw = functools.partial(torch.rand, 1, generator=item, device=item.device)
        yield Generator(item.get_state, item.set_state, draw)
    elif item is random or (issubclass(kind, random.Random) and kind is not random.SystemRandom):
        yield Generator(item.getstate, item.setstate, item.random)
    elif numpy and (item is numpy.random or issubclass(kind, numpy.random.RandomState)):
        yield Generator(lambda: item.get_state(legacy=False), item.set_state, item.random)
    elif numpy and issubclass(kind, numpy.random.Generator):
        bits = item.bit_generator
        yield Generator(lambda: bits.state, functools.partial(setattr, bits, "state"), item.random)


def _keep_autocast_cache(undo: contextlib.ExitStack) -> list[Callable[[Context], Probe]]:
    """Switch the cache of the caller's `autocast` block off. Return the probes that this needs.

    The cache holds each weight's cast until the outermost block ends. The caller would reuse a cast
    that was made without gradients, or from values that have been restored since.
    """
    # torch gives the number of open blocks only as it changes that number.
    if not (_torch.autocast_increment_nesting() and _torch.autocast_decrement_nesting()):
        return []
    undo.callback(_torch.set_autocast_cache_enabled, _torch.is_autocast_cache_enabled())
    # Merely clearing it would change the order in which the caller's gradients are summed.
    _torch.set_autocast_cache_enabled(False)
    return [functools.partial(_ClearsCache, undo)]


class _ClearsCache(Probe):
    """Empties autocast's cache afterwards if a block inside the model switched it on again."""

    def __init__(self, undo: contextlib.ExitStack, context: Context) -> None:
        super().__init__(context)
        self._undo: contextlib.ExitStack | None = undo

    def before_op(self, started: PendingOp) -> None:
        if self._undo is not None and _torch.is_autocast_cache_enabled():
            self._undo.callback(_torch.clear_autocast_cache)
            self._undo = None
