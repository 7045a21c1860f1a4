"""`fairseq-graphlog draw` on real checkpoints, with torch's safe loading left on."""

import json
import re
import subprocess
import sys

import pytest
import torch

from fairseq_graphlog import load
from tests.support import zoo
from tests.support.checkpoints import UNSAFE, data_of, draw, only_line, published, trained
from tests.support.events import only_graph
from tests.support.runs import CHECKOUT, ENVIRONMENT, command

SAMPLE = {"transformer_layerdrop", "multilingual_translation", "s2ut_transformer_multitask"}
PUBLISHED = {"transformer", "transformer_lm", "s2t_transformer"}
MORE_PUBLISHED = {
    "bart_denoising", "fconv_lm", "hubert_ctc", "multilingual_translation", "nat_cmlm",
    "roberta_sentence_prediction", "roberta_sentence_ranking", "wav2vec", "xlm",
    "roberta_masked_lm", "wav2vec2",
}  # fmt: skip


def each_run(names, quick, others):
    marked = [pytest.param(n, marks=[] if n in quick else others) for n in sorted(names)]
    return pytest.mark.parametrize("name", marked)


def needs(name, stack):
    if not zoo.trains_on(name, stack):
        pytest.skip(f"stock fairseq does not train it on the {stack} stack")


def assert_whole(run, training):
    """The loss reads an input and every layer, whatever LayerDrop would skip."""
    assert f"\n{training.parameters} parameters" in run.succeeded().log
    graph = only_graph(run.logdir)
    feeds_loss = graph.upstream("output/loss")
    assert graph.scope("input") & feeds_loss
    layers = {name for name in graph.parameters if re.search(r"layers\.\d+\.fc2\.weight", name)}
    assert {graph.parameters[name] for name in layers} <= feeds_loss
    assert [each for each in load(run.logdir).findings if each.level == "warning"] == []
    return graph


@each_run(zoo.NAMES, SAMPLE, others=pytest.mark.sweep)
def test_a_checkpoint_with_its_data(fairseq, stack, name):
    needs(name, stack)
    training, checkpoint = trained(fairseq, name)
    run = draw(fairseq, checkpoint, "--data", data_of(fairseq, name))
    graph = assert_whole(run, training)
    assert "on a batch of split valid" in run.log
    heads = {node for each, node in graph.parameters.items() if "classification_heads" in each}
    assert heads <= graph.upstream("output/loss")


@pytest.mark.every_fairseq
@each_run(PUBLISHED | MORE_PUBLISHED, PUBLISHED, others=pytest.mark.full)
def test_a_published_checkpoint_gets_a_made_up_batch(fairseq, stack, name):
    needs(name, stack)
    checkpoint = published(fairseq, name)
    before = {path: path.read_bytes() for path in checkpoint.parent.rglob("*.*")}
    run = draw(fairseq, checkpoint)
    assert_whole(run, trained(fairseq, name)[0])
    assert "on a synthetic batch" in run.log
    assert {path: path.read_bytes() for path in checkpoint.parent.rglob("*.*")} == before


@pytest.mark.parametrize(
    ("name", "form"),
    [
        ("lstm", "2019"),
        ("wav2vec_ctc_frozen", "2020"),
        ("lstm", "2021"),
        ("hubert", "labels elsewhere"),
        ("hubert_ctc", "not marked as fine-tuning"),
        ("wav2vec_ctc_frozen", "pretraining in its own file"),
    ],
)
def test_the_forms_in_which_checkpoints_were_published(fairseq, stack, name, form):
    needs(name, stack)
    assert_whole(draw(fairseq, published(fairseq, name, form)), trained(fairseq, name)[0])


@pytest.mark.parametrize("name", ["wav2vec_ctc_frozen", "hubert_ctc"])
def test_another_versions_settings_are_left_out_and_named(fairseq, stack, name):
    needs(name, stack)
    run = draw(fairseq, published(fairseq, name, "another version's keys"))
    assert_whole(run, trained(fairseq, name)[0])
    dropped = re.search(r"does not have were left out: (.*)\.", run.log)[1].split(", ")
    assert {
        *("task.new_in_task", "model.new_in_model", "criterion.new_in_criterion"),
        *("model.w2v_args.task.new_in_task", "model.w2v_args.model.new_in_model"),
    } == set(dropped) - {"task.eval_wer_config.new_in_decoding"}


