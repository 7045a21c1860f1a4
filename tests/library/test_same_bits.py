"""Each way in which watching can change a step, held against an unwatched step bit for bit."""

import ast
import contextlib
import copy
import importlib
import inspect
import random
import textwrap
import types
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.utils.checkpoint import checkpoint

from fairseq_graphlog import record
from fairseq_graphlog._capture.arguments import dropped_arguments
from fairseq_graphlog._capture.ops import Op
from tests.support.events import drawn
from tests.support.models import needs_compile, needs_torchscript, net, rows


def outcome(build, watched):
    torch.manual_seed(0)
    model, x = build(), rows()
    with record(model) if watched else contextlib.nullcontext() as recording:
        result = model(x)
        result.float().sum().backward()
    tensors = [
        result,
        *(p.grad for p in model.parameters()),
        *model.buffers(),
        torch.get_rng_state(),
    ]
    bits = [t if t is None else t.detach().to_dense().double().numpy().tobytes() for t in tensors]
    return bits, recording


def assert_same_bits(build):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        expected, _ = outcome(build, watched=False)
        actual, recording = outcome(build, watched=True)
    assert actual == expected
    return recording.graph


def test_gradients_are_still_summed_in_place():
    def forward(self, x):
        h = self.a(x).clone()
        return (h + h.sin()) * 2

    def sums(watched):
        with torch.autograd.profiler.profile() as profile:
            outcome(lambda: net(forward, "a"), watched)
        return [each.name for each in profile.function_events if each.name.startswith("aten::add")]

    assert sums(watched=True) == sums(watched=False)


@pytest.mark.parametrize("entry", ["__call__", "forward"])
@pytest.mark.parametrize("in_model", [True, False])
@pytest.mark.parametrize("kind", ["encoder", "layer", "attention"])
def test_a_frozen_teacher_keeps_its_fused_path(kind, in_model, entry):
    padding = torch.tensor([[False, False, True], [False, False, False]])

    def build():
        layer = nn.TransformerEncoderLayer(4, 2, 8, batch_first=True)
        teachers = {"encoder": nn.TransformerEncoder(layer, 2), "layer": layer}
        teacher = teachers.get(kind, layer.self_attn).eval().requires_grad_(False)
        call = getattr(teacher, entry)

        def forward(self, x):
            x = torch.stack([x, -x])
            if kind == "attention":
                return self.a(call(x, x, x, key_padding_mask=padding)[0])
            return self.a(call(x, src_key_padding_mask=padding))

        return net(forward, "a", **({"teacher": teacher} if in_model else {}))

    graph = drawn(assert_same_bits(build))
    assert "input/x" in graph.upstream("a/linear")
    if in_model:
        assert graph.ops_of("teacher") <= graph.with_status("frozen")
        assert graph.flops > 2 * 6 * 16  # more than `a` alone
        assert not graph.with_status("not run")


def test_a_fused_module_that_raises_does_not_end_the_recording():
    def forward(self, x):
        with torch.no_grad(), pytest.raises((AssertionError, RuntimeError)):
            self.attention(x[None, :, :3], x[None], x[None])
        return self.a(x)

    attention = nn.MultiheadAttention(4, 2, batch_first=True).eval()
    assert drawn(assert_same_bits(lambda: net(forward, "a", attention=attention))).ops_of("a")


class Tagged(torch.Tensor):
    calls = 0

    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        Tagged.calls += 1
        return super().__torch_function__(func, types, args, kwargs or {})


def subclass(self, x):
    Tagged.calls = 0
    return self.b(self.a(x).as_subclass(Tagged).tanh()) * Tagged.calls


def written_view(self, x):
    base = self.a(x) * 1
    view = base[:2]
    view[0] = 1
    view[0] = 1
    return view.float() + self.b(base).sum()


def view_made_without_grad(self, x):
    base = self.a(x) * 1
    with torch.no_grad():
        view = base[0]
    base.mul_(2)
    return base + view.detach()


