"""What the recorder saw, in the order it happened: plain data, no tensors."""

from __future__ import annotations

from dataclasses import dataclass, field
from enum import Enum, IntEnum

from ._graph import SLOTS, Edge, ModuleInfo, Node


class Level(IntEnum):
    """The most remarkable value in a tensor."""

    ZERO = 0
    FINITE = 1
    INFINITE = 2
    NAN = 3


class Role(Enum):
    PLAIN = "plain"
    DETACH = "detach"
    EXIT = "exit"  # hands its values to Python or numpy
    IDENTITY = "identity"  # stands for a module that handed its input back
    UNINITIALISED = "uninitialised"
    OPAQUE = "opaque"  # stands for ops that could not be seen


@dataclass(eq=False)
class Block:
    """One call of a custom autograd Function, such as a reentrant checkpoint.

    Its ops run with autograd off, yet gradients pass through it as a whole.
    """

    name: str
    source: str
    grad_enabled: bool
    differentiable: bool = False


@dataclass(eq=False, **SLOTS)
class TapeNode(Node):
    """A node with what only the analysis needs. `name` is not yet scoped."""

    path: tuple[str, ...] = ()  # of an input or an output, inside the batch or the result
    site: int = 0  # equal for ops made by the same code through the same calls
    role: Role = Role.PLAIN
    is_summary: bool = False  # stands for many recorded ops
    tracked: bool = False  # autograd follows its result
    grad_enabled: bool = True
    block: Block | None = None
    value_level: Level | None = None
    gradient_level: Level | None = None  # None if no gradient was seen to arrive


@dataclass(eq=False, **SLOTS)
class Call:
    """One call of a module or a Python function. Children are calls and node indices."""

    name: str
    site: int = 0
    children: list[Call | int] = field(default_factory=list)
    module: str | None = None  # set if this call entered one of the model's modules
    route: tuple[str, ...] = ()  # the attributes that lead there from the caller
    through_forward: bool = False
    is_unit: bool = False  # a module outside the model, or an autograd Function
    passes: int = 0  # above zero if this is a folded loop


@dataclass
class Failure:
    node: int
    error: str
    in_backward: bool
    operands: list[str]
    operand_devices: set[str]


@dataclass
class BackwardStep:
    """The gradients that went into and came out of one step of a node's backward pass."""

    node: int
    received: Level = Level.ZERO
    produced: Level = Level.ZERO


@dataclass
class Tape:
    nodes: list[TapeNode] = field(default_factory=list)
    root: Call = field(default_factory=lambda: Call(""))
    modules: dict[str, ModuleInfo] = field(default_factory=dict)
    modules_run: set[str] = field(default_factory=set)
    handed: dict[str, set[int]] = field(default_factory=dict)  # to each module with layers
    losses: list[Edge] = field(default_factory=list)
    backward_steps: list[BackwardStep] = field(default_factory=list)
    failure: Failure | None = None
    home_device: str = ""  # where most of the model was before the call
    unused_breaks_ddp: bool = False
    looked_for_nans: bool = False
    cut_short_at: int | None = None
