"""The result of `fairseq-graphlog check`. The launcher reads it, so it needs no torch."""

from __future__ import annotations

import traceback
from dataclasses import dataclass, field, replace
from typing import Hashable, Iterable, Sequence

from .._data.findings import (
    FATAL_KINDS,
    WARNING,
    Coverage,
    Diagnosis,
    Finding,
    checked,
    not_checked,
)
from .._data.graph import Status
from .._data.messages import InputError, first_line, listed, one_line
from .._training.ignores import Ignore, accept, left_over, touching

# The search for each of these ends at the first op that shows it.
_FIRST_ONLY = ("batch leak", "future leak", "padding leak", "decoding differs")


@dataclass
class Verdict:
    """The findings of a check, and how far it looked."""

    diagnoses: list[Diagnosis] = field(default_factory=list)  # of all steps, with their repeats
    coverage: list[Coverage] = field(default_factory=list)
    start: str = ""  # the line on which checkpoint was loaded
    unused_ignores: dict[Ignore, str] = field(default_factory=dict)  # and why
    unused_breaks_ddp: bool = False  # in the job itself, though not in its dry run
    error: BaseException | None = None  # why it could not run. An InputError needs no traceback
    fairseq: str = ""  # the one that the job imported
    changes: dict[str, list[str]] = field(default_factory=dict)  # the files that it would "remove"
    refused: list[str] = field(default_factory=list)
    limit_of_guard: str = ""  # which writes this system cannot divert or refuse

    @property
    def findings(self) -> list[Finding]:
        return [each.finding for each in self.diagnoses]

    @property
    def status(self) -> int:
        """The command's exit status."""
        has_warning = any(each.level == WARNING for each in self.findings)
        return int(has_warning) if self.error is None else 2

    @property
    def reported(self) -> list[Diagnosis]:
        """The warnings and then the rest, each only as the first step showed it."""
        first: dict[tuple[Hashable, ...], Diagnosis] = {}
        for each in self.diagnoses:
            first.setdefault(_identity(each), each)
        warned = {key[1:] for key in first if key[0] == WARNING}  # it may have begun as info
        kept = (each for key, each in first.items() if key[0] == WARNING or key[1:] not in warned)
        return sorted(kept, key=lambda each: each.finding.level != WARNING)

    def portable(self) -> Verdict:
        """Return a copy for the launcher, whose Python may not know the error's class."""
        return replace(self, error=self.error and InputError(_reason(self.error)))

    def add(self, *found: Finding | Diagnosis) -> None:
        for each in found:
            diagnosis = each if isinstance(each, Diagnosis) else Diagnosis(each)
            self.diagnoses += [
                diagnosis._replace(finding=x, excerpts=None) for x in diagnosis.logged
            ]

    def drop(self, kind: str, level: str) -> None:
        """Take back findings that later updates have contradicted."""
        kept = (x for x in self.diagnoses if (x.finding.kind, x.finding.level) != (kind, level))
        self.diagnoses = list(kept)

    def accept(self, ignores: Sequence[Ignore]) -> None:
        """Turn the findings that these ignores cover into info. Call this last."""
        idle = dict.fromkeys(ignores, "matched no finding")
        for index, diagnosis in enumerate(self.diagnoses):
            found = touching(dict.fromkeys(ignores), diagnosis)
            if found and (rest := left_over(found, diagnosis)):
                names = listed([name or "the model" for name in rest], 3)
                why = f"accepted nothing, since the finding is also about {names}"
                idle.update({each: why for each in found if each in idle})
            elif found:
                idle = {each: why for each, why in idle.items() if each not in found}
                self.diagnoses[index] = accept(found, diagnosis)
        self.unused_ignores = idle
        for diagnosis in self.diagnoses:
            kind = diagnosis.finding.kind
            if diagnosis.is_accepted and kind in _FIRST_ONLY and Ignore(kind) not in ignores:
                self.not_checked(f"any further {kind}", "the accepted one would hide it")

    def cover(self, coverage: Iterable[Coverage]) -> None:
        self.coverage = list(dict.fromkeys([*self.coverage, *coverage]))

    def checked(self, what: str, detail: str) -> None:
        self.cover([checked(what, detail)])

    def not_checked(self, what: str, why: str, by_design: bool = False) -> None:
        """`by_design` is for what no check ever looks at. It does not count as left open."""
        self.cover([not_checked(what, why, by_design)])

    def stop_at_nan(self, error: BaseException) -> None:
        """Note that the trainer raised `error` because of a NaN, which is then a finding."""
        if not any(map(_is_fatal, self.findings)):
            self.add(Finding(Status.NAN.value, "", "", "", f"training stopped: {error}"))
        self.not_checked("leaks, and everything after the NaN", "training stopped there")


def _reason(error: BaseException) -> str:
    """Return the error's first line, or else the line of code that raised it."""
    if isinstance(error, InputError):
        return first_line(error)
    if first_line(error) or error.__traceback__ is None:
        return one_line(error)
    frame = traceback.extract_tb(error.__traceback__)[-1]
    return f"{type(error).__name__} at {frame.filename}:{frame.lineno}: {frame.line}"


def _identity(diagnosis: Diagnosis) -> tuple[Hashable, ...]:
    """Leave out the message: it may hold numbers, and LayerDrop changes which layer comes first."""
    finding = diagnosis.finding
    if finding.kind == Status.NAN.value:  # later updates inherit the first
        return finding.level, finding.kind, diagnosis.is_accepted
    place = finding.source or finding.module
    return finding.level, finding.kind, finding.op, place, diagnosis.is_accepted


def _is_fatal(finding: Finding) -> bool:
    return finding.kind in FATAL_KINDS
