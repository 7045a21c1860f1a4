"""The graph as it is drawn and stored: plain data, no tensors."""

from __future__ import annotations

import functools
import sys
from dataclasses import dataclass, field
from enum import Enum
from typing import Hashable, Optional, Sequence, Tuple

from .arguments import NO_ARGUMENTS, Arguments
from .findings import Finding
from .metrics import Metric

Edge = Tuple[int, int]  # a node's index, and which of its outputs
Shape = Optional[Tuple[int, ...]]  # None for a tensor that has no single shape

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
    NOT_FINITE = "not finite"  # it was spoiled by the NaN or the infinity of another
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


_STATUS_RANKS = {status: rank for rank, status in enumerate(Status)}


class BoxKind(str, Enum):
    """What a box stands for."""

    MODULE = "module"  # one call of a module
    CONTAINER = "container"  # a module that is not called itself, such as a ModuleList
    FUNCTION = "function"
    LOOP = "loop"
    GROUP = "group"
    BOOKKEEPING = "bookkeeping"


@dataclass(eq=False, **SLOTS)
class Node:
    """An op, or a tensor that no op made."""

    op: str
    kind: Kind = Kind.OP
    name: str = ""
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

    @property
    def position(self) -> Hashable:
        """Where in the source the op is: its line, or for a tensor that no op made, its name."""
        return self.source if self.kind is Kind.OP else self.parameter or self.name


@dataclass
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
    metrics: dict[str, float] = field(default_factory=dict)  # those that are not sums


@dataclass
class BoxInfo:
    """A scope of the drawing."""

    kind: BoxKind
    label: str
    module: str | None = None


@dataclass
class GraphData:
    """All that a report is made from."""

    nodes: list[Node]
    modules: dict[str, ModuleInfo]  # in the order of named_modules()
    boxes: dict[str, BoxInfo]  # by scope name
    findings: tuple[Finding, ...] = ()
    cut_short_at: int | None = None
    metrics: dict[str, Metric] = field(default_factory=dict)  # those that were measured
    notes: tuple[str, ...] = ()  # on how far the numbers can be trusted
    title: str = ""  # which step this is, as in "update 10"
    gaps: tuple[str, ...] = ()  # those of the notes that say what could not be checked
    is_first_release: bool = False  # recorded by release 0.1, which showed wrappers and all numbers


@functools.lru_cache(maxsize=4096)
def lineage(module: str) -> tuple[str, ...]:
    """Return a module's name, then its parent's, and so on up to the root's ""."""
    return (module, *lineage(module.rpartition(".")[0])) if module else ("",)


def format_shape(shape: Shape) -> str:
    return "[?]" if shape is None else f"[{', '.join(map(str, shape))}]"
