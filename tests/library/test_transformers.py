"""The callback for transformers' Trainer."""

import importlib
import inspect

import pytest
import torch

from fairseq_graphlog import load
from tests.support import docs, offline
from tests.support.callbacks import tags, two_ranks, warnings_of
from tests.support.events import only_graph, run_graphs

transformers = pytest.importorskip("transformers")
pytest.importorskip("accelerate")


def gpt2():
    torch.manual_seed(0)
    sizes = {"n_layer": 2, "n_head": 2, "n_embd": 8, "vocab_size": 20, "n_positions": 8}
    return transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes))


def trainer_of(folder, watched=True, model=None, at=None, **options):
    callback = importlib.import_module("fairseq_graphlog.transformers").GraphLogCallback(at)
    ids = torch.arange(160).view(32, 5) % 19
    data = [{"input_ids": row, "attention_mask": row * 0 + 1, "labels": row} for row in ids]
    usual = {"max_steps": 2, "report_to": "tensorboard", "save_strategy": "no", "use_cpu": True}
    usual.update(per_device_train_batch_size=2, disable_tqdm=True, logging_steps=1)
    args = transformers.TrainingArguments(str(folder), **{**usual, **options})
    callbacks = [callback] if watched else []
    return transformers.Trainer(model or gpt2(), args, train_dataset=data, callbacks=callbacks)


def train(folder, watched=True, **options):
    trainer = trainer_of(folder, watched, **options)
    trainer.train()
    assert "training_step" not in vars(trainer)
    return [each.tolist() for each in trainer.model.parameters()]


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"gradient_accumulation_steps": 2, "label_smoothing_factor": 0.1},
        {"gradient_checkpointing": True, "bf16": True},
    ],
)
def test_the_first_and_tenth_steps_are_logged_and_no_bit_changes(tmp_path, caplog, options):
    on, off = tmp_path / "on", tmp_path / "off"
    assert train(on, max_steps=11, **options) == train(off, False, max_steps=11, **options)
    graph = only_graph(on)
    assert {"input/input_ids", "input/labels"} <= graph.upstream("output/loss")
    assert "input/attention_mask" in graph.nodes
    assert graph.flows("transformer.h.0", "transformer.h.1")
    assert len(list(on.rglob("*tfevents*"))) == 1  # the file of the scalars
    assert tags(on) == ["update_9"]
    first, tenth = load(on, step=0), load(on, tag="update_9")
    assert first.modules["lm_head"].forward_ms is None
    assert tenth.modules["lm_head"].forward_ms > 0
    assert first.diff(tenth) == ()
    assert warnings_of(caplog) == []


def test_at_counts_from_the_start_of_a_run_that_is_resumed(tmp_path):
    train(tmp_path / "a", False, save_strategy="steps", save_steps=2)
    trainer = trainer_of(tmp_path / "b", at="1,2,3", max_steps=5, report_to="none")
    trainer.train(str(tmp_path / "a/checkpoint-2"))
    folder = tmp_path / "b/tensorboard"  # where it goes if the trainer has no writer
    assert tags(folder) == ["update_2", "update_3"]
    assert load(folder, step=2).modules[""].forward_ms is None


def test_an_error_goes_through_and_leaves_nothing_attached(tmp_path, caplog):
    model = gpt2()
    model.lm_head = torch.nn.Linear(7, 20)
    trainer = trainer_of(tmp_path, model=model)
    with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
        trainer.train()
    assert "training_step" not in vars(trainer)
    assert torch.overrides._get_current_function_mode() is None
    assert only_graph(tmp_path).with_status("failed") == {"lm_head/linear"}
    assert len(warnings_of(caplog)) == 1


def test_a_weight_that_the_optimizer_lacks_is_found(tmp_path):
    trainer = trainer_of(tmp_path)
    kept = [each for name, each in trainer.model.named_parameters() if "ln_f" not in name]
    trainer.optimizer = torch.optim.AdamW(kept)
    trainer.train()
    (finding,) = load(tmp_path).findings
    assert (finding.kind, finding.module) == ("not optimized", "transformer.ln_f")


