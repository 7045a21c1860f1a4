"""What a check is, and how the problems that it finds are named, merged and made findings.

A check yields a `Problem` for each cause. Its kind is added here, and a comment may accept it.
"""

from __future__ import annotations

import collections
import itertools
from dataclasses import dataclass, replace
from typing import Callable, Iterable, Iterator, Mapping, NamedTuple, Sequence

from .._data.findings import (
    WARNING,
    Diagnosis,
    Doubt,
    Finding,
    accepted_at,
    register_kind,
)
from .._data.graph import Kind, Status, lineage
from .._data.messages import listed
from .._data.observations import Dropped
from .._data.recording import Block, RecordedNode, Recording
from .._data.updates import Line, OptimizerStep
from .._data.usage import detaches, parameter_usage

# A list of names in a message has at most this many names, and this many characters.
MAX_LISTED, MAX_WIDTH = 3, 70


class Culprit(NamedTuple):
    """The op that a finding blames."""

    module: str
    op: str = ""
    source: str = ""
    location: str = ""  # as a message gives it, with the file's path inside its package

    @property
    def text(self) -> str:
        op = ".data" if self.op == "data" else self.op
        where = f" in {self.module}" if self.module else ""
        return f"`{op}`{where} at {self.location}" if self.location else f"`{op}`{where}"


@dataclass(frozen=True)
class Problem:
    """A finding without its kind. Integers are nodes of the recording."""

    place: Culprit
    message: str
    causes: Sequence[int] = ()  # the ops to blame; the one that the message names comes first
    level: str = WARNING
    affected: Sequence[int] = ()  # the parameters that suffer from it
    names: Sequence[str] = ()  # of what is affected, if not the names of those parameters
    modules: Sequence[str] = ()  # all that it blames, if there are several
    logged: Sequence[Problem] | None = None  # what the log says, if that is less or more than this
    doubt: Doubt | None = None

    def diagnosis(self, recording: Recording, kind: str) -> Diagnosis:
        """Return the finding. It is info if a comment on its line accepts this kind."""
        module, op, source, location = self.place
        names = self.names or filter(None, (recording.nodes[i].parameter for i in self.affected))
        finding = Finding(
            kind,
            module,
            op,
            source=source,
            message=self.message,
            level=self.level,
            affected=tuple(names),
        )
        others = tuple(each for each in dict.fromkeys(self.modules) if each != module)
        found = Diagnosis(finding, tuple(self.causes), tuple(self.affected), other_modules=others)
        found = found._replace(doubt=self.doubt)
        if kind in accepted_at(location):
            found = found.accepted("a comment")
        if self.logged is None:
            return found
        excerpts = tuple(each.diagnosis(recording, kind).finding for each in self.logged)
        return found._replace(excerpts=excerpts)


FindProblems = Callable[[Recording], Iterable[Problem]]


@dataclass(frozen=True)
class Check:
    """Finds one kind of problem in a recording. No check depends on another."""

    kind: str
    subject: str | None  # which of `SUBJECTS` is left unchecked if it raises
    find: FindProblems

    def __call__(self, recording: Recording) -> list[Diagnosis]:
        return [each.diagnosis(recording, self.kind) for each in self.find(recording)]


def check(kind: str, *, subject: str | None) -> Callable[[FindProblems], Check]:
    """Make a function the check for a kind of finding, and register that kind."""
    return lambda find: Check(register_kind(kind), subject, find)


def diagnosis(
    recording: Recording,
    kind: str,
    place: Culprit,
    message: str,
    causes: Iterable[int] = (),
    level: str = WARNING,
    affected: Sequence[str] = (),
) -> Diagnosis:
    """Build a finding that comes from no check, such as a leak. `affected` holds names."""
    problem = Problem(place, message, tuple(causes), level=level, names=affected)
    return problem.diagnosis(recording, kind)


def at_line(
    kind: str,
    line: Line | None,
    message: str,
    update: int | None,
    *,
    level: str = WARNING,
    module: str = "",
    names: Sequence[str] = (),
    logged: str | None = None,
) -> Diagnosis:
    """Build a finding of a run, which has no nodes. A comment on its line may accept it."""
    op, source, location = line or Line()
    finding = Finding(kind, module, op, source, message, level, tuple(names), update)
    excerpts = None if logged is None else (replace(finding, message=logged),)
    found = Diagnosis(finding, excerpts=excerpts)
    return found.accepted("a comment") if kind in accepted_at(location) else found


def layers_of(weights: Sequence[str]) -> str:
    """List the modules of these weights for a message."""
    return shortened(list(dict.fromkeys(name.rpartition(".")[0] or name for name in weights)))


def where(line: Line | None) -> str:
    return f" at {line.location}" if line and line.location else ""


