"""Writes a call of a module as a listing: a line for each of its ops and each call of a child.

A line refers to the lines that it reads, and not to their numbers, so lines can be taken out and
merged. `comparable` does that to two listings, until what the batch decides is in neither.
"""

from __future__ import annotations

import collections
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Callable, Hashable, NamedTuple

from ..._data import families
from ..._data.families import names
from ..._data.graph import Box, BoxKind, Child, Edge, Kind, Node
from .pair import Pair, Side

RETURN, CAST = "return", "to"
# A batch's shape can call for more of these, and their numbers are sizes.
LAYOUT = (
    families.RESHAPES | families.TRANSPOSES | families.REPEATS | families.SPLITS
    | families.CONCATS | names("getitem setitem narrow select slice as_strided pad copy")
) - names("repeat_interleave")  # fmt: skip
_CAN_APPLY_A_MASK = names("masked_fill masked_select where index_put getitem setitem mul add sub")
# Of the lines between two runs of a line, this share must run again for them to be a loop. A
# choice: over half, so that a helper which is called twice is none, and a pass may skip some ops.
_LOOP_SHARE = 0.6
_MOST_SOURCES = 64  # of a line that is taken out. A long chain of such would cost its square


class Need(IntEnum):
    """Whether it is a change that only one of two lines has an operand."""

    REQUIRED = 0
    OPTIONAL = 1  # only if the other has another in its place: a mask, a buffer, a loop's state
    INCIDENTAL = 2  # never: a constant, which another step may take from a cache
    UNREAD = 3  # never, and it is not shown: an argument that the called module does not read


class Operand(NamedTuple):
    """A tensor that a line reads."""

    source: Line | str  # the line that made it, or the name of an argument or a weight
    output: str = ""  # which of several, as in `[1]`
    need: Need = Need.REQUIRED


@dataclass(eq=False)
class Line:
    """An op, a call of a child, or what the module returns."""

    name: str  # the op's, or as in `self.layers.0`
    node: Node | None = None  # of an op
    given: Node | None = None  # the node that made an op's first operand
    child: str | None = None  # the full name of a called module
    operands: list[Operand] = field(default_factory=list)
    is_listed: bool = True  # it makes or reads an activation, and does not just copy it
    is_useful: bool = True
    reads_mask: bool = False
    passes: int = 1  # of a loop, that it stands for
    has_order: bool = True  # otherwise its operands were collected, as from several passes

    @property
    def site(self) -> Hashable:
        """What the passes of a loop have in common."""
        return (self.node.op, self.node.position) if self.node else self.name


class Calls:
    """The calls of modules in one graph. That of the model has the code around the model too."""

    def __init__(self, side: Side) -> None:
        root, nodes, self._activations = side.graph.root, side.nodes, side.activations
        self.of_module: dict[str, list[Box]] = collections.defaultdict(list, {"": [root]})
        self.contents: dict[Box, list[Child]] = collections.defaultdict(list)  # ops and calls
        self.stacks: dict[Child, tuple[Box, ...]] = {root: (root,)}  # from the model's call inwards
        # Each call's ops, the tensors that they read from outside, and those of theirs that leave.
        self.ops: dict[Box, list[int]] = collections.defaultdict(list)
        self.reads: dict[Box, dict[Edge, None]] = collections.defaultdict(dict)
        self.results: dict[Box, dict[Edge, None]] = collections.defaultdict(dict)
        self._find_calls(root, nodes)
        for index in (*self.ops[root], *side.results):
            stack = self.stacks.get(index, ())
            for edge in _edges(nodes, nodes[index]):
                source = _carried(nodes, edge)
                origin = self.stacks.get(source[0], ())
                for call in set(stack).difference(origin):
                    self.reads[call][edge] = None
                for call in set(origin).difference(stack) if index in side.useful else ():
                    self.results[call][source] = None

    def on_activations(self, module: str) -> list[Box]:
        """Return the calls of a module, without those on masks or constants alone."""
        calls = self.of_module[module]
        return [call for call in calls if not self._activations.isdisjoint(self.ops[call])]

    def _find_calls(self, root: Box, nodes: list[Node]) -> None:
        pending = [(child, self.stacks[root]) for child in reversed(root.children)]
        while pending:
            child, stack = pending.pop()
            if isinstance(child, Box):
                if child.kind is BoxKind.MODULE and child.module:
                    self.of_module[child.module].append(child)
                    self.contents[stack[-1]].append(child)
                    stack = self.stacks[child] = (*stack, child)
                pending += ((each, stack) for each in reversed(child.children))
            elif nodes[child].kind is Kind.OP and not nodes[child].is_back_edge:
                self.contents[stack[-1]].append(child)
                self.stacks[child] = stack
                for call in stack:
                    self.ops[call].append(child)


