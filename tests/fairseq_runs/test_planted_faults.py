"""Faults planted in a real fairseq model, through a user's own --user-dir."""

import re

import pytest

from tests.support.events import default_graph, run_graphs, summaries
from tests.support.runs import planted_line


@pytest.mark.parametrize(
    ("fault", "starved", "op", "module"),
    [
        ("detach", {"down"}, "detach", "adapter"),
        ("no_grad", {"down"}, "mul", "adapter"),
        ("numpy", {"down"}, "data", "adapter"),
        ("argmax", {"down"}, "argsort", "adapter"),
        ("unused", {"down", "up"}, "linear", "adapter.up"),
        ("zero", {"down"}, "relu", "adapter"),
    ],
)
def test_a_lost_gradient_is_reported_once_with_its_line(fairseq, fault, starved, op, module):
    run = fairseq.planted(fault, "--log-graph").succeeded()
    (finding,) = run.stored_warnings
    assert run.warnings == [finding.message]
    assert (finding.module, finding.op) == (module, op)
    assert planted_line(fault) in finding.message
    assert {name.split(".")[1] for name in finding.affected} == starved
    status = "zero gradient" if fault == "zero" else "no gradient"
    assert finding.kind == status
    graph = default_graph(run.logdir)  # a zero gradient is a warning only once it has lasted
    assert graph.scope("adapter/down") <= graph.with_status(status)
    assert graph.text("adapter/down/linear", "_XlaCluster") == status
    assert not graph.scope("encoder") & graph.with_status(status)


def test_unused_parameters_are_no_warning(fairseq):
    run = fairseq.planted("spare", "--log-graph").succeeded()
    assert run.warnings == []
    assert "spare (weight, bias)" in run.messages("INFO")[0]
    assert run.graph.scope("spare") == {"spare/weight", "spare/bias"}


def test_what_layerdrop_skipped_is_drawn_as_not_run(fairseq):
    run = fairseq.logged("transformer_layerdrop")
    graph = run.graph
    for half in ("encoder", "decoder"):
        assert graph.children[f"{half}/layers"] == set("0123")
    skipped = [n for n in range(4) if not graph.ops_of(f"decoder.layers.{n}")]
    assert skipped
    assert graph.scope(f"decoder/layers/{skipped[0]}") <= graph.with_status("not run")
    assert run.warnings == []


def test_a_crash_leaves_the_partial_graph_and_the_original_error(fairseq):
    run = fairseq.planted("shape", "--log-graph")
    assert run.status == 1
    assert run.log.strip().splitlines()[-1].startswith("RuntimeError: The size of tensor a (4)")
    (warning,) = run.warnings
    assert planted_line("shape") in warning
    assert "float32 [5] on cpu" in warning
    assert run.graph.with_status("failed") == {"adapter/add"}
    assert "input/src_tokens" in run.graph.upstream("adapter/add")


@pytest.mark.parametrize(
    ("fault", "op", "fact", "extra"),
    [
        ("forward nan", "log", "forward pass", []),
        ("forward nan", "log", "forward pass", ["--checkpoint-activations"]),
        ("backward nan", "sqrt", "backward pass", []),
        ("masked row", "softmax", "`masked_fill`", []),
    ],
)
def test_the_op_that_made_a_nan_is_found_at_any_update(fairseq, fault, op, fact, extra):
    run = fairseq.planted(fault, "--log-graph", "--max-update", "9", *extra, FAULT_AT="3")
    assert run.log.strip().splitlines()[-1].startswith("FloatingPointError")
    (warning,) = run.warnings
    assert warning.startswith("update 3: ") and planted_line(fault) in warning and fact in warning
    healthy, broken = run_graphs(run.logdir)
    assert (healthy.with_status("NaN"), broken.with_status("NaN")) == (set(), {f"adapter/{op}"})
    assert not broken.of_type("isnan")  # NanDetector's own ops
    assert list(summaries(run.logdir, "graph_run_metadata")) == ["nan_3"]


def test_a_nan_in_a_later_micro_batch_of_the_first_update(fairseq):
    run = fairseq.planted("odd nan", "--log-graph", "--update-freq", "2")
    (warning,) = run.warnings
    assert planted_line("odd nan") in warning
    (graph,) = run_graphs(run.logdir)
    assert graph.with_status("NaN")


def test_a_nan_that_does_not_recur_is_said_not_to(fairseq):
    run = fairseq.planted("one nan", "--log-graph", FAULT_AT="1")
    assert "FloatingPointError" in run.log
    (warning,) = run.warnings
    assert "did not recur" in warning
    assert len(run_graphs(run.logdir)) == 1


def test_a_criterions_own_weights_are_drawn_but_not_counted_as_the_models(fairseq):
    run = fairseq.train("lstm", *fairseq.own_model[:2], "--criterion", "tempered", "--log-graph")
    run.succeeded()
    assert run.graph.parameters["criterion.temperature"] in run.graph.upstream("output/loss")
    count = re.search(r"([\d,]+) parameters", summaries(run.logdir, "text")["graph"].decode())[1]
    assert f"num. shared model params: {count} " in run.log
