"""Plants one bug after another, and prints the messages that docs/reference/findings.md shows."""

import contextlib
import logging
import tempfile

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader

from fairseq_graphlog import check_leaks, record, watch


class Model(nn.Module):
    def __init__(self, between=torch.tanh):
        super().__init__()
        self.encoder, self.between, self.head = nn.Linear(4, 4), between, nn.Linear(4, 1)

    def forward(self, x):
        return self.head(self.between(self.encoder(x)))


def show(graph):
    for finding in graph.findings:
        print(f"{finding.level}: {finding.message}")


def train(model, loss=torch.sum, optimizer=None, updates=1, zero_grad=True):
    optimizer = optimizer or torch.optim.SGD(model.parameters(), lr=0.1)
    with contextlib.suppress(RuntimeError), record(model) as recording:
        for _ in range(updates):
            if zero_grad:
                optimizer.zero_grad()
            loss(model(torch.randn(8, 4))).backward()
            optimizer.step()
    show(recording.graph)


@contextlib.contextmanager
def watched():
    with tempfile.TemporaryDirectory() as logdir, watch(logdir) as run:
        yield
    show(run.graph)


def no_gradient():
    train(Model(lambda h: h.detach()))


def zero_gradient():
    train(Model(lambda h: torch.relu(h - 100)))


def not_run():
    model = Model()
    model.old_head = nn.Linear(4, 2)
    train(model)


def discarded():
    def mask(h):
        h.masked_fill(h < 0, 0)
        return h

    train(Model(mask))


def graph_kept():
    def remember(h):
        model.average = 0.9 * model.average + 0.1 * h.mean(0)
        return h

    model = Model(remember)
    model.register_buffer("average", torch.zeros(4))
    train(model)


def not_optimized():
    model = Model()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    model.head = nn.Linear(4, 2)
    train(model, optimizer=optimizer)


def stale_gradient():
    train(Model(), updates=2, zero_grad=False)


def no_update():
    model = Model()
    train(model, optimizer=torch.optim.Adam(model.parameters(), lr=0), updates=2)


def softmax_twice():
    train(Model(), lambda out: F.cross_entropy(out.T.softmax(1), torch.tensor([3])))


def broadcast():
    train(Model(), lambda out: (out - torch.randn(8)).square().mean())


def bad_target():
    train(Model(), lambda out: F.mse_loss(out.sigmoid(), torch.arange(8.0)[:, None]))


def wrong_mode():
    train(Model(nn.Dropout()).eval())


def scale():
    loud = nn.Linear(4, 4)
    nn.init.constant_(loud.weight, 1e6)
    train(Model(loud))


def nan():
    train(Model(lambda h: torch.log(h - 100)))


def epoch(model, optimizer, batches):
    model.train()
    for x in batches:
        optimizer.zero_grad()
        F.mse_loss(model(x), x.sum(1, keepdim=True)).backward()
        optimizer.step()


def spike():
    model, batches = Model(), torch.randn(30, 8, 4)
    batches[20] *= 100
    with watched():
        epoch(model, torch.optim.Adam(model.parameters()), batches)


def failed():
    train(Model(lambda h: h[:, :3]))


def bad_checkpoint():
    model = Model()
    saved = {f"module.{key}": value for key, value in model.state_dict().items()}
    with watched():
        model.load_state_dict(saved, strict=False)
        epoch(model, torch.optim.Adam(model.parameters()), torch.randn(8, 8, 4))


def repeated_data():
    model, loader = Model(), DataLoader(torch.randn(64, 4), batch_size=8)
    optimizer = torch.optim.Adam(model.parameters())
    with watched():
        for _ in range(3):
            epoch(model, optimizer, loader)
            model.eval()
            with torch.no_grad():
                sum(F.mse_loss(model(x), x.sum(1, keepdim=True)) for x in loader)


def batch_leak():
    show(check_leaks(Model(lambda h: h - h.mean(0)), torch.randn(3, 6, 4)))


if __name__ == "__main__":
    logging.getLogger("fairseq_graphlog").addHandler(logging.NullHandler())  # `show` prints them
    for example in (
        *(no_gradient, zero_gradient, not_run, discarded, graph_kept),
        *(not_optimized, stale_gradient, no_update),
        *(softmax_twice, broadcast, bad_target),
        *(scale, nan, spike, failed),
        *(wrong_mode, bad_checkpoint, repeated_data, batch_leak),
    ):
        torch.manual_seed(0)
        example()
