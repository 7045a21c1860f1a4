"""Which of the weights that the step read are in no optimizer, or in one that did not step."""

from __future__ import annotations

import contextlib
import functools
import gc
import types
from typing import Any, Iterator, Mapping, NamedTuple, Sequence

from torch import Tensor, nn
from torch.optim import Optimizer

from .._capture.compat import private
from .._capture.compat.optimizers import StepHook, held_by, live_instances
from .._capture.containers import Contents, contents_of, walk
from .._capture.probe import Context, Probe
from .._capture.scopes.models import Models
from .._capture.tensors import is_lazy, is_parameter
from .._data.findings import OPTIMIZER
from .._data.graph import Edge, Kind
from .._data.observations import Unoptimized
from .._data.recording import Role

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


class Optimizers(Probe):
    """Compares weights with optimizers, if a trainer names those or one steps while recording."""

    needs_real_step = True
    subjects = (OPTIMIZER,)

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._weights: dict[int, _Weight] = {}  # by node
        self._stepped: dict[int, Any] = {}
        self._trains_copies = False
        self._read: set[int] = set()  # the ids of the weights' leaves
        StepHook(self._after_step, context.hooks)

    def on_tensor(self, edge: Edge, tensor: Tensor, is_view: bool) -> None:
        node = self.context.recording.nodes[edge[0]]
        if node.tracked and node.kind is Kind.CONSTANT:  # as parameters are, until they get names
            leaves = _leaves(tensor)
            self._read.update(map(id, leaves))
            self._weights[edge[0]] = _Weight(
                id(tensor), leaves, is_parameter(tensor), _versions(leaves)
            )

    def finish(self, modules: Mapping[str, nn.Module]) -> None:
        recording, named = self.context.recording, self._named()
        optimizers = list(named or self._stepped.values())
        if not recording.is_whole_step:
            return
        seen = recording.observations
        seen.awaiting_step = self._waiting(optimizers if named else None)
        if not optimizers:
            return
        shards = {
            index
            for managed, index in self.context.inventory.managed_nodes.items()
            if managed.is_sharded
        }
        seen.knows_held_weights = not (self._trains_copies or shards)
        unoptimized = self._without(self._weights, optimizers) if seen.knows_held_weights else {}
        seen.updated = shards | (self._weights.keys() - unoptimized.keys())
        if unoptimized and (unoptimized := self._without(unoptimized, live_instances(Optimizer))):
            seen.may_miss_optimizers = named is None and gc.get_freeze_count() > _FROZEN_AT_START
            self._note_helper_models(unoptimized)
            hidden = dict(_unregistered_tensors(modules))
            for index, weight in unoptimized.items():
                name = recording.nodes[index].parameter or hidden.get(weight.identity, "")
                if name or weight.is_parameter:
                    is_derived = id(weight.leaves[0]) != weight.identity
                    seen.unoptimized.append(Unoptimized(index, name, is_derived))

    def _note_helper_models(self, unoptimized: dict[int, _Weight]) -> None:
        """Find the models that only serve another's training, as a teacher does."""
        seen, root = self.context.recording.observations, self.context.model
        for model in root.children() if isinstance(root, Models) and seen.updated else ():
            own = set(map(id, model.parameters()))
            read = {index for index, each in self._weights.items() if each.identity in own}
            if read <= unoptimized.keys():
                seen.in_helper_models.update(dict.fromkeys(read, not model.training))

    def _named(self) -> Sequence[Any] | None:
        named = self.context.step.optimizers
        return None if named is None else named() or None

    def _waiting(self, named: list[Any] | None) -> set[int]:
        """Return the weights without a gradient whose optimizer left this step to another."""
        nodes = self.context.recording.nodes
        without_gradient = {
            weight.identity: index
            for index, weight in self._weights.items()
            if weight.is_parameter and nodes[index].gradient is None
        }
        if not without_gradient or self._trains_copies:
            return set()
        optimizers = live_instances(Optimizer) if named is None else named
        held = [set(map(id, held_by([each]))) for each in optimizers]
        active = set(map(id, held_by(self._stepped.values())))
        if not active:  # the step is yet to come, for the optimizers that have a gradient to apply
            with_gradient = {
                w.identity for i, w in self._weights.items() if nodes[i].gradient is not None
            }
            active = active.union(*(each for each in held if not with_gradient.isdisjoint(each)))
        # An optimizer that holds copies may be at work for weights that it does not list.
        if all(map(active.isdisjoint, held)):
            return set()
        return {
            without_gradient[key]
            for each in held
            for key in each - active
            if key in without_gradient
        }

    def _after_step(self, optimizer: Any) -> None:
        """Look for master copies and flat parameters: they have gradients, yet were never read."""
        if id(optimizer) in self._stepped:
            return
        self._stepped[id(optimizer)] = optimizer
        if self._named():  # a trainer has ruled them out
            return
        # This runs inside the user's step. A fault leaves the probe unsure, and so silent.
        was_unsure, self._trains_copies = self._trains_copies, True
        with contextlib.suppress(
            Exception
        ), private.disable_torch_function(), private.disable_torch_dispatch():
            unread = (each for each in held_by([optimizer]) if id(each) not in self._read)
            gradients = (each.grad for each in unread if id(each) not in self._own)
            self._trains_copies = was_unsure or any(g is not None and g.any() for g in gradients)

    @functools.cached_property
    def _own(self) -> set[int]:
        return set(map(id, self.context.model.parameters()))

    def _without(self, weights: dict[int, _Weight], optimizers: list[Any]) -> dict[int, _Weight]:
        """Leave out the weights that these optimizers, or the user's own code, will update."""
        held = {id(each): each for each in held_by(optimizers)}
        weights = {index: each for index, each in weights.items() if each.identity not in held}
        if not weights:
            return {}
        storages, written_through_data = (
            set(map(_storage, held.values())),
            self._written_through_data(),
        )
        return {
            index: weight
            for index, weight in weights.items()
            if weight.leaves and storages.isdisjoint(map(_storage, weight.leaves))
            if index not in written_through_data and weight.versions == _versions(weight.leaves)
        }

    def _written_through_data(self) -> set[int]:
        """Return the nodes whose `.data` was taken to be written to, which changes no version."""
        nodes = self.context.recording.nodes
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
