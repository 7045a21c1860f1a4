"""Try a fairseq training command for two updates on one device, with every check.

usage: fairseq-graphlog check [PROGRAM] ARGUMENTS

PROGRAM is fairseq-train, fairseq-hydra-train or fairseq-graphlog train.
It saves no checkpoint and writes no log. The exit status is 0 if the run is healthy,
1 on a warning, and 2 if it could not run.
"""

from __future__ import annotations

import contextlib
import os
import sys
import traceback
from typing import TYPE_CHECKING, Iterator

from .._data.errors import InputError
from .._data.findings import WARNING
from .._data.text import first_line, one_line
from .._reports.table import printable
from .._trainers.fairseq.compat import require_support
from .options import import_fairseq

if TYPE_CHECKING:
    from .._trainers.fairseq.dry_run import Verdict


def run(arguments: list[str]) -> int:
    if not arguments:
        raise InputError("check needs the arguments of fairseq-train or fairseq-hydra-train")
    if arguments in (["-h"], ["--help"]):
        print(__doc__)
        return 0
    with _stdout_to_stderr():
        import_fairseq("check", "fairseq_cli.train")
        require_support()
        from .._trainers.fairseq.launch import check_command

        verdict = check_command(arguments)
    if verdict.error is not None and not isinstance(verdict.error, InputError):
        error = verdict.error
        traceback.print_exception(type(error), error, error.__traceback__)
    lines = list(_report(verdict))
    if lines:
        print("\n".join(map(printable, lines)), flush=True)
    if verdict.error is not None:
        raise InputError(f"the check could not run: {_reason(verdict.error)}")
    return int(any(each.level == WARNING for each in verdict.findings))


@contextlib.contextmanager
def _stdout_to_stderr() -> Iterator[None]:
    """Keep the standard output for the report. Compiled code such as gloo prints to it too."""
    sys.stdout.flush()
    saved = os.dup(1)
    os.dup2(2, 1)
    try:
        with contextlib.redirect_stdout(sys.stderr):
            yield
    finally:
        sys.stdout.flush()
        os.dup2(saved, 1)
        os.close(saved)


def _reason(error: BaseException) -> str:
    """Return the error's first line, or else the line of code that raised it."""
    if isinstance(error, InputError):
        return first_line(error)
    if first_line(error):
        return one_line(error)
    frame = traceback.extract_tb(error.__traceback__)[-1]
    return f"{type(error).__name__} at {frame.filename}:{frame.lineno}: {frame.line}"


def _report(verdict: Verdict) -> Iterator[str]:
    findings = sorted(verdict.findings, key=lambda each: each.level != WARNING)
    for finding in findings:
        yield f"{finding.level}: {finding.kind}: {finding.message}"
    if findings:
        yield ""
    lines = filter(None, (*verdict.coverage, verdict.start))
    yield from sorted(lines, key=lambda line: line.startswith("Not"))
    if verdict.error is None:
        count = sum(each.level == WARNING for each in findings)
        yield ""
        yield "1 warning." if count == 1 else f"{count or 'No'} warnings."
