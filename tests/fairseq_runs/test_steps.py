"""Which steps are recorded, and that nothing is said or written twice."""

import pytest
import torch

from fairseq_graphlog import load
from tests.support.callbacks import tags
from tests.support.events import run_graphs
from tests.support.runs import PLUGIN, planted_line


def test_the_first_step_has_no_times_and_the_tenth_has(fairseq):
    run = fairseq.planted("detach", "--log-graph", "--max-update", "12").succeeded()
    assert run.weights == fairseq.planted("detach", "--max-update", "12").weights
    assert [graph.step for graph in run_graphs(run.logdir)] == [0]
    assert tags(run.logdir) == ["update_9"]
    first, tenth = load(run.logdir, step=0), load(run.logdir, tag="update_9")
    assert first.modules[""].forward_ms is None
    assert "No times" in first.summary()
    assert min(tenth.modules[""].forward_ms, tenth.modules[""].backward_ms) > 0
    assert "cold" not in tenth.summary()
    (warning,) = run.warnings  # though both graphs have it
    assert [each.message for each in (*first.findings, *tenth.findings)].count(warning) == 2


def test_a_finding_that_is_new_in_the_tenth_step_names_its_update(fairseq):
    run = fairseq.planted("detach", "--log-graph", "--max-update", "10", FAULT_AT="5").succeeded()
    (warning,) = run.warnings
    assert warning.startswith("update 9: no gradient reaches adapter.down")


def test_log_graph_at_logs_exactly_what_it_names(fairseq):
    run = fairseq.planted("", "--log-graph-at", "0,3", "--max-update", "11").succeeded()
    assert tags(run.logdir) == ["update_0", "update_3"]
    assert load(run.logdir, tag="update_0").modules[""].forward_ms is None
    assert load(run.logdir, tag="update_3").modules[""].forward_ms > 0


@pytest.mark.every_fairseq
@pytest.mark.parametrize(
    ("flag", "expected"),
    [("--log-graph", ["nan_0"]), ("--log-graph-at=0", ["nan_0", "update_0"])],
)
def test_a_nan_in_a_recorded_step_is_logged_once(fairseq, flag, expected):
    run = fairseq.planted("forward nan", flag)
    assert run.log.strip().splitlines()[-1].startswith("FloatingPointError")
    (warning,) = run.warnings
    assert warning.startswith(f"update 0: `log` in adapter at {planted_line('forward nan')}")
    assert tags(run.logdir) == expected
    assert len(run_graphs(run.logdir)) == len(expected)


@pytest.mark.skipif(not hasattr(getattr(torch, "amp", 0), "GradScaler"), reason="no CPU scaler")
def test_a_nan_under_amp_is_logged_and_written_once(fairseq):
    # The scale falls from 128 to the least at the third try of one batch.
    amp = ["--amp", "--min-loss-scale", "16", "--max-update", "4"]
    run = fairseq.planted("forward nan", "--log-graph", *amp, FAULT_AT="2", CPU_AMP="1")
    assert run.log.count("Detected nan/inf grad norm") == 3  # fairseq's own reruns
    (warning,) = run.warnings
    assert warning.startswith("update 2: `log` in adapter")
    assert [graph.step for graph in run_graphs(run.logdir)] == [0, 2]


def test_a_rerun_into_the_same_folder_gets_the_highest_step(fairseq):
    died = fairseq.planted("forward nan", "--log-graph", "--max-update", "9", FAULT_AT="3")
    fairseq.train("transformer", *fairseq.own_model, "--log-graph", folder=died.folder).succeeded()
    graphs = sorted(run_graphs(died.logdir), key=lambda graph: graph.step)
    assert [(graph.step, bool(graph.with_status("NaN"))) for graph in graphs] == [
        (0, False),
        (3, True),
        (4, False),
    ]


def test_running_out_of_memory_later_names_the_modules_that_kept_most(fairseq):
    run = fairseq.planted("oom", "--log-graph", "--max-update", "4", FAULT_AT="2").succeeded()
    (warning,) = run.warnings
    assert warning.startswith("update 2 ran out of memory; update 0 kept ")
    named = [each.split()[0] for each in warning.partition("most of all in ")[2].split(", ")]
    kept = [load(run.logdir).modules[name].kept_bytes for name in named]
    assert len(kept) == 3
    assert kept == sorted(kept, reverse=True)


@pytest.mark.every_fairseq
def test_the_loss_scale_is_divided_out_and_fp32_copies_raise_no_alarm(fairseq, stack):
    if stack == "oldest":
        pytest.skip("this torch has no half precision on a CPU")
    sizes = []
    for scale in ("1", "8"):
        half = ["--fp16", "--fp16-no-flatten-grads", "--fp16-init-scale", scale]
        run = fairseq.planted("", "--log-graph", *half).succeeded()
        assert run.warnings == []
        sizes.append(load(run.logdir).modules[""].gradient_rms)
    assert sizes[0] == pytest.approx(sizes[1], rel=0.01)


@pytest.mark.every_fairseq
def test_a_graphs_gradient_is_that_of_the_curves(fairseq):
    graph = load(fairseq.train("lstm", *PLUGIN, "--log-graph", "--max-update=1").succeeded().logdir)
    for name in ("encoder", "decoder"):
        ((_, point),) = graph.curves["gradient_rms"][name]
        assert graph.modules[name].gradient_rms == pytest.approx(point, rel=0.02)
