"""Which dropout and batch norm ran in training mode, and which in eval mode."""

from __future__ import annotations

import functools
import sys
import weakref
from types import FrameType
from typing import Any, Mapping, Sequence

import torch
from torch import Tensor, nn

from .._capture.compat import private
from .._capture.ops import PendingOp, tensors_in
from .._capture.probe import Context, Probe
from .._capture.scopes.code import local_variables
from .._capture.scopes.inventory import Models
from .._capture.scopes.stack import ModuleCall
from .._data.beside import BATCH_NORM, DROPOUT
from .._data.findings import LOSS, MODES
from .._data.recording import RecordedNode

_DROPOUTS = frozenset(
    {"dropout", "dropout1d", "dropout2d", "dropout3d", "alpha_dropout", "feature_alpha_dropout"}
    | {"dropout_", "feature_dropout", "feature_dropout_", "alpha_dropout_"}
)
# Layers with a rate `p` that call no dropout in eval mode, so that no op gives them away. They go
# by name, so that they are known without an import of their library, and without its adapter.
_DROPOUT_LAYERS = frozenset({"fairseq.modules.fairseq_dropout.FairseqDropout"})
_ATTENTION = "scaled_dot_product_attention"
_BATCH_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm)
# By id, the modules whose own code was seen to call a dropout in training mode.
_have_dropout: weakref.WeakValueDictionary[int, nn.Module] = weakref.WeakValueDictionary()


class Modes(Probe):
    """Notes each such layer's mode. Under no_grad and in frozen parts, eval mode is no matter."""

    needs_real_step = True
    subjects = (MODES, LOSS)

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._off: dict[int, str] = {}  # these three are by the module's id
        self._on: set[int] = set()
        self._in_eval: set[int] = set()

    def on_module_call(
        self, module: nn.Module, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> None:
        kind: type = type(module)
        setting = _setting(kind)
        if setting is None or not _is_positive(getattr(module, setting[1], None)):
            return
        if module.training:
            self._on.add(id(module))
        else:
            tensors = [*tensors_in([*args, *kwargs.values()]), *module.parameters()]
            self._note_off(module, setting[0], tensors)

    def before_op(self, pending: PendingOp) -> None:
        """Notice a dropout that is off. It returns its input, and so never comes to `on_op`."""
        module = pending.place.owner.module if pending.op.name in _DROPOUTS else None
        if module is not None and not module.training:
            given = _arguments_of(pending.op.func)
            if _is_positive(given.get("p")) and not given.get("training"):
                self._note_off(module, DROPOUT, pending.tensors)

    def on_op(self, node: RecordedNode, pending: PendingOp, outputs: Sequence[Tensor]) -> None:
        args, kwargs = pending.args, pending.kwargs
        if node.op in _DROPOUTS:
            given = {**dict(zip(("input", "p", "train"), args)), **kwargs}
            rate = given.get("p") if given.get("training", given.get("train")) else None
        elif node.op == _ATTENTION:
            rate = args[4] if len(args) > 4 else kwargs.get("dropout_p")
        else:
            return
        if not _is_positive(rate):
            return
        call: ModuleCall | None = pending.place.owner
        while call is not None and (call.module is None or call.module.training):
            call = call.parent
        recording = self.context.recording
        if call is not None:
            recording.observations.dropouts_in_eval.append(len(recording.nodes) - 1)
        elif (owner := pending.place.owner.module) is not None:
            self._on.add(id(owner))
            _have_dropout[id(owner)] = owner

    def finish(self, modules: Mapping[str, nn.Module]) -> None:
        seen, model = self.context.recording.observations, self.context.model
        seen.is_training = True
        if isinstance(model, Models):
            members = set(map(id, model.children()))
            seen.models = tuple(name for name, each in modules.items() if id(each) in members)
        for name, module in modules.items() if self._off else ():
            if id(module) in self._off:
                seen.switched_off[name] = self._off[id(module)]
            if id(module) in self._on:
                seen.switched_on.add(name)
            if id(module) in self._in_eval:
                seen.in_eval.add(name)

    @functools.cached_property
    def _nothing_is_frozen(self) -> bool:
        return all(each.requires_grad for each in self.context.model.parameters())

    def _note_off(self, module: nn.Module, what: str, tensors: Sequence[Tensor]) -> None:
        if not torch.is_grad_enabled():
            return
        if any(each.requires_grad for each in tensors) or self._nothing_is_frozen:
            if not self._off:  # the modes may be others by the time the recording ends
                modules = self.context.model.modules()
                self._in_eval = {id(each) for each in modules if not each.training}
            self._off[id(module)] = what


def depends_on_mode(model: nn.Module) -> bool:
    """Tell whether a model is known to have dropout or batch norm, without seeing it run."""
    return any(effect_of_training(x) or has_called_dropout(x) for x in model.modules())


def effect_of_training(module: nn.Module) -> str | None:
    """Return what a layer of a known kind does in training mode only."""
    kind: type = type(module)
    setting = (DROPOUT, "p") if kind.__module__ == nn.Dropout.__module__ else _setting(kind)
    return setting[0] if setting and _is_positive(getattr(module, setting[1], None)) else None


def has_called_dropout(module: nn.Module) -> bool:
    """Tell whether a recording saw this module's own code do so. Its mode need not control that."""
    return id(module) in _have_dropout


def random_state() -> list[list[int]]:
    """Return what changes whenever torch's own generators draw. It waits for no device."""
    with private.disable_torch_function(), private.disable_torch_dispatch():
        on_gpu = private.has_used_gpu() and not private.is_capturing_cuda_graph()
        states = [torch.get_rng_state(), *([torch.cuda.get_rng_state()] if on_gpu else [])]
        return [each.tolist() for each in states]


@functools.lru_cache(maxsize=1024)
def _setting(kind: type[nn.Module]) -> tuple[str, str] | None:
    """Return what a kind of layer does in training only, and the attribute that turns that on."""
    if issubclass(kind, _BATCH_NORMS):
        return BATCH_NORM, "track_running_stats"
    if issubclass(kind, (nn.MultiheadAttention, nn.RNNBase)):
        return DROPOUT, "dropout"
    classes = (f"{each.__module__}.{each.__name__}" for each in kind.__mro__)
    return None if _DROPOUT_LAYERS.isdisjoint(classes) else (DROPOUT, "p")


def _is_positive(value: object) -> bool:
    return isinstance(value, (int, float)) and value > 0


def _arguments_of(function: object) -> dict[str, Any]:
    """Return the arguments of the Python function whose call is being recorded."""
    code = getattr(function, "__code__", None)
    frame: FrameType | None = sys._getframe(1) if code else None
    while frame is not None and frame.f_code is not code:
        frame = frame.f_back
    return {} if frame is None else local_variables(frame)
