"""From a tape to the graph that is drawn."""

from __future__ import annotations

from .._graph import GraphData
from .._tape import Tape
from .crashes import explain_failure
from .crowding import thin_out
from .generation import collapse_generation
from .gradients import GradientCheck
from .layout import lay_out
from .loops import fold_loops
from .naming import name_nodes
from .nans import explain_nan
from .status import spread_status
from .walk import assign_modules


def build_graph(tape: Tape) -> GraphData:
    """Diagnose the step on its true ops, then simplify them. This uses the tape up."""
    assign_modules(tape)
    findings = GradientCheck(tape).run()
    if tape.failure is not None:
        findings.append(explain_failure(tape, tape.failure))
    if tape.looked_for_nans and (nan := explain_nan(tape)) is not None:
        findings.insert(0, nan)
    spread_status(tape)
    collapse_generation(tape)
    fold_loops(tape)
    top = lay_out(tape)
    thin_out(tape.nodes, top)
    nodes, boxes = name_nodes(tape.nodes, top)
    return GraphData(nodes, tape.modules, boxes, tuple(findings), tape.cut_short_at)
