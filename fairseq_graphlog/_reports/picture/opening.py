"""Decides which boxes of a figure are open."""

from __future__ import annotations

import collections
import dataclasses
from typing import Hashable

from ..._data.graph import BoxKind, Kind, Status
from .parts import Part, Tree
from .stacking import Stacker

_FREE = (BoxKind.CONTAINER, BoxKind.LOOP)  # opening these costs no level
_OF_PLAIN_OPS = (BoxKind.GROUP, BoxKind.FUNCTION)
_HEAVY = 0.1  # of the parameters, or of the FLOPs
_SMALL = 60  # nodes in a model that has room for all its ops
_NO_ARCHITECTURE = frozenset({"identity", "dropout", "dropout1d", "dropout2d", "dropout3d"})
# The ops with one input and no weights that a paper's figure would show.
_LAYERS = frozenset(
    {"relu", "relu6", "leaky_relu", "elu", "selu", "gelu", "silu", "mish", "glu", "softplus"}
    | {"tanh", "sigmoid", "hardswish", "softmax", "log_softmax", "gumbel_softmax", "normalize"}
    | {"layer_norm", "rms_norm", "mean", "sum", "max", "amax", "interpolate", "pixel_shuffle"}
    | {f"{a}{b}_pool{n}d" for a in ("", "adaptive_") for b in ("max", "avg") for n in (1, 2, 3)}
)


class Opener:
    """Opens boxes down to a depth. With `whole_top`, each of the top's own parts is drawn."""

    def __init__(self, tree: Tree, top: Part, depth: int, whole_top: bool = False) -> None:
        self._tree = tree
        self._stacker = Stacker(tree)
        self.whole_top = whole_top
        self.twins = self._stacker.twins
        self.top = dataclasses.replace(top)
        self._open(self.top, depth)

    def _open(self, box: Part, depth: int) -> None:
        box.is_open = True
        if box is self.top and self.whole_top:
            box.parts = [dataclasses.replace(part) for part in box.parts]
        else:
            box.parts = self._stacker.stack(self._ungrouped(box), self._likeness(depth))
        for part, remaining in self._choose(box, depth):
            if part.kind in _FREE or self._tree.is_worth_opening(part):
                self._open(part, remaining)
        box.parts = [each for part in box.parts for each in self._unframed(part, box)]

    def _unframed(self, part: Part, box: Part) -> list[Part]:
        """Spell a frame that says little into the names of its parts, as in `layers.0`."""
        is_pinned = box is self.top and self.whole_top
        if is_pinned or not part.is_open or part.copies or not self._needs_no_frame(part):
            return [part]
        for each in part.parts:
            if each.module is not None:
                each.label = f"{part.label}.{each.label}"
        return part.parts

    def _needs_no_frame(self, part: Part) -> bool:
        return part.kind is BoxKind.CONTAINER and len(part.parts) == 1

    def _ungrouped(self, box: Part) -> list[Part]:
        """Undo the groups that only keep TensorBoard from getting crowded."""
        parts = []
        for part in box.parts:
            is_ours = not box.name and self._tree.graph.nodes[part.nodes[-1]].module is None
            is_filler = part.kind is BoxKind.GROUP and not is_ours and self._is_filler(part)
            parts += self._ungrouped(part) if is_filler else [part]
        return parts

    def _is_filler(self, group: Part) -> bool:
        return _holds_modules(group)

    def _likeness(self, depth: int) -> int:
        return max(depth - 1, 1)

    def _choose(self, box: Part, depth: int) -> list[tuple[Part, int]]:
        """Return the parts to open, each with the depth that is left inside it."""
        chosen = []
        for part in box.parts:
            # A picture is of modules first, so boxes of plain ops open one level later.
            cost = 0 if part.kind in _FREE else 2 if part.kind in _OF_PLAIN_OPS else 1
            if part.parts and depth > cost:
                chosen.append((part, depth - cost))
        return chosen


class OneLevel(Opener):
    """Shows each of a box's own parts, closed."""

    def __init__(self, tree: Tree, top: Part) -> None:
        super().__init__(tree, top, 1, whole_top=True)

    def _choose(self, box: Part, depth: int) -> list[tuple[Part, int]]:
        return []


