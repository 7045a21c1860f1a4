"""Tells the state that a recurrent model hands back from a result that pools over the padding.

Both move with the padding. But a state is what the model's sound result was computed from, or
that taken one step further, while a pooling or a classifier's head computes something new.
"""

from __future__ import annotations

import math
from typing import Iterable

from .._capture.ops import names
from .._data.graph import Edge, Kind
from .._data.walk import parameters_of, upstream_of
from .passes import Pass
from .regions import Axes
from .study import Trial

# They pick, join or lay out values, and compute none.
_MOVES = names(
    "getitem setitem select narrow slice index_select gather take_along_dim index_copy index_put "
    "slice_scatter select_scatter split chunk unbind cat concat stack pad roll view reshape "
    "flatten unflatten squeeze unsqueeze transpose permute movedim t T mT expand repeat copy clone "
    "contiguous detach data alias identity to type type_as float half bfloat16 double cpu cuda"
)
_PRODUCTS = frozenset({"matmul", "bmm", "einsum"})


def final_states(trial: Trial, padded: Pass, growth: float) -> tuple[str, ...]:
    """Name the leaking results that are states. `growth` is the share of positions added."""
    base, time_axes = trial.study.base, trial.region.time_axes
    if not trial.leaking or base.recording.cut_short_at or padded.recording.cut_short_at:
        return ()
    sound = _sound_results(trial)
    before, after = (_Flow(each, sound, time_axes) for each in (base, padded))

    def keeps_every_position(name: str) -> bool:
        old, new = base.shapes[name], padded.shapes[name]
        return any(new[x] - old[x] >= int(old[x] * growth) for x in time_axes.get(name, ()))

    # A sum that a loop builds up takes more steps as the input grows.
    return tuple(
        name
        for name in (trial.leaking if sound else ())
        if not keeps_every_position(name) and before.is_state(name)
        if before.count_steps(name) >= after.count_steps(name)
    )


def _sound_results(trial: Trial) -> list[str]:
    """Return the main result if it is sound, or else those that more layers make after it."""
    base = trial.study.base
    main, nodes = next(iter(base.results)), base.recording.nodes
    sound = [name for name in trial.moved if name not in trial.leaking]
    if main in sound:
        return [main]
    earlier = _sources(base, [main])
    return [x for x in sound if any(parameters_of(nodes, i) for i in _sources(base, [x]) - earlier)]


def _sources(run: Pass, results: Iterable[str]) -> set[int]:
    return upstream_of(run.recording.nodes, (run.edges[x][0] for x in results if x in run.edges))


class _Flow:
    """Sorts the ops that the sound results do not need."""

    def __init__(self, run: Pass, sound: list[str], time_axes: Axes) -> None:
        self._run, self._nodes = run, run.recording.nodes
        self._used = _sources(run, sound)
        self._sequences = {edge for key, edge in run.edges.items() if time_axes.get(key)}
        self._of_batch: set[int] = set()  # all that the inputs reach
        self._states = set(self._used)
        self._steps: set[int] = set()  # they take a state one step further
        for index, node in enumerate(self._nodes):
            sources = {source for source, _ in node.inputs}
            if node.kind is Kind.INPUT or not self._of_batch.isdisjoint(sources):
                self._of_batch.add(index)
            if index not in self._used:
                reads_states = sources & self._of_batch <= self._states
                if self._is_step(index, reads_states):
                    self._steps.add(index)
                if index in self._steps or (reads_states and node.op.rstrip("_") in _MOVES):
                    self._states.add(index)

    def is_state(self, result: str) -> bool:
        return result in self._run.edges and self._run.edges[result][0] in self._states

    def count_steps(self, result: str) -> int:
        steps = _sources(self._run, [result]) & self._steps
        return sum(self._nodes[index].op.rstrip("_") not in _MOVES for index in steps)

    def _is_step(self, index: int, reads_states: bool) -> bool:
        node, shape = self._nodes[index], self._shape((index, 0))
        weights = (x for x in node.inputs if x[0] not in self._of_batch)
        if any(self._is_layer(edge) for edge in weights):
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

    def _is_layer(self, edge: Edge) -> bool:
        """Tell whether this is a matrix of weights, or a view of one."""
        is_weight = self._nodes[edge[0]].kind is Kind.PARAMETER
        is_matrix = sum(size > 1 for size in self._shape(edge)) > 1
        return is_matrix and (is_weight or bool(parameters_of(self._nodes, edge[0])))

    def _shape(self, edge: Edge) -> tuple[int, ...]:
        shapes = self._nodes[edge[0]].shapes
        return (shapes[edge[1]] if edge[1] < len(shapes) else None) or ()
