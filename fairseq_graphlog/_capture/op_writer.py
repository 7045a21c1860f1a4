"""Gives each op of a step its node and its edges."""

from __future__ import annotations

import functools
import itertools
from types import FrameType
from typing import Any, Mapping, NamedTuple, Sequence

import torch
from torch import Tensor

from .._data.graph import Arguments, Edge
from .._data.observations import BackwardPass
from .._data.recording import Recording, Role
from .arguments import describe_arguments, may_show
from .compat import private
from .compat.hooks import FUSED_OPS
from .compat.shards import ManagedWeight
from .dataflow.origins import Origins
from .dataflow.producers import Producers
from .failures import FailureWatch
from .ops import Op, PendingOp, exact_names, tensors_in
from .probe import Probes
from .scopes.code import local_variables
from .scopes.inventory import Inventory
from .scopes.stack import CallStack, StackFrame
from .settings import Settings
from .tensors import is_parameter, short_name

# What `zero_grad` and its like do to a gradient.
_CLEARING = exact_names("data detach detach_ requires_grad_ zero_ _foreach_zero_ fill_")


class Parts(NamedTuple):
    """One recording in progress."""

    recording: Recording
    settings: Settings
    stack: CallStack
    inventory: Inventory
    producers: Producers
    origins: Origins
    probes: Probes


class Writer:
    """Something that adds to the recording."""

    def __init__(self, parts: Parts) -> None:
        self._recording, self._settings, self._stack = parts.recording, parts.settings, parts.stack
        self._inventory, self._producers = parts.inventory, parts.producers
        self._tensors = parts.producers.tensors
        self._origins, self._probes = parts.origins, parts.probes


