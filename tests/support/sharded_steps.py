"""One rank of a job that trains a small model in each sharded way, watched and unwatched.

Usage: python -m tests.support.sharded_steps RANK RANKS FOLDER. It pickles what it saw into FOLDER.
"""

import contextlib
import functools
import importlib.util
import pickle
import sys
import traceback
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn

from fairseq_graphlog import record, trace
from tests.support.callbacks import leave_rank


class Block(nn.Module):
    def __init__(self, cut):
        super().__init__()
        self.up, self.down, self.cut = nn.Linear(8, 16), nn.Linear(16, 8), cut

    def forward(self, x):
        h = self.up(x).relu()
        return x + self.down(h.detach() if self.cut else h)


class Model(nn.Module):
    def __init__(self, cut=False):
        super().__init__()
        torch.manual_seed(0)
        self.embed = nn.Embedding(10, 8)
        self.layers = nn.ModuleList([Block(False), Block(cut)])
        self.head = nn.Linear(8, 10, bias=False)
        self.head.weight = self.embed.weight

    def forward(self, tokens):
        x = self.embed(tokens)
        for layer in self.layers:
            x = layer(x)
        return self.head(x)


def nested(wrap, model):
    model.layers = nn.ModuleList(map(wrap, model.layers))
    return wrap(model)


def mesh():
    return dist.device_mesh.init_device_mesh("cpu", (dist.get_world_size(),))


def fully_shard(model):
    from torch.distributed.fsdp import fully_shard

    return nested(functools.partial(fully_shard, mesh=mesh()), model)


def first_fsdp(model, **options):
    from torch.distributed.fsdp import FullyShardedDataParallel

    cpu = torch.device("cpu")
    return nested(functools.partial(FullyShardedDataParallel, device_id=cpu, **options), model)


def fairscale(model, **options):
    from fairscale.nn.data_parallel import FullyShardedDataParallel

    from tests.support import sharded_on_cpu

    sharded_on_cpu.pretend()
    return nested(functools.partial(FullyShardedDataParallel, **options), model)


def tensor_parallel(model):
    from torch.distributed.tensor import parallel

    for layer in model.layers:
        plan = {"up": parallel.ColwiseParallel(), "down": parallel.RowwiseParallel()}
        parallel.parallelize_module(layer, mesh(), plan)
    return model


def checkpointed(model, kind="NO_REENTRANT"):
    from torch.distributed.algorithms._checkpoint import checkpoint_wrapper as wrapping

    kind = wrapping.CheckpointImpl[kind]
    model.layers = nn.ModuleList(wrapping.checkpoint_wrapper(each, kind) for each in model.layers)
    return model


WAYS = {
    "plain": lambda model: model,
    "ddp": functools.partial(nn.parallel.DistributedDataParallel, find_unused_parameters=True),
    "fully_shard": fully_shard,
    "fully_shard of checkpoints": lambda model: fully_shard(checkpointed(model)),
    "fully_shard of reentrant ones": lambda model: fully_shard(checkpointed(model, "REENTRANT")),
    "first fsdp": first_fsdp,
    "first fsdp with original parameters": functools.partial(first_fsdp, use_orig_params=True),
    "tensor parallel": tensor_parallel,
}
if importlib.util.find_spec("fairscale"):  # last, since it patches torch
    WAYS["fairscale"] = fairscale
    WAYS["fairscale unflattened"] = functools.partial(fairscale, flatten_parameters=False)


def train(way, watched, cut=False):
    """Return the losses and this rank's weights after three steps, and the graphs."""
    model = WAYS[way](Model(cut))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, foreach=False)
    tokens = (torch.arange(24).view(4, 6) + (way != "tensor parallel") * dist.get_rank()) % 10
    losses, graphs = [], []
    for number in range(3):
        with record(model) if watched and number < 2 else contextlib.nullcontext() as recording:
            loss = model(tokens).square().mean()
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
        losses.append(loss.item())
        if recording is not None:
            graphs += [recording.graph] + ([trace(model, tokens)] if number else [])
    parts = (getattr(each, "_local_tensor", each) for each in model.parameters())
    return (losses, [each.tolist() for each in parts]), graphs


def main(rank, ranks, folder):
    store = f"file://{folder}/store"
    dist.init_process_group("gloo", init_method=store, rank=int(rank), world_size=int(ranks))
    seen = {}
    for way in WAYS:
        try:
            (bits, graphs), (usual, _) = train(way, True), train(way, False)
            seen[way] = (bits == usual, graphs, train(way, True, cut=True)[1][0])
        except Exception:  # noqa: BLE001 - the test of this way shows it
            seen[way] = traceback.format_exc()
    Path(folder, f"{rank}.pickle").write_bytes(pickle.dumps(seen))
    leave_rank()


if __name__ == "__main__":
    main(*sys.argv[1:])
