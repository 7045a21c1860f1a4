"""Each module's numbers as a frozen record."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass
from typing import Any, Iterable

from .._data.graph import GraphData, Shape, lineage
from .._data.messages import InputError
from .._view.totals import add_up


@dataclass(frozen=True)
class ModuleRecord:
    """One module and all modules under it, as in `Graph.modules`. What was not measured is None.

    Attributes:
        name: As in `named_modules()`, without wrappers such as DDP. "" is the model.
        type: The name of its class.
        status: "ok", "frozen", "not run", "no gradient", "zero gradient", "NaN", "not finite"
            or "failed".
        output_shape: Of its first output that is not a mask, a length or a scalar.
        parameters, trainable: Numbers of elements. A tied weight counts under its first owner.
        tied_to: The weights that it shares with an earlier owner outside it.
        flops: Of the forward pass. A multiply-add counts 2.
        forward_ms, backward_ms: Time on the device that did the work.
        kept_bytes: What its ops saved for the backward pass.
        output_rms, output_max, output_zeros: That output's root mean square, largest magnitude
            and share of zeros.
        weight_rms, gradient_rms: The root mean square of its parameters and of their gradients.
        update_ratio: The RMS of what the update added to its parameters, over theirs before it.
            It is estimated from samples of the large ones.
        difference: In a graph from `compare`, the RMS of its output's difference from the
            reference's, over the RMS of that. It is estimated from samples, except for the model.
    """

    name: str
    type: str
    status: str
    output_shape: Shape
    parameters: int
    trainable: int
    tied_to: tuple[str, ...]
    flops: int | None = None
    forward_ms: float | None = None
    backward_ms: float | None = None
    kept_bytes: int | None = None
    output_rms: float | None = None
    output_max: float | None = None
    output_zeros: float | None = None
    weight_rms: float | None = None
    gradient_rms: float | None = None
    update_ratio: float | None = None
    difference: float | None = None


FIELDS = tuple(each.name for each in dataclasses.fields(ModuleRecord))


def module_records(graph: GraphData) -> dict[str, ModuleRecord]:
    """Return each module's record. A metric that is no field of it shows only on the nodes."""
    measured = [name for name in graph.metrics if name in FIELDS]
    records = {}
    for name, totals in add_up(graph).modules.items():
        info = graph.modules[name]
        numbers: dict[str, Any] = {metric: totals.metrics.get(metric) for metric in measured}
        records[name] = ModuleRecord(
            name=name,
            type=info.type,
            status=info.status.value,
            output_shape=totals.shape,
            parameters=totals.parameters,
            trainable=totals.trainable,
            tied_to=totals.tied_to,
            **numbers,
        )
    return records


def check_fields(names: Iterable[str]) -> None:
    """Raise InputError for a name that is no field of a record."""
    for name in names:
        if name not in FIELDS:
            raise InputError(f"unknown field {name!r}; use one of {', '.join(FIELDS)}")


def chosen_records(
    graph: GraphData, depth: int | None = None, sort: str | None = None, module: str | None = None
) -> list[ModuleRecord]:
    """Return the records down to `depth` under `module`. Numbers sort with the largest first."""
    top = find_module(graph, module or "")
    records = [
        record
        for name, record in module_records(graph).items()
        if top in lineage(name) and (depth is None or lineage(name).index(top) <= depth)
    ]
    if sort is None:
        return records
    check_fields([sort])
    known = [record for record in records if getattr(record, sort) is not None]
    is_text = any(isinstance(getattr(record, sort), str) for record in known)
    known.sort(key=lambda record: _sort_key(getattr(record, sort)), reverse=not is_text)
    return known + [record for record in records if getattr(record, sort) is None]


def find_module(graph: GraphData, name: str) -> str:
    """Return a module's name in this graph, given that or its spelling with wrappers."""
    if name in graph.modules:
        return name
    for plain, info in graph.modules.items():
        if info.wrapped_name == name:
            return plain
    parent = next(each for each in lineage(name) if each in graph.modules)
    known = [each for each in graph.modules if each and each.rpartition(".")[0] == parent]
    hint = f"; {parent or 'the model'} has {', '.join(known[:12])}" if known else ""
    raise InputError(f"unknown module {name!r}{hint}")


def _sort_key(value: Any) -> Any:
    return float("inf") if value != value else value  # a NaN sorts as the largest
