"""Writes the ops and module calls of one step onto a tape."""

from __future__ import annotations

from types import FrameType
from typing import Any, Mapping, Sequence

import torch
from torch import Tensor, nn

from .._graph import Edge, Kind, Shape
from .._tape import Role, Tape, TapeNode
from . import flops
from .arguments import describe_arguments
from .autograd import AutogradWatch
from .binding import BoundCall
from .containers import Path, find_tensors
from .failures import FailureWatch
from .frames import CallStack, Place, is_opaque, local_variables
from .fused import FUSED_OPS
from .inventory import Inventory
from .ledger import Ledger
from .ops import Op, Started, tensors_in
from .provenance import Provenance
from .settings import Settings
from .tensors import describe, shape_of, short_name


class Recorder:
    """Its methods must be called with torch functions unobserved."""

    def __init__(self, model: nn.Module, settings: Settings, frame: FrameType) -> None:
        self.tape = Tape(looked_for_nans=settings.finds_nans)
        self.autograd = AutogradWatch(self.tape, settings.trains, settings.finds_nans)
        self.stack = CallStack(self.tape, settings.ignored, opens_compiled=not settings.trains)
        self._model = model
        self._settings = settings
        self._inventory = Inventory(model, settings.companions)
        self._ledger = Ledger(self.tape, self.autograd, self._inventory, settings.finds_nans)
        self._provenance = Provenance(self._ledger, self.autograd, self._inventory)
        self._failures = FailureWatch(self._ledger, self.autograd)
        self._output_shapes: dict[int, Shape] = {}
        self._items: dict[int, tuple[float, int]] = {}  # each float from item(), and its node
        self._handed: dict[int, set[int]] = {}
        self._results: list[tuple[int, Path, Edge]] = []  # with the tape's length then
        self._graded: list[Edge] = []  # differentiated by autograd.grad
        self.stack.start(frame)
        if settings.inputs is not None:
            self._provenance.add_inputs(settings.inputs(), self.stack.locate(frame))
            self._provenance.batch_is_named = True

    @property
    def op_count(self) -> int:
        return self._ledger.op_count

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
        read = self._provenance.read
        edges = [read(tensor, place) for tensor in tensors]
        if op.is_autograd_grad:
            self._graded += edges[: len(tensors_in(args[:1]))]
        return Started(op, place, tensors, edges, op.writes(args, kwargs))

    def before_backward(self, losses: Any, frame: FrameType) -> None:
        place = self.stack.locate(frame)
        if self._settings.trains and place.is_watched:
            self.tape.losses += [
                self._provenance.settle(t, place).edge for t in tensors_in([losses])
            ]

    def after_op(
        self,
        started: Started,
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        result: Any,
        nanoseconds: int,
        variant: int = 0,
    ) -> None:
        """Add the op's node. `variant` tells apart ops that one Python call ran unseen."""
        op, place, tensors, edges, written = started
        ledger = self._ledger
        if op.role is Role.EXIT:
            return self._add_exit(started, result)
        outputs = [result] if isinstance(result, Tensor) else tensors_in([result])
        if op.is_custom:  # its name says nothing of what it writes
            written = [*written, *(t for t in tensors if ledger.has_changed(t))]
        if op.is_one_by_one and len(outputs) == len(tensors):
            for slot, (tensor, edge, output) in enumerate(zip(tensors, edges, outputs)):
                if output is not tensor:
                    ledger.add_op(op.name, [edge], place, slot)
                    ledger.bind_outputs([output])
            return None
        if written:
            outputs += [t for t in written if not any(t is each for each in outputs)]
        if not written or len(outputs) > len(written):
            # An input that is handed back unchanged is still its producer's.
            outputs = [t for t in outputs if not ledger.entry(t) or any(t is w for w in written)]
        if not outputs:
            return self._provenance.unread(tensors, edges)
        inferred = op.is_from_values and not tensors and _are_computed_values(args, place)
        exits = self._provenance.exits(outputs[0], place) if inferred else []
        edges = edges + exits + self._other_sources(args, kwargs, outputs[0], place)
        node = ledger.add_op(op.name, edges, place, variant)
        node.inferred = bool(exits)
        place.owner.is_whole |= op.name in FUSED_OPS
        node.role = Role.PLAIN if op.role is Role.UNINITIALISED and tensors else op.role
        node.nanoseconds = nanoseconds
        node.arguments = describe_arguments(op, args, kwargs)
        node.flops, node.uncounted = flops.count(op, args, kwargs, outputs[0])
        # Below autograd, where unseen ops are caught, versions are not yet final.
        ledger.bind_outputs(outputs, () if op.keeps_memory else written, versioned=not variant)
        return None

    def op_raised(
        self, started: Started, args: Sequence[Any], kwargs: Mapping[str, Any], error: Exception
    ) -> None:
        self._failures.note(started, args, kwargs, error)

    def alias(self, tensor: Tensor, copy: Tensor) -> None:
        """Treat `copy`, which torch made of `tensor` for its own use, as the same tensor."""
        entry = self._ledger.entry(tensor)
        if entry is not None and copy is not tensor:
            self._ledger.bind(copy, entry.edge, versioned=False).writes_known = entry.writes_known

    def before_module(self, module: nn.Module, args: tuple[Any, ...], frame: FrameType) -> None:
        """Account for new tensors among the arguments in the caller, where they were made."""
        kwargs = local_variables(frame).get("kwargs") or {}
        is_model = module is self._model
        tensors = tensors_in([*args, *kwargs.values()] if kwargs else args)
        if self._settings.trains and any(map(_is_layer_list, module._modules.values())):
            entries = [self._ledger.entry(tensor) for _, tensor in find_tensors((args, kwargs))]
            handed = self._handed.setdefault(id(module), set())
            handed.update(entry.edge[0] for entry in entries if entry is not None)
        if not is_model and all(map(self._provenance.is_settled, tensors)):
            return
        place = self.stack.locate(frame)
        caller = place.owner.caller
        if not place.is_watched or caller is None or place.call.children:
            return
        position = len(caller.call.children) - 1
        if is_model:
            inputs = BoundCall(module, args, kwargs).named_inputs()
            self._provenance.add_inputs(inputs, caller)
        for tensor in tensors:
            self._provenance.settle(tensor, caller)
        # The module's own ops must follow those that were just put in its caller.
        caller.call.children.append(caller.call.children.pop(position))
        place.owner.first_node = len(self.tape.nodes)

    def after_module(
        self, module: nn.Module, args: tuple[Any, ...], output: Any, frame: FrameType
    ) -> None:
        place = self.stack.locate(frame)
        owner = place.owner
        if place.is_watched and owner.module is module:
            is_empty = owner.first_node == len(self.tape.nodes)
            outputs = find_tensors(output)
            tensors = [tensor for _, tensor in outputs]
            is_closed = is_opaque(module)
            owner.is_whole |= is_closed
            if is_closed and not all(map(self._ledger.entry, tensors)):
                kwargs = local_variables(frame).get("kwargs") or {}
                self._add_whole(module, (args, kwargs), tensors, place)
            elif is_empty:
                self._add_identity(tensors, place)
            for tensor in tensors:
                self._provenance.settle(tensor, place)
            if tensors:
                owner.exits = []  # otherwise they may be what it returns
                self._output_shapes.setdefault(id(module), shape_of(tensors[0]))
            if module is self._model:
                self._note_results(outputs, place)
        is_done = not (module._forward_hooks or module._backward_hooks)  # hooks run ops too
        if is_done and owner.module is module and owner.caller is not None:
            self.stack.unwind(owner.caller.depth + 1)

    def finish(self, error: BaseException | None) -> Tape:
        tape = self.tape
        if isinstance(error, Exception) and tape.cut_short_at is None:
            tape.failure = self._failures.conclude(error, self.stack)
        self.stack.unwind(0)
        self.autograd.probes.settle()
        tape.losses = tape.losses or (self._graded if self._settings.trains else [])
        if tape.losses:
            self._add_output(("loss",), tape.losses)
        else:
            for _, path, edge in self._results:
                self._add_output(path or ("result",), [edge])
        self._inventory.label(tape, self.stack.module_calls, self._output_shapes, self._handed)
        inputs = (node.device for node in tape.nodes if node.kind is Kind.INPUT)
        tape.home_device = self._inventory.home_device or next(inputs, "")
        return tape

    def _note_results(self, outputs: Sequence[tuple[Path, Tensor]], place: Place) -> None:
        while self._results and self._results[-1][0] > place.owner.first_node:
            self._results.pop()  # the model called itself
        for path, tensor in outputs:
            edge = self._provenance.read(tensor, place)
            self._results.append((len(self.tape.nodes), path, edge))

    def _other_sources(
        self, args: Sequence[Any], kwargs: Mapping[str, Any], output: Tensor, place: Place
    ) -> list[Edge]:
        """Return what an op read by way of a Python float, or of a function that it was given."""
        edges: list[Edge] = []
        if self._items:
            given = map(id, (*args, *kwargs.values()))
            edges += [(self._items[key][1], 0) for key in given if key in self._items]
        if kwargs and any(map(callable, kwargs.values())) and output.grad_fn is not None:
            edges += self._provenance.differentiated_from(output.grad_fn, place)
        return edges

    def _add_whole(
        self, module: nn.Module, arguments: object, outputs: Sequence[Tensor], place: Place
    ) -> None:
        """Draw a module that cannot be opened as one node, which may read all that it has."""
        tensors = [tensor for _, tensor in find_tensors(arguments)]
        tensors += [*module.parameters(), *module.buffers()]
        edges = [self._provenance.read(tensor, place) for tensor in tensors]
        name = getattr(module, "original_name", None) or type(module).__name__
        node = self._ledger.add_op(name, edges, place)
        node.role, node.uncounted = Role.OPAQUE, True
        self._ledger.bind_outputs([each for each in outputs if not self._ledger.entry(each)])

    def _add_exit(self, started: Started, result: object) -> None:
        op, place, tensors, edges, _ = started
        node = self._ledger.add_op(op.name, edges, place)
        node.role, node.device = Role.EXIT, short_name(tensors[0].device)
        if type(result) is float:
            self._items[id(result)] = (result, len(self.tape.nodes) - 1)
        # A single integer is a size or an index far more often than it is data.
        if tensors[0].dim() or tensors[0].is_floating_point() or op.name in ("numpy", "tolist"):
            place.owner.exits.append(len(self.tape.nodes) - 1)

    def _add_identity(self, tensors: Sequence[Tensor], place: Place) -> None:
        """Draw a module that did nothing, between its input and that tensor's next reader."""
        known = [tensor for tensor in tensors if self._ledger.entry(tensor)]
        for slot, tensor in enumerate(known):
            edge = self._provenance.read(tensor, place)
            node = self._ledger.add_op("identity", [edge], place, slot)
            describe(node, [tensor])
            source = self.tape.nodes[edge[0]]
            node.tracked, node.value_level = source.tracked, source.value_level
            node.role = Role.IDENTITY
            entry = self._ledger.entry(tensor)
            if entry is not None:
                entry.detour = (len(self.tape.nodes) - 1, 0)
        if not tensors:
            self._ledger.add_op("no tensors", [], place)

    def _add_output(self, path: Path, edges: list[Edge]) -> None:
        index, slot = edges[0]
        source = self.tape.nodes[index]
        node = TapeNode("output", Kind.OUTPUT, path[-1], list(dict.fromkeys(edges)), path=path)
        node.shapes, node.dtypes = source.shapes[slot : slot + 1], source.dtypes[slot : slot + 1]
        node.device = source.device
        self.tape.nodes.append(node)


def _is_layer_list(module: object) -> bool:
    return isinstance(module, nn.ModuleList)


def _are_computed_values(args: Sequence[Any], place: Place) -> bool:
    """Tell `torch.tensor(values)` from `torch.tensor(0.5)` and from `x.new(2, 3)`."""
    data = [each for each in args if not isinstance(each, Tensor)]
    if args and (not data or (len(data) < len(args) and type(data[0]) in (int, torch.Size))):
        return False
    values = data[0] if data and isinstance(data[0], (list, tuple)) else data[:1]
    literals = (place.own_code() or place).code.literals()
    return not data or not all(id(value) in literals for value in values)
