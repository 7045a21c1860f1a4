"""Generation inside a training step, on small recordings."""

import pytest

from fairseq_graphlog._data.graph import Status
from fairseq_graphlog._data.recording import nodes_under
from fairseq_graphlog._view.generation import collapse_generation
from tests.support.recordings import Sketch


def back_translation(feeds_back=True, trains=True, **fields):
    s = Sketch()
    source = tokens = s.input()
    weight = s.weight("decoder.weight")
    no_grad = {"requires_grad": False, "grad_enabled": False}
    with s.function("generate"):
        for _ in range(3):
            with s.module("decoder"):
                given = tokens if feeds_back else source
                scores = s.op(
                    "linear", given, weight, metrics={"flops": 7}, **{**no_grad, **fields}
                )
            tokens = s.op("argmax", scores, shape=(4,), **no_grad)
    with s.module("decoder"):
        result = s.op("linear", tokens, weight)
    (s.loss if trains else s.output)(result)
    recording = s.done()
    before, draft = repr(recording), recording.draft()
    collapse_generation(draft)
    assert repr(recording) == before
    return draft, [draft.nodes[index] for index in nodes_under(draft.root)]


def test_a_search_becomes_one_node_with_its_edges_and_its_numbers():
    draft, (generation, linear) = back_translation()
    assert (generation.op, generation.shapes) == ("generation", ((4,),))
    assert generation.arguments.text == "function=generate, ops=6"
    assert generation.metrics == {"flops": 21}
    assert [draft.nodes[source].name for source, _ in generation.inputs] == ["x", "weight"]
    assert draft.nodes[linear.inputs[0][0]] is generation


@pytest.mark.parametrize(
    "change",
    [{"feeds_back": False}, {"trains": False}, {"requires_grad": True}, {"status": Status.NAN}],
    ids=["a teacher", "inference", "with autograd", "with a fault inside"],
)
def test_all_else_stays_open(change):
    _, ops = back_translation(**change)
    assert [node.op for node in ops] == ["linear", "argmax"] * 3 + ["linear"]
