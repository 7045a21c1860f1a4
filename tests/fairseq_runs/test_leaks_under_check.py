"""Which leaks `fairseq-graphlog check` excuses, and whose fault a failed search is."""

import importlib.util
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.fairseq_runs.test_check import check, found, planted, user_dir  # noqa: F401
from tests.support import runs, zoo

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
TORCHS = {"layer": "nn.Conv1d", "call": "self.conv(x.permute(1, 2, 0)).permute(2, 0, 1)"}
FAIRSEQS = {"layer": "ConvTBC", "call": "self.conv(x)"}


@pytest.fixture
def fork(tmp_path):
    shutil.copytree(FAIRSEQ, tmp_path / "fairseq", ignore=shutil.ignore_patterns("examples"))
    return tmp_path


def check_in(fork, fairseq, name, *extra):
    done = subprocess.run(
        [
            sys.executable,
            "-m",
            "fairseq_graphlog",
            "check",
            *zoo.arguments(name, fairseq.data),
            *extra,
        ],
        cwd=fork,
        env={**runs.ENVIRONMENT, "PYTHONPATH": str(runs.CHECKOUT)},
        capture_output=True,
        text=True,
    )
    return runs.Run(fork, done.returncode, done.stdout + done.stderr)


@pytest.mark.full
def test_a_users_convolution_in_a_fork_is_a_warning(fairseq, fork):
    (fork / "fairseq/models/smooth.py").write_text(OWN_MODEL.format(**TORCHS))
    run = check_in(fork, fairseq, "transformer", "--arch", "smooth_tiny")
    assert run.status == 1, run.log
    assert "`conv1d` in encoder.layer_norm.conv at fairseq/" in dict(found(run))["padding leak"]


@pytest.mark.parametrize(("code", "op"), [(TORCHS, "conv1d"), (FAIRSEQS, "conv_tbc")])
def test_a_users_layer_is_a_warning_wherever_its_file_lies(fairseq, tmp_path, code, op):
    folder = tmp_path / "fairseq/smooth"
    folder.mkdir(parents=True)
    (folder.parent / "__init__.py").touch()
    (folder / "__init__.py").write_text(OWN_MODEL.format(**code))
    run = check(fairseq, "transformer", "--user-dir", folder, "--arch", "smooth_tiny")
    assert run.status == 1, run.log
    assert f"`{op}` in encoder.layer_norm.conv at fairseq/" in dict(found(run))["padding leak"]


def test_fairseqs_own_convolution_is_info(fairseq, stack):
    if not zoo.trains_on("s2t_transformer", stack):
        pytest.skip(f"stock fairseq does not train it on the {stack} stack")
    run = check(fairseq, "s2t_transformer").succeeded()
    assert "fairseq's own layer" in dict(found(run, "info"))["padding leak"]


@pytest.mark.full
@pytest.mark.parametrize(("line", "status"), [("# a comment", 0), ("x = 2 * x", 1)])
def test_it_is_the_users_once_its_code_is_edited(fairseq, stack, fork, line, status):
    if not zoo.trains_on("s2t_transformer", stack):
        pytest.skip(f"stock fairseq does not train it on the {stack} stack")
    loop = "        for conv in self.conv_layers:\n"
    for file in (fork / "fairseq/models/speech_to_text").rglob("*.py"):
        file.write_text(file.read_text().replace(loop, f"        {line}\n{loop}"))
    run = check_in(fork, fairseq, "s2t_transformer")
    assert run.status == status, run.log
    assert "padding leak" in dict(found(run, ("info", "warning")[status]))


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
