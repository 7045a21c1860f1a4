"""`Graph.diff` and `fairseq-graphlog diff`: each change is one line, and nothing else is."""

import dataclasses
import itertools
import math
import random
import subprocess
import sys

import pytest
import torch
from tensorboardX import SummaryWriter
from torch import nn
from torch.nn import functional

from fairseq_graphlog import load, record
from fairseq_graphlog._cli import main
from fairseq_graphlog._data.findings import Finding
from tests.formats import wrapped
from tests.support import docs
from tests.support.runs import CHECKOUT

PAD = 0


class Attention(nn.Module):
    def __init__(self, heads):
        super().__init__()
        self.heads, self.qkv = heads, nn.Linear(16, 48)

    def forward(self, x, padding):
        rows, length, width = x.shape
        q, k, v = (
            each.view(rows, length, self.heads, width // self.heads).transpose(1, 2)
            for each in self.qkv(x).chunk(3, -1)
        )
        scores = q @ k.transpose(-1, -2)
        if padding.any():
            scores = scores.masked_fill(padding[:, None, None], -1e4)
        return (scores.softmax(-1) @ v).transpose(1, 2).reshape(rows, length, width)


class Layer(nn.Module):
    def __init__(self, how):
        super().__init__()
        self.how = how
        self.attention, self.norm = Attention(how.heads), how.norm(16)
        self.up, self.down = nn.Linear(16, how.inner, how.bias), nn.Linear(how.inner, 16)
        self.dropout = nn.Dropout(how.dropout)

    def forward(self, x, padding):
        how = self.how
        if how.norm_first:
            x = self.join(x, self.attention(self.norm(x), padding))
        else:
            x = self.norm(self.join(x, self.attention(x, padding)))
        h = self.down(how.activation(self.up(x)))
        return self.join(x, h) if how.residual else h

    def join(self, x, h):
        return x + self.dropout(h)


@dataclasses.dataclass
class How:
    layers: int = 3
    heads: int = 2
    inner: int = 32
    bias: bool = True
    dropout: float = 0.1
    norm: type = nn.LayerNorm
    norm_first: bool = False
    residual: bool = True
    activation: object = functional.relu
    tied: bool = False
    frozen: bool = False
    detach: bool = False
    recurrent: bool = True
    smoothing: bool = False
    layerdrop: float = 0.0


class Model(nn.Module):
    def __init__(self, how):
        super().__init__()
        self.how = how
        self.embed = nn.Embedding(20, 16)
        self.layers = nn.ModuleList(Layer(how) for _ in range(how.layers))
        self.cell, self.head = nn.GRUCell(16, 16), nn.Linear(16, 20, bias=False)
        if how.tied:
            self.head.weight = self.embed.weight
        self.layers.requires_grad_(not how.frozen)

    def forward(self, tokens):
        x = self.embed(tokens) / math.sqrt(tokens.shape[1])
        if self.how.detach:
            x = x.detach()
        if tokens.shape[1] % 2:
            x = functional.pad(x, (0, 0, 0, 1))[:, :-1]
        for layer in self.layers:
            if random.random() >= self.how.layerdrop:
                x = layer(x, tokens == PAD)
        state, states = x.new_zeros(len(x), 16), []
        for step in x.unbind(1):
            state = (self.cell(step, state) if self.how.recurrent else step).tanh()
            states.append(state)
        return self.head(torch.stack(states, 1))


def step_of(model, shape=(4, 6), padded=True):
    tokens = torch.randint(1, 20, shape)
    if padded:
        tokens[0, -1] = PAD
    with record(model) as recording:
        scores = model(tokens).flatten(0, 1)
        how = {"reduction": "sum", "label_smoothing": 0.1 if model.how.smoothing else 0.0}
        (functional.cross_entropy(scores, tokens.flatten(), **how) / len(scores)).backward()
    return recording.graph


def graph_of(seed=0, shape=(4, 6), padded=True, **how):
    torch.manual_seed(seed)
    random.seed(seed)
    return step_of(Model(How(**how)), shape, padded)


def lines(before, after, **options):
    return [f"{each.module}: {each.message}" for each in before.diff(after, **options)]


CHANGES = [
    ({"layers": 5}, "layers.3: added: Layer with 1,920 parameters; likewise in layers.4"),
    ({"layers": 2}, "layers.2: removed: Layer with 1,920 parameters"),
    (
        {"activation": functional.gelu},
        "layers.0: `gelu` in place of `relu`; likewise in layers.1-2",
    ),
    (
        {"dropout": 0.3},
        "layers.0.dropout: `dropout` has p 0.1 -> 0.3; likewise in layers.1-2.dropout",
    ),
    (
        {"heads": 4},
        "layers.0.attention: splits its 16 features into 4 x 4 in place of 2 x 8; "
        "likewise in layers.1-2.attention",
    ),
    (
        {"norm_first": True},
        "layers.0: the order is now norm, attention, dropout, `add`; "
        "it was attention, dropout, `add`, norm; likewise in layers.1-2",
    ),
    (
        {"residual": False},
        "layers.0: no longer runs dropout, `add` after down; likewise in layers.1-2",
    ),
    ({"bias": False}, "layers.0.up: loses bias [32]; likewise in layers.1-2.up"),
    ({"tied": True}, "head: weight is now tied to embed.weight"),
    ({"frozen": True}, "layers: its weights are now frozen"),
    ({"smoothing": True}, ": outside the model, `cross_entropy` has label_smoothing 0 -> 0.1"),
]


@pytest.mark.parametrize("batch", [{}, {"seed": 1, "shape": (3, 11), "padded": False}])
@pytest.mark.parametrize(("how", "line"), CHANGES, ids=[next(iter(how)) for how, _ in CHANGES])
def test_a_change_is_one_line_whatever_the_batch(how, line, batch):
    assert lines(graph_of(), graph_of(**how, **batch)) == [line]


def test_a_change_reads_the_other_way_round_too():
    assert lines(graph_of(tied=True, frozen=True), graph_of()) == [
        "layers: its weights are now trained",
        "head: weight is no longer tied to embed.weight",
    ]


def test_weights_of_another_shape():
    up, down = lines(graph_of(), graph_of(inner=64))
    assert up.startswith("layers.0.up: bias [32] -> [64], weight [32, 16] -> [64, 16]; likewise")
    assert down.startswith("layers.0.down: weight [16, 32] -> [16, 64]; likewise")


def test_another_class_is_not_also_other_ops():
    before, after = (nn.Sequential(nn.Linear(4, 4), kind()) for kind in (nn.ReLU, nn.GELU))
    assert lines(called(before), called(after)) == ["1: is a GELU in place of a ReLU"]


def called(model, *more):
    with record(model) as recording:
        model(torch.randn(3, 4), *more)
    return recording.graph


def test_a_module_that_is_shared_and_one_that_no_longer_runs():
    first, second = nn.Linear(4, 4), nn.Linear(4, 4)
    apart, shared = (nn.Sequential(first, nn.Sequential(each)) for each in (second, first))
    assert lines(called(apart), called(shared)) == ["1.0: is now tied to 0"]
    assert "cell: no longer runs" in lines(graph_of(), graph_of(recurrent=False))


def test_a_mask_is_a_change_where_the_batch_cannot_have_caused_it():
    class Masked(nn.Linear):
        def forward(self, x, mask):
            x = super().forward(x)
            return x.masked_fill(mask, 0) if self.masks else x

    model, graphs = Masked(4, 4), []
    for model.masks in (True, False):
        graphs.append(called(model, torch.eye(3, 4).bool()))
    (line,) = lines(*graphs)
    assert line.startswith(": no longer runs `masked_fill")


def test_findings_come_and_go():
    healthy, cut = graph_of(), graph_of(detach=True)
    op, finding = lines(healthy, cut)
    assert op == ": now runs `detach` after `div`"
    assert finding.startswith(": new finding (no gradient): no gradient reaches embed")
    assert lines(cut, healthy)[-1].startswith(": finding gone (no gradient): ")
    assert cut.diff(graph_of(seed=1, shape=(2, 3), detach=True)) == ()


@pytest.mark.parametrize("layerdrop", [0.0, 0.5])
def test_no_seed_batch_or_dropped_layer_is_a_change(layerdrop):
    shapes = [(1, 1), (1, 2), (2, 3), (4, 2), (16, 16), (3, 8), (2, 9), (8, 4)]
    graphs = [
        graph_of(seed, shape, padded=seed % 2, layerdrop=layerdrop)
        for seed, shape in enumerate(shapes)
    ]
    for (shape, before), (other, after) in itertools.permutations(zip(shapes, graphs), 2):
        assert lines(before, after) == [], (shape, other)


def test_moved_lines_are_no_change():
    source = "class Net(nn.Linear):\n def forward(self, x):\n{} return super().forward(x).exp() * 2"
    graphs = []
    for gap in (" ", "\n\n "):
        space = {"nn": nn}
        exec(compile(source.format(gap), f"net{len(gap)}.py", "exec"), space)
        graphs.append(called(space["Net"](4, 4)))
    assert graphs[0].diff(graphs[1]) == ()


def test_the_numbers_that_moved_most_are_an_option():
    model = Model(How(dropout=0.0))
    before = step_of(model)
    model.zero_grad()
    model.layers[1].down.weight.data *= 8
    after = step_of(model)
    assert before.diff(after) == ()
    moved = before.diff(after, numbers=True)
    assert 0 < len(moved) <= 10
    (line,) = [each.message for each in moved if each.module == "layers.1.down"]
    ratio = after.modules["layers.1.down"].weight_rms / before.modules["layers.1.down"].weight_rms
    assert f"(x{ratio:.3g})" in line
    with pytest.raises(dataclasses.FrozenInstanceError):
        moved[0].module = ""
    with pytest.raises(TypeError, match="other must be a Graph"):
        before.diff("runs/b")


@pytest.fixture
def runs(tmp_path):
    with SummaryWriter(str(tmp_path / "a")) as writer:
        graph_of().write(writer, "early", 0)
        graph_of(seed=1, frozen=True).write(writer, "late", 10)
    with SummaryWriter(str(tmp_path / "b")) as writer:
        graph_of(seed=2, frozen=True).write(writer)
    return str(tmp_path / "a"), str(tmp_path / "b")


def test_the_command_compares_runs_steps_and_tags(runs, capsys):
    a, b = runs
    assert main(["diff", a, b]) == 0
    assert capsys.readouterr().out.startswith("No change")
    for choice in ([a, "--steps", "0", "10"], [a, a, "--tags", "early", "late"]):
        assert main(["diff", *choice]) == 1
        assert capsys.readouterr().out == "layers: its weights are now frozen\n"
    assert main(["diff", a, b, "--numbers"]) == 0
    assert "The numbers that moved most:\n" in capsys.readouterr().out


def test_the_command_exits_with_2_and_one_line_on_an_error(runs, capsys):
    a, _ = runs
    old = str(CHECKOUT / "tests/formats/v1")
    for arguments, words in [
        ([a, f"{a}/nowhere"], "nowhere"),
        ([a, "--steps", "0", "5"], "step 5"),
        ([old, old, "--numbers"], "no numbers to compare"),
    ]:
        assert main(["diff", *arguments]) == 2
        (line,) = capsys.readouterr().err.splitlines()
        assert words in line
    with pytest.raises(SystemExit, match="2"):
        main(["diff", a])
    assert "name a second run" in capsys.readouterr().err


def test_it_reads_format_1_and_imports_no_torch(runs):
    old = CHECKOUT / "tests/formats/v1"
    assert load(old).diff(load(old)) == ()
    code = (
        "import sys; from fairseq_graphlog._cli import main\n"
        "assert main(['diff', *sys.argv[1:]]) == 1\nassert 'torch' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", code, old, runs[0]], cwd=CHECKOUT, check=True)


