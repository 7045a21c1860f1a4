"""See a PyTorch model's graph in TensorBoard, and what is wrong with the model and where.

`trace` and `add_graph` call a model once, `record` records your own training step, `check_leaks`
looks for leaks, `compare` finds where two models disagree, and `load` reads a logged graph. Each
gives a `Graph`. `watch` follows a whole training, as in a notebook's cell. Importing the package
adds `--log-graph` to fairseq; the submodules `lightning` and `transformers` have callbacks. Only
these and the names in `__all__` are public.

Example:
    >>> import torch, fairseq_graphlog
    >>> model = torch.nn.Linear(4, 2)
    >>> with fairseq_graphlog.record(model) as recording:
    ...     model(torch.randn(3, 4)).square().mean().backward()
    >>> recording.graph.findings
    ()
"""

from __future__ import annotations

import importlib as _importlib
import typing as _typing

from ._training.fairseq import autoinstall as _autoinstall

if _typing.TYPE_CHECKING:
    from ._api import add_graph, check_leaks, compare, record, trace
    from ._graph import Graph, load
    from ._launch.watching import watch
    from ._training.fairseq.mixin import GraphLogTaskMixin

__all__ = [
    "Graph",
    "GraphLogTaskMixin",
    "add_graph",
    "check_leaks",
    "compare",
    "load",
    "record",
    "trace",
    "watch",
]

_MODULES = {
    "Graph": "._graph",
    "GraphLogTaskMixin": "._training.fairseq.mixin",
    "add_graph": "._api",
    "check_leaks": "._api",
    "compare": "._api",
    "load": "._graph",
    "record": "._api",
    "trace": "._api",
    "watch": "._launch.watching",
}


def __getattr__(name: str) -> object:
    # Imported on first use, so that `load`, `show` and `export` start without torch.
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(_importlib.import_module(_MODULES[name], __name__), name)


def __dir__() -> list[str]:
    return list(__all__)


_autoinstall.install_with_fairseq()
