"""`compare` passes a faithful port however it is written, and names where another errs."""

import copy
import gc
import math
import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from fairseq_graphlog import compare, load
from fairseq_graphlog._passes.compare.samples import Plan, orders
from tests.support import docs, ports
from tests.support.models import written
from tests.support.pages import column, part
from tests.support.ports import agrees, differs

needs_sdpa = pytest.mark.skipif(
    not hasattr(F, "scaled_dot_product_attention"), reason="this torch has no fused attention"
)
BUGS = {
    "transposed": ("stack.2.attention.o", "linear"),
    "scale": ("stack.2.attention", "div"),
    "view": ("stack.2.attention", "reshape"),
    "gelu": ("stack.2.mlp.2", "gelu"),
    "residual": ("stack.2", "add"),
}


class Fn(nn.Module):
    """Runs a function, which gets the module itself and so its layers."""

    def __init__(self, function, **layers):
        super().__init__()
        self.function = function
        for name, layer in layers.items():
            setattr(self, name, copy.deepcopy(layer))

    def forward(self, *args, **kwargs):
        return self.function(self, *args, **kwargs)


def mlp(depth=3, width=16):
    layers = ((nn.Linear(width, width), nn.Tanh()) for _ in range(depth))
    return nn.Sequential(*(each for pair in layers for each in pair))


def relative(values, reference):
    return float((values.double() - reference).norm() / reference.norm())


@needs_sdpa
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64])
@pytest.mark.parametrize("build", [ports.ported, ports.stepwise])
def test_a_faithful_port_agrees_in_every_module(build, dtype):
    reference, candidate, text = build()
    graph = agrees(compare(reference, candidate.to(dtype), text))
    limit, name = (0.06, "bfloat16") if dtype is torch.bfloat16 else (1e-05, "float32")
    assert f"the tolerance is {limit:g}, for {name}" in graph.summary()
    called = [x for x in graph.modules.values() if x.name != "places"]  # only its weight is read
    assert max(each.difference for each in called) < limit / 3


@needs_sdpa
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("bug", BUGS)
def test_a_slip_is_named_even_if_rounding_is_larger(bug, dtype):
    reference, candidate, text = ports.ported(bug)
    graph = compare(reference, candidate.to(dtype), text)
    finding = differs(graph)
    assert (finding.module, finding.op) == BUGS[bug]
    assert finding.source.startswith("ports.py:")
    assert " in blocks.2" in finding.message  # where the reference last agrees
    assert graph.modules["stack.1"].difference < 1e-6 < 1e-5 < graph.modules["stack.3"].difference


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_a_candidate_on_a_gpu(device, dtype):
    reference, candidate, text = ports.ported()
    with torch.device(device):  # the reference makes its positions on the default device
        agrees(compare(reference.to(device), candidate.to("cuda", dtype), text))
        weight = candidate.stack[2].attention.o.weight
        weight.data = weight.data.T.contiguous()
        assert "o.weight is transposed" in differs(compare(reference, candidate, text)).message


@needs_sdpa
def test_the_differences_are_those_of_the_modules_outputs():
    reference, candidate, text = ports.ported("transposed")
    seen = {}
    names = {"stack.2.attention.o": "blocks.2.out", "stack.3.mlp.1": "blocks.3.up"}
    for model, wanted in ((candidate, names), (reference, names.values())):
        for name in wanted:
            layer = model.get_submodule(name)
            layer.register_forward_hook(lambda _, __, y, name=name: seen.update({name: y.detach()}))
    graph = compare(reference, candidate, text)
    with torch.no_grad():
        whole = relative(candidate(text), reference(text))
    assert graph.modules[""].difference == pytest.approx(whole, rel=1e-4)
    for own, other in names.items():
        exact = relative(seen[own].transpose(0, 1), seen[other])
        assert graph.modules[own].difference == pytest.approx(exact, rel=1e-4)


@needs_sdpa
@pytest.mark.parametrize(("bug", "module"), [("cache", "blocks.2"), ("position", "positions")])
def test_steps_are_compared_with_the_whole(bug, module):
    finding = differs(compare(*ports.stepwise(bug)))
    assert finding.module == module
    assert "(pass 2 of 9)" in finding.message


