"""Turns a run's recordings into graphs, hands on their findings, and writes the graphs."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from typing import Callable, Sequence

from .._capture.compat.optimizers import has_other_ranks
from .._checks import spike
from .._data.findings import FATAL_KINDS, WARNING, Diagnosis, Finding, has_same_cause
from .._data.graph import Box, BoxKind, GraphData, Status
from .._data.messages import InputError
from .._data.metrics import KEPT_BYTES, Unit, format_value
from .._data.recording import Recording
from .._headroom import headroom
from .._log import logger, warn_on_error
from .._reports.diff import moved_numbers
from .._session import graph_of, log_findings
from .._view.totals import add_up
from .destinations import Destination
from .ignores import Ignore, accept
from .micro_batches import RecordedBatch
from .schedule import RecordingRequest, Schedule

_NAN = Status.NAN.value
_MAX_NAMED = 3  # modules in one line of the log
_LARGE_SHARE = 1 / 4  # of the kept memory: a module with more is broken down into its children


class Reporter:
    """Reports on the recordings and the spikes of one run."""

    def __init__(
        self,
        destinations: Sequence[Destination],
        schedule: Schedule,
        ignores: Sequence[Ignore],
        on_finding: Callable[[Diagnosis], None] | None,
    ) -> None:
        self.traced_nans: set[int] = set()  # the updates whose graphs show a NaN
        self.last_tag: str | None = None
        self._destinations, self._schedule, self._on_finding = destinations, schedule, on_finding
        self._accept = functools.partial(accept, tuple(ignores))
        self._logged: list[Finding] = []
        self._last_graph: GraphData | None = None  # only its title and its modules' numbers
        self._has_reported = self._has_drawn_out_of_memory = False
        self._memory_summary = ""

    def report_step(self, batches: Sequence[RecordedBatch], request: RecordingRequest) -> None:
        """Draw the first of these micro-batches with the findings of all, and tag the rest."""
        main, *others = batches
        graphs = []
        for each in others:
            title = f"micro-batch {each.number} of {request.title}"
            tag = f"update_{request.update}_micro_batch_{each.number}"
            side = RecordingRequest(request.update, title, tag, is_run_graph=False)
            graphs.append((self._graph(each.recording, side), side))
        graph = self._graph(main.recording, request)
        for other, side in graphs:
            _add_findings(graph, other)
            graph.notes += (f"Other ops ran in {side.title}: see the tag {side.tag}.",)
        if request.spike is not None and self._last_graph is not None:
            graph.notes += _what_has_moved(self._last_graph, graph)
        self._last_graph = dataclasses.replace(graph, nodes=[], root=Box("", BoxKind.MODULE))
        for other, side in graphs:  # first, since a reader opens the last that was written
            self._write(other, side)
        self._report(graph, graph.diagnoses, request)
        self._memory_summary = _memory_summary(graph)

    def report_findings(self, diagnoses: Sequence[Diagnosis], prefix: str = "") -> None:
        """Hand on findings, whether or not a graph has them."""
        accepted = list(map(self._accept, diagnoses))
        if self._on_finding is None:
            self._log_new([finding for each in accepted for finding in each.logged], prefix)
        else:
            for each in accepted:
                self._on_finding(each)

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

    def report_spike(self, update: int, finding: Finding, ids: list[str]) -> None:
        """Report it at once, and in the next graph. The graph does not name the examples."""
        finding = self._accept(Diagnosis(finding)).finding
        with_ids = spike.with_examples(finding, ids, has_other_ranks())
        if self._on_finding is None:
            log_findings([with_ids])
        else:
            self._on_finding(Diagnosis(with_ids))
        self._schedule.add_spike(update, finding)

    @headroom()
    def _graph(self, recording: Recording, request: RecordingRequest) -> GraphData:
        spikes = [Diagnosis(request.spike)] if request.spike else []
        graph = graph_of(recording, spikes, accept=self._accept)
        graph.title, graph.update = request.title, request.update
        return graph

    def _report(
        self, graph: GraphData, diagnoses: Sequence[Diagnosis], request: RecordingRequest
    ) -> None:
        new = [each for each in diagnoses if each.finding != request.spike]
        if request.update in self.traced_nans:
            new = [each for each in new if each.finding.kind != _NAN]
        has_nan = request.is_nan_rerun or any(each.kind == _NAN for each in graph.findings)
        if has_nan:
            request = request._replace(tag=request.tag or f"nan_{request.update}")
            self.traced_nans.add(request.update)
        prefix = f"{request.title}: " if has_nan or self._has_reported else ""
        self._has_reported, self.last_tag = True, request.tag
        self.report_findings(new, prefix)
        self._write(graph, request)

    def _write(self, graph: GraphData, request: RecordingRequest) -> None:
        for destination in self._destinations:
            with warn_on_error(f"write the graph {destination.place}"):
                destination.write(graph, request)
                if request.spike_tag is not None:
                    again = request._replace(tag=request.spike_tag, is_run_graph=False)
                    destination.write(graph, again)

    def _log_new(self, findings: list[Finding], prefix: str) -> None:
        new = [each for each in findings if not any(_repeats(each, old) for old in self._logged)]
        log_findings(new, prefix)
        self._logged += new


def _add_findings(graph: GraphData, other: GraphData) -> None:
    """Add the findings that only another micro-batch has. Their nodes are not in this graph."""
    has_nan = any(each.kind == _NAN for each in graph.findings)  # which the later ones inherit
    for each in other.diagnoses:
        is_known = any(_repeats(each.finding, old) for old in graph.findings)
        if not (is_known or (has_nan and each.finding.kind == _NAN)):
            graph.diagnoses += (each._replace(causes=(), affected=()),)
            graph.findings += (each.finding,)
    graph.unchecked = {**other.unchecked, **graph.unchecked}


def _repeats(finding: Finding, old: Finding) -> bool:
    return old.level in (finding.level, WARNING) and has_same_cause(finding, old)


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
