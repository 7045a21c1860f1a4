"""`TrainingMonitor`: what every adapter tells of a run. Its errors are warnings."""

from __future__ import annotations

import contextlib
import dataclasses
import sys
import weakref
from types import FrameType
from typing import Any, Callable, Hashable, Iterable, Iterator, Mapping, Sequence

import torch
from torch import nn

from .._capture.compat import private
from .._capture.probe import Context, Probe
from .._capture.watcher import RunningCall
from .._data.findings import Diagnosis
from .._data.messages import is_out_of_memory
from .._data.metrics import UPDATE_RATIO
from .._data.recording import Recording
from .._data.updates import Line
from .._log import warn_on_error
from .._probes.updates import describe_updates
from .._probes.updates.tracker import UpdateTracker
from .._session import Session
from .batches import MicroBatch, padding_of
from .beside import BesideWatcher
from .clock import StepClock, step_line
from .destinations import Destination
from .ignores import Ignore
from .micro_batches import MicroBatches, RecordedBatch
from .numbers import RunWatcher
from .reporter import Reporter
from .run_log import RunLog
from .sampling import Models
from .schedule import RecordingRequest, Schedule
from .standstill import Standstill

_MAX_SKIPPED = 10  # or a model whose ops can't be seen would be recorded in every step
_MAX_EXTRA_RECORDINGS = 8
_NO_STEP = "No optimizer stepped in update {}, as after an overflow, so its effect is unknown."
_UNRECORDED = "Only {:,} of the update's micro-batches were recorded, and not {:,} more passes."


@dataclasses.dataclass
class _Update:
    """The update that is under way."""

    models: Models
    request: RecordingRequest | None  # as long as its micro-batches may be recorded
    batches: MicroBatches  # reported as the update ends
    passes_before: int
    clock: StepClock | None = None  # set if the update is watched
    is_timed: bool = False
    is_void: bool = False
    optimizers: Sequence[Any] = ()  # only a trainer names them
    padding: dict[str, float] = dataclasses.field(default_factory=dict)


