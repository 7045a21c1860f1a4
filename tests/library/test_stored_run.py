"""A run is written in parts, and read back as one report."""

import contextlib
import dataclasses
import functools
import json
import math
import pickle
import shutil
import tracemalloc
from collections import OrderedDict
from pathlib import Path

import pytest
import torch
from tensorboardX import SummaryWriter, record_writer
from torch import nn

from fairseq_graphlog import load, record
from fairseq_graphlog._data.findings import Finding
from fairseq_graphlog._data.graph import Status
from fairseq_graphlog._data.messages import InputError
from fairseq_graphlog._data.run import CURVES
from fairseq_graphlog._training.destinations import TensorBoardRun, WandbRun
from tests.formats import samples
from tests.support import docs, offline
from tests.support.events import default_graph, drawn, read_events, summaries
from tests.support.models import rows, step
from tests.support.stored_runs import Job, healthy, spike

OLD_RUN = Path(samples.__file__).parent / "v1_run"


def spiked(folder, **how):
    job = Job(folder, **how).graph(0).sample(0).graph(9, "update_9").sample(40, 8.0)
    return job.find(spike(40)).graph(41, "spike_40", [spike(40)]).graph(99, "update_99").sample(99)


def found(graph):
    return [(each.kind, each.level, each.update) for each in graph.findings]


def shown(folder):
    """Return the note and the warnings' updates in TensorBoard's default graph."""
    graph = default_graph(folder)
    return graph.note, [each.attr["found_at"].s.decode() for each in graph.warnings.values()]


def about(folder):
    return summaries(folder, "text")["about_the_run"].decode()


def test_the_curves_are_tensorboards_own_scalars_in_one_file(tmp_path):
    accumulator = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    spiked(tmp_path).end(99)
    events = accumulator.EventAccumulator(str(tmp_path)).Reload()
    assert set(events.Tags()["scalars"]) == {f"layer_{x}/{n}" for x in CURVES for n in "02"}
    points = [(each.step, each.value) for each in events.Scalars("layer_update_ratio/2")]
    assert points == load(tmp_path).curves["update_ratio"]["2"] == [(1, 0.5), (41, 8), (100, 0.5)]
    assert len(list(tmp_path.glob("*tfevents*.graph*"))) == len(list(tmp_path.iterdir())) == 1


def test_odd_names_and_numbers_come_back(tmp_path):
    names, job = ("a/b", "层 <b>", "_graphlog_run"), Job(tmp_path).graph(0)
    for update, value in enumerate([0.0, math.inf, 1e300, math.nan]):
        job.sample(update, value, names)
    graph = load(tmp_path)
    curves = graph.curves["weight_rms"]
    assert {x: str(each) for x, each in curves.items()} == dict.fromkeys(
        names, "[(1, 0.0), (2, inf), (3, inf), (4, nan)]"
    )
    graph.save(tmp_path / "run.json")
    document = json.loads((tmp_path / "run.json").read_text())
    assert document["curves"]["weight_rms"]["a/b"] == [[1, 0], [2, None], [3, None], [4, None]]
    page = docs.page("docs/reference/data.md")
    assert [key for key in document["run"] if f"`{key}`" not in page] == []


