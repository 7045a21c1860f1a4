"""The adapter for fairseq: tells the monitor of each `Trainer.train_step`, and of its batches."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import math
import sys
from typing import Any, Callable, Iterator, Mapping

from fairseq import distributed_utils
from fairseq import trainer as trainer_module
from fairseq.models import FairseqDecoder, FairseqIncrementalDecoder
from fairseq.nan_detector import NanDetector
from fairseq.optim import FP16Optimizer
from torch import Tensor, nn

from ..._capture.containers import Path, walk
from ..._capture.probe import TextInfo, TokenBatch
from ..._capture.scopes.code import local_variable
from ..._capture.settings import Settings
from ..._log import logger
from ..._patching import intercepted, replaced
from ..._probes.summaries import Reading
from ..._probes.updates.optimizers import MasterCopies
from ..batches import MicroBatch
from ..ignores import parse_ignores
from ..monitor import TrainingMonitor
from ..schedule import Schedule
from . import compat
from .batches import padded_positions, seconds_waited_for
from .mixin import named_inputs
from .writer import training_destinations

_IGNORE_GRAD_POSITION = 5  # in train_step(sample, model, criterion, optimizer, update_num, ...)


def adapter_for(trainer: Any, new_monitor: Callable[[], TrainingMonitor]) -> FairseqAdapter | None:
    """Return None if the job cannot be watched. `new_monitor` makes that of the first rank."""
    cfg = compat.config_of(trainer)
    is_on_tpu = compat.setting(cfg, "common.tpu")
    if is_on_tpu or compat.setting(cfg, "distributed_training.pipeline_model_parallel"):
        setup = "on a TPU" if is_on_tpu else "under pipeline parallelism"
        logger.warning("no graph is logged: a step cannot be recorded safely %s", setup)
        return None
    is_master = distributed_utils.is_master(compat.group(cfg, "distributed_training"))
    return FairseqAdapter(new_monitor() if is_master else TrainingMonitor([]))


def monitor_under_flag(cfg: Any, updates: frozenset[int]) -> TrainingMonitor:
    schedule = Schedule(updates, with_defaults=bool(compat.setting(cfg, "common.log_graph")))
    ignores = parse_ignores(compat.setting(cfg, "common.log_graph_ignore"))
    return TrainingMonitor(training_destinations(cfg), schedule, ignores=ignores)


class FairseqAdapter:
    """Follows one trainer's steps. It holds no reference to it, so the trainer can be freed."""

    def __init__(self, monitor: TrainingMonitor, unused_breaks_ddp: bool = False) -> None:
        self._monitor = monitor
        self._unused_breaks_ddp = unused_breaks_ddp  # in the job that a dry run stands for
        self._task_patch = contextlib.ExitStack()
        self._is_in_step = False
        self._fatal_error_was_seen = False
        self._micro_batches = 1
        self._sizes: list[object] = []  # of the micro-batches whose gradients have been summed
        self._last: int | None = None

    def train_step(self, trainer: Any, samples: Any, step: Callable[[], Any]) -> Any:
        """Run one call of `Trainer.train_step`, with the trainer patched for its length."""
        if self._is_in_step:  # under --amp, the step calls itself to try its batch again
            self._sizes = []
            return step()
        monitor = self._monitor
        self._micro_batches = len(samples) if isinstance(samples, list) else 1
        self._fatal_error_was_seen, self._sizes = False, []
        with contextlib.ExitStack() as changes:
            changes.enter_context(replaced(self, "_is_in_step", True))
            changes.push(lambda kind, error, traceback: monitor.end_update(error))
            monitor.begin_update(
                number := trainer.get_num_updates(),
                lambda: {"": trainer.get_model(), "criterion": trainer.get_criterion()},
                [_optimizer(trainer)],
                step=number + 1,
                is_last=number + 1 == self._max_update(trainer),
            )
            monitor.observe(wait=seconds_waited_for(samples))
            changes.push(self._task_patch)
            self._await_micro_batch(trainer)
            for owner, name, wrapper in (
                (trainer, "clip_grad_norm", self._clip_grad_norm),
                (trainer, "_log_oom", self._log_oom),
                (trainer_module, "NanDetector", self._nan_detector),  # made to rerun a fatal batch
            ):
                if hasattr(owner, name):
                    changes.enter_context(
                        intercepted(owner, name, functools.partial(wrapper, trainer))
                    )
            result = step()
            is_made = isinstance(result, dict)  # and not an overflow, or out of memory
            monitor.observe(
                loss=result.get("loss") if is_made else None,
                is_skipped=not is_made and getattr(trainer.optimizer, "scaler", None) is not None,
                is_void=not is_made,
            )
            return result

    def end_run(self, error: BaseException | None = None) -> None:
        self._monitor.end_run(error)

    def _max_update(self, trainer: Any) -> int:
        if self._last is None:  # omegaconf is slow
            self._last = compat.setting(compat.config_of(trainer), "optimization.max_update") or 0
        return self._last

    def _await_micro_batch(self, trainer: Any) -> None:
        wrapper = functools.partial(self._micro_batch, trainer)
        self._task_patch.enter_context(intercepted(trainer.task, "train_step", wrapper))

    def _micro_batch(self, trainer: Any, original: Any, /, *args: Any, **kwargs: Any) -> Any:
        self._task_patch.close()  # the step may copy or pickle its task
        try:
            if kwargs.get("ignore_grad", any(args[_IGNORE_GRAD_POSITION:][:1])):
                self._monitor.observe(is_void=True)  # a dummy batch: no gradient is normalised
                return original(*args, **kwargs)
            with self._monitor.micro_batch(self._describe(trainer, args, kwargs, is_rerun=False)):
                return self._note_size(original(*args, **kwargs))
        finally:
            self._await_micro_batch(trainer)

    def _note_size(self, result: Any) -> Any:
        self._sizes += result[1:2] if isinstance(result, tuple) else ()
        return result

    def _describe(self, trainer: Any, args: Any, kwargs: Any, *, is_rerun: bool) -> MicroBatch:
        sample = args[0] if args else kwargs.get("sample")
        tokens = sample.get("ntokens") if isinstance(sample, dict) else None
        return MicroBatch(
            trainer.get_model(),
            sample,
            lambda: dataclasses.replace(
                step_settings(trainer, sample, is_rerun, self._unused_breaks_ddp),
                sample_sizes=self._sizes,
            ),
            size=tokens if isinstance(tokens, int) else 0,
            padding=functools.partial(padded_positions, trainer.task),
        )

    def _clip_grad_norm(self, trainer: Any, original: Any, /, *args: Any, **kwargs: Any) -> Any:
        norm = original(*args, **kwargs)
        limit = args[0] if args else kwargs.get("clip_norm")
        self._monitor.after_clip(norm, limit, scale=_pending_scale(trainer.optimizer))
        return norm

    def _log_oom(self, trainer: Any, original: Callable[..., None], error: Exception) -> None:
        original(error)
        self._monitor.end_update(error)

    @contextlib.contextmanager
    def _nan_detector(
        self, trainer: Any, make_detector: Callable[..., Any], *args: Any, **kwargs: Any
    ) -> Iterator[Any]:
        """Replace fairseq's `NanDetector` with one that also records the rerun."""
        self._task_patch.close()
        self._monitor.end_update(sys.exc_info()[1] or FloatingPointError())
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
        monitor, reruns, is_empty = self._monitor, 0, _has_sample_size_zero()
        self._sizes = []

        def train_step(original: Any, *args: Any, **kwargs: Any) -> Any:
            nonlocal reruns
            reruns += 1
            batch = self._describe(trainer, args, kwargs, is_rerun=True)
            with monitor.micro_batch(batch, monitor.rerun_request()):
                return self._note_size(original(*args, **kwargs))

        with intercepted(trainer.task, "train_step", train_step):
            yield
        if monitor.has_traced_nan:
            return
        if is_empty:
            logger.warning(
                "update %d: the sample size is 0, as when no target counts, and the gradient is "
                "divided by it. Leave such batches out",
                monitor.last_update,
            )
        elif reruns:
            reason = "it may depend on random numbers, or come from another rank"
            if reruns < self._micro_batches:
                reason = f"this fairseq reruns only the last of {self._micro_batches} micro-batches"
            logger.warning(
                "update %d: the NaN or infinity did not recur when this rank ran the batch "
                "again; %s",
                monitor.last_update,
                reason,
            )


