"""A single-process `torch.distributed` group, for a model that asks for its rank."""

from __future__ import annotations

import contextlib
import os
import sys
from typing import Iterator
from unittest import mock

from torch import distributed

_AS_UNDER_TORCHRUN = {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "1", "LOCAL_WORLD_SIZE": "1"}
# The job may name a cluster's network interface, which this machine lacks.
_LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo"} if sys.platform == "linux" else {}


@contextlib.contextmanager
def one_rank_group(on_gpu: bool) -> Iterator[None]:
    """Make the default process group for the block, unless the user's code has made one."""
    if not distributed.is_available() or distributed.is_initialized():
        yield
        return
    backend = "nccl" if on_gpu and distributed.is_nccl_available() else "gloo"
    with mock.patch.dict(os.environ, {**_AS_UNDER_TORCHRUN, **_LOOPBACK}):
        store = distributed.HashStore()  # type: ignore[attr-defined]
        distributed.init_process_group(backend, store=store, rank=0, world_size=1)
        try:
            yield
        finally:
            distributed.destroy_process_group()
