"""The two graphs of a diff, and which of their parts depend on the batch or on chance."""

from __future__ import annotations

import collections
import functools

from ..._data.families import CASTS
from ..._data.graph import RETURNED, GraphData, Kind, Node, Shape, Status, lineage
from ..._data.metrics import FLOPS
from ..._data.walk import downstream_of, parameters_of, readers_of, upstream_of
from ..._view.build import renumbered
from .changes import is_number
from .unwrapping import Unwrapped

_LOOKUPS = frozenset({"embedding", "index_select"})  # they turn indices into activations
_FLOATS = ("float", "bfloat", "complex")
_COLLECTIONS = frozenset({"ModuleList", "ModuleDict"})


class Side:
    """One of the two graphs, with its nodes sorted into three sets.

    `activations` are the floating-point inputs and weights, and what is computed from them.
    `masks` are all else that the batch decides: masks, but also lengths and indices.
    `useful` nodes lead to an output or to an op with weights. The others only feed the log.
    """

    def __init__(self, graph: GraphData, other: GraphData) -> None:
        self.graph, self.nodes, self.modules = graph, graph.nodes, graph.modules
        self.is_old = graph.is_first_release
        self.inputs = _inputs(graph)
        self.children: dict[str, list[str]] = collections.defaultdict(list)
        for name in filter(None, graph.modules):
            self.children[lineage(name)[1]].append(name)
        nodes, self.readers = graph.nodes, readers_of(graph.nodes)
        # An input that only one batch has is a mask, whatever its dtype.
        optional = self.inputs.keys() - _inputs(other).keys()
        optional = optional if optional < self.inputs.keys() else set()
        roots = [i for i, node in enumerate(nodes) if node.kind in (Kind.INPUT, Kind.PARAMETER)]
        seeds = [i for i in roots if nodes[i].path not in optional]
        seeds += [i for i, node in enumerate(nodes) if node.op in _LOOKUPS]
        self.activations = downstream_of(self.readers, filter(self._is_real, seeds), self._is_real)
        self.masks = downstream_of(self.readers, roots) - self.activations
        outputs = [i for i, node in enumerate(nodes) if node.kind is Kind.OUTPUT]
        self.weighted = [i for i in range(len(nodes)) if parameters_of(nodes, i)]
        self.useful = upstream_of(nodes, outputs + self.weighted if outputs else range(len(nodes)))

    @functools.cached_property
    def skipped_layers(self) -> set[str]:
        """The members of a list that did not run, as under LayerDrop, and all under them."""
        skipped = set()
        for name, info in self.modules.items():
            if name and info.status is Status.NOT_RUN:
                is_list = bool(self.children[name]) and name in self.lists
                if lineage(name)[1] in skipped or self.is_layer(name) or is_list:
                    skipped.add(name)
        return skipped

    @functools.cached_property
    def op_numbers(self) -> dict[int, int]:
        """For each op of which its module has several, which of them it is, from 1."""
        alike = collections.defaultdict(list)
        for index in sorted(self.activations):
            alike[self.nodes[index].module, self.nodes[index].op].append(index)
        return {
            i: number for each in alike.values() if each[1:] for number, i in enumerate(each, 1)
        }

    def may_branch(self) -> bool:
        """Tell whether Python code may have looked at the batch, as in `if mask.any()`."""
        nodes = (self.nodes[index] for index in self.masks)
        return any(n.kind is Kind.OP and (n.shapes == ((),) or not n.shapes) for n in nodes)

    def ran(self, module: str) -> bool:
        return self.modules[module].status is not Status.NOT_RUN

    def is_layer(self, name: str) -> bool:
        """Tell whether a module is a member of a list or a dict of modules."""
        parent, _, attribute = name.rpartition(".")
        return is_number(attribute) or (bool(name) and self.modules[parent].type in _COLLECTIONS)

    @functools.cached_property
    def lists(self) -> set[str]:
        """The lists and dicts of modules, and the modules with numbered, like children."""
        found = {name for name, info in self.modules.items() if info.type in _COLLECTIONS}
        for name, children in self.children.items():
            is_numbered = all(is_number(each.rpartition(".")[2]) for each in children)
            if is_numbered and len({self.modules[each].type for each in children}) == 1:
                found.add(name)
        return found

    def _is_real(self, index: int) -> bool:
        """Tell whether a node holds real numbers, also if they are quantized to integers."""
        node = self.nodes[index]
        is_rounded = node.op in CASTS and node.dtypes != ("bool",)
        return is_rounded or bool(node.metrics.get(FLOPS.name)) or bool(float_dtype(node))


class Pair:
    """A graph from before a change and one from after it."""

    def __init__(self, before: GraphData, after: GraphData) -> None:
        before, after = _without_result_names(before), _without_result_names(after)
        self.has_grouped_order = any(
            x.has_grouped_order or x.is_first_release for x in (before, after)
        )
        one, other = Unwrapped(before, after), Unwrapped(after, before)
        # What both files lack makes no difference between them.
        self.flattened = one.flattened ^ other.flattened
        self.unchecked = one.unchecked ^ other.unchecked
        old = self.before = Side(one.graph, other.graph)
        new = self.after = Side(other.graph, one.graph)
        self.shared = [name for name in new.modules if name in old.modules]
        self.skipped_layers = old.skipped_layers | new.skipped_layers
        self.has_old_file = old.is_old or new.is_old
        has_failed = any(x.kind == Status.FAILED.value for x in before.findings + after.findings)
        self.is_complete = before.cut_short_at is after.cut_short_at is None and not has_failed
        self.batches_match = old.inputs == new.inputs and bool(old.inputs)
        self.masks_may_differ = old.may_branch() or new.may_branch() or not self.batches_match


def float_dtype(node: Node) -> str:
    """Return the dtype of a node's first floating-point output, or "" if it has none."""
    return next((each for each in node.dtypes if each.startswith(_FLOATS)), "")


def _without_result_names(graph: GraphData) -> GraphData:
    """Leave out the outputs that only name a result. They are no part of the computation."""
    kept = [i for i, n in enumerate(graph.nodes) if n.op != RETURNED or n.kind is not Kind.OUTPUT]
    return graph if len(kept) == len(graph.nodes) else renumbered(graph, kept)


def _inputs(graph: GraphData) -> dict[tuple[str, ...], Shape]:
    return {n.path: n.shapes[0] for n in graph.nodes if n.kind is Kind.INPUT and n.shapes}
