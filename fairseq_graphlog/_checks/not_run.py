"""`not run`: trainable parameters that the step did not use."""

from __future__ import annotations

from typing import Iterator

from .._data.findings import INFO, WARNING, Diagnosis
from .._data.graph import Kind, Status
from .._data.recording import Recording
from .._data.usage import modules_that_ran, parameter_usage
from .cuts import starved_by_cut, was_for_skipped_layers
from .wording import Culprit, diagnosis, name_owners, shortened

_MAX_LAYERS = 3


def check(recording: Recording) -> Iterator[Diagnosis]:
    if not recording.is_whole_step:
        return
    nodes, usage = recording.nodes, parameter_usage(recording)
    unused = [
        index
        for index, use in usage.items()
        if use is Status.NOT_RUN and nodes[index].tracked and nodes[index].gradient is None
    ]
    for cut, parameters in starved_by_cut(recording).items():
        if was_for_skipped_layers(recording, cut):
            unused += parameters
    if not unused:
        return
    unused.sort()
    ran = modules_that_ran(recording, usage)
    spare = [i for i in unused if nodes[i].module in ran and usage[i] is Status.NOT_RUN]
    idle = sorted({*unused} - {*spare})
    total = sum(node.kind is Kind.PARAMETER and node.tracked for node in nodes)
    verb = "were" if unused[1:] else "was"
    message = f"{len(unused):,} of the {total:,} trainable parameters {verb} not used in this step"
    owners = name_owners(recording, idle, usage) if idle else []
    if idle:
        first = [_with_weights(recording, each, idle) for each in owners[:_MAX_LAYERS]]
        message += f": {shortened(first + owners[_MAX_LAYERS:], _MAX_LAYERS)}"
    if spare:
        whose = "their layers" if spare[1:] else "its layer"
        message += f"; and, though {whose} did run, " if idle else f", though {whose} did run: "
        message += shortened([nodes[index].parameter or "" for index in spare], 2)
    if recording.unused_breaks_ddp:
        message += (
            '. Under DistributedDataParallel they cause "Expected to have finished reduction":'
            " use them, freeze them, or pass --find-unused-parameters"
            " (find_unused_parameters=True)"
        )
    is_module = bool(owners) and owners[0] in recording.modules
    place = Culprit(owners[0] if is_module else nodes[unused[0]].module or "")
    level = WARNING if recording.unused_breaks_ddp else INFO  # LayerDrop looks the same
    yield diagnosis(recording, "not run", place, message, victims=unused, level=level)


def _with_weights(recording: Recording, owner: str, unused: list[int]) -> str:
    """Name a layer with its own weights, as in `head (weight, bias)`."""
    nodes = (recording.nodes[index] for index in unused)
    names = [node.name for node in nodes if node.module == owner]
    return f"{owner or 'the model'} ({shortened(names)})" if names else owner or "the model"
