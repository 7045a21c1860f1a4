"""The graph as it is drawn and stored, with its ops' arguments: plain data, no tensors."""

from __future__ import annotations

import functools
import sys
from dataclasses import dataclass, field
from enum import Enum
from typing import Any, Hashable, Iterator, Mapping, NamedTuple, Optional, Sequence, Tuple, Union

from .findings import Diagnosis, Finding
from .metrics import Metric
from .run import Run


class Slice(NamedTuple):
    """A slice in an index. A bound is "" if it was left out."""

    start: Any
    stop: Any
    step: Any = ""


class Argument(NamedTuple):
    """One argument. An index, as of `x[0, 1:]`, is one unnamed tuple.

    The value is a bool, a number, a string, or a tuple of those and of slices. None stands for a
    number that is withheld, since it may come from the batch.
    """

    name: str  # "" if torch does not tell it
    value: Any

    def __str__(self) -> str:
        text = format_argument(self.value)
        return f"{self.name}={text}" if self.name else text


class Arguments(Tuple[Argument, ...]):
    """An op's arguments. Ops that were called alike share one of these."""

    @functools.cached_property
    def text(self) -> str:
        """As in `p=0.1, dim=-1, size=[?, 4]`."""
        return ", ".join(map(str, self))

    def __str__(self) -> str:
        return self.text


NO_ARGUMENTS = Arguments()


def format_argument(value: Any) -> str:
    if isinstance(value, Slice):
        return ":".join(map(format_argument, value if value.step != "" else value[:2]))
    if isinstance(value, tuple):
        return f"[{', '.join(map(format_argument, value))}]"
    if isinstance(value, float):
        return f"{value:g}"
    return "?" if value is None else str(value)


Edge = Tuple[int, int]  # a node's index, and which of its outputs
Shape = Optional[Tuple[int, ...]]  # None for a tensor that has no single shape

RETURNED = "returned"  # the op of an output that only names a result on its way to the loss
NEXT_PASS = "next_pass"  # the op of a back edge

# For the dataclasses that a step makes by the thousand.
SLOTS = {"slots": True} if sys.version_info >= (3, 10) else {}


class Kind(str, Enum):
    """What a node stands for."""

    OP = "op"
    INPUT = "input"
    OUTPUT = "output"
    PARAMETER = "parameter"
    CONSTANT = "constant"  # a buffer, or any other tensor that no recorded op made
    MODULE = "module"  # stands for a module that did not run and has no parameters


class Status(str, Enum):
    """A node's colour, in rising order of importance: of several, the last wins."""

    OK = "ok"
    FROZEN = "frozen"
    NOT_RUN = "not run"
    NOT_FINITE = "not finite"  # another node's NaN or infinity reached it
    ZERO_GRADIENT = "zero gradient"
    NO_GRADIENT = "no gradient"
    NAN = "NaN"
    FAILED = "failed"

    @property
    def rank(self) -> int:
        return _STATUS_RANKS[self]

    @property
    def is_fault(self) -> bool:
        return self.rank > Status.NOT_RUN.rank


_WEIGHTS = (Kind.PARAMETER, Kind.CONSTANT)
_STATUS_RANKS = {status: rank for rank, status in enumerate(Status)}


class BoxKind(str, Enum):
    """What a box stands for."""

    MODULE = "module"  # one call of a module
    CONTAINER = "container"  # a module that is not called itself, such as a ModuleList
    FUNCTION = "function"
    LOOP = "loop"
    GROUP = "group"  # ops that belong together for another reason, such as the criterion's
    BOOKKEEPING = "bookkeeping"  # ops that feed no result


@dataclass(eq=False, **SLOTS)
class Node:
    """An op, or a tensor that no op made. Its id is its index, and its place is in a `Box`."""

    op: str
    kind: Kind = Kind.OP
    name: str = ""  # of a tensor, as in `weight`. It need not be unique. Most ops have none
    inputs: Sequence[Edge] = ()
    shapes: tuple[Shape, ...] = ()
    dtypes: tuple[str, ...] = ()
    device: str = ""
    module: str | None = None  # None outside the model
    parameter: str | None = None
    source: str = ""
    arguments: Arguments = NO_ARGUMENTS
    uncounted: bool = False  # heavy, but its FLOPs are not known
    inferred: bool = False
    repeats: int = 1
    status: Status = Status.OK
    causes: tuple[int, ...] = ()  # the findings that blame it, by their position
    metrics: dict[str, float] = field(default_factory=dict)
    path: tuple[str, ...] = ()  # of an input or an output, inside the batch or the result
    operands: tuple[int, ...] = ()  # positions in `inputs`, if the op reads a tensor twice

    @property
    def is_used_weight(self) -> bool:
        """Tell whether this is a parameter or a constant that the step used."""
        return self.kind in _WEIGHTS and self.status is not Status.NOT_RUN

    @property
    def is_back_edge(self) -> bool:
        """Tell whether this node hands a tensor from one pass of a folded loop to the next."""
        return self.op == NEXT_PASS and self.kind is Kind.OP

    def shape_of(self, slot: int) -> Shape:
        """Return the shape of one of its outputs, if that is known."""
        return self.shapes[slot] if slot < len(self.shapes) else None

    @property
    def position(self) -> Hashable:
        """Where in the source the op is: its line, or for a tensor that no op made, its name."""
        if self.kind is Kind.OP:
            return self.source.rpartition("/")[2]  # files up to release 0.2 have no folders
        return self.parameter or self.path or self.name


