"""Turns a recording and its findings into the graph for the reports, with each node's status."""

from __future__ import annotations

import collections
import dataclasses
import operator
from typing import Sequence

from .._data.findings import WARNING, Diagnosis
from .._data.graph import (
    Box,
    BoxKind,
    Child,
    GraphData,
    Kind,
    ModuleInfo,
    Node,
    Status,
    lineage,
)
from .._data.recording import (
    Call,
    Condition,
    RecordedNode,
    Recording,
    Role,
    calls_under,
    nodes_under,
)
from .._data.usage import modules_that_ran, nodes_of_kind, parameter_usage
from .._data.walk import parameters_of
from .generation import collapse_generation
from .layout import lay_out
from .loops import fold_loops
from .outputs import add_results, split_losses

_node_fields = operator.attrgetter(*(each.name for each in dataclasses.fields(Node)))
_module_fields = operator.attrgetter(*(each.name for each in dataclasses.fields(ModuleInfo)))


def build_graph(
    recording: Recording, diagnoses: Sequence[Diagnosis] = (), notes: Sequence[str] = ()
) -> GraphData:
    """Return the graph of a step. `notes` say what else could not be checked."""
    draft = recording.draft()
    set_statuses(draft, recording, diagnoses)
    add_results(draft, recording)
    split_losses(draft)
    _draw_shared_tensors(draft, recording)
    _separate_counts(draft)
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


def _draw_shared_tensors(draft: Recording, recording: Recording) -> None:
    """Give edges to each tensor that one call made out of torch's sight, and other calls read.

    It becomes an op of the call that made it. As a constant, it would join nothing.
    """
    nodes, readers = recording.nodes, recording.readers
    if not any(nodes[index].source for index in nodes_of_kind(recording, Kind.CONSTANT)):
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


def _separate_counts(draft: Recording) -> None:
    """Let each call read a counter, such as batch norm's, from its buffer and not the last call.

    An arrow between the two calls would read as an activation.
    """
    nodes = draft.nodes
    for index, node in enumerate(nodes):
        if node.writes and len(node.inputs) == 1 and node.module is not None:
            last = nodes[node.inputs[0][0]]
            is_repeat = (last.site, last.module, len(last.inputs)) == (node.site, node.module, 1)
            if is_repeat and nodes[last.inputs[0][0]].kind is Kind.CONSTANT:
                draft.edit(index).inputs = last.inputs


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
    info = ModuleInfo(*_module_fields(recorded))
    info.inputs = {name: numbers[i] for name, i in info.inputs.items() if i in numbers}
    if outputs := info.outputs:
        info.outputs = {name: (numbers[i], n) for name, (i, n) in outputs.items() if i in numbers}
    return info


# The kinds of warning that give a status: to their causes, and to the parameters they affect.
_STATUSES = {
    "no gradient": (Status.NO_GRADIENT, Status.NO_GRADIENT),
    "zero gradient": (Status.ZERO_GRADIENT, Status.ZERO_GRADIENT),
    "NaN": (Status.NAN, None),  # `_mark_not_finite` chooses among them
    "failed": (Status.FAILED, None),
}


def set_statuses(draft: Recording, recording: Recording, diagnoses: Sequence[Diagnosis]) -> None:
    """Set `status` and `causes` in the recording's draft."""
    nodes = draft.nodes
    usage = parameter_usage(recording)
    for index, status in usage.items():
        if status is not Status.OK:
            draft.edit(index).status = status
    for number, (finding, causes, affected, *_) in enumerate(diagnoses):
        for index in causes:
            draft.edit(index).causes += (number,)
        statuses = _STATUSES.get(finding.kind, ()) if finding.level == WARNING else ()
        for indices, given in zip((causes, affected), statuses):
            for index in indices:
                if given is not None and given.rank > nodes[index].status.rank:
                    draft.edit(index).status = given
    ran, seen = modules_that_ran(recording, usage), {nodes[index].status for index in usage}
    if not (seen <= {Status.OK} and ran.issuperset(draft.modules)):
        own = {(nodes[index].module or "", nodes[index].status) for index in usage}
        _spread_to_modules(draft, own, ran)
    if not seen <= {Status.OK, Status.NOT_RUN}:
        _spread_to_ops(draft)
    # The module of a cause gets its status only now, or all the module's ops would take it.
    for index in sorted({index for each in diagnoses for index in (*each.causes, *each.affected)}):
        node = nodes[index]
        if node.status in (Status.NAN, Status.FAILED) and node.module is not None:
            _set_module_status(draft, node.module, node.status)
    for finding, causes, *_ in diagnoses:
        if (finding.kind, finding.level) == (Status.NAN.value, WARNING) and causes:
            _mark_not_finite(draft, recording, causes[0])


