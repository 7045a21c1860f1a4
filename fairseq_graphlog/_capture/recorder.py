"""Writes the ops and module calls of one step onto a recording."""

from __future__ import annotations

from types import FrameType
from typing import Any, Mapping, Sequence

import torch
from torch import Tensor, nn

from .._data.graph import Edge, Kind, Shape
from .._data.recording import RecordedNode, Recording, Role
from .arguments import describe_arguments
from .binding import BoundCall
from .compat import private
from .compat.fused import FUSED_OPS
from .containers import Path, find_tensors, main_output
from .dataflow.autograd import AutogradWatch
from .dataflow.origins import Origins
from .dataflow.producers import Producers
from .failures import FailureWatch
from .ops import Op, Started, tensors_in
from .probes import PROBES
from .probes.probe import Context, Probes
from .scopes.inventory import Inventory
from .scopes.models import Models
from .scopes.ownership import assign_modules
from .scopes.stack import CallStack, StackFrame, is_opaque, local_variables
from .settings import Settings
from .tensors import describe, shape_of, short_name


class Recorder:
    """Turns events into nodes. Its methods must be called with torch functions unobserved."""

    def __init__(self, model: nn.Module, settings: Settings, frame: FrameType) -> None:
        recording = self.recording = Recording()
        self.stack = CallStack(recording, settings.ignored, not settings.is_real_step)
        members = dict(model.named_children()) if isinstance(model, Models) else {"": model}
        self._models = {id(each): (name,) if name else () for name, each in members.items()}
        self._settings = settings
        self._inventory = Inventory(model, settings.companions)
        context = Context(recording, settings, model, self._edge_of, self._is_weight, [])
        self.probes = Probes(context, (*PROBES, *settings.extra_probes))
        autograd = AutogradWatch(self.probes)
        self._producers = Producers(recording, autograd, self._inventory, self.probes)
        self._origins = Origins(self._producers, autograd, self._inventory)
        self._failures = FailureWatch(recording, self._producers, autograd)
        self._output_shapes: dict[int, Shape] = {}
        self._items: dict[int, tuple[float, int]] = {}  # each float from item(), and its node
        self._results: list[tuple[int, Path, Edge]] = []  # with the recording's length then
        self._graded: list[Edge] = []  # differentiated by autograd.grad
        self.stack.start(frame)
        if settings.inputs is not None:
            self._origins.add_inputs(settings.inputs(), self.stack.locate(frame))
            self._origins.batch_is_named = True

    @property
    def op_count(self) -> int:
        return self._producers.op_count

    def before_op(
        self, op: Op, args: Sequence[Any], kwargs: Mapping[str, Any], frame: FrameType
    ) -> Started | None:
        place = self.stack.locate(frame)
        if op.is_backward:
            while place.code.is_library and place.parent is not None:
                place = place.parent  # torch.autograd.backward's own frame is unwatched
            self.before_backward(args[0], place.frame)
            return Started(op, place, [], [], []) if place.is_watched else None
        if not place.is_watched:
            return None
        if place.block is None:
            self.stack.grad_enabled = torch.is_grad_enabled()
        tensors = op.reads(args, kwargs)
        read = self._origins.read
        edges = [read(tensor, place) for tensor in tensors]
        if op.is_autograd_grad:
            self._graded += edges[: len(tensors_in(args[:1]))]
        started = Started(op, place, tensors, edges, op.writes(args, kwargs))
        self.probes.before_op(started)
        return started

    def before_backward(self, losses: Any, frame: FrameType) -> None:
        place = self.stack.locate(frame)
        if self._settings.is_real_step and place.is_watched:
            self.recording.losses += [
                self._origins.settle(t, place).edge for t in tensors_in([losses])
            ]

    def after_op(
        self,
        started: Started,
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        result: Any,
        variant: int = 0,
    ) -> None:
        """Add the op's node. `variant` tells apart ops that one Python call ran unseen."""
        self.probes.after_op()
        op, place, tensors, edges, written = started
        producers = self._producers
        if op.role is Role.EXIT:
            return self._add_exit(started, result)
        outputs = [result] if isinstance(result, Tensor) else tensors_in([result])
        if op.is_custom:  # its name says nothing of what it writes
            written = [*written, *(t for t in tensors if producers.has_changed(t))]
        if op.is_one_by_one and len(outputs) == len(tensors):
            for slot, (tensor, edge, output) in enumerate(zip(tensors, edges, outputs)):
                if output is not tensor:
                    producers.add_op(op.name, [edge], place, slot)
                    producers.bind_outputs([output])
            return None
        if written:
            outputs += [t for t in written if not any(t is each for each in outputs)]
        if not written or len(outputs) > len(written):
            # An input that is handed back unchanged is still its producer's.
            outputs = [t for t in outputs if not producers.entry(t) or any(t is w for w in written)]
        if not outputs:
            return self._origins.unread(tensors, edges)
        inferred = op.is_from_values and not tensors and _are_computed_values(args, place)
        exits = self._origins.exits(outputs[0], place) if inferred else []
        edges = edges + exits + self._other_sources(args, kwargs, outputs[0], place)
        node = producers.add_op(op.name, edges, place, variant)
        node.inferred = bool(exits)
        place.owner.is_whole |= op.name in FUSED_OPS
        node.role = Role.PLAIN if op.role is Role.UNINITIALISED and tensors else op.role
        node.arguments = describe_arguments(op, args, kwargs)
        # Below autograd, where unseen ops are caught, versions are not yet final.
        producers.bind_outputs(outputs, () if op.keeps_memory else written, versioned=not variant)
        self.probes.on_op(node, started, args, kwargs, outputs)
        return None

    def op_raised(
        self, started: Started, args: Sequence[Any], kwargs: Mapping[str, Any], error: Exception
    ) -> None:
        self._failures.note(started, args, kwargs, error)

    def alias(self, tensor: Tensor, copy: Tensor) -> None:
        """Treat `copy`, which torch made of `tensor` for its own use, as the same tensor."""
        entry = self._producers.entry(tensor)
        if entry is not None and copy is not tensor:
            self._producers.bind(
                copy, entry.edge, versioned=False
            ).writes_known = entry.writes_known

    def before_module(self, module: nn.Module, args: tuple[Any, ...], frame: FrameType) -> None:
        """Account for new tensors among the arguments in the caller, where they were made."""
        kwargs = local_variables(frame).get("kwargs") or {}
        is_model = id(module) in self._models
        tensors = tensors_in([*args, *kwargs.values()] if kwargs else args)
        if is_model or not all(map(self._origins.is_settled, tensors)):
            self._settle_in_caller(BoundCall(module, args, kwargs), tensors, frame)
        self.probes.on_module_call(module, args, kwargs)

    def _settle_in_caller(self, call: BoundCall, tensors: list[Tensor], frame: FrameType) -> None:
        place = self.stack.locate(frame)
        caller = place.owner.caller
        if not place.is_watched or caller is None or place.call.children:
            return
        position = len(caller.call.children) - 1
        if id(call.model) in self._models:
            self._origins.add_inputs(call.named_inputs(), caller)
        for tensor in tensors:
            self._origins.settle(tensor, caller)
        # The module's own ops must follow those that were just put in its caller.
        caller.call.children.append(caller.call.children.pop(position))
        place.owner.first_node = len(self.recording.nodes)

    def after_module(
        self, module: nn.Module, args: tuple[Any, ...], output: Any, frame: FrameType
    ) -> None:
        place = self.stack.locate(frame)
        owner = place.owner
        if place.is_watched and owner.module is module:
            is_empty = owner.first_node == len(self.recording.nodes)
            outputs = find_tensors(output)
            tensors = [tensor for _, tensor in outputs]
            is_closed = is_opaque(module)
            owner.is_whole |= is_closed
            if is_closed and not all(map(self._producers.entry, tensors)):
                kwargs = local_variables(frame).get("kwargs") or {}
                self._add_whole(module, (args, kwargs), tensors, place)
            elif is_empty:
                self._add_identity(tensors, place)
            for tensor in tensors:
                self._origins.settle(tensor, place)
            if tensors:
                owner.exits = []  # otherwise they may be what it returns
                if id(module) not in self._output_shapes:
                    main = main_output(output, tensors)
                    self._output_shapes[id(module)] = shape_of(main)
                    self.probes.on_module_result(module, main)
            if (prefix := self._models.get(id(module))) is not None:
                self._note_results([((*prefix, *path), each) for path, each in outputs], place)
        is_done = not private.has_hooks_after_forward(module)  # hooks run ops too
        if is_done and owner.module is module and owner.caller is not None:
            self.stack.unwind(owner.caller.depth + 1)

    def finish(self, error: BaseException | None) -> Recording:
        recording = self.recording
        if isinstance(error, Exception) and recording.cut_short_at is None:
            recording.failure = self._failures.conclude(error, self.stack)
        if self._settings.outputs is not None and error is None:
            self._results = []
            self._note_results(self._settings.outputs(), self.stack.top)
        self.stack.unwind(0)
        recording.losses = recording.losses or (self._graded if self._settings.is_real_step else [])
        if recording.losses:
            self._add_output(("loss",), recording.losses)
        else:
            for _, path, edge in self._results:
                self._add_output(path or ("result",), [edge])
        modules = self._inventory.label(recording, self.stack.module_calls, self._output_shapes)
        assign_modules(recording)
        inputs = (node.device for node in recording.nodes if node.kind is Kind.INPUT)
        recording.home_device = self._inventory.home_device or next(inputs, "")
        self.probes.conclude(modules)
        return recording.sealed()

    def _edge_of(self, tensor: Tensor) -> Edge | None:
        return self._producers.edge_of(tensor)

    def _is_weight(self, tensor: Tensor) -> bool:
        return self._producers.is_weight(tensor)

    def _note_results(self, outputs: Sequence[tuple[Path, Tensor]], place: StackFrame) -> None:
        while self._results and self._results[-1][0] > place.owner.first_node:
            self._results.pop()  # the model called itself
        for path, tensor in outputs:
            edge = self._origins.read(tensor, place)
            self._results.append((len(self.recording.nodes), path, edge))

    def _other_sources(
        self, args: Sequence[Any], kwargs: Mapping[str, Any], output: Tensor, place: StackFrame
    ) -> list[Edge]:
        """Return what an op read by way of a Python float, or of a function that it was given."""
        edges: list[Edge] = []
        if self._items:
            given = map(id, (*args, *kwargs.values()))
            edges += [(self._items[key][1], 0) for key in given if key in self._items]
        if kwargs and any(map(callable, kwargs.values())) and output.grad_fn is not None:
            edges += self._origins.differentiated_from(output.grad_fn, place)
        return edges

    def _add_whole(
        self, module: nn.Module, arguments: object, outputs: Sequence[Tensor], place: StackFrame
    ) -> None:
        """Draw a module that cannot be opened as one node, which may read all that it has."""
        tensors = [tensor for _, tensor in find_tensors(arguments)]
        tensors += [*module.parameters(), *module.buffers()]
        edges = [self._origins.read(tensor, place) for tensor in tensors]
        name = getattr(module, "original_name", None) or type(module).__name__
        node = self._producers.add_op(name, edges, place)
        node.role, node.uncounted = Role.OPAQUE, True
        self._producers.bind_outputs([each for each in outputs if not self._producers.entry(each)])

    def _add_exit(self, started: Started, result: object) -> None:
        op, place, tensors, edges, _ = started
        node = self._producers.add_op(op.name, edges, place)
        node.role, node.device = Role.EXIT, short_name(tensors[0].device)
        if type(result) is float:
            self._items[id(result)] = (result, len(self.recording.nodes) - 1)
        # A single integer is a size or an index far more often than it is data.
        if tensors[0].dim() or tensors[0].is_floating_point() or op.name in ("numpy", "tolist"):
            place.owner.exits.append(len(self.recording.nodes) - 1)

    def _add_identity(self, tensors: Sequence[Tensor], place: StackFrame) -> None:
        """Draw a module that did nothing, between its input and that tensor's next reader."""
        known = [tensor for tensor in tensors if self._producers.entry(tensor)]
        for slot, tensor in enumerate(known):
            edge = self._origins.read(tensor, place)
            node = self._producers.add_op("identity", [edge], place, slot)
            describe(node, [tensor])
            source = self.recording.nodes[edge[0]]
            node.tracked = source.tracked
            node.role = Role.IDENTITY
            entry = self._producers.entry(tensor)
            if entry is not None:
                entry.detour = (len(self.recording.nodes) - 1, 0)
        if not tensors:
            self._producers.add_op("no tensors", [], place)

    def _add_output(self, path: Path, edges: list[Edge]) -> None:
        index, slot = edges[0]
        source = self.recording.nodes[index]
        node = RecordedNode("output", Kind.OUTPUT, path[-1], tuple(dict.fromkeys(edges)), path=path)
        node.shapes, node.dtypes = source.shapes[slot : slot + 1], source.dtypes[slot : slot + 1]
        node.device = source.device
        self.recording.nodes.append(node)


def _are_computed_values(args: Sequence[Any], place: StackFrame) -> bool:
    """Tell `torch.tensor(values)` from `torch.tensor(0.5)` and from `x.new(2, 3)`."""
    data = [each for each in args if not isinstance(each, Tensor)]
    if args and (not data or (len(data) < len(args) and type(data[0]) in (int, torch.Size))):
        return False
    values = data[0] if data and isinstance(data[0], (list, tuple)) else data[:1]
    literals = (place.own_code() or place).code.literals()
    return not data or not all(id(value) in literals for value in values)
