"""Gives each node and module its status, from the findings and from how weights were used."""

from __future__ import annotations

import collections
from typing import Sequence

from .._data.findings import WARNING, Diagnosis
from .._data.graph import Kind, Status, lineage
from .._data.recording import Recording, Role
from .._data.usage import modules_that_ran, parameter_usage
from .._data.walk import parameters_of
from .not_finite import mark_not_finite

# The kinds of warning that give a status: to their causes, and to the parameters they affect.
_STATUSES = {
    "no gradient": (Status.NO_GRADIENT, Status.NO_GRADIENT),
    "zero gradient": (Status.ZERO_GRADIENT, Status.ZERO_GRADIENT),
    "NaN": (Status.NAN, None),  # `mark_not_finite` chooses among them
    "failed": (Status.FAILED, None),
}


def set_statuses(draft: Recording, recording: Recording, diagnoses: Sequence[Diagnosis]) -> None:
    """Set `status` and `causes` in the draft, which is a copy of the recording."""
    nodes = draft.nodes
    usage = parameter_usage(recording)
    for index, status in usage.items():
        nodes[index].status = status
    for number, (finding, causes, victims) in enumerate(diagnoses):
        for index in causes:
            nodes[index].causes += (number,)
        statuses = _STATUSES.get(finding.kind, ()) if finding.level == WARNING else ()
        for indices, given in zip((causes, victims), statuses):
            for index in indices:
                if given is not None and given.rank > nodes[index].status.rank:
                    nodes[index].status = given
    _spread_to_modules(draft, modules_that_ran(recording, usage))
    if not {nodes[index].status for index in usage} <= {Status.OK, Status.NOT_RUN}:
        _spread_to_ops(draft)
    # The module of a cause gets its status only now, or all the module's ops would take it.
    for node in nodes:
        if node.status in (Status.NAN, Status.FAILED) and node.module is not None:
            draft.modules[node.module].status = node.status
    for finding, causes, _ in diagnoses:
        if (finding.kind, finding.level) == (Status.NAN.value, WARNING) and causes:
            mark_not_finite(draft, recording, causes[0])


def _spread_to_modules(recording: Recording, ran: set[str]) -> None:
    """Give each module the status of its parameters, or else that of its parent."""
    nodes = recording.nodes
    # The statuses of the used parameters under each module.
    held: dict[str, set[Status]] = collections.defaultdict(set)
    for owner, status in {(n.module, n.status) for n in nodes if n.kind is Kind.PARAMETER}:
        if status is not Status.NOT_RUN:
            for module in lineage(owner or ""):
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
            info.status = Status.NOT_RUN
        elif name in held:
            info.status = _common_status(held[name])
        elif name:
            info.status = recording.modules[name.rpartition(".")[0]].status


def _spread_to_ops(recording: Recording) -> None:
    """Give each op the status of its weights, or else that of its module."""
    nodes = recording.nodes
    for index, node in enumerate(nodes):
        if node.kind is not Kind.OP or node.status is not Status.OK:
            continue
        weights = {nodes[each].status for each in parameters_of(nodes, index)}
        if weights:
            node.status = _common_status(weights)
        elif node.module is not None:
            node.status = recording.modules[node.module].status
        if node.status in (Status.NOT_RUN, Status.NAN):
            node.status = Status.OK


def _common_status(statuses: set[Status]) -> Status:
    """Return the status that all have; frozen weights give way to the rest."""
    if Status.OK in statuses or Status.NAN in statuses:
        return Status.OK
    return max(statuses, key=lambda status: status.rank)
