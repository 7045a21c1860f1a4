"""The leak search of `check`, on the calls that it sees in a script's training steps."""

import copy
import sys

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from fairseq_graphlog._capture.scopes.inventory import Models
from fairseq_graphlog._capture.settings import Settings
from fairseq_graphlog._passes.leaks import modes
from fairseq_graphlog._session import Session
from fairseq_graphlog._training.script.leaks import LeakSearch
from tests.support.leak_cases import attend, later, net, tokens

BATCH, FUTURE, PADDING = "batch leak", "future leak", "padding leak"


class Searched:
    """Records each of these functions, which return a loss, as a micro-batch, and then searches."""

    def __init__(self, model, *steps):
        search = LeakSearch()
        for step in steps:
            session = Session(model, Settings(extra_probes=(search.probe,)))
            session.start(sys._getframe())
            try:
                step().backward()
                assert not session.stop_recording().gaps
            finally:
                session.close()
        found, coverage = search.run()
        self.findings = [each.finding for each in found]
        self.warnings = [(x.kind, x.op) for x in self.findings if x.level == "warning"]
        self.checked = {each.what for each in coverage if each.is_checked}
        self.open = {each.what: each.detail for each in coverage if each.is_open}


def language_model(forward, **parts):
    return net(forward, head=nn.Linear(16, 40), **parts)


def mixed(x, ahead=0):
    return x + attend(x, later(x.shape[1], 1 + ahead))


def entropy(logits, targets):
    return F.cross_entropy(logits.flatten(0, 1), targets.flatten())


def on_next_tokens(model):
    text = tokens(3, 10)
    return Searched(model, lambda: entropy(model(text[:, :-1]), text[:, 1:]))


class Fused(torch.autograd.Function):
    """Writes its result where no op can be seen, as a kernel does."""

    @staticmethod
    def forward(ctx, x, weight, targets):
        ctx.save_for_backward(x, weight)
        loss = torch.zeros(())
        loss.numpy()[...] = (x.detach().numpy() @ weight.detach().numpy().T).std()
        return loss

    @staticmethod
    def backward(ctx, gradient):
        return (*map(torch.ones_like, ctx.saved_tensors), None)


def chunked(self, x, y):
    pairs = zip(x.flatten(0, 1).split(4), y.flatten().split(4))
    return sum(F.cross_entropy(self.head(part), targets) for part, targets in pairs)


LOSSES = {
    "plain": lambda self, x, y: entropy(self.head(x), y),
    "by hand": lambda self, x, y: -(self.head(x).log_softmax(2) * F.one_hot(y, 40)).sum(),
    "for each token": lambda self, x, y: F.cross_entropy(self.head(x).mT, y, reduction="none"),
    "chunked": chunked,
    "chunked in time": lambda self, x, y: sum(
        entropy(self.head(a), b) for a, b in zip(x.split(4, 1), y.split(4, 1))
    ),
    "fused": lambda self, x, y: Fused.apply(x.flatten(0, 1), self.head.weight, y.flatten()),
    "beside a state": lambda self, x, y: (entropy(self.head(x), y), x[:, -1]),
    "with a penalty": lambda self, x, y: entropy(self.head(x), y) + x.mean(0).square().sum(),
}


@pytest.mark.parametrize("ahead", [0, 1])
@pytest.mark.parametrize("name", LOSSES)
def test_a_model_that_shifts_its_input_and_returns_its_loss(name, ahead):
    def forward(self, text):
        return LOSSES[name](self, mixed(self.embed(text[:, :-1]), ahead), text[:, 1:])

    def step():
        result = model(tokens(3, 10))
        return result[0] if isinstance(result, tuple) else result.sum()

    model = language_model(forward)
    found = Searched(model, step)
    assert [x.kind for x in found.findings] == [FUTURE] * ahead
    assert (found.checked, list(found.open)) == ({BATCH, FUTURE}, [PADDING])


