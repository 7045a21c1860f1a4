"""Diverts a Python's writes into the scratch folder of `check`, where it can read them back.

This is an overlay file system made of wrappers, for wherever the kernel gives us none. The copy of
`/a/b` is `files/a/b`, and a marker in `removed/a/b` hides the original. Both are on disk, so all
processes of the job see the same. A path is *resolved* if it is absolute and has no link in it.
"""

from __future__ import annotations

import builtins
import errno
import io
import os
import posix  # the same functions as in `os`, where they stay unwrapped
import stat
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, Callable, Iterator

# Ahead of a writable folder: that holds only for the parts that are our own user's and group's.
OWN_ONLY = "own:"
# Beside an absolute path, the kernel ignores a descriptor. With this one, so does interception.py.
UNFILTERED = 0x7FFFFFF0
_MARKER = "/.graphlog-removed"
_DEVICES = ("/dev/", "/proc/", "/sys/")
_MAX_LINKS = 40  # as in Linux
WRITING = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC
_READERS = ("stat", "access", "statvfs", "getxattr", "listxattr")
_CHANGERS = ("chmod", "chown", "utime", "truncate", "setxattr", "removexattr", "mkfifo", "mknod")
# Python's audit events that change a file, and which of their arguments are its paths.
_EVENTS = {
    "open": (0,),
    "os.mkdir": (0,),
    "os.remove": (0,),
    "os.rmdir": (0,),
    "os.truncate": (0,),
    "os.rename": (0, 1),
    "os.link": (0, 1),
    "os.symlink": (1,),
}

active: Overlay | None = None


def _mode(path: str) -> int:
    """Return a real file's type and permissions, or 0 if there is none."""
    try:
        return posix.lstat(path, dir_fd=UNFILTERED if str(path)[:1] == "/" else None).st_mode
    except OSError:
        return 0


def _exists(path: str) -> bool:
    """This is faster than a failing `lstat`."""
    return posix.access(path, os.F_OK, dir_fd=UNFILTERED, follow_symlinks=False)


def _is_own(path: str) -> bool:
    found = posix.lstat(path, dir_fd=UNFILTERED)
    return (found.st_uid, found.st_gid) == (posix.geteuid(), posix.getegid())


def _is_under(path: str, *folders: str) -> bool:
    return f"{path}/".startswith(tuple(map("{}/".format, folders)))


def _is_path(value: object) -> bool:
    return isinstance(value, (str, bytes, os.PathLike)) and bool(os.fspath(value))


def _error(number: int) -> OSError:
    return OSError(number, os.strerror(number))


def _make_folders(path: str) -> None:
    if not _mode(path):
        _make_folders(os.path.dirname(path))
        try:
            posix.mkdir(path)
        except FileExistsError:  # another process was faster
            return


