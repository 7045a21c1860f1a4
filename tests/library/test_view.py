"""Colours, groups and names, on small recordings."""

import base64
import json
import re
import zlib
from pathlib import Path

import pytest

from fairseq_graphlog._data.findings import Diagnosis, Finding
from fairseq_graphlog._data.graph import BoxKind, Kind, Status
from fairseq_graphlog._data.recording import nodes_under
from fairseq_graphlog._graph import Graph, load
from fairseq_graphlog._reports.events import stored
from fairseq_graphlog._reports.events.scopes import Names, scopes_of
from fairseq_graphlog._view.build import build_graph, set_statuses
from tests.support.events import drawn
from tests.support.models import written
from tests.support.recordings import Sketch


def layer(sketch, name, *inputs, **weight):
    with sketch.module(name):
        return sketch.op("linear", *inputs, sketch.weight(f"{name}.weight", **weight))


def statuses(recording, *diagnoses):
    before, draft = repr(recording), recording.draft()
    set_statuses(draft, recording, diagnoses)
    assert repr(recording) == before
    nodes = {index: node.status.value for index, node in enumerate(draft.nodes)}
    return draft, nodes, {name: info.status.value for name, info in draft.modules.items()}


def blame(kind, causes, affected, level="warning"):
    return Diagnosis(Finding(kind, "", "", "", "a message", level), causes, affected)


def two_layers(**first_weight):
    """Return the recording, the first layer's weight and op, and the op after that layer."""
    sketch = Sketch()
    first = layer(sketch, "a", sketch.input(), **first_weight)
    between = sketch.op("relu", first)
    sketch.loss(layer(sketch, "b", between))
    return sketch.done(), first - 1, first, between


def test_a_victims_status_spreads_to_its_module_and_ops_and_no_further():
    recording, weight, op, cause = two_layers()
    draft, nodes, modules = statuses(recording, blame("no gradient", (cause,), (weight,)))
    assert {index for index in nodes if nodes[index] != "ok"} == {weight, op, cause}
    assert modules == {"": "ok", "a": "no gradient", "b": "ok"}
    assert [index for index, node in enumerate(draft.nodes) if node.causes == (0,)] == [cause]
    assert {node.status for node in recording.nodes} == {Status.OK}


def test_a_nan_colours_only_its_cause_and_that_causes_module():
    recording, weight, op, _ = two_layers()
    _, nodes, modules = statuses(recording, blame("NaN", (op,), (weight,)))
    assert {index for index in nodes if nodes[index] != "ok"} == {op}
    assert modules["a"] == "NaN"


@pytest.mark.parametrize(("kind", "level"), [("no gradient", "info"), ("a new kind", "warning")])
def test_other_findings_mark_their_cause_but_give_no_status(kind, level):
    recording, weight, _, cause = two_layers()
    draft, nodes, _ = statuses(recording, blame(kind, (cause,), (weight,), level))
    assert set(nodes.values()) == {"ok"}
    assert draft.nodes[cause].causes == (0,)


def test_the_graver_status_wins_in_any_order():
    recording, _, _, cause = two_layers()
    both = [blame("failed", (cause,), ()), blame("zero gradient", (cause,), ())]
    assert [statuses(recording, *each)[1][cause] for each in (both, both[::-1])] == ["failed"] * 2


def test_a_frozen_module_does_not_make_its_parent_frozen():
    recording, weight, op, _ = two_layers(requires_grad=False, gradient=None)
    _, nodes, modules = statuses(recording)
    assert (nodes[weight], nodes[op]) == ("frozen", "frozen")
    assert modules == {"": "ok", "a": "frozen", "b": "ok"}


def crowded(middle):
    """Return the graph of a module with fourteen layers, and whatever `middle` adds among them."""
    sketch = Sketch()
    x = sketch.input()
    with sketch.module("body"):
        ends = middle(sketch, [layer(sketch, f"body.before{n}", x) for n in range(7)])
        after = [layer(sketch, f"body.after{n}", *ends) for n in range(7)]
        sketch.loss(sketch.op("cat", *after, line=900))
    return build_graph(sketch.done())