@needs_sdpa
def test_the_reference_may_be_the_one_in_steps():
    whole, steps, text = ports.stepwise()
    assert agrees(compare(steps, whole, text)).modules["blocks.2"].difference < 1e-6
    whole.blocks[2].up.bias.data += 1
    assert differs(compare(steps, whole, text)).module == "blocks.2.up"


@pytest.mark.parametrize(("size", "axis"), [(4, 1), (5, 1), (1, 0), (2, 0)])
def test_chunks_of_any_size_along_any_axis(size, axis):
    model, x = mlp(), torch.randn(3, 12, 16)
    chunked = Fn(
        lambda m, x: torch.cat([m.net(each) for each in x.split(size, axis)], axis), net=model
    )
    assert agrees(compare(model, chunked, x)).modules["net.2"].difference < 1e-6
    chunked.net[3] = nn.Softsign()
    assert differs(compare(model, chunked, x)).module == "net.3"


def test_a_list_of_steps_is_compared_with_one_tensor():
    model, x = mlp(), torch.randn(3, 5, 16)
    steps = Fn(lambda m, x: [m.net(each) for each in x.unbind(1)], net=model)
    agrees(compare(model, steps, x))
    steps.net[2].bias.data += 0.1
    assert differs(compare(model, steps, x)).module == "net.2"


def test_a_loop_of_cells_against_a_fused_lstm():
    fused, cell = nn.LSTM(8, 8), nn.LSTMCell(8, 8)
    cell.load_state_dict({k[:-3]: v for k, v in fused.state_dict().items()})

    def loop(self, x):
        state, outputs = None, []
        for step in x:
            state = self.cell(step, state)
            outputs.append(state[0])
        return torch.stack(outputs)

    port, x = Fn(loop, cell=cell), torch.randn(6, 3, 8)
    agrees(compare(fused, port, x))
    port.cell.weight_hh.data.mul_(2)
    finding = differs(compare(fused, port, x))
    assert (finding.module, finding.affected) == ("cell", ("cell.weight_hh",))


def test_batch_norm_folded_into_convolutions_in_another_layout():
    model = nn.Sequential(
        *(x for _ in range(3) for x in (nn.Conv2d(4, 4, 1), nn.BatchNorm2d(4), nn.ReLU()))
    )
    for _ in range(3):
        model(torch.randn(8, 4, 5, 6) + 1)
    model.eval()
    layers = []
    for conv, norm in zip(model[::3], model[1::3]):
        fused, linear = nn.utils.fuse_conv_bn_eval(conv, norm), nn.Linear(4, 4)
        linear.load_state_dict({"weight": fused.weight[..., 0, 0], "bias": fused.bias})
        layers += [linear, nn.ReLU()]
    port = Fn(lambda m, x: m.net(x.permute(0, 2, 3, 1)), net=nn.Sequential(*layers))
    x = torch.randn(2, 4, 5, 6)
    assert "the output in another layout" in agrees(compare(model, port, x)).summary()
    assert "round a weight" in agrees(compare(model, copy.deepcopy(port).bfloat16(), x)).summary()
    port.net[3] = nn.LeakyReLU()
    assert differs(compare(model, port, x)).module == "net.3"


def test_a_difference_that_is_undone_is_not_the_one_blamed():
    model, x = mlp(), torch.randn(5, 16)
    port = Fn(
        lambda m, x: m.rest(torch.tanh(m.first(x) * 4 / 4 + 1 - 1)), first=model[0], rest=model[2:]
    )
    port.rest[2].bias.data += 0.5
    assert differs(compare(model, port, x)).module == "rest.4"


def test_of_two_faults_the_earlier_is_named_though_it_is_smaller():
    model = mlp()
    port = copy.deepcopy(model)
    port[0].bias.data *= 1.001
    port[4].weight.data.neg_()
    assert differs(compare(model, port, torch.randn(5, 16))).module == "0"


def test_a_fault_that_a_residual_dilutes_is_traced_back():
    def blocks(self, x):
        x = x + 1e-5 * self.faint(x)
        for _ in range(5):  # each doubles the difference, as rounding errors may grow
            x = 4 * x.sigmoid() * (1 - x.sigmoid()) + 2 * x.sin()
        return x

    model = Fn(blocks, faint=nn.Linear(16, 16))
    port = copy.deepcopy(model)
    port.faint.weight.data *= 1.2
    assert differs(compare(model, port, torch.randn(64, 16), tolerance=2e-6)).module == "faint"


