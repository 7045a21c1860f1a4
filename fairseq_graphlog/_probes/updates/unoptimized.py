"""Which of the weights that the step read are in no optimizer, or in one that did not step."""

from __future__ import annotations

import gc
import types
from typing import Any, Iterable, Iterator, Mapping, NamedTuple

from torch import Tensor, nn
from torch.optim import Optimizer

from ..._capture.compat import private
from ..._capture.compat.optimizers import held_by, live_instances
from ..._capture.containers import Contents, contents_of, walk
from ..._capture.scopes.inventory import Models
from ..._capture.tensors import is_lazy, is_parameter
from ..._data.observations import Unoptimized
from ..._data.recording import Recording, Role
from .optimizers import Holds, OptimizerTable

# How far a module's plain attributes are searched for a weight.
_MAX_DEPTH, _MAX_ITEMS = 4, 5000
_FROZEN_AT_START = 1000  # some Pythons freeze a few hundred objects of their own
_MAX_HISTORY = 16  # autograd's functions between a parameter and a tensor that was meant to be one


class _Weight(NamedTuple):
    """A tensor that needs a gradient, and that the step did not make."""

    identity: int
    leaves: list[Tensor]  # where its gradient ends up
    is_parameter: bool
    versions: list[tuple[int, int]]  # of the leaves, when it was first read


class ReadWeights:
    """The weights that one recording read, to be compared with the optimizers."""

    def __init__(self, recording: Recording, model: nn.Module, table: OptimizerTable) -> None:
        self._recording, self._model, self._table = recording, model, table
        self._weights: dict[int, _Weight] = {}  # by node
        self.inputs: set[int] = set()  # the ids of those that need a gradient

    def add(self, index: int, tensor: Tensor) -> None:
        leaves = _leaves(tensor)
        self._table.read.update(map(id, leaves))
        self._weights[index] = _Weight(id(tensor), leaves, is_parameter(tensor), _versions(leaves))

    def note_waiting(self) -> None:
        """As the recording ends, note the weights without a gradient whose turn is yet to come."""
        table, nodes = self._table, self._recording.nodes
        without_gradient = {
            weight.identity: index
            for index, weight in self._weights.items()
            if weight.is_parameter and nodes[index].gradient is None
        }
        if not without_gradient or any(x.kind is Holds.UNKNOWN for x in table.stepped.values()):
            return
        optimizers = table.named or live_instances(Optimizer)
        held = [set(map(id, table.holding(each).tensors)) for each in optimizers]
        active = {id(x) for each in table.stepped.values() for x in each.tensors}
        if not active:  # the step is yet to come, for the optimizers that have a gradient to apply
            with_gradient = {
                w.identity for i, w in self._weights.items() if nodes[i].gradient is not None
            }
            active = active.union(*(each for each in held if not with_gradient.isdisjoint(each)))
        # An optimizer that holds copies may be at work for weights that it does not list.
        if not all(map(active.isdisjoint, held)):
            waiting = set().union(*held).difference(active).intersection(without_gradient)
            self._recording.observations.awaiting_step = {without_gradient[x] for x in waiting}

    def note_unoptimized(self, modules: Mapping[str, nn.Module], shards: set[int]) -> None:
        """As the update ends, note the weights that nothing moves. `shards` are nodes."""
        recording, holdings = self._recording, self._table.holdings()
        seen, is_for_input = recording.observations, not any(each.weights for each in holdings)
        is_for_input &= any(id(x) in self.inputs for each in holdings for x in each.tensors)
        if not holdings or is_for_input:  # as in style transfer
            return
        by_hand = {index for x in seen.updates.steps if x.is_by_hand for index in x.weights}
        weights = {index: each for index, each in self._weights.items() if index not in by_hand}
        is_known = not shards and all(x.kind in (Holds.OWN, Holds.COPIES) for x in holdings)
        moved = (tensor for each in holdings for tensor in each.tensors)
        unoptimized = self._without(weights, moved) if is_known else {}
        seen.knows_held_weights = is_known
        seen.updated = shards | (self._weights.keys() - unoptimized.keys())
        if unoptimized:  # a second optimizer may step at other times
            unoptimized = self._without(unoptimized, held_by(live_instances(Optimizer)))
        if not unoptimized:
            return
        is_frozen = gc.get_freeze_count() > _FROZEN_AT_START
        seen.may_miss_optimizers = is_frozen and not self._table.named
        self._note_helper_models(unoptimized)
        hidden = dict(_unregistered_tensors(modules))
        for index, weight in unoptimized.items():
            name = recording.nodes[index].parameter or hidden.get(weight.identity, "")
            if name or weight.is_parameter:
                is_derived = id(weight.leaves[0]) != weight.identity
                seen.unoptimized.append(Unoptimized(index, name, is_derived))

    def _note_helper_models(self, unoptimized: dict[int, _Weight]) -> None:
        """Find the models that only serve another's training, as a teacher does."""
        seen, root = self._recording.observations, self._model
        for model in root.children() if isinstance(root, Models) and seen.updated else ():
            own = set(map(id, model.parameters()))
            read = {index for index, each in self._weights.items() if each.identity in own}
            if read <= unoptimized.keys():
                seen.in_helper_models.update(dict.fromkeys(read, not model.training))

    def _without(self, weights: dict[int, _Weight], moved: Iterable[Tensor]) -> dict[int, _Weight]:
        """Leave out these tensors' weights, and those that the user's own code updates."""
        held = {id(each): each for each in moved}
        weights = {index: each for index, each in weights.items() if each.identity not in held}
        if not weights:
            return {}
        storages = set(map(_storage, held.values()))
        written_through_data = self._written_through_data()
        return {
            index: weight
            for index, weight in weights.items()
            if weight.leaves and storages.isdisjoint(map(_storage, weight.leaves))
            if index not in written_through_data and weight.versions == _versions(weight.leaves)
        }

    def _written_through_data(self) -> set[int]:
        """Return the nodes whose `.data` was taken to be written to, which changes no version."""
        nodes = self._recording.nodes
        read = {source for node in nodes if not node.writes for source, _ in node.inputs}
        read |= {source for node in nodes if node.writes for source, _ in node.inputs[1:]}
        aliases = (
            node for i, node in enumerate(nodes) if node.role is Role.DETACH and i not in read
        )
        return {source for node in aliases for source, _ in node.inputs}


