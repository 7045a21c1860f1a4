"""`check_leaks` names each leak where it begins, and is silent on healthy models."""

import copy
import os
import random
import re
import threading
import types

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from fairseq_graphlog import check_leaks
from fairseq_graphlog._capture import settings
from fairseq_graphlog._capture.binding import bind
from fairseq_graphlog._capture.op_writer import OpWriter
from fairseq_graphlog._passes import numerics
from fairseq_graphlog._passes.leaks import search
from fairseq_graphlog._passes.leaks.inputs import BatchSpec, is_mask
from fairseq_graphlog._passes.sandbox import KeyProbe
from fairseq_graphlog._passes.state import ModelState
from fairseq_graphlog._passes.training_call import check_training_call
from tests.support import docs
from tests.support.leak_cases import BOTH, CAUSAL, FINE, LEAKS, PAD, later, net, ragged, tokens

OWN_GENERATOR = random.Random(0)


def check(case):
    if torch.__version__ < "2.2" and next(case.model.parameters()).dtype is torch.float16:
        pytest.skip("this torch has no half precision on a CPU")
    return check_leaks(case.model, case.batch, **case.options)


def warnings(graph):
    return [each for each in graph.findings if each.level == "warning"]


def unchecked(graph):
    return [
        line for line in graph.summary().splitlines() if re.match(r"Not checked: \w+ leak", line)
    ]


@pytest.mark.parametrize("name", LEAKS)
def test_a_leak_is_named_where_it_begins(name):
    case = LEAKS[name](True)
    (found,) = warnings(check(case))
    assert (found.kind, found.module, found.op) == (case.kind, case.module, case.op)


@pytest.mark.parametrize("name", LEAKS)
def test_its_healthy_twin_is_checked_and_passes(name):
    case = LEAKS[name](False)
    graph = check(case)
    assert warnings(graph) == []
    assert f"Checked: {case.kind}" in graph.summary()


@pytest.mark.parametrize("name", FINE)
def test_a_look_alike_passes(name):
    case = FINE[name]()
    graph = check(case)
    assert warnings(graph) == []
    assert len(unchecked(graph)) == 2 - len(case.options)


def test_batch_norm_is_said_to_be_left_out():
    summary = check(FINE["batch_norm_and_dropout"]()).summary()
    assert "Not checked: what batch norm lets through" in summary


def test_the_blamed_node_is_in_the_graph_of_the_batch_as_given():
    graph = check(LEAKS["batch_first_forgotten_in_a_batch_of_one"](True))
    (blamed,) = [node for node in graph._data.nodes if node.causes]
    assert blamed.module == "block.self_attn"
    assert graph.modules["head"].output_shape == (1, 7, 16)


def test_small_samples_find_the_same(monkeypatch):
    monkeypatch.setattr(search, "_MAX_SAMPLE", 20)
    (found,) = warnings(check(LEAKS["no_causal_mask"](True)))
    assert found.module == "second.self_attn"


def test_a_change_in_the_last_chunk_of_a_large_output_counts():
    before = torch.ones(3, 2_000_000)
    after = before.clone()
    after[-1, -1] = 2
    assert numerics.max_difference(before, after) == 0.5


@pytest.mark.parametrize("is_added", [False, True])
@pytest.mark.parametrize("fill", [-100.0, -9999.0, -1e4, -1e9, -torch.inf])
def test_a_mask_in_the_output_neither_hides_a_leak_nor_is_one(fill, is_added):
    def leaking(share):
        def forward(self, text):
            x, is_banned = self.embed(text), torch.arange(16) < 3
            x = x + share * x.mean(1, keepdim=True)
            mask = torch.zeros(16).masked_fill(is_banned, fill)
            return x + mask if is_added else x.masked_fill(is_banned, fill)

        return net(forward)

    found = warnings(check_leaks(leaking(0.01), tokens(), **BOTH))
    assert [(x.kind, x.op) for x in found] == [("future leak", "add"), ("padding leak", "mean")]
    graph = check_leaks(leaking(0), tokens(), **BOTH)
    assert (graph.findings, unchecked(graph)) == ((), [])


