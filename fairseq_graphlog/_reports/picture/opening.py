"""Decides which boxes of a figure are open, so that their parts show inside a frame."""

from __future__ import annotations

import collections
import dataclasses
from typing import Hashable

from ..._data.graph import Box, BoxKind, Kind, Status
from .layers import Stacker
from .parts import Part, Parts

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
        if not part.is_open or part.copies or not self._is_needless_frame(part):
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
        if part.causes or part.flops or part.parameters or part.copies:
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
