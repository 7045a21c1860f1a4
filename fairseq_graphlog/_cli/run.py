"""Run any training command, and log its graph and findings for TensorBoard."""

from __future__ import annotations

import re

from .._launch.command import command_to_run, with_arguments
from .._launch.running import log_folder, run_command
from .._training.ignores import parse_ignores
from .._training.schedule import parse_steps
from .options import CommandParser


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
        run_command(command, log_folder(options.logdir, "--logdir"), at, ignore)
    except ValueError as error:
        parser.error(str(error))
