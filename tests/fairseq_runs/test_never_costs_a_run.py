"""Faults of ours, and the trainer's variations, leave training as it would have been."""

import json
import re

import pytest

from tests.support.events import run_graphs, summaries
from tests.support.runs import PLUGIN


@pytest.fixture(scope="module")
def unwatched(fairseq):
    return fairseq.planted("").succeeded()


def assert_one_warning_and_no_harm(run, unwatched, words):
    run.succeeded()
    (warning,) = run.warnings
    assert words in warning
    assert "training is not affected" in warning
    assert run.log.count("adapter call") == 2
    assert run.weights == unwatched.weights


@pytest.mark.parametrize(
    "where",
    [
        "_capture.module_writer:BoundCall:0",
        "_capture.op_writer:describe_arguments:40",
        "_capture.scopes.inventory:size_of:0",
        "_view.build:fold_loops:0",
        "_reports.events.writing:graph_def:0",
    ],
)
def test_a_fault_of_ours_is_one_warning(fairseq, unwatched, where):
    run = fairseq.planted("", "--log-graph", BREAK=f"fairseq_graphlog.{where}")
    assert_one_warning_and_no_harm(run, unwatched, "planted")


def test_a_fault_in_graph_inputs_is_one_warning(fairseq, unwatched):
    run = fairseq.planted("binding", "--log-graph", "--task", "named_inputs")
    assert_one_warning_and_no_harm(run, unwatched, "no such input")


def test_a_full_disk_is_one_warning_and_the_scalars_go_on(fairseq, unwatched):
    run = fairseq.planted("full disk", "--log-graph")
    assert_one_warning_and_no_harm(run, unwatched, "File too large")
    assert any(b"loss" in file.read_bytes()[:2000] for file in (run.logdir / "train").iterdir())


def test_a_file_where_the_folder_should_be_is_one_warning(fairseq, unwatched):
    folder = fairseq.new_folder()
    (folder / "tensorboard").write_text("in the way")
    run = fairseq.planted("", "--log-graph", "--tensorboard-logdir=", "--save-dir", folder)
    assert_one_warning_and_no_harm(run, unwatched, f"write the graph under {folder}/tensorboard")
    assert (folder / "tensorboard").read_text() == "in the way"


def test_later_steps_are_not_watched_and_nothing_stays_attached(fairseq):
    def attached(*flags):
        run = fairseq.planted(
            "", "--task", "inspected", "--max-update", "4", "--batch-size", "24", *flags
        ).succeeded()
        return [json.loads(text) for text in re.findall("attached: (.*)", run.log)]

    (first, *later), (_, *usual) = attached("--log-graph"), attached()
    assert (first["modes"], first["module hooks"]) == (1, 3)
    # In the first epoch, one hook waits for the model's call, and takes the batch's fingerprints.
    assert [each["module hooks"] for each in later] == [1, 0, 0]
    assert [{**each, "module hooks": 0} for each in later] == usual


def test_an_interrupt_goes_through_without_a_word(fairseq):
    run = fairseq.planted("interrupt", "--log-graph")
    assert run.log.strip().endswith("KeyboardInterrupt")
    assert run.warnings == []


def watched_and_not(fairseq, fault, *extra):
    run = fairseq.planted(fault, *extra, "--log-graph").succeeded()
    assert run.weights == fairseq.planted(fault, *extra).succeeded().weights
    return run


@pytest.mark.parametrize("frequency", ["1", "2"])
def test_a_dummy_batch_is_passed_over(fairseq, frequency):
    run = watched_and_not(fairseq, "empty batch", "--update-freq", frequency)
    assert run.graph.step == (frequency == "1")
    assert run.warnings == []


def test_after_running_out_of_memory_the_next_batch_is_drawn(fairseq):
    run = watched_and_not(fairseq, "oom")
    assert "output/loss" in run.graph.downstream("input/src_tokens")
    (warning,) = run.warnings
    assert "out of memory" in warning
    assert list(summaries(run.logdir, "graph_run_metadata")) == ["out_of_memory_0"]


def test_fp16_overflow_that_the_scaler_absorbs_is_no_warning(fairseq, stack):
    if stack == "oldest":
        pytest.skip("this torch has no half precision on a CPU")
    run = watched_and_not(
        fairseq, "overflow", "--fp16", "--fp16-no-flatten-grads", "--fp16-init-scale", "2"
    )
    assert "gradient overflow detected" in run.log
    assert run.graph.text("encoder/embed_tokens/embedding", "dtype") == "float16"
    assert run.warnings == []


def test_bf16(fairseq):
    run = fairseq.logged("hydra_transformer_lm", "common.bf16=true")
    assert run.weights == fairseq.stock("hydra_transformer_lm", "common.bf16=true").weights
    assert run.graph.text("decoder/embed_tokens/embedding", "dtype") == "bfloat16"


def test_update_freq_and_ema(fairseq):
    run, stock = (get("transformer_update_freq_ema") for get in (fairseq.logged, fairseq.stock))
    assert (run.weights, run.facts["ema"]) == (stock.weights, stock.facts["ema"])
    assert len(run.graph.sources["output/loss"]) == 1


@pytest.mark.parametrize(
    ("setting", "words"),
    [("common.tpu", "on a TPU"), ("distributed_training.pipeline_model_parallel", "pipeline")],
)
def test_set_ups_that_cannot_be_watched_are_skipped_with_a_warning(fairseq, setting, words):
    # Neither can start on a CPU, so the setting is switched on once the trainer exists.
    folder = fairseq.new_folder()
    (folder / "mine").mkdir()
    (folder / "mine/__init__.py").write_text(
        "import fairseq_graphlog\n"
        "from fairseq.trainer import Trainer\n"
        "def begin_epoch(self, epoch, original=Trainer.begin_epoch):\n"
        f"    self.cfg.{setting} = True\n"
        "    original(self, epoch)\n"
        "Trainer.begin_epoch = begin_epoch\n"
    )
    run = fairseq.train("transformer", "--user-dir", folder / "mine", "--log-graph").succeeded()
    (warning,) = run.warnings
    assert words in warning
    assert run_graphs(run.logdir) == []
    assert run.weights == fairseq.stock("transformer").weights


def test_loading_the_plugin_without_the_flag_changes_no_bit(fairseq):
    assert fairseq.train("transformer", *PLUGIN).weights == fairseq.stock("transformer").weights
