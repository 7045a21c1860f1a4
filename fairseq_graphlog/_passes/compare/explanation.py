"""Puts into words where a comparison found its difference, and which weight is at fault."""

from __future__ import annotations

import math
from typing import Iterator, NamedTuple, Sequence

import torch
from torch import Tensor, nn

from ..._checks.problems import Culprit, culprit
from ..._data import families
from ..._data.graph import Edge, Kind
from ..._data.messages import listed
from ..._data.recording import RecordedNode, Recording
from ..._data.walk import upstream_of
from ..sandbox import is_dense
from .comparison import RELATED, Comparison, output_edges
from .samples import Sample, Side
from .twins import Twin, Twins

_MISSING = "The reference has no weight with the values of"
_PASSES_ON = families.MOVES | families.CONCATS
_RUN = 8  # neighbouring elements, by which a row is recognised
# Whether an op takes a matrix as (outputs, inputs), rather than the other way round.
_HAS_OUTPUTS_FIRST = {"linear": True, "addmm": False, "matmul": False, "mm": False}


class Explanation(NamedTuple):
    """The op to blame, in the comparison's recording, and what is known about it."""

    op: int | None
    place: Culprit
    where: str  # a clause, as in "first at `add` in layers.2 at model.py:40"
    details: Sequence[str] = ()  # sentences
    weights: tuple[str, ...] = ()  # that are at fault
    size: float | None = None  # of the first difference that could be measured
    may_be_stored: bool = False  # a weight or a table that the op reads may be the cause


def explain(comparison: Comparison) -> Explanation:
    """Find the op to blame in a comparison that differs, and gather the evidence."""
    twins, divergence = comparison.twins, comparison.divergence
    cand, ref = twins.candidate, twins.reference
    if any(side.result.recording.cut_short_at is not None for side in (cand, ref)):
        return Explanation(None, Culprit(""), "in a call too long to record whole")
    if not divergence.suspects:
        return _wrong_output(comparison)
    op, faults = _weight_faults(comparison)
    place = culprit(comparison.recording, op)
    if op in cand.unreadable and not faults:
        where = f"at or after {place.text}, whose values cannot be sampled, as under vmap"
        return Explanation(op, place, where)
    where, size = f"first at {place.text}{_which_pass(cand, op)}", None
    if (measured := divergence.measured) is not None:
        twin = divergence.counterparts[measured]
        size, amount = twin.piece, f"{by(twin.piece)} from {_of_reference(ref, twin.sample)}"
        if (later := culprit(comparison.recording, measured[0]).text) == place.text:
            where += f", which differs {amount}"
        else:
            where += f", or in the ops from there to {later}, which differs {amount}"
    else:
        where += ", whose result is like none of the reference's"
    details = [*_sentences(faults), *_other_inputs(comparison, op)]
    if op == divergence.suspects[0]:
        details += _other_operands(twins, op, divergence.counterparts.get((op, 0)))
    if place.op in families.RESHAPES:
        details.append("It reshapes across axes: is a transpose missing?")
    details.append(_last_agreement(comparison))
    may_be_stored = bool(faults) or divergence.reads_table
    return Explanation(
        op,
        place,
        where,
        details=details,
        weights=(*faults,),
        size=size,
        may_be_stored=may_be_stored,
    )


def by(size: float) -> str:
    return f"by {size:.2g}" if math.isfinite(size) else "by a NaN or an infinity"


def _of_reference(side: Side, sample: Sample) -> str:
    index, _ = side.origin(sample.edges[0])
    text = f"the reference's {_result(side, index)}"
    return f"a step inside {text}" if sample.is_inner else text


def _result(side: Side, index: int) -> str:
    node = side.nodes[index]
    if node.kind is Kind.OP:
        return culprit(side.result.recording, index).text
    return f"{node.kind.value} `{node.parameter or '/'.join(node.path) or node.name}`"


def _which_pass(side: Side, op: int) -> str:
    for edges in side.loops:
        if (op, 0) in edges:
            return f" (pass {edges.index((op, 0)) + 1} of {len(edges)})"
    return ""


def _last_agreement(comparison: Comparison) -> str:
    twins, agreed = comparison.twins, comparison.divergence.agreed
    if agreed is not None and (twin := twins.nearest(agreed)) is not None:
        own, other = (
            _result(twins.candidate, agreed[0]),
            _of_reference(twins.reference, twin.sample),
        )
        last = f"They last agree at {own}, which is {other}"
    else:
        last = "Nothing before it agrees"
    results = (x for x in twins.candidate.result_shapes if twins.candidate.is_float(x))
    sizes = (twin.whole for twin in comparison.divergence.counterparts.values())
    if any(size < RELATED or math.isinf(size) for size in sizes) or any(
        twins.agrees(x, comparison.tolerance) and not twins.is_featureless(x) for x in results
    ):
        return last
    return (
        f"{last}. Nothing that they compute corresponds: "
        "were the weights loaded, and do both get the same inputs?"
    )


