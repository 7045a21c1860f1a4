"""Training in eval mode is a warning. Dropout that is on in eval mode is info."""

import pytest
import torch
from torch import nn
from torch.nn import functional

from fairseq_graphlog._checks.forward import wrong_mode
from tests.support.models import net
from tests.support.recordings import Sketch
from tests.support.silent_bugs import Step, between, chain, each_of, lin, rows, training

KIND = "wrong mode"


@pytest.mark.parametrize(
    ("in_eval", "steps", "levels"),
    [
        ({"", "a", "a.drop"}, True, ["warning"]),
        ({"", "a", "a.drop"}, False, ["info"]),
        ({"a", "a.drop"}, True, ["info"]),
        ({"a.drop"}, True, []),
    ],
)
def test_only_a_whole_model_that_takes_a_step_is_a_warning(in_eval, steps, levels):
    sketch = Sketch()
    weights = [sketch.weight("a.w"), sketch.weight("b.w")]
    sketch.loss(sketch.op("linear", sketch.input(), *weights))
    seen = sketch.recording.observations
    seen.in_eval, seen.switched_off = in_eval, {"a.drop": "dropout"}
    seen.updated = set(weights if steps else ())
    assert [each.finding.level for each in wrong_mode(sketch.done())] == levels


def power(self, h):
    if self.training and self.rate:
        h = functional.dropout(h.abs().pow(self.p) ** self.p, self.rate)
    return h * self.p


def with_layer(layer):
    return chain(body=lin(), layer=layer, head=lin())


@each_of(
    "make, what",
    {
        "dropout": (lambda: nn.Dropout(0.1), "dropout"),
        "batch norm": (lambda: nn.BatchNorm1d(16), "batch norm"),
        "transformer": (lambda: nn.TransformerEncoderLayer(16, 2, 32), "dropout"),
        "function": (
            lambda: net(lambda self, h: functional.dropout(h, 0.1, self.training)),
            "dropout",
        ),
    },
)
def test_a_model_that_trains_in_eval_mode(make, what):
    step = training(with_layer(make()))
    assert step.findings() == ()
    step.model.eval()
    assert f"{what} in layer" in step.only(KIND).message


def test_dropout_on_the_input_counts_too():
    training(chain(drop=nn.Dropout(), head=lin()).eval()).only(KIND)


def test_a_new_head_or_a_wrapper_does_not_hide_it():
    model = with_layer(nn.Dropout()).eval()
    model.head = lin()
    training(model).only(KIND)
    assert training(chain(inner=model)).only(KIND).module == "inner"


def test_the_mode_counts_as_it_was_when_the_model_ran():
    step = training(with_layer(nn.Dropout()))
    validate = torch.no_grad()(lambda: step.model.eval()(rows()))
    assert Step(step.model, lambda: (step.run(), validate())).findings() == ()
    Step(step.model, lambda: (step.run(), step.model.train())).only(KIND)


def test_of_several_models_only_the_one_that_steps_counts():
    generator, critic = with_layer(nn.Dropout()), with_layer(nn.Dropout()).eval()
    critic.optimizer = torch.optim.SGD(critic.parameters(), lr=0.1)
    run = training(generator, lambda out: critic(out).mean()).run
    step = Step({"generator": generator, "critic": critic}, run)
    assert step.findings() == ()
    generator.eval()
    assert step.only(KIND).module == "generator"


@each_of(
    "make",
    {
        "nothing to switch": lambda: with_layer(nn.LayerNorm(16)).eval(),
        "no dropout": lambda: with_layer(nn.Dropout(0)).eval(),
        "a rate of zero": lambda: between(lambda self, h: functional.dropout(h, 0.0, False)).eval(),
        "another p": lambda: with_layer(net(power, p=0.5, rate=0.0)).eval(),
        "another p and a layer": lambda: with_layer(
            net(lambda self, h: self.dropout(h).abs() ** self.p, p=3, dropout=nn.Dropout(0))
        ).eval(),
        "fixed statistics": lambda: with_layer(nn.BatchNorm1d(16).eval()),
        "linear probe": lambda: chain(
            backbone=with_layer(nn.BatchNorm1d(16)).requires_grad_(False), head=lin()
        ).eval(),
    },
)
def test_eval_mode_that_does_no_harm(make):
    assert training(make()).findings() == ()


def test_a_saliency_map_is_no_training():
    model = with_layer(nn.Dropout()).eval()
    x = rows().requires_grad_()
    assert Step(model, lambda: model(x).sum().backward()).findings() == ()


@each_of(
    "drop",
    {
        "default": lambda self, h: functional.dropout(h, 0.5),
        "made in forward": lambda self, h: nn.Dropout()(h),
        "builtin": lambda self, h: torch.dropout(h, 0.5, True),
    },
)
def test_dropout_that_is_on_in_eval_mode(drop):
    model = between(drop)
    step = Step(model, torch.no_grad()(lambda: model(rows())))
    assert step.findings() == ()
    model.eval()
    assert step.only(KIND, "info").op == "dropout"


def test_dropout_that_is_off_in_eval_mode():
    model = with_layer(nn.Dropout(inplace=True)).eval()
    assert Step(model, lambda: model(rows())).findings() == ()
