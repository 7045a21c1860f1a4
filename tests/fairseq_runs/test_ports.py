"""`compare` on fairseq's RoBERTa, against its weights in transformers and in torch's own layers."""

import argparse

import pytest
import torch
from torch import nn

from fairseq_graphlog import compare
from tests.support.ports import agrees, differs

pytestmark = pytest.mark.full
WIDTH, HEADS, LAYERS, HIDDEN, POSITIONS = 64, 4, 3, 128, 32
IN_TRANSFORMERS = {
    "encoder.sentence_encoder.embed_tokens": "roberta.embeddings.word_embeddings",
    "encoder.sentence_encoder.embed_positions": "roberta.embeddings.position_embeddings",
    "encoder.sentence_encoder.layernorm_embedding": "roberta.embeddings.LayerNorm",
    "encoder.sentence_encoder.layers": "roberta.encoder.layer",
    "encoder.lm_head.weight": "lm_head.decoder.weight",
    "encoder.lm_head": "lm_head",
    "self_attn.q_proj": "attention.self.query",
    "self_attn.k_proj": "attention.self.key",
    "self_attn.v_proj": "attention.self.value",
    "self_attn.out_proj": "attention.output.dense",
    "self_attn_layer_norm": "attention.output.LayerNorm",
    "fc1.": "intermediate.dense.",
    "fc2.": "output.dense.",
    "final_layer_norm": "output.LayerNorm",
}


@pytest.fixture(scope="module")
def roberta():
    from fairseq.data import Dictionary
    from fairseq.models.roberta import RobertaModel

    words = Dictionary()
    for number in range(96):
        words.add_symbol(str(number))
    sizes = argparse.Namespace(
        encoder_layers=LAYERS,
        encoder_embed_dim=WIDTH,
        encoder_ffn_embed_dim=HIDDEN,
        encoder_attention_heads=HEADS,
        max_positions=POSITIONS,
    )
    torch.manual_seed(0)
    model = RobertaModel.build_model(sizes, argparse.Namespace(source_dictionary=words))
    for weight in model.parameters():  # of the size that training gives, and no two alike
        weight.data += 0.1 * torch.randn_like(weight)
    return model


@pytest.fixture
def tokens():
    return torch.randint(4, 100, (3, 11))


def in_transformers(roberta, **changes):
    transformers = pytest.importorskip("transformers")
    settings = {
        "vocab_size": 100,
        "hidden_size": WIDTH,
        "num_hidden_layers": LAYERS,
        "num_attention_heads": HEADS,
        "intermediate_size": HIDDEN,
        "max_position_embeddings": POSITIONS + 2,
        "type_vocab_size": 1,
        "layer_norm_eps": 1e-5,
    }
    port = transformers.RobertaForMaskedLM(transformers.RobertaConfig(**{**settings, **changes}))
    weights = dict(port.named_parameters(remove_duplicate=False))
    weights["roberta.embeddings.token_type_embeddings.weight"].data.zero_()
    for name, weight in roberta.named_parameters():
        for old, new in IN_TRANSFORMERS.items():
            name = name.replace(old, new)
        if name in weights:  # fairseq 0.12.2 holds spare copies
            weights[name].data.copy_(weight)
    return port


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("attention", ["eager", "sdpa"])
def test_the_port_to_transformers_agrees(roberta, tokens, attention, dtype):
    port = in_transformers(roberta, attn_implementation=attention).to(dtype)
    graph = agrees(
        compare(roberta, port, {"src_tokens": tokens}, candidate_args={"input_ids": tokens})
    )
    for name in ("embeddings", "encoder.layer.1.attention.self.value", "encoder.layer.2"):
        assert graph.modules[f"roberta.{name}"].difference < 10 * torch.finfo(dtype).eps


def transposed(port):
    weight = port.roberta.encoder.layer[1].attention.output.dense.weight
    weight.data = weight.data.T.contiguous()


def swapped(port):
    attention = port.roberta.encoder.layer[2].attention.self
    attention.key, attention.value = attention.value, attention.key


def not_loaded(port):
    port.roberta.encoder.layer[1].output.dense.reset_parameters()


def unscaled(port):
    port.roberta.encoder.layer[1].attention.self.scaling = 1.0


def shifted(port):
    port.roberta.embeddings.padding_idx = 0


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    ("slip", "module", "words"),
    [
        (transposed, "encoder.layer.1.attention.output.dense", "dense.weight is transposed"),
        (not_loaded, "encoder.layer.1.output.dense", "has no weight with the values of"),
        (swapped, "encoder.layer.2.attention.self", "multi_head_attention_forward"),
        (unscaled, "encoder.layer.1.attention.self", "multi_head_attention_forward"),
        (shifted, "embeddings.position_embeddings", "They last agree at `add`"),
        ({"hidden_act": "gelu_new"}, "encoder.layer.0.intermediate.intermediate_act_fn", "gelu"),
        ({"layer_norm_eps": 1e-12}, "embeddings.LayerNorm", "layernorm_embedding"),
    ],
)
def test_a_slip_in_that_port_is_named(roberta, tokens, slip, module, words, dtype):
    port = in_transformers(roberta, attn_implementation="eager", **({} if callable(slip) else slip))
    if callable(slip):
        slip(port)
    finding = differs(compare(roberta, port.to(dtype), tokens))
    assert finding.module == f"roberta.{module}", finding.message
    assert words in finding.message


class InTorch(nn.Module):
    """RoBERTa's features from `nn.TransformerEncoderLayer`: batch first, with one projection."""

    def __init__(self, encoder):
        super().__init__()
        self.words = nn.Embedding.from_pretrained(encoder.embed_tokens.weight.detach())
        self.positions = nn.Parameter(encoder.embed_positions.weight[2:].detach())
        self.norm = nn.LayerNorm(WIDTH)
        self.norm.load_state_dict(encoder.layernorm_embedding.state_dict())
        self.blocks = nn.Sequential(*map(self.block, encoder.layers))

    @staticmethod
    def block(layer):
        block = nn.TransformerEncoderLayer(
            WIDTH, HEADS, HIDDEN, activation="gelu", batch_first=True
        )
        attention = layer.self_attn
        for own, other in (
            (block.self_attn.out_proj, attention.out_proj),
            (block.linear1, layer.fc1),
            (block.linear2, layer.fc2),
            (block.norm1, layer.self_attn_layer_norm),
            (block.norm2, layer.final_layer_norm),
        ):
            own.load_state_dict(other.state_dict())
        three = attention.q_proj, attention.k_proj, attention.v_proj
        block.self_attn.in_proj_weight.data = torch.cat([each.weight.data for each in three])
        block.self_attn.in_proj_bias.data = torch.cat([each.bias.data for each in three])
        return block

    def forward(self, tokens):
        return self.blocks(self.norm(self.words(tokens) + self.positions[: tokens.shape[1]]))


@pytest.mark.parametrize("module", [None, "blocks.1.self_attn", "blocks.2.norm1", "blocks.0"])
def test_the_port_to_torchs_layers(roberta, tokens, module):
    port = InTorch(roberta.encoder.sentence_encoder)
    if module == "blocks.1.self_attn":
        weight = port.blocks[1].self_attn.out_proj.weight
        weight.data = weight.data.T.contiguous()
    port.blocks[2].norm_first = module == "blocks.2.norm1"
    if module == "blocks.0":
        port.blocks[0].activation = nn.functional.relu
    graph = compare(roberta, port, tokens, {"features_only": True}, candidate_args=tokens)
    if module is None:
        assert agrees(graph).modules["blocks.2"].difference < 1e-6
    else:
        assert differs(graph).module == module
