"""Weights that were added, removed, tied or frozen, or that have another shape or dtype."""

from __future__ import annotations

import collections
import functools
from typing import Iterator, Mapping

from ..._data.graph import Kind, Node, Status, format_shape, lineage
from ..._data.text import listed
from .changes import MAX_LISTED, Change
from .pair import Pair, Side

_Weights = Mapping[str, Mapping[str, Node]]  # by module, then by attribute
_listed = functools.partial(listed, limit=MAX_LISTED)


def compare(pair: Pair) -> Iterator[Change]:
    before, after = (_weights(side, pair.flattened) for side in (pair.before, pair.after))
    for name in pair.shared:
        old, new = before[name], after[name]
        shapes = [
            f"{key} {_shape(old[key])} -> {_shape(new[key])}"
            for key in sorted(old.keys() & new.keys())
            if old[key].shapes != new[key].shapes
        ]
        if shapes:
            yield Change(name, _listed(shapes))
        yield from _lost_and_gained(pair, name, old, new)
    yield from _frozen_or_cast(pair, before, after)


def _weights(side: Side, left_out: frozenset[str]) -> _Weights:
    weights: dict[str, dict[str, Node]] = collections.defaultdict(dict)
    for node in side.nodes:
        if node.kind is Kind.PARAMETER and node.parameter:
            module, _, attribute = node.parameter.rpartition(".")
            if module not in left_out:
                weights[module][attribute] = node
    return weights


def _shape(node: Node) -> str:
    return format_shape(node.shapes[0] if node.shapes else None)


def _lost_and_gained(
    pair: Pair, name: str, old: Mapping[str, Node], new: Mapping[str, Node]
) -> Iterator[Change]:
    """Report lost and gained weights. A weight has one owner, so a tied one looks lost."""
    was, now = (each.modules[name].tied_to for each in (pair.before, pair.after))
    made, undone = [each for each in now if each not in was], [e for e in was if e not in now]
    for own, others, ties, tie, verb in (
        (old, new, made, "is now tied to", "loses"),
        (new, old, undone, "is no longer tied to", "gains"),
    ):
        keys = sorted(own.keys() - others.keys())
        if keys and ties:
            yield Change(name, f"{_listed(keys)} {tie} {_listed(ties)}")
        elif keys:
            yield Change(name, f"{verb} {_listed([f'{key} {_shape(own[key])}' for key in keys])}")
    # An old file's ties are only worked out from what ran.
    if made and undone and old.keys() == new.keys() and not pair.has_old_file:
        yield Change(name, f"is tied to {_listed(made)} in place of {_listed(undone)}")


def _frozen_or_cast(pair: Pair, before: _Weights, after: _Weights) -> Iterator[Change]:
    """Name the largest modules all of whose weights were frozen, unfrozen or cast alike."""
    freezing: dict[tuple[str, str], str] = {}
    casts: dict[tuple[str, str], str] = {}
    for name in pair.shared:
        for key in sorted(before[name].keys() & after[name].keys()):
            old, new = before[name][key], after[name][key]
            was, now = _is_frozen(pair.before, name, old), _is_frozen(pair.after, name, new)
            if was is not None and now is not None:
                freezing[name, key] = "" if was == now else "frozen" if now else "trained"
            cast = f"{'/'.join(new.dtypes)} in place of {'/'.join(old.dtypes)}"
            casts[name, key] = "" if old.dtypes == new.dtypes else cast
    for states in (freezing, casts):
        under = collections.defaultdict(set)
        for (name, _), state in states.items():
            for module in lineage(name):
                under[module].add(state)
        for (name, key), state in states.items():
            whole = [module for module in lineage(name) if under[module] == {state}]
            if state and whole:
                yield Change(whole[-1], f"its weights are now {state}")
            elif state:
                yield Change(name, f"{key} is now {state}")


def _is_frozen(side: Side, module: str, weight: Node) -> bool | None:
    """Tell whether a weight is frozen. None if the step did not use it, and so does not show it."""
    if weight.status is not Status.NOT_RUN:
        return weight.status is Status.FROZEN
    return None if side.modules[module].trainable else True
