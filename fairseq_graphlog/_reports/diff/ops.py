"""Ops that were added, removed or reordered, and the settings of those that stayed."""

from __future__ import annotations

import collections
import itertools
import math
from typing import Any, Iterator, Sequence

from ..._data.arguments import format_argument
from ..._data.families import RESHAPES, names
from ..._data.graph import Node
from ..._data.walk import parameters_of
from .changes import Change, call_text, change_in, joined
from .pair import Pair, Side
from .steps import AlignedModules, AlignedSteps, Step

_AXES = frozenset({"dim", "dim0", "dim1", "dims", "start_dim", "end_dim", "axis", "diagonal"})
_OF_THE_MACHINE = frozenset({"device", "dtype", "non_blocking", "pin_memory", "memory_format"})
_OF_THE_MASK = frozenset({"is_causal", "enable_gqa"})  # an explicit mask makes these needless
_OPERANDS = frozenset({"other", ""})
_CAN_SPLIT_AN_AXIS = RESHAPES - names("flatten squeeze unsqueeze")


def compare(pair: Pair, aligned: AlignedModules) -> Iterator[Change]:
    for module, steps in aligned.items():
        messages = list(_changed_heads(pair, steps))
        for old, new in steps.pairs:
            messages += _changed_settings(pair, old, new)
        # A step that ended early lacks ops though the code is the same.
        if pair.is_complete:
            messages += _new_order(steps) if steps.is_reordered else _edits(steps)
        yield from (change_in(module, message) for message in messages)


def _new_order(steps: AlignedSteps) -> Iterator[str]:
    old, new = ([step for step in each if step.is_useful] for each in (steps.old, steps.new))
    for end in (-1, 0):  # leave out the common end, then the common start
        while old and new and old[end].name == new[end].name:
            del old[end], new[end]
    if old and new:
        yield f"the order is now {_text(new)}; it was {_text(old)}"
    elif old or new:
        yield f"now runs {_text(new)}" if new else f"no longer runs {_text(old)}"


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
    return joined(words)


def _changed_settings(pair: Pair, before: Step, after: Step) -> Iterator[str]:
    """Say which settings of an op changed, if any did."""
    if before.node is None or after.node is None or not (before.is_useful or after.is_useful):
        return
    if after.name == "generation":  # it stands for a search, whose length is no setting
        return
    old, new = _arguments(before.node), _arguments(after.node)
    has_one_mask = pair.masks_may_differ and before.reads_mask != after.reads_mask
    found = []
    for name in {**new, **old}:
        was, now = old[name], new[name]
        texts = [", ".join(map(format_argument, each)) or "default" for each in (was, now)]
        is_incidental = name in _OF_THE_MACHINE or (has_one_mask and name in _OF_THE_MASK)
        if is_incidental or texts[0] == texts[1]:
            continue
        if was and now:
            is_change = _is_setting(pair, name, before, after, was, now)
        else:
            shown_by = pair.before if was else pair.after
            is_change = bool(name) and _is_never_hidden(pair, shown_by, (was or now)[0])
        if is_change:
            found.append(f"{name} {texts[0]} -> {texts[1]}".lstrip())
    if found:
        yield f"`{after.name}` has {', '.join(found)}"


def _changed_heads(pair: Pair, steps: AlignedSteps) -> Iterator[str]:
    """Say if features are split differently. Only that shows hand-written attention's heads."""
    old, new = _splits(pair.before, steps.before), _splits(pair.after, steps.after)
    for width in sorted(old.keys() & new.keys()):
        if old[width] != new[width]:
            was, now = (f"{width // each[width]} x {each[width]}" for each in (old, new))
            yield f"splits its {width} features into {now} in place of {was}"


def _splits(side: Side, steps: Sequence[Step]) -> dict[int, int]:
    """Map the size of a last axis to the smallest part that a reshape splits it into."""
    splits: dict[int, int] = {}
    for step in steps:
        if step.node and step.node.inputs and step.name in _CAN_SPLIT_AN_AXIS:
            operand = side.nodes[step.node.inputs[0][0]]
            whole, parts = ((n.shapes[0] or ()) if n.shapes else () for n in (operand, step.node))
            is_split = len(whole) > 1 and len(parts) > 2 and 1 < parts[-1] <= whole[-1]
            if is_split and whole[-1] % parts[-1] == 0 and whole != parts:
                splits[whole[-1]] = min(parts[-1], splits.get(whole[-1], whole[-1]))
    return splits


def _arguments(node: Node) -> dict[str, tuple[Any, ...]]:
    """Return the values by their names. All unnamed ones are under ""."""
    found: dict[str, tuple[Any, ...]] = collections.defaultdict(tuple)
    for name, value in node.arguments:
        found[name] += (value,)
    return found


def _scalars(value: Any) -> list[Any]:
    """Flatten lists and slices."""
    return [x for each in value for x in _scalars(each)] if isinstance(value, tuple) else [value]


def _is_never_hidden(pair: Pair, shown_by: Side, value: Any) -> bool:
    """Tell whether the other graph would show this value too, had the op been given it."""
    if shown_by.is_old and not (pair.before.is_old and pair.after.is_old):
        return value is True
    # A number may have been a tensor there, or a list too long to show.
    return value is True or (isinstance(value, str) and value.isidentifier())


def _is_setting(pair: Pair, name: str, before: Step, after: Step, was: Any, now: Any) -> bool:
    """Tell whether two values of an argument differ for another reason than the batch."""
    if None in _scalars((was, now)):  # a withheld number
        return False
    old, new = (
        [x for x in _scalars(value) if type(x) in (int, float) and -math.inf < x < math.inf]
        for value in (was, now)
    )
    if name in _AXES or not (old or new):
        return True
    if after.is_layout:  # x[:, 0] and x[:, -1]
        return len(old) == len(new) and {*old, *new} <= {0, -1}
    if parameters_of(pair.after.nodes, after.node_index):
        return True
    if pair.has_old_file and name in _OPERANDS and after.key.module is None:
        return False  # a count of tokens, or a loss scale
    # In an old file every size shows, and in a new one a size that happens to equal a setting.
    sizes = _batch_sizes(pair.before, before), _batch_sizes(pair.after, after)
    differing = [(a, b) for a, b in zip(old, new) if a != b]
    return len(old) != len(new) or not all(a in sizes[0] and b in sizes[1] for a, b in differing)


def _batch_sizes(side: Side, step: Step) -> set[float]:
    """Return the numbers that code may derive from the shapes of the batch and of this op."""
    node = side.nodes[step.node_index]
    shapes = [*side.inputs.values(), *node.shapes]
    shapes += [shape for source, _ in node.inputs[:1] for shape in side.nodes[source].shapes]
    sizes = {size + more for shape in shapes for size in shape or () for more in (-1, 0, 1)}
    sizes |= {a * b for shape in shapes for a, b in itertools.combinations(shape or (), 2)}
    scales = (size**power for size in sizes if size > 0 for power in (1, -1, 0.5, -0.5))
    return {float(f"{each:g}") for each in scales}
