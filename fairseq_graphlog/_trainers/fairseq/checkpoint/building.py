"""Builds a checkpoint's task and model on the CPU."""

from __future__ import annotations

import copy
import os
from pathlib import Path
from typing import Any, NamedTuple

from fairseq import models, tasks

from ...._data.errors import InputError
from .. import compat
from .moving import point_at, task_name
from .reading import explained, fairseq_allowed
from .upgrading import upgrade, upgrading_when_read


class Built(NamedTuple):
    """A checkpoint that is ready to run."""

    cfg: Any
    task: Any
    model: Any
    folder: str  # where its dictionaries were found
    dropped: list[str]  # the settings that this fairseq does not know


def build(path: Path, state: dict[str, Any], data: str | None, scratch: Path) -> Built:
    """Without `data`, look for dictionaries beside the file, then where it was trained."""
    _check_registered(path, state["cfg"])
    trained_on = str(compat.setting(state["cfg"], "task.data") or "")
    failure = f"could not build the model of {path}"
    if data is not None:
        with explained(f"{failure} with the dictionaries in {data}"):
            return _build(path, state, data, scratch)
    with explained(failure, "put its dictionaries beside it, or pass its data as --data DIR"):
        try:
            return _build(path, state, str(path.parent), scratch)
        except Exception:
            if not os.path.isdir(trained_on.split(os.pathsep)[0]):
                raise
        return _build(path, state, trained_on, scratch)


def _build(path: Path, state: dict[str, Any], folder: str, scratch: Path) -> Built:
    with fairseq_allowed():  # a model may load the one that it was fine-tuned from
        cfg = copy.deepcopy(state["cfg"])
        dropped = upgrade(cfg)
        point_at(cfg, folder, path.parent, scratch)
        weights = copy.copy(state["model"])  # fairseq renames and drops entries
        with upgrading_when_read(dropped):
            model, cfg, task = compat.load_model(str(path), {**state, "model": weights}, cfg)
    for module in model.modules():
        # fairseq's fused encoder layer hides its parts, and raises on torch 2.
        if hasattr(module, "can_use_fastpath"):
            module.can_use_fastpath = False
    return Built(cfg, task, model.eval(), folder, dropped)


def _check_registered(path: Path, cfg: Any) -> None:
    architecture = compat.setting(cfg, "model._name") or compat.setting(cfg, "model.arch")
    for kind, name, known in (
        ("task", task_name(cfg), tasks.TASK_REGISTRY),
        ("architecture", architecture, {*models.ARCH_MODEL_REGISTRY, *models.MODEL_REGISTRY}),
    ):
        if name is not None and name not in known:
            # Its user_dir is only named: to import it would run code of the file's choosing.
            user_dir = compat.setting(cfg, "common.user_dir")
            raise InputError(
                f"the {kind} {name!r} of {path} is not registered: pass its code as --user-dir DIR"
                + (f" (it was trained with {user_dir})" if user_dir else "")
            )
