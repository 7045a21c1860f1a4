"""Which of a validation's examples were trained on. Their fingerprints never leave the process."""

from __future__ import annotations

import collections
import functools
from typing import Callable, Iterable

from ..._data.beside import Beside, Evaluation
from ..._probes.fingerprints import Hasher, Snapshot, may_be_users

_MAX_KEPT = 1 << 14  # fingerprints. Past that, each set keeps the same half of all there could be
_MAX_BATCHES, _MAX_EXAMPLES = 20_000, 5_000_000  # of training, after which no more are looked at
_TOGETHER, _SMALL_BATCH = 16, 1 << 16  # batches, and values in each
_MAX_MISSES = 32  # steps in a row whose examples could not be read
_FULL_EPOCH = 256  # known examples in a row


class _Sample:
    """The fingerprints that are nearest to 0."""

    def __init__(self) -> None:
        self.kept: set[int] = set()
        self.limit = 1 << 63

    def chosen(self, fingerprints: Iterable[int]) -> list[int]:
        return [each for each in fingerprints if abs(each) <= self.limit]

    def add(self, fingerprints: Iterable[int]) -> None:
        self.kept.update(self.chosen(fingerprints))
        while len(self.kept) > _MAX_KEPT:
            self.limit //= 2
            self.kept = set(self.chosen(self.kept))

    @property
    def count(self) -> int:
        """Estimate how many different ones were added."""
        return len(self.kept) * ((1 << 63) // self.limit)


class Examples:
    """Takes the batches in their order, each as soon as it has arrived from its device."""

    def __init__(self, seen: Beside) -> None:
        self._seen, self._hasher, self._trained = seen, Hasher(), _Sample()
        self._queue: collections.deque[tuple[Snapshot | None, Callable[[list[int]], None]]]
        self._queue = collections.deque()
        self._of_passes: dict[int, _Sample] = {}  # by the evaluation's id, until it is closed
        self._unclear: set[int] = set()  # likewise
        self._batches = self._misses = self._examples = self._known = self._first_count = 0
        self.has_epoch = False  # training has begun to repeat its examples

    @property
    def wants_training(self) -> bool:
        has_room = self._batches < _MAX_BATCHES and self._examples < _MAX_EXAMPLES
        return (
            has_room
            and self._misses < _MAX_MISSES
            and not (self.has_epoch or self._seen.has_held_out)
        )

    def add_training(self, batch: Snapshot | None) -> None:
        self._batches, self._misses = self._batches + 1, self._misses + 1
        if batch is not None and batch.is_whole:
            self._misses = 0
            self._queue.append((batch, self._trained_on))

    def add(self, evaluation: Evaluation, batch: Snapshot | None) -> None:
        if batch is None or not batch.is_whole:
            self._unclear.add(id(evaluation))
        self._queue.append((batch, functools.partial(self._scored, evaluation, batch)))
        self.advance(waits=False)

    def are_all_new(self, evaluation: Evaluation) -> bool:
        """Tell whether some of its examples have arrived, and none was trained on."""
        sample = self._of_passes.get(id(evaluation))
        return sample is not None and self._trained.kept.isdisjoint(sample.kept)

    def forget_training(self) -> None:
        self._queue.append((None, lambda _: self._forget_training()))

    def _forget_training(self) -> None:
        self._trained, self.has_epoch = _Sample(), False
        self._known = self._first_count = self._seen.trained_examples = 0

    def close(self, evaluation: Evaluation, then: Callable[[Evaluation], None] | None) -> None:
        """Fill in its numbers once all its batches have arrived, and hand it on."""
        self._queue.append((None, lambda _: self._close(evaluation, then)))

    def advance(self, waits: bool) -> None:
        if not waits and self._batches > 2 * _TOGETHER and self._may_wait():
            return
        while self._queue and (waits or (x := self._queue[0][0]) is None or x.has_arrived):
            batch, use = self._queue.popleft()
            use([] if batch is None else self._hasher.of_examples(batch))

    def _may_wait(self) -> bool:
        """After a step the caches are cold, so a few batches together cost little more than one."""
        return len(self._queue) < _TOGETHER and all(
            use == self._trained_on and batch is not None and batch.size < _SMALL_BATCH
            for batch, use in self._queue
        )

    def _trained_on(self, fingerprints: list[int]) -> None:
        trained, chosen = self._trained, self._trained.chosen(fingerprints)
        self._known = self._known + len(chosen) if trained.kept.issuperset(chosen) else 0
        trained.add(chosen)
        self._examples += len(fingerprints)
        self._first_count = self._first_count or trained.count
        self.has_epoch = self._known >= min(_FULL_EPOCH, len(trained.kept)) > 1
        # If each batch is the whole graph or table, other parts of it may be scored.
        self._seen.trained_examples = trained.count if trained.count > self._first_count else 0

    def _scored(
        self, evaluation: Evaluation, batch: Snapshot | None, fingerprints: list[int]
    ) -> None:
        if batch is not None and not evaluation.examples:
            evaluation.may_be_users = may_be_users(batch)
        self._of_passes.setdefault(id(evaluation), _Sample()).add(fingerprints)
        evaluation.examples += len(fingerprints)
        evaluation.digest += sum(fingerprints)

    def _close(self, evaluation: Evaluation, then: Callable[[Evaluation], None] | None) -> None:
        sample = self._of_passes.pop(id(evaluation), _Sample())
        if evaluation.examples:
            margin = 1 if sample.limit == 1 << 63 else 0.95  # an estimate may be a little high
            evaluation.distinct = margin * sample.count / evaluation.examples
        compared = self._trained.chosen(sample.kept)
        if compared and id(evaluation) not in self._unclear:
            evaluation.trained = len(self._trained.kept.intersection(compared)) / len(compared)
        self._unclear.discard(id(evaluation))
        if then is not None:
            then(evaluation)
