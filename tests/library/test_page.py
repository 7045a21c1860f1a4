"""The page in a real Chromium, which fails on any console error or request."""

import collections
import dataclasses
import re

import torch
from torch import nn

from fairseq_graphlog import compare, load
from fairseq_graphlog._reports.picture import looks
from tests.library.test_picture import attention_layer, block, stack
from tests.library.test_threads import in_a_thread
from tests.support.models import net, place_of, rows, step, written
from tests.support.pages import column, part, trail
from tests.support.pictures import Picture, needs_graphviz, page_data
from tests.support.ports import ported

pytestmark = needs_graphviz


def cut(self, x):
    return x + self.down(self.up(x).detach())  # here


def model(fault=False):
    layers = [net(cut, "up", "down") if fault and n == 4 else block() for n in range(6)]
    return net(lambda self, x: self.head(self.body(x)), "head", body=stack(layers))


def test_the_findings_come_first_and_lead_to_their_cause(open_page):
    graph = step(model(fault=True), rows(8))
    page = open_page(graph)
    assert page.locator("h2").first.inner_text() == "Findings"
    message = graph.findings[0].message.replace("`", "")
    page.locator("#findings button", has_text=message).click()
    assert trail(page) == ["Net", "body", "layers", "4"]
    assert page.locator(".chosen text").all_text_contents() == [
        "detach",
        "cause: no gradient",
        place_of(cut),
    ]
    fills = [part(page, name).locator(".face").get_attribute("fill") for name in ("detach", "up")]
    assert fills[0] == looks.CAUSE != fills[1]
    assert message in page.inner_text("#card")


def test_what_was_not_seen_does_not_read_as_healthy(open_page, tmp_path):
    seen = step(net(lambda self, x: in_a_thread(self.a, x), "a"), rows())
    graph = load(written(seen, tmp_path))
    (gap,) = graph._data.gaps
    shown = open_page(graph).inner_text("#findings")
    assert re.fullmatch(f"not checked ?{re.escape(gap.replace('`', ''))}", shown)
    assert gap in Picture(graph).caption


def test_a_click_goes_inside_and_the_trail_leads_back(open_page):
    page = open_page(step(model(), rows(8)))
    assert page.inner_text("#findings") == "No findings."
    page.get_by_role("button", name="Low", exact=True).click()
    part(page, "body").click()
    part(page, "layers").click()
    part(page, "2").click()
    assert trail(page) == ["Net", "body", "layers", "2"]
    part(page, "down").click()
    assert re.search(r"body\.layers\.2\.down.*FLOPs\s+256", page.inner_text("#card"), re.S)
    page.locator("#trail button", has_text="body").click()
    assert trail(page) == ["Net", "body"]


def test_it_works_by_keyboard_in_a_narrow_window(open_page):
    page = open_page(step(model(), rows(8)), width=360)
    assert page.evaluate("document.documentElement.scrollWidth") <= 360
    page.keyboard.type("/layers.3.up")
    page.keyboard.press("Enter")
    assert (trail(page)[-1], page.inner_text("#card h3")) == ("3", "body.layers.3.up")
    page.keyboard.press("Tab")
    assert page.inner_text("#card h3") == "relu"
    page.locator("#trail button", has_text="layers").press("Enter")
    for key in ("Tab", "Enter"):
        page.keyboard.press(key)
    assert trail(page)[-1] == "4"
    page.keyboard.type("/no such name")
    assert page.inner_text("#matches") == "Nothing has this name."


def test_each_colouring_has_a_legend_and_the_same_colours_for_every_model(open_page):
    def shrinking(factor):
        return net(lambda self, x: self.b(self.a(x) * factor), "a", b=nn.Linear(4, 4, bias=False))

    legends = collections.defaultdict(set)
    for factor, step_of_scale in ((1e-5, "to 1e-4"), (1e3, "to 1e4")):
        page = open_page(step(shrinking(factor), rows(8)))
        for choice in page.locator("#colour option").all_inner_texts():
            page.select_option("#colour", choice)
            legends[choice].add(page.inner_html("#legend"))
        page.select_option("#colour", "Size of outputs")
        swatch = page.locator("#legend li", has_text=step_of_scale).locator("i")
        assert part(page, "b").locator(".face").get_attribute("fill") in swatch.get_attribute(
            "style"
        )
    assert [len(each) for each in legends.values()] == [1] * 5
    assert len(set.union(*legends.values())) == 5


