"""Runs a pass that keeps a sample of each op's result, and none of the results.

A sample picks the same elements from two tensors that hold one result in different layouts.
"""

from __future__ import annotations

import collections
import contextlib
import functools
import itertools
import math
import operator
from dataclasses import dataclass, field
from typing import Any, Callable, Collection, Iterator, Mapping, NamedTuple, Sequence, Tuple

import torch
from torch import Tensor, nn

from ..._capture.compat import private
from ..._capture.compat.dispatch import DispatchMode
from ..._capture.ops import PendingOp, tensors_in
from ..._capture.probe import Context, Probe
from ..._data import families
from ..._data.graph import Edge, Kind
from ..._data.recording import RecordedNode, Role
from ..numerics import as_real, sample_indices, take, unravel
from ..sandbox import Pass, Runner, is_dense

Shape = Tuple[int, ...]
ShapesBySize = Mapping[int, Collection[Shape]]

_PERMUTED_AXES = 4  # the first so many; the others stay behind them

FUSED_PROJECTIONS = "multi_head_attention_forward"  # attention with its four linear layers
_KEEPS_VALUES = families.RESHAPES | families.TRANSPOSES | families.COPIES | families.DETACHES


class Subject(NamedTuple):
    """One of the two calls that are compared."""

    runner: Runner
    is_ignored: Callable[[], bool] = lambda: False  # asked while it runs: this part is not compared


class Request(NamedTuple):
    """What to sample in a pass."""

    elements: int  # of each result
    targets: ShapesBySize | None = None  # the reference's shapes, if this is the candidate
    loops: Collection[Sequence[Edge]] = ()  # results to join, as an earlier pass had them
    shapes: Mapping[Edge, Shape] = {}  # in that pass
    opens_attention: bool = False


def sampled_pass(subject: Subject, request: Request, reseed: bool = False) -> Side:
    """Run a pass, and take the samples that are asked for."""
    finished: list[Sampler] = []
    probe = functools.partial(Sampler, request, subject.is_ignored, finished)
    result = subject.runner.run(subject.runner.inputs, reseed=reseed, probe=probe)
    if not finished:
        raise RuntimeError("the probe that samples each op's result failed")
    kept = finished.pop()
    return Side(result, kept.singles, kept.others, ignored=kept.ignored, unreadable=kept.unreadable)


@dataclass(eq=False)
class Sample:
    """Some elements of one result, or of the whole that a loop's results make up."""

    edges: Sequence[Edge]  # one for each piece
    plan: Plan
    values: Tensor  # a row for each of the plan's layouts
    is_inner: bool = False  # of a result inside the op of its edge


@dataclass
class Side:
    """One model's pass, with its samples."""

    result: Pass
    singles: dict[Edge, Sample] = field(default_factory=dict)
    others: list[Sample] = field(default_factory=list)  # of wholes, and from inside fused ops
    ignored: set[int] = field(default_factory=set)  # the nodes that are not to be compared
    unreadable: set[int] = field(default_factory=set)  # and those that cannot be, as under vmap

    @property
    def nodes(self) -> list[RecordedNode]:
        return self.result.recording.nodes

    @property
    def samples(self) -> list[Sample]:
        return [*self.singles.values(), *self.others]

    @functools.cached_property
    def shapes(self) -> ShapesBySize:
        found = collections.defaultdict(set)
        for plan in {sample.plan for sample in self.samples}:
            found[math.prod(plan.shapes[0])].update(plan.shapes)
        return dict(found)

    @functools.cached_property
    def loops(self) -> list[list[Edge]]:
        """The results of each op that ran several times at one place of one module."""
        groups = collections.defaultdict(list)
        for (index, slot), shape in self.result_shapes.items():
            if (node := self.nodes[index]).kind is Kind.OP and all(shape):
                groups[node.module, node.op, node.site, slot].append((index, slot))
        return [edges for edges in groups.values() if len(edges) > 1]

    @functools.cached_property
    def result_shapes(self) -> dict[Edge, Shape]:
        edges = self.result.edges
        return {edges[key]: x for key, x in self.result.shapes.items() if not isinstance(key, str)}

    def size(self, edges: Sequence[Edge]) -> int:
        return sum(math.prod(self.result_shapes[edge]) for edge in edges)

    def is_float(self, edge: Edge) -> bool:
        dtypes = self.nodes[edge[0]].dtypes[edge[1] : edge[1] + 1]
        return any(each.startswith(("float", "bfloat", "complex")) for each in dtypes)

    def origin(self, edge: Edge) -> Edge:
        """Return the result that this one is a mere view or copy of, or else itself."""
        return self._origins.get(edge, edge)

    @functools.cached_property
    def _origins(self) -> dict[Edge, Edge]:
        origins: dict[Edge, Edge] = {}
        for index, node in enumerate(self.nodes):
            if node.op in _KEEPS_VALUES and len(node.inputs) == len(node.shapes) == 1:
                source, slot = edge = node.inputs[0]
                before, after = self.nodes[source].shapes[slot : slot + 1], node.shapes[0]
                # A reshape across axes, as in place of a transpose, scrambles the values.
                if node.op not in families.RESHAPES or (
                    before and fits(before[0] or (), after or ())
                ):
                    origins[index, 0] = origins.get(edge, edge)
        return origins


