"""Reads a checkpoint, and says what is wrong with a file that is not one."""

from __future__ import annotations

import contextlib
import pickle
from pathlib import Path
from typing import Any, Iterator, Mapping

import torch
from fairseq import checkpoint_utils

from ...._data.messages import InputError, one_line
from .. import compat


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
    with as_input_error(damaged):
        try:
            state: dict[str, Any] = checkpoint_utils.load_checkpoint_to_cpu(str(path), overrides)
        except pickle.UnpicklingError as error:
            raise InputError(damaged) from error
        except KeyError as error:
            _refuse_if_unreadable(path)
            raise InputError(
                f"{path} is not a fairseq checkpoint, or needs a --user-dir or a fork that has "
                f"{error}. This is {compat.imported_fairseq()}"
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
