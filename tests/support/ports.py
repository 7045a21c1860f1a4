"""A small transformer, a port that shares none of its names, and a version with a cache."""

import copy
import math

import torch
import torch.nn.functional as F
from torch import nn

WIDTH, HEADS = 32, 4


class Block(nn.Module):
    """Batch first, one fused projection, fused attention."""

    def __init__(self):
        super().__init__()
        self.norm1, self.qkv, self.out = (
            nn.LayerNorm(WIDTH),
            nn.Linear(WIDTH, 3 * WIDTH),
            nn.Linear(WIDTH, WIDTH),
        )
        self.norm2, self.up, self.down = (
            nn.LayerNorm(WIDTH),
            nn.Linear(WIDTH, 64),
            nn.Linear(64, WIDTH),
        )

    def forward(self, x, cache=None):
        q, k, v = self.qkv(self.norm1(x)).unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        if cache is not None:
            k, v = cache[:] = (
                [torch.cat(pair, 2) for pair in zip(cache, (k, v))] if cache else (k, v)
            )
        x = x + self.out(
            F.scaled_dot_product_attention(q, k, v, is_causal=cache is None)
            .transpose(1, 2)
            .flatten(2)
        )
        return x + self.down(F.gelu(self.up(self.norm2(x))))


class Reference(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.positions = nn.Embedding(50, WIDTH), nn.Embedding(16, WIDTH)
        self.blocks, self.head = nn.ModuleList(Block() for _ in range(4)), nn.Linear(WIDTH, 50)

    def forward(self, text):
        x = self.embed(text) + self.positions(torch.arange(text.shape[1]))
        for block in self.blocks:
            x = block(x)
        return self.head(x)


class Attention(nn.Module):
    """Time first, three projections, attention by hand."""

    def __init__(self, block, bug):
        super().__init__()
        self.bug, self.o = bug, copy.deepcopy(block.out)
        for name, weight, bias in zip("qkv", block.qkv.weight.chunk(3), block.qkv.bias.chunk(3)):
            setattr(self, name, nn.Linear(WIDTH, WIDTH))
            getattr(self, name).load_state_dict({"weight": weight, "bias": bias})
        if bug == "transposed":
            self.o.weight.data = self.o.weight.data.T.contiguous()

    def forward(self, x):
        length, size = len(x), WIDTH // HEADS
        q, k, v = (
            each(x).view(length, -1, size).transpose(0, 1) for each in (self.q, self.k, self.v)
        )
        scores = q @ k.transpose(1, 2) / math.sqrt(WIDTH if self.bug == "scale" else size)
        mixed = (scores + x.new_full((length, length), -math.inf).triu(1)).softmax(-1) @ v
        return self.o((mixed if self.bug == "view" else mixed.transpose(0, 1)).reshape(x.shape))


class Layer(nn.Module):
    def __init__(self, block, bug):
        super().__init__()
        self.bug, self.first, self.attention = (
            bug,
            copy.deepcopy(block.norm1),
            Attention(block, bug),
        )
        activation = nn.GELU("tanh" if bug == "gelu" else "none")
        self.mlp = copy.deepcopy(nn.Sequential(block.norm2, block.up, activation, block.down))

    def forward(self, x):
        normed = self.first(x)
        x = (normed if self.bug == "residual" else x) + self.attention(normed)
        return x + self.mlp(x)


class Port(nn.Module):
    """The bug is in its third layer."""

    def __init__(self, reference, bug):
        super().__init__()
        self.words, self.places, self.scores = map(
            copy.deepcopy, (reference.embed, reference.positions, reference.head)
        )
        self.stack = nn.Sequential(
            *(Layer(block, i == 2 and bug) for i, block in enumerate(reference.blocks))
        )

    def forward(self, text):
        x = self.words(text.T) + self.places.weight[: text.shape[1], None]
        return self.scores(self.stack(x)).transpose(0, 1)


class Stepwise(Reference):
    """The same weights, one position at a time, as in generation."""

    bug = None

    def forward(self, text):
        caches, scores = [[] for _ in self.blocks], []
        for t in range(text.shape[1]):
            x = self.embed(text[:, t : t + 1]) + self.positions(
                torch.tensor([0 if self.bug == "position" else t])
            )
            for i, block in enumerate(self.blocks):
                x = block(x, [] if self.bug == "cache" and i == 2 else caches[i])
            scores.append(self.head(x))
        return torch.cat(scores, 1)


def text():
    return torch.randint(50, (3, 9))


def ported(bug=None):
    reference = Reference().eval()
    return reference, Port(reference, bug).eval(), text()


def stepwise(bug=None):
    reference, candidate = Reference().eval(), Stepwise().eval()
    candidate.load_state_dict(reference.state_dict())
    candidate.bug = bug
    return reference, candidate, text()


def differs(graph):
    """Return the graph's one finding of a comparison, which must be a warning."""
    (finding,) = (each for each in graph.findings if each.kind == "differs")
    assert finding.level == "warning", finding.message
    return finding


def agrees(graph):
    messages = [each.message for each in graph.findings if each.kind == "differs"]
    assert not messages, messages
    return graph
