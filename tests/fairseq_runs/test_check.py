"""`fairseq-graphlog check` names planted faults, passes stock runs, and writes nothing."""

import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support import docs, runs, zoo

SAMPLE = {"lstm", "roberta_masked_lm", "multilingual_translation", "nat_cmlm", "dummy_mt"}
# Each was checked against fairseq's source. No other stock run may warn.
TRUE_WARNINGS = {
    "dummy_model": ["zero gradient"],  # as in test_zoo.py
    # --src-embedding-copy indexes the source from 0, though the task pads it on the left.
    "nat_vanilla": ["padding leak"],
}
CLASSIFIERS = ("roberta_sentence_prediction", "roberta_regression", "roberta_sentence_ranking")
UNUSED = {**dict.fromkeys(CLASSIFIERS, "encoder.lm_head"), "nat_vanilla": "decoder.embed_tokens"}
# dummy_mt's decoder is given its targets as they are, and not the tokens before them.
NOT_CAUSAL = r"roberta|masked_lm$|xlm|nat_|wav2vec|hubert|dummy_model|dummy_mt"
NO_TEXT_CACHE = r"fconv_self_att|tts|tacotron|s2spect"


@pytest.fixture(scope="module")
def user_dir(tmp_path_factory):
    folder = tmp_path_factory.mktemp("check") / "leaky_models"
    folder.mkdir()
    shutil.copy(Path(runs.__file__).with_name("leaky_user_dir.py"), folder / "__init__.py")
    return folder


def check(fairseq, name, *extra, before=(), folder=None, without=(), **options):
    """`folder` is the training job's. The command's own output goes elsewhere."""
    given = fairseq.arguments(name, folder or fairseq.new_folder())
    given = [each for each in given if each not in without]
    return fairseq.call("fairseq_graphlog._cli", "check", *before, *given, *extra, **options)


def planted(fairseq, user_dir, fault, *extra, **options):
    own = ["--user-dir", user_dir, "--arch", "leaky_tiny"]
    return check(fairseq, "transformer", *own, *extra, env={"FAULT": fault}, **options)


def found(run, level="warning"):
    return re.findall(rf"^{level}: ([\w ]+): (.*)", run.log, re.MULTILINE)


def contents(folder):
    return {x: x.is_file() and (x.read_bytes(), x.stat().st_mtime_ns) for x in folder.rglob("*")}


@pytest.mark.every_fairseq
@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=[] if n in SAMPLE else pytest.mark.sweep) for n in zoo.NAMES]
)
def test_no_false_warning_on_a_stock_run(fairseq, stack, name):
    if not zoo.trains_on(name, stack):
        pytest.skip(f"stock fairseq does not train it on the {stack} stack")
    run, expected = check(fairseq, name), TRUE_WARNINGS.get(name, [])
    assert [kind for kind, _ in found(run)] == expected, run.log
    assert run.status == len(expected), run.log
    if name in UNUSED:
        assert f"scale (seen for all but {UNUSED[name]}, which no update used)" in run.log
    else:
        updates = "0 to " if name == "transformer_layerdrop" else "0 and 1, "
        assert f"Checked: gradients, optimizer, loss, modes and scale (update {updates}" in run.log
        assert "info: not run" not in run.log
    assert "did run" not in run.log
    # The Levenshtein model raises unless its input is a part of its target.
    assert "\nChecked: batch leak" in run.log or name == "nat_levenshtein"
    is_causal = name == "span_masked_lm" or not re.search(NOT_CAUSAL, name)
    assert ("\nChecked: future leak" in run.log) == is_causal
    decodes = is_causal and not re.search(NO_TEXT_CACHE, name)
    assert ("\nChecked: decoding" in run.log) == decodes, run.log
    assert ("\nChecked: the reordering of beams" in run.log) == decodes
    assert ("\nNot checked: decoding" in run.log) != decodes
    # That task's generator needs a --target-lang.
    searches = decodes and name != "translation_multi_simple_epoch"
    assert ("\nChecked: beam search" in run.log) == searches, run.log
    assert "\nChecked: saving" in run.log, run.log


