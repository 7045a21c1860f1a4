"""Builds a checkpoint's task and model on the CPU."""

from __future__ import annotations

import copy
import os
from pathlib import Path
from typing import Any, NamedTuple

from fairseq import checkpoint_utils, models, tasks

from ...._data.errors import InputError
from .moving import point_at, task_name, update_task
from .reading import explained, fairseq_allowed


class Built(NamedTuple):
    """A checkpoint that is ready to run."""

    cfg: Any
    task: Any
    model: Any
    folder: str  # where its dictionaries were found


def build(path: Path, state: dict[str, Any], data: str | None, scratch: Path) -> Built:
    """Without `data`, look for dictionaries beside the file, then where it was trained."""
    _check_registered(path, state["cfg"])
    trained_on = str(getattr(state["cfg"].task, "data", None) or "")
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
        update_task(cfg)
        point_at(cfg, folder, path.parent, scratch)
        weights = copy.copy(state["model"])  # fairseq renames and drops entries
        (model,), cfg, task = checkpoint_utils.load_model_ensemble_and_task(
            [str(path)], state={**state, "cfg": cfg, "model": weights}
        )
    for module in model.modules():
        # fairseq's fused encoder layer hides its parts, and raises on torch 2.
        if hasattr(module, "can_use_fastpath"):
            module.can_use_fastpath = False
    return Built(cfg, task, model.eval(), folder)


def _check_registered(path: Path, cfg: Any) -> None:
    architecture = getattr(cfg.model, "_name", None) or getattr(cfg.model, "arch", None)
    for kind, name, known in (
        ("task", task_name(cfg), tasks.TASK_REGISTRY),
        ("architecture", architecture, {*models.ARCH_MODEL_REGISTRY, *models.MODEL_REGISTRY}),
    ):
        if name is not None and name not in known:
            # Its user_dir is only named: to import it would run code of the file's choosing.
            user_dir = getattr(cfg.common, "user_dir", None)
            raise InputError(
                f"the {kind} {name!r} of {path} is not registered: pass its code as --user-dir DIR"
                + (f" (it was trained with {user_dir})" if user_dir else "")
            )
