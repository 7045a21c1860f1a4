"""Keeps the job of `check` from changing files, and tells afterwards what it tried to change."""

from __future__ import annotations

import contextlib
import os
import tempfile
from pathlib import Path
from typing import Iterator

from .._data.errors import InputError
from . import kernel
from .job import WRITABLE, Job

_SHELLS = ("sh", "bash", "zsh", "dash", "ksh", "csh", "tcsh", "fish")


class Guard:
    """The scratch folder of one job, and the caches that the job may really write to."""

    def __init__(self, job: Job, cleanup: contextlib.ExitStack) -> None:
        self._job = job
        self._kept = [job.folder]
        for cache in _caches():
            for each in (x for x in (*reversed(cache.parents), cache) if not os.path.exists(x)):
                with contextlib.suppress(OSError):  # the kernel needs a folder to grant
                    each.mkdir()
                    cleanup.callback(_remove_if_empty, each)
            if os.path.isdir(cache):
                self._kept.append(str(cache))
        self._has_overlay = kernel.can_overlay(job.folder, self._kept)

    @property
    def limit(self) -> str:
        """Say what this system can't do, or return ""."""
        if not kernel.landlock_version():
            where = " outside of your own folders" if self._has_overlay else ""
            return f"This system cannot stop a program other than Python from writing{where}."
        if not self._has_overlay:
            return "This system diverts only Python's writes. Other programs' are refused."
        return ""

    def require_safety(self, command: list[str]) -> None:
        is_shell = Path(command[0]).name in _SHELLS or command[0].endswith(".sh")
        if is_shell and not (self._has_overlay or kernel.landlock_version()):
            raise InputError(
                "this system cannot keep a shell from changing files, so give `check` the "
                "script's training command instead"
            )

    def enter(self, command: list[str]) -> dict[str, str]:
        """Confine this process for good, and return the environment for the command."""
        writable, temporary = self._kept, Path(self._job.folder, "tmp")
        temporary.mkdir()
        if self._has_overlay:
            named = [x for word in command if os.path.isabs(x := word.rpartition("=")[2])]
            used = [os.getcwd(), os.path.expanduser("~"), tempfile.gettempdir(), "/var/tmp", *named]
            writable = [*writable, *kernel.overlay(self._job.folder, used, self._kept)]
        kernel.refuse_writes(writable)
        return {
            **self._job.environment(),
            WRITABLE: "\n".join(writable),
            "TMPDIR": str(temporary),
            "PYTHONDONTWRITEBYTECODE": "1",
            "WANDB_MODE": "disabled",  # a run on its server is no file, but it would stay
        }

    def diverted(self) -> list[str]:
        """Return the files that the job believes to have written or removed."""
        folder = Path(self._job.folder)
        layers = [*kernel.overlaid_files(str(folder)), (Path("/"), folder / "files")]
        found = {lower / x.relative_to(upper) for lower, upper in layers for x in _files(upper)}
        removed = folder / "removed"
        found |= {Path("/", each.parent.relative_to(removed)) for each in _files(removed)}
        return sorted(map(_short, found))

    def refused(self) -> list[str]:
        with contextlib.suppress(FileNotFoundError):
            paths = os.fsdecode(Path(self._job.folder, "refused").read_bytes()).split("\0")
            return sorted({_short(Path(each)) for each in paths if each})
        return []


def _caches() -> list[Path]:
    """Return the caches of downloads and compilers. Not all of ~/.cache: jobs save models there."""

    def folder(variable: str, default: Path) -> Path:
        return Path(os.path.realpath(os.path.expanduser(os.environ.get(variable) or default)))

    home = Path(os.path.expanduser("~"))
    cache = folder("XDG_CACHE_HOME", home / ".cache")
    hugging_face = folder("HF_HOME", cache / "huggingface")
    found = [
        folder("HF_HUB_CACHE", hugging_face / "hub"),
        folder("HF_DATASETS_CACHE", hugging_face / "datasets"),
        folder("HF_XET_CACHE", hugging_face / "xet"),
        folder("TORCH_HOME", cache / "torch") / "hub",
        folder("TORCH_EXTENSIONS_DIR", cache / "torch_extensions"),
        folder("TRITON_CACHE_DIR", home / ".triton/cache"),
        folder("UV_CACHE_DIR", cache / "uv"),
    ]
    # A variable may name a whole disk, with the project on it.
    return [each for each in found if each not in (Path.cwd(), *Path.cwd().parents, home)]


def _remove_if_empty(folder: Path) -> None:
    with contextlib.suppress(OSError):
        folder.rmdir()


def _files(folder: Path) -> Iterator[Path]:
    return (Path(parent, name) for parent, _, names in os.walk(folder) for name in names)


def _short(path: Path) -> str:
    return str(path.relative_to(Path.cwd()) if Path.cwd() in path.parents else path)
