"""`diff` sees which tensor each op reads, and the casts on the way."""

import itertools
import re

import pytest
import torch
from torch import nn
from torch.nn import functional

from fairseq_graphlog import load, record, trace
from tests.formats import wrapped
from tests.support.runs import CHECKOUT

CHILDREN = {
    "norm": lambda: nn.LayerNorm(8),
    "qkv": lambda: nn.Linear(8, 24),
    "drop": lambda: nn.Dropout(0.1),
    "attention": lambda: nn.MultiheadAttention(8, 2, batch_first=True),
    "mlp": lambda: nn.Sequential(nn.Linear(8, 8), nn.ReLU(), nn.Linear(8, 8)),
    "cell": lambda: nn.LSTMCell(8, 8),
    **{name: lambda: nn.Linear(8, 8) for name in "fgqkv"},
}


class Layer(nn.Module):
    """Runs lines of code, which may use the children and tensors that they name."""

    def __init__(self, code):
        super().__init__()
        for name in sorted(CHILDREN.keys() & set(re.findall(r"\w+", code))):
            setattr(self, name, CHILDREN[name]())
        self.register_buffer("mean", torch.rand(8))
        self.register_buffer("scale", torch.rand(8))
        self.run = function_of("x, memory, padding", code, self._modules)

    def forward(self, x, memory, padding):
        return self.run(self, x, memory, padding)


def function_of(parameters, code, children=()):
    """Compile code in which "; " ends a line. A ";" alone stays inside a loop's line."""
    space = {"torch": torch, "F": functional}
    lines = [f"{name} = self.{name}" for name in children] + code.split("; ")
    exec(f"def run(self, {parameters}):\n" + "".join(f" {line}\n" for line in lines), space)
    return space["run"]


CHAIN = "for layer in self.layers: x = layer(x, memory, padding); return self.head(x)"


class Model(nn.Module):
    def __init__(self, code, outer):
        super().__init__()
        self.embed, self.encoder = nn.Embedding(20, 8), nn.Embedding(20, 8)
        self.layers = nn.ModuleList(Layer(code) for _ in range(3))
        self.head = nn.Linear(8, 20)
        self.run = function_of("x, memory, padding", outer)

    def forward(self, tokens, source):
        return self.run(self, self.embed(tokens), self.encoder(source), tokens == 0)


def graph_of(code, outer=CHAIN, shape=(2, 5), padded=True, dtype=torch.float32):
    tokens = torch.randint(1, 20, shape)
    if padded:
        tokens[0, -1] = 0
    return trace(Model(code, outer).to(dtype), (tokens, torch.randint(1, 20, shape)))


def lines(before, after):
    return [f"{each.module}: {each.message}" for each in before.diff(after)]


def edited(template, old, new, **batch):
    return lines(graph_of(template.format(old)), graph_of(template.format(new), **batch))


BATCHES = pytest.mark.parametrize("batch", [{}, {"shape": (3, 12), "padded": False}])
TWO = "a, b = f(x), g(x); return "
ATTEND = (
    "s = a @ b.transpose(1, 2); "
    "s = s.masked_fill(padding[:, None], -9.0) if padding.any() else s; return s.softmax(-1) @ c"
)
RECURRENCE = (
    "h = c = x.new_zeros(len(x), 8); out = []; "
    "for step in x.unbind(1): h, c = cell(step, (h, c));out.append({}); return torch.stack(out, 1)"
)
SWAPPED = "now reads (g, f) in place of (f, g)"
MEMORY = "now reads its input memory in place of its input x"
ROUNDED = "to float16 and back to float32"

