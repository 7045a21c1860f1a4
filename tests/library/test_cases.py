"""Every kind of trouble that people report, with the edges that must and must not be drawn."""

import pytest
import torch

from fairseq_graphlog import record, trace
from tests.support import model_cases
from tests.support.events import drawn

CASES = [name[len("case_") :] for name in vars(model_cases) if name.startswith("case_")]


def traced(case):
    return trace(case["model"], case["args"], case["kwargs"])


def traced_without_grad(case):
    with torch.no_grad():
        return traced(case)


def traced_for_inference(case):
    with torch.inference_mode():
        return traced(case)


def recorded(case):
    with record(case["model"]) as recording:
        case["model"](*case["args"], **case["kwargs"])
    return recording.graph


@pytest.mark.filterwarnings("ignore:None of the inputs have requires_grad")
@pytest.mark.parametrize("watch", [traced, traced_without_grad, traced_for_inference, recorded])
@pytest.mark.parametrize("name", CASES)
def test_edges_and_non_edges(name, watch):
    case = getattr(model_cases, f"case_{name}")()
    graph = drawn(watch(case))
    if watch is recorded and hasattr(case["model"], "_orig_mod"):
        # A real step keeps compiled code closed, for the sake of its bits.
        assert set(graph.parameters.values()) <= graph.upstream("output/result")
        return
    assert [module for module in case["modules"] if not graph.ops_of(module)] == []
    assert [pair for pair in case["flows"] if not graph.flows(*pair)] == []
    assert [pair for pair in case["no_flows"] if graph.reaches(*pair)] == []
    assert set(graph.parameters) == dict(case["model"].named_parameters()).keys()
    assert graph.scope("input")
    assert all(graph.sources[name] for name in graph.scope("output"))
    assert [scope for scope in graph.cyclic_scopes() if "loop" not in scope] == []
