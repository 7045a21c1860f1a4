"""Reads what the real client of Weights & Biases leaves behind in its offline mode."""

import contextlib
import json
import re

import pytest


def environment(folder):
    """Keep all its files in the folder, and have it contact nobody."""
    names = ("DIR", "CACHE_DIR", "CONFIG_DIR", "DATA_DIR", "ARTIFACT_DIR")
    places = {f"WANDB_{name}": str(folder) for name in names}
    return {**places, "WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false"}


@contextlib.contextmanager
def client(folder):
    """Let this process start a run, and finish it afterwards."""
    wandb = pytest.importorskip("wandb")
    with pytest.MonkeyPatch.context() as patch:
        for name, value in environment(folder).items():
            patch.setenv(name, value)
        try:
            yield
        finally:
            wandb.finish()
            wandb.teardown()


def _files(folder, pattern):
    return sorted(path for path in folder.glob(f"wandb/offline-run-*/{pattern}") if path.is_file())


def pages(folder):
    return [path.read_text("utf-8") for path in _files(folder, "files/media/html/**/*.html")]


def tables(folder):
    found = [json.loads(path.read_text()) for path in _files(folder, "files/media/table/**/*.json")]
    return [[dict(zip(table["columns"], row)) for row in table["data"]] for table in found]


def logged_keys(folder):
    """Return the words with a slash in the run's own log, where its keys are spelled out."""
    (log,) = _files(folder, "*.wandb")
    return {each.decode() for each in re.findall(rb"[a-z_]+(?:/[a-z_0-9]+)+", log.read_bytes())}
