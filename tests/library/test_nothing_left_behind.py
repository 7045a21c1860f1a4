"""After a recording, torch and the model are as they were; during it, so are other threads."""

import contextlib
import dis
import gc
import os
import pickle
import sys
import threading
import warnings
import weakref
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.nn.modules import module as torch_module
from torch.utils._python_dispatch import _get_current_dispatch_mode

import fairseq_graphlog
from fairseq_graphlog import record, trace
from fairseq_graphlog._capture import op_writer, settings
from fairseq_graphlog._training.batches import MicroBatch
from fairseq_graphlog._training.monitor import TrainingMonitor
from fairseq_graphlog._training.schedule import RecordingRequest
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
        dict(vars(torch.optim.Optimizer)),
        getattr(torch.utils, "weakref", None),
        dict(getattr(sys.modules.get("torch.optim.optimizer"), "_global_optimizer_pre_hooks", {})),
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


PACKAGE = os.path.dirname(fairseq_graphlog.__file__)
CHANGE_THE_PROCESS = (
    "_api _session _patching _headroom sandbox monitor watcher hooks compiled optimizers"
)


@pytest.mark.parametrize("name", CHANGE_THE_PROCESS.split())
def test_each_file_that_is_to_be_interrupted_exists(name):
    assert list(Path(PACKAGE).rglob(f"{name}.py"))


def interrupted(run, nth):
    """Interrupt `run` at the nth new line that attaches or detaches. Return that line, if any."""
    files = tuple(f"{os.sep}{name}.py" for name in CHANGE_THE_PROCESS.split())
    lines = {}

    def on_line(frame, event, _):
        # Python takes no signal at a bare `try:`.
        is_bare = dis.opname[frame.f_code.co_code[frame.f_lasti]] in ("NOP", "SETUP_FINALLY")
        if event == "line" and not is_bare:
            lines[frame.f_code, frame.f_lineno, frame.f_back and frame.f_back.f_lineno] = None
            if len(lines) > nth:
                raise KeyboardInterrupt(f"{frame.f_code.co_filename}:{frame.f_lineno}")
        return on_line

    def on_call(frame, *_):
        file = frame.f_code.co_filename
        return on_line if file.startswith(PACKAGE) and file.endswith(files) else None

    sys.settrace(on_call)
    try:
        run()
    except KeyboardInterrupt as interrupt:
        return str(interrupt)
    finally:
        sys.settrace(None)
    return None


def logged_step(model, x):
    with TrainingMonitor([]).micro_batch(MicroBatch(model), RecordingRequest(0, "")):
        model(x).sum().backward()


@pytest.mark.parametrize("watch", [step, trace, logged_step])
def test_an_interrupt_at_any_line_leaves_nothing_behind(watch):
    model, x = nn.Linear(4, 4), rows()
    watch(model, x)
    before, count = attachments(model), 0
    while line := interrupted(lambda: watch(model, x), count):
        assert attachments(model) == before, line
        count += 1
    assert count > 150


def test_an_interrupt_on_the_way_into_exit_leaves_nothing_behind(no_collector):
    """A signal that comes while the block's last tensors are freed is handled there."""

    def on_call(frame, *_):
        if frame.f_code is type(recording).__exit__.__code__:
            raise KeyboardInterrupt

    model, x = nn.Linear(4, 4), rows()
    before, recording = attachments(model), record(model)
    with pytest.raises(KeyboardInterrupt), recording:
        model(x)
        sys.settrace(on_call)
    assert attachments(model) == before
    with recording:
        assert recording.__exit__  # as a debugger would look at it
        model(x)
    assert recording.graph.modules[""].flops


def test_a_recording_can_be_entered_by_hand_or_by_an_exit_stack():
    model = nn.Linear(4, 4)
    by_hand = record(model).__enter__()
    model(rows())
    by_hand.__exit__(None, None, None)
    with contextlib.ExitStack() as stack:
        stacked = stack.enter_context(record(model))
        model(rows())
    assert by_hand.graph.modules[""].flops == stacked.graph.modules[""].flops > 0


def test_a_batch_that_cannot_be_read_leaves_nothing_behind(caplog):
    model = nn.Linear(4, 4)
    before = attachments(model)
    broken = settings.Settings(inputs=lambda: 1 / 0)
    batch = MicroBatch(model, settings=lambda: broken)
    with TrainingMonitor([]).micro_batch(batch, RecordingRequest(0, "")):
        assert attachments(model) == before
    assert attachments(model) == before
    assert "ZeroDivisionError" in caplog.text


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
