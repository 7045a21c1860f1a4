"""The objects that the recorder's writers share."""

from __future__ import annotations

from typing import NamedTuple

from .._data.recording import Recording
from .dataflow.origins import Origins
from .dataflow.producers import Producers
from .probe import Probes
from .scopes.inventory import Inventory
from .scopes.stack import CallStack
from .settings import Settings


class Parts(NamedTuple):
    """One recording in progress."""

    recording: Recording
    settings: Settings
    stack: CallStack
    inventory: Inventory
    producers: Producers
    origins: Origins
    probes: Probes


class Writer:
    """Something that adds to the recording."""

    def __init__(self, parts: Parts) -> None:
        self._recording, self._settings, self._stack = parts.recording, parts.settings, parts.stack
        self._inventory, self._producers = parts.inventory, parts.producers
        self._tensors = parts.producers.tensors
        self._origins, self._probes = parts.origins, parts.probes
