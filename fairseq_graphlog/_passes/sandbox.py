"""The one way to call a user's model: under recording, with all that it changes restored."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import inspect
import pickle
import random
import sys
from typing import Any, Callable, Collection, Iterable, Iterator, Sequence

import torch
from torch import nn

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
def sandbox(model: nn.Module, others: Collection[Any] = ()) -> Iterator[Settings]:
    """Restore the model, the `others`, the generators and autocast's cache when the block ends.

    Yields the settings for `record_call`, with which a weight is copied just before it is written.
    """
    modules = list(model.modules())
    state = ModelState(modules, others)
    faults: list[Exception] = []

    def noting_faults(hook: Callable[..., None], *args: Any) -> None:
        try:
            hook(*args)
        except Exception as fault:
            faults.append(fault)
            raise

    with generators_kept(modules, state.objects), autocast_cache_kept() as probes:
        try:
            yield Settings(
                is_real_step=False,
                extra_probes=(*probes, state.probe),
                before_write=functools.partial(noting_faults, state.before_write),
                before_backward=functools.partial(noting_faults, state.before_backward),
            )
        finally:
            state.restore()
            if faults:  # the hooks run inside the model, which may catch this or be blamed for it
                raise faults[0] from None


def record_call(
    model: nn.Module,
    call: BoundCall,
    settings: Settings,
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


@contextlib.contextmanager
def generators_kept(modules: Sequence[nn.Module], held: Iterable[Any]) -> Iterator[None]:
    """On exit, restore the grad mode, the global generators, and any generator among `held`."""
    numpy = sys.modules.get("numpy")
    devices = parameter_devices(modules)
    if torch.cuda.is_initialized():  # type: ignore[no-untyped-call]
        devices.add(torch.device("cuda", torch.cuda.current_device()))
    with contextlib.ExitStack() as restore:
        restore.callback(random.setstate, random.getstate())
        restore.callback(torch.set_rng_state, torch.get_rng_state())
        restore.callback(torch.set_grad_enabled, torch.is_grad_enabled())
        if numpy is not None:
            restore.callback(numpy.random.set_state, numpy.random.get_state())
        for device in devices:
            backend = getattr(torch, device.type, None)
            if backend is not None and hasattr(backend, "get_rng_state"):
                # Before torch 2.4, MPS's calls take no device.
                where = (device,) if inspect.signature(backend.get_rng_state).parameters else ()
                restore.callback(backend.set_rng_state, backend.get_rng_state(*where), *where)
        for value in held:
            kind = type(value)
            if kind is torch.Generator:
                restore.callback(value.set_state, value.get_state())
            elif issubclass(kind, random.Random) and kind is not random.SystemRandom:
                restore.callback(value.setstate, value.getstate())
            elif numpy is not None and issubclass(kind, numpy.random.RandomState):
                restore.callback(value.set_state, value.get_state(legacy=False))
            elif numpy is not None and issubclass(kind, numpy.random.Generator):
                restore.callback(setattr, value.bit_generator, "state", value.bit_generator.state)
        yield


def generator_states(modules: Sequence[nn.Module]) -> list[Any]:
    """Return values that change when the CPU's, a GPU's, Python's or numpy's generator is used."""
    gpus = sorted((x for x in parameter_devices(modules) if x.type == "cuda"), key=str)
    states = [torch.get_rng_state(), *map(torch.cuda.get_rng_state, gpus)]
    numpy = sys.modules.get("numpy")
    of_numpy = numpy and pickle.dumps(numpy.random.get_state())
    return [random.getstate(), of_numpy, *(each.tolist() for each in states)]


def advance_generators(modules: Sequence[nn.Module]) -> None:
    """Draw from the global generators and the modules' own, so that other numbers follow."""
    random.random()
    if (numpy := sys.modules.get("numpy")) is not None:
        numpy.random.random()
    for device in {torch.device("cpu"), *parameter_devices(modules)}:
        torch.rand(1, device=device)
    for module in modules:
        for value in vars(module).values():
            if type(value) is torch.Generator:
                torch.rand(1, generator=value, device=value.device)


class _ClearsCache(Probe):
    """Empties the cache afterwards if a block inside the model switched it on again."""

    def __init__(self, context: Context, undo: contextlib.ExitStack) -> None:
        super().__init__(context)
        self._undo: contextlib.ExitStack | None = undo

    def before_op(self, started: PendingOp) -> None:
        if self._undo is not None and _torch.is_autocast_cache_enabled():
            self._undo.callback(_torch.clear_autocast_cache)
            self._undo = None


@contextlib.contextmanager
def autocast_cache_kept() -> Iterator[tuple[Callable[[Context], Probe], ...]]:
    """Switch the cache off for the block. Yields the probes with which to record the call."""
    _torch.autocast_increment_nesting()
    if not _torch.autocast_decrement_nesting():  # the caller is in no autocast block
        yield ()
        return
    with contextlib.ExitStack() as undo:
        undo.callback(_torch.set_autocast_cache_enabled, _torch.is_autocast_cache_enabled())
        # Merely clearing it would change the order in which the caller's gradients are summed.
        _torch.set_autocast_cache_enabled(False)
        yield (lambda context: _ClearsCache(context, undo),)