def test_a_state_beside_the_loss_is_no_padding_leak():
    def forward(self, text, keep):
        states, last = self.gru(self.embed(text))
        return (self.head(states).square() * keep[..., None]).sum(), last

    model = net(forward, gru=nn.GRU(16, 16, batch_first=True))
    keep = torch.arange(7) < torch.tensor([[7], [5], [3]])
    found = Searched(model, lambda: model(tokens() * keep, keep)[0])
    assert (found.findings, found.checked) == ([], {BATCH, PADDING})


def test_a_small_term_of_the_loss_does_not_take_the_place_of_the_result():
    def forward(self, text):
        x = self.embed(text)
        return self.head(mixed(x, 9)), x.square().mean()

    model, text = language_model(forward), tokens(3, 10)
    found = Searched(model, lambda: entropy(model(text[:, :-1])[0], text[:, 1:]))
    assert [kind for kind, _ in found.warnings] == [FUTURE]


@pytest.mark.parametrize(("is_last", "level"), [(True, "info"), (False, "warning")])
def test_a_loss_may_compare_examples(is_last, level):
    def forward(self, x):
        z = self.head(x)
        return F.mse_loss(z - z.mean(0) if is_last else self.head(z - z.mean(0)), x)

    model = net(forward, main_input_name="x")
    found = Searched(model, lambda: model(torch.randn(5, 16)))
    assert [(x.kind, x.level) for x in found.findings] == [(BATCH, level)]


MASKS = {
    "ones": (lambda real: real.long(), lambda mask: mask[:, None] == 0),
    "true at padding": (lambda real: ~real, lambda mask: mask[:, None]),
    "added": (lambda real: (real.float() - 1) * 1e9, lambda mask: mask[:, None] < 0),
    "to broadcast": (lambda real: real[:, None], lambda mask: ~mask),
}


@pytest.mark.parametrize("is_used", [True, False])
@pytest.mark.parametrize("left", [False, True])
@pytest.mark.parametrize("name", MASKS)
def test_a_mask_shows_the_padding(name, left, is_used):
    def forward(self, text, shown, places, labels):
        x = self.embed(text) + self.place(places)
        return entropy(self.head(attend(x, MASKS[name][1](shown) & is_used)), labels)

    real = torch.arange(7) < torch.tensor([[7], [5], [3]])
    real = real.flip(1) if left else real
    labels = tokens().masked_fill(~real, -100)
    batch = tokens() * real, MASKS[name][0](real), real.cumsum(1), labels
    model = language_model(forward, place=nn.Embedding(8, 16))
    found = Searched(model, lambda: model(*batch))
    assert [kind for kind, _ in found.warnings] == [PADDING] * (not is_used)
    assert found.checked == {BATCH, PADDING}


@pytest.mark.parametrize("lengths", [(7, 7, 7), (7, 5, 3)])
@pytest.mark.parametrize("is_attended", [True, False])
def test_without_a_pad_token_only_its_use_tells_a_mask(is_attended, lengths):
    def forward(self, text, flags):
        x = self.embed(text)
        return self.head(attend(x, flags[:, None]) if is_attended else x + self.embed(flags.long()))

    model, text = language_model(forward), tokens(3, 8)
    flags = torch.arange(7) >= torch.tensor(lengths)[:, None]
    found = Searched(model, lambda: entropy(model(text[:, :-1], flags), text[:, 1:]))
    assert (PADDING in found.checked) == is_attended
    assert PADDING not in dict(found.warnings)


@pytest.mark.parametrize(("passes_mask", "level"), [(True, "info"), (False, "warning")])
def test_a_stock_model_that_reads_padding_in_spite_of_its_mask(passes_mask, level):
    def forward(self, text, mask):
        return self.bert(text, mask if passes_mask else None)[0]

    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 16, "embedding_size": 16, "intermediate_size": 16, "vocab_size": 40}
    config = transformers.ConvBertConfig(num_hidden_layers=1, num_attention_heads=2, **sizes)
    model = net(forward, bert=transformers.ConvBertModel(config))
    real = torch.arange(7) < torch.tensor([[7], [5], [3]])
    found = Searched(model, lambda: model(tokens() * real, real.long()).square().sum())
    assert [(x.kind, x.level) for x in found.findings] == [(PADDING, level)]


