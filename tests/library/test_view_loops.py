"""Folding loops, on small recordings."""

import json

import torch
from torch import nn

from fairseq_graphlog import trace
from tests.support.events import drawn
from tests.support.models import net


def test_state_that_a_cell_hands_to_itself_has_a_way_back(tmp_path):
    def forward(self, x):
        state = (self.start(x[0]), self.start(x[1]))
        for step in x:
            state = self.cell(step, state)
        return state[0]

    graph = trace(net(forward, "start", cell=nn.LSTMCell(4, 4)), torch.randn(12, 3, 4))
    board = drawn(graph)
    (cell,), (way,) = board.of_type("lstm_cell"), board.of_type("next_pass")
    assert list(board.nodes[way].input) == [cell, f"{cell}:1"]
    assert {way, f"{way}:1"} < set(board.nodes[cell].input)
    assert board.cyclic_scopes() == {way.rpartition("/")[0]} != {cell.rpartition("/")[0]}

    graph.save(tmp_path / "graph.json")
    edges = json.loads((tmp_path / "graph.json").read_text())["edges"]
    assert {(cell, way), (way, cell)} < {(edge["source"], edge["target"]) for edge in edges}
