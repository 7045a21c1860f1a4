"""Reads a checkpoint and builds its task and model on the CPU, or says what is wrong with it."""

from __future__ import annotations

import contextlib
import copy
import functools
import os
import pickle
from pathlib import Path
from typing import Any, Iterator, Mapping, NamedTuple

import torch
from fairseq import checkpoint_utils, models, tasks

from ...._data.messages import InputError, one_line
from .. import compat
from .settings import first_path, relocate_paths, task_name, upgrade, upgrade_on_load


class LoadedCheckpoint(NamedTuple):
    """A checkpoint that is ready to run."""

    cfg: Any
    task: Any
    model: Any
    folder: str  # where its dictionaries were found
    dropped: list[str]  # the settings that this fairseq does not know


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


def build(
    path: Path, state: dict[str, Any], data: str | None, *, scratch: Path
) -> LoadedCheckpoint:
    """Build with the dictionaries in `data`, else those beside the file or its training data."""
    _check_registered(path, state["cfg"])
    trained_on = str(compat.setting(state["cfg"], "task.data") or "")
    failure = f"could not build the model of {path}"
    build_in = functools.partial(_build, path, state, scratch=scratch)
    if data is not None:
        with as_input_error(f"{failure} with the dictionaries in {data}"):
            return build_in(data)
    with as_input_error(failure, "put its dictionaries beside it, or pass its data as --data DIR"):
        try:
            return build_in(str(path.parent))
        except Exception:
            if not os.path.exists(first_path(trained_on)):
                raise
        return build_in(trained_on)


def _build(path: Path, state: dict[str, Any], folder: str, *, scratch: Path) -> LoadedCheckpoint:
    cfg = copy.deepcopy(state["cfg"])
    dropped = upgrade(cfg)
    relocate_paths(cfg, folder, path.parent, scratch=scratch)
    weights = copy.copy(state["model"])  # fairseq renames and drops entries
    with upgrade_on_load(dropped):
        model, cfg, task = compat.load_model(str(path), {**state, "model": weights}, cfg)
    compat.unfuse(model)
    return LoadedCheckpoint(cfg, task, model.eval(), folder=folder, dropped=dropped)


def _check_registered(path: Path, cfg: Any) -> None:
    architecture = compat.setting(cfg, "model._name") or compat.setting(cfg, "model.arch")
    for kind, name, known in (
        ("task", task_name(cfg), tasks.TASK_REGISTRY),
        ("architecture", architecture, {*models.ARCH_MODEL_REGISTRY, *models.MODEL_REGISTRY}),
    ):
        if name is not None and name not in known:
            # Never import its user_dir: that would run code that the file chooses.
            user_dir = compat.setting(cfg, "common.user_dir")
            raise InputError(
                f"the {kind} {name!r} of {path} is not registered: pass its code as --user-dir DIR"
                + (f" (it was trained with {user_dir})" if user_dir else "")
            )