def test_a_fault_in_one_row_of_many_is_found_where_it_begins():
    model = mlp(width=64)
    keep = torch.ones(2048, 1)
    keep[777] = 0
    port = Fn(lambda m, x: m.rest(m.first(x) * keep), first=model[:2], rest=model[2:])
    assert differs(compare(model, port, torch.randn(2048, 64))).op == "mul"


def test_a_port_that_stops_early_or_goes_on():
    model, x = mlp(), torch.randn(5, 16)
    finding = differs(compare(model, model[:-1], x))
    assert (finding.module, finding.op) == ("4", "linear")
    assert "`tanh` in 5" in finding.message  # the reference's next op
    assert differs(compare(model[:-1], model, x)).module == "5"


def test_a_missing_op_is_named_in_the_reference():
    model = mlp()
    port = copy.deepcopy(model)
    port[3] = nn.Identity()
    finding = differs(compare(model, port, torch.randn(5, 16)))
    assert (finding.module, finding.op) == ("4", "linear")
    assert "`tanh` in 3" in finding.message


@pytest.mark.parametrize("move", [lambda y: y.flip(0), lambda y: y.T.reshape(y.shape), torch.t])
def test_the_right_values_in_the_wrong_places_differ(move):
    model = mlp()
    graph = compare(model, Fn(lambda m, x: move(m.net(x)), net=model), torch.randn(16, 16))
    assert differs(graph).module in ("", "net.5")


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda m: m[2].weight.T, "2.weight is transposed"),
        (lambda m: torch.randn(16, 16), "has no weight with the values of 2.weight"),
        (lambda m: m[4].weight, "2.weight holds the reference's 4.weight"),
        (lambda m: m[2].weight + 9 * (torch.arange(256).view(16, 16) == 45), "in 1 of its values"),
    ],
)
def test_a_faulty_weight_is_named(change, words):
    model = mlp()
    port = copy.deepcopy(model)
    port[2].weight.data = change(model).detach().clone()
    finding = differs(compare(model, port, torch.randn(5, 16)))
    assert (finding.module, finding.affected) == ("2", ("2.weight",))
    assert words in finding.message


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("wrap", [nn.DataParallel, getattr(torch.jit, "script", nn.DataParallel)])
def test_a_faulty_weight_is_named_inside_a_wrapper(wrap):
    model = mlp()
    port = copy.deepcopy(model)
    port[2].weight.data = port[2].weight.data.T.clone()
    if torch.cuda.is_available() and wrap is nn.DataParallel:
        pytest.skip("it would move the model")
    finding = differs(compare(model, wrap(port), torch.randn(5, 16)))
    assert finding.affected == ("2.weight",)


@pytest.mark.skipif(not hasattr(torch, "func"), reason="this torch has no vmap")
def test_results_that_cannot_be_sampled_are_not_blamed_as_if_known():
    model, x = mlp(), torch.randn(5, 16)
    port = Fn(lambda m, x: torch.vmap(m.net)(x), net=model)
    agrees(compare(model, port, x))
    port.net[4].bias.data += 1
    assert "whose values cannot be sampled" in differs(compare(model, port, x)).message


def test_a_weight_may_be_stored_transposed_for_another_op():
    model, x = (
        Fn(lambda m, x: (x @ m.w).tanh(), w=nn.Parameter(torch.randn(8, 8))),
        torch.randn(4, 8),
    )
    port = nn.Sequential(nn.Linear(8, 8, bias=False), nn.Tanh())
    port[0].weight.data = model.w.data.T.clone()
    agrees(compare(model, port, x))
    port[0].weight.data = model.w.data.clone()
    assert (
        "0.weight should be the transpose of the reference's w"
        in differs(compare(model, port, x)).message
    )


def test_outputs_are_paired_across_containers_and_signatures():
    layers = {"a": nn.Linear(8, 8), "b": nn.Linear(8, 8)}
    model = Fn(lambda m, x: (m.a(x), m.b(x), x.argmax(1)), **layers)
    port = Fn(
        lambda m, *, rows: {"second": m.b(rows), "first": m.a(rows), "best": rows.argmax(1)},
        **layers,
    )
    x = torch.randn(5, 8)
    graph = agrees(compare(model, port, x, candidate_args={"rows": x}))
    assert "`output['first']` against `output[0]`" in graph.summary()
    port.b.reset_parameters()
    finding = differs(compare(model, port, x, candidate_args={"rows": x}))
    assert (finding.module, finding.message.split()[0]) == ("b", "`output['second']`")


