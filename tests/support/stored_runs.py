"""Writes a run as the monitor does, with a small real graph and given findings."""

import dataclasses
import functools

import torch

import fairseq_graphlog
from fairseq_graphlog._data.findings import Finding
from fairseq_graphlog._data.run import CURVES, LossPoint, Run
from fairseq_graphlog._training.destinations import TensorBoardRun
from fairseq_graphlog._training.schedule import RecordingRequest


@functools.lru_cache(maxsize=None)
def healthy():
    model = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.Tanh(), torch.nn.Linear(8, 2))
    with fairseq_graphlog.record(model) as recording:
        model(torch.ones(3, 4)).sum().backward()
    return recording.graph._data


def spike(update, module="2"):
    return Finding("spike", module, "", "", f"the loss jumped at update {update}", update=update)


class Job:
    """One training. As in fairseq, update 40 is at step 41."""

    def __init__(self, folder, first=0, process="a", training=0, destination=None):
        self.destination = destination or TensorBoardRun(str(folder), str(folder))
        self.state = Run(process, training, first)

    def part(self, update, **new):
        self.state.last_update = update
        named = [update, *(each.update for each in new.get("findings", ()))]
        steps = {each: each + 1 for each in named}
        self.destination.write_run(dataclasses.replace(self.state, steps=steps, **new))
        return self

    def graph(self, update, tag=None, findings=(), graph=None, is_run_graph=None):
        graph, title = graph or healthy(), f"update {update}"
        own = tuple(dataclasses.replace(each, update=update) for each in graph.findings)
        graph = dataclasses.replace(graph, title=title, update=update, findings=(*own, *findings))
        is_run_graph = tag is None if is_run_graph is None else is_run_graph
        self.destination.write(graph, RecordingRequest(update, title, tag, is_run_graph))
        new = [each for each in own if each.level == "warning"]
        return self.part(update, recorded={update: tag or ""}, findings=new)

    def sample(self, update, value=0.5, layers=("0", "2")):
        self.state.sampled += 1
        curves = {curve: {layer: [(update + 1, value)] for layer in layers} for curve in CURVES}
        return self.part(update, curves=curves, loss=[LossPoint(update + 1, value, value)])

    def find(self, finding):
        return self.part(finding.update, findings=[finding])

    def end(self, update, how="ended"):
        return self.part(update, ending=how)
