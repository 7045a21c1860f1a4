"""The hook on fairseq's trainer, which hands calls of `task.train_step` to the step logger."""

from __future__ import annotations

import contextlib
import functools
import sys
from typing import Any, Callable, Iterator, Sequence

from fairseq import distributed_utils
from fairseq import trainer as trainer_module

from ..._capture.scopes.code import local_variable
from ..._log import logger
from ..clock import Phase
from ..guarded import intercepted, replaced
from ..ignores import parse_ignores
from ..readings import Reading
from ..schedule import RecordingRequest
from ..step_logger import StepLogger
from . import compat
from .batches import padded_positions, seconds_waited_for
from .settings import step_settings
from .writer import training_destinations

_IGNORE_GRAD_POSITION = 5  # in train_step(sample, model, criterion, optimizer, update_num, ...)


def hook_for(trainer: Any, new_steps: Callable[[Any], StepLogger]) -> TrainHook | None:
    """`new_steps` makes the step logger of the first rank, given its device."""
    cfg = compat.config_of(trainer)
    is_on_tpu = compat.setting(cfg, "common.tpu")
    if is_on_tpu or compat.setting(cfg, "distributed_training.pipeline_model_parallel"):
        setup = "on a TPU" if is_on_tpu else "under pipeline parallelism"
        logger.warning("no graph is logged: a step cannot be recorded safely %s", setup)
        return None
    if distributed_utils.is_master(compat.group(cfg, "distributed_training")):
        return TrainHook(new_steps(trainer.device), is_master=True)
    return TrainHook(StepLogger([]), is_master=False)


def steps_under_flag(cfg: Any, updates: frozenset[int], device: Any) -> StepLogger:
    with_defaults = bool(compat.setting(cfg, "common.log_graph"))
    ignores = parse_ignores(compat.setting(cfg, "common.log_graph_ignore"))
    return StepLogger(training_destinations(cfg), updates, with_defaults, device, ignores)


