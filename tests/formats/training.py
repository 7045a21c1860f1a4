"""A small training, with a spike at 40 unless the argument is `healthy` or `diverging`.

`fairseq-graphlog run` made three samples from it: `v1_run` with release 0.3, `v1_parts` with the
first version that stored a run in parts, and `v1_release_0_4`.
"""

import sys
from collections import OrderedDict

import torch
from torch import nn

case = sys.argv[1] if sys.argv[1:] else "spike"
torch.manual_seed(0)
model = nn.Sequential(OrderedDict(body=nn.Linear(8, 8), act=nn.Tanh(), head=nn.Linear(8, 4)))
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
for update in range(400 if case == "diverging" else 100):
    x = torch.randn(64, 8)
    target = x[:, :4] + (30 if (case, update) == ("spike", 40) else 0)
    if case == "diverging":
        target = target * 1.01 ** max(update - 100, 0)
    loss = nn.functional.mse_loss(model(x), target)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
