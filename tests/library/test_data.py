"""The graph as data: `Graph.modules`, JSON, CSV, and several models at once."""

import collections
import csv
import dataclasses
import io
import json
import pickle

import pytest
import torch
from torch import nn

from fairseq_graphlog import load, record, trace
from fairseq_graphlog._cli import main
from tests.support import docs
from tests.support.events import drawn
from tests.support.models import net, rows, step, written
from tests.support.runs import CHECKOUT

FIRST_RELEASE = CHECKOUT / "tests/formats/v1"


def language_model():
    body = nn.Sequential(nn.Linear(4, 32), nn.ReLU(), nn.Linear(32, 4))
    decoder = net(lambda self, h: self.head(h), head=nn.Linear(4, 10, bias=False))
    model = net(
        lambda self, ids: self.decoder(self.body(self.embed(ids))),
        embed=nn.Embedding(10, 4),
        body=body,
        decoder=decoder,
    )
    decoder.head.weight = model.embed.weight
    return model


@pytest.fixture
def graph():
    return step(language_model(), torch.arange(6))


@pytest.fixture
def show(capsys):
    def show(folder, *options):
        assert main(["show", str(folder), *options]) == 0
        return capsys.readouterr().out

    return show


def test_modules_is_a_read_only_mapping_of_frozen_records(graph, tmp_path):
    modules = graph.modules
    assert list(modules) == [name for name, _ in language_model().named_modules()]
    body = modules["body"]
    assert (body.type, body.status, body.output_shape) == ("Sequential", "ok", (6, 4))
    assert (body.parameters, body.trainable, body.flops) == (292, 292, 2 * 6 * 256)
    with pytest.raises(TypeError):
        modules["body"] = None
    with pytest.raises(dataclasses.FrozenInstanceError):
        body.flops = 0
    assert pickle.loads(pickle.dumps(graph)).modules == modules
    for name, each in load(written(graph, tmp_path)).modules.items():
        for field, value in vars(modules[name]).items():
            assert getattr(each, field) == (
                pytest.approx(value, abs=1e-5) if type(value) is float else value
            )


def test_tied_weights_say_whose_they_are(graph):
    ties = {name: each.tied_to for name, each in graph.modules.items() if each.tied_to}
    assert ties == {"decoder": ("embed.weight",), "decoder.head": ("embed.weight",)}
    (row,) = [line for line in graph.summary().splitlines() if line.startswith("decoder.head")]
    assert row.endswith("tied to embed.weight")
    assert graph.modules["decoder"].weight_rms == graph.modules["embed"].weight_rms


def test_a_module_with_two_parents_is_a_tie():
    shared = nn.Linear(4, 4, bias=False)
    graph = trace(nn.Sequential(nn.Sequential(shared), nn.Sequential(shared)), rows())
    assert [each.tied_to for each in graph.modules.values()] == [(), (), (), ("0.0.weight",)]


def test_show_as_json_and_csv_gives_the_records(graph, tmp_path, show):
    folder = written(graph, tmp_path)
    records = [dataclasses.asdict(each) for each in load(folder).modules.values()]
    assert json.loads(show(folder, "--format", "json"))["modules"] == json.loads(
        json.dumps(records)
    )
    table = list(csv.DictReader(io.StringIO(show(folder, "--format", "csv", "--depth", "1"))))
    assert [row["name"] for row in table] == ["", "embed", "body", "decoder"]
    assert (table[3]["tied_to"], table[3]["output_shape"]) == ("embed.weight", "[6, 10]")


def test_sort_puts_the_largest_first_and_adds_its_column(graph, tmp_path, show):
    folder = written(graph, tmp_path)
    listed = json.loads(show(folder, "--format", "json", "--sort", "weight_rms"))["modules"]
    sizes = [each["weight_rms"] for each in listed]
    assert sizes == [*sorted(sizes[:-1], reverse=True), None]
    header, _, *lines = show(folder, "--sort", "kept_bytes", "--columns", "gradient_rms").split(
        "\n"
    )
    assert header.split()[-4:] == ["Gradient", "RMS", "Kept", "Status"]
    assert [line.split()[0] for line in lines[:3]] == ["(model)", "body", "body.1"]
    assert (
        " ".join(show(folder).split()[:8])
        == "Module Class Output shape Parameters FLOPs Time Status"
    )


