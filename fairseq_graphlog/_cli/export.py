"""Save a logged graph as a picture, a page or data."""

from __future__ import annotations

from .._reports import files
from .._reports.events.reading import read_graph
from .options import Parser, depth, path


def run(arguments: list[str]) -> int:
    parser = Parser("export", __doc__)
    parser.add_graph_choice()
    extensions = " ".join(f".{each}" for each in files.FORMATS)
    parser.add_argument("-o", "--output", type=path, required=True, help=f"one of {extensions}")
    parser.add_argument(
        "--depth", type=depth, help="levels of boxes to draw (default: each repeated layer, once)"
    )
    parser.add_argument("--module", help="only this module, such as encoder.layers.0")
    options = parser.parse_args(arguments)
    files.format_of(options.output)  # before the wait for a large file
    graph = read_graph(options.logdir, options.step, options.tag)
    files.save(graph, options.output, options.depth, options.module)
    return 0
