"""No box of ours suggests a path that the ops don't have, and each state has its back edge."""

import random

import pytest
import torch
from torch import nn

from fairseq_graphlog import record, trace
from fairseq_graphlog._data.graph import Node
from fairseq_graphlog._data.walk import readers_of
from fairseq_graphlog._view.grouping import Grouping, adds_false_path
from tests.support.events import drawn
from tests.support.models import net, rows, traced
from tests.support.paths import false_paths_in_pictures, false_paths_in_tensorboard
from tests.support.pictures import Picture, needs_graphviz


def layers(count):
    return nn.ModuleList(nn.Linear(4, 4) for _ in range(count))


class Program:
    """Writes random code line by line, since ops on one line would be folded as a loop."""

    def __init__(self, rng, values):
        self.rng, self.values, self.lines, self.children = rng, list(values), [], {}

    def pick(self):
        return self.rng.choice(self.values[-self.rng.choice([1, 3, 6, 99]) :])

    def add(self, expression):
        name = f"_v{len(self.lines)}"  # the underscore says that it may stay unread
        self.lines.append(f"{name} = {expression}")
        self.values.append(name)
        return name

    def child(self, module):
        name = f"m{len(self.children)}_"
        self.children[name] = module
        return f"self.{name}"

    def op(self):
        forms = ["{}.sin()", "{}.view(3, 4)", "{} + {}", "{} * {}"]
        self.add(self.rng.choice(forms).format(self.pick(), self.pick()))

    def layer(self):
        self.add(f"{self.child(nn.Linear(4, 4))}({self.pick()})")

    def stack(self):
        """Add like layers, in a row or side by side, some with inputs and readers of their own."""
        name, is_row, value = self.child(layers(4)), self.rng.random() < 0.5, self.pick()
        shared, made = self.pick(), []
        for number in range(4):
            side = shared if self.rng.random() < 0.6 else self.pick()
            made.append(f"_s{len(self.lines)}")
            self.lines.append(f"{made[-1]} = {name}[{number}]({value} + {side})")
            value = made[-1] if is_row else value
        self.values += made

    def loop(self):
        states = [f"h{len(self.lines)}_{letter}" for letter in "abcd"[: self.rng.randint(2, 4)]]
        self.lines += [f"{state} = {self.pick()}" for state in states]
        self.lines.append("for _ in range(9):")
        for state in states:
            cell, given = self.child(nn.GRUCell(4, 4)), self.rng.choice([*states, self.pick()])
            update = self.rng.choice([f"{cell}({given}, {state})", f"{state} + {given}"])
            self.lines.append(f"    {state} = {update}")
        self.values += states

    def compiled(self, head, last):
        namespace = {}
        exec("\n    ".join([f"def function({head}):", *self.lines, last]), namespace)
        return namespace["function"]


def random_step(seed):
    rng = random.Random(seed)
    body = Program(rng, "abc")
    steps = [body.op, body.layer, body.stack, body.loop]
    for add in rng.choices(steps, rng.choice([(12, 4, 1, 1), (3, 9, 1, 0)]), k=rng.randint(8, 50)):
        add()
    results = ", ".join(f"{letter}={body.pick()}" for letter in "pqr")
    inner = net(body.compiled("self, a, b, c", f"return dict({results})"), **body.children)
    model = net(lambda self, *args: self.body(*args), body=inner) if seed % 2 else inner
    around = Program(rng, "xyz")
    for _ in range(rng.randint(0, 6)):
        around.op()
    call = f"model({around.pick()}, {around.pick()}, {around.pick()})"
    run = around.compiled("model, x, y, z", f"return {call}")
    batch = [rows().requires_grad_() for _ in range(3)]
    with record(model) as recording:
        run(model, *batch)
    return recording.graph


ONCE_FALSE = [326, 359, 572, 936, 1249, 1632, 1652, 1735]  # seeds that have found a fault


@pytest.mark.parametrize(
    "seeds", [[*range(20), *ONCE_FALSE], pytest.param(range(1000), marks=pytest.mark.sweep)]
)
def test_no_box_suggests_a_path_in_a_random_model(seeds):
    labels = set()
    for seed in seeds:
        graph = random_step(seed)
        board = drawn(graph)
        assert false_paths_in_tensorboard(board) == [], f"seed {seed}"
        assert false_paths_in_pictures(graph) == [], f"seed {seed}"
        assert all("loop_x" in scope for scope in board.cyclic_scopes()), f"seed {seed}"
        labels.update(box["label"] for box in board.stored["boxes"].values())
    assert {"prepare", "bookkeeping", "loop x9"} < labels
    assert any("_...m" in label for label in labels) and any("," in label for label in labels)


@pytest.mark.parametrize(
    ("links", "drawn_as", "is_false"),
    [
        ("xa ab bp", "ab", False),
        ("xa ap yb bq", "ab", True),  # two separate paths
        ("xa ap yb bq", "a b", False),
        ("xa xb ap bq", "ab", False),  # the same source
        ("xa yb ap bp", "ab", False),  # the same reader
        ("xa ab yb ap bq", "ab", True),  # y comes in after p has left
        ("xa ab ba yb ap bq", "ab", False),  # but a cycle leads it back
        ("xa ac cp yb bd dq", "ac bd", False),  # two recurrences, each folded by itself
    ],
)
def test_what_counts_as_a_false_path(links, drawn_as, is_false):
    boxes = {member: box for box in drawn_as.split() for member in box}
    assert adds_false_path([tuple(link) for link in links.split()], boxes) == is_false


