"""Spreads each parameter's status to its modules and to their ops."""

from __future__ import annotations

import collections

from .._graph import Kind, Status, lineage
from .._tape import Role, Tape
from .walk import parameters_of


def spread_status(tape: Tape) -> None:
    nodes = tape.nodes
    # The statuses of the used parameters under each module.
    held: dict[str, set[Status]] = collections.defaultdict(set)
    ran = set(tape.modules_run)
    for node in nodes:
        if node.kind is Kind.PARAMETER and node.status is not Status.NOT_RUN:
            for module in lineage(node.module or ""):
                held[module].add(node.status)
    ran.update(held)
    if tape.cut_short_at is not None:
        ran.update(tape.modules)
    # Of a module that ran inside compiled code, only the use of its weights shows.
    hidden = {
        module
        for index, node in enumerate(nodes)
        if node.role is Role.OPAQUE
        for parameter in parameters_of(nodes, index)
        for module in lineage(nodes[parameter].module or "")
        if module and module not in tape.modules_run
    }
    for name, info in tape.modules.items():
        if name and name not in ran and (info.parameters or hidden.isdisjoint(lineage(name))):
            info.status = Status.NOT_RUN
        elif name in held:
            info.status = _shared(held[name])
        elif name:
            parent = tape.modules.get(name.rpartition(".")[0])
            info.status = parent.status if parent is not None else Status.OK
    for index, node in enumerate(nodes):
        if node.kind is not Kind.OP or node.status is not Status.OK:
            continue
        weights = {nodes[each].status for each in parameters_of(nodes, index)}
        if weights:
            node.status = _shared(weights)
        elif node.module is not None:
            node.status = tape.modules[node.module].status
        if node.status in (Status.NOT_RUN, Status.NAN):
            node.status = Status.OK
    # Show where the causes lie, after their statuses have stopped spreading.
    for node in nodes:
        if node.status in (Status.NAN, Status.FAILED) and node.module is not None:
            tape.modules[node.module].status = node.status


def _shared(statuses: set[Status]) -> Status:
    """Return the status that all have; frozen weights give way to the rest."""
    if Status.OK in statuses or Status.NAN in statuses:
        return Status.OK
    return max(statuses, key=lambda status: status.rank)
