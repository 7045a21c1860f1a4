"""What a drawing shows: which boxes are open, its parts with their numbers, and its arrows."""

from __future__ import annotations

import collections
import dataclasses
from typing import Hashable, Mapping

from ..._data.graph import Box, BoxKind, Edge, GraphData, Kind, Status, unread_inputs
from ..._data.messages import name_range, numbers_in, without_numbers
from ..._view.grouping import adds_false_path
from .arrows import Arrows, Flow, Stubs, add_arrow, bypass, skipped_rows, thin_out
from .layers import Stacker, Twin, drawn_node
from .parts import Part, Parts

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
        _number_namesakes(figure)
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


def _number_namesakes(figure: Figure) -> None:
    """Tell apart the stubs of one name, and the calls of one layer with weights."""
    stubs: collections.Counter[Hashable] = collections.Counter()
    for part in figure.walk():
        key = part.kind, part.label
        stubs[key] += bool(part.tensors)
        if part.tensors and stubs[key] > 1:
            part.label += f" ({stubs[key]})"
        elif part.call > 1 and part.parameters and not part.copies:
            part.label += f" (call {part.call})"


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


_LISTS_AND_LOOPS = (BoxKind.CONTAINER, BoxKind.LOOP)  # they don't count as a level
_BOXES_OF_OPS = (BoxKind.GROUP, BoxKind.FUNCTION)
# A choice: a module opens from this share of the parameters or FLOPs on, so that few of them can.
_HEAVY = 0.1
_SMALL_MODEL = 60  # nodes: such a model has room for all its ops
_MINOR_OPS = frozenset({"identity", "dropout", "dropout1d", "dropout2d", "dropout3d"})
# The ops with one input and no weights that a paper's figure would show.
_NOTABLE_OPS = frozenset(
    {"relu", "relu6", "leaky_relu", "elu", "selu", "gelu", "silu", "mish", "glu", "softplus"}
    | {"tanh", "sigmoid", "hardswish", "softmax", "log_softmax", "gumbel_softmax", "normalize"}
    | {"layer_norm", "rms_norm", "mean", "sum", "max", "amax", "interpolate", "pixel_shuffle"}
    | {"topk", "argmax", "multinomial"}
    | {f"{a}{b}_pool{n}d" for a in ("", "adaptive_") for b in ("max", "avg") for n in (1, 2, 3)}
)


class Opener:
    """Opens every box down to a depth. The result is `top`, a copy of the part that it is given.

    On the page every part must be within reach of a click. So with `for_page`, none of the top's
    own parts is stacked or left out.
    """

    def __init__(self, parts: Parts, top: Part, depth: int, *, for_page: bool = False) -> None:
        self._parts = parts
        self._stacker = Stacker(parts)
        self.for_page = for_page
        self.twins, self.like_ends = self._stacker.twins, self._stacker.like_ends
        self.top = dataclasses.replace(top)
        self._open(self.top, depth)

    def _open(self, box: Part, depth: int) -> None:
        box.is_open = True
        shows_all = self.for_page and box is self.top
        if shows_all:
            box.parts = [dataclasses.replace(part) for part in self._parts.grouped(box)]
        else:
            box.parts = self._contents(box, depth)
        for part, remaining in self._parts_to_open(box, depth):
            if part.kind in _LISTS_AND_LOOPS or part.is_worth_opening:
                self._open(part, remaining)
        if not shows_all:
            box.parts = [each for part in box.parts for each in self._without_frame(part)]

    def _without_frame(self, part: Part) -> list[Part]:
        """Replace a needless frame by its parts, whose labels take its name, as in `layers.0`."""
        if not part.is_open or part.copies or part.own_marks or not self._is_needless_frame(part):
            return [part]
        for each in part.parts:
            if each.module is not None:
                each.label = f"{part.label}.{each.label}"
        return part.parts

    def _is_needless_frame(self, part: Part) -> bool:
        return part.kind is BoxKind.CONTAINER and len(part.parts) == 1

    def _contents(self, box: Part, depth: int) -> list[Part]:
        """Return copies of the parts to draw in an open box."""
        return self._stacker.stack(self._parts.grouped(box, group_modules=False), max(depth - 1, 1))

    def _parts_to_open(self, box: Part, depth: int) -> list[tuple[Part, int]]:
        """Return the parts to open, each with the depth that is left inside it."""
        chosen = []
        for part in box.parts:
            # A picture is of modules first, so boxes of plain ops open one level later.
            cost = 0 if part.kind in _LISTS_AND_LOOPS else 2 if part.kind in _BOXES_OF_OPS else 1
            if part.parts and depth > cost:
                chosen.append((part, depth - cost))
        return chosen


