"""Reads the steps that a user names, in `--log-graph-at` or a callback's `at`."""

from __future__ import annotations

import re
from typing import Any, Iterable


def parse_steps(value: Any, option: str) -> frozenset[int]:
    """Parse None, a number, numbers or text such as "0,10000". Raise ValueError otherwise."""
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
