"""Files of every release open in this one, and this one's files open in the first."""

import base64
import json
import re
import zlib
from pathlib import Path

import pytest
from tensorboardX import SummaryWriter

from fairseq_graphlog import load
from fairseq_graphlog._reports.events import stored
from tests.formats import samples
from tests.support.events import drawn, summaries
from tests.support.models import rows, step

FORMATS = Path(samples.__file__).parent
# By tag: each finding's kind, level, causes and affected parameters.
FINDINGS = {
    "two_cuts": [
        ("no gradient", "warning", [("", "detach")], {"a.weight", "a.bias"}),
        ("no gradient", "warning", [("", "data")], {"b.weight", "b.bias"}),
    ],
    "cut_in_each_layer": [
        (
            "no gradient",
            "warning",
            [("1", "detach"), ("2", "detach")],
            {"1.inner.weight", "1.inner.bias", "2.inner.weight", "2.inner.bias"},
        )
    ],
    "zero_in_a_function": [("zero gradient", "warning", [("", "cos")], {"a.weight", "a.bias"})],
    "unused": [("not run", "info", [], {"own", "spare.weight"})],
    "failed": [("failed", "warning", [("", "add")], set())],
    "ties": [],
}


@pytest.fixture(scope="module", params=["v1_extras", "v1_arguments", "today"])
def sample(request, tmp_path_factory):
    if request.param != "today":
        return FORMATS / request.param
    folder = tmp_path_factory.mktemp("today")
    samples.write(str(folder))
    return folder


@pytest.mark.parametrize("tag", FINDINGS)
def test_findings_have_their_level_causes_and_victims(sample, tag):
    graph = load(sample, tag=tag)._data

    def causes(number):
        return [(node.module or "", node.op) for node in graph.nodes if number in node.causes]

    found = [(f.kind, f.level, causes(n), set(f.affected)) for n, f in enumerate(graph.findings)]
    assert found == FINDINGS[tag]


def test_tied_weights_and_shared_modules_say_whose_they_are(sample):
    modules = load(sample, tag="ties").modules
    assert {name: set(each.tied_to) for name, each in modules.items() if each.tied_to} == {
        "1": {"0.embed.weight", "0.embed.bias"},
        "2": {"0.embed.weight"},
    }


def test_what_the_first_release_did_not_measure_is_none():
    old, new = (
        load(FORMATS / name, tag="ties").modules["2"] for name in ("v1_faults", "v1_extras")
    )
    assert old.flops == new.flops == 2 * 8 * 16
    assert (old.kept_bytes, old.backward_ms, old.output_rms) == (None, None, None)
    assert new.kept_bytes == 8 * 4 * 4
    assert new.output_rms > 0


@pytest.mark.parametrize("tag", FINDINGS)
def test_the_first_releases_findings_have_what_was_stored_and_their_kinds_level(tag):
    graph = load(FORMATS / "v1_faults", tag=tag)
    assert [(each.kind, each.level) for each in graph.findings] == [x[:2] for x in FINDINGS[tag]]
    assert not any(each.affected for each in graph.findings)
    assert not any(each.tied_to for each in graph.modules.values())
    assert "Release 0.1 stored no ties" in graph.summary()


@pytest.mark.parametrize("folder", sorted(each.name for each in FORMATS.glob("v*")))
def test_each_graph_of_a_release_opens_with_all_that_it_stored(folder, tmp_path):
    tagged = summaries(FORMATS / folder, "graph_run_metadata")
    assert tagged
    for tag, payload in tagged.items():
        packed = re.search(rb"_graphlog_record.{2,12}?(eA[\w+/=]+)", payload, re.DOTALL)[1]
        then = json.loads(zlib.decompress(base64.b64decode(packed)))
        graph = load(FORMATS / folder, tag=tag)
        now = drawn(graph).stored
        del then["nodes"]["name"], now["nodes"]["name"]  # each release groups boxes in its own way
        for key in ("nodes", "modules", "findings", "cut_short_at"):
            assert now[key] == then[key], (tag, key)
        unread = {"arguments", "is_first_release"}  # of release 0.3. The nodes have the arguments
        for key in then.get("extras", {}).keys() - {"modules", "notes", *unread}:
            assert now["extras"][key] == then["extras"][key], (tag, key)
        assert {*now["extras"]["notes"]} >= {*then.get("extras", {}).get("notes", ())}
        for key, column in then.get("extras", {}).get("modules", {}).items():
            assert now["extras"]["modules"][key] == column, (tag, key)
        assert graph.diff(graph) == ()
        for extension in ("json", "csv", "dot"):
            graph.save(tmp_path / f"graph.{extension}")


def test_format_1s_keys_are_those_that_its_first_reader_takes():
    graph = drawn(step(samples.two_cuts(), rows()))
    record = graph.stored
    assert graph.record.attr["_graphlog_version"].i == 1
    assert set(record) == {"nodes", "modules", "boxes", "findings", "cut_short_at", "extras"}
    assert set(record["nodes"]) == {
        *("op", "kind", "name", "inputs", "shapes", "dtypes", "device", "module", "parameter"),
        *("source", "arguments", "flops", "uncounted", "inferred", "repeats", "nanoseconds"),
        *("output_bytes", "status"),
    }
    assert set(record["modules"]["a"]) == {
        *("type", "output_shape", "parameters", "trainable", "is_companion", "status")
    }
    assert set(record["boxes"]["a"]) == {"kind", "label", "module"}
    assert set(record["findings"][0]) == {"kind", "module", "op", "source", "message"}
    assert record["nodes"]["name"] == list(graph.nodes)


def test_format_1s_words_are_those_that_its_first_reader_knows():
    columns = {"status": list(stored.Status)}
    stored._take_not_finite(columns)
    statuses = dict.fromkeys(columns["status"])
    assert [[each.value for each in kind] for kind in (stored.Kind, statuses, stored.BoxKind)] == [
        ["op", "input", "output", "parameter", "constant", "module"],
        ["ok", "frozen", "not run", "zero gradient", "no gradient", "NaN", "failed"],
        ["module", "container", "function", "loop", "group", "bookkeeping"],
    ]


def test_a_graph_comes_back_as_it_was_written(tmp_path):
    graph = step(samples.two_cuts(), rows(8))
    with SummaryWriter(str(tmp_path)) as writer:
        graph.write(writer)
    loaded = load(tmp_path)
    assert loaded.findings == graph.findings
    assert loaded.summary() == graph.summary()
    for name, module in graph.modules.items():
        numbers = {key: value for key, value in vars(module).items() if type(value) is float}
        back = vars(loaded.modules[name])
        assert {key: back[key] for key in numbers} == pytest.approx(numbers, abs=1e-4)
        assert {**back, **numbers} == vars(module)
