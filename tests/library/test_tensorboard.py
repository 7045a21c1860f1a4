"""What is written for TensorBoard alone: warnings, colours, cards, the profile and the text."""

import dataclasses
import re

import pytest
import torch
from tensorboardX import SummaryWriter
from torch import nn

from fairseq_graphlog import record, trace
from fairseq_graphlog._data.findings import Finding
from fairseq_graphlog._data.metrics import Metric, Unit
from fairseq_graphlog._reports.events import graphdef, writing
from fairseq_graphlog._reports.events.graphdef import marks_of
from fairseq_graphlog._reports.events.scopes import scopes_of
from fairseq_graphlog._reports.events.writing import write_graph
from tests.formats import samples
from tests.support.events import drawn, summaries
from tests.support.models import net, rows, step


def colours(graph):
    return {name: graph.text(name, "_XlaCluster") for name in graph.nodes}


def with_findings(graph, *findings):
    graph._data.findings = findings
    return drawn(graph)


def test_each_warning_is_a_node_that_reads_its_cause_and_has_its_colour():
    step_ = step(samples.two_cuts(), rows())
    graph = drawn(step_)
    assert {name: list(node.input) for name, node in graph.warnings.items()} == {
        "findings/no_gradient": graph.of_type("detach"),
        "findings/no_gradient(2)": graph.of_type("data"),
    }
    for node, finding in zip(graph.warnings.values(), step_.findings):
        assert node.attr["message"].s.decode() == finding.message
        assert node.attr["_XlaCluster"].s.decode() == colours(graph)[node.input[0]]
    assert [
        colours(graph)[name] for name in ("a/linear", *graph.of_type("detach"), "c/linear")
    ] == [*("no gradient", "cause", "ok")]


def test_a_card_names_only_its_own_warnings():
    def forward(self, x):
        return self.b(self.a(x).detach()).softmax(-1)

    model = net(forward, "a", "b")
    with record(model) as recording:
        nn.functional.cross_entropy(model(rows()), torch.tensor([0, 1, 2])).backward()
    graph, kinds = drawn(recording.graph), [each.kind for each in recording.graph.findings]
    assert kinds == ["no gradient", "softmax twice"]
    statuses = [graph.text(name, "status") for name in ("detach", "softmax", "b/linear")]
    assert statuses == ["no gradient", "cause of: softmax twice", "ok"]


def test_a_warning_of_any_kind_is_joined_to_something():
    graph = step(net(lambda self, x: self.b(self.a(x)), "a", "b"), rows())
    odd = Finding("odd kind", "a", "", "", "it is odd")
    warnings = with_findings(
        graph,
        odd,
        dataclasses.replace(odd, affected=("b.bias",)),
        dataclasses.replace(odd, level="info"),
    ).warnings
    assert {name: list(node.input) for name, node in warnings.items()} == {
        "findings/odd_kind": ["a/linear"],
        "findings/odd_kind(2)": ["b/bias"],
    }


def test_a_long_message_comes_in_pieces_that_the_server_does_not_drop():
    message = "层 is broken. " * 200
    graph = with_findings(trace(nn.Tanh(), rows()), Finding("failed", "", "", "", message))
    attributes = graph.warnings["findings/failed"].attr
    pieces = [attributes[key] for key in sorted(attributes) if key.startswith("message")]
    assert "".join(each.s.decode() for each in pieces) == message
    assert max(each.ByteSize() for each in pieces) <= 1024


def test_what_a_healthy_model_leaves_idle_has_no_colour_but_an_idle_layer_has():
    body = net(lambda self, x: self.a(x), "a", drop=nn.Dropout(), own=nn.Parameter(rows()))
    healthy = drawn(step(nn.Sequential(body), rows()))
    assert (set(colours(healthy).values()), healthy.warnings) == ({"ok", ""}, {})
    assert healthy.with_status("not run") == {"0/drop", "0/own"}
    body.spare = nn.Linear(4, 4)
    assert colours(drawn(step(nn.Sequential(body), rows())))["0/spare/weight"] == "not run"


