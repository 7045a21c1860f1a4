"""The loops of fairseq's recurrent models, in the event file, in TensorBoard and on the page."""

import pytest

from fairseq_graphlog import load
from tests.support import browser, zoo
from tests.support.paths import false_paths_in_pictures, false_paths_in_tensorboard
from tests.support.pictures import needs_graphviz

# For each state, the child of the loop that makes it, and one that reads it in the next pass.
STATES = {
    "lstm": {
        "prev_hiddens[0]": ("layers", "layers"),
        "prev_cells[0]": ("layers", "layers"),
        "input_feed": ("dropout_out_module(2)", "cat"),
    },
    "tacotron2": {
        **{f"alstm_{part}": ("attention_lstm", "attention_lstm") for part in "hc"},
        **{f"lstm_{part}[{n}]": (f"lstm.{n}", f"lstm.{n}") for part in "hc" for n in (0, 1)},
        "attn_ctx": ("attention", "getitem,cat"),
        "attn_w": ("attention", "stack"),
        "attn_w_cum": ("add", "add"),
        "attn_out": ("setitem", "setitem"),
        "feat_out": ("setitem(2)", "setitem(2)"),
        "eos_out": ("squeeze,setitem", "squeeze,setitem"),
    },
}


def loop_of(graph):
    (name,) = (child for child in graph.children["decoder"] if child.startswith("loop_x"))
    return f"decoder/{name}"


@pytest.fixture
def tacotron(fairseq, stack):
    if stack != "current" or not (browser.find_chromium() and browser.find_tensorboard()):
        pytest.skip("needs the current stack, scripts/test and Chromium")
    return fairseq.logged("tacotron2")


@pytest.mark.parametrize("name", STATES)
def test_each_state_has_its_own_way_back_and_no_box_adds_a_path(fairseq, stack, name):
    if not zoo.trains_on(name, stack):
        pytest.skip("stock fairseq can't train it on this stack")
    run = fairseq.logged(name)
    graph = run.graph
    loop = loop_of(graph)
    ways = {way for way in graph.of_type("next_pass") if "bookkeeping" not in way}
    assert ways == {f"{loop}/{state}" for state in STATES[name]}
    for state, (maker, reader) in STATES[name].items():
        assert [each.split("/")[2] for each in graph.sources[f"{loop}/{state}"]] == [maker]
        assert reader in {each.split("/")[2] for each in graph.readers[f"{loop}/{state}"]}
    assert false_paths_in_tensorboard(graph) == []
    assert false_paths_in_pictures(load(run.logdir / "train")) == []


@pytest.mark.full
def test_tensorboard_shows_the_ways_back_as_soon_as_the_loop_opens(tacotron):
    loop = loop_of(tacotron.graph)
    with browser.dashboard(tacotron.logdir / "train") as board:
        board.open("decoder", loop)
        assert {f"{loop}/{state}" for state in STATES["tacotron2"]} < board.names()
        edges = board.page.locator("g.edge").evaluate_all("all => all.map(g => g.dataset.edge)")
        for state, cell in [("alstm_h", "attention_lstm"), ("lstm_c[1]", "lstm.1")]:
            assert f"{loop}/{cell}--{loop}/{state}" in edges
            assert f"{loop}/{state}--{loop}/{cell}" in edges
        assert board.errors == []


@needs_graphviz
@pytest.mark.full
def test_the_page_draws_ways_back_dashed_and_names_them_inside_a_cell(tacotron, tmp_path):
    from playwright.sync_api import sync_playwright

    load(tacotron.logdir / "train").save(tmp_path / "model.html")
    with sync_playwright() as playwright:
        chromium = playwright.chromium.launch(
            executable_path=browser.find_chromium(), args=browser._QUIET
        )
        page = chromium.new_context(offline=True).new_page()
        page.goto((tmp_path / "model.html").as_uri() + "#decoder")

        def part(title):
            return page.locator(f'#canvas [aria-label^="{title}"]').first

        part("loop × ").dispatch_event("click")
        for state in STATES["tacotron2"]:
            part(f"next {state}").wait_for(state="attached")
        assert page.locator("#canvas .arrow.back").count() == len(STATES["tacotron2"]) + 1
        part("attention_lstm").dispatch_event("click")
        part("lstm_cell").wait_for(state="attached")
        text = page.locator("#canvas").text_content()
        assert (text.count("from the previous pass"), text.count("to the next pass")) == (2, 2)
        assert page.locator("#canvas .arrow.back").count() == 0
        chromium.close()
