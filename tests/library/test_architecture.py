"""The stages depend on each other one way, and a new number or finding takes one file."""

import ast
import importlib.util
import json
import pickle
import re
import subprocess
import sys

import pytest
from torch import nn

from fairseq_graphlog import _checks, load
from fairseq_graphlog._capture import recorder
from fairseq_graphlog._capture.probe import Probe
from fairseq_graphlog._capture.settings import Settings
from fairseq_graphlog._checks.problems import Check, Problem, culprit
from fairseq_graphlog._cli import main
from fairseq_graphlog._data.metrics import Metric, Unit
from fairseq_graphlog._session import Session
from fairseq_graphlog._view.build import build_graph
from tests.support.events import drawn
from tests.support.models import net, rows, step, written
from tests.support.runs import CHECKOUT

PACKAGE = CHECKOUT / "fairseq_graphlog"
MAY_IMPORT = {
    "_data": set(),
    "_capture": {"_data", "_probes", "torch"},
    "_probes": {"_data", "_capture", "torch"},
    "_checks": {"_data"},
    "_view": {"_data"},
    "_reports": {"_data", "_view"},
    "_passes": {"_probes", "_data", "_capture", "_checks", "_session", "torch"},
}
RESTRICTED = {*MAY_IMPORT, "_training", "_cli", "_api", "_graph", "_session", "torch", "fairseq"}
RESTRICTED.add("_launch")


def trees(folder):
    for file in sorted((PACKAGE / folder).rglob("*.py")):
        yield file.relative_to(CHECKOUT), ast.parse(file.read_text("utf-8"))


