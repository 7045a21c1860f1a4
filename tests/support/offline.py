"""Reads what the real client of Weights & Biases leaves behind in its offline mode."""

import contextlib
import json
import re
import struct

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


def pages(folder, key="graph"):
    return [x.read_text("utf-8") for x in _files(folder, f"files/media/html/{key}/**/*.html")]


def tables(folder, key="graph/**/"):
    found = [json.loads(x.read_text()) for x in _files(folder, f"files/media/table/{key}*.json")]
    return [[dict(zip(table["columns"], row)) for row in table["data"]] for table in found]


def history(folder):
    """Return the rows of the run's history, from the blocks of its own log."""
    from wandb.proto.wandb_internal_pb2 import Record

    (log,) = _files(folder, "*.wandb")
    data, position, whole, rows = log.read_bytes(), 7, b"", []
    while position + 7 <= len(data):
        length, kind = struct.unpack_from("<HB", data, position + 4)
        whole += data[position + 7 : position + 7 + length]
        position += 7 + length
        if (left := -position % 2**15) < 7:
            position += left
        if kind in (1, 4):  # a whole record, or its last piece
            items, whole = Record.FromString(whole).history.item, b""
            rows.append({x.key or ".".join(x.nested_key): json.loads(x.value_json) for x in items})
    return list(filter(None, rows))


def logged_keys(folder):
    """Return the words with a slash in the run's own log, where its keys are spelled out."""
    (log,) = _files(folder, "*.wandb")
    return {each.decode() for each in re.findall(rb"[a-z_]+(?:/[a-z_0-9]+)+", log.read_bytes())}
