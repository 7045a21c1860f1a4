"""The options that several commands share."""

from __future__ import annotations

import argparse
import importlib
import os
from pathlib import Path
from types import ModuleType
from typing import NoReturn

from .._data.errors import InputError
from .._reports.files import FORMATS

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


def path(text: str) -> Path:
    """Parse a path and expand `~`, which a shell does not do in `--logdir=~/runs`."""
    return Path(os.path.expanduser(text))


def depth(text: str) -> int:
    if not (text.isascii() and text.isdigit() and int(text) > 0):
        raise argparse.ArgumentTypeError(f"must be a positive integer, not {text!r}")
    return int(text)


def import_fairseq(command: str, module: str = "fairseq") -> ModuleType:
    try:
        return importlib.import_module(module)
    except (ImportError, ValueError) as error:  # official fairseq on Python 3.11 or later
        raise InputError(
            f"{command} needs fairseq, which could not be imported: {error}"
        ) from error
