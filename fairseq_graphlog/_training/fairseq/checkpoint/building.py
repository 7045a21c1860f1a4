"""Builds a checkpoint's task and model on the CPU."""

from __future__ import annotations

import copy
import os
from pathlib import Path
from typing import Any, NamedTuple

from fairseq import models, tasks

from ...._data.messages import InputError
from .. import compat
from .reading import as_input_error
from .settings import first_path, relocate_paths, task_name, upgrade, upgrade_on_load


class LoadedCheckpoint(NamedTuple):
    """A checkpoint that is ready to run."""

    cfg: Any
    task: Any
    model: Any
    folder: str  # where its dictionaries were found
    dropped: list[str]  # the settings that this fairseq does not know


def build(path: Path, state: dict[str, Any], data: str | None, scratch: Path) -> LoadedCheckpoint:
    """Build with the dictionaries in `data`, else those beside the file or its training data."""
    _check_registered(path, state["cfg"])
    trained_on = str(compat.setting(state["cfg"], "task.data") or "")
    failure = f"could not build the model of {path}"
    if data is not None:
        with as_input_error(f"{failure} with the dictionaries in {data}"):
            return _build(path, state, data, scratch)
    with as_input_error(failure, "put its dictionaries beside it, or pass its data as --data DIR"):
        try:
            return _build(path, state, str(path.parent), scratch)
        except Exception:
            if not os.path.exists(first_path(trained_on)):
                raise
        return _build(path, state, trained_on, scratch)


def _build(path: Path, state: dict[str, Any], folder: str, scratch: Path) -> LoadedCheckpoint:
    cfg = copy.deepcopy(state["cfg"])
    dropped = upgrade(cfg)
    relocate_paths(cfg, folder, path.parent, scratch)
    weights = copy.copy(state["model"])  # fairseq renames and drops entries
    with upgrade_on_load(dropped):
        model, cfg, task = compat.load_model(str(path), {**state, "model": weights}, cfg)
    for module in model.modules():
        # fairseq's fused encoder layer hides its parts, and raises on torch 2.
        if hasattr(module, "can_use_fastpath"):
            module.can_use_fastpath = False
    return LoadedCheckpoint(cfg, task, model.eval(), folder, dropped)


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
