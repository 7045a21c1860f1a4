"""Spikes, the history and the time of a whole step, under both callbacks."""

import importlib
import re
import time

import pytest
import torch
from torch import nn

from fairseq_graphlog import load
from tests.support.callbacks import tags, warnings_of
from tests.support.whole_step import step_line, step_times


class Data(torch.utils.data.Dataset):
    """Batches of two, in order. That of update `bad` has wild targets."""

    def __init__(self, bad=None, delay=0):
        self.bad, self.delay = bad, delay
        self.x = torch.randn(240, 16, generator=torch.Generator().manual_seed(0))

    def __len__(self):
        return len(self.x)

    def __getitem__(self, index):
        time.sleep(self.delay)
        target = self.x[index].flip(0) * (777 if index // 2 == self.bad else 1)
        mask = torch.tensor([1, 1, 1, 0])
        return {"id": index, "x": self.x[index], "target": target, "attention_mask": mask}


class Model(nn.Module):
    def __init__(self, delay=0):
        super().__init__()
        torch.manual_seed(0)
        self.body, self.head, self.delay = nn.Linear(16, 16), nn.Linear(16, 16), delay

    def forward(self, x, target, **_):
        time.sleep(self.delay)
        h = self.body(x)
        if self.delay and h.requires_grad:
            h.register_hook(lambda _: time.sleep(2 * self.delay))
        return {"loss": nn.functional.mse_loss(self.head(h), target)}


def under_lightning(folder, model, data, steps, watched=True, at=None, pause=0, **options):
    lightning = pytest.importorskip("lightning.pytorch")
    is_manual = options.pop("manual", False)

    class Module(lightning.LightningModule):
        def training_step(self, batch, index):
            loss = self.model(**batch)["loss"]
            if not is_manual:
                return loss
            self.manual_backward(loss)
            self.optimizers().step()
            self.optimizers().zero_grad()
            return None

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters())

    class Pausing(lightning.Callback):
        def on_train_batch_end(self, *_):
            time.sleep(pause)

    module = Module()
    module.model, module.automatic_optimization = model, not is_manual
    ignore = options.pop("ignore", None)
    callback = importlib.import_module("fairseq_graphlog.lightning").GraphLogCallback(at, ignore)
    trainer = lightning.Trainer(
        callbacks=[Pausing(), callback, Pausing()] if watched else [],
        logger=lightning.loggers.TensorBoardLogger(folder),
        accelerator="cpu",
        max_steps=steps,
        enable_checkpointing=False,
        enable_progress_bar=False,
        accumulate_grad_batches=options.pop("accumulate", 1),
        **options,
    )
    trainer.fit(module, torch.utils.data.DataLoader(data, batch_size=2))
    assert torch.utils.data.dataloader._BaseDataLoaderIter.__next__.__name__ == "__next__"
    return [each.tolist() for each in model.parameters()]


def under_manual_lightning(*args, **options):
    return under_lightning(*args, manual=True, **options)


def under_transformers(
    folder, model, data, steps, watched=True, at=None, pause=0, accumulate=1, ignore=None
):
    transformers = pytest.importorskip("transformers")
    pytest.importorskip("accelerate")

    class InOrder(transformers.Trainer):
        def _get_train_sampler(self, *_):
            return torch.utils.data.SequentialSampler(data)

    class Pausing(transformers.TrainerCallback):
        def on_step_end(self, *_, **__):
            time.sleep(pause)

    usual = {"report_to": "none", "save_strategy": "no", "use_cpu": True, "disable_tqdm": True}
    usual.update(per_device_train_batch_size=2, remove_unused_columns=False)
    args = transformers.TrainingArguments(
        str(folder), max_steps=steps, gradient_accumulation_steps=accumulate, **usual
    )
    callback = importlib.import_module("fairseq_graphlog.transformers").GraphLogCallback(at, ignore)
    callbacks = [Pausing(), callback, Pausing()] if watched else []
    trainer = InOrder(model, args, train_dataset=data, callbacks=callbacks)
    trainer.train()
    assert not vars(trainer).keys() & {"training_step", "get_batch_samples"}
    assert not vars(trainer.accelerator).keys() & {"clip_grad_norm_"}
    return [each.tolist() for each in model.parameters()]


each_trainer = pytest.mark.parametrize(
    "train", [under_lightning, under_manual_lightning, under_transformers]
)


@each_trainer
def test_a_spike_and_the_hundredth_step_are_recorded_and_no_bit_changes(train, tmp_path, caplog):
    weights = train(tmp_path / "on", Model(), Data(bad=30), 101)
    assert weights == train(tmp_path / "off", Model(), Data(bad=30), 101, watched=False)
    assert tags(tmp_path / "on") == ["spike_30", "update_9", "update_99"]
    (warning,) = warnings_of(caplog)
    assert warning.startswith("spike at update 30: the loss jumped from about ")
    assert ("the gradient norm jumped" in warning) == (train is under_transformers)
    assert ("gave no gradient norm" in warning) == (train is not under_transformers)
    assert "head (" in warning.partition("Most of the gradient is in")[2]
    assert warning.endswith("The ids of the batch's examples are 60, 61")
    graph = load(tmp_path / "on", tag="spike_30")
    (finding,) = graph.findings
    assert (finding.kind, finding.message) == ("spike", warning.partition(". The ids")[0])
    assert finding.module in graph.modules
    assert "What has moved most since update 9" in graph.summary()
    assert load(tmp_path / "on", tag="update_99").findings == ()


