"""Turns a run's recordings into graphs, and writes them. Their findings go to the run's log."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from typing import Sequence

from .._data.findings import FATAL_KINDS, MODES, Diagnosis, is_new
from .._data.graph import Box, BoxKind, GraphData, Status
from .._data.messages import InputError
from .._data.metrics import KEPT_BYTES, Unit, format_value
from .._data.recording import Recording
from .._headroom import headroom
from .._log import logger, warn_on_error
from .._reports.diff import moved_numbers
from .._session import graph_of
from .._view.totals import add_up
from .destinations import Destination
from .micro_batches import RecordedBatch
from .run_log import RunLog
from .schedule import RecordingRequest

_NAN = Status.NAN.value
_MAX_NAMED = 3  # modules in one line of the log
_LARGE_SHARE = 1 / 4  # of the kept memory: a module with more is broken down into its children


class Reporter:
    """Reports on the recordings of one run."""

    def __init__(self, destinations: Sequence[Destination], log: RunLog) -> None:
        self.last_tag: str | None = None
        self._destinations, self._log = destinations, log
        self._last_graph: GraphData | None = None  # only its title and its modules' numbers
        self._has_reported = self._has_drawn_out_of_memory = False
        self._memory_summary = ""

    def report_step(self, batches: Sequence[RecordedBatch], request: RecordingRequest) -> None:
        """Draw the first of these micro-batches with the findings of all, and tag the rest."""
        main, *others = batches
        graphs = []
        self._log.on_recording(main.recording, request.update)
        for each in others:
            title = f"micro-batch {each.number} of {request.title}"
            tag = f"update_{request.update}_micro_batch_{each.number}"
            side = RecordingRequest(request.update, title, tag, is_run_graph=False)
            graphs.append((self._graph(each.recording, side), side))
        graph = self._graph(main.recording, request)
        for other, side in graphs:
            _add_findings(graph, other)
            graph.notes += (f"Other ops ran in {side.title}: see the tag {side.tag}.",)
        if request.lead is not None and self._last_graph is not None:
            graph.notes += _what_has_moved(self._last_graph, graph)
        self._last_graph = dataclasses.replace(graph, nodes=[], root=Box("", BoxKind.MODULE))
        for other, side in graphs:  # first, since a reader opens the last that was written
            self._write(other, side)
        self._report(graph, graph.diagnoses, request)
        self._memory_summary = _memory_summary(graph)

    def report_rerun(self, recording: Recording, request: RecordingRequest) -> None:
        """Report the rerun of a batch, if it shows the cause of a NaN."""
        graph = self._graph(recording, request)
        # The rest would only be the NaN's consequences.
        fatal = [each for each in graph.diagnoses if each.finding.kind in FATAL_KINDS]
        if fatal:
            self._report(graph, fatal, request)

    def report_out_of_memory(self, recording: Recording, request: RecordingRequest) -> None:
        """Draw the part of a step that ran, the first time in a run."""
        if not self._has_drawn_out_of_memory:
            self._has_drawn_out_of_memory = True
            request = request._replace(tag=f"out_of_memory_{request.update}", is_run_graph=False)
            graph = self._graph(recording, request)
            self._report(graph, graph.diagnoses, request)

    def explain_out_of_memory(self, update: int) -> None:
        """Log what filled the memory in the last recorded step, once for each such step."""
        if self._memory_summary:
            logger.warning("update %d ran out of memory; %s", update, self._memory_summary)
        self._memory_summary = ""

    @headroom()
    def _graph(self, recording: Recording, request: RecordingRequest) -> GraphData:
        update = request.update if self._log.is_training else None
        earlier = [Diagnosis(request.lead.finding)] if request.lead and request.lead.finding else []
        judge = functools.partial(self._log.judge, update=update, lead=request.lead)
        graph = graph_of(recording, earlier, accept=judge)
        graph.title, graph.update = request.title, update
        return graph

    def _report(
        self, graph: GraphData, diagnoses: Sequence[Diagnosis], request: RecordingRequest
    ) -> None:
        log, lead = self._log, request.lead
        new = [each for each in diagnoses if lead is None or each.finding != lead.finding]
        if request.update in log.traced_nans:
            new = [each for each in new if each.finding.kind != _NAN]
        has_nan = request.is_nan_rerun or any(each.kind == _NAN for each in graph.findings)
        if has_nan:
            request = request._replace(tag=request.tag or f"nan_{request.update}")
            log.traced_nans.add(request.update)
        prefix = f"{request.title}: " if has_nan or self._has_reported else ""
        self._has_reported, self.last_tag = True, request.tag
        log.report(new, prefix, is_of_run=False)
        failed = self._write(graph, request)
        log.note_graph(request.update, request.lead_tag or request.tag, failed)
        is_explained = lead and any(each.kind == lead.topic for each in graph.findings)
        if lead and MODES in graph.unchecked and not is_explained:  # its ops are hidden
            log.report_unexplained(lead)

    def _write(self, graph: GraphData, request: RecordingRequest) -> list[Destination]:
        """Return the destinations that failed."""
        failed: list[Destination] = []
        for destination in self._destinations:
            with warn_on_error(f"write the graph {destination.place}"):
                destination.write(graph, request)
                if request.lead_tag is not None:
                    again = request._replace(tag=request.lead_tag, is_run_graph=False)
                    destination.write(graph, again)
                continue
            failed.append(destination)
        return failed


def _add_findings(graph: GraphData, other: GraphData) -> None:
    """Add the findings that only another micro-batch has. Their nodes are not in this graph."""
    has_nan = any(each.kind == _NAN for each in graph.findings)  # which the later ones inherit
    for each in other.diagnoses:
        if is_new(each.finding, graph.findings) and not (has_nan and each.finding.kind == _NAN):
            graph.diagnoses += (each._replace(causes=(), affected=()),)
            graph.findings += (each.finding,)
    graph.unchecked = {**other.unchecked, **graph.unchecked}


def _what_has_moved(last: GraphData, graph: GraphData) -> tuple[str, ...]:
    with contextlib.suppress(InputError):  # one of them has no numbers
        moved = moved_numbers(last, graph)[:_MAX_NAMED]
        text = "; ".join(f"{each.module or '(model)'}: {each.message}" for each in moved)
        return (f"What has moved most since {last.title}: {text or 'nothing'}.",)
    return ()


def _memory_summary(graph: GraphData) -> str:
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
        if name and (kept[name] <= total * _LARGE_SHARE or inside <= kept[name] / 2):
            return [name]
        return [part for child in children[name] for part in parts(child)]

    largest = sorted(parts(""), key=kept.__getitem__, reverse=True)[:_MAX_NAMED]
    listed = ", ".join(f"{name} ({_size(kept[name])})" for name in largest if kept[name])
    summary = f"{graph.title} kept {_size(total)} for its backward pass"
    return f"{summary}, most of all in {listed}" if listed else summary


def _size(count: float) -> str:
    return format_value(count, Unit.BYTES)
