"""Folding loops, on small recordings."""

import json

import pytest
import torch
from torch import nn

from fairseq_graphlog import trace
from fairseq_graphlog._data.graph import Status
from fairseq_graphlog._data.recording import Call, calls_under, nodes_under
from fairseq_graphlog._view.loops import fold_loops
from tests.support.events import drawn
from tests.support.models import net
from tests.support.recordings import Sketch


def folded(sketch):
    recording = sketch.done()
    before, draft = repr(recording), recording.draft()
    fold_loops(draft)
    assert repr(recording) == before
    return draft


def outline(draft, call=None):
    """Return the ops by name, and each loop as (its name, its passes, its outline)."""
    parts = []
    for child in (call or draft.root).children:
        if not isinstance(child, Call):
            node = draft.nodes[child]
            parts.append(f"next {node.name}" if node.op == "next_pass" else node.op)
        elif child.passes:
            parts.append((child.name, child.passes, outline(draft, child)))
        else:
            parts += outline(draft, child)
    return parts


def sources(draft, op):
    (node,) = (draft.nodes[i] for i in nodes_under(draft.root) if draft.nodes[i].op == op)
    found = (draft.nodes[source] for source, _ in node.inputs)
    return {
        f"next {each.name}" if each.op == "next_pass" else each.name or each.op for each in found
    }


def test_passes_become_one_with_their_numbers_and_their_worst_status():
    s = Sketch()
    h, weight = s.input(), s.weight("cell.weight")
    for step in range(5):
        numbers = {"flops": 10, "output_max": 5 - abs(step - 2)}
        fault = {"status": Status.NAN, "causes": (0,)} if step == 3 else {}
        h = s.op("tanh", s.op("linear", h, weight, metrics=numbers, **fault))
    draft = folded(s)
    assert outline(draft) == [("loop", 5, ["linear", "tanh", "next tanh"])]
    linear = draft.nodes[2]
    assert (linear.repeats, linear.metrics) == (5, {"flops": 50, "output_max": 5})
    assert (linear.status, linear.causes) == (Status.NAN, (0,))
    assert sources(draft, "linear") == {"x", "weight", "next tanh"}


def test_layers_with_their_own_weights_are_no_loop():
    s = Sketch()
    h = s.input()
    for layer in range(12):
        h = s.op("relu", s.op("linear", h, s.weight(f"{layer}.weight")))
    assert outline(folded(s)) == ["linear", "relu"] * 12


@pytest.mark.parametrize(("uses", "folds"), [(8, False), (9, True)])
def test_a_few_separate_uses_of_a_weight_stay_apart(uses, folds):
    s = Sketch()
    weight = s.weight("shared.weight")
    for number in range(uses):
        s.op("linear", s.input(f"view{number}"), weight)
    assert outline(folded(s)) == ([("loop", uses, ["linear"])] if folds else ["linear"] * uses)


def test_each_loop_that_carries_a_tensor_has_a_back_edge_for_it():
    s = Sketch()
    h, weight = s.input(), s.weight("cell.weight")
    for _ in range(10):
        h = s.op("norm", h)
        with s.function("unroll"):
            for _ in range(10):
                h = s.op("cell", h, weight)
    draft = folded(s)
    inner = ("unroll loop", 10, ["cell", "next cell"])
    assert outline(draft) == [("loop", 10, ["norm", inner, "next cell"])]
    assert sources(draft, "cell") == {"norm", "weight", "next cell"}
    assert sources(draft, "norm") == {"x", "next cell"}


def test_what_the_first_pass_leaves_in_a_cache_is_no_state():
    s = Sketch()
    x, weight = s.input(), s.weight("cell.weight")
    for step in range(10):
        query = s.op("cell", x, weight)
        if step == 0:
            keys = s.op("project", x)
        s.op("attend", query, keys)
    draft = folded(s)
    assert outline(draft) == [("loop", 10, ["cell", "project", "attend"])]
    assert sources(draft, "attend") == {"cell", "project"}


def test_an_op_that_reads_both_this_pass_and_the_last_has_both_edges():
    s = Sketch()
    last, weight = s.input(), s.weight("cell.weight")
    for _ in range(10):
        h = s.op("cell", weight)
        s.op("sub", h, last)
        last = h
    assert sources(folded(s), "sub") == {"x", "cell", "next cell"}