def with_autocast(self, x):
    with torch.autocast("cpu", dtype=torch.bfloat16):
        return self.b(self.a(x).relu())


def with_inference_mode(self, x):
    with torch.inference_mode():
        target = self.b(x).mul_(2)
    return self.a(x) * target.clone()


def double_backward(self, x):
    x = x.requires_grad_()
    (slope,) = torch.autograd.grad(self.b(self.a(x).tanh()).sum(), x, create_graph=True)
    return slope**2


def batched_gradients(self, x):
    h = self.a(x).tanh()
    cotangents = torch.ones(2, 3, 4)
    rows_ = torch.autograd.grad(
        h, self.a.bias, cotangents, retain_graph=True, is_grads_batched=True
    )
    return h * rows_[0].sum()


def nested(self, x):
    ragged = torch.nested.nested_tensor([x[:1], x[1:]]) * 2
    return self.a(torch.nested.to_padded_tensor(ragged, 0.0))


def traces_inside(self, x):
    return torch.jit.trace(self.a, x)(x) + self.b(x)


def calls_a_script(self, x):
    return self.b(torch.jit.script(self.a)(x))


def reads_its_locals(self, x):
    names = locals()
    del names["self"]
    h = self.a(x).tanh()
    return h * len(names)


def swaps_a_weight(self, x):
    h = x + self.b.bias.detach().clone()
    torch.utils.swap_tensors(self.b.bias, nn.Parameter(torch.ones(4)))
    return self.a(h) + self.b.bias


def under_another_mode(self, x):
    with Passive():
        h = self.a(x)
    return self.b(h)


