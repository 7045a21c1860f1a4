"""The extra passes of `check`, on a call of the model that was seen in training.

A trainer adds two things: the roles of its batch's inputs, and any questions of its own. Unlike a
caller of `check_leaks`, the user has made no claim here, so a leak that may be intended is info.
"""

from __future__ import annotations

from typing import Callable, Iterable, List, NamedTuple, Sequence, Tuple

from torch import nn

from .._capture.binding import BoundCall
from .._data.findings import Coverage, Diagnosis, not_checked
from .._data.recording import Recording
from .._headroom import headroom
from .leaks.inputs import BatchSpec
from .leaks.search import BATCH, FUTURE, PADDING, SECONDARY, Leak, find_leaks
from .sandbox import Inputs, ModelRaised, Runner

Outcome = Tuple[List[Diagnosis], List[Coverage]]  # the findings, and what was checked

_MASKLESS_OPS = ("conv1d", "conv2d", "conv_tbc", "group_norm")
_MAX_RETRIES = 3  # each costs a search, and adds at least four positions of padding


class Question(NamedTuple):
    """A trainer's own check of the call, which runs once the leaks are known."""

    subject: str
    ask: Callable[[Runner, BatchSpec, Sequence[Leak]], Outcome]


def check_training_call(
    model: nn.Module,
    call: BoundCall,
    find_roles: Callable[[Inputs], BatchSpec],
    *,
    questions: Sequence[Question] = (),
) -> Outcome:
    """Look for leaks in a call of the model or of a part of it, then ask the questions."""
    try:
        with headroom():
            runner = Runner(model, call)
            spec = find_roles(runner.inputs)
            recording, leaks, coverage, _ = find_leaks(runner, spec)
            leaks = [_behind_front_end(leak, runner, spec) for leak in leaks]
            findings = [x.diagnosis(recording, _why_harmless(x, recording, spec)) for x in leaks]
            for question in questions:
                found, covered = question.ask(runner, spec, leaks)
                findings, coverage = [*findings, *found], [*coverage, *covered]
            return findings, coverage
    except ModelRaised as error:  # it trains, so the other checks stand
        return left_open(f"in eval mode the model raised {error}", questions)
    except Exception as fault:
        raise RuntimeError(
            f"the search for leaks failed through a fault of fairseq_graphlog's own: {fault!r}"
        ) from fault


def left_open(why: str, questions: Iterable[Question] = ()) -> Outcome:
    """Return the outcome where no pass can be made."""
    return [], [not_checked(what, why) for what in ("leaks", *(x.subject for x in questions))]


def _why_harmless(leak: Leak, recording: Recording, spec: BatchSpec) -> str | None:
    """Return why a leak may be intended, if so."""
    if not leak.reaches_main_output:
        return SECONDARY
    if _is_in_front_end(leak, spec):
        return "This op takes no mask, and speech models are usually trained that way"
    if leak.kind == FUTURE and (frames := _predicted_frames(leak, spec)):
        for name, shape in leak.shapes.items():
            if shape == frames and name not in leak.leaking:
                return f"`{name}` is causal, so this may be a postnet, which looks ahead by design"
    if leak.kind == BATCH and _reads_all_pairs(leak, recording):
        return "It reads scores of all pairs of examples, as a contrastive loss does"
    return "Batch norm does so by design" if leak.place.op == "batch_norm" else None


def _is_in_front_end(leak: Leak, spec: BatchSpec) -> bool:
    """Tell whether padding enters a speech model by an op that takes no mask.

    That is the padding of frames or of a waveform, or any in a model that predicts frames.
    """
    are_frames = any(leak.inputs[name].is_floating_point() for name in leak.padded)
    is_speech = are_frames or _predicted_frames(leak, spec) is not None
    return leak.kind == PADDING and leak.place.op in _MASKLESS_OPS and is_speech


def _predicted_frames(leak: Leak, spec: BatchSpec) -> tuple[int, ...] | None:
    """Return the shape of the causal input, if it holds frames and not tokens."""
    causal = leak.inputs.get(spec.causal or "")
    return tuple(causal.shape) if causal is not None and causal.is_floating_point() else None


def _behind_front_end(leak: Leak, runner: Runner, spec: BatchSpec) -> Leak:
    """Return a leak that one in a speech model's front end hides, or else `leak` itself.

    A convolution reads only the first few padded positions, so it stops leaking once they exist.
    """
    leaks = [leak]
    for _ in range(_MAX_RETRIES):
        if leaks and _is_in_front_end(leaks[0], spec):
            leaks = find_leaks(runner, spec, inputs=leaks[0].inputs, kinds=[PADDING]).leaks
    hidden = (x for x in leaks if x.reaches_main_output and not _is_in_front_end(x, spec))
    return next(hidden, leak)


def _reads_all_pairs(leak: Leak, recording: Recording) -> bool:
    """Tell whether the leak's op reads a computed square matrix, with rows for each example."""
    if leak.node is None:
        return False
    nodes = recording.nodes
    sizes = {len(each) for each in leak.inputs.values() if each.dim() > 1 and len(each)}
    computed = [(index, slot) for index, slot in nodes[leak.node].inputs if nodes[index].inputs]
    shapes = [shape for index, slot in computed for shape in nodes[index].shapes[slot : slot + 1]]
    sides = [shape[0] for shape in shapes if shape and shape == (shape[0],) * 2]
    return any(side % size == 0 for side in sides for size in sizes)
