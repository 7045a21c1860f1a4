"""Finding graphs among event files, whole or damaged."""

import functools
import json
import logging
import operator
import pickle
import random
import re
import subprocess
import sys
import zlib

import pytest
import torch
from tensorboardX import SummaryWriter
from tensorboardX.proto.event_pb2 import Event
from torch import nn

from fairseq_graphlog import load, trace
from fairseq_graphlog._data.messages import InputError
from fairseq_graphlog._reports.events import records, stored
from fairseq_graphlog._reports.events.reading import read_earlier
from tests.formats import samples
from tests.support.events import drawn, framed, holding, read_events
from tests.support.models import rows, step
from tests.support.runs import CHECKOUT

NAME = "events.out.tfevents.1"


def write(folder, model, **options):
    with SummaryWriter(str(folder), filename_suffix=str(options)) as writer:
        trace(model, rows()).write(writer, **options)
    return folder


def scalars(count):
    event = Event(wall_time=1.0, step=3)
    event.summary.value.add(tag="loss", simple_value=1.0)
    return framed(event) * count


def kind_in(path, **choice):
    return load(path, **choice).modules[""].type


def refusal(path, **choice):
    with pytest.raises(InputError) as caught:
        load(path, **choice)
    (line,) = str(caught.value).splitlines()
    return line


@pytest.fixture(scope="module")
def graphs(tmp_path_factory):
    """The records of two graphs' events: a Tanh at step 0, and a later ReLU at step 1."""
    found = []
    for number, model in enumerate([nn.Tanh(), nn.ReLU()]):
        events = read_events(write(tmp_path_factory.mktemp("run"), model, step=number))
        found += [framed(event) for event in events if event.graph_def]
    return found


@pytest.fixture
def file(tmp_path):
    return tmp_path / NAME


def flipped(data, position):
    return data[:position] + bytes([data[position] ^ 1]) + data[position + 1 :]


def test_load_show_and_export_import_no_torch(tmp_path):
    script = (
        "import sys, fairseq_graphlog; from fairseq_graphlog._cli import main;"
        "run, out = sys.argv[1:]; fairseq_graphlog.load(run).summary();"
        "assert not main(['show', run]) and not main(['export', run, '-o', out]);"
        "assert not {'torch', 'tensorboardX', 'fairseq'} & set(sys.modules)"
    )
    arguments = [write(tmp_path, nn.Tanh()), tmp_path / "a.dot"]
    subprocess.run([sys.executable, "-c", script, *arguments], cwd=CHECKOUT, check=True)


def test_no_flipped_bit_gives_the_older_graph_in_silence(graphs, file):
    old, new = graphs
    for position in [*range(40), *range(40, len(new), 13), len(new) - 1]:
        file.write_bytes(old + scalars(3) + flipped(new, position) + scalars(3))
        assert re.search(f"{NAME} is damaged at byte .* ask for step 0$", refusal(file.parent))


def test_a_graph_that_was_wiped_out_or_torn_is_missed(graphs, file):
    old, new = graphs
    for broken in (bytes(len(new)), new[:12] + new[12:].replace(b"_graphlog", bytes(9)), new[:50]):
        file.write_bytes(old + broken + scalars(2))
        assert f"damaged at byte {len(old):,}," in refusal(file)


def test_a_whole_graph_is_given_with_a_warning_after_damage_or_by_its_step(graphs, file, caplog):
    old, new = graphs
    for data, choice, kind in [
        (flipped(old, 1) + new, {}, "ReLU"),
        (old + flipped(scalars(5), 0) + new, {}, "ReLU"),
        (old + flipped(new, 1), {"step": 0}, "Tanh"),
    ]:
        file.write_bytes(data)
        caplog.clear()
        assert kind_in(file, **choice) == kind
        assert [(each.levelno, "is damaged" in each.message) for each in caplog.records] == [
            (logging.WARNING, True)
        ]


def test_damage_in_a_later_file_counts_too(graphs, file):
    file.write_bytes(graphs[0])
    file.with_suffix(".2").write_bytes(flipped(graphs[1], 1))
    assert "tfevents.2 is damaged" in refusal(file.parent)


def test_an_end_that_a_killed_job_left_is_no_damage(graphs, file, caplog):
    old, new = graphs
    file.with_suffix(".1.md5").write_text("no event file")
    for end in (b"", new[:5], new[:12], new[:-1], bytes(4096)):
        file.write_bytes(old + scalars(2) + end)
        assert kind_in(file.parent) == "Tanh"
    assert caplog.records == []


def test_graphs_are_found_wherever_a_chunk_ends(graphs, file, monkeypatch):
    other = Event()
    other.summary.value.add(tag="_graphlog_ of a user's own " * 20, simple_value=1.0)
    long = framed(Event(file_version="x" * 700))
    file.write_bytes(scalars(600) + graphs[0] + long + framed(other) + graphs[1] + scalars(9))
    for size in range(64, 2000, 41):
        monkeypatch.setattr(records, "_CHUNK", size)
        assert (kind_in(file), kind_in(file, step=0)) == ("ReLU", "Tanh")


def test_scalars_are_skipped_in_bulk(graphs, file, monkeypatch):
    file.write_bytes(graphs[0] + scalars(20_000))
    looked_at, original = [], records._length
    monkeypatch.setattr(records, "_length", lambda start: looked_at.append(1) or original(start))
    assert kind_in(file) == "Tanh"
    assert len(looked_at) < 20