def _edges(nodes: list[Node], node: Node) -> list[Edge]:
    """Return a node's edges. Of the fresh inputs that a loop's passes read, the first counts."""
    if node.repeats == 1:
        return list(node.inputs)
    first: dict[Hashable, Edge] = {}
    for edge in node.inputs:
        source = nodes[edge[0]]
        is_fresh = source.kind is Kind.INPUT or (source.kind is Kind.CONSTANT and source.source)
        first.setdefault((source.name, source.path, source.source) if is_fresh else edge, edge)
    return list(first.values())


def _carried(nodes: list[Node], edge: Edge) -> Edge:
    """Return the tensor that a folded loop hands to its next pass, or any other edge as it is."""
    node = nodes[edge[0]]
    return node.inputs[min(edge[1], len(node.inputs) - 1)] if node.is_back_edge else edge


class Listing:
    """The `lines` of one call, in the order they ran."""

    def __init__(self, pair: Pair, side: Side, calls: Calls, call: Box) -> None:
        self._pair, self._side, self._calls, self._call = pair, side, calls, call
        self._other = pair.after if side is pair.before else pair.before
        self._module = call.module or ""
        # The names of the tensors from outside. Of those that are one tensor, the first counts.
        self._arguments = {i: name for name, i in reversed(self._given_to(call).items())}
        self._new_names = self._renamed_arguments() if side is pair.before else {}
        self._unnamed: dict[Edge, str] = {}
        self._lines = {each: self._line(each) for each in calls.contents[call]}
        for each, line in self._lines.items():
            line.operands = self._operands(each)
        self.lines = [*self._lines.values(), self._return()]
        # A first pass may work on a state of zeros, which is no activation, as the later ones do.
        listed = {line.site for line in self.lines if line.is_listed}
        for line in _unrolled(self.lines):
            line.is_listed = line.site in listed

    def _return(self) -> Line:
        """Return the last line. Where the results are not stored, it has those that are read."""
        stored = self._results_of(self._module) if self._is_first(self._call) else {}
        edges = stored.values() or self._calls.results[self._call]
        operands = [self._operand(edge) for edge in edges if edge[0] in self._side.activations]
        if not self._module:
            return Line(RETURN, operands=operands)
        # Which results are read, or are asked for besides the first, is the caller's matter.
        first = 1 if stored else 0
        operands[first:] = map(_optional, operands[first:])
        return Line(RETURN, operands=operands, has_order=bool(stored))

    def _line(self, item: Child) -> Line:
        side = self._side
        if isinstance(item, Box):
            ops = self._calls.ops[item]
            return Line(
                self._relative(item.module or ""),
                child=item.module,
                is_listed=not side.activations.isdisjoint(ops),
                is_useful=not side.useful.isdisjoint(ops),
                passes=min((side.nodes[index].repeats for index in ops), default=1),
            )
        node = side.nodes[item]
        sources = [source for source, _ in node.inputs]
        given = side.nodes[sources[0]] if sources else None
        is_cast = node.op in families.CASTS
        # A cast to float32 does nothing in one precision, and is needed in another.
        is_idle = self._pair.is_other_precision or (given and node.dtypes[:1] == given.dtypes[:1])
        is_copy = node.op in families.COPIES or node.inferred or (is_cast and is_idle)
        return Line(
            CAST if is_cast else node.op,
            node,
            given,
            is_listed=not is_copy and not side.activations.isdisjoint([item, *sources]),
            is_useful=item in side.useful,
            reads_mask=not side.masks.isdisjoint(sources),
            passes=node.repeats,
        )

    def _operands(self, item: Child) -> list[Operand]:
        """Return what an op reads, or what a call is given and what else its ops read."""
        nodes = self._side.nodes
        if isinstance(item, int):
            return [*map(self._operand, self._with_repeats(nodes[item]))]
        given = self._given_to(item)
        read: dict[int, list[Operand]] = {index: [] for index in given.values()}
        for edge in self._calls.reads[item]:
            # Its weights are its own matter, and so is a constant that an earlier call cached.
            if edge[0] in read or (self._is_variable(edge[0]) and not nodes[edge[0]].parameter):
                read.setdefault(edge[0], []).append(self._operand(edge))
        # The stored arguments lack the output of their node, so several of one are taken in turn.
        operands, left = [], {index: each.copy() for index, each in read.items()}
        for name, index in given.items():
            if left[index]:
                operands.append(left[index].pop(0))
            elif not read[index]:
                operands.append(self._operand((index, 0))._replace(need=Need.UNREAD))
            elif "/" not in name:  # as in `attention(x, x, x)`
                operands.append(read[index][-1])
        return operands + [each for rest in left.values() for each in rest]

    def _with_repeats(self, node: Node) -> list[Edge]:
        """Return an op's edges, each as often as it reads it, if both graphs tell."""
        is_whole = set(node.operands) == set(range(len(node.inputs)))  # a folded loop adds edges
        if is_whole and self._other.graph.has_operands:
            return [node.inputs[position] for position in node.operands]
        return _edges(self._side.nodes, node)

    def _is_variable(self, index: int) -> bool:
        """Tell whether a node depends on the batch or on a weight."""
        return index in self._side.activations or index in self._side.masks

    def _is_first(self, call: Box) -> bool:
        """Tell whether this is a child's first call, whose arguments and results are stored."""
        return bool(call.module) and call is self._calls.of_module[call.module or ""][0]

    def _given_to(self, call: Box) -> dict[str, int]:
        """Return a call's arguments by name, if both graphs have them. Older files do not."""
        other = self._other.modules.get(call.module or "")
        is_known = other and other.inputs and self._is_first(call)
        return self._side.modules[call.module or ""].inputs if is_known else {}

    def _renamed_arguments(self) -> dict[str, str]:
        """Pair the arguments that only one graph's module has, if the other has as many."""
        was, now = (
            [*each.modules[self._module].inputs] if self._module else [*map("/".join, each.inputs)]
            for each in (self._side, self._other)
        )
        lost, gained = [x for x in was if x not in now], [x for x in now if x not in was]
        return dict(zip(lost, gained)) if len(lost) == len(gained) else {}

    def _results_of(self, module: str) -> dict[str, Edge]:
        """Return a module's results by name, if it has several and both graphs have them."""
        other = self._other.modules.get(module)
        return self._side.modules[module].outputs if other and other.outputs else {}

    def _operand(self, edge: Edge) -> Operand:
        side = self._side
        index, slot = source = _carried(side.nodes, edge)
        node, stack = side.nodes[index], self._calls.stacks.get(index, ())
        is_optional = source != edge or not self._pair.is_complete
        if index not in side.activations:
            is_optional |= self._pair.masks_may_differ or index not in side.masks
        need = Need.OPTIONAL if is_optional else Need.REQUIRED
        if index in self._lines:
            return Operand(self._lines[index], f"[{slot}]" if len(node.shapes) > 1 else "", need)
        if self._call in stack and self._is_variable(index):
            child = stack[stack.index(self._call) + 1]
            return Operand(self._lines[child], self._result_name(child, node, slot), need)
        if index in self._arguments:
            return self._argument(self._arguments[index], need)
        if node.parameter:
            need = Need.INCIDENTAL if self._has_other_weights() else need
            return Operand(self._relative(node.parameter), "", need)
        if node.kind is Kind.CONSTANT and not node.source and node.module is not None:
            return Operand(f"self.{node.name}", "", need)
        if not self._is_variable(index):
            return _CONSTANT
        if not self._module:
            return self._argument("/".join(node.path), need)
        if index in side.masks and is_optional:  # it would shift the numbers of the others
            return Operand("mask", "", Need.INCIDENTAL)
        declared = [*side.modules[self._module].inputs]
        is_sole = len(declared) == len(self._other.modules[self._module].inputs) == 1
        name = declared[0] if is_sole and not self._arguments else "input"
        name = f"input{len(self._unnamed) + 1}" if self._unnamed else name
        return self._argument(self._unnamed.setdefault(source, name), need)

    def _argument(self, name: str, need: Need) -> Operand:
        return Operand(self._new_names.get(name, name), "", need)

    def _result_name(self, call: Box, node: Node, slot: int) -> str:
        """Return which of a child's results a tensor is. Its site says so for later calls too."""
        for name, (index, output) in self._results_of(call.module or "").items():
            first = self._side.nodes[index]
            is_same_op = (first.module, first.op) == (node.module, node.op)
            if is_same_op and (first.source, output) == (node.source, slot):
                return f"[{name.partition(' (')[0]}]"  # without the name of its variable
        return ""

    def _has_other_weights(self) -> bool:
        """Tell whether the module gained, lost or tied a weight, which is reported as that."""
        name, one, other = self._module, self._side, self._other
        is_retied = one.modules[name].tied_to != other.modules[name].tied_to
        return is_retied or one.weights[name].keys() != other.weights[name].keys()

    def _relative(self, name: str) -> str:
        prefix = f"{self._module}." if self._module else ""
        return f"self.{name[len(prefix) :]}" if name.startswith(prefix) else f"model.{name}"


