"""The `fairseq-graphlog` command. It runs a subcommand, and turns bad input into one line."""

from __future__ import annotations

import argparse
import importlib
import io
import os
import re
import sys
from typing import Callable, NamedTuple, Sequence

from .._data.messages import InputError
from .._launch.command import own_training_script
from .._log import logger
from .._reports.table import printable
from .._training.fairseq.autoinstall import install
from .._training.fairseq.compat import import_fairseq, imported_fairseq, warn_of_other_fairseq
from .options import PROGRAM


class _Command(NamedTuple):
    """A subcommand. `run` takes its arguments, and returns the exit status."""

    run: Callable[[list[str]], int]
    help: str
    error_status: int = 1


def _train(arguments: list[str]) -> int:
    sys.argv = [f"{PROGRAM} train", *arguments]
    train = import_fairseq("train", "fairseq_cli.train")
    install()
    logger.info("the job uses %s", imported_fairseq())
    warn_of_other_fairseq("train")
    if own := own_training_script(arguments):
        logger.warning(
            "this runs %s, and not the trainer of %s. For that one, use: %s run %s ...",
            train.__file__,
            own,
            PROGRAM,
            own,
        )
    train.cli_main()
    return 0


def _lazily(module: str, function: str = "run") -> Callable[[list[str]], int]:
    """Import a command only when it runs, so that `run` and `check` start without delay."""
    return lambda words: getattr(importlib.import_module(module, __name__), function)(words)


_COMMANDS = {
    "run": _Command(_lazily(".run"), "run any training command, and log its graph and findings"),
    "show": _Command(_lazily(".logged", "show"), "print a logged graph as a table, JSON or CSV"),
    "export": _Command(
        _lazily(".logged", "export"), "save a logged graph as a picture, an HTML page, JSON or CSV"
    ),
    "diff": _Command(
        _lazily(".logged", "diff"), "show what changed between two logged graphs", error_status=2
    ),
    "draw": _Command(_lazily(".draw"), "draw the graph of a fairseq checkpoint"),
    "check": _Command(
        _lazily(".check"), "check a training command in a short dry run", error_status=2
    ),
    "train": _Command(_train, "run fairseq-train with the plugin loaded"),
}


def main(argv: Sequence[str] | None = None) -> int:
    arguments = list(sys.argv[1:] if argv is None else argv)
    # torch.distributed.launch and DeepSpeed put this right after our module's name.
    rank = [arguments.pop(0)] if re.match("--local.rank=", "".join(arguments[:1])) else []
    name = _parser().parse_args(arguments[:1]).command
    arguments[1:1] = rank
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        return _COMMANDS[name].run(arguments[1:])
    except BrokenPipeError:  # as under `| head`; Python would complain again on exit
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 0
    except (InputError, OSError, RecursionError, MemoryError) as error:
        if name == "train" and not isinstance(error, InputError):
            raise  # a training job's own error needs its traceback
        print(f"{PROGRAM}: {printable(_reason(error))}", file=sys.stderr)
        return _COMMANDS[name].error_status


def _reason(error: Exception) -> str:
    if isinstance(error, OSError) and error.filename:
        return f"{error.strerror}: {error.filename}"
    if isinstance(error, RecursionError):
        return "the graph is nested too deeply"
    return "the graph does not fit into memory" if isinstance(error, MemoryError) else str(error)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog=PROGRAM, description="Log and view a model's graph.")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, command in _COMMANDS.items():
        commands.add_parser(name, help=command.help)
    return parser
