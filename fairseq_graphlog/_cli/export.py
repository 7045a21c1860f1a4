"""Save a logged graph as a picture, an HTML page, JSON or CSV."""

from __future__ import annotations

from .._reports import files
from .._reports.events.reading import read_graph
from .options import Parser, depth


def run(arguments: list[str]) -> int:
    parser = Parser("export", __doc__)
    parser.add_graph_choice()
    parser.add_output(required=True)
    parser.add_argument(
        "--depth", type=depth, help="levels of boxes to draw (default: each repeated layer, once)"
    )
    options = parser.parse_args(arguments)
    files.format_of(options.output)  # fail before reading a large file
    graph = read_graph(options.logdir, options.step, options.tag)
    files.save(graph, options.output, options.depth, options.module)
    return 0