def test_cards_have_the_shape_and_every_metric_and_the_record_has_no_card():
    step_ = step(nn.Sequential(nn.Linear(4, 16)), rows())
    step_._data.metrics["odd"] = Metric("odd", "Odd", Unit.SHARE)
    next(node for node in step_._data.nodes if node.op == "linear").metrics["odd"] = 0.25
    graph = drawn(step_)
    assert graph.text("0/weight", "shape") == "[16, 4]"
    assert float(graph.text("0/weight", "gradient_rms")) > 0
    assert graph.number("0/linear", "flops") == 2 * 3 * 4 * 16
    assert [graph.text("0/linear", key) for key in ("kept_bytes", "odd")] == ["48 B", "25.0%"]
    assert graph.record.op == "Const"  # which vanishes, since nothing reads it
    assert all(not key.startswith("_graphlog") for n in graph.nodes.values() for key in n.attr)


def test_cards_spell_wrappers_out_and_say_which_statistics_are_of_a_shard():
    graph = step(nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4)), rows())
    for name in "01":
        graph._data.modules[name].wrapped_name = f"module.{name}"
    graph._data.modules["1"].is_sharded = True
    graph = drawn(graph)
    keys = ("module", "parameter", "statistics")
    assert [[graph.text(f"{name}/bias", key) for key in keys] for name in "01"] == [
        ["module.0", "module.0.bias", ""],
        ["module.1", "1.bias", "of the part that this rank holds"],
    ]


def test_an_op_is_never_mistaken_for_one_that_tensorboard_hides():
    graph = trace(nn.Tanh(), rows())
    next(node for node in graph._data.nodes if node.op == "tanh").op = "ConstSummary"
    assert drawn(graph).of_type("constsummary")


def stats(graph):
    messages = pytest.importorskip("tensorboard.compat.proto.config_pb2")
    metadata = graphdef.run_metadata(graph, scopes_of(graph), marks_of(graph))
    (device,) = messages.RunMetadata.FromString(metadata).step_stats.dev_stats
    return {each.node_name: each for each in device.node_stats}


def test_memory_is_what_was_kept_or_else_the_outputs_size():
    model = nn.Sequential(nn.Linear(4, 16))
    sizes = [
        stats(g._data)["0/linear"].memory[0].total_bytes
        for g in (step(model, rows()), trace(model, rows()))
    ]
    assert sizes == [3 * 4 * 4, 3 * 16 * 4]


def test_a_graph_without_times_shows_none():
    graph = step(nn.Sequential(nn.Linear(4, 4)), rows())._data
    assert stats(graph)["0/linear"].all_end_rel_micros > 0
    del graph.metrics["forward_ms"]
    assert [name for name, each in stats(graph).items() if each.all_end_rel_micros] == ["untimed"]
    assert stats(graph)["0/linear"].memory[0].total_bytes == 48
    assert "Forward" not in writing.markdown(graph, 0)


def test_the_text_begins_with_the_step_the_warnings_the_totals_and_the_heaviest_modules():
    layers = [nn.Linear(4, 4) for _ in range(20)]
    model = nn.Sequential(*layers, samples.two_cuts(), nn.Linear(4, 300_000))
    graph = step(model, rows())._data
    graph.title = "update 10"
    heading, first, _, heaviest, totals, *_, table = writing.markdown(graph, 3).split("\n\n")
    assert heading == "**Sequential at update 10: 2 warnings**"
    assert first.startswith("**Warning (no gradient):** no gradient reaches")
    assert [line.split()[:3] for line in heaviest.splitlines()[2:4]] == [
        ["Total", "1.5M", "7.2M"],
        ["21", "1.5M", "7.2M"],
    ]
    assert totals.startswith("1,500,460 parameters")
    assert len(table.splitlines()) == 2 + len(graph.modules) + 2
    assert not re.search(r"\d,\d", heaviest + table)


def test_the_newest_text_is_also_under_the_first_tag(tmp_path):
    with SummaryWriter(str(tmp_path)) as writer:
        for number, title in enumerate(["update 0", "update 1", ""]):
            graph = dataclasses.replace(trace(nn.Tanh(), rows())._data, title=title)
            write_graph(writer, graph, number, as_run_graph=number == 0, tag=f"update_{number}")
    texts = summaries(tmp_path, "text")
    assert texts["graph"] == texts["graph/update_1"]
    assert texts["graph/update_2"].startswith(b"**Tanh at step 2: no warnings**")
