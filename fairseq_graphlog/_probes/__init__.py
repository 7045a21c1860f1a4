"""One measurement to a file. The recorder knows none of them by name."""

from __future__ import annotations

from .._capture.probe import Probe
from .axes import SoftmaxAxes
from .dropped import DroppedResults
from .flops import Flops
from .inputs import ModuleInputs
from .kept import KeptBytes
from .modes import Modes
from .no_grad import NoGradBlocks
from .overwrites import Overwrites
from .retained import RetainedGraphs
from .sizes import OutputSizes
from .statistics import Statistics
from .targets import Targets
from .timing import Times
from .unseen import UnseenModules
from .unwritten import UnwrittenMemory
from .updates import Updates
from .variables import LoopVariables

# Times comes first, so that its hooks lie inside those of the others.
PROBES: tuple[type[Probe], ...] = (
    Times,
    Flops,
    OutputSizes,
    KeptBytes,
    Statistics,
    UnwrittenMemory,  # it corrects the statistics, so it follows them
    ModuleInputs,
    UnseenModules,
    Updates,
    Modes,
    DroppedResults,
    RetainedGraphs,
    NoGradBlocks,
    Overwrites,
    SoftmaxAxes,
    Targets,
    LoopVariables,
)
