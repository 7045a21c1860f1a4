"""Reads a checkpoint with torch's safe loading left as the user has it."""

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
from .. import compat

_REFUSED = re.compile(r"GLOBAL (\S+)")
_GENERICS = ("List", "Dict", "Tuple", "Optional", "Union")
_TRUST = "TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD=1"


@contextlib.contextmanager
def explained(failure: str, advice: str = "") -> Iterator[None]:
    """Turn whatever fairseq raises into one line."""
    try:
        yield
    except InputError:
        raise
    except Exception as error:
        raise InputError(f"{failure} ({in_one_line(error)}){advice and '; '}{advice}") from error


def in_one_line(error: Exception) -> str:
    text = " ".join(str(error).split())
    text = text if len(text) <= 300 else f"{text[:300]}..."
    return f"{type(error).__name__}: {text}" if text else type(error).__name__


def read_checkpoint(path: Path, overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Return fairseq's state, with its settings in `cfg` whichever version wrote it."""
    with explained(f"{path} is damaged, or is no checkpoint of fairseq"), fairseq_allowed():
        try:
            state: dict[str, Any] = checkpoint_utils.load_checkpoint_to_cpu(str(path), overrides)
        except pickle.UnpicklingError as error:
            refused = _REFUSED.search(str(error))
            if refused is None and "but got" not in str(error):
                raise InputError(f"{path} is damaged, or is no checkpoint of fairseq") from error
            raise InputError(_refusal(path, refused and refused[1], error)) from error
        except KeyError as error:
            _refuse_if_unreadable(path)
            raise InputError(
                f"{path} is no checkpoint of fairseq, or needs a --user-dir that has {error}"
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
            raise InputError(f"{path} is no checkpoint of fairseq: it lacks settings or weights")
    # The optimizer's state is twice the model's size.
    return {**state, "cfg": cfg, "last_optimizer_state": None}


def _refuse_if_unreadable(path: Path) -> None:
    """fairseq has failed on the file. Read it again, and say what it is if that can be told."""
    content = torch.load(str(path), map_location="cpu")
    if not isinstance(content, Mapping):
        kind = type(content).__name__
        raise InputError(f"{path} is no checkpoint of fairseq: it holds only a {kind}")
    if content.get("cfg") is not None and not compat.has_config_groups():
        raise InputError(f"{path} was written by a later fairseq, and this one cannot read it")
    has_weights = any(map(_is_state_dict, [content, *content.values()]))
    if has_weights and compat.saved_config(content) is None:
        raise InputError(
            f"{path} is no checkpoint of fairseq but a bare state dict: weights without the "
            "settings that would build their model; load them into your model, and call "
            "fairseq_graphlog.trace"
        )


def _is_state_dict(value: Any) -> bool:
    """A module's extra state need not be a tensor."""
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
def fairseq_allowed() -> Iterator[None]:
    """Allow the classes that fairseq itself saves. Before torch 2.6 anything loads."""
    if torch.__version__ < "2.6":
        yield
        return
    users = torch.serialization.get_safe_globals()  # these must stay allowed afterwards
    with torch.serialization.safe_globals([each for each in _saved_types() if each not in users]):
        yield


def _saved_types() -> Iterator[Any]:
    """Only holders of data: a pickle can call any allowed class, and some of fairseq's write."""
    yield from (argparse.Namespace, collections.defaultdict, dict, list, tuple, int, float, bool)
    yield from (str, (int, "builtins.long"), (str, "builtins.unicode"), (typing.Any, "typing.Any"))
    yield from ((getattr(typing, name), f"typing.{name}") for name in _GENERICS)
    yield from ((_any_type, f"{module}.getitem") for module in ("operator", "_operator"))
    for base in (Dictionary, FairseqDataclass, meters.Meter, enum.Enum):
        yield from _family(base, "fairseq.")
    for meter in _family(meters.Meter, "fairseq."):
        yield meter, f"fairseq.meters.{meter.__name__}"  # where they were until 0.10
    yield from _family(omegaconf.base.Node, "omegaconf.")
    yield from _family(omegaconf.base.Metadata, "omegaconf.")
    scalar = numpy.float64(0).__reduce__()[0]  # a best score is often one
    yield from ((scalar, f"numpy.{core}.multiarray.scalar") for core in ("core", "_core"))
    yield from (numpy.dtype, *(type(numpy.dtype(code)) for code in "efdil?"))


def _any_type(generic: Any, parameters: Any) -> Any:
    """Stands in for the `operator.getitem` that rebuilds the type of a setting, as `List[float]`.

    The real one would let a file index any object. omegaconf does without the exact type.
    """
    if not any(generic is getattr(typing, name) for name in _GENERICS):
        raise pickle.UnpicklingError("GLOBAL operator.getitem is allowed only on types")
    return typing.Any


def _family(base: type, package: str) -> Iterator[type]:
    if base.__module__.startswith(package):
        yield base
    children: list[type] = base.__subclasses__()
    for child in children:
        yield from _family(child, package)
