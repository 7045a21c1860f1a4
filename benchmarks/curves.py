"""What the layers' curves cost: in one sampled update, in a whole run, and in memory."""

from __future__ import annotations

import contextlib
import copy
import functools
import multiprocessing
import os
import statistics
import time
from pathlib import Path
from typing import Any, Callable

import torch
import wandb

from fairseq_graphlog import load, watch
from fairseq_graphlog._patching import Undo, intercepted, wrap
from fairseq_graphlog._training import sampling
from fairseq_graphlog._training.beside.calls import Calls
from fairseq_graphlog._training.script.loop import ScriptAdapter

from . import models
from .timing import high_water_megabytes, in_new_process, median_seconds, quieten, report

_EVENTS = ("before_backward", "after_backward", "gradients_clipped", "optimizer_stepped")
_SMALL = "--encoder-embed-dim 256 --encoder-ffn-embed-dim 1024 --dict-size 8000"


def loop(flags: str = "", size: tuple[int, int] = (4, 16)) -> functools.partial[None]:
    """Return one update of a plain loop, with Adam and clipping, on fairseq's transformer."""
    model = models.fairseq_job("transformer", f"--cpu {flags}")[2]
    sample = models.sample(*size, words=model.decoder.embed_tokens.num_embeddings)
    return functools.partial(_update, model, torch.optim.Adam(model.parameters(), 1e-5), sample)


def _update(model: Any, optimizer: Any, sample: Any) -> None:
    sample["net_input"]["src_tokens"].random_(4, 1000)  # new examples, as in a first epoch
    optimizer.zero_grad()
    scores = model(**sample["net_input"])[0].flatten(0, 1)
    torch.nn.functional.cross_entropy(scores, sample["target"].flatten()).backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
    optimizer.step()


def own_seconds(folder: str, update: Callable[[], None], count: int) -> list[tuple[float, float]]:
    """Return, for each update, the time in our hooks and the rest. Only update 0 is recorded."""
    own = 0.0

    def timed(function: Callable[..., None], *args: Any) -> None:
        nonlocal own
        begin = time.perf_counter()
        function(*args)
        own += time.perf_counter() - begin

    times = []
    with contextlib.ExitStack() as changes:
        undo = changes.enter_context(contextlib.closing(Undo()))
        for event in _EVENTS:
            wrap(ScriptAdapter, event, timed, undo)
        wrap(Calls, "_before_call", timed, undo)
        changes.enter_context(watch(folder, at=0))
        for _ in range(count):
            own, begin = 0.0, time.perf_counter()
            update()
            times.append((own, time.perf_counter() - begin - own))
    return times[2:]  # the recorded update ends only as the next begins


def sampled_update(folder: str) -> None:
    for name, flags in (("base", ""), ("small", _SMALL)):
        with intercepted(sampling, "gap_after", lambda *_: 1):
            times = own_seconds(os.path.join(folder, name), loop(flags), 18)
        assert len(load(os.path.join(folder, name)).curves["update_ratio"]["encoder"]) > 15
        ours, theirs = statistics.median(own for own, _ in times), _added_by_wandb(folder, flags)
        measure = f"a sampled update, {name} transformer, against what wandb.watch adds"
        report(measure, ours * 1e3, theirs * 1e3, "ms", f"1/{theirs / ours:.0f}, limit 1/10")


def _added_by_wandb(folder: str, flags: str) -> float:
    plain = loop(flags)
    watched = functools.partial(_update, *copy.deepcopy(plain.args))
    with wandb.init(dir=folder, mode="offline", settings=wandb.Settings(silent=True)) as run:
        run.watch(watched.args[0], log="all", log_freq=1)
        theirs, without = median_seconds(7, lambda: (watched(), run.log({})), plain)
    return theirs - without


def whole_run(folder: str) -> None:
    """Whole runs vary by more than the limit, so our own time is taken directly."""
    own, rest = map(sum, zip(*own_seconds(folder, loop(_SMALL, (8, 32)), 1000)))
    assert len(load(folder).curves["update_ratio"]["encoder"]) > 50
    measure = "our own time in 1,000 updates, small transformer, 8 x 32"
    report(measure, own * 1e3, rest * 1e3, "ms", f"{1 + own / rest:.4f} times, limit 1.01")


def _megabytes(folder: str | None, is_long: bool) -> list[float]:
    """Return the size after 2,000 and 20,000 tiny updates, or the peak of 30 large ones."""
    quieten()
    if not is_long:
        update = loop()
    else:
        model, batch = models.deep(24)
        optimizer = torch.optim.SGD(model.parameters(), 1e-4)

        def update() -> None:
            optimizer.zero_grad()
            model(batch).square().mean().backward()
            optimizer.step()

    sizes = []
    with watch(folder) if folder else contextlib.nullcontext():
        for number in range(1, 20_001 if is_long else 31):
            update()
            if number in (2000, 20_000):
                sizes.append(int(Path("/proc/self/statm").read_text().split()[1]) * 4096 / 2**20)
    return sizes or [high_water_megabytes()]


def long_run(folder: str) -> None:
    (ours,), (plain,) = (in_new_process(_megabytes, each, False) for each in (folder, None))
    verdict = f"{ours / plain:.3f} times, limit 1.03"
    report("peak memory of 30 updates, base transformer", ours, plain, "MB", verdict)
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        early, late = pool.apply(_megabytes, (folder, True))
    measure = "memory after 20,000 updates, against 2,000"
    report(measure, late, early, "MB", f"{late / early:.3f} times")
