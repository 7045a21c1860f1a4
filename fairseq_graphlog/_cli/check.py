"""Try any training command for two updates, with every check, and change no file.

For fairseq, the program may be left out. The exit status is 0 if the run is healthy, 1 on a
warning, and 2 if it could not run.
"""

from __future__ import annotations

import functools
import sys

from .._data.messages import InputError
from .._launch.command import command_to_check
from .._launch.supervisor import check_command
from .._launch.verdict import Verdict
from .._reports.table import printable
from .._training.ignores import Ignore, parse_ignores
from .check_report import json_report, text_report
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
