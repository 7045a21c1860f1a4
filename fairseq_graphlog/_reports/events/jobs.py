"""Puts one run together from what the jobs of a folder wrote."""

from __future__ import annotations

import contextlib
import dataclasses
import re
from pathlib import Path
from typing import NamedTuple, Sequence

from ..._data.findings import WARNING, Finding, is_new
from ..._data.run import Run
from . import stored

_TITLE = re.compile(r"update (\d{1,18})", re.ASCII)
# How they tell the update of a spike or a NaN that came before the graph: by tag, or by message.
_EARLIER = re.compile(r"(spike|nan)(?:_| at update )(\d{1,18})\b", re.ASCII)
_SEVERAL = (
    "The process trained more than once. The warnings are of all its trainings; where their "
    "updates overlap, the numbers are of the last."
)


class Written(NamedTuple):
    """One of our graphs, not yet decoded."""

    place: tuple[Path, int]
    wall_time: float
    step: int
    tag: str | None
    version: int
    record: bytes
    update: int | None  # stored since release 0.4


class Part(NamedTuple):
    """A part of a run."""

    place: tuple[Path, int]
    wall_time: float
    run: Run


class Jobs:
    """The trainings of one folder in the order they began, and the graphs of each."""

    def __init__(self, graphs: Sequence[Written], parts: Sequence[Part]) -> None:
        self._trainings: dict[tuple[str, int], Run] = {}
        self._owners: dict[Written, Run] = {}
        self._updates: dict[Written, int] = {}
        self._old: Run | None = None  # the latest training, if it stored only graphs
        self._old_run_graph = -1
        waiting: dict[Path, list[Written]] = {}
        latest: dict[Path, Run] = {}
        entries: list[Written | Part] = [*graphs, *parts]
        for each in sorted(entries, key=lambda each: (each.wall_time, each.place)):
            file = each.place[0]
            if isinstance(each, Part):
                key = each.run.process, each.run.training
                latest[file] = training = self._trainings.setdefault(key, Run())
                training.extend(each.run)
                self._owners.update(dict.fromkeys(waiting.pop(file, ()), training))
                self._old = None
            elif each.update is None:
                with contextlib.suppress(stored.UnreadableGraphError):
                    self._add_old(each)
            else:
                self._updates[each] = each.update
                waiting.setdefault(file, []).append(each)  # its part follows it
                if file in latest:  # unless the job is killed first
                    self._owners[each] = latest[file]

    def whole(self) -> Run | None:
        """Return the run as the last job left it."""
        return _joined_all(list(self._trainings.values()))

    def update_of(self, graph: Written) -> int | None:
        return self._updates.get(graph)

    def run_of(self, graph: Written) -> tuple[Run | None, bool]:
        """Return the run that a graph is part of, and whether a later job took its place."""
        if (owner := self._owners.get(graph)) is None:
            return None, False
        trainings = list(self._trainings.values())
        start = next(n for n, each in enumerate(trainings) if each is owner)
        for end, each in enumerate(trainings[start:], start):
            if each.process != owner.process and each.first_update <= self._updates[graph]:
                return _joined_all(trainings[:end]), True
        return _joined_all(trainings), False

    def _add_old(self, graph: Written) -> None:
        """Add a graph of release 0.2 or 0.3, where only titles and tags tell of the run."""
        title, findings = stored.peek(graph.version, graph.record)
        if not (match := _TITLE.fullmatch(title)):
            return
        update, run = int(match[1]), self._old
        is_repeated = graph.tag is None and update == self._old_run_graph
        if run is None or update < max(run.recorded) or is_repeated:
            run = self._old = Run(str(graph.place), first_update=update, has_only_graphs=True)
            self._trainings[run.process, 0] = run
        if graph.tag is None:
            self._old_run_graph = update
        self._owners[graph], self._updates[graph] = run, update
        run.last_update, run.recorded[update] = update, run.recorded.get(update) or graph.tag or ""
        for finding in (each for each in findings if each.level == WARNING):
            found = dataclasses.replace(finding, update=update)
            earlier = _EARLIER.match(finding.message) or _EARLIER.match(graph.tag or "")
            if earlier and earlier[1] == finding.kind.lower() and not finding.op:
                # The same graph may have come under another tag first.
                run.findings = [each for each in run.findings if each != found]
                found = dataclasses.replace(finding, update=int(earlier[2]))
            if not any(_repeats(found, each) for each in run.findings):
                run.findings.append(found)


def _repeats(finding: Finding, old: Finding) -> bool:
    return not is_new(finding, [old]) or (finding.message, finding.level) == (
        old.message,
        old.level,
    )


def _joined_all(trainings: list[Run]) -> Run | None:
    whole = None
    for each in trainings:
        whole = each if whole is None else joined(whole, each)
    return whole


def before(earlier: Run, later: Run) -> Run | None:
    """Return what is left of a run when a later training begins, or None if that replaces it.

    That is what lies before its first update, and in one process all findings and graphs.
    """
    start, is_sibling = later.first_update, earlier.process == later.process
    is_covered = start <= earlier.first_update
    if is_covered and not is_sibling:
        return None
    steps = [*_steps(later), *(each.step for each in later.loss)]
    first_step = later.steps.get(start, min(steps, default=start))
    run = dataclasses.replace(
        earlier,
        findings=[x for x in earlier.findings if is_sibling or (x.update or 0) < start],
        recorded={n: tag for n, tag in earlier.recorded.items() if is_sibling or n < start},
        steps={n: step for n, step in earlier.steps.items() if is_sibling or n < start},
        loss=[each for each in earlier.loss if each.step < first_step],
        curves={},
    )
    for curve, layers in earlier.curves.items():
        kept = {name: [x for x in points if x[0] < first_step] for name, points in layers.items()}
        run.curves[curve] = {name: points for name, points in kept.items() if points}
    run.sampled = 0 if is_covered else run.sampled - len(_steps(earlier) - _steps(run))
    return run


def joined(earlier: Run, later: Run) -> Run:
    """Return a training, with what is left of the run before it."""
    if (run := before(earlier, later)) is None:
        note = f"An earlier job is left out, since this one began at update {later.first_update}."
        return dataclasses.replace(later, unwatched=(*later.unwatched, note))
    start, is_sibling, sampled = later.first_update, earlier.process == later.process, run.sampled
    end = earlier.first_update if earlier.last_update is None else earlier.last_update + 1
    new = [x for x in later.findings if not any(_is_known(x, y, is_sibling) for y in run.findings)]
    run.extend(dataclasses.replace(later, findings=new))
    run.first_update, run.sampled = min(earlier.first_update, start), sampled + later.sampled
    run.skipped += earlier.skipped if end <= start else 0  # or else some may be replaced
    notes = []
    if earlier.has_only_graphs and not later.has_only_graphs:
        notes.append(f"Of the updates before {start}, only graphs are stored.")
    elif end < start and not later.has_only_graphs:
        notes.append(f"Nothing is stored of updates {end} to {start - 1}.")
    elif start < end and is_sibling:
        notes.append(_SEVERAL)
    run.unwatched = tuple(dict.fromkeys([*earlier.unwatched, *notes, *later.unwatched]))
    return run


def _is_known(finding: Finding, old: Finding, is_sibling: bool) -> bool:
    """Two trainings can have the same fault in their code, but not the same mishap."""
    if is_sibling and not (finding.op or finding.affected):
        return finding == old
    return _repeats(finding, old)


def _steps(run: Run) -> set[int]:
    curves = (points for layers in run.curves.values() for points in layers.values())
    return {step for points in curves for step, _ in points}