_CONSTANT = Operand("constant", "", Need.INCIDENTAL)


def comparable(pair: Pair, old: list[Line], new: list[Line]) -> tuple[list[Line], list[Line]]:
    """Return two listings without what the seed or the batch may have made different."""

    def without(is_left_out: Callable[[Line], bool]) -> tuple[list[Line], list[Line]]:
        return _without(old, is_left_out), _without(new, is_left_out)

    old, new = without(lambda line: not line.is_listed or line.child in pair.uneven_layers)
    looped = _uneven(_unrolled(old), _unrolled(new))
    if pair.masks_may_differ:
        # Where one batch multiplies by its lengths, another may multiply by a plain number.
        masking = _uneven(*([line for line in each if line.reads_mask] for each in (old, new)))
        applying = masking & _uneven(old, new) & _CAN_APPLY_A_MASK
        old, new = without(lambda line: line.reads_mask and line.name in applying)
        layout = _uneven(old, new) & LAYOUT if masking or not pair.batches_match else set()
        old, new = without(lambda line: line.name in layout)
    _forget_outputs(old, new)
    in_both = {line.name for line in old} & {line.name for line in new}
    looped &= _uneven(old, new) & in_both
    return _folded(old, looped), _folded(new, looped)


def _uneven(old: list[Line], new: list[Line]) -> set[str]:
    """Return the ops and children of which one listing has more lines than the other."""
    was, now = (collections.Counter(line.name for line in each) for each in (old, new))
    return {name for name in was + now if was[name] != now[name]}


