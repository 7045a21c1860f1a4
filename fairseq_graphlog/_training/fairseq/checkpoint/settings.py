"""Adapts a checkpoint's settings to this version of fairseq, and its paths to this machine."""

from __future__ import annotations

import dataclasses
import json
import os
import re
import typing
from argparse import Namespace
from pathlib import Path
from typing import Any, ContextManager, Iterator

from fairseq import checkpoint_utils, models, registry, tasks

from ...._patching import intercepted
from .. import compat

try:
    from omegaconf import DictConfig, open_dict
except ImportError:  # a fork from before October 2020 needs none, and has only Namespaces
    DictConfig = type("DictConfig", (), {})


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
    for name, nested in _settings_in(getattr(cfg, "model", None)):
        if isinstance(nested, DictConfig) and "model" in nested:
            dropped += upgrade(nested, f"{prefix}model.{name}.")
    return dropped


def upgrade_on_load(dropped: list[str]) -> ContextManager[None]:
    """Also upgrade checkpoints that the model loads, such as the one it was fine-tuned from."""

    def read(original: Any, path: str, *args: Any, **kwargs: Any) -> Any:
        state = original(path, *args, **kwargs)
        dropped.extend(upgrade(state.get("cfg"), f"{os.path.basename(path)}:"))
        return state

    return intercepted(checkpoint_utils, "load_checkpoint_to_cpu", read)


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


def task_name(cfg: Any) -> Any:
    return compat.setting(cfg, "task.task") or compat.setting(cfg, "task._name")


def first_path(data: str) -> str:
    """Return the first of a task's folders or files, which colons or commas may separate."""
    return data if os.path.exists(data) else re.split(f"[{os.pathsep},]", data)[0]


def relocate_paths(cfg: Any, folder: str, beside: Path, *, scratch: Path) -> None:
    """Set the data path to `folder`, and look for other missing files there and in `beside`."""
    compat.overwrite(cfg, "data", folder)
    task, model = compat.group(cfg, "task"), compat.group(cfg, "model")
    first = Path(first_path(folder))
    places = [first.parent if first.is_file() else first, beside]
    for group, name, value in [*_texts(task), *_texts(model)]:
        is_path = os.path.isabs(value) or name == "label_dir"
        if name == "data" or not is_path or os.path.exists(value):
            continue
        found = [each / Path(value).name for each in places if (each / Path(value).name).exists()]
        if found:
            setattr(group, name, str(found[0]))
        elif name == "config_yaml":
            setattr(group, name, Path(value).name)
        elif isinstance(group, Namespace) or name == "label_dir":
            setattr(group, name, None)  # such as pretrained weights, which the checkpoint replaces
    if task_name(cfg) == "speech_to_text" and not (places[0] / task.config_yaml).exists():
        _write_speech_config(task, model, places[0], path=scratch / "config.yaml")


def _texts(group: Any) -> Iterator[tuple[Any, str, str]]:
    """Yield the group, name and value of each string setting, also in nested configs."""
    for name, value in _settings_in(group):
        if isinstance(value, str):
            yield group, name, value
        yield from _texts(value)


def _write_speech_config(task: Any, model: Any, folder: Path, *, path: Path) -> None:
    """Write a config.yaml, since speech models are published with only their vocabulary."""
    found = sorted(folder.glob("dict*.txt")) or sorted(folder.glob("*.txt"))
    if len(found) == 1:
        sizes = ("input_feat_per_channel", "input_channels")
        config = {name: getattr(model, name) for name in sizes if hasattr(model, name)}
        path.write_text(json.dumps({**config, "vocab_filename": str(found[0].resolve())}))
        task.config_yaml = str(path)


def _settings_in(group: Any) -> Iterator[tuple[str, Any]]:
    """Yield each setting's name and value (None if unset), or nothing if this is no config."""
    if isinstance(group, (DictConfig, Namespace)):
        for name in compat.names_in(group):
            yield name, getattr(group, name) if name in group else None
