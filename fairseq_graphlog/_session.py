"""Takes one step through all the stages: capture, checks and view."""

from __future__ import annotations

import logging
from types import FrameType
from typing import Any, Callable, Iterable, Sequence

from torch import nn

from ._capture.settings import Settings
from ._capture.watcher import RunningCall, Watcher
from ._checks import diagnose, unchecked
from ._data.findings import WARNING, Coverage, Diagnosis, Finding
from ._data.graph import GraphData
from ._data.recording import Recording
from ._headroom import headroom, raise_limits
from ._log import logger
from ._patching import Undo
from ._probes import PROBES
from ._probes.unseen import mark_unmeasured
from ._view.build import build_graph


class Session:
    """One recording: `start`, the step, then `stop` or `stop_recording`.

    An interrupt may land between any two of these calls, so also call `close` in a `finally`.
    """

    def __init__(self, model: Any, settings: Settings) -> None:
        self._model, self._settings = check_model(model), settings
        self._watcher: Watcher | None = None
        self._undo = Undo()

    def start(self, frame: FrameType, call: RunningCall | None = None) -> None:
        """Begin to record. `frame` is the code that runs the step, and may have begun a `call`."""
        try:
            raise_limits(self._undo)
            settings = self._settings
            kinds = [each for each in PROBES if settings.is_training or not each.needs_real_step]
            self._watcher = Watcher(
                self._model,
                settings,
                frame,
                probe_kinds=(*kinds, *settings.extra_probes),
                undo=self._undo,
            )
            if call is not None:
                self._watcher.join(*call)
        except BaseException:
            self.close()
            raise

    def limit_ops(self, more: int | None) -> bool:
        """Allow only that many more ops, or any. Return False if an earlier limit was reached."""
        return self._watcher is None or self._watcher.limit_ops(more)

    def close(self) -> None:
        """Leave the process as it was. May be called at any time, and more than once."""
        self._undo.close()

    def stop_recording(self, error: BaseException | None = None) -> Recording:
        """End the step, and return its recording. `error` is what the step raised, if anything."""
        with headroom():
            self.close()
            watcher, self._watcher = self._watcher, None  # it holds the step's frames
            assert watcher is not None
            recording = watcher.finish(error)
            mark_unmeasured(recording)
            return recording

    def stop(self, error: BaseException | None = None) -> GraphData:
        """End the step, run the checks, and return its graph."""
        with headroom():
            return graph_of(self.stop_recording(error))


def graph_of(
    recording: Recording,
    diagnoses: Iterable[Diagnosis] = (),
    coverage: Sequence[Coverage] = (),
    accept: Callable[[Diagnosis], Diagnosis] = lambda each: each,
) -> GraphData:
    """Run the checks and build the graph. The caller may add findings and coverage of its own.

    `accept` may turn each finding of the checks into info, before it colours the graph.
    """
    failures: list[tuple[str, str]] = []
    diagnoses = [*diagnoses, *map(accept, diagnose(recording, failures))]
    notes = [f"The check `{name}` failed, and is left out." for name in dict(failures)]
    gaps = [*notes, *(each.line for each in coverage if not each.is_checked)]
    graph = build_graph(recording, diagnoses, gaps)
    graph.notes = (*recording.notes, *notes, *(each.line for each in coverage))
    graph.unchecked = unchecked(recording)
    graph.unchecked.update((what, f"the check `{name}` failed") for name, what in failures)
    for alert in recording.alerts:
        logger.warning("%s", alert)
    if graph.cut_short_at is not None:
        logger.warning(
            "the graph is cut short: recording stopped at the limit of %s ops",
            f"{graph.cut_short_at:,}",
        )
    return graph


def log_findings(findings: Iterable[Finding], prefix: str = "") -> None:
    for finding in findings:
        level = logging.WARNING if finding.level == WARNING else logging.INFO
        logger.log(level, "%s%s", prefix, finding.message)


def check_model(model: Any, name: str = "model") -> nn.Module:
    if not isinstance(model, nn.Module):
        raise TypeError(f"{name} must be a torch.nn.Module, not {type(model).__name__}")
    return model
