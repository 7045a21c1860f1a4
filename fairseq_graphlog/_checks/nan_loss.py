"""The loss turned NaN or infinite, and stayed so. Like `spike`, this reads a run's `History`."""

from __future__ import annotations

from .._data.findings import Finding
from .._data.graph import Status
from .._data.history import History, UpdateNumbers
from .spike import describe_rate

# In a row. A loss scaler or the script may skip a single such batch, and train on unharmed.
UPDATES = 3


def describe(history: History, first: UpdateNumbers) -> Finding | None:
    """Word the finding for the first such update. Return None if a graph has named the cause."""
    # The earlier update may have had a finite loss, and yet have left a NaN in the weights.
    suspects = range(max(first.update - 1, 0), first.update + 1)
    if not history.traced_nans.isdisjoint(suspects):
        return None
    losses = [each.loss for each in history.recent if each.loss is not None]
    before = f" from {losses[-1]:.3g}" if losses else ""
    updates = f"updates {suspects[0]} and {first.update}" if first.update else "update 0"
    sentences = [
        f"the loss went{before} to {first.loss} at update {first.update}, and has not been "
        "finite since",
        describe_rate(history, first),
        f"To find the op that began it, run again and record {updates}",
    ]
    return Finding(Status.NAN.value, module="", op="", source="", message=". ".join(sentences))
