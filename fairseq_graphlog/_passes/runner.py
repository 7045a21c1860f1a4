"""Runs a pass: one sandboxed call in eval mode, without gradients, on a copy of the batch."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import os
import traceback
from typing import Any, Callable, Dict, Iterator, Mapping, Sequence, Tuple, Union

import torch
from torch import Tensor, nn

from .._capture.binding import BoundCall
from .._capture.compat import private
from .._capture.containers import Path, find_tensors, main_output, walk
from .._capture.ops import PendingOp
from .._capture.probe import Context, Probe
from .._capture.step import Timing
from .._capture.tensors import shape_of
from .._data.graph import Edge, Kind
from .._data.identity import KeyMaker, OpKey
from .._data.messages import one_line
from .._data.recording import Recording
from .._log import logger
from .._session import Session
from .objects import copied
from .sandbox import record_call, sandbox

Inputs = Dict[str, Tensor]  # by their paths, as in `batch/tokens`
# Finds a tensor again in another pass: an output's name, or an op and the index of its result.
Key = Union[str, Tuple[OpKey, int]]
TensorHook = Callable[[Key, Tensor], None]
STACKED = ":"  # in a path, stands for all the items of a list


class ModelRaised(Exception):
    """The model itself raised in a pass. Any other error from a pass is a fault of ours."""

    def __init__(self, error: Exception) -> None:
        last = traceback.extract_tb(error.__traceback__)[-1]
        self.error, self._place = error, f"{os.path.basename(last.filename)}:{last.lineno}"
        super().__init__(f"{one_line(error, limit=200)} at {self._place}")

    def for_graph(self) -> str:
        """Return the error's type and place. Its text may quote the batch, and is only logged."""
        logger.info("in an extra pass, the model raised %s", self)
        return f"{type(self.error).__name__} at {self._place}"


class CannotCheck(Exception):
    """A question about the model cannot be answered. The message says why."""


@dataclasses.dataclass
class Pass:
    """The outcome of one call. Of the tensors that its ops made, it has only the shapes."""

    recording: Recording
    outputs: dict[str, Tensor]  # by names such as `output[0]`, the main one first
    paths: dict[str, Path]  # that these names stand for
    shapes: dict[Key, tuple[int, ...]]
    edges: dict[Key, Edge]
    is_random: bool  # it drew from a generator. Whether that matters shows with `reseed`


class Runner:
    """Repeats a call of the model, or of a submodule, from the same state and random seed."""

    def __init__(self, model: nn.Module, call: BoundCall, *, all_outputs: bool = False) -> None:
        """With `all_outputs`, a pass has every tensor that is returned, at each path to it.

        Without, it has each once, and masks and lengths only if the model returns nothing else.
        """
        self.model, self.call, self._all_outputs = model, call, all_outputs
        self._modules = list(model.modules())
        self._names = {id(module): name for name, module in model.named_modules()}
        self.inputs = {"/".join(path): x for path, x in call.named_inputs() if is_dense(x)}

    def run(
        self,
        inputs: Inputs,
        *,
        hook: TensorHook | None = None,
        reseed: bool = False,
        probe: Callable[[Context], Probe] | None = None,
    ) -> Pass:
        """Run a pass on these inputs. `hook` gets each op's results as they are made.

        With `reseed`, the model draws other random numbers than in any pass without.
        """
        call, shared = self.call_with(inputs)
        returned: list[Any] = []
        finished: list[KeyProbe] = []
        keying = functools.partial(KeyProbe, self._names, hook, finished)
        probes = [keying, probe] if probe else [keying]
        restoring = sandbox(self.model, shared)
        with restoring as (settings, generators), _eval_mode(self._modules), torch.no_grad():
            for generator in generators if reseed else ():
                generator.draw()
            settings = dataclasses.replace(
                settings,
                timing=Timing.UNWANTED,
                outputs=lambda: find_tensors(returned[0]),
                extra_probes=(*settings.extra_probes, *probes),
            )
            states = [each.fingerprint() for each in generators]
            recording = record_call(
                self.model, call, settings, on_error=_blame_model, on_result=returned.append
            )
            has_drawn = [each.fingerprint() for each in generators] != states
            by_path = _outputs(returned.pop(), self._all_outputs)
        if not finished:
            raise RuntimeError("the probe that follows each op from pass to pass failed")
        keys = finished.pop()
        ends = (node for node in recording.nodes if node.kind is Kind.OUTPUT)
        keys.edges.update({output_name(node.path): node.inputs[0] for node in ends})
        paths = {output_name(path): path for path in by_path}
        outputs = {name: by_path[path] for name, path in paths.items()}
        edges = {id(x): keys.edges[name] for name, x in outputs.items() if name in keys.edges}
        keys.edges.update({name: edges[id(x)] for name, x in outputs.items() if id(x) in edges})
        keys.shapes.update({name: tuple(tensor.shape) for name, tensor in outputs.items()})
        return Pass(
            recording, outputs, paths, shapes=keys.shapes, edges=keys.edges, is_random=has_drawn
        )

    def call_with(self, inputs: Inputs) -> tuple[BoundCall, list[Any]]:
        """Return the call on a copy of the batch, and the parts that could not be copied."""
        call = self.call
        memo: dict[int, Any] = {id(each): each for each in self._modules}
        memo.update({id(tensor): tensor for _, tensor in call.named_inputs()})
        for name, given in self.inputs.items():
            memo[id(given)] = inputs[name].detach().clone().requires_grad_(given.requires_grad)
        shared: list[Any] = []
        args, kwargs = copied((call.args, call.kwargs), memo, shared)
        return dataclasses.replace(call, args=args, kwargs=kwargs), shared


