"""The pictures and pages of real fairseq models."""

import pytest

from fairseq_graphlog import load
from tests.support import zoo
from tests.support.pictures import Picture, needs_graphviz, page_data

pytestmark = needs_graphviz
_OTHERS = ("lstm", "fconv", "wav2vec2", "tacotron2")


def test_a_transformer_shows_one_layer_of_each_half(fairseq):
    graph = load(fairseq.logged("transformer").logdir / "train")
    picture = Picture(graph)
    assert picture.frames == ["encoder", "layers.0–1 × 2", "decoder", "layers.0–1 × 2"]
    assert [picture.boxes.count(name) for name in ("self_attn", "encoder_attn", "eq")] == [2, 1, 0]
    assert ("final_layer_norm", "encoder_attn") in picture.arrows
    assert not picture.crossed_titles()
    layer = Picture(graph, module="decoder.layers.1")
    assert {"x", "encoder_out", "q_proj", "out_proj"} <= set(layer.boxes)


@pytest.mark.full
@pytest.mark.parametrize("name", _OTHERS)
def test_other_models_fit_a_page_with_their_titles_clear(fairseq, stack, name, tmp_path):
    if not zoo.trains_on(name, stack):
        pytest.skip("stock fairseq can't train it on this stack")
    graph = load(fairseq.logged(name).logdir / "train")
    picture = Picture(graph)
    assert max(picture.width, picture.height) < 1600
    assert not picture.crossed_titles()
    graph.save(tmp_path / "model.html")
    assert all(page_data(tmp_path / "model.html")["layouts"])
