"""Records a trainer's steps and reports on them. It never raises a fault of its own."""

from __future__ import annotations

import dataclasses
import sys
from types import FrameType
from typing import Callable, Sequence, TypeVar

from torch import nn

from .._capture.settings import Settings
from .._data.findings import Finding
from .._data.graph import GraphData, Status
from .._log import logger
from .._session import Session, log_findings
from .destinations import Destination
from .guarded import warning_instead
from .memory import is_out_of_memory, kept_most
from .schedule import Look, Schedule

_T = TypeVar("_T")
_NAN = Status.NAN.value
_CAUSES = (_NAN, Status.FAILED.value)
_MAX_SKIPPED = 10  # a model whose ops can't be seen must not be watched for ever


class StepLogger:
    """One for each training run.

    An adapter tells `schedule` of each step and asks it for a look. It takes that look with
    `run`, or with `start` and `stop` where the trainer only calls back.
    """

    def __init__(
        self, destinations: Sequence[Destination], at: frozenset[int] = frozenset()
    ) -> None:
        self.schedule = Schedule(at)
        self._destinations = destinations
        self._running: tuple[Session, Look] | None = None
        self._logged: list[Finding] = []
        self._has_reported = False
        self._kept_most = ""
        self._has_drawn_out_of_memory = False
        self._skipped = 0
        self.last_look: Look | None = None  # that gave a graph
        self.last_nan: Look | None = None  # whose graph was reported with a NaN

    def run(
        self,
        model: nn.Module,
        settings: Callable[[], Settings],
        look: Look,
        step: Callable[[], _T],
    ) -> _T:
        """Call `step` exactly once. Make it a `functools.partial`, as a lambda would be drawn."""
        try:
            self.start(model, settings, look, sys._getframe())
            result = step()
            self.stop(None)
        except BaseException as error:
            self.stop(error)
            raise
        return result

    def start(
        self, model: nn.Module, settings: Callable[[], Settings], look: Look, frame: FrameType
    ) -> None:
        """Begin to record; `frame` is the code that runs the step."""
        with warning_instead("record the graph"):
            session = Session(model, dataclasses.replace(settings(), timing=look.timing))
            self._running = session, look  # first, so that `stop` finds it after an interrupt
            session.start(frame)
            return
        self._running = None
        self.schedule.give_up()

    def stop(self, error: BaseException | None) -> None:
        """End the recording, if one is running, and report on it."""
        if self._running is None:
            return
        session, look = self._running
        try:
            self._running = None
            if error is None or isinstance(error, Exception):  # an interrupt gets no word
                self._finish(session, look, error)
        finally:
            session.close()

    def _finish(self, session: Session, look: Look, error: Exception | None) -> None:
        with warning_instead("record the graph"):
            graph = session.stop(error)
            graph.title = look.title
            self._conclude(graph, look, error)
            return
        self.schedule.give_up()

    def explain(self, error: BaseException) -> None:
        """If a step ran out of memory, say what filled it. Once for each recording is enough."""
        if self._kept_most and is_out_of_memory(error):
            logger.warning("update %d ran out of memory; %s", self.schedule.update, self._kept_most)
            self._kept_most = ""

    def _conclude(self, graph: GraphData, look: Look, error: BaseException | None) -> None:
        self.last_look = look
        model_ran = any(node.module is not None and node.inputs for node in graph.nodes)
        model_ran |= any(info.is_unseen for info in graph.modules.values())
        if look.is_post_mortem:
            if any(each.kind in _CAUSES for each in graph.findings):
                self._report(graph, look)
        elif error is None and not model_ran and self._skipped < _MAX_SKIPPED:
            self._skipped += 1  # the step passed over its batch, and the look stays due
        elif error is not None and is_out_of_memory(error):
            # The trainer may go on, and the next batch may get a whole graph.
            if not self._has_drawn_out_of_memory:
                self._has_drawn_out_of_memory = True
                tag = f"out_of_memory_{look.update}"
                self._report(graph, look._replace(tag=tag, is_default=False))
        else:
            self.schedule.done()
            self._report(graph, look)
            self._kept_most = kept_most(graph)

    def _report(self, graph: GraphData, look: Look) -> None:
        is_named = self._has_reported  # the first graph's findings need no telling apart
        news = [each for each in graph.findings if not self._was_logged(each, look)]
        if look.is_post_mortem:  # the rest would only be the NaN's consequences
            news = [each for each in news if each.kind in _CAUSES]
        if look.is_post_mortem or any(each.kind == _NAN for each in graph.findings):
            look = look if look.tag else look._replace(tag=f"nan_{look.update}")
            self.last_nan, is_named = look, True
        log_findings(news, f"{look.title}: " if is_named else "")
        self._logged += news
        self._has_reported = True
        for destination in self._destinations:
            with warning_instead(f"write the graph {destination.place}"):
                destination.write(graph, look)

    def _was_logged(self, finding: Finding, look: Look) -> bool:
        if finding.kind == _NAN and self.last_nan and look.update == self.last_nan.update:
            return True
        # The wording may hold numbers, and LayerDrop changes which layer is named first.
        return any(
            (old.kind, old.op, old.source) == (finding.kind, finding.op, finding.source)
            and (old.module == finding.module or not {*old.affected}.isdisjoint(finding.affected))
            for old in self._logged
        )
