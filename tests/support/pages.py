"""Opens a graph's page in a real Chromium, and fails on any console error or request."""

import pytest

from tests.support.browser import _QUIET, find_chromium


@pytest.fixture(scope="module")
def chromium():
    api = pytest.importorskip("playwright.sync_api")
    if not find_chromium():
        pytest.skip("Chromium is not installed")
    with api.sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=find_chromium(), args=_QUIET)
        yield browser
        browser.close()


@pytest.fixture
def open_page(chromium, tmp_path):
    context, faults = chromium.new_context(offline=True), []

    def open_page(graph, width=1300, height=800, **options):
        path = tmp_path / f"model{len(context.pages)}.html"
        graph.save(path, **options)
        page = context.new_page()
        page.set_viewport_size({"width": width, "height": height})
        page.on("pageerror", faults.append)
        page.on("console", lambda message: faults.append(message.text))
        page.on(
            "request",
            lambda each: each.url.partition("#")[0] == path.as_uri() or faults.append(each.url),
        )
        page.goto(path.as_uri())
        return page

    yield open_page
    context.close()
    assert faults == []


def part(page, title):
    return page.locator(f'#canvas [aria-label="{title}"], #canvas [aria-label^="{title},"]').first


def trail(page):
    return page.locator("#trail button").all_inner_texts()


def column(page, title):
    number = page.locator("th").all_inner_texts().index(title) + 1
    return page.locator(f"tbody td:nth-child({number})").all_inner_texts()


def titles(page):
    return page.locator("#canvas .part > text:first-of-type").all_text_contents()


def card(page):
    names, texts = (page.locator(f"#card {tag}").all_inner_texts() for tag in ("dt", "dd"))
    return dict(zip(names, texts))


def is_in_sight(element):
    """Tell whether all of it lies within the drawing's window, and that within the browser's."""
    return element.evaluate("""element => {
        const box = element.getBoundingClientRect(), frame = canvas.getBoundingClientRect();
        return box.left >= frame.left && box.right <= frame.right && box.top >= frame.top
            && box.top >= 0 && box.bottom <= Math.min(frame.bottom, innerHeight);
    }""")


def zoom(page):
    return int(page.inner_text("#scale").rstrip("%"))


def heat_colours(page):
    """Return the colours in each row of the heat map, by the legend's words, with their first x."""
    return page.evaluate("""() => {
        const sheet = document.querySelector("#heat canvas"), { axis, rowHeight } = panel;
        const copy = new OffscreenCanvas(sheet.width, sheet.height);
        const pen = copy.getContext("2d", { willReadFrequently: true });
        pen.drawImage(sheet, 0, 0);
        const words = new Map([...document.querySelectorAll("#shades i")].map(
            (each) => [each.style.backgroundColor, each.parentNode.textContent]));
        return Object.fromEntries(heatRows.map(({ name }, row) => {
            const { data } = pen.getImageData(0, row * rowHeight + 1, sheet.width, 1);
            const found = {};
            for (let x = axis.left; x < axis.right; x++) {
                const colour = `rgb(${data.slice(4 * x, 4 * x + 3).join(", ")})`;
                found[words.get(colour) ?? "no point"] ??= x;
            }
            return [name, found];
        }));
    }""")


def point_at(page, layer, step):
    """Move the pointer to a cell of the heat map, and return where that is."""
    spot = page.evaluate(
        """([layer, step]) => {
            const { x, y } = byId("heat").getBoundingClientRect();
            const row = heatRows.findIndex(({ name }) => name === layer);
            return [x + panel.axis.x(step) + 1, y + (row + 0.5) * panel.rowHeight];
        }""",
        [layer, step],
    )
    page.mouse.move(*spot)
    return spot
