"""What the picture shows, read back from Graphviz's layout."""

import collections
import dataclasses
import random
from pathlib import Path

import pytest
import torch
from torch import nn

from fairseq_graphlog import Graph, load, trace
from fairseq_graphlog._data.messages import InputError, name_range
from fairseq_graphlog._reports.picture import dot, looks
from fairseq_graphlog._reports.picture.layers import Item, find_stacks
from tests.support.models import net, place_of, rows, step
from tests.support.pictures import Picture, needs_graphviz, page_data

pytestmark = needs_graphviz


def block():
    return net(lambda self, x: x + self.down(self.up(x).relu()), "up", "down")


def in_turn(self, x):
    for layer in self.layers:
        x = layer(x)
    return x


def stack(layers, forward=in_turn, **children):
    return net(forward, layers=nn.ModuleList(layers), **children)


def attention_layer():
    def attend(self, query):
        q, k, v = self.q_proj, self.k_proj, self.v_proj
        packed = torch.cat([q.bias, k.bias, v.bias])
        return nn.functional.multi_head_attention_forward(
            *(query, query, query, 4, 1, None, packed, None, None, False, 0.0),
            *(self.out_proj.weight, self.out_proj.bias),
            use_separate_proj_weight=True,
            q_proj_weight=q.weight,
            k_proj_weight=k.weight,
            v_proj_weight=v.weight,
        )[0]

    attention = net(attend, "q_proj", "k_proj", "v_proj", "out_proj")
    return net(lambda self, x: self.fc(x + self.attention(x)), "fc", attention=attention)


def test_the_repeated_layer_is_open_once_and_the_glue_and_a_small_head_are_not():
    def encode(self, tokens):
        x = self.drop(self.embed(tokens) * 2)
        return in_turn(self, x.masked_fill(tokens.eq(1)[..., None], 0))

    children = {"embed": nn.Embedding(9, 4), "drop": nn.Dropout()}
    body = nn.Sequential()
    body.encoder = stack([block() for _ in range(24)], encode, **children)
    head = stack([nn.Linear(4, 4) for _ in range(3)])
    model = net(lambda self, ids: self.head(self.body(ids)), body=body, head=head)
    picture = Picture(trace(model, torch.tensor([[1, 2, 3]])))
    assert picture.frames == ["body.encoder", "layers.0–23 × 24"]
    assert sorted(picture.boxes) == ["add", "down", "embed", "head", "ids", "relu", "result", "up"]
    assert picture.details("layers.0–23 × 24") == "Net · 40 params · 192 FLOPs each"
    assert picture.details("up") == "Linear · 20 params · 96 FLOPs"
    assert {("embed", "up"), ("embed", "add"), ("add", "head")} <= set(picture.arrows)
    assert ("add", "up") not in picture.arrows
    assert not picture.crossed_titles()


def test_a_layer_that_is_spread_over_lists_is_drawn_once():
    def forward(self, x):
        for conv, norm in zip(self.convs, self.norms):
            x = x + norm(conv(x)).relu()
        return x

    convs = nn.ModuleList(nn.Linear(4, 4) for _ in range(30))
    model = net(forward, convs=convs, norms=nn.ModuleList(nn.LayerNorm(4) for _ in convs))
    picture = Picture(trace(model, rows()))
    assert picture.frames == ["× 30"]
    assert sorted(picture.boxes) == ["add", "convs.0–29", "norms.0–29", "relu", "result", "x"]


def test_layers_that_are_numbered_in_their_names_are_stacked_from_three_on():
    def boxes(count):
        layers = collections.OrderedDict((f"fc{n + 1}", nn.Linear(4, 4)) for n in range(count))
        return Picture(trace(nn.Sequential(layers), rows())).boxes[1:-1]

    assert (boxes(2), boxes(12)) == (["fc1", "fc2"], ["fc1–12 × 12"])


def test_experts_stand_side_by_side():
    model = stack(
        [block() for _ in range(16)], lambda self, x: torch.stack([f(x) for f in self.layers])
    )
    picture = Picture(trace(model, rows()), depth=1)
    assert picture.arrows == [
        ("layers.0–15 × 16", "stack"),
        ("stack", "result"),
        ("x", "layers.0–15 × 16"),
    ]
    assert "side by side" in picture.details("layers.0–15 × 16")


