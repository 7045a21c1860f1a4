"""What every report says of a run in words: its warnings, what was watched, and how it ended."""

from __future__ import annotations

from .._data.findings import WARNING
from .._data.messages import listed, with_count
from .._data.run import Run

_MOST_LISTED = 12


def run_lines(run: Run) -> list[str]:
    """Return a few sentences in plain text. The first names the warnings, the last the ending."""
    lines = [_warnings(run), _watched(run), _recorded(run), *run.unwatched, _ending(run)]
    return [line for line in lines if line]


def _warnings(run: Run) -> str:
    labels = [run.label(each) for each in run.findings if each.level == WARNING]
    if labels:
        return f"The run has {with_count(len(labels), 'warning')}: {'; '.join(labels)}."
    if run.has_only_graphs:
        return "No warnings in the recorded updates."
    if run.last_update is None:
        return "No update has ended, so nothing is known of the training."
    return f"No warnings in what was watched of {_span(run)}."


def _watched(run: Run) -> str:
    if run.has_only_graphs or run.last_update is None:
        return ""
    curves = f"points from {run.sampled:,} of them" if run.sampled else "no points"
    skipped = (
        f" The loss scaler skipped {with_count(run.skipped, 'update')}." if run.skipped else ""
    )
    return f"Watched {_span(run)}. The layers' curves have {curves}.{skipped}"


def _recorded(run: Run) -> str:
    if not run.recorded:
        return "No update was recorded, so the checks that need its ops did not run."
    items = [f"{n} (tag {tag})" if tag else str(n) for n, tag in sorted(run.recorded.items())]
    return f"Recorded the ops of update{'s' if items[1:] else ''} {listed(items, _MOST_LISTED)}."


def _ending(run: Run) -> str:
    if run.has_only_graphs:
        return "The release that wrote this run stored neither curves nor how it ended."
    if not run.ending:
        return "The run has not ended, or it was killed. It may have gone further than this."
    if run.last_update is None:
        return f"The run {run.ending} before the end of its first update."
    return f"The run {run.ending} after {run.name_of(run.last_update)}."


def _span(run: Run) -> str:
    first, last = run.first_update, run.last_update
    return f"update {first}" if first == last else f"updates {first} to {last}"