@dataclass(**SLOTS)
class ModuleInfo:
    """What is known of one module itself, without those under it."""

    type: str
    output_shape: Shape = None
    parameters: int = 0  # a tied weight belongs to its first owner
    trainable: int = 0
    is_companion: bool = False  # trained with the model but no part of it, as a criterion
    status: Status = Status.OK
    wrapped_name: str = ""  # as named_modules() spells it, if that holds wrappers
    is_sharded: bool = False  # the statistics of its weights are of one rank's part
    is_unseen: bool = False  # it ran in another thread, or may have in a compiled function
    unmeasured: tuple[str, ...] = ()  # metrics whose sum would mislead, as inside compiled code
    tied_to: tuple[str, ...] = ()  # its weights that have another first owner
    inputs: dict[str, int] = field(default_factory=dict)  # its first call's nodes, by argument
    # What that call returned, unless it is one bare tensor: `0 (logits)`, `1/attn`.
    outputs: dict[str, Edge] = field(default_factory=dict)
    metrics: dict[str, float] = field(default_factory=dict)  # those that are not sums


@dataclass(eq=False, **SLOTS)
class Box:
    """A part of the graph, such as one call of a module, with what lies directly in it."""

    label: str
    kind: BoxKind
    children: list[Child] = field(default_factory=list)  # boxes, and the indices of nodes
    module: str | None = None
    has_modules: bool = field(init=False)  # it is a module's box, or contains one

    def __post_init__(self) -> None:
        self.has_modules = self.kind is BoxKind.MODULE or any(map(has_modules, self.children))

    def walk(self) -> list[Box]:
        """Return this box and all the boxes inside it, each before its own."""
        found, pending = [], [self]
        while pending:
            found.append(box := pending.pop())
            for child in reversed(box.children):
                if isinstance(child, Box):
                    pending.append(child)
        return found

    def parents(self) -> dict[Child, Box]:
        """Return, for each box and node inside this box, the box that it lies directly in."""
        return {child: box for box in self.walk() for child in box.children}


Child = Union[Box, int]


def has_modules(child: Child) -> bool:
    return isinstance(child, Box) and child.has_modules


def enclosing(parents: Mapping[Child, Box], child: Child) -> Iterator[Box]:
    """Yield the boxes around a child, from the innermost out."""
    while child in parents:
        child = parents[child]
        yield child


@dataclass
class GraphData:
    """All that a report is made from."""

    nodes: list[Node]  # in the order of the tree
    modules: dict[str, ModuleInfo]  # in the order of named_modules()
    root: Box  # the model. It holds the inputs and outputs directly
    findings: tuple[Finding, ...] = ()
    cut_short_at: int | None = None
    metrics: dict[str, Metric] = field(default_factory=dict)  # those that were measured
    notes: tuple[str, ...] = ()  # on how far the numbers can be trusted
    title: str = ""  # which step this is, as in "update 10"
    gaps: tuple[str, ...] = ()  # those of the notes that say what could not be checked
    has_grouped_order: bool = False  # up to release 0.2, a file has a box's ops group by group
    has_operands: bool = True  # up to release 0.3, a file lacks `Node.operands`
    update: int | None = None  # of its run, if a trainer recorded it
    run: Run | None = field(default=None, compare=False)  # it is stored apart from the graph
    # Only the graph of a step that was just recorded has these two. They are not stored.
    diagnoses: tuple[Diagnosis, ...] = field(default=(), compare=False)
    unchecked: dict[str, str] = field(default_factory=dict, compare=False)  # what, and why

    @property
    def has_failed(self) -> bool:
        """Tell whether this step raised, as opposed to another of its run."""
        failures = (each for each in self.findings if each.kind == Status.FAILED.value)
        return any(each.update in (None, self.update) for each in failures)

    @property
    def logged_findings(self) -> list[Finding]:
        return [finding for each in self.diagnoses for finding in each.logged]


def unread_inputs(graph: GraphData) -> list[int]:
    """Return the inputs whose values no op read, if the whole step was seen."""
    nodes = graph.nodes
    is_partly_unseen = any(info.is_unseen for info in graph.modules.values())
    if graph.has_failed or is_partly_unseen or graph.cut_short_at is not None:
        return []
    ends = (child for child in graph.root.children if isinstance(child, int))
    unread = {index: None for index in ends if nodes[index].kind is Kind.INPUT}
    for node in nodes:
        if not unread:  # most inputs are read early
            break
        for source, _ in node.inputs:
            unread.pop(source, None)
    return list(unread)


@functools.lru_cache(maxsize=4096)
def lineage(module: str) -> tuple[str, ...]:
    """Return a module's name, then its parent's, and so on up to the root's ""."""
    return (module, *lineage(module.rpartition(".")[0])) if module else ("",)


def format_shape(shape: Shape) -> str:
    return "[?]" if shape is None else f"[{', '.join(map(str, shape))}]"
