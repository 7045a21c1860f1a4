"""Finding tensors in any nesting of containers and objects."""

from __future__ import annotations

import collections
import copy
import enum
import itertools
import logging
import types
from typing import Any, Iterable, Iterator, Mapping, Sequence, Tuple

from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from .compat import private

Path = Tuple[str, ...]

# The search is breadth first, so these limits drop the deepest and last items.
_MAX_ITEMS = 200_000
_MAX_ITEMS_PER_CONTAINER = 10_000
_MAX_PATH_LENGTH = 12
_MAX_CANDIDATES = 64

SCALARS = frozenset({int, float, bool, str, bytes, complex, type(None)})
CLOSED = (
    nn.Module,
    type,
    enum.Enum,
    logging.Logger,
    types.ModuleType,
    types.FunctionType,
    types.MethodType,
)


def find_tensors(root: object, budget: int = _MAX_ITEMS) -> list[tuple[Path, Tensor]]:
    """Return each tensor under `root` once, with the shortest path to it."""
    if isinstance(root, Tensor):
        return [((), root)]
    found = []
    paths: dict[int, Path] = {}
    for parent, key, item in _walk(root, budget):
        if id(item) not in paths:
            path = () if parent is None else (*paths[id(parent)][: _MAX_PATH_LENGTH - 1], str(key))
            paths[id(item)] = path
            if isinstance(item, Tensor):
                found.append((path, item))
    return found


def main_output(result: object, tensors: Sequence[Tensor]) -> Tensor:
    """Choose among a result's tensors: the first that is neither a mask, a length nor a scalar."""
    if len(tensors) == 1:
        return tensors[0]
    known, pending = set(map(id, tensors)), [result]
    ordered: list[Tensor] = []
    while pending and len(ordered) < _MAX_CANDIDATES:
        item = pending.pop()
        if isinstance(item, Tensor):
            ordered += [item] * (id(item) in known)
        elif type(item) not in SCALARS and not isinstance(item, CLOSED) and id(item) not in known:
            known.add(id(item))
            pending += [each for _, each in itertools.islice(contents_of(item), _MAX_CANDIDATES)][
                ::-1
            ]

    def rank(tensor: Tensor) -> tuple[bool, bool, bool, bool]:
        is_real = tensor.is_floating_point() or tensor.is_complex()
        return tensor.numel() > 1, is_real, tensor.requires_grad, tensor.dim() > 1

    return max(ordered or tensors, key=rank)


def moved_to(root: Any, device: Any) -> Any:
    """Copy the containers that hold tensors, with those on `device`; share all else."""
    items: dict[int, Any] = {}
    holders = collections.defaultdict(list)
    for parent, _, item in _walk(root, _MAX_ITEMS, closed=(PackedSequence,)):
        items.setdefault(id(item), item)
        if parent is not None:
            holders[id(item)].append(id(parent))
    # A PackedSequence knows which of its tensors must stay on the CPU.
    moved = {
        key: x.to(device) for key, x in items.items() if isinstance(x, (Tensor, PackedSequence))
    }
    changed = set(moved)
    pending = list(moved)
    while pending:
        fresh = set(holders[pending.pop()]) - changed
        changed |= fresh
        pending += fresh
    memo = {key: item for key, item in items.items() if key not in changed}
    memo.update(moved)
    for key in reversed(items):  # innermost first, so that deepcopy never recurses far
        if key not in memo:
            memo[key] = copy.deepcopy(items[key], memo)
    return memo.get(id(root), root)


def _walk(
    root: object, budget: int, closed: tuple[type, ...] = ()
) -> Iterator[tuple[Any, Any, Any]]:
    """Yield (container, key, item) for everything but scalars, opening each container once."""
    opened = {id(root): root}  # holds on to the items, so that no id is reused
    queue = collections.deque([root])
    closed = (Tensor, *CLOSED, *closed)
    yield None, None, root
    while queue and budget > 0:
        container = queue.popleft()
        if container is None or isinstance(container, closed):
            continue
        for key, item in itertools.islice(
            contents_of(container), min(budget, _MAX_ITEMS_PER_CONTAINER)
        ):
            budget -= 1
            if type(item) in SCALARS:
                continue
            yield container, key, item
            if id(item) not in opened:
                opened[id(item)] = item
                queue.append(item)


def contents_of(container: Any) -> Iterable[tuple[Any, Any]]:
    """Return the items and the stored attributes, each with its key."""
    if type(container) in (list, tuple):
        return enumerate(container)
    if type(container) is dict:
        return container.items()
    entries: Iterable[tuple[Any, Any]] = ()
    if isinstance(container, (dict, collections.UserDict, types.MappingProxyType)):
        entries = container.items()
    elif isinstance(container, (list, tuple, set, frozenset, collections.deque)):
        entries = zip(getattr(type(container), "_fields", itertools.count()), container)
    elif isinstance(container, Mapping):
        # Its __getitem__ may compute or load, so look only at what it stores.
        stores = [value for _, value in _attributes(container) if isinstance(value, dict)]
        entries = itertools.chain.from_iterable(store.items() for store in stores)
    return itertools.chain(entries, _attributes(container))


@private.by_class
def slots_of(kind: type) -> dict[str, Any]:
    """Return the descriptors of a class's `__slots__`, the inherited ones too."""
    return {
        name: slot
        for cls in kind.__mro__
        if "__slots__" in vars(cls)
        for name, slot in vars(cls).items()
        if isinstance(slot, types.MemberDescriptorType)
    }


def _attributes(instance: object) -> Iterator[tuple[str, Any]]:
    """Yield stored attributes, without running properties or __getattr__."""
    for name, slot in slots_of(type(instance)).items():
        try:
            yield name, slot.__get__(instance)
        except AttributeError:  # never assigned
            continue
    try:
        stored = object.__getattribute__(instance, "__dict__")
    except AttributeError:
        return
    yield from list(stored.items())
