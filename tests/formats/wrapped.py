"""Wrapped models. `python tests/formats/wrapped.py FOLDER` writes a graph of each.

It uses only what release 0.1 has, so that a checkout of any release can run it.
"""

import sys

import torch
from tensorboardX import SummaryWriter
from torch import distributed, nn

from fairseq_graphlog import record


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(4, 4), nn.Linear(4, 4)

    def forward(self, x):
        return x + self.down(self.up(x).tanh())


class Net(nn.Module):
    def __init__(self, wrap=lambda block: block):
        super().__init__()
        self.block = wrap(Block())
        self.module = nn.Linear(4, 2)  # the name that several wrappers use
        self.spare = nn.Linear(4, 4)

    def forward(self, x):
        return self.module(self.block(x))


def checkpointed(module):
    from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

    return checkpoint_wrapper(module)


def ddp(module):
    return nn.parallel.DistributedDataParallel(module, find_unused_parameters=True)


def compiled(module):
    return torch.compile(module, backend="eager")


def fsdp(module, **options):
    from torch.distributed.fsdp import FullyShardedDataParallel

    return FullyShardedDataParallel(module, device_id=torch.device("cpu"), **options)


def fairscale(module):
    from fairscale.nn.misc import FlattenParamsWrapper

    return FlattenParamsWrapper(module)


def fully_sharded():
    from torch.distributed.fsdp import fully_shard

    model = Net()
    fully_shard(model.block)
    fully_shard(model)
    return model


MODELS = {
    "data_parallel": lambda: nn.DataParallel(Net()),
    "compiled": lambda: compiled(Net()),
    "compiled_block": lambda: Net(compiled),
    "ddp_and_checkpointed_block": lambda: ddp(Net(checkpointed)),
    "fsdp": lambda: fsdp(Net(fsdp)),
    "fsdp_with_original_parameters": lambda: fsdp(Net(), use_orig_params=True),
    "fairscale": lambda: fairscale(Net()),
    "fully_sharded": fully_sharded,
}


def graph_of(model):
    with record(model) as recording:
        model(torch.randn(8, 4)).sum().backward()
    return recording.graph


def write(folder):
    torch.manual_seed(0)
    distributed.init_process_group("gloo", store=distributed.HashStore(), rank=0, world_size=1)
    with SummaryWriter(folder) as writer:
        for name, build in MODELS.items():
            graph_of(build()).write(writer, tag=name)


if __name__ == "__main__":
    write(sys.argv[1])
