"""The commands that read a logged graph: `show`, `export` and `diff`. They need no torch."""

from __future__ import annotations

from typing import Any, Iterable

from .._reports import files
from .._reports.diff import Change, changes, moved_numbers
from .._reports.events.reading import read_graph
from .._reports.files import csv_text, json_text
from .._reports.table import chosen_records, printable, text_table
from .options import Parser, path, positive_integer


def show(arguments: list[str]) -> int:
    """Print a logged graph's modules and findings."""
    parser = Parser("show", show.__doc__)
    parser.add_graph_choice()
    parser.add_argument(
        "--depth", type=positive_integer, help="levels of modules to list (default: all)"
    )
    parser.add_argument("--format", choices=("text", "json", "csv"), default="text")
    parser.add_argument(
        "--sort", metavar="FIELD", help="sort by a field, such as flops; largest first"
    )
    parser.add_argument(
        "--columns",
        metavar="FIELDS",
        default="",
        help="more fields for the text table, such as kept_bytes,gradient_rms",
    )
    options = parser.parse_args(arguments)
    graph = read_graph(options.logdir, options.step, options.tag)
    if options.format == "text":
        extra = options.columns.replace(",", " ").split()
        text = text_table(graph, options.depth, options.sort, extra) + "\n"
    else:
        records = chosen_records(graph, options.depth, options.sort)
        text = json_text(graph, records) if options.format == "json" else csv_text(records)
    print(text, end="", flush=True)
    return 0


def export(arguments: list[str]) -> int:
    """Save a logged graph as a picture, an HTML page, JSON or CSV."""
    parser = Parser("export", export.__doc__)
    parser.add_graph_choice()
    parser.add_output(required=True)
    parser.add_argument(
        "--depth",
        type=positive_integer,
        help="levels of boxes to draw (default: each repeated layer, once)",
    )
    options = parser.parse_args(arguments)
    files.format_of(options.output)  # fail before reading a large file
    graph = read_graph(options.logdir, options.step, options.tag)
    files.save(graph, options.output, options.depth, options.module)
    return 0


def diff(arguments: list[str]) -> int:
    """Show what changed from graph A to graph B. Exit status: 0 no change, 1 changes, 2 error."""
    parser = Parser("diff", diff.__doc__)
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
    return [f"{printable(each.module) or '(model)'}: {each.message}" for each in found]