@pytest.mark.parametrize("is_pooled", [False, True])
def test_a_mask_that_the_model_makes_of_its_tokens(is_pooled):
    def forward(self, text):
        x = self.embed(text)
        x = self.attention(x, x, x, key_padding_mask=text == 0)[0]
        return self.head(x.mean(1) if is_pooled else x[:, 0])

    model = language_model(forward, attention=nn.MultiheadAttention(16, 2, batch_first=True))
    text = tokens() * (torch.arange(7) < torch.tensor([[7], [5], [3]]))
    found = Searched(model, lambda: model(text).square().sum())
    assert (found.warnings, PADDING in found.checked) == ([(PADDING, "mean")] * is_pooled, True)


def test_a_product_with_a_mask_is_no_gate():
    model = language_model(lambda self, text, real: self.head(self.embed(text) * real[..., None]))
    real = torch.arange(7) < torch.tensor([[7], [5], [3]])
    assert Searched(model, lambda: model(tokens() * real, real).sum()).checked == {BATCH, PADDING}


def test_a_model_that_adds_its_results_to_its_batch():
    def forward(self, batch):
        batch["scores"] = self.head(self.embed(batch["text"]))
        return batch

    model, text = language_model(forward), tokens(3, 10)
    found = Searched(model, lambda: entropy(model({"text": text[:, :-1]})["scores"], text[:, 1:]))
    assert (found.findings, found.checked) == ([], {BATCH, FUTURE})


def test_a_prompt_may_look_ahead():
    def forward(self, text):
        hidden = later(text.shape[1]) & (torch.arange(text.shape[1]) > 10)
        return self.head(attend(self.embed(text), hidden))

    model, text = language_model(forward), tokens(3, 16)
    labels = text.masked_fill(torch.arange(16) <= 10, -100)
    found = Searched(model, lambda: entropy(model(text)[:, :-1], labels[:, 1:]))
    assert (found.findings, FUTURE in found.checked) == ([], True)


def test_next_tokens_that_are_only_embedded_make_no_input_causal():
    def forward(self, text):
        return entropy(self.head(self.embed(text[:, 1:])), text[:, :-1])

    model = language_model(forward)
    model.main_input_name = "text"
    found = Searched(model, lambda: model(tokens()))
    assert (found.findings, found.checked) == ([], {BATCH})


def test_a_source_that_is_copied_is_not_the_causal_input():
    def forward(self, source, target):
        return self.head(mixed(self.embed(target)) + self.embed(source).mean(1, keepdim=True))

    model, text = language_model(forward), tokens()
    found = Searched(model, lambda: entropy(model(text, text[:, :-1]), text[:, 1:]))
    assert (found.findings, FUTURE in found.checked) == ([], True)


def zeroed(module, value=0.0):
    nn.init.constant_(module.weight, value)
    return module


GATES = {
    "a scalar": (lambda: nn.Parameter(torch.zeros(())), lambda gate, x: gate.tanh() * x),
    "a scale": (lambda: nn.Parameter(torch.full((16,), 1e-6)), lambda gate, x: gate * x),
    "a projection": (lambda: zeroed(nn.Linear(16, 16)), lambda gate, x: gate(x)),
    "a norm": (lambda: zeroed(nn.LayerNorm(16)), lambda gate, x: gate(x)),
    "a modulation": (
        lambda: zeroed(nn.Linear(16, 16, bias=False)),
        lambda gate, x: gate(torch.ones(16)) * x,
    ),
}


