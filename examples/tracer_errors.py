"""Draws models that `SummaryWriter.add_graph` refuses, each under a tag in runs/errors."""

import torch
from tensorboardX import SummaryWriter
from torch import distributions, nn

from fairseq_graphlog import add_graph

x = torch.randn(2, 4)
helper = nn.Linear(4, 4)  # not a child of any model


class Base(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(4, 4)


class MixedDict(Base):
    error = "Dictionary inputs to traced functions must have consistent type"
    args = ({"features": x, "ntokens": 8},)

    def forward(self, sample):
        return self.layer(sample["features"]) / sample["ntokens"]


class NoneAndText(Base):
    error = "Only Tensors and (possibly nested) Lists, Dicts, and Tuples of Tensors can be traced"
    args = (x, None, "mean")

    def forward(self, x, mask, pooling):
        return getattr(self.layer(x), pooling)(0)


class ReturnsDistribution(Base):
    error = "Tracer cannot infer type of"
    args = (x,)

    def forward(self, x):
        return distributions.Normal(self.layer(x), 1.0)


class ReturnsDict(Base):
    error = "Encountering a dict at the output of the tracer might cause the trace to be incorrect"
    args = (x,)

    def forward(self, x):
        return {"logits": self.layer(x)}


class OutsideWeights(Base):
    error = "Cannot insert a Tensor that requires grad as a constant"
    args = (x,)

    def forward(self, x):
        return helper(self.layer(x))


class BuildsCache(Base):
    """The tracer calls a model twice, and here the first call builds a cache."""

    error = "Tracing failed sanity checks"
    args = (x,)
    offsets = None

    def forward(self, x):
        if self.offsets is None:
            self.offsets = torch.arange(x.shape[1])
        return self.layer(x + self.offsets)


class LazyWeights(Base):
    """It makes a parameter on first use, as a Pyro guide does."""

    error = "Graphs differed across invocations"
    args = (x,)

    def forward(self, x):
        if not hasattr(self, "scale"):
            self.scale = nn.Parameter(torch.ones(4))
        return self.layer(x) * self.scale


if __name__ == "__main__":
    with SummaryWriter("runs/errors") as writer:
        for model in Base.__subclasses__():
            add_graph(writer, model(), model.args, tag=model.__name__)
