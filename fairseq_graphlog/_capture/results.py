"""Decides what a step's outputs are: its losses, or else what it returned."""

from __future__ import annotations

from typing import Sequence

from torch import Tensor

from .._data.graph import Edge, Kind
from .._data.recording import RecordedNode
from .._data.walk import readers_of
from .containers import Path, find_tensors
from .parts import Parts, Writer
from .scopes.code import block_variables
from .scopes.stack import StackFrame

_MAX_VARIABLES = 2000


class Results(Writer):
    """Collects the candidates as the step runs."""

    def __init__(self, parts: Parts) -> None:
        super().__init__(parts)
        self._results: list[tuple[int, Path, Edge]] = []  # with the recording's length then

    def returned(self, outputs: Sequence[tuple[Path, Tensor]], place: StackFrame) -> None:
        """Note what a call of the model returned."""
        while self._results and self._results[-1][0] > place.owner.first_node:
            self._results.pop()  # the model called itself
        for path, tensor in outputs:
            edge = self._origins.read(tensor, place)
            self._results.append((len(self._recording.nodes), path, edge))

    def add_outputs(self, is_complete: bool) -> None:
        """Add the output nodes. `is_complete` says that the step ran to its end."""
        recording = self._recording
        if recording.losses:
            self._add_output(("loss",), recording.losses)
            return
        if is_complete and self._settings.outputs is not None:
            self._results = []
            self.returned(self._settings.outputs(), self._stack.top)
        elif is_complete and not (self._results or self._origins.inputs.are_named):
            self.returned(self._unread_variables(), self._stack.top)
        for _, path, edge in self._results:
            self._add_output(path or ("result",), [edge])

    def _unread_variables(self) -> list[tuple[Path, Tensor]]:
        """Return what the block computed and kept, if it never called the model as a whole."""
        nodes = self._recording.nodes
        readers = readers_of(nodes)
        found = find_tensors(block_variables(self._stack.top.frame), _MAX_VARIABLES)
        edges = ((path, tensor, self._tensors.edge_of(tensor)) for path, tensor in found)
        made = [(p, t, e[0]) for p, t, e in edges if e and nodes[e[0]].kind is Kind.OP]
        kept = {path[0] for path, _, index in made if not readers[index]}
        return [(path, tensor) for path, tensor, _ in made if path[0] in kept]

    def _add_output(self, path: Path, edges: list[Edge]) -> None:
        index, number = edges[0]
        source = self._recording.nodes[index]
        node = RecordedNode("output", Kind.OUTPUT, path[-1], tuple(dict.fromkeys(edges)), path=path)
        node.shapes, node.dtypes = (
            source.shapes[number : number + 1],
            source.dtypes[number : number + 1],
        )
        node.device = source.device
        self._recording.nodes.append(node)
