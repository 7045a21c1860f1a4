"""A weight that gets a gradient and that no optimizer holds is named by its attribute."""

import copy
import types

import pytest
import torch
from torch import nn

from fairseq_graphlog._checks.optimizer import not_optimized
from fairseq_graphlog._data.observations import Unoptimized
from tests.support.models import line_of
from tests.support.recordings import Sketch
from tests.support.silent_bugs import Step, between, chain, each_of, lin, rows, training

KIND = "not optimized"


def test_only_an_unheld_weight_with_a_gradient_is_blamed():
    sketch = Sketch()
    weights = [sketch.weight("a.w"), sketch.weight("b.w"), sketch.weight("c.w", gradient=None)]
    ops = [sketch.op("linear", sketch.input(), each) for each in weights]
    sketch.loss(sketch.op("add", *ops[:2]))
    sketch.recording.observations.unoptimized += [
        Unoptimized(weights[1], "b.w"),
        Unoptimized(weights[2], "c.w"),
    ]
    ((finding, causes, affected, *_),) = not_optimized(sketch.done())
    assert (finding.affected, causes, affected) == (("b.w",), (ops[1],), (weights[1],))


@pytest.mark.parametrize("earlier_steps", [0, 1])
def test_a_head_that_was_replaced(earlier_steps):
    step = training(chain(body=lin(), head=lin()))
    for _ in range(earlier_steps):
        step.run()
    step.model.head = lin()
    finding = step.only(KIND)
    assert (finding.module, finding.affected) == ("head", ("head.weight", "head.bias"))


def test_a_body_that_was_unfrozen_later():
    model = chain(body=lin().requires_grad_(False), head=lin())
    step = training(model, parameters=[p for p in model.parameters() if p.requires_grad])
    assert step.findings() == ()
    model.requires_grad_()
    assert step.only(KIND).affected == ("body.weight", "body.bias")


def test_an_optimizer_of_another_copy():
    model = chain(body=lin())
    step = training(copy.deepcopy(model), parameters=model.parameters())
    assert step.only(KIND).affected == ("body.weight", "body.bias")


@each_of(
    "make, use, name",
    {
        "list": (lambda: [lin()], lambda it, h: it[0](h), "extra[0].weight"),
        "dict": (lambda: {"de": lin()}, lambda it, h: it["de"](h), "extra['de'].weight"),
        "nested": (lambda: [(lin(),)], lambda it, h: it[0][0](h), "extra[0][0].weight"),
        "object": (lambda: types.SimpleNamespace(a=lin()), lambda it, h: it.a(h), "extra.a.weight"),
        "weights": (lambda: [nn.Parameter(torch.ones(16))], lambda it, h: it[0] * h, "extra[0]"),
        "cast": (lambda: nn.Parameter(torch.ones(16).double()).float(), torch.mul, "extra"),
        "scaled": (lambda: nn.Parameter(torch.ones(16)) / 4, torch.add, "extra"),
        "view": (lambda: nn.Parameter(torch.ones(16))[None], torch.add, "extra"),
        "tensor": (lambda: torch.ones(16, requires_grad=True), torch.mul, "extra"),
    },
)
def test_a_weight_that_torch_does_not_know_of(make, use, name):
    finding = training(between(lambda self, h: use(self.extra, h), extra=make())).only(KIND)
    assert finding.affected[0] == name
    assert name in finding.message


def test_a_layer_that_is_made_in_forward():
    def anew(self, h):
        return lin()(h)  # here

    def once(self, h):
        self.late = lin()
        return self.late(h)

    assert training(between(anew)).only(KIND).source == line_of(anew)
    assert training(between(once)).only(KIND).affected == ("late.weight", "late.bias")


def test_with_a_closure_and_with_a_scheduler():
    model, x = chain(body=lin(), head=lin()), rows()
    optimizer = torch.optim.LBFGS(model.body.parameters(), max_iter=2)
    torch.optim.lr_scheduler.StepLR(optimizer, 1)

    def closure():
        loss = model(x).square().mean()
        loss.backward()
        return loss

    assert Step(model, lambda: optimizer.step(closure)).only(KIND).module == "head"


