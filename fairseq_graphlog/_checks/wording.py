"""How findings name an op, its place, and a set of parameters."""

from __future__ import annotations

import collections
import itertools
from typing import Iterable, Iterator, Mapping, NamedTuple, Sequence

from .._data.findings import WARNING, Diagnosis, Finding
from .._data.graph import Kind, Status, lineage
from .._data.recording import RecordedNode, Recording, Role
from .._data.usage import parameter_usage

_MAX_LISTED = 3
_MAX_WIDTH = 70  # characters of a list of names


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
    victims: Sequence[int]
    reason: str
    mend: str
    level: str = WARNING
    further_causes: Sequence[int] = ()  # ops that do the same, and that the message leaves out


class Remark(NamedTuple):
    """What a check has to say of one op."""

    place: Culprit
    message: str
    causes: tuple[int, ...]
    level: str = WARNING


def culprit(recording: Recording, index: int, in_backward: bool = True) -> Culprit:
    """Name an op. A custom Function or checkpoint has one backward pass, so it is named whole."""
    node = recording.nodes[index]
    block = node.block
    if block is None or not in_backward or not _is_named_whole(node):
        return Culprit(node.module or "", node.op, node.source, node.location)
    modules = set()
    for span in (range(index, -1, -1), range(index, len(recording.nodes))):
        ops = (recording.nodes[i] for i in span if recording.nodes[i].kind is Kind.OP)
        modules |= {
            op.module or "" for op in itertools.takewhile(lambda op: op.block is block, ops)
        }
    around = (m for m in lineage(node.module or "") if all(m in lineage(each) for each in modules))
    return Culprit(next(around), block.name, block.source, block.location)


def _is_named_whole(node: RecordedNode) -> bool:
    return bool(node.block and node.block.grad_enabled) and node.role not in (
        Role.DETACH,
        Role.EXIT,
    )


def diagnosis(
    recording: Recording,
    kind: str,
    place: Culprit,
    message: str,
    *,
    causes: Iterable[int] = (),
    victims: Sequence[int] = (),
    affected: Sequence[str] = (),
    level: str = WARNING,
) -> Diagnosis:
    names = tuple(affected or filter(None, (recording.nodes[i].parameter for i in victims)))
    finding = Finding(kind, place.module, place.op, place.source, message, level, names)
    return Diagnosis(finding, tuple(causes), tuple(victims))


def by_line(
    recording: Recording, kind: str, effect: str, blamed: Iterable[Blame]
) -> Iterator[Diagnosis]:
    """Give one finding for each line of code that starves weights, however many layers run it."""
    groups = collections.defaultdict(list)
    places: dict[object, Culprit] = {}  # a block is looked through only once
    for blame in blamed:
        node = recording.nodes[blame.node]
        key = node.block if node.block and _is_named_whole(node) else blame.node
        place = places[key] = places.get(key) or culprit(recording, blame.node)
        groups[blame.reason, blame.mend, blame.level, place.op, place.location].append(
            (place, blame)
        )
    usage = parameter_usage(recording) if groups else {}
    for (reason, mend, level, _, _), group in groups.items():
        first, *others = dict.fromkeys(place for place, _ in group)
        victims = sorted(index for _, blame in group for index in blame.victims)
        owners = [name or "the whole model" for name in name_owners(recording, victims, usage)]
        message = f"{effect.format(shortened(owners))}: {reason} {first.text}"
        if others:
            listed = ", ".join(each.module for each in others)
            is_short = len(listed) <= _MAX_WIDTH // 2
            message += f", and likewise in {listed if is_short else _more_modules(len(others))}"
        causes = [index for _, blame in group for index in (blame.node, *blame.further_causes)]
        yield diagnosis(
            recording,
            kind,
            first,
            f"{message}. {mend}",
            causes=causes,
            victims=victims,
            level=level,
        )


def once_per_line(
    recording: Recording, kind: str, remarks: Iterable[Remark]
) -> Iterator[Diagnosis]:
    """Word only the first remark on each line of code, and blame the ops of all."""
    groups = collections.defaultdict(list)
    for remark in remarks:
        groups[remark.place.op, remark.place.location, remark.level].append(remark)
    for group in groups.values():
        place, message, _, level = group[0]
        if others := len({each.place.module for each in group}) - 1:
            message += f" (likewise in {_more_modules(others)})"
        causes = dict.fromkeys(index for each in group for index in each.causes)
        yield diagnosis(recording, kind, place, message, causes=causes, level=level)


def _more_modules(count: int) -> str:
    return f"{count:,} more module{'s' * (count > 1)}"


def name_owners(
    recording: Recording, parameters: Sequence[int], usage: Mapping[int, Status] | None = None
) -> list[str]:
    """Name the largest modules whose parameters are all among these, or else were not used."""
    chosen, usage = set(parameters), usage or parameter_usage(recording)
    are_unused = usage.get(parameters[0]) is Status.NOT_RUN
    mixed = {
        module
        for index, use in usage.items()
        if index not in chosen
        if use is not Status.NOT_RUN or (are_unused and recording.nodes[index].tracked)
        for module in lineage(recording.nodes[index].module or "")
    }
    names = []
    for index in parameters:
        node = recording.nodes[index]
        whole = [module for module in lineage(node.module or "") if module not in mixed]
        names.append(whole[-1] if whole else node.parameter or "")
    return list(dict.fromkeys(names))


def shortened(names: Sequence[str], limit: int = _MAX_LISTED, width: int = _MAX_WIDTH) -> str:
    """List the first name, and as many more as fit."""
    lengths = itertools.accumulate(len(name) + 2 for name in names[:limit])
    shown = max(sum(length <= width for length in lengths), 1)
    rest = len(names) - shown
    return ", ".join(names[:shown]) + (f" and {rest:,} more" if rest > 0 else "")
