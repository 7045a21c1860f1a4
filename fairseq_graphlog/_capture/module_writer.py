"""Accounts for what goes into and comes out of each module, each compiled call, and the step."""

from __future__ import annotations

from types import FrameType
from typing import Any, NamedTuple, Sequence

from torch import Tensor, nn

from .._data.graph import Edge, Kind, Shape
from .._data.recording import Block, Call, Role, output_node
from .._data.walk import readers_of
from .binding import BoundCall
from .compat import compiled, private, wrappers
from .compat.bytecode import ResultUse, use_of_result
from .containers import Path, find_tensors, main_output
from .op_writer import OpWriter, Parts, Writer
from .ops import PendingOp, compiled_op, tensors_in
from .scopes.code import block_variables, local_variable, local_variables
from .scopes.inventory import Models
from .scopes.stack import ModuleCall, StackFrame
from .tensors import describe, shape_of, shared_shape

_FEW_TENSORS = 16  # of a list among a module's arguments, which are looked at before it runs
_MOST_RESULTS = 64  # of one module, that are named
_MAX_VARIABLES = 2000  # items of a block's variables that are searched for its results


class CompiledCall(NamedTuple):
    """A call of compiled code that has not yet returned."""

    pending: PendingOp
    module: nn.Module | None  # the one that was compiled, or whose method was
    args: tuple[Any, ...]
    caller: FrameType


