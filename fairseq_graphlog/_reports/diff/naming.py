"""Names a node as the code of one module sees it, so that repeated layers get the same words."""

from __future__ import annotations

from typing import Iterable, NamedTuple

from ..._data.graph import Edge, Kind, lineage
from .dataflow import Tracer


def ancestry(module: str | None) -> tuple[str | None, ...]:
    """Return a module, its parents, and last None, which is the code around the model."""
    return (None,) if module is None else (*lineage(module), None)


def common_parent(modules: Iterable[str | None]) -> str | None:
    """Return the innermost module that is or holds each of these."""
    first, *others = map(ancestry, modules)
    return next(each for each in first if all(each in other for other in others))


class Namer(NamedTuple):
    """Names the nodes of one graph as the module `scope` sees them."""

    tracer: Tracer
    scope: str | None
    exact: bool = False  # a node inside a child is named by its op, and not just by that child
    full: bool = False  # modules have their whole names, for a message that is not about `scope`

    def tensor(self, edge: Edge) -> str:
        """As in "its input x", "norm", "qkv[0]" or "output 1 of `chunk`"."""
        (index, slot), nodes, scope = edge, self.tracer.side.nodes, self.scope
        node = nodes[index]
        if node.parameter:
            return self._relative(node.parameter)
        if node.kind is Kind.CONSTANT:
            return f"the buffer {node.name}"
        if node.kind is Kind.INPUT and not scope:
            return f"the input {'/'.join(node.path)}"
        if scope is not None and scope not in ancestry(node.module):
            names = (name for name, i in self.tracer.arguments(scope).items() if i == index)
            words = f"input {next(names, '')}".rstrip()
            return f"the {words} of {scope or 'the model'}" if self.full else f"its {words}"
        if node.module == scope and node.op == "getitem" and node.inputs:
            whole = self.tracer.operand(node.inputs[0]).producers
            if whole and nodes[whole[0][0]].op != "getitem":
                return f"{self.tensor(whole[0])}{node.arguments}"
        has_several = len(node.shapes) > 1 and (self.exact or node.module == scope)
        return f"output {slot} of {self.reader(index)}" if has_several else self.reader(index)

    def reader(self, index: int) -> str:
        """As in "mlp", "the 2nd `add`" or "`linear` in mlp.up"."""
        side = self.tracer.side
        node, is_own = side.nodes[index], side.nodes[index].module == self.scope
        if node.kind is Kind.OUTPUT:
            return f"the output {'/'.join(node.path)}"
        if not (is_own or self.exact):
            return self._relative(self.child(node.module))
        op = f"`{node.op}`"
        if number := side.op_numbers.get(index):
            endings = {} if 10 < number % 100 < 14 else {1: "st", 2: "nd", 3: "rd"}
            op = f"the {number}{endings.get(number % 10, 'th')} {op}"
        return op if is_own and not self.full else f"{op} in {self._relative(node.module)}"

    def child(self, module: str | None) -> str | None:
        """Return the child of `scope` that holds a module. A list's members count as children."""
        chain = ancestry(module)
        below = chain[: chain.index(self.scope)][::-1]
        return next((x for x in below if not (x and x in self.tracer.side.lists)), module)

    def _relative(self, name: str | None) -> str:
        if self.scope and not self.full and name and name.startswith(f"{self.scope}."):
            return name[len(self.scope) + 1 :]
        return name or "the model"
