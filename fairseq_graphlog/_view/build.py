"""Turns a recording and its findings into the graph that the reports are made from."""

from __future__ import annotations

import dataclasses
import operator
from typing import Sequence

from .._data.findings import Diagnosis
from .._data.graph import RETURNED, Box, BoxKind, Child, GraphData, Kind, ModuleInfo, Node, Status
from .._data.recording import (
    Call,
    Condition,
    RecordedNode,
    Recording,
    Role,
    calls_under,
    nodes_under,
)
from .._data.usage import nodes_of_kind
from .generation import LOSS, collapse_generation
from .layout import lay_out
from .loops import fold_loops
from .status import set_statuses

_node_fields = operator.attrgetter(*(each.name for each in dataclasses.fields(Node)))


def build_graph(
    recording: Recording, diagnoses: Sequence[Diagnosis] = (), notes: Sequence[str] = ()
) -> GraphData:
    """Return the graph of a step. `notes` say what else could not be checked."""
    draft = recording.draft()
    set_statuses(draft, recording, diagnoses)
    _add_results(draft, recording)
    _draw_shared_tensors(draft, recording)
    collapse_generation(draft)
    fold_loops(draft)
    root = lay_out(draft)
    _place_tensors(draft, root)
    numbers: dict[int, int] = {}  # the ops that were folded away are in no box, and get none
    _renumber(root, numbers)
    return GraphData(
        nodes=[_plain_node(draft.nodes[index], numbers) for index in numbers],
        modules={name: _renumbered_module(info, numbers) for name, info in draft.modules.items()},
        root=root,
        findings=tuple(each.finding for each in diagnoses),
        cut_short_at=recording.cut_short_at,
        metrics=dict(recording.metrics),
        notes=(*recording.notes, *notes),
        gaps=(*recording.gaps, *notes),
        diagnoses=tuple(diagnoses),
    )


def _add_results(draft: Recording, recording: Recording) -> None:
    """Add an output for each named result of the model that the code around it went on to read."""
    if not recording.losses:  # the results are the outputs already
        return
    nodes = recording.nodes
    for model in recording.observations.models:
        for name, (index, slot) in recording.modules[model].outputs.items():
            node = nodes[index]
            # Only one reader gets the `identity` of a module that returned its input.
            edge = node.inputs[0] if node.role is Role.IDENTITY else (index, slot)
            readers = (nodes[each] for each in recording.readers[edge[0]] if each > index)
            outside = (each for each in readers if each.kind is Kind.OP and each.module is None)
            path = tuple(f"{model}/{name}".lstrip("/").split("/"))
            is_new = node.kind is Kind.OP and path[:1] != LOSS
            if is_new and any(edge in each.inputs for each in outside):
                result = RecordedNode(
                    RETURNED, Kind.OUTPUT, path[-1], inputs=[(index, slot)], path=path
                )
                result.shapes, result.device = node.shapes[slot : slot + 1], node.device
                result.dtypes = node.dtypes[slot : slot + 1]
                is_reached = draft.nodes[index].status in (Status.NAN, Status.NOT_FINITE)
                if is_reached and (node.values or 0) >= Condition.INFINITE:
                    result.status = Status.NOT_FINITE
                draft.nodes.append(result)


def _draw_shared_tensors(draft: Recording, recording: Recording) -> None:
    """Give edges to each tensor that one call made out of torch's sight, and other calls read.

    It becomes an op of the call that made it. As a constant, it would join nothing.
    """
    nodes, readers = recording.nodes, recording.readers
    if not any(node.source and node.kind is Kind.CONSTANT for node in nodes):
        return
    calls = list(calls_under(draft.root))
    parents = {child: call for call in calls for child in call.children}
    for call in (each for each in calls if each.made):
        positions = {i: n for n, child in enumerate(call.children) for i in nodes_under(child)}
        added = []
        for index in call.made:
            inside = [each for each in readers[index] if each in positions]
            outside = {nodes[each].site for each in readers[index] if each not in positions}
            # If another call of the same code has it too, it comes from a cache.
            is_cached = any(nodes[each].site in outside for each in inside)
            homes = {parents[each] for each in readers[index] if each in parents}
            if len(homes) > 1 and not is_cached:
                node = draft.edit(index)
                node.kind, node.op, node.name, node.inferred = Kind.OP, "tensor", "", True
                node.module, node.site = _module_of(call, parents), hash((call.site, node.location))
                added.append((positions[inside[0]] if inside else len(call.children), index))
        for position, index in sorted(added, reverse=True):
            call.children.insert(position, index)


def _module_of(call: Call, parents: dict[Call | int, Call]) -> str | None:
    while call.module is None and call in parents:
        call = parents[call]
    return call.module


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


def _renumber(box: Box, numbers: dict[int, int]) -> None:
    """Number the nodes in the order of the tree, and drop the empty boxes."""
    children: list[Child] = []
    box.has_modules = box.kind is BoxKind.MODULE
    for child in box.children:
        if isinstance(child, int):
            children.append(numbers.setdefault(child, len(numbers)))
        else:
            _renumber(child, numbers)
            if child.children:
                children.append(child)
                box.has_modules |= child.has_modules
    box.children = children


def _plain_node(recorded: RecordedNode, numbers: dict[int, int]) -> Node:
    node = Node(*_node_fields(recorded))
    node.source = recorded.location or recorded.source
    if node.inputs:
        node.inputs = [(numbers[source], slot) for source, slot in node.inputs]
    return node


def _renumbered_module(recorded: ModuleInfo, numbers: dict[int, int]) -> ModuleInfo:
    info = ModuleInfo(**vars(recorded))
    info.inputs = {name: numbers[i] for name, i in info.inputs.items() if i in numbers}
    info.outputs = {name: (numbers[i], n) for name, (i, n) in info.outputs.items() if i in numbers}
    return info