def _optimizer(trainer: Any) -> Any:
    optimizer = trainer.optimizer
    with contextlib.suppress(AttributeError):  # a fork's may differ
        if isinstance(optimizer, FP16Optimizer):
            return MasterCopies(optimizer.param_groups, optimizer.fp16_params)
    return optimizer


def _pending_scale(optimizer: Any) -> Any:
    """In 16 bits, fairseq leaves the gradients as they are, and keeps a factor for the step."""
    for each in (optimizer, getattr(optimizer, "_optimizer", None)):  # BMUF wraps it
        if (factor := getattr(each, "_multiply_factor", None)) is not None:
            return 1 / factor if isinstance(factor, Tensor) or factor else math.nan
    return None


def _has_sample_size_zero() -> bool:
    """Ask the call of `Trainer.train_step` that is handling the error. It has summed all ranks."""
    traceback = sys.exc_info()[2]
    return Reading(traceback and local_variable(traceback.tb_frame, "sample_size")).value() == 0


def _only_ranks_disagree(trainer: Any) -> bool:
    """Tell unequal gradient norms from a NaN on some rank: fairseq raises the same for both."""
    norms = getattr(trainer, "_grad_norm_buf", None)
    is_about_ranks = "inconsistent between workers" in str(sys.exc_info()[1])
    return is_about_ranks and norms is not None and bool(norms.isfinite().all())


