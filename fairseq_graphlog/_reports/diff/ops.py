"""Compares the two listings of each module, and writes the lines that differ as a unified diff.

The lines are paired before any is named, and a pair shares its variable. So a new op changes the
line that reads it and no other, and an op that only ran earlier or later is no change.
"""

from __future__ import annotations

import collections
import difflib
import itertools
import math
from typing import Any, Callable, Hashable, Iterator, Sequence

from ..._data.families import COPIES, REPEATS, RESHAPES, names
from ..._data.graph import Argument
from ..table import printable
from .listing import CAST, LAYOUT, RETURN, Calls, Line, Listing, Need, Operand, comparable
from .pair import Change, Pair, float_dtype

_COMMUTATIVE = names("add mul multiply maximum minimum eq ne and or logical_and logical_or")
_AXES = frozenset({"dim", "dim0", "dim1", "dims", "start_dim", "end_dim", "axis", "diagonal"})
_OF_THE_MACHINE = frozenset({"device", "dtype", "non_blocking", "pin_memory", "memory_format"})
_OF_THE_MASK = frozenset({"is_causal", "enable_gqa"})  # an explicit mask makes these needless
_COPIES = COPIES | {CAST}
_CAN_SPLIT_AN_AXIS = RESHAPES - names("flatten squeeze unsqueeze")
# difflib's time grows with the square or the cube of repetitive lines, so it gets this many.
_WINDOW = 100
# These keep a change to a screen.
_MOST_LINES = 60
_MOST_PARTS = 5  # of an op. If it has more, its weights and settings show only if they changed


def changed_ops(pair: Pair) -> Iterator[Change]:
    """Yield a change for each module that runs other ops, from the first of its calls that does."""
    before, after = Calls(pair.before), Calls(pair.after)
    for name in pair.shared:
        is_other_class = pair.before.modules[name].type != pair.after.modules[name].type
        is_replaced = is_other_class and name not in pair.after.parents
        if is_replaced or not (pair.before.ran(name) and pair.after.ran(name)):
            continue
        was, now = before.on_activations(name), after.on_activations(name)
        for old_call, new_call in zip(was if len(was) == len(now) else was[:1], now):
            old = Listing(pair, pair.before, before, old_call).lines
            new = Listing(pair, pair.after, after, new_call).lines
            _list_changed_constants(pair, old, new)
            if lines := _Comparison(pair, *comparable(pair, old, new)).unified_diff():
                yield Change(name, "\n".join(["its ops changed", *lines]))
                break


def _list_changed_constants(pair: Pair, old: list[Line], new: list[Line]) -> None:
    """List the ops on masks and constants, where a difference must be one of the code.

    How many of them run may depend on the batch, or on a cache: one call makes what another reads.
    If either may differ, list only an op that was replaced or has another setting, as `triu`.
    """
    unlisted = [
        [x for x in lines if x.node and not x.is_listed and x.name not in _COPIES]
        for lines in (old, new)
    ]
    made = [sum(not x.given for x in lines) for lines in unlisted]
    read = [
        {x.source for y in z for x in y.operands if isinstance(x.source, str)} for z in (old, new)
    ]
    was, now = unlisted
    if made[0] == made[1] and read[0] == read[1] and pair.is_complete and not pair.masks_may_differ:
        if len(was) != len(now) or any(_differ(pair, *each) for each in zip(was, now)):
            for line in was + now:
                line.is_listed = line.is_useful
        return
    if len(was) != len(now):
        _excuse_weights(max(unlisted, key=len))
    _list_replaced(pair, unlisted)


def _differ(pair: Pair, one: Line, other: Line) -> bool:
    return one.name != other.name or bool(set(_changed_settings(pair, one, other)) - {"dtype"})


def _excuse_weights(lines: list[Line]) -> None:
    """The other call may read the result of these ops from a cache, and so not their weights."""
    for line in lines:
        line.operands = [
            x._replace(need=Need.INCIDENTAL) if _is_weight(x) and x.need is Need.OPTIONAL else x
            for x in line.operands
        ]


