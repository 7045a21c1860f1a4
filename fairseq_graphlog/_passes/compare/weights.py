"""Looks for an op's weights in the reference, under any name, whole or as a part of another."""

from __future__ import annotations

from typing import Iterator

import torch
from torch import Tensor, nn

from ..._data import families
from ..._data.graph import Kind
from ..._data.messages import listed
from ..._data.recording import RecordedNode, Recording
from ..._data.walk import upstream_of
from ..passes import is_dense

MISSING = "The reference has no weight with the values of"
_PASSES_ON = families.MOVES | families.CONCATS
_RUN = 8  # neighbouring elements, by which a row is recognised
# Whether an op takes a matrix as (outputs, inputs), rather than the other way round.
_HAS_OUTPUTS_FIRST = {"linear": True, "addmm": False, "matmul": False, "mm": False}


def _weights_read(nodes: list[RecordedNode], index: int) -> list[int]:
    """Return the weights and buffers that an op reads, also through views, casts and joins."""

    def passes_on(source: int) -> bool:
        return nodes[source].kind is not Kind.OP or nodes[source].op in _PASSES_ON

    found = upstream_of(nodes, [index], passes_on)
    return sorted(each for each in found if nodes[each].kind in (Kind.PARAMETER, Kind.CONSTANT))


class Weights:
    """The weights and buffers of one model, and the ops of one pass that read them."""

    def __init__(self, model: nn.Module, recording: Recording) -> None:
        plain = {info.wrapped_name or name: name for name, info in recording.modules.items()}
        named = {}
        for name, tensor in (*model.named_parameters(), *model.named_buffers()):
            module, _, attribute = name.rpartition(".")
            named[f"{plain.get(module, module)}.{attribute}".lstrip(".")] = tensor
        self.tensors = {
            name: x.detach()
            for name, x in named.items()
            if is_dense(x) and x.is_floating_point() and x.numel() and type(x.data) is Tensor
        }
        self._nodes = recording.nodes

    def read_by(self, index: int) -> list[str]:
        names = (_name(self._nodes[each]) for each in _weights_read(self._nodes, index))
        return [name for name in names if name in self.tensors]

    def has_outputs_first(self, name: str) -> bool | None:
        """Tell how a matrix is laid out, if an op that reads it directly gives that away."""
        nodes = self._nodes
        for node in nodes:
            if node.op in _HAS_OUTPUTS_FIRST and any(
                _name(nodes[i]) == name for i, _ in node.inputs
            ):
                return _HAS_OUTPUTS_FIRST[node.op]
        return None


def find_fault(
    name: str, candidate: Weights, reference: Weights, expected: list[str]
) -> str | None:
    """Say what is wrong with a weight, if anything. The reference reads `expected` there."""
    weight = candidate.tensors[name]
    ranked = sorted(reference.tensors, key=lambda other: (other not in expected, other != name))
    matches = [next(_holders(run, reference, ranked), None) for run in _runs(weight)]
    if not any(matches):
        return MISSING
    if not all(matches):
        return f"The reference has only some of the values of {name}"
    other, is_transposed = next(filter(None, matches))
    held = reference.tensors[other]
    layouts = {candidate.has_outputs_first(name), reference.has_outputs_first(other)}
    must_transpose = layouts == {True, False} and weight.dim() == 2
    if must_transpose and not is_transposed:
        return f"{name} should be the transpose of the reference's {other}, and is not"
    if is_transposed and not must_transpose:
        return f"{name} is transposed: the reference holds it the other way round, in {other}"
    alike = [each for each in expected if reference.tensors[each].shape == held.shape]
    if alike and other not in alike:
        return f"{name} holds the reference's {other}, where that reads {listed(alike, 2)}"
    held = held.transpose(0, 1) if is_transposed else held
    if held.shape == weight.shape and (count := int((~_equal(held, weight)).sum())):
        return f"{name} differs from the reference's {other} in {count:,} of its values"
    if held.shape != weight.shape and held.shape[::-1] == weight.shape:
        return f"{name} is the reference's {other} reshaped, where it should be transposed"
    return None


def _name(node: RecordedNode) -> str:
    return node.parameter or ".".join(filter(None, (node.module, node.name)))


def _runs(weight: Tensor) -> list[Tensor]:
    """Return the start of a weight's first, middle and last row."""
    rows = weight.reshape(len(weight), -1) if weight.dim() > 1 else weight.reshape(1, -1)
    return [rows[row, :_RUN] for row in {0, len(rows) // 2, len(rows) - 1}]


def _holders(run: Tensor, reference: Weights, names: list[str]) -> Iterator[tuple[str, bool]]:
    """Yield each weight that holds these values in a row, or (with True) down a column."""
    for name in names:
        held = reference.tensors[name]
        flat = held.reshape(-1)
        starts = _equal(flat, run[0]).nonzero()
        for stride in dict.fromkeys([1, held.shape[-1] if held.dim() == 2 else 1]):
            places = starts + stride * torch.arange(len(run), device=starts.device)
            if _equal(flat[places[places[:, -1] < len(flat)]], run).all(1).any():
                yield name, stride > 1


def _equal(one: Tensor, other: Tensor) -> Tensor:
    """Compare element by element, in the coarser of the two dtypes."""
    dtype = max(one.dtype, other.dtype, key=lambda each: torch.finfo(each).eps)
    return one.to(dtype) == other.to(one.device, dtype)
