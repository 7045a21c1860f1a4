"""Logs the graph of a run of transformers' `Trainer`."""

from ._training.transformers import GraphLogCallback

__all__ = ["GraphLogCallback"]
