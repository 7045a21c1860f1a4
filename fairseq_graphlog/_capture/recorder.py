"""Writes the ops and module calls of one step onto a recording."""

from __future__ import annotations

import functools
from types import FrameType
from typing import Any, Mapping, NamedTuple, Sequence

import torch
from torch import Tensor, nn

from .._data.graph import Edge, Kind, Shape
from .._data.recording import Block, RecordedNode, Recording, Role
from .arguments import describe_arguments
from .binding import BoundCall
from .compat import compiled, private, shards, wrappers
from .compat.fused import FUSED_OPS
from .compat.shards import Slot
from .containers import Path, find_tensors, main_output
from .dataflow.autograd import AutogradWatch
from .dataflow.origins import Origins
from .dataflow.producers import Producers
from .failures import FailureWatch
from .ops import Op, Started, compiled_op, tensors_in
from .probes import PROBES
from .probes.closed import settle_closed_parts
from .probes.probe import Context, Probes
from .scopes.code import local_variables
from .scopes.inventory import Inventory
from .scopes.literals import Literals
from .scopes.models import Models
from .scopes.ownership import assign_modules
from .scopes.stack import CallStack, StackFrame
from .settings import Settings
from .tensors import describe, is_parameter, shape_of, short_name

_FEW_TENSORS = 16
_MAX_VARIABLES = 2000


class ClosedCall(NamedTuple):
    """A call of compiled code that has not yet returned."""

    started: Started
    module: nn.Module | None
    args: tuple[Any, ...]
    caller: FrameType


