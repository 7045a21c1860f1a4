"""The former home of `NEXT_PASS`."""

from .._data.graph import NEXT_PASS

__all__ = ["NEXT_PASS"]
