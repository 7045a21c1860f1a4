"""A part of a run as one event, and back: the curves as scalars, and the rest as JSON."""

from __future__ import annotations

import dataclasses
import functools
import json
import math
import struct
from typing import Any

from ..._data.findings import Finding
from ..._data.run import CURVES, Curves, LossPoint, Run
from . import wire

TAG = "_graphlog_run"  # it has the mark that `records.scan` looks for
PLUGIN = "fairseq_graphlog"  # TensorBoard has none of this name, and so shows nothing

_FLOAT = struct.Struct("<f")
_PREFIXES = {f"layer_{name}": name for name in CURVES}


def encode(part: Run) -> bytes:
    """Return the event of a part, at the step of its curves."""
    step, values = part.last_update or 0, []
    for curve, layers in part.curves.items():
        for layer, points in layers.items():
            for step, value in points:  # noqa: B007
                values.append(_scalar_opening(curve, layer) + _single(value))
    fields = {**vars(part), "findings": list(map(vars, part.findings))}
    del fields["curves"]
    text = json.dumps(fields, separators=(",", ":"))
    values.append(wire.string_value(TAG, PLUGIN, text.encode()))
    return wire.event(step, wire.message(wire.EVENT_SUMMARY, b"".join(values)))


@functools.lru_cache(maxsize=1024)
def _scalar_opening(curve: str, layer: str) -> bytes:
    """Return the bytes of a scalar that come before its number."""
    value = wire.text(wire.VALUE_TAG, f"layer_{curve}/{layer}") + wire.VALUE_SIMPLE_KEY
    return wire.message(wire.SUMMARY_VALUE, value + bytes(_FLOAT.size))[: -_FLOAT.size]


def _single(value: float) -> bytes:
    try:
        return _FLOAT.pack(value)
    except OverflowError:
        return _FLOAT.pack(math.copysign(math.inf, value))


def decode(values: list[bytes], step: int) -> Run | None:
    """Return the part in an event's summary values, if it is one. Raise ValueError if damaged."""
    if not values or wire.find_message(values[-1], wire.VALUE_TAG) != TAG.encode():
        return None
    try:
        fields = json.loads(wire.find_message(values[-1], wire.VALUE_TENSOR, wire.TENSOR_STRING))
        part = Run(**_known(Run, fields))
        part.unwatched = tuple(part.unwatched)
        part.findings = [
            Finding(**_known(Finding, {**each, "affected": tuple(each["affected"])}))
            for each in fields["findings"]
        ]
        part.recorded = {int(update): tag for update, tag in part.recorded.items()}
        part.steps = {int(update): each for update, each in part.steps.items()}
        part.loss = [LossPoint(*each) for each in part.loss]
        part.curves = _curves(values[:-1], step)
    except (LookupError, TypeError, AttributeError, RecursionError, struct.error) as error:
        raise ValueError("not a part of a run") from error
    return part


def _known(kind: type, fields: dict[str, Any]) -> dict[str, Any]:
    """Leave out the fields that a later release has added."""
    return {x.name: fields[x.name] for x in dataclasses.fields(kind) if x.name in fields}


def _curves(values: list[bytes], step: int) -> Curves:
    curves: Curves = {}
    for value in values:
        curve, layer = _name(value[: -_FLOAT.size])
        if curve is not None:
            (number,) = _FLOAT.unpack(value[-_FLOAT.size :])
            curves.setdefault(curve, {})[layer] = [(step, number)]
    return curves


@functools.lru_cache(maxsize=1024)
def _name(opening: bytes) -> tuple[str | None, str]:
    tag = wire.find_message(opening + bytes(_FLOAT.size), wire.VALUE_TAG)
    prefix, _, layer = tag.decode(errors="replace").partition("/")
    return _PREFIXES.get(prefix), layer
