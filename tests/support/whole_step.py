"""Reads the summary's line on the whole step."""

import re

PHASES = ("waiting for data", "forward", "backward", "update")


def step_line(graph):
    (line,) = [each for each in graph.summary().splitlines() if "whole step" in each]
    return line


def step_times(graph):
    """Return the milliseconds of the four phases, which must add up to the whole."""
    line = step_line(graph)
    whole, *times = (
        float(re.search(rf"{each} ([\d,.]+) ms", line)[1].replace(",", ""))
        for each in ("takes", *PHASES)
    )
    assert abs(whole - sum(times)) < 0.03
    return times
