"""`Graph.diff` and `fairseq-graphlog diff`: each change is one record, and nothing else is."""

import collections
import cProfile
import dataclasses
import itertools
import math
import pstats
import random
import re
import subprocess
import sys

import pytest
import torch
from tensorboardX import SummaryWriter
from torch import nn
from torch.nn import functional

from fairseq_graphlog import load, record, trace
from fairseq_graphlog._cli import main
from tests.formats import samples, wrapped
from tests.support import docs
from tests.support.models import net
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
    """Return the lines of the command's output, without those that only give context."""
    text = "\n".join(f"{x.module}: {x.message}" for x in before.diff(after, **options))
    return [line for line in text.splitlines() if not line.startswith(" ")]


IN_EACH_LAYER = "layers.0{0}: its ops changed; likewise in layers.1–2{0}"
CHANGES = [
    ({"layers": 5}, "layers.3: added: Layer with 1,920 parameters; likewise in layers.4"),
    ({"layers": 2}, "layers.2: removed: Layer with 1,920 parameters"),
    (
        {"activation": functional.gelu},
        IN_EACH_LAYER.format(""), "- h1 = relu(up)", "+ h1 = gelu(up)",
    ),
    (
        {"dropout": 0.3},
        IN_EACH_LAYER.format(".dropout"),
        "- h1 = dropout(input, p=0.1, training=True)",
        "+ h1 = dropout(input, p=0.3, training=True)",
    ),
    (
        {"heads": 4},
        IN_EACH_LAYER.format(".attention"),
        "- h2 = view(h1[0], last_axis=[2, 8])", "+ h2 = view(h1[0], last_axis=[4, 4])",
        "- h4 = view(h1[1], last_axis=[2, 8])", "+ h4 = view(h1[1], last_axis=[4, 4])",
        "- h6 = view(h1[2], last_axis=[2, 8])", "+ h6 = view(h1[2], last_axis=[4, 4])",
    ),
    (
        {"residual": False},
        IN_EACH_LAYER.format(""),
        "- dropout = self.dropout(down)", "- h3 = add(norm, dropout)", "- return h3",
        "+ return down",
    ),
    ({"bias": False}, "layers.0.up: loses bias [32]; likewise in layers.1–2.up"),
    ({"tied": True}, "head: weight is now tied to embed.weight"),
    ({"frozen": True}, "layers: its weights are now frozen"),
    (
        {"smoothing": True},
        ": its ops changed",
        "- h2 = cross_entropy(h1, tokens, ignore_index=-100, reduction=sum, label_smoothing=0)",
        "+ h2 = cross_entropy(h1, tokens, ignore_index=-100, reduction=sum, label_smoothing=0.1)",
    ),
]  # fmt: skip
BATCHES = pytest.mark.parametrize("batch", [{}, {"seed": 1, "shape": (3, 11), "padded": False}])


@BATCHES
@pytest.mark.parametrize("case", CHANGES, ids=[next(iter(how)) for how, *_ in CHANGES])
def test_a_change_is_one_record_whatever_the_batch(case, batch):
    how, *expected = case
    assert lines(graph_of(), graph_of(**how, **batch)) == expected


@BATCHES
def test_pre_norm_for_post_norm_reads_like_a_diff_of_the_code(batch):
    (change,) = graph_of().diff(graph_of(norm_first=True, **batch))
    assert change.message.splitlines()[1:] == [
        "- attention = self.attention(x, padding)",
        "+ norm = self.norm(x)",
        "+ attention = self.attention(norm, padding)",
        "  dropout = self.dropout(attention)",
        "  h1 = add(x, dropout)",
        "- norm = self.norm(h1)",
        "- up = self.up(norm)",
        "+ up = self.up(h1)",
        "  h2 = relu(up)",
        "  ...",
        "  dropout_2 = self.dropout(down)",
        "- h3 = add(norm, dropout_2)",
        "+ h3 = add(h1, dropout_2)",
        "  return h3",
    ]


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
    assert lines(called(apart), called(shared))[-1] == "1.0: is now tied to 0"
    assert "cell: no longer runs" in lines(graph_of(), graph_of(recurrent=False))


