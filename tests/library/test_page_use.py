"""Finding one's way in the page, and reading its numbers, without a manual."""

import collections
import functools
import re

import pytest
import torch
from torch import nn

from fairseq_graphlog import compare, record
from fairseq_graphlog._data.graph import Status
from fairseq_graphlog._reports.picture import dot, looks
from tests.library.test_page import cut, model
from tests.library.test_picture import block, in_turn, stack
from tests.support.models import net, rows, step
from tests.support.pages import card, column, is_in_sight, part, titles, trail, zoom
from tests.support.pictures import needs_graphviz
from tests.support.ports import ported

pytestmark = needs_graphviz
LAPTOP = {"width": 1366, "height": 768}


@functools.lru_cache(maxsize=None)
def healthy():
    return step(model(), rows(8))


@functools.lru_cache(maxsize=None)
def deep():
    """Return a step of 60 layers, whose 58th has a fault."""
    layers = [net(cut, "up", "down") if n == 57 else block() for n in range(60)]
    return step(stack(layers), rows(8))


@functools.lru_cache(maxsize=None)
def broken():
    """Return a step with a warning in each of `a`, `b` and `c`, and a module that did not run."""

    def forward(self, x):
        return self.c(self.b(self.a(x)))

    def cut_too(self, x):
        return x * self.down(self.up(x).detach())

    zero = net(lambda self, x: x + self.down((self.up(x) - 999).relu()), "up", "down")
    cuts = {"a": net(cut, "up", "down"), "b": net(cut_too, "up", "down")}
    return step(net(forward, "spare", **cuts, c=zero), rows(8))


def visit(page, address):
    page.goto(f"{page.url.partition('#')[0]}#{address}")


def search(page, text):
    page.keyboard.type(f"/{text}")
    page.keyboard.press("Enter")


def escape_to(page, address):
    page.keyboard.press("Escape")
    page.wait_for_url(lambda url: url.partition("#")[2].partition("?")[0] == address)


def fill(page, title):
    return part(page, title).locator(".face").get_attribute("fill")


def badge(page, title):
    return part(page, title).locator(".badge").text_content()


def row(page, label):
    number = column(page, "Module").index(label)
    cells = page.locator("tbody tr").nth(number).locator("td").all_inner_texts()
    return dict(zip(page.locator("th").all_inner_texts(), cells))


def test_back_forward_and_reload_keep_the_view_and_the_controls(open_page):
    page = open_page(healthy(), depth=1)
    for title in ("body", "layers", "2"):
        part(page, title).click()
    assert page.url.endswith(".html#body.layers.2")
    page.go_back()
    assert (trail(page)[-1], page.inner_text("#card h3")) == ("layers", "body.layers.2")
    page.go_forward()
    part(page, "up").click()
    page.select_option("#colour", "Kept memory")
    page.uncheck("#fold")
    page.locator("th button", has_text="FLOPs").click()

    def seen():
        controls = page.input_value("#colour"), page.is_checked("#fold")
        return trail(page), card(page), fill(page, "up"), column(page, "Module"), controls

    before = seen()
    page.reload()
    assert seen() == before
    page.go_back()
    assert trail(page)[-1] == "layers"
    assert (page.input_value("#colour"), page.is_checked("#fold")) == ("memory", False)
    assert badge(page, "2").endswith("%")
    assert "colour=memory" in page.url


def test_a_copied_address_has_its_box_in_a_window_of_any_size(open_page):
    page = open_page(healthy(), width=1920, height=1400)
    part(page, "down").click()
    address, heading = page.url, page.inner_text("#card h3")
    page.goto("about:blank")
    page.set_viewport_size({"width": 420, "height": 500})
    page.goto(address.partition("#")[0])
    assert "down" not in titles(page)
    page.goto("about:blank")
    page.goto(address)
    assert page.inner_text("#card h3") == heading
    assert is_in_sight(page.locator(".chosen"))


def test_a_link_names_any_module_and_a_wrong_one_says_so(open_page):
    page = open_page(healthy())
    visit(page, "body.layers.3.down")
    assert (trail(page)[-1], page.inner_text("#card h3")) == ("3", "body.layers.3.down")
    escape_to(page, "body.layers")  # there is no earlier view, so it leads outwards
    for address in ("body.layers.9", "%E0%A4%A?colour=x&detail=7&sort=y&box=z"):
        visit(page, address)
        assert trail(page) == ["Net"]
        assert "This page has nothing called" in page.inner_text("#remark")
    assert page.input_value("#colour") == "status"


