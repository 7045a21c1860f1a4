"""Run fairseq-train with the plugin loaded."""

from __future__ import annotations

import sys

from .._trainers.fairseq.autoinstall import install
from .options import PROGRAM, import_fairseq


def run(arguments: list[str]) -> int:
    sys.argv = [f"{PROGRAM} train", *arguments]
    train = import_fairseq("train", "fairseq_cli.train")
    install()
    train.cli_main()
    return 0
