"""Ranks that exchange nothing, drift apart or share their batches, each as a real job."""

import json
import re

import pytest
import torch

from tests.support import docs
from tests.support.callbacks import free_port
from tests.support.scripts import python, write

JOB = """
    import os, torch.distributed as dist
    from torch.nn.parallel import DistributedDataParallel as DDP
    rank = int(os.environ["RANK"])
    {join}
    model, head, mine = mlp(16, 16), nn.Identity(), slice(rank, None, 2)
    def average(tensors):
        for each in tensors:
            dist.all_reduce(each)
            each /= 2
    class Split(nn.Linear):
        def forward(self, x):
            part = super().forward(x.chunk(2, 1)[rank])
            dist.all_reduce(part.data)
            return part
    class Stage(nn.Linear):
        def forward(self, x):
            rank and dist.recv(x, 0)
            h = super().forward(x)
            rank or dist.send(h.data, 1)
            return h
    {set_up}
    optimizer = torch.optim.SGD([*model.parameters(), *head.parameters()], 0.1)
    for n, (x, y) in enumerate(list(loader) * 2):
        optimizer.zero_grad()
        loss = F.cross_entropy(head(model(x[mine])), y[mine])
        loss.backward()
        {before_step}
        optimizer.step()
        {after_step}
    sys.stdout.flush()
"""
SILENT, DRIFT, SAME = "a model of its own", "have drifted apart", "got the same batch"
WHOLE = "mine = slice(None)"
SHARDED = "from torch.distributed.fsdp import fully_shard as shard; shard(model[0]); shard(model)"
PIPELINE = f"torch.manual_seed(rank); model = Stage(16, 16); torch.manual_seed(0); {WHOLE}"
# The parts of the job; then the warning of `run`, and that of `check`.
JOBS = {
    "no wrapper": ({"after_step": "dist.barrier(); dist.all_reduce(loss.data)"}, SILENT, SILENT),
    "no process group": ({"join": ""}, SILENT, SILENT),
    "a head outside the wrapper": ({"set_up": "model, head = DDP(model), mlp()"}, None, DRIFT),
    "no sampler": ({"set_up": f"model = DDP(model); {WHOLE}"}, None, SAME),
    "a wrapper": ({"set_up": "model = DDP(model)"}, None, None),
    "by hand": ({"before_step": "average(x.grad for x in model.parameters())"}, None, None),
    "local SGD": ({"after_step": "n % 6 > 4 and average(model.state_dict().values())"}, None, None),
    "tensor parallelism": ({"set_up": f"model = Split(8, 64); {WHOLE}"}, None, None),
    "shards": ({"set_up": SHARDED}, None, None),
    "shards, and no sampler": ({"set_up": f"{SHARDED}; {WHOLE}"}, None, SAME),
    "a pipeline": ({"set_up": PIPELINE}, None, None),
}  # fmt: skip


def launch(folder, parts, *words):
    if SHARDED in parts.get("set_up", "") and torch.__version__ < "2.6":
        pytest.skip("this torch has no public `fully_shard`")
    usual = {"join": "dist.init_process_group('gloo')", "set_up": "", "before_step": ""}
    write(folder, JOB.format(**{**usual, "after_step": "", **parts}))
    return torchrun(folder, *words)


def torchrun(folder, *words):
    ranks = ["--nproc_per_node", 2, "--master_addr", "127.0.0.1", "--master_port", free_port()]
    command = ["-m", "fairseq_graphlog", *words, "-m", "torch.distributed.run", *ranks, "train.py"]
    return python(folder, *command, GLOO_SOCKET_IFNAME="lo")


@pytest.mark.full
@pytest.mark.parametrize(
    "name", ["no wrapper", "no process group", "local SGD", "by hand", "shards"]
)
def test_run(name, tmp_path):
    parts, words, _ = JOBS[name]
    run = launch(tmp_path, parts, "run")
    assert re.search("wrote the graph of update 9", run.err), run.err
    assert [words in each for each in run.warnings] == [True] * bool(words), run.err


@pytest.mark.full
@pytest.mark.parametrize("name", [each for each in JOBS if each != "no process group"])
def test_check(name, tmp_path):
    parts, _, words = JOBS[name]
    run = launch(tmp_path, parts, "check", "--format", "json")
    report = json.loads(run.out)
    assert [words in each["message"] for each in report["findings"]] == [True] * bool(words), run
    (ranks,) = [each for each in report["coverage"] if "ranks" in each["what"]]
    assert ranks["checked"] == (name not in ("tensor parallelism", "a pipeline"))


@pytest.mark.full
def test_a_head_that_was_never_equal_is_info(tmp_path):
    parts = {"set_up": "model = DDP(model); torch.manual_seed(rank); head = mlp()"}
    (found,) = json.loads(launch(tmp_path, parts, "check", "--format", "json").out)["findings"]
    assert (found["level"], found["affected"][0]) == ("info", "head.0.weight")


LATER = {
    "torch's averager": (
        "from torch.distributed.algorithms.model_averaging.averagers import PeriodicModelAverager;"
        "averager = PeriodicModelAverager(500)"
    ),
    "another library": "sys.modules['mpi4py'] = type(sys)('mpi4py')",  # its import is all we see
    "an outer optimizer": "outer = torch.optim.SGD(model.parameters(), 0.7, 0.9)",
}


@pytest.mark.full
@pytest.mark.parametrize("set_up", LATER.values(), ids=LATER)
def test_local_sgd_that_first_averages_after_the_check_is_info(set_up, tmp_path):
    parts = {"set_up": set_up, "before_step": "optimizer.param_groups[0]['momentum'] = 0.5"}
    report = json.loads(launch(tmp_path, parts, "check", "--format", "json").out)
    assert {x["level"] for x in report["findings"] if x["kind"] == "not synchronized"} == {"info"}
    assert report["status"] == 0, report["findings"]


def test_the_example_in_the_docs(tmp_path):
    _, shown = docs.blocks(docs.section("docs/reference/findings.md", "`not synchronized`"), "text")
    (tmp_path / "train.py").write_text(docs.page("examples/ddp_missing.py"))
    assert torchrun(tmp_path, "run").warnings == [shown.strip()]
