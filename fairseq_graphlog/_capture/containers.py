"""Walks through any nesting of containers and objects, such as a batch or a model's output."""

from __future__ import annotations

import collections
import contextlib
import copy
import enum
import itertools
import logging
import types
from typing import Any, Callable, Iterable, Iterator, Mapping, Sequence, Tuple

from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from .._data.walk import reachable
from .compat import private

Path = Tuple[str, ...]  # the keys, indices and attributes that lead to an item
Contents = Iterable[Tuple[Any, Any]]  # the items of one container, each after its key

_MAX_ITEMS = 200_000  # this and the next keep a data set that hangs on a batch from being walked
_MAX_ITEMS_PER_CONTAINER = 10_000
_MAX_PATH_LENGTH = 12  # a deeper item is named by the start of its path and its own key
_MAX_CANDIDATES = 64  # tensors of a result among which its main output is sought

NEARBY_ITEMS = 500  # how far a frame's variables are searched for a tensor
SCALARS = frozenset({int, float, bool, str, bytes, complex, type(None)})
_PLAIN_CONTAINERS = frozenset({list, tuple, set, dict, collections.OrderedDict})
NEVER_OPENED = (
    Tensor, nn.Module, type, enum.Enum, logging.Logger,
    types.ModuleType, types.FunctionType, types.MethodType,
)  # fmt: skip


def contents_of(container: Any) -> Contents:
    """Return the items and the stored attributes, without running properties or `__getitem__`."""
    if type(container) in (list, tuple):
        return enumerate(container)
    if type(container) is dict:
        return container.items()
    if isinstance(container, NEVER_OPENED):
        return ()
    attributes = [*slot_values(container).items(), *attributes_of(container).items()]
    items: Contents = ()
    if isinstance(container, collections.OrderedDict):  # a subclass's own `items` may import code
        items = collections.OrderedDict.items(container)
    elif isinstance(container, dict):
        items = dict.items(container)
    elif isinstance(container, (collections.UserDict, types.MappingProxyType)):
        items = container.items()
    elif isinstance(container, (list, tuple, set, frozenset, collections.deque)):
        items = zip(getattr(type(container), "_fields", itertools.count()), container)
    elif isinstance(container, Mapping):
        items = (each for _, x in attributes if isinstance(x, dict) for each in x.items())
    return itertools.chain(items, attributes)


def walk(
    root: object,
    contents: Callable[[Any], Contents] = contents_of,
    budget: int = _MAX_ITEMS,
    per_container: int = _MAX_ITEMS_PER_CONTAINER,
    depth_first: bool = False,
) -> Iterator[tuple[Any, Any, Any, int]]:
    """Yield (container, key, item, depth) for the root and all under it, except for scalars.

    An item is opened once, with `contents`, after it was first yielded. Past `budget` items in
    all, or `per_container` in one container, the rest is left out.
    """
    opened = {}  # holds on to the items, so that no id is reused
    pending = collections.deque([(None, None, root, 0)])
    while pending:
        _, _, item, depth = entry = pending.popleft()
        yield entry
        if type(item) is not Tensor and budget > 0 and id(item) not in opened:
            opened[id(item)] = item
            inside = list(itertools.islice(contents(item), min(budget, per_container)))
            budget -= len(inside)
            more: Any = [(item, key, x, depth + 1) for key, x in inside if type(x) not in SCALARS]
            pending.extendleft(reversed(more)) if depth_first else pending.extend(more)


def find_tensors(root: object, budget: int = _MAX_ITEMS) -> list[tuple[Path, Tensor]]:
    """Return each tensor under `root` once, with the shortest path to it."""
    if isinstance(root, Tensor):
        return [((), root)]
    is_empty = type(root) in _PLAIN_CONTAINERS and not root
    if is_empty or type(root) in SCALARS or isinstance(root, NEVER_OPENED):
        return []
    found = []
    paths: dict[int, Path] = {id(root): ()}
    for container, key, item, _ in walk(root, contents_of, budget):
        if id(item) not in paths:
            path = paths[id(item)] = (*paths[id(container)][: _MAX_PATH_LENGTH - 1], str(key))
            if isinstance(item, Tensor):
                found.append((path, item))
    return found


def main_output(result: object, tensors: Sequence[Tensor]) -> Tensor:
    """Choose among a result's tensors: the first that is neither a mask, a length nor a scalar."""
    if len(tensors) == 1:
        return tensors[0]
    ids = set(map(id, tensors))
    entries = walk(result, per_container=_MAX_CANDIDATES, depth_first=True)
    in_order = (item for _, _, item, _ in entries if id(item) in ids)

    def rank(tensor: Tensor) -> tuple[bool, bool, bool]:
        is_real = tensor.is_floating_point() or tensor.is_complex()
        return tensor.numel() > 1, is_real, tensor.dim() > 1

    return max(list(itertools.islice(in_order, _MAX_CANDIDATES)) or tensors, key=rank)


def moved_to(root: Any, device: Any) -> Any:
    """Return `root` with its tensors on `device`. Only the containers around them are copied."""
    items: dict[int, Any] = {}
    holders = collections.defaultdict(list)
    # A PackedSequence is moved whole, since it knows which of its tensors must stay on the CPU.
    movable = (Tensor, PackedSequence)
    entries = walk(root, lambda x: () if isinstance(x, movable) else contents_of(x))
    for container, _, item, _ in entries:
        items.setdefault(id(item), item)
        holders[id(item)].append(id(container))
    moved = {key: item.to(device) for key, item in items.items() if isinstance(item, movable)}
    changed = reachable(moved, holders.__getitem__)
    memo = {**{key: item for key, item in items.items() if key not in changed}, **moved}
    for key in reversed(items):  # innermost first, so that deepcopy never recurses far
        if key not in memo:
            memo[key] = copy.deepcopy(items[key], memo)
    return memo[id(root)]


def attributes_of(instance: object) -> dict[str, Any]:
    """Return an object's `__dict__`, or an empty dict, without running its `__getattr__`."""
    try:
        return (
            object.__getattribute__(instance, "__dict__") if type(instance).__dictoffset__ else {}
        )
    except (AttributeError, TypeError):
        return {}


def slot_values(instance: object) -> dict[str, Any]:
    """Return those of an object's `__slots__` that are set."""
    values = {}
    for name, slot in slots_of(type(instance)).items():
        with contextlib.suppress(AttributeError):
            values[name] = slot.__get__(instance)
    return values


@private.cached_by_class
def slots_of(kind: type) -> dict[str, Any]:
    """Return the descriptors of a class's `__slots__`, the inherited ones too."""
    return {
        name: slot
        for cls in kind.__mro__
        if "__slots__" in vars(cls)
        for name, slot in vars(cls).items()
        if isinstance(slot, types.MemberDescriptorType)
    }
