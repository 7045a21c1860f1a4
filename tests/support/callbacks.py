"""What the tests of the callbacks share. As a script, it is one of two ranks."""

import importlib
import logging
import os
import socket
import sys
from pathlib import Path

import torch.distributed as dist

from fairseq_graphlog import load
from tests.support.events import run_graphs, summaries
from tests.support.runs import command


def warnings_of(caplog):
    ours = [each for each in caplog.records if each.name == "fairseq_graphlog"]
    return [each.message for each in ours if each.levelname == "WARNING"]


def tags(folder):
    return sorted(summaries(folder, "graph_run_metadata"))


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def two_ranks(train, folder):
    """Run `train(folder, watched)` for over ten steps on two CPU ranks, with and without us."""
    start = ["-m", "torch.distributed.run", "--nproc_per_node", 2, "--master_addr", "127.0.0.1"]
    start += ["--master_port", free_port(), "-m", __name__, train.__module__, train.__name__]
    run = command("python", *start, folder, folder=folder, env={"GLOO_SOCKET_IFNAME": "lo"})
    log = run.succeeded().log
    assert (log.count("rank 0 INFO wrote"), log.count("rank 0 WARNING")) == (2, 0)
    assert "rank 1 " not in log.replace("rank 1 trained the same", "")
    assert log.count("trained the same") == 2
    assert len(run_graphs(folder / "on")) == 1
    assert load(folder / "on", tag="update_9").findings == ()


def leave_rank():
    """End the process. At a normal exit, gloo's threads now and then abort it."""
    dist.barrier()
    sys.stdout.flush()
    os._exit(0)


def _one_rank(module, name, folder):
    rank, logger = os.environ["RANK"], logging.getLogger("fairseq_graphlog")
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter(f"rank {rank} %(levelname)s %(message)s"))
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    train = getattr(importlib.import_module(module), name)
    assert train(Path(folder, "on"), True) == train(Path(folder, "off"), False)
    print(f"rank {rank} trained the same", flush=True)
    leave_rank()


if __name__ == "__main__":
    _one_rank(*sys.argv[1:])
