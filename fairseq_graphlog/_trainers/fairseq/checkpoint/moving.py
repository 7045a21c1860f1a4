"""Fits settings that were written on another machine to this one."""

from __future__ import annotations

import json
import os
from argparse import Namespace
from pathlib import Path
from typing import Any, Iterator

from fairseq import tasks
from fairseq.dataclass.utils import overwrite_args_by_name
from fairseq.tasks.speech_to_text import SpeechToTextTask
from omegaconf import DictConfig, open_dict


def task_name(cfg: Any) -> Any:
    return getattr(cfg.task, "task", None) or getattr(cfg.task, "_name", None)


def point_at(cfg: Any, folder: str, beside: Path, scratch: Path) -> None:
    """Make `folder` the data, and look there and `beside` the file for whatever else is named."""
    overwrite_args_by_name(cfg, {"data": folder})
    places = [Path(folder.split(os.pathsep)[0]), beside]
    for group, name, value in [*_texts(cfg.task), *_texts(cfg.model)]:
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
    if kind is SpeechToTextTask and not (places[0] / cfg.task.config_yaml).exists():
        _make_up_speech_config(cfg, places[0], scratch / "config.yaml")


def update_task(cfg: Any) -> None:
    """Follow fairseq in splitting fine-tuning off, and drop the settings that it has dropped."""
    if not isinstance(cfg.task, DictConfig):
        return
    with open_dict(cfg.task):
        if task_name(cfg) == "audio_pretraining" and cfg.task.get("labels"):
            cfg.task._name = "audio_finetuning"
        known = tasks.TASK_DATACLASS_REGISTRY.get(task_name(cfg))
        for name in set(cfg.task) - set(known.__dataclass_fields__) if known else ():
            del cfg.task[name]


def _texts(group: Any) -> Iterator[tuple[Any, str, str]]:
    """Yield each setting that is text, also of a pretrained model whose settings are inside."""
    if isinstance(group, (Namespace, DictConfig)):
        for name in list(vars(group) if isinstance(group, Namespace) else group):
            value = getattr(group, name) if name in group else None
            if isinstance(value, str):
                yield group, name, value
            yield from _texts(value)


def _make_up_speech_config(cfg: Any, folder: Path, path: Path) -> None:
    """Speech models are published with their vocabulary, but without the file that names it."""
    found = sorted(folder.glob("dict*.txt")) or sorted(folder.glob("*.txt"))
    if len(found) == 1:
        sizes = ("input_feat_per_channel", "input_channels")
        config = {name: getattr(cfg.model, name) for name in sizes if hasattr(cfg.model, name)}
        path.write_text(json.dumps({**config, "vocab_filename": str(found[0].resolve())}))
        cfg.task.config_yaml = str(path)
