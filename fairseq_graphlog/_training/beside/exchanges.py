"""Whether a rank exchanges anything that could be weights or gradients. It starts no collective."""

from __future__ import annotations

import os
from typing import Iterable

import torch.distributed as dist
from torch import nn

from ..._capture.compat import private, ranks
from ..._capture.compat.optimizers import has_other_ranks
from ..._capture.containers import find_tensors
from ..._data.beside import Beside
from ..._log import stops_on_error
from ..._patching import Undo

_FEW = 256  # numbers, such as metrics, unless the model's largest weight has fewer
_guarded = stops_on_error("watch the collectives")


class Exchanges:
    """A process group counts all its collectives. Python's own calls show which were small."""

    def __init__(self, seen: Beside) -> None:
        self.is_on = True  # until a fault, or an exchange
        self.undo = Undo()
        self._seen = seen
        self._counted: int | None = None  # by the groups, at the first update
        self._small, self._few, self._has_sent = 0, _FEW, False

    def on_update(self, models: Iterable[nn.Module]) -> None:
        self._look(models)
        if not self.is_on:
            self._seen.silent_updates = None
            self.undo.close()

    @_guarded
    def _look(self, models: Iterable[nn.Module]) -> None:
        seen = self._seen
        if seen.silent_updates is None:
            self.is_on = self._begin(models)
            seen.silent_updates = 0
            return
        is_grouped = has_other_ranks()
        more = (ranks.collectives_made() or 0) - (self._counted or 0) if is_grouped else 0
        self.is_on = is_grouped == seen.has_process_group and more <= self._small
        self.is_on &= not self._has_sent
        seen.silent_updates += 1
        if self.is_on and seen.silent_updates == 2:  # by now, every inner optimizer has stepped
            seen.may_average_unseen = ranks.may_average_unseen()

    def _begin(self, models: Iterable[nn.Module]) -> bool:
        seen = self._seen
        seen.has_process_group = has_other_ranks()
        if not seen.has_process_group:
            seen.ranks = launched_ranks()
            return seen.ranks > 1 and not ranks.has_other_channel()
        seen.ranks, self._counted = dist.get_world_size(), ranks.collectives_made()
        if self._counted is None or ranks.has_reducer():
            return False
        with private.disable_torch_function():
            sizes = [x.numel() for each in models for x in nn.Module.parameters(each)]
        self._few = min(max(sizes, default=_FEW), _FEW)
        ranks.hook_collectives(self._on_collective, self.undo)
        return True

    @_guarded
    def _on_collective(self, sent: object, can_sum: bool) -> None:
        with private.disable_torch_function():
            tensors = [each for _, each in find_tensors(sent)]
            self._has_sent |= sum(each.numel() for each in tensors) >= self._few
            self._has_sent |= any(each.dim() > 1 for each in tensors)  # a pipeline's activations
        self._small += 1


def launched_ranks() -> int:
    """Return how many processes torchrun or its like has started, whether or not they have met."""
    size = os.environ.get("WORLD_SIZE", "") if "LOCAL_RANK" in os.environ else ""
    return int(size) if size.isdecimal() else 1
