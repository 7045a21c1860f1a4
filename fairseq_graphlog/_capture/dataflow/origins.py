"""Where a tensor's values come from, also when the mode did not see them made."""

from __future__ import annotations

from typing import Any, Callable, Sequence

from torch import Tensor
from torch.autograd.function import BackwardCFunction

from ..._data.graph import Edge, Kind
from ..._data.recording import Condition, Role
from ..compat import private, wrappers
from ..compat.shards import ManagedWeight
from ..containers import Path, find_tensors
from ..scopes.code import block_variables, local_variables
from ..scopes.inventory import Inventory
from ..scopes.stack import ModuleCall, StackFrame, function_name
from ..tensors import is_lazy, is_parameter, short_name
from .autograd import AutogradWatch
from .gradients import GradientTensors
from .indexing import holder_of_values, indexing_is_hidden, vanished_results
from .producers import Entry, Producers

_NEARBY_ITEMS = 500
_INDEXING = {"Slice": "getitem", "Select": "getitem", "Index": "getitem", "Alias": "alias"}


class Origins:
    """Works out where a tensor came from, and adds nodes for what was not seen."""

    def __init__(
        self,
        producers: Producers,
        autograd: AutogradWatch,
        inventory: Inventory,
        top: Callable[[], StackFrame],
    ) -> None:
        self.batch_is_named = False
        self.model_was_called = False
        self.gradients = GradientTensors()
        self._top = top
        self._producers = producers
        self._nodes = producers.recording.nodes
        self._autograd = autograd
        self._inventory = inventory

    def read(self, tensor: Tensor, place: StackFrame) -> Edge:
        """Return the output that holds the tensor's present values."""
        entry = self.settle(tensor, place)
        edge, entry.identity_edge = entry.identity_edge or entry.edge, None
        return edge

    def unread(self, tensors: Sequence[Tensor], edges: Sequence[Edge]) -> None:
        """Undo `read` for an op that turned out to do nothing."""
        for tensor, edge in zip(tensors, edges):
            entry = self._producers.entry(tensor)
            if entry is not None and edge != entry.edge:
                entry.identity_edge = edge

    def is_settled(self, tensor: Tensor) -> bool:
        entry = self._producers.entry(tensor)
        if entry is None:
            return False
        node = self._nodes[entry.edge[0]]
        is_current = entry.writes_known == len(entry.memory.writes)
        is_adopted = node.block is None or node.tracked or not tensor.requires_grad
        return is_current and is_adopted and not self._producers.has_changed(tensor)

    def settle(self, tensor: Tensor, place: StackFrame) -> Entry:
        """Add nodes, in this place, for whatever happened to the tensor unseen."""
        entry = self._producers.entry(tensor) or self._explain(tensor, place)
        node = self._nodes[entry.edge[0]]
        if node.block is not None and node.block is not place.block and tensor.requires_grad:
            entry = self._adopt_function(tensor, entry, place)
        elif not node.tracked and node.op == "parameter" and tensor.requires_grad:
            node.tracked = True  # it was frozen for the first part of the step
            self._autograd.watch_parameter(tensor, entry.edge[0])
        version = private.version_of(tensor)
        if version != entry.version or entry.writes_known < len(entry.memory.writes):
            entry = self._catch_up(tensor, entry, version, place)
        return entry

    def add_inputs(self, inputs: Sequence[tuple[Path, Tensor]], place: StackFrame) -> None:
        """Draw the tensors that are new to the recording as its inputs."""
        for path, tensor in inputs:
            if self._inventory.is_registered(tensor):
                continue
            if self._producers.entry(tensor) is not None:
                # A batch that is loaded inside the block is an input all the same.
                is_input = not self.batch_is_named and self._is_made_from_nothing(tensor, place)
            else:
                is_rebuilt = self.batch_is_named and place.owner.exits
                is_input = not is_rebuilt and not self._is_derived(tensor)
            if is_input:
                self._add_input(tensor, path)

    def exits(self, tensor: Tensor, place: StackFrame) -> list[Edge]:
        """Return what left torch earlier in this module call, and could be in this tensor."""
        owner: ModuleCall = place.owner
        # A module that has done nothing yet was handed the tensor by its caller.
        while owner.parent is not None and owner.first_node == len(self._nodes):
            owner = owner.parent
        found = list(dict.fromkeys([*owner.joined_exits.values(), *owner.exits]))
        owner.joined_exits = {self._nodes[index].site: index for index in found}
        owner.exits = []
        # An item() of a float, such as a loss that is logged, does not come back as indices.
        takes_items = tensor.is_floating_point()
        return [(i, 0) for i in found if takes_items or self._nodes[i].op not in ("item", "float")]

    def _add_input(self, tensor: Tensor, path: Path) -> None:
        self._producers.add_source(tensor, Kind.INPUT, path[-1] if path else "tensor").path = path
        grad_fn = _settled_grad_fn(tensor)
        if grad_fn is not None:  # its history is not this step's
            edge = (len(self._nodes) - 1, 0)
            self._autograd.claim(grad_fn, tensor.output_nr, edge, watch=False)

    def _is_made_from_nothing(self, tensor: Tensor, place: StackFrame) -> bool:
        pending = [self.settle(tensor, place).edge[0]]
        visited = set(pending)
        while pending:
            node = self._nodes[pending.pop()]
            if node.kind is not Kind.OP or node.tracked:
                return False
            fresh = {source for source, _ in node.inputs} - visited
            visited |= fresh
            pending += fresh
        return True

    def _is_derived(self, tensor: Tensor) -> bool:
        """Tell whether recorded ops led to this tensor, by way of some that were not seen."""
        grad_fn = _settled_grad_fn(tensor)
        if grad_fn is not None:
            return any(isinstance(each, tuple) for each in self._autograd.sources(grad_fn))
        memory = self._producers.memory(tensor)
        return memory is not None and self._nodes[memory.origin[0]].kind is Kind.OP

    def _explain(self, tensor: Tensor, place: StackFrame) -> Entry:
        producers = self._producers
        if (
            self._inventory.managed
            and (slot := self._inventory.managed_weight_of(tensor)) is not None
        ):
            return self._bind_stand_in(tensor, slot, place)
        inner = tensor if is_parameter(tensor) else private.inner_tensor(tensor)
        if inner is not tensor and (
            producers.memory(inner) or not tensor.requires_grad or private.is_transformed(tensor)
        ):
            return self._alias(tensor, self.read(inner, place))
        if is_parameter(tensor) or self._inventory.was_held(tensor):
            self._add_held(tensor, place)
        elif tensor in self.gradients:
            producers.add_source(tensor, Kind.CONSTANT, "gradient")
        elif (grad_fn := _settled_grad_fn(tensor)) is not None:
            known = self._autograd.claimed(grad_fn, tensor.output_nr)
            if known is not None:  # another output of an op that is already drawn
                return producers.bind(tensor, known)
            if wrappers.is_wrapper_function(grad_fn) and (
                shared := self._shared_values(tensor, place)
            ):
                return self._alias(tensor, shared[-1])
            self._add_unseen(tensor, grad_fn, place)
        elif shared := self._shared_values(tensor, place):
            node = producers.add_op("view", shared, place)
            node.tracked = tensor.requires_grad
            producers.bind_outputs([tensor], differentiate=False)
        elif sources := self.exits(tensor, place) or self._picked_from(tensor, place):
            producers.add_op("inferred", sources, place).inferred = True
            producers.bind_outputs([tensor])
        elif not self.batch_is_named and place.owner.module is None:
            self._add_input(tensor, _variable_name(tensor, place))
        elif path := self._path_from_block(tensor):
            self._add_input(tensor, path)
        else:
            node = producers.add_source(tensor, Kind.CONSTANT, "tensor")
            node.source, node.location = place.source()
        entry = producers.entry(tensor)
        assert entry is not None
        return entry

    def slot_edge(self, slot: ManagedWeight) -> Edge:
        if slot not in self._inventory.managed_nodes:
            self._inventory.add_managed(slot, self._producers.recording)
        return self._inventory.managed_nodes[slot], 0

    def unwatched_slot(self, slot: ManagedWeight) -> Edge:
        """Return the edge of a weight whose gradient will arrive unseen, and so is no finding."""
        edge = self.slot_edge(slot)
        if slot.is_trainable:
            self._nodes[edge[0]].gradient = Condition.FINITE
        return edge

    def _bind_stand_in(self, tensor: Tensor, slot: ManagedWeight, place: StackFrame) -> Entry:
        """Sharding gives a module a new tensor for each call, and all are the one weight."""
        edge = self.slot_edge(slot)
        node = self._nodes[edge[0]]
        node.dtypes, node.device = (short_name(tensor.dtype),), short_name(tensor.device)
        if node.tracked and not self._autograd.watch_parameter(tensor, edge[0]) and place.block:
            self.unwatched_slot(slot)  # a checkpoint will differentiate another view
        return self._producers.bind(tensor, edge, versioned=False)

    def _alias(self, tensor: Tensor, edge: Edge) -> Entry:
        if not private.is_transformed(tensor) and (grad_fn := _settled_grad_fn(tensor)) is not None:
            self._autograd.claim(grad_fn, tensor.output_nr, edge, watch=False)
        return self._producers.bind(tensor, edge)

    def _path_from_block(self, tensor: Tensor) -> Path:
        """Find the input of code that drives the model's parts itself, as a beam search does."""
        if self.batch_is_named or self.model_was_called:
            return ()
        found = find_tensors(block_variables(self._top().frame), _NEARBY_ITEMS)
        return next((path for path, each in found if each is tensor), ())

    def _picked_from(self, tensor: Tensor, place: StackFrame) -> list[Edge]:
        is_batch = not self.batch_is_named and place.owner.module is None
        if is_batch or not indexing_is_hidden():
            return []
        holder = holder_of_values(self._producers, tensor, place)
        if holder is not None:
            return [self.read(holder, place)]
        return vanished_results(self._producers, tensor, place.owner.first_node)[-1:]

    def _add_held(self, tensor: Tensor, place: StackFrame) -> None:
        memory = None if self._inventory.was_held(tensor) else self._producers.memory(tensor)
        node = self._producers.add_source(tensor, Kind.CONSTANT, "weight")
        self._inventory.name_held(tensor, node)
        if is_parameter(tensor) and not is_lazy(tensor):
            node.op = "parameter"
            self._autograd.watch_parameter(tensor, len(self._nodes) - 1)
        elif (grad_fn := _settled_grad_fn(tensor)) is not None:  # its history is not this step's
            self._autograd.claim(grad_fn, tensor.output_nr, (len(self._nodes) - 1, 0), watch=False)
        if memory is not None and self._nodes[memory.origin[0]].inputs:
            # nn.Parameter(activation) keeps the activation's values and cuts its gradient.
            leaf = len(self._nodes) - 1
            self._producers.add_op("Parameter", [memory.origin], place).role = Role.DETACH
            self._producers.bind_outputs([tensor], differentiate=False)
            self._producers.add_op("updated", [(leaf, 0), (leaf + 1, 0)], place)
            self._producers.bind_outputs([tensor])

    def _add_unseen(self, tensor: Tensor, grad_fn: Any, place: StackFrame) -> None:
        name = function_name(grad_fn)
        is_function = isinstance(grad_fn, BackwardCFunction)
        op = name if is_function else _INDEXING.get(name, "unseen ops")
        node = self._producers.add_op(op, self.differentiated_from(grad_fn, place), place)
        node.grad_enabled = True  # it was when the tensor was made
        if name not in _INDEXING:
            node.role, node.uncounted = Role.OPAQUE, True
        self._producers.bind_outputs([tensor])

    def differentiated_from(self, grad_fn: Any, place: StackFrame) -> list[Edge]:
        return [
            self.read(each, place) if isinstance(each, Tensor) else each
            for each in self._autograd.sources(grad_fn)
        ]

    def _shared_values(self, tensor: Tensor, place: StackFrame) -> list[Edge]:
        """Return the sources of a view or an alias of a known tensor."""
        producers, base = self._producers, private.base_of(tensor)
        memory = producers.memory(tensor)
        if memory is None:
            is_known = base is not None and (base.requires_grad or self._inventory.was_held(base))
            return [self.read(base, place)] if base is not None and is_known else []
        entry = None if base is None else producers.entry(base)
        if entry is None:
            entry = producers.bind(tensor if base is None else base, memory.origin)
            entry.writes_known = 0
            entry.version = entry.version if base is None else memory.version
        if base is not None and private.version_of(base) not in (entry.version, memory.version):
            entry = self.settle(base, place)
        return memory.sources(tensor, entry.edge, entry.writes_known)

    def _catch_up(self, tensor: Tensor, entry: Entry, version: int, place: StackFrame) -> Entry:
        """Take in the writes that reached this tensor through another view, or unseen."""
        memory = entry.memory
        edges = memory.sources(tensor, entry.edge, entry.writes_known)
        expected = (entry.version, memory.version)
        # An optimizer's writes are not recorded, and are no part of the model.
        unseen = None not in expected and version not in expected
        if unseen and not is_parameter(tensor):
            base = private.base_of(tensor)
            grad_fn = private.grad_fn_of(tensor if base is None else base)
            if grad_fn is not None and self._autograd.claimed(grad_fn, 0) is None:
                edges += self.differentiated_from(grad_fn, place)
            guessed = []
            if grad_fn is None and indexing_is_hidden():
                guessed = vanished_results(self._producers, tensor, entry.edge[0])
            node = self._producers.add_op("unseen write", edges + guessed, place)
            node.inferred = bool(guessed)
            self._producers.bind_outputs([tensor], [tensor], differentiate=False)
            if grad_fn is not None:
                self._autograd.claim(grad_fn, 0, (len(self._nodes) - 1, 0))
        elif len(edges) > 1:
            node = self._producers.add_op("updated", edges, place)
            self._producers.bind_outputs([tensor], differentiate=False)
        else:
            if edges[0] != entry.edge:
                entry.edge, entry.identity_edge = edges[0], None
            entry.version, entry.writes_known = version, len(memory.writes)
            return entry
        node.tracked, node.grad_enabled = tensor.requires_grad, True
        return self._producers.entry(tensor) or entry

    def _adopt_function(self, tensor: Tensor, entry: Entry, place: StackFrame) -> Entry:
        """Note that a custom Function has returned this tensor, and given it a gradient."""
        node = self._nodes[entry.edge[0]]
        if node.block is None or node.tracked:
            return entry
        grad_fn = private.grad_fn_of(tensor)
        if not isinstance(grad_fn, BackwardCFunction):
            return entry
        node.block.differentiable = node.block.grad_enabled = True
        version = private.version_of(tensor)
        entry.version = entry.memory.version = version  # mark_dirty counts as a write
        entry = self._catch_up(tensor, entry, version, place)
        # A kernel that fills an empty tensor hides its inputs, but autograd knows them.
        hidden = self._not_upstream(self.differentiated_from(grad_fn, place), entry.edge[0])
        if hidden and not wrappers.is_wrapper_function(grad_fn):
            kernel = self._producers.add_op(node.block.name, [entry.edge, *hidden], place)
            kernel.role, kernel.uncounted, kernel.grad_enabled = Role.OPAQUE, True, True
            kernel.source, kernel.location = node.block.source, node.block.location
            self._producers.bind_outputs([tensor])
            return self._producers.entry(tensor) or entry
        self._nodes[entry.edge[0]].tracked = True
        self._producers.claim(tensor, entry.edge)
        return entry

    def _not_upstream(self, edges: list[Edge], index: int) -> list[Edge]:
        """Return the edges that nothing in this node's block has read."""
        block = self._nodes[index].block
        read = {index}
        for earlier in range(index, -1, -1):
            node = self._nodes[earlier]
            if node.block is block:
                read.update(source for source, _ in node.inputs)
            elif node.kind is Kind.OP:
                break
        read.update([self._nodes[each].inputs[0][0] for each in read if self._is_identity(each)])
        return [edge for edge in edges if edge[0] not in read]

    def _is_identity(self, index: int) -> bool:
        return self._nodes[index].role is Role.IDENTITY


def _settled_grad_fn(tensor: Tensor) -> Any:
    # Asking a view of written memory rebuilds its history, which reorders backward's sums.
    if not tensor.requires_grad or (
        private.base_of(tensor) is not None and private.version_of(tensor)
    ):
        return None
    return private.grad_fn_of(tensor)


def _variable_name(tensor: Tensor, place: StackFrame) -> Path:
    """Return what the user's code calls this tensor."""
    variables = local_variables((place.user_frame() or place).frame)
    for name, value in variables.items():
        if value is tensor:
            return (name,)
    for name, value in variables.items():
        if type(value) in (dict, list, tuple) and len(value) <= 1000:
            for key, item in value.items() if type(value) is dict else enumerate(value):
                if item is tensor:
                    return (name, str(key))
    return ("tensor",)
