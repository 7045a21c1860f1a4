"""Checkpoints of the zoo's runs. As a command, it rewrites one as if it had been published.

Usage: python -m tests.support.checkpoints FORM SOURCE TARGET OLD_FOLDER
"""

import argparse
import collections
import dataclasses
import fractions
import functools
import operator
import shutil
import sys
import typing
from pathlib import Path

from tests.support import zoo
from tests.support.runs import CHECKOUT

UNSAFE = "TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD"
_NO_SAVING = ("--no-save", "checkpoint.no_save=true")


@functools.lru_cache(maxsize=None)
def trained(fairseq, name):
    """Return the run, and its checkpoint."""
    run = fairseq.train(name, without=_NO_SAVING, plugin=False).succeeded()
    return run, run.folder / "ck/checkpoint_last.pt"


def data_of(fairseq, name):
    """Return the folder that a run trains on; that of a task without data is arbitrary."""
    words = [word.rpartition("=")[2] for word in zoo.arguments(name, fairseq.data)]
    folder = next((Path(w) for w in words if w.startswith(str(fairseq.data))), fairseq.data)
    return fairseq.data / "wav" if folder.name == "conf" else folder


def published(fairseq, name, form="plain"):
    """Return a copy that lies beside its dictionaries, and names another machine's folders."""
    path, data = fairseq.new_folder() / "model.pt", data_of(fairseq, name)
    for each in data.rglob("dict*.txt"):
        (path.parent / each.relative_to(data)).parent.mkdir(exist_ok=True)
        shutil.copy(each, path.parent / each.relative_to(data))
    fairseq.call(__name__, form, trained(fairseq, name)[1], path, fairseq.data).succeeded()
    return path


def draw(fairseq, *args, cwd=CHECKOUT, **env):
    """Run `draw`, with safe loading on unless `env` says otherwise."""
    folder = fairseq.new_folder()
    args = ("draw", *args, "--logdir", folder / "tb")
    options = {"folder": folder, "cwd": cwd, "env": {UNSAFE: "", **env}}
    return fairseq.call("fairseq_graphlog._cli", *args, **options)


def only_line(run):
    assert run.status == 1, run.log
    (line,) = run.log.splitlines()
    return line


def _moved(value, folder):
    if isinstance(value, argparse.Namespace):
        return argparse.Namespace(**_moved(vars(value), folder))
    if isinstance(value, dict):
        return {key: _moved(each, folder) for key, each in value.items()}
    return value.replace(folder, "/private/home/data") if isinstance(value, str) else value


def _add_keys(cfg):
    for name in ("task", "model", "criterion", "common", "optimizer"):
        cfg[name] = {**(cfg.get(name) or {}), f"new_in_{name}": 1}
    if "eval_wer_config" in cfg["task"]:
        cfg["task"]["eval_wer_config"]["new_in_decoding"] = 1


@dataclasses.dataclass
class _Adam:
    betas: typing.List[float] = dataclasses.field(default_factory=lambda: [0.9, 0.98])


class _Indexing:
    def __reduce__(self):
        return operator.getitem, ([1], 0)


def main():
    import numpy
    import torch
    from fairseq.logging import meters
    from omegaconf import OmegaConf

    form, source, target, folder = sys.argv[1:]
    state = torch.load(source)
    key = "cfg" if "cfg" in state else "args"  # fairseq 0.10
    cfg = state[key] = _moved(state[key], folder)
    if form == "2019":  # settings in `args`, pickled meters, and not yet a zip file
        state["args"] = state.pop("cfg")["model"]
        state["args"].encoder_embed_path = "/private/home/glove.txt"
        meters.AverageMeter.__module__ = "fairseq.meters"
        state["extra_state"]["train_meters"] = collections.OrderedDict(loss=meters.AverageMeter())
        state["extra_state"]["best"] = numpy.float64(1.5)
    elif form == "2020":  # omegaconf's own objects, and fine-tuning still in the pretraining task
        cfg["task"].update(_name="audio_pretraining", dropped_since=1)
        state["cfg"], state["task_state"] = OmegaConf.create(cfg), {}
    elif form == "2021":  # Adam's betas as omegaconf's list, with its type
        betas = OmegaConf.structured(_Adam).betas
        state["last_optimizer_state"]["param_groups"][0]["betas"] = betas
        betas._set_parent(None)
    elif form == "another version's keys":
        _add_keys(cfg)
        _add_keys(cfg["model"]["w2v_args"])
    elif form == "pretraining in its own file":
        pretraining = {**cfg, **cfg["model"]["w2v_args"]}
        _add_keys(pretraining)
        torch.save({**state, "cfg": pretraining}, Path(target).with_name("pretrained.pt"))
        cfg["model"].update(w2v_args=None, w2v_path="/private/home/pretrained.pt")
    elif form == "not marked as fine-tuning":
        del cfg["task"]["fine_tuning"]
        state["task_state"] = {}
    elif form == "indexing":
        state["extra_state"]["first"] = _Indexing()
    elif form == "later version":
        state["args"], state["cfg"] = None, {"model": state[key]}
    elif form == "labels elsewhere":
        cfg["task"]["label_dir"], state["task_state"] = "/private/home/labels", {}
    elif form == "foreign class":
        state["extra_state"]["share"] = fractions.Fraction(1, 3)
    elif form == "NaN":
        state["model"]["decoder.fc_out.bias"][0] = float("nan")
    elif form == "weights only":
        state = state["model"]
    elif form == "weights under a key":
        state = {"state_dict": state["model"], "epoch": 3}
    elif form == "one tensor":
        state = torch.ones(3)
    torch.save(state, target, _use_new_zipfile_serialization=form != "2019")
