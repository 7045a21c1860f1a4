"""Decides when the recorder is called, and keeps its faults away from the step."""

from __future__ import annotations

import os
import threading
from typing import Any, Callable, TypeVar

from .._log import logger
from .compat import private
from .recorder import Recorder

_T = TypeVar("_T")


class Guard:
    """Every call into the recorder goes through `call`. After a fault, nothing more is recorded."""

    def __init__(self, recorder: Recorder) -> None:
        self.recorder = recorder
        self.is_on = False  # also False inside an op or the recorder, whose own calls are no ops
        self.has_stopped = False  # at a fault, at the limit on ops, or at the end
        self.fault: Exception | None = None
        self.thread = threading.get_ident()
        self.process = os.getpid()

    def is_listening(self) -> bool:
        """Tell whether what runs just now is part of the step."""
        # Backward threads and forked data loaders inherit the mode.
        return (
            self.is_on
            and threading.get_ident() == self.thread
            and os.getpid() == self.process
            and not private.is_jit_tracing()
        )

    def call(self, method: Callable[..., _T], *args: Any) -> _T | None:
        """Run a method of the recorder. Return None if it raised, or if recording has stopped."""
        if self.has_stopped:
            return None
        was_on, self.is_on = self.is_on, False
        try:
            if self.recorder.producers.op_count < self.recorder.max_ops:
                with private.disable_torch_function():
                    return method(*args)
            self.recorder.cut_short()
        except Exception as fault:  # noqa: BLE001 - raised again when the step is over
            self.fail(fault)
        finally:
            self.is_on = was_on
        self.has_stopped = True
        self.recorder.release_frames()
        return None

    def fail(self, fault: Exception) -> None:
        """Stop recording, and keep the first fault without its frames, which hold tensors."""
        logger.debug("recording failed", exc_info=fault)
        fault.__context__ = None
        self.fault, self.has_stopped = self.fault or fault.with_traceback(None), True
