"""A user's own --user-dir, whose transformer trains well, and fails later where FAULT says."""

import os

import torch
from fairseq import metrics
from fairseq.criterions import register_criterion
from fairseq.criterions.cross_entropy import CrossEntropyCriterion
from fairseq.models import FairseqEncoder, register_model, register_model_architecture
from fairseq.models.transformer import TransformerDecoder, TransformerModel, base_architecture
from torch import distributed, nn

FAULTS = os.environ.get("FAULT", "").split(", ")


class Extra(nn.Module):
    """Gets a layer's output, as [time, batch, channel]."""

    def __init__(self):
        super().__init__()
        self.shift = nn.Parameter(torch.zeros(16))
        self.register_buffer("scale", torch.ones(16), persistent="unsaved buffer" not in FAULTS)
        self.register_buffer("memory", torch.zeros(16), persistent=False)
        self.table = torch.rand(16) if "random table" in FAULTS else torch.ones(16)
        self.hidden = [nn.Linear(16, 16).requires_grad_(False)] * ("layer in a list" in FAULTS)
        self.steps, self.heat = 0, 1.0
        if "asks for its rank" in FAULTS:
            distributed.get_rank()

    def set_num_updates(self, count):
        self.heat = 0.9 ** (count * ("annealed" in FAULTS))

    def forward(self, x):
        if "raises in eval mode" in FAULTS and not self.training:
            raise ValueError("only for training")
        if "nan" in FAULTS or ("nan in eval mode" in FAULTS and not self.training):
            return torch.log(x - 1000)
        if self.training:
            self.scale = self.scale * 0.9
            self.steps += "unsaved counter" in FAULTS
        for layer in self.hidden:
            x = layer(x)
        x = x * self.scale * self.table * (self.heat + self.steps) + self.shift + self.memory
        if "memory" in FAULTS:
            self.memory = x.detach().mean((0, 1))
        return x


class Decoder(TransformerDecoder):
    def forward(self, prev_output_tokens, encoder_out=None, incremental_state=None, **more):
        if "own step" in FAULTS:  # it takes one-hot vectors
            prev_output_tokens = prev_output_tokens.argmax(2)
        scores, extra = super().forward(prev_output_tokens, encoder_out, incremental_state, **more)
        return scores, {} if "no attention" in FAULTS else extra

    def reorder_incremental_state(self, incremental_state, new_order):
        if "state without beams" in FAULTS:
            torch.ones(2).index_select(0, new_order)
        if "says it cannot" in FAULTS:
            raise NotImplementedError("only for scoring")


@register_model("late")
class Late(TransformerModel):
    @classmethod
    def build_decoder(cls, args, dictionary, embed):
        return Decoder(args, dictionary, embed)

    @classmethod
    def build_model(cls, args, task):
        model = super().build_model(args, task)
        encoder, reorder = model.encoder, model.encoder.reorder_encoder_out
        first = encoder.layers[0]
        first.final_layer_norm = nn.Sequential(first.final_layer_norm, Extra())
        if "inherited stub" in FAULTS:
            encoder.reorder_encoder_out = FairseqEncoder.reorder_encoder_out.__get__(encoder)
        if "sources swapped" in FAULTS:
            encoder.reorder_encoder_out = lambda out, order: reorder(out, order.flip(0))
        return model

    def get_normalized_probs(self, net_output, log_probs, sample=None):
        if "needs the sample" in FAULTS and sample is None:
            raise ValueError("no sample")
        return super().get_normalized_probs(net_output, log_probs, sample)

    def load_state_dict(self, state, *args, **kwargs):
        if "weight not loaded" in FAULTS:
            state = {**state, **{k: x for k, x in self.state_dict().items() if "shift" in k}}
        if "renamed on loading" in FAULTS:
            state = {name.replace("shift", "bias"): x for name, x in state.items()}
        return super().load_state_dict(state, *args, **kwargs)


@register_model("own_step")
class OwnStep(Late):
    def forward(self, src_tokens, src_lengths, prev_output_tokens):
        return self.decoder(one_hot(prev_output_tokens), self.encoder(src_tokens, src_lengths))

    def forward_decoder(self, tokens, encoder_out, incremental_state):
        tokens = tokens[:, -1:] if "position lost" in FAULTS else tokens
        return self.decoder(one_hot(tokens), encoder_out, incremental_state)


def one_hot(tokens):
    return nn.functional.one_hot(tokens, 100)


@register_criterion("late")
class Criterion(CrossEntropyCriterion):
    def forward(self, model, sample, reduce=True):
        if "parts" in FAULTS:
            given = sample["net_input"]
            source = model.encoder(given["src_tokens"], given["src_lengths"])
            output = model.decoder(given["prev_output_tokens"], source)
            loss, size = self.compute_loss(model, output, sample)[0], sample["ntokens"]
            logged = {"loss": loss.data, "ntokens": size, "nsentences": 1, "sample_size": size}
        else:
            loss, size, logged = super().forward(model, sample, reduce)
        if "frozen by validation" in FAULTS and not model.training:
            model.encoder.requires_grad_(False)
        if "made fast by validation" in FAULTS and not model.training:
            model.make_generation_fast_()
        if model.training or "metric of training" not in FAULTS:
            logged["accuracy"] = 1
        return loss, size, logged

    def compute_loss(self, model, net_output, sample, reduce=True):
        scores = model.get_normalized_probs(net_output, True, sample).flatten(0, 1)
        loss = nn.functional.nll_loss(scores, sample["target"].flatten(), ignore_index=1)
        return loss, loss

    @staticmethod
    def reduce_metrics(logging_outputs):
        metrics.log_scalar("accuracy", logging_outputs[0]["accuracy"])
        CrossEntropyCriterion.reduce_metrics(logging_outputs)


register_model_architecture("own_step" if "own step" in FAULTS else "late", "late_tiny")(
    base_architecture
)
