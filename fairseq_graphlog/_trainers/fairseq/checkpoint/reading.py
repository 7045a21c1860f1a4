"""Reads a checkpoint without switching off torch's safe loading."""

from __future__ import annotations

import argparse
import collections
import contextlib
import enum
import pickle
import re
import typing
from pathlib import Path
from typing import Any, Iterator, Mapping

import numpy
import omegaconf
import torch
from fairseq import checkpoint_utils
from fairseq.data import Dictionary
from fairseq.dataclass import FairseqDataclass
from fairseq.logging import meters

from ...._data.errors import InputError
from ...._data.text import one_line
from .. import compat

_REFUSED = re.compile(r"GLOBAL (\S+)")
_GENERICS = ("List", "Dict", "Tuple", "Optional", "Union")
_TRUST = "TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD=1"


@contextlib.contextmanager
def as_input_error(failure: str, advice: str = "") -> Iterator[None]:
    """Turn any error in the block into a one-line InputError: "failure (error); advice"."""
    try:
        yield
    except InputError:
        raise
    except Exception as error:
        message = f"{failure} ({full_error_line(error)})"
        raise InputError(f"{message}; {advice}" if advice else message) from error


def full_error_line(error: Exception) -> str:
    """Join all lines of the error, since `load_state_dict` gives its reason after the first."""
    return one_line(error, " ".join(str(error).split()))


def read_checkpoint(path: Path, overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Return fairseq's state, with its settings in `cfg` whichever version wrote it."""
    damaged = f"{path} is damaged, or is not a fairseq checkpoint"
    with as_input_error(damaged), allow_fairseq_types():
        try:
            state: dict[str, Any] = checkpoint_utils.load_checkpoint_to_cpu(str(path), overrides)
        except pickle.UnpicklingError as error:
            refused = _REFUSED.search(str(error))
            if refused is None and "but got" not in str(error):
                raise InputError(damaged) from error
            raise InputError(_refusal(path, refused and refused[1], error)) from error
        except KeyError as error:
            _refuse_if_unreadable(path)
            raise InputError(
                f"{path} is not a fairseq checkpoint, or needs a --user-dir that has {error}"
            ) from error
        except ModuleNotFoundError as error:
            raise InputError(
                f"{path} needs the module {error.name}: install it, or pass it as --user-dir"
            ) from error
        except Exception:
            _refuse_if_unreadable(path)
            raise
        cfg = compat.saved_config(state)
        if cfg is None or "model" not in state:
            raise InputError(f"{path} is not a fairseq checkpoint: it lacks settings or weights")
    # The optimizer's state is twice the model's size.
    return {**state, "cfg": cfg, "last_optimizer_state": None}


def _refuse_if_unreadable(path: Path) -> None:
    """After fairseq has failed on the file, raise an InputError if we can tell what it is."""
    content = torch.load(str(path), map_location="cpu")
    if not isinstance(content, Mapping):
        kind = type(content).__name__
        raise InputError(f"{path} is not a fairseq checkpoint: it holds only a {kind}")
    if content.get("cfg") is not None and not compat.has_config_groups():
        raise InputError(f"{path} was written by a later fairseq, and this one cannot read it")
    has_weights = any(map(_is_state_dict, [content, *content.values()]))
    if has_weights and compat.saved_config(content) is None:
        raise InputError(
            f"{path} is not a fairseq checkpoint but a bare state dict: weights without the "
            "settings that would build their model; load them into your model, and call "
            "fairseq_graphlog.trace"
        )


def _is_state_dict(value: Any) -> bool:
    """Tell if most values are tensors. A module's extra state need not be one."""
    items = value.values() if isinstance(value, Mapping) else ()
    return 2 * sum(map(torch.is_tensor, items)) > len(items)


def _refusal(path: Path, name: str | None, error: Exception) -> str:
    if name is None:
        kind = str(error).partition("but got ")[2].partition("\n")[0]
        return f"safe loading cannot rebuild the {kind} in {path}; if you trust it, set {_TRUST}"
    return (
        f"{path} holds {name}, which torch's safe loading does not allow; if you trust the file, "
        f"set {_TRUST}, or call torch.serialization.add_safe_globals([{name}]) in your --user-dir"
    )


@contextlib.contextmanager
def allow_fairseq_types() -> Iterator[None]:
    """Allow the classes that fairseq itself saves. Before torch 2.6 anything loads."""
    if torch.__version__ < "2.6":
        yield
        return
    allowed = torch.serialization.get_safe_globals()  # these must stay allowed
    with torch.serialization.safe_globals([each for each in _saved_types() if each not in allowed]):
        yield


def _saved_types() -> Iterator[Any]:
    """Yield only types that hold data: a pickle can call them, and some of fairseq's write."""
    yield from (argparse.Namespace, collections.defaultdict, dict, list, tuple, int, float, bool)
    yield from (str, (int, "builtins.long"), (str, "builtins.unicode"), (typing.Any, "typing.Any"))
    yield from ((getattr(typing, name), f"typing.{name}") for name in _GENERICS)
    yield from ((_any_type, f"{module}.getitem") for module in ("operator", "_operator"))
    for base in (Dictionary, FairseqDataclass, meters.Meter, enum.Enum):
        yield from _subclasses(base, "fairseq.")
    for meter in _subclasses(meters.Meter, "fairseq."):
        yield meter, f"fairseq.meters.{meter.__name__}"  # where they were until 0.10
    yield from _subclasses(omegaconf.base.Node, "omegaconf.")
    yield from _subclasses(omegaconf.base.Metadata, "omegaconf.")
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


def _subclasses(base: type, package: str) -> Iterator[type]:
    if base.__module__.startswith(package):
        yield base
    children: list[type] = base.__subclasses__()
    for child in children:
        yield from _subclasses(child, package)
