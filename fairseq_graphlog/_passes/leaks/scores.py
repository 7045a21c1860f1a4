"""Finds the *scores* in a call that computes its own loss: the tensors which that loss reads."""

from __future__ import annotations

from typing import Iterable, NamedTuple

from ..._data.families import CLASS_LOSSES, REGRESSION_LOSSES, SUMS, names
from ..._data.graph import Edge, Kind
from ..._data.recording import Block, Recording, Role
from ..._data.walk import downstream_of, reachable, upstream_of
from ..sandbox import Inputs, Key, Pass
from .inputs import BatchSpec

_LOSSES = CLASS_LOSSES | REGRESSION_LOSSES | names("ctc_loss kl_div gather take_along_dim")


class Flow:
    """Tells which nodes of a pass depend on the batch, and where they meet the weights."""

    def __init__(self, recording: Recording) -> None:
        self.recording, self.nodes, self.readers = recording, recording.nodes, recording.readers
        self.from_batch = self._from(Kind.INPUT)
        self.from_weights = self._from(Kind.PARAMETER)

    def _from(self, kind: Kind) -> set[int]:
        return downstream_of(self.readers, (i for i, x in enumerate(self.nodes) if x.kind is kind))

    def weights_at(self, index: int) -> list[int]:
        """Return the parameters that an op applies to the batch, as they are or transformed."""
        node = self.nodes[index]
        if index not in self.from_batch or (node.op in SUMS and node.shapes == ((),)):
            return []  # the second adds a penalty to a loss
        others = (source for source, _ in node.inputs if source not in self.from_batch)
        return [i for i in upstream_of(self.nodes, others) if self.nodes[i].kind is Kind.PARAMETER]

    def is_layer(self, index: int) -> bool:
        """Tell whether an op applies a matrix of weights to the batch."""
        return any(len(x or ()) > 1 for i in self.weights_at(index) for x in self.nodes[i].shapes)


class Scores(NamedTuple):
    """What to compare in place of all that a call returns."""

    keys: dict[str, Key]  # by a name for messages, the main one first
    head: set[int]  # the parameters of a last layer that is part of the loss, as of a fused one


class _Step(NamedTuple):
    """A tensor on the way back from a loss, and what lies between the two."""

    edge: Edge
    has_loss_op: bool = False
    has_layer: bool = False


def find_scores(seen: Pass, flow: Flow, inputs: Inputs, spec: BatchSpec) -> Scores | None:
    """Return None if the call returns no loss, or only a term that leaves its result out."""
    if not seen.outputs or seen.recording.cut_short_at is not None:
        return None
    walk = _Walk(seen, flow, inputs, spec)
    returned = {name: seen.edges[name] for name in seen.outputs if name in seen.edges}
    losses = {k: x for k, x in returned.items() if seen.outputs[k].numel() == 1 or walk.is_loss(x)}
    read = upstream_of(flow.nodes, (index for index, _ in losses.values()))
    if (main := next(iter(seen.outputs))) in returned.keys() - losses.keys():
        layers = set(filter(flow.is_layer, read))
        own = set(filter(flow.is_layer, upstream_of(flow.nodes, [returned[main][0]])))
        if not own <= layers:
            return None
        if own == layers and returned[main][0] in read:  # as logits are. A cache is not read
            return Scores({main: main}, set())
    return walk.scores(losses.values())


class _Walk:
    """Goes back from a loss to the nearest tensors that are laid out by example and position."""

    def __init__(self, seen: Pass, flow: Flow, inputs: Inputs, spec: BatchSpec) -> None:
        self._flow, self._nodes, self._spec = flow, flow.nodes, spec
        self._keys = {edge: key for key, edge in seen.edges.items() if not isinstance(key, str)}
        self._repeated = {key[:3] for key, _ in self._keys.values() if key.occurrence}
        sequences = [spec.causal] if spec.causal else spec.pad_values
        self._lengths = {inputs[name].shape[1] - cut for name in sequences for cut in (0, 1)}
        main = spec.main_input(inputs)
        self._batch_size = len(inputs[main]) if main else None
        # A custom kernel's work has no edges. So the ops of an autograd Function count as one,
        # which also reads the model's latest result.
        self._blocks: dict[Block, list[Edge]] = {}
        latest: list[Edge] = []
        for index, node in enumerate(self._nodes):
            if node.block is not None:
                self._blocks.setdefault(node.block, [*latest]).extend(node.inputs)
            elif index in flow.from_batch and index in flow.from_weights:
                latest = [(index, 0)]

    def is_loss(self, edge: Edge) -> bool:
        """Tell whether this comes from a loss function, as a loss for each token does."""
        steps = reachable([_Step(edge)], lambda x: () if x.has_loss_op else self._before(x, True))
        return any(self._nodes[x.edge[0]].op in _LOSSES for x in steps)

    def scores(self, losses: Iterable[Edge]) -> Scores | None:
        steps = reachable(map(_Step, losses), lambda x: () if self._ends(x) else self._before(x))
        ends = set(filter(self._ends, steps))
        sources = (source for x in ends for source, _ in self._nodes[x.edge[0]].inputs)
        inner = upstream_of(self._nodes, sources)  # as what a router's own loss reads is
        # A later head of a causal model may be given the next token, to predict the one after it.
        order = 1 if self._spec.causal else -1
        keys: dict[str, Key] = {}
        for step in sorted(ends, key=lambda x: (not x.has_loss_op, order * x.edge[0], x.edge)):
            if step.has_loss_op or step.edge[0] not in inner:
                node = self._nodes[step.edge[0]]
                keys.setdefault(f"{node.op} at {node.location}", self._keys[step.edge])
        head: set[int] = set()
        for index in {x.edge[0] for x in steps if not x.has_layer}:
            block = self._nodes[index].block
            head.update(self._flow.weights_at(index))
            head.update(source for source, _ in (self._blocks[block] if block else ()))
        return Scores(keys, head) if keys else None

    def _before(self, step: _Step, stops_at_layers: bool = False) -> list[_Step]:
        flow, index = self._flow, step.edge[0]
        node, is_layer = self._nodes[index], flow.is_layer(index)
        if (node.role is Role.DETACH and not node.block) or (is_layer and stops_at_layers):
            return []
        has_loss_op = step.has_loss_op or node.op in _LOSSES or node.block is not None
        return [
            _Step(edge, has_loss_op, step.has_layer or is_layer)
            for edge in (self._blocks[node.block] if node.block else node.inputs)
            if edge[0] in flow.from_batch and edge[0] in flow.from_weights
        ]

    def _ends(self, step: _Step) -> bool:
        """Tell whether a tensor is the model's and not yet the loss's, and is whole."""
        (index, slot), node = step.edge, self._nodes[step.edge[0]]
        is_models = step.has_loss_op or step.has_layer or self._flow.is_layer(index)
        if not is_models or node.block is not None or step.edge not in self._keys:
            return False
        sizes = list(node.shapes[slot] or ())
        if self._batch_size not in sizes or "float" not in node.dtypes[slot]:
            return False
        sizes.remove(self._batch_size)
        is_chunk = bool(self._lengths) and self._keys[step.edge][0][:3] in self._repeated
        return not (self._lengths.isdisjoint(sizes) and (self._spec.causal or is_chunk))
