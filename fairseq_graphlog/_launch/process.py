"""What a Python of the user's command calls, from `startup/graphlog_startup.py`."""

from __future__ import annotations

import sys

from .._data.messages import InputError
from .job import FAILURE, FOLLOWED, VERDICT, Job


def follow() -> None:
    """Follow whatever this process trains. torch may not have been imported yet."""
    if (job := Job.current()) is None:
        return
    job.note(FOLLOWED)
    if job.logdir is None:
        from .checker import Checker

        Checker(job).attach()
    else:
        from .._training.ignores import parse_ignores
        from .running import LoggingFollower

        LoggingFollower(job, job.logdir, frozenset(job.at), parse_ignores(job.ignore)).attach()


def end_command() -> None:
    """Call this at the exit of the command's first process."""
    if (job := Job.current()) is None:
        return
    error = getattr(sys, "last_value", None)
    if job.logdir is not None:
        from .running import say_if_nothing_trained

        say_if_nothing_trained(job, error)
    elif error is not None:
        from .verdict import Verdict

        job.send(FAILURE, Verdict(error=error).portable())


def start_fairseq(is_hydra: bool) -> None:
    """Run fairseq-train or fairseq-hydra-train under `check`."""
    from .._training.fairseq import compat
    from .command import in_run_mode
    from .verdict import Verdict

    sys.argv[0] = "fairseq-graphlog check"
    try:
        compat.import_fairseq("check", "fairseq_cli.train")
        compat.warn_of_other_fairseq("check")
        compat.require_support()
        entry_point = compat.entry_point(is_hydra)
        if is_hydra:
            sys.argv[1:] = in_run_mode(sys.argv[1:])
        entry_point()
    except (InputError, SystemExit) as error:  # a parser has printed its reason by now
        is_said = isinstance(error, InputError) or isinstance(error.code, str)
        reason = InputError(str(error) if is_said else "fairseq stopped before it trained")
        if job := Job.current():
            job.send(VERDICT, Verdict(error=reason, fairseq=compat.imported_fairseq()))
