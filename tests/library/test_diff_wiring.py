"""`diff` sees which tensor each op reads, and the casts on the way."""

import itertools
import re

import pytest
import torch
from torch import nn
from torch.nn import functional

from fairseq_graphlog import load, record, trace
from tests.support.models import net, rows, written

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
    """Return the changed lines, with `h` for each numbered variable. It depends on the context."""
    text = "\n".join(f"{each.module}: {each.message}" for each in before.diff(after))
    return [re.sub(r"\bh\d+", "h", x) for x in text.splitlines() if not x.startswith(" ")]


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
IN_EACH_LAYER = "layers.0: its ops changed; likewise in layers.1–2"
ROUNDED = "+ h = to({}, dtype=float16); + h = to(h, dtype=float32)"

# Code with a gap, what fills it before and after, and the changed lines.
REWIRED = [
    ("n = norm(x); return {} + f(n)", "x", "n", "- h = add(x, f); + h = add(norm, f)"),
    ("n = norm(x); return n + mlp({})", "n", "x", "- mlp = self.mlp(norm); + mlp = self.mlp(x)"),
    ("return f({})", "x", "memory", "- f = self.f(x); + f = self.f(memory)"),
    ("return f(x) - {}", "x", "memory", "- h = sub(f, x); + h = sub(f, memory)"),
    (
        "a = drop(f(x)); return a + drop({})", "x", "memory",
        "- drop_2 = self.drop(x); + drop_2 = self.drop(memory)",
    ),
    (TWO + "{} + a + b", "x", "memory", "- h = add(x, f); + h = add(memory, f)"),
    (TWO + "a + b{}", " + x", "", "- h = add(h, x); - return h; + return h"),
    (TWO + "{}", "a - b", "b - a", "- h = sub(f, g); + h = sub(g, f)"),
    (
        TWO + "{}", "a.add(b, alpha=2)", "b.add(a, alpha=2)",
        "- h = add(f, g, alpha=2); + h = add(g, f, alpha=2)",
    ),
    (TWO + "a.add(b{})", "", ", alpha=2", "- h = add(f, g); + h = add(f, g, alpha=2)"),
    (TWO + "torch.where(a > 0, {})", "a, b", "b, a", "- h = where(h, f, g); + h = where(h, g, f)"),
    (
        TWO + "torch.cat([{}], -1)[..., ::2]", "a, b", "b, a",
        "- h = cat(f, g, dim=-1); + h = cat(g, f, dim=-1)",
    ),
    (
        "a, b = f(x), x.new_ones(8); return {}", "a / b", "b / a",
        "- h = div(f, constant); + h = div(constant, f)",
    ),
    ("a = f(x); return a * {}", "a", "x", "- h = mul(f, f); + h = mul(f, x)"),
    (
        TWO + "torch.addcmul({})", "a, a, b", "a, b, b",
        "- h = addcmul(f, f, g); + h = addcmul(f, g, g)",
    ),
    ("return f(x) * {}", "0.5", "0.25", "- h = mul(f, other=0.5); + h = mul(f, other=0.25)"),
    ("return f(x) * 2{}", "", " * 3", "- return h; + h = mul(h, other=3); + return h"),
    ("h = x + f(x); n = norm(h); return {}", "n", "h", "- return norm; + return h"),
    (
        "{} = q(x), k(x), v(x); " + ATTEND, "a, b, c", "b, a, c",
        "- h = transpose(k, dim0=1, dim1=2); - h = matmul(q, h); "
        "+ h = transpose(q, dim0=1, dim1=2); + h = matmul(k, h)",
    ),
    (
        "{} = qkv(x).chunk(3, -1); " + ATTEND, "a, b, c", "a, c, b",
        "- h = transpose(h[1], dim0=1, dim1=2); + h = transpose(h[2], dim0=1, dim1=2); "
        "- h = matmul(h, h[2]); + h = matmul(h, h[1])",
    ),
    (
        "a, b, c = q(x), k(x), v(x); return attention({})[0]", "a, b, c", "b, a, c",
        "- attention = self.attention(q, k, v); + attention = self.attention(k, q, v)",
    ),
    (
        "w = f.weight; t = w.t(); return x @ ({})", "w @ t", "t @ w",
        "- h = matmul(self.f.weight, h); + h = matmul(h, self.f.weight)",
    ),
    (
        "return (f(x) - self.{}", "mean) / self.scale", "scale) / self.mean",
        "- h = sub(f, self.mean); - h = div(h, self.scale); "
        "+ h = sub(f, self.scale); + h = div(h, self.mean)",
    ),
    (
        "return F.linear(f(x) + g(x), {}.weight)", "f", "g",
        "- h = linear(h, self.f.weight); + h = linear(h, self.g.weight)",
    ),
    (RECURRENCE, "h", "c", "- h = stack(cell[0], dim=1); + h = stack(cell[1], dim=1)"),
    (
        RECURRENCE, "h - c", "c - h",
        "- h = sub(cell[0], cell[1]); + h = sub(cell[1], cell[0])",
    ),
]  # fmt: skip
RECAST = [
    (
        "return x + f(norm(x){})", "", ".half().float()",
        f"- f = self.f(norm); {ROUNDED.format('norm')}; + f = self.f(h)",
    ),
    (
        "return (x + f(x)){}", "", ".type(torch.float16).type_as(x)",
        f"- return h; {ROUNDED.format('h')}; + return h",
    ),
    (
        "return x + f(x){}.float()", ".half()", ".bfloat16()",
        "- h = to(f, dtype=float16); + h = to(f, dtype=bfloat16)",
    ),
    (
        "return f(x){}.float().tanh()", "", ".to(torch.int32)",
        "- h = tanh(f); + h = to(f, dtype=int32); + h = to(h, dtype=float32); + h = tanh(h)",
    ),
    (
        "return f(x).softmax(-1{}).float()", "", ", dtype=torch.float64",
        "- h = softmax(f, dim=-1); - return h; "
        "+ h = softmax(f, dim=-1, dtype=float64); + h = to(h, dtype=float32); + return h",
    ),
    (
        "return F.linear(x, f.weight{})", "", ".half().float()",
        f"- h = linear(x, self.f.weight); {ROUNDED.format('self.f.weight')}; + h = linear(x, h)",
    ),
]  # fmt: skip


