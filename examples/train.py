"""A small language model with three bugs, which docs/tutorial.md finds and fixes.

Each token is the one before it plus 1 or 2, by the toss of a coin. So the best loss that an honest
model can reach is ln 2 = 0.69.
"""

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader

VOCABULARY, LENGTH, WIDTH = 32, 16, 32


def sequences(count):
    first = torch.randint(VOCABULARY, (count, 1))
    return (first + torch.randint(1, 3, (count, LENGTH + 1)).cumsum(1)) % VOCABULARY


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm1, self.norm2 = nn.LayerNorm(WIDTH), nn.LayerNorm(WIDTH)
        self.attention = nn.MultiheadAttention(WIDTH, num_heads=4, batch_first=True)
        self.mlp = nn.Sequential(nn.Linear(WIDTH, 64), nn.GELU(), nn.Linear(64, WIDTH))
        self.dropout = nn.Dropout(0.1)

    def forward(self, x, mask):
        h = self.norm1(x)
        x = x + self.attention(h, h, h, attn_mask=mask)[0]
        return x + self.dropout(self.mlp(self.norm2(x)))


class LanguageModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(VOCABULARY, WIDTH)
        self.positions = nn.Embedding(LENGTH, WIDTH)
        self.blocks = nn.ModuleList([Block(), Block()])
        self.head = nn.Linear(WIDTH, VOCABULARY)

    def forward(self, tokens):
        length = tokens.size(1)
        x = self.embed(tokens) + self.positions.weight.data[:length]
        mask = torch.ones(length, length, dtype=torch.bool).triu(2)
        for block in self.blocks:
            x = block(x, mask)
        return self.head(x)


def loss_of(model, batch):
    logits = model(batch[:, :-1])
    return F.cross_entropy(logits.flatten(0, 1), batch[:, 1:].flatten())


@torch.no_grad()
def validate(model, loader):
    model.eval()
    return sum(loss_of(model, batch).item() for batch in loader) / len(loader)


torch.manual_seed(0)
train_loader = DataLoader(sequences(1600), batch_size=32, shuffle=True)
valid_loader = DataLoader(sequences(128), batch_size=32)
model = LanguageModel()
optimizer = torch.optim.Adam(model.parameters(), lr=0.01)

for epoch in range(1, 4):
    for batch in train_loader:
        optimizer.zero_grad()
        loss_of(model, batch).backward()
        optimizer.step()
    print(f"epoch {epoch}: validation loss {validate(model, valid_loader):.2f}")
