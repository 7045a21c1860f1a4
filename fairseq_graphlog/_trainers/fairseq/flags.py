"""`--log-graph` and `--log-graph-at`, as fields of fairseq's common config."""

from __future__ import annotations

import dataclasses
from typing import Any, NamedTuple

from fairseq.dataclass.configs import CommonConfig, FairseqConfig
from hydra.core.config_store import ConfigStore
from omegaconf import OmegaConf

from ..steps import parse_steps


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
    # The annotations above are strings, where fairseq and omegaconf need types.
    for field, kind in zip(dataclasses.fields(_Flags), (bool, Any)):
        field.type = kind
        CommonConfig.__dataclass_fields__[field.name] = field
        CommonConfig.__annotations__[field.name] = kind
        setattr(CommonConfig, field.name, field.default)
    # Hydra took its copies of these configs before they had the fields.
    store = ConfigStore.instance()
    for entry in list(store.repo.values()):
        if not isinstance(entry, dict):
            kind = OmegaConf.get_type(entry.node)
            if kind in (FairseqConfig, CommonConfig):
                store.store(entry.name, kind, package=entry.package, provider=entry.provider)


def read_request(cfg: Any) -> Request | None:
    """Return what the flags ask for, or None if they are off. Raises ValueError for a bad one."""
    common = getattr(cfg, "common", None)
    at = getattr(common, "log_graph_at", None)
    updates = parse_steps(at, "--log-graph-at (common.log_graph_at)")
    return Request(updates) if updates or getattr(common, "log_graph", False) else None