def groups(graph, top="body"):
    """Return the ops of each group under this box, by the group's label."""
    scopes = scopes_of(graph)
    ops = {name: graph.nodes[i] for i, name in scopes.names.items()}
    return {
        box.label: [n.op for x, n in ops.items() if x.startswith(f"{name}/") and n.kind is Kind.OP]
        for name, box in scopes.boxes.items()
        if box.kind is BoxKind.GROUP and name.startswith(f"{top}/")
    }


def test_separate_branches_get_separate_boxes_though_they_share_a_constant():
    def middle(sketch, xs):
        mask = sketch._add("constant", [], kind=Kind.CONSTANT, name="tensor", source="model.py:1")
        left, right = sketch.op("setitem", xs[0], mask), sketch.op("getitem", xs[1], mask)
        return [sketch.op("mul", left), sketch.op("view", right)]

    assert groups(crowded(middle)) == {
        "setitem,mul": ["setitem", "mul"],
        "getitem,view": ["getitem", "view"],
    }


def test_a_constant_in_a_functions_box_does_not_join_that_box_to_its_other_readers():
    def middle(sketch, xs):
        mask = sketch._add("constant", [], kind=Kind.CONSTANT, name="tensor", source="model.py:1")
        with sketch.function("apply_mask"):
            left = sketch.op("cos", sketch.op("sin", sketch.op("setitem", xs[0], mask)))
        return [left, sketch.op("view", sketch.op("getitem", xs[1], mask))]

    assert list(groups(crowded(middle))) == ["getitem,view"]


def outline(graph, box):
    return [
        (graph.nodes[child].name, graph.nodes[child].path, graph.nodes[child].op)
        if isinstance(child, int)
        else (child.label, child.kind, child.module, child.has_modules, outline(graph, child))
        for child in box.children
    ]


def test_the_tree_has_no_groups_of_tensorboards_and_comes_back_from_a_file(tmp_path):
    def middle(sketch, xs):
        masks = [
            sketch._add("input", [], kind=Kind.INPUT, name=name, path=("a/b", name))
            for name in ("mask 1", "mask 1", "x(2)")
        ]
        left, right = sketch.op("add", xs[0], *masks), sketch.op("sub", xs[1])
        return [sketch.op("mul", left, sketch.weight("body.a gain")), sketch.op("view", right)]

    graph = crowded(middle)
    before = outline(graph, graph.root)
    assert list(groups(graph)) == ["add,mul", "sub,view"]
    assert BoxKind.GROUP not in {box.kind for box in graph.root.walk()}
    assert [node.op for node in graph.nodes if node.op in ("add", "sub", "mul")] == [
        *("add", "sub", "mul")
    ]
    loaded = load(written(Graph(graph), tmp_path))._data
    assert outline(loaded, loaded.root) == outline(graph, graph.root) == before


def test_the_order_that_grouping_gave_the_ops_of_an_older_file_is_no_change():
    def as_run(sketch, xs):
        left, right = sketch.op("add", xs[0]), sketch.op("sub", xs[1])
        return [sketch.op("mul", left), sketch.op("div", right)]

    def as_grouped(sketch, xs):
        left = sketch.op("mul", sketch.op("add", xs[0]))
        return [left, sketch.op("div", sketch.op("sub", xs[1]))]

    graph, record = crowded(as_run), drawn(Graph(crowded(as_grouped))).stored
    del record["extras"]["names"], record["extras"]["has_grouped_order"]
    old = stored.decode(1, base64.b64encode(zlib.compress(json.dumps(record).encode())))
    assert [node.op for node in old.nodes if node.op in ("sub", "mul")] == ["mul", "sub"]
    assert Graph(old).diff(Graph(graph)) == Graph(graph).diff(Graph(old)) == ()


