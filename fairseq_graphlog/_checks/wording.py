"""Builds findings: names the op to blame and the affected parameters, and merges repeats."""

from __future__ import annotations

import collections
import itertools
from typing import Iterable, Iterator, Mapping, NamedTuple, Sequence

from .._data.findings import WARNING, Diagnosis, Finding, accepts
from .._data.graph import Kind, Status, lineage
from .._data.messages import listed
from .._data.recording import Block, RecordedNode, Recording
from .._data.updates import OptimizerStep
from .._data.usage import detaches, parameter_usage

MAX_LISTED = 3
_MAX_WIDTH = 70  # characters of a list of names


class Culprit(NamedTuple):
    """The op that a finding blames."""

    module: str
    op: str = ""
    source: str = ""
    location: str = ""  # `source`, with the file's path inside its package

    @property
    def text(self) -> str:
        op = ".data" if self.op == "data" else self.op
        where = f" in {self.module}" if self.module else ""
        return f"`{op}`{where} at {self.location}" if self.location else f"`{op}`{where}"


class OpProblem(NamedTuple):
    """A problem at one op, before it is merged with those on the same line."""

    place: Culprit
    message: str
    causes: tuple[int, ...]
    level: str = WARNING


class GradientProblem(NamedTuple):
    """An op that keeps a gradient from some parameters, the victims."""

    node: int
    victims: Sequence[int]
    reason: str  # the op's name follows it in the message
    advice: str
    level: str = WARNING
    further_causes: Sequence[int] = ()  # ops that do the same, and that the message leaves out


class StepProblem(NamedTuple):
    """A problem at an optimizer's step. The message has the fields `{weights}` and `{step}`."""

    step: OptimizerStep
    message: str
    victims: Sequence[int]
    level: str = WARNING


def culprit(recording: Recording, index: int, in_backward: bool = False) -> Culprit:
    """Name an op. In the backward pass, name any custom Function or checkpoint around it."""
    nodes, node = recording.nodes, recording.nodes[index]
    if not (in_backward and (block := _backward_block(node))):
        return Culprit(node.module or "", node.op, node.source, node.location)
    common = lineage(node.module or "")  # the modules that hold all of the block's ops
    for span in (range(index, -1, -1), range(index, len(nodes))):
        ops = (nodes[i] for i in span if nodes[i].kind is Kind.OP)
        for module in {op.module for op in itertools.takewhile(lambda op: op.block is block, ops)}:
            common = tuple(each for each in common if each in lineage(module or ""))
    return Culprit(common[0], block.name, block.source, block.location)


def _backward_block(node: RecordedNode) -> Block | None:
    """Return the custom Function whose one backward pass takes the place of this op's."""
    return node.block if node.block and node.block.grad_enabled and not detaches(node) else None


def diagnosis(
    recording: Recording,
    kind: str,
    place: Culprit,
    message: str,
    causes: Iterable[int] = (),
    victims: Sequence[int] = (),
    level: str = WARNING,
    affected: Sequence[str] = (),
    modules: Iterable[str] = (),
) -> Diagnosis:
    """Build a finding. `affected` defaults to the names of the victims.

    `modules` are all that it blames, if there are several.
    """
    names = tuple(affected or filter(None, (recording.nodes[i].parameter for i in victims)))
    finding = Finding(kind, place.module, place.op, place.source, message, level, names)
    others = tuple(each for each in dict.fromkeys(modules) if each != place.module)
    found = Diagnosis(finding, tuple(causes), tuple(victims), others)
    return found.accepted("a comment") if accepts(place.location, kind) else found


def _line(location: str, kind: str) -> tuple[str, bool]:
    """Identify a line. One in another file of the same name may differ in its comment."""
    return location, accepts(location, kind)


def merge_op_problems(
    recording: Recording, kind: str, problems: Iterable[OpProblem]
) -> Iterator[Diagnosis]:
    """Give one finding for each line of code, with the first message and the causes of all."""
    groups = collections.defaultdict(list)
    for problem in problems:
        groups[problem.place.op, _line(problem.place.location, kind), problem.level].append(problem)
    for group in groups.values():
        place, message, _, level = group[0]
        modules = dict.fromkeys(each.place.module for each in group)
        if others := len(modules) - 1:
            message += f" (likewise in {_more_modules(others)})"
        causes = dict.fromkeys(index for each in group for index in each.causes)
        yield diagnosis(recording, kind, place, message, causes, level=level, modules=modules)


def merge_gradient_problems(
    recording: Recording, kind: str, opening: str, problems: Iterable[GradientProblem]
) -> Iterator[Diagnosis]:
    """Give one finding for each line of code. The victims' names fill the `{}` of `opening`."""
    groups = collections.defaultdict(list)
    places: dict[Block | int, Culprit] = {}  # so that a block is searched only once
    for each in problems:
        key = _backward_block(recording.nodes[each.node]) or each.node
        place = places[key] = places.get(key) or culprit(recording, each.node, in_backward=True)
        line = _line(place.location, kind)
        groups[each.reason, each.advice, each.level, place.op, line].append((place, each))
    usage = parameter_usage(recording) if groups else {}
    for (reason, advice, level, _, _), group in groups.items():
        first, *others = dict.fromkeys(place for place, _ in group)
        victims = sorted(index for _, each in group for index in each.victims)
        owners = [name or "the whole model" for name in name_owners(recording, victims, usage)]
        message = f"{opening.format(shortened(owners))}: {reason} {first.text}"
        if others:
            modules = ", ".join(each.module for each in others)
            is_short = len(modules) <= _MAX_WIDTH // 2
            message += f", and likewise in {modules if is_short else _more_modules(len(others))}"
        causes = [index for _, each in group for index in (each.node, *each.further_causes)]
        message, blamed = f"{message}. {advice}", (each.module for each in others)
        yield diagnosis(recording, kind, first, message, causes, victims, level, modules=blamed)


def merge_step_problems(
    recording: Recording, kind: str, problems: Iterable[StepProblem]
) -> Iterator[Diagnosis]:
    """Give one finding for each line that calls `step`, on however many optimizers."""
    groups = collections.defaultdict(list)
    for problem in problems:
        if problem.victims:
            groups[_line(problem.step.location, kind), problem.level].append(problem)
    for group in groups.values():
        step, message, _, level = group[0]
        victims = sorted({index for each in group for index in each.victims})
        owners = name_owners(recording, victims)
        module = owners[0] if len(owners) == 1 and owners[0] in recording.modules else ""
        message = message.replace("{step}", Culprit("", "step", step.source, step.location).text)
        message = message.replace("{weights}", shortened([x or "the model" for x in owners]))
        place = Culprit(module, "step", step.source, step.location)
        yield diagnosis(recording, kind, place, message, victims=victims, level=level)


def _more_modules(count: int) -> str:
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
        if status is not Status.NOT_RUN or (are_unused and recording.nodes[index].tracked)
        for module in lineage(recording.nodes[index].module or "")
    }
    names = []
    for index in parameters:
        node = recording.nodes[index]
        owners = [module for module in lineage(node.module or "") if module not in holding_others]
        names.append(owners[-1] if owners else node.parameter or "")
    return list(dict.fromkeys(names))


def shortened(names: Sequence[str], limit: int = MAX_LISTED, width: int = _MAX_WIDTH) -> str:
    """List the first name and as many more as fit in `width` characters, and count the rest."""
    lengths = itertools.accumulate(len(name) + 2 for name in names[:limit])
    return listed(names, max(sum(length <= width for length in lengths), 1))
