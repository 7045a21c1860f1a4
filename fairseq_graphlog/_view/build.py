"""From a recording and its findings to the graph that is drawn."""

from __future__ import annotations

from typing import Sequence

from .._data.findings import Diagnosis
from .._data.graph import GraphData
from .._data.recording import Recording
from .crowding import thin_out
from .generation import collapse_generation
from .layout import lay_out
from .loops import fold_loops
from .naming import name_nodes
from .status import colour


def build_graph(
    recording: Recording, diagnoses: Sequence[Diagnosis] = (), notes: Sequence[str] = ()
) -> GraphData:
    draft = recording.draft()
    colour(draft, recording, diagnoses)
    collapse_generation(draft)
    fold_loops(draft)
    top = lay_out(draft)
    thin_out(draft.nodes, top)
    nodes, boxes, numbers = name_nodes(draft.nodes, top)
    for info in draft.modules.values():
        info.inputs = {name: numbers[i] for name, i in info.inputs.items() if i in numbers}
    return GraphData(
        nodes,
        draft.modules,
        boxes,
        tuple(each.finding for each in diagnoses),
        recording.cut_short_at,
        dict(recording.metrics),
        (*recording.notes, *notes),
        gaps=(*recording.gaps, *notes),
    )