def step_settings(
    trainer: Any, sample: Any, overflow_is_fatal: bool, unused_breaks_ddp: bool
) -> Settings:
    """Return the settings for a step that begins now. The loss scale changes between steps."""
    return Settings(
        inputs=lambda: named_inputs(trainer.task, sample),
        extra_modules={"criterion": trainer.get_criterion()},
        ignored=(NanDetector,),
        text=lambda: _text(trainer.task, sample),
        loss_scale=getattr(getattr(trainer.optimizer, "scaler", None), "loss_scale", None),
        overflow_is_fatal=overflow_is_fatal,
        unused_breaks_ddp=unused_breaks_ddp,
    )


def _text(task: Any, sample: Any) -> TextInfo:
    batches = []
    with contextlib.suppress(Exception):  # a task need not have a dictionary, or one of fairseq's
        words = task.target_dictionary
        numbers = len(words), int(words.pad()), int(words.eos()), int(words.unk())
        # A multilingual task's sample has a batch for each language.
        parts = (each for _, _, each, _ in walk(sample) if isinstance(each, Mapping))
        batches = [TokenBatch(x.get("target"), *numbers) for x in parts if "net_input" in x]
    return TextInfo(batches, FairseqDecoder, FairseqIncrementalDecoder)


@contextlib.contextmanager
def collect_losses(criterion: nn.Module | None) -> Iterator[list[tuple[Path, Tensor]]]:
    """Collect the losses of a step with no backward pass. A task with several returns a float."""
    losses: list[tuple[Path, Tensor]] = []

    def hook(module: nn.Module, args: Any, result: Any) -> None:
        if isinstance(result, (tuple, list)) and result and isinstance(result[0], Tensor):
            losses.append((("loss",), result[0]))

    with contextlib.ExitStack() as hooks:
        if isinstance(criterion, nn.Module):
            hooks.callback(criterion.register_forward_hook(hook).remove)
        yield losses
