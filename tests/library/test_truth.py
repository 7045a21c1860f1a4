"""Steps that could be harmed, or drawn wrong: swaps, private values, clipping, unusual layers."""

import copy
import math
import random

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.utils import parametrize, prune

from fairseq_graphlog import record, trace
from fairseq_graphlog._capture.dataflow import table as tensor_table
from tests.support.events import drawn
from tests.support.models import needs_torchscript, net, rows, step


@pytest.mark.skipif(not hasattr(torch.utils, "swap_tensors"), reason="no swap_tensors")
def test_tensors_can_be_swapped_and_keep_their_edges():
    from torch.utils import swap_tensors

    def forward(self, x, y):
        first, second = x * 2, y * 2
        swap_tensors(first, second)
        return self.a(first)

    upstream = drawn(step(net(forward, "a"), rows(), rows())).upstream("output/loss")
    assert upstream & {"input/x", "input/y"} == {"input/y"}


def prunes(self, x):
    if not prune.is_pruned(self):
        prune.random_unstructured(self.a, "weight", 0.25)
    return self.a(x)


def parametrizes(self, x):
    if not parametrize.is_parametrized(self.a):
        parametrize.register_parametrization(self.a, "weight", nn.Tanh())
    return self.a(x)


def counts_anew(self, x):
    self.count = self.count + 1
    return x * self.count


def with_buffer(buffer, forward):
    model = net(forward)
    model.register_buffer("held", buffer)
    return model


STATEFUL = {
    "numpy generator": lambda: net(lambda m, x: x * m.own.random(), own=np.random.default_rng(0)),
    "numpy state": lambda: net(lambda m, x: x * m.own.rand(), own=np.random.RandomState(0)),
    "python generators": lambda: net(lambda m, x: x * m.own[0].random(), own=[random.Random(0)]),
    "plain tensor": lambda: net(lambda m, x: x * m.count.add_(1), count=torch.zeros(4)),
    "tensor in a dict": lambda: net(lambda m, x: x * m.by["a"].add_(1), by={"a": torch.zeros(4)}),
    "replaced tensor": lambda: net(counts_anew, count=torch.zeros(4)),
    "pruning": lambda: net(prunes, "a"),
    "parametrization": lambda: net(parametrizes, "a"),
    "expanded NaNs": lambda: with_buffer(torch.tensor([math.nan]).expand(4), lambda m, x: x + 1),
    "expanded and written": lambda: with_buffer(
        torch.zeros(1).expand(4), lambda m, x: x + m.held[:1].add_(1)
    ),
}


@pytest.mark.parametrize("kind", STATEFUL)
def test_after_trace_a_model_behaves_like_its_untraced_twin(kind):
    x = rows()
    torch.manual_seed(1)
    model = STATEFUL[kind]()
    torch.manual_seed(1)
    twin = STATEFUL[kind]()
    trace(model, x)
    assert list(model.state_dict()) == list(twin.state_dict())
    results = [(torch.manual_seed(2), each(x).tolist())[1] for each in (model, twin)]
    assert results[0] == results[1]


def test_a_generator_whose_calls_take_no_device(monkeypatch):
    """As MPS's before torch 2.4, here lent to the CPU."""
    states = []
    monkeypatch.setattr(torch.cpu, "get_rng_state", lambda: "state", raising=False)
    monkeypatch.setattr(torch.cpu, "set_rng_state", lambda s: states.append(s), raising=False)
    trace(nn.Linear(4, 4), rows())
    assert states == ["state"]


