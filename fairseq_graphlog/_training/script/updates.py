"""Decides when an update of a hand-written loop is over, by the optimizers that have stepped.

Only backward passes and steps decide, so that updates have the same numbers whichever are recorded.
"""

from __future__ import annotations

import traceback
import weakref
from dataclasses import dataclass, field
from types import CodeType
from typing import Hashable, List, Tuple

from torch.optim import Optimizer

from ..._capture.compat import private
from ..._capture.compat.optimizers import StepCallers, held_by
from ..._data.updates import Line
from ..standstill import MIN_PASSES

Position = List[Tuple[CodeType, int]]  # the line of each running function, outermost first


@dataclass
class Update:
    """What has been seen of one update. A *round* of it ends when the loop comes back."""

    passes: list[Hashable] = field(default_factory=list)  # where each backward was called
    optimizers: set[int] = field(default_factory=set)  # the numbers of those that have stepped
    turns: set[int] = field(default_factory=set)  # of those, and those that a scaler has skipped
    awaited: set[frozenset[int]] | None = None  # the ids of what each of the others holds
    moved: set[int] = field(default_factory=set)  # the ids of what has had a step
    idle: set[int] = field(default_factory=set)  # the sites of an evaluation
    newcomer: tuple[frozenset[int], Position] | None = None  # an optimizer that has led, and where
    rounds: int = 1
    known: int = 0  # how many optimizers had been built by its last step or backward pass
    has_stepped: bool = False  # in this round, also by hand
    has_call: bool = False
    is_in_pass: bool = False  # a forward pass has begun unrecorded, and has had no backward
    has_restarted: bool = False  # a recording was given up
    gave_up_gradients: bool = False  # and one of its calls had gradients on
    is_scaled: bool = False  # by a loss scaler that is enabled
    has_overflowed: bool = False
    is_late: bool = False  # other work has followed the last step


class Cycle:
    """A script's optimizers, and which of them make up an update. It keeps none of them alive.

    An update awaits those that stepped in the one before it, and those that are new.
    """

    def __init__(self) -> None:
        self.optimizers: weakref.WeakKeyDictionary[Optimizer, int] = weakref.WeakKeyDictionary()
        # Those that have yet to step, and where each was built.
        self.unstepped: weakref.WeakKeyDictionary[Optimizer, Line] = weakref.WeakKeyDictionary()
        self.have_stepped: set[int] = set()
        self.has_unseen_steps = False
        self.built = 0
        self._callers = StepCallers()
        self._new: set[int] = set()  # since the last update ended
        self._last: set[int] = set()  # those that stepped in it
        self._earlier: set[int] = set()  # and in any before this one
        self._versions: dict[int, int] = {}

    @property
    def is_by_hand(self) -> bool:
        """Tell whether no step will be heard of, so that each backward pass counts as one."""
        return self.has_unseen_steps or not self.optimizers

    def add(self, optimizer: Optimizer) -> int:
        """Return the optimizer's number."""
        if optimizer not in self.optimizers:
            self.optimizers[optimizer], self.built = self.built, self.built + 1
            self._new.add(self.optimizers[optimizer])
            self.unstepped[optimizer] = Line(type(optimizer).__name__, *self._callers.source_of())
        return self.optimizers[optimizer]

    def note_step(self, optimizer: Optimizer, update: Update) -> None:
        self.have_stepped.add(number := self.add(optimizer))
        self.unstepped.pop(optimizer, None)
        self.has_unseen_steps = update.has_overflowed = False
        update.optimizers.add(number)
        self.note_turn(optimizer, update)

    def note_turn(self, optimizer: Optimizer, update: Update) -> None:
        """Note a step, or one that a loss scaler has skipped."""
        update.turns.add(number := self.add(optimizer))
        update.has_stepped, update.known = True, self.built
        if update.awaited is None:
            active = self._last | self._new
            others = (x for x, n in self.optimizers.items() if n in active and n != number)
            update.awaited = set(map(_held, others))
            if update.awaited and self._last and number not in self._last:
                update.newcomer = _held(optimizer), _position()
        if update.awaited:
            update.awaited.discard(held := _held(optimizer))
            update.moved.update(held)
        if update.newcomer and not update.awaited:
            # If it comes later in the loop's body, its step was the end of the last iteration.
            (held, position), update.newcomer = update.newcomer, None
            if _comes_later(position, _position()):
                update.awaited.add(held)
                update.moved -= held

    def sat_out(self, update: Update) -> dict[Optimizer, Line]:
        """Return those that have never stepped, and were not merely built for what comes next."""
        idle = set(range(update.known)) - update.turns
        return {x: at for x, at in self.unstepped.items() if self.optimizers[x] in idle}

    def lacks_weights(self, update: Update) -> bool:
        """Tell whether an awaited optimizer has weights that have had no step in the update."""
        is_new_training = self._earlier and self._earlier.isdisjoint(update.turns)
        return not is_new_training and not all(map(update.moved.issuperset, update.awaited or ()))

    def waits_for_another_round(self, update: Update) -> bool:
        return update.rounds < MIN_PASSES and self.lacks_weights(update)

    def count(self, update: Update) -> int:
        """Return how many updates this one was. Rounds count if they waited in vain."""
        if update.has_overflowed:
            return 0
        if not update.optimizers:
            return max(len(update.passes), 1)
        return update.rounds if self.lacks_weights(update) else 1

    def end(self, update: Update) -> bool:
        """Tell whether the update has turned to other optimizers than those of the last."""
        if not update.optimizers:
            return False
        has_turned = bool(self._last) and self._last.isdisjoint(update.turns)
        self._last, self._new = update.turns, set(range(update.known, self.built))
        self._earlier |= update.turns
        return has_turned

    def look_for_unseen_step(self) -> bool:
        """Tell whether a weight was written since the last call. A compiled step tells no hook."""
        last = (group["params"][-1:] for each in self.optimizers for group in each.param_groups)
        with private.disable_torch_function():
            versions = {id(x): private.version_of(x) for weights in last for x in weights}
        before, self._versions = self._versions, versions
        self.has_unseen_steps = any(before.get(key, new) != new for key, new in versions.items())
        return self.has_unseen_steps


def _position() -> Position:
    return [(frame.f_code, line) for frame, line in traceback.walk_stack(None)][::-1]


def _comes_later(one: Position, other: Position) -> bool:
    forks = ((a, b) for a, b in zip(one, other) if a != b)
    return next((a[0] is b[0] and a[1] > b[1] for a, b in forks), False)


def _held(optimizer: Optimizer) -> frozenset[int]:
    return frozenset(map(id, held_by([optimizer])))
