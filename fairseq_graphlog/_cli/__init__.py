"""The `fairseq-graphlog` command, with one file for each job."""

from .commands import main

__all__ = ["main"]
