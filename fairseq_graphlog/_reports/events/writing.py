"""Writes a graph and its text for TensorBoard, through a writer or into a file of our own."""

from __future__ import annotations

import contextlib
import functools
import heapq
import importlib
import numbers
import os
import platform
import re
import time
from typing import Any, Iterator, Sequence

from ..._data.findings import WARNING, Finding
from ..._data.graph import GraphData
from ..._data.metrics import (
    DIFFERENCE,
    FLOPS,
    FORWARD_MS,
    KEPT_BYTES,
    UPDATE_RATIO,
    Unit,
    format_value,
    short_count,
)
from ..._data.run import Run
from ..._headroom import headroom
from ..._view.totals import Breakdown, Totals, add_up
from ..run_text import run_lines
from ..table import Column, Row, aligned, columns, found_at, notes, printable, rows
from . import stored, wire
from .graphdef import graph_def, marks_of, run_metadata
from .records import record
from .scopes import scopes_of

_PROFILE_TAG = "time_and_memory"
_TEXT_TAG = "graph"
_RUN_TAG = "about_the_run"  # the cards are in alphabetical order, and transformers has `args`


def check_destination(writer: Any, tag: str | None, step: int) -> None:
    if not hasattr(writer, "_get_file_writer"):
        kind = type(writer).__name__
        raise TypeError(f"writer must be torch's or tensorboardX's SummaryWriter, not {kind}")
    if tag is not None and not (isinstance(tag, str) and tag):
        raise TypeError(f"tag must be None or a string that is not empty, not {tag!r}")
    if not isinstance(step, numbers.Integral):
        raise TypeError(f"step must be an integer, not {step!r}")
    if not -(2**63) <= int(step) < 2**63:
        raise ValueError(f"step must fit into 64 bits, and {step} does not")


def write_graph(
    writer: Any, graph: GraphData, step: int, *, as_run_graph: bool, tag: str | None
) -> None:
    """Write a graph's events, and flush them at once: the process may be about to die."""
    send(writer, graph_events(graph, step, as_run_graph, tag)[0])


@headroom()
def graph_events(
    graph: GraphData, step: int, as_run_graph: bool, tag: str | None
) -> tuple[list[bytes], bytes]:
    """Return a graph's events, and the record in them."""
    scopes, marks = scopes_of(graph), marks_of(graph)
    kept = stored.encode(graph, scopes)
    definition = graph_def(graph, scopes, marks, kept)
    metadata = run_metadata(graph, scopes, marks)
    events = _as_run_graph(definition, metadata) if as_run_graph else []
    text = markdown(graph, step)
    # This card has its newest step on top. A title marks a step of the job itself.
    if as_run_graph or graph.title:
        events.append(_text(_TEXT_TAG, text))
    if tag is not None:
        inside = wire.message(wire.FUNCTION_GRAPH_DEF, definition)
        tagged = metadata + wire.message(wire.RUN_FUNCTION_GRAPHS, inside)
        value = wire.string_value(tag, stored.TAGGED_GRAPH_PLUGIN, tagged, b"1")
        events += [wire.message(wire.EVENT_SUMMARY, value), _text(f"{_TEXT_TAG}/{tag}", text)]
    when = wire.event(step, b"")
    return [when + event for event in events], kept


@headroom()
def redrawn_events(graph: GraphData, step: int) -> list[bytes]:
    """Return a default graph for TensorBoard alone. It has no record, so `load` passes it over."""
    scopes, marks = scopes_of(graph), marks_of(graph)
    definition, metadata = graph_def(graph, scopes, marks, b""), run_metadata(graph, scopes, marks)
    return [wire.event(step, each) for each in _as_run_graph(definition, metadata)]


def run_text_event(run: Run) -> bytes:
    first, *rest = map(_escaped, run_lines(run))
    findings = sorted(run.findings, key=lambda each: each.level != WARNING)
    blocks = [f"**{first}**", *(_paragraph(each, run) for each in findings), *rest]
    # At one step, so that TensorBoard's fast loader keeps only the newest.
    return wire.event(0, _text(_RUN_TAG, "\n\n".join(blocks)))


