"""Compares a job's ranks under `check`, through the launcher's files and with no collective."""

from __future__ import annotations

import os
import time
import traceback
from types import FrameType
from typing import Any, Iterator

import torch
import torch.distributed as dist
from torch import Tensor, nn

from .._capture.compat import private, shards, wrappers
from .._capture.compat.optimizers import has_other_ranks, hook_steps
from .._capture.compat.ranks import hook_collectives, may_average_unseen
from .._capture.compat.training import CallHook
from .._capture.containers import find_tensors
from .._capture.scopes.code import local_variable
from .._checks.ranks import compare_ranks, drifted
from .._data.beside import RankHistory, RankUpdate
from .._data.findings import checked, not_checked
from .._log import stops_on_error
from .._passes.training_call import Outcome
from .._patching import Undo
from .._probes.fingerprints import Hasher, snapshot
from .._training.beside.exchanges import launched_ranks
from .._training.beside.saves import values_of
from .._training.script.calls import is_nested
from .._training.script.models import Candidates, describe_call, has_weights
from .follower import rank
from .job import Job

SUBJECT = "the ranks' weights and batches"
_PATIENCE_SECONDS = 30  # ranks that never wait for each other may be that far apart
_MAX_UPDATES = 64
_guarded = stops_on_error("compare the ranks")


class RankReporter:
    """Writes this rank's history after each step, and on the first rank reads the others'."""

    def __init__(self, job: Job, undo: Undo) -> None:
        self.is_on = True  # until a fault
        self._job, self._undo, self._hasher = job, undo, Hasher(job.salt)
        self._hook = CallHook(lambda *args: self._before_call(*args))
        self._models: dict[str, nn.Module] = {}  # by the prefix of their weights' names
        self._history = RankHistory({}, False, False, [])
        self._batch: int | None = None  # the first of this update
        self._is_in_forward = self._has_backward = self._has_stepped = False
        undo.add(self._hook.switch, False)
        hook_steps(lambda _: self._after_step(), undo)
        self._hook.switch(True)

    def before_backward(self) -> None:
        self._is_in_forward, self._has_backward = False, True
        if _size() < 2:
            self._undo.close()

    @property
    def is_undecided(self) -> bool:
        """Tell whether it takes more steps, as when ranks that have drifted may yet average."""
        if _size() < 2 or not (self.is_on and self._models):
            return False
        return len(self._history.updates) < 2 or bool(drifted(self._read()))

    def conclude(self) -> Outcome:
        self._undo.close()
        if (size := _size()) < 2:
            return [], []
        if len(found := self._read()) < 2:
            return [], [not_checked(SUBJECT, "no other rank on this machine was seen to step")]
        if any(each.splits_model for each in found):
            why = "they exchange activations, as the parts of one model do"
            return [], [not_checked(SUBJECT, why, by_design=True)]
        how = f"{len(found)} of {size} ranks, in {min(len(x.updates) for x in found)} steps"
        return list(compare_ranks(found, size, may_average_unseen())), [checked(SUBJECT, how)]

    def _read(self) -> list[RankHistory]:
        """Wait until the ranks of this machine are as far as this one."""
        count = len(self._history.updates) if self.is_on else 0
        local = min(int(os.environ.get("LOCAL_WORLD_SIZE") or _size()), _size())
        found, end = [self._history], time.monotonic() + _PATIENCE_SECONDS
        for number in range(1, local if count else 0):
            while len((other := self._of(number)).updates) < count and time.monotonic() < end:
                time.sleep(0.02)
            found += [other] if other.updates else []
        self.is_on &= time.monotonic() < end or len(found) > 1
        return found

    def _of(self, number: int) -> RankHistory:
        found: RankHistory | None = self._job.receive(f"rank{number}")
        return found or RankHistory({}, False, False, [])

    @_guarded
    def _before_call(self, module: nn.Module | None, args: Any, frame: FrameType) -> None:
        if module is None or not torch.is_grad_enabled() or private.is_in_backward():
            return
        if is_nested(frame, 1) or not has_weights(module) or _size() < 2:
            return
        if not self._models:
            hook_collectives(self._on_collective, self._undo)
        if self._has_stepped:  # only now, since local SGD averages the weights after `step`
            self._end_update()
        self._is_in_forward = True
        if not self._history.updates:
            self._note_model(describe_call(module, frame)[0].model, frame)
        if self._batch is None:
            taken = snapshot((args, local_variable(frame, "kwargs") or {}))
            self._batch = taken and hash(tuple(self._hasher.of_examples(taken)))

    def _note_model(self, model: nn.Module | None, frame: FrameType) -> None:
        if model is None or any(each is model for each in self._models.values()):
            return
        history, named = self._history, Candidates(model, (), frame).models.items()
        name = next((name for name, each in named if each is model), type(model).__name__)
        self._models[f"{name}." if self._models else ""] = model
        with private.disable_torch_function():
            for name, values in self._weights():
                if name not in history.first_weights and values.min() < values.max():
                    history.first_weights[name] = _digest(values)
        is_wrapped = any(map(shards.is_data_parallel, nn.Module.modules(model)))
        self._history = history._replace(is_data_parallel=history.is_data_parallel or is_wrapped)

    def _weights(self) -> Iterator[tuple[str, Tensor]]:
        for prefix, model in self._models.items():
            for name, weight in nn.Module.named_parameters(wrappers.unwrapped(model)):
                is_whole = weight.requires_grad and not shards.is_shard(weight)
                if is_whole and (values := values_of(weight)) is not None:
                    yield prefix + name, values

    @_guarded
    def _on_collective(self, sent: object, can_sum: bool) -> None:
        if self._is_in_forward and can_sum and not self._history.splits_model:
            frames = (each.f_code.co_filename for each, _ in traceback.walk_stack(None))
            own = next((x for x in frames if wrappers.is_wrapper_code(x) or _is_call(x)), "")
            with private.disable_torch_function():
                is_activation = any(x.dim() > 1 for _, x in find_tensors(sent))
            if is_activation and not wrappers.is_wrapper_code(own):
                self._history = self._history._replace(splits_model=True)

    def _after_step(self) -> None:
        self._has_stepped |= self._has_backward

    def _end_update(self) -> None:
        if len(self._history.updates) < _MAX_UPDATES:
            with private.disable_torch_function():
                weights = {name: _digest(values) for name, values in self._weights()}
            self._history.updates.append(RankUpdate(self._batch, weights))
            self._job.update(f"rank{rank()}", self._history)
        self._batch, self._has_backward, self._has_stepped = None, False, False


def _is_call(file: str) -> bool:
    return file == private.CALL_IMPL.co_filename


def _size() -> int:
    return int(dist.get_world_size()) if has_other_ranks() else launched_ranks()


def _digest(values: Tensor) -> int:
    return hash(tuple(values.float().nan_to_num().tolist()))
