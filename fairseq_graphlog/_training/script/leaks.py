"""Chooses the call of a script's model that the extra passes of `check` repeat."""

from __future__ import annotations

import sys
from typing import Any, Mapping, NamedTuple, Sequence

import torch
from torch import Tensor, nn

from ..._capture.binding import BoundCall
from ..._capture.compat import private
from ..._capture.probe import Context, Probe
from ..._capture.scopes.inventory import root_of
from ..._data.graph import Edge
from ..._passes.leaks.inputs import BatchSpec, padding_mask
from ..._passes.sandbox import Inputs, Runner, is_dense
from ..._passes.training_call import Outcome, check_training_call, left_open
from .calls import is_nested
from .roles import Roles


class _Candidate(NamedTuple):
    """A call, with a copy of its batch: the script may fill the same tensors with the next one."""

    root: nn.Module
    call: BoundCall
    inputs: Inputs
    spec: BatchSpec | None
    is_trained: bool

    @property
    def rank(self) -> tuple[int, ...]:
        """Prefer the largest model that trained, and then the batch that shows the most."""
        spec = self.spec or BatchSpec(None, {})
        is_padded = any(padding_mask(self.inputs[k], x).any() for k, x in spec.pad_values.items())
        shown = (self.spec is not None, spec.causal is not None, len(spec.pad_values), is_padded)
        return self.is_trained, _size(self.call.model), *shown


class LeakSearch:
    """Keeps the best call of all the micro-batches that its probes see."""

    def __init__(self) -> None:
        self._best: _Candidate | None = None
        self._trained: dict[Tensor, str] = {}

    def probe(self, context: Context) -> Probe:
        return _Calls(context, self)

    def consider(self, candidates: Sequence[_Candidate], trained: Mapping[Tensor, str]) -> None:
        """Take one micro-batch's calls, and the weights that got a gradient in it."""
        self._trained.update(trained)
        for each in candidates:
            if self._best is None or each.rank > self._best.rank:
                self._best = each

    def run(self) -> Outcome:
        """Return the findings, and what was checked. A fault of ours is raised."""
        if self._best is None:
            return left_open("no call of a model was seen")
        root, call, inputs, spec, _ = self._best
        if spec is None:
            return left_open(
                "nothing shows which axis of the inputs is the batch; try `check_leaks`"
            )
        return check_training_call(root, call, lambda _: spec, inputs=inputs, trained=self._trained)


class _Calls(Probe):
    """Follows the first outermost call of each model that may train."""

    def __init__(self, context: Context, search: LeakSearch) -> None:
        super().__init__(context)
        self._search = search
        self._calls: dict[int, tuple[BoundCall, Inputs, Roles]] = {}  # by the model's id
        self._forwards: dict[int, object] = {}
        self._trained: dict[int, Tensor] = {}  # by their nodes

    def on_module_call(
        self, module: nn.Module, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> None:
        if id(module) in self._calls or not torch.is_grad_enabled():
            return
        if is_nested(sys._getframe(), 1) or not _size(module):
            return
        runner = Runner(module, BoundCall(module, (*args,), {**kwargs}))
        given = runner.inputs
        if not all(map(_is_plain, given.values())):
            return
        edges = {name: self.context.tensors.edge_of(x) for name, x in given.items()}
        nodes = {name: edge[0] for name, edge in edges.items() if edge is not None}
        call, _ = runner.call_with(given)  # a copy, since a model may add its results to its batch
        inputs = {name: x.detach() for name, x in Runner(module, call).inputs.items()}
        roles = Roles(module, inputs, nodes)
        self._calls[id(module)], self._forwards[id(module)] = (call, inputs, roles), module.forward
        for name, node in nodes.items():
            if _has_tokens(inputs[name]):
                roles.note_integers(node, inputs[name])

    def on_tensor(self, edge: Edge, tensor: Tensor, is_view: bool) -> None:
        if _has_tokens(tensor) and _is_plain(tensor):
            for _, _, roles in self._calls.values():
                roles.note_integers(edge[0], tensor)

    def on_weight_gradient(self, index: int, weight: Tensor, gradient: Tensor) -> None:
        self._trained[index] = weight

    def finish(self, modules: Mapping[str, nn.Module]) -> None:
        recording, root = self.context.recording, root_of(self.context.model)
        nodes = recording.nodes
        trained = {x: nodes[i].parameter or nodes[i].name for i, x in self._trained.items()}
        candidates = []
        for call, inputs, roles in self._calls.values():
            if call.model.forward != self._forwards[id(call.model)]:
                continue  # it stood in for another method, as under Lightning's DDP
            is_trained = any(each in trained for each in call.model.parameters())
            candidates.append(_Candidate(root, call, inputs, roles.spec(recording), is_trained))
        self._search.consider(candidates, trained)


def _size(model: nn.Module) -> int:
    return sum(each.numel() for each in model.parameters() if each.requires_grad)


def _has_tokens(tensor: Tensor) -> bool:
    return tensor.dtype in (torch.int64, torch.int32)


def _is_plain(tensor: Tensor) -> bool:
    """Tell whether its values can be read, as those under `vmap` cannot."""
    return is_dense(tensor) and private.without_transforms(tensor) is tensor
