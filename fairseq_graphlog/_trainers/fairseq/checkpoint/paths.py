"""Redirects the paths in a checkpoint's settings, which are those of another machine."""

from __future__ import annotations

import json
import os
from argparse import Namespace
from pathlib import Path
from typing import Any, Iterator

from fairseq import tasks
from fairseq.tasks.speech_to_text import SpeechToTextTask

from .. import compat
from .upgrading import settings_in


def task_name(cfg: Any) -> Any:
    return compat.setting(cfg, "task.task") or compat.setting(cfg, "task._name")


def relocate_paths(cfg: Any, folder: str, beside: Path, scratch: Path) -> None:
    """Set the data path to `folder`, and look for other missing files there and in `beside`."""
    compat.overwrite(cfg, "data", folder)
    task, model = compat.group(cfg, "task"), compat.group(cfg, "model")
    places = [Path(folder.split(os.pathsep)[0]), beside]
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
    kind = tasks.TASK_REGISTRY.get(task_name(cfg))
    if kind is SpeechToTextTask and not (places[0] / task.config_yaml).exists():
        _write_speech_config(task, model, places[0], scratch / "config.yaml")


def _texts(group: Any) -> Iterator[tuple[Any, str, str]]:
    """Yield the group, name and value of each string setting, also in nested configs."""
    for name, value in settings_in(group):
        if isinstance(value, str):
            yield group, name, value
        yield from _texts(value)


def _write_speech_config(task: Any, model: Any, folder: Path, path: Path) -> None:
    """Write a config.yaml, since speech models are published with only their vocabulary."""
    found = sorted(folder.glob("dict*.txt")) or sorted(folder.glob("*.txt"))
    if len(found) == 1:
        sizes = ("input_feat_per_channel", "input_channels")
        config = {name: getattr(model, name) for name in sizes if hasattr(model, name)}
        path.write_text(json.dumps({**config, "vocab_filename": str(found[0].resolve())}))
        task.config_yaml = str(path)
