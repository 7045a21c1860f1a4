"""Validation, checkpoints and labels under the callbacks, and under `watch` around a trainer."""

import contextlib
import importlib

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from fairseq_graphlog import load, watch

HOOKED = nn.Module.eval, nn.Module.load_state_dict, torch.save


@pytest.fixture(autouse=True)
def _nothing_stays_hooked():
    yield
    assert (nn.Module.eval, nn.Module.load_state_dict, torch.save) == HOOKED
    assert not nn.modules.module._global_forward_pre_hooks


def assert_found(folder, words):
    messages = [each.message for each in load(folder).findings]
    assert [words in each for each in messages] == [True] * bool(words), messages


LIGHTNING = {
    "none": None,
    "train mode": "with body in train mode: dropout is on in body.1",
    "same data": "only examples that were trained on",
    "empty": "wrote an empty state",
    "warm-up": "warms up again",
}


@pytest.mark.parametrize("fault", LIGHTNING)
@pytest.mark.parametrize("has_callback", [True, False])
def test_lightning(fault, has_callback, tmp_path):
    lightning = pytest.importorskip("lightning.pytorch")

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.body, self.head = nn.Sequential(nn.Linear(8, 8), nn.Dropout()), nn.Linear(8, 1)

        def training_step(self, batch, index):
            return F.mse_loss(self.head(self.body(batch[0])), batch[1])

        def validation_step(self, batch, index):
            self.body.train(fault == "train mode")
            self.log("loss", self.training_step(batch, index))

        def configure_optimizers(self):
            optimizer = torch.optim.Adam(self.parameters(), 0.01)
            rate = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda n: min((n + 1) / 9, 1))
            return [optimizer], [{"scheduler": rate, "interval": "step"}]

        def on_save_checkpoint(self, checkpoint):
            if fault == "empty":
                checkpoint["state_dict"] = {}

        def on_load_checkpoint(self, checkpoint):
            if fault == "warm-up":
                checkpoint["lr_schedulers"] = []

    def fit(epochs, callbacks, **options):
        logger = lightning.loggers.TensorBoardLogger(tmp_path, "", str(epochs))
        trainer = lightning.Trainer(
            accelerator="cpu", logger=logger, callbacks=callbacks, max_epochs=epochs
        )
        trainer.fit(Module(), train, DataLoader(valid, 5), **options)
        return trainer.checkpoint_callback.best_model_path

    train = DataLoader(TensorDataset(torch.randn(48, 8), torch.randn(48, 1)), 4, shuffle=True)
    valid = TensorDataset(torch.randn(20, 8), torch.randn(20, 1))
    valid = train.dataset if fault == "same data" else valid
    earlier = None if fault == "empty" else fit(3, [])
    callback = importlib.import_module("fairseq_graphlog.lightning").GraphLogCallback()
    with contextlib.nullcontext() if has_callback else watch(tmp_path / "6"):
        fit(6, [callback] * has_callback, ckpt_path=earlier)
    assert_found(tmp_path / "6", LIGHTNING[fault])


TRANSFORMERS = {
    "none": None,
    "no stop": "never taught to stop",
    "shifted": "shifted twice",
    "padding": "lie on padding",
    "same data": "only examples that were trained on",
    "train mode": "with transformer in train mode",
    "stale copy": "as they were before training",
}


@pytest.mark.parametrize("fault", TRANSFORMERS)
@pytest.mark.parametrize("has_callback", [True, False])
def test_transformers(fault, has_callback, tmp_path):
    transformers = pytest.importorskip("transformers")
    pytest.importorskip("accelerate")
    sizes = {"n_layer": 1, "n_head": 2, "n_embd": 16, "vocab_size": 40, "n_positions": 32}
    config = transformers.GPT2Config(bos_token_id=1, eos_token_id=2, **sizes)
    model = transformers.GPT2LMHeadModel(config)
    first = {name: each.clone() for name, each in model.state_dict().items()}

    def collate(rows):
        rows = [F.pad(each, (0, fault != "no stop"), value=2) for each in rows]
        tokens = F.pad(nn.utils.rnn.pad_sequence(rows, True), (0, 8))
        labels = tokens if fault == "padding" else tokens.masked_fill(tokens == 0, -100)
        labels = F.pad(labels[:, 1:], (0, 1), value=-100) if fault == "shifted" else labels
        return {"input_ids": tokens, "attention_mask": (tokens > 0).long(), "labels": labels}

    class Trainer(transformers.Trainer):
        def prediction_step(self, model, *args, **kwargs):
            model.transformer.train(fault == "train mode")
            return super().prediction_step(model, *args, **kwargs)

        def _save(self, output_dir=None, state_dict=None):
            super()._save(output_dir, first if fault == "stale copy" else None)

    data = [torch.randint(3, 40, [4 + n % 9]) for n in range(56)]
    options = {"eval_strategy": "epoch", "save_strategy": "epoch", "num_train_epochs": 2}
    args = transformers.TrainingArguments(
        str(tmp_path), report_to="none", use_cpu=True, learning_rate=0.01, **options
    )
    callback = importlib.import_module("fairseq_graphlog.transformers").GraphLogCallback()
    valid = data[:24] if fault == "same data" else data[32:]
    trainer = Trainer(model, args, collate, data[:32], valid, callbacks=[callback] * has_callback)
    with contextlib.nullcontext() if has_callback else watch(tmp_path / "tensorboard"):
        trainer.train()
    assert_found(tmp_path / "tensorboard", TRANSFORMERS[fault])


def test_the_stop_token_is_found_under_an_adapter(tmp_path):
    transformers, peft = map(pytest.importorskip, ("transformers", "peft"))
    config = transformers.GPT2Config(vocab_size=40, n_embd=8, n_layer=1, n_head=2, eos_token_id=2)
    model = peft.get_peft_model(
        transformers.GPT2LMHeadModel(config), peft.LoraConfig(task_type="CAUSAL_LM")
    )
    mask = torch.arange(12) < torch.arange(4, 10)[:, None]
    tokens = torch.randint(3, 40, mask.shape) * mask
    with watch(tmp_path) as run:
        model(tokens, attention_mask=mask, labels=tokens.masked_fill(~mask, -100)).loss.backward()
    assert "never taught to stop" in run.graph.findings[-1].message


def test_a_save_after_the_trainer_has_ended(tmp_path):
    transformers = pytest.importorskip("transformers")
    pytest.importorskip("accelerate")
    model = nn.Linear(8, 8)
    model.forward = lambda x: {"loss": F.linear(x, model.weight, model.bias).square().mean()}
    args = transformers.TrainingArguments(str(tmp_path), save_strategy="no", report_to="none")
    with watch(tmp_path / "run") as run:
        transformers.Trainer(model, args, None, [{"x": x} for x in torch.randn(16, 8)]).train()
        torch.save({}, tmp_path / "adapter.pt")
    assert [each.kind for each in run.graph.findings] == ["bad checkpoint"]
    assert "The run ended after update 5" in run.graph.summary()


def test_a_lazy_mapping_among_the_variables_is_not_read(tmp_path):
    class Lazy(dict):
        def items(self):
            raise ImportError

    model, _registry = nn.Linear(8, 8), Lazy()
    with watch(tmp_path) as run:
        model(torch.randn(4, 8)).sum().backward()
    assert run.graph.modules[""].parameters == 72
