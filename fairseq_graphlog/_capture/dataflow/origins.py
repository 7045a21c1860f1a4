"""Works out where a tensor came from if no recorded op returned it, as for the batch."""

from __future__ import annotations

import inspect
from typing import Any, Sequence

from torch import Tensor
from torch.autograd.function import BackwardCFunction

from ..._data.graph import Edge, Kind
from ..._data.recording import Call, Role
from ..._data.walk import reachable
from ..compat import private, wrappers
from ..compat.shards import ManagedWeight
from ..containers import NEARBY_ITEMS, Path, contents_of, find_tensors
from ..scopes.code import HOOKED_METHODS, block_variables, local_variables
from ..scopes.inventory import Inventory
from ..scopes.stack import CallStack, ModuleCall, StackFrame, function_name
from ..tensors import is_lazy, is_parameter, short_name
from .autograd import AutogradWatch
from .indexing import freed_unread_results, indexing_is_hidden, recent_unread, variable_with_values
from .producers import Producers, TensorReader
from .table import GradientTensors, TensorEntry

_INDEXING = {"Slice": "getitem", "Select": "getitem", "Index": "getitem", "Alias": "alias"}
_MAX_CONTAINER = 1000  # items: a larger variable is not searched for an input's name


class Origins(TensorReader):
    """Gives each unknown tensor a node: a weight, an input, a constant, or an unseen op."""

    def __init__(
        self, producers: Producers, autograd: AutogradWatch, inventory: Inventory, stack: CallStack
    ) -> None:
        super().__init__(producers, autograd)
        # Unless the caller has named the batch, it is whatever comes from outside the model.
        self.inputs_are_named = False
        self.model_was_called = False
        self.gradients = GradientTensors()
        self._inventory, self._stack = inventory, stack

    def add_inputs(self, arguments: Sequence[tuple[Path, Tensor]], place: StackFrame) -> None:
        """Draw as inputs those of the model's arguments that the step did not compute."""
        are_named = self.inputs_are_named
        for path, tensor in arguments:
            if self._inventory.is_registered(tensor):
                continue
            if self._tensors.get(tensor) is not None:
                # A batch that is loaded inside the block is an input all the same.
                is_input = not are_named and self._is_made_from_nothing(tensor, place)
            else:
                is_rebuilt = are_named and place.owner.exits
                is_input = not is_rebuilt and not self._is_computed_in_step(tensor)
            if is_input:
                self._add_input(tensor, path)

    def round_trip_sources(self, tensor: Tensor, place: StackFrame) -> list[Edge]:
        """Return the values that left torch in this module call, and may be in this tensor."""
        owner: ModuleCall = place.owner
        # A module that has done nothing yet was handed the tensor by its caller.
        while owner.parent is not None and owner.first_node == len(self._nodes):
            owner = owner.parent
        found = {index: site for site, index in (owner.used_exits or {}).items()}
        found.update(owner.exits or {})
        owner.used_exits, owner.exits = {site: index for index, site in found.items()}, None
        # An item() of a float, such as a loss that is logged, does not come back as indices.
        takes_items = tensor.is_floating_point()
        return [(i, 0) for i in found if takes_items or self._nodes[i].op not in ("item", "float")]

    def _add_unknown(self, tensor: Tensor, place: StackFrame) -> TensorEntry:
        """Try each explanation in turn, the surest first."""
        producers, tensors, inventory = self._producers, self._tensors, self._inventory
        if inventory.managed and (managed := inventory.managed_weight_of(tensor)) is not None:
            return self._bind_managed(tensor, managed, place)
        is_weight = is_parameter(tensor)
        inner = tensor if is_weight else private.inner_tensor(tensor)
        if inner is not tensor and (
            tensors.storage_of(inner) or not tensor.requires_grad or private.is_transformed(tensor)
        ):
            return self._bind_alias(tensor, self.read(inner, place))
        if is_weight or inventory.was_held(tensor):
            self._add_model_tensor(tensor, place, is_weight)
        elif tensor in self.gradients:
            producers.add_source(tensor, Kind.CONSTANT, "gradient")
        elif (grad_fn := private.safe_grad_fn_of(tensor)) is not None:
            known = self._autograd.linked(grad_fn, tensor.output_nr)
            if known is not None:  # another output of an op that is already drawn
                return tensors.bind(tensor, known)
            if wrappers.is_wrapper_function(grad_fn) and (base := self._viewed(tensor, place)):
                return self._bind_alias(tensor, base[-1])
            self._add_from_autograd(tensor, grad_fn, place)
        elif base := self._viewed(tensor, place):
            self._add_view(tensor, base, place)
        elif sources := self.round_trip_sources(tensor, place) or self._indexed(tensor, place):
            producers.add_op("inferred", sources, place).inferred = True
            producers.bind_outputs([tensor])
        elif path := self._input_path(tensor, place):
            self._add_input(tensor, path)
        else:
            node = producers.add_source(tensor, Kind.CONSTANT, "tensor")
            node.source, node.location = place.source()
            if (call := _making_call(tensor, place)) is not None:
                call.made += (len(self._nodes) - 1,)
        entry = tensors.get(tensor)
        assert entry is not None
        return entry

    def _add_input(self, tensor: Tensor, path: Path) -> None:
        self._producers.add_source(tensor, Kind.INPUT, path[-1] if path else "tensor").path = path
        grad_fn = private.safe_grad_fn_of(tensor)
        if grad_fn is not None:  # its history is not this step's
            edge = (len(self._nodes) - 1, 0)
            self._autograd.link(grad_fn, tensor.output_nr, edge, watch=False)

    def _expects_inputs(self, place: StackFrame) -> bool:
        """Tell whether an unknown tensor that is read here belongs to the batch."""
        return not self.inputs_are_named and place.owner.module is None

    def _input_path(self, tensor: Tensor, place: StackFrame) -> Path:
        """Return the name of an unknown tensor if it is an input, and otherwise ()."""
        if self._expects_inputs(place):
            return _variable_name(tensor, place)
        if self.inputs_are_named:
            return ()
        path: Path = ()
        if not self.model_was_called:  # the user's code drives its parts, as a beam search does
            path = _path_to(tensor, block_variables(self._stack.top.frame))
        return path or _path_to(tensor, _method_arguments(place))

    def _is_computed_in_step(self, tensor: Tensor) -> bool:
        """Tell whether recorded ops led to an unknown tensor, by way of some that were not seen."""
        grad_fn = private.safe_grad_fn_of(tensor)
        if grad_fn is not None:
            return any(isinstance(each, tuple) for each in self._autograd.sources(grad_fn))
        storage = self._tensors.storage_of(tensor)
        return storage is not None and self._nodes[storage.origin[0]].kind is Kind.OP

    def _is_made_from_nothing(self, tensor: Tensor, place: StackFrame) -> bool:
        """Tell whether only ops without a gradient led to a tensor, and no input or weight."""
        others: list[int] = []

        def sources(index: int) -> list[int]:
            node = self._nodes[index]
            if node.kind is not Kind.OP or node.requires_grad:
                others.append(index)
            return [] if others else [source for source, _ in node.inputs]

        reachable([self.refresh(tensor, place).edge[0]], sources)
        return not others

    def _bind_managed(
        self, tensor: Tensor, managed: ManagedWeight, place: StackFrame
    ) -> TensorEntry:
        """Bind to the one weight's node each new tensor that sharding gives a module for it."""
        edge = self._inventory.managed_edge(managed)
        node = self._nodes[edge[0]]
        node.dtypes, node.device = (short_name(tensor.dtype),), short_name(tensor.device)
        if (
            node.requires_grad
            and not self._autograd.watch_parameter(tensor, edge[0])
            and place.block
        ):
            # A checkpoint will differentiate another view.
            self._inventory.managed_edge(managed, is_watched=False)
        return self._tensors.bind(tensor, edge, versioned=False)

    def _bind_alias(self, tensor: Tensor, edge: Edge) -> TensorEntry:
        grad_fn = None if private.is_transformed(tensor) else private.safe_grad_fn_of(tensor)
        if grad_fn is not None:
            self._autograd.link(grad_fn, tensor.output_nr, edge, watch=False)
        return self._tensors.bind(tensor, edge)

    def _add_model_tensor(self, tensor: Tensor, place: StackFrame, is_weight: bool) -> None:
        """Add the node of a parameter, a buffer or a module's plain attribute."""
        storage = None if self._inventory.was_held(tensor) else self._tensors.storage_of(tensor)
        index = len(self._nodes)
        node = self._producers.add_source(tensor, Kind.CONSTANT, "weight")
        self._inventory.name_node(tensor, node)
        if is_weight and not is_lazy(tensor):
            node.op = "parameter"
            self._autograd.watch_parameter(tensor, index)
        elif (grad_fn := private.safe_grad_fn_of(tensor)) is not None:  # from an earlier step
            self._autograd.link(grad_fn, tensor.output_nr, (index, 0), watch=False)
        if storage is not None and self._nodes[storage.origin[0]].inputs:
            # nn.Parameter(activation) keeps the activation's values and cuts its gradient.
            self._producers.add_op("Parameter", [storage.origin], place).role = Role.DETACH
            self._producers.bind_outputs([tensor], differentiate=False)
            self._producers.add_op("updated", [(index, 0), (index + 1, 0)], place)
            self._producers.bind_outputs([tensor])

    def _add_from_autograd(self, tensor: Tensor, grad_fn: Any, place: StackFrame) -> None:
        """Add one node for the ops that only autograd saw."""
        name = function_name(grad_fn)
        op = name if isinstance(grad_fn, BackwardCFunction) else _INDEXING.get(name, "unseen ops")
        node = self._producers.add_op(op, self.autograd_inputs(grad_fn, place), place)
        node.grad_enabled = True  # it was when the tensor was made
        if name not in _INDEXING:
            node.role, node.uncounted = Role.OPAQUE, True
        self._producers.bind_outputs([tensor])

    def _add_view(self, tensor: Tensor, sources: list[Edge], place: StackFrame) -> None:
        """Add an alias that has no history. `Variable(x)` makes one, and so cuts that of `x`."""
        if private.base_of(tensor) is None and self._has_history(sources):
            seen = self._latest_detach(sources)
            sources = [seen or self._producers.add_cut(tensor, sources, place)]
            if not tensor.requires_grad:
                self._tensors.bind(tensor, sources[0])
                return
        self._producers.add_op("view", sources, place).requires_grad = tensor.requires_grad
        self._producers.bind_outputs([tensor], differentiate=False)

    def _latest_detach(self, sources: list[Edge]) -> Edge | None:
        """Find the `.data` of `Variable(x.data)`: a recent cut of `x` that nothing reads."""
        nodes = self._nodes
        cuts = (i for i in recent_unread(nodes) if nodes[i].role is Role.DETACH)
        return max(((i, 0) for i in cuts if [*nodes[i].inputs] == sources), default=None)

    def _viewed(self, tensor: Tensor, place: StackFrame) -> list[Edge]:
        """Return the sources of a view or an alias of a known tensor, or [] if it is none."""
        tensors, base = self._tensors, private.base_of(tensor)
        storage = tensors.storage_of(tensor)
        if storage is None:
            is_known = base is not None and (base.requires_grad or self._inventory.was_held(base))
            return [self.read(base, place)] if base is not None and is_known else []
        entry = None if base is None else tensors.get(base)
        if entry is None:
            entry = tensors.bind(tensor if base is None else base, storage.origin)
            entry.writes_known = 0
            entry.version = entry.version if base is None else storage.version
        if base is not None and private.version_of(base) not in (entry.version, storage.version):
            entry = self.refresh(base, place)
        return storage.sources(tensor, entry.edge, entry.writes_known)

    def _indexed(self, tensor: Tensor, place: StackFrame) -> list[Edge]:
        """Guess which tensor this one was picked from, on a torch that hides indexing."""
        if self._expects_inputs(place) or not indexing_is_hidden():
            return []
        whole = variable_with_values(self._tensors, tensor, place)
        if whole is not None:
            return [self.read(whole, place)]
        return freed_unread_results(self._tensors, tensor, place.owner.first_node)[-1:]


