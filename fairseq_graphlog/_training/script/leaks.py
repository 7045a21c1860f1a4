"""Gives the extra passes of `check` a script's call of its model, and the roles that show."""

from __future__ import annotations

import sys
import traceback
from typing import Any, Mapping, Sequence

import torch
from torch import Tensor, nn

from ..._capture.binding import BoundCall
from ..._capture.compat.training import batch_sizes
from ..._capture.containers import find_tensors
from ..._capture.probe import Context, Probe
from ..._capture.scopes.code import Code, local_variables
from ..._capture.scopes.inventory import root_of
from ..._data.findings import not_checked
from ..._passes.leaks.inputs import BatchSpec, is_mask, is_shifted
from ..._passes.sandbox import Inputs, Runner
from ..._passes.training_call import Outcome, check_training_call, left_open
from .calls import is_nested

_NEARBY_ITEMS = 2000  # of a frame's variables, that are searched for the targets
_IGNORED_LABEL = -100


class LeakSearch:
    """Keeps one training call of the largest model in a recorded step."""

    def __init__(self) -> None:
        self._sizes: dict[int, int] = {}  # of each model that was called, by its id
        self._found: tuple[nn.Module, BoundCall, BatchSpec | None] | None = None

    def probe(self, context: Context) -> Probe:
        self._sizes, self._found = {}, None
        return _Calls(context, self)

    def consider(self, root: nn.Module, call: BoundCall) -> None:
        size = sum(each.numel() for each in call.model.parameters() if each.requires_grad)
        if size > max(self._sizes.values(), default=0):
            self._found = root, call, _roles(call.model, Runner(call.model, call).inputs)
        if size:
            self._sizes[id(call.model)] = size

    def run(self) -> Outcome:
        """Return the findings, and what was checked. A fault of ours is raised."""
        if self._found is None:
            return left_open("no call of a model was seen")
        root, call, spec = self._found
        if spec is None:
            why = "nothing shows that the inputs' first axis is the batch; try `check_leaks`"
            return left_open(why)
        findings, coverage = check_training_call(root_of(root), call, lambda inputs: spec)
        if len(self._sizes) > 1:
            kind = type(call.model).__name__
            why = f"the search is in the largest module that is called, a {kind}"
            coverage.append(not_checked("leaks in other modules", why))
        return findings, coverage


class _Calls(Probe):
    """Tells the search of each outermost call that may train."""

    def __init__(self, context: Context, search: LeakSearch) -> None:
        super().__init__(context)
        self._search = search

    def on_module_call(
        self, module: nn.Module, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> None:
        if torch.is_grad_enabled() and not is_nested(sys._getframe(), 1):
            self._search.consider(self.context.model, BoundCall(module, (*args,), {**kwargs}))


def _roles(model: nn.Module, inputs: Inputs) -> BatchSpec | None:
    """Return what is known of the inputs, or None if not even which axis is the batch."""
    data = {key: x for key, x in inputs.items() if x.dim() > 1 and x.numel() and not is_mask(x)}
    tokens = {key: x for key, x in data.items() if x.dim() == 2 and not x.is_floating_point()}
    nearby = [*inputs.values(), *_callers_tensors()] if tokens else []
    for name, tensor in tokens.items():
        alike = [x for x in nearby if (x.dtype, x.device) == (tensor.dtype, tensor.device)]
        targets = [x.reshape(tensor.shape) for x in alike if x.numel() == tensor.numel()]
        if any(is_shifted(tensor.t(), each.t()) for each in targets):
            return None  # time comes first
        if any(is_shifted(tensor, each) for each in targets):
            return BatchSpec(name, {})
    # transformers' models take their batch first, and those that generate shift their own labels.
    if getattr(model, "main_input_name", None) in data:
        return BatchSpec("input_ids" if _predicts_its_input(model, inputs) else None, {})
    sizes = batch_sizes()
    for tensor in data.values():
        return BatchSpec(None, {}) if len(tensor) in sizes - {tensor.shape[1]} else None
    return None


def _callers_tensors() -> list[Tensor]:
    frames = [x for x, _ in traceback.walk_stack(sys._getframe()) if not Code(x.f_code).is_library]
    found = (find_tensors(local_variables(each), _NEARBY_ITEMS) for each in frames)
    return [x for each in found for _, x in each if type(x) is Tensor and not x.is_nested]


def _predicts_its_input(model: Any, inputs: Inputs) -> bool:
    tokens, labels = inputs.get("input_ids"), inputs.get("labels")
    if tokens is None or labels is None or tokens.shape != labels.shape:
        return False
    # With token types, a prefix may be meant to look ahead.
    if "token_type_ids" in inputs or model.config.is_encoder_decoder or not model.can_generate():
        return False
    return bool(((labels == tokens) | (labels == _IGNORED_LABEL)).all())
