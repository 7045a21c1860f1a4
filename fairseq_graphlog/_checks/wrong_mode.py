"""`wrong mode`: training in eval mode, or dropout that stays on in eval mode."""

from __future__ import annotations

import collections
from typing import Iterator

from .._data.findings import INFO, WARNING, Diagnosis
from .._data.graph import Kind, lineage
from .._data.recording import Recording
from .wording import Culprit, OpProblem, culprit, diagnosis, merge_op_problems, shortened


def check(recording: Recording) -> Iterator[Diagnosis]:
    if recording.is_whole_step and recording.observations.switched_off:
        yield from _trained_in_eval(recording)
    problems = []
    for index in recording.observations.dropouts_in_eval:
        place = culprit(recording, index)
        message = (
            f"dropout is on in eval mode, in {place.text}."
            " Unless that is intended, apply it only if `self.training` is set"
        )
        problems.append(OpProblem(place, message, (index,), INFO))
    yield from merge_op_problems(recording, "wrong mode", problems)


def _trained_in_eval(recording: Recording) -> Iterator[Diagnosis]:
    """Report the modules that train although eval mode switches off their dropout or batch norm."""
    seen, nodes = recording.observations, recording.nodes
    if not seen.updated and any(node.kind is Kind.INPUT and node.tracked for node in nodes):
        return  # the gradient is wanted for the input, as in a saliency map
    trained = collections.defaultdict(list)  # the parameters that train under each module
    for index, node in enumerate(nodes):
        is_skipped = seen.updated and index not in seen.updated  # as the critic of a GAN
        if node.kind is Kind.PARAMETER and node.gradient is not None and not is_skipped:
            for module in lineage(node.module or ""):
                trained[module].append(index)
    all_in_eval = seen.in_eval - {module for layer in seen.switched_on for module in lineage(layer)}
    layers = collections.defaultdict(list)  # under each outermost module that is all in eval mode
    for layer in seen.switched_off:
        around = [module for module in lineage(layer) if module in all_in_eval]
        if around and around[-1] in trained:
            layers[around[-1]].append(layer)
    models = [name for name in layers if name in seen.models or trained[name] == trained[""]]
    parts = [name for name in layers if name not in models and layers[name] != [name]]
    # Gradients have other uses, and a part of a model may be in eval mode on purpose.
    groups = [([name], WARNING if seen.updated else INFO) for name in models]
    for modules, level in [*groups, (parts, INFO)] if parts else groups:
        off = [layer for module in modules for layer in layers[module]]
        what = " and ".join(sorted({seen.switched_off[layer] for layer in off}))
        message = (
            f"{shortened([name or 'the model' for name in modules])} trains in eval mode, which"
            f" switches off the {what} in {shortened([name or 'its own code' for name in off])}."
            " Call `train()` on it first"
        )
        place, victims = Culprit(modules[0]), [i for module in modules for i in trained[module]]
        yield diagnosis(recording, "wrong mode", place, message, victims[:1], victims, level)
