"""Show what changed from graph A to graph B. Exit status: 0 no change, 1 changes, 2 error."""

from __future__ import annotations

from typing import Any, Iterable

from .._reports.diff import Change, changes, moved_numbers
from .._reports.events.reading import read_graph
from .._reports.table import printable
from .options import Parser, path


def run(arguments: list[str]) -> int:
    parser = Parser("diff", __doc__)
    parser.add_argument("a", metavar="A", type=path, help="a TensorBoard folder or an event file")
    parser.add_argument("b", metavar="B", type=path, nargs="?", help="likewise (default: A)")
    two: dict[str, Any] = {"nargs": 2, "metavar": ("OF_A", "OF_B"), "default": (None, None)}
    parser.add_argument("--steps", type=int, help="each graph's step (default: the newest)", **two)
    parser.add_argument("--tags", help="each graph's tag", **two)
    parser.add_argument(
        "--numbers",
        action="store_true",
        help="also list the modules whose outputs, weights or gradients moved most",
    )
    options = parser.parse_args(arguments)
    if options.b is None and options.steps[0] is None and options.tags[0] is None:
        parser.error("name a second run, or two graphs of this one with --steps or --tags")
    paths = options.a, options.b or options.a
    before, after = map(read_graph, paths, options.steps, options.tags)
    found = changes(before, after)
    lines = _lines(found) or ["No change in the modules, weights, ops, settings or findings."]
    if options.numbers:
        moved = _lines(moved_numbers(before, after))
        lines += ["", "The numbers that moved most:", *moved] if moved else ["No number moved."]
    print("\n".join(lines), flush=True)
    return 1 if found else 0


def _lines(found: Iterable[Change]) -> list[str]:
    return [printable(f"{each.module or '(model)'}: {each.message}") for each in found]
