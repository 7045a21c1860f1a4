"""Run fairseq-train with the plugin loaded."""

from __future__ import annotations

import importlib
import sys

from .options import PROGRAM, import_fairseq


def run(arguments: list[str]) -> int:
    sys.argv = [f"{PROGRAM} train", *arguments]
    train = import_fairseq("train", "fairseq_cli.train")
    importlib.import_module(".._trainers.fairseq.install", __package__).install()
    train.cli_main()
    return 0
