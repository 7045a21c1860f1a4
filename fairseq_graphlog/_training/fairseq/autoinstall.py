"""Installs the plugin once both it and fairseq are imported, in either order."""

from __future__ import annotations

import contextlib
import functools
import importlib
import sys
from typing import Iterator

from ..._data.messages import InputError, one_line
from ..._log import logger
from ..._patching import around_import
from . import compat

_NEED_NO_FAIRSEQ = (__name__, *(f"{__package__}.{x}" for x in ("compat", "mixin")))


def install_with_fairseq() -> None:
    if compat.is_imported_by_alias():
        compat.import_by_own_name()
    elif sys.modules.get("fairseq") is not None:
        install()
    else:
        around_import("fairseq", _installing)


@functools.lru_cache(maxsize=None)
def install() -> None:
    """Hook fairseq, or warn once that it can't be hooked. Never make an import fail."""
    try:
        importlib.import_module(".install", __package__).hook_fairseq()
    except Exception as error:  # noqa: BLE001 - a fork can differ in any way
        reason = str(error) if isinstance(error, InputError) else one_line(error)
        logger.warning(
            "--log-graph cannot log a graph (%s); training is not affected, "
            "and fairseq_graphlog.record works without it",
            reason,
        )


@contextlib.contextmanager
def _installing() -> Iterator[None]:
    # A module of ours that is importing fairseq is only half loaded, and installs later.
    ours = {name for name in list(sys.modules) if name.startswith(f"{__package__}.")}
    yield
    if ours.issubset(_NEED_NO_FAIRSEQ):
        install()
