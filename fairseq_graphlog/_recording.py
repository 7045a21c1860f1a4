"""Runs the recorder around a step, and reports what it found."""

from __future__ import annotations

import contextlib
import logging
from types import FrameType
from typing import Any

from torch import nn

from ._analysis.build import build_graph
from ._capture.settings import Settings
from ._capture.watcher import Watcher
from ._graph import Finding, GraphData, Status
from ._headroom import headroom
from ._log import logger


class Session:
    """One recording: `start`, the step, `stop`."""

    def __init__(self, model: Any, settings: Settings) -> None:
        self._watcher = Watcher(check_model(model), settings)
        self._unused_is_fatal = False
        self._running = contextlib.ExitStack()

    def start(self, frame: FrameType) -> None:
        self._watcher.start(frame)
        self._running.enter_context(headroom())

    def stop(self, error: BaseException | None = None) -> GraphData:
        with self._running:
            tape = self._watcher.stop(error)
            self._unused_is_fatal = tape.unused_breaks_ddp
            return build_graph(tape)

    def report(self, graph: GraphData) -> None:
        if graph.cut_short_at is not None:
            logger.warning(
                "the graph is cut short: recording stopped at the limit of %s ops",
                f"{graph.cut_short_at:,}",
            )
        for finding in graph.findings:
            logger.log(self._level(finding), "%s", finding.message)

    def _level(self, finding: Finding) -> int:
        # LayerDrop leaves parameters unused too.
        is_harmless = finding.kind == Status.NOT_RUN.value and not self._unused_is_fatal
        return logging.INFO if is_harmless else logging.WARNING


def check_model(model: Any) -> nn.Module:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, not {type(model).__name__}")
    return model
