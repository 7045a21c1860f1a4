"""What torch has no public way to tell of collectives and DistributedDataParallel."""

from __future__ import annotations

from typing import Any

import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from .optimizers import has_other_ranks, live_instances


def collectives_so_far() -> int | None:
    """Count this process's collectives in all groups. None if it is alone, or cannot count them."""
    if not has_other_ranks():
        return None
    c10d: Any = dist.distributed_c10d
    groups = getattr(c10d, "_world", None)
    try:
        counts = [
            group._get_sequence_number_for_group()
            for group in list(c10d._pg_map if groups is None else groups.pg_map)
        ]
    except RuntimeError:  # a backend without a counter
        return None
    return sum(counts) or None


def wrapper_of(weights: set[int]) -> DistributedDataParallel | None:
    """Return the wrapper that should average the gradient of any of these parameters, by id."""
    for wrapper in live_instances(DistributedDataParallel):
        ignored = getattr(wrapper, "parameters_to_ignore", ())
        own = (id(each) for name, each in wrapper.module.named_parameters() if name not in ignored)
        if dist.get_world_size(wrapper.process_group) > 1 and not weights.isdisjoint(own):
            return wrapper
    return None
