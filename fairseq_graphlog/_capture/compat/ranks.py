"""What torch has no public way to tell of collectives and DistributedDataParallel."""

from __future__ import annotations

import inspect
import sys
import weakref
from typing import Any, Callable

import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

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
_OTHERS = {"broadcast": 0, "recv": 0, "scatter": 0, "barrier": 0}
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


def has_reducer() -> bool:
    return bool(live_instances(DistributedDataParallel))


def collectives_made() -> int | None:
    """Return a count that each collective raises, also in C++. None if a group keeps none."""
    groups = list(dist.distributed_c10d._pg_map)
    try:
        counts = [each._get_sequence_number_for_group() for each in groups]  # type: ignore[attr-defined]
    except (AttributeError, RuntimeError):
        return None
    return None if any(map(_is_written_in_python, groups)) else sum(counts)


def has_other_channel() -> bool:
    """Tell whether ranks may reach each other without a process group."""
    rpc = sys.modules.get("torch.distributed.rpc")
    is_rpc = getattr(rpc, "_is_current_rpc_agent_set", bool)()
    return is_rpc or not sys.modules.keys().isdisjoint(("horovod", "mpi4py", "torch_xla", "ray"))


def may_average_unseen() -> bool:
    """Look for another library, torch's local SGD, or an idle outer optimizer, as DiLoCo has."""
    averagers = sys.modules.get("torch.distributed.algorithms.model_averaging.averagers")
    if has_other_channel() or (averagers and live_instances(averagers.ModelAverager)):
        return True
    optimizers = live_instances(Optimizer) if has_other_ranks() else []
    return len({bool(vars(each).get("state")) for each in optimizers}) > 1


def _is_written_in_python(group: object) -> bool:
    """Tell a group whose C++ base would take our stand-ins for its overrides, and call them."""
    kinds = type(group).__mro__
    own = kinds[: kinds.index(dist.ProcessGroup)]
    return any(inspect.isfunction(each) for kind in own for each in vars(kind).values())


def hook_collectives(listener: Callable[[object, bool], None], undo: Undo) -> None:
    """Pass on what Python code exchanges with other ranks, in any thread, until `undo` closes.

    The listener also hears whether that may make a sum. The methods are wrapped, since a script may
    have imported the functions by name.
    """
    _patch.use(listener, undo)


def _wrap_methods(undo: Undo) -> None:
    for name in {*_SENT, *_OTHERS}.intersection(vars(dist.ProcessGroup)):
        original = vars(dist.ProcessGroup)[name]  # `getattr` gives one that no longer binds
        undo.add(setattr, dist.ProcessGroup, name, original)
        setattr(
            dist.ProcessGroup, name, _heard(original, {**_SENT, **_OTHERS}[name], name in _SENT)
        )


def _heard(original: Any, position: int, can_sum: bool) -> Callable[..., Any]:
    @never_compiled
    def method(group: object, *args: Any, **kwargs: Any) -> Any:
        for listener in () if private.is_compiling() else _patch.users:
            listener(args[position] if position < len(args) else kwargs, can_sum)
        return original.__get__(group)(*args, **kwargs)

    return method


_patch = SharedPatch(_wrap_methods)
