"""What was seen beside the training step: validation, checkpoints and ranks. No tensors.

An `update` is the trainer's number of one. A `clock` counts the updates that this process has made.
"""

from __future__ import annotations

from collections import deque
from dataclasses import dataclass, field
from enum import Enum
from typing import NamedTuple

from .observations import Ending
from .updates import Line

DROPOUT, BATCH_NORM = "dropout", "batch norm"


class ActiveLayer(NamedTuple):
    """A layer of dropout or batch norm that ran in training mode."""

    name: str
    what: str
    part: str  # the largest module around it that is all in training mode
    is_singled_out: bool = False  # the module that holds it is in eval mode
    is_unlisted: bool = False  # it is no submodule, so `eval()` does not reach it
    is_presumed: bool = False  # it counts only if the call draws random numbers


@dataclass(eq=False)
class Evaluation:
    """The calls of a model from one place in the code, between two backward passes."""

    site: int
    line: Line
    model: str  # its name in the run, or else its class
    is_trained_model: bool
    is_in_eval_mode: bool
    is_result_used: bool
    update: int = 0
    clock: int = 0
    calls: int = 0
    is_last: bool = False  # no training followed
    active: list[ActiveLayer] = field(default_factory=list)
    averages_statistics: bool = False  # a batch norm has no momentum, as while it is recalibrated
    precedes_eval_mode: bool = False  # the same model was then called in eval mode
    # Of the model's inputs.
    examples: int = 0
    distinct: float = 1.0  # a share
    trained: float | None = None  # the share that training had had by then, if that can be told
    digest: int = 0  # the same for the same examples, in any order
    has_training_loader: bool = False
    may_be_users: bool = False  # or nodes, who are scored on other labels than in training
    has_examples: bool = True  # and not only what an earlier call has made of them


class Load(NamedTuple):
    """A call of a module's `load_state_dict`."""

    line: Line
    model: int  # its id
    name: str
    clock: int
    matched: float  # the share of the module's keys that were given
    shapes: int  # a hash of those of the given tensors
    structure: int  # the same for a model and its copy
    given: str  # one key of each side, the two most alike
    wanted: str


class Lack(Enum):
    """What a checkpoint has in place of the trained weights."""

    EMPTY = "an empty state"
    UNTRAINED = "only weights that are as they were before training"
    OPTIMIZER = "only an optimizer's state"
    OTHER_MODEL = "the weights of another instance of the model"


@dataclass
class Saves:
    """All the files that were saved since training began."""

    count: int = 0
    line: Line | None = None  # of the first that has some of the weights, or lacks them all
    update: int = 0
    lack: Lack | None = None
    clocks: list[int] = field(default_factory=list)  # at which a file had a lack
    has_weights: bool = False
    is_unclear: bool = False  # they hold enough other numbers to be the weights in another form
    missing: tuple[str, ...] = ()  # trained weights, of a model of which others were saved
    is_adapter: bool = False  # that model is mostly frozen, and the files hold nothing unknown


@dataclass
class Resume:
    """An optimizer whose state was restored, and its learning rates since."""

    line: Line
    steps: int | None  # that it had taken
    saved_rate: float | None
    update: int = 0  # the first after it
    updates: int = 0
    rates: list[float] = field(default_factory=list)  # each differs from the one before
    has_restored_schedule: bool = False  # torch's scheduler has not started from 0


@dataclass
class Beside:
    """Each group of fields is filled by the file of `_training/beside/` that is named above it."""

    update: int = 0
    first_update: int = 0
    clock: int = 0
    has_ended: bool = False
    is_cut_short: bool = False  # by an error or a dry run, so more may have been meant to follow

    # __init__.py, from the recordings
    endings: list[Ending] = field(default_factory=list)
    label_clocks: list[int] = field(default_factory=list)  # at which those were seen
    stop_tokens: tuple[int, ...] = ()
    loss_line: Line | None = None

    # calls.py
    evaluations: deque[Evaluation] = field(default_factory=lambda: deque(maxlen=256))
    step_sites: set[int] = field(default_factory=set)  # their calls come in every update
    has_rival_models: bool = False  # backward passes begin at different models, as in a GAN
    trained_examples: int = 0  # 0 unless the batches differ
    has_held_out: bool = False  # a validation may have had other examples than a whole epoch
    has_compared_examples: bool = False  # and its fingerprints showed that it had

    # loads.py
    loads: deque[Load] = field(default_factory=lambda: deque(maxlen=256))
    resumes: list[Resume] = field(default_factory=list)

    # saves.py
    saves: Saves = field(default_factory=Saves)

    # exchanges.py
    ranks: int = 1
    has_process_group: bool = False
    may_average_unseen: bool = False  # later, or through another library
    silent_updates: int | None = None  # since the first. None once weights may have been sent


class RankUpdate(NamedTuple):
    """One update of one rank, in hashes."""

    batch: int | None
    weights: dict[str, int]  # after it


class RankHistory(NamedTuple):
    """What `check` compares between the ranks."""

    first_weights: dict[str, int]  # without shards, and without those that begin as a constant
    is_data_parallel: bool  # by its wrapper
    splits_model: bool  # the forward pass exchanges activations
    updates: list[RankUpdate]
