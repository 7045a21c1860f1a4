"""Checks that a graph from a file holds together, so that no report needs to."""

from __future__ import annotations

import itertools
import keyword
import operator
import re
from typing import Any, Iterable, Mapping

from ..._data.findings import INFO, WARNING
from ..._data.graph import GraphData, Kind, Shape
from ..._data.metrics import Metric, Unit

_NONE = type(None)
_NODE_TYPES = {
    **dict.fromkeys(("op", "name", "device", "source"), (str,)),
    **dict.fromkeys(("module", "parameter"), (str, _NONE)),
    **dict.fromkeys(("uncounted", "inferred"), (bool,)),
}
_METRIC_NAME = re.compile(r"[a-z]\w*", re.ASCII)
# A metric becomes a field of a module's record, beside these.
_TAKEN = ("name", "type", "status", "output_shape", "parameters", "trainable", "tied_to")
_LARGEST = 2**100
_chain = itertools.chain.from_iterable


def check_graph(graph: GraphData) -> None:
    """Raise ValueError, naming the part that is wrong."""
    _check_nodes(graph)
    _check_modules(graph)
    _check_boxes(graph)
    _check_metrics(graph)
    for each in graph.findings:
        texts = (each.kind, each.module, each.op, each.source, each.message, *each.affected)
        _require(_are(texts, str) and each.level in (WARNING, INFO), "findings")
    _require(_are([graph.is_first_release], bool), "release")
    _require(_are([graph.title, *graph.notes, *graph.gaps], str), "notes")
    _require(graph.cut_short_at is None or _are_counts([graph.cut_short_at]), "limit on ops")


def _check_nodes(graph: GraphData) -> None:
    nodes = graph.nodes
    for name, types in _NODE_TYPES.items():
        _require(_are(map(operator.attrgetter(name), nodes), *types), f"nodes' {name}")
    _require(_are(_chain(node.dtypes for node in nodes), str), "dtypes")
    _require(_are(_chain(node.path for node in nodes), str), "names")
    _require(_are_shapes(_chain(node.shapes for node in nodes)), "shapes")
    _require(_are_counts(node.repeats for node in nodes), "repeats")
    edges = list(_chain(node.inputs for node in nodes))
    _require(_are_counts((source for source, _ in edges), len(nodes)), "edges")
    _require(_are_counts(slot for _, slot in edges), "edges")
    _require(_are_counts(_chain(node.causes for node in nodes), len(graph.findings)), "causes")
    _require({node.module for node in nodes} <= {None, *graph.modules}, "nodes' modules")
    weights = (node for node in nodes if node.kind is Kind.PARAMETER)
    _require(all(n.parameter and n.module is not None and n.shapes for n in weights), "parameters")


def _check_modules(graph: GraphData) -> None:
    _require(next(iter(graph.modules), None) == "", "modules")
    seen = {""}
    for name, info in graph.modules.items():
        _require(name.rpartition(".")[0] in seen, "order of modules")
        seen.add(name)
        names = [info.type, info.wrapped_name, *info.tied_to, *info.unmeasured]
        _require(_are(names, str), "modules' names")
        _require(_are_counts([info.parameters, info.trainable]), "counts of parameters")
        _require(_are_shapes([info.output_shape]), "modules' shapes")
        _require(_are_counts(info.inputs.values(), len(graph.nodes)), "modules' inputs")
        edges = info.outputs.values()
        is_edge = _are_counts(_chain(edges)) and all(i < len(graph.nodes) for i, _ in edges)
        _require(is_edge, "modules' outputs")


def _check_boxes(graph: GraphData) -> None:
    for box in graph.root.walk():
        _require(_are([box.label], str) and (box.module or "") in graph.modules, "boxes")
        _require(_are([box.module], str, _NONE), "boxes")


def _check_metrics(graph: GraphData) -> None:
    for name, metric in graph.metrics.items():
        is_free = name not in _TAKEN and not keyword.iskeyword(name)
        _require(is_free and bool(_METRIC_NAME.fullmatch(name)), "metrics' names")
        _require(_are([metric.title], str), "metrics' titles")
    measured = [node.metrics for node in graph.nodes] + [m.metrics for m in graph.modules.values()]
    _require(all(_are_measured(each, graph.metrics) for each in measured), "numbers")


def _are_measured(values: Mapping[str, Any], metrics: Mapping[str, Metric]) -> bool:
    """Tell whether these are numbers of known metrics. Only a statistic may be NaN or inf."""
    for name, value in values.items():
        if name not in metrics or type(value) not in (int, float):
            return False
        is_statistic = metrics[name].unit in (Unit.MAGNITUDE, Unit.SHARE) and type(value) is float
        if not (-_LARGEST < value < _LARGEST or is_statistic):
            return False
    return True


def _are(values: Iterable[Any], *types: type) -> bool:
    return set(map(type, values)) <= set(types)


def _are_counts(values: Iterable[Any], end: int = _LARGEST) -> bool:
    listed = list(values)
    return _are(listed, int) and min(listed, default=0) >= 0 and max(listed, default=-1) < end


def _are_shapes(shapes: Iterable[Shape]) -> bool:
    sizes = list(_chain(filter(None, shapes)))
    return _are(sizes, int) and max(map(abs, sizes), default=0) < 2**63


def _require(holds: bool, part: str) -> None:
    if not holds:
        raise ValueError(f"something is wrong with its {part}")
