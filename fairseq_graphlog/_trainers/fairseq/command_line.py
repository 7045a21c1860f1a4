"""Parses the training command that is given to `fairseq-graphlog check`."""

from __future__ import annotations

import os
from pathlib import PurePath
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


def named_command(words: list[str]) -> Command | None:
    """Return what follows one of fairseq's programs, if the words name one."""
    if words and not words[0].startswith("-"):  # else they are all fairseq's options and values
        for position, word in enumerate(words):
            name, rest = _program_name(word), words[position + 1 :]
            if name in _OUR_PROGRAMS and rest[:1] == ["train"]:
                return Command(False, rest[1:])
            if name in _PROGRAMS and not os.path.isdir(word):
                return Command(_PROGRAMS[name], rest)
    return None


def read_command(words: list[str]) -> Command:
    """Drop the program and any launcher before it, and tell whether the rest is for hydra."""
    if command := named_command(words):
        return command
    flags = {word.partition("=")[0] for word in words if word.startswith("-")} - {*_MULTIRUN}
    has_overrides = not flags and any("=" in word for word in words)
    return Command(has_overrides or not flags.isdisjoint(_HYDRA_FLAGS), words)


def as_one_hydra_job(arguments: list[str]) -> list[str]:
    """Return arguments for one local job that does not overwrite the last job's saved config."""
    from hydra.conf import HydraConf

    ours = ["hydra.output_subdir=null"]
    if hasattr(HydraConf, "mode"):
        ours.append("hydra.mode=RUN")
    replaced_keys = tuple(f"{each.partition('=')[0]}=" for each in ours)
    words = [x for x in arguments if x not in _MULTIRUN and not x.startswith(replaced_keys)]
    # Hydra's parser needs all overrides next to each other.
    first = next((i for i, x in enumerate(words) if "=" in x and not x.startswith("-")), len(words))
    return [*words[:first], *ours, *words[first:]]


def _program_name(word: str) -> str:
    """Return `fairseq-train` for `bin/fairseq-train`, and `a.b` for the script `a/b.py`."""
    path = PurePath(word)
    if "=" in word:
        return ""
    return f"{path.parent.name}.{path.stem}" if path.suffix == ".py" else path.name
