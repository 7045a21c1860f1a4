"""The former home of `GraphvizError`."""

from .dot import GraphvizError

__all__ = ["GraphvizError"]