class TrainingMonitor:
    """Watches one training run, and reports on it. An adapter says what it knows:

        monitor.begin_update(number, models, optimizers)
        with monitor.micro_batch(batch):  # or `start` and `stop`, if there are only callbacks
            ...
        monitor.observe(loss=loss)
        monitor.after_backward()  # or `after_clip`, or both
        monitor.end_update()

    Every update gives a few numbers to the run's checks. A *sampled* one gives each layer's. In a
    *recorded* one, each kind of micro-batch is recorded op by op. That update and the one before it
    are *watched*: their weights and optimizers are tracked. The one before shows whether the rate
    is rising and which gradients have been applied, and it is timed.
    """

    def __init__(
        self,
        destinations: Sequence[Destination],
        schedule: Schedule | None = None,
        *,
        ignores: Sequence[Ignore] = (),
        on_finding: Callable[[Diagnosis], None] | None = None,
        on_update: Callable[[Sequence[Recording], int], None] = lambda *_: None,
        probes: Sequence[Callable[[Context], Probe]] = (),
    ) -> None:
        """Without `destinations`, only reruns are recorded, as on a rank other than the first.

        Args:
            ignores: The findings that become info, in the log and in the graphs.
            on_finding: Gets each finding of each graph. By default, new ones are logged.
            on_update: Gets the recordings of each update that ends without an error, and how many
                updates it counts as.
            probes: Take part in each recording, beside the usual ones.
        """
        self.device = ""  # where most of the model was in the last recording
        self._schedule = schedule or Schedule()
        self._is_writer = bool(destinations)
        self._on_update, self._probes = on_update, tuple(probes)
        self._log = RunLog(destinations, self._schedule, ignores, on_finding)
        self._reporter = Reporter(destinations, self._log)
        self._numbers = RunWatcher(self._log, self._is_writer)
        self._tracker: UpdateTracker | None = None  # through a run of watched updates
        self._timed: StepClock | None = None  # of the last update that was
        self._update: _Update | None = None
        self._running: tuple[Session, RecordingRequest] | None = None
        self._standstill = Standstill(self._schedule.stops_early)
        self._skipped = self._passes = self._extra_recordings = 0
        self._beside: BesideWatcher | None = None

    def begin_update(
        self,
        number: int,
        models: Models,
        optimizers: Sequence[Any] = (),
        *,
        step: int | None = None,
        is_last: bool = False,
    ) -> None:
        """Begin the update after `number` earlier ones. Name all the `optimizers`, or none.

        `step` is where the trainer's own curves will have it, if not at its number.
        """
        self.end_update()
        schedule, step = self._schedule, number if step is None else step
        self._log.begin_update(number, step)
        self._numbers.begin(number, step, models, optimizers)
        schedule.begin_step(number)
        request = schedule.due() if self._is_writer else None
        batches = MicroBatches(schedule.micro_batches)
        update = self._update = _Update(models, request, batches, self._passes)
        update.optimizers = optimizers
        is_watched = request or self.is_due_in(1)
        if request or is_last or not is_watched:  # a sample would add to the time that is taken
            self._numbers.sample_if_due(self._log.doubts_a_gradient, is_last)
        if not is_watched:
            self._tracker = None
            return
        with warn_on_error("watch the update"):
            listed = [*models().values()]
            update.clock = StepClock(number, _device_of(listed))
            update.is_timed = not (request or schedule.is_cold)
            tracker = self._tracker = self._tracker or UpdateTracker()
            tracker.begin_update(listed, optimizers, bool(request))
            tracker.on_step = update.clock.stop
            tracker.listen()

    @contextlib.contextmanager
    def micro_batch(
        self, batch: MicroBatch, request: RecordingRequest | None = None
    ) -> Iterator[None]:
        """Run a micro-batch in the block, and record it if that is due or requested."""
        try:
            self.start(batch, sys._getframe(2), request=request)
            yield
            self.stop()
        except BaseException as error:
            self.stop(error)
            raise

    def start(
        self,
        batch: MicroBatch,
        frame: FrameType,
        call: RunningCall | None = None,
        *,
        request: RecordingRequest | None = None,
        site: Hashable = None,
    ) -> bool:
        """Begin a micro-batch, and tell whether it is recorded.

        `frame` is the code that runs it, which may have begun a `call` from a `site`. One that is
        no part of an update is recorded if there is a `request`, and reported as soon as it stops.
        """
        update = self._update
        if update is not None:
            self._numbers.add_batch(batch.data, batch.size)
            if update.optimizers:
                self._tell_beside(update)
            request = update.request if self.may_record(site) else None
            update.batches.note_try(site)
            if request is None and site is None:
                self.before_backward(is_imminent=False)
            if update.clock is not None:
                update.clock.start()
        if request is None:
            return False
        with warn_on_error("record the graph"):
            session = self._new_session(batch, request)
            self._running = session, request  # first, so that `stop` finds it after an interrupt
            session.start(frame, call)
            return True
        self._running = None
        self._give_up(request)
        return False

    def stop(
        self,
        error: BaseException | None = None,
        is_step: Callable[[Recording], bool] | None = None,
    ) -> None:
        """End the micro-batch. If `is_step` refuses its recording, the next one is recorded."""
        if self._beside is not None:
            self._beside.end_step()
        if self._running is None:
            return
        session, request = self._running
        try:
            self._running = None
            if error is None or isinstance(error, Exception):  # not after an interrupt
                with warn_on_error("record the graph"):
                    recording = session.stop_recording(error)
                    if (is_step or self._has_run_model)(recording):
                        self._conclude(recording, request, error)
                    else:
                        self._forget_recording(recording)
                    return
                self._give_up(request)
        finally:
            session.close()

    def observe(
        self,
        *,
        loss: object = None,
        loss_parts: int | None = None,
        optimizer: Any = None,
        wait: float | None = None,
        has_loss_scaler: bool = False,
        kind: object = None,
        is_skipped: bool = False,
        is_void: bool = False,
    ) -> None:
        """Take whichever numbers of the update the trainer has by now. None is waited for.

        Args:
            loss: A part of the update's loss, without a loss scaler's factor.
            loss_parts: The number by which each part was divided, if some may never come.
            optimizer: One that steps now.
            wait: Seconds that were spent waiting for the update's data.
            has_loss_scaler: The run has one, and so skips an update that overflows.
            kind: Only updates of equal kinds have comparable losses.
            is_skipped: The scaler has skipped this one.
            is_void: The update's numbers and time mean nothing, as after a dummy batch.
        """
        numbers, update = self._numbers, self._update
        numbers.has_loss_scaler |= has_loss_scaler
        if update is None:
            return
        if loss is not None:
            self._passes += 1
            numbers.add_loss(loss, loss_parts)
        if optimizer is not None or is_skipped:
            self._standstill.note_step()
        if optimizer is not None:
            numbers.at_step(optimizer)
        if wait is not None and update.clock is not None:
            update.clock.add_wait(wait)
        if kind is not None:
            numbers.set_kind(kind)
        if is_skipped:
            numbers.mark_skipped()
        elif is_void:
            numbers.drop()
        if is_void:
            update.is_timed, update.is_void = False, True

    def after_backward(self, loss_scale: object = None, is_training: bool = True) -> None:
        """A backward pass has ended. Unless it `is_training`, no step need follow it."""
        if (update := self._update) is not None:
            self._numbers.after_backward(loss_scale)
            if not update.optimizers:
                self._tell_beside(update)
            if is_training and (
                found := self._standstill.note_pass(self.last_update, update.models)
            ):
                self._log.report(found, is_of_run=True)

    def after_clip(
        self,
        norm: object,
        limit: object,
        weights: Iterable[torch.Tensor] | None = None,
        scale: object = None,
    ) -> None:
        """Gradients have been clipped: those of `weights`, or all.

        Args:
            norm: Theirs before that.
            limit: What it was clipped to, or 0.
            scale: The factor by which they are still too large, if any.
        """
        self._numbers.after_clip(norm, limit, weights, scale)

    def end_update(
        self, error: BaseException | None = None, *, count: int = 1, is_late: bool = False
    ) -> None:
        """End the update, if one has begun, and report on it.

        Args:
            error: What cut it short.
            count: What it counts as against a dry run's limit, if it turned out to be several.
            is_late: Other work has followed it, which may have changed the weights.
        """
        self.stop(error)
        update, self._update = self._update, None
        if update is not None:
            if error is None:
                self._numbers.end()
            self._numbers.drop()
            if (tracker := self._tracker) is not None and update.clock is not None:
                tracker.stop_listening()
                if error is None:
                    tracker.end_update(True, is_late)
                self._end_watched_update(update, tracker, update.clock, error=error)
        if error is not None and is_out_of_memory(error):
            self._reporter.explain_out_of_memory(self._schedule.update)
        if update is not None and error is None:
            self._on_update([each.recording for each in update.batches.kept], count)

    def end_run(self, error: BaseException | None = None, may_validate: bool = False) -> None:
        """End the last update, and judge what had to wait for the end. Only one call counts.

        If the trainer `may_validate` or save once more, call this again afterwards.
        """
        self.end_update(error)
        if (beside := self._beside) is not None and not may_validate:
            if beside is BesideWatcher.shared:
                beside.seen.is_cut_short |= _ending(error) != "ended"
            else:
                beside.finish(is_cut_short=_ending(error) != "ended")
        if not self._log.has_ended:
            self._numbers.finish()
            with warn_on_error("watch the update"):
                found = self._standstill.findings(self._passes, is_final=True)
                found += self._standstill.stopped_steps(is_final=True)
                self._log.report(found, is_of_run=True)
                self._log.end(_ending(error))
        self._tracker, self._standstill = None, Standstill(self._schedule.stops_early)

    # What an adapter asks if it must hook something only near a recording.

    def is_due_in(self, updates: int) -> bool:
        """Tell whether the update that many after this one may be recorded. 0 is this one."""
        if not updates:
            return self.may_record() and not self.has_recorded
        return self._is_writer and self._schedule.is_due_in(updates)

    def may_record(self, site: Hashable = None) -> bool:
        """Tell whether a micro-batch of this update that begins there would be recorded."""
        update = self._update
        if update is None or update.request is None:
            return False
        return not update.batches.count or update.batches.wants(site)

    @property
    def has_recorded(self) -> bool:
        """Tell whether a micro-batch of this update has been recorded."""
        return self._update is not None and self._update.batches.count > 0

    @property
    def doubts_a_factor(self) -> bool:
        """Tell whether more recordings would show if a factor of the loss stays zero."""
        return self._log.doubts_a_factor

    @property
    def is_watching(self) -> bool:
        return self._update is not None and self._update.clock is not None

    @property
    def lacks_a_step(self) -> bool:
        """Tell whether one of the optimizers that the watched update was given has not stepped."""
        return self._tracker is not None and self._tracker.table.lacks_a_step

    # For a trainer that runs a batch once more after a NaN.

    def rerun_request(self) -> RecordingRequest | None:
        """Return the request for a rerun of the last update, or None if its NaN has a graph."""
        request = self._schedule.request(f"nan_{self.last_update}")._replace(is_nan_rerun=True)
        return None if request.tag == self._reporter.last_tag else request

    @property
    def last_update(self) -> int:
        return self._schedule.update

    @property
    def has_traced_nan(self) -> bool:
        return self.last_update in self._log.traced_nans

    # For a script, of whose calls it turns out only later whether they were training.

    def cancel(self) -> None:
        """End a recording without a graph. The update stays due."""
        running, self._running = self._running, None
        if running is not None:
            running[0].close()
            self._forget_recording()

    def limit_ops(self, more: int | None) -> bool:
        """Record only that many more ops, or any. Return False if an earlier limit was reached."""
        return self._running is None or self._running[0].limit_ops(more)

    def before_backward(self, is_imminent: bool = True) -> None:
        """Look at the gradients before a backward pass, unless a recording does."""
        if self._tracker is not None and self._running is None:
            self._tracker.before_unrecorded_backward(is_imminent)

    def share_moved(self) -> float:
        """Return the share of the weights that changed after their recorded gradient, by hand."""
        with warn_on_error("watch the update"):
            return self._tracker.share_moved() if self._tracker else 1
        return 1

    def name_unstepped(self, optimizers: Mapping[Any, Line]) -> None:
        """Tell the watched update of the optimizers that have yet to step, and who built them."""
        if self._tracker is not None:
            self._tracker.table.unstepped = optimizers

    def record_also(self, update: int) -> None:
        self._schedule.add_default(update)

    def report(self, recording: Recording, title: str) -> None:
        """Report on a recording that was refused, as the run's graph."""
        self._report([RecordedBatch(recording)], RecordingRequest(self._schedule.update, title))

    def _tell_beside(self, update: _Update) -> None:
        if self._beside is None and self._is_writer:
            self._beside = BesideWatcher.shared or BesideWatcher()
            if self._beside is not BesideWatcher.shared:
                weakref.finalize(self, self._beside.undo.close)  # a trainer may tell of no error
                with warn_on_error("watch the job"):
                    self._beside.listen()
        if self._beside is not None:
            number, report = self._schedule.update, self._log.report_beside
            self._beside.on_step(number, update.models, update.optimizers, report)

    def _record_more_if_needed(self) -> None:
        """Have the next update recorded too, if a finding needs more batches than it has had."""
        is_needed = self._log.doubts_a_factor or (self._beside and self._beside.wants_recording)
        if is_needed and self._extra_recordings < _MAX_EXTRA_RECORDINGS:
            self._extra_recordings += 1
            self._schedule.add_default(self._schedule.update + 1)

    def _new_session(self, batch: MicroBatch, request: RecordingRequest) -> Session:
        update, settings = self._update, batch.settings()
        if update is not None and not self.has_recorded:
            with warn_on_error("measure the padding"), private.disable_torch_function():
                update.padding = padding_of(batch.data, batch.padding)
        settings = dataclasses.replace(
            settings,
            timing=request.timing,
            overflow_is_fatal=settings.overflow_is_fatal or _is_overflow(request),
            update_tracker=self._tracker if self.is_watching else None,
            extra_probes=(*settings.extra_probes, *self._probes),
        )
        return Session(batch.model, settings)

    def _has_run_model(self, recording: Recording) -> bool:
        """Tell a step from one that skipped its batch. One that trained other weights counts."""
        nodes = recording.nodes
        has_run = (
            recording.failure is not None
            or any(node.module is not None and node.inputs for node in nodes)
            or any(info.is_unseen for info in recording.modules.values())
            or any(node.op == "parameter" and node.gradient is not None for node in nodes)
        )
        self._skipped += not has_run
        return has_run or self._skipped > _MAX_SKIPPED

    def _forget_recording(self, recording: Recording | None = None) -> None:
        if self._tracker is None or self._update is None:
            return
        if not self.has_recorded:
            self._tracker.cancel_recording([*self._update.models().values()])
        elif recording is not None:
            self._tracker.drop(recording)

    def _conclude(
        self, recording: Recording, request: RecordingRequest, error: BaseException | None
    ) -> None:
        """Mark the recording as done, unless the step must be retried, and see to its report."""
        recording.observations.updates.earlier = request.update
        update, self.device = self._update, recording.home_device
        if self._beside is not None and not request.is_nan_rerun:
            self._beside.on_recording(recording)
        if request.is_nan_rerun:
            self._reporter.report_rerun(recording, request)
        elif error is not None and is_out_of_memory(error):
            self._reporter.report_out_of_memory(recording, request)  # the next batch may fit
        else:
            if not self.has_recorded:
                self._schedule.done(request)
            if update is not None and self._tracker and self.is_watching and error is None:
                for each in update.batches.add(recording):
                    self._tracker.drop(each)
                return
            if update is not None:  # this is its graph
                update.request = None
            self._report([RecordedBatch(recording)], request)

    def _end_watched_update(
        self,
        update: _Update,
        tracker: UpdateTracker,
        clock: StepClock,
        *,
        error: BaseException | None,
    ) -> None:
        has_stepped = error is None and tracker.has_stepped
        if error is not None or not self.is_due_in(1):
            self._tracker = None
        if update.is_timed and has_stepped and clock.has_stopped:
            self._timed = clock
        batches, request = update.batches.by_importance(), update.request
        if not batches or request is None:
            return
        main = batches[0].recording
        update.batches.excuse_eval_mode()
        lasting: list[Diagnosis] = []
        with warn_on_error("watch the update"):
            for each in batches:
                describe_updates(tracker, each.recording)
                if not update.is_void:
                    self._standstill.note(tracker, each.recording, update.passes_before)
            lasting = self._standstill.findings(self._passes, is_final=False)
        if not has_stepped and UPDATE_RATIO.name not in main.metrics:
            main.note_gap(_NO_STEP.format(request.update))
        if count := tracker.unrecorded_passes:
            main.note_gap(_UNRECORDED.format(update.batches.count, count))
            why = f"an update has more than the {update.batches.count} that were recorded"
            main.unchecked["the ops of later micro-batches"] = why
        with warn_on_error("time the step"):
            if line := step_line(self._timed, clock, update.padding):
                main.notes.append(line)
        self._report(batches, request)
        self._log.report(lasting, is_of_run=True)
        self._record_more_if_needed()

    def _report(self, batches: Sequence[RecordedBatch], request: RecordingRequest) -> None:
        with warn_on_error("record the graph"):
            self._reporter.report_step(batches, request)
            return
        self._give_up(request)

    def _give_up(self, request: RecordingRequest) -> None:
        self._schedule.give_up(request)
        if self._update is not None:
            self._update.request = None


def _is_overflow(request: RecordingRequest) -> bool:
    return request.lead is not None and request.lead.overflow_is_fatal


def _ending(error: BaseException | None) -> str:
    is_exit = type(error) is SystemExit and not error.code  # Lightning has a subclass for SIGTERM
    if error is None or is_exit or isinstance(error, StopIteration):
        return "ended"
    is_interrupt = isinstance(error, KeyboardInterrupt)
    return "was interrupted" if is_interrupt else f"raised {type(error).__name__}"


def _device_of(models: Sequence[nn.Module]) -> torch.device:
    """Return the device of the first weight."""
    weights = (weight for model in models for weight in model.parameters())
    return next((each.device for each in weights), torch.device("cpu"))
