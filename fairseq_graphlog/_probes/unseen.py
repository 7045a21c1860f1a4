"""Which modules ran where no op can be seen, and which of their numbers are unknown therefore.

That is in another thread, in compiled code or, for the backward pass, in a reentrant checkpoint.
"""

from __future__ import annotations

import collections
from typing import Any, Collection, Iterable, Mapping

from torch import nn

from .._capture.compat import private
from .._capture.ops import PendingOp
from .._capture.probe import Context, Probe
from .._data.findings import GRADIENTS, MODES, SCALE
from .._data.graph import Kind, lineage
from .._data.messages import listed
from .._data.metrics import BACKWARD_MS, FLOPS, FORWARD_MS, KEPT_BYTES, Merge
from .._data.recording import Block, Condition, RecordedNode, Recording, Role, calls_under

_MAX_NAMED = 3
_OF_THE_BACKWARD_PASS = (BACKWARD_MS.name, KEPT_BYTES.name)


class UnseenModules(Probe):
    """Keeps such a module from being taken for one that did not run, or that costs nothing."""

    subjects = (GRADIENTS,)

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._elsewhere: dict[int, bool] = {}  # by a module's identity: was it a replica?
        # Each module that called compiled code, by its id, and how often autograd did not follow.
        self._callers: collections.Counter[int] = collections.Counter()
        self._listed: set[int] = set()  # the nodes that autograd says such code has read

    def on_call_elsewhere(self, module: nn.Module) -> None:
        self._elsewhere[private.identity_of(module)] = private.is_replica(module)

    def before_op(self, pending: PendingOp) -> None:
        if pending.op.is_compiled and pending.op.is_custom:
            self._callers[id(pending.place.owner.module)] += 1

    def on_op(self, node: RecordedNode, pending: PendingOp, *_: Any) -> None:
        if pending.op.is_compiled and pending.op.is_custom and node.requires_grad:
            self._callers[id(pending.place.owner.module)] -= 1
            self._listed.update(source for source, _ in node.inputs)

    def finish(self, modules: Mapping[str, nn.Module]) -> None:
        recording = self.context.recording
        if self._elsewhere and (unseen := self._in_other_threads(modules)):
            where, advice = "another thread", ""
            if any(self._elsewhere.values()):
                where = "the threads of nn.DataParallel"
                advice = " Use one device or DistributedDataParallel, or `trace` the model."
            note = f"Nothing was seen of {_outermost(unseen)}, which ran in {where}"
            note += f": its ops are not drawn, measured or checked.{advice}"
            recording.note_gap(note)
            recording.alerts.append(note)
            self._mark(dict.fromkeys(unseen, False))
        if self._callers and (hidden := self._in_compiled_functions(modules)):
            note = f"Nothing was seen of {_outermost(hidden)}, which may have run inside a"
            note += " compiled function. `trace` shows the inside."
            recording.note_gap(note)
            if hidden.get("") is False:  # not even autograd tells anything of the model
                recording.alerts.append(note)
            self._mark(hidden)

    def _mark(self, unseen: Mapping[str, bool]) -> None:
        """Mark modules and their weights. The values say if autograd listed the weights used."""
        recording = self.context.recording
        for name in unseen:
            recording.modules[name].is_unseen = True
        for index, node in enumerate(recording.nodes):
            is_listed = unseen.get(node.module or "")
            is_unread = node.kind is Kind.PARAMETER and not recording.readers[index]
            if is_unread and is_listed is not None and not (node.requires_grad and is_listed):
                node.is_unseen = True
                node.gradient = (
                    Condition.FINITE if node.requires_grad else None
                )  # so it is no finding

    def _in_other_threads(self, modules: Mapping[str, nn.Module]) -> list[str]:
        """Return the modules that ran only there. A replica's original merely seems to run here."""
        ran_here = self.context.recording.modules_run
        called = {
            name
            for name, module in modules.items()
            if (is_replica := self._elsewhere.get(private.identity_of(module))) is not None
            if is_replica or name not in ran_here
        }
        return [
            name
            for name in modules
            if name in called or (name not in ran_here and not called.isdisjoint(lineage(name)))
        ]

    def _in_compiled_functions(self, modules: Mapping[str, nn.Module]) -> dict[str, bool]:
        """Return the modules within a caller's reach that did not run in the open."""
        recording = self.context.recording
        called = {call.module for call in calls_under(recording.root)}
        trainable: set[str] = set()
        used: set[str] = set()
        for index, node in enumerate(recording.nodes):
            if node.kind is Kind.PARAMETER and node.requires_grad:
                trainable.update(lineage(node.module or ""))
                used.update(lineage(node.module or "") if index in self._listed else ())
        # For each module whose children are within reach: did autograd follow the calls?
        reach: dict[str | None, bool] = {}
        if id(None) in self._callers:  # the code around the model
            reach[None] = not self._callers[id(None)]
        unseen = {}
        for name, module in modules.items():
            is_followed = reach.get(name.rpartition(".")[0] if name else None)
            if id(module) in self._callers:
                reach[name] = not self._callers[id(module)]
            elif is_followed is None or name in called:
                continue
            elif name in recording.modules_run:  # as a list of layers, some of which were called
                reach[name] = is_followed
            elif name in used or not (is_followed and name in trainable):
                reach[name] = unseen[name] = is_followed
        return unseen