def _as_run_graph(definition: bytes, metadata: bytes) -> list[bytes]:
    profile = wire.text(wire.TAGGED_TAG, _PROFILE_TAG)
    profile += wire.message(wire.TAGGED_RUN_METADATA, metadata)
    return [
        wire.message(wire.EVENT_GRAPH_DEF, definition),
        wire.message(wire.EVENT_RUN_METADATA, profile),
    ]


def _text(tag: str, text: str) -> bytes:
    value = wire.string_value(tag, "text", text.encode("utf-8", "backslashreplace"))
    return wire.message(wire.EVENT_SUMMARY, value)


class EventFile:
    """An event file of our own, which is open only during a write.

    A SummaryWriter would fix the script's start method of multiprocessing, and its protobuf.
    """

    def __init__(self, folder: str) -> None:
        self._folder, self._path = os.path.abspath(folder), ""

    def append(self, events: list[bytes]) -> None:
        if not os.path.exists(self._path):  # the script may have cleared its folder
            now = time.time_ns()
            name = f"events.out.tfevents.{now // 10**9}.{platform.node()}.graph{now}"
            self._path = os.path.join(self._folder, name)
            os.makedirs(self._folder, exist_ok=True)
        with open(self._path, "ab", buffering=0) as file:
            if not (size := file.tell()):
                version = wire.text(wire.EVENT_FILE_VERSION, "brain.Event:2")
                events = [wire.event(0, version), *events]
            rest = memoryview(b"".join(map(record, events)))
            try:
                while rest:
                    rest = rest[file.write(rest) :]
            except OSError:
                file.truncate(size)  # TensorBoard reads nothing that follows half a record
                raise


def is_closed(writer: Any) -> bool:
    """A write would open it again, and tensorboardX may then overwrite its file of this second."""
    return getattr(writer, "file_writer", writer) is None and getattr(
        writer, "_write_to_disk", True
    )


def send(writer: Any, events: list[bytes], flush: bool = True) -> None:
    """Write events through a SummaryWriter."""
    file_writer = writer._get_file_writer()
    with _open_file(file_writer) as file:
        if file is not None:
            file.write(b"".join(map(record, events)))
            if flush:
                file.flush()
            return
    # torch's writer takes tensorboard's class of event, and tensorboardX's its own.
    is_torchs = type(file_writer).__module__.startswith("torch.")
    package = "tensorboard.compat" if is_torchs else "tensorboardX"
    kind = importlib.import_module(f"{package}.proto.event_pb2").Event
    for event in map(kind.FromString, events):
        file_writer.add_event(event, event.step, event.wall_time)
    if flush:
        file_writer.flush()


@contextlib.contextmanager
def _open_file(file_writer: Any) -> Iterator[Any]:
    """Yield the writer's own file under its own lock, or None if it is built otherwise.

    Through its queue, tensorboardX would not have written the events by the end of flush(),
    and a full disk would kill the thread that the job's scalars depend on.
    """
    event_writer: Any = getattr(file_writer, "event_writer", None)
    queue = None
    try:
        if hasattr(event_writer, "_ev_writer"):
            inner = event_writer._ev_writer
            lock, file = inner._lock, inner._py_recordio_writer._writer
        else:
            inner = event_writer._async_writer
            lock, file, queue = inner._lock, inner._writer._writer, inner._byte_queue
    except AttributeError:
        yield None
        return
    with lock:
        if queue is not None:  # its thread writes without the lock
            queue.join()
        yield file


# An underscore inside a word is no emphasis.
_MARKUP = re.compile(r"[\\`*\[\]<>&|#!~]|_(?:(?<![^\W_]_)|(?![^\W_]))")
_COST_METRICS = (FLOPS, FORWARD_MS, KEPT_BYTES)
_HEAVIEST = 5
_BRIEF = 160  # characters of a finding that is no warning


