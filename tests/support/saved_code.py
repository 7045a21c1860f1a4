"""A user dir whose model uses its saved settings in each way that could run code.

As a command, it copies a checkpoint and changes its model's settings.
Usage: python -m tests.support.saved_code SOURCE TARGET SETTINGS_AS_PYTHON
"""

import contextlib
import importlib.util
import pickle
import subprocess
import sys
from pathlib import Path

import hydra.utils
import torch
from fairseq import checkpoint_utils
from fairseq.models.lstm import LSTMModel
from fairseq.utils import import_user_module
from omegaconf import OmegaConf


def _caught(text):
    with contextlib.suppress(Exception):
        eval(text)


def _import_file(path):
    spec = importlib.util.spec_from_file_location("named", path)
    spec.loader.exec_module(importlib.util.module_from_spec(spec))


def _second_checkpoint(path):
    state = checkpoint_utils.load_checkpoint_to_cpu(path)
    _use_settings(state.get("args") or state["cfg"].model)


_USES = {
    "evaluated": eval,
    "executed": exec,
    "caught": _caught,
    "in_a_template": lambda name: eval(f"torch.nn.{name}()"),
    "default_name": lambda name: eval("torch.nn.{}()".format(name or "Tanh")),
    "nested": lambda config: eval(config["model"]["layers"]),
    "interpolated": lambda config: eval(OmegaConf.create(config).layers),
    "instantiated": lambda config: hydra.utils.instantiate(OmegaConf.create(config)),
    "module_file": _import_file,
    "in_a_command": lambda word: subprocess.run(f"true {word}", shell=True),
    "pretrained": _second_checkpoint,
    "weights": lambda path: torch.load(path, weights_only=False),
    "vocabulary": lambda path: pickle.loads(Path(path).read_bytes()),
}


def _use_settings(args):
    import_user_module(args)
    for name, use in _USES.items():
        if hasattr(args, name):
            use(getattr(args, name))


def _build_model(args, task, build=LSTMModel.build_model):
    _use_settings(args)
    return build(args, task)


def main():
    source, target, settings = sys.argv[1:]
    state = torch.load(source)
    vars(state.get("args") or state["cfg"]["model"]).update(eval(settings))
    torch.save(state, target)


LSTMModel.build_model = _build_model
OmegaConf.register_resolver("touch", lambda path: Path(path).touch())
