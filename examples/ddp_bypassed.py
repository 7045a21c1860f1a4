"""Calls the module inside DistributedDataParallel, so the gradients are never averaged.

Run it with: torchrun --nproc-per-node 2 ddp_bypassed.py
"""

import torch
import torch.distributed as dist

from fairseq_graphlog import record

dist.init_process_group("gloo")
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 4))
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
with record(model) as recording:
    model.module(torch.randn(8, 4)).square().mean().backward()
    optimizer.step()
