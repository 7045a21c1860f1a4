"""Boxes, folded loops, and what is kept out of the way."""

import pytest
import torch
import torch.fx
from torch import nn

from fairseq_graphlog import record, trace
from tests.support.events import drawn
from tests.support.models import net, rows, step, traced


def layers(count):
    return nn.ModuleList(nn.Linear(4, 4) for _ in range(count))


def recurrent(self, x):
    states, outputs = [self.start(x[0]), self.start(x[0])], []
    for t in range(len(x)):
        h = x[t] if t else self.first(x[t])
        for depth, cell in enumerate(self.cells):
            states[depth] = cell(h, states[depth])
            h = self.drop(states[depth])
        outputs.append(h)
    return self.head(torch.stack(outputs)) + self.last(states[0])


@pytest.mark.parametrize("steps", [5, 200])
def test_a_time_loop_is_drawn_once_with_its_paths_and_totals(steps):
    cells = nn.ModuleList(nn.GRUCell(4, 4) for _ in range(2))
    model = net(recurrent, "start", "first", "head", "last", cells=cells, drop=nn.Dropout())
    graph = traced(model, torch.randn(steps, 3, 4))
    assert [graph.number(name, "repeats") for name in graph.of_type("gru_cell")] == [steps] * 2
    assert graph.flops == 2 * 3 * (steps * (2 * 96 + 16) + 4 * 16)
    for pair in [("start", "cells.0"), ("first", "cells.0"), ("cells.0", "last")]:
        assert graph.flows(*pair)
    assert graph.reaches("cells.1", "head")
    assert not graph.reaches("cells.1", "cells.0")
    assert not graph.reaches("cells.1", "last")


def test_a_path_that_needs_a_second_pass_is_kept():
    def forward(self, x):
        h, seen = x, []
        for _ in range(20):
            seen.append(self.early(h))
            h = self.late(h + self.side(x))
        return torch.stack(seen)

    graph = traced(net(forward, "early", "late", "side"), rows())
    assert len(graph.of_type("linear")) == 3
    assert graph.reaches("side", "early")


def test_loops_fold_inside_each_layer_and_around_the_model():
    def forward(self, x):
        for layer in self.layers:
            for _ in range(12):
                x = layer(x).tanh()
        return x

    model = net(forward, layers=layers(3))
    with record(model) as recording:
        h = rows()
        for _ in range(10):
            h = model(h)
        h.sum().backward()
    graph = drawn(recording.graph)
    assert [graph.number(name, "repeats") for name in graph.of_type("linear")] == [120] * 3


def test_a_short_loop_stays_open_where_folding_would_suggest_a_false_path():
    def forward(self, x):
        states = [x]
        for each in (self.a(x), self.b(x), self.c(x)):
            states.append(self.shared(each + states[-1]))
        return self.head(states[1]), states

    graph = traced(net(forward, "a", "b", "c", "shared", "head"), rows())
    assert [graph.reaches(name, "head") for name in "abc"] == [True, False, False]


def test_a_few_calls_on_separate_inputs_each_get_their_box():
    model = net(lambda self, views: sum(self.shared(view) for view in views), "shared")
    graph = traced(model, [rows() for _ in range(4)])
    assert graph.readers["input/views/3"] == ["shared(4)/linear"]


def test_repeated_ops_on_one_line_are_no_loop():
    graph = traced(net(lambda self, x: x + x + x + x + x + x), rows())
    assert len(graph.of_type("add")) == 5
    assert not any(name[-2] == "_" for name in graph.nodes)  # TensorBoard would fold `add_1`...


def test_layers_with_their_own_weights_stay_apart_and_form_no_cycle():
    def residual(self, x):
        for layer in self.layers:
            x = x + layer(x)
        return x

    def interleaved(self, x):
        for conv, norm in zip(self.layers, self.norms):
            x = self.drop(norm(conv(x)))
        return x

    graph = traced(net(residual, layers=layers(12)), rows())
    assert graph.of_type("linear") == [f"layers/{index}/linear" for index in range(12)]
    assert graph.cyclic_scopes() == set()

    graph = traced(net(interleaved, layers=layers(4), norms=layers(4), drop=nn.Dropout()), rows())
    assert {"layers.0", "norms.3", "drop", "drop(4)"} <= graph.children[""]
    assert graph.cyclic_scopes() == set()


def test_long_straight_line_code_is_grouped():
    namespace = {}
    exec(
        "def forward(self, x):\n" + "    x = self.a(x.sin().cos())\n" * 400 + "    return x",
        namespace,
    )
    graph = traced(net(namespace["forward"], "a"), rows())
    assert len(graph.of_type("sin")) == 400
    assert max(map(len, graph.children.values())) <= 40
    assert graph.cyclic_scopes() == set()


