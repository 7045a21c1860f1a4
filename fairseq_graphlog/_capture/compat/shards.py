"""Weights that a module does not hold as plain parameters: sharded, flattened or packed ones."""

from __future__ import annotations

import contextlib
import functools
import itertools
import math
import sys
from dataclasses import dataclass
from typing import Any, Callable, Iterable, Iterator, Sequence

import torch
from torch import Tensor, nn

from . import private, wrappers


@dataclass(eq=False)
class ManagedWeight:
    """One weight as it was written, and the parameter that holds this rank's part of it."""

    owners: list[tuple[nn.Module, str]]  # each module and attribute; several if it is tied
    shape: tuple[int, ...]
    shard: Tensor
    is_trainable: bool
    # From the shard or its gradient to the elements that are this weight's.
    select: Callable[[Tensor], Tensor] = private.local_part
    is_sharded: bool = True

    def current_tensors(self) -> Iterator[Tensor]:
        """Yield the tensors that the modules use as this weight just now."""
        for module, name in self.owners:
            for store in (private.parameters_of(module), vars(module)):
                if isinstance(store.get(name), Tensor):
                    yield store[name]


def find_managed_weights(chains: Iterable[Sequence[nn.Module]]) -> list[ManagedWeight]:
    """Return the managed weights of these modules, each given with its wrappers, parents first."""
    found: dict[object, ManagedWeight] = {}
    swapped: set[int] = set()  # fully_shard swaps all the parameters under a module
    for chain in chains:
        if len(chain) == 1 and not (swapped or _may_have_managed(chain[0])):
            continue
        *outer, module = chain
        for wrapper in outer:
            for flat in _flat_parameters(wrapper):
                found.update(
                    ((id(flat), i), each) for i, each in enumerate(_unflatten(flat, outer))
                )
        if any(map(_is_fully_sharded, (*outer, module))):
            swapped.update(map(id, module.modules()))
        for name, weight in private.parameters_of(module).items():
            if weight is None or is_flat(weight):
                continue
            if id(module) in swapped or _is_split(weight):
                shape = tuple(getattr(weight, "_orig_size", weight.shape))
                managed = found.setdefault(
                    id(weight), ManagedWeight([], shape, weight, weight.requires_grad)
                )
                managed.owners.append((module, name))
        for name, weight in _packed_weights(module).items():
            managed = ManagedWeight(
                [(module, name)], tuple(weight.shape), weight, False, is_sharded=False
            )
            found[id(module), name] = managed
    return list(found.values())


def _is_fully_sharded(module: nn.Module) -> bool:
    return wrappers.is_mixed_in(type(module)) and hasattr(module, "reshard")


def _may_have_managed(module: nn.Module) -> bool:
    """Rule out an ordinary module quickly."""
    if wrappers.is_mixed_in(type(module)) or _is_quantized(type(module)):
        return True
    for weight in private.parameters_of(module).values():
        if weight is not None and (type(weight) is not nn.Parameter or vars(weight)):
            return True
    return False


def partitioned_shape(parameter: Tensor) -> tuple[int, ...] | None:
    """Return the shape of a parameter that DeepSpeed's ZeRO-3 leaves empty between its uses."""
    shape = vars(parameter).get("ds_shape")
    return None if shape is None else tuple(shape)


def is_flat(parameter: Tensor) -> bool:
    return "_param_infos" in vars(parameter)


def is_shard(parameter: Tensor) -> bool:
    """Tell whether a wrapper has split this weight among the ranks."""
    is_views = "_fsdp_flattened" in vars(parameter) or partitioned_shape(parameter) is not None
    return is_views or is_flat(parameter) or _is_split(parameter)


def is_data_parallel(module: nn.Module) -> bool:
    """Tell whether this is a wrapper that averages the gradients of different batches."""
    is_wrapper = wrappers.inner_attribute(module) == "_fsdp_wrapped_module"
    is_wrapper |= isinstance(module, nn.parallel.DistributedDataParallel)
    return is_wrapper or wrappers.is_mixed_in(type(module))


def is_packing(module: nn.Module) -> bool:
    """Tell whether this is only the container in which a quantized layer keeps its weights."""
    kind = type(module)
    if kind is nn.ModuleList:
        members = private.children_of(module).values()
        return bool(members) and all(map(is_packing, members))
    return _is_quantized(kind) and kind.__name__ in (
        "LinearPackedParams",
        "PackedParameter",
        "EmbeddingPackedParams",
    )