def test_an_output_that_only_one_returns_is_said_to_be_unchecked():
    model = mlp()
    port = Fn(lambda m, x: (m.net(x), x * 3), net=model)
    graph = agrees(compare(model, port, torch.randn(5, 16)))
    assert "Not checked: the candidate's `output[1]`" in graph.summary()


def test_other_inputs_are_named():
    model = mlp()
    graph = compare(model, model, torch.randn(5, 16), candidate_args=torch.randn(5, 16))
    finding = differs(graph)
    assert (finding.module, finding.op) == ("0", "linear")
    assert "`input`" in finding.message


@pytest.mark.parametrize("width", [16, 7])
def test_unrelated_models(width):
    other = nn.Sequential(nn.Linear(16, 9), nn.GELU(), nn.Linear(9, width))
    graph = compare(mlp(), other, torch.randn(5, 16))
    assert "Nothing that they compute corresponds" in differs(graph).message
    assert graph.modules["1"].difference is None


def test_a_model_without_tensors_in_its_result(caplog):
    graph = agrees(compare(mlp(), Fn(lambda m, x: None), torch.randn(5, 16)))
    assert graph.modules[""].difference is None
    assert "nothing corresponds: the candidate returned no tensor" in caplog.text


@pytest.mark.parametrize(
    "noise",
    [lambda m, x: F.dropout(x), lambda m, x: x * random.random(), lambda m, x: x + torch.rand(1)],
)
def test_a_random_model_is_named_and_the_other_is_not_blamed(noise):
    model, x = mlp(), torch.randn(5, 16)
    noisy = nn.Sequential(model[:2], Fn(noise), model[2:])
    finding = differs(compare(noisy, model, x))
    assert (finding.module, finding.op) == ("", "")
    assert "` in 1 at tests/library/test_compare.py:" in finding.message
    finding = differs(compare(model, noisy, x))
    assert finding.module == "1"
    assert "random" in finding.message
    assert "the reference is random" in agrees(compare(noisy, noisy, x)).summary()


def test_an_overflow_in_half_precision_is_blamed_on_the_dtype():
    def norm(self, x):
        return x / (x * x).float().mean(-1, keepdim=True).sqrt().to(x.dtype)

    model = Fn(norm, unused=nn.Linear(1, 1))
    finding = differs(compare(model, copy.deepcopy(model).half(), 1000 * torch.randn(5, 16)))
    assert (finding.op, "corresponds" in finding.message) == ("mul", False)
    assert "In float32 they agree, so float16 is the cause" in finding.message


def test_a_small_fault_under_autocast_is_found():
    model, x = mlp(), torch.randn(5, 16)

    def cast(self, x):
        with torch.autocast("cpu", dtype=torch.bfloat16):
            return self.net(x)

    port = Fn(cast, net=model)
    agrees(compare(model, port, x))
    port.net[3] = Fn(lambda m, x: 1.002 * x.tanh())
    assert differs(compare(model, port, x)).module == "net.3"


def test_masks_and_nans_in_the_same_places_are_no_difference():
    model, x = mlp(), torch.randn(5, 16)

    def masked(fill, model=model):
        return Fn(lambda m, x: m.net(x).masked_fill(x > 1, fill), net=model)

    agrees(compare(masked(-math.inf), masked(-1e9), x))
    agrees(compare(masked(math.nan), masked(math.nan), x))
    assert "a NaN or an infinity" in differs(compare(model, masked(math.nan), x)).message
    other = masked(-1e9)
    other.net[2].bias.data += 0.01
    assert differs(compare(masked(-1e9), other, x)).module == "net.2"


def test_complex_results():
    model = Fn(lambda m, x: torch.fft.rfft(m.net(x)) * 2, net=mlp())
    port = Fn(lambda m, x: torch.fft.rfft(m.net(x)).conj() * 2, net=model.net)
    agrees(compare(model, copy.deepcopy(model), torch.randn(5, 16)))
    assert differs(compare(model, port, torch.randn(5, 16))).op == "conj"


