"""Modules that only distribute, shard, compile or checkpoint another, and the code that does so."""

from __future__ import annotations

import os

from torch import nn

from . import private

# The attribute under which each keeps the module, by its package and class.
_INNER = {
    ("torch", "OptimizedModule"): "_orig_mod",
    ("torch", "DistributedDataParallel"): "module",
    ("torch", "DataParallel"): "module",
    ("torch", "ActivationWrapper"): "_checkpoint_wrapped_module",
    ("torch", "CheckpointWrapper"): "_checkpoint_wrapped_module",
    ("torch", "FullyShardedDataParallel"): "_fsdp_wrapped_module",
    ("torch", "FlattenParamsWrapper"): "_fpw_module",
    ("fairscale", "FullyShardedDataParallel"): "_fsdp_wrapped_module",
    ("fairscale", "FlattenParamsWrapper"): "_fpw_module",
    ("fairscale", "ShardedDataParallel"): "module",
    ("lightning", "_FabricModule"): "_forward_module",
    ("lightning_fabric", "_FabricModule"): "_forward_module",
    ("deepspeed", "DeepSpeedEngine"): "module",
    ("fairseq", "LegacyDistributedDataParallel"): "module",
    ("fairseq", "ModuleProxyWrapper"): "module",
}
# `fully_shard` and `replicate` put one of these before a module's own class.
_MIXINS = {("torch", "FSDPModule"), ("torch", "ReplicateModule"), ("torch", "DDP")}
_WRAPPER_CODE = tuple(
    f"/{path}".replace("/", os.sep)
    for path in (
        "torch/distributed/fsdp/", "torch/distributed/_composable/", "torch/distributed/tensor/",
        "torch/distributed/_tensor/", "torch/nn/parallel/distributed.py",
        "fairscale/nn/data_parallel/", "fairscale/nn/misc/", "fairscale/nn/checkpoint/",
        "fairscale/internal/", "fairscale/utils/",
        "deepspeed/runtime/", "deepspeed/comm/", "deepspeed/accelerator/",
        "deepspeed/utils/nvtx.py",
    )
)  # fmt: skip
_LAYERS_IN_WRAPPER_CODE = tuple(
    f"/deepspeed/runtime/{path}".replace("/", os.sep)
    for path in ("zero/linear.py", "zero/tiling.py", "pipe/module.py", "domino/")
)


def chain_of(module: nn.Module) -> list[nn.Module]:
    """Return this module and, if it is a wrapper, all inside it down to the plain one."""
    chain = [module]
    while (name := _inner_name(type(module))) and name in private.children_of(module):
        chain.append(module := private.children_of(module)[name])
    return chain


def unwrapped(module: nn.Module) -> nn.Module:
    return module if not _inner_name(type(module)) else chain_of(module)[-1]


def without_replicas(model: nn.Module) -> nn.Module:
    """Return what an nn.DataParallel would run in threads, one for each of its devices."""
    is_parallel = isinstance(model, nn.DataParallel) and len(model.device_ids) > 1
    return chain_of(model)[1] if is_parallel and _inner_name(type(model)) else model


def inner_attribute(wrapper: nn.Module) -> str:
    return _inner_name(type(wrapper))


@private.cached_by_class
def class_name(kind: type) -> str:
    """Return the name of the class that the user chose."""
    return kind.__bases__[1].__name__ if is_mixed_in(kind) else kind.__name__


@private.cached_by_class
def is_mixed_in(kind: type) -> bool:
    """Tell whether `fully_shard` or `replicate` made this class from the user's."""
    return len(kind.__bases__) == 2 and _key(kind.__bases__[0]) in _MIXINS


def is_wrapper_code(file: str) -> bool:
    """Tell whether this file's code gathers, scatters or replays tensors on a model's behalf."""
    is_listed = any(path in file for path in _WRAPPER_CODE)
    return is_listed and not any(path in file for path in _LAYERS_IN_WRAPPER_CODE)


def is_wrapper_function(grad_fn: object) -> bool:
    """Tell whether this is a Function with which sharding hooks into the backward pass."""
    forward = getattr(getattr(grad_fn, "_forward_cls", None), "forward", None)
    return is_wrapper_code(getattr(getattr(forward, "__code__", None), "co_filename", ""))


@private.cached_by_class
def _inner_name(kind: type) -> str:
    # A user's subclass with a forward of its own does more than wrap.
    for cls in kind.__mro__:
        if _key(cls) in _INNER:
            return _INNER[_key(cls)]
        if "forward" in vars(cls) and _key(cls)[0] not in ("torch", "fairscale"):
            break
    return ""


def _key(cls: type) -> tuple[str, str]:
    return str(cls.__module__).partition(".")[0], cls.__name__
