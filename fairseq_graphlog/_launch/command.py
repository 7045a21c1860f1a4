"""Turns the words after `run` or `check` into the command that is started."""

from __future__ import annotations

import os
import re
import shutil
import signal
import subprocess
import sys
from pathlib import Path
from typing import Mapping, NoReturn

from .._data.messages import InputError
from . import fairseq_command

_PYTHON = re.compile(r"python[\d.]*(\.exe)?")
_VARIABLE = re.compile(r"[A-Z_][A-Z0-9_]*=.*", re.DOTALL)
_MODULE = re.compile(r"\w+(\.\w+)*")
# These only choose the environment, so fairseq's programs keep them when they lose a launcher.
_ENVIRONMENTS = ("env", "uv", "poetry", "pipenv", "pdm", "pixi", "conda", "mamba", "micromamba")
_LAUNCHERS = re.compile(r"torchrun|torch\.distributed\.\w+|accelerate|deepspeed|srun|mpirun")
# What these start is no child of ours, and so could change files.
_REMOTE = ("sbatch", "srun", "qsub", "bsub", "ssh", "docker", "podman", "kubectl")
_FAIRSEQ = (
    "import sys; sys.path[0] = {!r}; "
    "from fairseq_graphlog._launch.process import start_fairseq; start_fairseq({!r})"
)


def command_to_run(words: list[str]) -> list[str]:
    """Return the command as it was typed. A bare script or module gets this Python."""
    first = words[0] if words else ""
    if not first:
        raise InputError("name the command to start, such as python train.py")
    _refuse_notebook(words)
    if _VARIABLE.fullmatch(first):
        return ["env", *words]
    if first.startswith("-m"):
        if words == ["-m"]:
            raise InputError("-m needs the name of a module")
        return [*_this_python(), *words]
    if first.startswith("-"):
        raise InputError(f"unknown option {first}; a command's own options go after its name")
    if not first.endswith(".py") and (found := _find(first)):
        return words if found == shutil.which(first) else [found, *words[1:]]
    if not os.path.exists(first):
        raise InputError(f"there is no {'script' if first.endswith('.py') else 'command'} {first}")
    return ["bash", *words] if first.endswith(".sh") else [*_this_python(), *words]


def command_to_check(words: list[str]) -> list[str]:
    """Also take fairseq's arguments without a program, and drop the launcher of fairseq's own."""
    if not words:
        raise InputError("check needs a command, such as python train.py or fairseq-train ...")
    if program := fairseq_command.named_program(words):
        return [*_fairseq_program(words, program), *program.command.for_one_job()]
    if _is_for_fairseq(words):
        command = fairseq_command.without_program(words)
        return [*_our_fairseq(command.is_hydra), *command.for_one_job()]
    program_name = next((each for each in words if not _VARIABLE.fullmatch(each)), "")
    if (name := Path(program_name).name) in _REMOTE:
        raise InputError(
            f"what {name} starts is out of check's reach. Put `fairseq-graphlog check` inside of "
            "it, right before the training command"
        )
    return command_to_run(words)


def with_arguments(command: list[str], arguments: list[str]) -> list[str]:
    """Put arguments right after the command's script or module, as its launcher would have."""
    names = (i for i, x in enumerate(command) if x.endswith(".py") or command[i - 1] == "-m")
    after = next(names, len(command)) + 1
    return [*command[:after], *arguments, *command[after:]]


def become(command: list[str], environment: Mapping[str, str]) -> NoReturn:
    """Replace this process by the command."""
    sys.stdout.flush()
    if os.name == "nt":  # there, the shell would not wait for it
        sys.exit(subprocess.call(command, env=environment))
    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores them, and that is inherited
        signal.signal(number, signal.SIG_DFL)
    try:
        os.execvpe(command[0], command, environment)
    except OSError as error:
        if Path(command[0]).suffix == ".sh":  # it has no first line that names its shell
            os.execvpe("bash", ["bash", *command], environment)
        raise InputError(f"{command[0]} could not be started: {error.strerror}") from None


def _find(name: str) -> str | None:
    """Look on the PATH, then beside this Python and in the working folder."""
    more = os.pathsep.join([os.path.dirname(sys.executable), os.getcwd()])
    return shutil.which(name) or shutil.which(name, path=more)


def _this_python() -> list[str]:
    options = subprocess._args_from_interpreter_flags()  # type: ignore[attr-defined]
    is_unbuffered = getattr(sys.__stdout__, "write_through", False)  # torchrun passes -u
    return [sys.executable, *options, *["-u"] * is_unbuffered]


def _refuse_notebook(words: list[str]) -> None:
    script = words[1] if words[1:] and _PYTHON.fullmatch(Path(words[0]).name) else words[0]
    if script.lower().endswith(".ipynb"):
        raise InputError(
            f"{script} is a notebook. Make a script of it with `jupyter nbconvert --to script`, "
            "or use fairseq_graphlog.record in its cells"
        )


def _is_for_fairseq(words: list[str]) -> bool:
    first = words[0]
    if first == "-m" and _MODULE.fullmatch("".join(words[1:2])):
        return False
    if os.path.isdir(first):
        return not Path(first, "__main__.py").exists()
    if any(_PYTHON.fullmatch(x) or (x.endswith((".py", ".sh")) and "=" not in x) for x in words):
        return False  # also after a mistyped option, or a launcher that is not installed
    if first.startswith("-") or "=" in first:
        return not (_VARIABLE.fullmatch(first) or re.fullmatch(r"-m[\w.]+", first))
    return not _find(first) and fairseq_command.Command(False, words).names_architecture


def _fairseq_program(words: list[str], program: fairseq_command.Program) -> list[str]:
    """Return what starts the same fairseq as these words would, in one process."""
    before, name = words[: program.start], words[program.start]
    variables = [each for each in before if _VARIABLE.fullmatch(each)]
    tools = [Path(each).name for each in before if each not in variables]
    if tools and tools[0] in _ENVIRONMENTS and not any(map(_LAUNCHERS.fullmatch, tools)):
        return command_to_run(words[: program.end])
    pythons = (found for x in before if _PYTHON.fullmatch(Path(x).name) and (found := _find(x)))
    python, file = next(pythons, sys.executable), _find(name)
    if before[-1:] == ["-m"]:
        start = [python, "-m", *words[program.start : program.end]]
    elif name.endswith(".py") and os.path.isfile(name):
        start = [python, name]
    elif file and Path(file).parent.resolve() != Path(sys.executable).parent.resolve():
        start = [file, *words[program.start + 1 : program.end]]
    else:
        start = _our_fairseq(program.command.is_hydra)
    return ["env", *variables, *start] if variables else start


def _our_fairseq(is_hydra: bool) -> list[str]:
    """Start the fairseq that this process would import."""
    return [*_this_python(), "-c", _FAIRSEQ.format(sys.path[0], is_hydra)]
