"""After a recording, torch and the model are as they were; during it, so are other threads."""

import contextlib
import gc
import pickle
import sys
import threading
import warnings
import weakref

import pytest
import torch
from torch import nn
from torch.nn.modules import module as torch_module
from torch.utils._python_dispatch import _get_current_dispatch_mode

from fairseq_graphlog import record, trace
from fairseq_graphlog._capture import op_writer, settings
from tests.library.test_same_bits import Passive
from tests.support.events import drawn
from tests.support.models import net, rows, step


def attachments(model):
    return (
        {
            name: dict(hooks)
            for name, hooks in vars(torch_module).items()
            if name.startswith("_global_") and hooks
        },
        torch.overrides._get_current_function_mode_stack(),
        _get_current_dispatch_mode(),
        [(type(module), set(vars(module))) for module in model.modules()],
        [(parameter._backward_hooks, vars(parameter).copy()) for parameter in model.parameters()],
        torch.overrides.has_torch_function,
        gc.get_threshold(),
        sys.getrecursionlimit(),
        [each for each in warnings.filters if "global hooks" in str(each)],
    )


@pytest.fixture
def no_collector():
    """Only reference counts free memory now, as they must in the middle of a real step."""
    gc.disable()
    yield
    gc.enable()


@pytest.mark.parametrize("watch", [step, trace])
@pytest.mark.parametrize("error", [None, ValueError, KeyboardInterrupt])
def test_no_hook_mode_or_tensor_outlives_the_step(watch, error, no_collector):
    made = []

    def forward(self, x):
        h = self.a(x)
        made.append(weakref.ref(h))
        if error:
            raise error
        return self.b(h)

    model = net(forward, "a", "b")
    before = attachments(model)
    with contextlib.suppress(ValueError, KeyboardInterrupt):
        graph = watch(model, rows())
        assert pickle.loads(pickle.dumps(graph)).summary() == graph.summary()
    assert attachments(model) == before
    assert [each() for each in made] == [None]


def test_a_deleted_tensor_is_freed_at_once(no_collector):
    def forward(self, x):
        h = x * 2
        result = self.a(h).detach()
        gone = weakref.ref(h)
        del h
        assert gone() is None
        return self.b(result)

    assert drawn(step(net(forward, "a", "b"), rows())).flows("a", "b")


def test_a_mode_that_the_step_leaves_on_stays_and_ours_goes():
    theirs = Passive()
    with record(nn.ReLU()):
        theirs.__enter__()
    stack = torch.overrides._get_current_function_mode_stack()
    theirs.__exit__(None, None, None)
    assert stack == [theirs]


def test_other_threads_are_neither_recorded_nor_disturbed():
    results = []

    def forward(self, x):
        thread = threading.Thread(target=lambda: results.append(self.other(x).sigmoid()))
        thread.start()
        thread.join()
        return self.a(x)

    model, x = net(forward, "a", "other"), rows()
    graph = drawn(step(model, x))
    assert not graph.ops_of("other")
    assert not graph.of_type("sigmoid")
    assert torch.equal(results[0], model.other(x).sigmoid())


@pytest.mark.filterwarnings("ignore")
def test_a_data_loader_may_fork_during_the_step():
    model = nn.Linear(4, 4)
    loader = torch.utils.data.DataLoader(rows(), batch_size=3, num_workers=1)
    with record(model) as recording:
        for batch in loader:
            model(batch).sum().backward()
    assert drawn(recording.graph).readers["input/input"] == ["linear"]


def test_recordings_may_nest():
    inner = []
    model = net(lambda self, x: (inner.append(trace(self.a, x)), self.b(x))[1], "a", "b")
    before = attachments(model)
    outer = drawn(step(model, rows()))
    assert attachments(model) == before
    assert drawn(inner[0]).of_type("linear") == ["linear"]
    assert "b/linear" in outer.upstream("output/loss")


@pytest.mark.parametrize("watch", [step, trace])
def test_the_library_raises_a_fault_of_its_own_after_the_step(watch, monkeypatch):
    finished = []
    model = net(lambda self, x: (self.a(x), finished.append(True))[0], "a")
    before = attachments(model)
    monkeypatch.setattr(op_writer, "describe_arguments", lambda *_: 1 / 0)
    with pytest.raises(RuntimeError, match="recording failed: ZeroDivisionError"):
        watch(model, rows())
    assert finished == [True]
    assert attachments(model) == before


def test_past_the_limit_the_graph_is_cut_short(monkeypatch, caplog):
    assert settings.MAX_OPS == 1_000_000
    monkeypatch.setattr(settings, "MAX_OPS", 10)
    model = nn.Sequential(*(nn.Linear(4, 4) for _ in range(20)))
    graph = step(model, rows())
    assert len(drawn(graph).of_type("linear")) == 10
    assert not drawn(graph).with_status("not run")
    assert graph.findings == ()
    assert "cut short" in graph.summary()
    assert [each.message for each in caplog.records] == [
        "the graph is cut short: recording stopped at the limit of 10 ops"
    ]
    assert model[0].weight.grad is not None
