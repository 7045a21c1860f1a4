"""Small recordings, built by hand, for the unit tests of the checks and of the view."""

import contextlib

from fairseq_graphlog._data import metrics
from fairseq_graphlog._data.graph import Kind, ModuleInfo, lineage
from fairseq_graphlog._data.recording import Call, Condition, RecordedNode, Recording


class Sketch:
    """Each method adds a node and returns its index."""

    def __init__(self):
        self.recording = Recording(modules={"": ModuleInfo("Model")}, home_device="cpu")
        known = (each for each in vars(metrics).values() if isinstance(each, metrics.Metric))
        self.recording.metrics = {each.name: each for each in known}
        self._calls = [self.recording.root]
        self._module = None

    def input(self, name="x", **fields):
        return self._add("input", [], kind=Kind.INPUT, name=name, path=(name,), **fields)

    def weight(self, full_name, gradient=Condition.FINITE, requires_grad=True, **fields):
        module, _, name = full_name.rpartition(".")
        self._declare(module).parameters += 16
        fields = {"kind": Kind.PARAMETER, "name": name, "parameter": full_name, **fields}
        return self._add(
            "parameter", [], module=module, gradient=gradient, requires_grad=requires_grad, **fields
        )

    def op(self, op, *inputs, line=1, gradient=Condition.FINITE, requires_grad=True, **fields):
        """Ops of the same name and line are the same site, as in the passes of a loop."""
        self._calls[-1].children.append(len(self.recording.nodes))
        place = {"source": f"model.py:{line}", "location": f"package/model.py:{line}"}
        fields = {"module": self._module, "site": hash((op, line)), **place, **fields}
        return self._add(op, inputs, gradient=gradient, requires_grad=requires_grad, **fields)

    def loss(self, index):
        self.recording.losses.append((index, 0))
        return self.output(index, "loss")

    def output(self, index, name="result"):
        return self._add("output", [index], kind=Kind.OUTPUT, name=name, path=(name,))

    @contextlib.contextmanager
    def module(self, name):
        """Put the ops of this block into a call of that module."""
        self._declare(name)
        self.recording.modules_run.update(lineage(name))
        route = tuple(filter(None, name[len(self._module or "") :].split(".")))
        outer, self._module = self._module, name
        with self.function("forward", module=name, route=route, through_forward=True):
            yield
        self._module = outer

    @contextlib.contextmanager
    def function(self, name, **fields):
        call = Call(name, hash((name, fields.get("module"))), **fields)
        self._calls[-1].children.append(call)
        self._calls.append(call)
        yield
        self._calls.pop()

    def done(self, **fields):
        vars(self.recording).update(fields)
        return self.recording

    def _declare(self, name):
        for each in reversed(lineage(name)):
            self.recording.modules.setdefault(each, ModuleInfo("Layer"))
        return self.recording.modules[name]

    def _add(self, op, inputs, shape=(4, 4), **fields):
        fields = {"shapes": (shape,), "dtypes": ("float32",), "device": "cpu", **fields}
        edges = tuple((index, 0) for index in inputs)
        self.recording.nodes.append(RecordedNode(op, inputs=edges, **fields))
        return len(self.recording.nodes) - 1
