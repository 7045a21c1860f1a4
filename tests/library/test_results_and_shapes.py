"""Named results, unread inputs, tensors from numpy, modules' shapes, colours and heavy modules."""

import itertools
import json

import numpy as np
import pytest
import torch
from torch import nn

from fairseq_graphlog import load, record, trace
from fairseq_graphlog._data.findings import Finding
from fairseq_graphlog._data.graph import Status
from fairseq_graphlog._reports.events import writing
from fairseq_graphlog._reports.events.graphdef import marks_of
from tests.formats import samples
from tests.support.events import drawn
from tests.support.models import net, place_of, rows, step, written
from tests.support.pictures import Picture, needs_graphviz, page_data

TABLE = torch.from_numpy(np.ones(4, dtype="float32"))
CACHE = {"table": torch.ones(4)}


def speak(self, x, lengths):
    frames = self.a(x)
    stop = self.b(frames)
    return frames * 2, stop, {"before": frames, "unused": frames.exp()}


def spoken(forward=speak):
    model, x, lengths = net(forward, "a", "b"), rows(), torch.ones(3)
    with record(model) as recording:
        after, stop, extra = model(x, lengths)
        (after.sum() + stop.sum() + extra["before"].sum()).backward()
    return recording.graph


def test_all_results_are_named_as_they_were_returned(tmp_path):
    graph = spoken()
    nodes = drawn(graph)
    assert {name: nodes.sources[name] for name in nodes.of_type("returned")} == {
        "output/0": ["mul"],
        "output/1_(stop)": ["b/linear"],
        "output/2/before": ["a/linear"],
        "output/2/unused": ["exp"],
    }
    loaded = load(written(graph, tmp_path))._data
    outputs = loaded.modules[""].outputs
    assert {name: loaded.nodes[index].op for name, (index, _) in outputs.items()} == {
        "0": "mul",
        "1 (stop)": "linear",
        "2/before": "linear",
        "2/unused": "exp",
    }


def test_a_renamed_variable_is_no_change():
    def renamed(self, x, lengths):
        frames = self.a(x)
        end = self.b(frames)
        return frames * 2, end, {"before": frames, "unused": frames.exp()}

    assert spoken().diff(spoken(renamed)) == ()


def test_a_result_of_a_loops_last_pass_keeps_its_name():
    def recur(self, x, lengths):
        for _ in range(12):
            x = self.a(x)
        return x, self.b(x), {"before": x.exp()}

    assert drawn(spoken(recur)).sources["output/0_(x)"] == ["loop_x12/a/linear"]


def test_an_input_that_nothing_read_is_marked_unless_the_step_failed(tmp_path):
    graph = spoken()
    nodes = drawn(graph)
    assert [name for name in nodes.nodes if "unread" in nodes.nodes[name].attr] == ["input/lengths"]
    assert "Inputs that no recorded op read: lengths." in graph.summary()
    graph.save(tmp_path / "graph.json")
    listed = json.loads((tmp_path / "graph.json").read_text())["nodes"]
    assert [each["name"] for each in listed if each["unread"]] == ["input/lengths"]
    assert "Inputs that" not in crashed(net(lambda self, x: self.a(rows().t()), "a")).summary()


@needs_graphviz
def test_the_picture_leads_through_the_results_and_marks_unread_inputs():
    picture = Picture(spoken())
    assert {a for a, b in picture.arrows if b == "criterion"} == {
        "output 0",
        "output 1 (stop)",
        "output 2/before",
    }
    assert picture.details("lengths") == "not read"


def hide(x, mask):
    return x.masked_fill(mask, 0).exp().neg()


def mask_in_helper(self, x):
    def apply_mask(x):
        mask = torch.from_numpy(np.eye(3, 4, dtype=bool)).to(x.device)
        return hide(x, mask).sin().cos(), mask

    hidden, mask = apply_mask(x)
    return self.a(hidden) + self.b(x.masked_fill(mask, 1))


def mask_in_forward(self, x):
    mask = torch.from_numpy(np.eye(3, 4, dtype=bool))
    return self.a(hide(x, mask)) + self.b(hide(x.sin(), mask))