class KeyProbe(Probe):
    """Gives each op's results their keys as it runs, so that a hook can know them in time."""

    def __init__(
        self,
        names: Mapping[int, str],
        hook: TensorHook | None,
        finished: list[KeyProbe],
        context: Context,
    ) -> None:
        super().__init__(context)
        self.edges: dict[Key, Edge] = {}
        self.shapes: dict[Key, tuple[int, ...]] = {}
        self._names, self._hook, self._finished = names, hook, finished
        self._module: str | None = None  # nodes get theirs only when the call is over
        self._maker = KeyMaker()
        self._ops: dict[int, OpKey] = {}

    def before_op(self, started: PendingOp) -> None:
        self._module = self._names.get(id(started.place.owner.module))

    def on_tensor(self, edge: Edge, tensor: Tensor, is_view: bool) -> None:
        index, result = edge
        node = self.context.recording.nodes[index]
        if node.kind is Kind.OP and is_dense(tensor):
            if index not in self._ops:
                self._ops[index] = self._maker.key(self._module, node.op, node.position)
            key = (self._ops[index], result)
            self.edges[key], self.shapes[key] = edge, tuple(tensor.shape)
            if self._hook is not None:
                self._hook(key, tensor)

    def finish(self, modules: Mapping[str, nn.Module]) -> None:
        self._finished.append(self)  # a probe that fails never gets here


def _blame_model(session: Session, error: BaseException) -> None:
    session.stop_recording(error)
    if isinstance(error, Exception):
        raise ModelRaised(error) from error


def _outputs(result: Any, keeps_all: bool) -> dict[Path, Tensor]:
    """Return a result's tensors by their paths, the main one first."""
    found = {path: x for path, x in find_tensors(result) if is_dense(x) and x.numel()}
    if not keeps_all:
        found = {k: x for k, x in found.items() if x.is_floating_point() or x.is_complex()} or found
    main = main_output(result, list(found.values())) if found else None
    if keeps_all:
        found.update(_at_every_path(result))
    kept = {id(x): _kept(x) for x in found.values()}
    return {
        path: kept[id(found[path])] for path in sorted(found, key=lambda k: found[k] is not main)
    }


def _at_every_path(result: Any) -> Iterator[tuple[Path, Tensor]]:
    paths: dict[int, Path] = {}
    for container, key, item, depth in walk(result):
        path = (*paths[id(container)], str(key)) if depth else ()
        paths.setdefault(id(item), path)
        if isinstance(item, Tensor) and is_dense(item):
            yield path, item


def _kept(output: Tensor) -> Tensor:
    """Copy an output that was written in place: it may be a buffer, which is restored next."""
    return (
        output.clone() if output.is_inference() or private.version_of(output) else output.detach()
    )


def output_name(path: Sequence[str]) -> str:
    """Write a path as `output[1]['attn']`. A recording calls a lone tensor `result`."""
    keys = (key if is_position(key) else repr(key) for key in path or ["result"])
    return f"output[{']['.join(keys)}]"


def is_position(key: str) -> bool:
    """Tell an index into a tuple or a list from a name."""
    return key.isdecimal() or key == STACKED


def is_dense(tensor: Tensor) -> bool:
    is_strided = tensor.layout is torch.strided and not (tensor.is_meta or tensor.is_quantized)
    return is_strided and shape_of(tensor) is not None


@contextlib.contextmanager
def _eval_mode(modules: Sequence[nn.Module]) -> Iterator[None]:
    """Only clear the `training` flags: a model's own `eval` may merge weights or drop layers."""
    training = [module for module in modules if getattr(module, "training", False)]
    for module in training:
        module.training = False
    try:
        yield
    finally:
        for module in training:
            module.training = True
