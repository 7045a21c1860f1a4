"""The train hook: it decides which call of `task.train_step` is recorded."""

from __future__ import annotations

import contextlib
import functools
import sys
from typing import Any, Callable, Iterator

from fairseq import trainer as trainer_module
from fairseq.distributed import utils as distributed_utils
from fairseq.nan_detector import NanDetector

from ..._capture.settings import Settings
from ..._data.graph import GraphData, Status
from ..._log import logger
from ..._session import Session, log_findings
from ..guarded import start_session, stop_session, warning_instead
from .flags import Request
from .mixin import named_inputs
from .writer import RunWriter

_ABSENT = object()
_IGNORE_GRAD_POSITION = 5  # in train_step(sample, model, criterion, optimizer, update_num, ...)

_Conclude = Callable[[Session, GraphData, "BaseException | None"], None]


def hook_for(trainer: Any, request: Request) -> TrainHook | None:
    cfg = trainer.cfg
    if cfg.common.tpu or cfg.distributed_training.pipeline_model_parallel:
        setup = "on a TPU" if cfg.common.tpu else "under pipeline parallelism"
        logger.warning("no graph is logged: a step cannot be watched safely %s", setup)
        return None
    is_master = distributed_utils.is_master(cfg.distributed_training)
    hook = TrainHook(request, RunWriter(cfg) if is_master else None)
    passed = sorted(each for each in request.updates if each < trainer.get_num_updates())
    if is_master and passed:
        logger.info("--log-graph-at: this run starts past update %s", ", ".join(map(str, passed)))
    return hook


class TrainHook:
    """One for each trainer. It holds no reference to it."""

    def __init__(self, request: Request, writer: RunWriter | None) -> None:
        self._updates = request.updates
        self._writer = writer  # None on all ranks but the master
        self._logged: set[int] = set()
        self._ran_out_of_memory = False

    @contextlib.contextmanager
    def around_step(self, trainer: Any) -> Iterator[None]:
        with contextlib.ExitStack() as changes:
            # fairseq makes a NanDetector only to run a batch with a NaN once more.
            detector = functools.partial(self._nan_detector, trainer, trainer_module.NanDetector)
            changes.enter_context(_replaced(trainer_module, "NanDetector", detector))
            update = trainer.get_num_updates()
            if self._writer is not None and self._is_due(update):
                with warning_instead("record the graph"):
                    self._record_first_real_batch(trainer, update, changes)
            yield

    def _is_due(self, update: int) -> bool:
        return update in self._updates - self._logged if self._updates else not self._logged

    def _record_first_real_batch(
        self, trainer: Any, update: int, changes: contextlib.ExitStack
    ) -> None:
        original = trainer.task.train_step
        shadow = changes.enter_context(contextlib.ExitStack())

        def conclude(session: Session, graph: GraphData, error: BaseException | None) -> None:
            tag = f"update_{update}" if self._updates else None
            if isinstance(error, RuntimeError) and "out of memory" in str(error):
                # fairseq skips this batch, and the next one may get a whole graph.
                self._logged.discard(update)
                if self._ran_out_of_memory:
                    return
                self._ran_out_of_memory, tag = True, f"out_of_memory_{update}"
            log_findings(graph.findings)
            self._write(graph, update, tag, as_run_graph=update in self._logged)

        def train_step(*args: Any, **kwargs: Any) -> Any:
            if _is_dummy(args, kwargs):
                return original(*args, **kwargs)
            shadow.close()
            self._logged.add(update)
            return _run_recorded(trainer, original, args, kwargs, conclude, finds_nans=False)

        shadow.enter_context(_replaced(trainer.task, "train_step", train_step))

    @contextlib.contextmanager
    def _nan_detector(
        self, trainer: Any, make_detector: Callable[..., Any], *args: Any, **kwargs: Any
    ) -> Iterator[Any]:
        update = trainer.get_num_updates()
        original = trainer.task.train_step
        outcomes: list[bool] = []  # for each micro-batch, whether it held the cause

        def conclude(session: Session, graph: GraphData, error: BaseException | None) -> None:
            causes = (Status.NAN.value, Status.FAILED.value)
            findings = [each for each in graph.findings if each.kind in causes]
            outcomes.append(bool(findings))
            for finding in findings:
                logger.warning("update %d: %s", update, finding.message)
            if findings:
                self._write(graph, update, f"nan_{update}", as_run_graph=True)

        def train_step(*args: Any, **kwargs: Any) -> Any:
            if any(outcomes):
                return original(*args, **kwargs)
            return _run_recorded(trainer, original, args, kwargs, conclude, finds_nans=True)

        with make_detector(*args, **kwargs) as detector, _replaced(
            trainer.task, "train_step", train_step
        ):
            # Its backward hooks make torch raise StopIteration at a module that returns a
            # dict of lists, as fairseq's encoders do. Those on the innermost modules suffice.
            for module, hook in zip(trainer.get_model().modules(), getattr(detector, "bhooks", ())):
                if next(module.children(), None) is not None:
                    hook.remove()
            yield detector
        if outcomes and not any(outcomes):
            logger.warning(
                "update %d: the NaN or infinity did not recur when this rank ran the batch "
                "again; it may depend on random numbers, or come from another rank",
                update,
            )

    def _write(self, graph: GraphData, update: int, tag: str | None, as_run_graph: bool) -> None:
        if self._writer is not None:
            with warning_instead(f"write the graph under {self._writer.logdir}"):
                self._writer.write(graph, update, tag, as_run_graph)


def _run_recorded(
    trainer: Any,
    train_step: Callable[..., Any],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    conclude: _Conclude,
    finds_nans: bool,
) -> Any:
    settings = Settings(
        overflow_is_fatal=finds_nans,
        loss_scale=getattr(getattr(trainer.optimizer, "scaler", None), "loss_scale", None),
        inputs=lambda: named_inputs(trainer.task, args[0] if args else kwargs["sample"]),
        companions={"criterion": trainer.get_criterion()},
        ignored=(NanDetector,),
    )
    session = start_session(trainer.get_model(), settings, sys._getframe())

    def finish(error: BaseException | None) -> None:
        graph = stop_session(session, error)
        if session is not None and graph is not None:
            with warning_instead("report on the graph"):
                conclude(session, graph, error)

    try:
        result = train_step(*args, **kwargs)
    except BaseException as error:
        finish(error)
        raise
    finish(None)
    return result


def _is_dummy(args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    return bool(kwargs.get("ignore_grad", any(args[_IGNORE_GRAD_POSITION:][:1])))


@contextlib.contextmanager
def _replaced(owner: Any, name: str, value: Any) -> Iterator[None]:
    """Set an attribute on the object itself, then leave the object as it was."""
    attributes = vars(owner)
    before = attributes.get(name, _ABSENT)
    attributes[name] = value
    try:
        yield
    finally:
        if before is _ABSENT:
            attributes.pop(name, None)
        else:
            attributes[name] = before
