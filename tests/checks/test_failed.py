"""A crash names the write that broke a backward pass, and no bystander."""

import re
import threading

import pytest
import torch
from torch import nn

from fairseq_graphlog import load, record
from tests.support.models import net, place_of, written
from tests.support.silent_bugs import between, chain, lin, rows


def crashed(model, run=None):
    with pytest.raises(RuntimeError), record(model) as recording:
        run() if run else model(rows()).square().mean().backward()
    assert "The probe" not in recording.graph.summary()
    return recording.graph


def failure_of(model, run=None):
    (finding,) = crashed(model, run).findings
    assert finding.kind == "failed"
    return finding


def lines_in(finding):
    """Return the lines of this file that a message names: the op's, and then the write's."""
    return re.findall(r"tests/checks/test_failed.py:\d+", finding.message)


def augmented(self, h):
    h = h.sigmoid()
    h += 1  # here
    return h


def activation(self, h):
    h = h.tanh()
    return self.relu(h)  # here


def setitem(self, h):
    h = h.exp()
    h[:, 0] = 0  # here
    return h


def through_a_view(self, h):
    h = h.softmax(-1)
    h.view(-1, 4).t().mul_(2)  # here
    return h


def an_input(self, h):
    out = self.layer(h)
    out += 1
    h *= 2  # here
    return out + h


def among_harmless_ones(self, h):
    mask = torch.ones(24, 16)
    out = h * mask
    out += 1
    h += 1
    mask.data.clamp_(0, 1)
    torch.ones(24, 16).add_(1)
    mask.zero_()  # here
    mask += 1
    return out + h


def after_a_write_to_a_view(self, h):
    h = self.relu(self.layer(h.view(2, 12, 16)))
    h += 1  # here
    return h


def its_own_operand(self, h):
    h[:, :8].mul_(h[:, 8:])  # here
    return h


def a_buffer(self, h):
    h = h * self.scale
    self.scale.mul_(0.9)  # here
    return h


def a_weight(self, h):
    h = self.layer(h)
    with torch.no_grad():
        self.layer.weight.clamp_(-1, 1)  # here
    return h


def out_argument(self, h):
    h = h * self.scale
    torch.add(self.scale, 1, out=self.scale)  # here
    return h


def max_norm(self, h):
    h = h @ self.table.weight
    return h + self.table(torch.arange(24) % 16)  # here


@pytest.mark.parametrize(
    "slip",
    [
        *(augmented, activation, setitem, through_a_view, an_input, among_harmless_ones),
        *(after_a_write_to_a_view, its_own_operand, a_buffer, a_weight, out_argument, max_norm),
    ],
)
def test_the_write_that_broke_the_backward_pass(slip):
    table = nn.Embedding(16, 16, max_norm=1.0)
    model = between(slip, layer=lin(), relu=nn.ReLU(inplace=True), table=table)
    model.register_buffer("scale", torch.ones(16))
    assert lines_in(failure_of(model))[1:] == [place_of(slip)]


@pytest.mark.parametrize("by_grad", [False, True])
def test_a_write_after_the_model_returned(by_grad):
    def run():
        out = model(rows())
        out /= 2  # here
        torch.autograd.grad(out.sum(), model.body.weight) if by_grad else out.sum().backward()

    model = chain(body=lin(), last=nn.Sigmoid())
    finding = failure_of(model, run)
    assert (finding.module, finding.op) == ("last", "sigmoid")
    assert lines_in(finding) == [place_of(run)]  # the sigmoid's line is in another file


def test_an_optimizer_that_steps_between_the_two_passes():
    def run():
        fake = model.generator(rows())
        generators_loss = model.critic(fake).mean()
        model.critic(fake.detach()).mean().backward()
        optimizer.step()  # here
        generators_loss.backward()

    model = nn.ModuleDict({"generator": lin(), "critic": lin()})
    optimizer = torch.optim.Adam(model.critic.parameters())
    torch.optim.lr_scheduler.StepLR(optimizer, 1)
    finding = failure_of(model, run)
    assert (finding.module, lines_in(finding)[1:]) == ("critic", [place_of(run)])
    assert "optimizer" in finding.message


def test_a_write_that_was_not_seen_is_not_guessed():
    def slip(self, h):
        out = h.sigmoid()  # here
        h += 1
        thread = threading.Thread(target=out.add_, args=[1])
        thread.start()
        thread.join()
        return out + h

    assert lines_in(failure_of(between(slip))) == [place_of(slip)]


LATE = (
    "CUDA error: device-side assert triggered\nCUDA kernel errors might be asynchronously "
    "reported at some other API call, so the stacktrace below might be incorrect.\n"
    "For debugging consider passing CUDA_LAUNCH_BLOCKING=1"
)


@pytest.mark.parametrize(
    ("text", "blocking", "is_late"),
    [
        (LATE, "0", True),
        (LATE, "1", False),
        ("CUDA error: CUBLAS_STATUS_EXECUTION_FAILED when calling `cublasSgemm`", "0", True),
        ("CUDA out of memory. Tried to allocate 2.00 GiB", "0", False),
    ],
)
def test_an_error_that_a_device_reports_late(text, blocking, is_late, monkeypatch, caplog):
    def forward(self, x):
        raise RuntimeError(text)

    monkeypatch.setattr("os.environ", {"CUDA_LAUNCH_BLOCKING": blocking})
    (finding,) = crashed(chain(body=lin(), bystander=net(forward))).findings
    assert ("CUDA_LAUNCH_BLOCKING=1" in finding.message) == is_late
    assert finding.module == ("" if is_late else "bystander")
    assert text.splitlines()[0] in caplog.text


def test_a_module_that_crashed_has_no_output_shape(tmp_path):
    inner = net(lambda self, x: self.a(x) @ torch.ones(3, 3), a=lin())
    graph = crashed(nn.Sequential(lin(), nn.Sequential(lin(), inner)))
    for each in (graph, load(written(graph, tmp_path))):
        shapeless = [name for name, module in each.modules.items() if module.output_shape is None]
        assert shapeless == ["", "1", "1.1"]
    assert crashed(between(augmented)).modules[""].output_shape == (24, 16)
