"""A weight that is only logged, averaged or left to another optimizer has lost no gradient."""

import copy

import pytest
import torch
from torch import nn
from torch.optim.swa_utils import AveragedModel

from fairseq_graphlog import record
from tests.support.events import drawn
from tests.support.models import line_of, net
from tests.support.silent_bugs import Step, between, each_of, lin, rows, training


def averaged(update):
    def prepare(model):
        shadows = [each.detach().clone() for each in model.parameters()]
        return lambda: update(shadows, list(model.parameters()))

    return prepare


def for_each(look):
    return lambda model: lambda: [look(each) for each in model.parameters()]


def swa(model):
    average = AveragedModel(model)
    average.update_parameters(model)
    return lambda: average.update_parameters(model)


def loaded(model):
    twin = copy.deepcopy(model)
    return lambda: twin.load_state_dict(model.state_dict())


each_look = each_of(
    "prepare",
    {
        "detach": for_each(lambda p: p.detach().norm().item()),
        "data": for_each(lambda p: p.data.abs().max()),
        "norm": for_each(lambda p: p.norm().item()),
        "histogram": for_each(lambda p: p.flatten().detach().cpu().numpy()),
        "total": lambda model: lambda: torch.stack([p.norm() for p in model.parameters()]).norm(),
        "state_dict": lambda model: model.state_dict,
        "load_state_dict": loaded,
        "lerp_": averaged(lambda old, new: [a.lerp_(b.data, 0.1) for a, b in zip(old, new)]),
        "by hand": averaged(lambda old, new: [0.9 * a + 0.1 * b for a, b in zip(old, new)]),
        "foreach": averaged(torch.no_grad()(torch._foreach_add_)),
        "AveragedModel": swa,
    },
)


@each_look
@pytest.mark.parametrize("is_first", [False, True])
def test_a_skipped_layer_whose_weights_are_looked_at(prepare, is_first):
    model = net(lambda self, x: self.a(x), a=lin(), skipped=lin())
    parts = [training(model).run, prepare(model)]
    with record(model) as recording:
        for part in parts[::-1] if is_first else parts:
            part()
    (finding,) = recording.graph.findings
    assert (finding.kind, finding.level) == ("not run", "info")
    assert (finding.module, finding.affected) == ("skipped", ("skipped.weight", "skipped.bias"))
    assert "did run" not in finding.message
    assert recording.graph.modules["skipped"].status == "not run"
    assert {"skipped.weight", "skipped.bias"} <= set(drawn(recording.graph).parameters)


@each_look
def test_a_look_at_the_weights_hides_no_cut(prepare):
    def forgets(self, h):
        self.norm(h)  # here
        return h

    step = training(between(forgets, norm=nn.LayerNorm(16)))
    look = prepare(step.model)
    finding = Step(step.model, lambda: (step.run(), look())).only("no gradient")
    assert (finding.module, finding.source) == ("norm", line_of(forgets))


def test_weights_that_forward_itself_sums_up():
    def forward(self, x):
        loss = self.a(x).square().mean()
        self.logged = torch.stack([loss, *(p.pow(2).sum() for p in self.parameters())]).detach()
        return loss

    training(net(forward, a=lin(), skipped=lin())).only("not run", "info")


def frozen_by_no_grad(self, x):
    with torch.no_grad():
        h = self.body(x)
    return self.head(h)


def test_a_logged_layer_under_no_grad_stays_frozen():
    step = training(net(frozen_by_no_grad, body=lin(), head=lin()))
    look = for_each(lambda p: p.detach().norm())(step.model)
    assert Step(step.model, lambda: (step.run(), look())).findings() == ()


@each_of(
    "update",
    {
        "in place": lambda old, new: old.data.mul_(0.9).add_(new.data, alpha=0.1),
        "assigned": lambda old, new: setattr(old, "data", 0.9 * old.data + 0.1 * new.data),
        "no_grad": torch.no_grad()(lambda old, new: old.lerp_(new, 0.1)),
    },
)
@pytest.mark.parametrize("is_frozen", [False, True])
def test_a_teacher_that_runs_the_layer_which_its_student_skips(update, is_frozen):
    def forward(self, x):
        for old, new in zip(self.teacher.parameters(), self.student.parameters()):
            update(old, new)
        with torch.no_grad():
            target = self.teacher(x)
        return self.student[0](x) - target

    student = nn.Sequential(lin(), lin())
    teacher = copy.deepcopy(student).requires_grad_(not is_frozen)
    finding = training(net(forward, student=student, teacher=teacher)).only("not run", "info")
    assert finding.affected == ("student.1.weight", "student.1.bias")


def through_data(self, h):
    self.head.weight.data.copy_(self.raw.data)
    return h


def positions(self, h):
    self.table(self.ids)
    return h


@each_of(
    "slip",
    {
        "a detached weight": lambda self, h: h @ self.table.weight.detach(),
        "an edited copy": lambda self, h: h @ self.table.weight.data.clone().mul_(2),
        "weights alone": lambda self, h: (h, (self.raw @ self.table.weight).mean().item())[0],
        "written to another": through_data,
        "no batch in it": positions,
        "only logged": lambda self, h: (h, (h @ self.raw).mean().item())[0],
        "noise": lambda self, h: (h, (torch.randn(4, 16) @ self.raw).mean().item())[0],
    },
)
def test_a_weight_that_is_applied_in_vain_is_still_a_warning(slip):
    parts = {"raw": nn.Parameter(torch.eye(16)), "table": nn.Embedding(16, 16)}
    found = training(between(slip, ids=torch.arange(16), **parts)).findings()
    assert [each.kind for each in found if each.level == "warning"] == ["no gradient"]


def gan():
    model = nn.ModuleDict({"generator": lin(), "critic": lin()})
    return model, [torch.optim.SGD(each.parameters(), lr=0.1) for each in model.values()]


def critics_step(model, optimizers):
    def run():
        fake = model.generator(rows()).detach()
        (model.critic(fake).mean() - model.critic(rows()).square().mean()).backward()
        for each in optimizers:
            each.step()

    return Step(model, run)


@pytest.mark.parametrize("steps_inside", [True, False])
def test_a_critics_step_is_info(steps_inside):
    model, (_waiting, critics) = gan()
    finding = critics_step(model, [critics] if steps_inside else []).only("no gradient", "info")
    assert finding.affected == ("generator.weight", "generator.bias")


def test_a_generator_under_no_grad_is_no_finding():
    model, optimizers = gan()
    model.generator.forward = torch.no_grad()(model.generator.forward)
    assert critics_step(model, optimizers[1:]).findings() == ()


def test_a_detach_is_a_warning_if_no_other_optimizer_waits():
    model, optimizers = gan()
    critics_step(model, optimizers).only("no gradient")
    whole = torch.optim.SGD(model.parameters(), lr=0.1)
    critics_step(model, [whole]).only("no gradient")
    critics_step(model, []).only("no gradient")
    model = gan()[0]
    critics_step(model, [torch.optim.SGD(model.critic.parameters(), lr=0.1)]).only("no gradient")
