"""Token targets that teach nothing are named in a real job, and their look-alikes are not."""

import pytest

USER_DIR = """
import os

import torch
import fairseq_graphlog
from fairseq.models.transformer import TransformerDecoder, TransformerModel
from fairseq.trainer import Trainer

CHANGES = os.environ["CHANGES"].split(",")
train_step = Trainer.train_step


def change(sample):
    target, inputs = sample["target"], sample["net_input"]
    given = "prev_output_tokens" if "prev_output_tokens" in inputs else "src_tokens"
    if "unknown" in CHANGES:
        target[target > 3] = 3
    if "some unknown" in CHANGES:
        target[:, ::2] = 3
    if "padding" in CHANGES:
        target.fill_(1)
    if "label 3" in CHANGES:
        target.fill_(3)
    if "long runs" in CHANGES:
        target[:, :-1], inputs[given][:, 1:] = 7, 7
    if "unshifted" in CHANGES:
        inputs[given] = target.clone()
    if "copied source" in CHANGES:
        inputs["src_tokens"] = target.clone()


def changed_step(self, samples, **kwargs):
    for sample in samples:
        for batch in [sample] if "target" in sample else sample.values():
            change(batch)
    return train_step(self, samples, **kwargs)


def shift_embeddings(self, *args, **kwargs):
    hook = self.decoder.embed_tokens.register_forward_hook(lambda _, __, x: x.roll(1, 1))
    result = forward(self, *args, **kwargs)
    hook.remove()
    return result


Trainer.train_step = changed_step
forward = TransformerModel.forward
if "no causal mask" in CHANGES:
    for each in TransformerDecoder.__mro__:
        if "buffered_future_mask" in vars(each):
            each.buffered_future_mask = lambda self, x: None
if "model shifts" in CHANGES:
    TransformerModel.forward = shift_embeddings
if "criterion shifts" in CHANGES:
    TransformerModel.get_targets = lambda self, sample, _: sample["target"].roll(-1, 1)
"""
# What tells the three problems apart in the log.
COPIES, UNKNOWN, PADDING = "only learns to copy", "<unk>", "all are padding"


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.full)


@pytest.fixture
def warnings_of(fairseq, tmp_path):
    (package := tmp_path / "changed_batches").mkdir()
    (package / "__init__.py").write_text(USER_DIR)

    def train(name, changes, *flags):
        flags = ["--user-dir", package, "--log-graph", "--max-update", "1", *flags]
        return fairseq.train(name, *flags, env={"CHANGES": changes}).succeeded().warnings

    return train


@pytest.mark.every_fairseq
@pytest.mark.parametrize(
    ("name", "changes", "words"),
    [
        ("transformer", "unshifted", COPIES),
        slow("lstm_lm", "unshifted", COPIES),
        ("transformer", "unknown", UNKNOWN),
        ("transformer", "padding", PADDING),
        slow("transformer_lm", "unshifted", COPIES),
        slow("transformer_shared_embed", "unshifted", COPIES),
        slow("lstm", "unshifted", COPIES),
        slow("fconv", "unshifted", COPIES),
        slow("lightconv", "unshifted", COPIES),
        slow("multilingual_translation", "unshifted", COPIES),
        slow("lstm_lm", "padding", PADDING),
    ],
)
def test_a_bad_target_is_the_only_warning(warnings_of, name, changes, words):
    (warning,) = warnings_of(name, changes)
    assert words in warning


@pytest.mark.full
@pytest.mark.parametrize(
    "name", ["transformer_adaptive_softmax", "transformer_checkpoint_activations"]
)
def test_an_unshifted_input_is_seen_through_other_layers(warnings_of, name):
    (warning,) = warnings_of(name, "unshifted")
    assert COPIES in warning


@pytest.mark.full
@pytest.mark.every_fairseq
def test_a_masked_lm_that_predicts_unknown_words(warnings_of):
    (warning,) = warnings_of("roberta_masked_lm", "unknown", "--batch-size", "12")
    assert UNKNOWN in warning


@pytest.mark.full
def test_a_masked_lm_with_nothing_masked(warnings_of):  # fairseq 0.10 divides by zero here
    (warning,) = warnings_of("roberta_masked_lm", "padding")
    assert PADDING in warning


@pytest.mark.every_fairseq
@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("transformer", "unshifted,no causal mask"),
        slow("transformer", "some unknown"),
        slow("transformer", "unshifted,model shifts"),
        slow("transformer", "unshifted,criterion shifts"),
        slow("transformer", "copied source"),
        slow("lstm_lm", "long runs"),
        slow("nat_cmlm", "unshifted"),
    ],
)
def test_a_look_alike_gets_no_warning(warnings_of, name, changes):
    assert warnings_of(name, changes) == []


@pytest.mark.full
@pytest.mark.parametrize("changes", ["label 3", "padding"])
def test_class_labels_are_not_tokens(warnings_of, changes):
    assert warnings_of("roberta_sentence_prediction", changes, "--num-classes", "4") == []


@pytest.mark.full
def test_a_benchmark_of_one_repeated_example_is_info(fairseq):
    (info,) = [each for each in fairseq.logged("dummy_mt").messages("INFO") if COPIES in each]
    assert "benchmark" in info


@pytest.mark.every_fairseq
def test_a_nan_from_a_sample_size_of_zero_is_explained(fairseq, stack, tmp_path):
    if stack != "legacy":
        pytest.skip("this fairseq does not divide by it")
    (package := tmp_path / "changed_batches").mkdir()
    (package / "__init__.py").write_text(USER_DIR)
    flags = ["--user-dir", package, "--log-graph"]
    run = fairseq.train("roberta_masked_lm", *flags, env={"CHANGES": "padding"})
    target, division = run.warnings
    assert PADDING in target
    assert "update 0" in division and "sample size" in division
