"""The magnitudes around a NaN, which tell a run that diverged from a slip in one op."""

from __future__ import annotations

from .._data.recording import Recording


def magnitudes(recording: Recording, index: int) -> str:
    return ""


def divergence(recording: Recording, index: int) -> str:
    return ""
