"""Installs the plugin as soon as fairseq is imported, whichever of the two comes first."""

from __future__ import annotations

import functools
import importlib
import sys
from typing import Any

from ..._data.errors import InputError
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
    """Hook fairseq, or warn once that it can't be hooked. No import may fail for our sake."""
    try:
        importlib.import_module(".install", __package__).hook_fairseq()
    except Exception as fault:  # noqa: BLE001 - a fork can differ in any way
        reason = str(fault) if isinstance(fault, InputError) else f"{type(fault).__name__}: {fault}"
        logger.warning(
            "--log-graph can log no graph (%s); training is not affected, "
            "and fairseq_graphlog.record works without it",
            reason,
        )


class _Finder:
    """Finds fairseq as Python would, and gives it a loader that tells us when it is done."""

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if name != "fairseq":
            return None
        later = sys.meta_path[sys.meta_path.index(self) + 1 :]
        specs = (each.find_spec(name, path, target) for each in later if hasattr(each, "find_spec"))
        spec: Any = next(filter(None, specs), None)
        if spec is not None and spec.origin is not None:  # a mere folder of that name has none
            spec.loader = _Loader(spec.loader, self)
        return spec


class _Loader:
    """Stands in for fairseq's own loader until the import begins."""

    def __init__(self, loader: Any, finder: _Finder) -> None:
        self._loader, self._finder = loader, finder

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: Any) -> None:
        module.__loader__ = module.__spec__.loader = self._loader
        # If a file of ours is importing fairseq, it is half loaded, and installs by itself.
        ours = {name for name in list(sys.modules) if name.startswith(f"{__package__}.")}
        self._loader.exec_module(module)
        sys.meta_path[:] = [each for each in sys.meta_path if each is not self._finder]
        if ours.issubset(_NEED_NO_FAIRSEQ):
            install()
