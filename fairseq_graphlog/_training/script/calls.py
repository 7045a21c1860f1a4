"""Tells whether the calls of one recording are a training step."""

from __future__ import annotations

import traceback
from types import FrameType

import torch
from torch import Tensor, nn

from ..._capture.compat import private
from ..._capture.probe import Context, Probe
from ..._capture.scopes.code import local_variable
from ..._data.graph import Kind
from ..._data.recording import Condition, RecordedNode, Recording, Role
from ..._data.walk import upstream_of
from .models import Candidates, ModelCall, has_weights

_MAX_CHUNKS = 16  # backward passes in one recording


class Step:
    """The calls of one recording. Until a backward pass, they may be of no training step."""

    def __init__(self, models: Candidates, is_sure: bool) -> None:
        self.models = models
        self.is_sure = is_sure  # it began where a step is known to begin
        self.calls: list[ModelCall] = []
        self.module_calls = self.passes = 0
        self._nodes: list[RecordedNode] = []
        self._second_call = 0  # the index of its first node

    def add(self, call: ModelCall) -> None:
        if len(self.calls) == 1:
            self._second_call = len(self._nodes)
        self.calls.append(call)
        self.models.note_call(call.model)

    def probe(self, context: Context) -> Probe:
        self._nodes = context.recording.nodes
        return _StepProbe(context, self)

    @property
    def may_train(self) -> bool:
        return any(each.may_train for each in self.calls)

    def repeats(self, call: ModelCall) -> bool:
        return any(each.site == call.site for each in self.calls)

    def begins_again(self, call: ModelCall) -> bool:
        """Tell a further micro-batch from an inner loop, as over the chunks of one loss."""
        if not call.has_grad or self.passes >= _MAX_CHUNKS:
            return self.repeats(call)
        return call.site == next((each.site for each in self.calls if each.has_grad), None)

    def has_left_eval_mode(self) -> bool:
        """Tell whether none of the calls could train, and `train()` has been called since."""
        switched = (x.model is not None and x.model.training > x.is_training for x in self.calls)
        return not self.may_train and any(switched)

    def was_evaluation(self, call: ModelCall) -> bool:
        """Tell whether this call turns from evaluating to training."""
        if self.may_train:
            return False
        had_no_grad = any(not each.has_grad and each.overlaps(call) for each in self.calls)
        return self.has_left_eval_mode() or (call.has_grad and had_no_grad)

    def is_followed_by_evaluation(self, call: ModelCall) -> bool:
        """Tell whether this call runs a model without gradients that the step ran with them."""
        return not call.has_grad and any(x.model is call.model and x.has_grad for x in self.calls)

    def began_with_a_trial(self, recording: Recording) -> bool:
        """Tell whether the first call had gradients on, and yet did not lead to a loss."""
        nodes = recording.nodes
        first = enumerate(nodes[: self._second_call])
        ops = [index for index, node in first if node.kind is Kind.OP and node.module is not None]
        if not (ops and self.calls[0].has_grad) or any(nodes[i].gradient is not None for i in ops):
            return False
        return ops[-1] not in upstream_of(nodes, (index for index, _ in recording.losses))


class _StepProbe(Probe):
    """Tells a step which modules run, and which weights get a gradient."""

    def __init__(self, context: Context, step: Step) -> None:
        super().__init__(context)
        self._step = step

    def on_module_call(self, module: nn.Module, *_: object) -> None:
        self._step.models.note_run(module)

    def on_weight_gradient(self, index: int, weight: Tensor, gradient: Tensor) -> None:
        self._step.models.note_trained([weight])


def has_unseen_start(recording: Recording) -> bool:
    """Tell whether a gradient goes back through ops outside the models that were not recorded."""
    return any(
        x.role is Role.OPAQUE and x.requires_grad and x.module is None for x in recording.nodes
    )


def has_nan(recording: Recording) -> bool:
    return any(Condition.NAN in (each.values, each.gradient) for each in recording.nodes)


def is_from_model(error: BaseException, recording: Recording) -> bool:
    """Tell an error of an op or a model from one of the code that follows a trial call."""
    codes = (frame.f_code for frame, _ in traceback.walk_tb(error.__traceback__))
    return bool(recording.failure and recording.failure.operands) or private.CALL_IMPL in codes


def is_nested(frame: FrameType, own_calls: int) -> bool:
    """Tell whether a model's call is running, beyond that many of the innermost modules'."""
    current: FrameType | None = frame
    while current is not None:
        if current.f_code is private.CALL_IMPL:
            own_calls -= 1
            if own_calls < 0 and has_weights(local_variable(current, "self")):
                return True
        current = current.f_back
    return False


def is_in_closure(frame: FrameType) -> bool:
    """Tell whether an optimizer's `step` has called this code."""
    frames = (each for each, _ in traceback.walk_stack(frame) if each.f_code.co_name == "step")
    return any(isinstance(local_variable(each, "self"), torch.optim.Optimizer) for each in frames)
