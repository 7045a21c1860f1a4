import importlib.util
import os

import pytest
import torch

from tests.support.pages import chromium, open_page  # noqa: F401
from tests.support.runs import Fairseq

STACK = os.environ.get("GRAPHLOG_STACK", "current")
# Its tests import fairseq only in other processes, so the library is tested without it.
collect_ignore = [] if importlib.util.find_spec("fairseq") else ["fairseq_runs"]


def pytest_addoption(parser):
    parser.addoption("--full", action="store_true", help="run the slow sweeps too")


def pytest_configure(config):
    config.addinivalue_line("markers", "every_fairseq: a test that also runs on fairseq 0.10")


def pytest_collection_modifyitems(config, items):
    def is_left_out(item):
        return (_is_slow(item) and not config.getoption("--full")) or _needs_later_fairseq(item)

    config.hook.pytest_deselected(items=list(filter(is_left_out, items)))
    items[:] = [item for item in items if not is_left_out(item)]


def _needs_later_fairseq(item):
    is_a_run = item.path.parent.name == "fairseq_runs"
    return STACK == "legacy" and is_a_run and not item.get_closest_marker("every_fairseq")


def _is_slow(item):
    return item.get_closest_marker("full") or item.get_closest_marker("sweep")


@pytest.fixture(scope="session")
def stack():
    return STACK


@pytest.fixture(scope="session")
def fairseq(tmp_path_factory):
    runner = Fairseq(tmp_path_factory.mktemp("fairseq"))
    yield runner
    runner.close()


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)
