"""Writes a graph through torch's or tensorboardX's SummaryWriter, or into a file of its own."""

from __future__ import annotations

import contextlib
import importlib
import numbers
import os
import platform
import time
from pathlib import Path
from typing import Any, Iterator

from ..._data.graph import GraphData
from ..._headroom import headroom
from . import wire
from .graphdef import graph_def, run_metadata
from .marks import marks_of
from .records import record
from .scopes import scopes_of
from .stored import TAGGED_GRAPH_PLUGIN
from .text import markdown

_PROFILE_TAG = "time_and_memory"
_TEXT_TAG = "graph"
_DT_STRING = 7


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
    _send(writer._get_file_writer(), _events(graph, step, as_run_graph, tag))


def write_file(
    folder: str, graph: GraphData, step: int, *, as_run_graph: bool, tag: str | None
) -> None:
    """Write a graph into a new event file.

    A SummaryWriter would fix the script's start method of multiprocessing, and its protobuf.
    """
    now = time.time_ns()
    start = wire.double(wire.EVENT_WALL_TIME, now / 1e9)
    start += wire.text(wire.EVENT_FILE_VERSION, "brain.Event:2")
    events = [start, *_events(graph, step, as_run_graph, tag)]
    os.makedirs(folder, exist_ok=True)
    name = f"events.out.tfevents.{now // 10**9}.{platform.node()}.graph{now}"
    Path(folder, name).write_bytes(b"".join(map(record, events)))


@headroom()
def _events(graph: GraphData, step: int, as_run_graph: bool, tag: str | None) -> list[bytes]:
    scopes, marks = scopes_of(graph), marks_of(graph)
    definition, metadata = graph_def(graph, scopes, marks), run_metadata(graph, scopes, marks)
    events = []
    if as_run_graph:
        profile = wire.text(wire.TAGGED_TAG, _PROFILE_TAG)
        profile += wire.message(wire.TAGGED_RUN_METADATA, metadata)
        events.append(wire.message(wire.EVENT_GRAPH_DEF, definition))
        events.append(wire.message(wire.EVENT_RUN_METADATA, profile))
    text = markdown(graph, step).encode("utf-8", "backslashreplace")
    # This card comes first, with its newest step on top. A title marks a step of the job itself.
    if as_run_graph or graph.title:
        events.append(_summary(_TEXT_TAG, "text", b"", text))
    if tag is not None:
        inside = wire.message(wire.FUNCTION_GRAPH_DEF, definition)
        tagged = metadata + wire.message(wire.RUN_FUNCTION_GRAPHS, inside)
        events.append(_summary(tag, TAGGED_GRAPH_PLUGIN, b"1", tagged))
        events.append(_summary(f"{_TEXT_TAG}/{tag}", "text", b"", text))
    when = wire.double(wire.EVENT_WALL_TIME, time.time()) + wire.number(wire.EVENT_STEP, int(step))
    return [when + event for event in events]


def _summary(tag: str, plugin: str, content: bytes, payload: bytes) -> bytes:
    owner = wire.text(wire.PLUGIN_NAME, plugin) + wire.message(wire.PLUGIN_CONTENT, content)
    tensor = wire.number(wire.TENSOR_DTYPE, _DT_STRING) + wire.message(wire.TENSOR_STRING, payload)
    value = wire.text(wire.VALUE_TAG, tag)
    value += wire.message(wire.VALUE_METADATA, wire.message(wire.METADATA_PLUGIN, owner))
    value += wire.message(wire.VALUE_TENSOR, tensor)
    return wire.message(wire.EVENT_SUMMARY, wire.message(wire.SUMMARY_VALUE, value))


def _send(file_writer: Any, events: list[bytes]) -> None:
    with _open_file(file_writer) as file:
        if file is not None:
            file.write(b"".join(map(record, events)))
            file.flush()
            return
    # torch's writer takes tensorboard's class of event, and tensorboardX's its own.
    is_torchs = type(file_writer).__module__.startswith("torch.")
    package = "tensorboard.compat" if is_torchs else "tensorboardX"
    kind = importlib.import_module(f"{package}.proto.event_pb2").Event
    for event in map(kind.FromString, events):
        file_writer.add_event(event, event.step, event.wall_time)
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
