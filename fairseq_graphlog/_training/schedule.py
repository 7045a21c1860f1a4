"""Decides which of a trainer's steps are recorded."""

from __future__ import annotations

import collections
import math
import re
from typing import Any, Iterable, NamedTuple

from .._capture.probe import Timing
from .._data.findings import Lead
from .._log import logger

_FIRST_BESIDE_NAMED = 100  # named steps take the place of the 1st and the 10th
_MAX_LEADS = 3  # of one topic


class RecordingRequest(NamedTuple):
    """A step to record, and the title and tag that its graph is written under."""

    update: int
    title: str
    tag: str | None = None
    is_run_graph: bool = True  # TensorBoard opens the run with this graph
    timing: Timing = Timing.OFF
    is_nan_rerun: bool = False  # fairseq's rerun of a batch: reported only if it shows the cause
    lead: Lead | None = None  # what earlier updates have shown, such as a spike
    lead_tag: str | None = None  # the graph is written under this tag too


class Schedule:
    """Selects the updates in `at`, and the default steps if there are none or `with_defaults`.

    The defaults are this process's 1st, 10th, 100th step and so on, and the step after a lead.
    A recording stays due until `done` is called. So if its step has no real batch, runs out of
    memory or is skipped, the next step is recorded instead.
    """

    micro_batches = 8  # of a recorded update, from one place in the code
    stops_early = False  # the run is cut short

    def __init__(self, at: frozenset[int] = frozenset(), with_defaults: bool = False) -> None:
        self._named = sorted(at, reverse=True)  # the next is last
        self._next_default: float = 1  # a count of steps
        if at:
            self._next_default = _FIRST_BESIDE_NAMED if with_defaults else math.inf
        self._leads: list[tuple[int, Lead]] = []  # each after the step from which it is due
        self._topics: dict[str, set[int]] = collections.defaultdict(set)  # when each began
        self._first_update = 0
        self._steps = 0
        self._stride = 1  # with several optimizers, Lightning counts a step as several updates
        self.update = 0

    @property
    def is_cold(self) -> bool:
        return self.update == self._first_update

    def begin_step(self, update: int) -> None:
        self._steps += 1
        self._stride, self.update = max(update - self.update, 1), update
        if self._steps == 1:
            self._first_update, self._stride = update, 1
            if passed := self._drop_named(update - 1):
                listed = ", ".join(map(str, passed))
                logger.info("no graph of update %s: this run starts after it", listed)

    def follow(self, lead: Lead) -> bool:
        """Have the next step recorded, unless only named ones are. Tell whether it will be."""
        if lead.update in self._topics[lead.topic]:  # its tag is taken
            return self._next_default < math.inf
        self._topics[lead.topic].add(lead.update)
        is_allowed = self._next_default < math.inf or (self.is_due_in(1) and not self._leads)
        if is_followed := is_allowed and len(self._topics[lead.topic]) <= _MAX_LEADS:
            self._leads.append((self._steps + 1 + lead.delay, lead))
        return is_followed

    def add_default(self, update: int) -> None:
        """Have a later update recorded too, unless only named ones are."""
        if self._next_default < math.inf:
            self._named = sorted({*self._named, update}, reverse=True)

    def is_due_in(self, steps: int) -> bool:
        """Tell whether the step that many after this one may be recorded."""
        is_default = self._steps + steps >= self._next_default
        return is_default or bool(self._lead_in(steps)) or self._is_named(steps)

    def due(self) -> RecordingRequest | None:
        """Return the request for the current step, or None if it is not to be recorded."""
        if not self.is_due_in(0):
            return None
        request = self.request(f"update_{self.update}")
        is_named = self._is_named(0)
        if not is_named and self._next_default == 1:
            request = request._replace(tag=None, timing=Timing.OFF)
        elif not is_named:
            request = request._replace(is_run_graph=False, timing=Timing.WARM)
        if (lead := self._lead_in(0)) is None:
            return request
        tag: str | None = f"{lead.topic.lower().replace(' ', '_')}_{lead.update}"
        tag = tag if self._next_default < math.inf else None
        if is_named or self._steps >= self._next_default:
            return request._replace(lead=lead, lead_tag=tag)
        return request._replace(lead=lead, tag=tag) if tag else None

    def request(self, tag: str) -> RecordingRequest:
        """Return a request for the current step, whether or not a recording is due."""
        timing = Timing.OFF if self.is_cold else Timing.WARM
        return RecordingRequest(self.update, f"update {self.update}", tag, timing=timing)

    def done(self, request: RecordingRequest) -> None:
        self._drop_named(self.update)
        self._leads = [each for each in self._leads if each[1] is not request.lead]
        # The first recording has no times even if it came late, so the next one stays due.
        if self._steps >= self._next_default:
            self._next_default *= 10

    def give_up(self, request: RecordingRequest) -> None:
        """After an error of ours, which would recur, keep only later steps that the user named."""
        self.done(request)
        self._next_default = math.inf

    def _lead_in(self, steps: int) -> Lead | None:
        """Return the latest that is due by then, since a spike's graph must follow it at once."""
        due = [lead for step, lead in self._leads if step <= self._steps + steps]
        return due[-1] if due else None

    def _is_named(self, steps: int) -> bool:
        return bool(self._named) and self._named[-1] <= self.update + steps * self._stride

    def _drop_named(self, last: int) -> list[int]:
        dropped = []
        while self._named and self._named[-1] <= last:
            dropped.append(self._named.pop())
        return dropped


class EveryUpdate(Schedule):
    """Selects all updates, as a dry run does."""

    micro_batches = 64
    stops_early = True

    def due(self) -> RecordingRequest | None:
        return self.request(f"update_{self.update}")

    def is_due_in(self, steps: int) -> bool:
        return True


def parse_steps(value: Any, option: str) -> frozenset[int]:
    """Parse the steps that a user names: None, a number, numbers or text such as "0,10000"."""
    if value is None:
        return frozenset()
    is_list = isinstance(value, Iterable) and not isinstance(value, (str, bytes))
    text = ",".join(map(str, value)) if is_list else str(value)
    words = [word for word in re.split(r"[\s,]+", text.strip().strip("[]()")) if word]
    rule = f"{option} takes update numbers of 0 or more, such as 0,10000"
    bad = [word for word in words if not re.fullmatch(r"\+?[0-9]+(_[0-9]+)*", word)]
    if bad or not (words or is_list):
        raise ValueError(f"{rule}; {(bad[0] if bad else text)!r} is not one")
    if any(re.fullmatch("0[0-9]{2}", word) for word in words[1:]):
        raise ValueError(
            f"{rule}; in {text!r} a comma or a space would start a new number, "
            "so write thousands without one"
        )
    return frozenset(map(int, words))