@pytest.mark.parametrize("watch", [step, lambda model, *args: trace(model, args)])
def test_no_value_of_the_batch_is_shown_but_literals_and_settings_are(watch):
    def forward(self, ids, x, salary):
        self.last = x.max().item()
        picked = torch.stack([self.table.weight[i] for i in ids.tolist()])
        h = picked.roll(ids.tolist(), [0, 1]) + x / self.last * salary
        return nn.functional.dropout(h.clamp(max=salary) * 0.125, self.rate)[: int(ids[1])]

    model = net(forward, table=nn.Embedding(40000, 2), rate=0.375)
    graph = drawn(watch(model, torch.tensor([31337, 4242]), torch.tensor([1234.5, 1]), 98765.0))
    shown = " ".join(graph.text(name, "arguments") for name in graph.nodes)
    assert [each for each in ("31337", "4242", "1234", "98765") if each in shown] == []
    assert [
        each for each in ("0.125", "p=0.375", "max=?", "dims=[0, 1]") if each not in shown
    ] == []


def by_hand(model):
    norm = torch.stack([each.grad.norm() for each in model.parameters()]).norm()
    for each in model.parameters():
        each.grad.data.mul_((1 / (norm + 1e-6)).clamp(max=1))
    norm.item()


@pytest.mark.parametrize(
    "clip",
    [
        lambda model: nn.utils.clip_grad_norm_(model.parameters(), 1.0),
        lambda model: nn.utils.clip_grad_value_(model.parameters(), 1.0),
        lambda model: model.zero_grad(set_to_none=False),
        by_hand,
    ],
)
def test_work_on_gradients_is_no_part_of_the_model(clip):
    model, x = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4)), rows()
    usual = drawn(step(copy.deepcopy(model), x))
    with record(model) as recording:
        model(x).sum().backward()
        clip(model)
    assert set(drawn(recording.graph).nodes) == set(usual.nodes)


def test_a_weight_that_is_frozen_for_half_the_step_is_not_frozen_and_hides_nothing():
    def run(cut):
        model = net(lambda self, x: self.c(cut(self.b(x)) + self.a(x)), "a", "b", "c")
        with record(model) as recording:
            for trains in (False, True):
                model.b.requires_grad_(trains)
                model(rows()).sum().backward()
            model.b.requires_grad_(False)
        return recording.graph

    healthy = run(lambda h: h)
    assert (healthy.modules["b"].status, healthy.modules["b"].trainable) == ("ok", 20)
    assert healthy.findings == ()
    assert [each.affected for each in run(torch.detach).findings] == [("b.weight", "b.bias")]


@pytest.mark.skipif(not hasattr(torch, "func"), reason="no torch.func")
def test_per_sample_gradients_are_healthy_and_their_flops_are_all_counted():
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))
    loss = lambda weights, x: torch.func.functional_call(model, weights, (x,)).sum()  # noqa: E731
    with record(model) as recording:
        weights = {name: each.detach() for name, each in model.named_parameters()}
        torch.vmap(torch.func.grad(loss), in_dims=(None, 0))(weights, rows(5))
    assert recording.graph.findings == ()
    assert recording.graph.modules[""].flops == 2 * 5 * 32
    mapped = net(lambda self, x: torch.vmap(torch.vmap(self.a))(x), "a")
    assert trace(mapped, torch.randn(3, 5, 4)).modules[""].flops == 2 * 15 * 16


@pytest.mark.parametrize(
    "pack",
    [
        lambda h: {"mask": h[:, 0] > 0, "states": h},
        lambda h: {"states": [h], "mask": h.detach()[:, :2] * 0},
        lambda h: (h.mean(), torch.tensor([3, 3]), h, h[:, :2]),
    ],
)
def test_a_row_shows_the_main_output(pack):
    assert trace(net(lambda self, x: pack(self.a(x)), "a"), rows()).modules[""].output_shape == (
        3,
        4,
    )


def test_a_list_is_not_taken_for_one_of_our_boxes_by_its_name():
    inner = net(
        lambda self, x: self.bookkeeping[0](x), bookkeeping=nn.ModuleList([nn.Linear(4, 2)])
    )
    assert trace(nn.Sequential(inner), rows()).modules["0.bookkeeping"].output_shape == (3, 2)


