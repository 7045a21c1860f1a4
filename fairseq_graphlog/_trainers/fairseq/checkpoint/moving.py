"""Fits settings that were written on another machine to this one."""

from __future__ import annotations

import json
import os
from argparse import Namespace
from pathlib import Path
from typing import Any, Iterator

from fairseq import tasks
from fairseq.tasks.speech_to_text import SpeechToTextTask
from omegaconf import DictConfig

from .. import compat


def task_name(cfg: Any) -> Any:
    return compat.setting(cfg, "task.task") or compat.setting(cfg, "task._name")


def point_at(cfg: Any, folder: str, beside: Path, scratch: Path) -> None:
    """Make `folder` the data, and look there and `beside` the file for whatever else is named."""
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
            setattr(group, name, None)  # such as pretrained weights, which the file's replace
    kind = tasks.TASK_REGISTRY.get(task_name(cfg))
    if kind is SpeechToTextTask and not (places[0] / task.config_yaml).exists():
        _make_up_speech_config(task, model, places[0], scratch / "config.yaml")


def _texts(group: Any) -> Iterator[tuple[Any, str, str]]:
    """Yield each setting that is text, also of a pretrained model whose settings are inside."""
    if isinstance(group, (Namespace, DictConfig)):
        for name in compat.names_in(group):
            value = getattr(group, name) if name in group else None
            if isinstance(value, str):
                yield group, name, value
            yield from _texts(value)


def _make_up_speech_config(task: Any, model: Any, folder: Path, path: Path) -> None:
    """Speech models are published with their vocabulary, but without the file that names it."""
    found = sorted(folder.glob("dict*.txt")) or sorted(folder.glob("*.txt"))
    if len(found) == 1:
        sizes = ("input_feat_per_channel", "input_channels")
        config = {name: getattr(model, name) for name in sizes if hasattr(model, name)}
        path.write_text(json.dumps({**config, "vocab_filename": str(found[0].resolve())}))
        task.config_yaml = str(path)
