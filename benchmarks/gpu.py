"""The measures that need a GPU. Both use fairseq's big transformer in fp16."""

from __future__ import annotations

import collections
import functools
import time
from typing import Any, Callable

import torch
from fairseq import utils
from fairseq.trainer import Trainer
from torch.profiler import ProfilerActivity, profile, record_function

from fairseq_graphlog import record
from fairseq_graphlog._training.fairseq.autoinstall import install

from . import models

_ARCH = "transformer_vaswani_wmt_en_de_big"
_STEPS = 12  # past the second look
_LENGTH = 64


def _needs_gpu(measure: Callable[[str], None]) -> Callable[[str], None]:
    @functools.wraps(measure)
    def run(folder: str) -> None:
        if torch.cuda.is_available():
            measure(folder)
        else:
            print(f"{measure.__name__}: skipped, since there is no GPU", flush=True)

    return run


@_needs_gpu
def gpu_job(folder: str) -> None:
    """All that the flag adds to a job: its first step, its tenth, and writing both."""
    install()
    _, plain, logged = (_job_seconds(folder, is_logged) for is_logged in (False, False, True))
    print(f"the flag adds {logged - plain:.2f} s to a job of {plain:.2f} s", flush=True)


def _job_seconds(folder: str, is_logged: bool) -> float:
    cfg, task, model = models.fairseq_job(_ARCH, "--fp16 --fp16-init-scale 1")
    cfg.common.log_graph, cfg.common.tensorboard_logdir = is_logged, folder
    trainer = Trainer(cfg, task, model, task.build_criterion(cfg.criterion))
    sample = models.sample(4096 // _LENGTH, _LENGTH)
    torch.cuda.synchronize()
    begin = time.perf_counter()
    for _ in range(_STEPS):
        trainer.train_step([sample])
    torch.cuda.synchronize()
    return time.perf_counter() - begin


@_needs_gpu
def gpu_shares(folder: str) -> None:
    """Each layer's share of the forward time, against that of the profiler's kernels."""
    model = models.fairseq_job(_ARCH, "--fp16")[2].half().cuda()
    layers = {
        name: module
        for name, module in model.named_modules()
        if name.rpartition(".")[0] in ("encoder.layers", "decoder.layers")
        or name == "decoder.output_projection"
    }
    for tokens in (32_768, 4_096):
        batch = utils.move_to_cuda(models.sample(tokens // _LENGTH, _LENGTH))["net_input"]
        for _ in range(3):
            model(**batch)
        with record(model) as recording:
            model(**batch)
        ours = {name: recording.graph.modules[name].forward_ms for name in ("", *layers)}
        true = _kernel_times({"": model, **layers}, lambda batch=batch: model(**batch))
        worst = max(abs(ours[name] / ours[""] - true[name] / true[""]) for name in layers)
        print(f"a layer's share at {tokens:,} tokens: within {100 * worst:.1f} points", flush=True)


def _kernel_times(modules: dict[str, Any], run: Callable[[], object]) -> dict[str, float]:
    handles = []
    for name, module in modules.items():
        span = record_function(f"module:{name}")
        handles += [
            module.register_forward_pre_hook(functools.partial(_enter, span)),
            module.register_forward_hook(functools.partial(_leave, span)),
        ]
    with profile(activities=[ProfilerActivity.CPU, ProfilerActivity.CUDA]) as profiler:
        run()
        torch.cuda.synchronize()
    for handle in handles:
        handle.remove()
    times: dict[str, float] = collections.defaultdict(float)
    for event in profiler.events():
        if event.name.startswith("module:") and event.device_type == torch.autograd.DeviceType.CPU:
            times[event.name.partition(":")[2]] += event.device_time_total
    return times


def _enter(span: Any, *_: Any) -> None:
    span.__enter__()


def _leave(span: Any, *_: Any) -> None:
    span.__exit__(None, None, None)
