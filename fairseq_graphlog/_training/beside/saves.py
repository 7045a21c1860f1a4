"""Tells which trained weights a saved object holds, by a few values of each. It reads no file."""

from __future__ import annotations

import collections
from typing import Any, Iterator, Mapping, NamedTuple, Sequence

import torch
from torch import Tensor, nn

from ..._capture.compat import private, wrappers
from ..._capture.compat.optimizers import StepCallers, has_other_ranks
from ..._capture.containers import SCALARS, Contents, contents_of, walk
from ..._data.beside import Beside, Lack
from ..._data.updates import Line
from ..._log import stops_on_error
from ..._probes.bounds import real_values

_VALUES = 64  # of each weight
_RELATED = 0.5  # a cosine. An average or an earlier state is above it, and chance is 4 sigmas below
_UNRELATED, _MIN_POOLED = 0.15, 128  # likewise, for the values of many weights together
_MAX_SAVES = 1000
_guarded = stops_on_error("watch the checkpoints")


class _Weight(NamedTuple):
    """A few of its values before training, and now."""

    model: str
    name: str
    size: int
    shape: tuple[int, ...]
    is_frozen: bool
    first: Tensor
    now: Tensor | None = None

    @property
    def is_matrix(self) -> bool:
        return len(self.shape) > 1

    @property
    def has_moved(self) -> bool:
        """Take one that is gone for trained, as an adapter is that was merged or dropped."""
        return not self.is_frozen if self.now is None else not _is_same(self.now, self.first)


class SavedWeights:
    """Fills in the saves of a `Beside`."""

    def __init__(self, seen: Beside) -> None:
        self.is_on = True  # until a fault, or until all has been saved
        self._models: Mapping[str, nn.Module] = {}
        self._seen = seen
        self._first: dict[int, _Weight] = {}  # by the weight's id
        self._held: set[int] = set()
        self._unchanged: set[int] = set()  # saved as they began, as in an average that lags
        self._trainings = 0  # after several, the best may be saved, and not the last
        self._unexplained = 0  # how many other numbers the files hold

    @_guarded
    def set_models(self, models: Mapping[str, nn.Module], are_new: bool) -> None:
        """Call this before each update. The mapping must not keep the models alive."""
        self._models = models
        if not are_new:
            return
        self._first, self._held, self._unchanged = {}, set(), set()
        self._trainings += 1
        with private.disable_torch_function(), private.disable_torch_dispatch():
            for model, name, weight in self._weights():
                if (values := values_of(weight)) is not None:
                    size, shape = private.local_part(weight).numel(), tuple(weight.shape)
                    is_frozen = not weight.requires_grad
                    self._first[id(weight)] = _Weight(model, name, size, shape, is_frozen, values)

    @_guarded
    def on_save(self, args: Sequence[Any], _: object) -> None:
        if not self._first:
            return
        saves = self._seen.saves
        saves.count += 1
        with private.disable_torch_function(), private.disable_torch_dispatch():
            self._read(args[0], self._by_now())
        self.is_on = not (saves.is_unclear or (saves.has_weights and not saves.missing))
        if not self.is_on:
            self._first = {}

    def on_export(self) -> None:
        """The weights may have been written in another format."""
        if self._first:
            self._seen.saves.is_unclear, self.is_on, self._first = True, False, {}

    def _weights(self) -> Iterator[tuple[str, str, Tensor]]:
        for model, each in list(self._models.items()):
            for name, weight in nn.Module.named_parameters(wrappers.unwrapped(each)):
                yield model, name, weight

    def _by_now(self) -> dict[int, _Weight]:
        found = {key: x._replace(first=x.first.cpu()) for key, x in self._first.items()}
        for model, name, weight in self._weights():  # a script's models get their names late
            values = values_of(weight) if id(weight) in found else None
            if values is not None and values.shape == found[id(weight)].first.shape:
                now = values.cpu()
                found[id(weight)] = found[id(weight)]._replace(model=model, name=name, now=now)
        # A vector says little: batch norm's variances look like its gains.
        has_matrices = any(each.is_matrix and each.has_moved for each in found.values())
        return {key: each for key, each in found.items() if each.is_matrix or not has_matrices}

    def _read(self, saved: object, weights: dict[int, _Weight]) -> None:
        saves, clock = self._seen.saves, self._seen.clock
        moved = {key for key, each in weights.items() if each.has_moved}
        # pickle saves one storage at a time, and a distributed checkpoint this rank's tensors.
        is_piece = torch.is_storage(saved) or (isinstance(saved, Tensor) and has_other_ranks())
        if is_piece or saves.count > _MAX_SAVES:
            saves.is_unclear = True
            return
        if not moved:
            return
        lack = self._compare(saved, weights)
        if lack is Lack.OPTIMIZER and saves.lack:
            lack = None
        elif lack is not None and saves.lack is Lack.OPTIMIZER:  # that says least
            saves.lack = saves.line = None
        if lack not in (None, Lack.OPTIMIZER) and clock not in saves.clocks:
            saves.clocks.append(clock)
        if (self._held and not saves.has_weights) or (lack and saves.line is None):
            saves.line, saves.update = Line("save", *StepCallers().source_of()), self._seen.update
        saves.lack, saves.has_weights = saves.lack or lack, saves.has_weights or bool(self._held)
        models = {weights[key].model for key in self._held if key in weights}
        moved -= (self._held | self._unchanged) if self._held else set()
        missing = [each for key, each in weights.items() if key in moved]
        missing = [each for each in missing if not models or each.model in models]
        if any(weights[key].is_frozen for key in self._held if key in weights):
            missing = []  # an adapter was merged into them
        saves.is_unclear = bool(missing) and 2 * self._unexplained >= sum(x.size for x in missing)
        saves.missing = tuple(f"{each.model}.{each.name}".lstrip(".") for each in missing)
        signed = (x.size if x.is_frozen else -x.size for x in weights.values() if x.model in models)
        saves.is_adapter = sum(signed) > 0 and not self._unexplained

    def _compare(self, saved: object, weights: dict[int, _Weight]) -> Lack | None:
        """Note the weights that it holds. Return what it has instead, if it seems meant to."""
        by_size = collections.defaultdict(list)
        for key, each in weights.items():
            by_size[each.size].append(key)
        only_matrices = all(each.is_matrix for each in weights.values())
        untrained, strangers, named = 0, [], list(_named_tensors(saved))
        for name, tensor in named:
            values = None if only_matrices and tensor.dim() < 2 else values_of(tensor)
            if values is None:  # it may be a quantised copy, or a flat one
                is_flat = tensor.is_floating_point() and tensor.numel() > max(by_size)
                self._unexplained += tensor.numel() if is_flat or tensor.dim() > 1 else 0
                continue
            values, keys = values.cpu(), by_size.get(private.local_part(tensor).numel(), [])
            if same := [key for key in keys if _is_same(values, weights[key].first)]:
                self._unchanged.update(same)
                untrained += 1
            elif related := [key for key in keys if _is_related(values, weights[key])]:
                self._held.update(related)
            else:
                same_name = (weights[x] for x in keys if f".{name}".endswith(f".{weights[x].name}"))
                alike = (x for x in same_name if _has_same_layout(tensor, x))
                strangers.append((values, next(alike, None), tensor.numel()))
        pairs = [(x, y) for x, y, _ in strangers if y]
        if self._trainings == 1 and not self._held and _is_other_instance(pairs):
            self._unexplained += sum(size for _, weight, size in strangers if weight is None)
            return Lack.OTHER_MODEL
        self._unexplained += sum(size for _, _, size in strangers)
        if untrained:  # a single tensor is no checkpoint
            return None if isinstance(saved, Tensor) else Lack.UNTRAINED
        sizes = [x.numel() for _, x in named if x.is_floating_point() and x.numel() != 1]
        if sizes:  # shards that were not gathered are empty
            return Lack.EMPTY if len(sizes) > 1 and 2 * sizes.count(0) >= len(sizes) else None
        return _lack_without_tensors(saved)


