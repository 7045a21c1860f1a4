"""Other people's healthy models get no warning, and only short remarks."""

import os

import pytest
import torch
from torch.nn import functional

from fairseq_graphlog import record

_SMALL = {"vocab_size": 60, "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
_DECODER = {**_SMALL, "intermediate_size": 32, "num_key_value_heads": 2, "pad_token_id": 0}
_BART = {"vocab_size": 60, "d_model": 32, "encoder_layers": 2, "decoder_layers": 2}
_T5 = {"vocab_size": 60, "d_model": 32, "d_ff": 32, "num_layers": 2, "decoder_start_token_id": 0}
TINY = {
    "bert": ("AutoModelForMaskedLM", _SMALL),
    "llama": ("AutoModelForCausalLM", _DECODER),
    "mixtral": ("AutoModelForCausalLM", _DECODER),
    "t5": ("AutoModelForSeq2SeqLM", _T5),
}
MORE = {
    **dict.fromkeys(
        ("albert", "roberta", "deberta-v2", "electra", "mpnet", "roformer", "modernbert"),
        ("AutoModelForMaskedLM", {**_SMALL, "pad_token_id": 0}),
    ),
    **dict.fromkeys(
        ("gpt2", "gpt_neox", "opt", "bloom", "falcon", "gemma2", "qwen2", "phi", "mamba", "olmoe"),
        ("AutoModelForCausalLM", _DECODER),
    ),
    "bart": ("AutoModelForSeq2SeqLM", _BART),
    "switch_transformers": ("AutoModelForSeq2SeqLM", {**_T5, "num_decoder_layers": 2}),
}
SENTENCES = ["The cat sat on the mat, and looked at the door.", "It rained all day.", "Yes."]


def findings_of_training(model, loss, steps=2):
    """Return the findings of each step."""
    optimizer = torch.optim.SGD(model.train().parameters(), lr=1e-3)
    found = []
    for _ in range(steps):
        with record(model) as recording:
            optimizer.zero_grad()
            loss().backward()
            optimizer.step()
        assert "The probe" not in recording.graph.summary()
        found.append(recording.graph.findings)
        assert [each.message for each in found[-1] if each.level == "warning"] == []
        assert [each.message for each in found[-1] if len(each.message) > 400] == []
    return found


def tiny(name):
    transformers = pytest.importorskip("transformers")
    head, options = {**TINY, **MORE}[name]
    config = transformers.AutoConfig.for_model(name, **options)
    return getattr(transformers, head).from_config(config)


def on_tokens(model):
    tokens = torch.randint(3, 60, (8, 8))  # as many examples as positions, to tempt `broadcast`
    mask = (torch.arange(8) < torch.arange(1, 9)[:, None]).long()
    return lambda: model(input_ids=tokens, attention_mask=mask, labels=tokens).loss


def on_text(model, name):
    tokenizer = pretrained("AutoTokenizer", name)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    batch = tokenizer(SENTENCES, padding=True, return_tensors="pt")
    tokens, mask = batch["input_ids"], batch["attention_mask"]
    labels = tokens.masked_fill(mask == 0, -100)
    return lambda: model(input_ids=tokens, attention_mask=mask, labels=labels).loss


def on_images(model, size):
    images = torch.randn(2, 3, size, size)
    return lambda: functional.cross_entropy(model(images), torch.tensor([1, 2]))


def downloaded(load, name, **options):
    try:
        return load(name, **options)
    except OSError as error:
        if os.environ.get("CI"):
            raise
        pytest.skip(f"{name} cannot be downloaded: {error!r:.200}")


def pretrained(kind, name):
    return downloaded(getattr(pytest.importorskip("transformers"), kind).from_pretrained, name)


def with_lora(model, layer):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(target_modules=[layer], lora_dropout=0.1)
    return peft.get_peft_model(model, config)


def assert_starts_at_zero(steps):
    (finding,), later = steps
    assert (finding.kind, finding.level, later) == ("zero gradient", "info", ())


@pytest.mark.parametrize("name", [*TINY, *(pytest.param(n, marks=pytest.mark.full) for n in MORE)])
def test_a_new_transformer(name):
    model = tiny(name)
    findings_of_training(model, on_tokens(model), steps=1)


@pytest.mark.parametrize("reentrant", [None, True, False])
def test_lora_on_a_new_transformer(reentrant):
    model = tiny("llama")
    if reentrant is not None:
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})
        model.enable_input_require_grads()
    model = with_lora(model, "v_proj")
    assert_starts_at_zero(findings_of_training(model, on_tokens(model)))


@pytest.fixture
def timm():
    return pytest.importorskip("timm")


def test_a_stock_resnet(timm):
    model = timm.create_model("resnet18")
    (first, later) = findings_of_training(model, on_images(model, 64))
    assert_starts_at_zero((first, later))
    assert "layer4.1.conv1.weight" in first[0].affected


@pytest.mark.full
@pytest.mark.parametrize("name", ["convnext_atto", "mobilenetv3_small_050", "test_vit"])
def test_new_vision_models_with_stochastic_depth(timm, name):
    model = timm.create_model(name, drop_path_rate=0.5)
    findings_of_training(model, on_images(model, 160))


@pytest.mark.full
@pytest.mark.parametrize(
    ("head", "name"),
    [
        ("AutoModelForCausalLM", "distilbert/distilgpt2"),
        ("AutoModelForSeq2SeqLM", "google-t5/t5-small"),
        ("AutoModelForMaskedLM", "distilbert/distilbert-base-uncased"),
    ],
)
def test_a_pretrained_transformer(head, name):
    model = pretrained(head, name)
    assert findings_of_training(model, on_text(model, name), steps=1) == [()]


@pytest.mark.full
@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
def test_lora_on_a_pretrained_transformer():
    name = "distilbert/distilgpt2"
    model = with_lora(pretrained("AutoModelForCausalLM", name), "c_attn")
    assert_starts_at_zero(findings_of_training(model, on_text(model, name)))


@pytest.mark.full
def test_a_pretrained_resnet(timm):
    model = downloaded(timm.create_model, "resnet18.a1_in1k", pretrained=True)
    assert findings_of_training(model, on_images(model, 128), steps=1) == [()]