@pytest.mark.parametrize("fill", [-100.0, -9999.0, -1e9, -torch.inf])
def test_an_input_is_an_additive_mask_by_the_same_rule(fill):
    assert is_mask(torch.zeros(7, 7).masked_fill(later(7), fill))
    assert not is_mask(torch.randn(7, 7).masked_fill(later(7), fill))


@pytest.mark.parametrize("make", [np.random.default_rng, np.random.RandomState])
def test_noise_from_a_generator_of_the_models_own_is_no_leak(make):
    def forward(self, text):
        noise = self.generator.random((*text.shape, 1))
        return self.embed(text) + 0.01 * torch.tensor(noise).float()

    graph = check_leaks(net(forward, generator=make(0)), ragged(lengths=(2, 5, 7)), **BOTH)
    assert (graph.findings, unchecked(graph)) == ((), [])


def test_everything_is_put_back():
    def forward(self, text):
        self.calls += 1
        self.head.bias.data.add_(1)
        x = self.embed(text.clamp_(max=30)) + random.random()
        return self.head(F.dropout(x, 0.1)).flip(0, 1) * self.calls

    model = net(forward, frozen=nn.Dropout().eval())
    model.register_buffer("calls", torch.zeros(()))
    text = ragged()
    before = copy.deepcopy((model.state_dict(), text, torch.get_rng_state()))
    python_state = random.getstate()
    assert "batch leak" in [each.kind for each in check_leaks(model, text, **BOTH).findings]
    after = (model.state_dict(), text, torch.get_rng_state())
    torch.testing.assert_close(after, before, rtol=0, atol=0)
    assert random.getstate() == python_state
    assert [each.training for each in model.modules()] == [True, True, True, False]
    assert torch.is_grad_enabled()


def only_seven(self, text):
    assert text.shape[1] == 7, "seven, please"
    return self.embed(text)


@pytest.mark.parametrize(
    ("forward", "kind", "reason"),
    [
        (
            only_seven,
            "padding",
            "on a changed batch the model raised AssertionError at test_leaks.py:",
        ),
        (
            lambda self, text: self.embed(text)[:, 0].sum(),
            "batch",
            "no result could be compared",
        ),
        (
            lambda self, text: self.embed(text)[:, 0],
            "future",
            "no result could be compared",
        ),
        (lambda self, text: self.embed(text) * 0, "future", "the result did not respond"),
        (lambda self, text: self.embed(text) * torch.nan, "padding", "the result is not finite"),
        (lambda self, text: None, "batch", "the model returned no tensor"),
        (
            lambda self, text: (
                F.dropout(self.embed(text.T), 0.5).transpose(0, 1).mT.contiguous()
                * torch.rand(16, text.shape[1])
            ),
            "padding",
            "even in eval mode the model's result varies with the random numbers",
        ),
        (
            lambda self, text: self.embed(text) + 9 * OWN_GENERATOR.random(),
            "batch",
            "even in eval mode the model's result varies from call to call",
        ),
    ],
)
def test_what_could_not_be_checked_is_said(forward, kind, reason, caplog):
    graph = check_leaks(net(forward), tokens(), **BOTH)
    assert warnings(graph) == []
    assert f"Not checked: {kind} leak ({reason}" in graph.summary()
    assert f"Not checked: {kind} leak ({reason}" in caplog.text


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        (
            {"causal": "txt"},
            ValueError,
            "'txt', which is no tensor of the batch; the inputs: text,",
        ),
        ({"causal": True}, TypeError, "causal takes the name of an input, not True"),
        ({"causal": "lengths"}, ValueError, r"needs the shape \[batch, time, ...\] and has \[3\]"),
        ({"causal": "ids"}, ValueError, "fits several inputs"),
        ({"padding": 1}, TypeError, "padding must map the names of inputs to fill values"),
        ({"padding": {"mask": 0}}, ValueError, "padding names 'mask', which is no tensor"),
        ({"padding": {"text": None}}, ValueError, "the fill None, which is no torch.int64"),
        ({"padding": {"text": 0.5}}, ValueError, "the fill 0.5, which is no torch.int64"),
    ],
)
def test_bad_options_are_refused(options, error, message):
    model = net(lambda self, text, lengths, more: self.embed(text))
    more = {"a": {"ids": tokens()}, "b": {"ids": tokens()}}
    with pytest.raises(error, match=message):
        check_leaks(model, (tokens(), torch.tensor([7, 7, 7]), more), **options)


