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

from fairseq_graphlog import _checks, _session, load
from fairseq_graphlog._capture.probe import Probe
from fairseq_graphlog._capture.settings import Settings
from fairseq_graphlog._checks.problems import Check, Problem, culprit
from fairseq_graphlog._data.metrics import Metric, Unit
from fairseq_graphlog._data.walk import reachable
from fairseq_graphlog._session import Session
from fairseq_graphlog._view.build import build_graph
from tests.support.events import drawn
from tests.support.models import net, rows, step, written
from tests.support.runs import CHECKOUT

PACKAGE = CHECKOUT / "fairseq_graphlog"
# What each part imports directly. It may also import whatever those may, and nothing else.
RESTS_ON = {
    "_log": [],
    "_patching": ["_log"],
    "_data": [],
    "_headroom": ["_patching"],
    "_capture": ["_data", "_log", "_patching", "torch"],
    "_probes": ["_capture"],
    "_checks": ["_data", "_log"],
    "_view": ["_data"],
    "_reports": ["_view", "_log", "_headroom"],
    "_graph": ["_reports"],
    "_session": ["_probes", "_checks", "_view", "_headroom"],
    "_passes": ["_session"],
    "_api": ["_passes", "_graph"],
    "_training": ["_api", "fairseq"],
    "_launch": ["_training"],
    "_cli": ["_launch"],
}
LIBRARIES = {"torch", "fairseq"}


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


def package_imports():
    """Return what each module of the package imports: its other modules, torch and fairseq."""
    names = {}
    for file, tree in trees(""):
        module = ".".join(file.with_suffix("").parts).replace(".__init__", "")
        names[module] = set(imported(file, tree))

    def home(name):
        return name if name in names or "." not in name else home(name.rpartition(".")[0])

    known = LIBRARIES | names.keys()
    return {module: set(map(home, found)) & known - {module} for module, found in names.items()}


def part_of(module):
    part = module.replace(f"{PACKAGE.name}.", "").partition(".")[0]
    return "_training" if part in ("lightning", "transformers") else part  # the public adapters


def test_imports_lead_only_downwards():
    imports = package_imports()
    parts = set(map(part_of, imports))
    assert {each for each in parts if re.match("_[a-z]", each)} == set(RESTS_ON)
    upwards = [
        f"{module} -> {other}"
        for module, others in imports.items()
        if part_of(module) in RESTS_ON
        for other in others - {PACKAGE.name}  # which has the version, and imports the rest lazily
        if part_of(other) not in reachable([part_of(module)], lambda x: RESTS_ON.get(x, ()))
    ]
    assert upwards == []


def test_no_module_imports_itself_by_way_of_others():
    imports = {**package_imports(), **dict.fromkeys([*LIBRARIES, PACKAGE.name], ())}
    assert [each for each in imports if each in reachable(imports[each], imports.get)] == []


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


def test_a_new_probe_reaches_the_nodes_of_every_report(monkeypatch, tmp_path):
    monkeypatch.setattr(_session, "PROBES", (*_session.PROBES, Operands))

    def forward(self, x):
        for _ in range(10):
            x = self.a(x)
        return x

    folder = written(step(net(forward, "a"), rows()), tmp_path)
    assert "operands" in drawn(load(folder)).nodes[drawn(load(folder)).of_type("linear")[0]].attr
    load(folder).save(tmp_path / "graph.json")
    nodes = json.loads((tmp_path / "graph.json").read_text())["nodes"]
    assert [node["metrics"]["operands"] for node in nodes if node["op"] == "linear"] == [30]


def test_a_fault_in_a_probe_costs_only_its_numbers(monkeypatch, caplog):
    class Faulty(Operands):
        def on_gradients(self, index, gradients):
            raise ZeroDivisionError

    monkeypatch.setattr(_session, "PROBES", (*_session.PROBES, Faulty))
    model = nn.Linear(4, 4)
    graph = step(model, rows())
    assert model.weight.grad is not None
    assert graph.modules[""].flops == 96
    assert "operands" not in graph._data.metrics
    assert "The probe Faulty failed" in graph.summary()
    assert len(caplog.records) == 1


@pytest.mark.parametrize("method", ["__init__", "is_wanted"])
def test_a_probe_that_cannot_start_costs_only_itself(method, monkeypatch, caplog):
    faulty = type("Faulty", (Operands,), {method: lambda *_: 1 / 0})
    monkeypatch.setattr(_session, "PROBES", (faulty, *_session.PROBES))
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
