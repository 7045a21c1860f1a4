"""What a drawing shows: its parts with their numbers, and the arrows between them."""

from __future__ import annotations

import collections
import dataclasses
from typing import Mapping

from ..._data.graph import BoxKind, Edge, GraphData, Kind, Status, unread_inputs
from ..._data.messages import name_range, numbers_in, without_numbers
from ..._view.grouping import adds_false_path
from .arrows import Arrows, Flow, add_arrow, bypass, skipped_rows, thin_out
from .layers import Twin, drawn_node
from .opening import Opener, Overview
from .parts import Part, Parts
from .stubs import Stubs

# These are choices of what can be read at a glance, for a figure whose depth is ours to choose.
_COMFORTABLE = 32  # closed parts: a further level opens only while there are no more
_CROWDED = 90  # the first level shows what a layer is made of, so it may have this many
_DEEPEST = 4  # levels, of which the first opens only the way to the layers
_MAX_UNSTACKED = 8  # more inputs or outputs of one part are stacked whatever their names


@dataclasses.dataclass
class Figure:
    """One drawing, before its layout."""

    parts: list[Part]
    arrows: Arrows
    note: str = ""

    def walk(self) -> list[Part]:
        return [each for part in self.parts for each in part.walk()]

    def leaves(self) -> list[Part]:
        return [part for part in self.walk() if not part.is_open]

    def size(self) -> int:
        """Estimate the work of a layout: the boxes, the arrows, and the rows that arrows skip."""
        return len(self.walk()) + len(self.arrows) + sum(skipped_rows(self.arrows).values())


class Composer:
    """Makes the figures of one graph."""

    def __init__(self, graph: GraphData) -> None:
        self.parts = Parts(graph)
        self._flow = Flow(self.parts)
        self._stubs = Stubs(self.parts, self._flow)

    def figure(self, top: Part, depth: int | None, *, for_page: bool = False) -> Figure:
        """Open `top` down to a depth, or else as far as stays easy to read."""
        if depth is not None:
            return self.compose(Opener(self.parts, top, depth, for_page=for_page))
        best = self.compose(Overview(self.parts, top, 0, for_page=for_page))
        if len(best.leaves()) > _CROWDED:  # hundreds of plain ops read better in their groups
            plain = self.compose(Opener(self.parts, top, 1, for_page=for_page))
            return min(best, plain, key=lambda figure: len(figure.leaves()))
        for levels in range(1, _DEEPEST):
            figure = self.compose(Overview(self.parts, top, levels, for_page=for_page))
            if len(figure.leaves()) > (_CROWDED if levels == 1 else _COMFORTABLE):
                break
            best = figure
        return best

    def overviews(self, top: Part) -> list[Figure]:
        """Return the page's first figure at up to three levels of detail, the least first."""
        figures = [self.figure(top, None, for_page=True)]
        for kind, depth in ((Overview, 0), (Opener, 1)):
            figure = self.compose(kind(self.parts, top, depth, for_page=True))
            if len(figure.walk()) < len(figures[0].walk()):
                figures.insert(0, figure)
        return figures

    def compose(self, opener: Opener) -> Figure:
        """Return the figure of the parts that an opener chose, with their arrows."""
        top = opener.top
        figure = Figure(top.parts, {})
        shown = {index: leaf for leaf in figure.leaves() for index in leaf.nodes}
        outputs = {}
        if not top.is_root:
            top.label = top.module or top.label
            inputs, outputs = self._stubs.inputs(top), self._stubs.outputs(top)
            shown.update(inputs)
            inside = top.parts if opener.for_page else [top]
            figure.parts = [*inputs.values(), *inside, *outputs.values()]
        figure.arrows = self._flow.arrows(shown, opener.twins, outputs)
        bypass(figure.arrows, [part for part in figure.leaves() if part.is_minor])
        alike = [*_like_inputs_and_outputs(figure), *_like_back_edges(figure)]
        for ends in opener.like_ends:  # apart, they would suggest a false path
            alike.append([shown[i] for i in sorted(ends) if i in shown and shown[i].box is None])
        _stack(figure, [*alike, *self._ends_of_groups(figure, outputs)])
        if dropped := thin_out(figure.arrows):
            figure.note = f"{dropped:,} arrows that skip far ahead are left out."
        figure.parts = _without_loose_ends(figure.parts, set().union(*figure.arrows))
        if top.is_root and (unread := unread_inputs(self.parts.graph)):
            label = ", ".join(self.parts[index].label for index in unread)
            figure.parts.insert(0, Part(label, Kind.INPUT, nodes=unread, status=Status.NOT_RUN))
        if opener.for_page:
            self._cover_all_layers(figure, opener.twins)
        else:
            self._cover_one_layer(figure)
        return figure

    def _cover_all_layers(self, figure: Figure, twins: Mapping[int, Twin]) -> None:
        """Let each part's numbers cover all that it stands for, as a folded row's of a table do."""
        later = collections.defaultdict(list)
        for index in twins:
            later[drawn_node(index, twins)].append(index)
        for part in figure.walk():  # each frame comes before its parts
            if part.copies and part.kind not in (Kind.INPUT, Kind.OUTPUT, Kind.OP):
                part.layers *= len(part.copies)
            for inner in part.parts if part.is_open else ():
                inner.layers = part.layers
            part.scope = f"in {part.layers} layers" if part.layers > 1 else ""
            if part.copies or part.layers > 1:
                self.parts.set_totals(part, later)

    def _cover_one_layer(self, figure: Figure) -> None:
        """Let each stack keep its first layer's numbers, unless those of its layers differ."""
        for stack in (part for part in figure.walk() if part.copies):
            stack.scope = "each"
            if len({(each.parameters, each.flops) for each in stack.copies}) > 1:
                stack.scope = "in all"
                self.parts.set_totals(stack)

    def _ends_of_groups(self, figure: Figure, outputs: Mapping[Edge, Part]) -> list[list[Part]]:
        """Return the stubs that must be drawn as one, or a closed group would suggest a false path.

        All that enters a group reaches each op that reads it, but maybe not by each of its tensors.
        """
        nodes, found = self.parts.graph.nodes, []
        for group in (part for part in figure.leaves() if part.kind is BoxKind.GROUP):
            members = dict.fromkeys(i for i in group.nodes if not nodes[i].is_used_weight)
            leaving = [(index, stub) for (index, _), stub in outputs.items() if index in members]
            edges = ((source, index) for index in members for source, _ in nodes[index].inputs)
            entering = [(s, index) for s, index in edges if not nodes[s].is_used_weight]
            if len(leaving) > 1 and adds_false_path([*entering, *leaving], members):
                found.append([stub for _, stub in leaving])
        return found


