"""Keeps the fused path of torch's attention modules, whose results differ from the plain one.

They refuse it whenever `torch.overrides.has_torch_function` sees a mode, so during a real
step that function ignores ours. Stepping out of the mode in a module hook would miss a
direct call of `.forward()`, and an exception would leave the rest of the step unwatched.
"""

from __future__ import annotations

import threading
from typing import Any, Iterable

import torch

from ..._undo import Undo
from . import private

FUSED_OPS = ("_native_multi_head_attention", "_transformer_encoder_layer_fwd")

_overrides: Any = torch.overrides
_original = _overrides.has_torch_function
_lock = threading.RLock()
_ignored_modes: list[object] = []


def keep_fused_paths(mode: object, undo: Undo) -> None:
    """Have `has_torch_function` ignore this mode until `undo` closes."""
    undo.add(_stop_ignoring, mode)
    with _lock:
        _ignored_modes.append(mode)
        _overrides.has_torch_function = _has_torch_function


def _stop_ignoring(mode: object) -> None:
    with _lock:
        _ignored_modes[:] = [each for each in _ignored_modes if each is not mode]
        if not _ignored_modes:
            _overrides.has_torch_function = _original


def _has_torch_function(args: Iterable[object]) -> bool:
    if private.is_traced_by_dynamo():  # which cannot take a mode off the stack
        plain = (torch.Tensor, torch.nn.Parameter)
        return any(type(each) not in plain and hasattr(each, "__torch_function__") for each in args)
    modes = private.active_modes()
    if any(mode not in _ignored_modes for mode in modes):
        return bool(_original(args))
    with private.without_modes():
        return bool(_original(args))


private.script_as(_has_torch_function, "aten::has_torch_function")