def test_after_a_search_escape_returns_to_where_one_was(open_page):
    page = open_page(deep())
    search(page, "layers.40")
    page.click("#larger")
    before = zoom(page), part(page, "40").bounding_box()
    page.keyboard.type("/up")
    page.keyboard.press("Escape")
    assert (page.input_value("#search"), page.is_visible("#matches")) == ("", False)
    search(page, "layers.7.up")
    assert trail(page)[-1] == "7"
    escape_to(page, "layers")
    assert (zoom(page), part(page, "40").bounding_box()) == before


def test_search_lists_every_match_and_finds_every_class(open_page):
    page = open_page(deep())
    page.fill("#search", "linear")
    assert page.locator("#matches button").count() == 120
    page.fill("#search", "layers")
    count = int(page.inner_text("#matches p").split()[0])
    page.locator("#matches button").last.focus()
    page.locator("#matches button").nth(count - 1).wait_for()
    assert count > 300
    page.fill("#search", "ModuleList")
    page.click("#matches button")
    assert (page.inner_text("#card h3"), card(page)["Class"]) == ("layers", "ModuleList")


def test_search_finds_weights_and_ops_wherever_they_are_drawn(open_page):
    def forward(self, x):
        return self.norm(self.attention(x.view(2, 4, 4), x.view(2, 4, 4), x.view(2, 4, 4))[0])

    inner = net(forward, attention=nn.MultiheadAttention(4, 2), norm=nn.LayerNorm(4))
    whole = net(lambda self, x: self.fc1(self.inner(x).softmax(-1)), "fc1", "spare", inner=inner)
    page = open_page(step(whole, rows(8)))
    for name, _ in whole.named_parameters():
        page.fill("#search", name)
        assert page.locator("#matches button").first.inner_text().strip() == name
        page.keyboard.press("Enter")
        assert any(map(name.endswith, card(page)))
    for op, heading in (("softmax", "softmax"), ("layer_norm", "inner.norm")):
        search(page, op)
        assert page.inner_text("#card h3") == heading
    search(page, "view")
    assert trail(page)[-1] == "inner"
    assert page.inner_text("#remark") == "view ran here, but is not drawn."


def test_the_arrow_keys_move_in_the_matches_and_tab_leaves_them(open_page):
    page = open_page(deep())
    for downs in (0, 2):
        page.keyboard.type("/layers")
        for _ in range(downs):
            page.keyboard.press("ArrowDown")
        assert page.locator("#matches :focus").count() == bool(downs)
        page.keyboard.press("Tab")
        assert not page.is_visible("#matches")
    page.keyboard.type("/layers")
    page.click("h1")
    assert not page.is_visible("#matches")


def test_each_input_and_output_has_its_own_name_shape_and_card(open_page):
    def mix(self, states, memory):
        return self.fc(states) * memory, states.sum(0)

    def forward(self, x):
        mixed, total = self.mix(self.a(x).view(2, 4, 4), memory=x.mean(0))
        return self.b(mixed) + self.c(total)

    page = open_page(step(net(forward, "a", "b", "c", mix=net(mix, "fc")), rows(8)))
    visit(page, "mix")
    labels = page.locator("#canvas .part").evaluate_all("all => all.map(x => x.ariaLabel)")
    assert [label for label in labels if " · from" in label or " · to" in label] == [
        "states, [2, 4, 4] · from a",
        "memory, [4] · from mean",
        "output 0, [2, 4, 4] · to b",
        "output 1, [4, 4] · to c",
    ]
    part(page, "memory").click()
    facts = card(page)
    assert (facts["Shape"], facts["Type"], facts["Made by"]) == ("[4]", "float32", "mean")
    assert "test_page_use.py:" in facts["Source"]


def test_a_loops_inputs_stay_apart(open_page):
    def forward(self, x):
        gain, shift, h = x.mean(0), x.std(0), self.a(x)
        for _ in range(12):
            h = self.b(h * gain) + shift
        return h

    page = open_page(step(net(forward, "a", "b"), rows(8)))
    visit(page, "loop_x12")
    assert {"output of mean", "output of std", "output of a"} <= set(titles(page))


