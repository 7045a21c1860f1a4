"""A model's weights, and samples that stand for their values."""

from __future__ import annotations

import functools
import itertools
import math
from typing import Callable, Iterable, NamedTuple, Sequence

import torch
from torch import Tensor, nn

from ..._capture.compat import private, shards, wrappers
from ..._capture.tensors import size_of
from ..summaries import in_memory_order, plain_values

_SAMPLE_SIZE = 4096
_SAMPLE_SHARE = 1 / 256  # of a large weight: a batch may change only a few of an embedding's rows
_COARSER = 15  # for a gradient, of which only the rough size matters. Each element is a cache miss


class Sample(NamedTuple):
    """A copy of evenly spaced elements of a tensor, in float32 or wider."""

    values: Tensor
    total: int  # the tensor's number of elements
    layout: object  # samples with the same one are of the same elements


class Weight:
    """A parameter, or this rank's part of a sharded weight."""

    def __init__(
        self,
        parameter: Tensor,
        module: nn.Module,
        name: str,
        select: Callable[[Tensor], Tensor] | None = None,
    ) -> None:
        self.parameter = parameter  # as an optimizer would hold it
        self.module, self.name = module, name
        self.select = select  # from a shard to this weight's elements
        self.key = id(parameter), id(module), name

    @property
    def is_16_bit(self) -> bool:
        return self.parameter.dtype in (torch.float16, torch.bfloat16)

    @property
    def is_empty(self) -> bool:
        """Tell whether it has no elements, or only other ranks have. ZeRO-3 merely hides them."""
        if self.select is not None:
            return not self.select(self.parameter).numel()
        return not size_of(self.parameter) and shards.partitioned_shape(self.parameter) is None

    def sample(self) -> Sample | None:
        return self._sample(self.parameter, is_coarse=False)

    def sample_gradient(self) -> Sample | None:
        """That of a 16-bit weight has the weight's own elements, to show which rounded away."""
        gradient = self.parameter.grad
        return None if gradient is None else self._sample(gradient, not self.is_16_bit)

    def _sample(self, tensor: Tensor, is_coarse: bool) -> Sample | None:
        if self.select is None:
            return sample_of(tensor, is_coarse)
        part = sample_of(self.select(tensor), is_coarse)
        # While it is gathered, the same slice of a flat parameter holds other weights.
        return part and part._replace(layout=(part.layout, tensor.shape))


def weights_of(models: Iterable[nn.Module]) -> list[Weight]:
    """List the weights of these models, a tied one once."""
    modules = dict.fromkeys(each for model in models for each in model.modules())
    managed = shards.find_managed_weights(map(wrappers.chain_of, modules))
    sharded = [Weight(w.shard, *w.owners[0], w.select) for w in managed if w.is_sharded]
    taken = {(id(module), name) for each in managed for module, name in each.owners}
    plain: dict[int, Weight] = {}
    for module in modules:
        for name, each in private.parameters_of(module).items():
            if not (each is None or (id(module), name) in taken or shards.is_flat(each)):
                plain.setdefault(id(each), Weight(each, module, name))
    return [*plain.values(), *sharded]


def sample_of(tensor: Tensor, is_coarse: bool) -> Sample | None:
    """Return None if the tensor has no dense floating-point values to read."""
    values = None if tensor.is_sparse else plain_values(tensor)
    if values is None or not (
        values.numel() and (values.is_floating_point() or values.is_complex())
    ):
        return None
    spacing = _spacing(values.numel())
    spacing *= _COARSER if is_coarse and spacing > 1 else 1
    picked = in_memory_order(values)[::spacing]
    copy = picked.float() if picked.element_size() < 4 else picked.clone()
    return Sample(copy, values.numel(), (values.shape, values.stride(), values.device, spacing))


def joined(samples: Sequence[Sample | None]) -> Tensor | None:
    """Join the samples that lie on the first one's device."""
    parts = [each.values for each in samples if each is not None]
    return torch.cat([x for x in parts if x.device == parts[0].device]) if parts else None


@functools.lru_cache(maxsize=1024)
def _spacing(count: int) -> int:
    """Return a stride with no factor of any axis, so that all rows and columns take turns."""
    least = max(count // max(_SAMPLE_SIZE, int(count * _SAMPLE_SHARE)), 1)
    return next(each for each in itertools.count(least) if math.gcd(each, count) == 1)