# Code with a gap, what fills it before and after, and the messages.
REWIRED = [
    ("n = norm(x); return {} + f(n)", "x", "n", "`add` now reads norm in place of its input x"),
    ("n = norm(x); return n + mlp({})", "n", "x", "mlp now reads its input x in place of norm"),
    ("return f(x) - {}", "x", "memory", f"`sub` {MEMORY}"),
    ("a = drop(f(x)); return a + drop({})", "x", "memory", f"drop {MEMORY}"),
    (TWO + "{} + a + b", "x", "memory", f"the 2nd `add` {MEMORY}"),
    (TWO + "{}", "a - b", "b - a", f"`sub` {SWAPPED}"),
    (TWO + "{}", "a.add(b, alpha=2)", "b.add(a, alpha=2)", f"`add` {SWAPPED}"),
    (TWO + "torch.where(a > 0, {})", "a, b", "b, a", f"`where` {SWAPPED}"),
    (TWO + "torch.cat([{}], -1)[..., ::2]", "a, b", "b, a", f"`cat` {SWAPPED}"),
    (
        "a, b = f(x), x.new_ones(8); return {}", "a / b", "b / a",
        "`div` now reads (a constant, f) in place of (f, a constant)",
    ),
    ("a = f(x); return a * {}", "a", "x", "`mul` now also reads its input x"),
    (
        "h = x + f(x); n = norm(h); return {}", "n", "h",
        "its output now comes from `add` in place of norm",
    ),
    (
        "{} = q(x), k(x), v(x); " + ATTEND, "a, b, c", "b, a, c",
        "the 1st `matmul` now reads (k, q) in place of (q, k)",
    ),
    (
        "{} = qkv(x).chunk(3, -1); " + ATTEND, "a, b, c", "a, c, b",
        "the 1st `matmul` now reads output 2 of `chunk` in place of output 1 of `chunk`",
        "the 2nd `matmul` now reads output 1 of `chunk` in place of output 2 of `chunk`",
    ),
    pytest.param(
        (
            "t = qkv(x).unflatten(2, (3, 8)).movedim(2, 0); a, b, c = t[0], {}; " + ATTEND,
            "t[1], t[2]", "t[2], t[1]",
            "the 1st `matmul` now reads qkv[2] in place of qkv[1]",
            "the 2nd `matmul` now reads qkv[1] in place of qkv[2]",
        ),
        marks=pytest.mark.skipif(torch.__version__ < "2", reason="old torch hides the index"),
    ),
    (
        "a, b, c = q(x), k(x), v(x); return attention({}, padding if padding.any() else None)[0]",
        "a, b, c", "b, a, c",
        "`multi_head_attention_forward` in attention now reads (k, q) in place of (q, k)",
    ),
    (
        "w = f.weight; t = w.t(); return x @ ({})", "w @ t", "t @ w",
        "the 1st `matmul` now reads (f.weight through `t`, f.weight) "
        "in place of (f.weight, f.weight through `t`)",
    ),
    (
        "return (f(x) - self.{}", "mean) / self.scale", "scale) / self.mean",
        "`sub` now reads the buffer scale in place of the buffer mean",
        "`div` now reads the buffer mean in place of the buffer scale",
    ),
    (
        "return F.linear(f(x) + g(x), {}.weight)", "f", "g",
        "`linear` now reads g.weight in place of f.weight",
    ),
    (
        RECURRENCE, "h", "c",
        "`stack` now reads output 1 of `lstm_cell` in cell "
        "in place of output 0 of `lstm_cell` in cell",
    ),
]  # fmt: skip
RECAST = [
    ("return x + f(norm(x){})", "", ".half().float()", f"now casts the output of norm {ROUNDED}"),
    ("return f(x{})", ".half().float()", "", f"no longer casts its input x {ROUNDED}"),
    (
        "return x + f(x{})", "", ".to(torch.bfloat16).to(x.dtype)",
        "now casts its input x to bfloat16 and back to float32",
    ),
    (
        "return (x + f(x)){}", "", ".type(torch.float16).type_as(x)",
        f"now casts the output of `add` {ROUNDED}",
    ),
    (
        "return x + f(x){}.float()", ".half()", ".bfloat16()",
        f"now casts the output of f to bfloat16 and back to float32; it was cast {ROUNDED}",
    ),
    ("return f(x){}.tanh().float()", "", ".double()", "now casts the output of f to float64"),
    (
        "return f(x){}.float().tanh()", "", ".to(torch.int32)",
        "now casts the output of f to int32 and back to float32",
    ),
    (
        "return f(x).softmax(-1{}).float()", "", ", dtype=torch.float64",
        "`softmax` now runs in float64 in place of float32",
    ),
    ("return F.linear(x, f.weight{})", "", ".half().float()", f"now casts f.weight {ROUNDED}"),
    ("return f(x) * self.scale{}", "", ".half().float()", f"now casts the buffer scale {ROUNDED}"),
    (
        "a, b, c = q(x), k(x), v(x); " + ATTEND.replace("2);", "2); s = s{};"),
        "", ".half().float()",
        f"now casts the output of the 1st `matmul` {ROUNDED}",
    ),
    (
        "return attention(q(x), k(x){}, v(x))[0]", "", ".half().float()",
        f"now casts the output of k {ROUNDED}",
    ),
]  # fmt: skip


