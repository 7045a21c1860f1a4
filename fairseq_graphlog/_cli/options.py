"""The options that several commands share."""

from __future__ import annotations

import argparse
import os
from pathlib import Path
from typing import NoReturn

from .._reports.files import FORMATS
from .._training.ignores import completes_kind

PROGRAM = "fairseq-graphlog"


class Parser(argparse.ArgumentParser):
    """A subcommand's parser. An error is one line, without the usage."""

    def __init__(self, command: str, description: str | None) -> None:
        super().__init__(prog=f"{PROGRAM} {command}", description=description)

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: {message}\n")

    def add_graph_choice(self) -> None:
        self.add_argument("logdir", type=path, help="a TensorBoard folder or an event file")
        self.add_argument("--step", type=int, help="the graph of this step (default: the newest)")
        self.add_argument("--tag", help="the graph under this tag")

    def add_output(self, required: bool) -> None:
        text = "the file to save, as one of " + " ".join(f".{each}" for each in FORMATS)
        self.add_argument("-o", "--output", metavar="FILE", type=path, required=required, help=text)
        self.add_argument("--module", help="save only this module, such as encoder.layers.0")


class CommandParser(Parser):
    """The parser of `run` and `check`, whose own options come ahead of the user's command."""

    def __init__(self, command: str, description: str | None) -> None:
        super().__init__(command, description)
        self.usage = f"{self.prog} [OPTIONS] COMMAND..."
        self.epilog = "A COMMAND that begins with a .py file or with -m gets this Python."
        text = "accept such findings, as in no-gradient:teacher; may be repeated"
        self.add_argument("--ignore", metavar="KIND[:MODULE]", action="append", help=text)

    def split(self, arguments: list[str]) -> tuple[argparse.Namespace, list[str]]:
        """Return our options, and the command. It may begin with an option, such as -m."""
        words, ours = list(arguments), []
        while words and words[0].partition("=")[0] in self._option_string_actions:
            name, has_value, value = words.pop(0).partition("=")
            if not has_value and words and name not in ("-h", "--help"):
                has_value, value = "=", words.pop(0)
            # A kind of two words may come without its quotes.
            while name == "--ignore" and words and completes_kind(value, words[0]):
                value += f" {words.pop(0)}"
            ours.append(name + has_value + value)
        return self.parse_args(ours), words[1:] if words[:1] == ["--"] else words


def path(text: str) -> Path:
    """Parse a path and expand `~`, which a shell does not do in `--logdir=~/runs`."""
    return Path(os.path.expanduser(text))


def positive_integer(text: str) -> int:
    if not (text.isascii() and text.isdigit() and int(text) > 0):
        raise argparse.ArgumentTypeError(f"must be a positive integer, not {text!r}")
    return int(text)