def test_a_record_or_an_event_over_its_limit_gets_one_line(graphs, file, monkeypatch):
    monkeypatch.setattr(stored, "MAX_RECORD_BYTES", 2**20)
    file.write_bytes(holding(zlib.compress(b" " * 2**21)))
    assert refusal(file) == "the graph's record is over the limit of 1 MiB"
    monkeypatch.setattr(records, "MAX_EVENT_BYTES", 100)
    file.write_bytes(graphs[0])
    assert "has a graph over the limit" in refusal(file)


@pytest.mark.parametrize("content", [b"[" * 100_000, b"", b"7", b"{}", b"\xff"], ids=len)
def test_a_record_that_is_none_gets_one_line_and_not_the_older_graph(graphs, file, content):
    for packed in (zlib.compress(content), content[:9]):
        event = Event.FromString(holding(packed)[12:-4])
        event.wall_time = 2.0**40
        file.write_bytes(graphs[0] + framed(event))
        assert "record is damaged" in refusal(file)


def test_linked_runs_are_found_once_each(tmp_path):
    run, logs = write(tmp_path / "run", nn.Tanh()), tmp_path / "logs"
    logs.mkdir()
    for name, target in {"run": run, "latest": run, "loop": logs, "gone": tmp_path / "x"}.items():
        (logs / name).symlink_to(target)
    assert kind_in(logs) == "Tanh"


def test_errors_list_only_a_few_runs_or_steps(graphs, tmp_path):
    for number in range(30):
        (tmp_path / f"run\n{number}").mkdir()
        (tmp_path / f"run\n{number}" / NAME).write_bytes(graphs[0])
    assert refusal(tmp_path).endswith(" and 25 more")
    with SummaryWriter(str(tmp_path)) as writer:
        for number in range(8):
            trace(nn.Tanh(), rows()).write(writer, step=number)
    assert refusal(tmp_path, step=9).endswith("step 3, step 4 and 3 more")


@pytest.mark.parametrize("form", ["zip", "legacy", "pickle"])
def test_a_checkpoint_points_to_draw(tmp_path, form):
    path = tmp_path / "checkpoint_last.pt"
    if form == "pickle":
        path.write_bytes(pickle.dumps({"model": {}}))
    else:
        state = nn.Linear(2, 2).state_dict()
        torch.save(state, path, _use_new_zipfile_serialization=form == "zip")
    for named in (path, tmp_path):
        assert refusal(named).endswith(f"fairseq-graphlog draw {path}")


def test_bad_arguments_get_one_line(graphs, file):
    file.write_bytes(graphs[0])
    assert refusal(file, step="0") == "step must be None or an integer, not '0'"
    assert refusal(file, tag=0) == "tag must be None or a string, not 0"
    assert refusal("a\0b").startswith("no such folder")
    file.write_text("plain text")
    assert refusal(file).startswith("no graph written by")


def test_the_last_step_is_that_of_the_runs_own_graphs(tmp_path):
    assert read_earlier(tmp_path / "missing").step == read_earlier(tmp_path).step == -1
    write(tmp_path, nn.Tanh(), step=7)
    write(tmp_path, nn.Tanh(), step=3)
    write(tmp_path, nn.Tanh(), step=8, tag="other")
    write(tmp_path / "valid", nn.Tanh(), step=9)
    (tmp_path / NAME).write_bytes(b"\x01" * 99)
    assert read_earlier(tmp_path).step == 7


def test_random_damage_to_a_file_gives_a_true_graph_or_one_line(graphs, file, caplog):
    chance = random.Random(0)
    whole = scalars(5) + graphs[0] + scalars(5) + graphs[1] + scalars(40)
    outcomes = set()
    for _ in range(200):
        start, size = chance.randrange(len(whole) - 600), chance.choice([1, 3, 20, 500])
        patch = chance.choice([b"", bytes(size), bytes(chance.choices(range(256), k=size))])
        file.write_bytes(whole[:start] + patch + whole[start + chance.choice([0, size]) :])
        try:
            outcomes.add(kind_in(file))
        except InputError as error:
            outcomes.add(len(str(error).splitlines()))
    assert outcomes == {"ReLU", 1}


def test_random_bytes_under_a_good_checksum_give_a_graph_or_one_line(graphs, file):
    chance, refused = random.Random(0), 0
    for _ in range(300):
        data = bytearray(graphs[0][12:-4])
        for _ in range(3):
            data[chance.randrange(len(data))] = chance.randrange(256)
        file.write_bytes(records.record(bytes(data)))
        try:
            assert kind_in(file) == "Tanh"
        except InputError:
            refused += 1
    assert 0 < refused < 300


@pytest.mark.parametrize(
    ("path", "value"),
    [
        (("nodes", "inputs", -1), [[10**6, 0]]),
        (("nodes", "inputs", -1), [[-1, 0]]),
        (("nodes", "inputs", -1), [["a", 0]]),
        (("nodes", "shapes", -1), [["<b>"]]),
        (("nodes", "status", -1), "odd"),
        (("nodes", "op"), []),
        (("boxes",), {}),
        (("extras", "findings"), []),
        (("extras", "modules", "inputs", 0), {"x": 10**6}),
        (("extras", "modules", "outputs", 0), {"0": [-1, 0]}),
    ],
    ids=str,
)
def test_a_record_that_does_not_hold_together_gets_one_line(file, path, value):
    record = drawn(step(samples.two_cuts(), rows())).stored
    functools.reduce(operator.getitem, path[:-1], record)[path[-1]] = value
    file.write_bytes(holding(zlib.compress(json.dumps(record).encode())))
    assert "record is damaged" in refusal(file)
