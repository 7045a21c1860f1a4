"""A user's own --user-dir, whose model has a fault where the environment asks for one."""

import contextlib
import gc
import json
import os
import pickle
import resource
import signal
import sys
import time

import torch
from fairseq.criterions import register_criterion
from fairseq.criterions.cross_entropy import CrossEntropyCriterion, CrossEntropyCriterionConfig
from fairseq.models import register_model, register_model_architecture
from fairseq.models.transformer import TransformerModel, base_architecture
from fairseq.tasks import register_task, translation
from fairseq.tasks.translation import TranslationTask
from torch import nn

from fairseq_graphlog import GraphLogTaskMixin

TranslationConfig = getattr(translation, "TranslationConfig", None)  # fairseq 0.10 has none
FAULT = os.environ.get("FAULT", "")
FAULT_AT = int(os.environ.get("FAULT_AT", "0"))  # in calls of the model


class Adapter(nn.Module):
    """Sits between the encoder and the decoder."""

    def __init__(self, width):
        super().__init__()
        self.down, self.up = nn.Linear(width, 4), nn.Linear(4, width)
        self.calls = 0

    def forward(self, x):
        is_due = self.calls >= FAULT_AT and os.environ.get("RANK") == os.environ.get(
            "FAULT_RANK", os.environ.get("RANK")
        )
        fault = FAULT if is_due else ""
        is_first = self.calls == FAULT_AT
        self.calls += 1
        print(f"adapter call {self.calls}", flush=True)
        h = self.down(x)
        if fault == "detach":
            h = h.detach()  # detach
        elif fault == "no_grad":
            with torch.no_grad():
                h = h * 2  # no_grad
        elif fault == "numpy":
            h = torch.from_numpy(h.data.numpy() * 2)  # numpy
        elif fault == "argmax":
            h = h.argsort(-1).float()  # argmax
        elif fault == "zero":
            h = torch.relu(h - 1000)  # zero
        elif fault == "shape":
            h = h + torch.ones(5)  # shape
        elif fault == "forward nan" or (fault == "one nan" and is_first):
            h = torch.log(h - 1000)  # forward nan
        elif fault == "odd nan" and self.calls % 2 == 0:
            h = torch.acos(h * 1000)  # odd nan
        elif fault == "backward nan":
            h.detach().neg().sqrt()  # a NaN that harms nothing
            h = h + torch.sqrt(h * 0) * 0  # backward nan
        elif fault == "masked row":
            h = h.masked_fill(torch.ones_like(h, dtype=torch.bool), float("-inf"))
            h = torch.softmax(h, -1)  # masked row
        elif fault == "overflow" and is_first:
            h = h * 60000 * 60000
        elif fault == "spike" and (self.calls - FAULT_AT) % 12 == 1:
            h.register_hook(lambda gradient: gradient * 1e5)
        elif fault == "oom" and is_first:
            raise RuntimeError("CUDA out of memory")
        elif fault == "interrupt":
            raise KeyboardInterrupt
        result = self.up(h)  # unused
        return x if fault == "unused" else x + result


@register_model("adapted")
class AdaptedModel(TransformerModel):
    def __init__(self, args, encoder, decoder):
        super().__init__(args, encoder, decoder)
        self.adapter = Adapter(args.encoder_embed_dim)
        if FAULT == "spare":
            self.spare = nn.Linear(2, 2)

    def forward(self, src_tokens, src_lengths, prev_output_tokens):
        is_frozen = FAULT == "thaw" and self.adapter.calls < 2
        with torch.no_grad() if is_frozen else contextlib.nullcontext():
            encoded = self.encoder(src_tokens, src_lengths=src_lengths)
        if isinstance(encoded, dict):
            (states,) = encoded["encoder_out"]
            encoded["encoder_out"] = [states + self.adapter(states)]
        else:  # fairseq 0.10
            states = encoded.encoder_out
            encoded = encoded._replace(encoder_out=states + self.adapter(states))
        return self.decoder(prev_output_tokens, encoder_out=encoded)


register_model_architecture("adapted", "adapted_tiny")(base_architecture)


