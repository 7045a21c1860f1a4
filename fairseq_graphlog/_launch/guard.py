"""Keeps the job of `check` from changing files, and tells afterwards what it tried to change."""

from __future__ import annotations

import contextlib
import filecmp
import os
import socket
import struct
import tempfile
import threading
from pathlib import Path
from typing import Callable, Iterator, NoReturn

from .._data.messages import InputError
from . import interception, kernel
from .job import WRITABLE, Job
from .startup.graphlog_diversion import OWN_ONLY, divert_writes

_SHELLS = ("sh", "bash", "zsh", "dash", "ksh", "csh", "tcsh", "fish")


class Guard:
    """The scratch folder of one job, and the caches that the job may really write to."""

    def __init__(self, job: Job, cleanup: contextlib.ExitStack) -> None:
        self._job = job
        self._kept = [job.folder, *map(str, _caches())]
        self.has_overlay = kernel.works(lambda: kernel.overlay(job.folder, _used([]), self._kept))
        self.has_interception = kernel.works(interception.install_filter)
        self.has_landlock = bool(kernel.landlock_version())
        cleanup.callback(self._remove_made)

    @property
    def limit(self) -> str:
        """Say what this system can't do, or return ""."""
        others = "other programs and compiled libraries"
        if self.has_interception:
            return ""
        where = "Outside of your own folders, this" if self.has_overlay else "This"
        if self.has_landlock:
            return f"{where} system diverts only Python's writes. Those of {others} fail."
        return f"{where} system cannot keep {others} from changing files."

    def start(self, command: list[str], become: Callable[[dict[str, str]], NoReturn]) -> int:
        """Start a confined child, and return its id. This process then serves it in a thread."""
        is_shell = Path(command[0]).name in _SHELLS or command[0].endswith(".sh")
        if is_shell and not (self.has_overlay or self.has_interception or self.has_landlock):
            raise InputError(
                "this system cannot keep a shell from changing files, so give `check` the "
                "script's training command instead"
            )
        folder = self._job.folder
        os.mkdir(f"{folder}/tmp")
        # A cluster's job may have staged its data there.
        for each in Path(tempfile.gettempdir()).iterdir() if "TMPDIR" in os.environ else ():
            Path(folder, "tmp", each.name).symlink_to(each)
        covered = kernel.overlay(folder, _used(command), self._kept) if self.has_overlay else []
        is_partial = bool(covered) and not kernel.is_privileged()
        writable = [*self._kept, *(OWN_ONLY * is_partial + each for each in covered)]
        ours, theirs = socket.socketpair()
        if (child := os.fork()) == 0:
            kernel.refuse_writes([*self._kept, *covered])
            if self.has_interception:
                # Root's overlays cover all that the job is likely to read back.
                listener = struct.pack("i", interception.install_filter(is_partial or not covered))
                theirs.sendmsg([b"."], [(socket.SOL_SOCKET, socket.SCM_RIGHTS, listener)])
            become({**self._job.environment(), WRITABLE: "\n".join(writable), **_quiet(folder)})
        theirs.close()
        for _, _, listener in ours.recvmsg(1, socket.CMSG_SPACE(4))[1]:
            arguments = *struct.unpack("i", listener), divert_writes(folder, writable), folder
            threading.Thread(target=interception.serve, args=arguments).start()
        return child

    def changes(self) -> dict[str, list[str]]:
        """Return the files that the job would have removed, changed and created."""
        folder = Path(self._job.folder)
        layers = [*kernel.overlaid_files(str(folder)), (Path("/"), folder / "files")]
        removed = folder / "removed"
        found = {Path("/", x.parent.relative_to(removed)): "remove" for x in _files(removed)}
        for lower, upper in layers:
            for copy in _files(upper):
                original = lower / copy.relative_to(upper)
                found[original] = _change(original, copy)
        kinds = ("remove", "change", "create")
        return {kind: sorted(_short(x) for x in found if found[x] == kind) for kind in kinds}

    def refused(self) -> list[str]:
        return sorted(set(map(_short, self._listed("refused"))))

    def _listed(self, name: str) -> list[Path]:
        with contextlib.suppress(FileNotFoundError):
            paths = Path(self._job.folder, name).read_bytes().split(b"\0")
            return [Path(os.fsdecode(each)) for each in paths if each]
        return []

    def _remove_made(self) -> None:
        for path in reversed(self._listed("made")):
            with contextlib.suppress(OSError):
                is_shared_memory = path.parent == Path("/dev/shm") and path.is_file()
                path.unlink() if is_shared_memory else path.rmdir()


def _used(command: list[str]) -> list[str]:
    named = [x for word in command if os.path.isabs(x := word.rpartition("=")[2])]
    return [os.getcwd(), os.path.expanduser("~"), tempfile.gettempdir(), "/var/tmp", *named]


def _quiet(folder: str) -> dict[str, str]:
    """Return the settings with which a job leaves less behind, also on W&B's server."""
    return {"TMPDIR": f"{folder}/tmp", "PYTHONDONTWRITEBYTECODE": "1", "WANDB_MODE": "disabled"}


def _change(original: Path, copy: Path) -> str:
    if not os.path.lexists(original):
        return "create"
    if copy.is_char_device():  # an overlay's mark
        return "remove"
    with contextlib.suppress(OSError):
        return "" if filecmp.cmp(original, copy, shallow=False) else "change"
    return "change"


def _caches() -> list[Path]:
    """Return the caches of downloads and compilers. Not all of ~/.cache: jobs save models there."""

    def folder(variable: str, default: Path) -> Path:
        return Path(os.path.realpath(os.path.expanduser(os.environ.get(variable) or default)))

    home = Path(os.path.expanduser("~"))
    cache = folder("XDG_CACHE_HOME", home / ".cache")
    hugging_face = folder("HF_HOME", cache / "huggingface")
    downloads = [
        folder("HF_HUB_CACHE", hugging_face / "hub"),
        folder("HF_DATASETS_CACHE", hugging_face / "datasets"),
        folder("TORCH_HOME", cache / "torch") / "hub",
    ]
    others = [
        folder("HF_XET_CACHE", hugging_face / "xet"),
        folder("TORCH_EXTENSIONS_DIR", cache / "torch_extensions"),
        folder("TRITON_CACHE_DIR", home / ".triton/cache"),
        folder("UV_CACHE_DIR", cache / "uv"),
    ]
    for each in downloads:  # on a new machine too, the real job is not to download again
        with contextlib.suppress(OSError):
            each.mkdir(parents=True, exist_ok=True)
    # A variable may name a whole disk, with the project on it.
    too_wide = (Path.cwd(), *Path.cwd().parents, home)
    return [each for each in downloads + others if os.path.isdir(each) and each not in too_wide]


def _files(folder: Path) -> Iterator[Path]:
    return (Path(parent, name) for parent, _, names in os.walk(folder) for name in names)


def _short(path: Path) -> str:
    return str(path.relative_to(Path.cwd()) if Path.cwd() in path.parents else path)