@pytest.mark.parametrize("ahead", [0, 1])
@pytest.mark.parametrize("name", GATES)
def test_a_gate_at_zero_is_opened_and_restored(name, ahead):
    def forward(self, text):
        x = self.embed(text)
        return self.head(x + apply(self.gate, mixed(x, ahead)))

    make, apply = GATES[name]
    model = language_model(forward, gate=make())
    before = copy.deepcopy(model.state_dict())
    found = on_next_tokens(model)
    assert [x.kind for x in found.findings] == [FUTURE] * ahead
    assert found.checked == {BATCH, FUTURE}
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


@pytest.mark.parametrize("factor", [0.0, torch.tensor(-12.0).sigmoid()])
def test_what_is_behind_any_other_gate_is_left_open(factor):
    def forward(self, text):
        x = self.embed(text)
        return self.head(x + factor * self.branch(mixed(x, 9)))

    found = on_next_tokens(language_model(forward, branch=nn.Linear(16, 16)))
    assert found.open["leaks in branch"] == "a factor near zero hides it"
    assert found.checked == {f"{BATCH} outside branch", f"{FUTURE} outside branch"}


@pytest.mark.parametrize(
    ("normed", "has_other_ranks", "op"),
    [
        (lambda self, x: self.norm(x.mT).mT, False, "batch_norm"),
        (lambda self, x: self.norm(x.mT).mT, True, "batch_norm"),
        (lambda self, x: x - x.mean(1, keepdim=True) if self.training else x, False, "sub"),
    ],
)
def test_a_norm_that_mixes_in_training_is_named(normed, has_other_ranks, op, monkeypatch):
    def forward(self, text):
        return self.head(normed(self, F.dropout(self.embed(text), 0.1, self.training)))

    monkeypatch.setattr(modes, "has_other_ranks", lambda: has_other_ranks)
    model = language_model(forward, norm=nn.BatchNorm1d(16))
    found = on_next_tokens(model)
    assert (found.findings, f"in training, `{op}`" in found.open[FUTURE]) == ([], True)
    assert model.norm.num_batches_tracked == (op == "batch_norm")


def test_a_causal_mask_that_only_training_loses():
    def forward(self, text):
        x, mask = self.embed(text), None if self.training else later(text.shape[1])
        return self.head(self.attention(x, x, x, attn_mask=mask)[0])

    attention = nn.MultiheadAttention(16, 2, dropout=0.1, batch_first=True)
    found = on_next_tokens(language_model(forward, attention=attention))
    assert found.warnings == [(FUTURE, "multi_head_attention_forward")]


@pytest.mark.parametrize(
    ("args", "kwargs", "levels"),
    [((True,), {}, []), ((), {"training": True}, []), ((), {"phase": "fit"}, ["info"])],
)
def test_a_mode_that_is_an_argument(args, kwargs, levels):
    def forward(self, x, training=False, phase=""):
        x = self.head(x)
        if training or phase:
            self.centre.lerp_(x.detach().mean(0), 0.1)
        return x - (x.mean(0) if training or phase else self.centre)

    model = net(forward, main_input_name="x")
    model.register_buffer("centre", torch.zeros(16))
    found = Searched(model, lambda: model(torch.randn(5, 16), *args, **kwargs).square().sum())
    assert ([x.level for x in found.findings], found.checked) == (levels, {BATCH})


def test_the_largest_model_that_trains_is_kept_over_all_micro_batches():
    actor = language_model(lambda self, text: self.head(mixed(self.embed(text), 9)))
    critic, unused = nn.Linear(7, 1), nn.Linear(7, 999)
    text = tokens(3, 10)

    def actors():
        return entropy(actor(text[:, :-1]), text[:, 1:])

    def critics():
        text.copy_(tokens(3, 10))  # as a loader does that fills one buffer
        return critic(torch.randn(3, 7)).sum() + unused(torch.randn(3, 7)).detach().sum()

    models = Models({"actor": actor, "critic": critic, "unused": unused})
    found = Searched(models, critics, actors, critics)
    assert [(x.kind, x.module) for x in found.findings] == [(FUTURE, "actor")]
    assert "leaks in critic" in found.open