class Overlay:
    """Maps the paths that a job uses to the files that it is to get."""

    def __init__(self, folder: str, writable: list[str]) -> None:
        self._folder, self._writable = folder, writable
        self._own_only = [x[len(OWN_ONLY) :] for x in writable if x.startswith(OWN_ONLY)]
        self._files, self._removed = f"{folder}/files", f"{folder}/removed"

    def is_copy(self, path: str) -> bool:
        return _is_under(os.path.normpath(path), self._files)

    def original_of(self, path: str) -> str:
        return path[len(self._files) :] or "/" if _is_under(path, self._files) else path

    def resolve(self, path: Any, follow: bool = True, dir_fd: int | None = None) -> str:
        text = os.fsdecode(path)
        if not text.startswith("/"):
            has_fd = dir_fd is not None and dir_fd >= 0
            start = posix.readlink(f"/proc/self/fd/{dir_fd}") if has_fd else posix.getcwd()
            text = f"{start}/{text}"
        done, rest, links = "", self.original_of(text).split("/")[::-1], 0
        while rest:
            name = rest.pop()
            if name == ".." and done and not stat.S_ISDIR(_mode(self._current(done))):
                raise _error(errno.ENOENT)
            if name in ("", ".", ".."):
                done = done.rpartition("/")[0] if name == ".." else done
                continue
            here = f"{done}/{name}"
            may_follow = (follow or any(rest)) and not _is_device(here)
            if may_follow and stat.S_ISLNK(_mode(self._current(here))):
                target, links = self.original_of(posix.readlink(self._current(here))), links + 1
                if links > _MAX_LINKS:
                    raise _error(errno.ELOOP)
                rest += target.split("/")[::-1]
                done = "" if target.startswith("/") else done
            else:
                done = here
        return done or "/"

    def is_writable(self, resolved: str) -> bool:
        """Tell whether a write may go to the file itself: a cache, a device or a pipe."""
        mode = _mode(resolved)
        is_special = stat.S_IFMT(mode) not in (0, stat.S_IFREG, stat.S_IFDIR, stat.S_IFLNK)
        if is_special or _is_device(resolved) or _is_under(resolved, *self._writable):
            return True
        while resolved not in self._own_only:  # an overlay mount must copy all folders on the way
            if not resolved or (_mode(resolved) and not _is_own(resolved)):
                return False
            resolved = resolved.rpartition("/")[0]
        return True

    def _is_removed(self, resolved: str) -> bool:
        marked = self._removed
        for name in resolved.split("/")[1:]:
            marked += f"/{name}"
            if not _exists(marked) or _exists(marked + _MARKER):
                return _exists(marked)
        return False

    def _current(self, resolved: str) -> str:
        copy = self._files + resolved
        if _exists(copy) and not (stat.S_ISDIR(_mode(copy)) and stat.S_ISDIR(_mode(resolved))):
            return copy
        return copy if self._is_removed(resolved) else resolved

    def has_copies(self) -> bool:
        return _exists(self._files)

    def for_reading(self, path: Any, follow: bool = True, dir_fd: int | None = None) -> Any:
        if not (_is_path(path) and self.has_copies()):
            return path
        return self._current(self.resolve(path, follow, dir_fd))

    def for_writing(
        self, path: Any, follow: bool = True, dir_fd: int | None = None, keep: bool = True
    ) -> Any:
        """Return where a write is to go. Unless `keep` is set, the old bytes are not copied."""
        if not _is_path(path) or self.is_writable(resolved := self.resolve(path, follow, dir_fd)):
            return self.for_reading(path, follow, dir_fd)
        source, copy = self._current(resolved), self._files + resolved
        parent, mode = self._current(os.path.dirname(resolved)), _mode(source)
        # The check must not pass where the job itself could not write.
        if not stat.S_ISDIR(_mode(parent)):
            raise _error(errno.ENOTDIR if _mode(parent) else errno.ENOENT)
        if not posix.access(source if mode and follow else parent, os.W_OK):
            raise _error(errno.EACCES)
        _make_folders(copy if stat.S_ISDIR(mode) else os.path.dirname(copy))
        if stat.S_ISLNK(mode) and source != copy:
            posix.symlink(posix.readlink(source), copy)
        elif stat.S_ISREG(mode) and source != copy:
            with io.FileIO(source if keep else os.devnull) as old, io.FileIO(copy, "w") as new:
                while new.write(old.read(1 << 24)):
                    pass
            posix.chmod(copy, stat.S_IMODE(mode))
        return copy

    def hide(self, resolved: str) -> None:
        if _mode(resolved) and not self.is_writable(resolved):
            _make_folders(self._removed + resolved)
            io.FileIO(self._removed + resolved + _MARKER, "w").close()

    def entries(self, resolved: str) -> list[Any]:
        """Return what a folder holds."""
        current, copy = self._current(resolved), self._files + resolved
        if not _mode(copy):
            return list(posix.scandir(current))
        with posix.scandir(current) as old, posix.scandir(copy) as new:
            found = {x.name: x for x in old if not self._is_removed(f"{resolved}/{x.name}")}
            return list({**found, **{x.name: x for x in new}}.values())

    def refuse_others(self, event: str, args: tuple[Any, ...]) -> None:
        """An audit hook, for the writes that have gone around the wrappers."""
        if event not in _EVENTS or (event == "open" and not args[2] & WRITING):
            return
        for path in (args[index] for index in _EVENTS[event] if _is_path(args[index])):
            if not self.is_copy(text := os.path.join(posix.getcwd(), os.fsdecode(path))):
                self._refuse(self.resolve(text, follow=event in ("open", "os.truncate")))

    def _refuse(self, resolved: str) -> None:
        if not self.is_writable(resolved):
            with io.FileIO(f"{self._folder}/refused", "a") as file:
                file.write(os.fsencode(resolved) + b"\0")
            raise PermissionError(errno.EACCES, "fairseq-graphlog check changes no file", resolved)


