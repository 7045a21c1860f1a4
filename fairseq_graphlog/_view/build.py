"""Turns a recording and its findings into the graph that the reports are made from."""

from __future__ import annotations

import dataclasses
import itertools
import operator
from typing import Iterable, Sequence

from .._data.findings import Diagnosis
from .._data.graph import Box, Child, GraphData, Kind, ModuleInfo, Node
from .._data.recording import Recording, nodes_under
from .._data.usage import nodes_of_kind
from .generation import collapse_generation
from .layout import lay_out
from .loops import fold_loops
from .results import add_results
from .shared_tensors import draw_shared_tensors
from .status import set_statuses

_node_fields = operator.attrgetter(*(each.name for each in dataclasses.fields(Node)))


def build_graph(
    recording: Recording, diagnoses: Sequence[Diagnosis] = (), notes: Sequence[str] = ()
) -> GraphData:
    draft = recording.draft()
    set_statuses(draft, recording, diagnoses)
    add_results(draft, recording)
    draw_shared_tensors(draft, recording)
    collapse_generation(draft)
    fold_loops(draft)
    root = lay_out(draft)
    _place_tensors(draft, root)
    graph = GraphData(
        [*draft.nodes],
        draft.modules,
        root,
        tuple(each.finding for each in diagnoses),
        recording.cut_short_at,
        dict(recording.metrics),
        (*recording.notes, *notes),
        gaps=(*recording.gaps, *notes),
        diagnoses=tuple(diagnoses),
    )
    order = nodes_under(root)  # the ops that were folded away are in no box
    graph = renumbered(graph, order)
    for node, index in zip(graph.nodes, order):
        node.source = draft.nodes[index].location or node.source
    return graph


def renumbered(graph: GraphData, order: Iterable[int]) -> GraphData:
    """Return a graph of just these nodes, as plain `Node`s, and without its empty boxes."""
    numbers = dict(zip(order, itertools.count()))
    nodes = [Node(*_node_fields(graph.nodes[index])) for index in numbers]
    for node in nodes:
        if node.inputs:
            node.inputs = [(numbers[source], slot) for source, slot in node.inputs]
    new: dict[Child, Child] = dict(numbers.items())
    for box in reversed(graph.root.walk()):
        copy = Box(box.label, box.kind, [new[c] for c in box.children if c in new], box.module)
        if copy.children:
            new[box] = copy
    modules = {name: ModuleInfo(**vars(info)) for name, info in graph.modules.items()}
    for info in modules.values():
        info.inputs = {name: numbers[i] for name, i in info.inputs.items() if i in numbers}
        info.outputs = {k: (numbers[i], n) for k, (i, n) in info.outputs.items() if i in numbers}
    return dataclasses.replace(graph, nodes=nodes, modules=modules, root=copy)


def _place_tensors(draft: Recording, root: Box) -> None:
    """Put inputs first, outputs last, and each parameter or constant in its first reader's box."""
    nodes = draft.nodes
    inputs, outputs = nodes_of_kind(draft, Kind.INPUT), nodes_of_kind(draft, Kind.OUTPUT)
    box_of = {i: box for box in root.walk() for i in box.children if isinstance(i, int)}
    # A node that stands for a whole generation reads every weight, so it comes after the ops.
    summaries = {index for index in box_of if nodes[index].is_summary}
    readers = [*sorted(box_of.keys() - summaries), *sorted(summaries), *outputs]
    first_reader = {source: i for i in reversed(readers) for source, _ in nodes[i].inputs}
    added: dict[Box, list[int]] = {}
    for index in sorted(first_reader.keys() - box_of.keys(), reverse=True):
        node, reader = nodes[index], first_reader[index]
        if node.is_used_weight:
            if node.module is None:
                draft.edit(index).module = nodes[reader].module
            elif node.module and node.module != nodes[reader].module:
                draft.edit(index).name = f"{node.module.rpartition('.')[2]}.{node.name}"
            added.setdefault(box_of.get(reader, root), []).append(index)
    for box, indices in added.items():
        box.children[:0] = indices
    for node in map(draft.edit, inputs):
        node.path = node.path or (node.name,)
    root.children = [*inputs, *root.children, *outputs]