def test_an_average_of_the_weights_is_no_update_of_them():
    model = chain(body=lin(), head=lin())
    step, average = training(model, parameters=model.body.parameters()), torch.zeros(16)
    run = lambda: (step.run(), average.lerp_(model.head.bias.data, 0.1))  # noqa: E731
    assert Step(model, run).only(KIND).affected == ("head.weight", "head.bias")


def test_a_judge_outside_the_model_is_only_info():
    judge = lin()
    training(chain(body=lin()), lambda out: judge(out).mean()).only(KIND, "info")


def no_step_in_the_block(model):
    model.optimizer = torch.optim.SGD(model.body.parameters(), lr=0.1)
    return lambda: model(rows()).sum().backward()


def another_optimizer_waits(model):
    waiting = torch.optim.Adam(model.head.parameters())
    step = training(model, parameters=model.body.parameters())
    return lambda: (step.run(), waiting)


def by_hand(update):
    def build(model):
        step = training(model, parameters=model.body.parameters())
        return lambda: (step.run(), [update(each) for each in model.head.parameters()])

    return build


def master_copies(model):
    masters = [each.detach().double().requires_grad_() for each in model.parameters()]
    optimizer = torch.optim.SGD(masters, lr=0.1)

    def run():
        model(rows()).sum().backward()
        for master, weight in zip(masters, model.parameters()):
            master.grad = weight.grad.double()
        optimizer.step()
        optimizer.zero_grad()

    return run


def one_flat_parameter(model):
    flat = nn.Parameter(nn.utils.parameters_to_vector(model.parameters()).detach())
    nn.utils.vector_to_parameters(flat, model.parameters())
    return training(model, parameters=[flat]).run


def only_the_input_is_optimized(model):
    image = rows().requires_grad_()
    return training(model, parameters=[image], x=image).run


def weight_norm(model):
    nn.utils.weight_norm(model.head)
    return training(model).run


def a_view_of_a_held_weight(model):
    del model.head.weight
    model.head.weight = model.body.weight.t()
    return training(model).run


@pytest.mark.filterwarnings("ignore:.*weight_norm")
@pytest.mark.parametrize(
    "build",
    [
        no_step_in_the_block,
        another_optimizer_waits,
        by_hand(lambda weight: weight.data.sub_(weight.grad)),
        by_hand(lambda weight: torch.no_grad()(weight.copy_)(weight.grad)),
        by_hand(lambda weight: setattr(weight, "data", weight.data - weight.grad)),
        by_hand(lambda weight: weight.data.add_(weight.grad.sign().numpy().sum().item())),
        master_copies,
        one_flat_parameter,
        only_the_input_is_optimized,
        weight_norm,
        a_view_of_a_held_weight,
    ],
)
def test_weights_that_are_looked_after(build):
    model = chain(body=lin(), head=lin())
    assert Step(model, build(model)).findings() == ()


def test_the_only_trainable_layers_are_not_called_the_model():
    model = chain(norm=nn.LayerNorm(16), head=lin().requires_grad_(False), last=nn.LayerNorm(16))
    finding = training(model, parameters=list(model.head.parameters())).only(KIND)
    assert "norm, last" in finding.message


def test_an_optimizer_for_each_weight_lists_the_weights_once(monkeypatch):
    def listings(layers):
        model, calls = nn.Sequential(*(nn.LayerNorm(16) for _ in range(layers))), []
        optimizers = [torch.optim.SGD([each], lr=0.1) for each in model.parameters()]
        listing = model.parameters
        monkeypatch.setattr(model, "parameters", lambda: calls.append(1) or listing())
        model.forward = lambda x: model[0](x)
        run = lambda: (model(rows()).sum().backward(), [x.step() for x in optimizers])  # noqa: E731
        Step(model, run).only("not run", "info")
        return len(calls)

    assert listings(20) == listings(2)