@BATCHES
@pytest.mark.parametrize("case", REWIRED + RECAST)
def test_a_change_in_each_layer_is_told_once(case, batch):
    expected = [f"layers.0: {message}; likewise in layers.1-2" for message in case[3:]]
    assert edited(*case[:3], **batch) == expected


HARMLESS = [
    ("a = f(x); return {}", "x + a", "a + x"),
    ("a = f(x); return {}", "x * a", "a * x"),
    (TWO + "{}", "x + a + b", "a + b + x"),
    ("a, b = f(x), g(x); {}; return a - b", "a = -a; b = -b", "b = -b; a = -a"),
    ("{}; return a - b", "a = mlp(x); b = mlp(memory)", "b = mlp(memory); a = mlp(x)"),
    ("return f(x{})", "", ".float().to(x.dtype).type_as(x).to('cpu').contiguous().clone()"),
    ("return f(x{})", "", ".double().float()"),
    ("return f(x{})", ".half().float()", ".to(torch.float16).type_as(x)"),
    ("return f(x){}.float()", ".double().softmax(-1)", ".softmax(-1, dtype=torch.float64)"),
    ("return f(x) * padding[..., None]{}", ".float()", ".half().float()"),
]


@BATCHES
@pytest.mark.parametrize(("template", "old", "new"), HARMLESS)
def test_the_same_computation_is_no_change(template, old, new, batch):
    assert edited(template, old, new, **batch) == []


MIX = "return x + f(x) * memory"
CALLS = "first, second, _ = self.layers; a = first(x, memory, padding); "
BETWEEN_LAYERS = [
    (
        CALLS + "return self.head(a * second({}, memory, padding))", "a", "x",
        "layers.1: f, `add` now read embed in place of layers.0",
    ),
    (
        CALLS + "b = second(a, memory, padding); return self.head({})", "b", "a",
        ": head now reads layers.0 in place of layers.1",
    ),
    (
        "h = x; for layer in self.layers: h = layer(h, {}, padding); return h", "memory", "x",
        "layers.0: `mul` now reads embed in place of encoder; likewise in layers.1-2",
    ),
    (
        "h = y = x; for layer in self.layers: h = layer({}, memory, padding);y = y * h; return y",
        "h", "x",
        "layers.1: f, `add` now read embed in place of layers.0; likewise in layers.2",
    ),
    (
        CALLS + "y = self.head(a); return {}", "y", "a",
        ": its output now comes from layers.0 in place of head",
    ),
    (
        "for layer in self.layers: h = layer(x, memory, padding);x = {}; return x",
        "x - h", "h - x",
        ": the 1st `sub` now reads (layers.0, embed) in place of (embed, layers.0), "
        "and likewise 2 more times",
    ),
    (
        CHAIN.replace("padding);", "padding){};"), "", ".half().float()",
        f": now casts the output of layers.0 {ROUNDED}, and likewise 2 more times",
    ),
    (CHAIN + "{}", "", ".half()", ": now casts the output of head to float16"),
]  # fmt: skip


@BATCHES
@pytest.mark.parametrize(("template", "old", "new", "line"), BETWEEN_LAYERS)
def test_wiring_between_layers(template, old, new, line, batch):
    before = graph_of(MIX, template.format(old))
    assert lines(before, graph_of(MIX, template.format(new), **batch)) == [line]


@BATCHES
def test_a_cast_of_the_state_in_a_folded_loop(batch):
    code = RECURRENCE.format("h").replace("(h, c))", "(h{}, c))")
    assert edited(code, "", ".half().float()", **batch) == [
        f"layers.0: now casts the output of cell {ROUNDED}; likewise in layers.1-2"
    ]


