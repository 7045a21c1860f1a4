"""Runs code of ours when a module is imported, without importing it."""

from __future__ import annotations

import sys
from typing import Any, Callable, ContextManager


def around_import(name: str, block: Callable[[], ContextManager[object]]) -> None:
    """Have a module's code run inside `block()`, when it is first imported."""
    sys.meta_path.insert(0, _Finder(name, block))


class _Finder:
    """An import hook that finds one module as Python would, and wraps its loader."""

    def __init__(self, name: str, block: Callable[[], ContextManager[object]]) -> None:
        self.name, self.block = name, block

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if name != self.name:
            return None
        later = sys.meta_path[sys.meta_path.index(self) + 1 :]
        specs = (each.find_spec(name, path, target) for each in later if hasattr(each, "find_spec"))
        spec: Any = next(filter(None, specs), None)
        if spec is not None and spec.origin is not None:  # None for a namespace package
            spec.loader = _Loader(spec.loader, self)
        return spec


class _Loader:
    """Runs the module's own loader inside the block, and leaves no trace."""

    def __init__(self, loader: Any, finder: _Finder) -> None:
        self._loader, self._finder = loader, finder

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: Any) -> None:
        module.__loader__ = module.__spec__.loader = self._loader
        with self._finder.block():
            self._loader.exec_module(module)
            sys.meta_path[:] = [each for each in sys.meta_path if each is not self._finder]
