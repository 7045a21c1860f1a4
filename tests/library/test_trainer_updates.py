"""Under the callbacks, a watched step lasts to the end of the optimizer's step."""

import copy

import pytest
import torch
from torch import nn

from fairseq_graphlog import load
from tests.checks.test_updates import true_ratio
from tests.support.callbacks import warnings_of
from tests.support.events import run_graphs


def fit(folder, manual_step=None, optimizers=None, at=None, **options):
    lightning = pytest.importorskip("lightning.pytorch")
    from fairseq_graphlog.lightning import GraphLogCallback

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.body, self.head = nn.Linear(8, 8), nn.Linear(8, 8)
            self.automatic_optimization = manual_step is None

        def training_step(self, batch, index):
            loss = self.head(self.body(batch)).square().mean()
            return loss if manual_step is None else manual_step(self, loss, index)

        def configure_optimizers(self):
            return (optimizers or (lambda _: torch.optim.Adam(self.parameters())))(self)

    module = Module()
    before = copy.deepcopy(module)
    lightning.Trainer(
        callbacks=[GraphLogCallback(at)],
        logger=lightning.loggers.TensorBoardLogger(folder),
        accelerator="cpu",
        enable_checkpointing=False,
        enable_progress_bar=False,
        **{"max_epochs": 1, **options},
    ).fit(module, torch.utils.data.DataLoader(torch.randn(96, 8), batch_size=4))
    return before, module


@pytest.mark.parametrize("accumulated", [1, 3])
def test_lightning_measures_the_whole_update(tmp_path, accumulated):
    before, after = fit(tmp_path, max_steps=1, accumulate_grad_batches=accumulated)
    assert load(tmp_path).modules[""].update_ratio == pytest.approx(true_ratio(before, after), 1e-4)


@pytest.mark.parametrize("accumulated", [1, 2])
@pytest.mark.parametrize("clears", [False, True])
def test_lightning_finds_a_missing_zero_grad(tmp_path, caplog, accumulated, clears):
    def step(module, loss, index):
        module.manual_backward(loss)
        if (index + 1) % accumulated == 0:
            module.optimizers().step()
            if clears:
                module.optimizers().zero_grad()

    fit(tmp_path, step)
    kinds = [each.kind for each in load(tmp_path, tag="update_9").findings]
    assert kinds == ([] if clears else ["stale gradient"])
    assert len(warnings_of(caplog)) == len(kinds)


def test_one_optimizer_may_accumulate_while_another_steps(tmp_path, caplog):
    def step(module, loss, index):
        module.manual_backward(loss)
        for optimizer in module.optimizers()[: 1 if index % 4 else 2]:
            optimizer.step()
            optimizer.zero_grad(set_to_none=False)

    def optimizers(module):
        return [torch.optim.Adam(each.parameters()) for each in (module.body, module.head)]

    fit(tmp_path, step, optimizers, at=range(12))
    assert warnings_of(caplog) == []


def test_lightning_waits_for_an_optimizer_that_steps_rarely(tmp_path, caplog):
    def step(module, loss, index):
        often, rarely = module.optimizers()
        optimizer = rarely if index % 5 == 2 else often
        optimizer.zero_grad()
        module.manual_backward(loss if optimizer is often else (loss - 9).sqrt())
        optimizer.step()

    def optimizers(module):
        return [torch.optim.Adam(each.parameters()) for each in (module.body, module.head)]

    fit(tmp_path, step, optimizers, max_steps=3)
    assert [(each.kind, each.op) for each in load(tmp_path).findings] == [("NaN", "sqrt")]


def test_lightning_counts_the_steps_of_a_raw_optimizer(tmp_path):
    def step(module, loss, index):
        optimizer = module.optimizers(use_pl_optimizer=False)
        module.manual_backward(loss)
        optimizer.step()

    fit(tmp_path, step)
    assert [each.kind for each in load(tmp_path, tag="update_9").findings] == ["stale gradient"]


def test_a_module_that_never_steps_gets_its_graph(tmp_path):
    fit(tmp_path, lambda module, loss, index: module.manual_backward(loss))
    assert "No optimizer stepped in update 0" in load(tmp_path).summary()


def trainer_of(folder, **options):
    pytest.importorskip("transformers")
    pytest.importorskip("accelerate")
    from tests.library import test_transformers

    return test_transformers.trainer_of(folder, **options)


@pytest.mark.filterwarnings("error:Seems like `optimizer.step")
def test_transformers_measures_the_whole_update(tmp_path):
    trainer = trainer_of(tmp_path, max_steps=1, gradient_accumulation_steps=3)
    before = copy.deepcopy(trainer.model)
    trainer.train()
    expected = true_ratio(before, trainer.model)
    assert load(tmp_path).modules[""].update_ratio == pytest.approx(expected, 1e-3)
    assert "graphlog" not in type(trainer.optimizer.step).__module__


@pytest.mark.parametrize("rate", [0, 5e-5])
def test_transformers_tells_a_rate_of_zero_from_a_warm_up(tmp_path, caplog, rate):
    trainer_of(tmp_path, max_steps=10, warmup_steps=10_000, learning_rate=rate).train()
    assert load(tmp_path, step=0).findings == ()
    assert ["the learning rate is 0" in each for each in warnings_of(caplog)] == [True] * (not rate)


def test_an_error_in_the_optimizer_still_leaves_the_graph(tmp_path):
    class Greedy(torch.optim.SGD):
        def step(self, closure=None):
            raise RuntimeError("CUDA out of memory")

    unpatched = torch.optim.Optimizer._optimizer_step_code
    trainer = trainer_of(tmp_path)
    trainer.optimizer = Greedy(trainer.model.parameters(), lr=0.1)
    with pytest.raises(RuntimeError, match="out of memory"):
        trainer.train()
    assert len(run_graphs(tmp_path)) == 1
    assert torch.optim.Optimizer._optimizer_step_code is unpatched
    assert "training_step" not in vars(trainer)