def _like_inputs_and_outputs(figure: Figure) -> list[list[Part]]:
    """Find the inputs or outputs whose names differ only in a number, as those of a cache do."""
    neighbours = collections.defaultdict(set)
    for start, end in figure.arrows:
        neighbours[start].add(end)
        neighbours[end].add(start)
    by_name, by_place = collections.defaultdict(list), collections.defaultdict(list)
    labels = collections.Counter(part.label for part in figure.parts)
    for part in figure.parts:
        if part.kind in (Kind.INPUT, Kind.OUTPUT) and not part.causes and part in neighbours:
            # Stubs of the same name are unrelated, unless they also have the same neighbours.
            near = frozenset(neighbours[part] if labels[part.label] > 1 else ())
            stem = without_numbers(part.label)
            by_name[part.kind, stem, near, tuple(part.tensors.values())].append(part)
    groups = []
    for group in by_name.values():
        places = [frozenset(neighbours[part]) for part in group]
        if len(group) > _MAX_UNSTACKED or 2 * len(set(places)) <= len(places):
            groups.append(group)
        else:
            for part, place in zip(group, places):
                by_place[part.kind, place].append(part)
    return groups + [group for group in by_place.values() if len(group) > _MAX_UNSTACKED]


def _like_back_edges(figure: Figure) -> list[list[Part]]:
    """Find the states of stacked layers: their arrows are the same, and their names nearly."""
    arrows: dict[Part, set[tuple[Part | None, Part | None]]] = collections.defaultdict(set)
    for start, end in figure.arrows:
        arrows[start].add((None, end))
        arrows[end].add((start, None))
    alike = collections.defaultdict(list)
    for part in figure.leaves():
        if part.is_back_edge:
            alike[without_numbers(part.label), frozenset(arrows[part])].append(part)
    return [group for group in alike.values() if len(group) > 1]


def _stack(figure: Figure, groups: list[list[Part]]) -> None:
    """Replace each group of parts by one, marked "× N". Groups that overlap become one."""
    joined: dict[Part, list[Part]] = {}
    for group in groups:
        group = list({each: None for part in group for each in joined.get(part, [part])})
        joined.update(dict.fromkeys(group, group))
    folded: dict[Part, Part] = {}
    for group in (group for part, group in joined.items() if part is group[0] and group[1:]):
        label = name_range(sorted((part.label for part in group), key=numbers_in))
        details = {part.detail for part in group}
        stack = dataclasses.replace(group[0], label=label, copies=group)
        stack.detail = details.pop() if len(details) == 1 else ""
        stack.tensors = {edge: shape for part in group for edge, shape in part.tensors.items()}
        folded.update(dict.fromkeys(group, stack))
    frames: list[Figure | Part] = [figure, *(part for part in figure.walk() if part.is_open)]
    for frame in frames:
        frame.parts = list({folded.get(part, part): None for part in frame.parts})
    arrows, figure.arrows = figure.arrows, {}
    for (start, end), arrow in arrows.items():
        add_arrow(figure.arrows, (folded.get(start, start), folded.get(end, end)), arrow)


def _without_loose_ends(parts: list[Part], connected: set[Part]) -> list[Part]:
    """Leave out the ops and inputs that no arrow touches, such as a batch's `id`."""
    kept = []
    for part in parts:
        if part.is_open:
            part.parts = _without_loose_ends(part.parts, connected)
            part.is_open = bool(part.parts)
        is_plain = part.is_minor or part.kind in (Kind.OP, Kind.INPUT, BoxKind.FUNCTION)
        if part in connected or part.is_open or part.causes or (part.nodes and not is_plain):
            kept.append(part)
    return kept
