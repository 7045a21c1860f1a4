"""Notices that one of fairseq's commands is about to run a checkpoint with `--log-graph`."""

from __future__ import annotations

import functools
from typing import Any

from fairseq import utils

from ..guarded import warning_instead
from . import compat
from .flags import read_request


def install() -> None:
    """Each of them begins by importing the user's code; not all go through `call_main`."""
    original = utils.import_user_module

    @functools.wraps(original)
    def import_user_module(args: Any) -> None:
        original(args)
        cfg = compat.whole_config(args)
        if _is_wanted(cfg):
            with warning_instead("record the graph"):
                from .first_batch import FirstBatch  # with the flag off, no recorder is loaded

                FirstBatch(cfg).lie_in_wait()

    utils.import_user_module = import_user_module


def _is_wanted(cfg: Any) -> bool:
    try:
        request = read_request(cfg)
    except ValueError as error:
        raise SystemExit(f"error: {error}") from None
    return request is not None and bool(compat.setting(cfg, "common_eval.path"))
