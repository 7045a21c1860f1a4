"""Adapts the settings of a checkpoint from another version of fairseq to this one."""

from __future__ import annotations

import contextlib
import dataclasses
import os
import typing
from argparse import Namespace
from typing import Any, Iterator

from fairseq import checkpoint_utils, models, registry, tasks
from omegaconf import DictConfig, open_dict

from ...guarded import replaced
from .. import compat


def upgrade(cfg: Any, prefix: str = "") -> list[str]:
    """Change the settings in place, and return the names of those that had to be dropped.

    A fine-tuned model holds the whole config of its pretraining, which is upgraded too.
    """
    if not isinstance(cfg, DictConfig):  # nothing checks the keys of a Namespace
        return []
    _mark_fine_tuning(cfg)
    dropped: list[str] = []
    for name, schemas in (
        ("task", tasks.TASK_DATACLASS_REGISTRY),
        ("model", models.MODEL_DATACLASS_REGISTRY),
        ("criterion", registry.REGISTRIES["criterion"]["dataclass_registry"]),
    ):
        group = getattr(cfg, name, None)
        if isinstance(group, DictConfig) and getattr(group, "_name", None) in schemas:
            dropped += _drop_unknown(group, schemas[group["_name"]], f"{prefix}{name}.")
    for name, nested in settings_in(getattr(cfg, "model", None)):
        if isinstance(nested, DictConfig) and "model" in nested:
            dropped += upgrade(nested, f"{prefix}model.{name}.")
    return dropped


@contextlib.contextmanager
def upgrade_on_load(dropped: list[str]) -> Iterator[None]:
    """Also upgrade checkpoints that the model loads, such as the one it was fine-tuned from."""
    original = checkpoint_utils.load_checkpoint_to_cpu

    def read(path: str, *args: Any, **kwargs: Any) -> Any:
        state = original(path, *args, **kwargs)
        dropped.extend(upgrade(state.get("cfg"), f"{os.path.basename(path)}:"))
        return state

    with replaced(checkpoint_utils, "load_checkpoint_to_cpu", read):
        yield


def _mark_fine_tuning(cfg: DictConfig) -> None:
    """Mark a fine-tuning speech task as such, which fairseq did not do until mid-2021."""
    task = getattr(cfg, "task", None)
    if not isinstance(task, DictConfig):
        return
    with open_dict(task):
        name = getattr(task, "_name", None)
        if name == "audio_pretraining" and getattr(task, "labels", None):
            task._name = "audio_finetuning" if "audio_finetuning" in tasks.TASK_REGISTRY else name
        elif name == "hubert_pretraining" and "fine_tuning" not in task:
            task.fine_tuning = "w2v_path" in compat.names_in(cfg.model)


def _drop_unknown(group: DictConfig, schema: Any, prefix: str) -> Iterator[str]:
    types = {field.name: field.type for field in dataclasses.fields(schema)}
    for name in list(group):
        if name not in types:
            with open_dict(group):
                del group[name]
            yield f"{prefix}{name}"
            continue
        value = getattr(group, name) if name in group else None  # a mandatory one may be unset
        for kind in (types[name], *typing.get_args(types[name])):  # it may be Optional
            if dataclasses.is_dataclass(kind) and isinstance(value, DictConfig):
                yield from _drop_unknown(value, kind, f"{prefix}{name}.")


def settings_in(group: Any) -> Iterator[tuple[str, Any]]:
    """Yield each setting's name and value (None if unset), or nothing if this is no config."""
    if isinstance(group, (DictConfig, Namespace)):
        for name in compat.names_in(group):
            yield name, getattr(group, name) if name in group else None