def test_the_tolerance_can_be_set():
    model, x = mlp(), torch.randn(5, 16)
    port = copy.deepcopy(model)
    port[2].bias.data += 1e-3
    assert (
        "the tolerance is 0.1, as given" in agrees(compare(model, port, x, tolerance=0.1)).summary()
    )
    assert differs(compare(model, port, x, tolerance=0)).module == "2"
    agrees(compare(model, model, x, tolerance=0))
    for bad, error in ((-1, ValueError), (math.nan, ValueError), ("1e-3", TypeError)):
        with pytest.raises(error, match="tolerance must be"):
            compare(model, port, x, tolerance=bad)


def test_bad_arguments_and_a_model_that_raises():
    model, x = mlp(), torch.randn(5, 16)
    with pytest.raises(TypeError, match=r"candidate must be a torch\.nn\.Module, not function"):
        compare(model, lambda x: x, x)
    with pytest.raises(TypeError, match=r"does not fit Bilinear\.forward.*candidate_args"):
        compare(model, nn.Bilinear(2, 2, 2), x)
    with pytest.raises(ZeroDivisionError):
        compare(model, Fn(lambda m, x: 1 / 0), x)
    assert model.training


def test_both_models_are_left_as_they_were_and_no_result_is_kept():
    model = nn.Sequential(nn.Linear(16, 16), nn.BatchNorm1d(16), nn.Dropout(), nn.Linear(16, 16))
    port, x = copy.deepcopy(model).bfloat16(), torch.randn(5, 16)
    port[3].bias.data += 1
    before, state = copy.deepcopy([model.state_dict(), port.state_dict()]), torch.get_rng_state()
    graph = compare(model, port, x)
    assert differs(graph).module == "3"
    assert torch.get_rng_state().equal(state)
    for each, saved in zip((model, port), before):
        assert all(module.training for module in each.modules())
        torch.testing.assert_close(each.state_dict(), saved, rtol=0, atol=0)
    gc.collect()
    assert [y for y in gc.get_objects() if type(y) is torch.Tensor and y.shape == (5, 16)] == [x]


@pytest.mark.parametrize("seed", range(20))
def test_a_plan_samples_what_joining_and_permuting_would_give(seed):
    rng = random.Random(seed)
    shape = [rng.randint(2, 5) for _ in range(rng.randint(1, 4))]
    axis = rng.randrange(len(shape))
    pieces = [torch.randn(*shape[:axis], size, *shape[axis + 1 :]) for size in (3, 1, 2)]
    whole = torch.cat(pieces, axis)
    wanted = whole.permute(rng.choice([*orders(whole.shape)]))
    ((own, _),) = Plan([wanted.shape], 40, None).picks
    plan = Plan([x.shape for x in pieces], 40, {whole.numel(): [wanted.shape]})
    sample = torch.empty(plan.piece_of.shape)
    for piece, (indices, places) in zip(pieces, plan.picks):
        sample.view(-1)[places] = piece.take(indices)
    assert any(row.equal(wanted.take(own)) for row in sample)
    assert len(set(own.tolist())) == min(40, whole.numel())


@needs_sdpa
def test_the_differences_are_stored(tmp_path):
    graph = compare(*ports.ported("scale"))
    loaded = load(written(graph, tmp_path))
    assert loaded.findings == graph.findings
    assert loaded.modules["stack.2"].difference == pytest.approx(
        graph.modules["stack.2"].difference
    )


@pytest.mark.full
@needs_sdpa
def test_the_page_colours_and_charts_the_differences(open_page):
    page = open_page(compare(*ports.ported("scale")))
    assert page.input_value("#colour") == "difference"
    fills = [
        part(page, x).locator("rect[fill]").first.get_attribute("fill") for x in ("words", "scores")
    ]
    assert fills == ["#aecdea", "#f28a30"]
    points = page.locator("#chart circle title").all_text_contents()
    assert [x.partition(":")[0] for x in points] == [
        "words",
        *(f"stack.{i}" for i in range(4)),
        "scores",
    ]
    assert float(column(page, "Difference")[0]) > 0.01
    assert "not checked" not in page.inner_text("body").lower()


def test_the_guide_shows_the_real_message():
    section, names = docs.section("docs/guides/compare.md", "Find where a port goes wrong"), {}
    exec(compile(*docs.blocks(section), "example.py", "exec"), names)
    assert [f"{differs(names['graph']).message}\n"] == docs.blocks(section, "text")