def _list_replaced(pair: Pair, unlisted: list[list[Line]]) -> None:
    """Pair the ops by their order or, if that may differ, by name. List those that differ."""
    sides = [[x for x in lines if x.given and x.name not in LAYOUT] for lines in unlisted]
    is_aligned = len(sides[0]) == len(sides[1]) and not pair.may_branch
    found: dict[str, tuple[list[Line], list[Line]]] = collections.defaultdict(lambda: ([], []))
    for side, lines in enumerate(sides):
        for line in lines:
            found["" if is_aligned else line.name][side].append(line)
    for was, now in found.values():
        for one, other in zip(was, now) if len(was) == len(now) else ():
            one.is_listed = other.is_listed = _differ(pair, one, other)


class _Comparison:
    """Two listings of one module, with their lines paired."""

    def __init__(self, pair: Pair, old: list[Line], new: list[Line]) -> None:
        self._pair, self._old, self._new = pair, old, new
        self._partners: dict[Line, Line] = {}  # for a line of the old listing, that of the new one
        self._variables: dict[Line, str] = {}
        self._counts: collections.Counter[str] = collections.Counter()
        self._pair_lines()

    def _pair_lines(self) -> None:
        """Pair by order what looks alike, and then the rest by ever less that they share."""
        old, new = self._old, self._new
        for i, j in _matches([*map(_outline, old)], [*map(_outline, new)]):
            self._partners[old[i]] = new[j]
        self._pair_rest(_outline)
        self._pair_rest(lambda line: line.name)
        self._pair_rest(
            lambda line: (line.child, *(self._partner(x.source) for x in line.operands))
        )

    def _pair_rest(self, key: Callable[[Line], Hashable]) -> None:
        taken = set(self._partners.values())
        free = collections.defaultdict(list)
        for line in reversed(self._new):
            if line not in taken:
                free[key(line)].append(line)
        for line in self._old:
            if line not in self._partners and (candidates := free[key(line)]):
                self._partners[line] = candidates.pop()

    def _partner(self, source: Line | str) -> Line | str:
        return source if isinstance(source, str) else self._partners.get(source, source)

    def unified_diff(self) -> list[str]:
        """Return the changed lines, their neighbours, and the lines that they read. Or none."""
        rows = self._rows()
        changed = [at for at, (sign, _) in enumerate(rows) if sign != " "]
        operands = (each for at in changed for each in rows[at][1].operands)
        read = {self._partner(each.source) for each in operands if each.need is Need.REQUIRED}
        shown = {at + step for at in changed for step in (-1, 0, 1) if 0 <= at + step < len(rows)}
        shown.update(at for at, (_, line) in enumerate(rows) if line in read)
        others = {**self._partners, **{new: old for old, new in self._partners.items()}}
        text: list[str] = []
        for at in sorted(shown):
            if text and at - 1 not in shown:
                text.append("  ...")
            if len(text) >= _MOST_LINES:
                rest = sum(each >= at for each in changed)
                return [*text, f"  ... and {rest:,} more changed lines"] if rest else text
            sign, line = rows[at]
            text.append(printable(f"{sign} {self._text(line, others.get(line))}"))
        return text

    def _rows(self) -> list[tuple[str, Line]]:
        """Return the lines of the new listing with their signs, and among them the removed ones."""
        same = set()
        removed = collections.defaultdict(list)  # by the last line before them that is the same
        previous = None
        for line in self._old:
            partner = self._partners.get(line)
            if partner and self._are_same(line, partner):
                same.add(previous := partner)
            elif partner or self._counts_alone(line):
                removed[previous].append(("-", line))
        paired = set(self._partners.values())
        rows = removed[None]
        for line in self._new:
            if line in same:
                rows += [(" ", line), *removed[line]] if line.is_useful else removed[line]
            elif line in paired or self._counts_alone(line):
                rows.append(("+", line))
        return rows

    def _counts_alone(self, line: Line) -> bool:
        """Tell whether an unpaired line is a change. A step that ended early just lacks ops."""
        return line.is_useful and self._pair.is_complete

    def _are_same(self, old: Line, new: Line) -> bool:
        if old.name != new.name:
            return not (self._counts_alone(old) or self._counts_alone(new))
        if not (old.is_useful and new.is_useful):
            return True
        return self._read_the_same(old, new) and not _changed_settings(self._pair, old, new)

    def _operands(self, line: Line, other: Line) -> list[tuple[Operand, bool]]:
        """Return the operands that matter in one line of a pair, and if the other has each too."""
        own, others = (
            [x._replace(source=self._partner(x.source)) for x in each.operands]
            for each in (line, other)
        )
        shared = {x[:2] for x in own} & {x[:2] for x in others}
        is_replaced = any(x.need is Need.OPTIONAL and x[:2] not in shared for x in others)
        needed = Need.OPTIONAL if is_replaced else Need.REQUIRED
        return [(x, x[:2] in shared) for x in own if x[:2] in shared or x.need <= needed]

    def _read_the_same(self, old: Line, new: Line) -> bool:
        was, now = self._operands(old, new), self._operands(new, old)
        if not all(is_shared for _, is_shared in was + now):
            return False
        if not (old.has_order and new.has_order) or _is_commutative(new):
            return True
        # Which masks and constants a call reads, and so their order, may depend on the batch.
        loose = {x[:2] for x, _ in was + now if new.child and x.need is not Need.REQUIRED}
        one, other = ([x[:2] for x, _ in each if x[:2] not in loose] for each in (was, now))
        may_repeat = self._pair.masks_may_differ or old.passes != new.passes or not new.node
        if may_repeat and len(one) != len(other):  # as in `stack([x] * length)`
            return list(dict.fromkeys(one)) == list(dict.fromkeys(other))
        return one == other

    def _text(self, line: Line, other: Line | None) -> str:
        """Write a line as code, as in `h2 = add(norm, x)`."""
        operands = [(each, False) for each in line.operands]
        settings = _settings(line)
        changed = list(settings)
        if other and other.name == line.name:
            old, new = (line, other) if line in self._partners else (other, line)
            operands, changed = self._operands(line, other), _changed_settings(self._pair, old, new)
        operands = [each for each in operands if each[0].need is not Need.UNREAD]
        count = len(operands) + len(settings)
        if count > _MOST_PARTS:
            operands = [x for x in operands if not (x[1] and _is_weight(x[0]))]
            settings = {name: settings[name] for name in changed if name in settings}
        parts = [self._variable(each.source) + each.output for each, _ in operands]
        parts += (str(Argument(name, value)) for name in settings for value in settings[name])
        text = ", ".join(parts if len(parts) >= count else [*parts, "..."])
        if line.name == RETURN:
            return f"{RETURN} {text}".rstrip()
        return f"{self._variable(line)} = {line.name}({text})"

    def _variable(self, source: Line | str) -> str:
        """Name a call's result after the child, and number the others as they are first shown."""
        source = self._partner(source)
        if isinstance(source, str):
            return source
        if source not in self._variables:
            stem = source.name.partition(".")[2].replace(".", "_") if source.child else ""
            stem = stem if stem.isidentifier() else "h"
            self._counts[stem] += 1
            count = self._counts[stem]
            suffix = str(count) if stem == "h" else f"_{count}" if count > 1 else ""
            self._variables[source] = stem + suffix
        return self._variables[source]


