"""The kinds of finding, and how people type them."""

from __future__ import annotations

import re

from .errors import InputError

KINDS = (
    "no gradient",
    "zero gradient",
    "not run",
    "not optimized",
    "softmax twice",
    "broadcast",
    "discarded",
    "wrong mode",
    "graph kept",
    "scale",
    "NaN",
    "failed",
    "batch leak",
    "future leak",
    "padding leak",
    "decoding differs",
    "differs",
    "bad target",
    "stale gradient",
    "no update",
    "not synchronized",
    "spike",
    "no checkpoint",
)
FATAL_KINDS = ("NaN", "failed")  # those that explain why a step died
QUOTES = "\"'`\u2018\u2019\u201c\u201d"
_BY_WORDS = {kind.lower(): kind for kind in KINDS}


def parse_kind(text: str) -> str:
    """Return the kind for `no gradient`, `No-Gradient` or `"no_gradient"`."""
    if not is_kind(text):
        kinds = ", ".join(KINDS)
        raise InputError(f"{text.strip()!r} is not a kind of finding. The kinds are: {kinds}")
    return _BY_WORDS[_words(text)]


def is_kind(text: str) -> bool:
    return _words(text) in _BY_WORDS


def _words(text: str) -> str:
    return " ".join(re.sub(f"[-_\u2010-\u2015{QUOTES}]", " ", text).lower().split())
