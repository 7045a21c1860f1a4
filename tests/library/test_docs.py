"""The docs' examples run, and say what really happens."""

import re
import runpy
import shlex

import pytest
import torch

from fairseq_graphlog import load
from tests.support import docs
from tests.support.events import run_graphs, summaries
from tests.support.runs import CHECKOUT
from tests.support.scripts import forked, python

PAGES = [*CHECKOUT.glob("*.md"), *CHECKOUT.glob("docs/**/*.md")]
TRACER_ERRORS = re.findall("(?m)^- (.*)", docs.section("docs/reference/api.md", "If torch's"))


@pytest.fixture(autouse=True)
def _in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def run(code):
    exec(compile(code, "example.py", "exec"), {})


def run_example(name):
    return runpy.run_path(str(CHECKOUT / "examples" / name), run_name="__main__")


def test_the_tutorial_from_the_broken_script_to_its_fix(tmp_path):
    text, script = docs.page("docs/tutorial.md"), tmp_path / "train.py"
    commands = re.findall("(?m)^fairseq-graphlog (.*)", text)
    run_broken, export, run_fixed, check = map(shlex.split, commands)
    warnings, report, last_line = docs.blocks(text, "text")
    *first_fixes, last_fix = docs.blocks(text, "diff")

    def last_loss(result):
        return float(result.out.split()[-1])

    script.write_text(docs.page("examples/train.py"))
    broken = forked(tmp_path, *run_broken)
    assert "".join(f"graphlog WARNING: {each}\n" for each in broken.warnings) == warnings
    assert forked(tmp_path, *export).status == 0

    script.write_text(docs.patched(script.read_text(), *first_fixes))
    fixed = forked(tmp_path, *run_fixed)
    assert (fixed.status, fixed.warnings, load("runs/fixed").findings) == (0, [], ())
    assert last_loss(fixed) < 0.1
    leaking = forked(tmp_path, *check)
    size = re.compile(r"changed by [\d.]+%")  # it depends on torch's version
    assert (leaking.status, size.sub("", leaking.out)) == (1, size.sub("", report))

    script.write_text(docs.patched(script.read_text(), last_fix))
    clean = forked(tmp_path, *check)
    assert clean.status == 0
    assert clean.out.endswith(last_line)
    assert last_loss(forked(tmp_path)) == pytest.approx(0.8, abs=0.07)


def test_the_findings_page_shows_the_real_messages(tmp_path):
    name = "docs/reference/findings.md"
    text = docs.page(name).replace(docs.section(name, "`not synchronized`"), "")  # takes two ranks
    # In a new process, since `watch` would wait for the optimizers that other tests have left.
    printed = python(tmp_path, CHECKOUT / "examples/findings.py").out
    printed = printed.replace("addmm: ", "")  # newer torch names the kernel
    assert printed == "".join(docs.blocks(text, "text"))


def test_the_models_that_the_tracer_refuses_are_drawn():
    models = run_example("tracer_errors.py")["Base"].__subclasses__()
    assert [each.error for each in models] == TRACER_ERRORS
    graphs = summaries("runs", "graph_run_metadata")
    assert [each for each in models if b"layer/linear" not in graphs[each.__name__]] == []


@pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="this torch has no tracer")
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("error", TRACER_ERRORS, ids=[each[:30] for each in TRACER_ERRORS])
def test_the_tracer_gives_that_error(error):
    exec(docs.page("examples/tracer_errors.py"), names := {"__name__": "example"})
    (model,) = [each for each in names["Base"].__subclasses__() if each.error == error]
    with pytest.raises(Exception, match=re.escape(error)):
        torch.jit.trace(model(), model.args)


def test_the_readme_example():
    run(*docs.blocks(docs.page("README.md")))
    assert len(run_graphs("runs")) == 1


def test_the_api_example():
    run(*docs.blocks(docs.page("docs/reference/api.md")))
    assert list(summaries("runs", "graph_run_metadata")) == ["training"]


@pytest.mark.parametrize("command", ["run", "check", "show", "export", "diff", "draw"])
def test_the_reference_has_each_option_of_a_command(command, tmp_path):
    options = set(re.findall(r"(?m)^  (--?[a-z-]+)", forked(tmp_path, command, "--help").out))
    page = docs.page("docs/reference/commands.md")
    (usage,) = re.findall(f"(?m)^fairseq-graphlog {command} .*", page)
    assert set(re.findall(r"--?[a-z-]+", usage.partition(" ")[2])) == options - {"-h"}


def test_links_lead_somewhere():
    for file in PAGES:
        links = re.findall(r'(?:\]\(|src=")(?!http)([^)#"]*)#?([^)"]*)', file.read_text("utf-8"))
        for target, anchor in links:
            path = file.parent / target if target else file
            assert path.exists(), f"{file.name}: {target}"
            if anchor:
                page = path.read_text("utf-8").lower()
                headings = re.sub(r"[^\w\n# -]", "", page).replace(" ", "-")  # as GitHub does
                assert f"#-{anchor}\n" in headings, f"{file.name}: {anchor}"
