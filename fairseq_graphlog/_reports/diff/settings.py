"""The arguments of an op that are settings, as opposed to sizes that the batch decides."""

from __future__ import annotations

import itertools
import re
from typing import Iterator, Sequence

from ..._data.graph import Node
from .pair import Pair, Side
from .sequences import RESHAPES, Step

_COMMA = re.compile(r", (?![^\[]*\])")  # but not inside a list
_NUMBER = re.compile(r"(?<![\w.])-?\d[\d.]*(?:e[-+]?\d+)?")
_AXES = frozenset({"dim", "dim0", "dim1", "dims", "start_dim", "end_dim", "axis", "diagonal"})
_OF_THE_MACHINE = frozenset({"device", "dtype", "non_blocking", "pin_memory", "memory_format"})
_OF_THE_MASK = frozenset({"is_causal", "enable_gqa"})  # an explicit mask makes these needless
_OPERANDS = frozenset({"other", ""})


def changed_settings(pair: Pair, before: Step, after: Step) -> Iterator[str]:
    if before.node is None or after.node is None or not (before.is_useful or after.is_useful):
        return
    if after.name == "generation":  # it stands for a search, whose length is no setting
        return
    old, new = _arguments(before.node), _arguments(after.node)
    has_one_mask = pair.masks_may_differ and before.reads_auxiliary != after.reads_auxiliary
    found = []
    for label in {**new, **old}:
        was, now = old.get(label), new.get(label)
        if was == now or label in _OF_THE_MACHINE or (has_one_mask and label in _OF_THE_MASK):
            continue
        if was is None or now is None:
            shown_by = pair.after if was is None else pair.before
            is_change = bool(label) and _is_never_hidden(pair, shown_by, was or now or "")
        else:
            is_change = "?" not in was + now and _is_setting(pair, label, before, after, was, now)
        if is_change:
            found.append(f"{label} {was or 'default'} -> {now or 'default'}".lstrip())
    if found:
        yield f"`{after.name}` has {', '.join(found)}"


def _is_never_hidden(pair: Pair, shown_by: Side, value: str) -> bool:
    """Tell whether the other graph would have shown this too, had the op been given it."""
    if shown_by.is_old and not (pair.before.is_old and pair.after.is_old):
        return value == "True"
    # A number may have been a tensor there, or a list too long to show.
    return value.isidentifier() and value not in ("False", "inf", "nan")


def changed_splits(before: Sequence[Step], after: Sequence[Step]) -> Iterator[str]:
    """Attention that is written by hand shows its heads only in how it cuts its features."""
    old, new = _splits(before), _splits(after)
    for width in sorted(old.keys() & new.keys()):
        if old[width] != new[width]:
            was, now = (f"{width // each[width]} x {each[width]}" for each in (old, new))
            yield f"splits its {width} features into {now} in place of {was}"


def _splits(steps: Sequence[Step]) -> dict[int, int]:
    """Map the size of a last axis to the smallest part that a reshape cuts it into."""
    splits: dict[int, int] = {}
    for step in steps:
        if step.name in RESHAPES and step.node and step.operand and step.operand.shapes:
            whole, parts = step.operand.shapes[0] or (), (*step.node.shapes, None)[0] or ()
            is_cut = len(whole) > 1 and len(parts) > 2 and 0 < parts[-1] <= whole[-1]
            if is_cut and whole[-1] % parts[-1] == 0 and whole != parts and parts[-1] > 1:
                splits[whole[-1]] = min(parts[-1], splits.get(whole[-1], whole[-1]))
    return splits


def _arguments(node: Node) -> dict[str, str]:
    """Return the values by their labels. Those without one share the label ""."""
    found: dict[str, list[str]] = {}
    for item in filter(None, _COMMA.split(node.arguments.text)):
        label, _, value = item.partition("=")
        is_labelled = label.isidentifier() and bool(value)
        found.setdefault(label if is_labelled else "", []).append(value if is_labelled else item)
    return {label: ", ".join(values) for label, values in found.items()}


def _is_setting(pair: Pair, label: str, before: Step, after: Step, was: str, now: str) -> bool:
    old, new = ([float(each) for each in _NUMBER.findall(text)] for text in (was, now))
    if label in _AXES or not (old or new):
        return True
    if after.is_layout:  # x[:, 0] and x[:, -1]
        return len(old) == len(new) and {*old, *new} <= {0, -1}
    if after.reads_weights:
        return True
    if pair.has_old_file and label in _OPERANDS and after.node and after.node.module is None:
        return False  # a count of tokens, or a loss scale
    # In an old file every size shows, and in a new one a size that happens to equal a setting.
    sizes = _batch_sizes(pair.before, before), _batch_sizes(pair.after, after)
    differing = [(a, b) for a, b in zip(old, new) if a != b]
    return len(old) != len(new) or not all(a in sizes[0] and b in sizes[1] for a, b in differing)


def _batch_sizes(side: Side, step: Step) -> set[float]:
    shapes = [*side.inputs.values()]
    shapes += [shape for node in (step.node, step.operand) if node for shape in node.shapes]
    sizes = {size + more for shape in shapes for size in shape or () for more in (-1, 0, 1)}
    sizes |= {a * b for shape in shapes for a, b in itertools.combinations(shape or (), 2)}
    scales = (size**power for size in sizes if size > 0 for power in (1, -1, 0.5, -0.5))
    return {float(f"{each:g}") for each in scales}
