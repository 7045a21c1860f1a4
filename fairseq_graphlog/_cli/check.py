"""Try any training command for a few updates, with every check, and change no file.

For fairseq, the program may be left out. The exit status is 0 if the run is healthy, 1 on a
warning, and 2 if it could not run.
"""

from __future__ import annotations

import functools
import json
import sys
from typing import TYPE_CHECKING, Iterator

from .._data.findings import SUBJECTS, WARNING, Coverage
from .._data.messages import InputError, listed
from .._launch.command import command_to_check
from .._launch.supervisor import check_command
from .._launch.verdict import Verdict
from .._reports.table import printable
from .._training.ignores import Ignore, parse_ignores
from .options import PROGRAM, CommandParser, positive_integer

_FORMATS = ("text", "json")


def run(arguments: list[str]) -> int:
    parser = CommandParser("check", __doc__)
    text = "the form of the report (default: text)"
    parser.add_argument("--format", type=str.lower, choices=_FORMATS, default="text", help=text)
    text = "stop the command if there is no verdict by then (default: 1800)"
    parser.add_argument(
        "--timeout", metavar="SECONDS", type=positive_integer, default=1800, help=text
    )
    options, words = parser.split(arguments)
    report = functools.partial(_report, options.format, words)
    try:
        ignores = parse_ignores(options.ignore)
        command = command_to_check(words)
        return check_command(command, options.timeout, functools.partial(report, ignores))
    except InputError as error:
        return report([], Verdict(error=error))


def _report(form: str, words: list[str], ignores: list[Ignore], verdict: Verdict) -> int:
    verdict.accept(ignores)
    print(json_report(verdict) if form == "json" else text_report(verdict), end="", flush=True)
    if verdict.status and (late := _misplaced(words)):
        print(
            f"{PROGRAM}: if {late} is meant for check, put it ahead of the command", file=sys.stderr
        )
    if verdict.error is not None:
        reason = printable(str(verdict.error))
        print(f"{PROGRAM}: the check could not run: {reason}", file=sys.stderr, flush=True)
    return verdict.status


def _misplaced(command: list[str]) -> str | None:
    """Return an option inside the command that looks like ours. The program may have its own."""
    words = [part for word in command for part in word.split("=", 1)]
    for name, value in zip(words, words[1:]):
        if name == "--ignore" or (name == "--format" and value in _FORMATS):
            return name
    return None


if TYPE_CHECKING:
    from .._launch.verdict import Verdict


def text_report(verdict: Verdict) -> str:
    findings = [each.finding for each in verdict.reported]
    coverage = list(_joined(verdict.coverage))
    left = sorted((x for x in coverage if not x.is_checked), key=lambda each: not each.is_open)
    unused = [f"--ignore {each} {why}." for each, why in verdict.unused_ignores.items()]
    blocks = [
        [f"{each.level}: {each.kind}: {each.message}" for each in findings],
        [*(x.line for x in coverage if x.is_checked), verdict.start, *(x.line for x in left)],
        [verdict.fairseq and f"The job uses {verdict.fairseq}.", *_about_files(verdict)],
        [*unused, _last_line(verdict)] if verdict.error is None else [],
    ]
    texts = ("".join(f"{printable(line)}\n" for line in block if line) for block in blocks)
    return "\n".join(filter(None, texts))


def json_report(verdict: Verdict) -> str:
    document = {
        "status": verdict.status,
        "error": verdict.error and str(verdict.error),
        "findings": [{**vars(x.finding), "accepted": x.is_accepted} for x in verdict.reported],
        "coverage": [
            {"what": x.what, "checked": x.is_checked, "detail": x.detail, "open": x.is_open}
            for x in verdict.coverage
        ],
        "start": verdict.start or None,
        "fairseq": verdict.fairseq or None,
        "changes": verdict.changes,
        "refused": verdict.refused,
        "unused_ignores": [
            {"kind": each.kind, "module": each.module, "reason": why}
            for each, why in verdict.unused_ignores.items()
        ],
    }
    return json.dumps(document, indent=1) + "\n"


def _about_files(verdict: Verdict) -> Iterator[str]:
    for verb, files in verdict.changes.items():
        yield f"Without check, the job would {verb}: {listed(files, 5)}." if files else ""
    if verdict.refused:
        yield f"Refused, since the write could not be diverted: {listed(verdict.refused, 5)}."
    yield verdict.limit_of_guard


def _joined(coverage: list[Coverage]) -> Iterator[Coverage]:
    """Put the subjects of the recorded steps on one line, if the same holds for them."""
    groups: dict[Coverage, list[str]] = {}
    for each in coverage:
        key = each._replace(what="") if each.what in SUBJECTS else each
        groups.setdefault(key, []).append(each.what)
    for key, (*others, last) in groups.items():
        yield key._replace(what=f"{', '.join(others)} and {last}" if others else last)


def _last_line(verdict: Verdict) -> str:
    count = sum(each.finding.level == WARNING for each in verdict.reported)
    line = "1 warning" if count == 1 else f"{count or 'No'} warnings"
    if accepted := sum(each.is_accepted for each in verdict.reported):
        line += f", {accepted} accepted"
    if left := [each.what for each in verdict.coverage if each.is_open]:
        line += f". {len(left)} {'checks' if left[1:] else 'check'} left open: {', '.join(left)}"
    return f"{line}."
