"""Decides which module each op belongs to, once the step is over."""

from __future__ import annotations

from ..._data.recording import Call, Recording
from ..._data.walk import calls_under, nodes_under, parameters_of


def assign_modules(recording: Recording) -> None:
    """Give each op its innermost module, and drop the calls in which nothing ran."""
    _assign(recording, recording.root, None)


def _assign(recording: Recording, call: Call, module: str | None) -> None:
    if call.module is not None and module is None and not call.through_forward:
        # A helper such as get_normalized_probs is the criterion's work, not the model's.
        uses_weights = any(parameters_of(recording.nodes, index) for index in nodes_under(call))
        if not uses_weights and not any(c.through_forward and c.module for c in calls_under(call)):
            call.module = None
    if call.module is not None:
        module = call.module
    kept = []
    for child in call.children:
        if isinstance(child, int):
            recording.nodes[child].module = module
        else:
            _assign(recording, child, module)
        if isinstance(child, int) or child.children:
            kept.append(child)
    call.children = kept
