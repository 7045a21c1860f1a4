"""The graphs in a real TensorBoard, in a real browser."""

import os

import pytest
from tensorboardX import SummaryWriter

from fairseq_graphlog import add_graph
from tests.support import browser, model_cases
from tests.support.events import only_graph


@pytest.fixture(autouse=True)
def _needs_a_browser(stack):
    if stack != "current":
        pytest.skip("the browser is driven from the current stack")
    if not (browser.find_chromium() and browser.find_tensorboard()):
        (pytest.fail if os.environ.get("CI") else pytest.skip)("needs scripts/test, and Chromium")


def test_a_transformer_opens_down_to_attention_and_takes_time_colours(fairseq):
    with browser.dashboard(fairseq.logged("transformer").logdir / "train") as board:
        assert board.names() == {"input", "encoder", "decoder", "criterion", "output"}
        board.choose_tag("time_and_memory")
        attention = "encoder/layers/0/self_attn"
        board.open("encoder", "encoder/layers", "encoder/layers/0", attention)
        board.click(f"{attention}/multi_head_attention_forward")
        card = board.page.locator("tf-node-info")
        for text in ("multihead_attention.py:", "MultiheadAttention", "num_heads=2", "flops"):
            card.get_by_text(text).first.wait_for()

        boxes = ("encoder", "decoder", "criterion")
        # Sizes are the same in every run, but two of the times may happen to be alike.
        for choice, colours in (("Compute time", 2), ("Memory", 3)):
            before = [board.fill(name) for name in boxes]
            board.colour_by(choice)
            after = [board.fill(name) for name in boxes]
            assert after != before
            assert len(set(after)) >= colours

        board.page.goto(f"{board.address}/#text")
        board.page.get_by_text("graph", exact=True).first.wait_for()
        board.page.locator("td", has_text="encoder.layers.1.fc2").wait_for()
        assert board.errors == []


def test_later_steps_are_selectable_and_faults_have_a_colour(fairseq):
    run = fairseq.planted("detach", "--log-graph-at", "0,1", FAULT_AT="1").succeeded()
    with browser.dashboard(run.logdir / "train") as board:
        board.open("adapter")
        assert "adapter/detach" in board.names()
        board.colour_by("XLA cluster")
        assert board.fill("adapter/down") != board.fill("adapter/up")
        board.choose_tag("update_0")
        board.open("adapter")
        assert "adapter/detach" not in board.names()
        assert board.errors == []


def test_awkward_names_all_get_their_box_and_their_edges(tmp_path):
    case = model_cases.case_awkward_names()
    with SummaryWriter(str(tmp_path)) as writer:
        add_graph(writer, case["model"], case["args"])
    with browser.dashboard(tmp_path) as board:
        board.page.get_by_text("Auto-extract high-degree nodes").click()
        board.page.wait_for_timeout(1500)
        assert board.names() == only_graph(tmp_path).children[""]
        assert board.page.locator("g.edge").count() == len(case["model"]) + 1
        board.open("层")
        assert board.errors == []
