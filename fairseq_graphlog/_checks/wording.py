"""How findings name an op, its place, and a set of parameters."""

from __future__ import annotations

import collections
from typing import Iterable, Iterator, NamedTuple, Sequence

from .._data.findings import WARNING, Diagnosis, Finding
from .._data.graph import Kind, Node, lineage
from .._data.recording import Recording, Role

_MAX_LISTED = 8


class Culprit(NamedTuple):
    """The op that a finding names."""

    module: str
    op: str = ""
    source: str = ""
    location: str = ""

    @property
    def text(self) -> str:
        op = ".data" if self.op == "data" else self.op
        where = f" in {self.module}" if self.module else ""
        return f"`{op}`{where} at {self.location}" if self.location else f"`{op}`{where}"


class Blame(NamedTuple):
    """An op, what it does wrong, and the parameters that suffer."""

    node: int
    reason: str
    victims: Sequence[int]


def culprit(recording: Recording, index: int, in_backward: bool = True) -> Culprit:
    """Name an op. A custom Function or checkpoint has one backward pass, so it is named whole."""
    node = recording.nodes[index]
    block = node.block
    is_own_cause = not in_backward or node.role in (Role.DETACH, Role.EXIT)
    if block is None or is_own_cause or not block.grad_enabled:
        return Culprit(node.module or "", node.op, node.source, node.location)
    modules = {each.module or "" for each in recording.nodes if each.block is block}
    around = (m for m in lineage(node.module or "") if all(m in lineage(each) for each in modules))
    return Culprit(next(around), block.name, block.source, block.location)


def diagnosis(
    recording: Recording,
    kind: str,
    place: Culprit,
    message: str,
    *,
    causes: Iterable[int] = (),
    victims: Sequence[int] = (),
    level: str = WARNING,
) -> Diagnosis:
    affected = tuple(filter(None, (recording.nodes[index].parameter for index in victims)))
    finding = Finding(kind, place.module, place.op, place.source, message, level, affected)
    return Diagnosis(finding, tuple(causes), tuple(victims))


def by_line(
    recording: Recording, kind: str, effect: str, blamed: Iterable[Blame], level: str = WARNING
) -> Iterator[Diagnosis]:
    """Give one finding for each line of code, however many layers run it."""
    groups: dict[tuple[str, str, str], list[tuple[Culprit, Blame]]] = {}
    for blame in blamed:
        place = culprit(recording, blame.node)
        groups.setdefault((blame.reason, place.op, place.location), []).append((place, blame))
    for (reason, _, _), group in groups.items():
        first, *others = dict.fromkeys(place for place, _ in group)
        victims = sorted(index for _, blame in group for index in blame.victims)
        owners = [name or "the whole model" for name in name_owners(recording, victims)]
        message = f"{effect.format(shortened(owners))}: {reason} {first.text}"
        if others:
            message += f", and likewise in {shortened([each.module for each in others])}"
        causes = [blame.node for _, blame in group]
        yield diagnosis(
            recording, kind, first, message, causes=causes, victims=victims, level=level
        )


def name_owners(recording: Recording, parameters: Sequence[int]) -> list[str]:
    """Name the largest modules whose trained parameters are all among these."""
    chosen = set(parameters)
    mixed = {
        module
        for index, node in enumerate(recording.nodes)
        if node.kind is Kind.PARAMETER and node.tracked and index not in chosen
        if recording.consumers[index] or not recording.consumers[parameters[0]]
        for module in lineage(node.module or "")
    }
    names = []
    for index in parameters:
        node = recording.nodes[index]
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
