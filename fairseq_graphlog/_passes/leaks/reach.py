"""Says what the passes could not see, so that no leak counts as checked there."""

from __future__ import annotations

from typing import Collection, Iterable, Mapping, Sequence

from torch import Tensor

from ..._checks.problems import shortened
from ..._data.findings import Coverage, not_checked
from ..._data.graph import lineage
from ..._data.walk import downstream_of, upstream_of
from .gates import Factors
from .scores import Flow

Trained = Mapping[Tensor, str]  # the weights that got a gradient, and their names


def unseen_weights(
    flow: Flow,
    factors: Factors,
    results: Collection[int],
    *,
    gates: Iterable[int],
    head: Iterable[int],
    trained: Trained,
) -> dict[str, str]:
    """Name the trained weights that the results do not show, each group with the reason.

    `results` are the nodes that are compared, `gates` the weights that were opened for that.
    """
    reopened = downstream_of(flow.readers, gates)
    closed = {index for index, factor in factors.closed.items() if factor not in reopened}
    shown = upstream_of(flow.nodes, results, lambda index: index not in closed)
    reached, seen = (
        {id(factors.weights[i]) for i in (*nodes, *head) if i in factors.weights}
        for nodes in (upstream_of(flow.nodes, results), shown)
    )
    layers = {name: id(x) for x, name in trained.items() if x.numel() > 1}  # a scalar mixes nothing
    groups = {
        "a factor near zero hides it": reached - seen,
        "it trains, but in eval mode it has no part in the call's result": (
            set(layers.values()) - reached
        ),
    }
    names = {why: _owners(layers, keys) for why, keys in groups.items()}
    return {shortened(each): why for why, each in names.items() if each}


def _owners(weights: Mapping[str, int], chosen: Collection[int]) -> list[str]:
    """Name the chosen weights by the largest modules that hold no others."""
    others = {x for name, key in weights.items() if key not in chosen for x in lineage(name)}
    owners = (
        [name, *(x for x in lineage(name) if x and x not in others)][-1]
        for name, key in weights.items()
        if key in chosen
    )
    return list(dict.fromkeys(owners))


def narrowed(coverage: Sequence[Coverage], unseen: Mapping[str, str]) -> list[Coverage]:
    """Take these parts of the model out of what was checked, and leave them open."""
    if not (unseen and any(each.is_checked for each in coverage)):
        return list(coverage)
    rest = f" outside {' and '.join(unseen)}"
    kept = [x._replace(what=x.what + rest) if x.is_checked else x for x in coverage]
    return [*kept, *(not_checked(f"leaks in {names}", why) for names, why in unseen.items())]
