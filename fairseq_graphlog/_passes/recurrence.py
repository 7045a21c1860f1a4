"""Tells a recurrent model's final state from an output that pools over the padding.

Both change with the padding. But a state is a tensor from which a correct output was computed, or
that tensor one step later. A pooling or a classifier's head computes something new.
"""

from __future__ import annotations

import math
from typing import Iterable

from .._data.families import JOINS, MOVES
from .._data.graph import Edge, Kind
from .._data.walk import downstream_of, parameters_of, upstream_of
from .baseline import Trial
from .passes import Pass
from .regions import Axes

_COMPUTE_NOTHING = MOVES | JOINS
_PRODUCTS = frozenset({"matmul", "bmm", "einsum"})


def final_states(trial: Trial, padded: Pass, growth: float) -> tuple[str, ...]:
    """Return the leaking outputs that are states. `growth` is the share of positions added."""
    original, time_axes = trial.baseline.original, trial.region.time_axes
    if not trial.leaking or original.recording.cut_short_at or padded.recording.cut_short_at:
        return ()
    correct = _correct_outputs(trial)
    before, after = (_States(each, correct, time_axes) for each in (original, padded))

    def keeps_every_position(name: str) -> bool:
        old, new = original.shapes[name], padded.shapes[name]
        return any(new[x] - old[x] >= int(old[x] * growth) for x in time_axes.get(name, ()))

    # A sum that a loop accumulates is no state: it takes more steps as the input grows.
    return tuple(
        name
        for name in (trial.leaking if correct else ())
        if not keeps_every_position(name) and before.is_state(name)
        if before.count_steps(name) >= after.count_steps(name)
    )


def _correct_outputs(trial: Trial) -> list[str]:
    """Return the main output. If that leaks, return the leak-free outputs of later layers."""
    original = trial.baseline.original
    main, nodes = next(iter(original.outputs)), original.recording.nodes
    correct = [name for name in trial.changes if name not in trial.leaking]
    if main in correct:
        return [main]
    earlier = _sources(original, [main])
    later = {name: _sources(original, [name]) - earlier for name in correct}
    return [name for name, ops in later.items() if any(parameters_of(nodes, i) for i in ops)]


def _sources(run: Pass, outputs: Iterable[str]) -> set[int]:
    return upstream_of(run.recording.nodes, (run.edges[x][0] for x in outputs if x in run.edges))


class _States:
    """Finds the nodes that hold a state: sources of the correct outputs, their copies and steps."""

    def __init__(self, run: Pass, correct: list[str], time_axes: Axes) -> None:
        self._run, self._nodes = run, run.recording.nodes
        self._used = _sources(run, correct)
        self._sequences = {edge for key, edge in run.edges.items() if time_axes.get(key)}
        inputs = (index for index, node in enumerate(self._nodes) if node.kind is Kind.INPUT)
        self._from_batch = downstream_of(run.recording.readers, inputs)
        self._states = set(self._used)
        self._steps: set[int] = set()  # the ops that advance a state
        for index, node in enumerate(self._nodes):
            if index not in self._used:
                reads_states = {i for i, _ in node.inputs} & self._from_batch <= self._states
                if self._is_step(index, reads_states):
                    self._steps.add(index)
                if index in self._steps or (reads_states and node.op in _COMPUTE_NOTHING):
                    self._states.add(index)

    def is_state(self, output: str) -> bool:
        return output in self._run.edges and self._run.edges[output][0] in self._states

    def count_steps(self, output: str) -> int:
        steps = _sources(self._run, [output]) & self._steps
        return sum(self._nodes[index].op not in _COMPUTE_NOTHING for index in steps)

    def _is_step(self, index: int, reads_states: bool) -> bool:
        """Tell whether an op updates a state: it keeps the size, and applies no weight matrix."""
        node, shape = self._nodes[index], self._shape((index, 0))
        if any(self._is_weight_matrix(x) for x in node.inputs if x[0] not in self._from_batch):
            return False
        # Linear attention keeps a matrix for each example, and adds many positions to it at once.
        is_matrix = sum(size > 1 for size in shape[1:]) > 1
        if is_matrix and reads_states and node.op in _PRODUCTS and len(node.inputs) > 1:
            return True
        return (reads_states or is_matrix) and any(
            (edge[0] in self._used or edge[0] in self._steps) and edge not in self._sequences
            for edge in node.inputs
            if math.prod(self._shape(edge)) == math.prod(shape)
        )

    def _is_weight_matrix(self, edge: Edge) -> bool:
        is_weight = self._nodes[edge[0]].kind is Kind.PARAMETER
        is_matrix = sum(size > 1 for size in self._shape(edge)) > 1
        return is_matrix and (is_weight or bool(parameters_of(self._nodes, edge[0])))

    def _shape(self, edge: Edge) -> tuple[int, ...]:
        shapes = self._nodes[edge[0]].shapes
        return (shapes[edge[1]] if edge[1] < len(shapes) else None) or ()