@BATCHES
@pytest.mark.parametrize("case", REWIRED + RECAST)
def test_a_change_in_each_layer_is_told_once(case, batch):
    assert edited(*case[:3], **batch) == [IN_EACH_LAYER, *case[3].split("; ")]


@BATCHES
@pytest.mark.skipif(torch.__version__ < "2", reason="old torch hides the index")
@pytest.mark.parametrize(("old", "new"), [("1:", ":-1"), ("0, None", "-1, None")])
def test_another_index(old, new, batch):
    assert edited("return f(x)[:, {}]", old, new, **batch)[1:] == [
        f"- h = getitem(f, [:, {old}])",
        f"+ h = getitem(f, [:, {new}])",
    ]


@BATCHES
def test_a_child_that_is_given_another_tensor_twice(batch):
    code = "a, b = f(x), g(x); return attention({})[0]"
    assert edited(code, "a, a, b", "a, b, b", **batch)[:3] == [
        IN_EACH_LAYER,
        "- attention = self.attention(f, f, g)",
        "+ attention = self.attention(f, g, g)",
    ]


def test_a_tensor_that_is_read_twice_shows_in_a_file_but_not_against_an_older_one(tmp_path):
    one, other = (
        load(written(graph_of(f"{TWO}torch.addcmul({operands})"), tmp_path / operands))
        for operands in ("a, a, b", "a, b, b")
    )
    assert one.diff(other) != ()
    one._data.has_operands = False
    old = load(written(one, tmp_path / "old"))
    assert old.diff(other) == other.diff(old) == ()


def test_swapped_results_are_a_change_and_renamed_arguments_are_none():
    def graph(forward):
        return trace(net(lambda self, x: torch.sub(*self.part(x)), part=net(forward)), rows())

    plain = graph(lambda self, x: (x.sin(), x.cos()))
    assert lines(plain, graph(lambda self, hidden: (hidden.sin(), hidden.cos()))) == []
    assert lines(plain, graph(lambda self, x: (x.sin(), x.cos())[::-1]))[0].startswith("part: ")