def culprit(recording: Recording, index: int, in_backward: bool = False) -> Culprit:
    """Name an op. In the backward pass, name any custom Function or checkpoint around it."""
    nodes, node = recording.nodes, recording.nodes[index]
    if not (in_backward and (block := backward_block(node))):
        return blame(node.layer or node.module or "", node.op, node)
    common = lineage(node.module or "")  # the modules that hold all of the block's ops
    for span in (range(index, -1, -1), range(index, len(nodes))):
        ops = (nodes[i] for i in span if nodes[i].kind is Kind.OP)
        for module in {op.module for op in itertools.takewhile(lambda op: op.block is block, ops)}:
            common = tuple(each for each in common if each in lineage(module or ""))
    return blame(common[0], block.name, block)


def blame(module: str, op: str, code: RecordedNode | Block | Dropped) -> Culprit:
    """Name a line. For a library's, name the user's too, which a comment can be put on."""
    user = code.user_line
    if user is None or user.location == code.location:
        return Culprit(module, op, code.source, location=code.location)
    return Culprit(module, op, *user.beside(code.location))


def home_of(recording: Recording, weight: int) -> str:
    """Name a weight's module. A model that does not list its layers may hold their weights."""
    layers = (recording.nodes[each].layer for each in recording.readers[weight])
    return next(layers, "") or recording.nodes[weight].module or ""


def backward_block(node: RecordedNode) -> Block | None:
    """Return the custom Function whose one backward pass takes the place of this op's."""
    return node.block if node.block and node.block.grad_enabled and not detaches(node) else None


def line_key(location: str) -> tuple[str, frozenset[str]]:
    """Identify a line. One in another file of the same name may differ in its comment."""
    return location, accepted_at(location)


def merge_op_problems(problems: Iterable[Problem]) -> Iterator[Problem]:
    """Give one problem for each line of code, with the first message and the causes of all."""
    groups = collections.defaultdict(list)
    for problem in problems:
        groups[problem.place.op, line_key(problem.place.location), problem.level].append(problem)
    for group in groups.values():
        message, modules = group[0].message, list(dict.fromkeys(x.place.module for x in group))
        if len(modules) > 1:
            message += f" (likewise in {more_modules(len(modules) - 1)})"
        causes = list(dict.fromkeys(index for each in group for index in each.causes))
        yield replace(group[0], message=message, causes=causes, modules=modules)


class StepProblem(NamedTuple):
    """A problem at an optimizer's step. The message has the fields `{weights}` and `{step}`."""

    step: OptimizerStep
    message: str
    affected: Sequence[int]
    level: str = WARNING
    doubt: Doubt | None = None


def merge_step_problems(recording: Recording, problems: Iterable[StepProblem]) -> Iterator[Problem]:
    """Give one problem for each line that calls `step`, on however many optimizers."""
    groups = collections.defaultdict(list)
    for problem in problems:
        if problem.affected:
            groups[line_key(problem.step.location), problem.level].append(problem)
    for group in groups.values():
        step, message, _, level, doubt = group[0]
        affected = sorted({index for each in group for index in each.affected})
        owners = name_owners(recording, affected)
        call = Culprit("", "backward" if step.is_by_hand else "step", step.source, step.location)
        message = message.replace("{step}", "the update after " * step.is_by_hand + call.text)
        message = message.replace("{weights}", shortened([x or "the model" for x in owners]))
        module = owners[0] if len(owners) == 1 and owners[0] in recording.modules else ""
        place = call._replace(module=module)
        yield Problem(place, message, level=level, affected=affected, doubt=doubt)


def more_modules(count: int) -> str:
    return f"{count:,} more modules" if count > 1 else "1 more module"


def name_owners(
    recording: Recording, parameters: Sequence[int], usage: Mapping[int, Status] | None = None
) -> list[str]:
    """Name these parameters briefly, by the largest modules that hold no others that matter."""
    chosen, usage = set(parameters), usage or parameter_usage(recording)
    are_unused = usage.get(parameters[0]) is Status.NOT_RUN
    holding_others = {
        module
        for index, status in usage.items()
        if index not in chosen
        if status is not Status.NOT_RUN or (are_unused and recording.nodes[index].requires_grad)
        for module in lineage(home_of(recording, index))
    }
    names = []
    for index in parameters:
        owners = [x for x in lineage(home_of(recording, index)) if x not in holding_others]
        names.append(owners[-1] if owners else recording.nodes[index].parameter or "")
    return list(dict.fromkeys(names))


def owners_text(recording: Recording, parameters: Sequence[int]) -> str:
    """List the `name_owners` of these parameters for a message."""
    return shortened([name or "the model" for name in name_owners(recording, parameters)])


def shortened(names: Sequence[str], limit: int = MAX_LISTED, width: int = MAX_WIDTH) -> str:
    """List the first name and as many more as fit in `width` characters, and count the rest."""
    lengths = itertools.accumulate(len(name) + 2 for name in names[:limit])
    return listed(names, max(sum(length <= width for length in lengths), 1))