def test_a_fault_of_ours_is_one_warning(tmp_path, caplog, monkeypatch):
    monkeypatch.setattr("fairseq_graphlog._training.transformers.find_tensors", None)
    assert train(tmp_path, max_steps=11) == train(tmp_path, False, max_steps=11)
    (warning,) = warnings_of(caplog)
    assert "training is not affected" in warning
    assert run_graphs(tmp_path) == []


@pytest.mark.parametrize("has_own_wrapper", [False, True])
def test_several_callbacks_each_log_and_pile_nothing_up(tmp_path, caplog, has_own_wrapper):
    from fairseq_graphlog.transformers import GraphLogCallback

    class Wrapping(transformers.TrainerCallback):
        def on_step_begin(self, *_, **__):
            self.inner = inner = trainer.training_step
            trainer.training_step = lambda *args: inner(*args)

        def on_step_end(self, *_, **__):
            trainer.training_step = self.inner

    trainer, depths = trainer_of(tmp_path, at=[0, 2], max_steps=8), []
    trainer.add_callback(GraphLogCallback(at=[2, 3]))
    if has_own_wrapper:
        trainer.add_callback(Wrapping())
    trainer.model.register_forward_pre_hook(lambda *_: depths.append(len(inspect.stack(0))))
    trainer.train()
    assert len(set(depths[4:])) == 1
    assert has_own_wrapper or "training_step" not in vars(trainer)
    assert sorted(set(tags(tmp_path))) == ["update_0", "update_2", "update_3"]
    assert load(tmp_path, tag="update_2").diff(load(tmp_path, tag="update_3")) == ()
    assert warnings_of(caplog) == []
    weights = [each.tolist() for each in trainer.model.parameters()]
    assert weights == train(tmp_path / "off", False, max_steps=8)


def test_a_batch_may_be_a_list(tmp_path):
    trainer = trainer_of(tmp_path)
    trainer.data_collator, trainer._prepare_inputs = list, transformers.default_data_collator
    trainer.train()
    assert "input/batch/0/input_ids" in only_graph(tmp_path).upstream("output/loss")


def test_wandb_gets_a_page_for_each_graph(tmp_path, caplog):
    with offline.client(tmp_path):
        weights = train(tmp_path, report_to="wandb", max_steps=10)
    assert weights == train(tmp_path / "off", False, max_steps=10)
    assert ["GPT2LMHeadModel" in page for page in offline.pages(tmp_path)] == [True, True]
    assert {"graph/page", "graph/update_9/page", "train/loss"} <= offline.logged_keys(tmp_path)
    assert warnings_of(caplog) == []


def train_on_this_rank(folder, watched):
    return train(folder, watched, max_steps=11, ddp_backend="gloo")


@pytest.mark.full
def test_of_two_ranks_only_the_first_logs(tmp_path):
    two_ranks(train_on_this_rank, tmp_path)


def test_the_examples_in_the_docs(tmp_path, monkeypatch):
    pytest.importorskip("lightning")
    monkeypatch.chdir(tmp_path)
    lightning_example, transformers_example = docs.blocks(
        docs.section("docs/guides/training.md", "Lightning and transformers")
    )
    exec(lightning_example, names := {})

    class Autoencoder(names["lightning"].LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = torch.nn.Linear(4, 4)

        def training_step(self, batch, index):
            self.trainer.should_stop = self.current_epoch > 0
            return torch.nn.functional.mse_loss(self.layer(batch), batch)

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters())

    names["trainer"].fit(Autoencoder(), torch.utils.data.DataLoader(torch.randn(80, 4), 8))
    assert tags(tmp_path / "logs") == ["update_9"]
    plain = trainer_of(tmp_path / "output", watched=False, max_steps=4)
    names = {"model": plain.model, "args": plain.args, "data": plain.train_dataset}
    exec(transformers_example, names)
    names["trainer"].train()
    assert tags(tmp_path / "output") == ["update_0", "update_3"]
