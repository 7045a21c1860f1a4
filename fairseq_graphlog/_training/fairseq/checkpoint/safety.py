"""Keeps a checkpoint from running code while its model is built and called.

No list could say which settings a fork passes to `eval`, and most strings are not code. So
settings are judged where they are used: an audit hook hears of each text that is compiled, each
module that is run, each class that is unpickled and each process that is started.

The pickle itself may name only what holds data. On a torch whose own safe loading has holes, an
unpickler of ours sees to that.
"""

from __future__ import annotations

import argparse
import ast
import collections
import contextlib
import enum
import functools
import importlib
import linecache
import os
import pickle
import re
import site
import sys
import traceback
import types
import typing
from argparse import Namespace
from pathlib import Path
from types import CodeType, FrameType
from typing import Any, Callable, ClassVar, ContextManager, Iterable, Iterator, Mapping, NoReturn

import numpy
import torch
from fairseq import utils
from fairseq.data import Dictionary

from ...._data.messages import InputError
from ...._patching import intercepted, replaced
from .. import compat

_ARITHMETIC = (
    *(ast.Expression, ast.Constant, ast.Tuple, ast.List, ast.Set, ast.Dict, ast.Load),
    *(ast.BinOp, ast.UnaryOp, ast.operator, ast.unaryop),
)
# These only parse a text, or compile one that they wrote.
_CODE_GENERATORS = ("ast", "collections", "dataclasses", "inspect", "typing", "torch")
_PLACEHOLDER = re.compile(r"\{[^{}]*\}|%[dis]")
_WORD_OR_PATH = re.compile(r"[\w./-]*")
_REFUSED_CLASS = re.compile(r"GLOBAL (\S+)")
_MAX_QUOTED = 60  # characters of a setting, in an error

_ANY_CLASS = "TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD"
_GENERICS = ("List", "Dict", "Tuple", "Optional", "Union")
_OPCODES: Any = pickle._Unpickler.dispatch
_PYTHON_2 = {"__builtin__": "builtins"}  # as torch's pickle protocol writes it
# What torch's own safe loading allows, beside dtypes and the classes of tensors.
_BASICS = re.compile(
    r"collections\.(OrderedDict|Counter)|builtins\.(set|complex|bytearray)|_codecs\.encode"
    r"|torch\.(Size|device|nn\.parameter\.Parameter|serialization\._get_layout)"
    r"|torch\.(_utils\._rebuild_\w+|_tensor\._rebuild_from_type_v2)"
)
_ARRAYS = re.compile(r"numpy\.(ndarray|_?core\.(multiarray\._reconstruct|numeric\._frombuffer))")


@contextlib.contextmanager
def no_saved_code(overrides: Mapping[str, Any]) -> Iterator[None]:
    """Raise InputError in place of running code that any checkpoint read in the block chose.

    The values of `overrides` are the user's own, so they may be code.
    """
    guard = _Guard([each for each in overrides.values() if isinstance(each, str)])
    with contextlib.ExitStack() as stack:
        for patch in guard.patches():
            stack.enter_context(patch)
        sys.addaudithook(guard.audit)  # Python cannot remove it again
        stack.callback(guard.handlers.clear)
        try:
            yield
        finally:
            if guard.refusal is not None:  # fairseq may have caught it, or raised another
                raise guard.refusal


def trusted() -> ContextManager[None]:
    """Let `torch.load` rebuild any class in the block."""

    def load(original: Any, *args: Any, **kwargs: Any) -> Any:
        return original(*args, **{"weights_only": False, **kwargs})

    return intercepted(torch, "load", load)