class ModuleWriter(Writer):
    """Is called before and after each module and compiled call, with torch functions disabled."""

    def __init__(self, parts: Parts, model: nn.Module, ops: OpWriter, results: Results) -> None:
        super().__init__(parts)
        self.output_shapes: dict[int, Shape] = {}  # by the module's id
        self.outputs: dict[int, dict[str, Edge]] = {}
        self.returned: dict[int, Call] = {}  # by the last call that had it among several results
        self._variables: dict[Edge, str] = {}  # what the modules that returned these called them
        self._ops = ops
        self._results = results
        members = dict(model.named_children()) if isinstance(model, Models) else {"": model}
        self._models = {
            id(wrappers.unwrapped(each)): (name,) if name else () for name, each in members.items()
        }

    def before_module(self, module: nn.Module, args: tuple[Any, ...], frame: FrameType) -> None:
        """Account for new tensors among the arguments in the caller, where they were made."""
        kwargs = local_variable(frame, "kwargs") or {}
        module = wrappers.unwrapped(module)
        is_model = id(module) in self._models
        self._origins.model_was_called |= is_model
        # The rest of a long list is looked at where it is read, if it ever is.
        tensors = tensors_in([*args, *kwargs.values()] if kwargs else args, longest=_FEW_TENSORS)
        if is_model or not all(map(self._origins.is_current, tensors)):
            self._add_arguments_to_caller(BoundCall(module, args, kwargs), tensors, frame)
        self._probes.on_module_call(module, args, kwargs)

    def after_module(
        self, module: nn.Module, args: tuple[Any, ...], output: Any, frame: FrameType
    ) -> None:
        """Account for a module's results, and give it a node if it ran no op that was seen."""
        latest, place = self._stack.latest, self._stack.locate(frame)
        owner = place.owner
        outer, module = module, module if owner.module is module else wrappers.unwrapped(module)
        if place.is_watched and owner.module is module:
            is_bare = isinstance(output, Tensor)  # as most results are
            outputs = [((), output)] if is_bare else find_tensors(output)
            tensors = [output] if is_bare else [tensor for _, tensor in outputs]
            is_scripted = private.is_scripted(type(module))
            owner.runs_children_unseen |= is_scripted
            if is_scripted and not all(map(self._tensors.get, tensors)):
                kwargs = local_variable(frame, "kwargs") or {}
                self._add_opaque(module, (args, kwargs), tensors, place)
            elif owner.first_node == len(self._recording.nodes):
                self._add_identity(tensors, place)
            for tensor in tensors:
                self._origins.refresh(tensor, place)
            if tensors:
                owner.exits = None  # otherwise they may be what it returns
            if len(tensors) > 1:
                edges = filter(None, map(self._tensors.edge_of, tensors))
                self.returned.update((index, owner.call) for index, _ in edges)
            if tensors and (key := id(module)) not in self.output_shapes:
                main = output if is_bare else main_output(output, tensors)
                self.output_shapes[key] = shared_shape(shape_of(main))
                self._probes.on_module_result(module, main)
                if main is not output:
                    self.outputs[key] = self._named(outputs, latest, owner)
            if (prefix := self._models.get(id(module))) is not None:
                self._results.returned([((*prefix, *path), each) for path, each in outputs], place)
        is_done = not private.has_hooks_after_forward(outer)  # hooks run ops too
        if is_done and owner.entered_by is outer and owner.caller is not None:
            self._stack.unwind(owner.caller.depth + 1)

    def before_compiled(self, frame: FrameType) -> CompiledCall | None:
        """Begin the one node of a compiled call. `frame` is that of dynamo's wrapper."""
        variables, caller = local_variables(frame), frame.f_back
        if caller is None or not (place := self._stack.locate(caller)).is_watched:
            return None
        args, kwargs = variables["args"], variables["kwargs"]
        # Only torch's own frames lie between a compiled module's call and its code.
        module = place.owner.module if place.owner.is_starting else None
        if module is not None:
            place.owner.runs_children_unseen = True
            if compiled.is_call_in_place(caller):
                self.before_module(module, args, caller)
            op = compiled_op(type(module), wrappers.class_name(type(module)), is_torchs=False)
        else:
            op = compiled_op(*compiled.describe(frame, variables["fn"]))
            if isinstance(receiver := getattr(variables["fn"], "__self__", None), nn.Module):
                module = receiver
                place.owner.runs_children_unseen |= place.owner.module is module
        tensors = [tensor for _, tensor in find_tensors((args, kwargs))]
        pending = self._ops.before_op(op, tensors, {}, caller)
        return None if pending is None else CompiledCall(pending, module, args, caller)

    def after_compiled(self, call: CompiledCall, result: Any) -> None:
        """Add the node of a compiled call, which reads its arguments and its module's weights."""
        pending, module, args, caller = call
        self._stack.locate(caller)
        outputs = [tensor for _, tensor in find_tensors(result)]
        sharded = [] if module is None else self._inventory.managed_under(module)
        # A compiled backward pass lists the weights that were read. Otherwise any may have been.
        is_listed = any(compiled.is_ahead_of_time(private.grad_fn_of(each)) for each in outputs)
        if sharded:  # autograd knows only the gathered copies, which are gone
            is_listed = pending.op.reads_closure = False
            pending.edges.extend(
                self._inventory.managed_edge(each, is_watched=False) for each in sharded
            )
        if module is not None:
            shards = {id(each.shard) for each in sharded}
            for tensor in (*module.parameters(), *module.buffers()):
                if not ((is_listed and tensor.requires_grad) or id(tensor) in shards):
                    pending.edges.append(self._origins.read(tensor, pending.place))
        count = self._producers.op_count
        self._ops.after_op(pending._replace(args=() if pending.op.is_custom else args), outputs)
        is_drawn = self._producers.op_count > count
        if is_listed and is_drawn and (node := self._recording.nodes[-1]).block is None:
            node.block = Block(
                node.op, node.source, node.location, grad_enabled=True, differentiable=True
            )
        if module is not None and compiled.is_call_in_place(caller):
            self.after_module(module, args, result, caller)

    def _named(
        self, outputs: Sequence[tuple[Path, Tensor]], latest: StackFrame | None, call: ModuleCall
    ) -> dict[str, Edge]:
        """Name each result by its path. An item of a tuple also gets the name of its variable."""
        variables: dict[int, str] = {}
        while latest is not None and call.caller is not None and latest.depth > call.caller.depth:
            if latest.owner is call and latest.code.is_named:
                variables.update((id(x), name) for name, x in local_variables(latest.frame).items())
            latest = latest.parent
        named = {}
        for path, tensor in outputs[:_MOST_RESULTS]:
            if (edge := self._tensors.edge_of(tensor)) is not None:
                name = "/".join(path)
                variable = variables.get(id(tensor)) or self._variables.get(edge)
                if variable and name.isdecimal():
                    self._variables[edge], name = variable, f"{name} ({variable})"
                named[name] = edge
        return named

    def _add_arguments_to_caller(
        self, call: BoundCall, tensors: list[Tensor], frame: FrameType
    ) -> None:
        place = self._stack.locate(frame)
        caller = place.owner.caller
        if not place.is_watched or caller is None or place.call.children:
            return
        position = len(caller.call.children) - 1
        if id(call.model) in self._models:
            self._origins.add_inputs(call.named_inputs(), caller)
        for tensor in tensors:
            self._origins.refresh(tensor, caller)
        # The module's own ops must follow those that were just put in its caller.
        caller.call.children.append(caller.call.children.pop(position))
        place.owner.first_node = len(self._recording.nodes)

    def _add_opaque(
        self, module: nn.Module, arguments: object, outputs: Sequence[Tensor], place: StackFrame
    ) -> None:
        """Draw a module that cannot be opened as one node, which may read all that it has."""
        tensors = [tensor for _, tensor in find_tensors(arguments)]
        tensors += [*module.parameters(), *module.buffers()]
        edges = [self._origins.read(tensor, place) for tensor in tensors]
        name = getattr(module, "original_name", None) or type(module).__name__
        node = self._producers.add_op(name, edges, place)
        node.role, node.uncounted = Role.OPAQUE, True
        self._producers.bind_outputs([each for each in outputs if not self._tensors.get(each)])

    def _add_identity(self, tensors: Sequence[Tensor], place: StackFrame) -> None:
        """Draw a module that did nothing, between its input and that tensor's next reader."""
        known = [tensor for tensor in tensors if self._tensors.get(tensor)]
        for number, tensor in enumerate(known):
            edge = self._origins.read(tensor, place)
            node = self._producers.add_op("identity", [edge], place, number)
            describe(node, [tensor])
            source = self._recording.nodes[edge[0]]
            node.requires_grad = source.requires_grad
            node.role = Role.IDENTITY
            entry = self._tensors.get(tensor)
            if entry is not None:
                entry.identity_edge = (len(self._recording.nodes) - 1, 0)
                caller, is_new = place.owner.caller, source.kind is Kind.OP
                if (
                    caller
                    and is_new
                    and edge[0] >= caller.owner.first_node
                    and _is_replaced(tensor, caller)
                ):
                    entry.lasting_edge = entry.identity_edge
        if not tensors:
            self._producers.add_op("no tensors", [], place)


