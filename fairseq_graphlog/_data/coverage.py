"""What was checked and what was not."""

from __future__ import annotations

from typing import NamedTuple

# What the checks of a recorded training step are about.
GRADIENTS, OPTIMIZER, LOSS, MODES, SCALE = "gradients", "optimizer", "loss", "modes", "scale"
SUBJECTS = (GRADIENTS, OPTIMIZER, LOSS, MODES, SCALE)


class Coverage(NamedTuple):
    """One subject, such as "padding leak", and how it was checked or why it was not."""

    what: str
    is_checked: bool
    detail: str
    is_open: bool = False  # it was not checked, though in another run or model it would be

    @property
    def line(self) -> str:
        return f"{'Checked' if self.is_checked else 'Not checked'}: {self.what} ({self.detail})."


def checked(what: str, detail: str) -> Coverage:
    return Coverage(what, True, detail)


def not_checked(what: str, why: str, by_design: bool = False) -> Coverage:
    """`by_design` is for what no check ever looks at. It does not count as left open."""
    return Coverage(what, False, why, is_open=not by_design)