def test_a_json_export_has_the_nodes_and_edges_that_the_docs_describe(graph, tmp_path):
    graph.save(tmp_path / "graph.json")
    document = json.loads((tmp_path / "graph.json").read_text())
    names = {node["name"] for node in document["nodes"]}
    edges = {(edge["source"], edge["target"]) for edge in document["edges"]}
    assert edges == {(s, name) for name in names for s in drawn(graph).sources[name]}
    assert sum(node["metrics"].get("flops", 0) for node in document["nodes"]) == drawn(graph).flops
    keys = {*document, *document["nodes"][0], *document["edges"][0], *document["modules"][0]}
    assert [key for key in keys if f"`{key}`" not in docs.page("docs/reference/data.md")] == []

    graph.save(tmp_path / "body.json", module="body", depth=1)
    document = json.loads((tmp_path / "body.json").read_text())
    assert {node["module"] for node in document["nodes"]} == {"body.0", "body.1", "body.2"}


def test_json_stays_valid_with_nans(tmp_path):
    step(net(lambda self, x: (self.a(x) - 99).log(), "a"), rows(8)).save(tmp_path / "a.json")
    document = json.loads((tmp_path / "a.json").read_text(), parse_constant=pytest.fail)
    assert document["findings"][0]["kind"] == "NaN"


def test_a_name_stays_text_in_a_csv(tmp_path):
    names = ["=1+1", "@x", "-2", " +x", 'a,"b"\nc', "层"]
    model = nn.Sequential(collections.OrderedDict((name, nn.ReLU()) for name in names))
    trace(model, rows()).save(tmp_path / "a.csv")
    with open(tmp_path / "a.csv", newline="", encoding="utf-8") as file:
        cells = [row["name"] for row in csv.DictReader(file)]
    assert cells[1:] == [*(f"'{name}" for name in names[:4]), *names[4:]]


def test_a_file_of_the_first_release_is_data_too(tmp_path, show):
    graph = load(FIRST_RELEASE)
    layer = graph.modules["encoder.layers.0"]
    assert (layer.flops, layer.parameters, layer.kept_bytes) == (211_200, 2_224, None)
    assert json.loads(show(FIRST_RELEASE, "--format", "json", "--sort", "flops"))["findings"]
    assert "Kept" not in graph.summary(depth=1)
    assert "encoder.layers " not in graph.summary(depth=1)
    for extension in ("json", "csv", "dot"):
        graph.save(tmp_path / f"old.{extension}")
        assert "decoder" in (tmp_path / f"old.{extension}").read_text("utf-8")


def test_bad_input_gets_one_line(graph, tmp_path, capsys):
    folder = str(written(graph, tmp_path))
    for options in (
        ["--sort", "flop"],
        ["--columns", "flop"],
        ["--format", "csv", "--sort", "flop"],
    ):
        assert main(["show", folder, *options]) == 1
        (line,) = capsys.readouterr().err.splitlines()
        assert "unknown field 'flop'; use one of name, type" in line
    with pytest.raises(SystemExit):
        main(["show", folder, "--format", "xml"])
    assert len(capsys.readouterr().err.splitlines()) == 1
    with pytest.raises(ValueError, match="depth must be"):
        graph.summary(depth=0)
    with pytest.raises(ValueError, match="unknown module 'bdy'; the model has embed, body"):
        graph.save(tmp_path / "a.csv", module="bdy")
    assert not (tmp_path / "a.csv").exists()


def test_record_takes_several_models():
    student, teacher, x = language_model(), language_model(), torch.arange(6)
    with record({"student": student, "train": teacher}) as recording:
        with torch.no_grad():
            target = teacher(x)
        (student(x) - target).square().mean().backward()
    graph, nodes = recording.graph, drawn(recording.graph)
    assert nodes.children[""] - {"_graphlog"} == {
        "input",
        "student",
        "train",
        "criterion",
        "output",
    }
    assert set(nodes.parameters.values()) <= nodes.upstream("output/loss")
    assert (graph.modules["student"].status, graph.modules["train"].status) == ("ok", "frozen")
    assert graph.modules[""].flops == 2 * graph.modules["student"].flops
    assert graph.findings == ()


@pytest.mark.parametrize(
    ("models", "words"),
    [({}, "is empty"), ({"a": 1}, "'a' must be a torch.nn.Module"), ({1: nn.ReLU()}, "a string")],
)
def test_a_bad_mapping_is_refused(models, words):
    with pytest.raises((TypeError, ValueError), match=words):
        record(models)


def test_the_examples_on_the_page(tmp_path, monkeypatch, graph):
    monkeypatch.chdir(tmp_path)
    written(graph, tmp_path / "runs/example")
    names = {}
    exec("".join(docs.blocks(docs.page("docs/reference/data.md"))), names)
    assert names["heaviest"].name == "body.0"