def test_bookkeeping_is_set_aside_and_parameters_sit_beside_their_op():
    model = nn.Sequential(nn.Linear(4, 4))
    x, labels, optimizer = rows(), torch.arange(3), torch.optim.Adam(model.parameters())
    with record(model) as recording:
        logits = model(x)
        (logits.argmax(1) == labels).sum().item()
        nn.functional.cross_entropy(logits, labels).backward()
        optimizer.step()
    graph = drawn(recording.graph)
    assert graph.children["criterion"] == {"cross_entropy", "bookkeeping"}
    assert graph.children["criterion/bookkeeping"] == {"argmax", "eq", "sum", "item"}
    assert graph.nodes["0/weight"].op == "Const"
    assert graph.readers["0/weight"] == ["0/linear"]


def test_what_did_not_run_is_drawn_in_its_place():
    def forward(self, x):
        return self.layers[2](self.layers[0](x))

    block = nn.Sequential(nn.Linear(4, 4), nn.ReLU())
    stack = nn.ModuleList([nn.Linear(4, 4), block, nn.Linear(4, 4)])
    graph = traced(net(forward, layers=stack, spare=nn.Parameter(torch.ones(1))), rows())
    idle = {"layers/1/0/weight", "layers/1/0/bias", "layers/1/1", "spare"}
    assert graph.with_status("not run") == idle
    assert not any("Const" in graph.nodes[name].op for name in idle)  # those would vanish


def test_frozen_parts_are_drawn_whole():
    frozen = nn.Sequential(nn.Linear(4, 4), nn.ReLU()).requires_grad_(False)
    graph = drawn(step(net(lambda self, x: self.a(self.body(x)), "a", body=frozen), rows()))
    assert graph.with_status("frozen") == graph.scope("body")
    assert len(graph.scope("body")) == 4


def test_generation_inside_a_step_is_one_node():
    model = net(lambda self, x: self.a(x), "a")

    def generate(x):
        while len(x) < 100:
            x = torch.cat([x, model(x)[-1:]])
        return x

    x = rows()
    with record(model) as recording:
        with torch.no_grad():
            generated = generate(x)
        model(generated).sum().backward()
    graph = drawn(recording.graph)
    assert graph.children[""] == {"input", "generation", "a", "criterion", "output"}
    assert "generation" in graph.upstream("output/loss")
    assert graph.flops == 32 * sum(range(3, 101))


def test_calls_that_share_only_a_cache_are_no_generation():
    def forward(self, x):
        self.table = torch.ones(4) if self.table is None else self.table
        return self.a(x) * self.table

    def score(x):
        return model(x) + model(-x)

    model, x = net(forward, "a", table=None), rows()
    with record(model) as recording:
        with torch.no_grad():
            weights = score(x)
        (model(x) * weights).sum().backward()
    assert not drawn(recording.graph).of_type("generation")


def test_modules_named_like_our_scopes_give_way():
    model = net(
        lambda self, x: self.output(self.criterion(self.input(x))), "input", "criterion", "output"
    )
    graph = drawn(step(model, rows()))
    assert graph.children["input"] == {"x"}
    assert graph.children["output"] == {"loss"}
    assert graph.flows("input", "criterion")


def test_a_module_s_name_may_hold_a_dot():
    scales = {"scale_0.5": nn.Linear(4, 4), "scale_0.25": nn.Linear(4, 4)}
    graph = step(net(lambda self, x: getattr(self, "scale_0.5")(x), **scales), rows())
    assert drawn(graph).of_type("linear") == ["scale_0/5/linear"]
    assert [(each.kind, each.affected) for each in graph.findings] == [
        ("not run", ("scale_0.25.weight", "scale_0.25.bias"))
    ]
    assert "40 parameters" in graph.summary()


def test_a_module_s_name_may_be_empty():
    graph = traced(net(lambda self, x: getattr(self, "")(x), ""), rows())
    assert {"input/x", *graph.of_type("linear")} < graph.upstream("output/result")


def test_a_deeply_recursive_function_is_not_as_deep_in_boxes():
    def descend(x, levels):
        return descend(x.sin() * 2 + 1, levels - 1) if levels else x

    graph = traced(net(lambda self, x: descend(x, 700)), rows())
    assert len(graph.of_type("sin")) == 700
    assert max(name.count("/") for name in graph.nodes) < 25


def test_only_the_outermost_call_of_a_recursive_model_gives_outputs():
    def forward(self, x, levels=3):
        return self(self.a(x), levels - 1) * 2 if levels else x

    assert traced(net(forward, "a"), rows()).children["output"] == {"result"}


def test_a_module_with_a_call_of_its_own_gives_outputs():
    graph = traced(torch.fx.symbolic_trace(nn.Sequential(nn.Linear(4, 4))), rows())
    assert "0/linear" in graph.upstream("output/result")


def test_a_model_that_does_nothing_still_gets_a_graph():
    assert drawn(trace(nn.Identity(), rows())).upstream("output/result") >= {"input/input"}
    assert "0 parameters" in trace(net(lambda self: None)).summary()
    assert drawn(trace(net(lambda self: None))).nodes