def test_the_example_in_the_docs(capsys):
    page = docs.page("docs/diff.md")
    exec(*docs.blocks(page), {})
    assert [capsys.readouterr().out] == docs.blocks(page, "text")


def test_a_kind_of_finding_that_release_0_1_did_not_know_is_no_change():
    old, new = (load(CHECKOUT / "tests/formats/v1") for _ in range(2))
    new._data.notes = ()  # as if it had been recorded today
    new._data.findings += (
        Finding("not optimized", "", "", "", "a"),
        Finding("NaN", "", "x", "", "b"),
    )
    assert lines(old, new) == [": new finding (NaN): b"]


WRAPPED = CHECKOUT / "tests/formats/v1_wrapped"


@pytest.mark.parametrize("tag", wrapped.MODELS)
def test_the_wrappers_in_a_file_of_release_0_1_are_no_change(tag):
    is_compiled = tag.startswith("compiled")
    if is_compiled and torch.__version__ < "2.1":
        pytest.skip("no torch.compile")
    # Compiled code is one node. The other wrappers leave the plain model's graph.
    model = wrapped.MODELS[tag]() if is_compiled else wrapped.Net()
    old, new = load(WRAPPED, tag=tag), wrapped.graph_of(model)
    assert old.diff(new) == new.diff(old) == ()