def _without(lines: list[Line], is_left_out: Callable[[Line], bool]) -> list[Line]:
    """Take lines out. What read one of them now reads its operands, or a call's first operand."""
    sources: dict[Line | str, list[Operand]] = {line: [] for line in lines if is_left_out(line)}

    def resolved(operand: Operand) -> list[Operand]:
        if operand.source not in sources:
            return [operand]
        found = sources[operand.source] or [_CONSTANT]
        return [each._replace(need=max(each.need, operand.need)) for each in found]

    for line in 2 * lines:  # twice, since a line in a loop may read a later one
        if line in sources:
            required = [each for each in line.operands if each.need is Need.REQUIRED]
            operands = (required or line.operands)[: 1 if line.child else None]
            found = _each_once([each for operand in operands for each in resolved(operand)])
            sources[line] = found[:_MOST_SOURCES]
    kept = [line for line in lines if line not in sources]
    for line in kept:
        line.operands = [each for operand in line.operands for each in resolved(operand)]
    return kept


def _forget_outputs(old: list[Line], new: list[Line]) -> None:
    """Stop telling apart the outputs of an op whose number differs, as those of `unbind` do."""
    was, now = ({(x.name, len(x.node.shapes)) for x in each if x.node} for each in (old, new))
    uneven = {name for name, _ in was ^ now}
    sources = {line for line in old + new if line.name in uneven}
    for line in old + new:
        line.operands = [x._replace(output="") if x.source in sources else x for x in line.operands]


def _unrolled(lines: list[Line]) -> list[Line]:
    """Return the lines that are passes of a loop which the graph did not fold."""
    sites = [line.site for line in lines]
    last = {site: position for position, site in enumerate(sites)}
    looped: set[Hashable] = set()
    seen: dict[Hashable, int] = {}
    for position, site in enumerate(sites):
        if site in seen and site not in looped:
            between = set(sites[seen[site] : position])
            again = sum(last[each] >= position or each in looped for each in between)
            is_one_expression = len(between) == 1 and not lines[position].child  # a * b * c
            if again > _LOOP_SHARE * len(between) and not is_one_expression:
                looped |= between
        seen[site] = position
    counts = collections.Counter(sites)
    return [line for line in lines if line.site in looped and counts[line.site] > 1]


def _folded(lines: list[Line], looped: set[str]) -> list[Line]:
    """Merge the passes of these ops and children into the first, which then reads what any did."""
    firsts: dict[Hashable, Line] = {}
    merged: dict[Line | str, Line] = {}
    for line in lines:
        if line.name in looped and (first := firsts.setdefault(line.site, line)) is not line:
            merged[line] = first
            first.has_order = False
            first.passes += line.passes
            first.is_useful |= line.is_useful
            for each in line.operands:  # with a single pass, there would be no earlier one to read
                is_state = isinstance(each.source, Line) and each.source.name in looped
                first.operands.append(_optional(each) if is_state else each)
    kept = [line for line in lines if line not in merged]
    for line in kept:
        if not line.has_order or any(each.source in merged for each in line.operands):
            line.has_order = False
            operands = [x._replace(source=merged.get(x.source, x.source)) for x in line.operands]
            line.operands = _each_once(operands)
    return kept


def _optional(operand: Operand) -> Operand:
    return operand._replace(need=max(operand.need, Need.OPTIONAL))


def _each_once(operands: list[Operand]) -> list[Operand]:
    firsts: dict[Hashable, Operand] = {}
    for operand in operands:
        firsts.setdefault(operand[:2], operand)
    return list(firsts.values())