@needs_torchscript
@pytest.mark.skipif(torch.__version__ < "2.6", reason="trace sees no inside of TorchScript")
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU, nn.RNN])
def test_flops_of_a_scripted_recurrent_layer(kind):
    layer, x = kind(4, 8, num_layers=2, bidirectional=True), torch.randn(5, 3, 4)
    assert (
        trace(torch.jit.trace(layer, x), x).modules[""].flops == trace(layer, x).modules[""].flops
    )


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "build", [lambda: nn.Linear(4, 8), lambda: nn.LSTM(4, 8), lambda: nn.GRUCell(4, 8)]
)
def test_a_quantized_model_has_its_weights_and_its_flops(build):
    quantize = getattr(pytest.importorskip("torch.ao.quantization"), "quantize_dynamic", None)
    if quantize is None:
        pytest.skip("this torch has no eager quantization")
    model = nn.Sequential(build())
    x = rows()[None] if isinstance(model[0], nn.LSTM) else rows()
    plain, graph = trace(model, x), trace(quantize(model), x)
    for field in ("parameters", "flops"):
        assert getattr(graph.modules["0"], field) == getattr(plain.modules["0"], field)
    nodes = drawn(graph)
    assert set(nodes.parameters.values()) <= nodes.upstream(*nodes.scope("output"))


@pytest.mark.parametrize("experts", ["eager", "grouped_mm", "batched_mm"])
def test_flops_of_grouped_experts(experts):
    transformers = pytest.importorskip("transformers")
    config = transformers.MixtralConfig(
        vocab_size=16, hidden_size=16, intermediate_size=32, num_hidden_layers=1,
        num_attention_heads=2, num_key_value_heads=2, num_local_experts=4, num_experts_per_tok=2,
        experts_implementation=experts,
    )  # fmt: skip
    graph = trace(transformers.MixtralModel(config), {"input_ids": torch.randint(16, (2, 5))})
    assert graph.modules["layers.0.mlp.experts"].flops == 2 * (10 * 2) * 3 * 16 * 32


def test_projections_that_attention_applies_itself_get_a_note():
    attention = net(lambda self, x: self.inner(x, x, x)[0], inner=nn.MultiheadAttention(4, 2))
    assert "of out_proj count under the module that applies" in trace(attention, rows()).summary()


def test_the_index_of_writes_finds_what_a_scan_finds(monkeypatch):
    chance, table = random.Random(0), torch.zeros(6, 5, 4)

    def any_view():
        bounds = (sorted(chance.sample(range(size + 1), 2)) for size in table.shape)
        return table[tuple(chance.choice([slice(*b), b[0], slice(None)]) for b in bounds)]

    def reaching(memory, view):
        cells = torch.arange(table.numel()).view(table.shape)
        mine = cells.as_strided(view.shape, view.stride(), view.storage_offset())
        return {source for source, _ in memory.sources(view, (-1, 0), 0)}, mine

    memory, last_writer = tensor_table.Storage(None, (-1, 0), 0), torch.full(table.shape, -1)
    for number in range(200):
        view = any_view()
        memory.add_write((number, 0), view)
        last_writer.as_strided(view.shape, view.stride(), view.storage_offset()).fill_(number)
        reader = any_view()
        found, cells = reaching(memory, reader)
        assert set(last_writer.flatten()[cells.flatten()].tolist()) <= found
        with monkeypatch.context() as scanning:
            scanning.setattr(tensor_table, "_FEW_WRITES", math.inf)
            assert found <= reaching(memory, reader)[0]


def test_code_that_drives_the_parts_itself_gets_its_inputs_and_results():
    model = net(lambda self, x: x, "encoder", "decoder")
    search = net(
        lambda self, sample: [{"tokens": self.m.decoder(self.m.encoder(sample["x"] + 1))}], m=model
    )
    sample = {"x": rows()}
    with torch.no_grad(), record(model) as recording:
        hypotheses = search.forward(sample)
    graph = drawn(recording.graph)
    assert graph.shapes("output/hypotheses/0/tokens") == [list(hypotheses[0]["tokens"].shape)]
    assert "input/sample/x" in graph.upstream("output/hypotheses/0/tokens")
