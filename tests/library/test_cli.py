"""`show` and `export`, from the event file alone."""

import collections
import itertools
import re
import subprocess
import sys
import time
from pathlib import Path
from xml.etree import ElementTree

import pytest
from tensorboardX import SummaryWriter
from torch import nn

from fairseq_graphlog import add_graph, load, trace
from fairseq_graphlog._capture import op_writer
from fairseq_graphlog._cli import main
from fairseq_graphlog._reports.events import stored
from tests.support import model_cases
from tests.support.events import summaries
from tests.support.models import net, rows, step
from tests.support.pictures import needs_graphviz, page_data
from tests.support.runs import CHECKOUT

AWKWARD = [
    "a|b",
    "<i>&amp;",
    "*x*",
    "_x_",
    "`x`",
    "[x](y)",
    "back\\Nslash\\",
    'q"uote',
    "层",
    "a\nb",
]
FORMATS = Path(__file__).parents[1] / "formats"


def block():
    return net(lambda self, x: x + self.down(self.up(x).relu()), "up", "down")


def tower():
    def forward(self, x):
        for layer in self.layers:
            x = layer(x)
        return self.head(x)

    model = net(forward, "head", layers=nn.ModuleList(block() for _ in range(6)))
    model.head.weight = model.layers[0].up.weight
    return model


def write(folder, model, **options):
    with SummaryWriter(str(folder), filename_suffix=str(options)) as writer:
        return add_graph(writer, model, rows(), **options)


@pytest.fixture
def logdir(tmp_path):
    folder = tmp_path / "my runs é"
    write(folder / "train", tower())
    return folder


@pytest.fixture
def run(capsys):
    def run(*args):
        assert main([str(each) for each in args]) == 0
        return capsys.readouterr().out

    return run


def table(text):
    lines = [line for line in text.split("\n\n")[0].splitlines()[1:] if not line.startswith("---")]
    cells = [re.split(r"\s{2,}", line) for line in lines]
    numbers = [[c for c in row if re.fullmatch(r"[\d,.]+%?", c)][-3:] for row in cells]
    return {row[0]: [float(re.sub("[,%]", "", n)) for n in ns] for row, ns in zip(cells, numbers)}


def svg_texts(svg):
    return [
        "".join(each.itertext()).strip()
        for each in ElementTree.fromstring(svg).iter()
        if each.tag.endswith("text")
    ]


def test_show_prints_the_summary_and_its_columns_add_up(tmp_path, run):
    model = tower()
    graph = write(tmp_path, model)
    text = run("show", tmp_path)
    assert text == graph.summary() + "\n"
    rows_ = table(text)
    assert list(rows_) == ["(model)", *[name for name, _ in model.named_modules()][1:], "Total"]
    assert rows_["Total"] == [sum(p.numel() for p in model.parameters()), 13 * 2 * 3 * 16, 100]
    assert [a + b for a, b in zip(rows_["layers"], rows_["head"])] == pytest.approx(
        rows_["Total"], abs=0.11
    )
    assert re.search(r"layers\.0\.up +Linear +\[3, 4\]", text)
    assert list(table(run("show", tmp_path, "--depth", "1"))) == [
        "(model)",
        "head",
        "layers",
        "Total",
    ]


def test_the_recorders_own_time_is_left_out(monkeypatch):
    original = op_writer.describe_arguments

    def slow(op, *args):
        time.sleep(0.5 * (op.name == "relu"))
        return original(op, *args)

    monkeypatch.setattr(op_writer, "describe_arguments", slow)
    (node,) = [each for each in trace(nn.ReLU(), rows())._data.nodes if each.op == "relu"]
    assert 0 < node.metrics["forward_ms"] < 500
    assert node.metrics["output_bytes"] == 3 * 4 * 4


def test_show_needs_neither_torch_nor_fairseq(logdir):
    script = "import runpy, sys; sys.modules.update(torch=None, fairseq=None);"
    script += "runpy.run_module('fairseq_graphlog', run_name='__main__')"
    done = subprocess.run(
        [sys.executable, "-c", script, "show", logdir], cwd=CHECKOUT, capture_output=True, text=True
    )
    assert (done.returncode, done.stderr) == (0, "")
    assert "layers.5.down" in done.stdout


