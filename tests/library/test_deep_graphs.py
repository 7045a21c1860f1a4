"""A long chain of ops is freed without overflowing the C stack, whenever its loss goes."""

import subprocess
import sys

import pytest

from tests.support.runs import CHECKOUT

# A small stack overflows after a short chain: on torch 2.13, after some 1,500 nodes.
SCRIPT = """
import threading
import torch
from fairseq_graphlog import record, trace

class Chain(torch.nn.Linear):
    state = None

    def forward(self, x, length=STEPS):
        h = super().forward(x) if self.state is None else self.state
        for _ in range(length):
            h = h * 1
        return h.tanh()

def main():
    model, x = Chain(2, 2), torch.ones(2)
    with record(model) as recording:
        loss = model(x).sum()
        loss.backward()
    assert recording.graph.findings == ()
    del loss  # it outlived the recording

    assert trace(model, x).modules[""].flops == 8

    history = model(x)
    with record(model):  # its inputs have a long history that was not watched
        model.state = history
        model(x, 1).sum().backward()
    model.state = history = None
    print("freed")

threading.stack_size(STACK)
thread = threading.Thread(target=main)
thread.start()
thread.join()
"""


@pytest.mark.skipif(sys.platform != "linux", reason="the stack's size is chosen for Linux")
def test_a_deep_graph_is_freed():
    # Python 3.13 lets its own containers nest 10,000 deep before it puts any aside.
    steps, stack = (12_000, 2 << 20) if sys.version_info >= (3, 13) else (3000, 256 << 10)
    script = f"STEPS, STACK = {steps}, {stack}\n{SCRIPT}"
    done = subprocess.run([sys.executable, "-c", script], cwd=CHECKOUT, capture_output=True)
    assert (done.returncode, done.stdout) == (0, b"freed\n"), done.stderr.decode()