def test_an_input_inside_a_dict_goes_by_its_key():
    model = net(lambda self, batch: self.embed(batch["text"]).flip(1))
    assert [x.kind for x in check_leaks(model, {"text": tokens()}, **CAUSAL).findings] == [
        "future leak"
    ]


def test_one_tensor_may_be_both_tokens_and_labels():
    model = net(lambda self, text, labels: F.cross_entropy(self.embed(text).mT, labels))
    text = tokens() % 16
    padding = {"text": PAD, "labels": -100}
    graph = check_leaks(model, {"text": text, "labels": text}, padding=padding)
    assert warnings(graph) == []
    assert "Checked: padding leak" in graph.summary()


def test_the_example_in_the_docs_runs(capsys):
    (example,) = docs.blocks(docs.page("docs/guides/check.md"))
    exec(example, {})
    assert capsys.readouterr().out.count("\nChecked: ") == 3


def test_the_models_own_error_is_raised():
    model = net(only_seven)
    with pytest.raises(AssertionError, match="seven, please"):
        check_leaks(model, tokens(length=5))
    assert model.training


@pytest.mark.parametrize(
    ("pack", "words"),
    [
        (lambda good, bad: bad, "the output"),
        (lambda good, bad: (bad, good), "`output[0]`"),
        (lambda good, bad: (good, {"attn": [bad]}), "`output[1]['attn'][0]`"),
    ],
)
def test_the_message_names_the_output_that_changed(pack, words):
    model = net(lambda self, text: pack(self.embed(text), self.embed(text).flip(0)))
    (found,) = warnings(check_leaks(model, tokens()))
    assert words in found.message


def test_a_layer_that_only_some_passes_run_does_not_shift_the_others():
    def forward(self, text):
        x = self.embed(text)
        for layer in [self.spare, self.head] if text.shape[1] > 7 else [self.head]:
            y = layer(x)
        return y - y.mean(1, keepdim=True)

    model = net(forward, spare=nn.Linear(16, 16))
    (found,) = warnings(check_leaks(model, tokens(), padding={"text": PAD}))
    assert (found.module, found.op) == ("", "mean")


@pytest.mark.parametrize(
    ("pack", "found"),
    [
        (lambda logits, last: (logits, last), ("info", "gru")),
        (lambda logits, last: (last[0], logits), ("info", "gru")),
        (lambda logits, last: (logits[:, -1], logits), ("warning", "getitem")),
        (lambda logits, last: (logits, logits.mean(1)), ("info", "mean")),
        (lambda logits, last: (logits.mean(1), logits), ("warning", "mean")),
    ],
)
def test_padding_that_changes_only_a_secondary_output_is_info(pack, found):
    def forward(self, text):
        states, last = self.gru(self.embed(text))
        return pack(self.head(states), last)

    graph = check_leaks(net(forward, gru=nn.GRU(16, 16, batch_first=True)), tokens(), **BOTH)
    assert [(x.kind, x.level, x.op) for x in graph.findings] == [("padding leak", *found)]


def test_a_state_hides_neither_a_leak_nor_an_input_that_could_not_be_padded():
    def forward(self, text, more):
        x = self.embed(text)
        return x + self.embed(more).mean(1, keepdim=True), x[:, -1]

    def fixed(self, text, more):
        return forward(self, text, more.view(len(more), 4))

    batch, padding = (tokens(), tokens(length=4)), {"text": PAD, "more": PAD}
    assert [x.op for x in warnings(check_leaks(net(forward), batch, padding=padding))] == ["mean"]
    graph = check_leaks(net(fixed), batch, padding=padding)
    assert [x.level for x in graph.findings] == ["info"]
    assert "Not checked: padding leak (for `more`" in graph.summary()


