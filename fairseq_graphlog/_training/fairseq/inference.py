"""Logs the first batch of fairseq-generate, -interactive, -validate and -eval-lm."""

from __future__ import annotations

import contextlib
import functools
import logging
import os
import sys
from pathlib import Path
from typing import Any, Callable, Iterator, List, Mapping, Sequence, Tuple

from fairseq import checkpoint_utils, distributed_utils
from fairseq.sequence_scorer import SequenceScorer
from torch import Tensor, nn

from ..._capture.containers import find_tensors
from ..._capture.scopes.inventory import Models
from ..._capture.settings import Settings
from ..._log import logger, warn_on_error
from ..._patching import replaced, wrap
from ..batches import MicroBatch
from ..destinations import TensorBoardRun
from ..monitor import TrainingMonitor
from ..schedule import RecordingRequest
from . import compat
from .adapter import collect_losses
from .mixin import named_inputs
from .writer import logdir_of

_Outputs = List[Tuple[Tuple[str, ...], Tensor]]

_LOG_FORMAT = ("%(asctime)s | %(levelname)s | %(name)s | %(message)s", "%Y-%m-%d %H:%M:%S")


class FirstBatch:
    """Wraps the calls that may run a batch, records the first that does, and unwraps them."""

    def __init__(self, cfg: Any) -> None:
        self._cfg = cfg
        self._hooks = contextlib.ExitStack()
        self._task: Any = None
        self._result: Any = None

    def install_hooks(self) -> None:
        if distributed_utils.is_master(compat.group(self._cfg, "distributed_training")):
            self._wrap(checkpoint_utils, "load_model_ensemble_and_task", self._load)

    def _wrap(self, owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
        original = getattr(owner, name)
        if name in vars(owner):
            self._hooks.callback(setattr, owner, name, original)
        else:
            self._hooks.callback(delattr, owner, name)
        wrap(owner, name, wrapper)

    def _load(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self._hooks.close()  # a model may load others, and so may --lm-path
        loaded = original(*args, **kwargs)
        search = functools.partial(self._run, ("generator", "models", "sample"))
        validate = functools.partial(self._run, ("sample", "model", "criterion"))
        with warn_on_error("record the graph"):
            self._task = loaded[2]
            self._wrap(self._task, "inference_step", search)
            self._wrap(self._task, "valid_step", validate)
            self._wrap(SequenceScorer, "generate", search)
        return loaded

    def _run(self, names: Sequence[str], original: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Record a call. `names` are those of its positional arguments."""
        step = functools.partial(original, *args, **kwargs)
        given = {**dict(zip(names, args)), **kwargs}
        if "sample" in given and not given["sample"]:  # an empty batch that pads a shard
            return step()
        self._hooks.close()
        with _logging_to_stderr(), collect_losses(given.get("criterion")) as losses:
            monitor = None
            with warn_on_error("record the graph"):
                monitor = self._start(given, losses)
            if monitor is None:
                return step()
            try:
                self._result = step()
            except BaseException as error:
                monitor.stop(error)
                raise
            monitor.stop(None)
        result, self._result = self._result, None
        return result

    def _start(self, given: Mapping[str, Any], losses: _Outputs) -> TrainingMonitor:
        frame = sys._getframe(1)
        command = Path(sys._getframe(3).f_code.co_filename).stem  # the caller of the wrapper
        logdir = logdir_of(self._cfg, expand_home=True)
        monitor = TrainingMonitor([TensorBoardRun(os.path.join(logdir, command), logdir)])
        criterion = given.get("criterion")
        extras = {name: given.get(name) for name in ("prefix_tokens", "constraints")}
        settings = Settings(
            inputs=lambda: [*named_inputs(self._task, given["sample"]), *find_tensors(extras)],
            outputs=lambda: losses or _outputs(self._result, is_loss=criterion is not None),
            extra_modules={} if criterion is None else {"criterion": criterion},
        )
        request = RecordingRequest(0, f"{command}, first batch")
        monitor.start(MicroBatch(_model(given), settings=lambda: settings), frame, request=request)
        return monitor


def _model(given: Mapping[str, Any]) -> nn.Module:
    """Return the model, or one container for an ensemble and its language model."""
    ensemble = given.get("models") or [given["model"]]
    members = {f"model{number}": each for number, each in enumerate(ensemble, 1)}
    if len(members) == 1:
        members = {"model": ensemble[0]}
    if (language_model := getattr(given.get("generator"), "lm_model", None)) is not None:
        members["lm_model"] = language_model
    return Models(members) if len(members) > 1 else ensemble[0]


def _outputs(result: Any, is_loss: bool) -> _Outputs:
    """Name the result's tensors without their indices, such as `hypotheses/tokens`."""
    if is_loss:
        return find_tensors({"loss": result[0]})
    found = find_tensors({"hypotheses": result})
    return [(tuple(part for part in path if not part.isdigit()), each) for path, each in found]


@contextlib.contextmanager
def _logging_to_stderr() -> Iterator[None]:
    """Log to stderr, since fairseq logs to the stream or file that holds the results."""
    handler = logging.StreamHandler(sys.stderr)
    handler.setFormatter(logging.Formatter(*_LOG_FORMAT))
    handlers = [*logger.handlers, handler]
    with replaced(logger, "propagate", False), replaced(logger, "handlers", handlers):
        yield
