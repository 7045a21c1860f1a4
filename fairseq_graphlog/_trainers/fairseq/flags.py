"""`--log-graph` and `--log-graph-at`, as fields of fairseq's common config."""

from __future__ import annotations

import dataclasses
from typing import Any, NamedTuple

from ..steps import parse_steps
from . import compat


@dataclasses.dataclass
class _Flags:
    """The fields that fairseq's `CommonConfig` gains."""

    log_graph: bool = dataclasses.field(
        default=False,
        init=False,
        metadata={"help": "log the model's graph to TensorBoard from the first and tenth step"},
    )
    # Not a list: fairseq would pass the text to eval().
    log_graph_at: Any = dataclasses.field(
        default=None,
        init=False,
        metadata={
            "help": "log the graph of the steps that begin after these many updates, "
            "as in 0,10000; implies --log-graph"
        },
    )


class Request(NamedTuple):
    """What the flags ask for."""

    updates: frozenset[int]  # empty for this process's first step and a warm one


def add_flags() -> None:
    fields = dataclasses.fields(_Flags)
    # The annotations above are strings, where fairseq and omegaconf need types.
    for field, kind in zip(fields, (bool, Any)):
        field.type = kind
    compat.add_common_options(fields)


def read_request(cfg: Any) -> Request | None:
    """Return what the flags ask for, or None if they are off. Raises ValueError for a bad one."""
    at = compat.setting(cfg, "common.log_graph_at")
    updates = parse_steps(at, "--log-graph-at (common.log_graph_at)")
    return Request(updates) if updates or compat.setting(cfg, "common.log_graph") else None
