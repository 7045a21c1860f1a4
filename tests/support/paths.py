"""Finds the paths that a drawing suggests and the ops don't have.

A closed module, function or loop is the user's own box, so it may join all that it holds.
"""

import collections

from fairseq_graphlog._data.graph import BoxKind
from fairseq_graphlog._data.recording import nodes_under
from fairseq_graphlog._data.walk import reachable
from fairseq_graphlog._reports.picture.figure import Composer, Opener, Overview

_OURS = (BoxKind.GROUP, BoxKind.BOOKKEEPING)


def _false_paths(drawn, true, members):
    """Compare two lists of edges. `members` has what each end of a drawn edge stands for."""
    links = [collections.defaultdict(set), collections.defaultdict(set)]
    for edges, found in zip((drawn, true), links):
        for start, end in edges:
            found[start].add(end)
    for start in list(links[0]):
        reached = reachable(members[start], links[1].__getitem__)
        for end in reachable([start], links[0].__getitem__):
            if reached.isdisjoint(members[end]):
                yield start, end


def false_paths_in_tensorboard(board):
    """Return them for each scope of a `Drawn`, as it looks with its children closed."""
    theirs = {name for name, box in board.stored["boxes"].items() if box["kind"] not in _OURS}
    found = []
    for scope in board.children:
        depth = len(scope.split("/")) if scope else 0
        inside = board.scope(scope) if scope else set(board.nodes)
        child, unit, members = {}, {}, collections.defaultdict(set)
        for name in inside:
            parts = name.split("/")
            around = ["/".join(parts[:end]) for end in range(depth + 1, len(parts) + 1)]
            child[name], unit[name] = around[0], next(filter(theirs.__contains__, around), name)
        drawn, true = [], []
        for reader, sources in board.sources.items():
            for source in sources:
                if {source, reader} & inside and board.nodes[source].op != "Const":
                    ends = [(source, f"from {source}"), (reader, f"to {reader}")]
                    drawn.append([child.get(*each) for each in ends])
                    true.append([unit.get(*each) for each in ends])
                    for shown, real in zip(drawn[-1], true[-1]):
                        members[shown].add(real)
        found += [(scope, *ends) for ends in _false_paths(drawn, true, members)]
    return found


def false_paths_in_pictures(graph):
    """Return them for each box's picture at several depths, and for its view on the page."""
    composer = Composer(graph._data)
    parts = composer.parts
    boxes = [parts.of_module("")]
    openers = []
    for box in boxes:
        if box.module is not None:
            openers += [kind(parts, box, depth) for kind in (Opener, Overview) for depth in (1, 3)]
        openers.append(Opener(parts, box, 0, for_page=True))
        boxes += [part for part in parts.grouped(box) if part.box and part.is_worth_opening]
    edges = [(s, i) for i, node in enumerate(graph._data.nodes) for s, _ in node.inputs]
    found = []
    for opener in openers:
        figure = composer.compose(opener)
        twins, true, members = collections.defaultdict(list), edges.copy(), {}
        for index, twin in opener.twins.items():
            twins[twin.node].append(index)
        for leaf in figure.leaves():
            own = [i for each in leaf.copies or [leaf] for i in each.nodes]
            own += [index for index, _ in leaf.tensors]
            members[leaf] = reachable(own, twins.__getitem__)
            for box in (box for each in leaf.copies or [leaf] for box in _closed(each.box)):
                ring = nodes_under(box)
                true += zip(ring, ring[1:] + ring[:1])
        # The criterion is drawn as reading the model's results from the outputs that name them.
        true += [(i, s) for s, i in edges if graph._data.nodes[i].kind == "output"]
        paths = _false_paths(figure.arrows, true, members)
        found += [(opener.top.label, start.label, end.label) for start, end in paths]
    return found


def _closed(box):
    """Return the outermost of the user's own boxes in a closed part."""
    if box is None or isinstance(box, int):
        return []
    return [each for c in box.children for each in _closed(c)] if box.kind in _OURS else [box]
