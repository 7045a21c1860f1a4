"""Puts back the random generators after a call."""

from __future__ import annotations

import contextlib
import inspect
import random
import sys
from typing import Iterator, Sequence

import torch
from torch import nn

from .state import own_objects
from .tensors import parameter_devices


@contextlib.contextmanager
def generators_kept(modules: Sequence[nn.Module]) -> Iterator[None]:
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
        for module in modules:
            for value in own_objects(module):
                if type(value) is torch.Generator:
                    restore.callback(value.set_state, value.get_state())
                elif isinstance(value, random.Random) and type(value) is not random.SystemRandom:
                    restore.callback(value.setstate, value.getstate())
                elif numpy is not None and isinstance(value, numpy.random.RandomState):
                    restore.callback(value.set_state, value.get_state(legacy=False))
                elif numpy is not None and isinstance(value, numpy.random.Generator):
                    restore.callback(
                        setattr, value.bit_generator, "state", value.bit_generator.state
                    )
        yield
