"""Which weights a step trained, which it left frozen and which it never read."""

from __future__ import annotations

from .graph import Kind, Status, lineage
from .recording import RecordedNode, Recording, Role
from .work import Work

_REAL_DTYPES = ("float", "bfloat", "complex")


def parameter_usage(recording: Recording) -> dict[int, Status]:
    """Map each parameter's node to `OK`, `FROZEN` or `NOT_RUN`."""
    nodes = recording.nodes
    autograd_was_on = any(node.tracked for node in nodes if node.kind is Kind.OP)
    stops: dict[int, int] | None = None
    usage = {}
    work = Work(recording)
    for index, node in enumerate(nodes):
        if node.kind is not Kind.PARAMETER:
            continue
        readers = work.readers_of(index)
        usage[index] = Status.OK if node.tracked else Status.FROZEN
        if node.is_unseen:
            continue
        if not readers:
            usage[index] = Status.NOT_RUN if recording.cut_short_at is None else Status.OK
        elif node.gradient is None and all(is_under_no_grad(nodes[each]) for each in readers):
            stops = no_grad_stops(recording) if stops is None else stops
            if autograd_was_on and stops.keys().isdisjoint(readers):
                usage[index] = Status.FROZEN
        elif work.is_in_doubt(index) and work.is_applied_without_grad(index):
            usage[index] = Status.FROZEN  # a teacher that is updated through `.data`
    return usage


def modules_that_ran(recording: Recording, usage: dict[int, Status]) -> set[str]:
    """Leave out the modules that were entered only to look at their weights, as by `state_dict`."""
    nodes, ran = recording.nodes, set(recording.modules_run)
    looked_at = [i for i, use in usage.items() if use is Status.NOT_RUN and recording.readers[i]]
    if looked_at:
        used = (nodes[i].module or "" for i, use in usage.items() if use is not Status.NOT_RUN)
        busy = {each for name in (*used, *Work(recording).called_modules) for each in lineage(name)}
        ran -= {each for i in looked_at for each in lineage(nodes[i].module or "")} - busy
    return ran


def no_grad_stops(recording: Recording) -> dict[int, int]:
    """Map each op under no_grad to the op at which a trainable path entered no_grad."""
    nodes = recording.nodes
    stops: dict[int, int] = {}
    trained: set[int] = set()  # carries a gradient for some parameter
    for index, node in enumerate(nodes):
        sources = [source for source, _ in node.inputs]
        if node.kind is Kind.PARAMETER and node.tracked:
            trained.add(index)
        elif passes_gradient(node):
            if not trained.isdisjoint(sources):
                trained.add(index)
        elif is_under_no_grad(node):
            earlier = next((stops[each] for each in sources if each in stops), None)
            if earlier is not None:
                stops[index] = earlier
            elif any(each in trained and nodes[each].kind is Kind.OP for each in sources):
                stops[index] = index
    return stops


def is_under_no_grad(node: RecordedNode) -> bool:
    if node.kind is not Kind.OP or node.tracked:
        return False
    return not (node.grad_enabled if node.block is None else node.block.grad_enabled)


def passes_gradient(node: RecordedNode) -> bool:
    if node.tracked:
        return True
    if node.block is None or not node.block.differentiable:
        return False
    is_real = any(dtype.startswith(_REAL_DTYPES) for dtype in node.dtypes)
    return is_real and node.role not in (Role.DETACH, Role.EXIT)
