"""Which box each op goes in, and how boxes nest, on small recordings."""

import random

import pytest

from fairseq_graphlog._data.graph import Box, BoxKind, Node, Status
from fairseq_graphlog._data.recording import nodes_under
from fairseq_graphlog._view.grouping import Entry, SharedBox, nest
from fairseq_graphlog._view.layout import lay_out
from tests.support.recordings import Sketch


def outline(nodes, children):
    return [
        nodes[child].name or nodes[child].op
        if isinstance(child, int)
        else {child.label: outline(nodes, child.children)}
        for child in children
    ]


def laid_out(sketch):
    draft = sketch.done().draft()
    return outline(draft.nodes, lay_out(draft).children)


def layer(s, name, x, **fields):
    with s.module(name):
        return s.op("linear", x, s.weight(f"{name}.weight"), **fields)


def test_ops_around_the_model_prepare_it_or_are_the_criterion_or_bookkeeping():
    s = Sketch()
    logits = layer(s, "head", s.op("noise", s.op("flip", s.input())))
    s.op("eq", s.op("argmax", logits))
    s.loss(s.op("nll", logits))
    assert laid_out(s) == [
        {"prepare": ["flip", "noise"]},
        {"head": ["linear"]},
        {"criterion": [{"bookkeeping": ["argmax", "eq"]}, "nll"]},
    ]


@pytest.mark.parametrize(
    ("name", "fields", "label"),
    [
        ("scores", {"requires_grad": False, "shape": ()}, "finish"),
        ("scores", {"requires_grad": True}, "finish"),
        ("loss", {"requires_grad": False}, "criterion"),
        ("result", {"requires_grad": True, "shape": ()}, "criterion"),
        (None, {"requires_grad": False}, "bookkeeping"),
    ],
)
def test_without_a_backward_pass_there_is_a_criterion_only_if_there_is_a_loss(name, fields, label):
    s = Sketch()
    logits = layer(s, "head", s.input())
    last = s.op("last", s.op("first", logits, **fields), **fields)
    s.output(*((last, name) if name else (logits,)))
    assert laid_out(s)[-1] == {label: ["first", "last"]}


@pytest.mark.parametrize(("size", "boxed"), [(2, False), (3, True)])
def test_only_a_helper_of_some_size_gets_a_box(size, boxed):
    s = Sketch()
    h = s.input()
    with s.module("block"):
        with s.function("helper"):
            for _ in range(size):
                h = s.op("sin", h)
        s.output(s.op("cos", h))
    ops = ["sin"] * size
    assert laid_out(s) == [{"block": [{"helper": ops}, "cos"] if boxed else [*ops, "cos"]}]


def test_a_helper_that_writes_weights_into_its_input_keeps_its_name():
    s = Sketch()
    with s.module("block"):
        with s.function("apply_mask"), s.function("index_put"):
            h = s.op("setitem", s.input(), s.weight("block.mask"), writes=True)
        s.output(s.op("cos", h))
    assert laid_out(s) == [{"block": [{"apply_mask": ["setitem"]}, "cos"]}]


def test_a_helper_never_hides_a_module():
    s = Sketch()
    with s.function("helper"):
        s.output(s.op("cos", layer(s, "b", layer(s, "a", s.op("sin", s.input())))))
    assert laid_out(s) == ["sin", {"a": ["linear"]}, {"b": ["linear"]}, "cos"]


def test_a_function_with_separate_paths_is_in_no_box_of_ours():
    s = Sketch()
    one, other = layer(s, "a", s.input()), layer(s, "b", s.input())
    with s.function("reorder"):
        ends = s.op("neg", s.op("flip", one)), s.op("roll", other)
    for number, end in enumerate(ends):
        s.output(end, f"end{number}")
    assert laid_out(s)[2:] == ["flip", "neg", "roll"]


def test_a_layer_that_did_not_run_is_drawn_among_its_siblings():
    s = Sketch()
    s.output(layer(s, "layers.0", s.input()))
    s.weight("layers.1.weight", status=Status.NOT_RUN)
    assert laid_out(s) == [{"layers": [{"0": ["linear"]}, {"1": ["weight"]}]}]


def test_a_list_takes_in_the_residual_sums_between_its_layers():
    s = Sketch()
    h = s.input()
    with s.module("stack"):
        for number in range(2):
            h = s.op("add", h, layer(s, f"stack.layers.{number}", h))
    s.output(h)
    layers = [{"0": ["linear"]}, "add", {"1": ["linear"]}]
    assert laid_out(s) == [{"stack": [{"layers": layers}, "add"]}]


def test_lists_that_alternate_are_spelled_into_their_members():
    s = Sketch()
    h = s.input()
    names = ["convs.0", "norms.0", "convs.1", "norms.1"]
    for name in names:
        h = layer(s, name, h)
    s.output(h)
    assert laid_out(s) == [{name: ["linear"]} for name in names]


def test_a_head_that_is_called_later_joins_its_owner():
    s = Sketch()
    s.output(layer(s, "decoder.head", layer(s, "decoder", s.input())))
    assert laid_out(s) == [{"decoder": ["linear", {"head": ["linear"]}]}]


@pytest.mark.parametrize("seed", range(40))
def test_nesting_keeps_every_op_and_makes_every_edge_lead_forwards(seed):
    rng = random.Random(seed)
    nodes, items = [], []
    for index in range(25):
        sources = rng.sample(range(index), min(index, rng.randint(0, 2)))
        nodes.append(Node("op", inputs=[(source, 0) for source in sources]))
        kind = rng.choice([BoxKind.CONTAINER, BoxKind.GROUP])
        route = tuple(
            SharedBox(kind.value + rng.choice("ab"), kind) for _ in range(rng.randint(0, 2))
        )
        module = Box(f"m{index}", BoxKind.MODULE, [index])
        items.append(Entry(route, rng.choice([index, module])))
    top = Box("", BoxKind.MODULE, nest(nodes, items))
    assert sorted(nodes_under(top)) == list(range(25))
    for box in top.walk():
        place = {i: number for number, child in enumerate(box.children) for i in nodes_under(child)}
        assert all(place.get(s, -1) <= place[i] for i in place for s, _ in nodes[i].inputs)
