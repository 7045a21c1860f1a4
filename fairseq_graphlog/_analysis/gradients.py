"""Explains the parameters that got no gradient, or one that is exactly zero."""

from __future__ import annotations

import collections

from .._graph import Finding, Kind, Status, lineage
from .._tape import Level, Role, Tape, TapeNode
from .walk import consumers_of, upstream_of
from .wording import Culprit, culprit, finding_at, list_by_module, name_owners, shortened


class GradientCheck:
    """Sets the status of each parameter, and gives one finding for each cause."""

    def __init__(self, tape: Tape) -> None:
        self._tape = tape
        self._nodes = tape.nodes
        self._consumers = consumers_of(tape.nodes)
        self._idle: list[int] = []  # used only for the sake of layers that were skipped
        self._parameters = [i for i, node in enumerate(tape.nodes) if node.kind is Kind.PARAMETER]

    def run(self) -> list[Finding]:
        nodes, tape = self._nodes, self._tape
        autograd_was_on = any(node.tracked for node in nodes if node.kind is Kind.OP)
        stops = self._no_grad_stops()
        for index in self._parameters:
            readers = self._consumers[index]
            if not readers:
                nodes[index].status = Status.NOT_RUN if tape.cut_short_at is None else Status.OK
            elif not nodes[index].tracked or (
                autograd_was_on
                and nodes[index].gradient_level is None
                and all(_is_under_no_grad(nodes[each]) and each not in stops for each in readers)
            ):
                nodes[index].status = Status.FROZEN
        if not tape.losses or tape.failure is not None or tape.cut_short_at is not None:
            return []
        return [*self._missing(stops), *self._zero(), *self._unused()]

    def _trainable(self, level: Level | None) -> list[int]:
        nodes = self._nodes
        return [
            index
            for index in self._parameters
            if nodes[index].status is Status.OK and nodes[index].gradient_level is level
        ]

    def _no_grad_stops(self) -> dict[int, int]:
        """Map each op under no_grad to the op at which a trainable path entered no_grad."""
        nodes = self._nodes
        stops: dict[int, int] = {}
        trained: set[int] = set()  # carries a gradient for some parameter
        for index, node in enumerate(nodes):
            sources = [source for source, _ in node.inputs]
            if node.kind is Kind.PARAMETER and node.tracked:
                trained.add(index)
            elif _passes_gradient(node):
                if not trained.isdisjoint(sources):
                    trained.add(index)
            elif _is_under_no_grad(node):
                earlier = next((stops[each] for each in sources if each in stops), None)
                if earlier is not None:
                    stops[index] = earlier
                elif any(each in trained and nodes[each].kind is Kind.OP for each in sources):
                    stops[index] = index
        return stops

    def _missing(self, stops: dict[int, int]) -> list[Finding]:
        starved = self._trainable(None)
        if not starved:
            return []
        causes = self._causes(stops)
        by_cause = collections.defaultdict(list)
        for index in starved:
            if causes[index] is not None:
                by_cause[causes[index]].append(index)
        blamed = []
        for (index, reaches_loss), parameters in _sorted_causes(by_cause):
            if reaches_loss:
                blamed.append((index, self._reason(index), parameters))
            elif self._was_for_skipped_layers(index):
                self._idle += parameters
            else:
                reader = "only Python code" if self._leaves_torch(index) else "nothing"
                blamed.append((index, f"{reader} uses the result of", parameters))
        return self._report(Status.NO_GRADIENT, "no gradient reaches {}", blamed)

    def _report(
        self, status: Status, effect: str, blamed: list[tuple[int, str, list[int]]]
    ) -> list[Finding]:
        """Give one finding for each line of code, however many layers run it."""
        by_line: dict[tuple[str, str, str], tuple[list[Culprit], list[int]]] = {}
        for index, reason, parameters in blamed:
            place = culprit(self._tape, index)
            places, starved = by_line.setdefault((reason, place.op, place.source), ([], []))
            places += [place] * (place not in places)
            starved += parameters
            for each in (index, *parameters):
                self._nodes[each].status = status
        findings = []
        for (reason, _, _), (places, starved) in by_line.items():
            owners = [
                name or "the whole model" for name in name_owners(self._tape, sorted(starved))
            ]
            message = f"{effect.format(shortened(owners))}: {reason} {places[0].text}"
            if places[1:]:
                message += f", and likewise in {shortened([each.module for each in places[1:]])}"
            findings.append(finding_at(status, places[0], message))
        return findings

    def _was_for_skipped_layers(self, index: int) -> bool:
        """Tell whether a result went to a module that skipped all its layers, as LayerDrop may."""
        tape = self._tape
        layers = [name.rpartition(".") for name in tape.modules]
        lists = {parent for parent, _, label in layers if label.isdigit()} - tape.modules_run
        return any(index in tape.handed.get(name.rpartition(".")[0], ()) for name in lists)

    def _causes(self, stops: dict[int, int]) -> list[tuple[int, bool] | None]:
        """For each node, find where its gradient is cut, and whether that leads to the loss."""
        nodes = self._nodes
        losses = {index for index, _ in self._tape.losses}
        useful = upstream_of(nodes, losses)
        causes: list[tuple[int, bool] | None] = [None] * len(nodes)
        for index in reversed(range(len(nodes))):
            node = nodes[index]
            if index in losses or not (_passes_gradient(node) or node.kind is Kind.PARAMETER):
                continue
            options = []
            for reader in self._consumers[index]:
                if not _passes_gradient(nodes[reader]):
                    options.append((stops.get(reader, reader), True) if reader in useful else None)
                elif (cause := causes[reader]) is not None:
                    options.append(cause)
                elif reader in useful:  # autograd had a path, yet no gradient came down it
                    hides_cut = nodes[reader].block is not None
                    options.append((reader, True) if hides_cut else (-1, True))
            found = [option for option in options if option is not None]
            if not found and node.kind is Kind.PARAMETER and self._consumers[index]:
                found = [(stops.get(each, each), False) for each in self._consumers[index]]
            best = max(found, key=self._blame, default=(index, False))
            causes[index] = None if best[0] < 0 else best
        return causes

    def _blame(self, cause: tuple[int, bool]) -> tuple[bool, int, int]:
        """Rank causes: a cut on the way to the loss, then a deliberate one, then the latest."""
        index, reaches_loss = cause
        if index < 0:
            return reaches_loss, 1, index
        node = self._nodes[index]
        if _passes_gradient(node):
            return reaches_loss, 0, index
        is_deliberate = node.role in (Role.DETACH, Role.EXIT) or not node.grad_enabled
        return reaches_loss, 3 if is_deliberate else 2, index

    def _leaves_torch(self, index: int) -> bool:
        return any(self._nodes[each].role is Role.EXIT for each in self._consumers[index])

    def _reason(self, index: int) -> str:
        node = self._nodes[index]
        if node.role is Role.EXIT or (node.role is Role.DETACH and self._leaves_torch(index)):
            return "a tensor is rebuilt from the Python or numpy values taken at"
        if node.role is Role.DETACH:
            return "the path to the loss is cut by"
        if _is_under_no_grad(node):
            return "the path to the loss is cut by no_grad, starting with"
        if node.block is not None and not node.block.differentiable:
            return "no input requires a gradient, so autograd skips"
        if _passes_gradient(node):
            return "the path to the loss is cut inside"
        return "there is no derivative of"

    def _zero(self) -> list[Finding]:
        nodes = self._nodes
        zero = self._trainable(Level.ZERO)
        if not zero:
            return []
        learning = {
            module
            for index in self._parameters
            if nodes[index].gradient_level  # above zero
            for module in lineage(nodes[index].module or "")
        }
        causes = self._zero_causes()
        by_cause = collections.defaultdict(list)
        for index in zero:
            if nodes[index].module not in learning and causes[index] is not None:
                by_cause[causes[index]].append(index)
        blamed = []
        for (index, _), parameters in _sorted_causes(by_cause):
            shape = nodes[parameters[0]].shapes[0] or ()
            is_lone_bias = len(parameters) == 1 and len(shape) <= 1
            cancels = index in self._consumers[parameters[0]] or _ignores_shifts(nodes[index])
            if not (is_lone_bias and cancels):
                blamed.append((index, "it becomes zero on its way back through", parameters))
        return self._report(Status.ZERO_GRADIENT, "the gradient of {} is exactly zero", blamed)

    def _zero_causes(self) -> list[tuple[int, bool] | None]:
        """For each node, find the nearest op downstream whose own gradient was not zero."""
        nodes = self._nodes
        causes: list[tuple[int, bool] | None] = [None] * len(nodes)
        for index in reversed(range(len(nodes))):
            options = []
            for reader in self._consumers[index]:
                if nodes[reader].gradient_level:
                    options.append((reader, True))
                elif _passes_gradient(nodes[reader]) and (cause := causes[reader]) is not None:
                    options.append(cause)
            causes[index] = min(options, default=None)
        return causes

    def _unused(self) -> list[Finding]:
        nodes = self._nodes
        unused = [
            index
            for index in self._parameters
            if nodes[index].tracked and nodes[index].gradient_level is None
            if nodes[index].status is Status.NOT_RUN
        ]
        unused = sorted(unused + self._idle)
        if not unused:
            return []
        listed = list_by_module([nodes[index] for index in unused])
        message = f"trainable parameters were not used in this step: {listed}"
        if self._tape.unused_breaks_ddp:
            message += (
                '. Under DistributedDataParallel they cause "Expected to have finished reduction":'
                " use them, freeze them, or pass --find-unused-parameters"
                " (find_unused_parameters=True)"
            )
        module = name_owners(self._tape, unused)[0]
        return [
            Finding(
                Status.NOT_RUN.value,
                module if module in self._tape.modules else "",
                "",
                "",
                message,
            )
        ]


def _sorted_causes(
    by_cause: dict[tuple[int, bool] | None, list[int]],
) -> list[tuple[tuple[int, bool], list[int]]]:
    return sorted((cause, indices) for cause, indices in by_cause.items() if cause is not None)


def _ignores_shifts(node: TapeNode) -> bool:
    return any(word in node.op for word in ("softmax", "_norm", "cross_entropy"))


def _is_under_no_grad(node: TapeNode) -> bool:
    if node.kind is not Kind.OP or node.tracked:
        return False
    return not (node.grad_enabled if node.block is None else node.block.grad_enabled)


def _passes_gradient(node: TapeNode) -> bool:
    if node.tracked:
        return True
    if node.block is None or not node.block.differentiable:
        return False
    is_real = any(dtype.startswith(("float", "bfloat", "complex")) for dtype in node.dtypes)
    return is_real and node.role not in (Role.DETACH, Role.EXIT)