def test_a_cast_that_moved_within_its_line():
    assert edited("return f(x){}", ".half().float().relu()", ".relu().half().float()") == [
        f"layers.0: no longer casts the output of f {ROUNDED}; likewise in layers.1-2",
        f"layers.0: now casts the output of `relu` {ROUNDED}; likewise in layers.1-2",
    ]


def test_a_mask_that_an_op_no_longer_gets():
    assert edited("return attention(x, x, x{})[0]", ", padding", "") == [
        "layers.0: attention no longer reads its input padding; likewise in layers.1-2"
    ]


def test_autocast_around_a_part_is_told_where_it_starts():
    code = "with torch.autocast('cpu', enabled={}): h = mlp(x); return f(g(h.float()))"
    assert edited(code, False, True) == [
        "layers.0.mlp.0: `linear` now runs in bfloat16 in place of float32; "
        "likewise in layers.1-2.mlp.0"
    ]


def test_a_run_in_another_precision_is_one_change():
    code = "h = f(x).float().softmax(-1).type_as(x); return x + g(h).float().tanh().to(x.dtype)"
    plain, halved = graph_of(code), graph_of(code, dtype=torch.bfloat16)
    assert lines(plain, halved) == [": its weights are now bfloat16 in place of float32"]
    with torch.autocast("cpu"):
        mixed = graph_of(code)
    assert lines(plain, mixed) == [": now computes in bfloat16 in place of float32"]
    assert lines(mixed, plain) == [": now computes in float32 in place of bfloat16"]


def test_an_upcast_that_a_bfloat16_model_lost():
    before, after = (
        graph_of(f"return f(x){cast}.tanh().type_as(x)", dtype=torch.bfloat16)
        for cast in (".float()", "")
    )
    assert lines(before, after) == [
        "layers.0: no longer casts the output of f to float32; likewise in layers.1-2"
    ]


@pytest.mark.parametrize(
    "code",
    [
        RECURRENCE.format("drop(h) - drop(c)"),
        RECURRENCE.format("h").replace("x.unbind(1)", "x.unbind(1)[::-1]"),
        "out = torch.zeros_like(x); h = x[:, 0]; "
        "for t in range(x.size(1)): h = f(x[:, t] - h).tanh();out[:, t] = h; return out + x",
    ],
)
def test_the_length_of_a_loop_is_no_change(code):
    graphs = {length: graph_of(code, shape=(2, length)) for length in (1, 2, 3, 5, 9, 12)}
    for one, other in itertools.permutations(graphs, 2):
        assert lines(graphs[one], graphs[other]) == [], (one, other)


def test_dropped_layers_with_ops_between_them_are_no_change():
    outer = "for i in {}: x = x - self.layers[i](x, memory, padding).tanh(); return self.head(x)"
    kept = [(0, 1, 2), (0, 1), (1, 2), (0, 2), (1,), (2,)]
    graphs = {each: graph_of(MIX, outer.format(each)) for each in kept}
    for one, other in itertools.permutations(kept, 2):
        assert lines(graphs[one], graphs[other]) == [], (one, other)


def test_wiring_is_compared_with_a_file_of_release_0_1():
    class Block(wrapped.Block):
        def forward(self, x):
            h = self.up(x)
            return h + self.down(h.tanh())

    old = load(CHECKOUT / "tests/formats/v1_wrapped", tag="data_parallel")
    new = wrapped.graph_of(wrapped.Net(lambda _: Block()))
    assert lines(old, new) == ["block: `add` now reads up in place of its input x"]


def test_unused_ops_that_move_are_no_new_order():
    model = nn.Linear(4, 4)

    def graph(logs_first):
        with record(model) as recording:
            y = model(torch.ones(3, 4))
            _ = logs_first and (y.detach().sum(), y.detach().mean())
            loss = y.mean(0).sum()
            _ = logs_first or (y.detach().mean(), y.detach().sum())
            loss.backward()
        return recording.graph

    assert graph(False).diff(graph(True)) == ()
