"""The run on the page: its timeline, its heat map, the curves of a layer, and its marks."""

import dataclasses
import math
import random

import pytest
import torch
from torch import nn

from fairseq_graphlog import Graph, load, trace
from fairseq_graphlog._data.findings import INFO, Finding
from fairseq_graphlog._data.run import CURVES, LossPoint, Run
from fairseq_graphlog._reports.page.timeline import timeline
from tests.library.test_page import model
from tests.library.test_picture import block, stack
from tests.support import models
from tests.support.models import net, rows
from tests.support.pages import column, heat_colours, is_in_sight, part, point_at, trail
from tests.support.pictures import Picture, needs_graphviz
from tests.support.scripts import forked, write

pytestmark = needs_graphviz
LAYERS = [f"body.layers.{n}" for n in range(6)] + ["head"]


def usual(curve, step):
    """Return a healthy level: gradients fall, the rate warms up and decays, and weights grow."""
    return {
        "gradient_rms": 0.1 * step**-0.4,
        "update_ratio": 1e-3 * min(step / 40, (step / 40) ** -0.5),
        "weight_rms": 0.2 * step**0.03,
    }[curve]


def run_of(updates, factor=lambda curve, layer, step: 1, findings=(), graph=None, layers=LAYERS):
    """Return a graph with a made-up run. `factor` scales a point, or drops it by giving None."""
    noise, steps = random.Random(0), [1]
    while steps[-1] < updates:
        steps.append(min(steps[-1] + min(1 + steps[-1] // 15, max(updates // 800, 15)), updates))
    named = {0, updates - 1, *(each.update for each in findings)}
    steps = sorted({*steps, *(n + more for n in named for more in (1, 2) if n + more <= updates)})
    run = Run(last_update=updates - 1, sampled=len(steps), ending="ended", findings=[*findings])
    run.recorded, run.steps = {0: "", 9: "update_9"}, {n: n + 1 for n in (9, *named)}
    for each in steps:
        loss = 8 * each**-0.2 * noise.uniform(0.95, 1.05) * factor("loss", "", each)
        run.loss.append(LossPoint(each, loss, loss + 0.1 * abs(loss)))
        for curve in CURVES:
            for place, layer in enumerate(layers):
                if (times := factor(curve, layer, each)) is not None:
                    ripple = 1 if curve == "weight_rms" else noise.lognormvariate(0, 0.2)
                    value = usual(curve, each) * 3 ** (place % 7) * ripple * times
                    run.curves.setdefault(curve, {}).setdefault(layer, []).append((each, value))
    data = (graph or trace(model(), (rows(8),)))._data
    findings = (*data.findings, *findings)
    return Graph(dataclasses.replace(data, run=run, update=0, title="update 0", findings=findings))


def warning(kind, module, update, **more):
    return Finding(kind, module, "", "", f"The message on {kind}.", update=update, **more)


def spike(updates=300, update=40, **more):
    def factor(curve, layer, step):
        if step != update + 1 or curve == "weight_rms":
            return 1
        return 400 if layer == "body.layers.3" else 20 if curve == "loss" else 4

    return run_of(updates, factor, [warning("spike", "body.layers.3", update)], **more)


def divergence():
    """Layer 1 begins to grow at step 400, the others at 600, and at 900 all is NaN."""

    def factor(curve, layer, step):
        start = 400 if layer == "body.layers.1" else 600
        return math.nan if step > 900 else math.exp(max(step - start, 0) / 50)

    findings = [warning("spike", "", 750, level=INFO), warning("NaN", "", 900)]
    return run_of(1000, factor, findings)


def values(page):
    return page.locator("#curves .value").all_text_contents()


def test_a_healthy_run_is_calm_and_says_what_was_watched(open_page):
    page = open_page(run_of(1000))
    assert page.inner_text("#findings") == "No warnings in what was watched of updates 0 to 999."
    assert "The run ended after update 999 (step 1000)." in page.inner_text("#story")
    assert page.inner_text("#drawn") == "Drawn: update 0 (step 1)"
    page.locator("#timeline .recorded").hover(position={"x": 7, "y": 4})
    assert "update 9 (step 10) was recorded" in page.inner_text("#readout")
    for title in ("Gradient RMS", "Weight RMS", "Update ratio"):
        page.locator("#measure button", has_text=title).click()
        seen = set().union(*heat_colours(page).values())
        assert seen <= ({"usual", "×3"} if title == "Update ratio" else {"usual"})  # the warm-up
        assert "No sample reaches" in page.inner_text("#heat p")


def test_a_spike_of_one_update_in_a_million_shows_its_layer(open_page):
    graph = spike(1_000_000, 654_321)
    page = open_page(graph)
    assert [name for name, row in heat_colours(page).items() if "×100" in row] == ["body.layers.3"]
    assert "body.layers.3, at step 654,322" in page.inner_text("#heat p")
    assert page.inner_text("#curves h3") == "body.layers.3"
    point_at(page, "body.layers.3", 654_322)
    value = dict(graph._data.run.curves["gradient_rms"]["body.layers.3"])[654_322]
    expected = f"body.layers.3 at step 654,322\nGradient RMS {value:.3g} ("
    assert page.inner_text("#readout").startswith(expected)
    page.locator("#timeline .pin.warning").click()
    assert page.inner_text("#findings .current .when") == "update 654321 (step 654322)"
    assert page.inner_text("#card h3") == "body.layers.3"
    assert "At update 654321 (step 654322): The message on spike." in page.inner_text("#card")
    assert values(page)[0] == f"{value:.3g} at 654,322"


def test_a_slow_divergence_shows_which_layer_went_first(open_page):
    page = open_page(divergence(), width=900, height=600)
    colours = heat_colours(page)
    first = colours.pop("body.layers.1")
    assert first["×10"] < min(row["×3"] for row in colours.values())
    assert {row["NaN, inf"] for row in colours.values()} == {first["NaN, inf"]}
    assert page.inner_text("#curves h3") == "body.layers.1"
    assert [page.locator(f".pin.{each}").count() for each in ("warning", "info")] == [1, 1]
    assert page.locator("#timeline .nan").count() > 0
    page.locator("#findings button", has_text="The message on NaN").click()  # it has no layer
    focused = page.evaluate("document.activeElement.getAttribute('aria-label')")
    assert focused == "Warning: NaN at update 900 (step 901)"
    point_at(page, "head", 400)
    page.mouse.down()
    point_at(page, "head", 620)
    page.mouse.up()
    page.reload()
    assert set(heat_colours(page)["head"]) == {"usual"}
    page.click("#whole")
    assert "NaN, inf" in heat_colours(page)["head"]


def test_what_rose_first_in_another_curve_is_named(open_page):
    def factor(curve, layer, step):
        return 50 if (curve, layer) == ("update_ratio", "head") and step >= 99 else 1

    assert "Update ratio rises: head, at step 100." in open_page(run_of(100, factor)).inner_text(
        "#heat p"
    )


def test_a_curve_without_points_is_not_offered(open_page):
    page = open_page(run_of(20, lambda curve, *_: None if curve == "gradient_rms" else 1))
    assert page.locator("#measure button").all_inner_texts() == ["Update ratio", "Weight RMS"]
    assert page.inner_text("#measure [aria-pressed=true]") == "Update ratio"


def test_a_link_to_a_box_scrolls_past_the_run(open_page):
    page = open_page(spike(), height=600)
    address = f"{page.url}#body.layers.3.down"
    page.goto("about:blank")
    page.goto(address)
    assert is_in_sight(page.locator("#canvas .chosen"))


def test_a_card_keeps_what_its_box_causes_apart_from_what_affects_it(open_page):
    graph = models.step(model(fault=True), rows(8))
    other = warning("stale gradient", "", 9, affected=("body.layers.4.down.weight",))
    page = open_page(run_of(50, findings=[other], graph=graph))
    page.click("#findings button:has-text('detach')")
    assert page.locator("#card p small").all_inner_texts() == ["Caused here"]
    assert other.message not in page.inner_text("#card")
    page.locator("#trail button", has_text="layers").click()
    assert page.locator("#card p small").all_inner_texts() == ["Caused inside", "Affects it"]
    assert other.message in page.inner_text("#card p:not(.blame)")


def test_zeros_and_gaps_show_as_such(open_page):
    def factor(curve, layer, step):
        late = {"body.layers.0": 0, "body.layers.1": None, "head": math.inf, "body.layers.2": 1e-4}
        return late.get(layer, 1) if step > 80 else 1

    page = open_page(run_of(100, factor))
    unusual = {name: set(row) - {"usual"} for name, row in heat_colours(page).items()}
    assert [unusual[name] for name in LAYERS] == [
        {"0"}, {"no point"}, {"÷1000"}, set(), set(), set(), {"NaN, inf"},
    ]  # fmt: skip
    page.mouse.click(*point_at(page, "body.layers.0", 95))
    assert values(page) == ["0 at 100"] * 3


@pytest.mark.parametrize(
    "losses",
    [[], [0], [-3, -3, -3], [-5, 0, 2, 1e9], [math.nan] * 3, [1e-30, 1, math.inf, 1e30], [0, 1e-9]],
)
def test_any_loss_stays_inside_its_plot(open_page, losses):
    graph = run_of(1, layers=())
    graph._data.run.loss = [LossPoint(n, each, each) for n, each in enumerate(losses)]
    page = open_page(graph)
    assert "no curves" in page.inner_text("#heat")
    assert page.locator("#timeline .nan").count() == sum(not math.isfinite(x) for x in losses)
    lines = page.locator("#timeline path").evaluate_all(
        "all => all.map(x => x.getBBox()).map(({ y, height }) => [y, y + height])"
    )
    assert bool(lines) == any(map(math.isfinite, losses))
    assert all(31 < top <= bottom < 93 for top, bottom in lines)


def test_a_layer_is_chosen_anywhere_and_by_the_keyboard(open_page):
    page = open_page(spike(), width=420)
    assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")
    page.focus("#heat")
    for key in ("ArrowDown", "ArrowDown", "End", "Enter"):
        page.keyboard.press(key)
    assert page.inner_text("#readout").startswith("body.layers.1 at step 300")
    assert page.inner_text("#curves h3") == page.inner_text("#card h3") == "body.layers.1"
    page.keyboard.press("+")
    assert page.is_visible("#whole")
    part(page, "4").click()
    assert page.inner_text("#curves h3") == "body.layers.4"
    page.keyboard.type("/layers.5.up\n")
    assert page.inner_text("#curves h3") == "body.layers.5"
    assert page.inner_text("#curves p") == "The nearest layer with curves around body.layers.5.up"
    page.locator("td button", has_text="head").click()
    assert page.inner_text("#curves h3") == "head"
    assert is_in_sight(part(page, "head"))


def test_a_parent_has_a_row_only_if_its_children_leave_something_out_or_it_is_named():
    def shown(graph, top=""):
        layers = timeline(graph._data, graph._data.run, top)["layers"]
        return [each["name"] for each in layers if each["isRow"]]

    layers = ["body", "body.layers", *reversed(LAYERS), "body.layers.2.up"]
    expected = ["head", *LAYERS[:3], "body.layers.2.up", *LAYERS[3:6]]
    assert shown(run_of(5, layers=layers)) == expected
    assert "body" in shown(run_of(5, findings=[warning("spike", "body", 3)], layers=layers))
    layers.append("body.layers.2.down")
    assert shown(run_of(5, layers=layers), "body.layers.2") == layers[-2:]
    late = run_of(5, lambda _, layer, n: None if "down" in layer and n < 3 else 1, layers=layers)
    assert "body.layers.2" in shown(late)


def test_a_warning_marks_its_layer_and_all_that_holds_it(open_page):
    affected = ("body.layers.4.up.weight",)
    graph = run_of(50, findings=[warning("stale gradient", "", 9, affected=affected)])
    page = open_page(graph, depth=1)
    assert "warning inside: stale gradient" in part(page, "body").text_content()
    assert page.locator("#canvas .part.marked").count() == 1
    marks = dict(zip(column(page, "Module"), column(page, "Warnings")))
    assert {name: text for name, text in marks.items() if text} == {
        **dict.fromkeys(
            ["(model)", "body", "body.layers", "body.layers.4"], "stale gradient inside"
        ),
        "body.layers.4.up": "stale gradient",
    }
    for link in ("#findings button:not(.when)", ".chip"):
        page.locator(link).first.click()
        assert (trail(page)[-1], page.inner_text("#card h3")) == ("4", "body.layers.4.up")
        assert "warning: stale gradient" in page.text_content("#canvas .marked.chosen")
        page.go_back()
    picture = Picture(graph)
    assert "warning inside: stale gradient" in picture.details("layers.4")
    assert picture.caption == (
        "At update 9 (step 10): The message on stale gradient. The picture is of update 0 (step 1)."
    )


def test_a_lone_weight_is_a_layer_and_its_name_stays_text(open_page):
    name = "<b>pos"
    shift = {name: nn.Parameter(torch.ones(4))}
    lone = net(lambda self, x: self.body(x + getattr(self, name)), body=stack([block()]), **shift)
    findings = [warning("no update", name, 20, affected=(name,))]
    graph = run_of(50, findings=findings, graph=trace(lone, (rows(),)), layers=["body", name])
    page = open_page(graph)
    assert list(heat_colours(page)) == [name, "body"]
    page.mouse.click(*point_at(page, name, 30))
    assert page.inner_text("#curves h3") == page.inner_text("#card h3") == name
    assert "warning: no update" in page.text_content("#canvas .marked.chosen")


def test_the_spike_of_a_real_run_is_on_each_of_its_pages(open_page, tmp_path):
    body = """
    model = mlp(); optimizer = torch.optim.SGD(model.parameters(), 1e-4)
    for n in range(60):
        step(F.cross_entropy(model(X * (300 if n == 40 else 1)), Y), optimizer)
    """
    write(tmp_path, body)
    run = forked(tmp_path, "run", "train.py")
    assert run.status == 0, run.err
    for graph, options in ((load(tmp_path), {}), (run.graph("update_9"), {"module": "0"})):
        page = open_page(graph, **options)
        assert page.locator("#findings .warning .when").all_inner_texts() == ["update 40"]
        assert page.locator(".pin.warning").count() == 1
        assert page.inner_text("#drawn") == f"Drawn: update {graph._data.update}"
        assert page.inner_text("#heat p").strip().endswith("at step 40.")
        assert "The run ended after update 59." in page.inner_text("#story")
