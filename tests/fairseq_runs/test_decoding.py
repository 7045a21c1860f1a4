"""`fairseq-graphlog check` names the module whose cache, or its reordering, is wrong."""

import pytest

from tests.fairseq_runs.test_check import found, planted, user_dir  # noqa: F401
from tests.support import zoo

CACHE, REORDERING = "the cache is wrong", "the cache is right, but its reordering is wrong"


@pytest.mark.every_fairseq
@pytest.mark.parametrize(
    ("fault", "problem", "module"),
    [
        ("no cache", CACHE, "decoder.layers.1.self_attn"),
        ("attention not reordered", REORDERING, "decoder.layers.1.self_attn"),
        *(
            pytest.param(*each, marks=pytest.mark.full)
            for each in [
                ("every step at position 0", CACHE, "decoder.embed_positions"),
                ("reordered twice", REORDERING, "decoder.layers.1.self_attn"),
                ("own cache not reordered", REORDERING, "decoder.layers.1.running_mean"),
            ]
        ),
    ],
)
def test_a_planted_fault_is_named(fairseq, user_dir, fault, problem, module):  # noqa: F811
    run = planted(fairseq, user_dir, fault)
    ((kind, message),) = found(run)
    assert (run.status, kind) == (1, "decoding differs"), run.log
    assert message.startswith(problem)
    assert f" in {module} at " in message


@pytest.mark.full
def test_a_users_own_cache_passes(fairseq, user_dir):  # noqa: F811
    run = planted(fairseq, user_dir, "own cache").succeeded()
    assert "\nChecked: decoding (" in run.log
    assert "\nChecked: the reordering of beams (" in run.log


@pytest.mark.full
def test_a_wrong_cache_is_named_in_half_precision(fairseq, user_dir, stack):  # noqa: F811
    if not zoo.trains_on("transformer_fp16", stack):
        pytest.skip("this torch has no half precision on a CPU")
    half = ["--memory-efficient-fp16", "--fp16-init-scale", "1"]
    message = dict(found(planted(fairseq, user_dir, "no cache", *half)))["decoding differs"]
    assert " in decoder.layers.1.self_attn at " in message