def values_of(tensor: Tensor) -> Tensor | None:
    """Copy a few evenly spaced values, on their device."""
    values = real_values(tensor)
    if values is None or not (values.numel() and values.is_floating_point()):
        return None
    spacing = max(values.numel() // _VALUES, 1)
    return values.reshape(-1)[:: spacing - (spacing > 1 and not spacing % 2)][:_VALUES].clone()


def _contents(item: Any) -> Contents:
    if isinstance(item, nn.Module):
        return nn.Module.named_parameters(item)
    return () if _is_optimizers(item) else contents_of(item)


def _is_optimizers(state: object) -> bool:
    return isinstance(state, dict) and "param_groups" in state and "state" in state


def _named_tensors(saved: object) -> Iterator[tuple[str, Tensor]]:
    return ((str(key), x) for _, key, x, _ in walk(saved, _contents) if isinstance(x, Tensor))


def _is_same(saved: Tensor, first: Tensor) -> bool:
    return saved.equal(first.to(saved.dtype))


def _cosine(one: Tensor, other: Tensor) -> float:
    return float(torch.cosine_similarity(one.double(), other.double(), dim=0, eps=1e-30))


def _is_related(saved: Tensor, weight: _Weight) -> bool:
    states = (each for each in (weight.now, weight.first) if each is not None)
    return any(_is_same(saved, each) or _cosine(saved, each) > _RELATED for each in states)


def _has_same_layout(saved: Tensor, weight: _Weight) -> bool:
    """An export for another framework may transpose a matrix, and keep its name."""
    if saved.shape != weight.shape:
        return False
    is_square = saved.dim() == 2 and len(saved) == saved.shape[1]
    transposed = values_of(saved.t()) if is_square else None
    return transposed is None or not _is_related(transposed.cpu(), weight)


def _is_other_instance(pairs: Sequence[tuple[Tensor, _Weight]]) -> bool:
    """Tell whether tensors with the names of weights have nothing to do with those, then or now."""
    states = [(x, y.first, y.now) for x, y in pairs if y.now is not None]
    if sum(len(each[0]) for each in states) < _MIN_POOLED:
        return False
    cosines = [sum(_cosine(x[0], x[side]) for x in states) / len(states) for side in (1, 2)]
    return max(cosines) < _UNRELATED


def _lack_without_tensors(saved: object) -> Lack | None:
    """Tell a checkpoint from settings or results, in which a dict may also be empty."""
    has_optimizer = any(_is_optimizers(each) for _, _, each, _ in walk(saved, _contents))
    if isinstance(saved, Mapping):
        others = [x for x in saved.values() if not (isinstance(x, Mapping) and not x)]
        is_checkpoint = has_optimizer or all(type(each) in SCALARS for each in others)
        if not saved or (is_checkpoint and len(others) < len(saved)):
            return Lack.EMPTY
    return Lack.OPTIMIZER if has_optimizer else None