def test_the_legend_explains_every_colour_and_arrow(open_page):
    assert set(looks.STATUS_MEANINGS) == set(looks.STATUS_FILLS) == set(Status) - {Status.OK}
    assert set(looks.ARROW_MEANINGS) == set(dot._ARROW_STYLES)
    page = open_page(broken(), depth=3)
    for choice in ("Status", "Size of outputs", "Size of gradients"):
        page.select_option("#colour", choice)
        fills = page.locator("#canvas .part:not(.title) .face").evaluate_all(
            "all => all.map(x => x.getAttribute('fill'))"
        )
        assert len(set(fills)) > 2
        assert set(fills) <= set(re.findall("#[0-9a-f]{6}", page.inner_html("#legend")))
        assert page.locator("#legend .arrow").count() == len(looks.ARROW_MEANINGS)


def test_a_box_its_card_and_its_row_agree_and_cover_all_layers(open_page):
    page = open_page(healthy(), depth=4)
    labels = {"layers.0–5 × 6": "body.layers.0–5 × 6", "up": "body.layers.0–5.up × 6"}
    for title, label in labels.items():
        cells = row(page, label)
        for choice, name, share in (
            ("Time", "Forward + backward", "Share of time"),
            ("Kept memory", "Kept", "Share of kept"),
        ):
            page.select_option("#colour", choice)
            part(page, title).focus()
            assert badge(page, title) == cells[share]
            assert card(page)[name] == f"{cells[name]} · {cells[share]}"
        assert (page.inner_text("#card h3"), card(page)["Covers"]) == (label, "all 6 layers")
        assert all(
            card(page)[name] == cells[name] for name in ("Parameters", "FLOPs", "Output RMS")
        )
        assert f"{cells['Parameters']} params" in part(page, title).text_content()


def test_a_folded_row_opens_its_layers_rows_and_each_of_those_its_own_card(open_page):
    page = open_page(healthy())
    page.locator("th button", has_text="Output RMS").click()
    before, label = column(page, "Module"), "body.layers.0–5.up × 6"
    page.locator("td button", has_text=label).click()
    members = page.locator(".member td:first-child button")
    assert sorted(members.all_inner_texts()) == [f"body.layers.{n}.up" for n in range(6)]
    assert row(page, members.first.inner_text())["Output RMS"] == row(page, label)["Output RMS"]
    for button in members.all():
        button.click()
        assert page.inner_text("#card h3") == button.inner_text()
        assert card(page)["Output RMS"] == row(page, button.inner_text())["Output RMS"]
    page.locator("td button", has_text=label).click()
    assert column(page, "Module") == before


def test_every_row_opens_a_card_with_its_numbers(open_page):
    def forward(self, x):
        return self.pair[1](self.twice(self.twice(self.pair[0](x)).relu()))

    page = open_page(step(net(forward, "twice", pair=nn.ModuleList([block(), block()])), rows(8)))
    page.uncheck("#fold")
    for button in page.locator("td:first-child button").all():
        button.click()
        facts, cells = card(page), row(page, button.inner_text())
        assert page.inner_text("#card h3") == cells["Module"]
        for name in ("Parameters", "FLOPs", "Output RMS", "Gradient RMS"):
            assert facts.get(name, "") == cells[name]


def test_a_closed_stack_opens_all_its_layers(open_page):
    page = open_page(healthy(), depth=2)
    part(page, "layers.0–5 × 6").click()
    assert trail(page)[-1] == "layers"


def test_zero_is_a_number_and_large_shares_differ_in_colour(open_page):
    def forward(self, x):
        return self.small(x[:7] + 1).sum() + self.large(x[:12] + 1).sum()

    page = open_page(step(net(forward, "small", "large"), rows(12)))
    page.select_option("#colour", "Kept memory")
    assert [badge(page, each) for each in ("add", "small", "large")] == ["0.0%", "36.8%", "63.2%"]
    unmeasured = page.locator("#legend li", has_text="not measured").inner_html()
    assert len({fill(page, each) for each in ("add", "small", "large")}) == 3
    assert fill(page, "add") not in unmeasured


