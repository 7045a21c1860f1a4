"""The `fairseq-graphlog` command."""

from __future__ import annotations

import argparse
import importlib
import io
import os
import sys
from pathlib import Path
from typing import Sequence

from ._output import dot
from ._output.figure import UnknownModuleError
from ._output.reading import read_graph
from ._output.stored import UnreadableGraphError
from ._output.table import printable, text_table

_PROGRAM = "fairseq-graphlog"


class _UsageError(Exception):
    """The message says why, in one line."""


def main(argv: Sequence[str] | None = None) -> int:
    arguments = list(sys.argv[1:] if argv is None else argv)
    try:
        if arguments[:1] == ["train"]:  # argparse would claim --help and other options
            _train(arguments[1:])
        else:
            options = _parser().parse_args(arguments)
            _run(options)
    except (_UsageError, UnreadableGraphError, UnknownModuleError, dot.GraphvizError) as error:
        print(f"{_PROGRAM}: {printable(str(error))}", file=sys.stderr)
        return 1
    return 0


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog=_PROGRAM, description="Log and view a model's graph.")
    commands = parser.add_subparsers(dest="command", required=True)
    show = commands.add_parser("show", help="print a logged graph as a table")
    export = commands.add_parser("export", help="draw a logged graph as a picture")
    commands.add_parser("train", help="run fairseq-train with the plugin loaded")
    for command, action in ((show, _show), (export, _export)):
        command.set_defaults(action=action)
        command.add_argument("logdir", type=Path, help="a TensorBoard folder or an event file")
        command.add_argument(
            "--step", type=int, help="the graph of this step (default: the newest)"
        )
        command.add_argument("--tag", help="the graph under this tag")
    show.add_argument("--depth", type=_depth, help="levels of modules to list (default: all)")
    export.add_argument(
        "-o", "--output", type=Path, required=True, help="a .svg, .png, .pdf or .dot file"
    )
    export.add_argument(
        "--depth",
        type=_depth,
        help="levels of boxes to draw (default: down to the layers)",
    )
    export.add_argument("--module", help="draw only this module, such as encoder.layers.0")
    return parser


def _depth(text: str) -> int:
    if not (text.isascii() and text.isdigit() and int(text) > 0):
        raise argparse.ArgumentTypeError(f"must be a whole number from 1 up, not {text!r}")
    return int(text)


def _run(options: argparse.Namespace) -> None:
    try:
        options.action(options)
    except BrokenPipeError:  # as under `| head`; Python would complain again on exit
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except OSError as error:
        raise _UsageError(f"{error.strerror}: {error.filename or options.logdir}") from error


def _show(options: argparse.Namespace) -> None:
    graph = read_graph(options.logdir, options.step, options.tag)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    print(text_table(graph, options.depth), flush=True)


def _export(options: argparse.Namespace) -> None:
    output: Path = options.output
    file_format = output.suffix[1:].lower()
    if file_format not in dot.FORMATS:
        known = ", ".join(f".{each}" for each in dot.FORMATS)
        raise _UsageError(f"unknown extension {output.suffix!r} in {output}; use one of {known}")
    graph = read_graph(options.logdir, options.step, options.tag)
    picture = dot.render(dot.dot_source(graph, options.depth, options.module), file_format)
    output.write_bytes(picture)


def _train(arguments: list[str]) -> None:
    sys.argv = [f"{_PROGRAM} train", *arguments]
    try:
        train = importlib.import_module("fairseq_cli.train")
    except (ImportError, ValueError) as error:  # official fairseq on Python 3.11 or later
        raise _UsageError(f"train needs fairseq, which could not be imported: {error}") from error
    importlib.import_module("._plugin.install", __package__).install()
    train.cli_main()
