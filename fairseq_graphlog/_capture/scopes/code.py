"""What is known of a function's code, its `# graphlog: ignore` comments, and its frames."""

from __future__ import annotations

import dis
import functools
import inspect
import linecache
import os
import re
import sys
import sysconfig
import tokenize
import zlib
from pathlib import Path
from types import CodeType, FrameType
from typing import Any, Callable, Dict, FrozenSet, Iterator, Sequence

import torch

from ..._data.findings import CommentedLocation, parse_kind
from ..._data.messages import InputError
from ..._log import logger
from ..compat import compiled, private, wrappers

_TORCH = os.path.dirname(torch.__file__) + os.sep
_LIBRARY_FOLDERS = (_TORCH, str(Path(__file__).parents[2]) + os.sep)
_STANDARD_LIBRARY = os.path.dirname(os.__file__) + os.sep
_INSTALL_FOLDERS = frozenset({"site-packages", "dist-packages"})
_COMMANDS = sysconfig.get_path("scripts")  # where an installer puts a package's commands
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
CALL_WRAPPERS = frozenset({"__call__", "_wrapped_call_impl"})
HOOKED_METHODS = CALL_WRAPPERS | {"_call_impl"}  # a module that is entered by these runs its hooks
ENTRY_METHODS = HOOKED_METHODS | {"forward"}
_DISPATCH_DEPTH = 4  # frames: handle_torch_function lies in between, and on 1.13 one more
_RESUMABLE = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR
_SEES_OWN_LOCALS = frozenset({"locals", "vars", "exec", "eval"})
_LOCALS_ARE_SNAPSHOTS = sys.version_info < (3, 13)
_ALL = "*"  # in place of a name
_SHOWN_KINDS = (int, float, str)
KindsByLine = Dict[int, FrozenSet[str]]
_COMMENT = re.compile(r"#\s*graphlog\s*:\s*ignore\s*(?:\[([^\]]*)\])?", re.IGNORECASE)
_NO_CODE = (tokenize.COMMENT, tokenize.NL, tokenize.INDENT, tokenize.DEDENT)
_known: dict[str, tuple[Sequence[str], KindsByLine]] = {}  # by file, with the lines that were read


def block_variables(frame: FrameType) -> dict[str, Any]:
    """Copy the variables of the user's own block, even if that refreshes its `locals()`."""
    return local_variables(frame) or dict(frame.f_locals)


def local_variables(frame: FrameType) -> dict[str, Any]:
    """Copy a frame's variables without keeping them alive or disturbing its `locals()`."""
    variables: dict[str, Any] = local_variable(frame, _ALL) or {}
    return variables


def local_variable(frame: FrameType, name: str) -> Any:
    """Return one of a frame's variables, or None."""
    code = frame.f_code
    is_snapshot = _LOCALS_ARE_SNAPSHOTS and code.co_flags & inspect.CO_OPTIMIZED
    is_torchs = code is private.CALL_IMPL or code is private.HOOK_RUNNER  # asked for each module
    if is_snapshot and not is_torchs and _sees_own_locals(code):
        return None
    variables = frame.f_locals
    taken = dict(variables) if name is _ALL else variables.get(name)
    if is_snapshot and sys.gettrace() is None:  # a debugger would write the emptied one back
        variables.clear()
    return taken


def _sees_own_locals(code: CodeType) -> bool:
    return not _SEES_OWN_LOCALS.isdisjoint(code.co_names) and _loads_such_a_builtin(code)


@functools.lru_cache(maxsize=256)
def _loads_such_a_builtin(code: CodeType) -> bool:
    """Tell the builtin `eval` from the method in `model.eval()`."""
    loaded = (each.argval for each in dis.get_instructions(code) if each.opname == "LOAD_GLOBAL")
    return not _SEES_OWN_LOCALS.isdisjoint(loaded)


def running_frame(code: CodeType, caller: FrameType) -> FrameType | None:
    """Return the frame of the torch function with this code, if it has just called the mode."""
    frame: FrameType | None = caller
    for _ in range(_DISPATCH_DEPTH):
        if frame is None or frame.f_code is code:
            return frame
        frame = frame.f_back
    return None


def is_library(file: str) -> bool:
    is_standard = file.startswith(_STANDARD_LIBRARY) and "-packages" not in file
    is_standard |= os.path.basename(file) == "typing_extensions.py"  # its `deprecated`
    is_trainer = any(_is_in_package(file, *each) for each in _TRAINERS.items())
    return is_standard or is_trainer or file.startswith(_LIBRARY_FOLDERS)


@functools.lru_cache(maxsize=4096)
def is_own(file: str) -> bool:
    """Tell whether a file is the user's to edit. So is fairseq, of which most users have a fork."""
    folder = os.path.dirname(file)
    is_installed = folder == _COMMANDS or not _INSTALL_FOLDERS.isdisjoint(folder.split(os.sep))
    if is_installed and not _is_in_package(file, "fairseq"):
        return False
    return not (file.startswith("<frozen ") or is_library(file) or wrappers.is_wrapper_code(file))


