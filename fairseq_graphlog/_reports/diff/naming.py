"""Names a node as the code of one module sees it, so that repeated layers get the same words."""

from __future__ import annotations

import collections
import functools
from typing import Iterable

from ..._data.graph import Edge, Kind, Node, lineage
from .operands import Tracer


def ancestry(module: str | None) -> tuple[str | None, ...]:
    """Return a module, its parents, and last None, which is the code around the model."""
    return (None,) if module is None else (*lineage(module), None)


def common_parent(modules: Iterable[str | None]) -> str | None:
    """Return the innermost module that is or holds each of these."""
    first, *others = map(ancestry, modules)
    return next(each for each in first if all(each in other for other in others))


def call_text(node: Node) -> str:
    return f"`{node.op}({node.arguments})`" if node.arguments else f"`{node.op}`"


class Namer:
    """Names the nodes of one graph. `scope` is the module from which they are seen.

    A node inside a child is named by that child, and with `exact` also by its op. `full` gives
    modules their whole names, for a message that is not about `scope`.
    """

    def __init__(self, tracer: Tracer) -> None:
        self._tracer, self._side = tracer, tracer.side

    def tensor(self, edge: Edge, scope: str | None, exact: bool = False, full: bool = False) -> str:
        """As in "its input x", "norm", "qkv[0]" or "output 1 of `chunk`"."""
        index, slot = edge
        node = self._side.nodes[index]
        if node.parameter:
            return _relative(node.parameter, "" if full else scope)
        if node.kind is Kind.CONSTANT:
            return f"the buffer {node.name}"
        if node.kind is Kind.INPUT and not scope:
            return f"the input {'/'.join(node.path)}"
        if scope is not None and scope not in ancestry(node.module):
            names = (name for name, i in self._tracer.arguments(scope).items() if i == index)
            words = f"input {next(names, '')}".rstrip()
            return f"the {words} of {scope or 'the model'}" if full else f"its {words}"
        if node.module == scope and node.op == "getitem" and node.inputs:
            whole = self._tracer.operand(node.inputs[0]).producers
            if whole and self._side.nodes[whole[0][0]].op != "getitem":
                return f"{self.tensor(whole[0], scope, exact, full)}{node.arguments}"
        text = self.reader(index, scope, exact, full)
        has_several = len(node.shapes) > 1 and (exact or node.module == scope)
        return f"output {slot} of {text}" if has_several else text

    def reader(self, index: int, scope: str | None, exact: bool = False, full: bool = False) -> str:
        """As in "mlp", "the 2nd `add`" or "`linear` in mlp.up"."""
        node, base = self._side.nodes[index], "" if full else scope
        if node.kind is Kind.OUTPUT:
            return f"the output {'/'.join(node.path)}"
        if node.module != scope and not exact:
            return _relative(self.child(scope, node.module), base)
        op = (
            f"the {self._ordinals[index]} `{node.op}`"
            if index in self._ordinals
            else f"`{node.op}`"
        )
        return (
            op if node.module == scope and not full else f"{op} in {_relative(node.module, base)}"
        )

    def child(self, scope: str | None, module: str | None) -> str | None:
        """Return the child of `scope` that holds a module. A list's members count as children."""
        chain = ancestry(module)
        below = chain[: chain.index(scope)][::-1]
        return next((each for each in below if not (each and self._side.is_list(each))), module)

    @functools.cached_property
    def _ordinals(self) -> dict[int, str]:
        """For each op of which its module has several, which of them it is."""
        alike = collections.defaultdict(list)
        for index in sorted(self._side.activations):
            alike[self._side.nodes[index].module, self._side.nodes[index].op].append(index)
        several = (indices for indices in alike.values() if indices[1:])
        return {i: _ordinal(number) for each in several for number, i in enumerate(each, 1)}


def _relative(name: str | None, scope: str | None) -> str:
    if scope and name and name.startswith(f"{scope}."):
        return name[len(scope) + 1 :]
    return name or "the model"


def _ordinal(number: int) -> str:
    endings = {} if 10 < number % 100 < 14 else {1: "st", 2: "nd", 3: "rd"}
    return f"{number}{endings.get(number % 10, 'th')}"
