"""Diverts the writes of shells and compiled code where there is no overlay mount, as in Docker.

A seccomp filter halts each of the job's system calls on a path, and asks us. Most just go on. The
rest we make in its place, through the same diversion as a Python of the job has.
"""

from __future__ import annotations

import contextlib
import ctypes
import errno
import fcntl
import os
import platform
import re
import struct
from pathlib import Path
from typing import Any, Callable

from .kernel import call, forbid_new_privileges
from .startup.graphlog_diversion import UNFILTERED, WRITING, Overlay

# Each call's number on x86-64 and on Arm, what it does, and its arguments: a folder's descriptor,
# a path, flags, a mode, text, the buffer of a `stat` or a `statx`, or anything else.
_CALLS = (
    (2, None, "open", "pfm"),
    (85, None, "create", "pm"),
    (257, 56, "open", "dpfm"),
    (4, None, "read", "ps"),
    (6, None, "read_link", "ps"),
    (262, 79, "read", "dpsf"),
    (332, 291, "read", "dpf_x"),
    (21, None, "read", "p_"),
    (269, 48, "read", "dp_"),
    (439, 439, "read", "dp_f"),
    (76, 45, "change", "p_"),
    (90, None, "change", "p_"),
    (268, 53, "change", "dp_"),
    (80, 49, "chdir", "p"),
    (83, None, "mkdir", "pm"),
    (258, 34, "mkdir", "dpm"),
    (84, None, "rmdir", "p"),
    (87, None, "unlink", "p"),
    (263, 35, "unlink", "dpf"),
    (82, None, "rename", "pp"),
    (264, 38, "rename", "dpdp"),
    (316, 276, "rename", "dpdpf"),
    (86, None, "link", "pp"),
    (265, 37, "link", "dpdp"),
    (88, None, "symlink", "tp"),
    (266, 36, "symlink", "tdp"),
)
# A processor's column above, its audit code, the number of `seccomp`, and the size of a `stat`.
_MACHINES = {"x86_64": (0, 0xC000003E, 317, 144), "aarch64": (1, 0xC00000B7, 277, 128)}
_RECEIVE, _SEND, _ADD_DESCRIPTOR = 0xC0502100, 0xC0182101, 0x40182103
_REQUEST = struct.Struct("QIIiIQ6Q")
_LOAD, _JUMP_IF_EQUAL, _RETURN, _ALLOW, _ASK = 0x20, 0x15, 0x06, 0x7FFF0000, 0x7FC00000
_NUMBER_AT, _MACHINE_AT, _ARGUMENTS_AT = 0, 4, 16
_WORKING_FOLDER, _NO_FOLLOW, _REMOVE_FOLDER, _NO_REPLACE = -100, 0x100, 0x200, 1


def _calls() -> dict[int, tuple[str, str]]:
    column = _MACHINES[platform.machine()][0]
    return {number: each[2:] for each in _CALLS if (number := each[:2][column]) is not None}


def install_filter(with_reads: bool = True) -> int:
    """Filter this process and its children for good. Return the descriptor that gets the calls.

    Most calls only look at a file, as `stat` does, and each costs the job some 50 µs.
    """
    version = [*map(int, re.findall(r"\d+", platform.release())[:2])]
    if platform.machine() not in _MACHINES or version < [5, 9]:
        raise OSError("this kernel cannot hand a descriptor to another process")
    yama = Path("/proc/sys/kernel/yama/ptrace_scope")
    if yama.exists() and int(yama.read_text()) > 1:
        raise OSError("this kernel lets no process read its children's memory")
    _, machine, seccomp, _ = _MACHINES[platform.machine()]
    numbers = [n for n, (action, _) in _calls().items() if with_reads or "read" not in action]
    program = [(_LOAD, 0, 0, _MACHINE_AT), (_JUMP_IF_EQUAL, 0, len(numbers) + 3, machine)]
    program += [(_LOAD, 0, 0, _ARGUMENTS_AT), (_JUMP_IF_EQUAL, len(numbers) + 1, 0, UNFILTERED)]
    program += [(_LOAD, 0, 0, _NUMBER_AT)]
    program += [(_JUMP_IF_EQUAL, len(numbers) - i, 0, x) for i, x in enumerate(numbers)]
    program += [(_RETURN, 0, 0, _ALLOW), (_RETURN, 0, 0, _ASK)]
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *each) for each in program))
    forbid_new_privileges()
    return call("syscall", seccomp, 1, 8, struct.pack("HP", len(program), ctypes.addressof(code)))


def serve(listener: int, files: Overlay, folder: str) -> None:
    """Answer the job's calls for ever."""
    calls, made = _calls(), _Made(folder)
    while True:
        request = bytearray(_REQUEST.size)
        with contextlib.suppress(OSError):  # the caller may be killed or interrupted meanwhile
            fcntl.ioctl(listener, _RECEIVE, request)
            key, thread, _, number, _, _, *arguments = _REQUEST.unpack(request)
            try:
                halted = _Call(listener, key, thread, number, arguments, calls[number][1])
                result = halted.divert(calls[number][0], files, made)
            except Exception as error:  # noqa: BLE001 - without an answer, the job would hang
                result = -(getattr(error, "errno", None) or errno.EIO)
            value = result or 0
            answer = struct.pack("QqiI", key, max(value, 0), min(value, 0), result is None)
            fcntl.ioctl(listener, _SEND, answer)


