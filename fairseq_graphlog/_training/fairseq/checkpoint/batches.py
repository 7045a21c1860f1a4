"""A small batch for a checkpoint's task, either real or synthetic."""

from __future__ import annotations

from typing import Any

import torch
from fairseq import models, utils
from torch import Tensor

from .. import compat

# A fork may lack any of these. Nothing is an instance of `()`.
_MASKED_LM = compat.find("models.masked_lm:MaskedLMModel") or ()
_AUDIO_TASK = compat.find("tasks.audio_pretraining:AudioPretrainingTask") or ()
_HUBERT_TASK = compat.find("tasks.hubert_pretraining:HubertPretrainingTask") or ()
_PREDICTION_TASK = compat.find("tasks.sentence_prediction:SentencePredictionTask") or ()
_RANKING_TASK = compat.find("tasks.sentence_ranking:SentenceRankingTask") or ()
_SPEECH_TASK = compat.find("tasks.speech_to_text:SpeechToTextTask") or ()
# Sizes that are easy to tell apart in a shape.
_ROWS, _SOURCE_TOKENS, _TARGET_TOKENS, _FRAMES, _SECONDS = 3, 13, 11, 100, 2
_MASKED = torch.arange(_SOURCE_TOKENS) % 6 == 2  # two positions, near the usual 15%


def real_batch(cfg: Any, task: Any, model: Any) -> tuple[str, Any]:
    """Return a split's name and first batch. The training split is slowest, so it comes last."""
    data = compat.group(cfg, "dataset")
    test = compat.setting(cfg, "dataset.gen_subset") or "test"
    errors = []
    for split in dict.fromkeys([*data.valid_subset.split(","), test, data.train_subset]):
        try:
            task.load_dataset(split, combine=False, epoch=1)
        except (FileNotFoundError, AssertionError) as error:  # some tasks assert that it exists
            errors.append(error)
            continue
        batches = task.get_batch_iterator(
            dataset=task.dataset(split),
            max_sentences=_ROWS,
            max_positions=utils.resolve_max_positions(task.max_positions(), model.max_positions()),
            ignore_invalid_inputs=True,
        )
        if batch := next(filter(None, batches.next_epoch_itr(shuffle=False)), None):
            return split, batch
        errors.append(FileNotFoundError(f"no example of split {split} fits the model"))
    raise FileNotFoundError(str(errors[0]))


def synthetic_batch(task: Any, model: Any) -> Any:
    """Return random values in the form of the task's batches, or None if that is not known."""
    if isinstance(model, models.FairseqMultiModel):
        return {pair: _text_batch(task, each) for pair, each in model.models.items()}
    if isinstance(task, (_AUDIO_TASK, _HUBERT_TASK)):
        return _waveform_batch(task, model)
    if _SPEECH_TASK and type(task).load_dataset is _SPEECH_TASK.load_dataset:
        features = torch.randn(_ROWS, _FRAMES, task.data_cfg.input_feat_per_channel)
        return _with_target(_source(features), task.target_dictionary, teacher_forcing=True)
    return _text_batch(task, model)


def _text_batch(task: Any, model: Any) -> Any:
    parts = [getattr(model, name, None) for name in ("encoder", "decoder")]
    found = (getattr(each, "dictionary", None) for each in parts)
    dictionaries = [each for each in found if each and len(each) > each.nspecial]
    if not dictionaries or isinstance(task, _SPEECH_TASK):
        return None
    tokens = _tokens(dictionaries[0], _SOURCE_TOKENS)
    if isinstance(model, models.FairseqEncoderDecoderModel):
        return _with_target(_source(tokens), dictionaries[-1], teacher_forcing=True)
    labels = torch.zeros(_ROWS, 1, dtype=torch.long)
    if isinstance(task, _PREDICTION_TASK):
        return _batch(_source(tokens), target=labels)
    if isinstance(task, _RANKING_TASK):
        choices = range(1, task.args.num_classes + 1)
        pairs = {f"net_input{number}": _source(tokens.clone()) for number in choices}
        return _batch({}, target=labels, **pairs)
    target = tokens.roll(-1, 1)
    if not isinstance(model, models.FairseqLanguageModel):  # only masked tokens are predicted
        target[:, ~_MASKED] = dictionaries[0].pad()
    if isinstance(model, _MASKED_LM):
        inputs = {**_source(tokens), "segment_labels": torch.zeros_like(tokens)}
        return _batch(inputs, lm_target=target, sentence_target=labels)
    return _batch(_source(tokens), target=target)


def _waveform_batch(task: Any, model: Any) -> Any:
    source = torch.randn(_ROWS, _SECONDS * compat.config_of(task).sample_rate)
    inputs = {"source": source, "padding_mask": torch.zeros_like(source, dtype=torch.bool)}
    if isinstance(task, _HUBERT_TASK) and not task.fine_tuning:
        length = int(_SECONDS * task.cfg.label_rate)
        return _batch(inputs, target_list=[_tokens(each, length) for each in task.dictionaries])
    if task.target_dictionary is None:
        return _batch({"source": source})
    teacher_forcing = isinstance(model, models.FairseqEncoderDecoderModel)
    lengths = torch.full((_ROWS,), _TARGET_TOKENS - 1)  # CTC leaves out the end of the sentence
    batch = _with_target(inputs, task.target_dictionary, teacher_forcing)
    return {**batch, "target_lengths": lengths}


def _with_target(
    inputs: dict[str, Tensor], dictionary: Any, teacher_forcing: bool
) -> dict[str, Any]:
    target = _tokens(dictionary, _TARGET_TOKENS)
    if teacher_forcing:
        inputs["prev_output_tokens"] = target.roll(1, 1)
    return _batch(inputs, target=target)


def _source(values: Tensor) -> dict[str, Tensor]:
    return {"src_tokens": values, "src_lengths": torch.full((_ROWS,), values.shape[1])}


def _tokens(dictionary: Any, length: int) -> Tensor:
    tokens = torch.randint(dictionary.nspecial, len(dictionary), (_ROWS, length))
    tokens[:, -1] = dictionary.eos()
    return tokens


def _batch(inputs: dict[str, Tensor], **targets: Any) -> dict[str, Any]:
    counts = {"nsentences": _ROWS, "ntokens": _ROWS * _TARGET_TOKENS}
    return {"id": torch.arange(_ROWS), "net_input": inputs, **counts, **targets}
