"""Copies a batch, whatever it holds."""

from __future__ import annotations

import collections
import contextlib
import copy
import types
from typing import Any

from torch import Tensor

from .._capture.containers import CLOSED, contents_of, find_tensors
from .._capture.state.held import Snapshot

_BUILT_IN = (list, tuple, dict, set, frozenset, collections.deque, collections.OrderedDict)


def copied(item: Any, memo: dict[int, Any], shared: list[Any]) -> Any:
    """Return `copy.deepcopy(item, memo)`, but share the parts that refuse, and list them."""
    with contextlib.suppress(_Refused):
        return _deep_copy(item, memo)
    is_holder = type(item) in _BUILT_IN or find_tensors(item)
    if is_holder and not isinstance(item, (Tensor, *CLOSED)):
        memo[id(item)] = item  # for a part that refers back to it
        for _, part in contents_of(item):
            copied(part, memo, shared)
        del memo[id(item)]
        with contextlib.suppress(_Refused):
            return _deep_copy(item, memo)
        with contextlib.suppress(TypeError):  # a class written in C
            return memo.setdefault(id(item), _rebuilt(item, memo))
    shared.append(item)
    return memo.setdefault(id(item), item)


class _Refused(Exception):
    """`deepcopy` cannot copy something."""


def _deep_copy(item: Any, memo: dict[int, Any]) -> Any:
    memo.setdefault(id(memo), [])  # deepcopy keeps the originals alive here
    size = len(memo)
    try:
        return copy.deepcopy(item, memo)
    except Exception:  # noqa: BLE001 - a class refuses with any error that it likes
        while len(memo) > size:  # these copies are half made
            memo.popitem()
        raise _Refused from None


def _rebuilt(item: Any, memo: dict[int, Any]) -> Any:
    if isinstance(item, types.MappingProxyType):
        return types.MappingProxyType({key: memo.get(id(x), x) for key, x in item.items()})
    return Snapshot(item).twin(lambda part: memo.get(id(part), part))
