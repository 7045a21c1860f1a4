"""Saves, restores and advances the random generators."""

from __future__ import annotations

import contextlib
import inspect
import pickle
import random
import sys
from typing import Any, Iterable, Iterator, Sequence

import torch
from torch import nn

from ..._capture.tensors import parameter_devices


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
