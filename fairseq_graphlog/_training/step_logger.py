"""Records a trainer's steps, logs the findings and writes the graphs. Its errors are warnings."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import sys
from types import FrameType
from typing import Any, Callable, Sequence, TypeVar

import torch
from torch import nn

from .._capture.compat import private
from .._capture.settings import Settings
from .._capture.watcher import RunningCall
from .._data.findings import FATAL_KINDS, WARNING, Diagnosis, Finding
from .._data.graph import Box, BoxKind, GraphData, Status
from .._data.messages import InputError
from .._data.metrics import UPDATE_RATIO
from .._data.recording import Recording
from .._headroom import headroom
from .._log import logger
from .._reports.diff import moved_numbers
from .._session import Session, graph_of, log_findings
from .batches import PaddingRule, padding_of
from .clock import StepClock
from .destinations import Destination
from .guarded import warn_on_error
from .ignores import Ignore, accept
from .memory import is_out_of_memory, memory_summary
from .schedule import RecordingRequest, Schedule
from .spikes import Models, SpikeWatcher
from .update_watcher import UpdateWatcher

_T = TypeVar("_T")
_NAN = Status.NAN.value
_MAX_SKIPPED = 10  # or a model whose ops can't be seen would be recorded in every step
_MAX_MOVED = 3
_NO_STEP = "No optimizer stepped in update {}, as after an overflow, so its effect is unknown."


class StepLogger:
    """Records the steps of one training run.

    An adapter calls `begin_update` and `end_update` around each update. In between, if
    `schedule.due`, it records one micro-batch with `run`, or with `start` and `stop` if the trainer
    only offers callbacks. The graph is reported when the update ends. In every update, the adapter
    also hands `spikes` the trainer's numbers, and tells `clock` of each phase.
    """

    def __init__(
        self,
        destinations: Sequence[Destination],
        at: frozenset[int] = frozenset(),
        with_defaults: bool = False,
        device: torch.device | None = None,
        ignores: Sequence[Ignore] = (),
    ) -> None:
        """Without the `device` that trains, whole steps are not timed.

        A finding that `ignores` cover becomes info, in the log and in the graph.
        """
        self._accept = functools.partial(accept, tuple(ignores))
        self.schedule = Schedule(at, with_defaults)
        self.clock = StepClock(device)
        self.spikes = SpikeWatcher(self.schedule.add_spike, bool(destinations), self._accept)
        self.updates = UpdateWatcher(self.clock)
        self.is_timed = False  # this update is not recorded, and its phases are timed
        self._is_in_update = False
        self._padding: dict[str, float] = {}
        self._destinations = destinations
        self._waiting: tuple[Recording, RecordingRequest] | None = None  # for its update's end
        self._running: tuple[Session, RecordingRequest] | None = None
        self._logged: list[Finding] = []
        self._has_reported = False
        self._memory_summary = ""
        self._has_drawn_out_of_memory = False
        self.skips_left = _MAX_SKIPPED  # for steps in which the model does not run
        self.last_recorded: RecordingRequest | None = None  # the last that gave a graph
        self.last_nan: RecordingRequest | None = None  # the last that was reported with a NaN

    def begin_update(self, update: int, models: Models) -> None:
        """`update` is the number of earlier ones. `models` hold the weights that are trained."""
        self.end_update()
        self._is_in_update = True
        schedule = self.schedule
        self.spikes.begin(update, models)
        schedule.begin_step(update)
        is_due = schedule.due() is not None
        is_watched = bool(self._destinations) and (is_due or schedule.is_due_in(1))
        self.is_timed = is_watched and self.clock.is_running and not (is_due or schedule.is_cold)
        if is_due and not self.clock.is_running:
            self.clock.reset(run=True)
        if is_watched:
            with warn_on_error("watch the update"):
                self.updates.begin(lambda: [*models().values()], is_due)
        else:
            self.updates.forget()

    def end_update(self, error: BaseException | None = None) -> None:
        """End the update, if one has begun. Report on its recording, and on a spike."""
        if not self._is_in_update:
            return
        self._is_in_update = False
        self.clock.enter(None)
        if self.is_timed and error is None:
            self.clock.keep(self.schedule.update)
        if error is None:
            self.spikes.end()
        self.spikes.skip()
        if self.updates.is_open:
            self._end_watched_update(error)
        self.is_timed = False
        self.clock.reset(run=self.schedule.is_due_in(2))

    def _end_watched_update(self, error: BaseException | None) -> None:
        waiting, self._waiting = self._waiting, None
        has_stepped = error is None and self.updates.has_stepped
        if error is None:
            with warn_on_error("watch the update"):
                self.updates.end(waiting and waiting[0])
        if error is not None or not self.schedule.is_due_in(1):
            self.updates.forget()
        if waiting is not None:
            recording, request = waiting
            if not has_stepped and UPDATE_RATIO.name not in recording.metrics:
                recording.note_gap(_NO_STEP.format(request.update))
            with warn_on_error("time the step"):
                if line := self.clock.line(self.schedule.is_cold, self._padding):
                    recording.notes.append(line)
            self.publish(recording, request)

    def measure_padding(self, batch: Any, rule: PaddingRule) -> None:
        """Call this with the batch that is about to be recorded."""
        self._padding = {}
        with warn_on_error("measure the padding"), private.disable_torch_function():
            self._padding = padding_of(batch, rule)

    def run(
        self,
        model: nn.Module,
        settings: Callable[[], Settings],
        request: RecordingRequest,
        step: Callable[[], _T],
    ) -> _T:
        """Record one call of `step`. Pass a `functools.partial`: a lambda would be drawn."""
        try:
            self.start(model, settings, request, sys._getframe())
            result = step()
            self.stop(None)
        except BaseException as error:
            self.stop(error)
            raise
        return result

    def start(
        self,
        model: nn.Module,
        settings: Callable[[], Settings],
        request: RecordingRequest,
        frame: FrameType,
        call: RunningCall | None = None,
    ) -> None:
        """Begin to record; `frame` is the code that runs the step."""
        with warn_on_error("record the graph"):
            timed = dataclasses.replace(settings(), timing=request.timing)
            session = Session(model, self.updates.settings(timed))
            self._running = session, request  # first, so that `stop` finds it after an interrupt
            session.start(frame, call)
            return
        self._running = None
        self.schedule.give_up()

    @property
    def session(self) -> Session | None:
        return None if self._running is None else self._running[0]

    def withdraw(self, keep: bool) -> Recording | None:
        """End a recording that was not of a training step. The step stays due."""
        running, self._running = self._running, None
        if running is not None:
            with contextlib.closing(running[0]) as session, warn_on_error("record the graph"):
                return session.stop_recording() if keep else None
        return None

    def stop(self, error: BaseException | None) -> None:
        """End the recording, if one is running, and report on it."""
        if self._running is None:
            return
        session, request = self._running
        try:
            self._running = None
            if error is None or isinstance(error, Exception):  # not after an interrupt
                self._finish(session, request, error)
        finally:
            session.close()

    def _finish(self, session: Session, request: RecordingRequest, error: Exception | None) -> None:
        with warn_on_error("record the graph"):
            recording = session.stop_recording(error)
            recording.observations.updates.earlier = request.update
            self._conclude(recording, request, error)
            return
        self.schedule.give_up()

    def explain_out_of_memory(self, error: BaseException) -> None:
        """If `error` is out of memory, log what filled it, once per recording."""
        if not is_out_of_memory(error):
            return
        self.end_update(error)
        if self._memory_summary:
            logger.warning(
                "update %d ran out of memory; %s", self.schedule.update, self._memory_summary
            )
            self._memory_summary = ""

    def _conclude(
        self, recording: Recording, request: RecordingRequest, error: BaseException | None
    ) -> None:
        """Mark the recording as done, unless the step must be retried, and see to its report."""
        self.last_recorded = request
        model_ran = any(node.module is not None and node.inputs for node in recording.nodes)
        model_ran |= any(info.is_unseen for info in recording.modules.values())
        if request.is_nan_rerun:
            graph = self._graph(recording, request)
            if any(each.kind in FATAL_KINDS for each in graph.findings):
                self._report(graph, request)
        elif error is None and not model_ran and self._may_skip(recording):
            self.skips_left -= 1  # the step skipped its batch, so the recording stays due
        elif error is not None and is_out_of_memory(error):
            # The trainer may go on, and the next batch may get a whole graph.
            if not self._has_drawn_out_of_memory:
                self._has_drawn_out_of_memory = True
                tag = f"out_of_memory_{request.update}"
                graph = self._graph(recording, request)
                self._report(graph, request._replace(tag=tag, is_run_graph=False))
        else:
            self.schedule.done()
            if error is None and self.updates.is_open and self._waiting is None:
                self._waiting = recording, request
            else:
                self.publish(recording, request)

    def _may_skip(self, recording: Recording) -> bool:
        """A step that trained weights, though not the model's, is worth a report."""
        trained = any(n.op == "parameter" and n.gradient is not None for n in recording.nodes)
        return self.skips_left > 0 and not trained

    def publish(self, recording: Recording, request: RecordingRequest) -> None:
        with warn_on_error("record the graph"):
            graph = self._graph(recording, request)
            self._compare_with_last(graph, request)
            self._report(graph, request)
            self._memory_summary = memory_summary(graph)
            return
        self.schedule.give_up()

    @headroom()
    def _graph(self, recording: Recording, request: RecordingRequest) -> GraphData:
        spikes = [Diagnosis(request.spike)] if request.spike else []
        graph = graph_of(recording, spikes, accept=self._accept)
        graph.title = request.title
        return graph

    def _compare_with_last(self, graph: GraphData, request: RecordingRequest) -> None:
        """After a spike, note what has moved most since the last graph."""
        history = self.spikes.history
        if request.spike is not None and (last := history.last_graph) is not None:
            with contextlib.suppress(InputError):  # one of them has no numbers
                moved = moved_numbers(last, graph)[:_MAX_MOVED]
                text = "; ".join(f"{each.module or '(model)'}: {each.message}" for each in moved)
                graph.notes += (f"What has moved most since {last.title}: {text or 'nothing'}.",)
        history.last_graph = dataclasses.replace(graph, nodes=[], root=Box("", BoxKind.MODULE))

    def _report(self, graph: GraphData, request: RecordingRequest) -> None:
        needs_prefix = self._has_reported  # to tell the findings of several graphs apart
        new = [each for each in graph.logged_findings if not self._was_logged(each, request)]
        new = [each for each in new if each != request.spike]  # that was logged at once
        if request.is_nan_rerun:  # the rest would only be the NaN's consequences
            new = [each for each in new if each.kind in FATAL_KINDS]
        if request.is_nan_rerun or any(each.kind == _NAN for each in graph.findings):
            request = request if request.tag else request._replace(tag=f"nan_{request.update}")
            self.last_nan, needs_prefix = request, True
            self.spikes.history.traced_nans.add(request.update)
        log_findings(new, f"{request.title}: " if needs_prefix else "")
        self._logged += new
        self._has_reported = True
        for destination in self._destinations:
            with warn_on_error(f"write the graph {destination.place}"):
                destination.write(graph, request)
                if request.spike_tag is not None:
                    again = request._replace(tag=request.spike_tag, is_run_graph=False)
                    destination.write(graph, again)

    def _was_logged(self, finding: Finding, request: RecordingRequest) -> bool:
        if finding.kind == _NAN and self.last_nan and request.update == self.last_nan.update:
            return True
        # Not by message: it may hold numbers, and LayerDrop changes which layer is named first.
        return any(
            (old.kind, old.op, old.source) == (finding.kind, finding.op, finding.source)
            and (old.module == finding.module or not {*old.affected}.isdisjoint(finding.affected))
            for old in self._logged
            if old.level in (finding.level, WARNING)
        )