class Overview(Opener):
    """Opens the way to each warning's cause and each repeated layer, then `depth` levels."""

    def __init__(self, tree: Tree, top: Part, depth: int, whole_top: bool = False) -> None:
        self._seen: set[Hashable] = set()
        self._deep: dict[str, bool] = {}
        super().__init__(tree, top, depth, whole_top)

    def _is_filler(self, group: Part) -> bool:
        return True

    def _likeness(self, depth: int) -> int:
        return max(depth, 1)

    def _choose(self, box: Part, depth: int) -> list[tuple[Part, int]]:
        if box is not self.top or not self.whole_top:
            self._abridge(box)
        chosen = []
        classes: collections.Counter[str] = collections.Counter()
        for part in box.parts:
            classes[part.detail] += len(part.copies) or part.is_numbered
        # Of layers of one class, the one to open is the one that stands for the most.
        for part in sorted(box.parts, key=lambda part: -len(part.copies)):
            is_layer = bool(part.copies) or (part.is_numbered and classes[part.detail] > 1)
            is_aside = not is_layer and self._holds_layers(box)
            if part.causes and part.parts:
                chosen.append((part, depth if part.kind in _FREE else max(depth - 1, 0)))
            elif part.status is Status.NOT_RUN or not (part.copies or _holds_modules(part)):
                continue
            elif part.kind in _FREE:
                chosen.append((part, depth))
            elif is_layer and not self._is_first(box.name, part.detail):
                continue
            elif self._holds_layers(part):
                chosen.append((part, max(depth - bool(part.copies), 0)))
            elif box is not self.top and _is_one_op(part):
                continue
            elif depth > is_aside and (is_layer or self._is_heavy(part, box)):
                chosen += [(part, depth - 1 - is_aside)] * self._is_first(
                    part.detail, _outline(part)
                )
        return chosen

    def _needs_no_frame(self, part: Part) -> bool:
        drawn = [each for each in part.parts if not each.is_minor]
        is_wrapper = len(drawn) == 1 and drawn[0].is_open and drawn[0].module is not None
        return is_wrapper or part.kind is BoxKind.CONTAINER

    def _abridge(self, box: Part) -> None:
        """Drop what is no architecture: idle leftovers, and the glue around the layers."""
        box.parts = [
            part
            for part in box.parts
            if part.causes or part.status is not Status.NOT_RUN or (part.module and part.parameters)
        ]
        is_large = not self.top.name and len(self.top.nodes) > _SMALL
        if not (is_large or self._holds_layers(self.top)):
            return
        for part in box.parts:
            nodes = [self._tree.graph.nodes[index] for index in part.nodes]
            if part.causes or part.flops or part.parameters or part.copies:
                continue
            if part.module is not None:
                part.is_minor = all(node.op in _NO_ARCHITECTURE for node in nodes)
            elif all(node.module is not None and node.parameter is None for node in nodes):
                is_glue = part.kind is BoxKind.FUNCTION or part.label.rstrip("_") not in _LAYERS
                part.is_minor = is_glue and (part.kind is Kind.OP or self._holds_layers(box))

    def _is_first(self, *key: Hashable) -> bool:
        is_new = key not in self._seen
        self._seen.add(key)
        return is_new

    def _is_heavy(self, part: Part, box: Part) -> bool:
        whole = box if box.module is not None else self.top
        shares = part.parameters / (whole.parameters or 1), part.flops / (whole.flops or 1)
        return max(shares) >= _HEAVY or not whole.parameters

    def _holds_layers(self, box: Part) -> bool:
        """Tell whether it has, at any depth, several numbered modules made of modules."""
        if box.name not in self._deep:
            parts = self._tree.scopes[box.name].parts if box.name in self._tree.scopes else []
            kinds = [part.detail for part in parts if part.is_numbered and _holds_modules(part)]
            inside = (self._holds_layers(part) for part in parts if part.parts)
            self._deep[box.name] = len(set(kinds)) < len(kinds) or any(inside)
        return self._deep[box.name]


def _holds_modules(box: Part) -> bool:
    return any(part.module is not None or _holds_modules(part) for part in box.parts)


def _is_one_op(box: Part) -> bool:
    work = [p for p in box.parts if p.kind is not Kind.PARAMETER and p.kind is not Kind.MODULE]
    return len(work) == 1 and work[0].kind is Kind.OP


def _outline(box: Part) -> Hashable:
    return tuple((part.detail, _outline(part)) for part in box.parts if part.module is not None)
