"""Lists the steps of each module, and aligns them between the two graphs.

A step is one of the module's own ops on activations, or one call of a child.
"""

from __future__ import annotations

import collections
import itertools
from typing import Dict, Hashable, NamedTuple, Optional, Sequence

from ..._data import families
from ..._data.families import names
from ..._data.graph import Kind, Node, lineage
from ..._data.identity import KeyMaker, OpKey, align
from ..._view.way_back import NEXT_PASS
from .pair import Pair, Side

# These come and go with the machine, or stand for no op of the model. precision.py compares casts.
_IGNORED = families.COPIES | families.CASTS | {NEXT_PASS, "inferred"}
# The numbers of these are sizes, and a batch's shape can call for more of them.
_LAYOUT = (
    families.RESHAPES | families.TRANSPOSES | families.REPEATS | families.SPLITS
    | families.CONCATS | names("getitem setitem narrow select slice as_strided pad copy")
) - names("repeat_interleave")  # fmt: skip
_CAN_APPLY_A_MASK = names("masked_fill masked_select where index_put getitem setitem mul add sub")
_LOOP_SHARE = 0.6  # of the steps between two runs of a line, this many must run again in a loop


class Step(NamedTuple):
    """An op of a module, or a call of one of its children."""

    key: OpKey  # a call has the child as its module, and "" as its op
    is_useful: bool
    node: Node | None = None  # None for a call
    node_index: int = -1
    reads_mask: bool = False

    @property
    def name(self) -> str:
        return self.key.op or self.key.module or ""

    @property
    def site(self) -> Hashable:
        """What the passes of a loop have in common: the key without its occurrence."""
        return self.key[:3]

    @property
    def is_layout(self) -> bool:
        return self.key.op in _LAYOUT

    @property
    def is_repeated(self) -> bool:
        return self.key.occurrence > 0 or (self.node is not None and self.node.repeats > 1)

    @property
    def applies_mask(self) -> bool:
        return self.reads_mask and self.key.op in _CAN_APPLY_A_MASK


class Edit(NamedTuple):
    """Consecutive steps that only one of the graphs has."""

    removed: list[Step]
    added: list[Step]
    previous: Step | None  # the step before them


class AlignedSteps:
    """The steps of one module in both graphs.

    `before` and `after` hold all of them. `old` and `new` leave out those that the batch may
    decide, and each step of these two is either in `pairs` or, if it matters, in `edits`.
    """

    def __init__(self, pair: Pair, before: list[Step], after: list[Step]) -> None:
        self.before, self.after = before, after
        self.old, self.new = first_pass(before), first_pass(after)
        # Where one batch multiplies by its lengths, another may multiply by a plain number.
        more_masking: collections.Counter[str] = collections.Counter()
        if pair.masks_may_differ:
            more_masking.update(step.name for step in self.new if step.applies_mask)
            more_masking.subtract(step.name for step in self.old if step.applies_mask)
            was, now = (sorted(s.name for s in x if s.reads_mask) for x in (self.old, self.new))
            if not (pair.batches_match and was == now):
                before, after = ([s for s in each if not s.is_layout] for each in (before, after))
            self.old, self.new = (first_pass(without_masks(each)) for each in (before, after))
        self.pairs: list[tuple[Step, Step]] = []
        self.edits: list[Edit] = []
        for is_paired, run in itertools.groupby(matched(self.old, self.new), all):
            old, new = (list(filter(None, each)) for each in zip(*run))
            if is_paired:
                self.pairs += zip(old, new)
            else:
                removed = [s for s in old if s.is_useful and more_masking[s.name] <= 0]
                added = [s for s in new if s.is_useful and more_masking[s.name] >= 0]
                self.edits.append(Edit(removed, added, self.pairs[-1][1] if self.pairs else None))
        if pair.has_grouped_order:
            self._forget_moves()

    def _forget_moves(self) -> None:
        """Take the steps that only moved out of the edits. The edges still tell of a true move."""
        removed = collections.Counter(s.key[:2] for edit in self.edits for s in edit.removed)
        added = collections.Counter(s.key[:2] for edit in self.edits for s in edit.added)
        for side, moved in enumerate((removed & added, removed & added)):
            for steps in (edit[:2][side] for edit in self.edits):
                for step in steps.copy():
                    if moved[step.key[:2]]:
                        moved[step.key[:2]] -= 1
                        steps.remove(step)

    @property
    def is_reordered(self) -> bool:
        removed = {step.key[:2] for edit in self.edits for step in edit.removed}
        return any(step.key[:2] in removed for edit in self.edits for step in edit.added)


