"""Files of every release open in this one, and this one's files open in the first."""

import dataclasses
from pathlib import Path

import pytest
from tensorboardX import SummaryWriter

from fairseq_graphlog import load
from fairseq_graphlog._reports.events import first_release, stored
from tests.formats import samples
from tests.support.events import drawn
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


@pytest.fixture(scope="module", params=["v1_faults", "v1_extras", "today"])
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


def test_the_first_releases_times_on_a_gpu_are_left_out_and_ddps_complaint_is_a_warning():
    graph = load(FORMATS / "v1_faults", tag="unused")._data
    assert "may be cold" in graph.notes[0]
    graph.nodes[0].device = "cuda:0"
    (finding,) = graph.findings
    message = finding.message + (
        '. Under DistributedDataParallel they cause "Expected to have finished reduction": use'
        " them, freeze them, or pass --find-unused-parameters (find_unused_parameters=True)"
    )
    graph.findings = (dataclasses.replace(finding, message=message),)
    first_release.fill_in(graph)
    assert graph.findings == (dataclasses.replace(finding, message=message, level="warning"),)
    assert "forward_ms" not in {*graph.metrics, *(n for node in graph.nodes for n in node.metrics)}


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
