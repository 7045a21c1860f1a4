"""The measurements. The session hands them to the recorder, which knows none of them by name."""

from __future__ import annotations

from .._capture.probe import Probe
from .flops import Flops
from .gradient_flow import DroppedResults, NoGradBlocks, RetainedGraphs
from .labels import TokenLabels
from .memory import KeptBytes, OutputSizes
from .modes import Modes
from .names import LoopVariables, ModuleInputs
from .overwrites import Overwrites
from .statistics import Statistics
from .targets import SoftmaxAxes, Targets
from .timing import Times
from .unseen import UnseenModules
from .updates import Updates
from .values import UnwrittenMemory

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
    TokenLabels,
    LoopVariables,
)
