"""Installs the plugin once both it and fairseq are imported, in either order."""

from __future__ import annotations

import functools
import importlib
import sys
from typing import Any

from ..._data.errors import InputError
from ..._data.text import one_line
from ..._log import logger
from . import compat

_NEED_NO_FAIRSEQ = (__name__, f"{__package__}.compat", f"{__package__}.mixin")


def install_with_fairseq() -> None:
    if compat.is_imported_by_alias():
        compat.import_by_own_name()
    elif sys.modules.get("fairseq") is not None:
        install()
    else:
        sys.meta_path.insert(0, _Finder())


@functools.lru_cache(maxsize=None)
def install() -> None:
    """Hook fairseq, or warn once that it can't be hooked. Never make an import fail."""
    try:
        importlib.import_module(".install", __package__).hook_fairseq()
    except Exception as error:  # noqa: BLE001 - a fork can differ in any way
        reason = str(error) if isinstance(error, InputError) else one_line(error)
        logger.warning(
            "--log-graph cannot log a graph (%s); training is not affected, "
            "and fairseq_graphlog.record works without it",
            reason,
        )


class _Finder:
    """An import hook that finds fairseq as Python would, and wraps its loader."""

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if name != "fairseq":
            return None
        later = sys.meta_path[sys.meta_path.index(self) + 1 :]
        specs = (each.find_spec(name, path, target) for each in later if hasattr(each, "find_spec"))
        spec: Any = next(filter(None, specs), None)
        if spec is not None and spec.origin is not None:  # None for a namespace package
            spec.loader = _Loader(spec.loader, self)
        return spec


class _Loader:
    """Runs fairseq's own loader, then installs the plugin."""

    def __init__(self, loader: Any, finder: _Finder) -> None:
        self._loader, self._finder = loader, finder

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: Any) -> None:
        module.__loader__ = module.__spec__.loader = self._loader
        # A module of ours that is importing fairseq is only half loaded, and installs later.
        ours = {name for name in list(sys.modules) if name.startswith(f"{__package__}.")}
        self._loader.exec_module(module)
        sys.meta_path[:] = [each for each in sys.meta_path if each is not self._finder]
        if ours.issubset(_NEED_NO_FAIRSEQ):
            install()
