"""Runs a script or a module in this process, as `python` would."""

from __future__ import annotations

import builtins
import importlib.machinery
import os
import pkgutil
import re
import runpy
import sys
from pathlib import Path
from types import TracebackType
from typing import Any, NamedTuple

from ..._data.errors import InputError

_PACKAGE = str(Path(__file__).parents[2]) + os.sep
_ALWAYS_LOADED = ("__main__", "abc", "codecs", "encodings", "io", "os", "site", "stat")
# What `python -m` itself calls. The public functions run the code in a temporary module.
_run_module = runpy._run_module_as_main  # type: ignore[attr-defined]


class Program(NamedTuple):
    """What follows `python` on a command line."""

    name: str
    is_module: bool
    arguments: list[str]

    def run(self) -> None:
        """Run it as `__main__`. Whatever it raises is passed on."""
        names = vars(sys.modules["__main__"])
        names.clear()
        names.update(vars(type(sys)("__main__")), __builtins__=builtins, __annotations__={})
        sys.argv[:] = ["-m" if self.is_module else self.name, *self.arguments]
        if self.is_module:
            _put_first_on_path(os.getcwd())
            _run_module(self.name)
            return
        file = os.path.join(os.getcwd(), self.name) if sys.version_info >= (3, 9) else self.name
        if pkgutil.get_importer(file) is not None:  # a folder or a zip file
            _put_first_on_path(file)
            _run_module("__main__", alter_argv=False)
            return
        _put_first_on_path(os.path.dirname(os.path.realpath(file)))
        loader = importlib.machinery.SourceFileLoader("__main__", file)
        names.update(__file__=file, __cached__=None, __loader__=loader)
        exec(compile(Path(file).read_bytes(), file, "exec", dont_inherit=True), names)


def parse_program(words: list[str]) -> Program:
    """Read `SCRIPT [ARG...]` or `-m MODULE [ARG...]`."""
    first, *rest = words or [""]
    if first.startswith("-m"):
        name, *rest = [first[2:], *rest] if first[2:] else rest or [""]
        if not name:
            raise InputError("-m needs the name of a module")
        return Program(name, True, rest)
    if not first:
        raise InputError("name the script to run, or -m and a module")
    if first.startswith("-"):
        raise InputError(f"unknown option {first}; a script's own options go after its name")
    if not os.path.exists(first):
        raise InputError(f"there is no script {first}")
    return Program(first, False, rest)


def python_program(words: list[str]) -> Program | None:
    """Read a command such as `python -u train.py` or `train.py`. Return None for any other."""
    if not re.fullmatch(r"python[\d.]*(\.exe)?", os.path.basename(words[0])):
        return parse_program(words) if words[0].endswith(".py") and "=" not in words[0] else None
    folder = os.path.dirname(words[0])
    if folder and os.path.realpath(folder) != os.path.realpath(os.path.dirname(sys.executable)):
        raise InputError(f"to use that Python, start with {words[0]} -m fairseq_graphlog")
    return parse_program(words[2:] if words[1:2] == ["-u"] else words[1:])


def _put_first_on_path(folder: str) -> None:
    if sys.flags.isolated or getattr(sys.flags, "safe_path", False):
        return
    sys.path[0] = folder
    # The script's own `statistics.py` must win over the one that we have imported.
    for name, module in list(sys.modules.items()):
        if "." not in name and name not in _ALWAYS_LOADED:
            own = importlib.machinery.PathFinder.find_spec(name, [folder])
            loaded = getattr(module, "__file__", None)
            if own and own.origin and loaded and not os.path.samefile(own.origin, loaded):
                del sys.modules[name]


def without_our_frames(error: BaseException) -> BaseException:
    """Make the error's traceback the one that it would have without us."""
    pending, seen = [error], set()
    for each in pending:
        seen.add(id(each))
        kept: list[TracebackType] = []
        entry = each.__traceback__
        while entry is not None:
            if not entry.tb_frame.f_code.co_filename.startswith(_PACKAGE):
                kept.append(entry)
            elif entry.tb_frame.f_code.co_name == "__torch_function__":
                # Our mode calls the function once more that has handed the op to it.
                while kept and kept[-1].tb_frame.f_globals.get("__name__") == "torch.overrides":
                    if kept.pop().tb_frame.f_code.co_name == "handle_torch_function":
                        kept.pop()
            entry = entry.tb_next
        for old in reversed(kept):
            entry = TracebackType(entry, old.tb_frame, old.tb_lasti, old.tb_lineno)
        each.__traceback__ = entry
        pending += [x for x in (each.__cause__, each.__context__) if x and id(x) not in seen]
    return error


def print_next_as_python_would(error: BaseException) -> None:
    """Prepare for `error` to end the process. Python then picks the exit status or the signal."""
    hook, traceback = sys.excepthook, without_our_frames(error).__traceback__

    def print_error(kind: Any, *_: Any) -> None:
        sys.excepthook = hook
        hook(kind, error.with_traceback(traceback), traceback)

    sys.excepthook = print_error
