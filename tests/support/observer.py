"""Notes what a fairseq run really did, to hold its graph and its weights against."""

import hashlib
import json
import os

import torch
from fairseq.trainer import Trainer


def fingerprint(model):
    """Hash the weights. Stock fairseq leaves the memory of a few unused tensors as it finds it."""
    return {
        name: hashlib.sha256(tensor.detach().double().numpy().tobytes()).hexdigest()
        for name, tensor in model.state_dict().items()
        if not name.endswith(("_float_tensor", "conv_bias"))
    }


class Observed:
    def __init__(self):
        self.trainers = []
        self.facts = {}

    def save(self, path):
        if self.trainers:
            trainer = self.trainers[-1]
            self.facts["weights"] = fingerprint(trainer.get_model())
            self.facts["updates"] = trainer.get_num_updates()
            if getattr(trainer, "ema", None) is not None:
                self.facts["ema"] = fingerprint(trainer.ema.get_model())
        with open(path, "w") as file:
            json.dump(self.facts, file)


def observe(probe_inputs):
    observed = Observed()
    original = Trainer.__init__

    def init(trainer, *args, **kwargs):
        original(trainer, *args, **kwargs)
        observed.trainers.append(trainer)
        if probe_inputs:
            _probe_first_step(trainer, observed.facts)

    Trainer.__init__ = init
    return observed


def _probe_first_step(trainer, facts):
    task = trainer.task

    def train_step(sample, **kwargs):
        del task.train_step
        usual = _loss_in_fork(lambda: task.train_step(sample, **kwargs))
        facts["influential"] = [
            name
            for name, tensor in _tensors(sample)
            if _loss_in_fork(lambda t=tensor: _shuffle(t) or task.train_step(sample, **kwargs))
            not in (usual, "")
        ]
        result = task.train_step(sample, **kwargs)
        parameters = trainer.get_model().named_parameters()
        facts["with_gradient"] = [name for name, each in parameters if each.grad is not None]
        return result

    task.train_step = train_step


def _tensors(value, path=()):
    if torch.is_tensor(value):
        yield "/".join(part for part in path if part != "net_input"), value
    elif isinstance(value, (dict, list)):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _tensors(item, (*path, str(key)))


def _shuffle(tensor):
    if tensor.dim():
        tensor.copy_(tensor.roll(1, 0))


def _loss_in_fork(step):
    """Return the step's loss as text, or "" if it raises, and leave this process as it was."""
    reading, writing = os.pipe()
    child = os.fork()
    if child == 0:
        try:
            os.write(writing, repr(float(step()[0])).encode())
        finally:
            os._exit(0)
    os.close(writing)
    with os.fdopen(reading) as pipe:
        loss = pipe.read()
    os.waitpid(child, 0)
    return loss
