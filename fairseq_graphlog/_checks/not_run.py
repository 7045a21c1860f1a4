"""`not run`: trainable parameters that the step did not use."""

from __future__ import annotations

from typing import Iterator

from .._data.findings import INFO, WARNING, Diagnosis
from .._data.graph import Status
from .._data.recording import Recording
from .._data.usage import parameter_usage
from .cuts import starved_by_cut, was_for_skipped_layers
from .wording import Culprit, diagnosis, list_by_module, name_owners


def check(recording: Recording) -> Iterator[Diagnosis]:
    if not recording.is_whole_step:
        return
    nodes = recording.nodes
    unused = [
        index
        for index, use in parameter_usage(recording).items()
        if use is Status.NOT_RUN and nodes[index].tracked and nodes[index].gradient is None
    ]
    for cut, parameters in starved_by_cut(recording).items():
        if was_for_skipped_layers(recording, cut):
            unused += parameters
    if not unused:
        return
    unused.sort()
    listed = list_by_module([nodes[index] for index in unused])
    message = f"trainable parameters were not used in this step: {listed}"
    if recording.unused_breaks_ddp:
        message += (
            '. Under DistributedDataParallel they cause "Expected to have finished reduction":'
            " use them, freeze them, or pass --find-unused-parameters"
            " (find_unused_parameters=True)"
        )
    module = name_owners(recording, unused)[0]
    place = Culprit(module if module in recording.modules else "")
    level = WARNING if recording.unused_breaks_ddp else INFO  # LayerDrop looks the same
    yield diagnosis(recording, "not run", place, message, victims=unused, level=level)
