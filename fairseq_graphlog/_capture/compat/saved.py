"""Looks at what autograd saved, without unpacking anything that a hook has packed."""

from __future__ import annotations

import contextlib
import inspect
import itertools
import weakref
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction
from torch.utils import _python_dispatch, checkpoint

from .private import cached_by_class

CHECKPOINT = inspect.unwrap(checkpoint.checkpoint).__code__

_autograd: Any = torch._C._autograd
_dispatch: Any = _python_dispatch
_RAW = "_raw_saved_"
_SHOWS_PACKED_DATA = hasattr(_autograd.SavedTensor, "data")
_PACKED = object()


def may_unpack() -> bool:
    """Tell whether what autograd saves just now can be read later without running a hook."""
    return _SHOWS_PACKED_DATA or not _hooks_are_packing()


def saved_by(function: Any, may_unpack: bool) -> list[Any]:
    """Return a function's saved tensors. One that a hook packed is whatever the hook made of it.

    Older torch shows them only unpacked. `may_unpack` is what that call gave as they were saved.
    """
    found = []
    for name in _raw_names(type(function)):
        try:
            raw = getattr(function, name)
            if raw is None:
                continue
            if _SHOWS_PACKED_DATA:
                found += [each.data for each in raw] if isinstance(raw, tuple) else [raw.data]
            elif not may_unpack:
                found += [_PACKED] if raw else []
            else:
                is_custom = isinstance(function, BackwardCFunction)
                value = getattr(function, "saved_tensors" if is_custom else name[len("_raw") :])
                found += value if isinstance(value, tuple) else [value]
        except RuntimeError:  # a backward pass has freed them
            continue
    return [each for each in found if each is not None]


class CheckpointCaches:
    """The results that selective checkpoints put aside for the backward pass, past autograd."""

    def __init__(self) -> None:
        # For each checkpoint and each of its lists, how far that has been read.
        self._read: weakref.WeakKeyDictionary[Any, dict[Any, int]] = weakref.WeakKeyDictionary()

    def new_tensors(self) -> list[Tensor]:
        found = []
        for mode in _dispatch._get_current_dispatch_mode_stack():
            if type(mode).__name__ == "_CachingTorchDispatchMode":
                read = self._read.setdefault(mode, {})
                for key, results in mode.storage.items():
                    entries = results.values() if isinstance(results, dict) else results
                    for entry in itertools.islice(entries, read.get(key, 0), None):
                        parts = entry if isinstance(entry, (tuple, list)) else [entry]
                        found += [getattr(each, "val", each) for each in parts]
                    read[key] = len(results)
        return [each for each in found if isinstance(each, Tensor)]


def saved_indices(function: Any) -> list[Tensor]:
    """Return the index tensors of `x[i]`, which older torch hides from the mode."""
    indices = []

    def pack(index: Tensor) -> Tensor:
        indices.append(index)
        return index

    # Unpacking could make a checkpoint recompute. Packing refuses what is already packed.
    with contextlib.suppress(RuntimeError):
        for saved in function._raw_saved_indices:
            with contextlib.suppress(RuntimeError):
                saved.register_hooks(pack, lambda index: index)
    return indices


@cached_by_class
def _raw_names(kind: type) -> tuple[str, ...]:
    return tuple(name for name in dir(kind) if name.startswith(_RAW))


def _hooks_are_packing() -> bool:
    """Older torch tells this only by refusing to disable hooks while some are on."""
    if not _autograd._saved_tensors_hooks_is_enabled():
        return False
    try:
        _autograd._saved_tensors_hooks_disable("")
    except RuntimeError:
        return True
    finally:
        _autograd._saved_tensors_hooks_enable()
    return False
