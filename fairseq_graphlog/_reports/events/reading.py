"""Finds graphs in folders and event files, and reads one back. Nothing here imports torch."""

from __future__ import annotations

import contextlib
import numbers
import os
import re
import shlex
from pathlib import Path
from typing import Iterable, Iterator, NamedTuple

from ..._data.graph import GraphData
from ..._data.messages import listed
from ..._log import logger
from ..table import printable
from . import stored, wire
from .records import NAME_PART, has_records, scan
from .stored import UnreadableGraphError

_MOST_LISTED = 5
# torch.save writes a zip file that begins with a pickle, or else bare pickles.
_CHECKPOINT = re.compile(rb"PK\x03\x04.*data\.pkl|\x80[\x02-\x05]", re.DOTALL)


class _Written(NamedTuple):
    """One of our graphs, not yet decoded."""

    place: tuple[Path, int]
    wall_time: float
    step: int
    tag: str | None
    version: int
    record: bytes


class _Damage(NamedTuple):
    """A place that cannot be read, and so may have held a graph."""

    place: tuple[Path, int]
    message: str


def read_graph(path: Path, step: int | None = None, tag: str | None = None) -> GraphData:
    """Return the newest graph in a folder or an event file, of this step and tag if given."""
    if step is not None and (isinstance(step, bool) or not isinstance(step, numbers.Integral)):
        raise UnreadableGraphError(f"step must be None or an integer, not {step!r}")
    if tag is not None and not isinstance(tag, str):
        raise UnreadableGraphError(f"tag must be None or a string, not {tag!r}")
    graphs, damage = _only_run(path)
    matching = [each for each in graphs if step in (None, each.step) and tag in (None, each.tag)]
    if not matching:
        choices = {f"step {step}": step, f"tag {tag!r}": tag}
        wanted = [text for text, value in choices.items() if value is not None]
        there = (f"step {g.step}" + (f" tag {g.tag!r}" if g.tag else "") for g in graphs)
        raise _refusal(
            f"no graph with {' and '.join(wanted)} in {path}; it has {_some(there)}"
            + "".join(f"; {each.message}" for each in damage[:1])
        )
    newest = max(reversed(matching), key=lambda each: each.wall_time)
    file = newest.place[0]
    later = [d for d in damage if d.place[0].parent == file.parent and d.place > newest.place]
    if later and step is None:
        raise _refusal(
            f"{later[0].message}, where a newer graph may have been; "
            f"for the last whole one, ask for step {newest.step}"
        )
    graph = stored.decode(newest.version, newest.record)
    if damage:
        logger.warning(
            "%s; the graph of step %d is whole", printable(damage[0].message), newest.step
        )
    return graph


def last_graph_step(folder: str | os.PathLike[str]) -> int | None:
    """Return the highest step of a run-level graph in the folder's own files. Never raise."""
    steps = []
    with contextlib.suppress(OSError, ValueError):
        for file in _event_files(Path(folder), os.listdir(folder)):
            with contextlib.suppress(OSError, ValueError):
                for piece in scan(file):
                    if wire.find_message(piece.event, wire.EVENT_GRAPH_DEF):
                        steps.append(wire.find_number(piece.event, wire.EVENT_STEP))
    return max(steps, default=None)


def _only_run(path: Path) -> tuple[list[_Written], list[_Damage]]:
    """Return the graphs of the one run under a path, and the damaged places. Refuse several."""
    runs: dict[Path, list[_Written]] = {}
    damage: list[_Damage] = []
    for folder, files in _folders(path):
        for each in (each for file in files for each in _contents(file)):
            if isinstance(each, _Damage):
                damage.append(each)
            else:
                runs.setdefault(folder, []).append(each)
        if path in runs:  # the runs under it do not matter
            break
    if len(runs) > 1:
        raise _refusal(f"several runs hold a graph; name one of: {_some(map(str, runs))}")
    if not runs:
        raise _refusal(damage[0].message if damage else _why_no_graph(path))
    return runs.popitem()[1], damage


