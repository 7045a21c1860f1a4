"""`discarded`, `wrong mode` and `graph kept`: slips in a model's own code that raise no error."""

from __future__ import annotations

import collections
from typing import Iterable, Iterator

from .._data.families import MOVES
from .._data.findings import GRADIENTS, INFO, MODES, WARNING, Doubt
from .._data.graph import Kind, lineage
from .._data.observations import Dropped, Retained
from .._data.recording import Recording
from .._data.usage import detaches
from .._data.walk import downstream_of
from .dataflow import leading_to_outputs, sources_of
from .gradients import parameters_by_cut
from .problems import Culprit, Problem, blame, check, culprit, merge_op_problems, shortened


@check("discarded", subject=GRADIENTS)
def discarded(recording: Recording) -> Iterable[Problem]:
    """Find the results that the model throws away, while it goes on with their op's input."""
    is_complete = recording.failure is None and recording.cut_short_at is None
    if not (is_complete and recording.observations.dropped):
        return []
    nodes, used = recording.nodes, leading_to_outputs(recording)
    cuts = {cut.node for cut in parameters_by_cut(recording)}  # `no gradient` reports those
    nearest_used = {index: index for index in used}  # for other nodes, the closest one upstream
    for index, node in enumerate(nodes):
        for position, source in enumerate(sources_of(node)):
            if source in nearest_used and (position == 0 or not nodes[source].parameter):
                nearest_used.setdefault(index, nearest_used[source])
    problems = [
        _describe_discarded(recording, dropped)
        for dropped in recording.observations.dropped
        if dropped.node in nearest_used and dropped.node not in cuts
        if used.isdisjoint(dropped.call)  # or the call was for what its hooks catch on the way
        if _is_mistake(recording, dropped, nearest_used[dropped.node])
    ]
    return merge_op_problems(problems)


def _is_mistake(recording: Recording, dropped: Dropped, kept: int) -> bool:
    """A bare op always is. Any other result must be fit to replace `kept`, which is read later."""
    if not (dropped.variable or dropped.was_returned):
        return True
    new, old = recording.nodes[dropped.node], recording.nodes[kept]
    if dropped.was_returned and old.requires_grad and not new.requires_grad:
        return False  # a function that returns a detached value, as a meter does, has side effects
    is_alike = new.shapes[:1] == old.shapes[:1] and new.dtypes[:1] == old.dtypes[:1]
    return is_alike and new.op not in MOVES and recording.readers[kept][-1] > dropped.node


def _describe_discarded(recording: Recording, dropped: Dropped) -> Problem:
    place = blame(*culprit(recording, dropped.node)[:2], dropped)
    fate, advice = "is thrown away", "Assign the result to a variable, and use it"
    if dropped.variable:
        fate = f"goes into `{dropped.variable}`, which is never read"
        advice = f"Did you mean to use `{dropped.variable}`?"
    message = f"the result of {place.text} {fate}, and its input is used unchanged. {advice}"
    return Problem(place, message, (dropped.node,))


@check("wrong mode", subject=MODES)
def wrong_mode(recording: Recording) -> Iterator[Problem]:
    """Find training in eval mode, and dropout that stays on in eval mode."""
    if recording.is_whole_step and recording.observations.switched_off:
        yield from _trained_in_eval(recording)
    problems = []
    for index in recording.observations.dropouts_in_eval:
        place = culprit(recording, index)
        message = (
            f"dropout is on in eval mode, in {place.text}."
            " Unless that is intended, apply it only if `self.training` is set"
        )
        problems.append(Problem(place, message, (index,), level=INFO))
    yield from merge_op_problems(problems)


def _trained_in_eval(recording: Recording) -> Iterator[Problem]:
    """Report the modules that train although eval mode switches off their dropout or batch norm."""
    seen, nodes = recording.observations, recording.nodes
    if not seen.updated and any(node.kind is Kind.INPUT and node.requires_grad for node in nodes):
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
        affected = [index for module in modules for index in trained[module]]
        place, named = Culprit(modules[0]), set(filter(None, off))
        causes = [
            i for i, node in enumerate(nodes) if node.kind is Kind.OP and node.module in named
        ]
        yield Problem(place, message, causes, level, affected=affected, doubt=Doubt.MODE)


@check("graph kept", subject=GRADIENTS)
def graph_kept(recording: Recording) -> Iterable[Problem]:
    """Find the buffers and attributes that keep the step's autograd graph alive."""
    if not recording.observations.retained:
        return []
    nodes, problems = recording.nodes, []
    old_values = {(n.module, n.name): i for i, n in enumerate(nodes) if n.kind is Kind.CONSTANT}
    for kept in recording.observations.retained:
        old = old_values.get((kept.module, kept.attribute))
        if kept.is_buffer:
            problems.append(_describe_kept(recording, kept, WARNING))
        elif old is not None and kept.node and _chains_to(recording, old, kept.node):
            # If the old value has no history, the user may detach it between steps.
            problems.append(
                _describe_kept(recording, kept, WARNING if nodes[old].requires_grad else INFO)
            )
    return merge_op_problems(problems)


def _chains_to(recording: Recording, old: int, new: int) -> bool:
    """Tell whether autograd links the new value to the old, and so each step to the one before."""

    def keeps_history(index: int) -> bool:
        node = recording.nodes[index]
        return index <= new and node.grad_enabled and not detaches(node)

    return new in downstream_of(recording.readers, [old], keeps_history)


def _describe_kept(recording: Recording, kept: Retained, level: str) -> Problem:
    causes = () if kept.node is None else (kept.node,)
    place = culprit(recording, causes[0]) if causes else Culprit(kept.module)
    name = f"{kept.module}.{kept.attribute}".lstrip(".")
    through = f", through {place.text}" if place.op else ""
    message = (
        f"the {'buffer' if kept.is_buffer else 'attribute'} {name} holds on to the step's"
        f" autograd graph{through}. Detach the value before you store it"
    )
    return Problem(place, message, causes, level=level)