@register_task("named_inputs", dataclass=TranslationConfig)
class NamedInputsTask(GraphLogTaskMixin, TranslationTask):
    def graph_inputs(self, sample):
        if FAULT == "binding":
            raise KeyError("no such input")
        inputs = super().graph_inputs(sample)
        return {"german": inputs["src_tokens"], "english": inputs["target"]}


@register_task("inspected", dataclass=TranslationConfig)
class InspectedTask(TranslationTask):
    """Reports what is attached to torch, to the model and to itself in each step."""

    def train_step(self, sample, model, *args, **kwargs):
        torch_module = sys.modules["torch.nn.modules.module"]
        state = {
            "modes": len(torch.overrides._get_current_function_mode_stack()),
            "module hooks": len(torch_module._global_forward_hooks)
            + len(torch_module._global_forward_pre_hooks),
            "parameter hooks": sum(p._backward_hooks is not None for p in model.parameters()),
            "task": [
                type(self).__name__,
                "train_step" in vars(self),
                bool(pickle.dumps(type(self))),
            ],
            "activations": sum(
                type(o) is torch.Tensor and o.grad_fn is not None for o in gc.get_objects()
            ),
        }
        print("attached:", json.dumps(state), flush=True)
        return super().train_step(sample, model, *args, **kwargs)


@register_criterion("tempered", dataclass=CrossEntropyCriterionConfig)
class TemperedCriterion(CrossEntropyCriterion):
    def __init__(self, task, sentence_avg):
        super().__init__(task, sentence_avg)
        self.temperature = nn.Parameter(torch.ones(1))

    def compute_loss(self, model, net_output, sample, reduce=True):
        return super().compute_loss(model, (net_output[0] / self.temperature,), sample, reduce)


def _break(path):
    """Make one of the plugin's own functions fail, after it has worked some number of times."""
    module_name, name, after = path.split(":")
    owner = __import__(module_name, fromlist=[name])
    original, calls = getattr(owner, name), []

    def broken(*args, **kwargs):
        calls.append(None)
        if len(calls) > int(after):
            raise ZeroDivisionError("planted")
        return original(*args, **kwargs)

    setattr(owner, name, broken)


def _fill_the_disk():
    """Have the system refuse to let any file grow as large as a graph."""
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (64_000, 64_000))


def _make_the_ranks_norms_differ():
    from fairseq.trainer import Trainer

    original = Trainer.clip_grad_norm

    def clip_grad_norm(self, limit):
        self._grad_norm_buf = torch.zeros(2, dtype=torch.double)  # fairseq has one only on GPUs
        return original(self, limit) + self.data_parallel_rank

    Trainer.clip_grad_norm = clip_grad_norm


def _slow_down_the_data():
    from fairseq.data import LanguagePairDataset

    original = LanguagePairDataset.collater

    def collater(self, *args, **kwargs):
        time.sleep(0.1 if len(self) > 4 else 1)  # the validation set is the short one
        return original(self, *args, **kwargs)

    LanguagePairDataset.collater = collater


def _raise_the_rate():
    from fairseq.trainer import Trainer

    original = Trainer.train_step

    def train_step(self, samples, **kwargs):
        if self.get_num_updates() >= FAULT_AT:
            self.optimizer.set_lr(3.0)
        return original(self, samples, **kwargs)

    Trainer.train_step = train_step


def _empty_the_first_batch():
    from fairseq.trainer import Trainer

    original = Trainer.train_step

    def train_step(self, samples, **kwargs):
        if self.get_num_updates() == 0:
            samples = [{}, *samples[1:]]
        return original(self, samples, **kwargs)

    Trainer.train_step = train_step


if "BREAK" in os.environ:
    _break(os.environ["BREAK"])
if "CPU_AMP" in os.environ:  # torch switches CUDA's scaler off where there is no GPU
    torch.cuda.amp.GradScaler = lambda **options: torch.amp.GradScaler("cpu", **options)
if FAULT == "unequal ranks":
    _make_the_ranks_norms_differ()
if FAULT == "full disk":
    _fill_the_disk()
if FAULT == "slow data":
    _slow_down_the_data()
if FAULT == "high rate":
    _raise_the_rate()
if FAULT == "empty batch":
    _empty_the_first_batch()
if FAULT == "overflow":
    torch.Tensor.cuda = lambda self: self  # fairseq's overflow handler assumes a GPU
