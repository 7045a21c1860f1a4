"""One rank sees by itself that its gradients were never averaged. As a script, this is a rank."""

import json
import sys

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from fairseq_graphlog import record
from tests.support import docs
from tests.support.callbacks import free_port, leave_rank
from tests.support.runs import command
from tests.support.silent_bugs import chain, labels, lin

EXAMPLE = docs.section("docs/findings.md", "`not synchronized`")


def backward(call, dtype=torch.float32):
    loss = F.cross_entropy(call(torch.randn(24, 16, dtype=dtype)), labels())
    loss.backward()
    return loss


def healthy(model, optimizer):
    backward(model)
    optimizer.step()


def accumulated(model, optimizer):
    with model.no_sync():
        backward(model)
    healthy(model, optimizer)


def reduced_by_hand(model, optimizer):
    backward(model.module)
    for weight in model.parameters():
        dist.all_reduce(weight.grad)
    optimizer.step()


def bypassed(model, optimizer):
    healthy(model.module, optimizer)


def bypassed_and_logged(model, optimizer):
    dist.all_reduce(backward(model.module).detach())
    optimizer.step()


def hooks_lost(model, optimizer):
    backward(model.double(), torch.float64)
    optimizer.step()


def local_sgd(model, optimizer):
    with model.no_sync():
        healthy(model, optimizer)


EXPECTED = {
    healthy: None,
    accumulated: None,
    reduced_by_hand: None,
    bypassed: "warning",
    bypassed_and_logged: "warning",
    hooks_lost: "warning",
    local_sgd: "info",
}
if torch.__version__ < "2.11":  # its collectives bypass the mode, so any may carry the gradients
    del EXPECTED[bypassed_and_logged]


def one_rank(file):
    example = {"__name__": "example"}  # it starts the process group
    exec(compile(*docs.blocks(EXAMPLE), "example.py", "exec"), example)
    results = {"example": [each.message for each in example["recording"].graph.findings]}
    torch.manual_seed(dist.get_rank())
    for update in EXPECTED:
        model = DistributedDataParallel(chain(body=lin(), act=nn.Tanh(), head=lin()))
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        if dist.get_rank():  # a collective of ours would hang, or pair up with the one below
            update(model, optimizer)
        else:
            with record(model.module if update is bypassed else model) as recording:
                update(model, optimizer)
        weights = [torch.empty_like(model.module.head.bias) for _ in range(2)]
        dist.all_gather(weights, model.module.head.bias.detach())
        if not dist.get_rank():
            findings = [[each.kind, each.level] for each in recording.graph.findings]
            results[update.__name__] = [findings, not torch.equal(*weights)]
    if not dist.get_rank():
        with open(file, "w") as output:
            json.dump(results, output)
    leave_rank()


@pytest.mark.full
def test_the_finding_comes_exactly_when_the_ranks_drift_apart(tmp_path):
    start = ["-m", "torch.distributed.run", "--nproc_per_node", 2, "--master_addr", "127.0.0.1"]
    start += ["--master_port", free_port(), "-m", __name__, tmp_path / "results.json"]
    command("python", *start, folder=tmp_path, env={"GLOO_SOCKET_IFNAME": "lo"}).succeeded()
    results = json.loads((tmp_path / "results.json").read_text())
    assert results.pop("example") == [each.strip() for each in docs.blocks(EXAMPLE, "text")]
    assert results == {
        update.__name__: [[["not synchronized", level]] if level else [], level is not None]
        for update, level in EXPECTED.items()
    }


if __name__ == "__main__":
    one_rank(sys.argv[1])
