"""Keeps what TensorBoard opens on, its default graph and its first text, true of the whole run."""

from __future__ import annotations

import dataclasses
from typing import NamedTuple, Sequence

from ..._data.findings import WARNING, Finding, has_same_cause
from ..._data.graph import GraphData
from ..._data.run import Run
from ..._view.run import with_run
from . import stored
from .jobs import before, joined
from .reading import Earlier
from .writing import redrawn_events, run_text_event

_FIRST_REFRESH = 128  # updates. The text is then written again whenever their number doubles


class _Kept(NamedTuple):
    """A graph that may have to be drawn again. Its record is a small part of its size."""

    record: bytes
    warnings: Sequence[Finding] = ()

    def count(self, warnings: Sequence[Finding]) -> int:
        """Return how many of these warnings the graph has itself, with their ops."""
        return sum(any(has_same_cause(each, own) for own in self.warnings) for each in warnings)


class Overview:
    """Hears of each graph and part that is written to a folder, and says what else to write."""

    def __init__(self, earlier: Earlier) -> None:
        self._earlier = earlier.run
        self._own: Run | None = None  # the training that is going on
        self._newest = _Kept(earlier.record) if earlier.record else None
        self._drawn: _Kept | None = None  # the default graph, once this job has written one
        self._shown: list[Finding] | None = []  # its warnings. None if TensorBoard passes it over
        self._step = earlier.step  # the highest of any default graph
        self._told: tuple[str, ...] = ()
        self._next_refresh = 0

    def add_graph(self, graph: GraphData, record: bytes, step: int, is_run_graph: bool) -> None:
        warnings = _warnings(graph.findings)
        self._newest = _Kept(record, warnings)
        if is_run_graph:
            self._drawn, self._shown = self._newest, warnings if step > self._step else None
            self._step = max(step, self._step)

    def add_part(self, part: Run) -> list[bytes]:
        """Return the events that bring the graph and the text up to date. Most parts need none."""
        own = self._own
        if own is None or (own.process, own.training) != (part.process, part.training):
            earlier = self._earlier if own is None else self._whole(own)
            kept = earlier and before(earlier, part)
            self._earlier = kept and _without_numbers(kept)
            own = self._own = Run()
            self._next_refresh = 0
            if kept is None and not part.recorded:
                self._newest = None  # it is of a job that this one replaces
        own.extend(_without_numbers(part))
        updates = (part.last_update or 0) - part.first_update
        has_news = part.findings or part.recorded or part.ending or part.unwatched != self._told
        if not has_news and updates < self._next_refresh:
            return []
        self._told, self._next_refresh = part.unwatched, max(2 * updates, _FIRST_REFRESH)
        run = self._whole(own)
        return [run_text_event(run), *self._redrawn(run)]

    def _whole(self, own: Run) -> Run:
        return own if self._earlier is None else joined(self._earlier, own)

    def _redrawn(self, run: Run) -> list[bytes]:
        warnings, drawn, best = _warnings(run.findings), self._drawn, self._newest
        if best is None:
            return []
        if self._shown is not None:
            lacks = any(not _is_among(each, self._shown) for each in warnings)
            is_better = best.count(warnings) > (drawn.count(warnings) if drawn else 0)
            if not (lacks or is_better):
                return []
        if drawn is not None and drawn.count(warnings) > best.count(warnings):
            best = drawn
        graph = with_run(stored.decode(stored.FORMAT_VERSION, best.record), run)
        self._drawn, self._shown, self._step = best, warnings, self._step + 1
        return redrawn_events(graph, self._step)


def _warnings(findings: Sequence[Finding]) -> list[Finding]:
    return [each for each in findings if each.level == WARNING]


def _is_among(finding: Finding, shown: Sequence[Finding]) -> bool:
    return any(has_same_cause(finding, each) and finding.update == each.update for each in shown)


def _without_numbers(run: Run) -> Run:
    return dataclasses.replace(run, loss=[], curves={})