def test_the_newest_graph_is_taken_unless_a_step_or_tag_is_named(tmp_path, run):
    write(tmp_path, nn.Tanh(), step=9)
    write(tmp_path, nn.ReLU(), tag="critic", step=2)
    write(tmp_path, nn.Sigmoid(), step=5)
    assert "Sigmoid" in run("show", tmp_path)
    assert "Tanh" in run("show", tmp_path, "--step", "9")
    assert "ReLU" in run("show", tmp_path, "--tag", "critic")


def test_a_file_cut_short_gives_the_graphs_that_are_whole(tmp_path, capsys):
    with SummaryWriter(str(tmp_path)) as writer:
        add_graph(writer, nn.Tanh(), rows())
        add_graph(writer, nn.Sigmoid(), rows(), step=1)
    (file,) = tmp_path.iterdir()
    data, seen = file.read_bytes(), []
    for length in range(0, len(data), 37):
        file.write_bytes(data[:length])
        status = main(["show", str(tmp_path)])
        seen.append(
            re.search("Tanh|Sigmoid", capsys.readouterr().out)[0] if status == 0 else "none"
        )
    assert [name for name, _ in itertools.groupby(seen)] == ["none", "Tanh", "Sigmoid"]


@needs_graphviz
@pytest.mark.parametrize(
    ("extension", "start"),
    [
        ("html", b"<!doctype"),
        ("svg", b"<?xml"),
        ("PNG", b"\x89PNG"),
        ("pdf", b"%PDF"),
        ("dot", b"digraph"),
    ],
)
def test_export_writes_each_format(logdir, run, extension, start):
    run("export", logdir, "-o", logdir / f"modèle 1.{extension}")
    assert (logdir / f"modèle 1.{extension}").read_bytes().startswith(start)


@needs_graphviz
def test_equal_layers_are_stacked_and_depth_and_module_choose_the_view(logdir, run):
    def texts(*options):
        run("export", logdir, "-o", logdir / "model.svg", *options)
        return svg_texts((logdir / "model.svg").read_bytes())

    assert "× 6" in texts("--depth", "1")
    assert "relu" not in texts("--depth", "1")
    assert texts("--depth", "2").count("relu") == 1
    one = texts("--module", "layers.3")
    assert {"layers.3", "up", "relu", "down", "add", "output of add"} <= set(one)
    assert "head" not in one


def test_layers_that_differ_are_not_stacked(tmp_path, run):
    layers = [nn.Sequential(nn.Linear(4, 4), act()) for act in (nn.ReLU, nn.ReLU, nn.Tanh)]
    write(tmp_path, nn.Sequential(*layers))
    run("export", tmp_path, "-o", tmp_path / "model.dot", "--depth", "1")
    assert re.findall(r"× \d", (tmp_path / "model.dot").read_text("utf-8")) == ["× 2"]


@needs_graphviz
def test_a_graph_shows_itself_in_a_notebook_with_its_faults():
    graph = step(net(lambda self, x: self.b(self.a(x).detach()), "a", "b", "spare"), rows())
    assert {"no gradient", "not run", "loss"} <= set(svg_texts(graph._repr_svg_()))


@needs_graphviz
@pytest.mark.parametrize("name", [n for n in vars(model_cases) if n.startswith("case_")])
def test_every_case_can_be_pictured(name, tmp_path):
    case = getattr(model_cases, name)()
    graph = trace(case["model"], case["args"], case["kwargs"])
    assert svg_texts(graph._repr_svg_())
    graph.save(tmp_path / "model.html")
    assert all(page_data(tmp_path / "model.html")["layouts"])


def awkward_model():
    return nn.Sequential(collections.OrderedDict((name, nn.Linear(4, 4)) for name in AWKWARD))


