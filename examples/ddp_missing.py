"""Trains on several ranks without DistributedDataParallel, so each has a model of its own.

Run it with: fairseq-graphlog run torchrun --nproc-per-node 2 ddp_missing.py
"""

import torch
import torch.distributed as dist

dist.init_process_group("gloo")
model = torch.nn.Linear(4, 4)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for batch in torch.randn(20, 8, 4):
    optimizer.zero_grad()
    model(batch).square().mean().backward()
    optimizer.step()
