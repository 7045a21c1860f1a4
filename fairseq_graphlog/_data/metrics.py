"""What a number means. A graph carries its metrics, so reports need to know none by name."""

from __future__ import annotations

from dataclasses import dataclass
from enum import Enum
from typing import Callable, Mapping, MutableMapping


class Unit(str, Enum):
    """How a number is written."""

    COUNT = "count"
    MILLISECONDS = "ms"
    BYTES = "bytes"
    MAGNITUDE = "magnitude"
    SHARE = "share"


class Merge(str, Enum):
    """How the numbers of several ops become one."""

    SUM = "sum"  # in a folded loop, and in a module
    PEAK = "peak"  # a folded loop keeps the largest; a module is measured on its own


@dataclass(frozen=True)
class Metric:
    """One kind of number, as it is named in a module's record and titled in a table."""

    name: str
    title: str
    unit: Unit
    merge: Merge = Merge.SUM
    per_module: bool = True  # otherwise only nodes show it


# Those that checks, reports or the stored format refer to. Others may live in their probe's file.
FLOPS = Metric("flops", "FLOPs", Unit.COUNT)
FORWARD_MS = Metric("forward_ms", "Forward", Unit.MILLISECONDS)
BACKWARD_MS = Metric("backward_ms", "Backward", Unit.MILLISECONDS)
KEPT_BYTES = Metric("kept_bytes", "Kept", Unit.BYTES)
OUTPUT_BYTES = Metric("output_bytes", "Output size", Unit.BYTES, per_module=False)
OUTPUT_RMS = Metric("output_rms", "Output RMS", Unit.MAGNITUDE, Merge.PEAK)
OUTPUT_MAX = Metric("output_max", "Output max", Unit.MAGNITUDE, Merge.PEAK)
OUTPUT_ZEROS = Metric("output_zeros", "Output zeros", Unit.SHARE, Merge.PEAK)
WEIGHT_RMS = Metric("weight_rms", "Weight RMS", Unit.MAGNITUDE, Merge.PEAK)
GRADIENT_RMS = Metric("gradient_rms", "Gradient RMS", Unit.MAGNITUDE, Merge.PEAK)
UPDATE_RATIO = Metric("update_ratio", "Update ratio", Unit.MAGNITUDE, Merge.PEAK)
DIFFERENCE = Metric("difference", "Difference", Unit.MAGNITUDE, Merge.PEAK)

_BYTE_UNITS = ("B", "KiB", "MiB", "GiB", "TiB")


def merge_into(
    values: MutableMapping[str, float], more: Mapping[str, float], metrics: Mapping[str, Metric]
) -> None:
    """Add one node's numbers to another's, each by its own rule."""
    for name, value in more.items():
        if name not in values:
            values[name] = value
        elif metrics[name].merge is Merge.SUM:
            values[name] += value
        elif value > values[name] or value != value:  # a NaN is the largest
            values[name] = value


def short_count(number: float, thousands: str = "K") -> str:
    """Write a count with three digits, as in `4.21M`."""
    for prefix in ("", thousands, "M", "G", "T", "P"):
        if number < 999.5:
            return f"{number:.3g}{prefix}"
        number /= 1000
    return f"{number:.3g}E"


def format_value(value: float, unit: Unit) -> str:
    return FORMATTERS[unit](value)


def _format_bytes(value: float) -> str:
    power = min(max(int(value).bit_length() - 1, 0) // 10, len(_BYTE_UNITS) - 1)
    return f"{value / 1024**power:.{1 if power else 0}f} {_BYTE_UNITS[power]}"


FORMATTERS: dict[Unit, Callable[[float], str]] = {
    Unit.COUNT: "{:,}".format,
    Unit.MILLISECONDS: "{:,.2f} ms".format,
    Unit.BYTES: _format_bytes,
    Unit.MAGNITUDE: "{:.3g}".format,
    Unit.SHARE: "{:.1%}".format,
}
