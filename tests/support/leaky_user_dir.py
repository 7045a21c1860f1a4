"""A user's own --user-dir, whose transformer leaks where the environment asks it to."""

import importlib
import os

import torch
from fairseq.models import register_model, register_model_architecture
from fairseq.models.speech_to_text import s2t_transformer
from fairseq.models.transformer import TransformerModel, base_architecture
from torch import distributed, nn

FAULT = os.environ.get("FAULT", "")

if FAULT == "a check that raises":
    checks = importlib.import_module("fairseq_graphlog._checks")
    checks.CHECKS += (checks.Check("broken", None, lambda recording: 1 / 0),)
if FAULT == "a fault of ours":
    from fairseq_graphlog._passes.sandbox import KeyProbe

    KeyProbe.on_tensor = lambda *args: 1 / 0


class Mixer(nn.Module):
    """Gets a layer's output, as [time, batch, channel]."""

    def forward(self, x):
        if FAULT == "examples mixed":
            return x - x.mean(1, keepdim=True)
        if FAULT == "view for a transpose":
            return x.transpose(0, 1).contiguous().view(x.shape)
        if FAULT == "mean over time":
            return x - x.mean(0, keepdim=True)
        if FAULT == "raises in eval mode" and not self.training:
            raise ValueError("only for training")
        if FAULT == "nan":
            return x * torch.log(x - 1000)
        if FAULT == "asks for its rank":
            count = torch.ones(1)
            distributed.all_reduce(count)
            return x * count * (1 + distributed.get_rank() + int(os.environ["LOCAL_RANK"]))
        if FAULT == "silent crash":
            raise NotImplementedError
        if FAULT == "crash":
            raise ValueError("the mixer gave up")
        return x


def tamper(layer, **changes):
    """Change some of the keyword arguments that a layer gets."""
    original = layer.forward

    def forward(*args, **kwargs):
        return original(*args, **{**kwargs, **{k: f(kwargs[k]) for k, f in changes.items()}})

    layer.forward = forward


class RunningMean(nn.Module):
    """Mixes in the mean of the positions so far, which it must remember from step to step."""

    def forward(self, x, state):
        seen = x if state is None else torch.cat([state.get("seen", x[:0]), x])
        if state is not None:
            state["seen"] = seen
        counts = torch.arange(1, len(seen) + 1).to(x)[:, None, None]
        return x + (seen.cumsum(0) / counts)[-len(x) :]

    def reorder_incremental_state(self, state, new_order):
        if FAULT != "own cache not reordered":
            state["seen"] = state["seen"].index_select(1, new_order)


def add_running_mean(layer):
    layer.running_mean, original = RunningMean(), layer.forward

    def forward(x, source, mask, state, **kwargs):
        return original(layer.running_mean(x, state), source, mask, state, **kwargs)

    layer.forward = forward


@register_model("leaky")
class Leaky(TransformerModel):
    @classmethod
    def build_model(cls, args, task):
        model = super().build_model(args, task)
        first, second = model.decoder.layers
        first.final_layer_norm = nn.Sequential(first.final_layer_norm, Mixer())
        if FAULT == "no causal mask":
            tamper(second, self_attn_mask=lambda mask: None)
        elif FAULT == "mask off by one":
            tamper(second, self_attn_mask=lambda mask: None if mask is None else mask.triu(2))
        elif FAULT == "padding ignored":
            tamper(model.encoder.layers[1].self_attn, key_padding_mask=lambda mask: None)
        elif FAULT == "decoder attends to padding":
            tamper(second.encoder_attn, key_padding_mask=lambda mask: None)
        elif FAULT == "no cache":
            tamper(second.self_attn, incremental_state=lambda state: None)
        elif FAULT == "every step at position 0":
            positions = model.decoder.embed_positions
            original = positions.forward
            positions.forward = lambda tokens, incremental_state: original(
                tokens if incremental_state is None else tokens[:, :1]
            )
        elif FAULT == "attention not reordered":
            second.self_attn.reorder_incremental_state = lambda state, new_order: None
        elif FAULT == "reordered twice":
            second.reorder_incremental_state = second.self_attn.reorder_incremental_state
        elif FAULT.startswith("own cache"):
            add_running_mean(second)
        return model


@register_model("leaky_speech")
class LeakySpeech(s2t_transformer.S2TTransformerModel):
    @classmethod
    def build_model(cls, args, task):
        model = super().build_model(args, task)
        tamper(model.encoder.transformer_layers[1].self_attn, key_padding_mask=lambda mask: None)
        return model


register_model_architecture("leaky", "leaky_tiny")(base_architecture)
register_model_architecture("leaky_speech", "leaky_s2t")(s2t_transformer.base_architecture)
