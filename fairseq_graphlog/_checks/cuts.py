"""Finds where the way from a parameter to the loss is cut."""

from __future__ import annotations

import collections
from typing import NamedTuple

from .._data.graph import Kind, Status
from .._data.recording import RecordedNode, Recording, Role
from .._data.usage import no_grad_stops, parameter_usage, passes_gradient
from .._data.walk import upstream_of
from .._data.work import Work

_NOWHERE = -1  # autograd had a path, yet no gradient came down it


class Cut(NamedTuple):
    """The last op that a parameter's values reach with a gradient, or the first without."""

    node: int
    reaches_loss: bool  # the values go on to the loss, though no gradient comes back


def starved_by_cut(recording: Recording) -> dict[Cut, list[int]]:
    """Group the parameters that were used, and should have got a gradient but did not."""
    usage = parameter_usage(recording) if recording.is_whole_step else {}
    nodes = recording.nodes
    starved = [i for i, use in usage.items() if use is Status.OK and nodes[i].gradient is None]
    by_cut = collections.defaultdict(list)
    cuts = _cuts(recording) if starved else []
    for index in starved:
        if (cut := cuts[index]) is not None:
            by_cut[cut].append(index)
    return dict(sorted(by_cut.items()))


def is_closed(node: RecordedNode) -> bool:
    """Tell whether this stands for code that is only assumed to read all its module's weights."""
    return node.role is Role.OPAQUE and node.block is None


def was_for_skipped_layers(recording: Recording, cut: Cut) -> bool:
    """Tell whether a result went to a module that skipped all its layers, as LayerDrop may."""
    return not cut.reaches_loss and any(cut.node in nodes for nodes in recording.handed.values())


def _cuts(recording: Recording) -> list[Cut | None]:
    nodes, work = recording.nodes, Work(recording)
    stops = no_grad_stops(recording)
    losses = {index for index, _ in recording.losses}
    useful = upstream_of(nodes, losses)
    cuts: list[Cut | None] = [None] * len(nodes)
    for index in reversed(range(len(nodes))):
        node = nodes[index]
        if index in losses or not (passes_gradient(node) or node.kind is Kind.PARAMETER):
            continue
        found = []
        is_weight = node.kind is Kind.PARAMETER
        readers = work.readers_of(index) if is_weight else recording.readers[index]
        for reader in readers:
            if not passes_gradient(nodes[reader]):
                found += [Cut(stops.get(reader, reader), True)] * (reader in useful)
            elif (cut := cuts[reader]) is not None:
                found.append(cut)
            elif reader in useful:
                hides_cut = nodes[reader].block is not None or is_closed(nodes[reader])
                found.append(Cut(reader if hides_cut else _NOWHERE, True))
        if not found and is_weight:
            found = [Cut(stops.get(each, each), False) for each in readers]
        best = max(found, key=lambda cut: _blame(recording, cut), default=Cut(index, False))
        cuts[index] = None if best.node == _NOWHERE else best
    return cuts


def _blame(recording: Recording, cut: Cut) -> tuple[bool, int, int]:
    """Rank cuts: one on the way to the loss, then a deliberate one, then the latest."""
    if cut.node == _NOWHERE:
        return cut.reaches_loss, 1, cut.node
    node = recording.nodes[cut.node]
    if passes_gradient(node):
        return cut.reaches_loss, 0, cut.node
    is_deliberate = node.role in (Role.DETACH, Role.EXIT) or not node.grad_enabled
    return cut.reaches_loss, 3 if is_deliberate else 2, cut.node
