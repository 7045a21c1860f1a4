"""Parses the training command that is given to `fairseq-graphlog check`."""

from __future__ import annotations

import contextlib
import os
import re
from pathlib import Path, PurePath
from typing import NamedTuple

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


class Command(NamedTuple):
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
    command: Command


def named_program(words: list[str]) -> Program | None:
    if not words[0].startswith("-") or words[0] == "-m":  # else they are all fairseq's options
        for start, word in enumerate(words):
            name, rest = _program_name(word), words[start + 1 :]
            if name in _OUR_PROGRAMS and rest[:1] == ["train"]:
                return Program(start, start + 2, Command(False, rest[1:]))
            if name in _PROGRAMS and not os.path.isdir(word):
                return Program(start, start + 1, Command(_PROGRAMS[name], rest))
    return None


def without_program(words: list[str]) -> Command:
    """Tell whether these arguments are for hydra."""
    flags = {word.partition("=")[0] for word in words if word.startswith("-")} - {*_MULTIRUN}
    has_overrides = not flags and any("=" in word for word in words)
    return Command(has_overrides or not flags.isdisjoint(_HYDRA_FLAGS), words)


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
