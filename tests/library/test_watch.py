"""`watch` follows a block as `run` follows a command, and leaves the process as it was."""

import contextlib
import gc
import html
import logging
import os
import re
import signal
import sys
import types
import warnings
import weakref
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.modules import module as torch_module
from torch.nn.utils import clip_grad_norm_

from fairseq_graphlog import load, watch
from fairseq_graphlog._capture.compat import private
from fairseq_graphlog._capture.compat.optimizers import GRAD_SCALER
from fairseq_graphlog._capture.compat.training import LOADER_ITERATOR
from fairseq_graphlog._log import logger
from tests.support import docs, scripts

hears_steps = pytest.mark.skipif(
    not hasattr(torch.optim.Optimizer, "_optimizer_step_code"), reason="torch tells of no step"
)


@pytest.fixture(autouse=True)
def _in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def log(capsys):
    """Return a function that gives the updates that were recorded since, the warnings, and all."""

    def read():
        result = scripts.Result(None, 0, *capsys.readouterr())
        return result.recorded, result.warnings, result.err

    return read


def experiment(kind=torch.optim.Adam, rate=0.01):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Dropout(0.1), nn.Linear(16, 4))
    return model, kind(model.parameters(), rate)


def loss_of(model):
    return F.cross_entropy(model(torch.randn(8, 8)), torch.randint(4, (8,)))


def train(model, optimizer, steps=12, parts=1, clears=True):
    for _ in range(steps):
        if clears:
            optimizer.zero_grad()
        for _ in range(parts):
            loss_of(model).backward()
        clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()


def bits(model):
    return [each.tolist() for each in model.parameters()], torch.get_rng_state().tolist()


def kinds(graph):
    return [each.kind for each in graph.findings if each.level == "warning"]


def ending(graph):
    return graph._data.run.ending


def process_state():
    owners = [torch.Tensor, torch.autograd, nn.Module, nn.utils, nn.utils.clip_grad, gc]
    owners += [torch.optim.Optimizer, LOADER_ITERATOR, GRAD_SCALER, *GRAD_SCALER.__subclasses__()]
    owners += [torch.cuda, torch.overrides, sys.modules[__name__]]
    return {
        "functions": [{k: v for k, v in vars(x).items() if callable(v)} for x in owners],
        "hooks": [*torch_module._global_forward_pre_hooks, *torch_module._global_forward_hooks],
        "modes": list(private.active_modes()),
        "logger": (logger.handlers[:], logger.level, logger.propagate, logger.disabled),
        "python": (sys.excepthook, sys.meta_path[:], sys.getrecursionlimit(), warnings.filters[:]),
    }


def test_the_example_in_the_docs(log):
    (code,) = docs.blocks(docs.section("docs/guides/training.md", "In a notebook"))
    exec(compile(code, "example.py", "exec"), names := {})
    assert log()[:2] == ([0, 9], [])
    assert names["run"].graph.modules[""].type == load("runs/new").modules[""].type == "Sequential"


@pytest.mark.parametrize("is_inside", [False, True])
def test_a_loop_is_followed_with_the_same_bits(is_inside, log):
    train(*(plain := experiment()), parts=2)
    expected = bits(plain[0])
    earlier = experiment()
    with watch("runs") as run:
        train(*(ours := experiment() if is_inside else earlier), parts=2)
    assert bits(ours[0]) == expected
    recorded, warned, text = log()
    assert (recorded, warned, kinds(run.graph)) == ([0, 9], [], [])
    assert "see the report with: fairseq-graphlog show" in text
    assert "IPython" not in sys.modules


@hears_steps
def test_a_finding_is_logged_once_and_the_next_run_has_its_own_report(log, caplog):
    model, optimizer = experiment()
    block = watch("runs")
    with block:
        train(model, optimizer, clears=False)
        assert len(log()[1]) == 1
    assert (log()[1], kinds(block.graph), caplog.text) == ([], ["stale gradient"], "")
    with block:
        train(model, optimizer)
    assert (log()[:2], kinds(block.graph), kinds(load("runs"))) == (([0, 9], []), [], [])


