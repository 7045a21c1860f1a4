"""`# graphlog: ignore[KIND]` turns a finding into info wherever a step is recorded."""

import linecache
import logging
import pickle
import runpy

import pytest
import torch
from torch import nn

from fairseq_graphlog import check_leaks, load, record, trace
from tests.support.callbacks import warnings_of
from tests.support.events import drawn
from tests.support.models import net, rows, step, written

COMMENT = "# graphlog: ignore[no gradient]"
_GROUPS = []


def function(folder, body, start=b"", encoding="utf-8"):
    folder.mkdir(exist_ok=True)
    (file := folder / "model.py").write_bytes(start + f"def f(h):\n    {body}\n".encode(encoding))
    return runpy.run_path(str(file))["f"]


def around(between):
    return net(lambda self, x: self.b(between(self.a(x))), "a", "b")


def levels(graph):
    return [each.level for each in graph.findings]


@pytest.mark.parametrize(
    ("body", "level"),
    [
        (f"return h.detach()  {COMMENT}", "info"),
        ("return h.detach()  #GraphLog : Ignore [ 'No-Gradient' ]", "info"),
        ("return h.detach()  # noqa # graphlog: ignore[scale, no_gradient,] a teacher", "info"),
        (f"return (\n  h\n  .detach()\n  + 1\n)  {COMMENT}", "info"),
        (f"return (  {COMMENT}\n  h.detach()\n)", "info"),
        (f"return h.detach() \\\n  + 1  {COMMENT}", "info"),
        (f"h = h.detach()\r\n    return h  {COMMENT}\r", "warning"),
        (f"return h.detach()  {COMMENT}\r", "info"),
        (f"return h.detach() * len('{COMMENT}')", "warning"),
        (f"return h.detach() * len('''\n{COMMENT}\n''')", "warning"),
        (f"if True:  {COMMENT}\n        return h.detach()", "warning"),
        ("return h.detach()  # graphlog: ignore[zero gradient]", "warning"),
    ],
)
def test_a_comment_covers_its_kinds_in_its_statement(tmp_path, caplog, body, level):
    assert levels(step(around(function(tmp_path, body)), rows())) == [level]
    assert len(warnings_of(caplog)) == (level == "warning")


@pytest.mark.parametrize(
    ("start", "encoding"), [(b"", "utf-8-sig"), (b"# coding: latin-1\n", "latin-1")]
)
def test_a_file_may_have_any_encoding_that_python_takes(tmp_path, start, encoding):
    cut = function(tmp_path, f"return h.detach()  # caf\u00e9 {COMMENT}", start, encoding)
    assert levels(step(around(cut), rows())) == ["info"]


@pytest.mark.parametrize(
    ("body", "words", "level"),
    [
        ("return h.detach()  # graphlog: ignore[no grad]", "no gradient, no update", "warning"),
        ("return h.detach()  # graphlog: ignore[x, no gradient]", "'x'", "info"),
        ("return h.detach()  # graphlog: ignore", COMMENT, "warning"),
        (f"{COMMENT}\n    return h.detach()", "after the code", "warning"),
    ],
)
def test_a_bad_comment_is_one_line_in_the_log(tmp_path, caplog, body, words, level):
    model = around(function(tmp_path, body))
    assert levels(step(model, rows())) == levels(step(model, rows())) == [level]
    (line,) = [each for each in warnings_of(caplog) if each.startswith(f"{tmp_path}/model.py:2: ")]
    assert words in line


def test_two_files_of_one_name_are_told_apart(tmp_path):
    meant = function(tmp_path / "one", f"return h.detach()  {COMMENT}")
    not_meant = function(tmp_path / "other", "return h.detach()")
    model = net(lambda self, x: self.c(meant(self.a(x)) + not_meant(self.b(x))), "a", "b", "c")
    found = [(each.level, each.affected[0]) for each in step(model, rows()).findings]
    assert found == [("info", "a.weight"), ("warning", "b.weight")]


def test_a_file_that_is_edited_is_read_again_and_a_broken_one_does_no_harm(tmp_path):
    assert levels(step(around(function(tmp_path, "return h.detach()")), rows())) == ["warning"]
    model = around(function(tmp_path, f"return h.detach()  {COMMENT}"))
    assert levels(step(model, rows())) == ["info"]
    for content in (f"def f(h): ({COMMENT}\n".encode(), b"\xff\xfe\x00"):
        (tmp_path / "model.py").write_bytes(content)
        assert levels(step(model, rows())) == ["warning"]