def _is_device(resolved: str) -> bool:
    return f"{resolved}/".startswith(_DEVICES) and not _is_under(resolved, "/dev/shm")


class _Wrapper:
    """Stands in for a built-in function. Like one, it is not bound when a class holds it."""

    def __init__(self, original: Any, call: Callable[..., Any], *names: str) -> None:
        """`names` are those of the leading arguments, up to the last path."""
        self.__wrapped__, self._call, self._names = original, call, names
        self.__name__ = self.__qualname__ = original.__name__
        self.__module__, self.__doc__ = "io" if original is io.open else "os", original.__doc__

    def __reduce__(self) -> str:
        return str(self.__name__)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        args += tuple(kwargs.pop(name) for name in self._names[len(args) :] if name in kwargs)
        try:
            return self._call(self.__wrapped__, *args, **kwargs)
        except OSError as error:
            if args and _is_path(args[0]):
                error.filename = os.fspath(args[0])
            raise


class _Entry:
    """An entry of `os.scandir`, under the path by which the job knows it."""

    def __init__(self, entry: Any, folder: Any) -> None:
        self._entry = entry
        self.name = os.fsencode(entry.name) if isinstance(folder, bytes) else entry.name
        self.path = os.path.join(folder, self.name)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._entry, name)

    def __fspath__(self) -> Any:
        return self.path


class _Scan:
    """The result of `os.scandir`."""

    def __init__(self, entries: list[_Entry]) -> None:
        self._entries = iter(entries)

    def __iter__(self) -> Iterator[_Entry]:
        return self

    def __next__(self) -> _Entry:
        return next(self._entries)

    def __enter__(self) -> _Scan:
        return self

    def close(self, *_: object) -> None:
        pass

    __exit__ = close