@hears_steps
def test_at_and_ignore_and_a_path_in_the_home_folder(log, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    model, optimizer = experiment()
    model[1].register_forward_hook(lambda module, args, output: output.detach())
    with watch(Path("~/runs"), at="4", ignore="no-gradient"):
        train(model, optimizer, steps=5, parts=3)
    assert log()[:2] == ([4], [])
    found = load(tmp_path / "home/runs").findings
    assert [(each.kind, each.level) for each in found] == [("no gradient", "info")]


@pytest.mark.parametrize(
    ("arguments", "error", "text"),
    [
        ([None], TypeError, "logdir must be a folder, not NoneType"),
        ([""], ValueError, "logdir must be a folder"),
        ([__file__], ValueError, "logdir must be a folder"),
        (["runs", -1], ValueError, "at takes update numbers"),
        (["runs", None, "no such kind"], ValueError, "no such kind"),
    ],
)
def test_bad_arguments_are_refused_at_once(arguments, error, text):
    with pytest.raises(error, match=text):
        watch(*arguments)


@pytest.mark.parametrize("kind", [torch.optim.SGD, torch.optim.Adam])
def test_optimizers_of_earlier_experiments_change_nothing(kind, log):
    other, unused, teacher, (model, replaced) = (experiment(kind) for _ in range(4))
    train(*other, steps=1), train(*teacher, steps=1), loss_of(unused[0]).backward()
    model[0].requires_grad_(False), teacher[0].eval()
    optimizer = kind(model[3].parameters(), 0.01)
    with watch("runs") as run:
        for batch in torch.randn(20, 8, 8):
            optimizer.zero_grad()
            F.mse_loss(model(batch), teacher[0](batch).detach()).backward()
            optimizer.step()
    assert (log()[:2], kinds(run.graph)) == (([0, 9], []), [])
    assert not replaced.state


@hears_steps
@pytest.mark.parametrize("is_forgotten", [False, True])
def test_an_update_waits_for_each_earlier_optimizer_that_takes_part(is_forgotten, log):
    (critic, for_critic), actor = experiment(), nn.Linear(8, 8)
    for_actor = torch.optim.Adam(actor.parameters())
    with watch("runs", at=0) as run:
        for batch in torch.randn(20, 8, 8):
            made = actor(batch)
            for_critic.zero_grad()
            critic(made.detach()).square().mean().backward()
            for_critic.step()
            for_actor.zero_grad()
            critic(made).mean().backward()
            if not is_forgotten:
                for_actor.step()
    assert ["its optimizer, the Adam, never stepped" in x for x in log()[1]] == [
        True
    ] * is_forgotten
    assert run.graph.modules["critic"].update_ratio > 0
    assert is_forgotten or run.graph.modules["actor"].update_ratio > 0


@hears_steps
def test_an_optimizer_of_a_model_that_was_built_again_is_found_out(log):
    (_, optimizer), (model, _) = experiment(), experiment()
    del _
    with watch("runs") as run:
        train(model, optimizer)
    assert kinds(run.graph) == ["not optimized"]


@pytest.mark.skipif(not hasattr(getattr(torch, "amp", 0), "GradScaler"), reason="no CPU scaler")
def test_the_scale_of_an_earlier_scaler_is_divided_out():
    graphs = []
    for scaler in (GRAD_SCALER("cpu"), GRAD_SCALER("cpu", enabled=False)):
        model, optimizer = experiment()
        with watch("runs") as run:
            for _ in range(4):
                optimizer.zero_grad()
                scaler.scale(loss_of(model)).backward()
                scaler.step(optimizer)
                scaler.update()
        graphs.append(run.graph)
    scaled, plain = (dict(each.curves["gradient_rms"]["0"]) for each in graphs)
    assert scaled == pytest.approx(plain) != {}
    assert graphs[0]._data.run.loss == graphs[1]._data.run.loss != []


def test_weights_that_are_updated_by_hand_beside_a_stale_optimizer(log):
    stale, model = experiment(), nn.Linear(8, 4)
    with watch("runs"):
        for _ in range(12):
            model.zero_grad()
            loss_of(model).backward()
            with torch.no_grad():
                for each in model.parameters():
                    each -= 0.1 * each.grad
    assert (log()[:2], stale[1].state) == (([0, 9], []), {})


@hears_steps
def test_clipping_that_was_imported_by_name_is_seen(log):
    model, optimizer = experiment()
    with watch("runs"):
        for _ in range(3):
            optimizer.zero_grad()
            clip_grad_norm_(model.parameters(), 1.0)
            loss_of(model).backward()
            optimizer.step()
    assert ["does not clip the gradient that is applied" in x for x in log()[1]] == [True]


@pytest.mark.parametrize("error", [None, KeyError("mine"), KeyboardInterrupt(), SystemExit(0)])
@pytest.mark.parametrize("steps", [3, 9])
def test_the_process_is_as_before_and_the_error_goes_on(error, steps):
    with watch("first"):  # for what torch and we import on first use
        train(*experiment(), steps=1)
    before, (model, optimizer), raised = process_state(), experiment(), None
    try:
        with watch("runs") as run:
            train(model, optimizer, steps)
            held = [torch.Tensor.backward, nn.utils.clip_grad_norm_]
            loss_of(model).backward()
            if error is not None:
                raise error
    except BaseException as caught:  # noqa: BLE001
        raised = caught.with_traceback(None)
    assert (raised, raised and raised.__context__) == (error, None)
    assert process_state() == before
    endings = {KeyError: "raised KeyError", KeyboardInterrupt: "was interrupted"}
    assert ending(run.graph) == endings.get(type(error), "ended")
    files = {x: os.path.getsize(f"runs/{x}") for x in os.listdir("runs")}
    held[0](loss_of(model))
    assert held[1](model.parameters(), 1.0) > 0
    assert files == {x: os.path.getsize(f"runs/{x}") for x in os.listdir("runs")}
    alive = [weakref.ref(x) for x in (model, optimizer, model[0].weight)]
    del model, optimizer
    gc.collect()
    assert [each() for each in alive] == [None] * 3


def test_an_interrupt_while_the_run_is_ended_leaves_nothing(monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    model, optimizer = experiment()
    with watch("first"):
        train(model, optimizer, steps=1)
    before = process_state()
    monkeypatch.setattr("fairseq_graphlog._launch.earlier.BlockAdapter.finish", interrupt)
    with pytest.raises(KeyboardInterrupt), watch("runs"):
        loss_of(model).backward()
    assert process_state() == before


def test_a_patch_that_others_have_put_on_ours_stays(monkeypatch):
    monkeypatch.setattr(nn.Module, "__init__", nn.Module.__init__)
    built = []
    with watch("runs"):
        ours = nn.Module.__init__
        nn.Module.__init__ = lambda self: (ours(self), built.append(type(self)))[0]
    assert (nn.Linear(2, 2).in_features, built) == (2, [nn.Linear])


def test_the_users_own_handler_and_level_are_kept(monkeypatch, log):
    monkeypatch.setattr(logger, "handlers", [logging.StreamHandler(sys.stderr)])
    monkeypatch.setattr(logger, "level", logging.WARNING)
    with watch("runs"):
        pass
    assert log()[2] == "the block was not seen to train: this process made no call of a model\n"


def test_a_block_without_a_graph_says_so_and_has_no_earlier_one(log):
    model, optimizer = experiment()
    with watch("runs"):
        train(model, optimizer, steps=1)
    log()
    for at, steps, text in [(None, 0, "was not seen to train"), (50, 2, "training ended before")]:
        with watch("runs", at) as run:
            train(model, optimizer, steps)
        _, (warning,), whole = log()
        assert (text in warning, "see the report" in whole) == (True, False)
        with pytest.raises(RuntimeError, match="has no graph"):
            _ = run.graph


def test_a_block_that_only_calls_a_model_gets_that_call_drawn(log):
    model, _ = experiment()
    with watch("runs") as run, torch.no_grad():
        loss_of(model)
    assert log()[1] == ["the block never trained, so its first model call is drawn"]
    assert run.graph.modules["0"].flops


def test_ipython_gets_the_page_and_a_text_even_after_an_interrupt(monkeypatch, log):
    shown = []
    for name, content in {
        "IPython": {"get_ipython": object},
        "IPython.display": {"display": lambda bundle, raw: shown.append((bundle, raw))},
    }.items():
        monkeypatch.setitem(sys.modules, name, types.SimpleNamespace(**content))
    with contextlib.suppress(KeyboardInterrupt), watch("runs"):
        train(*experiment(), steps=2)
        raise KeyboardInterrupt
    with watch("runs"):
        pass
    ((bundle, is_raw),) = shown
    load("runs").save("page.html")
    page = re.fullmatch('<iframe [^<>]*srcdoc="([^"]*)"[^<>]*></iframe>', bundle["text/html"])[1]
    assert (html.unescape(page), is_raw) == (Path("page.html").read_text("utf-8"), True)
    assert bundle["text/plain"].startswith(load("runs").summary(depth=1))
    assert "see the report" not in log()[2]


def test_a_nested_block_leaves_it_to_the_outer(log):
    with watch("outer"), watch("inner"):
        train(*experiment())
    assert log()[:2] == (
        [0, 9],
        ["`watch` follows this process already, so this `watch` adds nothing"],
    )
    assert os.listdir() == ["outer"]


def test_under_run_and_check_it_leaves_it_to_them(tmp_path):
    body = """
        import fairseq_graphlog
        model = mlp(); optimizer = torch.optim.SGD(model.parameters(), 0.1)
        with fairseq_graphlog.watch("own"):
            for x, y in loader: step(F.cross_entropy(model(x), y), optimizer)
    """
    run = scripts.checked(tmp_path, body)
    assert (run.status, "`check` follows this process already" in run.err) == (0, True)
    run = scripts.forked(tmp_path, "run", "train.py")
    assert (run.recorded, "`run` follows this process already" in run.err) == ([0, 9], True)
    assert not (tmp_path / "own").exists()


def test_a_fork_that_trains_gives_the_report(tmp_path):
    body = """
        import fairseq_graphlog, multiprocessing
        model = mlp(); optimizer = torch.optim.SGD(model.parameters(), 0.1)
        def train():
            for x, y in loader: step(F.cross_entropy(model(x), y), optimizer)
        with fairseq_graphlog.watch("own") as run:
            fork = multiprocessing.get_context("fork").Process(target=train)
            fork.start(); fork.join()
        print(run.graph)
    """
    scripts.write(tmp_path, body)
    run = scripts.forked(tmp_path)
    assert (run.warnings, run.out.startswith("<Graph of Sequential")) == ([], True), run.err


@pytest.mark.parametrize("error", [None, KeyboardInterrupt])
def test_lightning(error, log):
    lightning = pytest.importorskip("lightning")

    class Model(lightning.LightningModule):
        def training_step(self, batch, index):
            if error and index == 10:
                raise error
            return loss_of(self.net)

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    model, fit = Model(), lightning.Trainer.fit
    model.net = experiment()[0]
    trainer = lightning.Trainer(max_epochs=1, logger=False, enable_progress_bar=False)
    callbacks = trainer.callbacks[:]
    with contextlib.ExitStack() as outer:
        if error:  # Lightning turns it into an exit, and then ignores further interrupts
            outer.callback(signal.signal, signal.SIGINT, signal.getsignal(signal.SIGINT))
            outer.enter_context(pytest.raises(SystemExit))
        with watch("runs") as run:
            trainer.fit(model, torch.utils.data.DataLoader(range(12)))
    assert (log()[:2], run.graph.modules[""].type) == (([0, 9], []), "Model")
    assert (lightning.Trainer.fit, trainer.callbacks) == (fit, callbacks)
    assert ending(run.graph) == ("was interrupted" if error else "ended")


def test_transformers_run_is_ended_with_its_error(log):
    transformers = pytest.importorskip("transformers")
    pytest.importorskip("accelerate")

    class Failing(transformers.TrainerCallback):
        def on_optimizer_step(self, args, state, control, **_):
            if state.global_step == 9:
                raise KeyError("mine")

    config = transformers.GPT2Config(n_layer=1, n_head=2, n_embd=16, vocab_size=50)
    data = [{"input_ids": ids, "labels": ids} for ids in torch.randint(50, (96, 6))]
    args = transformers.TrainingArguments("out", max_steps=11, disable_tqdm=True)
    model = transformers.GPT2LMHeadModel(config)
    trainer = transformers.Trainer(model, args, train_dataset=data, callbacks=[Failing()])
    with watch("runs") as run, pytest.raises(KeyError):
        trainer.train()
    assert (log()[:2], run.graph.modules[""].type) == (([0, 9], []), "GPT2LMHeadModel")
    assert (ending(run.graph), "training_step" in vars(trainer)) == ("raised KeyError", False)
    assert "clip_grad_norm_" not in vars(trainer.accelerator)


def test_a_model_is_not_named_after_a_cells_result(tmp_path):
    _ = critic = nn.Linear(4, 1)
    maker = nn.Linear(4, 4)
    optimizer = torch.optim.SGD([*maker.parameters(), *critic.parameters()], 0.1)
    with watch(tmp_path) as run:
        critic(maker(torch.ones(2, 4))).sum().backward()
        optimizer.step()
    assert list(run.graph.modules) in (["", "maker", "critic"], ["", "critic", "maker"])
