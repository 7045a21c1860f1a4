"""Print the table of modules of a fairseq checkpoint, and write its graph."""

from __future__ import annotations

import argparse
import ast
import contextlib
import glob
import io
import logging
import os
import re
import warnings
from typing import Any, Iterator

from .._data.graph import GraphData
from .._data.messages import InputError
from .._reports import files
from .._reports.table import text_table
from .._training.fairseq.compat import import_fairseq, require_support, warn_of_other_fairseq
from .options import Parser, path, positive_integer

# fairseq's tasks separate their folders as PATH does, and some forks their files by commas.
_LISTED_PATH = re.compile(f"[^{os.pathsep},]+")


def run(arguments: list[str]) -> int:
    options = _parser().parse_args(arguments)
    _check_paths(options)  # fail before importing fairseq and reading a large file
    warn_of_other_fairseq("draw")
    with _quiet():
        import_fairseq("draw")
        require_support()
        from .._training.fairseq.checkpoint.drawing import draw

        graph, updates = draw(
            options.checkpoint,
            data=options.data,
            user_dir=options.user_dir,
            overrides=options.model_overrides,
            trust=options.trust,
        )
    try:
        print(text_table(graph, options.depth), flush=True)
    finally:  # also under `| head`
        if options.logdir is not None:
            _log(graph, options.logdir, updates)
        if options.output is not None:
            files.save(graph, options.output, options.depth, options.module)
    return 0


def _parser() -> Parser:
    parser = Parser("draw", __doc__)
    parser.add_argument("checkpoint", type=path)
    parser.add_argument(
        "--data", metavar="PATH", type=_paths, help="use a real batch (default: synthetic)"
    )
    parser.add_argument(
        "--user-dir", metavar="DIR", type=_folder, help="the code of your own model or task"
    )
    parser.add_argument(
        "--model-overrides", metavar="DICT", type=_overrides, default={}, help="as in fairseq"
    )
    parser.add_argument("--trust", action="store_true", help="let the checkpoint run code")
    parser.add_argument(
        "--logdir", metavar="DIR", type=_folder, help="write an event file for TensorBoard"
    )
    parser.add_output(required=False)
    parser.add_argument(
        "--depth", type=positive_integer, help="levels of modules to list and to draw"
    )
    return parser


def _folder(text: str) -> str:
    """Expand `~`, but return text: a Path would corrupt a URL such as s3://runs."""
    return os.path.expanduser(text)


def _paths(text: str) -> str:
    return _LISTED_PATH.sub(lambda each: _folder(each[0]), text)


def _overrides(text: str) -> dict[str, Any]:
    with contextlib.suppress(ValueError, SyntaxError, TypeError):
        value = ast.literal_eval(text)
        if isinstance(value, dict):
            return value
    raise argparse.ArgumentTypeError(f"must be a dict, as in \"{{'dropout': 0}}\", not {text!r}")


def _check_paths(options: argparse.Namespace) -> None:
    checkpoint, output = options.checkpoint, options.output
    if checkpoint.is_dir():
        raise InputError(f"{checkpoint} is a folder; name a checkpoint in it")
    checkpoint.open("rb").close()
    if options.data is not None and not os.path.exists(options.data):
        for each in _LISTED_PATH.findall(options.data) or [options.data]:
            # A task may also take a pattern, or what the names of its files begin with.
            if not (os.path.exists(each) or (each and glob.glob(f"{each}*"))):
                raise InputError(f"--data: there is no folder or file {each!r}")
    if output is not None:
        files.format_of(output)
        if output.exists() and output.samefile(checkpoint):
            raise InputError(f"{output} is the checkpoint itself; name another file")


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    """Silence the logs, warnings and prints of fairseq and torch while they load."""
    disabled = logging.root.manager.disable
    logging.disable(logging.ERROR)
    try:
        with warnings.catch_warnings(record=True), contextlib.redirect_stdout(io.StringIO()):
            yield
    finally:
        logging.disable(disabled)


def _log(graph: GraphData, logdir: str, updates: int) -> None:
    from .._training.destinations import TensorBoardRun
    from .._training.schedule import RecordingRequest

    TensorBoardRun(logdir, logdir).write(graph, RecordingRequest(updates, graph.title))
