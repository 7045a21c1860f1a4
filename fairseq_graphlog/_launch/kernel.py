"""Has Linux keep a process and all its children from changing files.

Overlay mounts divert the writes of any program, and Landlock refuses those that are left. Neither
needs privileges, but a container or an old kernel may allow only one of them, or none.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
import os
import re
import struct
import sys
import tempfile
from pathlib import Path
from typing import Any, Callable, Iterable, Iterator

_NEW_MOUNTS, _NEW_USERS = 0x20000, 0x10000000
_BIND, _RECURSIVE, _SLAVE = 0x1000, 0x4000, 0x80000
_SET_CHILD_SUBREAPER, _SET_NO_NEW_PRIVILEGES = 36, 38
_CREATE_RULESET, _ADD_RULE, _RESTRICT_SELF = 444, 445, 446  # Landlock's system calls
_WRITE_FILE, _MAKE_OR_REMOVE, _REFER, _TRUNCATE = 0x2, 0x1FF0, 0x2000, 0x4000
_NOBODY = 65534
# An overlay would cut off the sockets of the system's services, and these hold no user's files.
_SYSTEM = ("/proc", "/sys", "/dev", "/run", "/var", "/boot", "/dev/shm")


@functools.lru_cache(maxsize=None)
def _library() -> Any:
    return ctypes.CDLL(None, use_errno=True)


def call(function: str, *args: Any) -> int:
    """Call a function of Linux's C library."""
    if sys.platform != "linux":
        raise OSError(f"{function} needs Linux")
    words = [ctypes.c_long(x) if isinstance(x, int) else x for x in args]
    words = [os.fsencode(x) if isinstance(x, (str, Path)) else x for x in words]
    result = int(getattr(_library(), function)(*words))
    if result < 0:
        raise OSError(ctypes.get_errno(), f"{function}: {os.strerror(ctypes.get_errno())}")
    return result


def forbid_new_privileges() -> None:
    call("prctl", _SET_NO_NEW_PRIVILEGES, 1, 0, 0, 0)


def works(attempt: Callable[[], object]) -> bool:
    """Try something in a fork, since a process can't take it back."""
    if (child := os.fork()) == 0:
        try:
            os._exit(not attempt())
        finally:
            os._exit(1)
    return os.waitpid(child, 0)[1] == 0


def adopt_orphans() -> None:
    """Become the parent of each descendant that loses its own, so that none can slip away."""
    with contextlib.suppress(OSError):
        call("prctl", _SET_CHILD_SUBREAPER, 1, 0, 0, 0)


@functools.lru_cache(maxsize=None)
def landlock_version() -> int:
    """Return 0 if there is no Landlock."""
    try:
        return call("syscall", _CREATE_RULESET, None, 0, 1)
    except OSError:
        return 0


def refuse_writes(writable: Iterable[str]) -> None:
    """Refuse every write outside of these folders and the devices, if there is Landlock."""
    if not (version := landlock_version()):
        return
    on_files = _WRITE_FILE | _TRUNCATE * (version > 2)
    rights = on_files | _MAKE_OR_REMOVE | _REFER * (version > 1)
    rules = call("syscall", _CREATE_RULESET, struct.pack("Q", rights), 8, 0)
    # The job may open /dev/stderr, which leads to the file that it was redirected to.
    for path in (*writable, "/dev", "/proc", "/dev/stderr"):
        with contextlib.suppress(OSError), _opened(path) as descriptor:
            rule = struct.pack("=Qi", rights if os.path.isdir(path) else on_files, descriptor)
            call("syscall", _ADD_RULE, rules, 1, rule, 0)
    forbid_new_privileges()
    call("syscall", _RESTRICT_SELF, rules, 0)
    os.close(rules)


