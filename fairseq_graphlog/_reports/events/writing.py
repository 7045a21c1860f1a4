"""Writes a graph through torch's or tensorboardX's SummaryWriter."""

from __future__ import annotations

import contextlib
import numbers
import sys
import time
from typing import Any, Iterator

from tensorboardX.proto.event_pb2 import Event
from tensorboardX.proto.types_pb2 import DT_STRING

from ..._data.graph import GraphData
from ..._headroom import headroom
from .graphdef import graph_def, run_metadata, with_graph_def
from .records import record
from .stored import TAGGED_GRAPH_PLUGIN
from .text import markdown_table

_PROFILE_TAG = "time_and_memory"


def check_destination(writer: Any, tag: str | None, step: int) -> None:
    if not hasattr(writer, "_get_file_writer"):
        kind = type(writer).__name__
        raise TypeError(f"writer must be torch's or tensorboardX's SummaryWriter, not {kind}")
    if tag is not None and not (isinstance(tag, str) and tag):
        raise TypeError(f"tag must be None or a string that is not empty, not {tag!r}")
    if not isinstance(step, numbers.Integral):
        raise TypeError(f"step must be an integer, not {step!r}")


@headroom()
def write_graph(
    writer: Any, graph: GraphData, step: int, *, as_run_graph: bool, tag: str | None
) -> None:
    """Return once the events are in the file: the process may be about to die."""
    definition, metadata = graph_def(graph), run_metadata(graph)
    events = []
    if as_run_graph:
        profile = Event()
        profile.tagged_run_metadata.tag = _PROFILE_TAG
        profile.tagged_run_metadata.run_metadata = metadata
        events += [Event(graph_def=definition), profile]
    if tag is not None:
        events.append(
            _summary(tag, TAGGED_GRAPH_PLUGIN, b"1", with_graph_def(metadata, definition))
        )
    table = markdown_table(graph).encode("utf-8", "backslashreplace")
    events.append(_summary("graph" if tag is None else f"graph/{tag}", "text", b"", table))
    now = time.time()
    for event in events:
        event.wall_time, event.step = now, int(step)
    _send(writer._get_file_writer(), events)


def _summary(tag: str, plugin: str, content: bytes, payload: bytes) -> Any:
    event = Event()
    value = event.summary.value.add(tag=tag)
    value.metadata.plugin_data.plugin_name = plugin
    value.metadata.plugin_data.content = content
    value.tensor.dtype = DT_STRING
    value.tensor.string_val.append(payload)
    return event


def _send(file_writer: Any, events: list[Any]) -> None:
    serialised = [event.SerializeToString() for event in events]
    with _open_file(file_writer) as file:
        if file is not None:
            file.write(b"".join(map(record, serialised)))
            file.flush()
            return
    # torch's writer takes tensorboard's class of event, and tensorboardX's its own.
    is_torchs = type(file_writer).__module__.startswith("torch.")
    kind = sys.modules["tensorboard.compat.proto.event_pb2"].Event if is_torchs else Event
    for event in map(kind.FromString, serialised):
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
