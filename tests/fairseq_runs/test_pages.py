"""Every view of the pages of real fairseq models, in a browser."""

import pytest

from fairseq_graphlog import load
from tests.support import zoo
from tests.support.pages import zoom
from tests.support.pictures import needs_graphviz

pytestmark = [needs_graphviz, pytest.mark.sweep]

# Returns what is wrong in any view: a box whose numbers are not its row's, a bare input or output.
_FAULTS = """() => {
    const rows = new Map([...data.rows, ...data.foldedRows].map(
        (row) => [row.members.length ? `${row.label} × ${row.members.length}` : row.label, row]));
    const faults = [];
    let compared = 0;
    for (const view of data.views) for (const level of view.figures.keys()) {
        show({ ...state, view, detail: `${level + 1}`, colour: "memory" });
        const least = view === firstView ? LEGIBLE : READABLE;
        if (zoom < least) faults.push(`${view.address} opens at ${zoom}`);
        for (const part of shown.figure.parts) {
            const facts = new Map(part.card), row = rows.get(part.heading ?? part.module);
            const isStub = view.parent >= 0 && ["input", "output"].includes(part.kind);
            if (isStub && !facts.has("Shape")) faults.push(`${view.address}: ${part.id}`);
            if (!part.module || !row || facts.get("Covers")?.includes("unlike the table")) continue;
            compared += 1;
            const parameters = +(facts.get("Parameters") ?? "").replaceAll(",", "");
            if (parameters !== row.parameters) faults.push(`${row.label}: parameters`);
            for (const name of ["flops", "kept_bytes", "output_rms", "gradient_rms"]) {
                if (part.numbers[name] !== row.numbers[name]) faults.push(`${row.label}: ${name}`);
            }
        }
    }
    return compared > 10 ? faults : ["too few boxes have a row"];
}"""


@pytest.mark.parametrize("name", ["transformer", "lstm", "tacotron2", "wav2vec2"])
def test_each_view_is_readable_and_agrees_with_the_table(fairseq, stack, name, open_page):
    if not zoo.trains_on(name, stack):
        pytest.skip("stock fairseq can't train it on this stack")
    page = open_page(load(fairseq.logged(name).logdir / "train"), width=1920, height=1080)
    assert zoom(page) >= 75
    assert not page.is_visible("#map")  # the first view is whole
    assert page.locator("#sheet").evaluate("x => x.scrollWidth <= x.clientWidth")
    assert page.evaluate(_FAULTS) == []
    page.set_viewport_size({"width": 1280, "height": 720})
    page.reload()
    assert not page.is_visible("#map")