def test_a_file_may_rebuild_a_type_but_index_nothing_else(fairseq, stack):
    if stack == "current":  # later versions of omegaconf save the type in another way
        assert b"getitem" in published(fairseq, "lstm", "2021").read_bytes()
    line = only_line(draw(fairseq, published(fairseq, "lstm", "indexing")))
    assert "holds operator.getitem, which torch's safe loading does not allow" in line


@pytest.mark.every_fairseq
def test_a_later_versions_checkpoint_is_said_to_be_one(fairseq, stack):
    if stack != "legacy":
        pytest.skip("this fairseq reads that form")
    line = only_line(draw(fairseq, published(fairseq, "lstm", "later version")))
    assert "was written by a later fairseq" in line


@pytest.mark.every_fairseq
def test_a_tilde_is_the_home_folder_in_each_path(fairseq):
    home, cwd = fairseq.new_folder(), fairseq.new_folder()
    (home / "model.pt").symlink_to(trained(fairseq, "lstm")[1])
    (home / "data").symlink_to(data_of(fairseq, "lstm"))
    (home / "mine").mkdir()
    (home / "mine/__init__.py").touch()
    args = ["~/model.pt", "--data=~/data", "--user-dir=~/mine", "--logdir=~/tb", "-o~/a.json"]
    options = {"cwd": cwd, "env": {"HOME": str(home)}}
    fairseq.call("fairseq_graphlog._cli", "draw", *args, **options).succeeded()
    assert list(cwd.iterdir()) == []
    assert len(json.loads((home / "a.json").read_text())["modules"]) == len(
        load(home / "tb").modules
    )


LISTS_ITS_DATA = """
from pathlib import Path
from fairseq.tasks.translation import TranslationTask

def setup_task(cfg, setup=TranslationTask.setup_task):
    cfg.data = "".join(Path(each).read_text() for each in cfg.data.split(","))
    return setup(cfg)

TranslationTask.setup_task = setup_task
"""


def test_data_may_be_a_list_of_files(fairseq, tmp_path):
    data = data_of(fairseq, "lstm")
    (tmp_path / "__init__.py").write_text(LISTS_ITS_DATA)
    (tmp_path / "a.tsv").write_text(f"{data.parent}/")
    (tmp_path / "b.tsv").write_text(data.name)
    args = ("--user-dir", tmp_path, "--data=~/a.tsv,~/b.tsv")
    run = draw(fairseq, trained(fairseq, "lstm")[1], *args, HOME=str(tmp_path))
    assert "on a batch of split valid" in run.succeeded().log


LACKS_MODULES = """
import sys
import fairseq

for name in "speech_to_text audio_pretraining sentence_prediction sentence_ranking".split():
    sys.modules[f"fairseq.tasks.{name}"] = None
sys.modules["fairseq.models.masked_lm"] = None
if not hasattr(sys.modules["fairseq.dataclass"], "configs"):  # 0.10 can do without these too
    sys.modules["fairseq.dataclass"] = sys.modules["omegaconf"] = sys.modules["hydra"] = None

from fairseq_graphlog._cli import main
"""


@pytest.mark.every_fairseq
def test_a_fork_may_lack_the_tasks_and_libraries_that_the_model_does_not_use(fairseq, tmp_path):
    checkpoint, code = trained(fairseq, "lstm")[1], f"{LACKS_MODULES}sys.exit(main())"
    run = command("python", "-c", code, "draw", checkpoint, folder=tmp_path)
    assert "on a synthetic batch" in run.succeeded().log


def test_a_process_of_its_own_prints_only_the_table_and_saves_a_file(fairseq, tmp_path):
    environment = {name: value for name, value in ENVIRONMENT.items() if name != UNSAFE}
    command = [
        "draw",
        trained(fairseq, "transformer")[1],
        "--depth",
        "1",
        "-o",
        tmp_path / "g.json",
    ]
    done = subprocess.run(
        [sys.executable, "-m", "fairseq_graphlog", *command],
        cwd=CHECKOUT,
        env=environment,
        capture_output=True,
        text=True,
    )
    assert (done.returncode, done.stderr) == (0, "")
    assert done.stdout.startswith("Module")
    modules = json.loads((tmp_path / "g.json").read_text())["modules"]
    assert [each["name"] for each in modules] == ["", "encoder", "decoder"]


