"""Each measure prints one line: ours, theirs, and the ratio."""

from __future__ import annotations

import contextlib
import copy
import functools
import gc
import os
import platform
import statistics
import sys
import tempfile
import time
import tracemalloc
from pathlib import Path
from typing import Any, Callable

import torch
import torchview
from fairseq.trainer import Trainer
from torch.utils.tensorboard import SummaryWriter

from fairseq_graphlog import add_graph, compare, record
from fairseq_graphlog._patching import Undo, intercepted, wrap
from fairseq_graphlog._training.beside import BesideWatcher
from fairseq_graphlog._training.beside.calls import Calls
from fairseq_graphlog._training.fairseq.autoinstall import install
from fairseq_graphlog._training.fairseq.install import _train_step

from . import curves, gpu, models
from .timing import high_water_megabytes, in_new_process, median_seconds, quieten, report


def report_times(measure: str, ours: float, theirs: float) -> None:
    report(measure, ours * 1e3, theirs * 1e3, "ms", f"{ours / theirs:.2f} times")


def report_speed(measure: str, ours: float, theirs: float, *, limit: float) -> None:
    verdict = f"{theirs / ours:.2f} times as fast, limit {limit}"
    report(measure, ours * 1e3, theirs * 1e3, "ms", verdict)


def transformer(folder: str) -> None:
    model, sample = models.fairseq_job("transformer")[2], models.sample(2, 16)
    wrapped, inputs = models.LogitsOnly(model), tuple(sample["net_input"].values())
    # torch's tracer switches to eval mode, where this fairseq's fused encoder fails.
    for layer in model.encoder.layers:
        layer.can_use_fastpath = False
    with SummaryWriter(folder) as writer:
        ours, theirs = median_seconds(
            15,
            _drawing(writer, model, sample),
            lambda: (writer.add_graph(wrapped, inputs), writer.flush()),
        )
    measure = "add_graph, transformer, 2 x 16, against SummaryWriter.add_graph"
    report_speed(measure, ours, theirs, limit=10)


def lstm(folder: str) -> None:
    model, sample = models.fairseq_job("lstm")[2], models.sample(4, 100)
    wrapped, inputs = models.LogitsOnly(model), tuple(sample["net_input"].values())
    with SummaryWriter(folder) as writer:
        times = median_seconds(15, _drawing(writer, model, sample), _torchview(wrapped, inputs))
    report_speed("add_graph, LSTM, 4 x 100, against torchview", *times, limit=1)


def free_ops(folder: str) -> None:
    """Models whose ops cost next to nothing, so that each tool's own time is what counts."""
    for name, (model, batch) in (
        ("32 narrow attention blocks", models.narrow_attention(32)),
        ("500 blocks of Linear and ReLU", models.deep(500)),
    ):
        with SummaryWriter(folder) as writer:
            times = median_seconds(15, _drawing(writer, model, batch), _torchview(model, batch))
        report_speed(f"add_graph, {name}, against torchview", *times, limit=1.2)


def _trainer_step(
    folder: str, logged_updates: range, size: tuple[int, int] = (16, 32)
) -> functools.partial[object]:
    install()
    cfg, task, model = models.fairseq_job("transformer")
    cfg.common.log_graph_at, cfg.common.tensorboard_logdir = list(logged_updates), folder
    trainer = Trainer(cfg, task, model, task.build_criterion(cfg.criterion))
    sample = models.sample(*size)
    return functools.partial(Trainer.train_step, trainer, [sample])


def step(folder: str, size: tuple[int, int] = (16, 32)) -> None:
    train = _trainer_step(folder, range(0, 100, 2), size)
    stock = functools.partial(Trainer.train_step.__wrapped__, *train.args)
    ours, plain = median_seconds(20, train, stock)
    assert os.listdir(os.path.join(folder, "train")), "nothing was recorded"
    report_times(f"recorded training step, {size[0]} x {size[1]}, against a plain one", ours, plain)


def small_step(folder: str) -> None:
    step(folder, (4, 16))