def test_the_chart_shows_outputs_and_gradients_vanish(open_page):
    layers = [nn.Linear(4, 4, bias=False) for _ in range(8)]
    for layer in layers:
        layer.weight.data = torch.eye(4) / 10
    norms = [nn.Sequential(nn.Linear(4, 4), nn.Sigmoid()) for _ in range(8)]
    for graph, plot, sign in ((stack(layers), 0, 1), (stack(norms), 1, -1)):
        page = open_page(step(graph, rows(8)))
        dots = page.locator("#chart svg").nth(plot).locator("circle")
        depths = [sign * float(each.get_attribute("cy")) for each in dots.all()][1:]
        assert len(depths) == 7
        assert depths == sorted(depths)
        assert depths[-1] - depths[0] > 60
    dots.nth(5).click()
    assert page.inner_text("#card h3") == "layers.5"


def test_the_table_folds_like_layers_and_sorts(open_page):
    graph = step(model(), rows(8))
    page = open_page(graph)
    parameters = dict(zip(column(page, "Module"), column(page, "Parameters")))
    assert parameters["body.layers.0–5.up × 6"] == "120"
    assert len(parameters) == 7
    page.uncheck("#fold")
    assert column(page, "Module") == [name or "(model)" for name in graph.modules]
    expected = sorted((each.parameters for each in graph.modules.values()), reverse=True)
    for order in (expected, expected[::-1]):
        page.locator("th button", has_text="Parameters").click()
        assert list(map(int, column(page, "Parameters"))) == order


def test_users_text_stays_text(open_page):
    names = ["</script><img src=x>", "<!--<script>", "&amp; $data", "back\\N", "层", "__proto__"]
    inner = {name: block() for name in names}
    graph = step(nn.Sequential(collections.OrderedDict(inner)), rows(8))
    (finding,) = step(model(fault=True), rows(8)).findings
    finding = dataclasses.replace(finding, module=names[1])
    graph._data.findings = (dataclasses.replace(finding, message=" ".join(names) + "\ud800"),)
    page = open_page(graph, depth=1)
    assert set(names) <= set(page.locator("#canvas text").all_text_contents())
    assert set(names) <= set(column(page, "Module"))
    assert page.inner_text("#findings span") == " ".join(names) + "\\ud800"
    page.click("#findings button")
    page.keyboard.type("/script")
    page.keyboard.press("Enter")
    page.keyboard.press("Enter")
    page.reload()
    assert trail(page)[-1] == names[0]
    assert page.locator("img").count() == 0


def test_nan_is_shown_as_such(open_page):
    spoilt = net(lambda self, x: self.b((self.a(x) - 99).log()), "a", "b")
    page = open_page(step(spoilt, rows(8)))
    assert "NaN" in column(page, "Output RMS")
    assert "NaN, inf" in page.inner_text("#chart")


def test_a_measure_that_no_box_has_is_neither_offered_nor_painted(open_page):
    page = open_page(step(model().requires_grad_(False), rows(8).requires_grad_()))
    offered = page.locator("#colour option").all_inner_texts()
    assert offered == ["Status", "Time", "Kept memory", "Size of outputs"]
    page = open_page(compare(*ported()))  # it has no times
    assert page.locator("#colour option").all_inner_texts() == ["Status", "Difference"]
    page.goto(f"{page.url}#?colour=time")
    assert page.input_value("#colour") == "difference"
    assert "%" not in page.text_content("#canvas")


def test_one_module_makes_a_page_of_its_own(open_page):
    page = open_page(step(model(), rows(8)), module="body.layers.1")
    assert column(page, "Module") == [f"body.layers.1{end}" for end in ("", ".up", ".down")]
    page.locator("td button", has_text="down").click()
    assert (trail(page), page.inner_text("#card h3")) == (["body.layers.1"], "body.layers.1.down")


def test_without_graphviz_the_parts_are_listed_and_the_page_says_why(open_page, monkeypatch):
    graph = step(model(fault=True), rows(8))
    monkeypatch.setenv("PATH", "")
    page = open_page(graph)
    assert "Graphviz was not installed" in page.inner_text("#remark")
    page.click("#findings button")
    assert page.inner_text(".chosen").startswith("detach")
    assert page.locator("#chart circle").count() > 0
    assert "head" in column(page, "Module")


def test_like_layers_share_their_layout_so_80_make_a_small_page(tmp_path):
    def with_residuals(self, x):  # or the page would grow with where the gradient vanishes
        for layer in self.layers:
            x = x + layer(x) / 80
        return x

    graph = step(
        stack([attention_layer() for _ in range(80)], with_residuals), torch.randn(3, 2, 4)
    )
    graph.save(tmp_path / "model.html")
    data = page_data(tmp_path / "model.html")
    assert len(data["views"]) > 160
    assert len(data["layouts"]) < 12
    assert (tmp_path / "model.html").stat().st_size < 550_000