def _is_weight(operand: Operand) -> bool:
    return isinstance(operand.source, str) and "." in operand.source


def _outline(line: Line) -> Hashable:
    """Return what tells a line from most others, and does not depend on the pairing."""
    sources = (each.source for each in line.operands if each.need is Need.REQUIRED)
    return line.name, *sorted({x.name if isinstance(x, Line) else x for x in sources})


def _matches(old: Sequence[Hashable], new: Sequence[Hashable]) -> Iterator[tuple[int, int]]:
    """Yield the positions of the equal items that difflib pairs, one window after another."""
    i = j = 0
    while i < len(old) and j < len(new):
        a, b = old[i : i + _WINDOW], new[j : j + _WINDOW]
        matcher = difflib.SequenceMatcher(None, a, b, autojunk=False)
        blocks = [difflib.Match(0, 0, len(a))] if a == b else matcher.get_matching_blocks()
        found = [(x + step, y + step) for x, y, size in blocks for step in range(size)]
        if i + len(a) < len(old) or j + len(b) < len(new):
            found = found[: _WINDOW // 2]  # what lies beyond the window may undo the later ones
        yield from ((i + x, j + y) for x, y in found)
        x, y = found[-1] if found else (_WINDOW - 1, _WINDOW - 1)
        i, j = i + x + 1, j + y + 1


def _is_commutative(line: Line) -> bool:
    return line.name in _COMMUTATIVE and "alpha" not in _settings(line)


def _settings(line: Line) -> dict[str, tuple[Any, ...]]:
    """Return an op's arguments by name, with the unnamed ones under "".

    In place of the sizes of a reshape stands how it splits the last axis, since only that shows
    the heads of hand-written attention. `dtype` is there if the op changes it.
    """
    node, given = line.node, line.given
    if node is None or node.op == "generation":  # a search, whose length is no setting
        return {}
    found: dict[str, tuple[Any, ...]] = {}
    for name, value in node.arguments:
        is_size = node.op in RESHAPES | REPEATS and name not in _AXES
        if not (is_size or name in _OF_THE_MACHINE or line.name == CAST):
            found[name] = (*found.get(name, ()), value)
    if given is None or not (node.shapes and given.shapes):
        return found
    was, now = float_dtype(given), float_dtype(node)
    if line.name == CAST or (was and now and was != now):
        found["dtype"] = node.dtypes[:1]
    whole, parts = given.shapes[0] or (), node.shapes[0] or ()
    can_split = node.op in _CAN_SPLIT_AN_AXIS and len(whole) > 1 and len(parts) > 2
    if can_split and 1 < parts[-1] < whole[-1] and whole[-1] % parts[-1] == 0:
        found["last_axis"] = ((whole[-1] // parts[-1], parts[-1]),)
    return found


def _changed_settings(pair: Pair, old: Line, new: Line) -> list[str]:
    """Return the names of the settings that differ for another reason than batch or machine."""
    was, now = _settings(old), _settings(new)
    differing = [name for name in {**was, **now} if was.get(name) != now.get(name)]
    return [x for x in differing if _is_setting(pair, x, (old, new), was.get(x), now.get(x))]


def _is_setting(pair: Pair, name: str, lines: tuple[Line, Line], was: Any, now: Any) -> bool:
    old, new = (line.node for line in lines)
    assert old and new
    has_other_operands = len(old.inputs) != len(new.inputs)
    if name == "dtype":  # autocast has other rules on another kind of device
        is_same_device = old.device.partition(":")[0] == new.device.partition(":")[0]
        return is_same_device and not pair.is_other_precision
    if name == "last_axis":  # if its size differs, it may be a length
        return bool(was and now) and math.prod(was[0]) == math.prod(now[0])
    if name in _OF_THE_MASK and has_other_operands and pair.masks_may_differ:
        return False
    is_index = bool(was and now) and new.op in ("getitem", "setitem") and not has_other_operands
    if is_index and _blanked(was) != _blanked(now):  # x[1:] against x[:-1]
        return True
    if None in _scalars((was or (), now or ())):  # a withheld number
        return False
    if not (was and now):  # a number may have been a tensor there, or a list too long to show
        value = (was or now)[0]
        is_number = type(value) in (int, float) and not has_other_operands
        return bool(name) and (is_number or isinstance(value, (bool, str)))
    a, b = ([x for x in _scalars(each) if type(x) in (int, float)] for each in (was, now))
    if name in _AXES or not (a or b) or not pair.masks_may_differ:
        return str(was) != str(now)  # a NaN is not equal to itself
    if new.op in LAYOUT and not (is_index and set(b) <= set(now[0])):  # unless as in x[:, 0]
        return False
    # A size is withheld, unless it happens to equal a literal or a setting.
    return len(a) != len(b) or not _sizes(pair, *lines).issuperset(
        (x, y) for x, y in zip(a, b) if x != y
    )


def _scalars(value: Any) -> list[Any]:
    """Flatten lists and slices."""
    return [x for each in value for x in _scalars(each)] if isinstance(value, tuple) else [value]


def _blanked(value: Any) -> list[Any]:
    """Flatten an index, with None for each number."""
    return [each if isinstance(each, str) else None for each in _scalars(value)]


def _sizes(pair: Pair, old: Line, new: Line) -> set[tuple[float, ...]]:
    """Return the numbers that the same code may derive from the shapes of each graph."""
    was, now = pair.before.inputs, pair.after.inputs
    shapes = [(was[name], now[name]) for name in was.keys() & now.keys()]
    for one, other in ((old.node, new.node), (old.given, new.given)):
        shapes += zip(one.shapes, other.shapes) if one and other else ()
    sizes = set()
    for axes in ([*zip(one or (), other or ())] for one, other in shapes):
        sizes |= {(a + more, b + more) for a, b in axes for more in (-1, 0, 1)}
        sizes |= {(a * c, b * d) for (a, b), (c, d) in itertools.combinations(axes, 2)}
    return {
        tuple(float(f"{size**power:g}") for size in both)
        for both in sizes
        for power in ((1, -1, 0.5, -0.5) if min(both) > 0 else (1,))
    }
