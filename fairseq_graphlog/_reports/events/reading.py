"""Reads graphs back from event files."""

from __future__ import annotations

from pathlib import Path
from typing import Iterator, NamedTuple

from google.protobuf.message import DecodeError
from tensorboardX.proto.event_pb2 import Event
from tensorboardX.proto.graph_pb2 import GraphDef

from ..._data.graph import GraphData
from . import stored
from .graphdef import embedded_graph_def
from .records import FOOTER, HEADER, checksum
from .stored import UnreadableGraphError
from .writing import TAGGED_GRAPH_PLUGIN

_MARK = stored.RECORD_ATTRIBUTE.encode()


class _Written(NamedTuple):
    wall_time: float
    step: int
    tag: str | None
    version: int
    record: bytes


def read_graph(path: Path, step: int | None = None, tag: str | None = None) -> GraphData:
    """Return the newest graph in a folder or an event file, of this step and tag if given."""
    graphs = _graphs_of_only_run(path)
    matching = [
        each for each in graphs if step in (None, each.step) and tag in (None, each.tag)
    ]  # fmt: skip
    if not matching:
        wanted = [f"step {step}"] * (step is not None) + [f"tag {tag!r}"] * (tag is not None)
        there = (f"step {g.step}" + (f" tag {g.tag!r}" if g.tag else "") for g in graphs)
        raise UnreadableGraphError(
            f"no graph with {' and '.join(wanted)} in {path}; "
            f"it has {', '.join(dict.fromkeys(there))}"
        )
    newest = max(reversed(matching), key=lambda each: each.wall_time)
    return stored.decode(newest.version, newest.record)


def _graphs_of_only_run(path: Path) -> list[_Written]:
    if not path.exists():
        raise UnreadableGraphError(f"no such folder: {path}")
    runs: dict[Path, list[_Written]] = {}
    for file in [path] if path.is_file() else sorted(path.rglob("*tfevents*")):
        if file.is_file():
            for graph in _graphs_in(file):
                runs.setdefault(file.parent, []).append(graph)
    if not runs:
        raise UnreadableGraphError(f"no graph written by fairseq_graphlog in {path}")
    if len(runs) > 1 and path not in runs:
        listed = ", ".join(map(str, runs))
        raise UnreadableGraphError(f"several runs hold a graph; name one of: {listed}")
    return runs.get(path) or next(iter(runs.values()))


def _graphs_in(file: Path) -> Iterator[_Written]:
    for data in _records(file):
        if _MARK not in data:
            continue
        try:
            event = Event.FromString(data)
            tag, definition = None, event.graph_def
            for value in event.summary.value:
                if value.metadata.plugin_data.plugin_name == TAGGED_GRAPH_PLUGIN:
                    tag, definition = value.tag, embedded_graph_def(value.tensor.string_val[0])
            nodes = GraphDef.FromString(definition or b"").node
        except DecodeError:
            continue
        for node in nodes:
            if stored.RECORD_ATTRIBUTE in node.attr:
                version = node.attr[stored.VERSION_ATTRIBUTE].i
                record = node.attr[stored.RECORD_ATTRIBUTE].s
                yield _Written(event.wall_time, event.step, tag, version, record)


def _records(file: Path) -> Iterator[bytes]:
    """Yield the whole records, and stop quietly where a killed job left off."""
    size = file.stat().st_size
    with file.open("rb") as stream:
        while len(header := stream.read(HEADER.size)) == HEADER.size:
            length, expected = HEADER.unpack(header)
            if expected != checksum(header[:8]) or stream.tell() + length + FOOTER.size > size:
                return
            yield stream.read(length)
            stream.read(FOOTER.size)
