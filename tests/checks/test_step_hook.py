"""Optimizer steps are noticed without disturbing another thread, and without a trace."""

import sys
import threading

import pytest
import torch

from fairseq_graphlog import record
from fairseq_graphlog._capture.compat.optimizers import hook_steps
from fairseq_graphlog._patching import Undo
from tests.support.models import needs_compile
from tests.support.silent_bugs import lin, rows, training

OPTIMIZERS = sys.modules[torch.optim.Optimizer.__module__]


def state():
    return dict(vars(torch.optim.Optimizer))


def optimizer():
    return torch.optim.SGD(lin().parameters(), lr=0.1)


def test_a_recording_leaves_nothing_behind():
    step = training(lin())
    before = state()
    assert step.findings() == ()
    assert state() == before


def test_a_hook_may_be_removed_at_any_time_and_hears_only_its_own_thread():
    stepper, heard, before = optimizer(), [], state()
    first, second = Undo(), Undo()
    hook_steps(heard.append, first)
    hook_steps(heard.append, second)
    first.close()
    first.close()
    thread = threading.Thread(target=optimizer().step)
    thread.start()
    thread.join()
    stepper.step()
    second.close()
    stepper.step()
    assert heard == [stepper]
    assert state() == before


@pytest.mark.skipif(not hasattr(OPTIMIZERS, "register_optimizer_step_pre_hook"), reason="no hooks")
@pytest.mark.parametrize("begins_inside", [False, True])
def test_a_recording_begins_or_ends_while_another_thread_walks_the_hooks(begins_inside):
    inside, go_on, done = threading.Event(), threading.Event(), []
    other = optimizer()
    thread = threading.Thread(target=lambda: done.append(other.step()))

    def wait(*_):
        inside.set()
        go_on.wait(60)

    begin, end = lambda: (thread.start(), inside.wait(60)), lambda: (go_on.set(), thread.join())
    register = OPTIMIZERS.register_optimizer_step_pre_hook
    with register(wait), register(lambda *_: None):
        if not begins_inside:
            begin()
        with record(lin()):
            begin() if begins_inside else end()
        end()
    assert done == [None]


@pytest.mark.full
@needs_compile
def test_a_compiled_step_is_not_compiled_again():
    model, graphs = lin(), []
    stepper = torch.optim.Adam(model.parameters())
    step = torch.compile(stepper.step, backend=lambda graph, _: graphs.append(graph) or graph)
    model(rows()).sum().backward()
    step()
    count = len(graphs)
    with record(model):
        model(rows()).sum().backward()
        step()
    assert len(graphs) == count > 0
