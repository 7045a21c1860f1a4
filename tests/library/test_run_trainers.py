"""`run` and `check python` on scripts that use accelerate, Lightning or transformers."""

import pytest

from tests.support.scripts import checked, line_of, logged

pytest.importorskip("lightning")
pytest.importorskip("transformers")
pytestmark = pytest.mark.sweep  # each run imports a framework

ACCELERATE = """
import accelerate
accelerator = accelerate.Accelerator(gradient_accumulation_steps=2, mixed_precision="bf16")
model = mlp(); optimizer = torch.optim.SGD(model.parameters(), {rate})
model, optimizer, loader = accelerator.prepare(model, optimizer, loader)
for epoch in range(2):
    for x, y in loader:
        with accelerator.accumulate(model):
            accelerator.backward(F.cross_entropy(model(x), y))
            optimizer.step()  # trains
            optimizer.zero_grad()
"""
LIGHTNING = """
import lightning
class Model(lightning.LightningModule):
    def training_step(self, batch, index): return F.cross_entropy(self.net(batch[0]), batch[1])
    validation_step = training_step
    def configure_optimizers(self): return torch.optim.SGD(self.parameters(), {rate})
model = Model(); model.net = mlp()
trainer = lightning.Trainer(max_epochs=1, logger=False, enable_progress_bar=False)
trainer.fit(model, loader, loader)  # trains
"""
TRANSFORMERS = """
import transformers
config = transformers.GPT2Config(n_layer=1, n_head=2, n_embd=16, vocab_size=50)
model = transformers.GPT2LMHeadModel(config)
data = [dict(input_ids=ids, labels=ids) for ids in torch.randint(50, (96, 6))]
args = transformers.TrainingArguments("run", max_steps=11, learning_rate={rate}, disable_tqdm=True)
trainer = transformers.Trainer(model, args, train_dataset=data, callbacks=callbacks)
trainer.remove_callback(transformers.PrinterCallback)
trainer.train()  # trains
"""
SCRIPTS = {"accelerate": ACCELERATE, "lightning": LIGHTNING, "transformers": TRANSFORMERS}


@pytest.mark.parametrize("name", SCRIPTS)
def test_it_logs_the_usual_steps_and_blames_the_script(name, tmp_path):
    run = logged(tmp_path, "callbacks = []\n" + SCRIPTS[name].format(rate=0.0))
    assert (run.recorded, len(run.warnings)) == ([0, 9], 1)
    found = [(each.kind, each.source) for each in run.graph("update_9").findings]
    assert found == [("no update", line_of(tmp_path, "trains"))]


@pytest.mark.parametrize("name", SCRIPTS)
def test_it_is_checked_and_saves_nothing(name, tmp_path):
    run = checked(tmp_path, "callbacks = []\n" + SCRIPTS[name].format(rate=0.01))
    assert (run.status, "optimizer, loss, modes and scale (update 0 and 1" in run.out) == (0, True)
    assert "Checked: batch leak" in run.out
    assert ("Checked: future leak" in run.out) == (name == "transformers")
    assert {x.name for x in tmp_path.rglob("*") if x.is_file()} == {"train.py", "out", "err"}


def test_the_scripts_own_callback_is_the_only_one(tmp_path):
    own = "from fairseq_graphlog.transformers import *\ncallbacks = [GraphLogCallback()]\n"
    run = logged(tmp_path, own + TRANSFORMERS.format(rate=0.01))
    assert (run.recorded, (tmp_path / "runs").exists()) == ([0, 9], False)
    assert "the script logs its graphs itself" in run.err
