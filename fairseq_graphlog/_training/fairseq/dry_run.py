"""Runs the training steps and leak passes of `fairseq-graphlog check` on fairseq's trainer."""

from __future__ import annotations

import itertools
from typing import Any, Iterator

from ..._data.messages import InputError
from ..._launch.verdict import MAX_STEPS, UPDATES, Collector, Verdict
from ..guarded import replaced
from ..step_logger import StepLogger
from . import compat
from .hook import TrainHook
from .leaks import ModelCall


def dry_run(trainer: Any, epoch_itr: Any, verdict: Verdict) -> None:
    """Fill in the verdict. An error in training is raised, but a NaN becomes a finding."""
    first = trainer.get_num_updates()
    collector = Collector(verdict)
    call = ModelCall(trainer)
    try:
        with verdict.findings_not_logged(), call.awaited():
            _train(trainer, epoch_itr, collector, verdict.unused_breaks_ddp)
    except FloatingPointError as error:
        verdict.stop_at_nan(error)
        return
    if trainer.get_num_updates() == first:
        raise InputError("every batch was empty, overflowed or ran out of memory")
    collector.finish(trainer.device)
    trainer.zero_grad()
    findings, coverage = call.leaks()
    verdict.add(findings)
    verdict.cover(coverage)


def _train(trainer: Any, epoch_itr: Any, collector: Collector, unused_breaks_ddp: bool) -> None:
    updates = range(trainer.get_num_updates(), trainer.get_num_updates() + UPDATES)
    steps = StepLogger([collector], frozenset(updates))
    hook = TrainHook(steps, is_master=True, unused_breaks_ddp=unused_breaks_ddp)
    # On an error the trainer saves crash.pt, whatever --no-save says.
    with replaced(trainer, "save_checkpoint", lambda *args, **kwargs: None):
        for sample in itertools.islice(_batches(trainer, epoch_itr), MAX_STEPS):
            with hook.around_step(trainer):
                trainer.train_step([sample], raise_oom=True)
            if trainer.get_num_updates() not in updates:
                break


def _batches(trainer: Any, epoch_itr: Any) -> Iterator[Any]:
    curriculum = compat.setting(compat.config_of(trainer), "dataset.curriculum")
    for _ in range(MAX_STEPS):
        is_shuffled = epoch_itr.next_epoch_idx > curriculum
        batches = epoch_itr.next_epoch_itr(shuffle=is_shuffled)
        trainer.begin_epoch(epoch_itr.epoch)
        yield from batches
