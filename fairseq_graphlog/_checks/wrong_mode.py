"""`wrong mode`: training in eval mode, or dropout that stays on in eval mode."""

from __future__ import annotations

import collections
from typing import Iterator

from .._data.findings import INFO, WARNING, Diagnosis
from .._data.graph import Kind, lineage
from .._data.recording import Recording
from .wording import Culprit, Remark, culprit, diagnosis, once_per_line, shortened

_KIND = "wrong mode"


def check(recording: Recording) -> Iterator[Diagnosis]:
    if recording.is_whole_step and recording.observations.switched_off:
        yield from _trained_in_eval(recording)
    yield from once_per_line(recording, _KIND, _dropouts_in_eval(recording))


def _trained_in_eval(recording: Recording) -> Iterator[Diagnosis]:
    seen, nodes = recording.observations, recording.nodes
    if not seen.updated and any(node.kind is Kind.INPUT and node.tracked for node in nodes):
        return  # the gradient is wanted for the input, as in a saliency map
    trained = collections.defaultdict(list)
    for index, node in enumerate(nodes):
        is_spared = seen.updated and index not in seen.updated  # as the critic of a GAN
        if node.kind is Kind.PARAMETER and node.gradient is not None and not is_spared:
            for module in lineage(node.module or ""):
                trained[module].append(index)
    awake = {module for layer in seen.switched_on for module in lineage(layer)}
    layers = collections.defaultdict(list)  # under each largest module that is all in eval mode
    for layer in seen.switched_off:
        asleep = [each for each in lineage(layer) if each in seen.in_eval and each not in awake]
        if asleep and asleep[-1] in trained:
            layers[asleep[-1]].append(layer)
    whole = [top for top in layers if top in seen.models or trained[top] == trained[""]]
    parts = [top for top in layers if top not in whole and layers[top] != [top]]
    for tops in (*([top] for top in whole), parts):
        if tops:
            what = " and ".join(sorted({seen.switched_off[e] for t in tops for e in layers[t]}))
            names = [layer or "its own code" for top in tops for layer in layers[top]]
            message = (
                f"{shortened([top or 'the model' for top in tops])} trains in eval mode, which"
                f" switches off the {what} in {shortened(names)}. Call `train()` on it first"
            )
            victims = [index for top in tops for index in trained[top]]
            # Gradients have other uses, and a part of a model may be in eval mode on purpose.
            is_sure = tops is not parts and bool(seen.updated)
            level = WARNING if is_sure else INFO
            place, causes = Culprit(tops[0]), victims[:1]
            yield diagnosis(
                recording, _KIND, place, message, causes=causes, victims=victims, level=level
            )


def _dropouts_in_eval(recording: Recording) -> Iterator[Remark]:
    for index in recording.observations.dropouts_in_eval:
        place = culprit(recording, index, in_backward=False)
        message = (
            f"dropout is on in eval mode, in {place.text}."
            " Unless that is meant, let it follow `self.training`"
        )
        yield Remark(place, message, (index,), INFO)
