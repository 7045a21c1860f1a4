"""Turns a recording and its findings into the graph that the reports are made from."""

from __future__ import annotations

from typing import Sequence

from .._data.findings import Diagnosis
from .._data.graph import GraphData
from .._data.recording import Recording, nodes_under
from .generation import collapse_generation
from .layout import lay_out
from .loops import fold_loops
from .renumbering import renumbered
from .status import set_statuses
from .tensors import place_tensors


def build_graph(
    recording: Recording, diagnoses: Sequence[Diagnosis] = (), notes: Sequence[str] = ()
) -> GraphData:
    draft = recording.draft()
    set_statuses(draft, recording, diagnoses)
    collapse_generation(draft)
    fold_loops(draft)
    root = lay_out(draft)
    place_tensors(draft.nodes, root)
    graph = GraphData(
        [*draft.nodes],
        draft.modules,
        root,
        tuple(each.finding for each in diagnoses),
        recording.cut_short_at,
        dict(recording.metrics),
        (*recording.notes, *notes),
        gaps=(*recording.gaps, *notes),
    )
    return renumbered(graph, nodes_under(root))  # the ops that were folded away are in no box
