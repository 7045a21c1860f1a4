"""The option `--ignore KIND[:MODULE]`, and which findings it accepts."""

from __future__ import annotations

import importlib
import re
from typing import Iterable, NamedTuple, Sequence

from .._data.findings import QUOTES, Diagnosis, is_kind, parse_kind
from .._data.messages import InputError
from .._patching import standard_library_first


class Ignore(NamedTuple):
    """One kind, in one module or weight. "" stands for everywhere."""

    kind: str
    module: str = ""

    def __str__(self) -> str:
        return self.kind.replace(" ", "-") + (f":{self.module}" if self.module else "")

    def covers(self, name: str) -> bool:
        """Tell whether a module or a weight is the named one, or lies under it."""
        return not self.module or f"{name}.".startswith((f"{self.module}.", f"{self.module}["))


def parse_ignores(value: str | Iterable[str] | None) -> list[Ignore]:
    """Parse None, one value of the option or several. Each may list several with commas."""
    if value is None:
        return []
    texts = value if isinstance(value, Iterable) and not isinstance(value, str) else [value]
    ignores = []
    for part in (part for text in texts for part in str(text).split(",")):
        _register_kinds()
        kind, has_module, module = part.partition(":")
        ignores.append(Ignore(parse_kind(kind), module.strip(f" \t\r\n.{QUOTES}")))
        if has_module and not ignores[-1].module:  # as from a variable that is not set
            raise InputError(f"{part.strip()!r} names no module after its colon")
    return ignores


def completes_kind(value: str, word: str) -> bool:
    """Tell whether a word is the second half of the last kind in the option's value."""
    _register_kinds()
    start = value.rpartition(",")[2]
    return not is_kind(start) and is_kind(f"{start} {re.split('[:,]', word)[0]}")


def _register_kinds() -> None:
    """Import the checks only now, so that a command without the option starts sooner."""
    with standard_library_first():
        importlib.import_module(".._checks", __package__)


def accept(ignores: Iterable[Ignore], diagnosis: Diagnosis) -> Diagnosis:
    """Return the finding as info if the ignores cover all of it, and otherwise as it is."""
    found = touching(dict.fromkeys(ignores), diagnosis)
    if diagnosis.is_accepted or not found or left_over(found, diagnosis):
        return diagnosis
    return diagnosis.accepted(" ".join(f"--ignore {each}" for each in found))


def touching(ignores: Iterable[Ignore], diagnosis: Diagnosis) -> list[Ignore]:
    """Return the ignores that name all of a finding, or a part of it."""
    finding = diagnosis.finding
    names = (*_blamed(diagnosis), *finding.affected)
    return [x for x in ignores if x.kind == finding.kind and any(map(x.covers, names))]


def left_over(ignores: Sequence[Ignore], diagnosis: Diagnosis) -> list[str]:
    """Return what these ignores leave of a finding.

    That is nothing if they cover every module that it blames, or every weight that it affects.
    """
    both = (names for names in (diagnosis.finding.affected, _blamed(diagnosis)) if names)
    rests = [[name for name in names if not any(x.covers(name) for x in ignores)] for names in both]
    return rests[0] if all(rests) else []


def _blamed(diagnosis: Diagnosis) -> tuple[str, ...]:
    finding = diagnosis.finding
    if finding.affected and not finding.op:  # its module is only that of its first weight
        return ()
    return (finding.module, *diagnosis.other_modules)
