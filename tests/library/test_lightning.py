"""The callback for Lightning, under both of its names."""

import importlib
import subprocess
import sys

import pytest
import torch
from torch import nn

from fairseq_graphlog import add_graph, load
from tests.support import offline
from tests.support.callbacks import tags, two_ranks, warnings_of
from tests.support.events import only_graph, run_graphs
from tests.support.models import line_of, place_of, rows
from tests.support.runs import CHECKOUT


def training_step(self, batch, index):
    h = self(batch)
    if self.fault == "detach":
        h = h.detach()  # cut
    if self.fault == "shape":
        h = h.view(7)  # crash
    if self.fault == "memory" and self.global_step == 2:
        raise RuntimeError("CUDA out of memory")
    if self.fault == "nan":
        h = (h - 1000).log()  # nan
    loss = nn.functional.mse_loss(self.head(h), batch["label"])
    self.log("loss", loss)
    return loss


@pytest.fixture(params=["lightning.pytorch", "pytorch_lightning"])
def lightning(request):
    return pytest.importorskip(request.param)


def lightning_module(lightning, fault=None):
    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.body, self.head, self.fault = nn.Linear(4, 4), nn.Linear(4, 4), fault

        def forward(self, batch):
            return nn.functional.dropout(self.body(batch["camera"]["pixels"]))

        def configure_optimizers(self):
            return torch.optim.Adam((self.body if fault == "forgotten" else self).parameters())

    Module.training_step = training_step
    torch.manual_seed(0)
    return Module()


def fit(lightning, module, folder, watched=True, at=None, ignore=None, **options):
    callback = importlib.import_module("fairseq_graphlog.lightning").GraphLogCallback(at, ignore)
    logger = lightning.loggers.TensorBoardLogger(folder) if folder else False
    data = [{"camera": {"pixels": torch.randn(4)}, "label": torch.randn(4)} for _ in range(6)]
    trainer = lightning.Trainer(
        callbacks=[callback] if watched else [],
        accelerator="cpu",
        enable_checkpointing=False,
        enable_progress_bar=False,
        **{"logger": logger, "max_epochs": 2, **options},
    )
    trainer.fit(module, torch.utils.data.DataLoader(data, batch_size=3))
    return [each.tolist() for each in module.parameters()]


def test_the_callback_logs_the_first_step_and_changes_no_bit(lightning, tmp_path, caplog):
    module = lightning_module(lightning)
    weights = fit(lightning, module, tmp_path / "on")
    assert weights == fit(lightning, lightning_module(lightning), tmp_path / "off", watched=False)
    graph = only_graph(tmp_path / "on")
    assert {graph.parameters[name] for name, _ in module.named_parameters()} <= graph.upstream(
        "output/loss"
    )
    assert {"input/batch/camera/pixels", "input/batch/label"} <= graph.upstream("output/loss")
    assert not graph.of_type("addcdiv_")  # the optimizer is no part of the model
    assert warnings_of(caplog) == []


def test_the_callback_gives_the_findings(lightning, tmp_path, caplog):
    fit(lightning, lightning_module(lightning, "detach"), tmp_path / "cut")
    with pytest.raises(RuntimeError, match="invalid for input"):
        fit(lightning, lightning_module(lightning, "shape"), tmp_path / "crash")
    cut, crash = warnings_of(caplog)
    assert f"`detach` at {place_of(training_step, '# cut')}" in cut
    assert line_of(training_step, "# crash") in crash
    assert only_graph(tmp_path / "crash").with_status("failed") == {"view"}
    assert torch.overrides._get_current_function_mode() is None


def test_the_callback_warns_without_a_tensorboard_logger(lightning, tmp_path, caplog):
    fit(lightning, lightning_module(lightning), None)
    assert warnings_of(caplog) == ["no graph is logged: the trainer has no TensorBoardLogger"]
    assert run_graphs(tmp_path) == []


def test_add_graph_uses_the_example_input_array(lightning, tmp_path):
    module = lightning_module(lightning)
    module.example_input_array = {"camera": {"pixels": rows()}}
    add_graph(lightning.loggers.TensorBoardLogger(tmp_path).experiment, module)
    assert only_graph(tmp_path).readers["input/batch/camera/pixels"] == ["body/linear"]


@pytest.mark.parametrize("accumulated", [1, 2])
def test_the_tenth_step_is_logged_with_times(lightning, tmp_path, caplog, accumulated):
    options = {"max_epochs": 11, "accumulate_grad_batches": accumulated}
    weights = fit(lightning, lightning_module(lightning, "detach"), tmp_path, **options)
    assert weights == fit(lightning, lightning_module(lightning, "detach"), None, False, **options)
    assert tags(tmp_path) == ["update_9"]
    assert load(tmp_path, step=0).modules["head"].forward_ms is None
    assert load(tmp_path, tag="update_9").modules["head"].backward_ms > 0
    assert len(warnings_of(caplog)) == 1