@pytest.mark.full
def test_a_nan_in_the_weights_is_named(fairseq):
    run = draw(fairseq, published(fairseq, "lstm", "NaN")).succeeded()
    assert [(each.kind, each.module) for each in load(run.logdir).findings] == [
        ("NaN", "decoder.fc_out")
    ]


@pytest.mark.full
def test_a_model_of_your_own_needs_its_user_dir(fairseq):
    training = fairseq.train("transformer", *fairseq.own_model, without=["--no-save"]).succeeded()
    checkpoint, user_dir = training.folder / "ck/checkpoint_last.pt", fairseq.own_model[:2]
    line = only_line(draw(fairseq, checkpoint))
    assert re.search(r"'adapted_tiny' .* --user-dir DIR \(it was trained with .*my_models", line)
    graph = assert_whole(draw(fairseq, checkpoint, *user_dir), training)
    assert graph.flows("encoder", "adapter")


@pytest.mark.every_fairseq
def test_a_foreign_class_is_named_and_all_ways_to_allow_it_work(fairseq, tmp_path):
    checkpoint = published(fairseq, "lstm", "foreign class")
    line = only_line(draw(fairseq, checkpoint))
    assert f"{UNSAFE}=1" in line
    draw(fairseq, checkpoint, **{UNSAFE: "1"}).succeeded()
    draw(fairseq, checkpoint, "--trust").succeeded()
    if torch.__version__ < "2.4":
        assert "add_safe_globals" not in line
        return
    advice = re.search(r"torch\.serialization\.\w+\(\[fractions\.Fraction\]\)", line)[0]
    (tmp_path / "__init__.py").write_text(f"import fractions, torch\n{advice}\n")
    draw(fairseq, checkpoint, "--user-dir", tmp_path).succeeded()


@pytest.mark.every_fairseq
def test_bad_input_gets_one_line(fairseq, tmp_path):
    checkpoint = published(fairseq, "lstm")
    alone, cut, text = (tmp_path / name for name in ("alone.pt", "cut.pt", "notes.pt"))
    alone.write_bytes(checkpoint.read_bytes())
    cut.write_bytes(checkpoint.read_bytes()[:5000])
    text.write_text("not a checkpoint")
    (tmp_path / "link.json").symlink_to(alone)
    for args, expected in [
        ([tmp_path / "missing.pt"], "No such file"),
        ([tmp_path], "is a folder"),
        ([cut], "is damaged"),
        ([text], "is damaged"),
        (
            [published(fairseq, "lstm", "weights only")],
            "not a fairseq checkpoint .* a bare state dict",
        ),
        ([published(fairseq, "lstm", "weights under a key")], "a bare state dict"),
        ([published(fairseq, "lstm", "one tensor")], "not a fairseq .* only a Tensor"),
        ([alone], r"dict\.de\.txt.* put its dictionaries beside it, or pass .*--data"),
        ([alone, "-o", tmp_path / "link.json"], "is the checkpoint itself"),
        ([checkpoint, "--data", tmp_path / "nowhere"], "there is no folder or file"),
        ([checkpoint, "--data", f"{text},{tmp_path}/nowhere"], "no folder or file .*nowhere'$"),
        ([checkpoint, "--data", checkpoint.parent], "could not load a batch.* leave out --data"),
        ([checkpoint, "--user-dir", tmp_path / "nowhere"], "could not import --user-dir"),
        ([checkpoint, "--model-overrides", "{'decoder_embed_dim': 8}"], "size mismatch"),
    ]:
        assert re.search(expected, only_line(draw(fairseq, *args))), args


@pytest.mark.full
def test_a_task_whose_batch_cannot_be_made_up_asks_for_data(fairseq):
    checkpoint = published(fairseq, "tts_transformer")
    (checkpoint.parent / "config.yaml").write_text(
        (fairseq.data / "speech/config.yaml").read_text()
    )
    line = only_line(draw(fairseq, checkpoint))
    assert re.search("a synthetic batch .* text_to_speech, pass its data as --data DIR", line)
