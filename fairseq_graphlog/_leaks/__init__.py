"""`check_leaks`: changes a batch in ways that must not matter, and sees whether they do."""

from __future__ import annotations

import dataclasses
from typing import Any, Mapping

from torch import Tensor, nn

from .._capture.binding import bind
from .._checks import diagnose
from .._graph import Graph
from .._headroom import headroom
from .._log import logger
from .._session import check_model, log_findings
from .._view.build import build_graph
from .claims import Claims, read_claims
from .passes import ModelRaised, Runner
from .search import Report, find_leaks


@headroom()
def check_leaks(
    model: nn.Module,
    args: Any = (),
    kwargs: Mapping[str, Any] | None = None,
    *,
    causal: str | None = None,
    padding: Mapping[str, float] | None = None,
) -> Graph:
    """Call the model several times in eval mode, and name the op at which each leak begins.

    The batch is given as to `trace`, with its examples along the first axis. `causal` names the
    input whose second axis is time. `padding` maps the inputs that can be lengthened along that
    axis to their fill value. The model and the generators stay as they were.
    """
    modules = list(check_model(model).modules())
    call = bind(model, args, kwargs).on_model_device(modules)
    # One tensor may serve as both tokens and labels, which have different fills.
    named = [key for key in call.kwargs if isinstance(padding, Mapping) and key in padding]
    apart = {key: x.detach() for key in named if isinstance(x := call.kwargs[key], Tensor)}
    runner = Runner(model, dataclasses.replace(call, kwargs={**call.kwargs, **apart}))
    report = _search(runner, read_claims(runner.inputs, causal, padding))

    diagnoses = [leak.diagnosis(report.recording) for leak in report.leaks]
    notes: list[str] = []
    diagnoses += diagnose(report.recording, notes)
    graph = build_graph(report.recording, diagnoses, [*notes, *(x.text for x in report.coverage)])
    log_findings(graph.findings)
    for alert in report.recording.alerts:
        logger.warning("%s", alert)
    for each in report.coverage:
        if each.has_failed:
            logger.warning("%s", each.text)
    return Graph(graph)


def _search(runner: Runner, claims: Claims) -> Report:
    """Raise the model's own error as it was."""
    try:
        return find_leaks(runner, claims)
    except ModelRaised as raised:
        error = raised.error
    raise error
