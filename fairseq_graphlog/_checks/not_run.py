"""`not run`: trainable parameters that the step did not use."""

from __future__ import annotations

from dataclasses import replace
from typing import Iterable, Mapping, Sequence

from .._data.findings import GRADIENTS, INFO, WARNING
from .._data.graph import Status
from .._data.recording import Recording
from .._data.usage import modules_that_ran, parameter_usage
from .gradients import feeds_skipped_layers, parameters_by_cut
from .problems import MAX_LISTED, Culprit, Problem, check, name_owners, shortened


@check("not run", subject=GRADIENTS)
def not_run(recording: Recording) -> Iterable[Problem]:
    if not recording.is_whole_step:
        return []
    nodes, usage = recording.nodes, parameter_usage(recording)
    trainable = (index for index in usage if nodes[index].requires_grad)
    unused = [i for i in trainable if nodes[i].gradient is None and usage[i] is Status.NOT_RUN]
    ran = modules_that_ran(recording, usage) if unused else set()
    in_running_layers = [index for index in unused if nodes[index].module in ran]
    for cut, parameters in parameters_by_cut(recording).items():
        if feeds_skipped_layers(recording, cut):
            unused += parameters
    if not unused:
        return []
    whole = _describe(recording, usage, sorted(unused), in_running_layers=in_running_layers)
    if whole.level == WARNING or not in_running_layers:
        return [whole]
    # Spare weights, such as those of a fast path for inference, are not worth a line of the log.
    idle = sorted(set(unused).difference(in_running_layers))
    return [replace(whole, logged=[_describe(recording, usage, idle)] if idle else [])]


def _describe(
    recording: Recording,
    usage: Mapping[int, Status],
    unused: list[int],
    *,
    in_running_layers: Sequence[int] = (),
) -> Problem:
    nodes = recording.nodes
    trainable = sum(nodes[index].requires_grad for index in usage)
    in_idle_layers = sorted(set(unused).difference(in_running_layers))
    message = f"{len(unused):,} of the {trainable:,} trainable parameters"
    message += f" {'were' if len(unused) > 1 else 'was'} not used in this step"
    owners = name_owners(recording, in_idle_layers, usage) if in_idle_layers else []
    if owners:
        first = [_with_weights(recording, each, in_idle_layers) for each in owners[:MAX_LISTED]]
        message += f": {shortened(first + owners[MAX_LISTED:])}"
    if in_running_layers:
        whose = "their layers" if len(in_running_layers) > 1 else "its layer"
        message += f"; and, though {whose} did run, " if owners else f", though {whose} did run: "
        message += shortened([nodes[index].parameter or "" for index in in_running_layers], 2)
    is_awaited = any(nodes[index].parameter not in recording.ignored_by_ddp for index in unused)
    if breaks_ddp := recording.unused_breaks_ddp and is_awaited:
        message += (
            '. Under DistributedDataParallel they cause "Expected to have finished reduction":'
            " use them, freeze them, or pass --find-unused-parameters"
            " (find_unused_parameters=True)"
        )
    is_module = bool(owners) and owners[0] in recording.modules
    place = Culprit(owners[0] if is_module else nodes[unused[0]].module or "")
    level = WARNING if breaks_ddp else INFO  # LayerDrop looks the same
    return Problem(place, message, level=level, affected=unused)


def _with_weights(recording: Recording, owner: str, unused: list[int]) -> str:
    """Name a layer with its own weights, as in `head (weight, bias)`."""
    names = [recording.nodes[i].name for i in unused if recording.nodes[i].module == owner]
    return f"{owner or 'the model'} ({shortened(names)})" if names else owner or "the model"