@pytest.mark.every_fairseq
@pytest.mark.parametrize(
    ("fault", "kind", "place"),
    [
        ("no causal mask", "future leak", "in decoder.layers.1.self_attn at"),
        ("padding ignored", "padding leak", "in encoder.layers.1.self_attn at"),
        ("examples mixed", "batch leak", "decoder.layers.0.final_layer_norm.1 at leaky_models/"),
        *(
            pytest.param(*each, marks=pytest.mark.full)
            for each in [
                ("mask off by one", "future leak", "in decoder.layers.1.self_attn at"),
                ("mean over time", "future leak", "`sub` in decoder.layers.0.final_layer_norm.1"),
                ("view for a transpose", "batch leak", "`view` in decoder.layers.0.final_layer"),
                ("decoder attends to padding", "padding leak", "in decoder.layers.1.encoder_attn"),
            ]
        ),
    ],
)
def test_a_planted_leak_is_named(fairseq, user_dir, fault, kind, place):
    run = planted(fairseq, user_dir, fault)
    assert run.status == 1, run.log
    assert place in dict(found(run))[kind]


def test_the_docs_show_what_is_printed(fairseq, user_dir):
    def general(text):  # lines, sizes, the folder and the version differ between runs
        return re.sub(r"[\d.]+%|:\d+| /\S+/|0\.12\.\d", "", text)

    (shown,) = docs.blocks(docs.page("docs/guides/check.md"), "text")
    printed = general(planted(fairseq, user_dir, "no causal mask").log).splitlines()
    assert [line for line in general(shown).splitlines() if line not in [*printed, "..."]] == []


@pytest.mark.full
def test_the_stock_leak_goes_with_the_mend_that_the_docs_give(fairseq):
    run = check(fairseq, "nat_vanilla", "--left-pad-source").succeeded()
    assert re.search(r"leak \(for `prev_output_tokens`, .*; the other inputs passed", run.log)


@pytest.mark.full
def test_a_leak_is_named_in_half_precision(fairseq, user_dir, stack):
    if not zoo.trains_on("transformer_fp16", stack):
        pytest.skip("this torch has no half precision on a CPU")
    half = ["--memory-efficient-fp16", "--fp16-init-scale", "1"]
    run = planted(fairseq, user_dir, "mask off by one", *half)
    assert [kind for kind, _ in found(run)] == ["future leak"], run.log


@pytest.mark.full
def test_the_edge_of_fairseqs_convolutions_is_info_and_hides_no_leak(fairseq, user_dir):
    stock = check(fairseq, "s2t_transformer").succeeded()
    assert "`conv1d` in encoder.subsample" in dict(found(stock, "info"))["padding leak"]
    run = check(fairseq, "s2t_transformer", "--user-dir", user_dir, "--arch", "leaky_s2t")
    assert "in encoder.transformer_layers.1.self_attn" in dict(found(run))["padding leak"]


@pytest.mark.every_fairseq
@pytest.mark.parametrize(("fault", "status", "kind"), [("nan", 1, "NaN"), ("crash", 2, "failed")])
def test_a_step_that_dies_is_explained_and_saves_no_crash_file(
    fairseq, user_dir, fault, status, kind
):
    job = fairseq.new_folder()
    run = planted(fairseq, user_dir, fault, folder=job, without=["--no-save"])
    assert run.status == status, run.log
    (message,) = [text for each, text in found(run) if each == kind]
    assert "decoder.layers.0.final_layer_norm.1" in message
    assert "Checked: batch leak" not in run.log
    assert contents(job) == {}


def test_a_finished_job_on_many_devices_is_resumed_on_one_and_left_as_it_was(fairseq):
    job = fairseq.new_folder()
    logs = ["--log-file", job / "train.log", "--max-epoch", "1", "--save-interval-updates", "1"]
    fairseq.train("transformer", *logs, folder=job, without=["--no-save"]).succeeded()
    before = contents(job)
    many = ["--distributed-world-size", "8", "--ddp-backend", "fully_sharded"]
    more = ["--wandb-project", "mine", "--log-graph", "--update-freq", "16"]
    launcher = ["torchrun", "--nproc_per_node", "8", "bin/fairseq-train"]
    run = check(
        fairseq,
        "transformer",
        *logs,
        *many,
        *more,
        before=launcher,
        folder=job,
        without=["--no-save"],
        env={"WANDB_MODE": "offline", "WANDB_DIR": str(job)},
    ).succeeded()
    assert "(update 2 and 3, cpu)" in run.log
    assert f"\nLoaded: {job}/ck/checkpoint_last.pt (at update 2).\n" in run.log
    assert "Not checked: communication between the 8 devices" in run.log
    assert "\nChecked: padding leak" in run.log
    assert contents(job) == before