def divert_writes(folder: str, writable: list[str]) -> Overlay:
    """Wrap Python's functions on files for good. `writable` are folders that need no diversion."""
    global active
    files = active = Overlay(folder, writable)

    def place(options: dict[str, Any]) -> tuple[bool, int | None]:
        return options.get("follow_symlinks", True), options.get("dir_fd")

    def read(original: Any, path: Any, *args: Any, **more: Any) -> Any:
        return original(files.for_reading(path, *place(more)), *args, **more)

    def read_link(original: Any, path: Any, **more: Any) -> Any:
        return original(files.for_reading(path, False, more.get("dir_fd")), **more)

    def change(original: Any, path: Any, *args: Any, **more: Any) -> Any:
        return original(files.for_writing(path, *place(more)), *args, **more)

    def open_file(original: Any, path: Any, mode: str = "r", *args: Any, **more: Any) -> Any:
        if set(mode).isdisjoint("wax+"):
            return original(files.for_reading(path), mode, *args, **more)
        path = files.for_writing(path, "x" not in mode, keep="w" not in mode)
        return original(path, mode, *args, **more)

    def open_descriptor(original: Any, path: Any, flags: int, *args: Any, **more: Any) -> Any:
        if not flags & WRITING:
            return read(original, path, flags, *args, **more)
        is_new = bool(flags & os.O_EXCL)
        keep = is_new or not flags & os.O_TRUNC
        path = files.for_writing(absolute(path, more), not is_new, keep=keep)
        return original(path, flags, *args, **more)

    def absolute(path: Any, options: dict[str, Any], key: str = "dir_fd") -> Any:
        """Take the folder's descriptor out of a call, since the audit hook is not told of it."""
        dir_fd = options.pop(key, None)
        is_done = dir_fd is None or os.path.isabs(path)
        return path if is_done else files.resolve(path, False, dir_fd)

    def new(path: Any, options: dict[str, Any], key: str = "dir_fd") -> Any:
        path = absolute(path, options, key)
        if _mode(files.for_reading(path, False)):
            raise _error(errno.EEXIST)
        return files.for_writing(path, False)

    def make_folder(original: Any, path: Any, *args: Any, **more: Any) -> Any:
        return original(new(path, more), *args, **more)

    def make_symlink(original: Any, target: Any, path: Any, *args: Any, **more: Any) -> Any:
        return original(target, new(path, more), *args, **more)

    def make_link(original: Any, source: Any, path: Any, **more: Any) -> Any:
        source = files.for_writing(absolute(source, more, "src_dir_fd"))
        return original(source, new(path, more, "dst_dir_fd"), **more)

    def destroy(path: Any, call: Callable[[Any], object]) -> None:
        """Have `call` remove or replace an empty stand-in, and hide the original."""
        current = files.for_reading(path, False)
        if stat.S_ISDIR(_mode(current)) and os.listdir(path):
            raise _error(errno.ENOTEMPTY)
        stand_in = files.for_writing(path, False, keep=False)
        try:
            call(stand_in)
        except OSError:
            if stand_in != current and files.is_copy(stand_in) and stat.S_ISREG(_mode(stand_in)):
                posix.unlink(stand_in)
            raise
        files.hide(files.resolve(path, False))

    def remove(original: Any, path: Any, **more: Any) -> None:
        destroy(absolute(path, more), original)

    def copy_all(resolved: str) -> Any:
        copy = files.for_writing(resolved, False)
        is_folder = stat.S_ISDIR(_mode(copy)) and not files.is_writable(resolved)
        for name in os.listdir(resolved) if is_folder else ():
            copy_all(f"{resolved}/{name}")
        return copy

    def rename(original: Any, source: Any, target: Any, **more: Any) -> None:
        source = files.resolve(source, False, more.get("src_dir_fd"))
        target = files.resolve(target, False, more.get("dst_dir_fd"))
        os.lstat(source)  # it raises before the target is touched
        if source == target:
            return
        try:
            destroy(target, lambda stand_in: original(copy_all(source), stand_in))
        except OSError as error:
            if error.errno != errno.EXDEV:
                raise
            _move(source, target)  # the two may be on one disk outside of the check
        files.hide(source)

    def scan(original: Any, path: Any = None) -> Any:
        path = "." if path is None else path
        if not (_is_path(path) and files.has_copies()):
            return original(path)
        found = [_Entry(each, os.fspath(path)) for each in files.entries(files.resolve(path))]
        return _Scan(found) if original is posix.scandir else [each.name for each in found]

    calls: dict[str, tuple[Any, ...]] = {
        **dict.fromkeys((*_READERS, "chdir"), (read, "path")),
        **dict.fromkeys(_CHANGERS, (change, "path")),
        **dict.fromkeys(("lstat", "readlink"), (read_link, "path")),
        **dict.fromkeys(("remove", "unlink", "rmdir"), (remove, "path")),
        **dict.fromkeys(("rename", "replace"), (rename, "src", "dst")),
        **dict.fromkeys(("listdir", "scandir"), (scan, "path")),
        "open": (open_descriptor, "path", "flags"),
        "mkdir": (make_folder, "path"),
        "symlink": (make_symlink, "src", "dst"),
        "link": (make_link, "src", "dst"),
        "getcwd": (lambda original: files.original_of(original()),),
    }
    wrappers = [_Wrapper(getattr(os, name), *x) for name, x in calls.items() if hasattr(os, name)]
    _replace([*wrappers, _Wrapper(io.open, open_file, "file", "mode")])
    sys.addaudithook(files.refuse_others)
    return files


def _replace(wrappers: list[_Wrapper]) -> None:
    """Put the wrappers wherever the standard library holds their originals."""
    by_id = {id(each.__wrapped__): each for each in wrappers}
    # Classes of these two copy them when they are imported, as a `.pth` file may have done.
    early = (vars(sys.modules[name]) for name in ("pathlib", "glob") if name in sys.modules)
    classes = [each for names in early for each in names.values() if isinstance(each, type)]
    for owner in (os, io, builtins, *classes):
        for name, value in list(vars(owner).items()):
            if wrapper := by_id.get(id(value.__func__ if type(value) is staticmethod else value)):
                setattr(owner, name, wrapper)
    for able in (os.supports_fd, os.supports_follow_symlinks, os.supports_effective_ids):
        able.update([by_id[id(each)] for each in able if id(each) in by_id])


def _move(source: str, target: str) -> None:
    import shutil

    if os.path.isdir(source) and not os.path.islink(source):
        shutil.copytree(source, target, symlinks=True, dirs_exist_ok=True)
        shutil.rmtree(source)
    else:
        if os.path.lexists(target):
            os.remove(target)
        shutil.copy2(source, target, follow_symlinks=False)
        os.remove(source)
