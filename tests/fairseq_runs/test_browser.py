"""The graphs in a real TensorBoard, in a real browser."""

import os

import pytest
from tensorboardX import SummaryWriter

from fairseq_graphlog import add_graph
from fairseq_graphlog._data.run import CURVES
from tests.support import browser, model_cases
from tests.support.events import only_graph
from tests.support.runs import CHECKOUT, command

OPENED_UNDER = {
    "None": "fc1",
    "Structure": "fc2",
    "Device": "dropout_module",
    "XLA cluster": "dropout_module(2)",
    "TPU compatibility": "final_layer_norm",
    "Compute time": "self_attn_layer_norm",
    "Memory": "self_attn",
}


@pytest.fixture(autouse=True)
def _needs_a_browser(stack):
    if stack != "current":
        pytest.skip("the browser is driven from the current stack")
    if not (browser.find_chromium() and browser.find_tensorboard()):
        (pytest.fail if os.environ.get("CI") else pytest.skip)("needs scripts/test, and Chromium")


@pytest.mark.parametrize("loader", ["python", pytest.param("rust", marks=pytest.mark.full)])
def test_a_transformer_opens_under_every_colouring(fairseq, loader):
    run = fairseq.logged("transformer", "--log-graph-at", "1")
    layer = "encoder/layers/0"
    with browser.dashboard(run.logdir / "train", loader=loader) as board:
        boxes = ("input", "encoder", "decoder", "criterion", "output")
        assert board.names() == set(boxes)
        board.colour_by("XLA cluster")
        assert len(set().union(*map(board.stripes, boxes))) == 1  # healthy looks healthy
        board.choose_tag("time_and_memory")
        for choice in ("Compute time", "Memory"):
            board.colour_by(choice)
            assert len(set(map(board.fill, boxes))) >= 3
        board.open("encoder", "encoder/layers", layer)
        for choice, box in OPENED_UNDER.items():
            board.colour_by(choice)
            board.open(f"{layer}/{box}")
            assert {f"{layer}/{name}" for name in run.graph.children[layer]} <= board.names()
            assert board.errors == []
        card = board.card(f"{layer}/self_attn/multi_head_attention_forward")
        for text in ("multihead_attention.py:", "MultiheadAttention", "flops", "kept_bytes"):
            card.get_by_text(text).first.wait_for()
        assert board.errors == []


def test_a_graph_without_times_stays_pale_under_compute_time(fairseq):
    with browser.dashboard(fairseq.logged("transformer").logdir / "train") as board:
        board.choose_tag("time_and_memory")
        board.colour_by("Compute time")
        boxes = board.names() - {"untimed"}
        assert {*map(board.fill, boxes)} == {"rgb(255, 245, 240)"}  # the scale's zero
        board.card("untimed").get_by_text("This graph has no times").wait_for()


def test_a_warning_shows_at_once_and_leads_to_its_cause(fairseq):
    run = fairseq.planted("detach", "--log-graph-at", "0,1", FAULT_AT="1").succeeded()
    with browser.dashboard(run.logdir / "train", loader="rust") as board:
        assert "findings" in board.names()
        board.open("findings")
        card = board.card("findings/no_gradient")
        card.get_by_text("the path to the loss is cut by `detach`").wait_for()
        card.get_by_text("adapter/detach").click()
        board.node("adapter/detach").wait_for()
        for choice, box in {"Device": "criterion", "XLA cluster": "output"}.items():
            board.colour_by(choice)
            board.open(box)
        cause, victim, healthy = (board.stripes(f"adapter/{n}") for n in ("detach", "down", "up"))
        assert len(cause | victim | healthy) == 3
        assert board.stripes("findings/no_gradient") == cause

        board.choose_tag("update_0")
        assert "findings" not in board.names()

        board.page.goto(f"{board.address}/#text")
        first = board.page.locator("tf-text-loader", has_text="tag: graph").first
        first = first.locator("tf-markdown-view").first
        first.get_by_text("at update 1: 1 warning").wait_for()
        table = first.locator("pre", has_text="encoder.layers.1.fc2").last
        board.page.set_viewport_size({"width": 2400, "height": 900})
        height = table.bounding_box()["height"]
        board.page.set_viewport_size({"width": 800, "height": 900})
        assert table.bounding_box()["height"] == height  # no word or unit is broken
        assert board.errors == []


@pytest.mark.parametrize(
    ("case", "loader", "opening"),
    [
        ("spike", "python", "The run has 1 warning: spike in head at update 40."),
        ("diverging", "rust", "the loss has stayed far above its best"),
        pytest.param("healthy", "rust", "No warnings in what was watched", marks=pytest.mark.full),
    ],
    ids=["spike", "diverging", "healthy"],
)
def test_the_morning_after_a_run(tmp_path, case, loader, opening):
    script = CHECKOUT / "tests" / "formats" / "training.py"
    arguments = ["-m", "fairseq_graphlog", "run", "--logdir", tmp_path / "run", script, case]
    command("python", *arguments, folder=tmp_path, env={"PYTHONPATH": str(CHECKOUT)}).succeeded()
    with browser.dashboard(tmp_path / "run", loader=loader) as board:
        board.colour_by("XLA cluster")
        assert ("findings" in board.names()) == (case == "spike")
        assert (board.stripes("head") != board.stripes("body")) == (case == "spike")
        if case == "spike":
            board.open("findings")
            assert "findings/update_41_drawn" in board.names()
            board.card("findings/spike").get_by_text('"update 40"').wait_for()

        board.page.goto(f"{board.address}/#text")
        first = board.page.locator("tf-text-loader tf-markdown-view").first
        first.get_by_text(opening).wait_for()
        first.get_by_text("The run ended after update").wait_for()

        board.page.goto(f"{board.address}/#timeseries")
        board.page.locator("scalar-card", has_text="layer_gradient_rms/body").wait_for()
        tags = board.page.request.get(f"{board.address}/data/plugin/scalars/tags").json()["."]
        assert set(tags) == {f"layer_{x}/{name}" for x in CURVES for name in ("body", "head")}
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
        for choice, scopes in {
            "Device": ["层", "a_b(2)"],
            "XLA cluster": ["a[0]", "_i___"],
        }.items():
            board.colour_by(choice)
            board.open(*scopes)
            assert all(board.stripes(f"{scope}/linear") for scope in scopes)
        assert board.errors == []
