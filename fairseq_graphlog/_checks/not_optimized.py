"""`not optimized`: weights that get a gradient, but that no optimizer holds."""

from __future__ import annotations

import collections
from typing import Iterator, Sequence

from .._data.findings import INFO, WARNING, Diagnosis
from .._data.observations import Unheld
from .._data.recording import Recording
from .wording import culprit, diagnosis, name_owners, shortened

# What is said of each sort of weight, after its name.
_REGISTERED = (
    "Build the optimizer after the last change to the model, from all its parameters, "
    "or freeze what is not to train"
)
_HIDDEN = (
    "`parameters()` cannot find what is kept in a plain attribute, list or dict: "
    "use nn.Parameter, nn.ModuleList or nn.ModuleDict"
)
_DERIVED = (
    "A cast or any other op turns a parameter into a plain tensor: "
    "apply it inside nn.Parameter(...)"
)
_NAMELESS = "A layer that is made in `forward` is new in each step: make it in `__init__`"
_OUTSIDE = "Add them to the optimizer, or freeze them if they are not to train"


def check(recording: Recording) -> Iterator[Diagnosis]:
    groups = collections.defaultdict(list)
    for weight in recording.observations.unheld:
        if _gets_gradient(recording, weight.node):
            groups[_mend(recording, weight)].append(weight)
    for mend, weights in groups.items():
        yield _describe(recording, weights, mend)


def _gets_gradient(recording: Recording, index: int) -> bool:
    nodes, readers = recording.nodes, recording.readers[index]
    if nodes[index].op == "parameter":
        return bool(readers) and nodes[index].gradient is not None
    return any(nodes[each].tracked and nodes[each].gradient is not None for each in readers)


def _mend(recording: Recording, weight: Unheld) -> str:
    if recording.nodes[weight.node].parameter:
        return _REGISTERED
    if weight.name:
        return _DERIVED if weight.is_derived else _HIDDEN
    readers = recording.readers[weight.node]
    return _NAMELESS if any(recording.nodes[i].module is not None for i in readers) else _OUTSIDE


def _describe(recording: Recording, weights: Sequence[Unheld], mend: str) -> Diagnosis:
    indices = [weight.node for weight in weights]
    readers = list(dict.fromkeys(recording.readers[index][0] for index in indices))
    place = culprit(recording, readers[0], in_backward=False)
    names = [weight.name for weight in weights if weight.name]
    listed = name_owners(recording, indices) if mend is _REGISTERED else names
    subject = shortened([name or "the model" for name in listed])
    if subject:
        what = f"no optimizer holds {subject}, though a gradient comes back from {place.text}"
    else:
        what = f"no optimizer holds the weights of {place.text}, though they get a gradient"
    # What the loss alone uses, such as a network that judges the output, is often left unfrozen.
    is_unsure = mend is _OUTSIDE or recording.observations.may_miss_optimizers
    return diagnosis(
        recording,
        "not optimized",
        place,
        f"{what}. {mend}",
        causes=readers,
        victims=indices,
        affected=names,
        level=INFO if is_unsure else WARNING,
    )
