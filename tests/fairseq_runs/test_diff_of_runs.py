"""`diff` on real fairseq runs."""

import pytest

from fairseq_graphlog import load
from tests.support import zoo


def changes(before, after):
    return load(before.logdir).diff(load(after.logdir))


@pytest.mark.parametrize(
    ("flags", "module", "words"),
    [
        (["--activation-fn", "gelu"], "encoder.layers.0", "+ h1 = gelu(fc1)"),
        (["--encoder-layers", "3"], "encoder.layers.2", "added: TransformerEncoderLayer"),
        (["--share-decoder-input-output-embed"], "decoder.output_projection", "is now tied"),
        (["--dropout", "0.3"], "encoder.dropout_module", "+ h1 = dropout(x, p=0.3"),
        (["--encoder-attention-heads", "4"], "encoder.layers.0.self_attn", "num_heads=4"),
    ],
)
def test_a_flag_is_one_change(fairseq, flags, module, words):
    other = fairseq.logged("transformer", *flags, "--seed", "7", "--batch-size", "1")
    (change,) = changes(fairseq.logged("transformer"), other)
    assert change.module == module
    assert words in change.message


def test_pre_norm_for_post_norm(fairseq):
    other = fairseq.logged("transformer", "--encoder-normalize-before")
    found = {each.module: each.message for each in changes(fairseq.logged("transformer"), other)}
    assert list(found) == ["encoder", "encoder.layers.0", "encoder.layer_norm"]
    assert "+ layer_norm = self.layer_norm(layers_1)" in found["encoder"]
    assert "+ self_attn_layer_norm = self.self_attn_layer_norm(x)" in found["encoder.layers.0"]


_QUICK = ("lstm", "fconv", "transformer_layerdrop")


@pytest.mark.parametrize(
    "name",
    [n if n in _QUICK else pytest.param(n, marks=pytest.mark.sweep) for n in zoo.NAMES],
)
def test_another_seed_and_batch_are_no_change(fairseq, stack, name):
    if not zoo.trains_on(name, stack):
        pytest.skip(f"stock fairseq cannot train it on the {stack} stack")
    flags = ["--seed", "7", "--batch-size", "2"]
    if name == "s2ut_transformer_multitask":  # its criterion fails on a batch without padding
        flags = ["--seed", "7"]
    if zoo.is_hydra(name):
        flags = ["common.seed=7", "dataset.batch_size=2"]
    assert changes(fairseq.logged(name), fairseq.logged(name, *flags)) == ()
