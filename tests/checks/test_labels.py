"""What the labels teach a model of tokens, and a policy whose advantages are all zero."""

import itertools
import random
import re
import types

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.rnn import pad_sequence

from fairseq_graphlog import record, watch
from fairseq_graphlog._training import beside

PAD, STOP, TURN_END, WORDS = 0, 1, 2, 40


class Model(nn.Module):
    def __init__(self, stops=STOP):
        super().__init__()
        self.embed, self.head = nn.Embedding(WORDS, 8), nn.Linear(8, WORDS)
        self.generation_config = types.SimpleNamespace(eos_token_id=stops)

    def forward(self, input_ids, attention_mask=None):
        return self.head(self.embed(input_ids))


@pytest.fixture(autouse=True)
def _seeded():
    random.seed(0)


def batch(end=(STOP,), pad=PAD, size=8, width=None):
    rows = [[*random.sample(range(3, WORDS), random.randint(4, 12)), *end] for _ in range(size)]
    tokens = pad_sequence(list(map(torch.tensor, rows)), True, pad)
    tokens = F.pad(tokens, (0, (width or tokens.shape[1]) - tokens.shape[1]), value=pad)
    return tokens, torch.arange(tokens.shape[1]) < torch.tensor(list(map(len, rows)))[:, None]


def loss_of(logits, labels, **options):
    return F.cross_entropy(logits.flatten(0, 1), labels.flatten(), **options)


def next_token(model, tokens, mask, counted=None):
    labels = tokens.masked_fill(~(mask if counted is None else counted), -100)
    return loss_of(model(tokens, attention_mask=mask)[:, :-1], labels[:, 1:])


def masked_later(model, x, mask):
    losses = loss_of(model(x)[:, :-1], x[:, 1:], reduction="none")
    return (losses * mask[:, 1:].flatten()).mean()


def reinforce(model, x, _):
    losses = loss_of(model(x[:, :-1]), x[:, 1:], reduction="none")
    return (losses * torch.randn_like(losses)).mean()


def two_heads(model, x, mask):
    logits = model(x[:, :-2])
    return loss_of(logits, x[:, 1:-1], ignore_index=PAD) + loss_of(
        logits, x[:, 2:], ignore_index=PAD
    )


WEIGHTS = (torch.arange(WORDS) != PAD).float()
TWICE, PADDING = "shifted twice", "lie on padding"
LOSSES = {
    "plain": (next_token, None),
    "twice": (lambda m, x, _: loss_of(m(x[:, :-1])[:, :-1], x[:, 2:], ignore_index=PAD), TWICE),
    "twice, time first": (lambda m, x, _: loss_of(m(x.T[:-2]), x.T[2:], ignore_index=PAD), TWICE),
    "time first": (lambda m, x, _: loss_of(m(x.T[:-1]), x.T[1:], ignore_index=PAD), None),
    "a prefix": (lambda m, x, _: loss_of(m(x[:, :-1])[:, 1:], x[:, 2:], ignore_index=0), None),
    "a second head looks further": (two_heads, None),
    "padding, by its mask": (lambda m, x, mask: next_token(m, x, mask, x >= 0), PADDING),
    "padding, without a mask": (lambda m, x, _: loss_of(m(x[:, :-1]), x[:, 1:]), PADDING),
    "on the left": (lambda m, x, _: loss_of(m(x.flip(1)[:, :-1]), x.flip(1)[:, 1:]), PADDING),
    "padding of a tagger": (lambda m, x, mask: loss_of(m(x), x % 5 * mask), PADDING),
    "it has no weight": (lambda m, x, _: loss_of(m(x[:, :-1]), x[:, 1:], weight=WEIGHTS), None),
    "by gather": (lambda m, x, _: -m(x[:, :-1]).gather(2, x[:, 1:, None]).mean(), PADDING),
    "a policy's samples": (reinforce, None),
    "padding is masked later": (masked_later, None),
    "only the source is padded": (lambda m, x, _: loss_of(m(x), torch.randint_like(x, 9)), None),
}  # fmt: skip


@pytest.mark.parametrize(("loss", "words"), LOSSES.values(), ids=LOSSES)
def test_labels_of_one_step(loss, words):
    model, data = Model(), batch(width=24)
    with record(model) as recording:
        loss(model, *data).backward()
    found = [(x.kind, x.level, words in x.message) for x in recording.graph.findings]
    assert found == [("bad target", "warning", True)] * bool(words)