@pytest.mark.parametrize("tag", [each for each in wrapped.MODELS if "compiled" not in each])
def test_a_change_inside_such_wrappers_has_the_plain_name(tag):
    model = wrapped.Net()
    model.block.down = nn.Identity()
    changes = load(WRAPPED, tag=tag).diff(wrapped.graph_of(model))
    assert (changes[0].module, changes[0].message) == (
        "block.down",
        "is a Identity in place of a Linear",
    )
    assert {each.module for each in changes} == {"block.down"}


def test_two_files_of_release_0_1_with_other_wrappers_are_alike():
    one, other = (load(WRAPPED, tag=tag) for tag in ("data_parallel", "fsdp"))
    assert one.diff(other) == ()


def test_a_wrappers_subclass_is_known_from_the_newer_graph():
    old = load(WRAPPED, tag="data_parallel")
    old._data.modules[""].type = "MyParallel"
    model = type("MyParallel", (nn.DataParallel,), {})(wrapped.Net())
    assert old.diff(wrapped.graph_of(model)) == ()


class Transposing(nn.Module):
    def __init__(self, transposes_first, activation=torch.tanh):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(4, 4))
        self.transposes_first, self.activation = transposes_first, activation

    def forward(self, x):
        if self.transposes_first:
            weight = self.weight.t()
            return self.activation(x * x.sum()) @ weight
        return self.activation(x * x.sum()) @ self.weight.t()


def test_a_reshape_that_release_0_1_lists_at_another_place_is_no_change():
    old, new = (wrapped.graph_of(Transposing(first)) for first in (True, False))
    assert old.diff(new) != ()
    old._data.is_first_release = True
    assert old.diff(new) == new.diff(old) == ()
    changed = wrapped.graph_of(Transposing(False, torch.relu))
    assert any("relu" in each.message for each in old.diff(changed))
