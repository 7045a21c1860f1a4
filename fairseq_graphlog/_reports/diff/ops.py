"""Ops that were added, removed or reordered, and the settings of those that stayed."""

from __future__ import annotations

from typing import Iterator, Sequence

from ..._data.text import listed
from .changes import MAX_LISTED, Change, change_in
from .naming import call_text
from .pair import Pair
from .settings import changed_heads, changed_settings
from .steps import AlignedModules, AlignedSteps, Step


def compare(pair: Pair, aligned: AlignedModules) -> Iterator[Change]:
    for module, steps in aligned.items():
        messages = list(changed_heads(pair, steps))
        for old, new in steps.pairs:
            messages += changed_settings(pair, old, new)
        # A step that ended early lacks ops though the code is the same.
        if pair.is_complete and not _is_artifact_of_old_file(pair, steps):
            messages += [_new_order(steps)] if steps.is_reordered else _edits(steps)
        yield from (change_in(module, message) for message in messages)


def _is_artifact_of_old_file(pair: Pair, steps: AlignedSteps) -> bool:
    """Tell whether only layout ops moved. Release 0.1 may list a reshape at another place."""
    if pair.before.is_old == pair.after.is_old:
        return False
    old, new = ([s.name for s in each if not s.is_layout] for each in (steps.old, steps.new))
    return old == new and sorted(s.name for s in steps.old) == sorted(s.name for s in steps.new)


def _new_order(steps: AlignedSteps) -> str:
    old, new = ([step for step in each if step.is_useful] for each in (steps.old, steps.new))
    for end in (-1, 0):  # leave out the common end, then the common start
        while old and new and old[end].name == new[end].name:
            del old[end], new[end]
    return f"the order is now {_text(new)}; it was {_text(old)}"


def _edits(steps: AlignedSteps) -> Iterator[str]:
    for removed, added, previous in steps.edits:
        where = f"after {_text([previous])}" if previous else "at its start"
        if removed and added:
            yield f"{_text(added)} in place of {_text(removed)}"
        elif added:
            yield f"now runs {_text(added, with_settings=True)} {where}"
        elif removed:
            yield f"no longer runs {_text(removed, with_settings=True)} {where}"


def _text(steps: Sequence[Step], with_settings: bool = False) -> str:
    words = []
    for step in steps:
        if step.node is None:
            words.append(step.name.rpartition(".")[2])
        elif with_settings and not step.is_layout:
            words.append(call_text(step.node))
        else:
            words.append(f"`{step.name}`")
    return listed(words, MAX_LISTED)