def test_a_module_that_is_called_twice_says_what_its_box_covers(open_page):
    page = open_page(step(net(lambda self, x: self.a(self.a(x).relu()), "a"), rows(8)))
    part(page, "a").click()
    assert (card(page)["FLOPs"], row(page, "a")["FLOPs"]) == ("256", "512")
    assert card(page)["Covers"].startswith("one of its 2 calls")


def test_boxes_that_share_a_module_say_how_they_differ_from_their_rows(open_page):
    shared = nn.Linear(4, 4)
    halves = (net(lambda self, x: self.fc(x).relu(), fc=shared) for _ in range(2))
    page = open_page(step(nn.Sequential(*halves), rows(8)), depth=1)
    for title, words in (("0", "only those of its ops"), ("1", "also other modules' ops")):
        part(page, title).focus()
        assert card(page)["FLOPs"] != row(page, title)["FLOPs"]
        assert card(page)["Covers"].startswith(words)


def test_the_card_stays_while_the_pointer_travels_to_it(open_page):
    page = open_page(healthy())
    visit(page, "body.layers.1")
    page.clock.install()
    page.clock.pause_at(page.evaluate("Date.now()") / 1000 + 60)

    def travel(pause):
        for title in ("relu", "down"):
            part(page, title).hover(force=True)
            page.clock.run_for(pause)
        page.hover("#card", force=True)
        page.clock.run_for(1000)
        return page.inner_text("#card h3")

    part(page, "up").hover(force=True)
    page.clock.run_for(1000)
    assert travel(pause=100) == "body.layers.1.up"
    part(page, "add").click(force=True)
    assert travel(pause=1000) == "add"


def test_zoom_keeps_the_chosen_box_and_a_drag_opens_nothing(open_page):
    page = open_page(deep(), **LAPTOP)
    search(page, "layers.33")
    for button in ["#larger"] * 4 + ["#smaller"] * 6 + ["#fit"] + ["#larger"] * 6:
        page.click(button)
        assert is_in_sight(page.locator(".chosen"))
    before = page.locator(".chosen").bounding_box()
    page.hover(".chosen")
    page.mouse.down()
    page.mouse.move(before["x"] + 5, before["y"] + 100, steps=3)
    page.mouse.up()
    assert page.locator(".chosen").bounding_box()["y"] > before["y"] + 50
    assert trail(page)[-1] == "layers"


def test_a_view_opens_readable_and_whole_or_at_the_red_box(open_page):
    def towers(self, x):
        return sum(each(x) for each in self.children())

    wide = {name: stack([block() for _ in range(3)], in_turn) for name in "abcde"}
    page = open_page(step(net(towers, **wide), rows(8)), **LAPTOP)
    assert zoom(page) >= 75
    assert is_in_sight(page.locator("#canvas svg"))
    assert page.inner_text("#detail [aria-pressed=true]") == "Low"
    page.get_by_role("button", name="High").click()
    assert "up" in titles(page)
    page = open_page(deep(), **LAPTOP)
    for address in ("", "layers"):
        visit(page, address)
        assert zoom(page) >= 75
        assert is_in_sight(page.locator("#canvas .cause:not(.title)").first)
    assert page.is_visible("#map")


@pytest.mark.parametrize("width", [420, 900])
def test_nothing_hides_a_chosen_cause_or_its_outline(open_page, width):
    page = open_page(deep(), width=width, height=700)
    page.select_option("#colour", "Size of outputs")
    search(page, "layers.57")
    page.click("#larger")
    assert page.is_visible("#map")
    small, large = (page.locator(each).bounding_box() for each in ("#map", "#canvas"))
    assert small["x"] >= large["x"] + large["width"] or small["y"] >= large["y"] + large["height"]
    style = page.locator(".chosen .face").evaluate("x => ({ ...getComputedStyle(x) })")
    assert (style["stroke"], style["outlineStyle"]) == ("rgb(200, 30, 30)", "solid")


def test_the_first_view_is_whole_in_a_window_of_any_usual_size(open_page):
    def forward(self, x):
        for each in self.children():
            x = each(x)
        return x

    tall = step(net(forward, *"abcdefghijk"), rows(8))
    for graph in (compare(*ported("scale")), tall):
        page = open_page(graph)
        for width, height in [(1920, 1080), *((1280, each) for each in range(720, 1120, 30))]:
            page.set_viewport_size({"width": width, "height": height})
            page.reload()
            assert is_in_sight(page.locator("#canvas svg")), (width, height)


