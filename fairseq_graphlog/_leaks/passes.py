"""One recorded call of the model, on a copy of the batch, that leaves nothing changed."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import random
import sys
from typing import Any, Callable, Dict, Iterator, Sequence

import torch
from torch import Tensor, nn

from .._capture.binding import BoundCall
from .._capture.containers import find_tensors, main_output
from .._capture.probes.probe import Context
from .._capture.sandbox import sandbox
from .._capture.settings import Settings, Timing
from .._capture.tensors import parameter_devices
from .._data.graph import Edge, Kind
from .._data.recording import Recording
from .._session import Session
from .copying import copied
from .keys import Key, Keys, Look, is_plain

Inputs = Dict[str, Tensor]


class ModelRaised(Exception):
    """The model itself raised in a pass. Any other error from a pass is a fault of ours."""

    def __init__(self, error: Exception) -> None:
        text = str(error).strip().partition("\n")[0][:200]
        super().__init__(f"{type(error).__name__} ({text})" if text else type(error).__name__)
        self.error = error


@dataclasses.dataclass
class Pass:
    """What one call gave. Of its ops' tensors it keeps only the shapes."""

    recording: Recording
    results: dict[str, Tensor]  # the main one first
    shapes: dict[Key, tuple[int, ...]]
    edges: dict[Key, Edge]


class Runner:
    """Calls the model, or one part of it, in eval mode and with the same random numbers."""

    def __init__(self, model: nn.Module, call: BoundCall) -> None:
        self._model, self._call = model, call
        self._modules = list(model.modules())
        self.inputs: Inputs = {
            "/".join(path): tensor for path, tensor in call.named_inputs() if is_plain(tensor)
        }

    def run(self, inputs: Inputs, look: Look | None = None, other_noise: bool = False) -> Pass:
        """`look` sees each op's tensors as they are made."""
        call, shared = self._with(inputs)
        probes: list[Keys] = []

        def add_keys(context: Context) -> Keys:
            probes.append(Keys(context, look))
            return probes[0]

        with sandbox(self._modules, shared) as settings, _evaluating(self._modules):
            if other_noise:
                _advance_generators(self._modules)
            extra_probes = (*settings.extra_probes, add_keys)
            settings = dataclasses.replace(
                settings, timing=Timing.UNWANTED, extra_probes=extra_probes
            )
            with torch.no_grad():
                recording, results = _record(self._model, call, settings)
        if not (probes and probes[0].is_complete):
            raise RuntimeError("the probe that follows each op from pass to pass failed")
        edges, shapes = probes[0].edges, probes.pop().shapes
        outputs = (node for node in recording.nodes if node.kind is Kind.OUTPUT)
        edges.update({"/".join(node.path): node.inputs[0] for node in outputs})
        shapes.update({name: tuple(tensor.shape) for name, tensor in results.items()})
        return Pass(recording, results, shapes, edges)

    def _with(self, inputs: Inputs) -> tuple[BoundCall, list[Any]]:
        """Return the call on a copy of the batch, and the parts that could not be copied."""
        call = self._call
        memo: dict[int, Any] = {id(each): each for each in self._modules}
        memo.update({id(tensor): tensor for _, tensor in call.named_inputs()})
        for name, given in self.inputs.items():
            memo[id(given)] = inputs[name].detach().clone().requires_grad_(given.requires_grad)
        shared: list[Any] = []
        args, kwargs = copied((call.args, call.kwargs), memo, shared)
        return dataclasses.replace(call, args=args, kwargs=kwargs), shared


def _record(model: nn.Module, call: BoundCall, settings: Settings) -> tuple[Recording, Inputs]:
    """Make the call, and tell the model's errors from those of our code that runs inside it."""
    found: list[Any] = []
    faults: list[Exception] = []
    settings = dataclasses.replace(
        settings,
        inputs=call.named_inputs,
        outputs=lambda: found,
        before_write=functools.partial(_noting_faults, faults, settings.before_write),
        before_backward=functools.partial(_noting_faults, faults, settings.before_backward),
    )
    session = Session(model, settings)
    try:
        session.start(sys._getframe())
        try:
            result = call()
        except Exception as error:
            session.stop_recording(error)
            raise ModelRaised(error) from error
        found += find_tensors(result)
        recording = session.stop_recording()
    finally:
        session.close()
        if faults:  # even if the model caught it
            raise faults[0] from None
    # A result may be the model's own buffer, which is about to be put back.
    return recording, {name: x.clone() for name, x in _judged(result, found).items()}


def _noting_faults(faults: list[Exception], step: Callable[..., None] | None, *args: Any) -> None:
    try:
        if step is not None:
            step(*args)
    except Exception as fault:
        faults.append(fault)
        raise


def _judged(result: Any, found: Sequence[tuple[tuple[str, ...], Tensor]]) -> dict[str, Tensor]:
    """Leave out masks and lengths, unless the model returns nothing else."""
    named = {"/".join(path) or "result": x for path, x in found if is_plain(x) and x.numel()}
    named = {k: x for k, x in named.items() if x.is_floating_point() or x.is_complex()} or named
    main = main_output(result, list(named.values())) if named else None
    return dict(sorted(named.items(), key=lambda each: each[1] is not main))


@contextlib.contextmanager
def _evaluating(modules: Sequence[nn.Module]) -> Iterator[None]:
    """Set the flags alone: a model's own `eval` may merge weights or drop layers."""
    training = [module for module in modules if getattr(module, "training", False)]
    for module in training:
        module.training = False
    try:
        yield
    finally:
        for module in training:
            module.training = True


def _advance_generators(modules: Sequence[nn.Module]) -> None:
    random.random()
    if (numpy := sys.modules.get("numpy")) is not None:
        numpy.random.random()
    for device in {torch.device("cpu"), *parameter_devices(modules)}:
        torch.rand(1, device=device)
    for module in modules:
        for value in vars(module).values():
            if type(value) is torch.Generator:
                torch.rand(1, generator=value, device=value.device)
