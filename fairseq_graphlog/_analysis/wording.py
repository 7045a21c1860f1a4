"""How findings name an op, its place, and a set of parameters."""

from __future__ import annotations

import collections
from typing import NamedTuple, Sequence

from .._graph import Finding, Kind, Node, Status, lineage
from .._tape import Role, Tape

_MAX_LISTED = 8


class Culprit(NamedTuple):
    module: str
    op: str
    source: str

    @property
    def text(self) -> str:
        op = ".data" if self.op == "data" else self.op
        where = f" in {self.module}" if self.module else ""
        return f"`{op}`{where} at {self.source}" if self.source else f"`{op}`{where}"


def culprit(tape: Tape, index: int, in_backward: bool = True) -> Culprit:
    """Name an op. A custom Function or checkpoint has one backward pass, so it is named whole."""
    node = tape.nodes[index]
    block = node.block
    if block is None or not in_backward or node.role in (Role.DETACH, Role.EXIT):
        return Culprit(node.module or "", node.op, node.source)
    if not block.grad_enabled:
        return Culprit(node.module or "", node.op, node.source)
    modules = {each.module or "" for each in tape.nodes if each.block is block}
    around = (m for m in lineage(node.module or "") if all(m in lineage(each) for each in modules))
    return Culprit(next(around), block.name, block.source)


def finding_at(status: Status, place: Culprit, message: str) -> Finding:
    return Finding(status.value, place.module, place.op, place.source, message)


def name_owners(tape: Tape, parameters: Sequence[int]) -> list[str]:
    """Name the largest modules whose trained parameters are all among these."""
    chosen = set(parameters)
    mixed = {
        module
        for index, node in enumerate(tape.nodes)
        if node.kind is Kind.PARAMETER and node.tracked and index not in chosen
        if node.status is not Status.NOT_RUN or tape.nodes[parameters[0]].status is Status.NOT_RUN
        for module in lineage(node.module or "")
    }
    names = []
    for index in parameters:
        node = tape.nodes[index]
        whole = [module for module in lineage(node.module or "") if module not in mixed]
        names.append(whole[-1] if whole else node.parameter or "")
    return list(dict.fromkeys(names))


def list_by_module(parameters: Sequence[Node]) -> str:
    """Name every parameter; modules that have the same list share it."""
    by_module = collections.defaultdict(list)
    for node in parameters:
        by_module[node.module or "the model"].append(node.name)
    by_list = collections.defaultdict(list)
    for module, names in by_module.items():
        by_list[", ".join(names)].append(module)
    return "; ".join(
        f"{', '.join(modules)} ({'each: ' if modules[1:] else ''}{names})"
        for names, modules in by_list.items()
    )


def shortened(names: Sequence[str]) -> str:
    rest = len(names) - _MAX_LISTED
    return ", ".join(names[:_MAX_LISTED]) + (f" and {rest} more" if rest > 0 else "")
