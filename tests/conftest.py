import importlib.util
import os

import pytest
import torch

from tests.support.runs import Fairseq

# Its tests import fairseq only in other processes, so the library is tested without it.
collect_ignore = [] if importlib.util.find_spec("fairseq") else ["fairseq_runs"]


def pytest_addoption(parser):
    parser.addoption("--full", action="store_true", help="run the slow sweeps too")


def pytest_collection_modifyitems(config, items):
    if not config.getoption("--full"):
        config.hook.pytest_deselected(items=[item for item in items if _is_slow(item)])
        items[:] = [item for item in items if not _is_slow(item)]


def _is_slow(item):
    return item.get_closest_marker("full") or item.get_closest_marker("sweep")


@pytest.fixture(scope="session")
def stack():
    return os.environ.get("GRAPHLOG_STACK", "current")


@pytest.fixture(scope="session")
def fairseq(tmp_path_factory):
    runner = Fairseq(tmp_path_factory.mktemp("fairseq"))
    yield runner
    runner.close()


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)
