"""One rank sees by itself that its gradients were never averaged. As a script, this is a rank."""

import json
import sys

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks
from torch.nn.parallel import DistributedDataParallel

from fairseq_graphlog import record
from tests.support import docs
from tests.support.callbacks import free_port, leave_rank
from tests.support.runs import command
from tests.support.silent_bugs import chain, labels, lin

SHOWN = docs.section("docs/reference/findings.md", "`not synchronized`")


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


def reduced_functionally(model, optimizer):
    from torch.distributed._functional_collectives import all_reduce

    backward(model.module)
    for weight in model.parameters():
        weight.grad.copy_(all_reduce(weight.grad, "sum", dist.group.WORLD))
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


def reduced_too_early(model, optimizer):
    backward(model)
    with model.no_sync():
        backward(model)
    optimizer.step()


def penalised(model, optimizer):
    backward(model)
    model.module.head.weight.square().sum().backward()
    optimizer.step()


def reduced_in_one_buffer(model, optimizer):
    backward(model.module)
    gradients = [each.grad.data for each in model.parameters()]
    flat = torch.cat([each.flatten() for each in gradients])
    model.process_group.allreduce([flat]).wait()
    for gradient, part in zip(gradients, flat.split([each.numel() for each in gradients])):
        gradient.copy_(part.view_as(gradient))
    optimizer.step()


def gathered_by_hand(model, optimizer):
    backward(model.module)
    for weight in model.parameters():
        both = [torch.empty_like(weight) for _ in range(2)]
        dist.all_gather(both, weight.grad.clone())
        weight.grad = sum(both)
    optimizer.step()


def reduced_by_a_hook(model, optimizer):
    model.register_comm_hook(None, default_hooks.fp16_compress_hook)
    healthy(model, optimizer)


def bypassed_among_collectives(model, optimizer):
    backward(model.module)
    dist.barrier()
    dist.all_reduce(torch.ones(20))
    dist.broadcast(torch.ones(1000), 0)
    dist.all_gather([torch.empty(24, 64) for _ in range(2)], torch.ones(24, 64))
    dist.all_gather_object([None, None], "statistics" * 1000)
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()


def bypassed_beside_other_models(model, optimizer):
    wrapped, plain = DistributedDataParallel(lin()), nn.Sequential(lin(), lin())
    optimizer.add_param_group({"params": wrapped.parameters()})
    other = torch.optim.SGD(plain.parameters(), lr=0.1)
    backward(lambda x: plain(wrapped(model.module(x))))
    for weight in plain.parameters():
        dist.all_reduce(weight.grad)
    other.step()
    optimizer.step()


def static_graph(model, optimizer):
    healthy(model, optimizer)


def bucket_views(model, optimizer):
    accumulated(model, optimizer)


def joined(model, optimizer):
    with model.join():
        healthy(model, optimizer)


OPTIONS = {static_graph: {"static_graph": True}, bucket_views: {"gradient_as_bucket_view": True}}
QUIET = [healthy, accumulated, penalised, static_graph, bucket_views, joined, reduced_by_a_hook]
QUIET += [reduced_by_hand, reduced_in_one_buffer, gathered_by_hand]
QUIET += [reduced_functionally] if torch.__version__ >= "2.4" else []
WARNED = [bypassed, bypassed_and_logged, bypassed_among_collectives, bypassed_beside_other_models]
WARNED += [hooks_lost, reduced_too_early]
EXPECTED = {**dict.fromkeys(QUIET), **dict.fromkeys(WARNED, "warning"), local_sgd: "info"}


def one_rank(file):
    example = {"__name__": "example"}  # it starts the process group
    exec(compile(docs.page("examples/ddp_bypassed.py"), "ddp_bypassed.py", "exec"), example)
    results = {"example": [each.message for each in example["recording"].graph.findings]}
    torch.manual_seed(dist.get_rank())
    methods = dict(vars(dist.ProcessGroup))
    for update in EXPECTED:
        layers = chain(body=lin(), act=nn.Tanh(), head=lin())
        model = DistributedDataParallel(layers, **OPTIONS.get(update, {}))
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
    assert vars(dist.ProcessGroup) == methods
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
    assert results.pop("example") == [docs.blocks(SHOWN, "text")[0].strip()]
    assert results == {
        update.__name__: [[["not synchronized", level]] if level else [], level is not None]
        for update, level in EXPECTED.items()
    }


if __name__ == "__main__":
    one_rank(sys.argv[1])
