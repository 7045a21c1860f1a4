"""Which write in place changed a tensor that the backward pass needed.

autograd's error gives only two versions of that tensor. So this notes the memory that each op
saved and the memory that each write changed, with their versions, and matches the two at the end.
"""

from __future__ import annotations

import collections
import contextlib
import weakref
from typing import Any, Iterable, Mapping, NamedTuple, Sequence

from torch import Tensor, nn
from torch.optim import Optimizer

from .._capture.compat import private
from .._capture.compat.optimizers import StepCallers, held_by, hook_steps
from .._capture.ops import RENORMALISING, PendingOp
from .._capture.probe import Context, Probe
from .._data.observations import Overwrite
from .._data.recording import RecordedNode


class _Write(NamedTuple):
    """One change to a storage."""

    position: int  # the last node at that time
    version: int  # afterwards
    author: Overwrite


class Overwrites(Probe):
    """Keeps addresses, not tensors. What an op saved stays alive, so no address is reused."""

    needs_real_step = True

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._saved: list[tuple[int, int, int]] = []  # a node, a storage and its version
        self._guessed: set[int] = set()  # nodes that may have saved less than is listed
        self._writes: dict[int, list[_Write]] = collections.defaultdict(list)  # by storage
        # What `.data` gives shares the memory, but counts versions of its own.
        self._unversioned: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()
        self._callers = StepCallers()
        hook_steps(self._after_step, context.undo)

    def on_saved(self, index: int, saved: Sequence[Any]) -> None:
        for each in saved:
            if isinstance(each, Tensor) and (address := _address(each)):
                self._saved.append((index, address, private.version_of(each)))

    def on_op(self, node: RecordedNode, pending: PendingOp, outputs: Sequence[Tensor]) -> None:
        if node.writes or pending.written:
            index = len(self.context.recording.nodes) - 1
            self._note_writes(pending.written or outputs, Overwrite(index))
            if node.requires_grad and pending.written:
                self._guess_saved(index, pending.written[0], pending.tensors)
        elif node.op == "data":
            self._unversioned[id(outputs[0])] = outputs[0]
        elif node.op in RENORMALISING:
            index = len(self.context.recording.nodes) - 1
            self._note_writes(pending.op.may_change(pending.args, pending.kwargs), Overwrite(index))

    def finish(self, modules: Mapping[str, nn.Module]) -> None:
        recording = self.context.recording
        failure, versions = recording.failure, recording.observations.stale_versions
        if failure is None or versions is None or not failure.in_backward:
            return
        expected, found = versions
        first_writes = set()
        for index, address, version in self._saved:
            if (index, version) == (failure.node, expected):
                later = (each for each in self._writes[address] if each.position >= index)
                culprits = [each for each in later if expected < each.version <= found]
                first_writes.update(culprits[:1])
        if len(first_writes) == 1 or (first_writes and failure.node not in self._guessed):
            earliest = min(first_writes, key=lambda each: each.position)
            recording.observations.overwrite = earliest.author

    def _note_writes(self, tensors: Iterable[Tensor], author: Overwrite) -> None:
        position = len(self.context.recording.nodes) - 1
        for tensor in tensors:
            base = private.base_of(tensor)
            if id(tensor if base is None else base) not in self._unversioned:
                write = _Write(position, private.version_of(tensor), author)
                self._writes[_address(tensor)].append(write)

    def _guess_saved(self, index: int, target: Tensor, operands: Sequence[Tensor]) -> None:
        """Assume that a write to a view saved all its operands, since autograd hides which."""
        if private.base_of(target) is None:
            return
        self._guessed.add(index)
        written = _address(target)
        self._saved.append((index, written, private.version_of(target)))
        for operand in operands[1:]:
            address = _address(operand)
            self._saved.append((index, address, private.version_of(operand) - (address == written)))

    def _after_step(self, optimizer: Optimizer) -> None:
        # This runs inside the user's step. A fault leaves the write without a name.
        with contextlib.suppress(Exception), private.disable_torch_function():
            source, location = self._callers.source_of(optimizer)
            if source:
                self._note_writes(held_by([optimizer]), Overwrite(None, source, location))


def _address(tensor: Tensor) -> int:
    """Return a number for a tensor's storage, or 0 if it has none."""
    storage = private.storage_of(tensor)
    return 0 if storage is None else private.address_of(storage)
