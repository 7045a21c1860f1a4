"""The docs' examples run, and say what really happens."""

import importlib.util
import re

import pytest
import torch

from tests.support import docs
from tests.support.callbacks import tags, warnings_of
from tests.support.events import run_graphs, summaries
from tests.support.runs import CHECKOUT

_INTRODUCTION, *ERRORS = docs.page("docs/errors.md").split("\n## ")
SPIKE = docs.section("docs/findings.md", "`spike`")
ON_TWO_RANKS = docs.section("docs/findings.md", "`not synchronized`")
each_error = pytest.mark.parametrize("section", ERRORS, ids=[each[:30] for each in ERRORS])


@pytest.fixture(autouse=True)
def _in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def run(code, **names):
    exec(compile(code, "example.py", "exec"), names)
    return names


@each_error
def test_the_lines_under_a_tracer_error_work(section):
    names = run("".join(docs.blocks(_INTRODUCTION + section)))
    names["writer"].close()
    (graph,) = summaries("runs", "graph_run_metadata").values()
    assert b"layer/linear" in graph


@pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="this torch has no tracer")
@pytest.mark.filterwarnings("ignore")
@each_error
def test_the_tracer_gives_that_error(section):
    calls = []
    code = re.sub("from fairseq_graphlog .*", "", "".join(docs.blocks(_INTRODUCTION + section)))
    run(code, add_graph=lambda writer, *call, tag: calls.append(call))["writer"].close()
    ((model, args),) = calls
    with pytest.raises(Exception, match=re.escape(section.splitlines()[0])):
        torch.jit.trace(model, args)


def test_the_readme_example():
    (example,) = docs.blocks(docs.section("README.md", "Draw any model"))
    run(example)
    assert len(run_graphs("runs")) == 1


def test_the_library_example():
    run(docs.blocks(docs.page("docs/library.md"))[0])
    assert len(run_graphs("runs")) == 1
    assert list(summaries("runs", "graph_run_metadata")) == ["training"]


def test_the_findings_page_shows_the_real_messages(capsys):
    text = docs.page("docs/findings.md").replace(SPIKE, "").replace(ON_TWO_RANKS, "")
    first, *rest = docs.blocks(text)
    run(f"{first}\n\n{''.join(rest)}")
    printed = capsys.readouterr().out.replace("addmm: ", "")  # newer torch names the kernel
    assert printed == "".join(docs.blocks(text, "text"))


def test_the_spike_on_the_findings_page(caplog):
    pytest.importorskip("lightning")
    run(*docs.blocks(SPIKE), __name__="example")
    assert [f"warning: {each}\n" for each in warnings_of(caplog)] == docs.blocks(SPIKE, "text")
    assert "spike_20" in tags("logs")


def test_the_page_on_bugs_beside_the_step_shows_the_real_messages(capsys):
    text = docs.page("docs/beside.md").partition("## Ranks")[0]
    if not importlib.util.find_spec("transformers"):
        text = text.partition("## Labels")[0]
    first, *rest = docs.blocks(text)
    run(f"{first}{''.join(rest)}", __name__="example")
    warnings = re.findall("graphlog WARNING: (.*\n)", capsys.readouterr().err)
    assert warnings == docs.blocks(text, "text")


def test_links_lead_somewhere():
    for file in [CHECKOUT / "README.md", *CHECKOUT.glob("docs/*.md")]:
        for target, anchor in re.findall(
            r"\]\((?!http)([^)#]+)#?([^)]*)\)", file.read_text("utf-8")
        ):
            assert (file.parent / target).exists(), f"{file.name}: {target}"
            if anchor:
                page = (file.parent / target).read_text("utf-8").lower()
                headings = re.sub(r"[^\w\n# -]", "", page).replace(" ", "-")  # as GitHub does
                assert f"#-{anchor}\n" in headings, f"{file.name}: {anchor}"
