"""The checks of a recorded step also work in a real training job."""

USER_DIR = """
import torch
import fairseq_graphlog
from fairseq.models import register_model, register_model_architecture
from fairseq.models.transformer import TransformerModel, base_architecture


@register_model("careless")
class Careless(TransformerModel):
    def __init__(self, *args):
        super().__init__(*args)
        self.extra = [torch.nn.LayerNorm(len(self.decoder.dictionary))]

    def train(self, mode=True):
        return super().train(False)

    def forward(self, *args, **kwargs):
        logits, more = super().forward(*args, **kwargs)
        logits.clamp(-30, 30)
        return self.extra[0](logits).softmax(-1), more


register_model_architecture("careless", "careless_base")(base_architecture)
"""


def test_four_silent_bugs_in_one_model(fairseq, tmp_path):
    package = tmp_path / "careless_models"
    package.mkdir()
    (package / "__init__.py").write_text(USER_DIR)
    flags = ["--user-dir", package, "--arch", "careless_base", "--log-graph"]
    run = fairseq.train("transformer", *flags).succeeded()
    held, twice, discarded, mode = run.stored_warnings
    assert run.warnings == [each.message for each in run.stored_warnings]
    assert (held.kind, held.affected) == ("not optimized", ("extra[0].weight", "extra[0].bias"))
    assert (twice.kind, twice.op, twice.source) == ("softmax twice", "softmax", "__init__.py:20")
    assert (discarded.kind, discarded.op) == ("discarded", "clamp")
    assert discarded.source == "__init__.py:19"
    assert (mode.kind, mode.module) == ("wrong mode", "")
