"""How times and memory are taken, and printed."""

from __future__ import annotations

import gc
import logging
import multiprocessing
import os
import statistics
import time
import warnings
from pathlib import Path
from typing import Any, Callable


def median_seconds(rounds: int, *contenders: Callable[[], object]) -> list[float]:
    """Take turns, after one round of warming up, so that drift hits all alike."""
    times: list[list[float]] = [[] for _ in contenders]
    for _ in range(rounds + 1):
        for contender, own in zip(contenders, times):
            gc.collect()  # or each would pay for the other's garbage
            begin = time.perf_counter()
            contender()
            own.append(time.perf_counter() - begin)
    return [statistics.median(own[1:]) for own in times]


def report(measure: str, ours: float, theirs: float, unit: str, verdict: str) -> None:
    print(f"{measure}: {ours:,.0f} {unit} against {theirs:,.0f} {unit}, {verdict}", flush=True)


def high_water_megabytes() -> float:
    # ru_maxrss would start at the parent's peak.
    status = Path("/proc/self/status").read_text()
    return int(status.partition("VmHWM:")[2].split()[0]) / 1024


def in_new_process(function: Callable[..., Any], *args: Any) -> Any:
    # glibc then returns each freed tensor at once, so the peak does not depend on luck.
    os.environ["MALLOC_MMAP_THRESHOLD_"] = "65536"
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        return pool.apply(function, args)


def quieten() -> None:
    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore")
