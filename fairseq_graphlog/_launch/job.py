"""What the launcher and the processes of its command tell each other.

The settings travel in the environment. The answers are files in a folder of the launcher's.
"""

from __future__ import annotations

import contextlib
import functools
import json
import os
import pickle
from pathlib import Path
from typing import Any, NamedTuple, Protocol

# startup/graphlog_startup.py reads the last three before it can import this module.
_SETTINGS = "FAIRSEQ_GRAPHLOG_JOB"
_FOLDER = "FAIRSEQ_GRAPHLOG_FOLDER"
_FIRST_PROCESS = "FAIRSEQ_GRAPHLOG_FIRST_PROCESS"
WRITABLE = "FAIRSEQ_GRAPHLOG_WRITABLE"
STARTUP = Path(__file__).resolve().with_name("startup")

# The notes on how far any process has come, in their order.
PYTHON, FOLLOWED, TORCH, CALLED, TRAINED = "python", "followed", "torch", "called", "trained"
OTHER_RANK = "other rank"  # one that writes no graph has trained
EXPLAINED = "explained"  # the log has a graph, or says why it has none
ENDING = "ending"  # the command's status, as `os.wait` gives it
VERDICT, FAILURE = "verdict", "failure"  # under `check`: the first stops the job

_OUT_OF_REACH = (
    "A Python is out of reach in a container, with a cleared environment, or if PYTHONPATH is "
    "replaced and fairseq_graphlog is not installed in it"
)


class Notes(Protocol):
    """How far the training has come: a `Job` keeps that in files, and a `watch` block in memory."""

    def is_first_process(self) -> bool: ...

    def claim(self, name: str) -> bool: ...

    def note(self, name: str) -> None: ...

    def has(self, name: str) -> bool: ...


class Job(NamedTuple):
    """One command under `run` or, without a `logdir`, under `check`."""

    folder: str
    logdir: str | None = None
    at: list[int] = []  # noqa: RUF012
    ignore: list[str] = []  # noqa: RUF012
    salt: str | None = None  # of the ranks' fingerprints. It is in no file

    @classmethod
    def current(cls) -> Job | None:
        """Return the job that this process is a part of."""
        return cls(*json.loads(os.environ[_SETTINGS])) if _SETTINGS in os.environ else None

    def environment(self) -> dict[str, str]:
        """Return the environment in which this process is to become the command."""
        path = [str(STARTUP), *filter(None, [os.environ.get("PYTHONPATH")])]
        return {
            _FIRST_PROCESS: str(os.getpid()),
            **os.environ,
            _SETTINGS: json.dumps(self),
            _FOLDER: self.folder,
            "FAIRSEQ_GRAPHLOG_STARTUP": str(STARTUP),  # for startup/fairseq_graphlog.pth
            "PYTHONPATH": os.pathsep.join(path),
        }

    def is_first_process(self) -> bool:
        return os.environ.get(_FIRST_PROCESS) == str(os.getpid())

    def claim(self, name: str) -> bool:
        """Leave a note, and return False if any process has done so before."""
        return _create(self.folder, name)

    def note(self, name: str) -> None:
        """Leave a note. Only the first call costs any time."""
        _create_once(self.folder, name)

    def has(self, name: str) -> bool:
        return Path(self.folder, name).exists()

    def send(self, name: str, value: object) -> None:
        """Leave a value, unless another process has done so before."""
        draft = Path(self.folder, f"{name}.{os.getpid()}")
        draft.write_bytes(pickle.dumps(value, 4))
        if self.claim(f"{name}.taken"):
            draft.rename(draft.with_name(name))

    def update(self, name: str, value: object) -> None:
        """Leave a value in place of the last. On another machine, there is no such folder."""
        with contextlib.suppress(FileNotFoundError):
            draft = Path(self.folder, f"{name}.{os.getpid()}")
            draft.write_bytes(pickle.dumps(value, 4))
            draft.replace(draft.with_name(name))

    def receive(self, name: str) -> Any:
        with contextlib.suppress(FileNotFoundError):
            return pickle.loads(Path(self.folder, name).read_bytes())
        return None

    def why_nothing_trained(self) -> str:
        if self.has(TRAINED):
            return "it ended before a whole step was seen"
        if self.has(CALLED):
            return "it called a model, but no backward pass or optimizer's step was seen"
        if self.has(TORCH):
            return f"it imported torch, but no call of a model was seen. {_OUT_OF_REACH}"
        if self.has(PYTHON):
            return f"no Python was seen to import torch. {_OUT_OF_REACH}"
        return f"it started no Python 3.8 or later that could be followed. {_OUT_OF_REACH}"


def _create(folder: str, name: str) -> bool:
    try:
        Path(folder, name).touch(exist_ok=False)
    except OSError as error:  # on another machine, there is no such folder
        return not isinstance(error, FileExistsError)
    return True


_create_once = functools.lru_cache(maxsize=None)(_create)