class _Guard:
    """Knows the strings in the settings that have been read, and refuses to run them."""

    def __init__(self, own_texts: list[str]) -> None:
        self.refusal: InputError | None = None
        self.handlers: dict[str, Callable[..., None]] = {
            "compile": self._on_compile,
            "exec": self._on_exec,
            "os.system": self._on_process,
            "subprocess.Popen": lambda caller, _, words, *rest: self._on_process(caller, words),
            "pickle.find_class": self._on_unpickle,
        }
        self._own_texts = own_texts
        self._settings: dict[str, str] = {}  # a value, and the words that say which setting it is
        self._installed = _installed_folders()
        self._imports = _imports_under_way(sys._getframe())

    def audit(self, event: str, arguments: tuple[Any, ...]) -> None:
        if event in self.handlers:
            self.handlers[event](sys._getframe(1), *arguments)

    def patches(self) -> Iterator[ContextManager[None]]:
        """Yield replacements for the functions that Python does not audit."""
        yield from _everywhere(torch.load, functools.partial(self._load, torch.load))
        yield from _everywhere(utils.import_user_module, lambda args: None)  # ours is imported
        if not _allows_any_class():
            yield from _everywhere(torch.jit.load, self._load_script)  # old `torch.load` calls it
        with contextlib.suppress(ImportError):
            yield from _everywhere(importlib.import_module("hydra.utils")._locate, self._locate)
        configs = getattr(sys.modules.get("omegaconf"), "OmegaConf", None)
        for name in ("get_resolver", "_get_resolver"):
            if hasattr(configs, name):
                yield _intercepted_static(configs, name, self._get_resolver)

    def _load(self, original: Any, f: Any, map_location: Any = None, *_: Any, **kwargs: Any) -> Any:
        """Stand in for `torch.load`, and note the settings in what it returns."""
        path = getattr(f, "name", "a file") if hasattr(f, "read") else f
        load = original if _allows_any_class() else functools.partial(_load_safely, original)
        try:
            content = load(f, map_location=map_location, **kwargs)
        except pickle.UnpicklingError as error:
            if refused := _REFUSED_CLASS.search(str(error)):
                self._refuse_class(path, refused[1])
            if kind := str(error).partition("but got ")[2].partition("\n")[0]:
                self._refuse_class(path, kind)
            raise
        for key in ("cfg", "args") if isinstance(content, Mapping) else ():
            strings = _strings_in(content.get(key), "", set())
            # Old tasks and models each hold a copy of all settings. Name the model's.
            for name, value in sorted(strings, key=lambda each: not each[0].startswith("model.")):
                self._settings.setdefault(value.strip(), f"the setting {name} of {path}")
        return content

    def _on_compile(self, caller: FrameType, source: Any, filename: Any) -> None:
        package = str(caller.f_globals.get("__name__")).partition(".")[0]
        if package in _CODE_GENERATORS or self._is_importing(caller):
            return
        text = source.decode(errors="replace") if isinstance(source, bytes) else str(source)
        own = [*self._own_texts, *_string_literals(caller.f_code.co_filename)]
        # Bytes may declare an encoding, which `eval` obeys only if it was given bytes.
        if not (_is_arithmetic(source) and _is_arithmetic(text)) and not _is_made_of(text, own):
            self._refuse(text, "would be run as Python, but is not just literals and arithmetic")

    def _on_exec(self, caller: FrameType, code: CodeType) -> None:
        """Refuse a module that a setting names, or whose folder it names, unless it's installed."""
        file = os.path.realpath(code.co_filename)
        if code.co_filename.startswith("<") or file.startswith(self._installed):
            return
        names = {Path(file).name, Path(file).stem, Path(file).parent.name}
        for value in self._settings:
            if names.intersection([Path(value).name, *value.replace(":", ".").split(".")]):
                self._refuse(value, f"would import {file}")

    def _on_process(self, caller: FrameType, command: Any) -> None:
        """Refuse a command that a setting names, or into which it puts more than a word."""
        words = command if isinstance(command, (list, tuple)) else [command]
        line = " ".join(map(os.fsdecode, words))
        for value in filter(None, self._settings):
            if value in line and (value in line.split()[:1] or not _WORD_OR_PATH.fullmatch(value)):
                self._refuse(value, "would be run as a command")

    def _on_unpickle(self, caller: FrameType, module: str, name: str) -> None:
        if not (_allows_any_class() or _is_data(module, name) or self._is_importing(caller)):
            self._refuse_class("a pickle that the task or model reads", f"{module}.{name}")

    def _is_importing(self, caller: FrameType) -> bool:
        """Tell if a module is being imported, which `_on_exec` has allowed."""
        return _imports_under_way(caller) > self._imports

    def _load_script(self, *args: Any, **kwargs: Any) -> NoReturn:
        self._fail("a file that was to be loaded is a TorchScript program")

    def _locate(self, path: str) -> NoReturn:
        self._refuse(path, "would have hydra call what it names")

    def _get_resolver(self, original: Any, name: str) -> Any:
        def refuse(*args: Any, **kwargs: Any) -> NoReturn:
            self._refuse(f"${{{name}:", "would call one of omegaconf's resolvers")

        resolver = original(name)
        return resolver if resolver is None or name == "now" else refuse  # hydra needs the time

    def _refuse(self, text: str, effect: str) -> NoReturn:
        """Name the setting that is this text, or else the longest that it holds or is part of."""
        text = text.strip()
        related = [each for each in self._settings if text in each or _is_part(each, text)]
        value = max(related, key=lambda each: (each == text, len(each)), default=text)
        quoted = repr(value[:_MAX_QUOTED]) + ("..." if len(value) > _MAX_QUOTED else "")
        self._fail(f"{self._settings.get(value, 'a text')} ({quoted}) {effect}")

    def _refuse_class(self, holder: Any, name: str) -> NoReturn:
        advice = f"set {_ANY_CLASS}=1"
        is_class = name.replace(".", "").isidentifier()
        if is_class and hasattr(torch.serialization, "add_safe_globals"):
            advice += f", or call torch.serialization.add_safe_globals([{name}]) in your --user-dir"
        self._fail(f"{holder} holds {name}, which torch's safe loading does not allow", advice)

    def _fail(self, reason: str, advice: str = "pass --trust") -> NoReturn:
        line = " ".join(f"{reason}; if you trust the file, {advice}".splitlines())
        self.refusal = self.refusal or InputError(line)
        raise self.refusal


