"""Puts back what a call changed in a model."""

from __future__ import annotations

import collections
import contextlib
from typing import Any, Iterable, Sequence

from torch import Tensor, nn

from ..._log import logger
from ..compat import private, shards, wrappers
from ..probes.probe import Context, Probe
from ..tensors import is_lazy
from .held import Held, Snapshot
from .memories import Memories
from .modules import SavedModule
from .tensors import SavedTensor, storage_key


class ModelState:
    """Buffers are copied at once; any other tensor only just before a write to it."""

    def __init__(self, modules: Sequence[nn.Module], others: Iterable[Any] = ()) -> None:
        """`others` are objects outside the model, which are put back if they hold tensors."""
        self._seen: dict[int, Snapshot] = {}
        self._modules: dict[int, SavedModule] = {}
        self._layers = layers = self._save_modules(modules)
        self._others = Held(others, self._seen)
        self._undo = contextlib.ExitStack()
        self._undo.enter_context(shards.sharding_kept(layers))
        # Sharding swaps these weights and their storage itself, and must find them as it left them.
        self._slots = [slot for slot in shards.find_slots(layers) if slot.is_sharded]
        managed = {id(each) for slot in self._slots for each in (slot.shard, *slot.stand_ins())}
        self._saved: dict[int, SavedTensor] = {}
        self._by_storage: dict[int, list[SavedTensor]] = {}
        self._gradients: list[SavedTensor] = []
        for module in self._modules.values():
            for tensor in (*module.parameters.values(), *module.held.tensors):
                if tensor is not None and not (id(tensor) in managed or _is_partitioned(tensor)):
                    saved = self._save(tensor)
                    if saved is not None and (gradient := self._save(saved.grad)) is not None:
                        self._gradients.append(gradient)
            for buffer in module.buffers.values():
                if (saved := self._save(buffer) or self._saved.get(id(buffer))) is not None:
                    saved.copy_values()
        for tensor in self._others.tensors:
            self._save(tensor)

    @property
    def objects(self) -> list[Any]:
        """What the modules hold beside tensors, modules and containers."""
        return [each for module in self._modules.values() for each in module.held.objects]

    def probe(self, context: Context) -> Probe:
        return Memories(context, self._modules)

    def before_write(self, tensors: Sequence[Tensor]) -> None:
        with private.unobserved():
            for tensor in tensors:
                for saved in self._by_storage.get(storage_key(tensor), ()):
                    saved.copy_values()

    def before_backward(self) -> None:
        for saved in self._gradients:
            saved.copy_values()

    def restore(self) -> None:
        self._undo.close()
        written = {key for key, saved in self._saved.items() if saved.restore()}
        # Asked first: a memory that is put back no longer shows that it had moved on.
        stale = [key for key, each in self._modules.items() if each.holds_other_state(written)]
        for each in self._modules.values():
            self._restore_tensors(each, written)
        self._warn_of_lost_values()
        if stale:
            self._roll_back(stale)
        for snapshot in self._others.changed():
            snapshot.restore()

    def _save_modules(self, modules: Sequence[nn.Module]) -> list[list[nn.Module]]:
        """Save these and any that they keep in a plain container. Return each one's layers."""
        pending, known, layers = list(modules), set(map(id, modules)), []
        for module in pending:
            layers.append(wrappers.layers_of(module))
            if len(layers[-1]) == 1:
                saved = self._modules[id(module)] = SavedModule(module, self._seen)
                for hidden in saved.held.modules:
                    more = [] if id(hidden) in known else list(hidden.modules())
                    pending += [each for each in more if id(each) not in known]
                    known.update(map(id, more))
        return layers

    def _save(self, tensor: Tensor | None) -> SavedTensor | None:
        if tensor is None or is_lazy(tensor) or id(tensor) in self._saved:
            return None
        saved = self._saved[id(tensor)] = SavedTensor(tensor)
        self._by_storage.setdefault(storage_key(tensor), []).append(saved)
        return saved

    def _restore_tensors(self, saved: SavedModule, written: set[int]) -> None:
        module, attributes = saved.module, saved.attributes
        if "training" in attributes:
            vars(module)["training"] = attributes["training"]
        now = private.parameters_of(module)
        moved = [name for name in saved.parameters if name not in now]
        if moved and any(id(saved.parameters[name]) in self._saved for name in moved):
            saved.restore_structure()
        was_changed = False
        stores = (now, private.buffers_of(module), vars(module))
        for store, before in zip(
            stores, (saved.parameters, saved.buffers, attributes if saved.held.tensors else {})
        ):
            for name, tensor in before.items():
                if id(tensor) not in self._saved:
                    continue  # what a first call creates stays
                if store is vars(module) and not tensor.numel():
                    continue  # an empty attribute stands for a cache that is yet to be made
                if name not in store or store[name] is not tensor:
                    store[name], was_changed = tensor, True
                was_changed |= id(tensor) in written
        if was_changed:
            saved.restore_flags()

    def _warn_of_lost_values(self) -> None:
        lost = {key for key, saved in self._saved.items() if saved.is_lost() and saved.data.numel()}
        for saved in self._modules.values() if lost else ():
            kind = type(saved.module).__name__
            named = {**saved.attributes, **saved.parameters, **saved.buffers}
            labels = {id(x): f"a tensor that {kind} holds" for x in saved.held.tensors}
            labels.update({id(x): f"{kind}.{name}" for name, x in named.items()})
            for key in lost & labels.keys():
                logger.warning(
                    "%s was written to by code that cannot be watched, and was not put back",
                    labels[key],
                )

    def _roll_back(self, stale: list[int]) -> None:
        """Roll back these modules and those around them, which may count what these have seen."""
        parents = collections.defaultdict(list)
        known = {id(each[0]) for each in self._layers} | self._saved.keys()
        for module, *_ in self._layers:
            for child in private.children_of(module).values():
                parents[id(child)].append(id(module))
        for each in self._modules.values():
            known.update(map(id, (*each.parameters.values(), *each.buffers.values())))
            known.update(map(id, each.held.tensors))
        managed = collections.defaultdict(list)
        for slot in self._slots:
            for owner, name in slot.owners:
                managed[id(owner)].append(name)
        grown = [key for key, each in self._modules.items() if each.has_new_layers()]
        around_new_layers = _with_ancestors(grown, parents)
        for key in _with_ancestors(stale, parents) & self._modules.keys():
            saved = self._modules[key]
            if key in around_new_layers or (key not in managed and saved.was_built(known)):
                saved.roll_back_memory(known)
            else:
                saved.roll_back(managed.get(key, ()))


def _with_ancestors(modules: list[int], parents: dict[int, list[int]]) -> set[int]:
    reached, pending = set(modules), list(modules)
    while pending:
        fresh = set(parents.get(pending.pop(), ())) - reached
        reached |= fresh
        pending += fresh
    return reached


def _is_partitioned(tensor: Tensor) -> bool:
    return shards.partitioned_shape(tensor) is not None