def test_the_table_fits_and_its_names_stay(open_page):
    layer = type("AVeryLongClassName" * 3, (nn.Linear,), {})
    inner = nn.Sequential(layer(4, 4), layer(4, 4))
    inner[1].weight = inner[0].weight
    for _ in range(6):
        inner = nn.Sequential(collections.OrderedDict(a_long_attribute_name=inner))
    page = open_page(step(inner, rows(8)), width=1920)
    assert page.locator("#sheet").evaluate("x => x.scrollWidth <= x.clientWidth")
    page.set_viewport_size({"width": 900, "height": 700})
    left = page.locator("td").first.bounding_box()["x"]
    assert page.locator("#sheet").evaluate("x => (x.scrollLeft = 9999, x.scrollLeft)") > 0
    assert page.locator("td").first.bounding_box()["x"] == pytest.approx(left, abs=1)


@pytest.mark.parametrize("has_graphviz", [True, False])
def test_each_of_several_findings_leads_to_its_own_cause(open_page, monkeypatch, has_graphviz):
    graph = broken()
    if not has_graphviz:
        monkeypatch.setenv("PATH", "")
    page = open_page(graph, **LAPTOP)
    assert is_in_sight(page.locator("#canvas .cause:not(.title)").first)
    assert "`" not in page.inner_text("body")
    assert "detach" in page.locator("#findings code").all_inner_texts()
    places = []
    for button in page.locator("#findings button", has_text="gradient").all():
        button.click()
        assert is_in_sight(page.locator(".chosen"))
        assert button.locator("span").inner_text() in page.inner_text("#card")
        assert page.locator("#card p").count() == 1
        places.append(trail(page)[-1])
    assert sorted(places) == ["a", "b", "c"]
    page.go_back()
    page.select_option("#colour", "Time")
    page.reload()
    assert (trail(page)[-1], badge(page, "down")[-1]) == (places[-2], "%")


def test_a_modules_page_says_which_findings_lie_outside_it(open_page):
    page = open_page(broken(), module="b")
    assert page.locator("#findings button").count() == 1
    assert page.locator("#findings .warning", has_text="Outside b").count() >= 2
    page.click("#findings button")
    page.reload()
    assert (trail(page), page.inner_text("#card h3")) == (["b"], "detach")
    assert part(page, "x").get_attribute("aria-label") == "x, [8, 4] · from a"


def test_the_page_works_in_a_sandboxed_frame(open_page, tmp_path):
    """Experiment trackers show it in one."""
    page = open_page(step(model(), torch.ones(8, 4)), depth=1)
    text = next(tmp_path.glob("*.html")).read_text("utf-8")
    page.goto("about:blank")
    page.set_content('<iframe sandbox="allow-scripts" width=1200 height=700></iframe>')
    page.locator("iframe").evaluate("(frame, text) => frame.srcdoc = text", text)
    frame = page.frame_locator("iframe")
    part(frame, "body").click()
    assert trail(frame) == ["Net", "body"]


def test_a_batch_that_is_made_in_the_block_gives_no_box(open_page):
    layers = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))
    with record(layers) as recording:
        layers(torch.randn(3, 4) * 2).backward(torch.ones(3, 4))
    shown = titles(open_page(recording.graph))
    assert "input" in shown
    assert not {"criterion", "finish", "bookkeeping", "randn"} & set(shown)


def test_the_update_ratio_has_a_curve_a_column_and_a_line_on_the_card(open_page):
    layers = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 4))
    optimizer = torch.optim.SGD(layers.parameters(), lr=0.1)
    with record(layers) as recording:
        layers(rows(8)).square().mean().backward()
        optimizer.step()
    page = open_page(recording.graph)
    assert "Update ratio" in page.locator("#chart .heading").all_text_contents()
    part(page, "2").focus()
    ratio = recording.graph.modules["2"].update_ratio
    for shown in (card(page), row(page, "2")):
        assert float(shown["Update ratio"]) == pytest.approx(ratio, rel=0.01)