def _folders(path: Path) -> Iterator[tuple[Path, list[Path]]]:
    """Yield each folder once with its event files, following links as TensorBoard does."""
    if not os.path.exists(path):
        raise _refusal(f"no such folder: {path}")
    if path.is_file() and has_records(path):
        yield path, [path]
    seen = set()
    for folder, children, names in os.walk(path, followlinks=True):
        if (real := os.path.realpath(folder)) in seen:
            children.clear()
        else:
            seen.add(real)
            children.sort()
            yield Path(folder), [f for f in _event_files(Path(folder), names) if _is_events(f)]


def _event_files(folder: Path, names: list[str]) -> list[Path]:
    """Return a folder's event files, the oldest first: their names begin with their time."""
    files = (folder / name for name in sorted(names) if NAME_PART in name)
    return [file for file in files if file.is_file()]


def _is_events(file: Path) -> bool:
    """Tell an event file from one that only has such a name, as its checksum or archive does."""
    try:
        return has_records(file)
    except OSError:
        return True  # to be reported


def _contents(file: Path) -> Iterator[_Written | _Damage]:
    try:
        for position, event, problem in scan(file):
            try:
                yield from _graphs_in(event, (file, position))
            except ValueError:
                problem = "is damaged"
            if problem:
                yield _Damage((file, position), f"{file} {problem} at byte {position:,}")
    except OSError as error:
        yield _Damage((file, 0), f"{file} cannot be read ({error.strerror})")


def _graphs_in(event: bytes, place: tuple[Path, int]) -> Iterator[_Written]:
    """Yield our graphs in one event: the run's own, or those under tags."""
    definitions: dict[str | None, bytes] = {None: wire.find_message(event, wire.EVENT_GRAPH_DEF)}
    for value in wire.messages(wire.find_message(event, wire.EVENT_SUMMARY), wire.SUMMARY_VALUE):
        plugin = wire.find_message(value, wire.VALUE_METADATA, wire.METADATA_PLUGIN)
        if wire.find_message(plugin, wire.PLUGIN_NAME).decode() == stored.TAGGED_GRAPH_PLUGIN:
            tag = wire.find_message(value, wire.VALUE_TAG).decode(errors="replace")
            run = wire.find_message(value, wire.VALUE_TENSOR, wire.TENSOR_STRING)
            inside = wire.RUN_FUNCTION_GRAPHS, wire.FUNCTION_GRAPH_DEF
            definitions[tag] = wire.find_message(run, *inside)
    time = wire.find_double(event, wire.EVENT_WALL_TIME)
    step = wire.find_number(event, wire.EVENT_STEP)
    for name, definition in definitions.items():
        for node in wire.messages(definition, wire.GRAPH_NODE)[-1:]:
            attributes = _attributes(node)
            if (record := attributes.get(stored.RECORD_ATTRIBUTE)) is not None:
                version = attributes.get(stored.VERSION_ATTRIBUTE, b"")
                number = wire.find_number(version, wire.ATTRIBUTE_INT)
                data = wire.find_message(record, wire.ATTRIBUTE_STRING)
                yield _Written(place, time, step, name, number, data)


def _attributes(node: bytes) -> dict[str, bytes]:
    return {
        wire.find_message(each, wire.ENTRY_KEY).decode(): wire.find_message(each, wire.ENTRY_VALUE)
        for each in wire.messages(node, wire.NODE_ATTRIBUTE)
    }


def _why_no_graph(path: Path) -> str:
    reason = f"no graph written by fairseq_graphlog in {path}"
    for file in [path] if path.is_file() else sorted(path.glob("*.pt"))[-1:]:
        with contextlib.suppress(OSError), file.open("rb") as stream:
            if _CHECKPOINT.match(stream.read(1024)):
                what = f"{path} is a checkpoint" if file == path else f"{reason}, but a checkpoint"
                return f"{what}; see its graph with: fairseq-graphlog draw {shlex.quote(str(file))}"
    return reason


def _some(items: Iterable[str]) -> str:
    return listed(list(dict.fromkeys(items)), _MOST_LISTED)


def _refusal(message: str) -> UnreadableGraphError:
    return UnreadableGraphError(printable(message))
