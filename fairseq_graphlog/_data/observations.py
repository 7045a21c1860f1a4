"""What probes saw that is not a number, for the checks that ask."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass
class Observations:
    """Each field is filled by one probe."""
