"""What a checkpoint's pickle may name, and a `torch.load` that keeps to it on any torch."""

from __future__ import annotations

import argparse
import collections
import enum
import os
import pickle
import re
import sys
import types
import typing
from typing import Any, Callable, ClassVar, Iterator

import numpy
import torch
from fairseq.data import Dictionary

from ...guarded import replaced
from .. import compat

ANY_CLASS = "TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD"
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


def allows_any_class() -> bool:
    """Tell if the user has switched safe loading off, in the way that torch 2.6 reads it."""
    return os.environ.get(ANY_CLASS, "").lower() in ("1", "y", "yes", "true")


def load_safely(load: Callable[..., Any], file: Any, **options: Any) -> Any:
    """Call `torch.load`, whatever unpickler its caller chose. Raise UnpicklingError as 2.6 does."""
    options = {**options, "pickle_module": None, "weights_only": True}
    if torch.__version__ < "2.6":  # its own safe loading has holes, and cannot rebuild settings
        with replaced(torch.serialization, "pickle", _PICKLE):  # 1.13 ignores `pickle_module`
            return load(file, **{**options, "weights_only": False})
    allowed = torch.serialization.get_safe_globals()  # these must stay allowed
    with torch.serialization.safe_globals([each for each in _saved_types() if each not in allowed]):
        return load(file, **options)


def is_data(module: str, name: str) -> bool:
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
