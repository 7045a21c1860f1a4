"""Keeps the fused path of torch's attention modules, whose results differ from the plain one.

They refuse it whenever `torch.overrides.has_torch_function` sees a mode, so during a real
step that function ignores ours. Stepping out of the mode in a module hook would miss a
direct call of `.forward()`, and an exception would leave the rest of the step unwatched.
"""

from __future__ import annotations

from typing import Any, Iterable

import torch

from ..._undo import SharedPatch, Undo
from . import private

FUSED_OPS = ("_native_multi_head_attention", "_transformer_encoder_layer_fwd")

_overrides: Any = torch.overrides
_has_torch_function = _overrides.has_torch_function
_fused_paths = SharedPatch(
    lambda undo: undo.replace(_overrides, "has_torch_function", _without_ours)
)


def keep_fused_paths(mode: object, undo: Undo) -> None:
    """Have `has_torch_function` ignore this mode until `undo` closes."""
    _fused_paths.use(mode, undo)


def _without_ours(args: Iterable[object]) -> bool:
    if private.is_traced_by_dynamo():  # which cannot take a mode off the stack
        plain = (torch.Tensor, torch.nn.Parameter)
        return any(type(each) not in plain and hasattr(each, "__torch_function__") for each in args)
    modes = private.active_modes()
    if any(mode not in _fused_paths.users for mode in modes):
        return bool(_has_torch_function(args))
    with private.without_modes():
        return bool(_has_torch_function(args))


private.script_as(_without_ours, "aten::has_torch_function")
