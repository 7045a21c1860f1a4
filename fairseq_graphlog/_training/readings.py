"""Reads a trainer's numbers without waiting for its device."""

from __future__ import annotations

from numbers import Real
from typing import Any

import torch
from torch import Tensor

from .._capture.compat import private
from .._probes.summaries import plain_values


class Reading:
    """A number that may still be on its way from a GPU. On other accelerators it has no value."""

    def __init__(self, number: object) -> None:
        self._number: Any = number if isinstance(number, Real) else None
        self._arrival: Any = None
        if isinstance(number, Tensor):
            with private.disable_torch_function():  # a step may be being recorded
                self._take(number)

    def _take(self, tensor: Tensor) -> None:
        plain = None if private.is_partial(tensor) else plain_values(tensor)
        if plain is None or plain.numel() != 1 or plain.is_complex():
            return
        if plain.is_cuda and not private.is_capturing_cuda_graph():
            self._number = plain.to("cpu", non_blocking=True)
            self._arrival = torch.cuda.current_stream(plain.device).record_event()
        elif plain.device.type == "cpu":
            self._number = _only_element(plain)

    @property
    def has_arrived(self) -> bool:
        return self._arrival is None or bool(self._arrival.query())

    def value(self) -> float | None:
        """Return the number, which waits unless it has arrived."""
        if self._arrival is not None:
            self._arrival.synchronize()
            self._number, self._arrival = _only_element(self._number), None
        return None if self._number is None else float(self._number)


def _only_element(tensor: Tensor) -> Any:
    return (tensor.reshape(()) if tensor.dim() else tensor).tolist()
