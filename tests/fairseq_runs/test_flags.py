"""The flags, the writer and the ways of loading the plugin."""

import shlex

import pytest

from tests.support import docs, offline, zoo
from tests.support.events import only_graph, read_events, run_graphs, summaries
from tests.support.runs import CHECKOUT, PLUGIN, command


def assert_translation_graph(graph):
    from_source = graph.downstream("input/src_tokens")
    to_loss = graph.upstream("output/loss")
    assert graph.scope("encoder") & from_source & to_loss
    assert graph.scope("decoder") & graph.downstream(*graph.scope("encoder")) & to_loss
    assert graph.children[""] == {"input", "encoder", "decoder", "criterion", "output"}
    assert not {"input/ntokens", "input/nsentences"} & graph.scope("input")


@pytest.mark.every_fairseq
def test_the_real_fairseq_train_logs_a_graph_from_the_checkout(fairseq):
    folder = fairseq.new_folder()
    args = fairseq.arguments("transformer", folder)
    run = command("fairseq-train", *PLUGIN, "--log-graph", *args, folder=folder).succeeded()
    assert_translation_graph(run.graph)
    (line,) = [each for each in run.messages("INFO") if each.startswith("wrote")]
    assert line.endswith(f"tensorboard --logdir {run.logdir}")

    (_,) = (run.logdir / "train").iterdir()  # one writer, which the scalars share
    tags = {
        value.tag for event in read_events(run.logdir / "train") for value in event.summary.value
    }
    assert "loss" in tags


def test_the_real_fairseq_hydra_train_logs_a_graph(fairseq):
    folder = fairseq.new_folder()
    (folder / "mt.yaml").write_text(
        "# @package _group_\n"
        f"task: {{_name: translation, data: {fairseq.data}/mt, "
        "source_lang: de, target_lang: en}\n"
        "model: {_name: transformer_tiny}\n"
        "criterion: {_name: cross_entropy}\n"
        "optimizer: {_name: adam}\nlr_scheduler: {_name: fixed}\n"
    )
    groups = {"common", "distributed_training", "optimization", "dataset", "checkpoint", "hydra"}
    args = [
        a for a in fairseq.arguments("hydra_transformer_lm", folder) if a.split(".")[0] in groups
    ]
    run = command(
        "fairseq-hydra-train",
        *["--config-dir", folder, "--config-name", "mt", *args, "common.log_graph=true"],
        folder=folder,
        env={"PYTHONPATH": str(CHECKOUT)},
    ).succeeded()
    assert_translation_graph(run.graph)


@pytest.mark.parametrize(
    ("config", "steps"), [("transformer_lm", [0]), ("roberta_later_steps", [0, 10])]
)
def test_the_example_configs_run(fairseq, config, steps):
    assert len(list((CHECKOUT / "configs").iterdir())) == 2
    folder = fairseq.new_folder()
    args = [
        "--config-dir",
        CHECKOUT / "configs",
        "--config-name",
        config,
        f"task.data={fairseq.data}/lm",
    ]
    args += ["common.cpu=true", "checkpoint.no_save=true", "dataset.disable_validation=true"]
    args += [f"hydra.run.dir={folder}", "dataset.num_workers=0"]
    run = fairseq.call("fairseq_cli.hydra_train", *args, folder=folder).succeeded()
    assert [graph.step for graph in run_graphs(folder / "tensorboard/train")] == steps
    assert f"--logdir {folder}/tensorboard" in run.log


@pytest.mark.every_fairseq
def test_the_flags_are_in_the_help(fairseq):
    text = fairseq.call("fairseq_cli.train", *PLUGIN, "--help").succeeded().log
    assert "--log-graph " in text
    assert "--log-graph-at LOG_GRAPH_AT" in text


def test_a_legacy_task_takes_the_flag(fairseq):
    assert "input/net_input1/src_tokens" in fairseq.logged("roberta_sentence_ranking").graph.nodes


@pytest.mark.every_fairseq
def test_with_the_flag_off_nothing_is_logged_even_with_the_mixin(fairseq):
    run = fairseq.planted("", "--task", "named_inputs").succeeded()
    assert run_graphs(run.logdir) == []
    assert "| fairseq_graphlog |" not in run.log


def test_a_task_that_lists_the_mixin_names_its_inputs_and_logs_once(fairseq):
    graph = fairseq.planted("", "--task", "named_inputs", "--log-graph").succeeded().graph
    assert {"input/german", "input/english", "input/prev_output_tokens"} <= graph.upstream(
        "output/loss"
    )
    assert not {"input/src_tokens", "input/id"} & graph.scope("input")


def test_the_mixin_example_in_the_docs(fairseq):
    folder = fairseq.new_folder()
    (folder / "mine").mkdir()
    (folder / "mine/__init__.py").write_text(*docs.blocks(docs.page("docs/guides/fairseq.md")))
    flags = ["--user-dir", folder / "mine", "--task", "my_translation", "--log-graph"]
    assert "input/german" in fairseq.train("lstm", *flags).succeeded().graph.upstream("output/loss")