def test_at_names_the_steps(lightning, tmp_path):
    fit(lightning, lightning_module(lightning), tmp_path, at=[1, 3], max_epochs=6)
    assert tags(tmp_path) == ["update_1", "update_3"]
    assert [graph.step for graph in run_graphs(tmp_path)] == [1, 3]


@pytest.mark.parametrize("at", [-1, [0, 1.5], "10,000", True, "ten"])
def test_a_bad_at_is_refused_at_once(lightning, at):
    with pytest.raises(ValueError, match="at takes update numbers of 0 or more"):
        importlib.import_module("fairseq_graphlog.lightning").GraphLogCallback(at)


@pytest.mark.parametrize(("ignore", "level"), [("body", "info"), ("head", "warning")])
def test_an_accepted_finding_is_info_and_marks_no_node(ignore, level, tmp_path, caplog):
    lightning = pytest.importorskip("lightning.pytorch")
    fit(lightning, lightning_module(lightning, "detach"), tmp_path, ignore=f"no-gradient:{ignore}")
    (finding,) = load(tmp_path).findings
    assert finding.level == level
    assert finding.message.startswith("accepted by --ignore no-gradient:body") == (level == "info")
    assert bool(only_graph(tmp_path).with_status("no gradient")) == (level == "warning")
    assert len(warnings_of(caplog)) == (level == "warning")


@pytest.mark.parametrize("ignore", ["spikes", ["spike", 3], 3, "", "spike:"])
def test_a_bad_ignore_is_refused_at_once(ignore):
    pytest.importorskip("lightning.pytorch")
    with pytest.raises(ValueError, match=r"is not a kind of finding|names no module"):
        importlib.import_module("fairseq_graphlog.lightning").GraphLogCallback(ignore=ignore)


def test_a_nan_and_a_weight_that_no_optimizer_has_are_found(lightning, tmp_path, caplog):
    fit(lightning, lightning_module(lightning, "nan"), tmp_path / "nan")
    fit(lightning, lightning_module(lightning, "forgotten"), tmp_path / "forgotten")
    nan, _ = warnings_of(caplog)
    assert place_of(training_step, "# nan") in nan
    (finding,) = load(tmp_path / "forgotten").findings
    assert (finding.kind, finding.module) == ("not optimized", "head")


def test_running_out_of_memory_later_says_what_was_kept(lightning, tmp_path, caplog):
    with pytest.raises(RuntimeError, match="out of memory"):
        fit(lightning, lightning_module(lightning, "memory"), tmp_path)
    (warning,) = warnings_of(caplog)
    assert warning.startswith("update 2 ran out of memory; update 0 kept ")


def test_a_fault_of_ours_is_one_warning(lightning, tmp_path, caplog, monkeypatch):
    monkeypatch.setattr("fairseq_graphlog._session.build_graph", None)
    weights = fit(lightning, lightning_module(lightning), tmp_path, max_epochs=6)
    assert weights == fit(lightning, lightning_module(lightning), None, False, max_epochs=6)
    (warning,) = warnings_of(caplog)
    assert "training is not affected" in warning


def test_wandb_gets_the_page_and_the_findings(lightning, tmp_path, caplog):
    with offline.client(tmp_path):
        logger = lightning.loggers.WandbLogger(save_dir=tmp_path, offline=True)
        module = lightning_module(lightning, "detach")
        weights = fit(lightning, module, None, logger=logger, log_every_n_steps=1)
    (warning,) = warnings_of(caplog)
    assert weights == fit(lightning, lightning_module(lightning, "detach"), None, watched=False)
    (page,), (findings,) = offline.pages(tmp_path), offline.tables(tmp_path)
    assert "detach" in page
    assert [row["message"] for row in findings] == [warning]
    assert {"graph/page", "trainer/global_step"} <= offline.logged_keys(tmp_path)


def test_neither_package_is_imported_nor_a_projects_own_lightning_py(tmp_path):
    pytest.importorskip("pytorch_lightning")
    (tmp_path / "lightning.py").write_text("raise SystemExit('it was imported')")
    code = (
        f"import sys; sys.path.append({str(CHECKOUT)!r})\n"
        "import fairseq_graphlog.lightning as ours\n"
        "assert not {'lightning', 'pytorch_lightning'} & sys.modules.keys()\n"
        "import pytorch_lightning\n"
        "assert issubclass(ours.GraphLogCallback, pytorch_lightning.Callback)"
    )
    subprocess.run([sys.executable, "-c", code], cwd=tmp_path, check=True)


