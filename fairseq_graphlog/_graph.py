"""The public `Graph`, and `load`. Nothing here imports torch."""

from __future__ import annotations

import os
from pathlib import Path
from types import MappingProxyType
from typing import Any, Mapping

from ._data.findings import Finding
from ._data.graph import GraphData
from ._data.run import CURVES
from ._log import logger
from ._reports import files
from ._reports.diff import Change, changes, moved_numbers
from ._reports.events import writing
from ._reports.events.reading import read_graph
from ._reports.picture.dot import GraphvizError
from ._reports.table import ModuleRecord, module_records, text_table


class Graph:
    """The ops, modules and findings of one model call or training step.

    Get one from `trace`, `add_graph`, `record`, `check_leaks`, `compare` or `load`, not by calling
    the class. It holds no tensors and can be pickled. A notebook shows it as a picture.

    Example:
        >>> import torch, fairseq_graphlog
        >>> fairseq_graphlog.trace(torch.nn.Linear(4, 2), torch.ones(3, 4))
        <Graph of Linear: 5 nodes, 0 findings>
    """

    def __init__(self, _data: GraphData) -> None:
        self._data = _data
        self._modules: dict[str, ModuleRecord] | None = None

    @property
    def findings(self) -> tuple[Finding, ...]:
        """The problems that the checks found, as a tuple of frozen records.

        Each has `kind`, `level` ("warning" or "info"), `module`, `op`, `source` (file and line),
        `message`, `affected` (the names of parameters), and `update` (None outside a run).

        Example:
            >>> import torch, fairseq_graphlog
            >>> model = torch.nn.Linear(4, 2)
            >>> with fairseq_graphlog.record(model) as recording:
            ...     (0 * model(torch.ones(3, 4))).sum().backward()
            >>> [each.kind for each in recording.graph.findings]
            ['zero gradient']
        """
        return self._data.findings

    @property
    def modules(self) -> Mapping[str, ModuleRecord]:
        """A read-only mapping from each module's name to its numbers. "" is the model itself.

        The order is that of `named_modules()`. A record includes the module's children, and has
        fields such as `parameters`, `flops` and `forward_ms`. What was not measured is None.

        Example:
            >>> import torch, fairseq_graphlog
            >>> graph = fairseq_graphlog.trace(torch.nn.Linear(4, 2), torch.ones(3, 4))
            >>> graph.modules[""].parameters, graph.modules[""].flops
            (10, 48)
        """
        if self._modules is None:
            self._modules = module_records(self._data)
        return MappingProxyType(self._modules)

    @property
    def curves(self) -> Mapping[str, Mapping[str, list[tuple[int, float]]]]:
        """The curves of the run that the graph was loaded from, as lists of `(step, value)`.

        The keys are "gradient_rms", "update_ratio" and "weight_rms", and then the layers' names.
        The steps are those of the trainer's own scalars. Outside a run there are no layers.

        Example:
            >>> import torch, fairseq_graphlog
            >>> graph = fairseq_graphlog.trace(torch.nn.Linear(4, 2), torch.ones(3, 4))
            >>> graph.curves["gradient_rms"]
            {}
        """
        curves = self._data.run.curves if self._data.run else {}
        return {x: {name: list(each) for name, each in curves.get(x, {}).items()} for x in CURVES}

    def write(self, writer: Any, tag: str | None = None, step: int = 0) -> None:
        """Write the graph to TensorBoard.

        Args:
            writer: A `SummaryWriter` of torch or tensorboardX.
            tag: Write one more graph under this name, instead of the run's main graph.
            step: The global step. TensorBoard shows the main graph with the highest one.

        Example:
            >>> import tensorboardX, torch, fairseq_graphlog
            >>> graph = fairseq_graphlog.trace(torch.nn.Linear(4, 2), torch.ones(3, 4))
            >>> with tensorboardX.SummaryWriter("runs/example") as writer:
            ...     graph.write(writer, tag="linear")
        """
        writing.check_destination(writer, tag, step)
        writing.write_graph(writer, self._data, step, as_run_graph=tag is None, tag=tag)

    def summary(self, depth: int | None = None) -> str:
        """Return a text table with one row for each module, then the totals and the findings.

        Args:
            depth: How many levels of modules to list. By default, all.

        Example:
            >>> import torch, fairseq_graphlog
            >>> graph = fairseq_graphlog.trace(torch.nn.Linear(4, 2), torch.ones(3, 4))
            >>> print(graph.summary(depth=1))  # doctest: +ELLIPSIS
            Module ...
        """
        return text_table(self._data, _checked_depth(depth))

    def save(
        self, path: str | os.PathLike[str], depth: int | None = None, module: str | None = None
    ) -> None:
        """Save the graph in the format that the file's extension names.

        Args:
            path: A picture (.svg, .png or .pdf, which need Graphviz, or .dot), a self-contained
                page (.html), or data (.json or .csv).
            depth: How many levels of modules to open or list. By default a picture opens each
                repeated layer once, and data lists all.
            module: Save only this module, such as "encoder.layers.0".

        Example:
            >>> import torch, fairseq_graphlog
            >>> graph = fairseq_graphlog.trace(torch.nn.Linear(4, 2), torch.ones(3, 4))
            >>> graph.save("model.html")
        """
        files.save(self._data, _expanded(path), _checked_depth(depth), module)

    def diff(self, other: Graph, *, numbers: bool = False) -> tuple[Change, ...]:
        """Compare modules, weights, ops, settings and findings with those of another graph.

        Args:
            other: The graph after the change.
            numbers: Also list the modules whose outputs, weights or gradients changed most.

        Returns:
            A tuple of frozen records with `module` and `message`, empty if nothing changed.
            Where a module's ops changed, the message goes on with the lines of a unified diff.

        Example:
            >>> import torch, fairseq_graphlog
            >>> graph = fairseq_graphlog.trace(torch.nn.Linear(4, 2), torch.ones(3, 4))
            >>> wider = fairseq_graphlog.trace(torch.nn.Linear(4, 8), torch.ones(3, 4))
            >>> graph.diff(wider)[0].message
            'bias [2] -> [8], weight [2, 4] -> [8, 4]'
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
        except GraphvizError as error:
            logger.warning("%s", error)
            return None


def load(path: str | os.PathLike[str], step: int | None = None, tag: str | None = None) -> Graph:
    """Read a graph from TensorBoard event files, without importing torch.

    Args:
        path: A log folder with one run that holds a graph, or an event file.
        step: Read the graph of this step. By default, the one that was written last, with
            the warnings of its whole run.
        tag: Read the graph under this tag, such as "update_9".

    Returns:
        The `Graph`.

    Example:
        >>> import tensorboardX, torch, fairseq_graphlog
        >>> with tensorboardX.SummaryWriter("runs/example") as writer:
        ...     _ = fairseq_graphlog.add_graph(writer, torch.nn.Linear(4, 2), torch.ones(3, 4))
        >>> fairseq_graphlog.load("runs/example").modules[""].type
        'Linear'
    """
    if not isinstance(path, (str, os.PathLike)):
        raise TypeError(f"path must be a folder or an event file, not {type(path).__name__}")
    return Graph(read_graph(_expanded(path), step, tag))


def _expanded(path: str | os.PathLike[str]) -> Path:
    return Path(os.path.expanduser(path))


def _checked_depth(depth: int | None) -> int | None:
    if depth is not None and (type(depth) is not int or depth < 1):
        raise ValueError(f"depth must be None or a positive integer, not {depth!r}")
    return depth
