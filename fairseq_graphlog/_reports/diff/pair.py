"""The two graphs of a diff, and what in them comes from the batch or from chance."""

from __future__ import annotations

import collections
import functools
from typing import Callable, Iterable

from ..._data.graph import GraphData, Kind, Node, Shape, Status, lineage
from ..._data.metrics import FLOPS
from ..._data.walk import parameters_of, upstream_of
from ..events.scopes import in_grouped_order
from .changes import is_number
from .unwrapping import unwrapped

_LOOKUPS = frozenset({"embedding", "index_select"})  # they turn indices into a signal
_COLLECTIONS = frozenset({"ModuleList", "ModuleDict"})


class Side:
    """One of the graphs.

    Its signal is the real numbers that come from weights or inputs. All else that the batch
    decides, such as masks, lengths and indices, is auxiliary.
    """

    def __init__(self, graph: GraphData, other: GraphData) -> None:
        self.graph, self.nodes, self.modules = graph, graph.nodes, graph.modules
        self.is_old = graph.is_first_release
        self.is_whole = graph.cut_short_at is None and all(
            each.kind != Status.FAILED.value for each in graph.findings
        )
        self.inputs = _inputs(graph)
        self.children: dict[str, list[str]] = collections.defaultdict(list)
        for name in filter(None, graph.modules):
            self.children[lineage(name)[1]].append(name)
        self._readers: list[list[int]] = [[] for _ in graph.nodes]
        for index, node in enumerate(graph.nodes):
            for source, _ in node.inputs:
                self._readers[source].append(index)
        # An input that only one batch has is a mask, whatever its dtype.
        optional = self.inputs.keys() - _inputs(other).keys()
        optional = optional if optional < self.inputs.keys() else set()
        roots = self._where(lambda n: n.kind in (Kind.INPUT, Kind.PARAMETER))
        seeds = [i for i in roots if self.nodes[i].path not in optional]
        self.signal = self._downstream(seeds + self._where(lambda n: n.op in _LOOKUPS), _is_real)
        self.auxiliary = self._downstream(roots, lambda node: True) - self.signal
        ends = self._where(lambda node: node.kind is Kind.OUTPUT)
        weighted = [i for i in range(len(self.nodes)) if parameters_of(self.nodes, i)]
        self.useful = upstream_of(self.nodes, ends + weighted if ends else range(len(self.nodes)))

    @functools.cached_property
    def skipped_layers(self) -> set[str]:
        """The members of a list that did not run, as under LayerDrop, and all under them."""
        skipped = set()
        for name, info in self.modules.items():
            if name and info.status is Status.NOT_RUN:
                parent, children = lineage(name)[1], self.children[name]
                is_member = self._is_collection(parent) or is_number(name.rpartition(".")[2])
                if parent in skipped or is_member or (children and self._is_collection(name)):
                    skipped.add(name)
        return skipped

    @functools.cached_property
    def may_branch(self) -> bool:
        """Tell whether Python may have asked about the batch, as in `if mask.any()`."""
        asked = (self.nodes[index] for index in self.auxiliary)
        return any(n.kind is Kind.OP and (n.shapes == ((),) or not n.shapes) for n in asked)

    def ran(self, module: str) -> bool:
        return self.modules[module].status is not Status.NOT_RUN

    def _is_collection(self, name: str) -> bool:
        children = self.children[name]
        is_list = all(is_number(each.rpartition(".")[2]) for each in children)
        are_alike = len({self.modules[each].type for each in children}) == 1
        return self.modules[name].type in _COLLECTIONS or (is_list and are_alike)

    def _where(self, test: Callable[[Node], bool]) -> list[int]:
        return [index for index, node in enumerate(self.nodes) if test(node)]

    def _downstream(self, seeds: Iterable[int], passes: Callable[[Node], bool]) -> set[int]:
        reached: set[int] = set()
        pending = list(seeds)
        while pending:
            index = pending.pop()
            if index not in reached and passes(self.nodes[index]):
                reached.add(index)
                pending += self._readers[index]
        return reached


class Pair:
    """A graph from before a change and one from after it."""

    def __init__(self, before: GraphData, after: GraphData) -> None:
        if before.has_grouped_order or after.has_grouped_order:
            before, after = in_grouped_order(before), in_grouped_order(after)
        one, other = unwrapped(before, after), unwrapped(after, before)
        before, after = one.graph, other.graph
        # Two old files have the same blind spots.
        self.flattened = one.flattened ^ other.flattened
        self.unchecked = one.unchecked ^ other.unchecked
        old, new = self.before, self.after = Side(before, after), Side(after, before)
        self.shared = [name for name in after.modules if name in before.modules]
        self.skipped_layers = old.skipped_layers | new.skipped_layers
        self.has_old_file = old.is_old or new.is_old
        self.is_whole = old.is_whole and new.is_whole
        self.batches_match = old.inputs == new.inputs and bool(old.inputs)
        self.masks_may_differ = old.may_branch or new.may_branch or not self.batches_match


def _inputs(graph: GraphData) -> dict[tuple[str, ...], Shape]:
    return {n.path: n.shapes[0] for n in graph.nodes if n.kind is Kind.INPUT and n.shapes}


def _is_real(node: Node) -> bool:
    is_heavy = bool(node.metrics.get(FLOPS.name))  # a quantized layer computes in integers
    return is_heavy or any(each.startswith(("float", "bfloat", "complex")) for each in node.dtypes)