def unwatched_step(folder: str) -> None:
    """Whole steps vary by more than the limit of 1.005, so our own time is also taken directly."""
    install()
    cfg, task, model = models.fairseq_job("transformer")
    cfg.common.log_graph, cfg.common.tensorboard_logdir = True, folder
    trainer = Trainer(cfg, task, model, task.build_criterion(cfg.criterion))
    samples = [{"id": torch.arange(4), **models.sample(4, 16)}]
    stock = functools.partial(Trainer.train_step.__wrapped__, trainer, samples)

    def hooked() -> None:
        samples[0]["net_input"]["src_tokens"].random_(4, 1000)  # as in a first epoch
        trainer.train_step(samples)

    for _ in range(50):  # past the recorded steps, and those of which most are sampled
        hooked()
    ours, plain = median_seconds(15, hooked, stock)
    measure = "unwatched training step, 4 x 16, against one without the flag"
    report(measure, ours * 1e3, plain * 1e3, "ms", f"{ours / plain:.3f} times")
    own = statistics.median(_own_seconds(trainer, samples) for _ in range(15))
    verdict = f"{1 + own / plain:.4f} times, limit 1.005"
    report("the flag's own time in that step", own * 1e6, plain * 1e6, "us", verdict)


def _own_seconds(trainer: Any, samples: list[Any]) -> float:
    """Time what the hooks add around a real step, and at the model's call and the clipping."""
    own = 0.0
    samples[0]["net_input"]["src_tokens"].random_(4, 1000)

    def timed(sign: int, function: Callable[..., Any], *args: Any) -> Any:
        nonlocal own
        begin = time.perf_counter()
        result = function(*args)
        own += sign * (time.perf_counter() - begin)
        return result

    def stock(*args: Any) -> Any:
        with intercepted(trainer, "clip_grad_norm", functools.partial(timed, 1)):
            return timed(-1, Trainer.train_step.__wrapped__, *args)

    with contextlib.closing(Undo()) as undo:
        for owner, name in ((Calls, "_hear"), (BesideWatcher, "on_step")):
            wrap(owner, name, functools.partial(timed, 1), undo)
        with intercepted(trainer, "clip_grad_norm", functools.partial(timed, -1)):
            timed(1, _train_step, stock, trainer, samples)
    return own


def unwatched_script(folder: str) -> None:
    """The same in a script's own loop, as `run` and `watch` follow it."""
    times = curves.own_seconds(folder, curves.loop(), 70)[40:]  # by then, few are sampled
    own, plain = map(statistics.median, zip(*times))
    verdict = f"{1 + own / plain:.4f} times, limit 1.005"
    report("run's own time in an unwatched step, 4 x 16", own * 1e6, plain * 1e6, "us", verdict)


def tiny_ops(folder: str) -> None:
    """The worst case: the ops cost next to nothing, so the time is all ours."""
    model, batch = models.deep(500)
    times = median_seconds(15, _stepping(model, batch), lambda: model(batch).sum().backward())
    report_times("recorded step of 1,000 tiny ops, against a plain one", *times)


def _two_models(size: tuple[int, int]) -> tuple[Callable[[], object], Callable[[], object]]:
    """Return `compare` on the transformer and a copy, and a plain call of each."""
    model, sample = models.fairseq_job("transformer")[2].eval(), models.sample(*size)
    for layer in model.encoder.layers:  # this fairseq's fused encoder fails in eval mode
        layer.can_use_fastpath = False
    twin = copy.deepcopy(model)

    @torch.no_grad()
    def plain() -> object:
        return [each(**sample["net_input"]) for each in (model, twin)]

    return functools.partial(compare, model, twin, sample), plain


def _peak_of_two_models(is_plain: bool) -> float:
    quieten()
    _two_models((16, 32))[is_plain]()
    return high_water_megabytes()


def comparison(folder: str) -> None:
    for size in ((16, 32), (2, 16)):
        ours, two_passes = median_seconds(9, *_two_models(size))
        measure = f"compare, transformer, {size[0]} x {size[1]}, against a forward pass"
        report_times(measure, ours, two_passes / 2)
    ours, plain = (in_new_process(_peak_of_two_models, each) for each in (False, True))
    measure = "peak memory of compare, 16 x 32, against the two plain calls"
    report(measure, ours, plain, "MB", f"{ours / plain:.3f} times")


