"""A micro-batch as an adapter describes it: its size, its examples' ids and its padding."""

from __future__ import annotations

import collections
from collections.abc import Mapping
from typing import Any, Callable, NamedTuple, Optional, Tuple

from torch import Tensor, nn

from .._capture.containers import find_tensors
from .._capture.settings import Settings

# Given a tensor's key and the tensors beside it: its padded positions, and all of them.
PaddingRule = Callable[[str, Any], Optional[Tuple[int, int]]]

_ID_KEYS = ("id", "example_id", "sample_id", "ids", "idx", "index")
_MAX_DEPTH = 3
_MAX_ITEMS = 16  # of a container that is searched in each step


def size_of(batch: Any, depth: int = _MAX_DEPTH) -> int:
    """Return the length of the batch's first tensor, or 0."""
    if isinstance(batch, Tensor):
        return 0 if batch.is_nested or not batch.dim() else batch.shape[0]
    if isinstance(batch, Mapping):
        batch = batch.values()
    elif not isinstance(batch, (list, tuple)):
        return 0
    for _, each in zip(range(_MAX_ITEMS if depth else 0), batch):
        if size := size_of(each, depth - 1):
            return size
    return 0


def ids_of(batch: Any, depth: int = 1) -> list[Any]:
    """Return the lists or tensors of ids that a batch, or each batch within it, holds."""
    if not isinstance(batch, Mapping):
        return []
    for key in _ID_KEYS:
        ids: Any = batch[key] if key in batch else None  # noqa: SIM401 - `get` may raise and catch
        is_list = isinstance(ids, (list, tuple))
        if is_list or (isinstance(ids, Tensor) and ids.dim() == 1 and not ids.is_floating_point()):
            # Under the later keys there may also be tokens, or the edges of a graph.
            others = [each for name, each in batch.items() if name != key]
            if key in _ID_KEYS[:3] or len(ids) == size_of(others):
                return [ids]
    parts = zip(range(_MAX_ITEMS if depth else 0), batch.values())
    return [ids for _, each in parts if isinstance(each, dict) for ids in ids_of(each, depth - 1)]


def ids_as_text(found: list[Any]) -> list[str]:
    lists = (each.tolist() if isinstance(each, Tensor) else each for each in found)
    return [str(each) for ids in lists for each in ids if isinstance(each, (int, str))]


def padding_of(batch: Any, rule: PaddingRule) -> dict[str, float]:
    """Return the share of padding by the key of each tensor for which the rule knows it."""
    siblings: dict[Any, dict[str, Tensor]] = collections.defaultdict(dict)
    for path, tensor in find_tensors(
        {"batch": dict(batch) if isinstance(batch, Mapping) else batch}
    ):
        if not tensor.is_nested and tensor.numel():
            siblings[path[:-1]][path[-1]] = tensor
    counts = collections.defaultdict(list)
    for tensors in siblings.values():
        for key in tensors:
            if (count := rule(key, tensors)) is not None:
                counts[key].append(count)
    return {key: sum(x for x, _ in each) / sum(n for _, n in each) for key, each in counts.items()}


def masked_positions(key: str, tensors: Mapping[str, Tensor]) -> tuple[int, int] | None:
    """The rule of transformers' tokenizers: an attention mask is 0 at padding, and else 1."""
    mask = tensors[key]
    if key not in ("attention_mask", "decoder_attention_mask") or mask.dim() != 2:
        return None
    padded, real = int((mask == 0).sum()), int((mask == 1).sum())
    return (padded, mask.numel()) if real and padded + real == mask.numel() else None


class MicroBatch(NamedTuple):
    """One forward and backward pass. What takes time to find out is asked only for a recording."""

    model: nn.Module
    data: Any = None
    settings: Callable[[], Settings] = Settings
    size: int = 0  # in examples or tokens; by default, the length of its first tensor
    padding: PaddingRule = masked_positions
