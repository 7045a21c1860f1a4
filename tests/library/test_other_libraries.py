"""Real models from torch.distributions, Lightning, Pyro and transformers."""

import importlib

import pytest
import torch
from tensorboardX import SummaryWriter
from torch import distributions, nn

from fairseq_graphlog import add_graph, trace
from tests.support.events import drawn, only_graph, run_graphs
from tests.support.models import line_of, net, place_of, rows


def assert_whole(graph, model):
    reaches_output = graph.upstream(*graph.scope("output"))
    assert {graph.parameters[name] for name, _ in model.named_parameters()} <= reaches_output


def test_a_mixture_head():
    def forward(self, x):
        components = distributions.Normal(self.means(x), self.scales(x).exp())
        return distributions.MixtureSameFamily(
            distributions.Categorical(logits=self.mix(x)), components
        )

    model = net(forward, "mix", "means", "scales")
    graph = drawn(trace(model, rows()))
    assert_whole(graph, model)
    assert not graph.reaches("scales", "means")
    assert "scales/linear" not in graph.upstream("output/_component_distribution/loc")


def test_a_transformers_model():
    transformers = pytest.importorskip("transformers")
    config = transformers.GPT2Config(n_layer=2, n_head=2, n_embd=8, vocab_size=20, n_positions=8)
    model = transformers.GPT2LMHeadModel(config)
    ids = torch.randint(20, (2, 5))
    batch = transformers.BatchEncoding({"input_ids": ids, "labels": ids.clone()})
    graph = drawn(trace(model, batch))
    assert_whole(graph, model)
    assert {"input/input_ids", "input/labels"} <= graph.upstream("output/loss")
    assert "input/labels" not in graph.upstream("output/logits")
    assert graph.flows("transformer.h.0", "transformer.h.1")
    assert graph.cyclic_scopes() == set()


@pytest.fixture
def guide():
    pyro = pytest.importorskip("pyro")
    pyro.clear_param_store()

    def model(x):
        weights = pyro.sample("weights", pyro.distributions.Normal(x.new_zeros(4), 1).to_event(1))
        pyro.sample("y", pyro.distributions.Normal(x @ weights, 1).to_event(1), obs=x[:, 0])

    return pyro.infer.autoguide.AutoIAFNormal(model)


def test_a_pyro_guide_that_makes_its_parameters_on_first_use(guide):
    graph = drawn(trace(guide, rows()))
    assert list(guide.parameters())
    assert_whole(graph, guide)
    assert "output/weights" in graph.nodes


def test_a_pyro_guide_is_told_which_parameters_are_on_the_wrong_device(guide, tmp_path, caplog):
    # The flow is made on the default device, whichever device the data is on.
    def forward(self, x):
        return torch.cat([self.a(x)[0], self.guide(torch.ones(3, 4))["weights"]])

    model = net(forward, a=nn.Linear(4, 4, device="meta"), guide=guide)
    with SummaryWriter(str(tmp_path)) as writer, pytest.raises(RuntimeError, match="device"):
        add_graph(writer, model, rows())
    (message,) = caplog.messages
    assert "The rest is on meta, but guide." in message
    assert ".arn.layers.1.weight is on cpu" in message
    assert only_graph(tmp_path).with_status("failed") == {"cat"}


def training_step(self, batch, index):
    h = self(batch)
    if self.fault == "detach":
        h = h.detach()  # cut
    if self.fault == "shape":
        h = h.view(7)  # crash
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
            return torch.optim.Adam(self.parameters())

    Module.training_step = training_step
    torch.manual_seed(0)
    return Module()


def fit(lightning, module, folder, watched=True):
    callback = importlib.import_module("fairseq_graphlog.lightning").GraphLogCallback()
    data = [{"camera": {"pixels": torch.randn(4)}, "label": torch.randn(4)} for _ in range(6)]
    trainer = lightning.Trainer(
        logger=lightning.loggers.TensorBoardLogger(folder) if folder else False,
        callbacks=[callback] if watched else [],
        max_epochs=2,
        accelerator="cpu",
        enable_checkpointing=False,
        enable_progress_bar=False,
    )
    trainer.fit(module, torch.utils.data.DataLoader(data, batch_size=3))
    return [each.tolist() for each in module.parameters()]


def warnings_of(caplog):
    return [
        r.message
        for r in caplog.records
        if (r.name, r.levelname) == ("fairseq_graphlog", "WARNING")
    ]


def test_the_callback_logs_the_first_step_and_changes_no_bit(lightning, tmp_path, caplog):
    module = lightning_module(lightning)
    weights = fit(lightning, module, tmp_path / "on")
    assert weights == fit(lightning, lightning_module(lightning), tmp_path / "off", watched=False)
    graph = only_graph(tmp_path / "on")
    assert_whole(graph, module)
    assert {"input/batch/camera/pixels", "input/batch/label"} <= graph.upstream("output/loss")
    assert not graph.of_type("addcdiv_")  # the optimizer is no part of the model
    assert warnings_of(caplog) == []


def test_the_callback_gives_the_findings(lightning, tmp_path, caplog):
    fit(lightning, lightning_module(lightning, "detach"), tmp_path / "cut")
    with pytest.raises(RuntimeError, match="invalid for input"):
        fit(lightning, lightning_module(lightning, "shape"), tmp_path / "crash")
    cut, crash = warnings_of(caplog)
    assert cut.endswith(f"`detach` at {place_of(training_step, '# cut')}")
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
