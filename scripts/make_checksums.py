"""Writes `stock_checksums.py` from the history of a clone of fairseq.

usage: python -m scripts.make_checksums CLONE
"""

from __future__ import annotations

import collections
import contextlib
import re
import subprocess
import sys
import textwrap
from pathlib import Path
from typing import Iterator

from fairseq_graphlog._passes import stock_checksums
from fairseq_graphlog._passes.stock import methods_in

_HISTORY = ("HEAD", "--tags", "--full-history")
_FOLDERS = ("fairseq/models", "fairseq/modules")
# Ops that take no padding mask.
_TAKES_NO_MASK = re.compile(r"conv(?!e[rn])|group_?norm", re.IGNORECASE)
_FILE = '''"""Checksums of the convolutional layers that fairseq has published.

`scripts/make_checksums.py` writes this file.
"""

_TABLE = """
{}
"""
CHECKSUMS = frozenset(_TABLE.split())
'''


def main(clone: str) -> None:
    found: set[str] = set()
    for line in _git(clone, "rev-list", "--objects", *_HISTORY, "--", *_FOLDERS).splitlines():
        blob, _, path = line.partition(" ")
        if path.endswith(".py") and path.startswith(_FOLDERS):
            with contextlib.suppress(SyntaxError):  # a commit that was broken
                found.update(_checksums(_git(clone, "cat-file", "blob", blob), path))
    table = textwrap.fill(" ".join(sorted(found)), 100)
    Path(stock_checksums.__file__).write_text(_FILE.format(table))


def _checksums(source: str, path: str) -> Iterator[str]:
    """Yield those of the methods that mention such an op, and of their classes' `forward`."""
    lines, classes = source.split("\n"), collections.defaultdict(list)
    for method in methods_in(source, path[: -len(".py")].replace("/", ".")):
        code = "".join(lines[number - 1] for number in method.lines)
        classes[method.owner].append((method, _TAKES_NO_MASK.search(code)))
    for owner, methods in classes.items():
        if _TAKES_NO_MASK.search(owner) or any(match for _, match in methods):
            for method, match in methods:
                if method.name == "forward" or (match and method.name != "__init__"):
                    yield method.checksum


def _git(clone: str, *arguments: str) -> str:
    return subprocess.check_output(["git", "-C", clone, *arguments], encoding="utf-8")


if __name__ == "__main__":
    main(sys.argv[1])