def test_the_groups_in_a_file_of_the_first_release_are_left_out_of_the_tree():
    folder = Path(__file__).parents[1] / "formats/v1_wrapped"
    graph = load(folder, tag="fsdp_with_original_parameters")._data
    assert [box.label for box in graph.root.walk() if box.kind is BoxKind.GROUP] == ["criterion"]
    assert sorted(nodes_under(graph.root)) == list(range(35))


def test_a_group_is_named_after_its_functions_and_heavy_ops():
    def middle(sketch, xs):
        x = sketch.op("view", xs[0])
        x = sketch.op(
            "matmul", sketch.op("add", x, metrics={"output_bytes": 4}), metrics={"flops": 8}
        )
        with sketch.function("rotate"):
            return [sketch.op("tan", sketch.op("cos", sketch.op("sin", x)))]

    assert list(groups(crowded(middle))) == ["matmul,rotate,..."]


def test_views_of_a_held_tensor_are_named_after_it():
    def middle(sketch, xs):
        mask = sketch._add("constant", [], kind=Kind.CONSTANT, name="_mask", module="body")
        return [*xs, *(sketch.op("getitem", mask, line=line) for line in range(2))]

    names = set(scopes_of(crowded(middle)).names.values())
    assert {"body/_mask/_mask.getitem", "body/_mask/_mask.getitem(2)"} <= names


@pytest.mark.parametrize("branches", [1, 3, 500])
def test_no_box_is_crowded_or_cyclic_however_the_ops_are_joined(branches):
    sketch = Sketch()
    ends = [sketch.input()] * branches
    for line in range(1500):
        ends[line % branches] = sketch.op(f"op{line % 7}", ends[line % branches], line=line)
    sketch.loss(sketch.op("cat", *ends))
    graph = drawn(Graph(build_graph(sketch.done())))
    assert max(map(len, graph.children.values())) <= 40
    assert graph.cyclic_scopes() == set()
    for scope in graph.children if branches == 3 else ():
        inside = graph.scope(scope)
        starts = [name for name in inside if inside.isdisjoint(graph.sources[name])]
        assert len(starts) <= 1 or graph.of_type("cat")[0] in inside


def test_every_character_of_a_name_is_safe_and_letters_of_any_script_stay():
    names = Names()
    taken = [names.take(f"a{chr(code)}b") for code in [*range(0x100), 0x2028, 0x3000, 0xD800]]
    assert len(set(taken)) == len(taken)
    assert all(re.fullmatch(r"[\w.,()\[\]\-¡-ÿ]+", name) for name in taken)
    assert [names.take(label) for label in ("größe", "层", "परत", " ")] == [
        "größe",
        "层",
        "परत",
        "_",
    ]


def test_a_name_stays_unique_when_a_user_has_taken_its_number():
    names = Names()
    assert [names.take(label) for label in ("x(2)", "x", "x", "x(3)")] == [
        "x(2)",
        "x",
        "x(3)",
        "x(3)(2)",
    ]


def test_modules_give_way_to_our_names_and_ops_to_modules():
    sketch = Sketch()
    x = sketch.op("relu", layer(sketch, "findings", sketch.input()), module="")
    sketch.loss(layer(sketch, "relu", layer(sketch, "length", layer(sketch, "_graphlog", x))))
    graph = build_graph(sketch.done())
    names = scopes_of(graph).names
    assert [names[i] for i in names if graph.nodes[i].kind is Kind.OP] == [
        *("findings(2)/linear", "relu(2)", "_graphlog(2)/linear", "[length]/linear", "relu/linear")
    ]


def test_a_true_move_shows_against_an_older_file():
    def graph(first, second):
        return Graph(crowded(lambda sketch, xs: [sketch.op(second, sketch.op(first, xs[0]))]))

    old = graph("sin", "cos")
    old._data.has_grouped_order = True
    assert "cos" in " ".join(change.message for change in old.diff(graph("cos", "sin")))
