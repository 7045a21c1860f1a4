"""`--log-graph` and `--log-graph-at`, as fields of fairseq's common config."""

from __future__ import annotations

import dataclasses
from typing import Any

from ..steps import parse_steps
from . import compat


@dataclasses.dataclass
class _Flags:
    """The fields that fairseq's `CommonConfig` gains."""

    log_graph: bool = dataclasses.field(
        default=False,
        init=False,
        metadata={"help": "log the graph of the first and the tenth step to TensorBoard"},
    )
    # Not a list: fairseq would pass the text to eval().
    log_graph_at: Any = dataclasses.field(
        default=None,
        init=False,
        metadata={
            "help": "log the graph of the steps that begin after this many updates, "
            "such as 0,10000; implies --log-graph"
        },
    )


def add_flags() -> None:
    fields = dataclasses.fields(_Flags)
    # The annotations above are strings, where fairseq and omegaconf need types.
    for field, kind in zip(fields, (bool, Any)):
        field.type = kind
    compat.add_common_options(fields)


def requested_updates(cfg: Any) -> frozenset[int] | None:
    """Return None if the flags are off, else the named updates: none for plain `--log-graph`."""
    at = compat.setting(cfg, "common.log_graph_at")
    updates = parse_steps(at, "--log-graph-at (common.log_graph_at)")
    return updates if updates or compat.setting(cfg, "common.log_graph") else None