def test_a_notebooks_cell(monkeypatch):
    name, cell = "<ipython-input-3-5f2a>", f"def f(h):\n    return h.detach()  {COMMENT}\n"
    monkeypatch.setitem(linecache.cache, name, (len(cell), None, cell.splitlines(True), name))
    exec(compile(cell, name, "exec"), names := {})
    assert levels(step(around(names["f"]), rows())) == ["info"]


def test_every_report_says_that_it_was_accepted(tmp_path, caplog):
    caplog.set_level(logging.INFO, "fairseq_graphlog")
    graph = step(around(function(tmp_path, f"return h.detach()  {COMMENT}")), rows())
    words = "accepted by a comment"
    assert [(x.levelname, x.message[: len(words)]) for x in caplog.records] == [("INFO", words)]
    stored = load(written(graph, tmp_path / "runs"))
    assert stored.findings == graph.findings == pickle.loads(pickle.dumps(graph)).findings
    assert words in stored.summary()
    assert stored.modules["a"].status == "ok"
    assert not drawn(stored).warnings and not drawn(stored).with_status("no gradient")


def test_under_trace_and_check_leaks(tmp_path):
    mixes = function(tmp_path, "return h - h.mean(0)  # graphlog: ignore[batch leak]")
    (leak,) = check_leaks(around(mixes), rows()).findings
    assert (leak.kind, leak.level) == ("batch leak", "info")
    fails = function(tmp_path / "other", "return h.view(5)  # graphlog: ignore[failed]")
    with pytest.raises(RuntimeError), record(model := around(fails)) as recording:
        model(rows())
    assert levels(recording.graph) == ["info"]
    with pytest.raises(RuntimeError):
        trace(model, rows())


def test_at_an_optimizers_step_a_dropped_result_and_one_of_two_weights():
    def forward(self, x):
        x = self.a(x)
        x.relu()  # graphlog: ignore[discarded]
        x = self.b(x)  # graphlog: ignore[not optimized]
        return self.c(x)

    model = net(forward, "a", "b", "c")
    optimizer = torch.optim.SGD(model.a.parameters(), lr=0.001)
    with record(model) as recording:
        for _ in range(2):
            model(rows()).sum().backward()
            optimizer.step()  # graphlog: ignore[stale gradient]
    assert [(x.kind, x.module, x.level) for x in recording.graph.findings] == [
        ("not optimized", "b", "info"),
        ("not optimized", "c", "warning"),
        ("stale gradient", "a", "info"),
        ("discarded", "", "info"),
    ]


def test_spare_weights_are_under_the_table_and_not_in_the_log(caplog):
    caplog.set_level(logging.INFO, "fairseq_graphlog")
    model = around(torch.tanh)
    model.a.fused = nn.Parameter(torch.ones(4))
    graph = step(model, rows())
    assert [(each.kind, each.affected) for each in graph.findings] == [("not run", ("a.fused",))]
    assert "a.fused" in graph.summary()
    assert caplog.messages == []
    model.idle = nn.Linear(4, 4)
    (finding,) = step(model, rows()).findings
    assert set(finding.affected) == {"a.fused", "idle.weight", "idle.bias"}
    (line,) = caplog.messages
    assert "idle" in line and "fused" not in line


@pytest.mark.parametrize(
    ("options", "ignored", "breaks"),
    [({}, [], True), ({"find_unused_parameters": True}, [], False), ({}, ["a.fused"], False)],
)
def test_spare_weights_are_logged_just_where_they_break_ddp(
    caplog, monkeypatch, options, ignored, breaks
):
    caplog.set_level(logging.INFO, "fairseq_graphlog")
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    model = around(torch.tanh)
    model.a.fused, model._ddp_params_and_buffers_to_ignore = nn.Parameter(torch.ones(4)), ignored
    ranks = torch.distributed
    ranks.init_process_group("gloo", store=ranks.HashStore(), rank=0, world_size=1)
    # If the wrapper were the last to hold the group, freeing it could deadlock with gloo's thread.
    _GROUPS.append(ranks.group.WORLD)
    try:
        step(wrapped := nn.parallel.DistributedDataParallel(model, **options), rows())
        assert ["a.fused" in each for each in warnings_of(caplog)] == ([True] if breaks else [])
        if breaks:
            with pytest.raises(RuntimeError, match="Expected to have finished reduction"):
                wrapped(rows())
        else:
            wrapped(rows()).sum().backward()
    finally:
        ranks.destroy_process_group()