HARMLESS = [
    ("a = f(x); return {}", "x + a", "a + x"),
    ("a = f(x); return {}", "x * a", "a * x"),
    ("a, b = f(x), g(x); {}; return a - b", "a = -a; b = -b", "b = -b; a = -a"),
    ("{}; return a - b", "a = mlp(x); b = mlp(memory)", "b = mlp(memory); a = mlp(x)"),
    ("return f(x{})", "", ".float().to(x.dtype).type_as(x).to('cpu').contiguous().clone()"),
    ("return f(x{})", ".half().float()", ".to(torch.float16).type_as(x)"),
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
        "- layers_1 = self.layers.1(layers_0, encoder); + layers_1 = self.layers.1(embed, encoder)",
    ),
    (
        CALLS + "b = second(a, memory, padding); return self.head({})", "b", "a",
        "- head = self.head(layers_1); + head = self.head(layers_0)",
    ),
    (CALLS + "y = self.head(a); return {}", "y", "a", "- return head; + return layers_0"),
    (
        "for layer in self.layers: h = layer(x, memory, padding);x = {}; return x",
        "x - h", "h - x",
        "- h = sub(embed, layers_0); + h = sub(layers_0, embed); "
        "- h = sub(h, layers_1); + h = sub(layers_1, h); "
        "- h = sub(h, layers_2); + h = sub(layers_2, h)",
    ),
    (CHAIN + "{}", "", ".half()", "- return head; + h = to(head, dtype=float16); + return h"),
]  # fmt: skip


@BATCHES
@pytest.mark.parametrize(("template", "old", "new", "changed"), BETWEEN_LAYERS)
def test_wiring_between_layers(template, old, new, changed, batch):
    before, after = (
        graph_of(MIX, template.format(old)),
        graph_of(MIX, template.format(new), **batch),
    )
    assert lines(before, after) == [": its ops changed", *changed.split("; ")]


@BATCHES
def test_a_cast_of_the_state_in_a_folded_loop(batch):
    code = RECURRENCE.format("h").replace("(h, c))", "(h{}, c))")
    heading, *changed = edited(code, "", ".half().float()", **batch)
    assert heading == IN_EACH_LAYER
    assert "+ h = to(constant, cell[0], dtype=float16)" in changed


def test_a_mask_that_an_op_no_longer_gets():
    assert edited("return attention(x, x, x{})[0]", ", padding", "")[:3] == [
        IN_EACH_LAYER,
        "- attention = self.attention(x, x, x, padding)",
        "+ attention = self.attention(x, x, x)",
    ]


def test_autocast_around_a_part_is_told_where_it_starts():
    code = "with torch.autocast('cpu', enabled={}): h = mlp(x); return f(g(h.float()))"
    assert edited(code, False, True)[-3:] == [
        "layers.0.mlp.0: its ops changed; likewise in layers.1–2.mlp.0",
        "- h = linear(input, self.weight, self.bias)",
        "+ h = linear(input, self.weight, self.bias, dtype=bfloat16)",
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
    assert "- h = to(f, dtype=float32)" in lines(before, after)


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


def test_ops_on_a_state_of_zeros_are_no_change_from_two_passes_on():
    code = RECURRENCE.format("h").replace("(h, c))", "(drop(h), c))")
    graphs = [graph_of(code, shape=(2, length)) for length in (2, 3, 12)]
    for before, after in itertools.permutations(graphs, 2):
        assert lines(before, after) == []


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


@pytest.mark.parametrize(
    "fresh", [lambda: torch.randn(4), lambda: torch.from_numpy(torch.ones(4).numpy())]
)
def test_a_longer_loop_on_fresh_inputs_is_no_change(fresh):
    def episode(length):
        model = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 2))
        states = [fresh() for _ in range(length)]
        with record(model) as recording:
            torch.stack([model(each).sum() for each in states]).sum().backward()
        return recording.graph

    assert list(episode(35).diff(episode(10))) == []
