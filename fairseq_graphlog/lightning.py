"""Logs the graph of a Lightning run."""

from ._training.lightning import GraphLogCallback

__all__ = ["GraphLogCallback"]
