"""Gives each node and module its status, from the findings and from how weights were used."""

from __future__ import annotations

import collections
import dataclasses
from typing import Sequence

from .._data.findings import WARNING, Diagnosis
from .._data.graph import Kind, Status, lineage
from .._data.recording import Condition, Recording, Role
from .._data.usage import modules_that_ran, parameter_usage
from .._data.walk import parameters_of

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
    own = {(nodes[index].module or "", nodes[index].status) for index in usage}
    _spread_to_modules(draft, own, modules_that_ran(recording, usage))
    if not {status for _, status in own} <= {Status.OK, Status.NOT_RUN}:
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
            status = _common_status(held[name])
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
            status = _common_status(weights)
        else:
            status = Status.OK if node.module is None else recording.modules[node.module].status
        if status not in (Status.OK, Status.NOT_RUN, Status.NAN):
            recording.edit(index).status = status


def _common_status(statuses: set[Status]) -> Status:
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
