"""One measurement to a file. The recorder knows none of them by name."""

from __future__ import annotations

from .axes import SoftmaxAxes
from .dropped import DroppedResults
from .flops import Flops
from .history import KeptHistory
from .inputs import ModuleInputs
from .kept import KeptBytes
from .modes import Modes
from .optimizers import Optimizers
from .probe import Probe
from .sizes import OutputSizes
from .statistics import Statistics
from .timing import Times

# Times comes first, so that its hooks lie inside those of the others.
PROBES: tuple[type[Probe], ...] = (
    Times,
    Flops,
    OutputSizes,
    KeptBytes,
    Statistics,
    ModuleInputs,
    Optimizers,
    Modes,
    DroppedResults,
    KeptHistory,
    SoftmaxAxes,
)