def _outermost(names: Collection[str]) -> str:
    known = set(names)
    tops = [name or "the model" for name in names if known.isdisjoint(lineage(name)[1:])]
    return listed(tops, _MAX_NAMED)


def mark_unmeasured(recording: Recording) -> None:
    """Fill in each module's `unmeasured`, so that no report shows an unknown sum as zero."""
    ops = [node for node in recording.nodes if node.kind is Kind.OP]
    blocks: dict[Block, list[RecordedNode]] = collections.defaultdict(list)
    for node in ops:
        if node.block is not None:
            blocks[node.block].append(node)
    for nodes in blocks.values():
        _move_to_enclosing_module(recording, nodes)
    opaque = [node for node in ops if node.role is Role.OPAQUE]
    unseen = [name for name, info in recording.modules.items() if info.is_unseen]
    if not (opaque or unseen):
        return
    sums = tuple(name for name, each in recording.metrics.items() if each.merge is Merge.SUM)
    in_model = [node for node in opaque if node.module is not None]
    # An op without a time ran before we knew of it.
    untimed = _with_ancestors(x.module for x in in_model if FORWARD_MS.name not in x.metrics)
    for name in untimed if FORWARD_MS.name in sums else ():
        recording.modules[name].unmeasured += (FORWARD_MS.name,)
    closed, around_unseen = {node.module or "" for node in in_model}, _with_ancestors(unseen)
    counted = _with_ancestors(node.module for node in ops if FLOPS.name in node.metrics)
    for name in (closed | around_unseen) - counted:
        recording.modules[name].unmeasured += (FLOPS.name,)
    without_ops = recording.modules_run - _with_ancestors(node.module for node in ops)
    for name in (*unseen, *(x for x in without_ops if not closed.isdisjoint(lineage(x)))):
        recording.modules[name].unmeasured = sums
    recording.modules_run |= around_unseen
    hiding = [node.module for node in opaque if not (node.block and node.block.is_kernel)]
    if hiding or unseen:
        _note_hidden(recording, dict.fromkeys([*hiding, *unseen]))


def _with_ancestors(modules: Iterable[str | None]) -> set[str]:
    return {name for module in set(modules) for name in lineage(module or "")}


def _note_hidden(recording: Recording, modules: Collection[str | None]) -> None:
    """Say which code could not be checked. None stands for that outside the model."""
    why = "compiled code, TorchScript, extensions and other threads hide their ops"
    if inside := [each for each in modules if each is not None]:
        recording.unchecked[f"the hidden ops of {_outermost(inside)}"] = why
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