def _strings_in(value: Any, name: str, seen: set[int]) -> Iterator[tuple[str, str]]:
    """Yield the dotted name and value of each string in a config. Resolve no interpolation."""
    if isinstance(value, (str, bytes)):
        yield name, value if isinstance(value, str) else value.decode(errors="replace")
    elif id(value) not in seen:
        seen.add(id(value))
        if isinstance(value, Namespace):
            value = vars(value)
        elif type(value).__module__.startswith("omegaconf."):
            parts = getattr(value, "__dict__", {})
            yield from _strings_in(parts.get("_content", parts.get("_val")), name, seen)
        if isinstance(value, (dict, list, tuple)):
            for key, each in value.items() if isinstance(value, dict) else enumerate(value):
                yield from _strings_in(each, f"{name}.{key}" if name else str(key), seen)


def _is_arithmetic(source: Any) -> bool:
    try:
        tree = ast.parse(source, mode="eval")
    except (SyntaxError, ValueError, TypeError):
        return False
    return all(isinstance(each, _ARITHMETIC) for each in ast.walk(tree))


def _is_part(value: str, text: str) -> bool:
    """Tell if a text holds a value, and not just by chance, as `open` holds `en`."""
    if value.isidentifier():
        return value in re.findall(r"\w+", text)
    return value in text and any(map(str.isalpha, value))


def _is_made_of(text: str, pieces: Iterable[str]) -> bool:
    """Tell if a text is only these pieces and numbers, as a model's own `f"self.layer{i}"` is."""
    longest_first = sorted(filter(None, map(str.strip, pieces)), key=len, reverse=True)
    return not re.sub("|".join([*map(re.escape, longest_first), r"[\d\s]"]), "", text)


@functools.lru_cache(maxsize=None)
def _string_literals(file: str) -> list[str]:
    """Return the strings that a source file holds, with templates cut at their placeholders."""
    nodes = ast.walk(ast.parse("".join(linecache.getlines(file))))
    values = [each.value for each in nodes if isinstance(each, ast.Constant)]
    strings = [each for each in values if isinstance(each, str)]
    return [piece for each in strings for piece in (each, *_PLACEHOLDER.split(each))]


def _imports_under_way(frame: FrameType) -> int:
    """Count the frames of Python's import system among a frame's callers."""
    files = (each.f_code.co_filename for each, _ in traceback.walk_stack(frame))
    return sum(each.startswith("<frozen importlib") for each in files)


def _installed_folders() -> tuple[str, ...]:
    """Return the folders of Python's libraries, and of the packages that are already imported."""
    folders = [os.path.dirname(os.__file__), *site.getsitepackages(), site.getusersitepackages()]
    for name, module in list(sys.modules.items()):
        if "." not in name:
            folders += getattr(module, "__dict__", {}).get("__path__") or ()
    return tuple(os.path.join(os.path.realpath(each), "") for each in folders)


def _everywhere(function: Any, stand_in: Any) -> Iterator[ContextManager[None]]:
    """Replace a function in its own module, and in each that has imported it by name."""
    name = function.__name__
    for module in list(sys.modules.values()):
        if getattr(module, "__dict__", {}).get(name) is function:
            yield replaced(module, name, stand_in)


@contextlib.contextmanager
def _intercepted_static(owner: Any, name: str, wrapper: Callable[..., Any]) -> Iterator[None]:
    """Like `intercepted`, for a static or class method."""
    original = vars(owner)[name]
    setattr(owner, name, functools.partial(wrapper, getattr(owner, name)))
    try:
        yield
    finally:
        setattr(owner, name, original)


def _allows_any_class() -> bool:
    """Tell if the user has switched safe loading off, in the way that torch 2.6 reads it."""
    return os.environ.get(_ANY_CLASS, "").lower() in ("1", "y", "yes", "true")