def train_on_this_rank(folder, watched):
    lightning = importlib.import_module("lightning.pytorch")
    module = lightning_module(lightning)
    return fit(lightning, module, folder, watched, devices=2, strategy="ddp", max_epochs=11)


@pytest.mark.full
def test_of_two_ranks_only_the_first_logs(tmp_path):
    pytest.importorskip("lightning.pytorch")
    two_ranks(train_on_this_rank, tmp_path)


def mixed_precision(lightning, scale=256.0):
    scaler = torch.amp.GradScaler("cpu", init_scale=scale)
    return [lightning.plugins.MixedPrecision("16-mixed", "cpu", scaler)]


@pytest.mark.parametrize(
    "options", [{}, {"gradient_clip_val": 0.1}, {"accumulate_grad_batches": 2}], ids=str
)
def test_a_scalers_work_is_not_the_models(options, tmp_path, caplog):
    lightning = pytest.importorskip("lightning.pytorch")
    plugins = mixed_precision(lightning)
    fit(lightning, lightning_module(lightning), tmp_path, at=[0, 1], plugins=plugins, **options)
    assert warnings_of(caplog) == []
    assert load(tmp_path).findings == ()


@pytest.mark.parametrize("accumulated", [1, 2])
def test_the_loss_scale_is_divided_out_and_no_op_is_unseen(accumulated, tmp_path):
    lightning = pytest.importorskip("lightning.pytorch")
    sizes = []
    for name, plugins in (("plain", None), ("mixed", mixed_precision(lightning))):
        options = {"plugins": plugins, "accumulate_grad_batches": accumulated, "max_steps": 1}
        fit(lightning, lightning_module(lightning), tmp_path / name, **options)
        assert not only_graph(tmp_path / name).of_type("unseen ops")
        sizes.append(load(tmp_path / name).modules["head"].gradient_rms)
    assert sizes[1] == pytest.approx(sizes[0], rel=0.02)


def test_an_overflow_that_the_scaler_absorbs_is_no_nan(tmp_path, caplog):
    lightning = pytest.importorskip("lightning.pytorch")
    fit(lightning, lightning_module(lightning), tmp_path, plugins=mixed_precision(lightning, 2e9))
    assert load(tmp_path).modules["head"].update_ratio is None
    assert warnings_of(caplog) == []


def gan(lightning, fault):
    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.generator, self.critic = nn.Linear(4, 4), nn.Linear(4, 1)
            self.automatic_optimization = False

        def training_step(self, batch, index):
            generators, critics = self.optimizers()
            with torch.set_grad_enabled(fault != "no_grad"):
                fake = self.generator(batch["camera"]["pixels"])
            fooled = self.critic(fake).mean() if fault == "late" else None
            if fault == "discarded":
                batch["label"].clamp(-1, 1)
            self.manual_backward(
                (self.critic(fake.detach()) - self.critic(batch["label"]) ** 2).sum()
            )
            critics.step()  # step
            critics.zero_grad()
            self.log("norm", sum(each.norm() for each in self.parameters()))
            if fault == "late":
                self.manual_backward(fooled)
            if fault == "both step":
                generators.step()

        def configure_optimizers(self):
            return [torch.optim.Adam(each.parameters()) for each in self.children()]

    return Module()


@pytest.mark.parametrize(
    ("fault", "is_mixed", "kinds"),
    [
        (None, False, []),
        (None, True, []),
        ("no_grad", False, []),
        ("discarded", True, ["discarded"]),
        ("both step", False, ["no gradient"]),
    ],
)
def test_a_critics_step_under_manual_optimisation(fault, is_mixed, kinds, tmp_path):
    lightning = pytest.importorskip("lightning.pytorch")
    plugins = mixed_precision(lightning) if is_mixed else None
    fit(lightning, gan(lightning, fault), tmp_path, plugins=plugins, max_epochs=1)
    assert [each.kind for each in load(tmp_path).findings if each.level == "warning"] == kinds


def test_a_step_that_breaks_a_backward_pass_is_named_in_the_users_code(tmp_path):
    lightning = pytest.importorskip("lightning.pytorch")
    with pytest.raises(RuntimeError, match="inplace"):
        fit(lightning, gan(lightning, "late"), tmp_path)
    (finding,) = load(tmp_path).findings
    assert f"The optimizer's step at {place_of(gan, '# step')} " in finding.message
