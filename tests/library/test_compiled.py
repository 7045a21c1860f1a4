"""Compiled code does not notice a recording, and is drawn as one true node."""

import contextlib
import copy
import sys

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from fairseq_graphlog import record, trace
from tests.support.events import drawn
from tests.support.models import net, rows, step

pytestmark = [
    pytest.mark.skipif(torch.__version__ < "2.6", reason="no torch.compiler.set_stance"),
    pytest.mark.filterwarnings("ignore"),
]


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


def layers(cut=False):
    def forward(self, x):
        h = self.drop(self.a(x))
        return self.b(h.detach() if cut else h)

    return net(forward, "a", "b", drop=nn.Dropout(0.2))


def in_place(model, **options):
    model.compile(**options)
    return model


def wrapped(model, **options):
    return torch.compile(model, **options)


def inner_in_place(model, **options):
    return nn.Sequential(nn.Linear(4, 4), in_place(model, **options), nn.Linear(4, 4))


def function(model, **options):
    compiled = torch.compile(lambda x: model(x), **options)
    return net(lambda self, x: compiled(x), inner=model)


def recomputed(model, **options):
    def forward(self, x):
        return checkpoint(self.inner, self.first(x), use_reentrant=False)

    return net(forward, "first", inner=wrapped(model, **options))


def gradients(model, x, run):
    torch.manual_seed(1)
    model.zero_grad()
    graph = run(model, x)
    return [each.grad.tolist() for each in model.parameters()], graph


@pytest.mark.parametrize("way", [in_place, wrapped, inner_in_place, function, recomputed])
@pytest.mark.parametrize(
    "backend", ["eager", "aot_eager", pytest.param("inductor", marks=pytest.mark.full)]
)
def test_ten_recordings_compile_nothing_and_keep_the_bits(way, backend):
    model, x = way(layers(), backend=backend, fullgraph=True), rows()
    usual, _ = gradients(model, x, lambda model, x: model(x).sum().backward())
    with torch.compiler.set_stance("fail_on_recompile"):
        for _ in range(10):
            watched, graph = gradients(model, x, step)
            assert watched == usual
    nodes = drawn(graph)
    assert len(nodes.parameters) == len(usual)
    assert {*nodes.scope("input"), *nodes.parameters.values()} <= nodes.upstream("output/loss")
    assert graph.findings == ()
    assert "_orig_mod" not in graph.summary() + "".join(nodes.nodes)
    assert sys.getprofile() is None


@pytest.mark.parametrize("way", [in_place, wrapped, function])
def test_what_a_recording_compiled_serves_the_later_steps(way):
    model = way(layers(), backend="aot_eager")
    step(model, rows())
    with torch.compiler.set_stance("fail_on_recompile"):
        model(rows()).sum().backward()
    assert all(each.grad is not None for each in model.parameters())


def test_a_fused_layer_compiled_in_place():
    model = in_place(nn.TransformerEncoderLayer(4, 2, 4, batch_first=True), backend="eager")
    graph = step(model, rows()[None])
    assert "input/src" in drawn(graph).upstream("output/loss")


@pytest.mark.parametrize("way", [in_place, wrapped])
def test_it_has_the_plain_models_modules_and_no_false_zeros(way):
    plain = layers()
    model = way(copy.deepcopy(plain), backend="aot_eager")
    usual, opened, closed = trace(plain, rows()), trace(model, rows()), step(model, rows())
    for name, each in usual.modules.items():
        assert (opened.modules[name].flops, opened.modules[name].type) == (each.flops, each.type)
        assert (closed.modules[name].parameters, closed.modules[name].status) == (
            each.parameters,
            "ok",
        )
    assert closed.modules["a"].flops is closed.modules["a"].forward_ms is None
    assert closed.modules[""].forward_ms > 0
    assert closed.modules[""].flops is None
    assert "FLOPs not counted for: Net" in closed.summary()


@pytest.mark.parametrize("backend", ["eager", "aot_eager"])
def test_a_cut_inside_is_found(backend):
    (finding,) = step(wrapped(layers(cut=True), backend=backend), rows()).findings
    assert finding.affected == ("a.weight", "a.bias")


def test_a_compiled_function_under_no_grad_keeps_its_edges():
    square = torch.compile(lambda x: x * x, backend="eager")
    model = net(lambda self, x: self.a(torch.no_grad()(square)(x)), "a")
    assert "input/x" in drawn(step(model, rows())).upstream("output/loss")


