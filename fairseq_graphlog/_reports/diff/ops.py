"""Ops that came, went or changed places, and the settings of those that stayed."""

from __future__ import annotations

import collections
import difflib
from typing import Iterator, Mapping, Sequence

from .changes import Change, listed
from .pair import Pair
from .sequences import Step, one_pass, steps_by_module
from .settings import changed_settings, changed_splits


def compare(pair: Pair) -> Iterator[Change]:
    before, after = steps_by_module(pair.before), steps_by_module(pair.after)
    ran_in_both = before.keys() & after.keys()
    for name in pair.shared:
        if _is_comparable(pair, name, before, after):
            old, new = (
                [step for step in steps.get(name, ()) if step.node or step.name in ran_in_both]
                for steps in (before, after)
            )
            yield from (Change(name, each) for each in _differences(pair, old, new))
    if None in ran_in_both:
        for message in _differences(pair, before[None], after[None]):
            yield Change("", f"outside the model, {message}")


def _is_comparable(pair: Pair, name: str, *steps: Mapping[str | None, object]) -> bool:
    old, new = pair.before.modules[name], pair.after.modules[name]
    is_replaced = old.type != new.type and not pair.after.children[name]
    both_ran = all(side.ran(name) for side in (pair.before, pair.after))
    return both_ran and not is_replaced and any(name in each for each in steps)


def _differences(pair: Pair, before: Sequence[Step], after: Sequence[Step]) -> Iterator[str]:
    yield from changed_splits(before, after)
    old, new = one_pass(before), one_pass(after)
    old_masks, new_masks = (
        collections.Counter(s.name for s in steps if s.applies_mask and pair.masks_may_differ)
        for steps in (old, new)
    )
    if pair.masks_may_differ:
        keeps_layout = pair.batches_match and old_masks == new_masks
        old, new = (
            one_pass([s for s in steps if not s.applies_mask and (keeps_layout or not s.is_layout)])
            for steps in (before, after)
        )
    matcher = difflib.SequenceMatcher(None, _keys(old), _keys(new), autojunk=False)
    edits = []
    for kind, start, end, new_start, new_end in matcher.get_opcodes():
        gone, come = old[start:end], new[new_start:new_end]
        if kind == "equal":
            for was, now in zip(gone, come):
                yield from changed_settings(pair, was, now)
        else:
            # Where one batch multiplies by its lengths, another may by a plain number.
            gone = [step for step in gone if step.name not in new_masks - old_masks]
            come = [step for step in come if step.name not in old_masks - new_masks]
            edits.append((_useful(gone), _useful(come), new[:new_start][-1:]))
    if pair.before.is_old != pair.after.is_old and _differ_only_in_layout_order(old, new):
        return  # release 0.1 may list a reshape at another place
    if pair.is_whole:  # a step that ended early lacks ops for no fault of the code
        yield from _edits(edits, _useful(old), _useful(new))


def _differ_only_in_layout_order(old: list[Step], new: list[Step]) -> bool:
    was, now = (_keys([step for step in steps if not step.is_layout]) for steps in (old, new))
    return was == now and sorted(_keys(old)) == sorted(_keys(new))


def _edits(
    edits: Sequence[tuple[list[Step], list[Step], list[Step]]], old: list[Step], new: list[Step]
) -> Iterator[str]:
    lost = collections.Counter(key for gone, _, _ in edits for key in _keys(gone))
    gained = collections.Counter(key for _, come, _ in edits for key in _keys(come))
    moved = lost & gained
    if moved:
        while old and new and _keys(old[-1:]) == _keys(new[-1:]):
            old, new = old[:-1], new[:-1]
        while old and new and _keys(old[:1]) == _keys(new[:1]):
            old, new = old[1:], new[1:]
        yield f"the order is now {_text(new)}; it was {_text(old)}"
        return
    for gone, come, previous in edits:
        where = f"after {_text(previous)}" if previous else "at its start"
        if gone and come:
            yield f"{_text(come)} in place of {_text(gone)}"
        elif come:
            yield f"now runs {_text(come, with_settings=True)} {where}"
        elif gone:
            yield f"no longer runs {_text(gone, with_settings=True)} {where}"


def _keys(steps: Sequence[Step]) -> list[tuple[str, bool]]:
    return [(step.name, step.node is None) for step in steps]


def _useful(steps: Sequence[Step]) -> list[Step]:
    return [step for step in steps if step.is_useful]


def _text(steps: Sequence[Step], with_settings: bool = False) -> str:
    words = []
    for step in steps:
        if step.node is None:
            words.append(step.name.rpartition(".")[2])
        elif with_settings and step.node.arguments and not step.is_layout:
            words.append(f"`{step.name}({step.node.arguments})`")
        else:
            words.append(f"`{step.name}`")
    return listed(words)