def _versions(tensors: list[Tensor]) -> list[tuple[int, int]]:
    return [(_storage(each), private.version_of(each)) for each in tensors]


def _storage(tensor: Tensor) -> int:
    storage = None if is_lazy(tensor) else private.storage_of(private.local_part(tensor))
    return id(tensor) if storage is None else private.address_of(storage)


def _leaves(tensor: Tensor) -> list[Tensor]:
    """Return the tensors that get this one's gradient, or none if it has a long history."""
    if tensor.is_leaf:
        return [tensor]
    base = private.base_of(tensor)
    if base is not None and base.requires_grad:
        return _leaves(base)
    functions = [private.grad_fn_of(tensor)]
    for function in functions:
        functions += [each for each, _ in getattr(function, "next_functions", ()) if each]
        if len(functions) > _MAX_HISTORY:
            return []
    return [each.variable for each in functions if hasattr(each, "variable")]


def _unregistered_tensors(modules: Mapping[str, nn.Module]) -> Iterator[tuple[int, str]]:
    """Yield the id and the name of each tensor that a module holds without torch's knowing."""
    registries = set(vars(nn.Module()))
    for name, module in modules.items():
        held = {**vars(module), **private.buffers_of(module)}
        root = types.SimpleNamespace(**{k: v for k, v in held.items() if k not in registries})
        paths = {id(root): name}
        for container, key, item, depth in walk(root, _contents, _MAX_ITEMS):
            if depth > _MAX_DEPTH:
                break
            if id(item) not in paths:
                is_item = isinstance(container, (dict, list, tuple, set))
                step = f"[{key!r}]" if is_item else f".{key}"
                paths[id(item)] = (paths[id(container)] + step).lstrip(".")
                if issubclass(type(item), Tensor):
                    yield id(item), paths[id(item)]


def _contents(value: Any) -> Contents:
    return value.named_parameters() if isinstance(value, nn.Module) else contents_of(value)
