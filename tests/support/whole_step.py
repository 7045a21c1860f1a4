"""Reads the summary's line on the whole step."""

import re


def step_line(graph):
    (line,) = [each for each in graph.summary().splitlines() if "whole step" in each]
    return line


def step_times(graph):
    """Return the milliseconds of the wait for data, and of the rest of the step."""
    whole, wait = (float(x.replace(",", "")) for x in re.findall(r"([\d,.]+) ms", step_line(graph)))
    return wait, whole - wait