def test_a_frozen_module_whose_forward_is_compiled_did_run():
    teacher = layers().requires_grad_(False)
    teacher.forward = torch.compile(teacher.forward, backend="eager")
    graph = step(nn.Sequential(teacher, nn.Linear(4, 4)), rows())
    assert [graph.modules[name].status for name in ("0.a", "0.drop")] == ["frozen", "frozen"]


def test_the_modules_in_a_compiled_function_have_no_false_zeros():
    graph = step(function(layers(), backend="aot_eager"), rows())
    for name in ("inner", "inner.a", "inner.drop"):
        assert (graph.modules[name].status, graph.modules[name].flops) == ("ok", None)


def test_a_step_that_is_compiled_whole_says_that_nothing_was_seen(caplog):
    model = layers()
    whole_step = torch.compile(lambda x: model(x).sum().backward(), backend="aot_eager")
    with record(model) as recording:
        whole_step(rows())
    assert model.a.weight.grad is not None
    for each in recording.graph.modules.values():
        assert (each.status, each.flops, each.kept_bytes) == ("ok", None, None)
    assert "Nothing was seen of the model" in caplog.text
    assert "0 FLOPs" not in recording.graph.summary()


def test_compiled_code_around_the_model_hides_no_skipped_layer():
    model = net(lambda self, x: self.a(x), "a", "spare", idle=nn.ReLU())
    loss = torch.compile(lambda h: h.square().sum(), backend="aot_eager")
    with record(model) as recording:
        loss(model(rows())).backward()
        torch.compile(lambda: model.a.bias.data.mul_(2), backend="eager")()
    assert [each.status for each in recording.graph.modules.values()][2:] == ["not run"] * 2
    assert "Nothing was seen" not in recording.graph.summary()


def by_config(backend):
    with torch._dynamo.config.patch(compiled_autograd=True):
        compiled = torch.compile(lambda loss: loss.backward(), backend=backend)
    return torch._dynamo.config.patch(compiled_autograd=True)(compiled)


def by_context(backend):
    def backward(loss):
        with torch._dynamo.compiled_autograd._enable(torch.compile(backend=backend)):
            loss.backward()

    return backward


def eager_autograd(backend):
    return torch.compile(lambda loss: loss.backward(), backend=backend)


@pytest.mark.parametrize("way", [by_config, by_context, eager_autograd])
def test_a_compiled_backward_pass_meets_no_hook_of_ours(way):
    def run(watch):
        torch.compiler.reset()
        torch.manual_seed(0)
        model, graphs = layers(), []
        backward = way(lambda graph, _: graphs.append(graph.code) or graph.forward)
        with watch(model) as recording:
            backward(model(rows()).square().sum())
        return ([each.grad.tolist() for each in model.parameters()], graphs), recording

    (usual, _), (watched, recording) = run(contextlib.nullcontext), run(record)
    assert watched == usual
    assert recording.graph.findings == ()
    assert recording.graph.modules["a"].flops == 96
    assert ("compiled autograd" in recording.graph.summary()) == (way is not eager_autograd)


def test_a_mode_of_the_users_stays_on_top():
    model, x = wrapped(layers(), backend="eager"), rows()
    with record(model), torch.device("cpu"):
        model(x)
    assert torch.overrides._get_current_function_mode_stack() == []


def test_an_error_inside_leaves_nothing_behind():
    model = wrapped(layers(), backend="eager")
    with pytest.raises(RuntimeError), record(model) as recording:
        model(torch.ones(3, 5))
    assert [each.kind for each in recording.graph.findings] == ["failed"]
    assert sys.getprofile() is None
    assert not torch.nn.modules.module._global_forward_hooks


@pytest.mark.parametrize("watch", [step, trace])
def test_the_weights_in_the_branches_of_cond(watch):
    def forward(self, x):
        return self.b(torch.cond(x.sum() > 0, lambda x: self.a(x), lambda x: self.a(-x), (x,)))

    graph = watch(net(forward, "a", "b"), rows())
    nodes = drawn(graph)
    assert {"input/x", *nodes.parameters.values()} <= nodes.upstream(*nodes.scope("output"))
    assert graph.findings == ()


def test_flex_attention_is_counted():
    from torch.nn.attention.flex_attention import flex_attention

    model = net(lambda self, x: flex_attention(x, x, x))
    x = torch.randn(2, 3, 8, 16)
    with torch.no_grad(), record(model) as recording:
        model(x)
    for graph in (recording.graph, trace(model, x)):
        assert graph.modules[""].flops == 2 * (2 * 3 * 8) * 8 * (16 + 16)
        assert "input/x" in drawn(graph).upstream("output/result")