@pytest.mark.parametrize(
    ("pack", "label"),
    [
        (lambda xs: {n: {"keys": x} for n, x in enumerate(xs)}, "cache/0–39/keys × 40"),
        (tuple, "cache/0–39 × 40"),
        (lambda xs: {f"layer_{n}": x for n, x in enumerate(xs)}, "cache/layer_0–39 × 40"),
    ],
)
def test_a_cache_is_folded_as_its_layers_are(pack, label):
    def forward(self, x):
        states = []
        for layer in self.layers:
            states.append(x := layer(x))
        return {"logits": self.head(x), "cache": pack(states)}

    model = stack([nn.Linear(4, 4) for _ in range(40)], forward, head=nn.Linear(4, 4))
    layers = "layers.0–39 × 40"
    expected = [("x", layers), (layers, "head"), (layers, label), ("head", "logits")]
    assert Picture(trace(model, rows())).arrows == sorted(expected)


def test_the_outputs_of_different_heads_stay_apart():
    model = net(lambda self, x: (self.a(x), self.b(x), self.c(x)), "a", "b", "c")
    assert len(Picture(trace(model, rows())).boxes) == 7


def test_attention_that_runs_as_one_op_shows_its_projections():
    graph = trace(stack([attention_layer() for _ in range(3)]), torch.randn(3, 2, 4))
    assert "k_proj, out_proj, q_proj, v_proj" in Picture(graph).details("attention")
    picture = Picture(graph, module="layers.1")
    feeding = {start for start, end in picture.arrows if end == "multi_head_attention_forward"}
    assert feeding == {"x", "q_proj", "k_proj", "v_proj", "out_proj"}
    assert "cat" not in picture.boxes
    assert not picture.crossed_titles()


def test_a_modules_inputs_are_named_after_its_arguments():
    mix = net(lambda self, states, memory: self.fc(states) * memory, "fc")
    model = net(lambda self, x: self.mix(self.a(x), memory=self.b(x)), "a", "b", mix=mix)
    graph = trace(model, rows())
    picture = Picture(graph, module="mix")
    assert {("states", "fc"), ("memory", "mul")} <= set(picture.arrows)
    assert picture.details("memory") == "[3, 4] · from b"
    graph._data.modules["mix"].inputs = {}  # as in a file of the first release
    arrows = Picture(graph, module="mix").arrows
    assert {("output of a", "fc"), ("output of b", "mul")} <= set(arrows)


def test_a_tied_weight_says_whose_it_is():
    model = net(lambda self, x: self.head(self.body(self.embed(x))), "embed", "body", "head")
    model.head.weight = model.embed.weight
    picture = Picture(trace(model, rows()))
    assert "tied to embed.weight" in picture.details("head")
    assert ("embed", "head") not in picture.arrows


@pytest.mark.parametrize("kind", ["no gradient", "a kind with no colour"])
def test_the_way_to_a_cause_is_open_and_only_the_cause_stands_out(kind):
    def cut(self, x):
        return x + self.down(self.up(x).detach())  # here

    layers = [net(cut, "up", "down") if n == 4 else block() for n in range(9)]
    data = step(nn.Sequential(stack(layers), nn.Linear(4, 4)), rows())._data
    (finding,) = data.findings
    data.findings = (dataclasses.replace(finding, kind=kind),)
    picture = Picture(Graph(data))
    assert picture.details("detach") == f"cause: {kind} | {place_of(cut)}"
    assert [box for box in picture.boxes if picture.fill(box) == looks.CAUSE] == ["detach"]
    assert picture.caption == finding.message
    assert f"cause inside: {kind}" in Picture(Graph(data), depth=1).details("0")


@pytest.mark.parametrize(
    "forward",
    [
        lambda self, x: self.block(self.drop(self.a(x))),
        lambda self, x: self.block(self.drop(x)) * self.a(x),
        lambda self, x: (h := self.drop(self.a(x))) + self.block(h),
        lambda self, x: x + self.block(self.drop(x)),
    ],
)
@pytest.mark.parametrize("depth", [1, 2])
def test_an_idle_dropout_has_the_arrows_of_a_working_one(forward, depth):
    model = net(forward, "a", drop=nn.Dropout(), block=block())
    working, idle = (Picture(trace(model.train(mode), rows()), depth) for mode in (True, False))
    assert idle.arrows == working.arrows


def dense_block(count, wrap=lambda layer: layer):
    def forward(self, x):
        seen = [x]
        for layer in self.layers:
            seen.append(layer(torch.cat(seen)))
        return seen[-1]

    layers = [wrap(nn.Linear(2 * size, 2)) for size in range(1, count + 1)]
    return trace(stack(layers, forward), torch.ones(2))


@pytest.mark.parametrize("wrap", [lambda x: x, lambda x: nn.Sequential(x, nn.ReLU())])
def test_a_dense_block_loses_its_long_arrows_and_says_so(wrap, tmp_path):
    graph = dense_block(48, wrap)
    picture = Picture(graph)
    assert len(picture.arrows) < 4 * 48
    assert "arrows that skip far ahead are left out" in picture.caption
    assert picture.boxes.count("cat") == 47  # the first joins nothing
    graph.save(tmp_path / "dense.html")
    assert all(page_data(tmp_path / "dense.html")["layouts"])


