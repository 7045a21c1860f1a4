"""Run a training script as Python would, and log its graph and findings for TensorBoard.

usage: fairseq-graphlog run [--logdir DIR] [--at UPDATES] (SCRIPT.py | -m MODULE) [ARG...]

  --logdir DIR  where the graphs go (default: runs/graphlog)
  --at UPDATES  record only the steps that begin after this many updates, such as 0,10000
                (default: the 1st, 10th, 100th step and so on, and the step after a spike)

All that follows the script's name is the script's. For several devices, use
torchrun --nproc-per-node N -m fairseq_graphlog run SCRIPT.py
"""

from __future__ import annotations

import os
import sys

from .._data.errors import InputError
from .._trainers.schedule import parse_steps
from .._trainers.script.logging_run import run_logged
from .._trainers.script.program import parse_program, python_program
from .options import PROGRAM


def run(arguments: list[str]) -> int:
    try:
        values, words = _split(arguments)
        if words[:1] in (["-h"], ["--help"]):
            print(__doc__)
            return 0
        words = words[1:] if words[:1] == ["--"] else words
        program = (python_program(words) if words else None) or parse_program(words)
        at = parse_steps([None, *values["--at"]][-1], "--at")
        logdir = _folder(["runs/graphlog", *values["--logdir"]][-1])
    except ValueError as error:
        print(f"{PROGRAM} run: {error}", file=sys.stderr)
        return 2
    run_logged(program, logdir, at)
    return 0


def _split(arguments: list[str]) -> tuple[dict[str, list[str]], list[str]]:
    """Take our options off the front. Unlike argparse, leave all that follows alone."""
    words = list(arguments)
    values: dict[str, list[str]] = {"--logdir": [], "--at": []}
    while words and words[0].partition("=")[0] in values:
        name, has_value, value = words.pop(0).partition("=")
        if not (has_value or words):
            raise InputError(f"{name} needs a value")
        values[name].append(value if has_value else words.pop(0))
    return values, words


def _folder(text: str) -> str:
    """Fix the folder now, since the script may change the working directory."""
    if "://" in text:
        return text
    if not text or os.path.isfile(os.path.expanduser(text)):
        raise InputError(f"--logdir must be a folder, and {text!r} is none")
    return os.path.abspath(os.path.expanduser(text))