@pytest.mark.parametrize("train", [under_lightning, under_transformers])
def test_a_spike_in_the_last_update_is_logged_though_steps_are_named(train, tmp_path, caplog):
    train(tmp_path, Model(), Data(bad=30), 16, at=[1], accumulate=2)
    (warning,) = warnings_of(caplog)
    assert warning.startswith("spike at update 15: ")
    assert warning.endswith("are 60, 61, 62, 63")
    assert tags(tmp_path) == ["update_1"]
    assert "whole step" not in load(tmp_path).summary()  # the one before it was the first


@pytest.mark.parametrize("train", [under_lightning, under_transformers])
def test_a_spike_and_a_nan_can_be_accepted(train, tmp_path, caplog):
    caplog.set_level("INFO", "fairseq_graphlog")
    data = Data(bad=15)
    data.x[41, 0] = torch.nan
    train(tmp_path, Model(), data, 25, ignore=["not-run,spike", "nan"])
    assert warnings_of(caplog) == []
    for tag, opening in (("spike_15", "spike: spike at"), ("nan_20", "NaN: the loss went")):
        findings = load(tmp_path, tag=tag).findings
        assert {each.level for each in findings} == {"info"}
        assert findings[0].message.startswith(f"accepted by --ignore {opening}")
        assert caplog.text.count(findings[0].message) == 1


@each_trainer
def test_a_loss_that_turns_nan_between_graphs_is_logged_once(train, tmp_path, caplog):
    data = Data()
    data.x[61, 0] = torch.nan
    train(tmp_path, Model(), data, 45)
    onset, weights = warnings_of(caplog)
    assert re.match(r"the loss went from [0-9.]+ to nan at update 30, and has not been", onset)
    onset, _, ids = onset.partition(". The ids of the batch's examples are ")
    assert (onset.endswith("run again and record updates 29 and 30"), ids) == (True, "60, 61")
    assert weights.startswith("update 33: ") and "body.weight" in weights
    assert tags(tmp_path) == ["nan_30", "update_9"]
    assert onset in [each.message for each in load(tmp_path, tag="nan_30").findings]


def test_an_overflow_that_the_scaler_skips_is_no_spike(tmp_path, caplog):
    plugins = pytest.importorskip("lightning.pytorch.plugins")
    scaler = torch.amp.GradScaler("cpu", init_scale=2.0**120)
    plugin = plugins.MixedPrecision("16-mixed", "cpu", scaler)
    plugin.autocast_context_manager = lambda: torch.autocast("cpu", enabled=False)
    data = Data(bad=20)
    data.x[40:42] *= 10
    under_lightning(tmp_path, Model(), data, 25, plugins=[plugin])
    assert scaler.get_scale() == 2.0**119
    assert warnings_of(caplog) == []


@pytest.mark.parametrize(
    ("train", "accumulate"),
    [(under_lightning, 1), (under_manual_lightning, 1), (under_transformers, 2)],
)
def test_the_whole_step_has_its_wait_and_ends_before_other_callbacks(train, accumulate, tmp_path):
    train(tmp_path, Model(0.02), Data(delay=0.03), 3, at=[2], pause=0.8, accumulate=accumulate)
    graph = load(tmp_path)
    for found, slept in zip(step_times(graph), [60, 60]):
        assert slept * accumulate < found < slept * accumulate + 750  # less than a pause more
    assert "(update 1, not recorded)" in step_line(graph)
    assert step_line(graph).endswith("padding is 25% of attention_mask.")


def test_the_wait_for_validation_data_is_no_part_of_a_step(tmp_path):
    lightning = pytest.importorskip("lightning.pytorch")
    from fairseq_graphlog.lightning import GraphLogCallback

    class Module(lightning.LightningModule):
        def training_step(self, batch, index):
            return self.model(**batch)["loss"]

        validation_step = training_step

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters())

    (module := Module()).model = Model()
    loaders = (torch.utils.data.DataLoader(Data(delay=x), batch_size=2) for x in (0.01, 0.4))
    lightning.Trainer(
        callbacks=[GraphLogCallback(at=2)],
        logger=lightning.loggers.TensorBoardLogger(tmp_path),
        accelerator="cpu",
        max_steps=3,
        val_check_interval=1,
        limit_val_batches=1,
        num_sanity_val_steps=0,
        enable_checkpointing=False,
    ).fit(module, *loaders)
    wait, rest = step_times(load(tmp_path))
    assert 20 <= wait < wait + rest < 800  # one batch of validation takes that long