@pytest.mark.parametrize("name", ["mamba", "rwkv"])
def test_the_cache_of_a_recurrent_language_model_is_no_leak(name):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 8, "num_hidden_layers": 2, "vocab_size": 40}
    config = transformers.AutoConfig.for_model(name, **sizes)
    model = transformers.AutoModelForCausalLM.from_config(config)
    graph = check_leaks(model, {"input_ids": tokens()}, padding={"input_ids": PAD})
    assert [(x.kind, x.level) for x in graph.findings] == [("padding leak", "info")]
    assert "Checked: padding leak" in graph.summary()


@pytest.mark.parametrize(
    ("forward", "level", "op"),
    [
        (lambda self, x: self.head(x).softmax(0), "warning", "softmax"),
        (lambda self, x: (self.head(x), x.softmax(0)), "info", "softmax"),
        (lambda self, x: F.batch_norm(x, None, None, training=True), "info", "batch_norm"),
        (lambda self, x: (x @ self.head(x).T).logsumexp(1), "info", "logsumexp"),
    ],
)
def test_under_check_a_leak_that_may_be_intended_is_info(forward, level, op):
    model = net(forward)
    call = bind(model, torch.randn(5, 16), None)
    found, _ = check_training_call(model, call, lambda inputs: BatchSpec(None, {}))
    assert [(x.finding.level, x.finding.op) for x in found] == [(level, op)]


@pytest.mark.parametrize(
    ("is_text", "pools", "found"),
    [
        (False, False, ("info", "conv1d")),
        (True, False, ("warning", "conv1d")),
        (False, True, ("warning", "mean")),
    ],
)
def test_under_check_a_convolution_may_read_the_padding_of_frames(is_text, pools, found):
    def forward(self, x):
        x = self.conv(self.head(self.embed(x) if is_text else x).mT).mT
        return x - x.mean(1, keepdim=True) if pools else x

    model = net(forward, conv=nn.Conv1d(16, 16, 3, padding=1))
    call = bind(model, tokens() if is_text else torch.randn(3, 7, 16), None)
    ((leak, *_),), _ = check_training_call(model, call, lambda inputs: BatchSpec(None, {"x": 0}))
    assert (leak.level, leak.op) == found


def test_the_passes_are_not_timed():
    graph = check(FINE["scores_of_all_pairs"]())
    assert graph.modules[""].forward_ms is None
    assert "times" not in graph.summary()


def test_a_leak_in_a_call_too_long_to_record_is_still_found(monkeypatch):
    monkeypatch.setattr(settings, "MAX_OPS", 2)
    (found,) = warnings(check(LEAKS["mask_off_by_one"](True)))
    assert (found.kind, found.op) == ("future leak", "")


class Refuses:
    def __init__(self, text):
        self.text, self.calls = text, []

    def __deepcopy__(self, memo):
        raise NotImplementedError


class RefusingDict(dict):
    __reduce_ex__ = None


@pytest.mark.parametrize(
    ("wrap", "unwrap"),
    [
        (lambda text: [text, threading.Lock()], lambda batch: batch[0]),
        (lambda text: {"text": text, "more": (x for x in ())}, lambda batch: batch["text"]),
        (lambda text: types.SimpleNamespace(text=text, library=torch), lambda batch: batch.text),
        (lambda text: types.MappingProxyType({"text": text}), lambda batch: batch["text"]),
        (lambda text: RefusingDict(text=text), lambda batch: batch["text"]),
        (Refuses, lambda batch: batch.text),
    ],
)
def test_a_batch_that_deepcopy_refuses_is_checked(wrap, unwrap):
    model = net(lambda self, batch: self.embed(unwrap(batch).clamp_(max=30)).flip(0))
    text = tokens()
    before = text.clone()
    assert [each.kind for each in warnings(check_leaks(model, (wrap(text),)))] == ["batch leak"]
    assert torch.equal(text, before)