@pytest.mark.parametrize("when", [1, 11])
def test_a_branch_of_one_pass_keeps_its_place_in_the_loop(when):
    s = Sketch()
    h, weight = s.input(), s.weight("cell.weight")
    for step in range(12):
        h = s.op("cell", h, weight)
        h = s.op("branch", h) if step == when else h
        h = s.op("pick", h)
    s.op("sort", h)
    assert outline(folded(s)) == [("loop", 12, ["cell", "branch", "pick", "next pick"]), "sort"]


def test_a_last_pass_that_breaks_off_does_not_swallow_the_next_layer():
    s = Sketch()
    h = s.input()
    for layer in range(2):
        weight = s.weight(f"{layer}.weight")
        for step in range(10):
            h = s.op("cell", h, weight)
            h = s.op("pick", h) if step < 9 else h
        h = s.op("norm", h)
    assert outline(folded(s)) == [("loop", 10, ["cell", "pick", "next pick"]), "norm"] * 2


def search(passes, requires_grad):
    """Each pass has a result of its own, so folding suggests paths that were not there."""
    s = Sketch()
    tokens, weight = s.input(), s.weight("decoder.weight")
    with s.function("_search"):
        for step in range(passes):
            prefix = s.input(f"prefix{step}")
            with s.module("decoder"):
                scores = s.op("linear", tokens, prefix, weight, requires_grad=requires_grad)
            tokens = s.op("topk", scores, requires_grad=False)
            s.recording.nodes[s.output(tokens, "tokens")].path = ("found", str(step), "tokens")
    return folded(s)


@pytest.mark.parametrize("passes", [2, 3, 20])
def test_a_search_is_one_named_loop_with_one_output_however_short(passes):
    draft = search(passes, requires_grad=False)
    assert outline(draft) == [("search loop", passes, ["linear", "topk", "next topk"])]
    outputs = [(node.path, node.repeats) for node in draft.nodes if node.kind.value == "output"]
    assert outputs == [(("found", "tokens"), passes)]


def test_the_same_short_loop_stays_open_in_training():
    draft = search(3, requires_grad=True)
    assert not any(call.passes for call in calls_under(draft.root))
    assert sum(node.kind.value == "output" for node in draft.nodes) == 3


def test_a_loop_inside_forward_is_not_named_after_a_helper():
    s = Sketch()
    h, weight = s.input(), s.weight("decoder.weight")
    with s.module("decoder"), s.function("extract_features"):
        for _ in range(10):
            h = s.op("tanh", s.op("cell", h, weight))
    assert outline(folded(s)) == [("loop", 10, ["cell", "tanh", "next tanh"])]


def test_state_that_a_cell_hands_to_itself_has_a_back_edge(tmp_path):
    def forward(self, x):
        state = (self.start(x[0]), self.start(x[1]))
        for step in x:
            state = self.cell(step, state)
        return state[0]

    graph = trace(net(forward, "start", cell=nn.LSTMCell(4, 4)), torch.randn(12, 3, 4))
    board = drawn(graph)
    (cell,), one, other = board.of_type("lstm_cell"), "loop_x12/state[0]", "loop_x12/state[1]"
    assert [list(board.nodes[each].input) for each in (one, other)] == [[cell], [f"{cell}:1"]]
    assert {one, other} < set(board.nodes[cell].input)
    assert board.cyclic_scopes() == {"loop_x12"}

    graph.save(tmp_path / "graph.json")
    edges = json.loads((tmp_path / "graph.json").read_text())["edges"]
    assert {(cell, one), (one, cell)} < {(edge["source"], edge["target"]) for edge in edges}


def test_the_same_op_on_each_result_of_a_layer_is_no_loop():
    nodes = trace(nn.Sequential(nn.LSTM(4, 4)), torch.randn(5, 4))._data.nodes  # it has no batch
    outputs = [node for node in nodes if node.op == "output"]
    assert [nodes[node.inputs[0][0]].shapes for node in outputs] == [x.shapes for x in outputs]
    assert {node.repeats for node in nodes} == {1}