def test_a_mask_is_a_change_where_the_batch_cannot_have_caused_it():
    class Masked(nn.Linear):
        def forward(self, x, mask):
            x = super().forward(x)
            return x.masked_fill(mask, 0) if self.masks else x

    model, graphs = Masked(4, 4), []
    for model.masks in (True, False):
        graphs.append(called(model, torch.eye(3, 4).bool()))
    assert "- h2 = masked_fill(h1, mask, value=0)" in lines(*graphs)


def test_findings_come_and_go():
    healthy, cut = graph_of(), graph_of(detach=True)
    *ops, finding = lines(healthy, cut)
    assert "+ h2 = detach(h1)" in ops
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
    page = docs.section("docs/guides/compare.md", "See what changed")
    exec(*docs.blocks(page), {})
    assert [capsys.readouterr().out] == docs.blocks(page, "text")


def test_a_name_cannot_add_a_line_to_the_output():
    def graph(*layers):
        return called(nn.Sequential(collections.OrderedDict(layers)))

    before = graph(("a", nn.ReLU()), ("b\n", nn.ReLU()), ("c\x1b\n", nn.ReLU()))
    after = graph(("a", nn.Tanh()), ("c\x1b\n", nn.Tanh()), ("b\n", nn.Tanh()))
    messages = [each.message for each in before.diff(after)]
    assert len(messages) == 2
    assert all(line[0] in "+- " for each in messages for line in each.split("\n")[1:])
    assert all(line.isprintable() for each in messages for line in each.split("\n"))


@pytest.mark.parametrize("wrap", [nn.DataParallel, wrapped.checkpointed])
def test_a_wrapper_is_no_change_and_hides_none(wrap):
    plain = wrapped.graph_of(nn.Sequential(nn.Linear(4, 4), wrapped.Net()))
    model = nn.Sequential(nn.Linear(4, 4), wrapped.Net(wrap))
    assert plain.diff(wrapped.graph_of(model)) == ()
    next(each for each in model.modules() if type(each) is wrapped.Block).down = nn.Identity()
    assert {each.module for each in plain.diff(wrapped.graph_of(model))} == {"1.block.down"}


@pytest.mark.parametrize("release", ["v1_faults", "v1_extras", "v1_arguments"])
@pytest.mark.parametrize("tag", ["two_cuts", "cut_in_each_layer", "unused", "failed", "ties"])
def test_an_older_file_of_the_same_model_is_no_change(release, tag, today):
    old, new = load(CHECKOUT / "tests/formats" / release, tag=tag), load(today, tag=tag)
    assert old.diff(new) == new.diff(old) == ()


@pytest.fixture(scope="module")
def today(tmp_path_factory):
    folder = tmp_path_factory.mktemp("today")
    samples.write(str(folder))
    return folder


def test_a_change_shows_against_a_file_of_release_0_1():
    model = samples.two_cuts()
    model.run = lambda self, x: self.c(self.b(self.a(x).detach()).tanh().data)
    old = load(CHECKOUT / "tests/formats/v1_faults", tag="two_cuts")
    assert "+ h3 = tanh(b)" in lines(old, wrapped.graph_of(model))


class Unrolled(nn.Module):
    """Runs all its layers as ops of its own, so that it has one long listing."""

    def __init__(self, layers, activation=torch.relu, extra_at=None):
        super().__init__()
        self.weights = nn.ParameterList(torch.eye(4) for _ in range(layers))
        self.activation, self.extra_at = activation, extra_at

    def forward(self, x):
        for number, weight in enumerate(self.weights):
            x = x + self.activation(x @ weight) * 0.01
            if number == self.extra_at:
                x = x + 1
        return x


@pytest.mark.parametrize("extra_at", [0, 24, 25, 150])
def test_an_inserted_op_changes_only_the_lines_that_read_it(extra_at):
    _, *changed = lines(called(Unrolled(200)), called(Unrolled(200, extra_at=extra_at)))
    ops = [line[0] + re.search(r"(\w+)\(", line)[1] for line in changed]
    assert sorted(ops) == ["+add", "+add", "+matmul", "-add", "-matmul"]


