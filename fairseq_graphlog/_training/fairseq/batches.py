"""How long fairseq waited for a step's batches, and how much of a batch is padding."""

from __future__ import annotations

import contextlib
import time
from typing import Any, Callable, ContextManager, Iterator, Mapping

import torch
from torch import Tensor

from ..._patching import intercepted
from . import compat

_last_wait: dict[int, float] = {}  # in seconds, by the id of the list of batches


def timing_batches() -> ContextManager[None]:
    """Time the training loop's iterator. An epoch builds it before any hook on a step runs."""
    if compat.find("data.iterators:_chunk_iterator") is None:
        return contextlib.nullcontext()
    from fairseq.data import iterators

    return intercepted(iterators, "_chunk_iterator", _timed_chunks)


def _timed_chunks(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Iterator[Any]:
    begin = time.perf_counter()
    for samples in original(*args, **kwargs):
        _last_wait.clear()
        _last_wait[id(samples)] = time.perf_counter() - begin
        yield samples
        begin = time.perf_counter()


def seconds_waited_for(samples: Any) -> float | None:
    return _last_wait.pop(id(samples), None)


def padded_positions(task: Any, key: str, tensors: Mapping[str, Tensor]) -> tuple[int, int] | None:
    """Count the padding of a model's input. In a target, it may also mean "not predicted"."""
    tensor, lengths = tensors[key], tensors.get("src_lengths")
    if key == "padding_mask" and tensor.dtype is torch.bool:
        return int(tensor.sum()), tensor.numel()
    if key not in ("src_tokens", "prev_output_tokens") or tensor.dim() < 2:
        return None
    if tensor.dim() == 2 and not tensor.is_floating_point():
        with contextlib.suppress(Exception):  # a task need not have that dictionary
            words = task.source_dictionary if key == "src_tokens" else task.target_dictionary
            return int((tensor == words.pad()).sum()), tensor.numel()
    if key == "src_tokens" and lengths is not None and lengths.shape == tensor.shape[:1]:
        positions = tensor.shape[0] * tensor.shape[1]
        if int(lengths.max()) == tensor.shape[1]:
            return positions - int(lengths.sum()), positions
    return None
