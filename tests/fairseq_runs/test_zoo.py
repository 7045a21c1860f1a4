"""Every kind of fairseq run gets a whole, true, readable graph, and trains the same."""

import pytest

from tests.support import zoo
from tests.support.events import summaries
from tests.support.runs import PLUGIN

SAMPLE = {
    "transformer",
    "transformer_checkpoint_activations",
    "lstm",
    "roberta_sentence_ranking",
    "multilingual_translation",
    "online_backtranslation",
    "nat_crf",
    "wav2vec_ctc_frozen",
    "tacotron2",
}
# Each was checked against fairseq's source. No other stock run may warn.
# A warning is given by its kind, the module whose weights it affects, and the op that it blames.
TRUE_WARNINGS = {
    # The task's mask token is 0, which this model's embedding takes for padding.
    "dummy_model": [("zero gradient", "decoder.embed", "embedding")],
}
# Each step zeroes a tenth of the weights for good, and scales up the rest.
TRUE_SPIKE = "transformer_quant_noise_pq"


@pytest.fixture(
    params=[pytest.param(n, marks=[] if n in SAMPLE else pytest.mark.full) for n in zoo.NAMES]
)
def name(request, stack):
    if not zoo.trains_on(request.param, stack):
        pytest.skip(f"stock fairseq does not train it on the {stack} stack")
    return request.param


@pytest.mark.every_fairseq
def test_graph_is_whole_and_training_is_unchanged(fairseq, name):
    stock, logged = fairseq.stock(name, probe=True), fairseq.logged(name)
    assert logged.weights == stock.weights

    graph = logged.graph
    feeds_loss = graph.upstream("output/loss")
    assert stock.facts["with_gradient"]
    parameters = graph.parameters
    assert [p for p in stock.facts["with_gradient"] if parameters[p] not in feeds_loss] == []
    assert [i for i in stock.facts["influential"] if f"input/{i}" not in feeds_loss] == []
    assert graph.scope("input") & feeds_loss

    assert {scope for scope, children in graph.children.items() if len(children) > 40} == set()
    assert [scope for scope in graph.cyclic_scopes() if "loop_x" not in scope] == []

    (table,) = [t for tag, t in summaries(logged.logdir, "text").items() if tag == "graph"]
    assert f"\n{logged.parameters} parameters" in table.decode()

    found = logged.stored_warnings
    assert logged.warnings == [each.message for each in found]
    places = [(each.kind, each.affected[0].rpartition(".")[0], each.op) for each in found]
    assert places == TRUE_WARNINGS.get(name, [])


@pytest.mark.sweep
def test_no_false_warning_in_120_updates(fairseq, name):
    """The first twelve are all recorded, and the rest watched as by the plain flag."""
    updates = ",".join(map(str, range(12)))
    flags = [*PLUGIN, "--max-update", "120", "--log-graph", "--log-graph-at", updates]
    if zoo.is_hydra(name):
        flags = ["optimization.max_update=120", f"common.log_graph_at=[{updates}]"]
        flags.append("common.log_graph=true")
    run = fairseq.train(name, *flags, without=["optimization.max_update=2"]).succeeded()
    assert run.facts["updates"] == 120
    tags = summaries(run.logdir, "graph_run_metadata")
    assert {f"update_{update}" for update in (*range(12), 99)} <= set(tags)
    true = [(module, f"`{op}`") for _, module, op in TRUE_WARNINGS.get(name, [])]
    if name == TRUE_SPIKE:
        true.append(("spike at update", "gradient norm"))
    assert [x for x in run.warnings if not any(a in x and b in x for a, b in true)] == []
    assert max(map(len, run.warnings + run.messages("INFO"))) < 400


def test_a_transformer_reads_like_its_figure(fairseq):
    graph = fairseq.logged("transformer").graph
    assert graph.cyclic_scopes() == set()
    # Official fairseq keeps a second set of weights for a fused path that training never takes.
    assert graph.children["encoder/layers/0"] - {"not_used"} == {
        *("self_attn", "dropout_module", "add", "self_attn_layer_norm"),
        *("fc1", "relu", "activation_dropout_module", "fc2"),
        *("dropout_module(2)", "add(2)", "final_layer_norm"),
    }
    (log_softmax,) = graph.of_type("log_softmax")  # a method of the model, called by the criterion
    assert log_softmax.startswith("criterion/")
    assert graph.readers["input/id"] == []


def test_checkpointing_adds_no_ops(fairseq):
    plain, checkpointed = (
        fairseq.logged(n).graph for n in ("transformer", "transformer_checkpoint_activations")
    )
    assert checkpointed.flops == plain.flops
    assert checkpointed.children["encoder/layers/0"] == plain.children["encoder/layers/0"]


@pytest.mark.parametrize(("run", "cells"), [("lstm", 1), ("tacotron2", 3)])
def test_time_steps_are_drawn_once_with_their_count(fairseq, run, cells):
    graph = fairseq.logged(run).graph
    steps = graph.shapes("input/prev_output_tokens")[0][1]
    assert [graph.number(name, "repeats") for name in graph.of_type("lstm_cell")] == [steps] * cells
    assert len(graph.children["decoder"]) < 15  # or TensorBoard would pull the loop aside


def test_back_translation_is_one_box_for_each_language(fairseq):
    graph = fairseq.logged("online_backtranslation").graph
    assert len(graph.of_type("generation")) == 2
    assert set(graph.of_type("generation")) <= graph.upstream("output/loss")
    assert len(graph.sources["output/loss"]) == 4
    assert not graph.downstream(*graph.sources["output/loss"]) & graph.scope("prepare")


def test_an_encoder_under_no_grad_is_drawn_whole_and_frozen(fairseq):
    graph = fairseq.logged("wav2vec_ctc_frozen").graph
    encoder = graph.ops_of("w2v_encoder.w2v_model")
    last_layer = graph.ops_of("w2v_encoder.w2v_model.encoder.layers.1.fc2")
    assert last_layer & set(graph.of_type("linear")) & graph.upstream("output/loss")
    assert last_layer < encoder <= graph.with_status("frozen")
    assert graph.ops_of("w2v_encoder.proj") & graph.with_status("ok")
