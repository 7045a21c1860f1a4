"""A NaN, a crash and wav2vec 2.0's mask, in one real TensorBoard and on the page."""

import colorsys
import re

import pytest

from fairseq_graphlog import load
from tests.fairseq_runs.test_browser import _needs_a_browser  # noqa: F401
from tests.support import browser
from tests.support.pictures import Picture, needs_graphviz
from tests.support.runs import planted_line

pytestmark = needs_graphviz


def hue(board, name):
    (colour,) = board.stripes(name)
    return round(36 * colorsys.rgb_to_hls(*map(int, re.findall(r"\d+", colour)))[0]) * 10


def labels_on_page(board, run, path):
    load(run.logdir / "train").save(path)
    page = board.page.context.browser.new_page()
    page.goto(path.as_uri() + "#?detail=3")
    return page.locator("#canvas [aria-label]").evaluate_all("all => all.map(x => x.ariaLabel)")


def test_a_nan_is_alarming_and_its_warning_keeps_its_name_in_the_profile(fairseq, tmp_path):
    run = fairseq.planted("forward nan", "--log-graph")
    with browser.dashboard(run.logdir / "train") as board:
        board.colour_by("XLA cluster")
        board.open("findings", "colour_legend", "adapter", "output")
        blue, amber, red = 220, 40, 340
        expected = {"encoder": blue, "adapter/down": blue, "colour_legend/ok": blue}
        expected.update(dict.fromkeys(("adapter/up", "output/loss", "output/0_(x)"), amber))
        expected.update(dict.fromkeys(("adapter/log", "findings/NaN", "colour_legend/cause"), red))
        assert {name: hue(board, name) for name in expected} == expected
        board.card("adapter/log").get_by_text(planted_line("forward nan")).wait_for()
        board.open("input")
        board.card("input/src_lengths").get_by_text("unread").wait_for()

        board.choose_tag("time_and_memory")
        board.colour_by("Memory")
        board.open("findings")
        for name in ("findings", "findings/NaN"):
            assert "faded" not in board.node(name).get_attribute("class").split()
        assert board.errors == []

        labels = labels_on_page(board, run, tmp_path / "nan.html")
    for title in ("loss", "output 0 (x)", "up"):
        assert any(each.startswith(title) and "not finite" in each for each in labels), labels
    assert any(each.startswith("src_lengths, id") and "not read" in each for each in labels)


@pytest.mark.sweep
def test_wav2vecs_mask_leads_to_the_quantizer(fairseq):
    run = fairseq.logged("wav2vec2")
    (mask,) = run.graph.of_type("tensor")
    assert mask.endswith("apply_mask/tensor")
    assert run.graph.downstream(mask) & run.graph.scope("quantizer")
    assert ("apply_mask", "quantizer") in Picture(load(run.logdir / "train")).arrows
    with browser.dashboard(run.logdir / "train") as board:
        parts = mask.split("/")
        board.open(*("/".join(parts[:end]) for end in range(1, len(parts))))
        board.card(mask).get_by_text("getitem").first.wait_for()  # among its outputs


@pytest.mark.sweep
def test_tacotrons_results_have_names(fairseq, tmp_path):
    run = fairseq.logged("tacotron2")
    with browser.dashboard(run.logdir / "train") as board:
        board.open("output", "output/2")
        names = {"output/0_(post_feat_out)", "output/1_(eos_out)", "output/2/feature_out"}
        assert names <= board.names()
        labels = labels_on_page(board, run, tmp_path / "tacotron.html")
    assert {"output 0 (post_feat_out)", "output 1 (eos_out)"} <= set(labels)
    assert "output 2/feature_out" in labels


@pytest.mark.sweep
def test_a_crashed_module_shows_no_shape(fairseq):
    run = fairseq.planted("shape", "--log-graph")
    with browser.dashboard(run.logdir / "train") as board:
        board.page.goto(f"{board.address}/#text")
        text = board.page.locator("tf-text-loader tf-markdown-view", has_text="Heaviest").first
        text.get_by_text("Heaviest modules, without their children").wait_for()
        rows = {x.split()[0]: x for x in text.locator("pre").last.inner_text().splitlines()}
        assert rows["adapter"].endswith("failed") and "[" not in rows["adapter"]
        assert "[11, 4, 16]" in rows["encoder"]