def test_the_summary_says_what_is_taught():
    model, tokens = Model(), torch.tensor([[5, 6, 7, STOP, PAD], [8, 9, PAD, PAD, PAD]])
    with record(model) as recording:
        next_token(model, tokens, tokens != PAD).backward()
    note = "The loss counts 50% of the positions, and 50% of the 2 examples end in a stop token."
    assert note in " ".join(recording.graph.summary().split())


def hidden_stop():
    tokens, mask = batch(pad=STOP)
    return tokens, mask, tokens != STOP


def one_answer():
    tokens, mask = batch(end=())
    return tokens, mask, mask & ~mask.roll(-1, 1) | (mask & (torch.arange(mask.shape[1]) == 11))


def packed():
    tokens = torch.randint(3, WORDS, (8, 12))
    return tokens, tokens > 0


BATCHES = itertools.count()
STOPS = {
    "absent": (lambda: batch(end=()), STOP, "It is absent"),
    "absent, one example at a time": (lambda: batch(end=(), size=1), STOP, "It is absent"),
    "absent, but for the padding": (lambda: batch(end=(), pad=STOP), STOP, "It is absent"),
    "masked as padding": (hidden_stop, STOP, "its label is masked"),
    "another": (lambda: batch(end=[TURN_END]), STOP, "They end in token 2,"),
    "absent only at first": (lambda: batch(end=[STOP] * (next(BATCHES) > 1)), STOP, None),
    "there": (batch, STOP, None),
    "one of several": (lambda: batch(end=[TURN_END]), [STOP, TURN_END], None),
    "before a newline": (lambda: batch(end=[STOP, 9]), STOP, None),
    "packed text": (packed, STOP, None),
    "classes": (one_answer, STOP, None),
    "the model has none": (lambda: batch(end=()), None, None),
    "nor is it in its vocabulary": (lambda: batch(end=()), 50256, None),
}


def test_a_stop_token_counts_however_many_examples_came_before(tmp_path, monkeypatch):
    monkeypatch.setattr(beside, "_MAX_ENDINGS", 8)
    model = Model(STOP)
    optimizer = torch.optim.Adam(model.parameters())
    with watch(tmp_path) as run:
        for update in range(12):
            optimizer.zero_grad()
            next_token(model, *batch(end=[STOP] * (update > 0))).backward()
            optimizer.step()
    assert run.graph.findings == ()


@pytest.mark.parametrize(("data", "stops", "words"), STOPS.values(), ids=STOPS)
def test_a_model_that_is_never_taught_to_stop(data, stops, words, tmp_path, capsys):
    model = Model(stops)
    optimizer = torch.optim.Adam(model.parameters())
    with watch(tmp_path) as run:
        for _ in range(20):
            optimizer.zero_grad()
            next_token(model, *data()).backward()
            optimizer.step()
    assert [(x.kind, x.update) for x in run.graph.findings] == [("bad target", 0)] * bool(words)
    logged = re.findall("WARNING: (.*)", capsys.readouterr().err)
    assert [words in each for each in logged] == [True] * bool(words)
    assert not any("in token" in each.message for each in run.graph.findings)


@pytest.mark.parametrize("penalty", [lambda d: d.exp() - d - 1, torch.square, lambda d: 0 * d])
@pytest.mark.parametrize(("first_reward", "count"), [(99, 1), (2, 0)])
def test_advantages_of_zero_are_blamed_if_they_last(penalty, first_reward, count, tmp_path):
    model, reference = Model(), Model()
    reference.load_state_dict(model.state_dict())
    optimizer = torch.optim.AdamW(model.parameters(), 0.01)
    with watch(tmp_path) as run:
        for update in range(20):
            prompts = torch.randint(WORDS, [4]).repeat_interleave(8)
            with torch.no_grad():
                reply = torch.multinomial(model(prompts).softmax(-1), 1)
                before = reference(prompts).log_softmax(-1).gather(1, reply)
            rewards = (reply % 2 * (update >= first_reward)).float().view(4, 8)
            advantages = (rewards - rewards.mean(1, keepdim=True)).view(-1, 1)
            now = model(prompts).log_softmax(-1).gather(1, reply)
            drift = 0.04 * penalty(before - now)
            optimizer.zero_grad()
            (drift - (now - now.detach()).exp() * advantages).mean().backward()
            optimizer.step()
    found = [each for each in run.graph.findings if each.level == "warning"]
    assert [(x.op, "as advantages are" in x.message) for x in found] == [("mul", True)] * count
