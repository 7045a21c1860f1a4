"""The words and colours of a part, the same in the picture and on the page."""

from __future__ import annotations

from ..._data.graph import BoxKind, GraphData, Kind, Status, format_shape
from ..._data.metrics import short_count
from ..table import printable
from .figure import Figure
from .parts import Part

CAUSE = "#c81e1e"  # the only strong colour, with white text
STATUS_FILLS = {
    Status.FROZEN: "#d5f3f5",
    Status.NOT_RUN: "#f0f0f0",
    Status.NOT_FINITE: "#f8ecfb",
    Status.ZERO_GRADIENT: "#ffe9b8",
    Status.NO_GRADIENT: "#ffd2a6",
    Status.NAN: "#efcdf5",
    Status.FAILED: "#ffc4c4",
}
STATUS_MEANINGS = {
    Status.FROZEN: "not being trained",
    Status.NOT_RUN: "unused in this step",
    Status.NOT_FINITE: "a NaN or inf reached it",
    Status.ZERO_GRADIENT: "all of it is 0",
    Status.NO_GRADIENT: "cut off from the loss",
    Status.NAN: "the first NaN or inf",
    Status.FAILED: "raised an exception",
}
ARROW_MEANINGS = {
    "": "a tensor; its shape shows where it changes",
    "mask": "a boolean mask",
    "back": "the back edge to a loop's next pass",
}
KIND_FILLS: dict[object, str] = {
    **dict.fromkeys((Kind.INPUT, Kind.OUTPUT), "#e3f2e1"),
    **dict.fromkeys((BoxKind.MODULE, BoxKind.CONTAINER, BoxKind.LOOP), "#dbe9fb"),
    Kind.PARAMETER: "#eef3fb",
    Kind.OP: "#ffffff",
}
# In characters. These are choices that keep a box narrow enough to stand beside others.
_SHORT_LINE = 32  # two lines that are this short together become one
_LONGEST_LINE = 60  # a longer one loses its middle


def fill(part: Part) -> str:
    if part.causes:
        return CAUSE
    return STATUS_FILLS.get(part.status) or KIND_FILLS.get(part.kind, KIND_FILLS[Kind.OP])


def shown_marks(part: Part) -> tuple[int, ...]:
    """Return the warnings that give a part a red outline. An open one leaves some to its parts."""
    return part.own_marks or (() if part.is_open else part.marks)


def details(graph: GraphData, part: Part) -> list[str]:
    """Return the small lines under a part's title."""
    shapes = ", ".join({format_shape(shape): None for shape in part.tensors.values()})
    lines = [shapes, part.detail] if shapes else [part.detail, _numbers(part)]
    if part.kind is not Kind.PARAMETER and all(lines) and sum(map(len, lines)) <= _SHORT_LINE:
        lines = [" · ".join(lines)]
    lines.append("side by side" if part.side_by_side else "")
    lines.append(_ties(part))
    owners = [each.label for each in part.parts if each.is_uncalled_owner]
    if len(owners) > 1 and not part.is_open:  # as in an attention that runs as one op
        lines.append(", ".join(owners))
    if part.causes and not part.is_open:
        kinds = ", ".join({graph.findings[number].kind: None for number in part.causes})
        is_node = len(part.nodes) == 1
        lines.append(f"cause: {kinds}" if is_node else f"cause inside: {kinds}")
        lines.append(graph.nodes[part.nodes[0]].source if is_node else "")
    elif part.status is Status.NOT_RUN and part.kind is Kind.INPUT:
        lines.append("not read")
    elif part.status is not Status.OK and not part.is_open:
        lines.append(part.status.value)
    kinds = ", ".join({graph.findings[number].kind: None for number in shown_marks(part)})
    if kinds and kinds not in lines:  # its status may say the same
        lines.append(f"warning: {kinds}" if part.own_marks else f"warning inside: {kinds}")
    return [clipped(line) for line in lines if line]


def shape_labels(figure: Figure) -> dict[tuple[Part, Part], str]:
    """Return the arrows' labels: a shape shows where it first appears, and where it changes."""
    known = {
        (end, arrow.shape) for (_, end), arrow in figure.arrows.items() if not arrow.leads_back
    }
    labels = {}
    for (start, end), arrow in figure.arrows.items():
        is_said = start.tensors or end.tensors  # by a stub
        if arrow.shape and not (arrow.leads_back or is_said or (start, arrow.shape) in known):
            known.add((start, arrow.shape))
            labels[start, end] = format_shape(arrow.shape)
    return labels


def clipped(text: str) -> str:
    text, half = printable(text), _LONGEST_LINE // 2
    return text if len(text) <= _LONGEST_LINE else f"{text[:half]}…{text[1 - half :]}"


def _ties(part: Part) -> str:
    tied = [each for each in part.copies or [part] if each.tied_to]
    weights = list({weight: None for each in tied for weight in each.tied_to})
    if not weights or (part.is_open and not part.copies):  # its parts say it
        return ""
    which = f"{tied[0].label} is " if len(tied) == 1 < len(part.copies) else ""
    return f"{which}tied to {weights[0]}" + (f" +{len(weights) - 1}" if weights[1:] else "")


def _numbers(part: Part) -> str:
    counts = (part.parameters, "params"), (part.flops, "FLOPs")
    text = " · ".join(f"{short_count(count)} {unit}" for count, unit in counts if count)
    return f"{text} {part.scope}".rstrip() if text else ""