def _wrong_output(comparison: Comparison) -> Explanation:
    """Explain an output that the reference computes too, but does not return so."""
    twins = comparison.twins
    cand, ref = twins.candidate, twins.reference
    # Of several outputs that differ, explain the one that the finding names.
    agreed = max(map(cand.origin, output_edges(cand, comparison.worst.name)), default=None)
    if agreed is None or not twins.agrees(agreed, comparison.tolerance):
        agreed = comparison.divergence.agreed
    if agreed is None or (twin := twins.nearest(agreed)) is None:
        return Explanation(None, Culprit(""), "and no op of the candidate's made it")
    start = ref.origin(twin.sample.edges[0])
    returned = {x: {*map(ref.origin, output_edges(ref, x))} for x in comparison.reference_shapes}
    ends = returned[comparison.worst.reference]
    where = "after"
    if start in ends:
        why = "so only the order of the axes differs, or too few values to show in a sample"
    elif others := [name for name, edges in returned.items() if start in edges]:
        why = f"which the reference returns as `{others[0]}`. Have outputs changed places?"
    else:
        where, why = "and ends too early, at", "which the reference does not return"
        before_end = upstream_of(ref.nodes, (index for index, _ in ends))
        if following := [index for index in before_end if _reads(ref, index, start)]:
            why = f"which goes on to {_result(ref, min(following))}"
    op, same = agreed[0], f"That agrees with {_of_reference(ref, twin.sample)}, {why}"
    place = culprit(comparison.recording, op)
    return Explanation(op, place, f"{where} {_result(cand, op)}", details=[same])


def _reads(side: Side, index: int, origin: Edge) -> bool:
    is_view = side.origin((index, 0)) != (index, 0)
    return not is_view and origin in map(side.origin, side.nodes[index].inputs)


def _weight_faults(comparison: Comparison) -> tuple[int, dict[str, str]]:
    """Return the first suspect with faulty weights and their faults, or else the first suspect."""
    twins, divergence = comparison.twins, comparison.divergence
    reference, candidate = (
        _Weights(subject.runner.model, side.result.recording)
        for subject, side in zip(comparison.subjects, (twins.reference, twins.candidate))
    )
    for op in divergence.suspects:
        twin = divergence.counterparts.get((op, 0))
        expected = []
        if twin is not None and twins.op_of(twin.sample) == twins.candidate.nodes[op].op:
            expected = reference.read_by(twins.reference.origin(twin.sample.edges[0])[0])
        faults = {
            x: _find_fault(x, candidate, reference, expected=expected)
            for x in candidate.read_by(op)
        }
        if any(faults.values()):
            return op, {name: fault for name, fault in faults.items() if fault}
    return divergence.suspects[0], {}


def _sentences(faults: dict[str, str]) -> list[str]:
    """Give one sentence for all the weights that the reference lacks."""
    missing = [name for name, fault in faults.items() if fault == _MISSING]
    rest = [fault for fault in faults.values() if fault != _MISSING]
    return [f"{_MISSING} {listed(missing, 3)}", *rest] if missing else rest


def _other_operands(twins: Twins, op: int, counterpart: Twin | None) -> list[str]:
    """Name an operand of the reference's same op that this one lacks, as after a lost op."""
    cand, ref = twins.candidate, twins.reference
    if counterpart is None or twins.op_of(counterpart.sample) != cand.nodes[op].op:
        return []
    read = [twins.nearest(edge) for edge in cand.nodes[op].inputs]
    own = {ref.origin(twin.sample.edges[0]) for twin in read if twin is not None}
    theirs = ref.nodes[ref.origin(counterpart.sample.edges[0])[0]].inputs
    others = sorted(x for x in map(ref.origin, theirs) if x not in own and ref.is_float(x))
    moves = families.MOVES | families.JOINS
    ops = (i for i, _ in others if ref.nodes[i].inputs and ref.nodes[i].op not in moves)
    return [f"There the reference reads {_result(ref, index)}" for index in ops][:1]


def _other_inputs(comparison: Comparison, op: int) -> list[str]:
    """Name the inputs of the model that an op reads, and that the reference was not given."""
    twins, side = comparison.twins, comparison.twins.candidate
    edges = {side.origin(edge) for edge in side.nodes[op].inputs}
    given = [x for x in sorted(edges) if side.nodes[x[0]].kind is Kind.INPUT]
    other = [
        x for x in given if not (twins.agrees(x, comparison.tolerance) or twins.is_featureless(x))
    ]
    return [f"The reference got nothing equal to the {_result(side, index)}" for index, _ in other]


def _weights_read(nodes: list[RecordedNode], index: int) -> list[int]:
    """Return the weights and buffers that an op reads, also through views, casts and joins."""

    def passes_on(source: int) -> bool:
        return nodes[source].kind is not Kind.OP or nodes[source].op in _PASSES_ON

    found = upstream_of(nodes, [index], passes_on)
    return sorted(each for each in found if nodes[each].kind in (Kind.PARAMETER, Kind.CONSTANT))


class _Weights:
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
        for node in self._nodes:
            read = (_name(self._nodes[index]) for index, _ in node.inputs)
            if node.op in _HAS_OUTPUTS_FIRST and name in read:
                return _HAS_OUTPUTS_FIRST[node.op]
        return None


def _find_fault(
    name: str, candidate: _Weights, reference: _Weights, expected: list[str]
) -> str | None:
    """Say what is wrong with a weight, if anything. The reference reads `expected` there."""
    weight = candidate.tensors[name]
    ranked = sorted(reference.tensors, key=lambda other: (other not in expected, other != name))
    matches = [next(_holders(run, reference, ranked), None) for run in _runs(weight)]
    if not any(matches):
        return _MISSING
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


def _holders(run: Tensor, reference: _Weights, names: list[str]) -> Iterator[tuple[str, bool]]:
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