def keep_sharding(chains: Iterable[Sequence[nn.Module]], undo: contextlib.ExitStack) -> None:
    """Have `undo` reshard after a forward pass without a backward pass. It starts no collective."""
    for chain in chains:
        if _is_fully_sharded(chain[0]):
            _keep_fully_sharded(chain[0], undo)
        for wrapper in chain[:-1]:
            _keep_flat_sharded(wrapper, undo)


def _keep_fully_sharded(module: Any, undo: contextlib.ExitStack) -> None:
    state = module._get_fsdp_state()
    for group in filter(
        None, getattr(state, "_fsdp_param_groups", None) or [state._fsdp_param_group]
    ):
        order = list(getattr(group.comm_ctx, "post_forward_order", ()))
        indices = list(group._post_forward_indices)

        def forget(group: Any = group, order: Any = order, indices: Any = indices) -> None:
            group._post_forward_indices[:] = indices
            getattr(group.comm_ctx, "post_forward_order", [])[:] = order

        undo.callback(forget)
        if group.is_sharded:
            undo.callback(group._to_sharded)


def _keep_flat_sharded(wrapper: Any, undo: contextlib.ExitStack) -> None:
    handle = vars(wrapper).get("_handle")
    runtime: Any = sys.modules.get("torch.distributed.fsdp._runtime_utils")
    if handle is not None and runtime is not None:

        def reshard() -> None:
            if hasattr(handle.flat_param, "_local_shard"):  # else the call never began
                runtime._reshard(wrapper, handle, handle.uses_sharded_strategy)

        undo.callback(reshard)


def _is_split(weight: Tensor) -> bool:
    return private.local_part(weight) is not weight or "_orig_size" in vars(weight)


def _flat_parameters(wrapper: nn.Module) -> list[Any]:
    handle = vars(wrapper).get("_handle")
    found = [handle.flat_param] if handle is not None else vars(wrapper).get("flat_params", [])
    return [each for each in found if is_flat(each)]


def _unflatten(flat: Any, wrapped_in: Sequence[nn.Module]) -> Iterator[ManagedWeight]:
    is_torchs = hasattr(flat, "_shapes")
    shapes = flat._shapes if is_torchs else flat._param_shapes
    sizes = list(map(math.prod, shapes))
    owners = [[(info[1], info[0 if is_torchs else 2])] for info in flat._param_infos]
    for info in flat._shared_param_infos:
        alias, first = (
            ((info[1], info[0]), (info[4], info[3])) if is_torchs else (info[2:4], info[4:6])
        )
        next(each for each in owners if each[0] == tuple(first)).append(tuple(alias))
    if is_torchs:
        spans = [(e.offset_in_shard or 0, e.numel_in_shard or 0) for e in flat._shard_param_infos]
    else:
        sharder: Any = next((each for each in wrapped_in if "world_size" in vars(each)), None)
        rank, ranks = (sharder.rank, sharder.world_size) if sharder is not None else (0, 1)
        first_held = rank * -(-sum(sizes) // ranks)
        starts = itertools.accumulate([0, *sizes])
        spans = [(start - first_held, size) for start, size in zip(starts, sizes)]
    originals = getattr(flat, "_params", None) or [flat] * len(sizes)
    for held_by, shape, span, original in zip(owners, shapes, spans, originals):
        select = functools.partial(_part, *span, flat.numel())
        yield ManagedWeight(held_by, tuple(shape), flat, original.requires_grad, select)


def _part(start: int, size: int, shard_size: int, shard: Tensor) -> Tensor:
    # Under no_sync a gradient is not yet cut to this rank's size.
    is_shard = shard.numel() == shard_size
    return shard.data[max(start, 0) : max(start + size, 0) if is_shard else 0]


@private.cached_by_class
def _is_quantized(kind: type) -> bool:
    return str(kind.__module__).startswith(("torch.ao.nn.", "torch.nn.quantized."))


def _packed_weights(module: Any) -> dict[str, Tensor]:
    """Unpack a quantized layer's weights, for their shapes."""
    if not _is_quantized(type(module)) or is_packing(module):
        return {}
    weights: dict[str, Any] = {}
    with contextlib.suppress(AttributeError, RuntimeError, NotImplementedError):
        if hasattr(module, "get_weight"):  # the recurrent layers
            weights = {**module.get_weight(), **module.get_bias()}
        elif callable(getattr(module, "weight", None)):
            weights = {"weight": module.weight()}
            weights["bias"] = module.bias() if hasattr(module, "bias") else None
    return {
        name: torch.empty(each.shape, dtype=_plain_dtype(each), device="meta")
        for name, each in weights.items()
        if isinstance(each, Tensor) and name not in private.parameters_of(module)
    }


def _plain_dtype(weight: Tensor) -> torch.dtype:
    return torch.int8 if weight.is_quantized else weight.dtype
