"""Batches and results are taken as they are."""

import collections
import dataclasses
import random
import types

import pytest
import torch
from tensorboardX import RecordWriter, SummaryWriter
from torch import nn

from fairseq_graphlog import GraphLogTaskMixin, add_graph, record, trace
from fairseq_graphlog._reports.events import records
from tests.support.events import drawn, only_graph, read_events, run_graphs, summaries
from tests.support.models import net, rows, traced


def translate(self, src_tokens, src_lengths, prev_output_tokens=None):
    return self.a(src_tokens) + self.b(prev_output_tokens)


def sample():
    net_input = {"src_tokens": rows(), "src_lengths": torch.ones(3), "prev_output_tokens": rows()}
    return {"id": torch.arange(3), "ntokens": 12, "net_input": net_input, "target": rows()}


@pytest.mark.parametrize(
    "batch",
    [
        sample(),
        [sample(), sample()],
        [{}, None, sample()],
        sample()["net_input"],
        collections.UserDict(sample()["net_input"]),
        list(sample()["net_input"].values()),
        tuple(sample()["net_input"].values()),
    ],
)
def test_a_batch_is_fitted_to_forward(batch):
    graph = drawn(trace(net(translate, "a", "b"), batch))
    assert graph.scope("input") == {f"input/{name}" for name in sample()["net_input"]}
    assert graph.readers["input/src_tokens"] == ["a/linear"]
    assert graph.readers["input/src_lengths"] == []


Pair = collections.namedtuple("Pair", "left right")


@pytest.mark.parametrize(
    ("batch", "names"),
    [
        ({"x": rows(), "y": {"z": rows(), "n": 1}}, ["batch/x", "batch/y/z"]),
        ([rows(), rows()], ["batch/0", "batch/1"]),
        (Pair(rows(), rows()), ["batch/left", "batch/right"]),
        (rows(), ["batch"]),
    ],
)
def test_all_else_is_the_one_argument_and_arrives_untouched(batch, names):
    received = []
    model = net(lambda self, batch: received.append(batch))
    assert drawn(trace(model, batch)).scope("input") == {f"input/{name}" for name in names}
    assert len(received) == 1
    assert received[0] is batch


def test_a_batch_that_does_not_fit_names_both_sides():
    with pytest.raises(TypeError) as raised:
        trace(net(translate, "a", "b"), {"source": rows(), "ntokens": 3})
    assert "wants (src_tokens, src_lengths, prev_output_tokens=None)" in str(raised.value)
    assert "given (source=Tensor, ntokens=int)" in str(raised.value)


def test_wrong_kinds_of_argument_are_refused_before_the_model_runs(tmp_path):
    model = net(lambda self: pytest.fail("the model ran"))
    with pytest.raises(TypeError, match=r"torch\.nn\.Module, not function"):
        trace(translate)
    with pytest.raises(TypeError, match="SummaryWriter, not str"):
        add_graph("runs", model)
    with SummaryWriter(str(tmp_path)) as writer, pytest.raises(TypeError, match="step must be"):
        add_graph(writer, model, step="1")
    with pytest.raises(RuntimeError, match="has ended"), record(model) as recording:
        _ = recording.graph


def test_tensors_are_found_through_slots_cycles_and_shared_references():
    class Slotted:
        __slots__ = ("features", "unset")

    @dataclasses.dataclass
    class Batch:
        first: Slotted
        again: torch.Tensor
        itself: object = None

    inner = Slotted()
    inner.features = rows()
    batch = Batch(inner, inner.features)
    batch.itself = batch
    graph = traced(
        net(lambda self, batch: {"out": [self.a(batch.first.features), batch]}, "a"), batch
    )
    assert graph.scope("input") == {"input/batch/again"}
    assert "input/batch/again" in graph.upstream("output/out/0")


def test_deep_and_huge_containers_neither_overflow_nor_stall():
    deep = [rows()]
    for _ in range(20_000):
        deep = [deep]

    def forward(self, deep, huge):
        while isinstance(deep, list):
            deep = deep[0]
        return self.a(deep)

    class Endless(list):
        def __iter__(self):
            return iter(int, 1)

    for device in ("cpu", "meta"):
        graph = traced(net(forward, "a").to(device), deep, Endless())
        (name,) = graph.scope("input")
        assert graph.readers[name] == ["a/linear"]


def test_record_names_inputs_by_forward_or_by_their_variables():
    model = net(lambda self, features: self.a(features), "a")

    def train(batch, labels):
        with record(model) as recording:
            nn.functional.mse_loss(model(batch["x"]), labels).backward()
        return recording.graph

    graph = drawn(train({"x": rows()}, rows()))
    assert graph.scope("input") == {"input/features", "input/labels"}
    assert graph.children[""] == {"input", "a", "criterion", "output"}
    assert graph.sources["output/loss"] == ["criterion/mse_loss"]


def test_the_mixin_drops_metadata_and_keeps_clashing_names_apart():
    batch = sample()
    batch["net_input"]["target"] = rows()
    inputs = GraphLogTaskMixin().graph_inputs(batch)
    assert list(inputs) == [*batch["net_input"], "id", "sample/target"]
    assert inputs["target"] is batch["net_input"]["target"]


def torch_writer(folder):
    return pytest.importorskip("torch.utils.tensorboard", exc_type=ImportError).SummaryWriter(
        folder
    )


@pytest.mark.parametrize("make_writer", [SummaryWriter, torch_writer])
def test_graphs_are_on_disk_at_once_and_tags_keep_them_apart(tmp_path, make_writer):
    with make_writer(str(tmp_path)) as writer:
        add_graph(writer, nn.Linear(4, 4), rows(), step=3)
        add_graph(writer, nn.ReLU(), rows(), tag="generator")
        add_graph(writer, nn.Tanh(), rows(), tag="critic")
        assert only_graph(tmp_path).of_type("linear")
        assert [graph.step for graph in run_graphs(tmp_path)] == [3]
        tagged = summaries(tmp_path, "graph_run_metadata")
    assert b"relu" in tagged["generator"]
    assert b"tanh" in tagged["critic"]
    assert not any(event.HasField("session_log") for event in read_events(tmp_path))


def test_records_are_framed_as_tensorboardx_frames_them(tmp_path):
    rng = random.Random(0)
    sizes = (0, 1, 127, 128, 129, 205, 206, 414, 415, 5000, 70_000)
    payloads = [bytes(rng.choices(range(256), k=size)) for size in sizes]
    writer = RecordWriter(str(tmp_path / "records"))
    for payload in payloads:
        writer.write(payload)
    writer.close()
    assert (tmp_path / "records").read_bytes() == b"".join(map(records.record, payloads))


@pytest.mark.parametrize("make_writer", [SummaryWriter, torch_writer])
def test_a_writer_that_is_built_otherwise_gets_events_through_its_queue(tmp_path, make_writer):
    with make_writer(str(tmp_path)) as writer:
        inner = writer.file_writer.event_writer
        public = {name: getattr(inner, name) for name in ("add_event", "flush", "close")}
        writer.file_writer.event_writer = types.SimpleNamespace(**public)
        add_graph(writer, nn.Linear(4, 4), rows(), step=3)
    assert only_graph(tmp_path).step == 3
