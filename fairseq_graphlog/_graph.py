"""The public `Graph`, and `load`. Nothing here imports torch."""

from __future__ import annotations

import os
from pathlib import Path
from types import MappingProxyType
from typing import Any, Mapping

from ._data.findings import Finding
from ._data.graph import GraphData
from ._log import logger
from ._reports import files
from ._reports.diff import Change, changes, moved_numbers
from ._reports.events import writing
from ._reports.events.reading import read_graph
from ._reports.modules import ModuleRecord, module_records
from ._reports.picture import dot
from ._reports.table import text_table


class Graph:
    """What a model did in one call or step. `trace`, `add_graph`, `record` and `load` make it."""

    def __init__(self, _data: GraphData) -> None:
        self._data = _data
        self._modules: dict[str, ModuleRecord] | None = None

    @property
    def findings(self) -> tuple[Finding, ...]:
        """What is wrong, as frozen records."""
        return self._data.findings

    @property
    def modules(self) -> Mapping[str, ModuleRecord]:
        """Each module's numbers, in the order of `named_modules()`. "" is the model."""
        if self._modules is None:
            self._modules = module_records(self._data)
        return MappingProxyType(self._modules)

    def write(self, writer: Any, tag: str | None = None, step: int = 0) -> None:
        """Write to torch's or tensorboardX's SummaryWriter: as the run's graph, or under `tag`."""
        writing.check_destination(writer, tag, step)
        writing.write_graph(writer, self._data, step, as_run_graph=tag is None, tag=tag)

    def summary(self, depth: int | None = None) -> str:
        """Return a table with one row for each module, then the totals and the findings."""
        return text_table(self._data, _checked_depth(depth))

    def save(
        self, path: str | os.PathLike[str], depth: int | None = None, module: str | None = None
    ) -> None:
        """Write a picture, a page or the numbers, as the file's extension says."""
        files.save(self._data, _expanded(path), _checked_depth(depth), module)

    def diff(self, other: Graph, *, numbers: bool = False) -> tuple[Change, ...]:
        """Return what changed from this graph to the other, as frozen records; () if nothing.

        `numbers` adds the modules whose outputs, weights or gradients moved most.
        """
        if not isinstance(other, Graph):
            raise TypeError(f"other must be a Graph, as load returns, not {type(other).__name__}")
        moved = moved_numbers(self._data, other._data) if numbers else []
        return (*changes(self._data, other._data), *moved)

    def __reduce__(self) -> tuple[Any, ...]:
        return Graph, (self._data,)

    def __repr__(self) -> str:
        kind, nodes = self._data.modules[""].type, len(self._data.nodes)
        return f"<Graph of {kind}: {nodes} nodes, {len(self.findings)} findings>"

    def _repr_svg_(self) -> str | None:
        try:
            return files.content(self._data, "svg").decode()
        except dot.GraphvizError as error:
            logger.warning("%s", error)
            return None


def load(path: str | os.PathLike[str], step: int | None = None, tag: str | None = None) -> Graph:
    """Read the newest graph of a folder or an event file, or that of this step or tag."""
    if not isinstance(path, (str, os.PathLike)):
        raise TypeError(f"path must be a folder or an event file, not {type(path).__name__}")
    return Graph(read_graph(_expanded(path), step, tag))


def _expanded(path: str | os.PathLike[str]) -> Path:
    return Path(os.path.expanduser(path))


def _checked_depth(depth: int | None) -> int | None:
    if depth is not None and (type(depth) is not int or depth < 1):
        raise ValueError(f"depth must be None or a whole number from 1 up, not {depth!r}")
    return depth
