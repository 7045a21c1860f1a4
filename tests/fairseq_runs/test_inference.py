"""`--log-graph` on the commands that run a checkpoint."""

import re
import shutil

import pytest

from fairseq_graphlog import load
from fairseq_graphlog._capture.dataflow.indexing import indexing_is_hidden
from tests.support.checkpoints import trained
from tests.support.events import only_graph
from tests.support.paths import false_paths_in_pictures, false_paths_in_tensorboard
from tests.support.runs import PLUGIN

HYPOTHESES = {"tokens", "score", "attention", "alignment", "positional_scores"}


def arguments(fairseq, command, *names):
    path = ":".join(str(trained(fairseq, name)[1]) for name in names)
    common = ["--path", path, "--cpu", "--num-workers", "0", "--no-progress-bar"]
    if command == "eval_lm":
        return [fairseq.data / "lm", *common, "--gen-subset", "valid", "--tokens-per-sample", "16"]
    common = [fairseq.data / "mt", "--task", "translation", "-s", "de", "-t", "en", *common]
    if command == "validate":
        return [*common, "--batch-size", "2"]
    common += ["--beam", "3", "--max-len-b", "9"]
    if command == "interactive":
        return [*common, "--input", fairseq.data / "raw/valid.de"]
    return [*common, "--gen-subset", "valid", "--batch-size", "2"]


def logged(fairseq, command, *args, **options):
    folder = fairseq.new_folder()
    flags = [*PLUGIN, "--log-graph", "--tensorboard-logdir", folder / "tb"]
    return fairseq.call(f"fairseq_cli.{command}", *flags, *args, folder=folder, **options)


def results(run):
    """Return the hypotheses and the scores, without times."""
    found = re.findall(r"^[STHDPA]-\d+.*|BLEU.*|Perplexity.*|\| loss .*?\| wps", run.log, re.M)
    assert found
    return found


def boxes_of(graph):
    """Where torch hides indexing, the loops that slice out the hypotheses stand on their own."""
    boxes = graph.children[""]
    return {x for x in boxes if not (indexing_is_hidden() and x.startswith("loop_"))}


def loops_of(graph):
    return [name for name in boxes_of(graph) if "loop" in name]


def assert_same_results(fairseq, command, *args):
    run = logged(fairseq, command, *args).succeeded()
    stock = fairseq.call(f"fairseq_cli.{command}", *args, plugin=False).succeeded()
    assert results(run) == results(stock)
    assert run.warnings == []
    assert [each.name for each in run.logdir.iterdir()] == [command]
    assert "update" not in load(run.logdir).summary().rpartition("Total")[2]  # it is of no run
    return only_graph(run.logdir / command)


@pytest.mark.every_fairseq
@pytest.mark.parametrize(
    ("command", "extra"),
    [("generate", []), ("generate", ["--sampling", "--nbest", "3"]), ("interactive", [])],
    ids=["beam", "sampling", "interactive"],
)
def test_a_search_is_the_encoder_then_one_loop(fairseq, command, extra):
    graph = assert_same_results(fairseq, command, *arguments(fairseq, command, "lstm"), *extra)
    (loop,) = loops_of(graph)
    assert re.fullmatch(r"generate_loop_x\d+", loop)
    # Which boxes finish the hypotheses depends on what was sampled.
    boxes = {name.partition("(")[0] for name in boxes_of(graph)}
    assert boxes - {"bookkeeping", "finish", "finalize_hypos"} == {
        *("input", "encoder", "prepare", "reorder_encoder_out", loop, "output")
    }
    assert graph.ops_of("decoder.layers") < graph.scope(f"{loop}/decoder")
    assert graph.children["output/hypotheses"] == HYPOTHESES
    sources = graph.upstream("output/hypotheses/tokens")
    assert {"input/src_tokens", "input/src_lengths", *graph.parameters.values()} < sources
    assert not sources & {"input/target", "input/prev_output_tokens"}


def test_a_transformers_search_has_no_false_line_and_no_two_states_of_one_name(fairseq, stack):
    if stack in ("current", "oldest"):
        pytest.skip("stock fairseq can't run this encoder on this stack")
    run = logged(fairseq, "generate", *arguments(fairseq, "generate", "transformer")).succeeded()
    board = only_graph(run.logdir / "generate")
    assert false_paths_in_tensorboard(board) == []
    assert false_paths_in_pictures(load(run.logdir)) == []
    assert not any("decoder" in scope for scope in board.cyclic_scopes())
    states = {name.rpartition("/")[2] for name in board.of_type("next_pass") if "prev_key" in name}
    assert states == {
        f"layers.{n}.{kind}_attn.prev_key" for n in (0, 1) for kind in ("self", "encoder")
    }