def test_the_work_grows_with_the_length_of_a_listing_and_the_output_does_not():
    def calls_and_message(layers):
        before, after = called(Unrolled(layers)), called(Unrolled(layers, torch.tanh))
        profile = cProfile.Profile()
        (change,) = profile.runcall(before.diff, after)
        return pstats.Stats(profile).total_calls, change.message

    (few, _), (many, message) = calls_and_message(200), calls_and_message(800)
    assert many < 5 * few
    *shown, last = message.splitlines()
    assert len(shown) < 70
    assert last == f"  ... and {1600 - sum(x[0] in '+-' for x in shown):,} more changed lines"


class Experts(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate = nn.Linear(4, 6)
        self.experts = nn.ModuleList(nn.Linear(4, 4) for _ in range(6))

    def forward(self, x):
        weights, choices = self.gate(x).softmax(-1).max(-1)
        out = torch.zeros_like(x)
        for number in choices.unique().tolist():
            (rows,) = torch.where(choices == number)
            out.index_add_(0, rows, self.experts[number](x[rows]) * weights[rows, None])
        return out


def test_the_experts_that_a_batch_chooses_are_no_change():
    graphs = [trace(Experts(), 3 * torch.randn(rows, 4)) for rows in (1, 2, 3, 3, 8, 50)]
    for before, after in itertools.permutations(graphs, 2):
        assert lines(before, after) == []


def test_the_ops_that_a_failed_step_did_not_reach_are_no_change():
    model = net(lambda self, x: self.b((self.a(x) + torch.ones(self.width)).tanh()), "a", "b")
    model.width = 4
    whole = wrapped.graph_of(model)
    model.width = 5
    with pytest.raises(RuntimeError), record(model) as recording:
        model(torch.randn(8, 4))
    (line,) = lines(whole, recording.graph)
    assert "new finding (failed)" in line


def test_another_setting_of_an_op_on_a_mask_is_a_change():
    def graph(diagonal, length):
        def forward(self, x):
            mask = torch.ones(len(x), len(x), dtype=torch.bool).triu(self.diagonal)
            return (self.a(x) @ x.T).masked_fill(mask, -math.inf).softmax(-1)

        return trace(net(forward, "a", diagonal=diagonal), torch.randn(length, 4))

    assert graph(1, 6).diff(graph(1, 9)) == ()
    (change,) = graph(2, 6).diff(graph(1, 9))
    assert re.search(r"- .*triu.*diagonal=2\)\n\+ .*triu.*diagonal=1", change.message)


def test_a_mask_that_is_turned_round_is_a_change():
    def graph(triangle):
        return trace(net(lambda self, x: triangle(torch.ones(3, 3)) @ self.a(x), "a"), x)

    x = torch.randn(3, 4)
    (change,) = graph(torch.triu).diff(graph(torch.tril))
    assert re.search(r"- .*triu.*\n\+ .*tril", change.message)


@pytest.mark.parametrize("is_input", [False, True])
@pytest.mark.parametrize(
    ("change", "op"), [(lambda x: ~x, "invert"), (lambda x: x.transpose(0, 1), "transpose")]
)
def test_an_added_op_on_a_mask_is_a_change(is_input, change, op):
    def graph(change):
        def forward(self, x, mask):
            mask = mask if is_input else torch.ones(4, 4, dtype=torch.bool).triu()
            return self.a(x).masked_fill(change(mask), 0)

        return trace(net(forward, "a"), (x, x > 0))

    x = torch.randn(4, 4)
    (found,) = graph(lambda mask: mask).diff(graph(change))
    assert re.search(rf"\+ .*{op}", found.message)


def test_a_table_that_the_first_call_caches_is_no_change():
    def forward(self, x):
        self.table = self.angles.cos() if self.table is None else self.table
        return self.a(x) * self.table

    model, x = net(forward, "a", table=None, angles=torch.arange(4.0)), torch.randn(3, 4)
    first = trace(model, x)
    model(x)
    assert first.diff(trace(model, x)) == ()
