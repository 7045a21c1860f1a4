"""Run any training command, and log its graph and findings for TensorBoard."""

from __future__ import annotations

import os
import re
import tempfile
import urllib.parse
from pathlib import Path

from .._data.messages import InputError
from .._launch.command import command_to_run, with_arguments
from .._launch.running import run_command
from .._training.ignores import parse_ignores
from .._training.schedule import parse_steps
from .options import CommandParser

_CLOUDS = ("s3", "gs")  # those that tensorboardX writes to


def run(arguments: list[str]) -> int:
    from_launcher = [x for x in arguments[:1] if re.match("--local.rank=", x)]
    parser = CommandParser("run", __doc__)
    text = "where the graphs go (default: runs/graphlog)"
    parser.add_argument("--logdir", metavar="DIR", default="runs/graphlog", help=text)
    text = (
        "record only the steps that begin after this many updates, such as 0,10000 (default: the "
        "1st, 10th, 100th step and so on, and the step after a spike)"
    )
    parser.add_argument("--at", metavar="UPDATES", help=text)
    options, words = parser.split(arguments[len(from_launcher) :])
    try:
        command = with_arguments(command_to_run(words), from_launcher)
        at = sorted(parse_steps(options.at, "--at"))
        ignore = list(map(str, parse_ignores(options.ignore)))
        run_command(command, _folder(options.logdir), at, ignore)
    except ValueError as error:
        parser.error(str(error))


def _folder(text: str) -> str:
    """Fix the folder now, since the command may change the working directory, and try it."""
    if "://" in text:
        url = urllib.parse.urlsplit(text)
        if url.scheme in _CLOUDS:
            return text
        if url.scheme != "file" or url.netloc not in ("", "localhost"):
            raise InputError(f"--logdir takes a folder, or an s3:// or gs:// address, not {text}")
        text = urllib.parse.unquote(url.path)
    folder = Path(os.path.abspath(os.path.expanduser(text)))
    existing = next(each for each in (folder, *folder.parents) if os.path.lexists(each))
    if not text or not existing.is_dir():
        raise InputError(f"--logdir must be a folder, and {text and str(existing)!r} is none")
    try:
        tempfile.TemporaryFile(dir=existing).close()
    except OSError as error:
        raise InputError(f"--logdir {folder} cannot be written to: {error.strerror}") from None
    return str(folder)
