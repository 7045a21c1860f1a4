"""What runs in another thread is not seen, and the graph says so."""

import importlib
import threading

import pytest
import torch
from torch import nn

from fairseq_graphlog import load, record, trace
from fairseq_graphlog._reports.events.writing import markdown
from fairseq_graphlog._training.batches import MicroBatch
from fairseq_graphlog._training.destinations import TensorBoardRun
from fairseq_graphlog._training.monitor import TrainingMonitor
from tests.support.models import net, rows, step, written


def in_a_thread(function, *args):
    results = []
    thread = threading.Thread(target=lambda: results.append(function(*args)))
    thread.start()
    thread.join()
    return results[0]


@pytest.fixture(params=["stand-in", "cuda"])
def parallel(request, monkeypatch):
    """Return nn.DataParallel on two GPUs, or with its own forward and replicas on a CPU."""
    if request.param == "cuda":
        if torch.cuda.device_count() < 2:
            pytest.skip("needs two GPUs")
        return lambda model: nn.DataParallel(model.cuda())

    class Broadcast(torch.autograd.Function):
        @staticmethod
        def forward(ctx, *weights):
            with torch._C.DisableTorchFunction():  # it is C++
                return tuple(each.clone() for each in weights * 2)

        @staticmethod
        def backward(ctx, *gradients):
            half = len(gradients) // 2
            return tuple(map(torch.add, gradients[:half], gradients[half:]))

    def broadcast(tensors, devices, detach=False):
        copies = Broadcast.apply(*tensors) if tensors else ()
        return [copies[: len(tensors)], copies[len(tensors) :]]

    def wrap(model):
        wrapper = nn.DataParallel(model)
        wrapper.device_ids, wrapper.output_device = [0, 1], 0
        wrapper.src_device_obj = torch.device("cpu")
        wrapper.scatter = lambda args, *_: (list(zip(args[0].chunk(2))), [{}, {}])
        wrapper.parallel_apply = lambda replicas, inputs, _: [
            in_a_thread(replica, *args) for replica, args in zip(replicas, inputs)
        ]
        wrapper.gather = lambda results, _: torch.cat(results)
        return wrapper

    replicate = importlib.import_module("torch.nn.parallel.replicate")
    monkeypatch.setattr(replicate, "_broadcast_coalesced_reshape", broadcast)
    monkeypatch.setattr(replicate, "_get_device_index", lambda device, optional: device)
    return wrap


def mlp():
    return nn.Sequential(nn.Linear(4, 4), nn.ReLU(), nn.Linear(4, 4))


@pytest.mark.parametrize("build", [mlp, lambda: nn.Linear(4, 4)])
@pytest.mark.parametrize("watches_wrapper", [True, False])
def test_data_parallel_says_that_nothing_was_seen(
    parallel, build, watches_wrapper, caplog, tmp_path
):
    model = build()
    wrapper = parallel(model)
    with record(wrapper if watches_wrapper else model) as recording:
        wrapper(rows(4)).sum().backward()
    graph = load(written(recording.graph, tmp_path))
    words = "Nothing was seen of the model, which ran in the threads of nn.DataParallel"
    assert words in graph.summary()
    assert [words in each.message for each in caplog.records] == [True]
    assert graph.summary().count("not seen") == len(graph.modules)
    assert "not checked" in markdown(graph._data, 0).splitlines()[0]
    assert graph.findings == ()
    graph.save(tmp_path / "page.html")
    assert words in (tmp_path / "page.html").read_text("utf-8")
    for each in graph.modules.values():
        assert each.flops is each.forward_ms is each.kept_bytes is None
        assert each.status != "not run"


def test_trace_opens_data_parallel(parallel):
    assert trace(parallel(mlp()), rows(4)).modules[""].flops == 2 * 2 * 4 * 4 * 4


def test_a_trainer_does_not_wait_for_a_step_that_it_can_see(parallel, tmp_path):
    monitor, wrapper = TrainingMonitor([TensorBoardRun(str(tmp_path), "")]), parallel(mlp())
    monitor.begin_update(0, lambda: {"": wrapper})
    assert monitor.is_due_in(0)
    with monitor.micro_batch(MicroBatch(wrapper)):
        wrapper(rows(4)).sum().backward()
    assert not monitor.is_due_in(0)
    monitor.end_run()


@pytest.mark.parametrize("is_frozen", [True, False])
def test_a_part_that_runs_in_a_thread_is_named_and_gets_no_finding(is_frozen):
    def forward(self, x):
        return self.a(x) + in_a_thread(torch.no_grad()(self.other), x)

    graph = step(net(forward, "a", other=mlp().requires_grad_(not is_frozen)), rows())
    assert "Nothing was seen of other, which ran in another thread" in graph.summary()
    assert graph.findings == ()
    assert graph.modules["other.0"].status == ("frozen" if is_frozen else "ok")
    assert (graph.modules["other"].flops, graph.modules["a"].flops) == (None, 96)


def test_a_thread_that_runs_the_same_model_or_another_needs_no_word(caplog):
    model, stranger = mlp(), mlp()
    with record(model) as recording:
        in_a_thread(lambda: stranger(model(rows())))
        model(rows()).sum().backward()
    assert recording.graph.modules[""].flops == 192
    assert caplog.records == []