@pytest.mark.every_fairseq
def test_without_a_logdir_the_graph_goes_under_the_save_dir(fairseq):
    folder = fairseq.new_folder()
    save_dir = folder / "my runs é"
    args = [*zoo.arguments("transformer", fairseq.data), "--save-dir", "my runs é"]
    run = fairseq.call(
        "fairseq_graphlog._cli", "train", *args, "--log-graph", cwd=folder
    ).succeeded()
    assert_translation_graph(only_graph(save_dir / "tensorboard/train"))
    assert f"--logdir {shlex.quote(str(save_dir / 'tensorboard'))}" in run.log


def test_the_train_command_leaves_user_dir_to_the_user(fairseq):
    folder = fairseq.new_folder()
    (folder / "mine").mkdir()
    (folder / "mine/__init__.py").write_text("print('mine was imported')")
    args = [*fairseq.arguments("lstm", folder), "--user-dir", folder / "mine", "--log-graph"]
    run = fairseq.call("fairseq_graphlog._cli", "train", *args, folder=folder).succeeded()
    assert "mine was imported" in run.log
    assert_translation_graph(run.graph)


@pytest.mark.parametrize("text", ["2, 0", " 0 2 ", "[2,0,2]"])
def test_log_graph_at_records_each_step_under_a_tag(fairseq, text):
    run = fairseq.planted("thaw", "--max-update", "4", "--log-graph-at", text).succeeded()
    early, late = run_graphs(run.logdir)
    assert (early.step, late.step) == (0, 2)
    assert early.ops_of("encoder") <= early.with_status("frozen")
    assert not late.with_status("frozen")
    assert set(summaries(run.logdir, "graph_run_metadata")) == {"update_0", "update_2"}


@pytest.mark.parametrize("text", ["-1", "0,-5", "ten", "1.5", "", "__import__('os')"])
def test_a_bad_log_graph_at_is_refused_before_training(fairseq, text):
    run = fairseq.train("transformer", *PLUGIN, f"--log-graph-at={text}")
    assert run.status != 0
    assert "takes update numbers of 0 or more" in run.log
    assert "Traceback" not in run.log
    assert "weights" not in run.facts


@pytest.mark.every_fairseq
def test_a_comma_between_thousands_is_refused(fairseq):
    run = fairseq.train("transformer", *PLUGIN, "--log-graph-at", "10,000")
    assert run.status != 0
    assert "in '10,000' a comma or a space would start a new number" in run.log
    assert "weights" not in run.facts


@pytest.mark.every_fairseq
def test_a_launcher_may_import_the_plugin_before_fairseq(fairseq):
    folder = fairseq.new_folder()
    code = (
        "import sys\n"
        "import fairseq_graphlog; assert 'fairseq' not in sys.modules\n"
        "from fairseq_cli.train import cli_main\n"
        "assert 'graphlog' not in repr((sys.meta_path, sys.modules['fairseq'].__loader__))\n"
        "cli_main()"
    )
    args = [*fairseq.arguments("transformer", folder), "--log-graph"]
    assert_translation_graph(command("python", "-c", code, *args, folder=folder).succeeded().graph)


def test_wandb_gets_the_page_and_the_findings_and_keeps_the_scalars(fairseq):
    pytest.importorskip("wandb")
    folder = fairseq.new_folder()
    args = [*fairseq.own_model, "--log-graph", "--wandb-project", "test"]
    env = {"FAULT": "detach", **offline.environment(folder)}
    args = [*fairseq.arguments("transformer", folder), *args]
    env["PYTHONPATH"] = str(CHECKOUT)
    run = command("fairseq-train", *args, env=env, folder=folder).succeeded()
    (warning,) = run.warnings
    (page,), (findings,) = offline.pages(folder), offline.tables(folder)
    assert "AdaptedModel" in page
    assert [row["message"] for row in findings if row["level"] == "warning"] == [warning]
    assert {"graph/page", "graph/findings", "train_inner/loss"} <= offline.logged_keys(folder)


def test_log_graph_at_under_hydra(fairseq):
    run = fairseq.train("hydra_transformer_lm", "common.log_graph_at=[1]").succeeded()
    assert run.graph.step == 1
    refused = fairseq.train("hydra_transformer_lm", "common.log_graph_at=[0,-1]")
    assert refused.status != 0
    assert "'-1' is not one" in refused.log


