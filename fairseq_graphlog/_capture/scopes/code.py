"""What is known of a function's code, and of a frame that runs it."""

from __future__ import annotations

import functools
import inspect
import operator
import os
import sys
import zlib
from pathlib import Path
from types import CodeType, FrameType
from typing import Any, Callable

import torch

from ..._data.findings import CommentedLocation
from ..compat import compiled, wrappers
from .comments import KindsByLine, accepted_in

_TORCH = os.path.dirname(torch.__file__) + os.sep
_LIBRARY_FOLDERS = (_TORCH, str(Path(__file__).parents[2]) + os.sep)
_STANDARD_LIBRARY = os.path.dirname(os.__file__) + os.sep
# The packages that run a user's step, and how the names of the files that do so begin.
_TRAINERS = {
    "accelerate": "",
    "lightning": "",
    "lightning_fabric": "",
    "pytorch_lightning": "",
    "transformers": "trainer",
}
DISPATCH_FILES = frozenset(
    os.path.join(_TORCH, *name.split("/")) + ".py"
    for name in ("overrides", "functional", "nn/functional", "_tensor", "_ops", "_jit_internal")
)
_RESUMABLE = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR
_SEES_OWN_LOCALS = frozenset({"locals", "vars", "exec", "eval"})
_SHOWN_KINDS = (int, float, str)


def block_variables(frame: FrameType) -> dict[str, Any]:
    """Copy the variables of the user's own block, even if that refreshes its `locals()`."""
    return local_variables(frame) or dict(frame.f_locals)


def local_variables(frame: FrameType) -> dict[str, Any]:
    """Copy a frame's variables without keeping them alive or disturbing its `locals()`."""
    variables: dict[str, Any] = _from_locals(frame, dict) or {}
    return variables


def local_variable(frame: FrameType, name: str) -> Any:
    """Return one of a frame's variables, or None."""
    return _from_locals(frame, operator.methodcaller("get", name))


def _from_locals(frame: FrameType, take: Callable[[Any], Any]) -> Any:
    code = frame.f_code
    if sys.version_info >= (3, 13) or not code.co_flags & inspect.CO_OPTIMIZED:
        return take(frame.f_locals)
    if not _SEES_OWN_LOCALS.isdisjoint(code.co_names):
        return None
    snapshot = frame.f_locals
    taken = take(snapshot)
    if sys.gettrace() is None:  # a debugger would write the emptied snapshot back
        snapshot.clear()
    return taken


def is_library(file: str) -> bool:
    is_standard = file.startswith(_STANDARD_LIBRARY) and "-packages" not in file
    is_standard |= os.path.basename(file) == "typing_extensions.py"  # its `deprecated`
    return is_standard or file.startswith(_LIBRARY_FOLDERS) or _is_trainer_code(file)


def _is_trainer_code(file: str) -> bool:
    for name, start in _TRAINERS.items():
        package = sys.modules.get(name)
        folders = vars(package).get("__path__", ()) if package else ()
        if any(file.startswith(os.path.join(folder, start)) for folder in folders):
            return True
    return False


@functools.lru_cache(maxsize=1024)
def _path_in_package(file: str) -> str:
    folder, path = os.path.split(file)
    while folder and os.path.isfile(os.path.join(folder, "__init__.py")):
        folder, package = os.path.split(folder)
        if not package:
            break
        path = f"{package}/{path}"
    return path


@functools.lru_cache(maxsize=4096)
def stable_hash(text: str) -> int:
    """Return a hash that is the same in each process, unlike a string's own."""
    return zlib.crc32(text.encode(errors="replace"))


class Code:
    """Facts about a function's code. `is_library` is torch, a wrapper, a trainer, Python or us."""

    def __init__(self, code: CodeType) -> None:
        self.code = code
        self.name = code.co_name
        self.id = stable_hash(f"{_path_in_package(code.co_filename)}:{code.co_firstlineno}")
        self.is_wrapper_code = wrappers.is_wrapper_code(code.co_filename)
        self.is_library = self.is_wrapper_code or is_library(code.co_filename)
        self.is_decorator = not code.co_argcount and bool(code.co_flags & inspect.CO_VARARGS)
        self.is_resumable = bool(code.co_flags & _RESUMABLE)
        self.is_named = not (self.is_library or self.is_resumable or self.name.startswith("<"))
        first = code.co_varnames[0] if code.co_argcount else None
        may_have_receiver = first == "self" or self.name == "forward"
        self.receiver = first if may_have_receiver and not self.is_resumable else None
        self.may_run_compiled = compiled.is_wrapper(code)
        self._by_offset: dict[int, tuple[int, str, str]] = {}
        self._positions: list[Any] | None = None

    def position(self, frame: FrameType) -> tuple[int, str, str]:
        """Return a hash of the expression that the frame is at, its source and its location."""
        offset = frame.f_lasti
        position = self._by_offset.get(offset)
        if position is None:
            location = f"{_path_in_package(self.code.co_filename)}:{frame.f_lineno}"
            source = location.rpartition("/")[2]
            if kinds := self._accepted.get(frame.f_lineno):
                location = CommentedLocation(location)
                location.kinds = kinds
            position = self._by_offset[offset] = (
                hash((self.id, self._expression(offset))),
                source,
                location,
            )
        return position

    @functools.cached_property
    def _accepted(self) -> KindsByLine:
        return {} if self.is_library else accepted_in(self.code.co_filename)

    @functools.cached_property
    def constants(self) -> frozenset[object]:
        """The numbers and strings that are written out in the code, each with its type."""
        found = ((type(each), each) for each in self._literals() if isinstance(each, _SHOWN_KINDS))
        return frozenset(found)

    def literal_ids(self) -> set[int]:
        return set(map(id, self._literals()))

    def _literals(self) -> list[object]:
        constants = self.code.co_consts
        return [*constants, *(x for each in constants if type(each) is tuple for x in each)]

    def _expression(self, offset: int) -> object:
        """Identify the expression at an offset. All of a library function counts as one."""
        # From 3.11 on, a call's offset shifts once the interpreter has specialised it.
        if sys.version_info >= (3, 11) and not self.is_library:
            if self._positions is None:
                self._positions = list(self.code.co_positions())
            position: tuple[Any, ...] = self._positions[offset // 2]
            if position[-1] is not None:
                return position
        return 0 if self.is_library else offset
