"""Checkpoints of the zoo's runs. As a command, it rewrites one as if it had been published.

Usage: python -m tests.support.checkpoints FORM SOURCE TARGET OLD_FOLDER
"""

import argparse
import collections
import fractions
import functools
import shutil
import sys
from pathlib import Path

from tests.support import zoo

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


def _moved(value, folder):
    if isinstance(value, argparse.Namespace):
        return argparse.Namespace(**_moved(vars(value), folder))
    if isinstance(value, dict):
        return {key: _moved(each, folder) for key, each in value.items()}
    return value.replace(folder, "/private/home/data") if isinstance(value, str) else value


def main():
    import numpy
    import torch
    from fairseq.logging import meters
    from omegaconf import OmegaConf

    form, source, target, folder = sys.argv[1:]
    state = torch.load(source)
    cfg = state["cfg"] = _moved(state["cfg"], folder)
    if form == "2019":  # settings in `args`, pickled meters, and not yet a zip file
        state["args"] = state.pop("cfg")["model"]
        state["args"].encoder_embed_path = "/private/home/glove.txt"
        meters.AverageMeter.__module__ = "fairseq.meters"
        state["extra_state"]["train_meters"] = collections.OrderedDict(loss=meters.AverageMeter())
        state["extra_state"]["best"] = numpy.float64(1.5)
    elif form == "2020":  # omegaconf's own objects, and fine-tuning still in the pretraining task
        cfg["task"].update(_name="audio_pretraining", dropped_since=1)
        state["cfg"], state["task_state"] = OmegaConf.create(cfg), {}
    elif form == "labels elsewhere":
        cfg["task"]["label_dir"], state["task_state"] = "/private/home/labels", {}
    elif form == "foreign class":
        state["extra_state"]["share"] = fractions.Fraction(1, 3)
    elif form == "NaN":
        state["model"]["decoder.fc_out.bias"][0] = float("nan")
    elif form == "weights only":
        state = state["model"]
    torch.save(state, target, _use_new_zipfile_serialization=form != "2019")
