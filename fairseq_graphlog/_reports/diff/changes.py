"""One line of a diff, and how the lines of repeated layers become one."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Iterable

from ..._data.graph import Node
from ..._data.messages import listed, ranges

_MAX_LISTED = 10


@dataclass(frozen=True)
class Change:
    """One difference from the first graph to the second, as `Graph.diff` returns it.

    Attributes:
        module: The name of the module that changed. "" is the model and the code around it.
        message: What changed. If other modules changed in the same way, it ends with their names.
    """

    module: str
    message: str


def change_in(module: str | None, message: str) -> Change:
    """Return a change of this module. None stands for the code around the model."""
    return Change(module or "", f"outside the model, {message}" if module is None else message)


def call_text(node: Node) -> str:
    return f"`{node.op}({node.arguments})`" if node.arguments else f"`{node.op}`"


def joined(words: Iterable[str]) -> str:
    return listed(list(words), _MAX_LISTED)


def again(count: int) -> str:
    """Return the end of a message whose line of code makes this many further, like changes."""
    return f", and likewise {count:,} more time{'s' if count > 1 else ''}" if count else ""


def merge_alike(changes: Iterable[Change]) -> list[Change]:
    """Keep the first of the changes with the same message, and have it name the others' modules."""
    alike: dict[str, dict[str, None]] = {}
    for change in changes:
        alike.setdefault(change.message, {})[change.module] = None
    return [
        Change(first, f"{message}; likewise in {_with_ranges(others)}" if others else message)
        for message, (first, *others) in alike.items()
    ]


def is_number(part: str) -> bool:
    return part.isascii() and part.isdigit()


def without_numbers(module: str) -> tuple[str, ...]:
    """Return what the names of a module in each of the repeated layers have in common."""
    return tuple(part for part in module.split(".") if not is_number(part))


def _with_ranges(names: Iterable[str]) -> str:
    """Write `layers.1.fc`, `layers.2.fc` and `layers.3.fc` as `layers.1-3.fc`."""
    numbers: dict[tuple[str, str], list[int]] = {}
    for name in names:
        parts = name.split(".")
        at = next((i for i, part in enumerate(parts) if is_number(part)), None)
        if at is None:
            numbers[name or "the model", ""] = []
        else:
            around = ".".join([*parts[:at], ""]), ".".join(["", *parts[at + 1 :]])
            numbers.setdefault(around, []).append(int(parts[at]))
    words = []
    for (head, tail), each in numbers.items():
        spans = ",".join(ranges(sorted(each)))
        words.append(f"{head}{{{spans}}}{tail}" if "," in spans else f"{head}{spans}{tail}")
    return joined(words)
