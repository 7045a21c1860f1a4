"""One table says which weights an optimizer moves, and its tracker leaves no hook behind."""

import pytest
import torch
from torch import nn

from fairseq_graphlog._probes.updates.optimizers import Holds, MasterCopies, OptimizerTable
from fairseq_graphlog._probes.updates.tracker import UpdateTracker


def with_gradient(size, value=1.0):
    tensor = torch.zeros(size, requires_grad=True)
    tensor.grad = torch.full_like(tensor, value)
    return tensor


def table_of(model):
    table = OptimizerTable()
    table.list_weights([model])
    return table


@pytest.mark.parametrize(
    ("held", "dtype", "kind", "names"),
    [
        (lambda model: [model.bias], torch.float32, Holds.OWN, ["bias"]),
        (lambda model: [with_gradient(20)], torch.float32, Holds.COPIES, ["weight", "bias"]),
        (lambda model: [with_gradient(10)], torch.float32, Holds.UNKNOWN, []),
        # A replaced weight has no gradient, or the zeros that `zero_grad` left.
        (lambda model: [model.bias, torch.ones(16)], torch.bfloat16, Holds.OWN, ["bias"]),
        (lambda model: [with_gradient(20, 0)], torch.float32, Holds.OWN, []),
        (lambda model: [with_gradient(20, 0)], torch.bfloat16, Holds.COPIES, ["weight", "bias"]),
    ],
)
def test_what_a_stepping_optimizer_holds(held, dtype, kind, names):
    model = nn.Linear(4, 4).to(dtype)
    holding = table_of(model).note_step(torch.optim.SGD(held(model), 0.1))
    assert (holding.kind, [each.name for each in holding.weights]) == (kind, names)


def test_a_tensor_that_the_step_read_is_no_copy():
    table, other = table_of(nn.Linear(4, 4)), with_gradient(20)
    table.read.add(id(other))
    assert table.note_step(torch.optim.SGD([other], 0.1)).kind is Holds.OWN


def test_copies_are_unknown_until_they_step_or_a_trainer_names_them():
    model = nn.Linear(4, 4)
    table, optimizer = table_of(model), torch.optim.SGD([with_gradient(4)], 0.1)
    assert table.holding(optimizer).kind is Holds.UNKNOWN
    table.named = [MasterCopies(optimizer.param_groups, [model.bias])]
    for holding in (table.holding(optimizer), table.note_step(optimizer)):
        assert (holding.kind, [each.name for each in holding.weights]) == (Holds.COPIES, ["bias"])


def test_a_tracker_that_is_dropped_in_an_update_unhooks_the_optimizers():
    before = dict(vars(torch.optim.Optimizer))
    tracker = UpdateTracker()
    tracker.listen()
    assert dict(vars(torch.optim.Optimizer)) != before
    del tracker
    assert dict(vars(torch.optim.Optimizer)) == before