def overlay(scratch: str, used: Iterable[str], kept: list[str]) -> list[str]:
    """Divert this process's writes around the `used` paths, and return the folders that it covers.

    The folders in `kept`, one of which is `scratch`, stay as they are.
    """
    start, option = os.getcwd(), _enter_namespace()
    call("mount", None, "/", None, _RECURSIVE | _SLAVE, None)  # or others would see our mounts
    covered: list[Path] = []
    with contextlib.ExitStack() as stack:
        # An overlay hides what is under it, but a descriptor still leads there.
        real = {x: f"/proc/self/fd/{stack.enter_context(_opened(x))}" for x in kept}
        for folder in _candidates(used):
            if {*covered, *map(Path, kept)}.isdisjoint([folder, *folder.parents]):
                with contextlib.suppress(OSError):  # its file system may not allow it
                    _mount_overlay(folder, real[scratch], option)
                    covered.append(folder)
        for path, source in real.items():
            if not {*covered}.isdisjoint(Path(path).parents):
                call("mount", source, path, None, _BIND | _RECURSIVE, None)
    os.chdir(start)
    return list(map(str, covered))


def overlaid_files(scratch: str) -> Iterator[tuple[Path, Path]]:
    """Yield each folder that was covered, and the folder that holds its changes."""
    for layer in Path(scratch).glob("layer*"):
        yield Path(os.readlink(layer / "lower")), layer / "upper"


def _enter_namespace() -> str:
    """Get mounts of our own. Return the option that lets an overlay there replace a folder."""
    with contextlib.suppress(PermissionError):
        call("unshare", _NEW_MOUNTS)
        return "redirect_dir=on"
    user, group = os.geteuid(), os.getegid()
    if _NOBODY in (user, group):
        raise PermissionError("all other owners would look like this one")
    call("unshare", _NEW_USERS | _NEW_MOUNTS)
    Path("/proc/self/setgroups").write_text("deny")
    Path("/proc/self/uid_map").write_text(f"{user} {user} 1")
    Path("/proc/self/gid_map").write_text(f"{group} {group} 1")
    return "userxattr"


def _candidates(used: Iterable[str]) -> list[Path]:
    """Return the folders that an overlay would suit, the outermost first."""
    paths = [Path(os.path.realpath(each)) for each in used]
    folders = {x for each in (*paths, *Path("/").iterdir()) for x in (each, *each.parents)}
    lines = Path("/proc/self/mountinfo").read_bytes().splitlines()
    points = (re.sub(rb"\\(\d{3})", lambda x: bytes([int(x[1], 8)]), x.split()[4]) for x in lines)
    unsuited = {x for each in points for x in Path(os.fsdecode(each)).parents}  # it hides mounts
    unsuited |= {Path(each) for each in _SYSTEM}
    suited = (x for x in folders - unsuited if os.path.isdir(x) and not x.is_symlink())
    ours, takes_all = (os.geteuid(), os.getegid()), is_privileged()
    return sorted(x for x in suited if takes_all or (x.stat().st_uid, x.stat().st_gid) == ours)


def is_privileged() -> bool:
    """Tell whether an overlay of ours can copy what belongs to another user or group."""
    return "4294967295" in Path("/proc/self/uid_map").read_text()


def _mount_overlay(folder: Path, scratch: str, option: str) -> None:
    layer = Path(scratch, os.path.basename(tempfile.mkdtemp(prefix="layer", dir=scratch)))
    (layer / "lower").symlink_to(folder)  # the options can't hold a comma or a colon
    (layer / "work").mkdir()
    (layer / "upper").mkdir()
    (layer / "upper").chmod(folder.stat().st_mode)
    options = f"lowerdir={layer}/lower,upperdir={layer}/upper,workdir={layer}/work,{option}"
    call("mount", "overlay", folder, "overlay", 0, options)


@contextlib.contextmanager
def _opened(path: str) -> Iterator[int]:
    descriptor = os.open(path, os.O_PATH)
    try:
        yield descriptor
    finally:
        os.close(descriptor)
