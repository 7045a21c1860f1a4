"""The two graphs of a diff, and which of their parts depend on the batch or on chance."""

from __future__ import annotations

import collections
from dataclasses import dataclass

from ..._data.families import CASTS
from ..._data.graph import RETURNED, GraphData, Kind, Node, Shape, Status, lineage
from ..._data.messages import listed
from ..._data.metrics import FLOPS
from ..._data.walk import downstream_of, parameters_of, readers_of, upstream_of

_LOOKUPS = frozenset({"embedding", "index_select"})  # they turn indices into activations
_COLLECTIONS = frozenset({"ModuleList", "ModuleDict"})
# The share of the layers with weights that must compute in a dtype for it to be the run's. A
# choice: it allows for a head in float32, and does not take one block under autocast for the run.
_MOST_LAYERS = 0.75


@dataclass(frozen=True)
class Change:
    """One difference from the first graph to the second, as `Graph.diff` returns it.

    Attributes:
        module: The name of the module that changed. "" is the model and the code around it.
        message: What changed. If other modules changed in the same way, its first line ends with
            their names. Only a change of ops has further lines, which are those of a diff.
    """

    module: str
    message: str


class Side:
    """One of the two graphs, with its nodes sorted into three sets.

    `activations` are the floating-point inputs and weights, and what is computed from them.
    `masks` are all else that the batch decides: masks, but also lengths and indices.
    `useful` nodes lead to a result or to an op with weights. The others only feed the log.
    """

    def __init__(self, graph: GraphData, other: GraphData) -> None:
        self.graph, self.nodes, self.modules = graph, graph.nodes, graph.modules
        self.inputs = _input_shapes(graph)
        nodes, readers = graph.nodes, readers_of(graph.nodes)
        # An input that only one batch has is a mask, whatever its dtype.
        optional = self.inputs.keys() - _input_shapes(other).keys()
        optional = optional if optional < self.inputs.keys() else set()
        roots = [i for i, node in enumerate(nodes) if node.kind in (Kind.INPUT, Kind.PARAMETER)]
        seeds = [i for i in roots if nodes[i].path not in optional]
        seeds += [i for i, node in enumerate(nodes) if node.op in _LOOKUPS]
        self.activations = downstream_of(readers, filter(self._is_real, seeds), self._is_real)
        self.masks = downstream_of(readers, roots) - self.activations
        self.results = [
            i for i, x in enumerate(nodes) if x.kind is Kind.OUTPUT and x.op != RETURNED
        ]
        weighted = [i for i in range(len(nodes)) if parameters_of(nodes, i)]
        self.useful = upstream_of(
            nodes, self.results + weighted if self.results else range(len(nodes))
        )
        self.dtype = _usual_dtype([nodes[index] for index in weighted])
        self.weights: dict[str, dict[str, Node]] = collections.defaultdict(dict)  # by module
        for node in nodes:
            if node.kind is Kind.PARAMETER and node.parameter:
                module, _, attribute = node.parameter.rpartition(".")
                self.weights[module][attribute] = node
        self.parents = {lineage(name)[1] for name in self.modules if name}
        self.skipped_layers = self._skipped_layers()

    def may_branch(self) -> bool:
        """Tell whether Python code may have looked at the batch, as in `if mask.any()`."""
        nodes = (self.nodes[index] for index in self.masks)
        return any(n.kind is Kind.OP and (n.shapes == ((),) or not n.shapes) for n in nodes)

    def ran(self, module: str) -> bool:
        return module in self.modules and self.modules[module].status is not Status.NOT_RUN

    def is_layer(self, name: str) -> bool:
        """Tell whether a module is a member of a list or a dict of modules."""
        parent, _, attribute = name.rpartition(".")
        return attribute.isdecimal() or (bool(name) and self.modules[parent].type in _COLLECTIONS)

    def _skipped_layers(self) -> set[str]:
        """Return the members of a list that did not run, as under LayerDrop, and all under them."""
        lists = {lineage(name)[1] for name in self.modules if self.is_layer(name)}
        skipped = set()
        for name in self.modules:
            may_be_skipped = self.is_layer(name) or name in lists
            if name and not self.ran(name) and (may_be_skipped or lineage(name)[1] in skipped):
                skipped.add(name)
        return skipped

    def _is_real(self, index: int) -> bool:
        """Tell whether a node holds real numbers, also if they are quantized to integers."""
        node = self.nodes[index]
        is_rounded = node.op in CASTS and node.dtypes != ("bool",)
        return is_rounded or bool(node.metrics.get(FLOPS.name)) or bool(float_dtype(node))


class Pair:
    """A graph from before a change and one from after it."""

    def __init__(self, before: GraphData, after: GraphData) -> None:
        old = self.before = Side(before, after)
        new = self.after = Side(after, before)
        self.shared = [name for name in new.modules if name in old.modules]
        self.skipped_layers = old.skipped_layers | new.skipped_layers
        self.uneven_layers = _uneven_layers(old, new)
        has_failed = before.has_failed or after.has_failed
        self.is_complete = before.cut_short_at is after.cut_short_at is None and not has_failed
        self.batches_match = old.inputs == new.inputs and bool(old.inputs)
        self.may_branch = old.may_branch() or new.may_branch()
        self.masks_may_differ = self.may_branch or not self.batches_match
        self.is_other_precision = bool(old.dtype and new.dtype) and old.dtype != new.dtype


def _uneven_layers(old: Side, new: Side) -> set[str]:
    """Return the layers that only one graph has, and all of a list of which each ran others."""
    shared = old.modules.keys() & new.modules.keys()
    lists = {lineage(name)[1] for name in (old.skipped_layers ^ new.skipped_layers) & shared}
    return {
        name
        for side in (old, new)
        for name in side.modules
        if side.is_layer(name) and (name not in shared or lineage(name)[1] in lists)
    }


def float_dtype(node: Node) -> str:
    """Return the dtype of a node's first floating-point output, or "" if it has none."""
    return next((x for x in node.dtypes if x.startswith(("float", "bfloat", "complex"))), "")


def joined(words: list[str]) -> str:
    return listed(words, limit=10)


def _input_shapes(graph: GraphData) -> dict[tuple[str, ...], Shape]:
    return {n.path: n.shapes[0] for n in graph.nodes if n.kind is Kind.INPUT and n.shapes}


def _usual_dtype(weighted: list[Node]) -> str:
    """Return the dtype in which most layers with weights compute, which autocast decides too."""
    layers = [node for node in weighted if node.metrics.get(FLOPS.name)]
    counts = collections.Counter(map(float_dtype, layers))
    return next((each for each in counts if counts[each] >= _MOST_LAYERS * len(layers)), "")
