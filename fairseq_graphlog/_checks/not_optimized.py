"""`not optimized`: weights that get a gradient, but that no optimizer holds."""

from __future__ import annotations

import collections
from typing import Iterable, Sequence

from .._data.findings import INFO, WARNING, Diagnosis, accepts
from .._data.observations import Unoptimized
from .._data.recording import Recording
from .wording import culprit, diagnosis, name_owners, shortened

_KIND = "not optimized"
# The advice for each way in which a weight can miss its optimizer.
_REGISTERED = (
    "Build the optimizer after the last change to the model, from all its parameters, "
    "or freeze those that should not train"
)
_UNREGISTERED = (
    "`parameters()` cannot find weights that are kept in a plain attribute, list or dict: "
    "use nn.Parameter, nn.ModuleList or nn.ModuleDict"
)
_DERIVED = (
    "A cast or any other op turns a parameter into a plain tensor: "
    "apply it inside nn.Parameter(...)"
)
_TEMPORARY = "A layer created in `forward` gets new weights in each step: create it in `__init__`"
_OUTSIDE_MODEL = "Add them to the optimizer, or freeze them if they should not train"


def check(recording: Recording) -> Iterable[Diagnosis]:
    groups = collections.defaultdict(list)
    for weight in recording.observations.unoptimized:
        if _gets_gradient(recording, weight.node):
            reader = recording.nodes[recording.readers[weight.node][0]]
            groups[_advice(recording, weight), accepts(reader.location, _KIND)].append(weight)
    return [_describe(recording, weights, advice) for (advice, _), weights in groups.items()]


def _gets_gradient(recording: Recording, index: int) -> bool:
    nodes, readers = recording.nodes, recording.readers[index]
    if nodes[index].op == "parameter":
        return bool(readers) and nodes[index].gradient is not None
    return any(nodes[each].tracked and nodes[each].gradient is not None for each in readers)


def _advice(recording: Recording, weight: Unoptimized) -> str:
    if recording.observations.in_helper_models.get(weight.node):  # and in eval mode
        return _OUTSIDE_MODEL
    if recording.nodes[weight.node].parameter:
        return _REGISTERED
    if weight.name:
        return _DERIVED if weight.is_derived else _UNREGISTERED
    in_model = any(recording.nodes[i].module is not None for i in recording.readers[weight.node])
    return _TEMPORARY if in_model else _OUTSIDE_MODEL


def _describe(recording: Recording, weights: Sequence[Unoptimized], advice: str) -> Diagnosis:
    victims = [weight.node for weight in weights]
    readers = list(dict.fromkeys(recording.readers[index][0] for index in victims))
    place = culprit(recording, readers[0])
    names = [weight.name for weight in weights if weight.name]
    if owners := name_owners(recording, victims) if advice is _REGISTERED else names:
        subject = shortened([name or "the model" for name in owners])
        message = f"no optimizer holds {subject}, though a gradient comes back from {place.text}"
    else:
        message = f"no optimizer holds the weights of {place.text}, though they get a gradient"
    # Weights that only the loss uses, as in a perceptual loss, are often left unfrozen.
    is_unsure = advice is _OUTSIDE_MODEL or recording.observations.may_miss_optimizers
    message, level = f"{message}. {advice}", INFO if is_unsure else WARNING
    modules = (recording.nodes[index].module or "" for index in readers)
    return diagnosis(recording, _KIND, place, message, readers, victims, level, names, modules)
