"""See a PyTorch model's graph in TensorBoard. Only the names in `__all__` are public."""

from __future__ import annotations

import importlib as _importlib
import sys as _sys
import typing as _typing

if _typing.TYPE_CHECKING:
    from ._api import Graph, add_graph, record, trace
    from ._plugin.mixin import GraphLogTaskMixin

__all__ = ["Graph", "GraphLogTaskMixin", "add_graph", "record", "trace"]


def __getattr__(name: str) -> object:
    # Imported on first use, so that `show` and `export` start without torch.
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    home = "._plugin.mixin" if name == "GraphLogTaskMixin" else "._api"
    return getattr(_importlib.import_module(home, __name__), name)


def __dir__() -> list[str]:
    return list(__all__)


if _sys.modules.get("fairseq") is not None:
    _importlib.import_module("._plugin.install", __name__).install()
