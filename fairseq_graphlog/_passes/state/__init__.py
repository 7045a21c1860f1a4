"""Saves a model's state before a call, and restores what the call changed."""

from __future__ import annotations

import collections
import contextlib
import functools
from typing import Any, Collection, Iterable, Mapping, Sequence

from torch import Tensor, nn

from ..._capture.compat import private, shards, wrappers
from ..._capture.probe import Context, Probe
from ..._capture.tensors import is_lazy
from ..._data.graph import Kind
from ..._data.walk import downstream_of, reachable, readers_of
from ..._log import logger
from .modules import SavedModule
from .objects import HeldObjects, Snapshot
from .tensors import SavedTensor, storage_key


class ModelState:
    """A snapshot of a model. Buffers are copied at once, other tensors just before a write."""

    def __init__(self, modules: Sequence[nn.Module], others: Collection[Any] = ()) -> None:
        """`others` are objects outside the model, which are restored if they hold tensors."""
        self._seen: dict[int, Snapshot] = {}
        self._modules: dict[int, SavedModule] = {}
        self._layers = self._save_modules(modules)
        self._others = HeldObjects(others, self._seen)
        self._undo = contextlib.ExitStack()
        self._undo.enter_context(shards.sharding_restored(self._layers))
        # Sharding swaps these weights and their storage itself, and must find them as it left them.
        self._sharded = [x for x in shards.find_managed_weights(self._layers) if x.is_sharded]
        sharded = {id(each) for x in self._sharded for each in (x.shard, *x.current_tensors())}
        self._tensors: dict[int, SavedTensor] = {}
        self._by_storage: dict[object, list[SavedTensor]] = collections.defaultdict(list)
        saved = self._modules.values()
        held = [x for each in saved for x in (*each.parameters.values(), *each.held.tensors)]
        unsharded = [x for x in held if x is not None and id(x) not in sharded]
        weights = self._save([x for x in unsharded if shards.partitioned_shape(x) is None])
        self._gradients = self._save([each.grad for each in weights if each.grad is not None])
        buffers = [x for each in saved for x in each.buffers.values() if x is not None]
        for buffer in self._save(buffers):
            buffer.copy_values()
        self._save(self._others.tensors)
        # What the modules hold beside tensors, modules and containers, such as generators.
        self.objects = [each for module in saved for each in module.held.objects]
        self.probe = functools.partial(_RecurrentStates, saved)

    def before_write(self, tensors: Sequence[Tensor]) -> None:
        """Copy the values of the model's tensors that share memory with these."""
        with private.disable_torch_function():
            for tensor in tensors:
                for saved in self._by_storage.get(storage_key(tensor), ()):
                    saved.copy_values()

    def before_backward(self) -> None:
        for saved in self._gradients:
            saved.copy_values()

    def restore(self) -> None:
        self._undo.close()
        written = {key for key, saved in self._tensors.items() if saved.restore()}
        # Asked first, since restoring the attributes hides that they had changed.
        changed = [key for key, each in self._modules.items() if each.has_changed_state(written)]
        for each in self._modules.values():
            each.restore_tensors(self._tensors, written)
        self._warn_of_lost_values()
        if changed:
            self._restore_attributes(changed)
        for snapshot in self._others.changed():
            snapshot.restore()

    def _save_modules(self, modules: Sequence[nn.Module]) -> list[list[nn.Module]]:
        """Save these modules and any in their containers. Return each one's `chain_of`."""
        pending, known, layers = list(modules), set(map(id, modules)), []
        for module in pending:
            layers.append(wrappers.chain_of(module))
            if len(layers[-1]) == 1:  # not a wrapper
                saved = self._modules[id(module)] = SavedModule(module, self._seen)
                for hidden in saved.held.modules:
                    more = [] if id(hidden) in known else list(hidden.modules())
                    pending += [each for each in more if id(each) not in known]
                    known.update(map(id, more))
        return layers

    def _save(self, tensors: Iterable[Tensor]) -> list[SavedTensor]:
        """Save each tensor that is neither lazy nor saved yet, and return the records of all."""
        found = {id(tensor): tensor for tensor in tensors if not is_lazy(tensor)}
        for key, tensor in found.items():
            if key not in self._tensors:
                saved = self._tensors[key] = SavedTensor(tensor)
                self._by_storage[saved.layout[0]].append(saved)
        return list(map(self._tensors.__getitem__, found))

    def _warn_of_lost_values(self) -> None:
        lost = {key for key, each in self._tensors.items() if each.is_lost() and each.data.numel()}
        for saved in self._modules.values() if lost else ():
            kind = type(saved.module).__name__
            named = {**saved.attributes, **saved.parameters, **saved.buffers}
            labels = {id(x): f"a tensor that {kind} holds" for x in saved.held.tensors}
            labels.update({id(x): f"{kind}.{name}" for name, x in named.items()})
            message = "%s was written to by code that cannot be watched, and was not put back"
            for key in lost & labels.keys():
                logger.warning(message, labels[key])

    def _restore_attributes(self, changed: list[int]) -> None:
        """Restore these modules and their ancestors, which may keep a position in their state."""
        parents = collections.defaultdict(list)
        for module, *_ in self._layers:
            for child in private.children_of(module).values():
                parents[id(child)].append(id(module))
        known = {id(each[0]) for each in self._layers} | self._tensors.keys()
        for each in self._modules.values():
            known.update(map(id, (*each.parameters.values(), *each.buffers.values())))
            known.update(map(id, each.held.tensors))
        sharded = collections.defaultdict(list)
        for weight in self._sharded:
            for owner, name in weight.owners:
                sharded[id(owner)].append(name)
        grown = [key for key, each in self._modules.items() if each.has_new_layers()]
        around_new_layers = reachable(grown, parents.__getitem__)
        for key in reachable(changed, parents.__getitem__) & self._modules.keys():
            saved = self._modules[key]
            if key in around_new_layers or (key not in sharded and saved.has_new_weights(known)):
                saved.restore_tensor_holders(known)
            else:
                saved.restore_attributes(sharded.get(key, ()))


class _RecurrentStates(Probe):
    """Marks the modules that filled an empty attribute from the batch: a state, and no cache."""

    def __init__(self, modules: Collection[SavedModule], context: Context) -> None:
        super().__init__(context)
        self._modules = modules

    def finish(self, modules: Mapping[str, nn.Module]) -> None:
        for saved in self._modules:
            for edge in map(self.context.tensors.edge_of, saved.filled_attributes()):
                saved.keeps_batch |= edge is not None and edge[0] in self._from_batch

    @functools.cached_property
    def _from_batch(self) -> set[int]:
        nodes = self.context.recording.nodes
        inputs = (index for index, node in enumerate(nodes) if node.kind is Kind.INPUT)
        return downstream_of(readers_of(nodes), inputs)