def _path_to(tensor: Tensor, variables: dict[str, Any]) -> Path:
    found = find_tensors(variables, NEARBY_ITEMS)
    return next((path for path, each in found if each is tensor), ())


def _method_arguments(place: StackFrame) -> dict[str, Any]:
    """Return the arguments of the outermost call of a module, if no hook has told of them."""
    while place.parent is not None and place.parent.owner.module is not None:
        place = place.parent
    if place.code.name in HOOKED_METHODS:
        return {}
    given = inspect.getargs(place.code.code)
    variables = local_variables(place.frame)
    return {name: variables.get(name) for name in (*given.args, given.varargs, given.varkw) if name}


def _making_call(tensor: Tensor, place: StackFrame) -> Call | None:
    """Return the call that made an unknown tensor, or None if it may be older.

    That is the outermost call that has it in a variable, or the one that takes it from numpy.
    """
    # Memory that numpy lends cannot be resized. Old torch, such as 1.13, does not tell.
    is_resizable = getattr(private.storage_of(tensor), "resizable", None)
    call = place.call if is_resizable and not is_resizable() else None
    current = place.user_frame()
    while current is not None and not current.is_outside:
        if any(each is tensor for each in list(current.frame.f_globals.values())):
            return None
        for name, value in local_variables(current.frame).items():
            if value is tensor:
                is_top = current.parent is None or current.parent.is_outside
                if is_top or name in current.code.code.co_freevars:
                    return None
                call = current.call
        current = current.user
    return call


def _variable_name(tensor: Tensor, place: StackFrame) -> Path:
    """Return what the user's code calls this tensor."""
    variables = local_variables((place.user_frame() or place).frame)
    for name, value in variables.items():
        if value is tensor:
            return (name,)
    for name, value in variables.items():
        if type(value) in (dict, list, tuple) and len(value) <= _MAX_CONTAINER:
            for key, item in contents_of(value):
                if item is tensor:
                    return (name, str(key))
    return ("tensor",)
