"""Findings that only one of the graphs has."""

from __future__ import annotations

from typing import Iterator

from ..._data.findings import Finding
from ..._data.graph import Status
from .changes import Change, without_numbers
from .pair import Pair, Side

_FIRST_KINDS = frozenset(each.value for each in Status)  # release 0.1 looked for no others
_SEEN_ANYWHERE = (Status.NAN.value, Status.FAILED.value)  # in sharded and compiled code too


def compare(pair: Pair) -> Iterator[Change]:
    for side, other, verb in (
        (pair.after, pair.before, "new finding"),
        (pair.before, pair.after, "finding gone"),
    ):
        for finding in side.graph.findings:
            if _could_have(pair, other, finding) and not _has(other, finding):
                yield Change(finding.module, f"{verb} ({finding.kind}): {finding.message}")


def _has(side: Side, finding: Finding) -> bool:
    if finding.kind != Status.NOT_RUN.value:
        return _key(finding) in map(_key, side.graph.findings)
    # This kind lists unused weights, so compare those and not the module that it names.
    used = {node.parameter for node in side.nodes if node.status is not Status.NOT_RUN}
    kinds = {each.kind for each in side.graph.findings}
    return finding.kind in kinds and used.isdisjoint(finding.affected)


def _key(finding: Finding) -> tuple[str, ...]:
    """Identify a finding without its line, wording or layer number, which vary between runs."""
    return finding.kind, finding.op, *without_numbers(finding.module)


def _could_have(pair: Pair, other: Side, finding: Finding) -> bool:
    """Tell whether the other graph would show this finding if its step had the same fault."""
    if finding.kind == Status.NOT_RUN.value and pair.skipped_layers:
        return False
    if other.is_old and finding.kind not in _FIRST_KINDS:
        return False
    if finding.module in pair.unchecked and finding.kind not in _SEEN_ANYWHERE:
        return False
    return finding.module not in other.skipped_layers
