"""Every kind of fairseq run gets a whole, true, readable graph, and trains the same."""

import re

import pytest

from tests.support import zoo
from tests.support.events import summaries

SAMPLE = {
    "transformer",
    "transformer_checkpoint_activations",
    "lstm",
    "roberta_sentence_ranking",
    "multilingual_translation",
    "online_backtranslation",
    "nat_crf",
    "wav2vec_ctc_frozen",
    "tacotron2",
}
# Each was checked against fairseq's source. No other stock run may warn.
TRUE_WARNINGS = {
    # --masked-lm-only computes the pooled sentence and never reads it.
    "xlm": [r"no gradient reaches encoder\.masked_lm_pooler: nothing uses the result of `tanh`"],
    # The task's mask token is 0, which this model's embedding takes for padding.
    "dummy_model": [r"gradient of decoder\.embed is exactly zero: .* `embedding`"],
}


@pytest.fixture(
    params=[pytest.param(n, marks=[] if n in SAMPLE else pytest.mark.full) for n in zoo.NAMES]
)
def name(request, stack):
    if not zoo.trains_on(request.param, stack):
        pytest.skip(f"stock fairseq does not train it on the {stack} stack")
    return request.param


def test_graph_is_whole_and_training_is_unchanged(fairseq, name):
    stock, logged = fairseq.stock(name, probe=True), fairseq.logged(name)
    assert logged.weights == stock.weights

    graph = logged.graph
    feeds_loss = graph.upstream("output/loss")
    assert stock.facts["with_gradient"]
    parameters = graph.parameters
    assert [p for p in stock.facts["with_gradient"] if parameters[p] not in feeds_loss] == []
    assert [i for i in stock.facts["influential"] if f"input/{i}" not in feeds_loss] == []
    assert graph.scope("input") & feeds_loss

    assert {scope for scope, children in graph.children.items() if len(children) > 40} == set()
    assert [scope for scope in graph.cyclic_scopes() if "loop x" not in scope] == []

    (table,) = [t for tag, t in summaries(logged.logdir, "text").items() if tag == "graph"]
    fairseq_count = re.search(r"num\. shared model params: ([\d,]+)", logged.log)[1]
    assert table.decode().startswith(f"{fairseq_count} parameters")

    expected = TRUE_WARNINGS.get(name, [])
    assert len(logged.warnings) == len(expected), logged.warnings
    for warning, pattern in zip(logged.warnings, expected):
        assert re.search(pattern, warning)
