"""A finding in an installed library names the user's line too."""

import copy
import functools
import pickle
import runpy
import weakref

import pytest
import torch
from torch import nn

from fairseq_graphlog import check_leaks, record
from fairseq_graphlog._capture.compat.optimizers import StepCallers
from fairseq_graphlog._capture.scopes import construction
from fairseq_graphlog._patching import Undo
from tests.support import scripts
from tests.support.models import line_of, needs_compile, net, rows, step

LIBRARY = """\
import torch
from torch import nn

class Cut(nn.Module):
    def forward(self, x):
        return x.detach()

class Lazy(nn.Module):
    def forward(self, x):
        return Cut()(x)

class Listed(nn.Module):
    def __init__(self, **layers):
        super().__init__()
        self.layers = list(layers.values())
        self.weights = nn.ParameterList([x for each in self.layers for x in each.parameters()])
        for name, layer in layers.items():
            layer.name = name

    def forward(self, x):
        for layer in self.layers:
            x = layer(x)
        return x

    def fit(self):
        train(self)

def train(model):
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for _ in range(2):
        optimizer.zero_grad()
        model(torch.randn(8, 4)).square().mean().backward()
        optimizer.step()
"""


@pytest.fixture
def library(tmp_path):
    (tmp_path / "site-packages").mkdir()
    (tmp_path / "site-packages/layers.py").write_text(LIBRARY)
    return type("Library", (), runpy.run_path(str(tmp_path / "site-packages/layers.py")))


@pytest.fixture
def listening():
    construction.listen_to_construction(undo := Undo())
    yield
    undo.close()


def fitted(model):
    with record(model) as recording:
        model.fit()  # here
    return recording.graph


def test_the_line_that_calls_a_layer_is_named_and_can_accept(library):
    def forward(self, x):
        x = self.cut(self.a(x))  # here
        return self.c(self.cut(self.b(x)))  # graphlog: ignore[no gradient]

    def plain(self, x):
        x = self.cut(self.a(x))  # here
        return self.b(x)

    (finding,) = step(net(plain, "a", "b", cut=library.Cut()), rows()).findings
    assert (finding.module, finding.source, finding.level) == ("cut", line_of(plain), "warning")
    assert f"layers.py:6 (called from tests/checks/{line_of(plain)})" in finding.message
    findings = step(net(forward, "a", "b", "c", cut=library.Cut()), rows()).findings
    assert [each.level for each in findings] == ["warning", "info"]


def test_an_op_that_fails_has_the_users_line(library):
    model = library.Listed(a=nn.Linear(5, 4))
    with pytest.raises(RuntimeError), record(model) as recording:
        model(rows())  # here
    assert recording.graph.findings[0].source == line_of(test_an_op_that_fails_has_the_users_line)


def test_a_call_of_ours_was_made_by_no_line_of_the_users(library):
    (finding,) = check_leaks(library.Listed(mix=nn.Softmax(0)), rows()).findings
    assert (finding.module, finding.source) == ("mix", "layers.py:22")


@pytest.mark.usefixtures("listening")
@pytest.mark.parametrize("kind", ["Cut", "Lazy"])
@pytest.mark.parametrize("clone", [lambda x: x, copy.deepcopy], ids=["built", "copied"])
def test_where_the_library_runs_the_loop_the_line_that_built_the_layer(library, kind, clone):
    def build():
        stop = getattr(library, kind)()  # here
        return library.Listed(hidden=nn.Linear(4, 4), stop=stop, head=nn.Linear(4, 4))

    (finding,) = fitted(clone(build())).findings
    assert (finding.module, finding.source) == ("stop", line_of(build))
    assert finding.message.startswith("no gradient reaches hidden:")


@pytest.mark.usefixtures("listening")
def test_a_dead_layer_is_found_though_the_model_holds_its_weights(library):
    layers = {"hidden": nn.Linear(4, 4), "gate": nn.Threshold(100, 0), "head": nn.Linear(4, 4)}
    (finding,) = fitted(library.Listed(**layers)).findings
    assert (finding.kind, finding.module) == ("zero gradient", "gate")


class Tree(nn.Module):
    def __init__(self, depth):
        super().__init__()
        self.child = Tree(depth - 1) if depth else None  # here


@pytest.mark.usefixtures("listening")
def test_listening_leaves_nothing_on_a_module_and_keeps_none_alive():
    def build():
        return Tree(1)  # here

    tree, before = build(), len(construction._built)
    assert construction.built_at(tree).endswith(line_of(build))
    assert construction.built_at(tree.child).endswith(line_of(Tree))
    assert b"test_users_line.py" not in pickle.dumps(tree)
    reference = weakref.ref(tree)
    del tree
    assert reference() is None and len(construction._built) <= before - 2


@needs_compile
@pytest.mark.full
@pytest.mark.usefixtures("listening")
def test_compiled_code_can_still_build_a_module():
    compiled = torch.compile(lambda x: nn.ReLU()(x), backend="eager", fullgraph=True)
    assert compiled(torch.ones(2)).tolist() == [1, 1]


@pytest.mark.usefixtures("library")
def test_under_run_a_comment_on_the_building_line_accepts(tmp_path):
    body = """
        sys.path.append("site-packages")
        import layers
        model = nn.Sequential(*[nn.Linear(4, 4) for _ in range(5)])
        model[1] = layers.Cut()  # first
        model[3] = layers.Cut()  # graphlog: ignore[no gradient]
        layers.train(model)
    """
    (warning,) = scripts.logged(tmp_path, body).warnings
    assert f"in 1 at layers.py:6 (layer built at {scripts.line_of(tmp_path, 'first')})" in warning


def test_equal_functions_in_two_files_keep_their_own_lines():
    callers, optimizer = StepCallers(), torch.optim.SGD(nn.Linear(1, 1).parameters(), 0.1)
    names = {"find": functools.partial(callers.source_of, optimizer)}
    found = [eval(compile("find()", name, "eval"), names)[0] for name in ("a.py", "b.py")]
    assert found == ["a.py:1", "b.py:1"]


def test_a_step_in_a_library_has_the_users_line_too(library, monkeypatch):
    monkeypatch.setattr(torch.optim.SGD, "zero_grad", lambda self: None)
    (finding,) = fitted(library.Listed(a=nn.Linear(4, 4))).findings
    assert (finding.kind, finding.source) == ("stale gradient", line_of(fitted))
    assert "`step` at layers.py:33 (called from" in finding.message