class TrainHook:
    """Records one trainer's steps. It holds no reference to it, so the trainer can be freed."""

    def __init__(self, steps: StepLogger, is_master: bool, unused_breaks_ddp: bool = False) -> None:
        self._steps = steps
        self._is_master = is_master  # the other ranks record only the rerun of a NaN
        self._unused_breaks_ddp = unused_breaks_ddp  # in the job that a dry run stands for
        self._is_in_step = False
        self._fatal_error_was_seen = False
        self._micro_batches = 1

    def train_step(self, trainer: Any, samples: Any, step: Callable[[], Any]) -> Any:
        """Run one call of `Trainer.train_step`, and follow its loss."""
        if self._is_in_step:
            return step()
        with self.around_step(trainer, samples if isinstance(samples, list) else ()):
            result = step()
            if isinstance(result, dict):
                self._steps.spikes.add_loss(result.get("loss"))
            else:  # an overflow, or out of memory
                self._steps.spikes.skip()
                self._steps.is_timed = False
            return result

    @contextlib.contextmanager
    def around_step(self, trainer: Any, samples: Sequence[Any] = ()) -> Iterator[None]:
        """Patch the trainer for one call of `Trainer.train_step`."""
        if self._is_in_step:  # under --amp, the step calls itself to try its batch again
            yield
            return
        self._micro_batches, self._fatal_error_was_seen = len(samples) or 1, False
        # fairseq makes a NanDetector only to run a fatal batch once more.
        detector = functools.partial(self._nan_detector, trainer)
        with contextlib.ExitStack() as changes:
            changes.enter_context(replaced(self, "_is_in_step", True))
            changes.enter_context(intercepted(trainer_module, "NanDetector", detector))
            changes.enter_context(intercepted(trainer, "_log_oom", self._log_oom))
            changes.push(lambda kind, error, traceback: self._steps.end_update(error))
            self._steps.begin_update(
                trainer.get_num_updates(),
                lambda: {"": trainer.get_model(), "criterion": trainer.get_criterion()},
            )
            if self._is_master:
                self._follow(trainer, samples, changes)
                if request := self._steps.schedule.due():
                    self._record_first_real_batch(trainer, request, changes)
            self._steps.clock.enter(Phase.FORWARD)
            yield

    def _follow(self, trainer: Any, samples: Sequence[Any], changes: contextlib.ExitStack) -> None:
        """Hand over the step's batches and gradient norm, and time it if that is wanted."""
        spikes, clock = self._steps.spikes, self._steps.clock

        def clip_grad_norm(original: Any, *args: Any, **kwargs: Any) -> Any:
            norm = original(*args, **kwargs)
            spikes.set_norm(norm)  # fairseq waits for it next, to see if it is finite
            spikes.read_rates([trainer.optimizer])
            return norm

        for sample in samples:
            if sample is None or (isinstance(sample, (dict, list)) and not sample):
                spikes.skip()  # after a dummy batch, fairseq does not normalise the gradient
            tokens = sample.get("ntokens") if isinstance(sample, dict) else None
            spikes.add_batch(sample, tokens if isinstance(tokens, int) else 0)
        if spikes.is_on and hasattr(trainer, "clip_grad_norm"):
            changes.enter_context(intercepted(trainer, "clip_grad_norm", clip_grad_norm))
        clock.set_wait(seconds_waited_for(samples))
        if self._steps.is_timed and hasattr(trainer.optimizer, "backward"):
            backward = functools.partial(clock.timed, Phase.BACKWARD, Phase.FORWARD)
            changes.enter_context(intercepted(trainer.optimizer, "backward", backward))

    def _log_oom(self, original: Callable[..., None], error: Exception) -> None:
        original(error)
        self._steps.explain_out_of_memory(error)

    def _record_first_real_batch(
        self, trainer: Any, request: RecordingRequest, changes: contextlib.ExitStack
    ) -> None:
        patch = changes.enter_context(contextlib.ExitStack())

        def train_step(original: Any, *args: Any, **kwargs: Any) -> Any:
            if kwargs.get("ignore_grad", any(args[_IGNORE_GRAD_POSITION:][:1])):  # a dummy batch
                return original(*args, **kwargs)
            patch.close()
            return self._run(trainer, request, functools.partial(original, *args, **kwargs))

        patch.enter_context(intercepted(trainer.task, "train_step", train_step))

    def _run(self, trainer: Any, request: RecordingRequest, step: functools.partial[Any]) -> Any:
        def settings() -> Any:
            sample = step.args[0] if step.args else step.keywords["sample"]
            self._steps.measure_padding(sample, functools.partial(padded_positions, trainer.task))
            return step_settings(trainer, sample, request.is_nan_rerun, self._unused_breaks_ddp)

        return self._steps.run(trainer.get_model(), settings, request, step)

    @contextlib.contextmanager
    def _nan_detector(
        self, trainer: Any, make_detector: Callable[..., Any], *args: Any, **kwargs: Any
    ) -> Iterator[Any]:
        """Replace fairseq's `NanDetector` with one that also records the rerun."""
        self._steps.end_update(sys.exc_info()[1] or FloatingPointError())
        # Under --amp the error passes through each nested retry, and each reruns the batch.
        is_new = not self._fatal_error_was_seen and not _only_ranks_disagree(trainer)
        self._fatal_error_was_seen = True
        with make_detector(*args, **kwargs) as detector:
            # Its backward hooks make torch raise StopIteration at a module that returns a
            # dict of lists, as fairseq's encoders do. Those on the innermost modules suffice.
            for module, hook in zip(trainer.get_model().modules(), getattr(detector, "bhooks", ())):
                if next(module.children(), None) is not None:
                    hook.remove()
            with self._recording_rerun(trainer) if is_new else contextlib.nullcontext():
                yield detector

    @contextlib.contextmanager
    def _recording_rerun(self, trainer: Any) -> Iterator[None]:
        """Record each micro-batch of the rerun, until one shows the cause."""
        steps = self._steps
        request = steps.schedule.request(f"nan_{steps.schedule.update}")._replace(is_nan_rerun=True)
        reruns, is_empty = 0, _has_sample_size_zero()

        def train_step(original: Any, *args: Any, **kwargs: Any) -> Any:
            nonlocal reruns
            reruns += 1
            if steps.last_nan and steps.last_nan.tag == request.tag:
                return original(*args, **kwargs)
            return self._run(trainer, request, functools.partial(original, *args, **kwargs))

        with intercepted(trainer.task, "train_step", train_step):
            yield
        is_explained = steps.last_nan and steps.last_nan.update == request.update
        if is_empty and not is_explained:
            logger.warning(
                "update %d: the sample size is 0, as when no target counts, and the gradient is "
                "divided by it. Leave such batches out",
                request.update,
            )
        elif steps.last_recorded == request and not is_explained:
            reason = "it may depend on random numbers, or come from another rank"
            if reruns < self._micro_batches:
                reason = f"this fairseq reruns only the last of {self._micro_batches} micro-batches"
            logger.warning(
                "update %d: the NaN or infinity did not recur when this rank ran the batch "
                "again; %s",
                request.update,
                reason,
            )


def _has_sample_size_zero() -> bool:
    """Ask the call of `Trainer.train_step` that is handling the error. It has summed all ranks."""
    traceback = sys.exc_info()[2]
    return Reading(traceback and local_variable(traceback.tb_frame, "sample_size")).value() == 0


def _only_ranks_disagree(trainer: Any) -> bool:
    """Tell unequal gradient norms from a NaN on some rank: fairseq raises the same for both."""
    norms = getattr(trainer, "_grad_norm_buf", None)
    is_about_ranks = "inconsistent between workers" in str(sys.exc_info()[1])
    return is_about_ranks and norms is not None and bool(norms.isfinite().all())