def test_a_small_dense_block_keeps_every_arrow():
    picture = Picture(dense_block(5))
    assert (sum(end == "cat" for _, end in picture.arrows), picture.caption) == (15, "")


@pytest.mark.parametrize(("limit", "value"), [("LARGEST", 10), ("_TIMEOUT", 1e-6)])
def test_what_would_take_too_long_is_refused_with_the_options_that_help(
    limit, value, monkeypatch, tmp_path
):
    graph = dense_block(5)
    monkeypatch.setattr(dot, limit, value)
    with pytest.raises(InputError, match="smaller --depth or one --module"):
        graph.save(tmp_path / "dense.svg")
    assert not list(tmp_path.iterdir())
    graph.save(tmp_path / "dense.dot")
    graph.save(tmp_path / "dense.html")
    assert None in page_data(tmp_path / "dense.html")["layouts"]


@pytest.mark.parametrize("seed", range(8))
def test_a_path_in_the_picture_is_a_path_in_the_model(seed):
    choose = random.Random(seed)
    reads = {f"m{n}_": choose.sample(range(n + 1), min(n + 1, 2)) for n in range(30)}

    def forward(self, x):
        seen = [x]
        for name, sources in reads.items():
            seen.append(getattr(self, name)(sum((seen[n] * 2).view(3, 4) for n in sources)))
        return torch.stack(seen[1:])

    picture = Picture(trace(net(forward, *reads), rows()))
    names = ["x", *reads]
    expected = collections.defaultdict(set)
    for name, sources in reads.items():
        expected[name] = {each for n in sources for each in (names[n], *expected[names[n]])}
    assert {name: picture.upstream(name) & set(names) for name in reads} == {
        name: expected[name] for name in reads
    }


def test_a_file_of_the_first_release_has_a_picture_and_a_page(tmp_path):
    graph = load(Path(__file__).parents[1] / "formats/v1")
    picture = Picture(graph)
    assert any("no gradient" in picture.details(box) for box in picture.boxes)
    graph.save(tmp_path / "old.html")
    assert all(page_data(tmp_path / "old.html")["layouts"])


@pytest.mark.parametrize(
    ("names", "stacks"),
    [
        ("0 1 2 head", [["0", "1", "2"], ["head"]]),
        ("fc1 fc2", [["fc1"], ["fc2"]]),
        ("fc fc1 fc2 fc3", [["fc"], ["fc1", "fc2", "fc3"]]),
        ("a.0 relu a.1 relu a.2", [["a.0 relu", "a.1 relu"], ["a.2"]]),
    ],
)
def test_like_layers_are_found_among_their_siblings(names, stacks):
    names = names.split()
    found = find_stacks([Item(name, "the same contents") for name in names])
    assert [[" ".join(names[i] for i in layer) for layer in stack] for stack in found] == stacks


@pytest.mark.parametrize(
    ("names", "label"),
    [
        ("relu relu", "relu"),
        ("layers.9.fc1 layers.10.fc1 layers.11.fc1", "layers.9–11.fc1"),
        ("a.0.b.0 a.0.b.1 a.1.b.0 a.1.b.1", "a.0–1.b.0–1"),
        ("args/0 args/2", "args/0, 2"),
        ("up.2 up.1 up.0", "up.2, 1, 0"),
        ("0 2 4 6 8", "0, 2, …, 8"),
        ("keys1 values1 values2", "keys1 … values2"),
    ],
)
def test_a_range_of_names_claims_no_number_that_it_lacks(names, label):
    assert name_range(names.split()) == label


def test_a_stack_whose_layers_differ_in_their_work_gives_the_sum():
    halving = [net(lambda self, x: self.fc(x)[::2], "fc") for _ in range(3)]
    picture = Picture(trace(stack(halving), rows(8)), depth=1)
    assert picture.details("layers.0–2 × 3") == "Net · 60 params · 448 FLOPs in all"


def test_an_op_that_only_a_later_layer_runs_is_drawn_in_the_first():
    def forward(self, x):
        x = self.inner(x)
        return x.t().t() if self.is_last else x

    layers = [net(forward, inner=block(), is_last=number == 2) for number in range(3)]
    model = net(lambda self, x: self.head(self.body(x)), "head", body=stack(layers))
    assert ("add", "head") in Picture(trace(model, rows()), depth=4).arrows


def test_a_choice_is_drawn_in_a_large_model_and_plain_arithmetic_is_not():
    def forward(self, x):
        return in_turn(self, self.gate(x).neg().topk(4).values)

    picture = Picture(trace(stack([block() for _ in range(20)], forward, gate=block()), rows()))
    assert "topk" in picture.boxes and "neg" not in picture.boxes
