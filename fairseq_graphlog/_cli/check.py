"""Try a fairseq training command for two updates on one device, with every check.

usage: fairseq-graphlog check [--ignore KIND[:MODULE]]... [--format text|json] [PROGRAM] ARGUMENTS

PROGRAM is fairseq-train, fairseq-hydra-train or fairseq-graphlog train.
It saves no checkpoint and writes no log. The exit status is 0 if the run is healthy,
1 on a warning, and 2 if it could not run.
"""

from __future__ import annotations

import contextlib
import os
import sys
import traceback
from typing import TYPE_CHECKING, Iterator, NamedTuple

from .._data.errors import InputError
from .._data.findings import WARNING
from .._data.kinds import parse_kind
from .._data.text import first_line, one_line
from .._reports.table import printable
from .._trainers.fairseq.compat import require_support
from .options import import_fairseq

if TYPE_CHECKING:
    from .._trainers.verdict import Verdict


_OPTIONS = ("--ignore", "--format")


class _Options(NamedTuple):
    """Our own options, and the command that follows them."""

    ignored: list[str]
    format: str
    command: list[str]


def run(arguments: list[str]) -> int:
    options = _parse(arguments)
    if options.command in (["-h"], ["--help"]):
        print(__doc__)
        return 0
    with _stdout_to_stderr():
        verdict = _check(options.command)
    if verdict.error is not None and not isinstance(verdict.error, InputError):
        error = verdict.error
        traceback.print_exception(type(error), error, error.__traceback__)
    lines = list(_report(verdict))
    if lines:
        print("\n".join(map(printable, lines)), flush=True)
    if verdict.error is not None:
        raise InputError(f"the check could not run: {_reason(verdict.error)}")
    return int(any(each.level == WARNING for each in verdict.findings))


def _parse(arguments: list[str]) -> _Options:
    """Take our options off the front. Unlike argparse, leave `--ignore-prefix-size` alone."""
    words = list(arguments)
    values: dict[str, list[str]] = {name: [] for name in _OPTIONS}
    while words and words[0].partition("=")[0] in values:
        name, has_value, value = words.pop(0).partition("=")
        if not (has_value or words):
            raise InputError(f"{name} needs a value")
        values[name].append(value if has_value else words.pop(0))
    ignored = [parse_kind(each.partition(":")[0]) for each in values["--ignore"]]
    return _Options(ignored, ["text", *values["--format"]][-1], words)


def _check(command: list[str]) -> Verdict:
    """Run the command as a dry run. Each kind of command is one function that gives a verdict."""
    if not command:
        raise InputError("check needs the arguments of fairseq-train or fairseq-hydra-train")
    return _check_fairseq(command)


def _check_fairseq(command: list[str]) -> Verdict:
    import_fairseq("check", "fairseq_cli.train")
    require_support()
    from .._trainers.fairseq.launch import check_command

    return check_command(command)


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
    yield from (each.line for each in verdict.coverage if each.is_checked)
    if verdict.start:
        yield verdict.start
    left = (each for each in verdict.coverage if not each.is_checked)
    yield from (each.line for each in sorted(left, key=lambda each: not each.is_open))
    if verdict.error is None:
        count = sum(each.level == WARNING for each in findings)
        yield ""
        yield "1 warning." if count == 1 else f"{count or 'No'} warnings."