class Recorder:
    """Turns events into nodes. Its methods must be called with torch functions unobserved."""

    def __init__(self, model: nn.Module, settings: Settings, frame: FrameType) -> None:
        recording = self.recording = Recording()
        stack = self.stack = CallStack(recording, settings.ignored, not settings.is_real_step)
        members = dict(model.named_children()) if isinstance(model, Models) else {"": model}
        self._models = {
            id(wrappers.unwrapped(each)): (name,) if name else () for name, each in members.items()
        }
        self._settings = settings
        self._inventory = Inventory(model, settings.companions)
        context = Context(
            recording,
            settings,
            model,
            self._edge_of,
            self._is_weight,
            self._inventory.slots,
            self._inventory.slot_nodes,
            [],
        )
        self.probes = Probes(context, (*PROBES, *settings.extra_probes))
        autograd = AutogradWatch(self.probes)
        self._producers = Producers(recording, autograd, self._inventory, self.probes)
        self._origins = Origins(self._producers, autograd, self._inventory, lambda: stack.top)
        self._literals = Literals(self._inventory.attributes_of)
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
        tensors, written = op.reads(args, kwargs), op.writes(args, kwargs)
        if place.in_machinery and not any(map(self._is_activation, tensors)):
            return None
        gradients = self._origins.gradients
        if not gradients.is_empty and gradients.concern(tensors, written):
            return Started(op, place, [], [], [], is_on_gradients=True)
        read = self._origins.read
        edges = [read(tensor, place) for tensor in tensors]
        if op.is_autograd_grad:
            count = len(tensors_in(args[:1]))
            # A gradient for other tensors, as for inputs or copies, says nothing of the weights.
            if any(self.recording.nodes[index].op == "parameter" for index, _ in edges[count:]):
                self._graded += edges[:count]
        started = Started(op, place, tensors, edges, written)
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
        op, place, tensors, edges, written, is_on_gradients = started
        producers = self._producers
        if op.is_backward:
            return self.probes.after_backward()
        if is_on_gradients:
            return self._origins.gradients.add(tensors_in([result]))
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
        edges = edges + exits + self._other_sources(op, args, kwargs, outputs, place)
        node = producers.add_op(op.name, edges, place, variant)
        node.inferred = bool(exits)
        place.owner.is_whole |= op.name in FUSED_OPS
        node.role = Role.PLAIN if op.role is Role.UNINITIALISED and tensors else op.role
        node.arguments = self._arguments(started, args, kwargs)
        # Below autograd, where unseen ops are caught, versions are not yet final.
        producers.bind_outputs(
            outputs,
            () if op.keeps_memory else written,
            versioned=not variant,
            is_ready=not op.is_collective,
        )
        self.probes.on_op(node, started, args, kwargs, outputs)
        return None

    def op_raised(
        self, started: Started, args: Sequence[Any], kwargs: Mapping[str, Any], error: Exception
    ) -> None:
        self._failures.note(started, self._arguments(started, args, kwargs), error)

    def gradient_taken(self, owner: Tensor, gradient: Tensor | None) -> None:
        if gradient is not None and is_parameter(owner):
            self._origins.gradients.add([gradient])

    def forget(self, tensor: Tensor) -> None:
        """Drop every weak reference to a tensor. Its next reader finds its origin anew."""
        for holder in (self._producers, self._inventory, self._origins.gradients):
            holder.forget(tensor)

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
        module = wrappers.unwrapped(module)
        is_model = id(module) in self._models
        self._origins.model_was_called |= is_model
        # The rest of a long list is settled where it is read, if it ever is.
        tensors = tensors_in([*args, *kwargs.values()] if kwargs else args, longest=_FEW_TENSORS)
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
        outer, module = module, wrappers.unwrapped(module)
        if place.is_watched and owner.module is module:
            is_empty = owner.first_node == len(self.recording.nodes)
            outputs = find_tensors(output)
            tensors = [tensor for _, tensor in outputs]
            is_closed = private.is_scripted(module)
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
        is_done = not private.has_hooks_after_forward(outer)  # hooks run ops too
        if is_done and owner.entered_by is outer and owner.caller is not None:
            self.stack.unwind(owner.caller.depth + 1)

    def finish(self, error: BaseException | None) -> Recording:
        recording = self.recording
        if isinstance(error, Exception) and recording.cut_short_at is None:
            recording.failure = self._failures.conclude(error, self.stack)
        is_complete = error is None and recording.cut_short_at is None
        if is_complete and self._settings.outputs is not None:
            self._results = []
            self._note_results(self._settings.outputs(), self.stack.top)
        elif is_complete and not (
            self._results or recording.losses or self._origins.batch_is_named
        ):
            self._note_results(self._unread_variables(), self.stack.top)
        self.stack.unwind(0)
        recording.losses = recording.losses or (self._graded if self._settings.is_real_step else [])
        if recording.losses:
            self._add_output(("loss",), recording.losses)
        else:
            for _, path, edge in self._results:
                self._add_output(path or ("result",), [edge])
        named = self._inventory.named_modules()
        modules = {name: each.layers[-1] for name, each in named.items()}
        self._inventory.label(recording, named)
        for name, module in modules.items():
            recording.modules[name].output_shape = self._output_shapes.get(id(module))
        companions = self._inventory.companions.values()
        assign_modules(recording, self.stack.module_calls, modules, companions)
        inputs = (node.device for node in recording.nodes if node.kind is Kind.INPUT)
        recording.home_device = self._inventory.home_device or next(inputs, "")
        self.probes.conclude(modules)
        settle_closed_parts(recording)
        return recording.sealed()

    def close(self) -> None:
        """Let go of the model at once: the parts form cycles, which await the collector."""
        self.stack.unwind(0)
        vars(self.probes).clear()
        vars(self).clear()

    def _unread_variables(self) -> list[tuple[Path, Tensor]]:
        """Return what the block computed and kept, if it never called the model as a whole."""
        nodes = self.recording.nodes
        read = {source for node in nodes for source, _ in node.inputs}
        found = find_tensors(local_variables(self.stack.top.frame), _MAX_VARIABLES)
        edges = ((path, tensor, self._edge_of(tensor)) for path, tensor in found)
        made = [(p, t, e[0]) for p, t, e in edges if e and nodes[e[0]].kind is Kind.OP]
        kept = {path[0] for path, _, index in made if index not in read}
        return [(path, tensor) for path, tensor, _ in made if path[0] in kept]

    def _arguments(self, started: Started, args: Sequence[Any], kwargs: Mapping[str, Any]) -> str:
        may_show = functools.partial(self._literals.include, place=started.place)
        return describe_arguments(started.op, args, kwargs, may_show)

    def _is_activation(self, tensor: Tensor) -> bool:
        """Sharding's work on weights is not drawn. Its casts and collectives of the batch are."""
        producers = self._producers
        inner = private.inner_tensor(tensor)
        is_known = producers.entry(tensor) or producers.memory(inner)
        return bool(is_known) and not (is_parameter(tensor) or producers.is_weight(inner))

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
        self,
        op: Op,
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        outputs: Sequence[Tensor],
        place: StackFrame,
    ) -> list[Edge]:
        """Return what an op read besides its tensors: a float, a closure, packed weights."""
        edges: list[Edge] = []
        if self._items:
            given = map(id, (*args, *kwargs.values()))
            edges += [(self._items[key][1], 0) for key in given if key in self._items]
        if op.is_compiled or (kwargs and any(map(callable, kwargs.values()))):
            for grad_fn in dict.fromkeys(filter(None, map(private.grad_fn_of, outputs))):
                edges += self._origins.differentiated_from(grad_fn, place)
        if self._inventory.slots:
            edges += map(self._origins.slot_edge, self._packed_weights(args, place))
        return edges

    def _packed_weights(self, args: Sequence[Any], place: StackFrame) -> list[Slot]:
        slots = self._inventory.packed_slots(place.owner.module)
        flat = (item for each in args for item in (each if type(each) is list else [each]))
        return slots if slots and any(isinstance(each, torch.ScriptObject) for each in flat) else []

    def before_compiled(self, frame: FrameType) -> ClosedCall | None:
        """Begin the one node of a compiled call. `frame` is that of dynamo's wrapper."""
        variables, caller = local_variables(frame), frame.f_back
        if caller is None or not (place := self.stack.locate(caller)).is_watched:
            return None
        args, kwargs = variables["args"], variables["kwargs"]
        # Only torch's own frames lie between a compiled module's call and its code.
        module = place.owner.module if place.owner.is_starting else None
        if module is not None:
            place.owner.is_whole = True
            if compiled.is_call_in_place(caller):
                self.before_module(module, args, caller)
            op = compiled_op(type(module), wrappers.class_name(type(module)), is_torchs=False)
        else:
            op = compiled_op(*compiled.describe(frame, variables["fn"]))
        tensors = [tensor for _, tensor in find_tensors((args, kwargs))]
        started = self.before_op(op, tensors, {}, caller)
        return None if started is None else ClosedCall(started, module, args, caller)

    def after_compiled(self, call: ClosedCall, result: Any) -> None:
        started, module, args, caller = call
        self.stack.locate(caller)
        outputs = [tensor for _, tensor in find_tensors(result)]
        # A compiled backward pass lists the weights that were read. Otherwise any may have been.
        is_listed = any(compiled.is_ahead_of_time(private.grad_fn_of(each)) for each in outputs)
        held = [*module.parameters(), *module.buffers()] if module is not None else []
        for tensor in held:
            if not ((is_listed and tensor.requires_grad) or shards.is_flat(tensor)):
                started.edges.append(self._origins.read(tensor, started.place))
        count = self.op_count
        self.after_op(started, () if started.op.is_custom else args, {}, outputs)
        node = self.recording.nodes[-1]
        if is_listed and node.block is None and self.op_count > count:
            node.block = Block(node.op, node.source, node.location, True, differentiable=True)
        if module is not None and compiled.is_call_in_place(caller):
            self.after_module(module, args, result, caller)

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
        op, place, tensors, edges, *_ = started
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
