"""Tries a fairseq model's decoding for `check`."""

from __future__ import annotations

from typing import Sequence

from fairseq.models import FairseqIncrementalDecoder

from ..._data.findings import not_checked
from ..._passes.decoding import DECODING, check_decoding
from ..._passes.leaks.inputs import BatchSpec
from ..._passes.leaks.search import Leak
from ..._passes.sandbox import Runner
from ..._passes.training_call import Outcome, Question


def _check_decoding(runner: Runner, spec: BatchSpec, leaks: Sequence[Leak]) -> Outcome:
    if not isinstance(getattr(runner.call.model, "decoder", None), FairseqIncrementalDecoder):
        return [], [not_checked(DECODING, "the model has no incremental decoder", by_design=True)]
    return check_decoding(runner, spec, leaks)


QUESTIONS = [Question(DECODING, _check_decoding)]
