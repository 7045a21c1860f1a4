"""Runs code of ours when a module is imported, without importing it."""

from __future__ import annotations

import contextlib
import os
import pkgutil
import sys
from typing import Any, Callable, ContextManager, Iterator

from .guarded import warn_on_error


def around_import(name: str, block: Callable[[], ContextManager[object]]) -> None:
    """Have a module's code run inside `block()`, when it is first imported."""
    sys.meta_path.insert(0, _Finder(name, block))


@contextlib.contextmanager
def standard_library_first() -> Iterator[None]:
    """Keep a script's own `statistics.py` from the block's imports, and theirs from the script."""
    library, path = os.path.dirname(os.__file__), sys.path[:]
    ahead = [each or "." for each in path[: path.index(library)]] if library in path else []
    names = {each.name for each in pkgutil.iter_modules(ahead)}
    names = {x for x in names if any(os.path.exists(f"{library}/{x}{end}") for end in ("", ".py"))}
    if not names:
        yield
        return
    held = {name: sys.modules.pop(name) for name in names if name in sys.modules}
    sys.modules.update({n: x for n, x in held.items() if str(x.__file__).startswith(library)})
    sys.path.insert(0, library)
    try:
        yield
    finally:
        sys.path[:] = path
        for name in names:
            sys.modules.pop(name, None)
        sys.modules.update(held)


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


def after_import(name: str, use: Callable[[Any], object]) -> None:
    """Call `use` with a module as soon as the script has imported it."""

    @contextlib.contextmanager
    def block() -> Iterator[None]:
        yield
        with warn_on_error(f"follow {name}"), standard_library_first():
            use(sys.modules[name])

    if name in sys.modules:
        with block():
            return
    around_import(name, block)
