"""What torch has no public way to tell of collectives and DistributedDataParallel."""

from __future__ import annotations

import inspect
import weakref
from typing import Any, Callable

import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from ..._patching import SharedPatch, Undo
from . import private
from .compiled import never_compiled
from .optimizers import has_other_ranks, live_instances

# A process group's methods with which a sum can be made, and the position of what each sends.
_SENT = {
    **dict.fromkeys(("allreduce", "allreduce_coalesced", "reduce", "send"), 0),
    **dict.fromkeys(
        (
            "allgather", "allgather_coalesced", "allgather_into_tensor_coalesced",
            "_allgather_base", "all_gather_single", "all_gather_single_coalesced",
            "alltoall", "alltoall_base", "all_to_all_single", "gather", "gather_single",
            "reduce_scatter", "reduce_scatter_tensor_coalesced", "_reduce_scatter_base",
            "reduce_scatter_single", "reduce_scatter_single_coalesced",
        ),
        1,
    ),
}  # fmt: skip
_STATIC_GRAPH_WAS_CALLED = ("_static_graph_delay_allreduce_enqueued", "num_iterations")


class Reducer:
    """The part of a DistributedDataParallel that averages gradients. It keeps nothing alive."""

    def __init__(self, wrapper: DistributedDataParallel) -> None:
        self._wrapper: Callable[[], Any] = weakref.ref(wrapper)
        named, ignored = wrapper.module.named_parameters(), wrapper.parameters_to_ignore
        self.weights = {id(each) for name, each in named if name not in ignored}
        self._times: list[int] = []  # in nanoseconds, at which it last got each weight's gradient

    @property
    def is_in_no_sync(self) -> bool:
        return not getattr(self._wrapper(), "require_backward_grad_sync", True)

    def may_have_run(self) -> bool:
        """Tell whether it has taken gradients since the last call, or if that can't be told."""
        wrapper, before = self._wrapper(), self._times
        if wrapper is None or getattr(wrapper, "_use_python_reducer", False):
            return True
        self._times = wrapper.reducer.get_backward_stats()
        # The first pass through a static graph is reduced all at once, and not timed.
        was_called = any(getattr(wrapper, name, False) for name in _STATIC_GRAPH_WAS_CALLED)
        is_untimed = wrapper.static_graph and was_called and not any(self._times)
        return is_untimed or self._times != before


def live_reducers() -> list[Reducer]:
    """Search the heap for those that have other ranks. Find none if collectives can't be heard."""
    wrappers = live_instances(DistributedDataParallel) if has_other_ranks() else []
    wrappers = [x for x in wrappers if hasattr(x, "reducer") and x.process_group.size() > 1]
    if not wrappers or any(map(_is_written_in_python, live_instances(dist.ProcessGroup))):
        return []
    return list(map(Reducer, wrappers))


def _is_written_in_python(group: object) -> bool:
    """Tell a group whose C++ base would take our stand-ins for its overrides, and call them."""
    kinds = type(group).__mro__
    own = kinds[: kinds.index(dist.ProcessGroup)]
    return any(inspect.isfunction(each) for kind in own for each in vars(kind).values())


def hook_collectives(listener: Callable[[object], None], undo: Undo) -> None:
    """Pass on what Python code sends to other ranks, in any thread, until `undo` closes.

    The methods are wrapped, since a script may have imported the functions by name.
    """
    _patch.use(listener, undo)


def _wrap_methods(undo: Undo) -> None:
    for name in _SENT.keys() & vars(dist.ProcessGroup):
        original = vars(dist.ProcessGroup)[name]  # `getattr` gives one that no longer binds
        undo.add(setattr, dist.ProcessGroup, name, original)
        setattr(dist.ProcessGroup, name, _heard(original, _SENT[name]))


def _heard(original: Any, position: int) -> Callable[..., Any]:
    @never_compiled
    def method(group: object, *args: Any, **kwargs: Any) -> Any:
        for listener in () if private.is_compiling() else _patch.users:
            listener(args[position] if position < len(args) else kwargs)
        return original.__get__(group)(*args, **kwargs)

    return method


_patch = SharedPatch(_wrap_methods)
