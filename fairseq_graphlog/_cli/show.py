"""Print a logged graph's modules and findings."""

from __future__ import annotations

from .._reports.data import csv_text, json_text
from .._reports.events.reading import read_graph
from .._reports.modules import chosen_records
from .._reports.table import text_table
from .options import Parser, depth


def run(arguments: list[str]) -> int:
    parser = Parser("show", __doc__)
    parser.add_graph_choice()
    parser.add_argument("--depth", type=depth, help="levels of modules to list (default: all)")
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
        write = json_text if options.format == "json" else csv_text
        text = write(graph, chosen_records(graph, options.depth, options.sort))
    print(text, end="", flush=True)
    return 0