class OpWriter(Writer):
    """Is called before and after each op, with torch functions disabled."""

    def __init__(self, parts: Parts, failures: FailureWatch) -> None:
        super().__init__(parts)
        self._failures = failures
        self.differentiated: list[Edge] = []  # by `autograd.grad`, with respect to a weight
        self._items: dict[int, tuple[float, int]] = {}  # each float from item(), and its node

    def before_op(
        self, op: Op, args: Sequence[Any], kwargs: Mapping[str, Any], frame: FrameType
    ) -> PendingOp | None:
        """Find an op's inputs before it can change them. Return None if it is not to be drawn."""
        place = self._stack.locate(frame)
        if op.is_backward:
            while place.code.is_library and place.parent is not None:
                place = place.parent  # torch.autograd.backward's own frame is unwatched
            self.before_backward(args[0], place.frame)
            return PendingOp(op, args, kwargs, place, [], [], []) if place.is_watched else None
        gradients = self._origins.gradients
        may_read_gradients = not gradients.is_empty and op.name not in _CLEARING
        if may_read_gradients and any(each in gradients for each in op.reads(args, kwargs)):
            self._probes.on_gradient_read()
        if not place.is_watched:
            return None
        if place.block is None:
            self._stack.grad_enabled = torch.is_grad_enabled()
        tensors = op.reads(args, kwargs)
        written = op.writes(args, kwargs) if kwargs or not op.is_pure else []
        if place.in_wrapper_code and not any(map(self._is_activation, tensors)):
            return None
        if place.in_wrapper_code and op.name == "view_as" and place.block is None:
            return None  # autograd's own, for a Function that hands its input back
        if not gradients.is_empty and gradients.are_operands(tensors, written):
            return PendingOp(op, args, kwargs, place, [], [], [], is_on_gradients=True)
        edges = list(map(self._origins.read, tensors, itertools.repeat(place)))
        if op.is_autograd_grad:
            count = len(tensors_in(args[:1]))
            inputs = (self._recording.nodes[index] for index, _ in edges[count:])
            if self._settings.is_training and any(each.op == "parameter" for each in inputs):
                self.differentiated += edges[:count]
            self._probes.before_backward(False)
        pending = PendingOp(op, args, kwargs, place, tensors, edges, written)
        self._probes.before_op(pending)
        return pending

    def before_backward(self, losses: Any, frame: FrameType) -> None:
        """Note the tensors from which a backward pass starts."""
        place = self._stack.locate(frame)
        if self._settings.is_training and place.is_watched:
            edges = [self._origins.refresh(each, place).edge for each in tensors_in([losses])]
            self._recording.losses += edges
            passes = self._recording.observations.backward_passes
            for edge in edges:
                if (site := place.site()) not in passes:
                    passes[site] = self._describe_pass(edge, place)
                passes[site].losses.append(edge)
            self._probes.before_backward(True)

    def after_op(self, pending: PendingOp, result: Any, variant: int = 0) -> None:
        """Add the op's node. `variant` tells apart ops that one Python call ran unseen."""
        self._probes.after_op()
        op, args, kwargs, place, tensors, edges, written, is_on_gradients = pending
        producers = self._producers
        if op.is_backward:
            return self._probes.after_backward()
        if is_on_gradients:
            return self._origins.gradients.add(tensors_in([result]))
        if op.role is Role.EXIT:
            return self._add_exit(pending, result)
        if place.in_wrapper_code and op.name == "detach" and place.block is not None:
            self._origins.unread(tensors, edges)  # the Function only hooks into the backward pass
            return self.alias(tensors[0], result)
        outputs = [result] if isinstance(result, Tensor) else tensors_in([result])
        if op.is_custom:  # its name says nothing of what it writes
            written = [*written, *(t for t in tensors if self._tensors.has_changed(t))]
        if op.is_one_by_one and len(outputs) == len(tensors):
            for number, (tensor, edge, output) in enumerate(zip(tensors, edges, outputs)):
                if output is not tensor:
                    producers.add_op(op.name, [edge], place, number)
                    producers.bind_outputs([output])
            return None
        if written:
            outputs += [t for t in written if not any(t is each for each in outputs)]
        if len(outputs) > len(written) and any(map(self._tensors.get, outputs)):
            # An input that is handed back unchanged is still its producer's.
            outputs = [
                t for t in outputs if not self._tensors.get(t) or any(t is w for w in written)
            ]
        if not outputs:
            return self._origins.unread(tensors, edges)
        exits = []
        if op.is_from_values and not tensors and _are_computed_values(args, place):
            exits = self._origins.round_trip_sources(outputs[0], place)
        if exits or kwargs or self._items or op.reads_closure or self._inventory.managed:
            edges = edges + exits + self._other_sources(pending, outputs)
        node = producers.add_op(op.name, edges, place, variant)
        if len(node.inputs) < len(edges):
            positions = {edge: position for position, edge in enumerate(node.inputs)}
            node.operands = tuple(positions[edge] for edge in edges)
        node.inferred = bool(exits)
        node.may_unpack = self._settings.is_training and not op.is_compiled and private.may_unpack()
        if op.name in FUSED_OPS:
            place.owner.runs_children_unseen = True
        if not (tensors and op.role is Role.UNINITIALISED):
            node.role = op.role
        node.arguments = self._arguments(pending)
        # Below autograd, where unseen ops are caught, versions are not yet final.
        producers.bind_outputs(
            outputs,
            () if op.keeps_memory else written,
            versioned=not variant,
            is_ready=not op.is_collective,
        )
        self._probes.on_op(node, pending, outputs)
        return None

    def op_raised(self, pending: PendingOp, error: Exception) -> None:
        self._failures.note(pending, self._arguments(pending), error)

    def gradient_taken(self, owner: Tensor, gradient: Tensor | None) -> None:
        """Note that the code has read `owner.grad`."""
        if gradient is not None and is_parameter(owner):
            self._origins.gradients.add([gradient])
        elif gradient is not None:
            self._probes.on_gradient_read()

    def alias(self, tensor: Tensor, copy: Tensor) -> None:
        """Treat `copy`, which torch made of `tensor` for its own use, as the same tensor."""
        entry = self._tensors.get(tensor)
        if entry is not None and copy is not tensor:
            twin = self._tensors.bind(copy, entry.edge, versioned=False)
            twin.writes_known = entry.writes_known

    def _describe_pass(self, loss: Edge, place: StackFrame) -> BackwardPass:
        """Find the user's own line and variable, also if a library scales the loss for them."""
        own = place
        while place.loop_line is None and own.parent is not None and not own.code.is_own:
            own = own.parent
        own = own.user_frame() or own
        variables = local_variables(own.frame).items()
        names = {self._tensors.edge_of(x): name for name, x in variables if type(x) is Tensor}
        node = self._recording.nodes[loss[0]]
        unscaled = node.inputs[0] if node.op in ("mul", "div") and node.inputs else loss
        return BackwardPass(names.get(loss) or names.get(unscaled, "loss"), own.source()[1], [])

    def _arguments(self, pending: PendingOp) -> Arguments:
        is_shown = functools.partial(may_show, self._inventory, pending.place)
        return describe_arguments(pending.op, pending.args, pending.kwargs, is_shown)

    def _is_activation(self, tensor: Tensor) -> bool:
        """Tell whether a tensor comes from the batch. A wrapper's work is drawn only on these."""
        inner = private.inner_tensor(tensor)
        is_known = self._tensors.get(tensor) or self._tensors.storage_of(inner)
        return bool(is_known) and not (is_parameter(tensor) or self._tensors.is_weight(inner))

    def _other_sources(self, pending: PendingOp, outputs: Sequence[Tensor]) -> list[Edge]:
        """Return what an op read besides its tensors: a float, a closure, packed weights."""
        op, args, kwargs, place = pending[:4]
        edges: list[Edge] = []
        if self._items:
            given = map(id, (*args, *kwargs.values()))
            edges += [(self._items[key][1], 0) for key in given if key in self._items]
        if op.reads_closure or (kwargs and any(map(callable, kwargs.values()))):
            for grad_fn in dict.fromkeys(filter(None, map(private.grad_fn_of, outputs))):
                edges += self._origins.autograd_inputs(grad_fn, place)
        if self._inventory.managed:
            edges += map(self._inventory.managed_edge, self._packed_weights(args, place))
        return edges

    def _packed_weights(self, args: Sequence[Any], place: StackFrame) -> list[ManagedWeight]:
        packed = self._inventory.packed_weights(place.owner.module)
        flat = (item for each in args for item in (each if type(each) is list else [each]))
        return (
            packed if packed and any(isinstance(each, torch.ScriptObject) for each in flat) else []
        )

    def _add_exit(self, pending: PendingOp, result: object) -> None:
        """Add the node of an op that hands values to Python or numpy, such as `item`."""
        op, _, _, place, tensors, edges, *_ = pending
        node = self._producers.add_op(op.name, edges, place)
        node.role, node.device = Role.EXIT, short_name(tensors[0].device)
        if type(result) is float:
            self._items[id(result)] = (result, len(self._recording.nodes) - 1)
        # A single integer is a size or an index far more often than it is data.
        if tensors[0].dim() or tensors[0].is_floating_point() or op.name in ("numpy", "tolist"):
            place.owner.add_exits({len(self._recording.nodes) - 1: place.site()})


def _are_computed_values(args: Sequence[Any], place: StackFrame) -> bool:
    """Tell `torch.tensor(values)` from `torch.tensor(0.5)` and from `x.new(2, 3)`."""
    data = [each for each in args if not isinstance(each, Tensor)]
    if args and (not data or (len(data) < len(args) and type(data[0]) in (int, torch.Size))):
        return False
    values = data[0] if data and isinstance(data[0], (list, tuple)) else data[:1]
    literals = (place.user_frame() or place).code.literal_ids()
    return not data or not all(id(value) in literals for value in values)
