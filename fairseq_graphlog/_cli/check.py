"""Try a training command for two updates on one device, with every check.

usage: fairseq-graphlog check [OPTIONS] [PROGRAM] ARGUMENTS
       fairseq-graphlog check [OPTIONS] python SCRIPT.py [ARG...]

PROGRAM is fairseq-train, fairseq-hydra-train or fairseq-graphlog train.
It saves no checkpoint and writes no log, but what a script writes until then stays written.
The exit status is 0 if the run is healthy, 1 on a warning, and 2 if it could not run.

options, which go ahead of the command:
  --ignore KIND[:MODULE]  accept such findings, as in no-gradient:bert.pooler; may be repeated
  --format {text,json}    the form of the report (default: text)
"""

from __future__ import annotations

import atexit
import contextlib
import os
import re
import sys
import traceback
from typing import TYPE_CHECKING, Callable, Iterator

from .._data.errors import InputError
from .._data.kinds import is_kind
from .._data.text import first_line, one_line
from .._reports.table import printable
from .._trainers.fairseq.command_line import named_command
from .._trainers.fairseq.compat import require_support
from .._trainers.ignores import Ignore, parse_ignores
from .._trainers.script.dry_run import check_script
from .._trainers.script.program import python_program
from .check_report import json_report, text_report
from .options import PROGRAM, import_fairseq

if TYPE_CHECKING:
    from .._trainers.verdict import Verdict

_IGNORE, _FORMAT = "--ignore", "--format"
_FORMATS = ("text", "json")


def run(arguments: list[str]) -> int:
    options, command = _split(arguments)
    if command in (["-h"], ["--help"]):
        print(__doc__)
        return 0
    form = ["text", *options[_FORMAT]][-1].lower()
    if form not in _FORMATS:
        raise InputError(f"{_FORMAT} must be text or json, not {form!r}")
    with contextlib.ExitStack() as redirection:
        redirection.enter_context(_stdout_to_stderr())
        ignores: list[Ignore] = []

        def report(verdict: Verdict) -> int:
            verdict.accept(ignores)
            redirection.close()
            return _report(verdict, form, command)

        try:
            ignores += [each for value in options[_IGNORE] for each in parse_ignores(value)]
            verdict = _check(command, report)
        except Exception as error:  # noqa: BLE001 - left to Python, it would exit as for a warning
            from .._trainers.verdict import Verdict  # only now, since it imports torch

            ignores, verdict = [], Verdict(error=error)
        return report(verdict)


def _report(verdict: Verdict, form: str, command: list[str]) -> int:
    if verdict.error is not None and not isinstance(verdict.error, InputError):
        traceback.print_exception(type(verdict.error), verdict.error, verdict.error.__traceback__)
    reason = None if verdict.error is None else _reason(verdict.error)
    report = json_report(verdict, reason) if form == "json" else text_report(verdict)
    print(report, end="", flush=True)
    atexit.register(os.dup2, 2, 1)  # the job's own exit handlers come later, and may print
    if verdict.status and (late := _misplaced(command)):
        print(
            f"{PROGRAM}: if {late} is meant for check, put it ahead of the command", file=sys.stderr
        )
    if reason is not None:
        print(f"{PROGRAM}: the check could not run: {printable(reason)}", file=sys.stderr)
    return verdict.status


def _split(arguments: list[str]) -> tuple[dict[str, list[str]], list[str]]:
    """Take our options off the front. Unlike argparse, leave `--ignore-prefix-size` alone."""
    words = list(arguments)
    options: dict[str, list[str]] = {_IGNORE: [], _FORMAT: []}
    while words and words[0].partition("=")[0] in options:
        name, has_value, value = words.pop(0).partition("=")
        if not has_value and words:
            value = words.pop(0)
        # A kind of two words may come without its quotes.
        while name == _IGNORE and words and _completes_kind(value, words[0]):
            value += f" {words.pop(0)}"
        options[name].append(value)
    return options, words[1:] if words[:1] == ["--"] else words


def _completes_kind(value: str, word: str) -> bool:
    start = value.rpartition(",")[2]
    return not is_kind(start) and is_kind(f"{start} {re.split('[:,]', word)[0]}")


def _misplaced(command: list[str]) -> str | None:
    """Return an option inside the command that looks like ours. The program may have its own."""
    words = [part for word in command for part in word.split("=", 1)]
    for name, value in zip(words, words[1:]):
        if name == _IGNORE or (name == _FORMAT and value in _FORMATS):
            return name
    return None


def _check(command: list[str], report: Callable[[Verdict], int]) -> Verdict:
    """Run the command as a dry run. A script's ends the process, so it calls `report` itself."""
    if not command:
        raise InputError(
            "check needs the arguments of fairseq-train or fairseq-hydra-train, or a script"
        )
    if named_command(command) is None and (program := python_program(command)):
        check_script(program, report)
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
