"""Reads a graph and its run back from a folder or an event file. Nothing here imports torch."""

from __future__ import annotations

import contextlib
import dataclasses
import numbers
import os
import re
import shlex
from pathlib import Path
from typing import Iterable, Iterator, NamedTuple

from ..._data.findings import WARNING
from ..._data.graph import GraphData, Status
from ..._data.messages import listed
from ..._data.run import Run
from ..._log import logger
from ..._view.run import with_run
from ..table import printable
from . import samples, stored, wire
from .jobs import Jobs, Part, Written
from .records import DAMAGED_SAMPLE, NAME_PART, has_records, scan
from .stored import UnreadableGraphError

_MOST_LISTED = 5
# torch.save writes a zip file that begins with a pickle, or else bare pickles.
_CHECKPOINT = re.compile(rb"PK\x03\x04.*data\.pkl|\x80[\x02-\x05]", re.DOTALL)


class _Damage(NamedTuple):
    """A place that cannot be read, and why."""

    place: tuple[Path, int]
    message: str
    may_be_graph: bool = True


def read_graph(path: Path, step: int | None = None, tag: str | None = None) -> GraphData:
    """Return the newest graph in a folder or an event file, of this step and tag if given.

    The graph of a run has all the run's findings, unless it was asked for by step or tag.
    """
    if step is not None and (isinstance(step, bool) or not isinstance(step, numbers.Integral)):
        raise UnreadableGraphError(f"step must be None or an integer, not {step!r}")
    if tag is not None and not isinstance(tag, str):
        raise UnreadableGraphError(f"tag must be None or a string, not {tag!r}")
    graphs, parts, damage = _only_run(path)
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
    later = [each for each in later if each.may_be_graph]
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
    if graph.update is None and not graph.title:
        return graph
    return _in_its_run(graph, newest, Jobs(graphs, parts), step is not None or tag is not None)


def _in_its_run(graph: GraphData, written: Written, jobs: Jobs, is_chosen: bool) -> GraphData:
    run, is_replaced = jobs.run_of(written)
    if run is None:
        return graph
    graph.update = jobs.update_of(written)
    if is_replaced:
        graph.notes += ("A later job in this folder began at or before this graph's update.",)
    if is_replaced and not is_chosen:  # that job has no graph
        run = jobs.whole() or run
        graph = _without_faults(graph)
    return with_run(graph, run, as_recorded=is_chosen)


def _without_faults(graph: GraphData) -> GraphData:
    for info in graph.modules.values():
        info.status = Status.OK if info.status.is_fault else info.status
    for node in graph.nodes:
        node.status, node.causes = Status.OK if node.status.is_fault else node.status, ()
    note = "The graph is the earlier job's, and its findings are left out."
    return dataclasses.replace(graph, findings=(), notes=(*graph.notes, note))


class Earlier(NamedTuple):
    """What a folder holds when a job begins to write to it."""

    step: int  # the highest of a default graph, ours or not; -1 without one
    run: Run | None
    record: bytes  # of the run's newest graph


def read_earlier(folder: str | os.PathLike[str]) -> Earlier:
    """Read the folder's own files, as far as they can be read."""
    step, found = -1, []
    with contextlib.suppress(OSError, ValueError):
        for file in _event_files(Path(folder), os.listdir(folder)):
            with contextlib.suppress(OSError, ValueError):
                for position, event, _ in scan(file):
                    if wire.find_message(event, wire.EVENT_GRAPH_DEF):
                        step = max(step, wire.find_number(event, wire.EVENT_STEP))
                    found += list(_ours_in(event, (file, position)))
    graphs = [each for each in found if isinstance(each, Written)]
    run = Jobs(graphs, [each for each in found if isinstance(each, Part)]).whole()
    records = (x.record for x in graphs[-1:] if x.version == stored.FORMAT_VERSION and run)
    return Earlier(step, run, next(records, b""))


def _only_run(path: Path) -> tuple[list[Written], list[Part], list[_Damage]]:
    """Return the graphs and parts of the one run under a path, and the damage. Refuse several."""
    runs: dict[Path, list[Written]] = {}
    parts: dict[Path, list[Part]] = {}
    damage: list[_Damage] = []
    for folder, files in _folders(path):
        for each in (each for file in files for each in _contents(file)):
            if isinstance(each, _Damage):
                damage.append(each)
            elif isinstance(each, Part):
                parts.setdefault(folder, []).append(each)
            else:
                runs.setdefault(folder, []).append(each)
        if path in runs:  # the runs under it do not matter
            break
    if len(runs) > 1:
        raise _refusal(f"several runs hold a graph; name one of: {_some(map(str, runs))}")
    if not runs:
        reason = damage[0].message if damage else _why_no_graph(path)
        raise _refusal("; ".join([reason, *(x for each in parts.items() for x in _told(*each))]))
    folder, graphs = runs.popitem()
    return graphs, parts.get(folder, []), damage


def _told(folder: Path, parts: list[Part]) -> list[str]:
    """Return the warnings of a run that has no graph."""
    run = Jobs([], parts).whole()
    return [
        f"the run in {folder} has a warning, {run.label(each)}: {each.message}"
        for each in (run.findings if run else ())
        if run and each.level == WARNING
    ]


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


def _contents(file: Path) -> Iterator[Written | Part | _Damage]:
    try:
        for position, event, problem in scan(file):
            try:
                yield from _ours_in(event, (file, position))
            except ValueError:
                problem = "is damaged"
            if problem:
                message = f"{file} {problem} at byte {position:,}"
                yield _Damage((file, position), message, problem != DAMAGED_SAMPLE)
    except OSError as error:
        yield _Damage((file, 0), f"{file} cannot be read ({error.strerror})")


def _ours_in(event: bytes, place: tuple[Path, int]) -> Iterator[Written | Part]:
    """Yield what is ours in one event: a part of a run, the run's graph, or those under tags."""
    time = wire.find_double(event, wire.EVENT_WALL_TIME)
    step = wire.find_number(event, wire.EVENT_STEP)
    values = wire.messages(wire.find_message(event, wire.EVENT_SUMMARY), wire.SUMMARY_VALUE)
    if (part := samples.decode(values, step)) is not None:
        yield Part(place, time, part)
        return
    definitions: dict[str | None, bytes] = {None: wire.find_message(event, wire.EVENT_GRAPH_DEF)}
    for value in values:
        plugin = wire.find_message(value, wire.VALUE_METADATA, wire.METADATA_PLUGIN)
        if wire.find_message(plugin, wire.PLUGIN_NAME).decode() == stored.TAGGED_GRAPH_PLUGIN:
            tag = wire.find_message(value, wire.VALUE_TAG).decode(errors="replace")
            run = wire.find_message(value, wire.VALUE_TENSOR, wire.TENSOR_STRING)
            inside = wire.RUN_FUNCTION_GRAPHS, wire.FUNCTION_GRAPH_DEF
            definitions[tag] = wire.find_message(run, *inside)
    for name, definition in definitions.items():
        for node in wire.messages(definition, wire.GRAPH_NODE)[-1:]:
            attributes = _attributes(node)
            if (record := attributes.get(stored.RECORD_ATTRIBUTE)) is not None:
                version = attributes.get(stored.VERSION_ATTRIBUTE, b"")
                number = wire.find_number(version, wire.ATTRIBUTE_INT)
                data = wire.find_message(record, wire.ATTRIBUTE_STRING)
                given = attributes.get(stored.UPDATE_ATTRIBUTE)
                update = None if given is None else wire.find_number(given, wire.ATTRIBUTE_INT)
                yield Written(place, time, step, name, number, data, update)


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
