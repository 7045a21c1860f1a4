"""Infers the source of `x[i]` and `y[i] = x` where torch hides them and autograd is off.

Older torch shows no indexing to a function mode, and fails under a dispatch mode as soon
as the model calls `torch.Tensor(...)`. Every node that rests on this is marked as inferred.
"""

from __future__ import annotations

import functools
from typing import Any, Sequence

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ..._data.graph import Edge, Kind, Node
from ..containers import NEARBY_ITEMS, find_tensors
from ..scopes.code import local_variables
from ..scopes.stack import StackFrame
from ..tensors import short_name
from .table import TensorTable

_RECENT_NODES = 64  # searched for a source, so that a long loop does not cost its square
_SAMPLE_SIZE = 16  # values that must all occur in the supposed source


@functools.lru_cache(maxsize=None)
def indexing_is_hidden() -> bool:
    """Tell whether `x[i]` bypasses a function mode. Call it once before any recording starts."""
    seen = []

    class Listener(TorchFunctionMode):
        """Notes each function that reaches it."""

        def __torch_function__(
            self, func: Any, types: Any, args: Any = (), kwargs: Any = None
        ) -> Any:
            seen.append(func)
            return func(*args, **(kwargs or {}))

    tensor = torch.empty(1, device="cpu")
    with Listener():
        tensor[0]
    return Tensor.__getitem__ not in seen  # a dispatch mode of the user's may call other functions


def recent_unread(nodes: Sequence[Node], since: int = 0) -> list[int]:
    """Return the latest nodes that no op was seen to read."""
    recent = range(max(since, len(nodes) - _RECENT_NODES), len(nodes))
    read = {source for index in recent for source, _ in nodes[index].inputs}
    return [index for index in recent if index not in read]


def freed_unread_results(tensors: TensorTable, tensor: Tensor, since: int) -> list[Edge]:
    """Return recent results of this dtype that were freed though no op was seen to read them."""
    nodes = tensors.nodes
    alive = {entry.edge[0] for entry in tensors.alive()}
    return [
        (index, 0)
        for index in recent_unread(nodes, since)
        if index not in alive
        if nodes[index].kind is Kind.OP and not nodes[index].requires_grad
        if nodes[index].dtypes == (short_name(tensor.dtype),) and nodes[index].shapes != ((),)
    ]


def variable_with_values(tensors: TensorTable, tensor: Tensor, place: StackFrame) -> Tensor | None:
    """Return the nearest variable that holds the values which this tensor may be picked from."""
    if tensor.is_meta or not _is_dense(tensor) or not tensor.numel():
        return None
    sample = tensor.flatten()[:: -(-tensor.numel() // _SAMPLE_SIZE)]
    current = place.user_frame()
    while current is not None and not current.is_outside:
        for _, other in find_tensors(local_variables(current.frame), NEARBY_ITEMS):
            is_alike = (other.dtype, other.device) == (tensor.dtype, tensor.device)
            is_large = _is_dense(other) and other.numel() >= tensor.shape[1:].numel()
            could_be = is_alike and is_large and not other.requires_grad and tensors.get(other)
            if could_be and all(bool((other == value).any()) for value in sample):
                return other
        current = current.user
    return None


def _is_dense(tensor: Tensor) -> bool:
    return tensor.layout is torch.strided and not tensor.is_nested