@pytest.mark.parametrize(
    ("forward", "name"), [(mask_in_helper, "apply_mask/tensor"), (mask_in_forward, "tensor")]
)
def test_a_tensor_from_numpy_has_edges_from_the_call_that_made_it(forward, name):
    if forward is mask_in_helper and not hasattr(torch.UntypedStorage, "resizable"):
        pytest.skip("this torch does not tell numpy's memory from its own")
    graph = drawn(step(net(forward, "a", "b"), rows()))
    assert graph.of_type("tensor") == [name]  # and not Const, which TensorBoard joins to nothing
    assert {"a/linear", "b/linear"} <= graph.downstream(name)


def from_a_cache(self, x):
    table = CACHE["table"]
    return self.a(x) * table


@pytest.mark.parametrize("forward", [from_a_cache, lambda self, x: self.a(x) * TABLE])
def test_an_older_tensor_does_not_seem_to_come_from_its_first_reader(forward):
    graph = drawn(step(nn.Sequential(net(forward, "a"), net(forward, "a")), rows()))
    assert "0/tensor" in graph.of_type("Const")


def crashed(model):
    x = rows()
    with pytest.raises(RuntimeError), record(model) as recording:
        model(x)
    return recording.graph


def refuse(self, x):
    self.a(x).t()
    raise RuntimeError("no")


@pytest.mark.parametrize("forward", [lambda self, x: self.a(x) + torch.ones(5), refuse])
def test_a_module_that_crashed_has_no_output(forward):
    modules = crashed(nn.Sequential(nn.Sequential(net(forward, "a")))).modules
    shapes = {name: each.output_shape for name, each in modules.items()}
    assert shapes == {"": None, "0": None, "0.0": None, "0.0.a": (3, 4)}


def encode(self, x):
    embedded = self.a(x)
    return {"out": [embedded.t().detach()], "embedded": embedded, "lengths": x.ne(0).sum(1)}


@pytest.mark.parametrize("method", ["__call__", "forward"])
def test_a_detached_result_is_still_the_main_output(method):
    def forward(self, x):
        encoded = getattr(self.encoder, method)(x)
        return self.b(encoded["out"][0].t()) / encoded["lengths"][:, None]

    graph = step(net(forward, "b", encoder=net(encode, "a")), rows())
    assert graph.modules["encoder"].output_shape == (4, 3)


def test_each_call_of_a_module_has_its_own_shape_on_the_page(tmp_path):
    model = net(lambda self, x: self.a(self.a(x).sum(0, keepdim=True)), "a")
    trace(model, rows()).save(tmp_path / "model.html")
    cards = map(dict, page_data(tmp_path / "model.html")["cards"])
    assert [each["Output"] for each in cards if each.get("Class") == "Linear"] == [
        "[3, 4]",
        "[1, 4]",
    ]


def test_a_warnings_source_has_its_folder():
    def cut(self, x):
        return self.b(self.a(x).detach())  # here

    (warning,) = drawn(step(net(cut, "a", "b"), rows())).warnings.values()
    assert warning.attr["source"].s.decode() == place_of(cut)


def test_the_cause_is_red_and_no_fault_is_calm_whatever_the_statuses():
    graph = step(samples.two_cuts(), rows())._data
    faults = (Status.NO_GRADIENT, Status.ZERO_GRADIENT, Status.NOT_FINITE)
    graph.findings += (Finding("odd", "", "", "", "it is odd"),)
    ops = [node for node in graph.nodes if node.kind == "op" and not node.causes]
    for chosen in itertools.product((Status.OK, *faults), repeat=3):
        for node, status in zip(ops, chosen):
            node.status = status
        order = list(marks_of(graph).legend.values())
        assert (order[0], order[5]) == ("ok", "cause")
        assert {order.index(each.value) for each in chosen if each in faults} <= {3, 4, 6, 7}


def test_the_heaviest_modules_are_ranked_by_the_numbers_that_they_show():
    def weigh(self, x):
        return self.small(x) @ self.own

    mixed = net(weigh, own=nn.Parameter(torch.ones(100, 400)), small=nn.Linear(4, 100))
    graph = trace(nn.Sequential(mixed, *(nn.Linear(400 + n, 401 + n) for n in range(4))), rows())
    del graph._data.metrics["forward_ms"]
    table = writing.markdown(graph._data, 0).split("\n\n")[1]
    assert [line.split()[:3] for line in table.splitlines()[3:]] == [
        ["4", "163k", "977k"],
        ["3", "162k", "972k"],
        ["2", "162k", "967k"],
        ["1", "161k", "962k"],
        ["0", "40k", "240k"],
    ]