class _Call:
    """One halted system call."""

    def __init__(
        self, listener: int, key: int, thread: int, number: int, arguments: list[int], roles: str
    ) -> None:
        self._listener, self._key, self._number = listener, key, number
        self._process, self._arguments, self._roles = f"/proc/{thread}", arguments, roles

    def divert(self, action: str, files: Overlay, made: _Made) -> int | None:
        """Make the call and return its result, or return None if it may go on as it is."""
        flags = (
            os.O_WRONLY | os.O_CREAT | os.O_TRUNC if action == "create" else self._number_in("f")
        )
        is_open = action in ("open", "create")
        only_reads = action in ("read", "read_link", "chdir") or (is_open and not flags & WRITING)
        if only_reads and not files.has_copies():
            return None
        try:
            paths = [self._path(index) for index, role in enumerate(self._roles) if role == "p"]
        except (OSError, OverflowError, ValueError):  # the kernel will say what is wrong with it
            return None
        if not all(paths) or all(map(files.is_copy, paths)):
            return None
        if action != "mkdir" and not only_reads and all(map(made.admits_shared_memory, paths)):
            return None
        if action == "chdir":
            made.make_enterable(files, paths[0])
            return None
        if not (is_open or only_reads or action == "change"):
            if all(files.is_writable(files.resolve(each, False)) for each in paths):
                return None
            self._operation(action, flags)(*paths)
            return 0
        stays = flags & (os.O_EXCL | os.O_NOFOLLOW if is_open else _NO_FOLLOW)
        follow = not (stays or action == "read_link")
        if only_reads:
            target = files.for_reading(paths[0], follow)
        else:
            target = files.for_writing(paths[0], follow, keep=not follow or not flags & os.O_TRUNC)
        if files.original_of(target) == target:
            return None
        return self._open(target, flags) if is_open else self._repeat(target)

    def _operation(self, action: str, flags: int) -> Callable[..., object]:
        def rename(source: str, target: str) -> None:
            if flags and (flags != _NO_REPLACE or os.path.lexists(target)):
                raise OSError(errno.EEXIST if flags == _NO_REPLACE else errno.EINVAL, target)
            os.rename(source, target)

        operations: dict[str, Callable[..., object]] = {
            "mkdir": lambda path: os.mkdir(path, self._number_in("m")),
            "unlink": os.rmdir if flags & _REMOVE_FOLDER else os.unlink,
            "rmdir": os.rmdir,
            "rename": rename,
            "link": os.link,
            "symlink": lambda path: os.symlink(self._text(0), path),
        }
        return operations[action]

    def _open(self, path: str, flags: int) -> int:
        descriptor = call("open", path, flags & ~os.O_PATH, self._number_in("m"))
        try:
            handed = struct.pack("QIIII", self._key, 0, descriptor, 0, flags & os.O_CLOEXEC)
            return int(fcntl.ioctl(self._listener, _ADD_DESCRIPTOR, bytearray(handed)))
        finally:
            os.close(descriptor)

    def _repeat(self, path: str) -> int:
        """Make the same call on another path, and hand back what it wrote into its buffer."""
        size = 256 if "x" in self._roles else _MACHINES[platform.machine()][3]
        buffer = ctypes.create_string_buffer(size)
        own = {"p": path, "s": buffer, "x": buffer}
        result = call("syscall", self._number, *map(own.get, self._roles, self._arguments))
        for role, address in zip(self._roles, self._arguments):
            if role in "sx":
                self._in_memory(os.pwrite, buffer.raw, address)
        return result

    def _number_in(self, role: str) -> int:
        return self._arguments[self._roles.index(role)] & 0x7FFFFFFF if role in self._roles else 0

    def _path(self, index: int) -> str:
        """Return a path argument as an absolute path, or "" if it is empty."""
        if (path := self._text(index)).startswith("/") or not path:
            return path
        has_folder = self._roles[:index].endswith("d")
        start = ctypes.c_int(self._arguments[index - 1]).value if has_folder else _WORKING_FOLDER
        link = "cwd" if start == _WORKING_FOLDER else f"fd/{start}"
        return f"{os.readlink(f'{self._process}/{link}')}/{path}"

    def _text(self, index: int) -> str:
        data = self._in_memory(os.pread, 4096, self._arguments[index])
        return os.fsdecode(data.partition(b"\0")[0])

    def _in_memory(self, use: Callable[..., Any], *arguments: Any) -> Any:
        memory = call("open", f"{self._process}/mem", os.O_RDWR)
        try:
            return use(memory, *arguments)
        finally:
            os.close(memory)


class _Made:
    """What must be real while the job runs. It is listed in a file, for the guard to remove."""

    def __init__(self, folder: str) -> None:
        self._list = f"{folder}/made"
        self._paths: set[str] = set()

    def make_enterable(self, files: Overlay, path: str) -> None:
        """Make a new folder real, since we cannot change another process's working folder."""
        if os.path.isdir(path) and not files.is_writable(resolved := files.resolve(path)):
            for each in (*reversed(Path(resolved).parents), resolved):
                with contextlib.suppress(OSError):
                    call("mkdir", each, 0o777)
                    self._add(str(each))

    def admits_shared_memory(self, path: str) -> bool:
        """Tell whether this is the job's own shared memory, which a GPU can't map from a disk."""
        if os.path.dirname(path) == "/dev/shm" and not os.path.lexists(path):
            self._add(path)
        return path in self._paths and os.path.dirname(path) == "/dev/shm"

    def _add(self, path: str) -> None:
        self._paths.add(path)
        with open(self._list, "ab") as file:
            file.write(os.fsencode(path) + b"\0")
