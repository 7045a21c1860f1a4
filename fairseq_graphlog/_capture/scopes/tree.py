"""Lists a model's modules under the names that they would have without any wrapper."""

from __future__ import annotations

import itertools
from typing import Mapping

from torch import nn

from ..._data.graph import lineage
from ..compat import private, shards, wrappers
from .models import root_of


class ModuleTree:
    """What `named_modules()` would give for the plain model, and then for its companions."""

    def __init__(self, model: nn.Module, companions: Mapping[str, nn.Module]) -> None:
        self._model = model
        self._companions = companions
        self._list_modules()

    def refresh(self) -> None:
        """List the modules again, if any has been added, removed or replaced."""
        if self._structure() != self._listed_structure:
            self._list_modules()

    def shared_children(self, name: str) -> list[nn.Module]:
        """Return those of a module's children that are named after an earlier parent."""
        if not self._has_shared:
            return []
        children = private.children_of(self.modules[name]).values()
        homes = ((c, self._names.get(id(wrappers.unwrapped(c)))) for c in children if c is not None)
        return [child for child, home in homes if home is not None and name not in lineage(home)]

    def _list_modules(self) -> None:
        self.modules: dict[str, nn.Module] = {}
        self.chains: dict[str, list[nn.Module]] = {}  # the wrappers from the outside in, then it
        self.wrapped_names: dict[str, str] = {}  # where `named_modules()` says otherwise
        self._names: dict[int, str] = {}
        self._has_shared = False
        self._add("", root_of(self._model))
        for name in self._companions_with_weights():
            self._add(f"({name})" if name in self.modules else name, self._companions[name])
        self._listed_structure = self._structure()

    def _add(self, prefix: str, root: nn.Module) -> None:
        pending = [(prefix, prefix, root)]
        while pending:
            name, wrapped_name, outer = pending.pop()
            chain = wrappers.chain_of(outer)
            module = chain[-1]
            if id(module) in self._names:
                self._has_shared = True
                continue
            if name and shards.is_packing(outer):
                continue
            for wrapper in chain[:-1]:
                wrapped_name = f"{wrapped_name}.{wrappers.inner_attribute(wrapper)}".lstrip(".")
            while name in self.modules:  # setattr allows an empty name, and dots
                name += "_"
            self.modules[name], self.chains[name], self._names[id(module)] = module, chain, name
            if wrapped_name != name:
                self.wrapped_names[name] = wrapped_name
            if children := private.children_of(module).items():
                start, wrapped_start = name and f"{name}.", wrapped_name and f"{wrapped_name}."
                pending += [
                    (start + attribute, wrapped_start + attribute, child)
                    for attribute, child in reversed(children)
                    if child is not None
                ]

    def _companions_with_weights(self) -> list[str]:
        roots = self._companions.items()
        return [name for name, root in roots if next(root.parameters(), None) is not None]

    def _structure(self) -> object:
        """Return something that changes with the tree. The chains keep these ids from reuse."""
        links: list[object] = []
        for module in itertools.chain.from_iterable(self.chains.values()):
            if children := private.children_of(module):
                links += (id(module), *children.keys(), *map(id, children.values()))
        return id(root_of(self._model)), links, self._companions_with_weights()