class Sampler(Probe):
    """Takes the samples that a `Request` asks for."""

    def __init__(
        self,
        request: Request,
        is_ignored: Callable[[], bool],
        finished: list[Sampler],
        context: Context,
    ) -> None:
        super().__init__(context)
        self.singles: dict[Edge, Sample] = {}
        self.others: list[Sample] = []
        self.ignored: set[int] = set()
        self.unreadable: set[int] = set()
        self._request, self._is_ignored, self._finished = request, is_ignored, finished
        self._plans: dict[tuple[Shape, ...], Plan] = {}
        self._pieces: dict[Edge, tuple[Sample, int]] = {}  # those that are still to come
        for edges in request.loops:
            if (plan := self._plan(*(request.shapes[edge] for edge in edges))).shapes:
                whole = Sample(edges, plan, torch.zeros_like(plan.piece_of, dtype=torch.float64))
                self.others.append(whole)
                self._pieces.update({edge: (whole, number) for number, edge in enumerate(edges)})

    def on_tensor(self, edge: Edge, tensor: Tensor, is_view: bool) -> None:
        node = self.context.recording.nodes[edge[0]]
        if self._is_ignored() or node.role is Role.UNINITIALISED:
            self.ignored.add(edge[0])
            return
        if node.kind in (Kind.OP, Kind.INPUT):
            if is_dense(tensor) and private.is_allocated(tensor):
                self._keep(edge, tensor)
            else:
                self.unreadable.add(edge[0])

    def _keep(self, edge: Edge, tensor: Tensor) -> None:
        if tensor.numel() and (sample := self._sample(edge, tensor)):
            self.singles[edge] = sample
        if edge in self._pieces and tensor.shape == self._request.shapes[edge]:
            whole, number = self._pieces[edge]
            indices, places = whole.plan.picks[number]
            whole.values.view(-1)[places] = take(tensor, indices).double()
            del self._pieces[edge]

    def on_op(self, node: RecordedNode, pending: PendingOp, outputs: Sequence[Tensor]) -> None:
        """Run a fused attention again, op by op, so that a hand-written one finds its twins."""
        unfused = _unfused(node.op, pending) if self._request.opens_attention else None
        if unfused is None or self._is_ignored():
            return
        edge = (len(self.context.recording.nodes) - 1, 0)

        def run(func: Any, args: Any, kwargs: Any, frame: Any) -> Any:
            result = func(*args, **kwargs)
            for tensor in tensors_in([result]):
                if tensor.is_floating_point() and tensor.numel():
                    self.others += filter(None, [self._sample(edge, tensor, is_inner=True)])
            return result

        # If it cannot be run again, it stays closed.
        with contextlib.suppress(RuntimeError, TypeError), DispatchMode(run):
            unfused(*pending.args, **pending.kwargs)

    def finish(self, modules: Mapping[str, nn.Module]) -> None:
        incomplete = {whole for whole, _ in self._pieces.values()}
        self.others = [each for each in self.others if each not in incomplete]
        self._finished.append(self)  # a probe that fails never gets here

    def _plan(self, *pieces: Shape) -> Plan:
        if pieces not in self._plans:
            self._plans[pieces] = Plan(pieces, self._request.elements, self._request.targets)
        return self._plans[pieces]

    def _sample(self, edge: Edge, tensor: Tensor, is_inner: bool = False) -> Sample | None:
        tensor = as_real(tensor)
        if not (plan := self._plan(tuple(tensor.shape))).shapes:
            return None
        values = take(tensor, plan.picks[0][0]).view_as(plan.piece_of)
        return Sample([edge], plan, values, is_inner=is_inner)


def _unfused(op: str, pending: PendingOp) -> Callable[..., Any] | None:
    if op == FUSED_PROJECTIONS:
        return pending.op.func
    if op == "scaled_dot_product_attention":
        return _attention_by_hand
    return None


