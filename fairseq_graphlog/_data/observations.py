"""What probes saw that is not a number, for the checks and the view. Integers are nodes."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import NamedTuple

from .findings import CommentedLocation, accepted_at
from .updates import Updates


class UserLine(NamedTuple):
    """The line of the user's own code that is behind an op of a library's."""

    location: str
    has_built: bool = False  # it built the op's layer, and did not call it

    def beside(self, location: str) -> tuple[str, str]:
        """Return the source and the location of a finding at this line of a library."""
        relation = "layer built at" if self.has_built else "called from"
        both = CommentedLocation(f"{location} ({relation} {self.location})")
        both.kinds = accepted_at(location) | accepted_at(self.location)
        return str(self.location).rpartition("/")[2], both


class BackwardPass(NamedTuple):
    """The backward passes that one place in the code began."""

    name: str  # of the variable that held the loss
    location: str
    losses: list[tuple[int, int]]


class Unoptimized(NamedTuple):
    """A weight that no optimizer holds."""

    node: int
    name: str  # the attributes that lead to it from the model, if any do
    is_derived: bool = False  # a tensor that was computed from a parameter, as by a cast


class Dropped(NamedTuple):
    """A result that the code which asked for it cannot have used."""

    node: int
    call: frozenset[int]  # the ops of the dropped call that led to it
    source: str
    location: str
    variable: str = ""  # it was given this name, which is never read
    was_returned: bool = False  # by a function that may have been called for its side effects
    user_line: UserLine | None = None


class Retained(NamedTuple):
    """A tensor that a module still holds after the step, with its history."""

    node: int | None  # the op that wrote it, if that is known
    module: str
    attribute: str
    is_buffer: bool


class Overwrite(NamedTuple):
    """The write in place that changed a tensor which the backward pass needed."""

    node: int | None  # None for an optimizer's step
    source: str = ""  # these two are of the call of `step`
    location: str = ""


class CountedTargets(NamedTuple):
    """A loss, or a product of a loss and a mask."""

    node: int
    total: int
    counted: int  # zero if all the targets are ignored


class TargetRange(NamedTuple):
    """An op that compares a bounded prediction with targets. The counts may be of a sample."""

    node: int
    origin: int  # the sigmoid or tanh, or the loss itself if it takes logits
    is_scaled: bool
    counted: int
    outside: int
    repelled: int  # the loss wants the prediction further from these, as a policy gradient may


class TokenTargets(NamedTuple):
    """The targets of a batch whose task has a dictionary."""

    node: int
    vocabulary: int
    real: int  # not padding
    words: int  # nor the end of a sentence
    unknown: int
    is_one_example: bool  # repeated, to fill the batch
    # For each embedding of as many tokens in a decoder: whether that can decode step by step,
    # the positions that were compared, and those at which it embeds the target.
    decoder_inputs: dict[int, tuple[bool, int, int]]


class Ending(NamedTuple):
    """How one example ends, of a model that is taught the next token."""

    length: int
    width: int  # of its batch
    is_padded: bool
    is_alone: bool  # in its batch
    counted: int  # labels
    has_stop: bool  # among them
    ends_in_stop: bool
    hides_stop: bool  # one follows the last of them in the input
    last: int  # that label. It is a value of the batch, so no graph may have it


class Labels(NamedTuple):
    """A loss with a label for each of the tokens that the model is given."""

    node: int | None  # None if the model hides its loss
    offset: int | None  # how far ahead the labels are among the tokens, if they are tokens
    positions: int
    counted: int
    on_padding: int  # of those
    stop_tokens: tuple[int, ...]
    endings: tuple[Ending, ...]


@dataclass
class Observations:
    """Each group of fields is filled by the file that is named above it."""

    # _probes/updates/unoptimized.py
    updated: set[int] = field(default_factory=set)  # weights that are known to take a step
    awaiting_step: set[int] = field(default_factory=set)  # another optimizer stepped, not theirs
    unoptimized: list[Unoptimized] = field(default_factory=list)
    # The weights of each of several models that no optimizer trains, and if it is in eval mode.
    in_helper_models: dict[int, bool] = field(default_factory=dict)
    may_miss_optimizers: bool = False
    knows_held_weights: bool = False  # so that `unoptimized` is complete

    # _probes/updates/
    updates: Updates = field(default_factory=Updates)

    # _probes/modes.py
    is_training: bool = False  # not a call that was made only to draw the model
    models: tuple[str, ...] = ("",)  # the modules that are whole models
    in_eval: set[str] = field(default_factory=set)  # filled only if something is `switched_off`
    switched_off: dict[str, str] = field(default_factory=dict)  # "dropout" or "batch norm"
    switched_on: set[str] = field(default_factory=set)  # the same layers, in training mode
    dropouts_in_eval: list[int] = field(default_factory=list)

    # _probes/gradient_flow.py
    dropped: list[Dropped] = field(default_factory=list)
    retained: list[Retained] = field(default_factory=list)
    # For an op that reads a trained value, the first such op of its block
    no_grad_blocks: dict[int, int] = field(default_factory=dict)

    # _capture/op_writer.py
    backward_passes: dict[int, BackwardPass] = field(default_factory=dict)  # by their site

    # _capture/module_writer.py, and _probes/gradient_flow.py for a call that runs no hooks
    returned: dict[int, str] = field(default_factory=dict)  # by this module, beside other results

    # _capture/failures.py, from torch's error
    stale_versions: tuple[int, int] | None = None  # of a saved tensor: as saved, and as found
    blocking_setting: str = ""  # set if a device reported the error late; it would prevent that

    # _probes/statistics.py: the least and greatest input of an op that is not defined for all
    input_ranges: dict[int, tuple[float, float]] = field(default_factory=dict)

    # _probes/overwrites.py
    overwrite: Overwrite | None = None

    # _probes/targets.py
    softmax_axes: dict[int, int] = field(default_factory=dict)  # the last one is -1
    counted_targets: list[CountedTargets] = field(default_factory=list)
    target_ranges: list[TargetRange] = field(default_factory=list)
    token_targets: list[TokenTargets] = field(default_factory=list)
    # For attention that follows one of `decoder_inputs`: its keys, and whether it is causal.
    attention: dict[int, tuple[int, bool]] = field(default_factory=dict)

    # _probes/labels.py
    labels: list[Labels] = field(default_factory=list)

    # _probes/names.py: what the code calls some of the outputs that a loop carries
    variables: dict[tuple[int, int], str] = field(default_factory=dict)
