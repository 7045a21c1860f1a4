"""`diff` on real fairseq runs."""

import pytest

from fairseq_graphlog import load
from tests.support import zoo


def lines(before, after):
    changes = load(before.logdir).diff(load(after.logdir))
    return [f"{each.module}: {each.message}" for each in changes]


@pytest.mark.parametrize(
    ("flags", "start"),
    [
        (["--activation-fn", "gelu"], "encoder.layers.0: `gelu` in place of `relu`; likewise in"),
        (["--encoder-layers", "3"], "encoder.layers.2: added: TransformerEncoderLayer"),
        (["--share-decoder-input-output-embed"], "decoder.output_projection: weight is now tied"),
        (["--dropout", "0.3"], "encoder.dropout_module: `dropout` has p 0.1 -> 0.3; likewise"),
        (
            ["--encoder-attention-heads", "4"],
            "encoder.layers.0.self_attn: `multi_head_attention_forward` has num_heads 2 -> 4",
        ),
    ],
)
def test_a_flag_is_one_line(fairseq, flags, start):
    other = fairseq.logged("transformer", *flags, "--seed", "7", "--batch-size", "1")
    (line,) = lines(fairseq.logged("transformer"), other)
    assert line.startswith(start)


def test_pre_norm_for_post_norm(fairseq):
    other = fairseq.logged("transformer", "--encoder-normalize-before")
    found = lines(fairseq.logged("transformer"), other)
    assert found[0].startswith("encoder.layers.0: the order is now self_attn_layer_norm, self_attn")
    assert found[1:] == ["encoder.layer_norm: added: LayerNorm with 32 parameters"]


_QUICK = ("lstm", "fconv", "transformer_layerdrop")


@pytest.mark.parametrize(
    "name",
    [n if n in _QUICK else pytest.param(n, marks=pytest.mark.sweep) for n in zoo.NAMES],
)
def test_another_seed_and_batch_are_no_change(fairseq, stack, name):
    if not zoo.trains_on(name, stack):
        pytest.skip(f"stock fairseq cannot train it on the {stack} stack")
    flags = ["--seed", "7", "--batch-size", "2"]
    if zoo.is_hydra(name):
        flags = ["common.seed=7", "dataset.batch_size=2"]
    assert lines(fairseq.logged(name), fairseq.logged(name, *flags)) == []
