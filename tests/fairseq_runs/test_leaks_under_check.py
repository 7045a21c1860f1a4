"""Which leaks `fairseq-graphlog check` excuses, and whose fault a failed search is."""

import importlib.util
from pathlib import Path

import pytest

from tests.fairseq_runs.test_check import check, found, planted, user_dir  # noqa: F401
from tests.support import zoo

FAIRSEQ = Path(importlib.util.find_spec("fairseq").origin).parent
OWN_MODEL = """
from fairseq.models import register_model, register_model_architecture
from fairseq.models.transformer import TransformerModel, base_architecture
from fairseq.modules import ConvTBC
from torch import nn


class Smooth(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = {layer}(16, 16, 3, padding=1)
        nn.init.normal_(self.conv.weight), nn.init.zeros_(self.conv.bias)

    def forward(self, x):
        return {call}


@register_model("smooth")
class Smoothed(TransformerModel):
    @classmethod
    def build_model(cls, args, task):
        model = super().build_model(args, task)
        model.encoder.layer_norm = Smooth()
        return model


register_model_architecture("smooth", "smooth_tiny")(base_architecture)
"""
WORKS_IN_PROBS = """
from fairseq.models import register_model, register_model_architecture
from fairseq.models.transformer import TransformerModel, base_architecture


@register_model("late")
class Late(TransformerModel):
    def forward(self, src_tokens, src_lengths, prev_output_tokens):
        source = self.encoder(src_tokens, src_lengths)
        return self.decoder(prev_output_tokens, source, features_only=True)

    def get_normalized_probs(self, net_output, log_probs, sample=None):
        features = net_output[0] + net_output[0].roll(-1, 1)
        return self.decoder.output_layer(features).log_softmax(-1)


register_model_architecture("late", "late_tiny")(base_architecture)
"""
TORCHS = {"layer": "nn.Conv1d", "call": "self.conv(x.permute(1, 2, 0)).permute(2, 0, 1)"}
FAIRSEQS = {"layer": "ConvTBC", "call": "self.conv(x)"}


@pytest.mark.parametrize(("code", "op"), [(TORCHS, "conv1d"), (FAIRSEQS, "conv_tbc")])
def test_a_convolution_over_padded_tokens_is_a_warning(fairseq, tmp_path, code, op):
    folder = tmp_path / "smooth"
    folder.mkdir()
    (folder / "__init__.py").write_text(OWN_MODEL.format(**code))
    run = check(fairseq, "transformer", "--user-dir", folder, "--arch", "smooth_tiny")
    assert run.status == 1, run.log
    assert f"`{op}` in encoder.layer_norm.conv at " in dict(found(run))["padding leak"]


@pytest.mark.parametrize(
    ("name", "op"),
    [("s2t_transformer", "conv1d"), ("wav2vec_ctc", "group_norm"), ("tacotron2", "conv1d")],
)
def test_such_an_op_is_info_in_a_speech_model(fairseq, stack, name, op):
    if not zoo.trains_on(name, stack):
        pytest.skip(f"stock fairseq does not train it on the {stack} stack")
    run = check(fairseq, name).succeeded()
    assert f"`{op}` in " in dict(found(run, "info"))["padding leak"]


def test_a_leak_in_get_normalized_probs_is_named(fairseq, tmp_path):
    folder = tmp_path / "late"
    folder.mkdir()
    (folder / "__init__.py").write_text(WORKS_IN_PROBS)
    run = check(fairseq, "transformer", "--user-dir", folder, "--arch", "late_tiny")
    assert "`roll` at late/__init__.py" in dict(found(run))["future leak"], run.log
    assert "Not checked: leaks in" not in run.log


def test_a_memory_of_earlier_batches_is_no_leak(fairseq):
    example = FAIRSEQ / "examples/adaptive_span"
    if not example.is_dir():
        pytest.skip("this fairseq comes without that example")
    arguments = (
        "--task truncated_bptt_lm --tokens-per-sample 8 --batch-size 4 --arch adaptive_span "
        "--n-layer 2 --d-model 16 --n-head 2 --d-inner 16 --attn-span 64 --cpu --num-workers 0 "
        "--optimizer adam --lr 0.001 --criterion adaptive_span_loss"
    )
    given = [fairseq.data / "lm", "--user-dir", example, *arguments.split()]
    run = fairseq.call("fairseq_graphlog._cli", "check", *given, "--save-dir", fairseq.new_folder())
    assert [kind for kind, _ in found(run) if kind.endswith("leak")] == [], run.log
    assert "\nChecked: batch leak" in run.log
    assert "\nChecked: future leak" in run.log


def test_a_fault_of_ours_exits_with_2(fairseq, user_dir):  # noqa: F811
    run = planted(fairseq, user_dir, "a fault of ours")
    assert run.status == 2, run.log
    assert "a fault of fairseq_graphlog's own" in run.log.splitlines()[-1]
    assert "the model raised" not in run.log


def test_a_check_that_raises_is_listed_as_not_checked(fairseq, user_dir):  # noqa: F811
    run = planted(fairseq, user_dir, "a check that raises").succeeded()
    assert run.log.count("` failed).\n") == 1
    assert "\nNo warnings. 1 check left open: " in run.log
    assert "\nChecked: batch leak" in run.log


def test_a_model_that_raises_in_eval_mode_is_only_left_unchecked(fairseq, user_dir):  # noqa: F811
    run = planted(fairseq, user_dir, "raises in eval mode").succeeded()
    assert "Not checked: leaks (in eval mode the model raised ValueError: only for" in run.log