class Passive(TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        return func(*args, **(kwargs or {}))


def only_if(condition, forward):
    return pytest.param(
        forward, marks=pytest.mark.skipif(not condition, reason="not in this torch")
    )


def weighted_l1_loss(self, x):
    return F.l1_loss(self.a(x), x, weight=x.abs())


def chain_matmul_out(self, x):
    out = torch.zeros(3, 4)
    torch.chain_matmul(x, torch.eye(4), torch.eye(4), out=out)
    return self.a(out)


def checkpointed(reentrant):
    def block(self, h):
        return F.dropout(self.b(h)[torch.tensor([0, 2])])

    return lambda self, x: checkpoint(block, self, self.a(x), use_reentrant=reentrant)


@pytest.mark.parametrize(
    "forward",
    [
        only_if("weight" in inspect.signature(F.l1_loss).parameters, weighted_l1_loss),
        only_if(hasattr(torch, "chain_matmul"), chain_matmul_out),
        written_view,
        view_made_without_grad,
        subclass,
        nested,
        only_if(hasattr(torch.jit, "trace"), traces_inside),
        only_if(hasattr(torch.jit, "script"), calls_a_script),
        checkpointed(reentrant=True),
        checkpointed(reentrant=False),
        with_autocast,
        with_inference_mode,
        double_backward,
        batched_gradients,
        only_if(hasattr(torch, "func"), lambda self, x: torch.func.vmap(self.a)(x)),
        only_if(
            hasattr(torch, "func"), lambda self, x: torch.func.jacrev(self.a)(x[0]) @ self.b(x[0])
        ),
        lambda self, x: torch.sparse.mm(torch.eye(3).to_sparse(), self.a(x)),
        lambda self, x: F.embedding(torch.tensor([1]), self.a.weight, sparse=True),
        lambda self, x: torch.fft.fft(self.a(x)).abs(),
        lambda self, x: self.lazy(x),
        reads_its_locals,
        only_if(hasattr(torch.utils, "swap_tensors"), swaps_a_weight),
        under_another_mode,
    ],
)
def test_a_watched_step_has_the_same_bits(forward):
    def build():
        lazy = {"lazy": nn.LazyLinear(4)} if "lazy" in forward.__code__.co_names else {}
        return net(forward, "a", "b", **lazy)

    graph = drawn(assert_same_bits(build))
    assert set(graph.parameters.values()) & graph.upstream("output/loss")


@needs_torchscript
def test_an_attention_module_can_be_scripted_during_the_step():
    def forward(self, x):
        return torch.jit.script(self.attention)(x, x, x)[0]

    with record(model := net(forward, attention=nn.MultiheadAttention(4, 2))) as recording:
        model(rows()).sum().backward()
    assert recording.graph.findings == ()


@needs_compile
def test_a_compiled_frozen_teacher_has_the_same_bits():
    def build():
        importlib.import_module("torch._dynamo").reset()
        layer = nn.TransformerEncoderLayer(4, 2, 8, batch_first=True).eval().requires_grad_(False)
        teacher = torch.compile(layer, backend="eager")
        return net(lambda self, x: self.a(self.teacher(x[None])), "a", teacher=teacher)

    assert "input/x" in drawn(assert_same_bits(build)).upstream("a/linear")


@needs_torchscript
def test_a_scripted_function_has_the_same_bits():
    def gelu(x):
        return torch.where(x > 0, x * 0.5 * (1.0 + torch.erf(x / 1.41)), 0.1) % 3 + x

    def build():
        # TorchScript optimises after a first call, which changes the bits by itself.
        scripted = torch.jit.CompilationUnit(textwrap.dedent(inspect.getsource(gelu))).gelu
        return net(lambda self, x: scripted(scripted(scripted(self.a(x)))), "a")

    assert_same_bits(build)


@needs_compile
@pytest.mark.parametrize(
    "backend", ["eager", "aot_eager", pytest.param("inductor", marks=pytest.mark.full)]
)
@pytest.mark.parametrize("how", ["module", "function", "in place"])
def test_compiled_code_stays_whole_and_is_drawn_closed(backend, how):
    def build():
        importlib.import_module("torch._dynamo").reset()
        inner = net(lambda self, x: self.drop(self.c(x)).tanh(), "c", drop=nn.Dropout())
        options = {"backend": backend, "fullgraph": True}
        if how == "module":
            inner = torch.compile(inner, **options)
        elif how == "in place":
            inner.compile(**options)
        call = torch.compile(lambda x: inner(x) * 2, **options) if how == "function" else inner
        return net(lambda self, x: self.b(call(self.a(x))), "a", "b", inner=inner)

    graph = assert_same_bits(build)
    assert graph.findings == ()
    assert set(drawn(graph).parameters.values()) <= drawn(graph).upstream("output/loss")
    assert not drawn(graph).with_status("not run")


def test_a_recursive_model_may_use_all_of_the_stack():
    def forward(self, x, levels=None):
        levels = deepest if levels is None else levels
        return self(self.a(x).tanh(), levels - 1) if levels else x

    for deepest in range(400, 0, -10):  # noqa: B007 - forward reads it
        with contextlib.suppress(RecursionError):
            net(forward, "a")(rows())
            break
    deepest -= 2
    graph = drawn(assert_same_bits(lambda: net(forward, "a")))
    assert "input/x" in graph.upstream("output/loss")


def branch(self, x):
    return torch.cond(x.sum() > 0, lambda h: h.sin(), lambda h: h.cos(), (self.a(x),))


def flex_attention(self, x):
    attend = importlib.import_module("torch.nn.attention.flex_attention").flex_attention
    with torch.no_grad():  # it has no backward pass on a CPU
        heads = x.repeat(1, 4)[None, None]
        attended = attend(heads, heads, heads)
    return self.a(attended[..., :4])


@pytest.mark.skipif(torch.__version__ < "2.6", reason="no higher-order ops on a CPU")
@pytest.mark.parametrize("forward", [branch, flex_attention])
def test_ops_that_compile_themselves_still_run(forward):
    def build():
        importlib.import_module("torch._dynamo").reset()
        return net(forward, "a")

    graph = drawn(assert_same_bits(build))
    assert "a/weight" in graph.upstream("output/loss")
    if forward is branch:  # under no_grad, nothing reveals what a compiled function read
        assert "input/x" in graph.upstream("output/loss")


@needs_compile
def test_our_hooks_do_not_make_compile_warn():
    model = torch.compile(nn.Linear(4, 4), backend="eager")
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*global hooks")
        with record(model) as recording:
            model(rows()).sum().backward()
    assert drawn(recording.graph).scope("input")


def test_one_rank_ddp_has_the_same_bits_and_warns_of_unused_weights(tmp_path, caplog, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    torch.distributed.init_process_group("gloo", f"file://{tmp_path}/store", rank=0, world_size=1)
    try:
        model = net(lambda self, x: self.norm(self.a(x)), "a", "unused", norm=nn.BatchNorm1d(4))
        assert_same_bits(lambda: nn.parallel.DistributedDataParallel(copy.deepcopy(model)))
    finally:
        torch.distributed.destroy_process_group()
    (message,) = [each.message for each in caplog.records if each.levelname == "WARNING"]
    assert "unused (weight, bias)" in message
    assert "Expected to have finished reduction" in message


def torch_functions_that_drop_arguments():
    """Find each Python function of torch that does not hand all its arguments to the mode."""
    for namespace in (F, torch.functional, torch.Tensor, nn.init, torch.autograd):
        for func in vars(namespace).values():
            if (
                not inspect.isfunction(func)
                or "handle_torch_function" not in func.__code__.co_names
            ):
                continue
            tree = ast.parse(textwrap.dedent(inspect.getsource(func.__code__)))
            for call in ast.walk(tree):
                if isinstance(call, ast.Call) and "handle_torch_function" in ast.dump(call.func):
                    passed = [*call.args[2:], *(keyword.value for keyword in call.keywords)]
                    used = {
                        n.id for each in passed for n in ast.walk(each) if isinstance(n, ast.Name)
                    }
                    code = func.__code__
                    names = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
                    starred = bool(code.co_flags & inspect.CO_VARARGS)
                    uses_aliases = not used <= set(code.co_varnames[: len(names) + starred])
                    if set(names) - used and not uses_aliases:
                        yield func, names, used


def test_every_argument_that_torch_drops_is_recovered():
    dropping = list(torch_functions_that_drop_arguments())
    assert dropping or not hasattr(torch, "chain_matmul"), "the scan found nothing"
    for func, names, handed_on in dropping:
        given = {name: object() for name in names}
        frame = types.SimpleNamespace(f_code=func.__code__, f_locals=dict(given), f_back=None)
        kwargs = {name: given[name] for name in names if name in handed_on}
        assert {**kwargs, **dropped_arguments(Op(func), (), kwargs, frame)} == given, func


def random_program(seed):
    """Return a forward of random views, in-place writes and ops that hand their input back."""
    steps = [
        lambda a, b: a[1:],
        lambda a, b: a.t(),
        lambda a, b: a.narrow(0, 0, 1),
        lambda a, b: a.view_as(a),
        lambda a, b: a.float(),
        lambda a, b: a.contiguous(),
        lambda a, b: F.dropout(a, 0.5, training=False),
        lambda a, b: a.detach(),
        lambda a, b: a * 1.1 + (b * 0.3).sum(),
        lambda a, b: a.mul_(1.3),
        lambda a, b: a.add_((b * 0.7).sum()),
        lambda a, b: a.__setitem__(0, 1) or a,
        lambda a, b: a.__setitem__(slice(1), (b * 0.9).sum()) or a,
        lambda a, b: a[a > 0].sum().expand(2, 2).clone(),
        lambda a, b: nn.Identity()(a),
    ]

    def forward(self, x):
        rng = random.Random(seed)
        values = [self.a(x) * 1, self.b(x)]
        for _ in range(rng.randint(5, 20)):
            result = rng.choice(steps)(rng.choice(values), rng.choice(values))
            values += [result] if result.numel() else []
        return sum((value * (rng.random() + 0.5)).sum() for value in values)

    return forward


def test_random_programs_of_views_and_writes_have_the_same_bits():
    for seed in range(300):
        graph = assert_same_bits(lambda seed=seed: net(random_program(seed), "a", "b"))
        assert "no gradient" not in [finding.kind for finding in graph.findings], seed