def _attention_by_hand(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """Compute the scores and weights of `scaled_dot_product_attention` as people write them."""
    if enable_gqa:
        key = key.repeat_interleave(query.shape[-3] // key.shape[-3], -3)
    scores = query @ key.transpose(-1, -2) * (query.shape[-1] ** -0.5 if scale is None else scale)
    if is_causal:
        attn_mask = scores.new_ones(scores.shape[-2:], dtype=torch.bool).tril()
    if attn_mask is not None and attn_mask.dtype is torch.bool:
        scores = scores.masked_fill(~attn_mask, -math.inf)
    elif attn_mask is not None:
        scores = scores + attn_mask
    return scores.softmax(-1)


class Plan:
    """Says which elements to sample of a result, in each layout that it could be compared in.

    The result may come in pieces, one for each step of a loop, to be joined along any axis.

    Attributes:
        shapes: The whole result's shape in each layout.
        piece_of: For each layout, the piece that each sampled element lies in.
        picks: For each piece, its flat indices to take, and their flat places in the sample.
    """

    def __init__(self, pieces: Sequence[Shape], count: int, targets: ShapesBySize | None) -> None:
        """With the reference's shapes as `targets`, take each order of axes that fits one."""
        size = sum(map(math.prod, pieces))
        picked = sample_indices(size, count)
        self.shapes: list[Shape] = []
        rows: list[tuple[Tensor, Tensor]] = []
        for parts, axis in _joins(pieces):
            lengths = [part[axis] for part in parts]
            whole = (*parts[0][:axis], sum(lengths), *parts[0][axis + 1 :])
            for order in itertools.islice(orders(whole), 1 if targets is None else None):
                shape = tuple(whole[each] for each in order)
                if targets is None or any(fits(shape, x) for x in targets.get(size, ())):
                    self.shapes.append(shape)
                    rows.append(_split(_unpermuted(picked, whole, order), whole, axis, lengths))
        if rows:
            self.piece_of, indices = map(torch.stack, zip(*rows))
            owners, places = self.piece_of.flatten().sort(stable=True)
            counts = owners.bincount(minlength=len(pieces)).tolist()
            self.picks = [(indices.flatten()[x], x) for x in torch.split(places, counts)]


def orders(shape: Shape) -> Iterator[tuple[int, ...]]:
    """Yield the orders of the axes that give different sequences of elements, its own first."""
    movable = [axis for axis, size in enumerate(shape) if size > 1][:_PERMUTED_AXES]
    for moved in itertools.permutations(movable):
        places = dict(zip(movable, moved))
        yield tuple(places.get(axis, axis) for axis in range(len(shape)))


@functools.lru_cache(maxsize=4096)
def fits(one: Shape, other: Shape) -> bool:
    """Tell whether splitting axes and merging neighbours turns one shape into the other."""
    if math.prod(one) != math.prod(other):
        return False
    ends = sorted({end for x in (one, other) for end in itertools.accumulate(x, operator.mul)})
    return 0 in ends or all(not large % small for small, large in zip(ends, ends[1:]))


def _joins(pieces: Sequence[Shape]) -> Iterator[tuple[Sequence[Shape], int]]:
    """Yield each axis along which the pieces can be joined, with their shapes for that."""
    if len(set(pieces)) == 1:
        yield [(1, *piece) for piece in pieces], 0
    if len(pieces) > 1 and len(set(map(len, pieces))) == 1:
        for axis in range(len(pieces[0])):
            if len({(piece[:axis], piece[axis + 1 :]) for piece in pieces}) == 1:
                yield pieces, axis


def _unpermuted(indices: Tensor, shape: Shape, order: Sequence[int]) -> Tensor:
    """Turn flat indices into `tensor.permute(order)` into flat indices into the tensor."""
    along = dict(zip(order, unravel(indices, [shape[axis] for axis in order])))
    return torch.stack([x * math.prod(shape[axis + 1 :]) for axis, x in along.items()]).sum(0)


def _split(indices: Tensor, shape: Shape, axis: int, lengths: list[int]) -> tuple[Tensor, Tensor]:
    """Return the piece that each flat index of the whole lies in, and the flat index there."""
    inner, sizes = math.prod(shape[axis + 1 :]), indices.new_tensor(lengths)
    ends = sizes.cumsum(0)
    outer, along, within = unravel(indices, (math.prod(shape[:axis]), shape[axis], inner))
    piece = torch.searchsorted(ends, along, right=True)
    return piece, ((outer + 1) * sizes[piece] + along - ends[piece]) * inner + within