class Overview(Opener):
    """Shows the architecture, as a paper's figure would.

    It opens the boxes that lead to a warning's cause or to a repeated layer. Beyond those it opens
    `depth` levels of the layers and of the heavy modules, and each kind of them only once.
    """

    def __init__(self, parts: Parts, top: Part, depth: int, *, for_page: bool = False) -> None:
        self._seen: set[Hashable] = set()
        self._has_layers_cache: dict[Box, bool] = {}
        super().__init__(parts, top, depth, for_page=for_page)

    def _is_needless_frame(self, part: Part) -> bool:
        drawn = [each for each in part.parts if not each.is_minor]
        is_wrapper = len(drawn) == 1 and drawn[0].is_open and drawn[0].module is not None
        return is_wrapper or part.kind is BoxKind.CONTAINER

    def _contents(self, box: Part, depth: int) -> list[Part]:
        """Of what did not run, keep only modules with weights. In a large model, mark the glue."""
        parts = [
            part
            for part in self._stacker.stack(box.parts, max(depth, 1))
            if part.causes or part.status is not Status.NOT_RUN or (part.module and part.parameters)
        ]
        if (self.top.is_root and len(self.top.nodes) > _SMALL_MODEL) or self._has_layers(self.top):
            for part in parts:
                part.is_minor = self._is_glue(part, box)
        return parts

    def _is_glue(self, part: Part, box: Part) -> bool:
        """Tell whether a part says nothing of the architecture, as a dropout or a scaling."""
        if part.causes or part.marks or part.flops or part.parameters or part.copies:
            return False
        nodes = [self._parts.graph.nodes[index] for index in part.nodes]
        if part.module is not None:
            return all(node.op in _MINOR_OPS for node in nodes)
        if any(node.module is None or node.parameter is not None for node in nodes):
            return False
        is_notable = part.kind is not BoxKind.FUNCTION and part.label.rstrip("_") in _NOTABLE_OPS
        return not is_notable and (part.kind is Kind.OP or self._has_layers(box))

    def _parts_to_open(self, box: Part, depth: int) -> list[tuple[Part, int]]:
        layers = collections.Counter(part.detail for part in box.parts if part.is_numbered)
        layers.update(each.detail for part in box.parts for each in part.copies[1:])
        chosen = []
        # Only the first layer of a class opens, so start with those that stand for the most.
        for part in sorted(box.parts, key=lambda part: -len(part.copies)):
            is_layer = bool(part.copies) or (part.is_numbered and layers[part.detail] > 1)
            if (remaining := self._depth_inside(part, box, depth, is_layer=is_layer)) is not None:
                chosen.append((part, remaining))
        return chosen

    def _depth_inside(self, part: Part, box: Part, depth: int, *, is_layer: bool) -> int | None:
        """Return the depth that is left inside a part if it should open, or else None."""
        if part.causes and part.parts:
            return depth if part.kind in _LISTS_AND_LOOPS else max(depth - 1, 0)
        if part.status is Status.NOT_RUN or not (part.copies or _has_modules(part)):
            return None
        if part.kind in _LISTS_AND_LOOPS:
            return depth
        if is_layer and not self._is_first(box.box, part.detail):
            return None
        if self._has_layers(part):
            return max(depth - 1, 0) if part.copies else depth
        if box is not self.top and _is_one_op(part):
            return None
        # A module beside the repeated layers, such as a head, opens one level later.
        cost = 2 if not is_layer and self._has_layers(box) else 1
        is_wanted = depth >= cost and (is_layer or self._is_heavy(part, box))
        return depth - cost if is_wanted and self._is_first(part.detail, _classes(part)) else None

    def _is_first(self, *key: Hashable) -> bool:
        is_new = key not in self._seen
        self._seen.add(key)
        return is_new

    def _is_heavy(self, part: Part, box: Part) -> bool:
        whole = box if box.module is not None else self.top
        shares = part.parameters / (whole.parameters or 1), part.flops / (whole.flops or 1)
        return max(shares) >= _HEAVY or not whole.parameters

    def _has_layers(self, part: Part) -> bool:
        """Tell whether it has, at any depth, several numbered modules of a class with children."""
        if part.box is None:
            return False
        if part.box not in self._has_layers_cache:
            parts = self._parts[part.box].parts  # the figure's own copy may be stacked by now
            classes = [each.detail for each in parts if each.is_numbered and _has_modules(each)]
            found = len(set(classes)) < len(classes) or any(map(self._has_layers, parts))
            self._has_layers_cache[part.box] = found
        return self._has_layers_cache[part.box]


def _has_modules(box: Part) -> bool:
    return any(part.module is not None or _has_modules(part) for part in box.parts)


def _is_one_op(box: Part) -> bool:
    work = [p for p in box.parts if p.kind is not Kind.PARAMETER and p.kind is not Kind.MODULE]
    return len(work) == 1 and work[0].kind is Kind.OP


def _classes(box: Part) -> Hashable:
    """Return the classes of the modules inside a part, nested as the modules are."""
    return tuple((part.detail, _classes(part)) for part in box.parts if part.module is not None)