def _peak_megabytes(folder: str, logged_updates: range) -> float:
    quieten()
    train = _trainer_step(folder, logged_updates)
    for _ in range(2):  # the second step also holds the optimizer's state
        train()
    return high_water_megabytes()


def memory(folder: str) -> None:
    ours, plain = (in_new_process(_peak_megabytes, folder, range(steps)) for steps in (2, 0))
    measure = "peak memory of that step's process"
    report(measure, ours, plain, "MB", f"{ours / plain:.3f} times")


def _peak_of_step(build: Callable[[], Any], watch: Callable[[Any], Any]) -> float:
    quieten()
    model, batches = build()
    with watch(model):
        for batch in batches:
            model(batch).sum().backward()
    return high_water_megabytes()


def copies(folder: str) -> None:
    """Steps with a tensor that the statistics could easily copy."""
    for build in (
        models.expanded_mask,
        models.sliding_windows,
        models.complex_table,
        models.two_passes,
    ):
        watches = (record, contextlib.nullcontext)
        ours, plain = (in_new_process(_peak_of_step, build, each) for each in watches)
        measure = f"peak memory, {build.__name__.replace('_', ' ')}"
        report(measure, ours, plain, "MB", f"{ours / plain:.3f} times")


def scaling(folder: str) -> None:
    with SummaryWriter(folder) as writer:
        for name, build in (("deep model", models.deep), ("long loop", models.long_loop)):
            calls = [_drawing(writer, *build(size)) for size in (5000, 500)]
            large, small = median_seconds(9, *calls)
            measure = f"ten times the ops, {name}"
            report_times(measure, large, small)
            large, small = map(_traced_kilobytes, calls)
            report(measure, large, small, "kB", f"{large / small:.1f} times")


def shapes(folder: str) -> None:
    """Steps whose cost could easily grow with the square of their size."""
    builds = (
        (models.many_rows, 300),
        (models.dropped_results, 400),
        (models.growing_list, 300),
        (models.filled_buffer, 100),
        (models.optimizer_for_each_weight, 100),
    )
    for build, size in builds:
        large, small = median_seconds(5, *(_stepping(*build(each)) for each in (10 * size, size)))
        measure = f"ten times the size, {build.__name__.replace('_', ' ')}"
        report_times(measure, large, small)


def page(folder: str) -> None:
    flags = "--cpu --encoder-layers 40 --decoder-layers 40 --encoder-embed-dim 64"
    model = models.fairseq_job("transformer", f"{flags} --encoder-ffn-embed-dim 64")[2]
    with record(model) as recording:
        model(**models.sample(2, 16)["net_input"])[0].sum().backward()
    file = Path(folder, "model.html")
    (seconds,) = median_seconds(3, lambda: recording.graph.save(file))
    print(f"the page of 80 layers: {seconds:.1f} s, {file.stat().st_size / 1e6:.2f} MB", flush=True)


def _stepping(model: Any, batch: Any) -> Callable[[], object]:
    def run() -> None:
        with record(model):
            model(batch).sum().backward()

    return run


def _drawing(writer: Any, model: Any, batch: Any) -> Callable[[], object]:
    return lambda: add_graph(writer, model, batch)


def _torchview(model: Any, batch: Any) -> Callable[[], object]:
    return lambda: torchview.draw_graph(model, input_data=batch, depth=99, mode="train")


def _traced_kilobytes(call: Callable[[], object]) -> float:
    gc.collect()
    tracemalloc.start()
    call()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak / 1000


def main() -> None:
    every = (transformer, lstm, free_ops, step, small_step, unwatched_step, unwatched_script)
    every += (curves.sampled_update, curves.whole_run, curves.long_run)
    every += (tiny_ops, memory, copies, comparison, scaling, shapes, page)
    every += (gpu.gpu_job, gpu.gpu_shares)
    measures = {each.__name__: each for each in every}
    chosen, sys.argv[1:] = sys.argv[1:] or list(measures), []
    if not set(chosen) <= set(measures):
        sys.exit(f"the measures are: {', '.join(measures)}")
    quieten()
    print(f"Python {platform.python_version()}, torch {torch.__version__}, {os.cpu_count()} cores")
    for name in chosen:
        with tempfile.TemporaryDirectory() as folder:
            measures[name](folder)
