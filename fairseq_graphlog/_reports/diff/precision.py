"""Casts that change the values, and ops that run in another dtype."""

from __future__ import annotations

import collections
from typing import Hashable, Iterator

from ..._data.families import CASTS, names
from ..._data.graph import Edge, Kind, Node
from ..._data.metrics import FLOPS
from .changes import Change, again, change_in
from .dataflow import Dataflow, Operand, Tracer, unchanged_operands
from .naming import Namer, ancestry
from .pair import Pair, Side, float_dtype

# For each dtype, the others that hold all of its values.
_WIDER = {
    "float16": {"float32", "float64", "complex64", "complex128"},
    "bfloat16": {"float32", "float64", "complex64", "complex128"},
    "float32": {"float64", "complex64", "complex128"},
    "float64": {"complex128"},
    "complex64": {"complex128"},
}
_CAN_CAST = CASTS | names("copy")
_MOST = 0.75  # of the layers with weights must compute in a dtype for it to be the run's


def compare(pair: Pair, flow: Dataflow) -> Iterator[Change]:
    of_weights = _changed_dtypes(pair, flow, Kind.PARAMETER)
    explained = of_weights | _changed_dtypes(pair, flow, Kind.INPUT)
    was, now = _dtype_of_run(pair.before), _dtype_of_run(pair.after)
    if was and now and was != now:
        explained |= {was, now}
        if not of_weights:  # otherwise modules.py says so
            yield Change("", f"now computes in {now} in place of {was}")
    if explained:  # in a run of another precision, the code's casts to float32 have other effects
        explained.add("float32")
    yield from _cast_changes(flow, explained)
    for old, new in flow.readers.values():
        was, now = float_dtype(old.node), float_dtype(new.node)
        # Autocast has other rules on another kind of device.
        is_same_device = old.node.device.partition(":")[0] == new.node.device.partition(":")[0]
        starts_here = new.dtypes and old.dtypes == new.dtypes and is_same_device
        if was and now and was != now and starts_here and not {was, now} <= explained:
            yield change_in(new.node.module, f"`{new.node.op}` now runs in {now} in place of {was}")


def _changed_dtypes(pair: Pair, flow: Dataflow, kind: Kind) -> set[str]:
    """Return the old and the new dtypes of the inputs, or the weights, whose dtype changed."""
    dtypes = set()
    for old, new in flow.new_of.items():
        if pair.after.nodes[new].kind is kind:
            was, now = float_dtype(pair.before.nodes[old]), float_dtype(pair.after.nodes[new])
            if was and now and was != now:
                dtypes |= {was, now}
    return dtypes


def _dtype_of_run(side: Side) -> str:
    """Return the dtype in which most layers with weights compute, which autocast decides too."""
    nodes = [side.nodes[i] for i in side.weighted if side.nodes[i].metrics.get(FLOPS.name)]
    counts = collections.Counter(map(float_dtype, nodes))
    return next((dtype for dtype, count in counts.items() if count >= _MOST * len(nodes)), "")


class _Casts:
    """What the casts between a producer and a reader do to the values."""

    def __init__(self, operand: Operand) -> None:
        self.producer, self.start = operand.producers[0], operand.dtype
        casts, end = [], self.start
        for node in operand.way or ():
            if node.op in _CAN_CAST and node.dtypes and node.dtypes[0] != end:
                end = node.dtypes[0]
                casts.append((end, node))
        # A dtype on the way matters only if it loses more than the first and the last do.
        kept = [each for each in casts if not (_holds(each[0], self.start) or _holds(each[0], end))]
        if kept or end != self.start:
            kept.append(casts[-1])
        self.dtypes = list(dict.fromkeys(dtype for dtype, _ in kept))
        self.first = kept[0][1] if kept else None
        self.is_lossless = all(_holds(dtype, self.start) for dtype in self.dtypes)

    def __str__(self) -> str:
        return " and ".join(f"back to {x}" if x == self.start else f"to {x}" for x in self.dtypes)


def _holds(wide: str, narrow: str) -> bool:
    return wide == narrow or wide in _WIDER.get(narrow, ())


def _cast_changes(flow: Dataflow, explained: set[str]) -> Iterator[Change]:
    """Give one change for the tensors that a line of code now casts in the same, other way."""
    by_line: dict[Hashable, dict[Edge, Change]] = collections.defaultdict(dict)
    for old, new in flow.readers.values():
        for was, now in unchanged_operands(old, new):
            # If the producers differ in dtype, the change lies upstream.
            if was.dtype != now.dtype or not (was.is_activation or was.dtype in _WIDER):
                continue
            before, after = _Casts(was), _Casts(now)
            is_explained = {was.dtype, *before.dtypes, *after.dtypes} <= explained
            is_lossless = before.is_lossless and after.is_lossless
            op_widens_anyway = is_lossless and old.node.dtypes == new.node.dtypes
            cast = after.first or before.first
            if cast and before.dtypes != after.dtypes and not (is_explained or op_widens_anyway):
                line = cast.module, cast.source, str(before), str(after)
                by_line[line][after.producer] = _cast_change(flow.new, cast, before, after)
    for first, *others in (each.values() for each in by_line.values()):
        yield Change(first.module, first.message + again(len(others)))


def _cast_change(tracer: Tracer, cast: Node, before: _Casts, after: _Casts) -> Change:
    module = next(x for x in ancestry(cast.module) if x is None or x in tracer.side.modules)
    name, node = Namer(tracer, module).tensor(after.producer), tracer.side.nodes[after.producer[0]]
    is_made_here = node.kind is Kind.OP and module in ancestry(node.module)
    if is_made_here and not (node.module == module and node.shapes[1:]):
        name = f"the output of {name}"
    if not after.dtypes:
        return change_in(module, f"no longer casts {name} {before}")
    ending = f"; it was cast {before}" if before.dtypes else ""
    return change_in(module, f"now casts {name} {after}{ending}")