def test_a_million_updates_take_little_room_on_disk_and_none_in_memory(tmp_path):
    layers = [f"model.language_model.layers.{n}.self_attn" for n in range(80)]
    job, updates = Job(tmp_path).graph(0), sorted({int(1.0125**n) + n for n in range(215, 1115)})
    for update in updates[:600]:
        job.sample(update, layers=layers)
    tracemalloc.start()
    for update in updates[600:]:
        job.sample(update, layers=layers)
    held = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert (len(updates), updates[-1] // 10**6) == (900, 1)
    assert held < 400_000  # bounded caches; these points would take 6 MB
    assert sum(file.stat().st_size for file in tmp_path.iterdir()) < 20e6
    assert len(load(tmp_path).curves["gradient_rms"][layers[-1]]) == 900
    tags = [value.tag for event in read_events(tmp_path) for value in event.summary.value]
    assert tags.count("about_the_run") < 20


def test_the_last_graph_has_the_warnings_of_the_run_and_a_chosen_one_its_own(tmp_path):
    spiked(tmp_path).end(99)
    graph, tagged = load(tmp_path), load(tmp_path, tag="update_99")
    assert found(graph) == found(load(tmp_path, step=41)) == [("spike", "warning", 40)]
    assert "The graph is of update 99 (step 100)." in graph.summary()
    assert "Finding (spike) at update 40 (step 41): the loss" in graph.summary()
    assert graph.summary().endswith("The run ended after update 99 (step 100).")
    assert found(tagged) == found(load(tmp_path, step=0)) == []
    assert "The run also found: spike in 2 at update 40 (step 41)." in tagged.summary()
    assert tagged.curves == graph.curves == pickle.loads(pickle.dumps(graph)).curves
    with SummaryWriter(str(tmp_path / "copy")) as writer:
        graph.write(writer)
    assert load(tmp_path / "copy").findings == graph.findings
    assert load(tmp_path / "copy").curves == {name: {} for name in CURVES}


def test_a_killed_job_has_its_report(tmp_path):
    spiked(tmp_path)
    (file,) = tmp_path.iterdir()
    file.write_bytes(file.read_bytes()[:-30])
    graph = load(tmp_path)
    assert found(graph) == [("spike", "warning", 40)]
    assert graph.curves["weight_rms"]["0"] == [(1, 0.5), (41, 8)]
    assert "has not ended, or it was killed" in graph.summary().splitlines()[-1]


def test_a_damaged_sample_costs_no_graph(tmp_path, caplog):
    spiked(tmp_path)
    (file,) = tmp_path.iterdir()
    file.write_bytes(file.read_bytes()[:-9] + bytes(9))
    assert found(load(tmp_path)) == [("spike", "warning", 40)]
    assert "is damaged" in caplog.text


def test_a_script_may_clear_its_folder(tmp_path):
    job = Job(tmp_path / "run").graph(0)
    shutil.rmtree(tmp_path / "run")
    job.graph(9, "update_9").sample(9)
    assert read_events(tmp_path)[0].file_version
    assert load(tmp_path).curves["weight_rms"]["0"] == [(10, 0.5)]


def test_a_writer_that_its_trainer_has_closed_stays_closed(tmp_path):
    with SummaryWriter(str(tmp_path)) as writer:
        lend = functools.partial(contextlib.nullcontext, writer)
        job = Job(None, destination=TensorBoardRun(str(tmp_path), "", lend)).graph(0).sample(0)
    job.end(0)
    assert writer.file_writer is None
    assert load(tmp_path).summary().endswith("The run ended after update 0 (step 1).")


def test_a_remote_folder_gets_one_writer_and_no_upload_for_a_sample(tmp_path, monkeypatch):
    flushes = []

    class Store:
        def directory_check(self, path):
            pass

        def open(self, path):
            file = open(tmp_path / path.rpartition("/")[2], "wb", buffering=0)  # noqa: SIM115
            file.flush = lambda: flushes.append(path)
            return file

    monkeypatch.setitem(record_writer.REGISTERED_FACTORIES, "store", Store())
    job = Job(None, destination=TensorBoardRun("store://run", "store://run")).graph(0)
    flushes.clear()
    job.sample(0).sample(1)
    assert flushes == []
    job.end(1)
    assert len(list(tmp_path.iterdir())) == 1
    assert load(tmp_path).curves["weight_rms"]["0"] == [(1, 0.5), (2, 0.5)]


def test_a_rerun_replaces_the_run_and_a_resumed_job_what_lies_after_its_start(tmp_path):
    spiked(tmp_path).find(spike(70)).end(99)
    Job(tmp_path, 50, "resumed").graph(50).sample(50, 2.0).end(60)
    graph = load(tmp_path)
    assert found(graph) == [("spike", "warning", 40)]
    assert graph.curves["weight_rms"]["0"] == [(1, 0.5), (41, 8), (51, 2)]
    for text in (graph.summary(), about(tmp_path)):
        assert "Watched updates 0 to 60. The layers' curves have points from 3 of them." in text
    assert shown(tmp_path) == ("update_50_drawn", ["update 40 (step 41)"])

    Job(tmp_path, 0, "fixed").graph(0).sample(0, 1.0).end(5)
    assert (found(load(tmp_path)), shown(tmp_path)) == ([], (None, []))
    assert load(tmp_path).curves["weight_rms"]["0"] == [(1, 1)]
    assert "No warnings in what was watched of updates 0 to 5." in about(tmp_path)
    old = load(tmp_path, tag="spike_40")
    assert old.curves["weight_rms"]["0"][1] == (41, 8)
    assert "A later job in this folder" in old.summary()


def test_a_rerun_without_a_graph_shows_no_old_warning(tmp_path):
    Job(tmp_path).graph(0, graph=step(samples.two_cuts(), rows())._data)
    Job(tmp_path, 0, "fixed").sample(0).end(5)
    graph = load(tmp_path)
    assert (graph.findings, {x.status for x in graph.modules.values()}) == ((), {"ok"})
    assert "The graph is the earlier job's" in graph.summary()


def test_a_gap_between_two_jobs_is_not_called_watched(tmp_path):
    Job(tmp_path).graph(0).end(9)
    Job(tmp_path, 500, "resumed").graph(500).end(509)
    assert "Nothing is stored of updates 10 to 499." in load(tmp_path).summary()


@pytest.mark.parametrize("shares_destination", [False, True])
def test_several_trainings_of_one_process_keep_all_their_warnings(tmp_path, shares_destination):
    first = spiked(tmp_path).end(99)
    destination = first.destination if shares_destination else None
    Job(tmp_path, training=1, destination=destination).graph(0).find(spike(30)).end(50)
    assert [each.update for each in load(tmp_path).findings] == [40, 30]
    assert len(shown(tmp_path)[1]) == 2
    assert "The process trained more than once." in about(tmp_path)


def test_a_run_without_a_graph_tells_its_warnings(tmp_path):
    Job(tmp_path).sample(0).find(spike(40))
    with pytest.raises(InputError, match=r"no graph written.*spike in 2 at update 40.*loss jumped"):
        load(tmp_path)


def test_a_run_of_release_0_3_is_put_together_from_its_graphs(tmp_path):
    graph = load(OLD_RUN)
    assert found(graph) == found(load(OLD_RUN, tag="spike_40")) == [("spike", "warning", 40)]
    assert "The graph is of update 99." in graph.summary()
    assert "killed" not in graph.summary()
    assert "The run also found: spike in head at update 40." in load(OLD_RUN, step=9).summary()
    assert graph.curves == {name: {} for name in CURVES}

    with SummaryWriter(str(tmp_path), filename_suffix="old") as writer:  # now, by the clock
        for event in read_events(OLD_RUN):
            writer._get_file_writer().add_event(event, event.step)
    Job(tmp_path, 100).graph(100)
    assert found(load(tmp_path)) == found(graph)
    assert shown(tmp_path) == ("update_100_drawn", ["update 40"])


def test_a_rerun_of_release_0_3_replaces_its_run(tmp_path):
    events = [*read_events(OLD_RUN), *(x for x in read_events(OLD_RUN) if x.step < 40)]
    with SummaryWriter(str(tmp_path)) as writer:
        for time, event in enumerate(events, 1):
            writer._get_file_writer().add_event(event, event.step, time)
    assert found(load(tmp_path)) == []


@pytest.mark.parametrize("prefix", ["", "accepted by --ignore: "])
def test_info_that_the_run_confirmed_becomes_that_warning_with_its_statuses(tmp_path, prefix):
    body = nn.Sequential(nn.Linear(4, 4), nn.Tanh())
    model = samples.Net(lambda self, x: self.body(x) * 0 + self.other(x), "other", body=body)
    judged = step(model, rows())._data
    (warning,) = judged.findings
    doubted = dataclasses.replace(
        judged,
        findings=(dataclasses.replace(warning, level="info", message=f"{prefix}perhaps"),),
        nodes=[dataclasses.replace(each, status=Status.OK) for each in judged.nodes],
        modules={x: dataclasses.replace(m, status=Status.OK) for x, m in judged.modules.items()},
    )
    Job(tmp_path).graph(0, graph=doubted).find(dataclasses.replace(warning, update=0))
    graph, expected = load(tmp_path, step=0)._data, doubted if prefix else judged
    assert [each.level for each in graph.findings] == [expected.findings[0].level]
    assert [(x.status, x.causes) for x in graph.nodes] == [
        (x.status, x.causes) for x in expected.nodes
    ]
    assert [x.status for x in graph.modules.values()] == [
        x.status for x in expected.modules.values()
    ]
    assert len(default_graph(tmp_path).warnings) == 1


def test_an_update_alone_is_no_change(tmp_path):
    faulty = step(samples.two_cuts(), rows())._data
    Job(tmp_path / "a").graph(0, graph=faulty).find(spike(40, ""))
    Job(tmp_path / "b", 7).graph(7, graph=faulty).find(spike(50, ""))
    assert load(tmp_path / "a").diff(load(tmp_path / "b")) == ()


def test_the_default_graph_is_drawn_again_only_for_a_warning(tmp_path):
    def count():
        return sum(bool(event.graph_def) for event in read_events(tmp_path))

    job = Job(tmp_path).graph(0).graph(9, "update_9").sample(9)
    assert count() == 1
    job.find(spike(40))
    assert shown(tmp_path) == ("update_9_drawn", ["update 40 (step 41)"])
    job.graph(41, "spike_40", [spike(40)]).graph(99, "update_99").end(99)
    assert (count(), shown(tmp_path)[0]) == (3, "update_41_drawn")


def test_named_graphs_keep_their_steps_and_the_runs_warnings(tmp_path):
    job = Job(tmp_path).graph(5, "update_5", is_run_graph=True).find(spike(4)).find(spike(5))
    for update in (6, 7, 50):
        job.graph(update, f"update_{update}", is_run_graph=True)
        assert shown(tmp_path)[0] == f"update_{update}_drawn"
        assert len(shown(tmp_path)[1]) == 2
        graph = load(tmp_path, step=update)
        assert (graph._data.update, graph.findings) == (update, ())


def test_a_warning_marks_its_layers_in_the_drawing_and_the_tables(tmp_path):
    inner = nn.Sequential(nn.Linear(4, 4), nn.Tanh())
    model = nn.Sequential(OrderedDict(a=nn.Linear(4, 4), b=inner, c=nn.Linear(4, 4)))
    with record(model) as recording:
        model(torch.ones(3, 4)).sum().backward()
    stale = Finding("stale gradient", "", "", "", "stale", affected=("a.bias",), update=3)
    Job(tmp_path).graph(0, graph=recording.graph._data).find(stale).find(spike(40, "b"))
    graph, picture = load(tmp_path), default_graph(tmp_path)
    marked = {name for name in picture.nodes if picture.text(name, "_XlaCluster") == "affected"}
    assert marked == {"a/bias", "a/linear", "b/0/linear", "b/1/tanh"}
    lines = [line for line in graph.summary().splitlines() if "  warning: " in line]
    assert {x.split()[0]: x.rpartition(": ")[2] for x in lines} == {
        "a": "stale gradient",
        "b": "spike",
    }
    assert drawn(graph).note == "update_0_drawn"
    Job(tmp_path, 41, "b").find(spike(41, "b.0")).graph(42, "x", [spike(41, "b.0")], graph._data)
    assert "warning: spike, spike inside" in load(tmp_path).summary(depth=1)
    text = summaries(tmp_path, "text")["graph/x"].decode()
    (row,) = (line for line in text.splitlines() if line.split()[:2] == ["b.0", "Linear"])
    assert row.endswith("warning: spike")


def test_the_text_of_a_run_stays_text(tmp_path):
    Job(tmp_path).graph(0).find(Finding("spike", "<b>", "", "", "![x](y) <i>", update=3))
    assert not {"<", "[", "!"} & set(about(tmp_path))


@pytest.mark.parametrize("gives_steps", [True, False], ids=["as fairseq", "as Lightning"])
def test_wandb_gets_the_run_and_the_trainers_rows_stay_as_they_were(tmp_path, gives_steps):
    with offline.client(tmp_path):
        run = pytest.importorskip("wandb").init()
        run.define_metric("*", step_metric="global_step", step_sync=True)
        job = Job(None, destination=WandbRun(lambda: run)).graph(0, graph=healthy())
        for update in range(6):
            job.sample(update, float(update))
            if update % 2:
                row = {"loss": update, "global_step": update + 1}
                run.log(row, step=update + 1 if gives_steps else None)
        job.find(spike(5)).end(5)
    history = offline.history(tmp_path)
    trainers = [(x["_step"], x["global_step"], x["loss"]) for x in history if "loss" in x]
    assert trainers == [(2 * n + 2 if gives_steps else n, 2 * n + 2, 2 * n + 1) for n in range(3)]
    ours = [(x["layer_step"], x["layer_weight_rms/2"]) for x in history if "layer_step" in x]
    assert ours == [(2, 1), (4, 3), (6, 5)]
    (curves,), (*_, findings) = (
        offline.tables(tmp_path, "run/curves"),
        offline.tables(tmp_path, "run/findings"),
    )
    assert [(x["layer_step"], x["layer_weight_rms/2"]) for x in curves] == [
        (n + 1, n) for n in range(6)
    ]
    assert [(row["kind"], row["update"]) for row in findings] == [("spike", 5)]
    assert all("the loss jumped at update 5" in page for page in offline.pages(tmp_path, "run"))


@pytest.mark.parametrize("folder", ["v1_parts", "v1_release_0_4"])
def test_a_run_that_was_stored_in_parts_opens_whole(folder):
    graph = load(OLD_RUN.with_name(folder))
    assert found(graph) == [("spike", "warning", 40)]
    assert [len(points) for each in graph.curves.values() for points in each.values()] == [25] * 6
    assert dict(graph.curves["gradient_rms"]["head"])[40] == pytest.approx(5.31348)
    assert graph.summary().endswith("The run ended after update 99.")
