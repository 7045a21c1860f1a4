"""Takes the wrappers out of a graph of release 0.1, which drew them as modules of the model."""

from __future__ import annotations

import collections
from dataclasses import replace

from ..._data.findings import Finding
from ..._data.graph import Box, GraphData, Kind, ModuleInfo, Node, Status, lineage

_COMPILES = "OptimizedModule"
_FLATTEN = frozenset({"FullyShardedDataParallel", "FlattenParamsWrapper"})
# By class, since that is all that such a file says of a module.
_WRAPPERS = _FLATTEN | {
    *(_COMPILES, "DataParallel", "DistributedDataParallel", "ShardedDataParallel"),
    *("LegacyDistributedDataParallel", "ModuleProxyWrapper"),
    *("ActivationWrapper", "CheckpointWrapper", "OffloadWrapper"),
}
_SHARDED_PREFIX = "FSDP"  # `fully_shard` and `replicate` put one before a class's name
_PREFIXES = (_SHARDED_PREFIX, "Replicate", "DDP")


class Unwrapped:
    """A graph as today's release would name it. `other` fills in what an old file does not say."""

    def __init__(self, graph: GraphData, other: GraphData) -> None:
        self.graph = graph
        self.flattened: set[str] = set()  # modules whose weights were part of one flat tensor
        self.unchecked: set[str] = set()  # modules whose gradients could not be followed
        if graph.is_first_release:
            self._names, self._wrappers = _plain_names(graph, other)
            self._modules = self._plain_modules(graph, other)
            self.graph = replace(
                graph,
                modules=self._modules,
                nodes=list(map(self._plain_node, graph.nodes)),
                root=self._plain_box(graph.root),
                findings=tuple(map(self._plain_finding, graph.findings)),
            )

    def _plain_modules(self, graph: GraphData, other: GraphData) -> dict[str, ModuleInfo]:
        with_ops = {self._names[name] for name in _modules_with_ops(graph)}
        called = {each for name in with_ops | _modules_with_ops(other) for each in lineage(name)}
        modules = {}
        for old, info in graph.modules.items():
            if old in self._wrappers:
                continue
            name = self._names[old]
            around = {graph.modules[each].type for each in self._wrappers & set(lineage(old))}
            counterpart = other.modules.get(name, info)
            plain = modules[name] = replace(info, tied_to=self._plain_weights(*info.tied_to))
            if any(info.type == prefix + counterpart.type for prefix in _PREFIXES):
                plain.type = counterpart.type
            if around & _FLATTEN:
                self.flattened.add(name)
                # It could not tell whether such weights were used, only whether ops ran.
                if name not in called or info.status is Status.NO_GRADIENT:
                    plain.status = counterpart.status
            is_sharded = name in self.flattened or info.type == _SHARDED_PREFIX + plain.type
            if is_sharded or _COMPILES in around or not self.unchecked.isdisjoint(lineage(name)):
                self.unchecked.add(name)
        return modules

    def _plain_weights(self, *names: str) -> tuple[str, ...]:
        parts = (name.rpartition(".") for name in names)
        return tuple(
            f"{self._names.get(owner, owner)}.{key}".lstrip(".") for owner, _, key in parts
        )

    def _plain_node(self, node: Node) -> Node:
        if node.module is None:
            return node
        module, op = self._names[node.module], node.op
        if node.kind is Kind.OP and node.module in self._wrappers:
            # Compiled code is now named after its module. A wrapper's other ops are not drawn.
            op = self._modules[module].type if op == _COMPILES else "identity"
        parameter = node.parameter and self._plain_weights(node.parameter)[0]
        return replace(node, op=op, module=module, parameter=parameter)

    def _plain_box(self, box: Box) -> Box:
        children = [x if isinstance(x, int) else self._plain_box(x) for x in box.children]
        return Box(box.label, box.kind, children, box.module and self._names[box.module])

    def _plain_finding(self, finding: Finding) -> Finding:
        module = self._names.get(finding.module, finding.module)
        return replace(finding, module=module, affected=self._plain_weights(*finding.affected))


def _modules_with_ops(graph: GraphData) -> set[str]:
    return {node.module for node in graph.nodes if node.kind is Kind.OP and node.module is not None}


def _plain_names(graph: GraphData, other: GraphData) -> tuple[dict[str, str], set[str]]:
    """Return each module's name in the plain model, and the wrappers, which share theirs."""
    children = collections.Counter(lineage(name)[1] for name in graph.modules if name)
    known, names, wrappers = _wrappers_in(other), {"": ""}, set()
    for old, info in graph.modules.items():
        parent, _, attribute = old.rpartition(".")
        if old:
            is_inner = parent in wrappers
            names[old] = names[parent] if is_inner else f"{names[parent]}.{attribute}".lstrip(".")
        counterpart = None if other.is_first_release else other.modules.get(names[old])
        is_users_class = counterpart is not None and counterpart.type == info.type
        if (info.type in _WRAPPERS and not is_users_class) or old in known:
            if children[old] == 1:
                wrappers.add(old)
            elif old and not children[old]:  # what it wraps is listed under an earlier parent
                wrappers.add(old)
                names[old] = names[parent]
    return names, wrappers


def _wrappers_in(graph: GraphData) -> set[str]:
    """Return the wrappers that a newer graph left out. It knows their subclasses too."""
    found = set()
    for name, info in graph.modules.items():
        if info.wrapped_name:
            parent = name.rpartition(".")[0]
            outside = lineage(graph.modules[parent].wrapped_name or parent) if name else ()
            found.update(set(lineage(info.wrapped_name)[1:]).difference(outside))
    return found