def _is_in_package(file: str, name: str, start: str = "") -> bool:
    package = sys.modules.get(name)
    folders = vars(package).get("__path__", ()) if package else ()
    return any(file.startswith(os.path.join(folder, start)) for folder in folders)


@functools.lru_cache(maxsize=1024)
def _path_in_package(file: str) -> str:
    folder, path = os.path.split(file)
    while folder and os.path.isfile(os.path.join(folder, "__init__.py")):
        folder, package = os.path.split(folder)
        if not package:
            break
        path = f"{package}/{path}"
    return path


def _cell_name(file: str) -> str:
    """Return a name such as `In[3]` if this is a cell's file, whose own name is a hash."""
    get_shell = getattr(sys.modules.get("IPython"), "get_ipython", lambda: None)
    describe = getattr(getattr(get_shell(), "compile", None), "format_code_name", lambda _: None)
    return str(named[1]) if (named := describe(file)) else ""


def location_of(file: str, line: int, accepted: KindsByLine) -> str:
    """Return `package/file.py:line`, with the kinds that a comment accepts there."""
    location = f"{_cell_name(file) or _path_in_package(file)}:{line}"
    if kinds := accepted.get(line):
        location = CommentedLocation(location)
        location.kinds = kinds
    return location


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
        self.is_own = is_own(code.co_filename)
        self.is_decorator = not code.co_argcount and bool(code.co_flags & inspect.CO_VARARGS)
        self.is_resumable = bool(code.co_flags & _RESUMABLE)
        self.is_named = not (self.is_library or self.is_resumable or self.name.startswith("<"))
        first = code.co_varnames[0] if code.co_argcount else None
        may_have_receiver = first == "self" or self.name == "forward"
        self.receiver = first if may_have_receiver and not self.is_resumable else None
        self.is_helper = self.is_named and self.name not in ENTRY_METHODS  # it may get a box
        self.may_run_compiled = compiled.is_wrapper(code)
        self._by_offset: dict[int, tuple[int, str, str]] = {}
        self._positions: list[Any] | None = None

    def position(self, frame: FrameType) -> tuple[int, str, str]:
        """Return a hash of the expression that the frame is at, its source and its location.

        All of a library's function counts as one expression, whose hash is the code's `id`.
        """
        offset = frame.f_lasti
        position = self._by_offset.get(offset)
        if position is None:
            location = location_of(self.code.co_filename, frame.f_lineno, self._accepted)
            source = str(location).rpartition("/")[2]
            expression = self.id if self.is_library else hash((self.id, self._expression(offset)))
            position = self._by_offset[offset] = (expression, source, location)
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
        """Identify the expression at an offset."""
        # From 3.11 on, a call's offset shifts once the interpreter has specialised it.
        if sys.version_info >= (3, 11):
            if self._positions is None:
                self._positions = list(self.code.co_positions())
            position: tuple[Any, ...] = self._positions[offset // 2]
            if position[-1] is not None:
                return position
        return offset


def code_cache(size: int | None) -> Callable[[CodeType], Code]:
    """Return `Code` with a cache. It goes by identity: code in two files may compare equal."""
    cached = functools.lru_cache(size)(lambda _, code: Code(code))
    return lambda code: cached(id(code), code)


def accepted_in(file: str) -> KindsByLine:
    """Return the kinds that are accepted on each line. A comment covers its whole statement."""
    try:
        linecache.checkcache(file)
        lines = linecache.getlines(file)  # it also holds a notebook's cells
        if file not in _known or _known[file][0] is not lines:
            has_comment = "graphlog" in (text := "".join(lines)).lower() and _COMMENT.search(text)
            _known[file] = lines, _read(file, lines) if has_comment else {}
    except (SyntaxError, ValueError, tokenize.TokenError):  # it is no longer what was imported
        return {}
    return _known[file][1]


def _read(file: str, lines: Sequence[str]) -> KindsByLine:
    found: KindsByLine = {}
    first = 0  # the line on which the present statement began
    kinds: frozenset[str] = frozenset()
    for token in tokenize.generate_tokens(iter(lines).__next__):
        line = token.start[0]
        if token.type == tokenize.COMMENT:
            named = frozenset(_kinds(token.string, f"{file}:{line}"))
            if first:
                kinds |= named
            elif named:
                logger.warning("%s:%d: put this comment after the code that it is for", file, line)
        elif token.type == tokenize.NEWLINE:
            if kinds:
                found.update(dict.fromkeys(range(first, line + 1), kinds))
            first, kinds = 0, frozenset()
        elif not first and token.type not in _NO_CODE:
            first = line
    return found


def _kinds(comment: str, place: str) -> Iterator[str]:
    for match in _COMMENT.finditer(comment):
        words = [each for each in (match[1] or "").split(",") if each.strip()]
        if not words:
            logger.warning("%s: name a kind, as in `# graphlog: ignore[no gradient]`", place)
        for word in words:
            try:
                yield parse_kind(word)
            except InputError as error:
                logger.warning("%s: %s", place, error)
