import contextlib
import importlib.util
import os

import pytest
import torch

from fairseq_graphlog._patching import Undo, wrap
from fairseq_graphlog._training.beside import BesideWatcher
from tests.support.pages import chromium, open_page  # noqa: F401
from tests.support.runs import CHECKOUT, Fairseq

STACK = os.environ.get("GRAPHLOG_STACK", "current")
# Its tests import fairseq only in other processes, so the library is tested without it.
collect_ignore = [] if importlib.util.find_spec("fairseq") else ["fairseq_runs"]

# What `--ci` runs on each stack. An entry is a folder, a file or a test under tests/, or else the
# name of a fixture, for the tests that use it. One that matches nothing is an error.
RUNS = "fairseq_runs"
# What watches or calls a model depends on torch's version, and on Python's frames and bytecode.
ON_TORCH_AND_PYTHON = """
    checks library/test_binding.py library/test_cases.py library/test_cli.py library/test_compare.py
    library/test_compiled.py library/test_deep_graphs.py library/test_edges.py
    library/test_findings.py library/test_flops.py library/test_guard.py library/test_identity.py
    library/test_launcher.py library/test_leaks.py library/test_nans.py
    library/test_no_trace_left.py library/test_nothing_left_behind.py library/test_numbers.py
    library/test_outputs.py
    library/test_privacy.py library/test_results_and_shapes.py library/test_run_loops.py
    library/test_same_bits.py library/test_threads.py library/test_truth.py library/test_watch.py
"""
CI = {
    # A test runs `once`, slow or not, on the first stack that lists it so. The quick ones of
    # `again` depend on a version, and run on that stack too.
    "newest": {
        "once": "library/test_deepspeed.py",
        "again": f"{ON_TORCH_AND_PYTHON} library/test_sharded.py",
    },
    "oldest": {
        "once": f"{RUNS}/test_zoo.py::test_graph_is_whole_and_training_is_unchanged[nat_crf]",
        "again": f"""
            {ON_TORCH_AND_PYTHON} library/test_diff.py library/test_formats.py {RUNS}/test_zoo.py
            {RUNS}/test_draw_safety.py::test_a_pickle_calls_nothing_on_any_torch
        """,
    },
    "legacy": {  # Of the runs, it takes only those that are marked `every_fairseq`.
        "once": "",
        "again": f"""
            {RUNS} library/test_nans.py library/test_no_trace_left.py library/test_same_bits.py
        """,
    },
    "current": {  # Only this one has a browser, fairscale and timm, and can train hubert_ctc.
        "once": f"""
            chromium tacotron timm {RUNS}/test_browser.py {RUNS}/test_fully_sharded.py
            {RUNS}/test_install.py {RUNS}/test_reading_faults.py
            {RUNS}/test_zoo.py::test_graph_is_whole_and_training_is_unchanged[hubert_ctc]
            {RUNS}/test_draw.py::test_a_published_checkpoint_gets_a_made_up_batch[hubert_ctc]
        """,
        "again": f"""
            library/test_docstrings.py library/test_sharded.py {RUNS}/test_draw.py
            {RUNS}/test_draw_safety.py {RUNS}/test_flags.py {RUNS}/test_verdict.py
            {RUNS}/test_versions.py
        """,
    },
    "conda": {  # With its hydra, fairseq's commands take less than half the time.
        "once": RUNS,
        "again": "library/test_binding.py library/test_compiled.py library/test_other_libraries.py",
    },
    "plain": {"once": ".", "again": ""},
}
# CI leaves out what is marked `sweep`, except in these files, whose sweeps are short.
SHORT_SWEEPS = f"""
    library/test_run_trainers.py {RUNS}/test_pages.py
    {RUNS}/test_reading_faults.py {RUNS}/test_restoring.py {RUNS}/test_run.py
"""


def pytest_addoption(parser):
    parser.addoption("--full", action="store_true", help="run the slow tests and the sweeps too")
    parser.addoption("--ci", action="store_true", help="run this stack's share of CI")


def pytest_make_parametrize_id(val, argname):
    """Give a test the same name on every stack. Only the newest pytest shortens a long one."""
    return argname if isinstance(val, (str, bytes)) and len(val) > 100 else None


def pytest_collection_modifyitems(config, items):
    def is_chosen(item):
        if _needs_later_fairseq(item):
            return False
        if config.getoption("--ci"):
            return _is_in_ci(item)
        return config.getoption("--full") or not _is_slow(item)

    if config.getoption("--ci"):
        _check_entries(items)
    config.hook.pytest_deselected(items=[item for item in items if not is_chosen(item)])
    items[:] = filter(is_chosen, items)


def _needs_later_fairseq(item):
    return STACK == "legacy" and _is_in(item, RUNS) and not item.get_closest_marker("every_fairseq")


def _is_slow(item):
    return item.get_closest_marker("full") or item.get_closest_marker("sweep")


def _is_in_ci(item):
    if item.get_closest_marker("sweep") and not _is_in(item, SHORT_SWEEPS):
        return False
    home = next(stack for stack, tests in CI.items() if _is_in(item, tests["once"]))
    return home == STACK or (_is_in(item, CI[STACK]["again"]) and not _is_slow(item))


def _is_in(item, entries):
    test = item.nodeid.partition("/")[2]
    folder, file, function = (test.partition(end)[0] for end in ("/", "::", "["))
    return not {".", folder, file, function, test, *item.fixturenames}.isdisjoint(entries.split())


def _check_entries(items):
    """Refuse an entry of this stack that matches no test, and any stack's file that is gone."""
    own = " ".join(CI[STACK].values()).split()
    stale = {entry for entry in own if not any(_is_in(item, entry) for item in items)}
    listed = " ".join([SHORT_SWEEPS, *(each for tests in CI.values() for each in tests.values())])
    files = (entry.partition("::")[0] for entry in listed.split() if "/" in entry)
    stale.update(file for file in files if not (CHECKOUT / "tests" / file).exists())
    if stale:
        raise pytest.UsageError(f"tests/conftest.py lists what does not exist: {sorted(stale)}")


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


_listening = []


@pytest.fixture(autouse=True, scope="session")
def _note_watchers():
    def listen(original, watcher):
        _listening.append(watcher.undo)
        original(watcher)

    with contextlib.closing(Undo()) as undo:
        wrap(BesideWatcher, "listen", listen, undo)
        yield


@pytest.fixture(autouse=True)
def _end_unfinished_runs():
    """A test that drives a monitor by hand may not end its run, which would go on listening."""
    yield
    while _listening:
        _listening.pop().close()
