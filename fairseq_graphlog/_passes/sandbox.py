"""The one way to call a user's model: under recording, with all that it changes restored.

A *pass* is such a call in eval mode, without gradients, on a copy of the batch.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import inspect
import os
import pickle
import random
import sys
import traceback
from typing import (
    Any,
    Callable,
    Collection,
    Dict,
    Iterable,
    Iterator,
    Mapping,
    NamedTuple,
    Sequence,
    Tuple,
    Union,
)

import torch
from torch import Tensor, nn

from .._capture.binding import BoundCall
from .._capture.compat import private
from .._capture.containers import Path, find_tensors, main_output, walk
from .._capture.ops import PendingOp
from .._capture.probe import Context, Probe, Timing
from .._capture.settings import Settings
from .._capture.tensors import parameter_devices, shape_of
from .._data.graph import Edge, Kind
from .._data.identity import KeyMaker, OpKey
from .._data.messages import one_line
from .._data.recording import Recording
from .._log import logger
from .._session import Session
from .objects import copied
from .state import ModelState

_torch: Any = torch  # these functions have no types in older releases


@contextlib.contextmanager
def sandbox(
    model: nn.Module, others: Collection[Any] = ()
) -> Iterator[tuple[Settings, list[Generator]]]:
    """Restore the model, the `others`, the generators and autocast's cache when the block ends.

    Yields the settings for `record_call`, with which a weight is copied just before it is written,
    and the random generators.
    """
    modules = list(model.modules())
    state = ModelState(modules, others)
    generators = [*_generators(modules, state.objects)]
    faults: list[Exception] = []

    def noting_faults(hook: Callable[..., None], *args: Any) -> None:
        try:
            hook(*args)
        except Exception as fault:
            faults.append(fault)
            raise

    with contextlib.ExitStack() as undo:
        undo.callback(torch.set_grad_enabled, torch.is_grad_enabled())
        for each in generators:
            undo.callback(each.set_state, each.get_state())
        settings = Settings(
            is_training=False,
            extra_probes=(*_keep_autocast_cache(undo), state.probe),
            before_write=functools.partial(noting_faults, state.before_write),
            before_backward=functools.partial(noting_faults, state.before_backward),
        )
        try:
            yield settings, generators
        finally:
            state.restore()
            if faults:  # the hooks run inside the model, which may catch this or be blamed for it
                raise faults[0] from None


def record_call(
    model: nn.Module,
    call: BoundCall,
    settings: Settings,
    *,
    on_error: Callable[[Session, BaseException], None],
    on_result: Callable[[Any], None] = lambda result: None,
) -> Recording:
    """Record a call of the model or of a submodule. If it raises, `on_error` stops the session."""
    session = Session(model, dataclasses.replace(settings, inputs=call.named_inputs))
    try:
        session.start(sys._getframe())
        try:
            on_result(call())
        except BaseException as error:
            on_error(session, error)
            raise
        return session.stop_recording()
    finally:
        session.close()


class Generator(NamedTuple):
    """A source of random numbers, whichever library's it is."""

    get_state: Callable[[], Any]
    set_state: Callable[[Any], object]
    draw: Callable[[], object]

    def fingerprint(self) -> bytes:
        """Return a value that changes whenever a number is drawn."""
        state = self.get_state()
        return pickle.dumps(state.tolist() if isinstance(state, Tensor) else state)


def _generators(modules: Sequence[nn.Module], held: Iterable[Any]) -> Iterator[Generator]:
    """Yield the global generators, those of the model's devices, and any among `held`."""
    devices = parameter_devices(modules)
    if _torch.cuda.is_initialized():
        devices.add(torch.device("cuda", torch.cuda.current_device()))
    for device in devices:
        if hasattr(backend := getattr(torch, device.type, None), "get_rng_state"):
            yield _device_generator(backend, device)
    numpy = sys.modules.get("numpy")
    for each in (torch.default_generator, random, numpy and numpy.random, *held):
        yield from _as_generator(each, numpy)


def _device_generator(backend: Any, device: torch.device) -> Generator:
    # Before torch 2.4, MPS's calls take no device.
    where = (device,) if inspect.signature(backend.get_rng_state).parameters else ()
    return Generator(
        lambda: backend.get_rng_state(*where),
        lambda state: backend.set_rng_state(state, *where),
        lambda: torch.rand(1, device=device),
    )


def _as_generator(item: Any, numpy: Any) -> Iterator[Generator]:
    """Yield the item if it is a generator, or a module that stands for its global one."""
    kind = type(item)  # isinstance would wake a lazy proxy
    if kind is torch.Generator:
        draw = functools.partial(torch.rand, 1, generator=item, device=item.device)
        yield Generator(item.get_state, item.set_state, draw)
    elif item is random or (issubclass(kind, random.Random) and kind is not random.SystemRandom):
        yield Generator(item.getstate, item.setstate, item.random)
    elif numpy and (item is numpy.random or issubclass(kind, numpy.random.RandomState)):
        yield Generator(lambda: item.get_state(legacy=False), item.set_state, item.random)
    elif numpy and issubclass(kind, numpy.random.Generator):
        bits = item.bit_generator
        yield Generator(lambda: bits.state, functools.partial(setattr, bits, "state"), item.random)


def _keep_autocast_cache(undo: contextlib.ExitStack) -> list[Callable[[Context], Probe]]:
    """Switch the cache of the caller's `autocast` block off. Return the probes that this needs.

    The cache holds each weight's cast until the outermost block ends. The caller would reuse a cast
    that was made without gradients, or from values that have been restored since.
    """
    # torch gives the number of open blocks only as it changes that number.
    if not (_torch.autocast_increment_nesting() and _torch.autocast_decrement_nesting()):
        return []
    undo.callback(_torch.set_autocast_cache_enabled, _torch.is_autocast_cache_enabled())
    # Merely clearing it would change the order in which the caller's gradients are summed.
    _torch.set_autocast_cache_enabled(False)
    return [functools.partial(_ClearsCache, undo)]


class _ClearsCache(Probe):
    """Empties autocast's cache afterwards if a block inside the model switched it on again."""

    def __init__(self, undo: contextlib.ExitStack, context: Context) -> None:
        super().__init__(context)
        self._undo: contextlib.ExitStack | None = undo

    def before_op(self, started: PendingOp) -> None:
        if self._undo is not None and _torch.is_autocast_cache_enabled():
            self._undo.callback(_torch.clear_autocast_cache)
            self._undo = None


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

    def __init__(
        self,
        model: nn.Module,
        call: BoundCall,
        *,
        all_outputs: bool = False,
        keeps_mode: bool = False,
    ) -> None:
        """With `all_outputs`, a pass has every tensor that is returned, at each path to it.

        Without, it has each once, and masks and lengths only if the model returns nothing else.
        With `keeps_mode`, the modules are not put into eval mode.
        """
        self.model, self.call, self._all_outputs = model, call, all_outputs
        self._modules = list(model.modules())
        self._switched = [] if keeps_mode else self._modules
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
        with restoring as (settings, generators), _eval_mode(self._switched), torch.no_grad():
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
