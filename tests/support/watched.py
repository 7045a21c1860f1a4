"""A monitor that is given a run's numbers, and keeps what it would write."""

import sys
import types

from torch import nn

from fairseq_graphlog._data.run import Run
from fairseq_graphlog._training.batches import MicroBatch
from fairseq_graphlog._training.monitor import TrainingMonitor
from fairseq_graphlog._training.schedule import Schedule


class Watched:
    """It records no update. It is its monitor's destination."""

    place = "into a test"

    def __init__(self, model=None):
        self.model, self.run = model or nn.Identity(), Run()
        self.monitor = TrainingMonitor([self], Schedule(frozenset({10**9})))

    def write_run(self, part):
        self.run.extend(part)

    def update(self, number, loss, norm=None, rate=0.1, size=8, scale=None):
        monitor = self.monitor
        optimizer = types.SimpleNamespace(param_groups=[{"lr": rate, "params": []}])
        monitor.begin_update(number, lambda: {"": self.model}, [optimizer])
        monitor.start(MicroBatch(self.model, size=size), sys._getframe())
        monitor.observe(loss=loss)
        monitor.after_backward(scale)
        if norm is not None:
            monitor.after_clip(norm, 0)
        monitor.end_update()

    def end(self):
        self.monitor.end_run()
        return self.run.findings