def _load_safely(load: Callable[..., Any], file: Any, **options: Any) -> Any:
    """Call `torch.load`, whatever unpickler its caller chose. Raise UnpicklingError as 2.6 does."""
    options = {**options, "pickle_module": None, "weights_only": True}
    if torch.__version__ < "2.6":  # its own safe loading has holes, and cannot rebuild settings
        with replaced(torch.serialization, "pickle", _PICKLE):  # 1.13 ignores `pickle_module`
            return load(file, **{**options, "weights_only": False})
    allowed = torch.serialization.get_safe_globals()  # these must stay allowed
    with torch.serialization.safe_globals([each for each in _saved_types() if each not in allowed]):
        return load(file, **options)


def _is_data(module: str, name: str) -> bool:
    """Tell if a pickle that Python's own unpickler reads, such as a vocabulary, may name this."""
    is_array = _ARRAYS.fullmatch(f"{module}.{name}") is not None
    return is_array or _find(module, name) not in (None, _any_type)


def _find(module: str, name: str) -> Any:
    """Return what a pickle gets for this name, or None if it is not allowed. Import nothing."""
    module = _PYTHON_2.get(module, module)
    path = f"{module}.{name}"
    found = getattr(sys.modules.get(module), "__dict__", {}).get(name)
    is_tensor_type = isinstance(found, type) and name.endswith("Tensor")
    if _BASICS.fullmatch(path) or (
        module == "torch" and (is_tensor_type or isinstance(found, torch.dtype))
    ):
        return found
    added: list[Any] = getattr(torch.serialization, "get_safe_globals", list)()  # from torch 2.4 on
    for each in (*_saved_types(), *added):
        value, label = each if isinstance(each, tuple) else (each, None)
        if path == (label or f"{value.__module__}.{value.__qualname__}"):
            return value
    return None


class _Unpickler(pickle._Unpickler):
    """Rebuilds only what `_find` allows. It is the Python one, whose opcodes can be replaced."""

    stack: list[Any]

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._globals: list[Any] = []

    def find_class(self, module: str, name: str) -> Any:
        found = _find(module, name)
        if found is None:
            raise pickle.UnpicklingError(f"GLOBAL {_PYTHON_2.get(module, module)}.{name}")
        self._globals.append(found)
        return found

    def _build(self) -> None:
        """Set an object's attributes, but not those of a class or a function that it named."""
        if any(self.stack[-2] is each for each in self._globals):
            raise pickle.UnpicklingError("expected an object, but got a change to a class")
        _OPCODES[pickle.BUILD[0]](self)

    dispatch: ClassVar[Any] = {**_OPCODES, pickle.BUILD[0]: _build}


_PICKLE = types.SimpleNamespace(
    __name__=__name__,
    Unpickler=_Unpickler,
    UnpicklingError=pickle.UnpicklingError,
    load=lambda file, **options: _Unpickler(file, **options).load(),
)


def _saved_types() -> Iterator[Any]:
    """Yield only types that hold data: a pickle can call them, and some of fairseq's write."""
    yield from (argparse.Namespace, collections.defaultdict, dict, list, tuple, int, float, bool)
    yield from (str, (int, "builtins.long"), (str, "builtins.unicode"), (typing.Any, "typing.Any"))
    yield from ((getattr(typing, name), f"typing.{name}") for name in _GENERICS)
    yield from ((_any_type, f"{module}.getitem") for module in ("operator", "_operator"))
    meter = compat.find("logging.meters:Meter")
    for base in (Dictionary, compat.find("dataclass:FairseqDataclass"), meter, enum.Enum):
        yield from _subclasses(base, "fairseq.")
    for each in _subclasses(meter, "fairseq."):
        yield each, f"fairseq.meters.{each.__name__}"  # where they were until 0.10
    for name in ("Node", "Metadata"):
        yield from _subclasses(getattr(sys.modules.get("omegaconf.base"), name, None), "omegaconf.")
    scalar = numpy.float64(0).__reduce__()[0]  # a best score is often one
    yield from ((scalar, f"numpy.{core}.multiarray.scalar") for core in ("core", "_core"))
    yield from (numpy.dtype, *(type(numpy.dtype(code)) for code in "efdil?"))


def _any_type(generic: Any, parameters: Any) -> Any:
    """Replace the `operator.getitem` that rebuilds a setting's type, such as `List[float]`.

    The real one would let a file index any object. omegaconf does not need the exact type.
    """
    if not any(generic is getattr(typing, name) for name in _GENERICS):
        raise pickle.UnpicklingError("GLOBAL operator.getitem is allowed only on types")
    return typing.Any


def _subclasses(base: type | None, package: str) -> Iterator[type]:
    """Yield a class and its descendants in a package. The base is None if this fairseq lacks it."""
    if base is None:
        return
    if base.__module__.startswith(package):
        yield base
    children: list[type] = base.__subclasses__()
    for child in children:
        yield from _subclasses(child, package)