def _set_module_status(draft: Recording, name: str, status: Status) -> None:
    if draft.modules[name].status is not status:
        draft.modules[name] = dataclasses.replace(draft.modules[name], status=status)


def _spread_to_modules(recording: Recording, own: set[tuple[str, Status]], ran: set[str]) -> None:
    """Give each module the status of its parameters, or else that of its parent.

    `own` pairs each module with the statuses of the parameters that it holds directly.
    """
    nodes = recording.nodes
    # The statuses of the used parameters under each module.
    held: dict[str, set[Status]] = collections.defaultdict(set)
    for owner, status in own:
        if status is not Status.NOT_RUN:
            for module in lineage(owner):
                if status in held[module]:  # and so in all modules above it
                    break
                held[module].add(status)
    ran.update(held)
    if recording.cut_short_at is not None:
        ran.update(recording.modules)
    # Of a module that ran inside compiled code, only the use of its weights shows.
    hidden = {
        module
        for index, node in enumerate(nodes)
        if node.role is Role.OPAQUE
        for parameter in parameters_of(nodes, index)
        for module in lineage(nodes[parameter].module or "")
        if module and module not in recording.modules_run
    }
    for name, info in recording.modules.items():
        if name and name not in ran and (info.parameters or hidden.isdisjoint(lineage(name))):
            status = Status.NOT_RUN
        elif name in held:
            status = common_status(held[name])
        else:
            status = recording.modules[name.rpartition(".")[0]].status
        _set_module_status(recording, name, status)


def _spread_to_ops(recording: Recording) -> None:
    """Give each op the status of its weights, or else that of its module."""
    nodes = recording.nodes
    for index, node in enumerate(nodes):
        if node.kind is not Kind.OP or node.status is not Status.OK:
            continue
        if weights := {nodes[each].status for each in parameters_of(nodes, index)}:
            status = common_status(weights)
        else:
            status = Status.OK if node.module is None else recording.modules[node.module].status
        if status not in (Status.OK, Status.NOT_RUN, Status.NAN):
            recording.edit(index).status = status


def common_status(statuses: set[Status]) -> Status:
    """Return the status that all have; frozen weights give way to the rest."""
    if Status.OK in statuses or Status.NAN in statuses:
        return Status.OK
    return max(statuses, key=lambda status: status.rank)


def _mark_not_finite(draft: Recording, recording: Recording, cause: int) -> None:
    """Mark what the cause of a NaN warning reached. Without a warning, such values do no harm."""
    reached = _not_finite_forward(recording, cause) or _not_finite_backward(recording)
    for index in reached:
        node = draft.nodes[index]
        if not node.status.is_fault and node.status is not Status.NOT_RUN:
            draft.edit(index).status = Status.NOT_FINITE
    owners = {draft.nodes[index].module for index in reached}
    for name in {each for owner in owners if owner is not None for each in lineage(owner)}:
        if draft.modules[name].status in (Status.OK, Status.FROZEN):
            _set_module_status(draft, name, Status.NOT_FINITE)


def _not_finite_forward(recording: Recording, cause: int) -> set[int]:
    """Return the nodes with a NaN or the cause's infinity, and their weights with bad gradients."""
    nodes = recording.nodes
    if not _is_nan_or_inf(nodes[cause].values):
        return set()
    found = {cause}
    for index, node in enumerate(nodes):
        follows = any(source in found for source, _ in node.inputs)
        has_nan = node.values is Condition.NAN and node.role is not Role.UNINITIALISED
        if has_nan or (follows and (node.kind is Kind.OUTPUT or _is_nan_or_inf(node.values))):
            found.add(index)
    if recording.losses and found.isdisjoint(index for index, _ in recording.losses):
        found |= _not_finite_backward(recording)  # only the forward pass masks it away
    operands = {source for index in found for source, _ in nodes[index].inputs}
    weights = (index for index in operands if nodes[index].kind is Kind.PARAMETER)
    return found | {index for index in weights if _is_nan_or_inf(nodes[index].gradient)}


def _not_finite_backward(recording: Recording) -> set[int]:
    weights = (i for i, node in enumerate(recording.nodes) if node.kind is Kind.PARAMETER)
    found = {index for index in weights if _is_nan_or_inf(recording.nodes[index].gradient)}
    return found | {op.node for op in recording.backward_ops if _is_nan_or_inf(op.produced)}


def _is_nan_or_inf(condition: Condition | None) -> bool:
    return condition is not None and condition >= Condition.INFINITE
