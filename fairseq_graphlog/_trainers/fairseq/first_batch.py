"""Logs the first batch of fairseq-generate, -interactive, -validate and -eval-lm."""

from __future__ import annotations

import contextlib
import functools
import logging
import os
import sys
from pathlib import Path
from typing import Any, Callable, Iterator, List, Mapping, Tuple

from fairseq import checkpoint_utils, distributed_utils
from fairseq.sequence_scorer import SequenceScorer
from torch import Tensor, nn

from ..._capture.containers import find_tensors
from ..._capture.scopes.models import Models
from ..._capture.settings import Settings
from ..._log import logger
from ..destinations import TensorBoardRun
from ..guarded import warning_instead
from ..schedule import Look
from ..step_logger import StepLogger
from . import compat
from .losses import losses_of
from .mixin import named_inputs
from .writer import logdir_of

_Outputs = List[Tuple[Tuple[str, ...], Tensor]]

_SEARCH_ARGUMENTS = ("generator", "models", "sample")
_LOG_FORMAT = ("%(asctime)s | %(levelname)s | %(name)s | %(message)s", "%Y-%m-%d %H:%M:%S")


class FirstBatch:
    """Stands in for the calls that may run a batch, until one of them does."""

    def __init__(self, cfg: Any) -> None:
        self._cfg = cfg
        self._stand_ins = contextlib.ExitStack()
        self._task: Any = None
        self._result: Any = None

    def lie_in_wait(self) -> None:
        if distributed_utils.is_master(compat.group(self._cfg, "distributed_training")):
            self._stand_in(checkpoint_utils, "load_model_ensemble_and_task", self._load)

    def _stand_in(self, owner: Any, name: str, method: Callable[..., Any], *names: str) -> None:
        original = getattr(owner, name)

        @functools.wraps(original)
        def call(*args: Any, **kwargs: Any) -> Any:
            return method(functools.partial(original, *args, **kwargs), *names)

        if name in vars(owner):
            self._stand_ins.callback(setattr, owner, name, original)
        else:
            self._stand_ins.callback(delattr, owner, name)
        setattr(owner, name, call)

    def _load(self, load: functools.partial[Any]) -> Any:
        self._stand_ins.close()  # a model may load others, and so may --lm-path
        loaded = load()
        with warning_instead("record the graph"):
            self._task = loaded[2]
            self._stand_in(self._task, "inference_step", self._run, *_SEARCH_ARGUMENTS)
            self._stand_in(self._task, "valid_step", self._run, "sample", "model", "criterion")
            self._stand_in(SequenceScorer, "generate", self._run, *_SEARCH_ARGUMENTS)
        return loaded

    def _run(self, step: functools.partial[Any], *names: str) -> Any:
        given = {**dict(zip(names, step.args)), **step.keywords}
        if "sample" in given and not given["sample"]:  # a shard's filler
            return step()
        self._stand_ins.close()
        with _logging_to_stderr(), losses_of(given.get("criterion")) as losses:
            steps = None
            with warning_instead("record the graph"):
                steps = self._start(given, losses)
            if steps is None:
                return step()
            try:
                self._result = step()
            except BaseException as error:
                steps.stop(error)
                raise
            steps.stop(None)
        result, self._result = self._result, None
        return result

    def _start(self, given: Mapping[str, Any], losses: _Outputs) -> StepLogger:
        frame = sys._getframe(1)
        command = Path(sys._getframe(3).f_code.co_filename).stem  # it called the stand-in
        logdir = logdir_of(self._cfg, expand_home=True)
        steps = StepLogger([TensorBoardRun(os.path.join(logdir, command), logdir)])
        criterion = given.get("criterion")
        extras = {name: given.get(name) for name in ("prefix_tokens", "constraints")}
        settings = Settings(
            inputs=lambda: [*named_inputs(self._task, given["sample"]), *find_tensors(extras)],
            outputs=lambda: losses or _outputs(self._result, is_loss=criterion is not None),
            companions={} if criterion is None else {"criterion": criterion},
        )
        steps.start(_model(given), lambda: settings, Look(0, f"{command}, first batch"), frame)
        return steps


def _model(given: Mapping[str, Any]) -> nn.Module:
    ensemble = given.get("models") or [given["model"]]
    members = {f"model{number}": each for number, each in enumerate(ensemble, 1)}
    if len(members) == 1:
        members = {"model": ensemble[0]}
    if (language_model := getattr(given.get("generator"), "lm_model", None)) is not None:
        members["lm_model"] = language_model
    return Models(members) if len(members) > 1 else ensemble[0]


def _outputs(result: Any, is_loss: bool) -> _Outputs:
    """Give the same part of all hypotheses one name: `hypotheses/tokens`."""
    if is_loss:
        return find_tensors({"loss": result[0]})
    found = find_tensors({"hypotheses": result})
    return [(tuple(part for part in path if not part.isdigit()), each) for path, each in found]


@contextlib.contextmanager
def _logging_to_stderr() -> Iterator[None]:
    """fairseq logs into the stream, or the file, that holds the command's results."""
    handler = logging.StreamHandler(sys.stderr)
    handler.setFormatter(logging.Formatter(*_LOG_FORMAT))
    propagates, logger.propagate = logger.propagate, False
    logger.addHandler(handler)
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.propagate = propagates
