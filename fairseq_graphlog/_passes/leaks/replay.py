"""Repeats a call that was seen in training, in the form that the trials need."""

from __future__ import annotations

import dataclasses
from typing import Any, Callable, Mapping

from torch import Tensor, nn

from ..._capture.binding import BoundCall
from ..._capture.probe import Context, Probe
from ..sandbox import Inputs, Key, Pass, Runner, TensorHook
from .inputs import BatchSpec, swapped

# The parameters of `forward` that take the place of `Module.training`, as in Keras.
_MODES = ("training", "train", "is_training", "is_train")


class Replay(Runner):
    """Takes batch-first inputs, and gives the tensors in `scores`, if any, as a pass's outputs."""

    def __init__(
        self, model: nn.Module, call: BoundCall, spec: BatchSpec, *, is_training: bool = False
    ) -> None:
        super().__init__(
            model, call if is_training else _in_eval_mode(call), keeps_mode=is_training
        )
        self.scores: Mapping[str, Key] = {}
        self._swaps = spec.swaps

    def call_with(self, inputs: Inputs) -> tuple[BoundCall, list[Any]]:
        return super().call_with(swapped(inputs, self._swaps))

    def run(
        self,
        inputs: Inputs,
        *,
        hook: TensorHook | None = None,
        reseed: bool = False,
        probe: Callable[[Context], Probe] | None = None,
    ) -> Pass:
        wanted, kept = set(self.scores.values()), {}

        def keep(key: Key, tensor: Tensor) -> None:
            if key in wanted:
                kept[key] = tensor.detach().clone()  # a later op may write to it
            if hook is not None:
                hook(key, tensor)

        seen = super().run(inputs, hook=keep, reseed=reseed, probe=probe)
        if not self.scores:
            return seen
        kept.update(seen.outputs)
        keys = {name: key for name, key in self.scores.items() if key in kept}
        return dataclasses.replace(
            seen,
            outputs={name: kept[key] for name, key in keys.items()},
            shapes={**seen.shapes, **{name: seen.shapes[key] for name, key in keys.items()}},
            edges={**seen.edges, **{x: seen.edges[k] for x, k in keys.items() if k in seen.edges}},
        )


def _in_eval_mode(call: BoundCall) -> BoundCall:
    def switched_off(name: str | None, value: Any) -> Any:
        return False if value is True and name in _MODES else value

    names = dict(enumerate(call.positional_names()))
    args = tuple(switched_off(names.get(index), each) for index, each in enumerate(call.args))
    kwargs = {name: switched_off(name, each) for name, each in call.kwargs.items()}
    return dataclasses.replace(call, args=args, kwargs=kwargs)
