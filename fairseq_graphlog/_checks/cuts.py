"""Finds the *cut* for each parameter without a gradient: where its path to the loss breaks."""

from __future__ import annotations

import collections
from typing import NamedTuple

from .._data.graph import Kind, Status
from .._data.recording import RecordedNode, Recording, Role
from .._data.usage import WeightUses, detaches, no_grad_entries, parameter_usage, passes_gradient
from .._data.walk import upstream_of


class Cut(NamedTuple):
    """The first op that passes no gradient back, or the last op of a path that leads nowhere."""

    node: int
    reaches_loss: bool  # the values go on to the loss, though no gradient comes back


_UNBROKEN = Cut(-1, True)  # autograd had a path to the loss, yet no gradient came down it


def parameters_by_cut(recording: Recording) -> dict[Cut, list[int]]:
    """Group the trainable parameters that were used but got no gradient by their cut."""
    usage = parameter_usage(recording) if recording.is_whole_step else {}
    nodes = recording.nodes
    missed = [i for i, status in usage.items() if nodes[i].gradient is None and status is Status.OK]
    by_cut = collections.defaultdict(list)
    cuts = _find_cuts(recording) if missed else {}
    for index in missed:
        if cuts.get(index, _UNBROKEN) != _UNBROKEN:
            by_cut[cuts[index]].append(index)
    return dict(sorted(by_cut.items()))


def is_hidden_code(node: RecordedNode) -> bool:
    """Tell whether a node stands for code, such as compiled code, whose ops cannot be seen."""
    return node.role is Role.OPAQUE and node.block is None


def feeds_skipped_layers(recording: Recording, cut: Cut) -> bool:
    """Tell whether a result went to a module that skipped all its layers, as LayerDrop may."""
    return not cut.reaches_loss and any(
        cut.node in nodes for nodes in recording.idle_list_inputs.values()
    )


def _find_cuts(recording: Recording) -> dict[int, Cut]:
    """Give each node that could get a gradient the likeliest of the cuts that come after it."""
    nodes, uses, entries = recording.nodes, WeightUses(recording), no_grad_entries(recording)
    losses = {index for index, _ in recording.losses}
    before_loss = upstream_of(nodes, losses)
    cuts: dict[int, Cut] = {}
    for index in reversed(range(len(nodes))):
        is_parameter = nodes[index].kind is Kind.PARAMETER
        if index in losses or not (is_parameter or passes_gradient(nodes[index])):
            continue
        found = []
        readers = uses.users_of(index) if is_parameter else recording.readers[index]
        for reader in readers:
            if not passes_gradient(nodes[reader]):
                if reader in before_loss:
                    found.append(Cut(entries.get(reader, reader), True))
            elif cuts.get(reader, _UNBROKEN) != _UNBROKEN:
                found.append(cuts[reader])
            elif reader in before_loss:
                may_hide_cut = nodes[reader].block is not None or is_hidden_code(nodes[reader])
                found.append(Cut(reader, True) if may_hide_cut else _UNBROKEN)
        if not found and is_parameter:
            found = [Cut(entries.get(each, each), False) for each in readers]
        cuts[index] = max(found, key=lambda cut: _rank(recording, cut), default=Cut(index, False))
    return cuts


def _rank(recording: Recording, cut: Cut) -> tuple[bool, int, int]:
    """Prefer a cut on the way to the loss, then a deliberate one, then the latest."""
    node = recording.nodes[cut.node]
    if cut == _UNBROKEN:
        certainty = 1
    elif passes_gradient(node):
        certainty = 0
    else:
        certainty = 3 if detaches(node) or not node.grad_enabled else 2
    return cut.reaches_loss, certainty, cut.node
