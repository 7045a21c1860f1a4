"""Spikes, and the time of a whole step, under fairseq."""

import math
import re

import pytest

from fairseq_graphlog import load
from tests.support import zoo
from tests.support.callbacks import tags
from tests.support.whole_step import step_line, step_times

PLUGIN = ["--user-dir", "fairseq_graphlog"]


def spikes(run):
    return [each for each in run.warnings if each.startswith("spike")]


@pytest.mark.every_fairseq
def test_three_spikes_are_logged_and_recorded_and_no_bit_changes(fairseq):
    flags = ["--max-update", "54", "--clip-norm", "1"]
    run = fairseq.planted("spike", "--log-graph", *flags, FAULT_AT="15").succeeded()
    assert run.weights == fairseq.planted("spike", *flags, FAULT_AT="15").weights
    assert tags(run.logdir) == ["spike_15", "spike_27", "spike_39", "update_9"]
    assert spikes(run) == run.warnings
    first, _, _ = run.warnings
    assert re.fullmatch(
        r"spike at update 15: the gradient norm jumped from about \S+ to \S+ \(\S+ times\)\. "
        r"On the trainer's curves, update 15 is step 16\. "
        r"Most of the gradient is in adapter\.down \(\d+%\).*\. The learning rate has not just "
        r"changed\. The ids of the batch's examples are \d+, \d+, \d+, \d+",
        first,
    )
    assert run.log.index(first) < run.log.index("adapter call 17")
    graph = load(run.logdir, tag="spike_15")
    stored = [each.message for each in graph.findings if each.kind == "spike"]
    assert stored == [first.partition(". The ids")[0]]
    assert "What has moved most since update 9: " in graph.summary()
    assert "since update 16: " in load(run.logdir, tag="spike_27").summary()


def test_a_divergence_is_one_spike_that_names_the_new_rate(fairseq):
    run = fairseq.planted("high rate", "--log-graph", "--max-update", "40", FAULT_AT="20")
    (warning,) = spikes(run.succeeded())
    assert warning.startswith("spike at update 21: the loss jumped")
    assert "The learning rate changed from 0.001 to 3 at update 20" in warning
    assert tags(run.logdir) == ["spike_21", "update_9"]


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        (["--log-graph", "--log-graph-at=3", "--max-update=16"], ["update_3"]),
        (["--log-graph-at=3", "--max-update=18"], ["update_3"]),
    ],
)
def test_a_spike_is_logged_also_where_no_recording_follows(fairseq, flags, expected):
    run = fairseq.planted("spike", *flags, FAULT_AT="15").succeeded()
    assert len(spikes(run)) == 1
    assert tags(run.logdir) == expected


@pytest.mark.every_fairseq
def test_the_whole_step_shows_a_slow_loader_and_leaves_out_validation(fairseq):
    flags = ["--log-graph-at=3", "--max-update=4", "--update-freq=2", "--data-buffer-size=0"]
    flags += ["--validate-interval-updates=1", "--batch-size-valid=64"]
    options = {"env": {"FAULT": "slow data"}, "without": ["--disable-validation"]}
    run = fairseq.train("transformer", *fairseq.own_model, *flags, **options).succeeded()
    assert run.log.count("begin validation") >= 4
    graph = load(run.logdir)
    wait, rest = step_times(graph)
    assert 200 <= wait < 1100
    assert 0 < rest < 2000
    assert "(update 2, not recorded)" in step_line(graph)
    assert re.search(r"padding is \d+% of src_tokens, \d+% of prev_output_tokens", step_line(graph))


@pytest.mark.parametrize(
    "precision", [[], ["--fp16", "--fp16-no-flatten-grads"], ["--memory-efficient-fp16"]]
)
def test_the_curves_add_up_to_fairseqs_own_norm_at_its_own_steps(fairseq, stack, precision):
    if precision and not zoo.trains_on("transformer_fp16", stack):
        pytest.skip("this torch has no fp16 on a CPU")
    flags = ["--log-graph", "--max-update=12", "--clip-norm=0.01", "--log-interval=1", *precision]
    run = fairseq.train("transformer", *PLUGIN, *flags, "--update-freq=2").succeeded()
    graph = load(run.logdir)
    norms = [float(each) for each in re.findall(r"train_inner.*gnorm\W+([\d.]+)", run.log)]
    halves = [dict(graph.curves["gradient_rms"][name]) for name in ("encoder", "decoder")]
    assert {1, 12} <= halves[0].keys()
    # The spare weights of the fused encoder have no gradient.
    spare = {name for each in graph.findings for name in each.affected}
    weights = [x for x in graph._data.nodes if x.parameter and x.parameter not in spare]
    sizes = [
        sum(math.prod(x.shapes[0]) for x in weights if x.parameter.startswith(name))
        for name in ("encoder", "decoder")
    ]
    for step in halves[0]:
        norm = math.sqrt(sum(each[step] ** 2 * size for each, size in zip(halves, sizes)))
        assert norm == pytest.approx(norms[step - 1], rel=0.02)


def test_a_rate_that_falls_to_zero_between_recordings_is_named(fairseq):
    flags = ["--lr-scheduler=polynomial_decay", "--total-num-update=20", "--max-update=45"]
    run = fairseq.train("transformer", *PLUGIN, "--log-graph", *flags).succeeded()
    (warning,) = run.warnings
    assert warning.startswith("the learning rate has been 0 since update 20")
    graph = load(run.logdir)
    assert [x.update for x in graph.findings if x.message == warning] == [20]
    assert graph._data.run.ending == "ended"