def imported(file, tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            name = "." * node.level + (node.module or "")
            module = importlib.util.resolve_name(name, ".".join(file.parent.parts))
            yield from (f"{module}.{alias.name}" for alias in node.names)


@pytest.mark.parametrize("stage", MAY_IMPORT)
def test_imports_lead_one_way(stage):
    used = {
        (str(file), name.replace(f"{PACKAGE.name}.", "").partition(".")[0])
        for file, tree in trees(stage)
        for name in imported(file, tree)
    }
    assert used
    assert {each for each in used if each[1] in RESTRICTED - MAY_IMPORT[stage] - {stage}} == set()


def test_only_compat_touches_what_is_private_to_torch():
    public = {"_getframe", "_replace", "_asdict", "_fields"}
    reaches = [
        f"{file}:{node.lineno}"
        for folder in ("_capture", "_probes", "_passes")
        for file, tree in trees(folder)
        if "compat" not in file.parts
        for node in ast.walk(tree)
        if isinstance(node, ast.Attribute) and node.attr.startswith("_")
        if not node.attr.endswith("__") and node.attr not in public
        if getattr(node.value, "id", "") not in ("self", "cls")
    ]
    assert reaches == []


def test_each_class_says_what_it_is():
    classes = [(f, n) for f, tree in trees("") for n in ast.walk(tree) if type(n) is ast.ClassDef]
    assert [f"{file}:{node.name}" for file, node in classes if not ast.get_docstring(node)] == []


def test_reading_a_graph_imports_no_torch(tmp_path):
    script = f"""if True:
        import sys
        from fairseq_graphlog import load
        from fairseq_graphlog._cli import main
        folder = {str(CHECKOUT / "tests/formats/v1")!r}
        graph = load(folder)
        assert not graph.diff(graph) and graph.modules and graph.summary()
        for name in ("a.json", "a.csv", "a.dot", "a.html"):
            assert main(["export", folder, "-o", {str(tmp_path)!r} + "/" + name]) == 0
        assert main(["show", folder]) == main(["diff", folder, folder]) == 0
        assert "torch" not in sys.modules
    """
    subprocess.run([sys.executable, "-c", script], cwd=CHECKOUT, check=True)


def broken_step():
    model = net(lambda self, x: self.b(self.a(x).detach()), "a", "b", "spare")
    session = Session(model, Settings())
    session.start(sys._getframe())
    model(rows()).sum().backward()
    return session.stop_recording()


def test_a_recording_is_plain_data():
    recording = broken_step()
    data = pickle.dumps(recording)
    assert not re.search(rb"torch\.\w", data)
    copy = pickle.loads(data)
    assert repr((copy.nodes, copy.root)) == repr((recording.nodes, recording.root))
    for name in ("modules", "modules_run", "losses", "backward_ops", "observations"):
        assert getattr(copy, name) == getattr(recording, name)
    assert _checks.diagnose(copy) == _checks.diagnose(recording) != []


def test_the_order_of_the_checks_changes_nothing_and_the_view_can_be_built_again():
    recording = broken_step()
    forwards = _checks.diagnose(recording)
    backwards = [each for check in _checks.CHECKS[::-1] for each in check(recording)]
    assert len(forwards) == 2
    assert sorted(forwards, key=repr) == sorted(backwards, key=repr)
    assert repr(build_graph(recording, forwards)) == repr(build_graph(recording, forwards))


class Operands(Probe):
    metrics = (Metric("operands", "Operands", Unit.COUNT),)

    def on_op(self, node, started, *_):
        node.metrics["operands"] = len(started.tensors)


def test_a_new_probe_reaches_every_report(monkeypatch, tmp_path, capsys):
    monkeypatch.setattr(recorder, "PROBES", (*recorder.PROBES, Operands))

    def forward(self, x):
        for _ in range(10):
            x = self.a(x)
        return x

    folder = written(step(net(forward, "a"), rows()), tmp_path)
    assert load(folder).modules["a"].operands == 30
    assert "operands" in drawn(load(folder)).nodes[drawn(load(folder)).of_type("linear")[0]].attr
    main(["show", str(folder), "--format", "json"])
    assert json.loads(capsys.readouterr().out)["modules"][0]["operands"] == 30
    main(["show", str(folder), "--sort", "operands"])
    assert "Operands" in capsys.readouterr().out


def test_a_fault_in_a_probe_costs_only_its_numbers(monkeypatch, caplog):
    class Faulty(Operands):
        def on_gradients(self, index, gradients):
            raise ZeroDivisionError

    monkeypatch.setattr(recorder, "PROBES", (*recorder.PROBES, Faulty))
    model = nn.Linear(4, 4)
    graph = step(model, rows())
    assert model.weight.grad is not None
    assert graph.modules[""].flops == 96
    assert not hasattr(graph.modules[""], "operands")
    assert "The probe Faulty failed" in graph.summary()
    assert len(caplog.records) == 1


@pytest.mark.parametrize("method", ["__init__", "is_wanted"])
def test_a_probe_that_cannot_start_costs_only_itself(method, monkeypatch, caplog):
    faulty = type("Faulty", (Operands,), {method: lambda *_: 1 / 0})
    monkeypatch.setattr(recorder, "PROBES", (faulty, *recorder.PROBES))
    graph = step(net(lambda self, x: self.b(self.a(x).detach()), "a", "b"), rows())
    assert graph.modules[""].flops == 192
    assert [each.kind for each in graph.findings] == ["no gradient"]
    assert "The probe Faulty failed" in graph.summary()
    assert caplog.text.count("Faulty") == 1


def test_a_new_check_reaches_every_report(monkeypatch, tmp_path):
    def find(recording):
        for index, node in enumerate(recording.nodes):
            if node.op == "tanh":
                yield Problem(culprit(recording, index), "a tanh", causes=[index])

    monkeypatch.setattr(_checks, "CHECKS", (*_checks.CHECKS, Check("old", None, find)))
    graph = load(written(step(nn.Sequential(nn.Linear(4, 4), nn.Tanh()), rows()), tmp_path))
    assert [(each.kind, each.module, each.level) for each in graph.findings] == [
        ("old", "1", "warning")
    ]
    assert drawn(graph).warnings["findings/old"].input == ["1/tanh"]
