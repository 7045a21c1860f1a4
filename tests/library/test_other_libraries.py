"""Real models from torch.distributions, Pyro and transformers."""

import pytest
import torch
from tensorboardX import SummaryWriter
from torch import distributions, nn

from fairseq_graphlog import add_graph, record, trace
from tests.support.events import drawn, only_graph
from tests.support.models import net, rows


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


@pytest.mark.parametrize(("rate", "kinds"), [(0.1, ["wrong mode"]), (0.0, [])])
def test_fairseqs_dropout_is_known_though_it_calls_none_in_eval_mode(rate, kinds):
    layer = pytest.importorskip("fairseq.modules.fairseq_dropout").FairseqDropout
    for kind in (layer, type("Subclass", (layer,), {})):
        model = torch.nn.Sequential(torch.nn.Linear(4, 4), kind(rate)).eval()
        with record(model) as recording:
            model(torch.randn(3, 4)).sum().backward()
        assert [each.kind for each in recording.graph.findings] == kinds
