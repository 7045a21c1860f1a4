"""See a PyTorch model's graph in TensorBoard. Only the names in `__all__` are public."""

from __future__ import annotations

import importlib as _importlib
import typing as _typing

from ._trainers.fairseq import autoinstall as _autoinstall

if _typing.TYPE_CHECKING:
    from ._api import add_graph, record, trace
    from ._graph import Graph, load
    from ._leaks import check_leaks
    from ._trainers.fairseq.mixin import GraphLogTaskMixin

__all__ = ["Graph", "GraphLogTaskMixin", "add_graph", "check_leaks", "load", "record", "trace"]

_MODULES = {
    "Graph": "._graph",
    "GraphLogTaskMixin": "._trainers.fairseq.mixin",
    "add_graph": "._api",
    "check_leaks": "._leaks",
    "load": "._graph",
    "record": "._api",
    "trace": "._api",
}


def __getattr__(name: str) -> object:
    # Imported on first use, so that `load`, `show` and `export` start without torch.
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(_importlib.import_module(_MODULES[name], __name__), name)


def __dir__() -> list[str]:
    return list(__all__)


_autoinstall.install_with_fairseq()