@pytest.mark.parametrize("is_relative", [True, False])
def test_each_job_of_a_multirun_gets_its_own_graph(fairseq, stack, is_relative):
    if is_relative and stack == "conda":
        pytest.skip("stock fairseq's second job dies with torch's writer and a relative folder")
    folder = fairseq.new_folder()
    logdir = "tb" if is_relative else f"'{folder}/${{model.decoder_layers}}/tb'"
    args = [*zoo.arguments("hydra_transformer_lm", fairseq.data), f"hydra.sweep.dir={folder}"]
    args += ["common.log_graph=true", f"common.tensorboard_logdir={logdir}"]
    args[args.index("model.decoder_layers=2")] = "model.decoder_layers=1,3"
    fairseq.call("fairseq_cli.hydra_train", "--multirun", *args).succeeded()
    graphs = [only_graph(folder / job / "tb/train") for job in ("01" if is_relative else "13")]
    assert [len(graph.children["decoder/layers"]) for graph in graphs] == [1, 3]


@pytest.mark.every_fairseq
def test_checkpoints_work_without_the_plugin_and_other_commands_with_it(fairseq):
    first = fairseq.train("lstm", *PLUGIN, "--log-graph-at", "0", without=["--no-save"]).succeeded()
    checkpoint = first.folder / "ck/checkpoint_last.pt"
    data = [fairseq.data / "mt", "-s", "de", "-t", "en", "--path", checkpoint, "--cpu"]
    generate = [*data, "--gen-subset", "valid", "--max-len-b", "5", "--beam", "1"]
    elsewhere = {"plugin": False, "cwd": first.folder}
    assert "H-0" in fairseq.call("fairseq_cli.generate", *generate, **elsewhere).succeeded().log
    assert "H-0" in fairseq.call("fairseq_cli.generate", *generate, *PLUGIN).succeeded().log
    validated = fairseq.call(
        "fairseq_cli.validate", *data, "--task", "translation", "--batch-size", "4", *PLUGIN
    )
    assert "valid on 'valid' subset | loss" in validated.succeeded().log
    raw = [
        "--only-source",
        "--trainpref",
        fairseq.data / "raw/train.en",
        "--destdir",
        first.folder / "bin",
    ]
    fairseq.call("fairseq_cli.preprocess", *raw, *PLUGIN).succeeded()
    assert (first.folder / "bin/train.bin").exists()

    # tensorboardX names its files by the second, so a quick resume would overwrite this one.
    for file in first.logdir.glob("train/*"):
        file.rename(f"{file}.first")
    resume = ["--max-update", "4", "--restore-file", checkpoint]
    stock = fairseq.train("lstm", *resume, **elsewhere).succeeded()
    logged = fairseq.train("lstm", *resume, *PLUGIN, "--log-graph", folder=first.folder).succeeded()
    assert stock.facts["updates"] == 4
    assert logged.weights == stock.weights
    # TensorBoard shows the graph with the highest step.
    assert sorted(graph.step for graph in run_graphs(first.logdir)) == [0, 2]


@pytest.mark.every_fairseq
def test_the_flag_can_accept_findings(fairseq):
    ignores = ["--log-graph-ignore", "zero gradient:decoder", "--log-graph-ignore=spike"]
    assert len(fairseq.logged("dummy_model").warnings) == 1
    run = fairseq.logged("dummy_model", *ignores)
    assert run.warnings == []
    assert any("accepted by --ignore zero-gradient:decoder" in x for x in run.messages("INFO"))
    run = fairseq.train("lstm", *PLUGIN, "--log-graph", "--log-graph-ignore", "no grad")
    assert (run.status, "is not a kind of finding" in run.log) == (1, True)


OWN_TRAINER = """
import importlib.util, fairseq.trainer, fairseq_graphlog
from fairseq_cli import train
spec = importlib.util.spec_from_file_location("own_trainer", fairseq.trainer.__file__)
own = importlib.util.module_from_spec(spec)
spec.loader.exec_module(own)
train.Trainer = own.Trainer
"""


@pytest.mark.every_fairseq
def test_a_projects_own_trainer_gets_a_warning(fairseq, tmp_path):
    (tmp_path / "own_project").mkdir()
    (tmp_path / "own_project/__init__.py").write_text(OWN_TRAINER)
    own = ["--user-dir", tmp_path / "own_project", "--log-graph"]
    (warning,) = fairseq.train("lstm", *own).succeeded().warnings
    assert "a Trainer of its own" in warning
    (tmp_path / "own_project/__init__.py").write_text("")
    (tmp_path / "train.py").write_text(OWN_TRAINER)
    given = fairseq.arguments("lstm", fairseq.new_folder())
    (warning,) = fairseq.call("fairseq_graphlog._cli", "train", *given, *own).succeeded().warnings
    assert f"run {tmp_path}/train.py" in warning


def test_a_fork_in_the_working_folder_is_not_silently_passed_over(fairseq, tmp_path):
    (tmp_path / "fairseq").mkdir()
    (tmp_path / "fairseq/__init__.py").touch()
    given = fairseq.arguments("lstm", fairseq.new_folder())
    run = fairseq.call("fairseq_graphlog._cli", "train", *given, cwd=tmp_path).succeeded()
    assert ["python -m fairseq_graphlog train" in each for each in run.warnings] == [True]
