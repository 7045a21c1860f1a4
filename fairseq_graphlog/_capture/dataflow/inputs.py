"""Adds the nodes of the batch's tensors, and finds their names."""

from __future__ import annotations

from torch import Tensor

from ..._data.graph import Kind
from ..compat import private
from ..containers import NEARBY_ITEMS, Path, contents_of, find_tensors
from ..scopes.code import block_variables, local_variables
from ..scopes.stack import CallStack, StackFrame
from .autograd import AutogradWatch
from .producers import Producers

_MAX_CONTAINER = 1000


class Inputs:
    """If the caller has not named the batch, it is whatever comes from outside the model."""

    def __init__(self, producers: Producers, autograd: AutogradWatch, stack: CallStack) -> None:
        self.are_named = False
        self.model_was_called = False
        self._producers = producers
        self._autograd = autograd
        self._stack = stack

    def add(self, tensor: Tensor, path: Path) -> None:
        self._producers.add_source(tensor, Kind.INPUT, path[-1] if path else "tensor").path = path
        grad_fn = private.safe_grad_fn_of(tensor)
        if grad_fn is not None:  # its history is not this step's
            edge = (len(self._producers.nodes) - 1, 0)
            self._autograd.link(grad_fn, tensor.output_nr, edge, watch=False)

    def are_expected_at(self, place: StackFrame) -> bool:
        """Tell whether an unknown tensor that is read here belongs to the batch."""
        return not self.are_named and place.owner.module is None

    def path_of(self, tensor: Tensor, place: StackFrame) -> Path:
        """Return the name of an unknown tensor if it is an input, and otherwise ()."""
        if self.are_expected_at(place):
            return _variable_name(tensor, place)
        if self.are_named or self.model_was_called:
            return ()
        # The user's code drives the model's parts itself, as a beam search does.
        found = find_tensors(block_variables(self._stack.top.frame), NEARBY_ITEMS)
        return next((path for path, each in found if each is tensor), ())

    def is_computed_in_step(self, tensor: Tensor) -> bool:
        """Tell whether recorded ops led to an unknown tensor, by way of some that were not seen."""
        grad_fn = private.safe_grad_fn_of(tensor)
        if grad_fn is not None:
            return any(isinstance(each, tuple) for each in self._autograd.sources(grad_fn))
        storage = self._producers.tensors.storage_of(tensor)
        return storage is not None and self._producers.nodes[storage.origin[0]].kind is Kind.OP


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