def test_a_hydra_job_is_resumed_from_its_own_folder_and_left_as_it_was(fairseq):
    job = fairseq.new_folder()
    saving = ["checkpoint.no_save=false", "checkpoint.save_dir=relative"]
    fairseq.train("hydra_transformer_lm", *saving, folder=job).succeeded()
    before = contents(job)
    run = check(fairseq, "hydra_transformer_lm", *saving, "--multirun", folder=job).succeeded()
    assert "(update 2 and 3, cpu)" in run.log
    assert f"\nLoaded: {job}/relative/checkpoint_last.pt (at update 2).\n" in run.log
    assert contents(job) == before


def test_the_installed_command_prints_only_its_report_and_makes_no_folder(fairseq, user_dir):
    cwd = fairseq.new_folder()
    given = [*zoo.arguments("hydra_transformer_lm", fairseq.data), f"common.user_dir={user_dir}"]
    given.append("common.log_graph=true")
    done = subprocess.run(
        [sys.executable, "-m", "fairseq_graphlog", "check", "fairseq-hydra-train", *given],
        cwd=cwd,
        env={**runs.ENVIRONMENT, "PYTHONPATH": str(runs.CHECKOUT)},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    assert done.stdout.startswith("Checked: ") and done.stdout.endswith("\nNo warnings.\n")
    assert "\nChecked: decoding" in done.stdout
    assert contents(cwd) == {}


@pytest.mark.every_fairseq
@pytest.mark.parametrize(
    "before",
    [
        "fairseq-graphlog train",
        "torchrun --nproc_per_node 2 -m fairseq_graphlog train",
        "python -u fairseq/fairseq_cli/train.py",
    ],
)
def test_each_way_to_start_training_is_understood(fairseq, before):
    run = check(fairseq, "lstm", "--log-graph", before=before.split()).succeeded()
    assert "(update 0 and 1, cpu)" in run.log


@pytest.mark.every_fairseq
def test_a_model_may_ask_for_its_rank(fairseq, user_dir):
    own = ["--user-dir", user_dir, "--arch", "leaky_tiny"]
    env = {"FAULT": "asks for its rank", "GLOO_SOCKET_IFNAME": "ib0"}
    run = check(fairseq, "transformer", *own, env=env).succeeded()
    assert "\nChecked: future leak" in run.log


@pytest.mark.every_fairseq
def test_a_missing_architecture_is_named(fairseq):
    run = fairseq.call("fairseq_graphlog._cli", "check", fairseq.data / "mt", "--cpu")
    assert run.status == 2
    assert re.fullmatch(r"The job uses fairseq [\d.]+ from /.*/fairseq.", run.log.splitlines()[0])
    assert run.log.splitlines()[1:] == [
        "fairseq-graphlog: the check could not run: the command names no model; add --arch"
    ]


def test_an_error_without_a_message_is_given_by_its_line(fairseq, user_dir):
    run = planted(fairseq, user_dir, "silent crash")
    assert run.status == 2
    assert re.search(
        r"not run: NotImplementedError at \S*leaky_models/__init__.py:\d+: raise", run.log
    )


@pytest.mark.parametrize(
    ("name", "extra", "reason"),
    [
        ("lstm", ["--no-such-flag"], "fairseq stopped before it trained"),
        ("lstm", ["--user-dir", "nowhere"], "FileNotFoundError: "),
        ("lstm", ["--train-subset", "missing"], "FileNotFoundError: Dataset not found: missing"),
        ("lstm", ["--model-parallel-size", "2"], "it needs a model that runs on one CPU or GPU"),
        ("hydra_transformer_lm", ["model.no_such_key=1"], "fairseq stopped before it trained"),
        ("hydra_transformer_lm", ["task.data=nowhere", "common.suppress_crashes=true"], "FileNot"),
    ],
)
def test_a_command_that_cannot_run_exits_with_2(fairseq, name, extra, reason):
    run = check(fairseq, name, *extra)
    assert run.status == 2
    assert f"fairseq-graphlog: the check could not run: {reason}" in run.log
    assert "No warnings" not in run.log
