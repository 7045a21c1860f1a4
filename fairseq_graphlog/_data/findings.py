"""What the checks report: findings, their kinds, and what was left unchecked."""

from __future__ import annotations

import re
from dataclasses import dataclass, replace
from enum import Enum
from typing import Iterable, NamedTuple

from .messages import InputError

WARNING = "warning"
INFO = "info"


@dataclass(frozen=True)
class Finding:
    """One problem that was found in the model, and where. See `Graph.findings`.

    Attributes:
        kind: The stable name of the problem, such as "no gradient" or "NaN".
        module: The module to blame, as in `named_modules()`. "" is the model, or code outside it.
            A layer that is not listed there goes by its own `name`.
        op: The op to blame, such as "detach", or "" if no single op is.
        source: The file and line of that op, such as "model.py:32", or "". For an op of an
            installed library, it is your own line behind it.
        message: What was observed, where, and what to do. Its wording may change.
        level: "warning", or "info" for what may be intended.
        affected: The full names of all the parameters that the problem affects.
        update: In a training run, the number of updates before it was first seen. Else None.

    Example:
        >>> import torch, fairseq_graphlog
        >>> model = torch.nn.Linear(4, 2)
        >>> with fairseq_graphlog.record(model) as recording:
        ...     model(torch.ones(3, 4)).mul(0).sum().backward()
        >>> [(each.kind, each.op, each.affected) for each in recording.graph.findings]
        [('zero gradient', 'mul', ('weight', 'bias'))]
    """

    kind: str
    module: str
    op: str
    source: str
    message: str
    level: str = WARNING
    affected: tuple[str, ...] = ()
    update: int | None = None


def has_same_cause(one: Finding, other: Finding) -> bool:
    """Not by message: it may hold numbers, and LayerDrop changes which layer is named first."""
    has_place = one.op or one.affected or other.op or other.affected
    if one.kind == "spike" or (one.kind == "no update" and not has_place):  # they are of the run
        return (one.kind, one.update) == (other.kind, other.update)
    return (one.kind, one.op, one.source) == (other.kind, other.op, other.source) and (
        one.module == other.module or not {*one.affected}.isdisjoint(other.affected)
    )


def is_new(finding: Finding, earlier: Iterable[Finding]) -> bool:
    """A warning is new after the same as info."""
    covering = (each for each in earlier if each.level in (finding.level, WARNING))
    return not any(has_same_cause(finding, each) for each in covering)


class Doubt(Enum):
    """What the rest of a run can tell of a warning from one update."""

    GRADIENT = "whether the gradient stays zero"
    ZERO_TERM = "the same for a term of the loss that is zero, as a margin is once it is satisfied"
    ZERO_FACTOR = "whether a factor of the loss stays zero, such as the advantages of a policy"
    LEFT_OUT = "whether the loss ever reads this part of a result, such as a later task's head"
    RATE = "whether the learning rate stays as tiny"
    MODE = "when eval mode began"


class Lead(NamedTuple):
    """Something that the numbers of a run have shown."""

    topic: str  # with the update, it makes the tag of its graph
    update: int  # at which it began
    finding: Finding | None = None
    otherwise: Finding | None = None  # what to say if no recording can look into it
    is_recorded: bool = True  # the next update is to be
    delay: int = 0  # of that recording, in updates: with 1, it is compared with the one before
    overflow_is_fatal: bool = False  # in it
    about: tuple[str, ...] = ("",)  # it is new if one of these is, for its topic


class Diagnosis(NamedTuple):
    """A finding, with its nodes as indices into the recording."""

    finding: Finding
    causes: tuple[int, ...] = ()  # the ops to blame; the one that the message names comes first
    affected: tuple[int, ...] = ()  # the affected parameters
    other_modules: tuple[str, ...] = ()  # those that it blames besides the finding's own
    is_accepted: bool = False
    excerpts: tuple[Finding, ...] | None = None  # what is logged, if that is less or more than it
    doubt: Doubt | None = None

    @property
    def logged(self) -> tuple[Finding, ...]:
        """What the log and the report of `check` say of it."""
        return (self.finding,) if self.excerpts is None else self.excerpts

    def accepted(self, by: str) -> Diagnosis:
        """Return the same as info, with a message that says what accepted it."""

        def as_info(finding: Finding) -> Finding:
            return replace(finding, message=f"accepted by {by}: {finding.message}", level=INFO)

        excerpts = self.excerpts and tuple(map(as_info, self.excerpts))
        return self._replace(finding=as_info(self.finding), excerpts=excerpts, is_accepted=True)


class CommentedLocation(str):
    """A `file:line` whose statement has a `# graphlog: ignore[...]` comment.

    The kinds travel with the text, since that alone cannot tell two files of one name apart.
    """

    kinds: frozenset[str]


def accepted_at(location: str) -> frozenset[str]:
    """Return the kinds that a comment accepts at this `file:line`."""
    return location.kinds if isinstance(location, CommentedLocation) else frozenset()


# The kinds that an option or a comment can accept. Each check adds its own when `_checks` is
# imported. Listed here are only those of the extra passes and of the check
# of a fairseq job, whose code cannot be imported without torch.
KINDS = [
    "batch leak",
    "decoding differs",
    "differs",
    "future leak",
    "no checkpoint",
    "padding leak",
]
FATAL_KINDS = ("NaN", "failed")  # those that explain why a step died
QUOTES = "\"'`\u2018\u2019\u201c\u201d"


def register_kind(kind: str) -> str:
    """Add a kind to `KINDS`, in alphabetical order, and return it."""
    KINDS[:] = sorted({*KINDS, kind}, key=str.lower)
    return kind


def parse_kind(text: str) -> str:
    """Return the kind for `no gradient`, `No-Gradient` or `"no_gradient"`."""
    for kind in KINDS:
        if kind.lower() == _words(text):
            return kind
    kinds = ", ".join(KINDS)
    raise InputError(f"{text.strip()!r} is not a kind of finding. The kinds are: {kinds}")


def is_kind(text: str) -> bool:
    return _words(text) in map(str.lower, KINDS)


def _words(text: str) -> str:
    return " ".join(re.sub(f"[-_\u2010-\u2015{QUOTES}]", " ", text).lower().split())


# What the checks of a recorded training step are about.
GRADIENTS, OPTIMIZER, LOSS, MODES, SCALE = "gradients", "optimizer", "loss", "modes", "scale"
SUBJECTS = (GRADIENTS, OPTIMIZER, LOSS, MODES, SCALE)


class Coverage(NamedTuple):
    """One subject, such as "padding leak", and how it was checked or why it was not."""

    what: str
    is_checked: bool
    detail: str
    is_open: bool = False  # it was not checked, though in another run or model it would be

    @property
    def line(self) -> str:
        return f"{'Checked' if self.is_checked else 'Not checked'}: {self.what} ({self.detail})."


def checked(what: str, detail: str) -> Coverage:
    return Coverage(what, True, detail)


def not_checked(what: str, why: str, by_design: bool = False) -> Coverage:
    """`by_design` is for what no check ever looks at. It does not count as left open."""
    return Coverage(what, False, why, is_open=not by_design)
