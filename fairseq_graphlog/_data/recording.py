"""What the recorder saw, in the order it happened: plain data, no tensors."""

from __future__ import annotations

import dataclasses
import functools
import operator
from dataclasses import dataclass, field
from enum import Enum, IntEnum
from typing import Hashable, Iterator, Sequence

from .graph import SLOTS, Box, Edge, Kind, ModuleInfo, Node
from .metrics import Metric
from .observations import Observations, UserLine
from .walk import Readers, readers_of

UNSEEN_DETACH = "unseen detach"  # the op of a cut that no function mode hears of


class Condition(IntEnum):
    """What a tensor holds: only zeros, finite values, an infinity, or a NaN. The worst counts."""

    ZERO = 0
    FINITE = 1
    INFINITE = 2
    NAN = 3


class Role(Enum):
    """What an op does with its values, where that is more than to compute."""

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
    location: str
    grad_enabled: bool
    differentiable: bool = False
    is_kernel: bool = False  # its work is done outside torch, as by a fused layer norm
    user_line: UserLine | None = None


@dataclass(eq=False, **SLOTS)
class RecordedNode(Node):
    """A node with what only the checks and the view need."""

    location: str = ""  # `source`, with the file's path inside its package
    user_line: UserLine | None = None  # None if the op ran in the user's own code
    layer: str = ""  # the name that its layer gives itself, if the model does not list that layer
    site: int = 0  # a hash of the op's name, its expression and the calls since its module's
    role: Role = Role.PLAIN
    is_summary: bool = False  # stands for many recorded ops
    writes: bool = False  # in place
    requires_grad: bool = False  # its result requires a gradient
    grad_enabled: bool = True
    is_unseen: bool = False  # a weight that may have been used where no op can be seen
    may_unpack: bool = False  # no hook packed what it saved, so a look at that runs no code
    is_dominated: bool = False  # by a few values of the batch, so that its size is withheld
    block: Block | None = None
    values: Condition | None = None
    gradient: Condition | None = None  # None if no gradient was seen to arrive

    @property
    def position(self) -> Hashable:
        """Finer than a line, and the same in each pass of a loop and in each process."""
        return self.site if self.kind is Kind.OP else self.parameter or self.path or self.name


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
    layer: str = ""  # the name that such a module gives itself
    passes: int = 0  # above zero if this is a folded loop
    made: tuple[int, ...] = ()  # the constants that it seems to have made, out of torch's sight


@dataclass
class Failure:
    """The exception that ended the step."""

    node: int
    error: str  # its type, and what of its text cannot be the batch's
    in_backward: bool
    operands: list[str]
    operand_devices: set[str]
    logged_error: str = ""  # with its own text, which no graph may hold


@dataclass(**SLOTS)
class BackwardOp:
    """One of autograd's functions that ran for a node, and the gradients that it gave."""

    node: int
    produced: Condition = Condition.ZERO
    rms: float = 0.0  # of the largest of them


@dataclass
class Recording:
    """One step, op by op. It can be pickled. Nothing after capture may change it."""

    nodes: list[RecordedNode] = field(default_factory=list)
    root: Call = field(default_factory=lambda: Call(""))
    modules: dict[str, ModuleInfo] = field(default_factory=dict)
    modules_run: set[str] = field(default_factory=set)
    # The nodes that were passed to each module that ran none of its list of layers.
    idle_list_inputs: dict[str, set[int]] = field(default_factory=dict)
    losses: list[Edge] = field(default_factory=list)
    backward_ops: list[BackwardOp] = field(default_factory=list)  # in the order they ran
    failure: Failure | None = None
    home_device: str = ""  # where most of the model was before the call
    unused_breaks_ddp: bool = False
    ignored_by_ddp: set[str] = field(default_factory=set)  # the names of weights
    overflow_is_absorbed: bool = False  # a loss scaler would skip the update and go on
    overflow_is_fatal: bool = False  # the trainer has met a NaN in this batch, and will stop
    backward_is_unwatched: bool = False
    cut_short_at: int | None = None
    metrics: dict[str, Metric] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    alerts: list[str] = field(default_factory=list)  # those of the notes that are logged too
    gaps: list[str] = field(default_factory=list)  # and those that say what was not checked
    # Why a subject of the checks, or a part of the model, was out of the probes' sight.
    unchecked: dict[str, str] = field(default_factory=dict)
    observations: Observations = field(default_factory=Observations)

    @property
    def is_whole_step(self) -> bool:
        """Tell whether a backward pass ran to its end, so that no gradient is still to come."""
        has_ended = self.failure is None and self.cut_short_at is None
        return bool(self.losses) and has_ended and not self.backward_is_unwatched

    @functools.cached_property
    def readers(self) -> Readers:
        """For each node, the nodes that read it. Not to be asked before the last node is added."""
        return readers_of(self.nodes)

    def note_gap(self, note: str) -> None:
        """Say that something could not be checked."""
        self.notes.append(note)
        self.gaps.append(note)

    def draft(self) -> Recording:
        """Return a copy for the view to work on. Its calls may be changed in place.

        Most nodes and modules stay as they are, so it shares those: change a node through `edit`,
        and replace a module's entry.
        """
        nodes, modules = self.nodes.copy(), self.modules.copy()
        return dataclasses.replace(self, nodes=nodes, modules=modules, root=_copy(self.root))

    def edit(self, index: int) -> RecordedNode:
        """Replace a node of a draft by a copy, and return that to be changed."""
        node = self.nodes[index] = RecordedNode(*_node_fields(self.nodes[index]))
        node.metrics = node.metrics.copy()
        return node


def nodes_under(item: Call | Box | int) -> list[int]:
    """Return the indices of the nodes in a call or a box, in their order there."""
    if isinstance(item, int):
        return [item]
    found = []
    pending: list[Call | Box | int] = [*reversed(item.children)]
    while pending:
        child = pending.pop()
        if isinstance(child, int):
            found.append(child)
        else:
            pending += child.children[::-1]
    return found


def calls_under(call: Call) -> Iterator[Call]:
    """Yield a call and all the calls inside it, in the order they began."""
    pending = [call]
    while pending:
        current = pending.pop()
        yield current
        for child in reversed(current.children):
            if isinstance(child, Call):
                pending.append(child)


_node_fields = operator.attrgetter(*(each.name for each in dataclasses.fields(RecordedNode)))
_call_fields = operator.attrgetter(*(each.name for each in dataclasses.fields(Call)))


def _copy(call: Call) -> Call:
    twin = Call(*_call_fields(call))
    twin.children = [each if isinstance(each, int) else _copy(each) for each in call.children]
    return twin


def output_node(
    recording: Recording, op: str, path: tuple[str, ...], edges: Sequence[Edge]
) -> RecordedNode:
    """Return an output that reads these tensors, and looks like the first."""
    index, slot = edges[0]
    source = recording.nodes[index]
    node = RecordedNode(op, Kind.OUTPUT, path[-1], tuple(dict.fromkeys(edges)), path=path)
    node.shapes, node.dtypes = source.shapes[slot : slot + 1], source.dtypes[slot : slot + 1]
    node.device = source.device
    return node
