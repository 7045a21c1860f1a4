"""Marks the numbers that a module lacks because it ran inside compiled or checkpointed code."""

from __future__ import annotations

import collections
from typing import Collection

from .._data.findings import GRADIENTS, MODES, SCALE
from .._data.graph import Kind, lineage
from .._data.metrics import BACKWARD_MS, FLOPS, FORWARD_MS, KEPT_BYTES, Merge
from .._data.recording import Block, RecordedNode, Recording, Role
from .unseen import outermost

_OF_THE_BACKWARD_PASS = (BACKWARD_MS.name, KEPT_BYTES.name)


def mark_unmeasured(recording: Recording) -> None:
    """Fill in each module's `unmeasured`, so that no report shows an unknown sum as zero."""
    blocks: dict[Block, list[RecordedNode]] = collections.defaultdict(list)
    opaque, seen, counted = set(), set(), set()
    untimed: set[str] = set()
    hiding: dict[str | None, None] = {}  # the modules with ops that no check can look at
    for node in recording.nodes:
        if node.kind is Kind.OP:
            seen.add(node.module or "")
            if FLOPS.name in node.metrics:
                counted.add(node.module or "")
            if node.block is not None:
                blocks[node.block].append(node)
            if node.role is Role.OPAQUE and not (node.block and node.block.is_kernel):
                hiding[node.module] = None
            if node.role is Role.OPAQUE and node.module is not None:
                opaque.add(node.module)
                if FORWARD_MS.name not in node.metrics:  # it ran before we knew of it
                    untimed.update(lineage(node.module))
    for nodes in blocks.values():
        _move_to_enclosing_module(recording, nodes)
    sums = tuple(name for name, each in recording.metrics.items() if each.merge is Merge.SUM)
    for name in untimed if FORWARD_MS.name in sums else ():
        recording.modules[name].unmeasured += (FORWARD_MS.name,)
    if opaque:
        seen = {module for each in seen for module in lineage(each)}
        for name in opaque.difference(*map(lineage, counted)):
            recording.modules[name].unmeasured += (FLOPS.name,)
        for name in recording.modules_run - seen:
            if not opaque.isdisjoint(lineage(name)):
                recording.modules[name].unmeasured = sums
    unseen = [name for name, info in recording.modules.items() if info.is_unseen]
    around = {module for name in unseen for module in lineage(name)}
    recording.modules_run |= around
    for name in around.difference(*map(lineage, counted)):
        recording.modules[name].unmeasured += (FLOPS.name,)
    for name in unseen:
        recording.modules[name].unmeasured = sums
    if hiding or unseen:
        _note_hidden(recording, {**hiding, **dict.fromkeys(unseen)})


def _note_hidden(recording: Recording, modules: Collection[str | None]) -> None:
    """Say which code could not be checked. None stands for that outside the model."""
    why = "compiled code, TorchScript, extensions and other threads hide their ops"
    if inside := [each for each in modules if each is not None]:
        recording.unchecked[f"the hidden ops of {outermost(inside)}"] = why
    if None in modules:
        recording.unchecked["the hidden ops around the model"] = why
    ops = (node for node in recording.nodes if node.kind is Kind.OP and node.module is not None)
    if all(node.role is Role.OPAQUE for node in ops):
        blind = dict.fromkeys((GRADIENTS, MODES, SCALE), "none of the model's ops could be seen")
        recording.unchecked.update(blind)


def _move_to_enclosing_module(recording: Recording, nodes: list[RecordedNode]) -> None:
    """Book a reentrant checkpoint's one backward pass on the module around all its ops."""
    lineages = [lineage(node.module or "") for node in nodes]
    shared = set(lineages[0]).intersection(*lineages)
    around = max(shared, key=len)
    holder = next((node for node in reversed(nodes) if (node.module or "") == around), None)
    for module in {each for names in lineages for each in names} - shared:
        recording.modules[module].unmeasured = _OF_THE_BACKWARD_PASS
    for node in nodes:
        for name in _OF_THE_BACKWARD_PASS:
            if holder is not None and node is not holder and name in node.metrics:
                holder.metrics[name] = holder.metrics.get(name, 0) + node.metrics.pop(name)