def _is_replaced(tensor: Tensor, caller: StackFrame) -> bool:
    """Tell `x = dropout(x)` from `y = dropout(x)`: does no variable keep what was passed in?"""
    use, target = use_of_result(caller.frame.f_code, caller.frame.f_lasti)
    place = caller.parent if use is ResultUse.RETURNED else caller
    while place is not None and place.owner is caller.owner and not place.is_outside:
        names = {name for name, value in local_variables(place.frame).items() if value is tensor}
        if names - {target if place is caller else ""}:
            return False
        place = place.parent
    return True


class Results(Writer):
    """Decides what a step's outputs are: its losses, or else what it returned."""

    def __init__(self, parts: Parts) -> None:
        super().__init__(parts)
        self._results: list[tuple[int, Path, Edge]] = []  # with the recording's length then

    def returned(self, outputs: Sequence[tuple[Path, Tensor]], place: StackFrame) -> None:
        """Note what a call of the model returned."""
        while self._results and self._results[-1][0] > place.owner.first_node:
            self._results.pop()  # the model called itself
        for path, tensor in outputs:
            edge = self._origins.read(tensor, place)
            self._results.append((len(self._recording.nodes), path, edge))

    def add_outputs(self, is_complete: bool) -> None:
        """Add the output nodes. `is_complete` says that the step ran to its end."""
        recording = self._recording
        if recording.losses:
            self._add_output(("loss",), recording.losses)
            return
        if is_complete and self._settings.outputs is not None:
            self._results = []
            self.returned(self._settings.outputs(), self._stack.top)
        elif is_complete and not (self._results or self._origins.inputs_are_named):
            self.returned(self._unread_variables(), self._stack.top)
        for _, path, edge in self._results:
            self._add_output(path or ("result",), [edge])

    def _unread_variables(self) -> list[tuple[Path, Tensor]]:
        """Return what the block computed and kept, if it never called the model as a whole."""
        nodes = self._recording.nodes
        readers = readers_of(nodes)
        found = find_tensors(block_variables(self._stack.top.frame), _MAX_VARIABLES)
        edges = ((path, tensor, self._tensors.edge_of(tensor)) for path, tensor in found)
        made = [(p, t, e[0]) for p, t, e in edges if e and nodes[e[0]].kind is Kind.OP]
        kept = {path[0] for path, _, index in made if not readers[index]}
        return [(path, tensor) for path, tensor, _ in made if path[0] in kept]

    def _add_output(self, path: Path, edges: list[Edge]) -> None:
        self._recording.nodes.append(output_node(self._recording, "output", path, edges))
