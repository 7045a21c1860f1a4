"""Takes the wrappers out of a graph of release 0.1, which drew them as modules of the model."""

from __future__ import annotations

import collections
from dataclasses import replace
from typing import NamedTuple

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


class Unwrapped(NamedTuple):
    """A graph with the plain model's names, and the modules of which it knows too little."""

    graph: GraphData
    flattened: frozenset[str] = frozenset()  # their weights were one flat tensor, or a part of it
    unchecked: frozenset[str] = frozenset()  # their gradients could not be followed


def unwrapped(graph: GraphData, other: GraphData) -> Unwrapped:
    """Return the graph as today's release would name it. `other` fills in what it does not say."""
    if not graph.is_first_release:
        return Unwrapped(graph)
    names, wrappers = _plain_names(graph, other)
    called = {
        each
        for side, plain_name in ((graph, names), (other, {}))
        for node in side.nodes
        if node.kind is Kind.OP and node.module is not None
        for each in lineage(plain_name.get(node.module, node.module))
    }
    modules: dict[str, ModuleInfo] = {}
    flattened: set[str] = set()
    unchecked: set[str] = set()
    for old, info in graph.modules.items():
        if old not in wrappers:
            name = names[old]
            around = {graph.modules[each].type for each in lineage(old) if each in wrappers}
            counterpart = other.modules.get(name, info)
            ties = tuple(_plain_weight(each, names) for each in info.tied_to)
            modules[name] = replace(info, type=_plain_type(info, counterpart), tied_to=ties)
            if around & _FLATTEN:
                flattened.add(name)
                # It could not tell whether such weights were used, only whether ops ran.
                if name not in called or info.status is Status.NO_GRADIENT:
                    modules[name].status = counterpart.status
            is_sharded = name in flattened or info.type == _SHARDED_PREFIX + modules[name].type
            if is_sharded or _COMPILES in around or not unchecked.isdisjoint(lineage(name)):
                unchecked.add(name)
    plain = replace(
        graph,
        modules=modules,
        nodes=[_plain_node(node, names, wrappers, modules) for node in graph.nodes],
        root=_plain_box(graph.root, names),
        findings=tuple(
            replace(
                each,
                module=names.get(each.module, each.module),
                affected=tuple(_plain_weight(weight, names) for weight in each.affected),
            )
            for each in graph.findings
        ),
    )
    return Unwrapped(plain, frozenset(flattened), frozenset(unchecked))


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


def _plain_type(info: ModuleInfo, counterpart: ModuleInfo) -> str:
    return (
        counterpart.type
        if any(info.type == each + counterpart.type for each in _PREFIXES)
        else info.type
    )


def _plain_weight(name: str, names: dict[str, str]) -> str:
    module, _, attribute = name.rpartition(".")
    return f"{names.get(module, module)}.{attribute}".lstrip(".")


def _plain_box(box: Box, names: dict[str, str]) -> Box:
    children = [each if isinstance(each, int) else _plain_box(each, names) for each in box.children]
    return Box(box.label, box.kind, children, box.module and names[box.module])


def _plain_node(
    node: Node, names: dict[str, str], wrappers: set[str], modules: dict[str, ModuleInfo]
) -> Node:
    """Return a node with the plain model's names."""
    if node.module is None:
        return node
    module, op = names[node.module], node.op
    if node.kind is Kind.OP and node.module in wrappers:
        # Compiled code is now named after its module. A wrapper's other ops are not drawn.
        op = modules[module].type if op == _COMPILES else "identity"
    return replace(
        node,
        op=op,
        module=module,
        parameter=node.parameter and _plain_weight(node.parameter, names),
    )