@needs_graphviz
def test_module_names_stay_text_in_a_picture():
    texts = svg_texts(trace(awkward_model(), rows())._repr_svg_())
    assert {name.replace("\n", "\\n") for name in AWKWARD} <= set(texts)


def test_module_names_stay_text_in_the_text_tab(tmp_path):
    plugin_util = pytest.importorskip("tensorboard.plugin_util")
    write(tmp_path, awkward_model())
    page = plugin_util.markdown_to_safe_html(summaries(tmp_path, "text")["graph"].decode())
    *_, table = ElementTree.fromstring(f"<p>{page}</p>").iter("code")
    assert [line.split("  ")[0] for line in table.text.splitlines()][3:-1] == [
        name.replace("\n", "\\n") for name in AWKWARD
    ]


def test_each_mistake_gets_one_line_and_leaves_the_output_alone(
    logdir, tmp_path, capsys, monkeypatch
):
    output = tmp_path / "model.svg"
    output.write_text("the old picture")

    def error(*args):
        assert main([str(each) for each in args]) == 1
        printed = capsys.readouterr()
        (line,) = printed.err.splitlines()
        assert (printed.out, output.read_text()) == ("", "the old picture")
        return line

    assert "no such folder" in error("show", tmp_path / "missing")
    with SummaryWriter(str(tmp_path / "scalars")) as writer:
        writer.add_scalar("loss", 1)
    assert "no graph written by" in error("show", tmp_path / "scalars")
    assert "no graph with step 7" in error("show", logdir, "--step", "7")
    assert "it has step 0" in error("show", logdir, "--tag", "other")
    assert "unknown extension '.jpg'" in error("export", logdir, "-o", tmp_path / "model.jpg")
    assert "layers has layers.0, layers.1" in error(
        "export", logdir, "-o", output, "--module", "layers.9"
    )
    assert "No such file or directory" in error("export", logdir, "-o", tmp_path / "missing/a.dot")
    monkeypatch.setenv("PATH", str(tmp_path))
    assert "Graphviz is not installed" in error("export", logdir, "-o", output)
    write(logdir / "valid", nn.ReLU())
    assert error("show", logdir).endswith(f"{logdir / 'train'}, {logdir / 'valid'}")
    monkeypatch.setattr(stored, "FORMAT_VERSION", 0)
    assert "upgrade fairseq_graphlog" in error("show", logdir / "train")


@pytest.mark.parametrize("version", range(1, stored.FORMAT_VERSION + 1))
def test_every_released_format_opens_whole(version, run, tmp_path):
    folder = FORMATS / f"v{version}"
    texts = (folder / "summary.txt").read_text("utf-8"), run("show", folder)
    # The marks of warnings came later, and make the table wider.
    then, now = (re.sub(r"-{9,}|  warning: .*", "", each).splitlines() for each in texts)
    assert [line for line in now if line in then] == then
    assert run("show", folder, "--tag", "update_0") == run("show", folder)
    run("export", folder, "-o", tmp_path / "model.dot")
    assert "no gradient" in (tmp_path / "model.dot").read_text("utf-8")


def test_a_tilde_is_the_home_folder_in_each_path(logdir, run, tmp_path, monkeypatch):
    cwd = tmp_path / "elsewhere"
    cwd.mkdir()
    monkeypatch.chdir(cwd)
    monkeypatch.setenv("HOME", str(logdir))
    assert run("show", "~/train") == run("show", logdir)
    assert run("diff", "~/train", "~").startswith("No change")
    run("export", "~/train", "--output=~/exported.csv")
    load(Path("~/train")).save("~/saved.csv")
    assert (logdir / "saved.csv").read_text() == (logdir / "exported.csv").read_text()
    assert list(cwd.iterdir()) == []


def test_a_folder_that_is_called_tilde_can_still_be_named(logdir, run, tmp_path, monkeypatch):
    expected = run("show", logdir)
    logdir.rename(tmp_path / "~")  # as fairseq makes of --tensorboard-logdir=~
    monkeypatch.chdir(tmp_path)
    assert run("show", "./~") == load("./~").summary() + "\n" == expected
