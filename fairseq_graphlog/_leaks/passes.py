"""One recorded call of the model, on a copy of the batch, that leaves nothing changed."""

from __future__ import annotations

import collections
import contextlib
import copy
import dataclasses
import functools
import random
import sys
from typing import Any, Callable, Dict, Hashable, Iterator, Sequence

import torch
from torch import Tensor, nn

from .._capture.binding import BoundCall
from .._capture.containers import find_tensors, main_output
from .._capture.generators import generators_kept
from .._capture.ops import Started
from .._capture.probes.probe import Context, Probe
from .._capture.settings import Settings
from .._capture.state import ModelState
from .._capture.tensors import parameter_devices, shape_of
from .._data.graph import Edge, Kind
from .._data.recording import Recording
from .._session import Session

Inputs = Dict[str, Tensor]
# Finds a tensor again in another pass: a result's name, or an op's site, turn and slot.
Key = Hashable
Look = Callable[[Key, Tensor], None]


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
            "/".join(path): tensor for path, tensor in call.named_inputs() if _is_plain(tensor)
        }

    def run(self, inputs: Inputs, look: Look | None = None, other_noise: bool = False) -> Pass:
        """`look` sees each op's tensors as they are made."""
        call = self._with(inputs)
        state = ModelState(self._modules)
        found: list[Any] = []
        edges: dict[Key, Edge] = {}
        shapes: dict[Key, tuple[int, ...]] = {}
        settings = Settings(
            is_real_step=False,
            inputs=call.named_inputs,
            outputs=lambda: found,
            extra_probes=(functools.partial(_Keys, edges=edges, shapes=shapes, look=look),),
            before_write=state.before_write,
            before_backward=state.before_backward,
        )
        session = Session(self._model, settings)
        with generators_kept(self._modules), contextlib.ExitStack() as stack:
            stack.callback(state.restore)
            stack.enter_context(_evaluating(self._modules))
            stack.enter_context(torch.no_grad())
            if other_noise:
                _advance_generators(self._modules)
            session.start(sys._getframe())
            try:
                result = call()
            except BaseException as error:
                session.stop_recording(error)
                raise
            found += find_tensors(result)
            recording = session.stop_recording()
            # A result may be the model's own buffer, which is about to be put back.
            results = {name: x.clone() for name, x in _judged(result, found).items()}
        outputs = (node for node in recording.nodes if node.kind is Kind.OUTPUT)
        edges.update({"/".join(node.path): node.inputs[0] for node in outputs})
        shapes.update({name: tuple(tensor.shape) for name, tensor in results.items()})
        return Pass(recording, results, shapes, edges)

    def _with(self, inputs: Inputs) -> BoundCall:
        call = self._call
        memo: dict[int, Any] = {id(each): each for each in self._modules}
        memo.update({id(tensor): tensor for _, tensor in call.named_inputs()})
        for name, given in self.inputs.items():
            memo[id(given)] = inputs[name].detach().clone().requires_grad_(given.requires_grad)
        args, kwargs = copy.deepcopy((call.args, call.kwargs), memo)
        return dataclasses.replace(call, args=args, kwargs=kwargs)


class _Keys(Probe):
    """Gives each op's tensors a key that does not depend on the ops that ran elsewhere."""

    def __init__(
        self, context: Context, edges: dict[Key, Edge], shapes: dict[Key, Any], look: Look | None
    ) -> None:
        super().__init__(context)
        self._edges, self._shapes, self._look = edges, shapes, look
        self._turns: collections.Counter[int] = collections.Counter()
        self._site = 0

    def before_op(self, started: Started) -> None:
        # A node's own site also covers our callers, which differ from pass to pass.
        spots, place = [], started.place
        while place.parent is not None and not place.is_outside:
            spots.append((id(place.code.code), place.code.spot(place.frame)[0]))
            place = place.parent
        self._site = hash(tuple(spots))

    def on_tensor(self, edge: Edge, tensor: Tensor, is_view: bool) -> None:
        node = self.context.recording.nodes[edge[0]]
        if node.kind is Kind.OP and _is_plain(tensor):
            spot = hash((self._site, node.op, edge[1]))
            key = (spot, self._turns[spot])
            self._turns[spot] += 1
            self._edges[key], self._shapes[key] = edge, tuple(tensor.shape)
            if self._look is not None:
                self._look(key, tensor)


def _is_plain(tensor: Tensor) -> bool:
    is_dense = tensor.layout is torch.strided and not (tensor.is_meta or tensor.is_quantized)
    return is_dense and shape_of(tensor) is not None


def _judged(result: Any, found: Sequence[tuple[tuple[str, ...], Tensor]]) -> dict[str, Tensor]:
    """Leave out masks and lengths, unless the model returns nothing else."""
    named = {"/".join(path) or "result": x for path, x in found if _is_plain(x) and x.numel()}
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
