"""Explains an out-of-memory error with the numbers of the last recorded step."""

from __future__ import annotations

from .._data.graph import GraphData
from .._data.metrics import KEPT_BYTES, Unit, format_value
from .._view.totals import add_up

_MAX_LISTED = 3


def is_out_of_memory(error: BaseException) -> bool:
    # The messages of CUDA, which fairseq looks for too, and of the CPU allocator.
    words = ("out of memory", "can't allocate memory")
    return isinstance(error, RuntimeError) and any(each in str(error) for each in words)


def memory_summary(graph: GraphData) -> str:
    """Name the modules that kept most for the backward pass, or return "" if that is unknown."""
    modules = add_up(graph).modules
    kept = {name: totals.metrics.get(KEPT_BYTES.name, 0) for name, totals in modules.items()}
    total = kept[""]
    if not total:
        return ""
    children: dict[str, list[str]] = {name: [] for name in kept}
    for name in filter(None, kept):
        children[name.rpartition(".")[0]].append(name)

    def parts(name: str) -> list[str]:
        """Split a module into its children if it keeps a large share, mostly through them."""
        inside = sum(kept[child] for child in children[name])
        if name and (kept[name] * 4 <= total or inside * 2 <= kept[name]):
            return [name]
        return [part for child in children[name] for part in parts(child)]

    largest = sorted(parts(""), key=kept.__getitem__, reverse=True)[:_MAX_LISTED]
    listed = ", ".join(f"{name} ({_size(kept[name])})" for name in largest if kept[name])
    summary = f"{graph.title} kept {_size(total)} for its backward pass"
    return f"{summary}, most of all in {listed}" if listed else summary


def _size(count: float) -> str:
    return format_value(count, Unit.BYTES)
