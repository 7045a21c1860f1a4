"""Writes a graph through torch's or tensorboardX's SummaryWriter."""

from __future__ import annotations

import numbers
import sys
import time
from typing import Any

from tensorboardX.proto.event_pb2 import Event
from tensorboardX.proto.types_pb2 import DT_STRING

from .._graph import GraphData
from .graphdef import graph_def, run_metadata
from .table import markdown_table

TAGGED_GRAPH_PLUGIN = "graph_run_metadata"
_PROFILE_TAG = "time_and_memory"


def check_destination(writer: Any, tag: str | None, step: int) -> None:
    if not hasattr(writer, "_get_file_writer"):
        kind = type(writer).__name__
        raise TypeError(f"writer must be torch's or tensorboardX's SummaryWriter, not {kind}")
    if tag is not None and not (isinstance(tag, str) and tag):
        raise TypeError(f"tag must be None or a string that is not empty, not {tag!r}")
    if not isinstance(step, numbers.Integral):
        raise TypeError(f"step must be an integer, not {step!r}")


def write_graph(
    writer: Any, graph: GraphData, step: int, *, as_run_graph: bool, tag: str | None
) -> None:
    """Return once the events are in the file: the process may be about to die."""
    definition = graph_def(graph)
    events = []
    if as_run_graph:
        profile = Event()
        profile.tagged_run_metadata.tag = _PROFILE_TAG
        profile.tagged_run_metadata.run_metadata = run_metadata(graph)
        events += [Event(graph_def=definition), profile]
    if tag is not None:
        events.append(_summary(tag, TAGGED_GRAPH_PLUGIN, b"1", run_metadata(graph, definition)))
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
    # tensorboardX's flush() leaves its queue as it is, so go to the locked writer behind it.
    direct = getattr(getattr(file_writer, "event_writer", None), "_ev_writer", None)
    if direct is not None:
        for event in events:
            direct.write_event(event)
        direct.flush()
        return
    theirs = sys.modules.get("tensorboard.compat.proto.event_pb2")
    for event in events:
        converted = event if theirs is None else theirs.Event.FromString(event.SerializeToString())
        file_writer.add_event(converted, event.step, event.wall_time)
    file_writer.flush()
