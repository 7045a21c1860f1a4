"""Tells the leaks that may be intended, which are info where the user has made no claim."""

from __future__ import annotations

from torch import nn

from ..._data.families import names
from ..._data.graph import Kind, lineage
from ..._data.recording import Recording
from ..._data.walk import downstream_of
from ..sandbox import Runner
from .inputs import BatchSpec, is_mask
from .scores import Flow
from .search import BATCH, FUTURE, PADDING, SECONDARY, Leak, find_leaks

ATTENTION = names("multi_head_attention_forward scaled_dot_product_attention")
_MASKLESS_OPS = ("conv1d", "conv2d", "conv_tbc", "group_norm")
_FAINT = 3e-4  # just above rounding, an earlier op than the blamed one may have begun it
_MAX_RETRIES = 3  # each costs a search, and adds at least four positions of padding


def why_harmless(leak: Leak, recording: Recording, spec: BatchSpec, model: nn.Module) -> str | None:
    """Return why a leak may be intended, if so."""
    if not leak.reaches_main_output:
        return SECONDARY
    if _is_in_front_end(leak, spec):
        return "This op takes no mask, and speech models are usually trained that way"
    if leak.kind == PADDING and _pads_frames(leak) and leak.change < _FAINT:
        return "So faint a change may come from the edge of a convolution over the frames"
    if leak.kind == PADDING and _is_stock_layer(leak, recording, model):
        return (
            "This model of transformers' was given the mask, so that may be its design. "
            "With padding on the left, it may need position_ids"
        )
    if leak.kind == FUTURE and (frames := _predicted_frames(leak, spec)):
        for name, shape in leak.shapes.items():
            if shape == frames and name not in leak.leaking:
                return f"`{name}` is causal, so this may be a postnet, which looks ahead by design"
    if leak.kind == BATCH and _reads_all_pairs(leak, recording):
        return "It reads scores of all pairs of examples, as a contrastive loss does"
    if leak.kind == BATCH and _is_in_loss(leak, recording):
        return "No layer follows, so this may be part of a loss that compares examples"
    is_norm = leak.place.op == "batch_norm" or _keeps_statistics(leak, recording)
    return "Batch norm does so by design" if is_norm else None


def _is_stock_layer(leak: Leak, recording: Recording, model: nn.Module) -> bool:
    """Tell whether padding enters a layer of transformers' in spite of the mask, as in ConvBERT.

    torch's attention takes a mask, so there it has been lost on the way.
    """
    packages = {name: type(x).__module__.partition(".")[0] for name, x in model.named_modules()}

    def around(module: str | None) -> list[str]:
        found = (packages.get(name, "torch") for name in lineage(module or ""))
        return [each for each in found if each not in ("torch", "peft", __name__.partition(".")[0])]

    if leak.place.op in ATTENTION or around(leak.place.module)[:1] != ["transformers"]:
        return False
    nodes, masks = recording.nodes, [x for x in leak.padded if is_mask(leak.inputs[x])]
    given = (i for i, x in enumerate(nodes) if x.kind is Kind.INPUT and "/".join(x.path) in masks)
    readers = (nodes[reader].module for index in given for reader in recording.readers[index])
    is_called_by_script = around(leak.place.module)[-1] == "transformers"
    return is_called_by_script or any(around(each)[:1] == ["transformers"] for each in readers)


def _is_in_loss(leak: Leak, recording: Recording) -> bool:
    """Tell whether the leak begins after the last layer of a model that computes its own loss."""
    if leak.is_returned or leak.node is None:
        return False
    return not any(map(Flow(recording).is_layer, downstream_of(recording.readers, [leak.node])))


def _keeps_statistics(leak: Leak, recording: Recording) -> bool:
    """Tell whether the leak's module writes a running mean, as a norm in training does."""
    nodes = recording.nodes
    own = {i for i, x in enumerate(nodes) if (x.module or "") == leak.place.module}
    means = (i for i in own if nodes[i].op in ("mean", "var_mean"))
    updates = (nodes[i] for i in downstream_of(recording.readers, means, own.__contains__))
    return any(x.writes and [len(each or ()) for each in x.shapes] == [1] for x in updates)


def _is_in_front_end(leak: Leak, spec: BatchSpec) -> bool:
    """Tell whether padding enters a speech model by an op that takes no mask.

    That is the padding of frames or of a waveform, or any in a model that predicts frames.
    """
    is_speech = _pads_frames(leak) or _predicted_frames(leak, spec) is not None
    return leak.kind == PADDING and leak.place.op in _MASKLESS_OPS and is_speech


def _pads_frames(leak: Leak) -> bool:
    return any(leak.inputs[name].is_floating_point() for name in leak.padded)


def _predicted_frames(leak: Leak, spec: BatchSpec) -> tuple[int, ...] | None:
    """Return the shape of the causal input, if it holds frames and not tokens."""
    causal = leak.inputs.get(spec.causal or "")
    return tuple(causal.shape) if causal is not None and causal.is_floating_point() else None


def behind_front_end(leak: Leak, runner: Runner, spec: BatchSpec) -> Leak:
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