def markdown(graph: GraphData, step: int) -> str:
    breakdown = add_up(graph)
    warnings = [each for each in graph.findings if each.level == WARNING]
    others = [
        f"Note ({each.kind}): {each.message}" for each in graph.findings if each.level != WARNING
    ]
    count = {0: "no warnings", 1: "1 warning"}.get(len(warnings), f"{len(warnings)} warnings")
    if graph.modules[""].is_unseen and not warnings:
        count = "not seen, and so not checked"
    elif graph.update is not None and not warnings:
        count = "no warnings in this update"
    title = f"{graph.modules[''].type} at {graph.title or f'step {step}'}"
    blocks = [
        f"**{_escaped(title)}: {count}**",
        *(_paragraph(each, graph.run) for each in warnings),
        *(_escaped(each if len(each) <= _BRIEF else f"{each[:_BRIEF]}...") for each in others),
        _heaviest(graph, breakdown),
        *map(_escaped, notes(graph, breakdown)),
        *(_escaped(each) for each in others if len(each) > _BRIEF),
        _every_module(graph, breakdown),
    ]
    return "\n\n".join(filter(None, blocks))


def _paragraph(finding: Finding, run: Run | None) -> str:
    word = "Warning" if finding.level == WARNING else "Note"
    head = _escaped(f"{word} ({finding.kind}){found_at(finding, run)}")
    return f"**{head}:** {_escaped(finding.message)}"


def _heaviest(graph: GraphData, breakdown: Breakdown) -> str:
    """Return a table of the modules with the largest share of any total, children aside."""
    whole, modules = breakdown.whole, breakdown.modules
    shown = [each.name for each in _COST_METRICS if whole.metrics.get(each.name)]
    own = modules.copy()
    for name, totals in modules.items():
        if name and not graph.modules[name].is_companion:
            above = name.rpartition(".")[0]
            if (parent := own[above]) is modules[above]:  # only parents need a copy
                parent = own[above] = Totals(parent.parameters, metrics=parent.metrics.copy())
            parent.parameters -= totals.parameters
            for metric in shown:
                if metric in parent.metrics and metric in totals.metrics:
                    parent.metrics[metric] = max(parent.metrics[metric] - totals.metrics[metric], 0)
    parts = [[each.parameters / (whole.parameters or 1) for each in own.values()]]
    parts += [[x.metrics.get(m, 0) / whole.metrics[m] for x in own.values()] for m in shown]
    shares = {name: sorted(row, reverse=True) for name, row in zip(own, zip(*parts))}
    heaviest = heapq.nlargest(_HEAVIEST, own, key=shares.__getitem__)
    names = [x for x in heaviest if shares[x][0] > 1e-9]  # a difference of times is never quite 0
    found = [Row("Total", whole), *(Row(name or "(model)", own[name]) for name in names)]
    title = Column("Heaviest modules, without their children", lambda row: row.name)
    return _table([title, *_numbers(graph, shown)], found)


def _every_module(graph: GraphData, breakdown: Breakdown) -> str:
    wanted = (*_COST_METRICS, UPDATE_RATIO, DIFFERENCE)
    numbers = _numbers(graph, [each.name for each in wanted if each.name in graph.metrics])
    known = columns(graph, breakdown)
    words = [known[name] for name in ("name", "type", "output_shape")]
    return _table([*words, *numbers, known["status"]], rows(graph, breakdown))


def _numbers(graph: GraphData, metrics: Sequence[str]) -> list[Column]:
    def column(name: str) -> Column:
        title, unit = graph.metrics[name].title, graph.metrics[name].unit
        return Column(title, lambda row: _short(row.totals.metrics.get(name), unit), True)

    parameters = Column("Params", lambda row: _short(row.totals.parameters, Unit.COUNT), True)
    return [parameters, *map(column, metrics)]


def _table(shown: Sequence[Column], found: Sequence[Row]) -> str:
    """Return a block of code. In a narrow window, a Markdown table would break inside words."""
    return "\n".join(f"    {line}" for line in aligned(shown, found))


@functools.lru_cache(maxsize=4096)
def _short(value: float | None, unit: Unit) -> str:
    if value is None:
        return ""
    return short_count(value, "k") if unit is Unit.COUNT else format_value(value, unit)


@functools.lru_cache(maxsize=4096)
def _escaped(text: str) -> str:
    return _MARKUP.sub(lambda match: f"&#{ord(match[0])};", printable(text))
