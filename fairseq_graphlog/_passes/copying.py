"""Copies a batch, also one that `copy.deepcopy` refuses."""

from __future__ import annotations

import collections
import contextlib
import copy
import types
from typing import Any

from torch import Tensor

from .._capture.containers import contents_of, find_tensors
from .state.objects import Snapshot

_BUILT_IN = (list, tuple, dict, set, frozenset, collections.deque, collections.OrderedDict)


def copied(item: Any, memo: dict[int, Any], shared: list[Any]) -> Any:
    """Return `copy.deepcopy(item, memo)`. A part that refuses is kept, and added to `shared`."""
    if _try_deepcopy(item, memo):
        return memo.get(id(item), item)
    if not isinstance(item, Tensor) and (type(item) in _BUILT_IN or find_tensors(item)):
        memo[id(item)] = item  # for a part that refers back to it
        for _, part in contents_of(item):
            copied(part, memo, shared)
        del memo[id(item)]
        if _try_deepcopy(item, memo):
            return memo.get(id(item), item)
        with contextlib.suppress(TypeError):  # a class written in C
            return memo.setdefault(id(item), _rebuilt(item, memo))
    shared.append(item)
    return memo.setdefault(id(item), item)


def _try_deepcopy(item: Any, memo: dict[int, Any]) -> bool:
    """Put a copy of the item into `memo`, unless it is immutable. Tell whether that worked."""
    memo.setdefault(id(memo), [])  # deepcopy keeps the originals alive here
    size = len(memo)
    try:
        copy.deepcopy(item, memo)
    except Exception:  # noqa: BLE001 - a class refuses with any error that it likes
        while len(memo) > size:  # these copies are half made
            memo.popitem()
        return False
    return True


def _rebuilt(item: Any, memo: dict[int, Any]) -> Any:
    if isinstance(item, types.MappingProxyType):
        return types.MappingProxyType({key: memo.get(id(x), x) for key, x in item.items()})
    return Snapshot(item).copy_with(lambda part: memo.get(id(part), part))
