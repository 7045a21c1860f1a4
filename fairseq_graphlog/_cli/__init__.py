"""The `fairseq-graphlog` command, with one file for each subcommand."""

from .commands import main

__all__ = ["main"]