@pytest.mark.parametrize("side_by_side", [False, True])
def test_each_group_of_a_random_graph_passes_that_test(side_by_side):
    largest = 0
    for rng in map(random.Random, range(100)):
        sources = [rng.sample(range(n)[-6:], min(n, rng.randint(1, 2))) for n in range(30)]
        nodes = [Node("op", inputs=[(source, 0) for source in each]) for each in sources]
        grouping = Grouping(nodes, readers_of(nodes), range(30), free=rng.sample(range(30), 24))
        for group in grouping.join(side_by_side=side_by_side).groups():
            links = [(s, n) for n in range(30) for s in sources[n] if s in group or n in group]
            assert not adds_false_path(links, dict.fromkeys(group, "the group"))
            largest = max(largest, len(group))
    assert largest > 5


@pytest.mark.parametrize("seed", range(10))
def test_each_state_has_one_back_edge_with_its_name_and_its_true_sources(seed):
    program = Program(random.Random(seed), ["x"])
    program.loop()
    states = program.values[1:]
    forward = program.compiled("self, x", f"return {', '.join(states)}")
    board = traced(net(forward, **program.children), rows())
    assert sorted(board.of_type("next_pass")) == [f"loop_x9/{state}" for state in states]
    sources = {state: {state} for state in states}
    for _ in states:
        for state, line in zip(states, program.lines[-len(states) :]):
            sources[state].update(*(sources[each] for each in states if each in line))
    for state in states:
        found = board.upstream(f"loop_x9/{state}")
        assert {each for each in states if f"loop_x9/{each}" in found} == sources[state]


def test_a_state_is_named_as_the_loop_holds_it():
    def forward(self, x):
        outputs, cache, hidden, self.memory = [], {"layer 1": {"keys": x}}, [x, x], x
        for _ in range(10):
            for depth, cell in enumerate(self.cells):
                hidden[depth] = latest = cell(x, hidden[depth])
            cache["layer 1"]["keys"] = cache["layer 1"]["keys"] * latest
            self.memory = self.memory + latest
            outputs.append(self.counter(latest))
        return outputs, cache, self.memory

    def count(self, x):
        self.total = self.total + x
        return self.total

    cells, counter = nn.ModuleList(nn.GRUCell(4, 4) for _ in range(2)), net(count, total=rows())
    board = traced(net(forward, cells=cells, counter=counter), rows())
    names = {"hidden[0]", "hidden[1]", "keys", "memory", "counter.add"}
    assert set(board.of_type("next_pass")) == {f"loop_x10/{name}" for name in names}
    assert {"cells.0", "cells.1"} < board.children["loop_x10"]  # one box would mix their states


def test_each_layer_with_a_loop_of_its_own_has_its_names():
    def unroll(self, x):
        h = x
        for _ in range(10):
            h = self.cell(x, h)
        return h

    model = nn.Sequential(*(net(unroll, cell=nn.GRUCell(4, 4)) for _ in range(3)))
    assert traced(model, rows()).of_type("next_pass") == [f"{n}/loop_x10/h" for n in range(3)]


@needs_graphviz
def test_the_states_of_many_layers_are_stacked_as_the_layers_are():
    def forward(self, x):
        hidden = [x] * len(self.cells)
        for _ in range(10):
            h = x
            for depth, cell in enumerate(self.cells):
                h = hidden[depth] = cell(h, hidden[depth])
        return h

    graph = trace(net(forward, cells=nn.ModuleList(nn.GRUCell(4, 4) for _ in range(30))), rows())
    cells, states = "cells.0–29 × 30", "next hidden[0–29]"
    expected = [("x", cells), (cells, states), (states, cells), (cells, "result")]
    assert Picture(graph).arrows == sorted(expected)
    assert false_paths_in_tensorboard(drawn(graph)) == []


def test_what_is_prepared_for_different_parts_gets_different_boxes():
    model = net(lambda self, a, b: self.decoder(self.encoder(a) + b), "encoder", "decoder")
    source, target = rows(), rows()
    with record(model) as recording:
        source.sum(), target.sum()
        model(source.flip(0) * 2, target.roll(1) * 2).sum().backward()
    board = drawn(recording.graph)
    assert board.children["prepare"] == {"flip", "mul"}
    assert board.children["prepare(2)"] == {"roll", "mul"}


def test_hundreds_of_unrelated_paths_are_cut_into_numbered_parts():
    program = Program(random.Random(0), [])
    for number in range(250):
        program.add(f"xs[{number}].sin()")
    forward = program.compiled("self, xs", f"return {', '.join(program.values)}")
    board = traced(net(forward), [rows() for _ in range(250)])
    assert board.children[""] == {"input", "output", *(f"part_{n + 1}_of_20" for n in range(20))}


def test_hundreds_of_readers_of_one_list_are_not_nested_ever_deeper():
    model = net(lambda self, x: [head(x).relu() for head in self.heads], heads=layers(600))
    assert max(name.count("/") for name in traced(model, rows()).nodes) < 6


@needs_graphviz
@pytest.mark.parametrize("ending", ["a loss", "a given gradient", "a crash"])
def test_a_batch_that_is_made_in_the_block_leaves_no_stray_box(ending):
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(5 if ending == "a crash" else 4, 4))
    try:
        with record(model) as recording:
            x, y = torch.randn(3, 4) * 2, torch.ones(3, 4)
            result = model(x)
            (result * y).sum().backward() if ending == "a loss" else result.backward(y)
    except RuntimeError:
        assert ending == "a crash"
    picture = Picture(recording.graph)
    assert set(picture.boxes) == {box for arrow in picture.arrows for box in arrow}
    assert ("criterion" in picture.boxes) == (ending == "a loss")
    assert {"randn", "mul"} <= drawn(recording.graph).children["bookkeeping"]