AlignedModules = Dict[Optional[str], AlignedSteps]  # None is the code around the model


def align_modules(pair: Pair) -> AlignedModules:
    """Align the steps of each module that ran in both graphs and was not replaced."""
    before, after = _steps_by_module(pair.before), _steps_by_module(pair.after)
    in_both = before.keys() & after.keys()
    aligned: AlignedModules = {}
    for name in pair.shared:
        is_other_class = pair.before.modules[name].type != pair.after.modules[name].type
        is_replaced = is_other_class and not pair.after.children[name]
        has_steps = name in before or name in after
        if has_steps and pair.before.ran(name) and pair.after.ran(name) and not is_replaced:
            old, new = (
                [step for step in steps.get(name, ()) if step.node or step.name in in_both]
                for steps in (before, after)
            )
            aligned[name] = AlignedSteps(pair, old, new)
    if None in in_both:
        aligned[None] = AlignedSteps(pair, before[None], after[None])
    return aligned


def matched(old: Sequence[Step], new: Sequence[Step]) -> list[tuple[Step | None, Step | None]]:
    """Pair steps by their names and order, since the source may have been edited."""
    matches = align([step.key for step in old], [step.key for step in new], same_code=False)
    return [(None if a is None else old[a], None if b is None else new[b]) for a, b in matches]


def without_masks(steps: Sequence[Step]) -> list[Step]:
    return [step for step in steps if not step.applies_mask]


def first_pass(steps: Sequence[Step]) -> list[Step]:
    """Keep the first pass of each loop, folded or not, and so a module's first call."""
    sites = [step.site for step in steps]
    last = {site: position for position, site in enumerate(sites)}
    looped = {step.site for step in steps if step.node is not None and step.node.repeats > 1}
    seen: dict[Hashable, int] = {}
    for position, site in enumerate(sites):
        if site in seen and site not in looped:
            # A helper may just be called twice. In a loop, the steps in between run again too.
            between = set(sites[seen[site] : position])
            again = sum(last[each] >= position or each in looped for each in between)
            if again > _LOOP_SHARE * len(between):
                looped |= between
        seen[site] = position
    first = {site: position for position, site in reversed(list(enumerate(sites)))}
    return [s for at, s in enumerate(steps) if s.site not in looped or first[s.site] == at]


def _steps_by_module(side: Side) -> dict[str | None, list[Step]]:
    steps: dict[str | None, list[Step]] = collections.defaultdict(list)
    current_child: dict[str, str | None] = {}
    keys = KeyMaker()
    for index, node in enumerate(side.nodes):
        sources = [source for source, _ in node.inputs]
        if node.kind is not Kind.OP or node.op in _IGNORED or node.inferred:
            continue
        if index not in side.activations and side.activations.isdisjoint(sources):
            continue
        key, is_useful = keys.key(node.module, node.op, node.position), index in side.useful
        reads_mask = not side.masks.isdisjoint(sources)
        steps[node.module].append(Step(key, is_useful, node, index, reads_mask))
        if node.module is not None:
            current_child[node.module] = None
            chain = lineage(node.module)
            for child, parent in zip(chain, chain[1:]):
                if current_child.get(parent) != child:
                    current_child[parent] = child
                    steps[parent].append(Step(keys.key(child, "", None), is_useful))
    return steps