@pytest.mark.every_fairseq
@pytest.mark.parametrize(
    ("command", "name", "output", "last"),
    [
        ("validate", "lstm", "loss", "criterion"),
        ("eval_lm", "transformer_lm", "hypotheses/score", "finish"),
    ],
)
def test_scoring_leads_from_the_batch_to_the_score(fairseq, command, name, output, last):
    graph = assert_same_results(fairseq, command, *arguments(fairseq, command, name))
    assert {"input/src_tokens", "input/target"} < graph.upstream(f"output/{output}")
    assert graph.children[""] & {"criterion", "finish"} == {last}


def test_an_ensemble_with_a_language_model_and_a_prefix(fairseq):
    args = arguments(fairseq, "generate", "lstm", "fconv")
    args[0] = shutil.copytree(args[0], fairseq.new_folder() / "data")
    shutil.copy(fairseq.data / "lm/dict.txt", args[0])
    args += ["--lm-path", trained(fairseq, "transformer_lm")[1], "--lm-weight", "0.3"]
    graph = assert_same_results(fairseq, "generate", *args, "--prefix-size", "2")
    sources = graph.upstream("output/hypotheses/tokens")
    assert "input/prefix_tokens" in sources
    for part in (
        "model1.encoder",
        "model2.encoder",
        "model1.decoder",
        "model2.decoder",
        "lm_model",
    ):
        assert graph.ops_of(part) & sources
    assert len(loops_of(graph)) == 1


def test_the_file_of_results_holds_no_line_of_ours(fairseq, tmp_path):
    args = [*arguments(fairseq, "generate", "lstm"), "--results-path", tmp_path]
    run = logged(fairseq, "generate", *args).succeeded()
    assert len(run.messages("INFO")) == 1
    assert "| fairseq_graphlog |" not in (tmp_path / "generate-valid.txt").read_text()


@pytest.mark.every_fairseq
def test_a_tilde_in_the_logdir_is_the_home_folder(fairseq, tmp_path):
    args = [*arguments(fairseq, "eval_lm", "transformer_lm"), "--tensorboard-logdir=~/tb"]
    logged(fairseq, "eval_lm", *args, env={"HOME": str(tmp_path)}).succeeded()
    assert "input/src_tokens" in only_graph(tmp_path / "tb/eval_lm").nodes


def test_a_folder_that_cannot_be_written_costs_a_warning(fairseq, tmp_path):
    (tmp_path / "file").touch()
    args = arguments(fairseq, "generate", "lstm")
    run = logged(fairseq, "generate", *args, "--tensorboard-logdir", tmp_path / "file").succeeded()
    (warning,) = run.warnings
    assert warning.startswith("could not write the graph")
    assert len([line for line in results(run) if line.startswith("H-")]) == 4


@pytest.mark.full
def test_a_model_that_raises_keeps_its_error_and_gets_a_graph(fairseq):
    training = fairseq.train("transformer", *fairseq.own_model, without=["--no-save"]).succeeded()
    args = [*arguments(fairseq, "validate", "lstm"), *fairseq.own_model[:2]]
    args += ["--path", training.folder / "ck/checkpoint_last.pt"]
    args += ["--model-overrides", "{'checkpoint_activations': True}"]  # avoids the fused layer
    run = logged(fairseq, "validate", *args, env={"FAULT": "shape"})
    assert run.status == 1
    assert run.log.splitlines()[-1].startswith("RuntimeError: The size of tensor")
    assert [(each.kind, each.module) for each in load(run.logdir).findings] == [
        ("failed", "adapter")
    ]


def test_with_the_flag_off_no_recorder_is_loaded(fairseq, tmp_path):
    (tmp_path / "__init__.py").write_text(
        "import atexit, sys, fairseq_graphlog\n"
        "atexit.register(lambda: print('recorder:', 'fairseq_graphlog._session' in sys.modules))\n"
    )
    args = [*arguments(fairseq, "generate", "lstm"), "--user-dir", tmp_path]
    run = fairseq.call("fairseq_cli.generate", *args, "--tensorboard-logdir", tmp_path / "tb")
    assert "recorder: False" in run.succeeded().log
    assert not (tmp_path / "tb").exists()
