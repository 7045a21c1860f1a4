"""Turns the words after `run` or `check` into the command that is started."""

from __future__ import annotations

import contextlib
import os
import re
import shutil
import signal
import subprocess
import sys
from pathlib import Path, PurePath
from typing import Mapping, NamedTuple, NoReturn

from .._data.messages import InputError

_PYTHON = re.compile(r"python[\d.]*(\.exe)?")
_VARIABLE = re.compile(r"[A-Z_][A-Z0-9_]*=.*", re.DOTALL)
_MODULE = re.compile(r"\w+(\.\w+)*")
# These only choose the environment, so fairseq's programs keep them when they lose a launcher.
_ENVIRONMENTS = ("env", "uv", "poetry", "pipenv", "pdm", "pixi", "conda", "mamba", "micromamba")
_TORCH_LAUNCHERS = re.compile(r"torchrun|torch\.distributed\.\w+|accelerate|deepspeed")
_LAUNCHERS = re.compile(f"{_TORCH_LAUNCHERS.pattern}|srun|mpirun")
# What these start is no child of ours, and so could change files.
_REMOTE = ("sbatch", "srun", "qsub", "bsub", "ssh", "docker", "podman", "kubectl")
_FAIRSEQ = (
    "import sys; sys.path[0] = {!r}; "
    "from fairseq_graphlog._launch.process import start_fairseq; start_fairseq({!r})"
)
# Whether each takes hydra's arguments.
_PROGRAMS = {
    "fairseq-train": False,
    "fairseq_cli.train": False,
    "fairseq-hydra-train": True,
    "fairseq_cli.hydra_train": True,
}
_OUR_PROGRAMS = ("fairseq-graphlog", "fairseq_graphlog")
_HYDRA_FLAGS = ("--config-dir", "--config-name", "--config-path", "-cd", "-cn", "-cp")
_MULTIRUN = ("-m", "--multirun")


class FairseqCommand(NamedTuple):
    """The arguments that fairseq gets."""

    is_hydra: bool
    arguments: list[str]

    @property
    def names_architecture(self) -> bool:
        return any(
            word.partition("=")[0] == "--arch" or word[:2] == "-a" for word in self.arguments
        )

    def for_one_job(self) -> list[str]:
        """Return the arguments without hydra's sweep, whose launcher may send jobs elsewhere."""
        sweep = (*_MULTIRUN, "hydra.mode=MULTIRUN") if self.is_hydra else ()
        return [each for each in self.arguments if each not in sweep]


class Program(NamedTuple):
    """One of fairseq's programs, and the slice of a command's words that names it."""

    start: int
    end: int
    command: FairseqCommand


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
    if program := _named_program(words):
        return [*_fairseq_program(words, program), *program.command.for_one_job()]
    if _is_for_fairseq(words):
        command = _without_program(words)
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
    return not _find(first) and FairseqCommand(False, words).names_architecture


def _fairseq_program(words: list[str], program: Program) -> list[str]:
    """Return what starts the same fairseq as these words would, in one process."""
    before, name = words[: program.start], words[program.start]
    variables = [each for each in before if _VARIABLE.fullmatch(each)]
    tools = [Path(each).name for each in before if each not in variables]
    if tools and tools[0] in _ENVIRONMENTS and not any(map(_LAUNCHERS.fullmatch, tools)):
        return command_to_run(words[: program.end])
    if any(map(_TORCH_LAUNCHERS.fullmatch, tools)):
        variables.append("WORLD_SIZE=1")  # tells the dry run that the job has a process group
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


def _named_program(words: list[str]) -> Program | None:
    if not words[0].startswith("-") or words[0] == "-m":  # else they are all fairseq's options
        for start, word in enumerate(words):
            name, rest = _program_name(word), words[start + 1 :]
            if name in _OUR_PROGRAMS and rest[:1] == ["train"]:
                return Program(start, start + 2, FairseqCommand(False, rest[1:]))
            if name in _PROGRAMS and not os.path.isdir(word):
                return Program(start, start + 1, FairseqCommand(_PROGRAMS[name], rest))
    return None


def _without_program(words: list[str]) -> FairseqCommand:
    """Tell whether these arguments are for hydra."""
    flags = {word.partition("=")[0] for word in words if word.startswith("-")} - {*_MULTIRUN}
    has_overrides = not flags and any("=" in word for word in words)
    return FairseqCommand(has_overrides or not flags.isdisjoint(_HYDRA_FLAGS), words)


def in_run_mode(arguments: list[str]) -> list[str]:
    """Override a sweep that the config itself asks for, as it can from hydra 1.2 on."""
    from hydra.conf import HydraConf

    if not hasattr(HydraConf, "mode"):
        return arguments
    words = [each for each in arguments if not each.startswith("hydra.mode=")]
    # Hydra's parser needs all overrides next to each other.
    first = next((i for i, x in enumerate(words) if "=" in x and not x.startswith("-")), len(words))
    return [*words[:first], "hydra.mode=RUN", *words[first:]]


def own_training_script(words: list[str]) -> str | None:
    """Return the `train.py` of a project that has its own, in the working folder or by its code.

    That of fairseq's checkout only calls `fairseq_cli`, and defines no function.
    """
    parts = [part for word in words for part in word.split("=", 1)]
    user_dirs = [value for name, value in zip(parts, parts[1:]) if name == "--user-dir"]
    for folder in (Path(), *(Path(each).parent for each in user_dirs)):
        with contextlib.suppress(OSError):
            source = (folder / "train.py").read_bytes()
            if b"fairseq" in source and re.search(rb"\bTrainer\b|\bdef main\b", source):
                return str(folder / "train.py")
    return None


def _program_name(word: str) -> str:
    """Return `fairseq-train` for `bin/fairseq-train`, and `a.b` for the script `a/b.py`."""
    path = PurePath(word)
    if "=" in word:
        return ""
    return f"{path.parent.name}.{path.stem}" if path.suffix == ".py" else path.name