def test_a_cache_that_cannot_be_copied_is_put_back():
    def forward(self, text, cache):
        cache.calls.append(text)
        return self.embed(text) * len(cache.calls)

    cache = Refuses(None)
    assert "Checked: batch leak" in check_leaks(net(forward), (tokens(), cache)).summary()
    assert cache.calls == []


@pytest.mark.parametrize(
    ("owner", "name"),
    [
        (KeyProbe, "__init__"),
        (KeyProbe, "on_tensor"),
        (OpWriter, "after_op"),
        (ModelState, "before_write"),
        (ModelState, "restore"),
    ],
)
@pytest.mark.parametrize("size", [1, 3])
def test_a_fault_of_ours_in_any_pass_is_raised(monkeypatch, owner, name, size):
    def forward(self, text):
        passes.append(text)
        return self.embed(text).mul_(2)[:, :7] + self.place.weight[: text.shape[1]].view(7, 16)

    def faulty(*args):
        if len(passes) > sound_passes:
            raise ZeroDivisionError
        return original(*args)

    # It takes one length only, and so goes through every retry.
    model, passes, original = net(forward, place=nn.Embedding(7, 16)), [], getattr(owner, name)
    check_leaks(model, tokens(size), **BOTH)
    monkeypatch.setattr(owner, name, faulty)
    for sound_passes in range(len(passes) - 1):  # noqa: B007 - `faulty` reads it
        passes.clear()
        with pytest.raises((ZeroDivisionError, RuntimeError), match=r"^$|failed"):
            check_leaks(model, tokens(size), **BOTH)


def test_a_fault_in_the_search_for_the_first_op_is_raised(monkeypatch):
    monkeypatch.setattr(search, "sample_of", lambda *args: 1 / 0)
    with pytest.raises(RuntimeError, match="the probe that follows each op"):
        check(LEAKS["no_causal_mask"](True))


@pytest.mark.full
@pytest.mark.parametrize(
    ("name", "kind", "causal"),
    [
        ("distilbert/distilgpt2", "AutoModelForCausalLM", "input_ids"),
        ("google-t5/t5-small", "AutoModelForSeq2SeqLM", "decoder_input_ids"),
        ("distilbert/distilbert-base-uncased", "AutoModelForMaskedLM", None),
    ],
)
def test_pretrained_models_pass_until_their_mask_is_taken(name, kind, causal):
    transformers = pytest.importorskip("transformers")
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(name)
        model = getattr(transformers, kind).from_pretrained(name)
    except OSError as error:
        if os.environ.get("CI"):
            raise
        pytest.skip(f"the weights cannot be had: {error}")
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    texts = ["The graph shows where a leak begins, and why.", "Padding must not matter.", "Fine."]
    batch = dict(tokenizer(texts, padding=True, return_tensors="pt"))
    batch.pop("token_type_ids", None)
    padding = {"input_ids": tokenizer.pad_token_id, "attention_mask": 0}
    if causal == "decoder_input_ids":
        batch[causal] = F.pad(batch["input_ids"][:, :6], (1, 0))

    graph = check_leaks(model, batch, causal=causal, padding=padding)
    assert warnings(graph) == []
    assert len(unchecked(graph)) == (causal is None)

    if causal != "input_ids":  # the encoder looks both ways
        del batch["attention_mask"], padding["attention_mask"]
        graph = check_leaks(model, batch, causal="input_ids", padding=padding)
        found = {each.kind: each.module for each in warnings(graph)}
        assert found.keys() == {"future leak", "padding leak"}
        assert all(".0." in module for module in found.values()), found


def test_a_state_beside_a_correct_loss_is_info():
    def forward(self, text):
        states, last = self.gru(self.embed(text))
        return states[text != PAD].square().mean(), last

    model = net(forward, embed=nn.Embedding(50, 8), gru=nn.GRU(8, 8, batch_first=True))
    graph = check_leaks(model, torch.randint(2, 50, (4, 6)), padding={"text": PAD})
    assert [(each.kind, each.level) for each in graph.findings] == [("padding leak", "info")]
