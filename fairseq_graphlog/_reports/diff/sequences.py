"""What each module did, in order: its own ops on the signal, and its calls of its children."""

from __future__ import annotations

import collections
from typing import NamedTuple, Optional, Sequence, Tuple

from ..._data.graph import Kind, Node, lineage
from ..._data.walk import parameters_of
from ..._view.way_back import NEXT_PASS
from .pair import Side


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


# They come and go with the machine, or stand for no op of the model.
_UNSEEN = {NEXT_PASS} | _names(
    "identity inferred to cpu cuda pin_memory type type_as float half bfloat16 double contiguous "
    "clone alias"
)
RESHAPES = _names("view reshape unflatten view_as reshape_as")
# They move values about. Their numbers are sizes, and a batch's shape can call for more of them.
_LAYOUT = RESHAPES | _names(
    "flatten squeeze unsqueeze transpose permute t T mT expand expand_as repeat getitem setitem "
    "narrow select slice pad split chunk unbind as_strided cat stack copy"
)
_APPLY_A_MASK = _names("masked_fill masked_select where index_put getitem setitem mul add sub")
_MOST = 0.6

Site = Tuple[str, Optional[str]]  # a name and its line of code, or None for a child


class Step(NamedTuple):
    """An op of a module, or a call of one of its children."""

    name: str
    node: Node | None = None  # None for a child
    operand: Node | None = None  # the op's first input
    reads_weights: bool = False
    reads_auxiliary: bool = False
    is_useful: bool = True  # otherwise it is only for logging, or for layers that were skipped

    @property
    def site(self) -> Site:
        return self.name, None if self.node is None else self.node.source

    @property
    def is_layout(self) -> bool:
        return self.node is not None and self.name.rstrip("_") in _LAYOUT

    @property
    def applies_mask(self) -> bool:
        return self.reads_auxiliary and self.name.rstrip("_") in _APPLY_A_MASK


def steps_by_module(side: Side) -> dict[str | None, list[Step]]:
    """Return the steps of each module that took any. None is the code around the model."""
    steps: dict[str | None, list[Step]] = collections.defaultdict(list)
    last_child: dict[str, str | None] = {}
    for index, node in enumerate(side.nodes):
        sources = [source for source, _ in node.inputs]
        if node.kind is not Kind.OP or node.op in _UNSEEN or node.inferred:
            continue
        if index not in side.signal and side.signal.isdisjoint(sources):
            continue
        step = Step(
            node.op,
            node,
            side.nodes[sources[0]] if sources else None,
            reads_weights=bool(parameters_of(side.nodes, index)),
            reads_auxiliary=not side.auxiliary.isdisjoint(sources),
            is_useful=index in side.useful,
        )
        steps[node.module].append(step)
        if node.module is not None:
            last_child[node.module] = None
            chain = lineage(node.module)
            for child, parent in zip(chain, chain[1:]):
                if last_child.get(parent) != child:
                    last_child[parent] = child
                    steps[parent].append(Step(child, is_useful=step.is_useful))
    return steps


def one_pass(steps: Sequence[Step]) -> list[Step]:
    """Keep the first pass of each loop, folded or not, and so a module's first call."""
    sites = [step.site for step in steps]
    last = {site: position for position, site in enumerate(sites)}
    looped = {step.site for step in steps if step.node is not None and step.node.repeats > 1}
    seen: dict[Site, int] = {}
    for position, site in enumerate(sites):
        if site in seen and site not in looped:
            # A helper may be called twice. In a loop, what lay between comes again too.
            between = set(sites[seen[site] : position])
            again = sum(last[each] >= position or each in looped for each in between)
            if again > _MOST * len(between):
                looped |= between
        seen[site] = position
    first = {site: position for position, site in reversed(list(enumerate(sites)))}
    return [s for at, s in enumerate(steps) if s.site not in looped or first[s.site] == at]
