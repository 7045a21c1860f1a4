"""Installed into a clean environment, the plugin works from any folder."""

import shutil
import subprocess
import sys

import pytest

from tests.support.runs import CHECKOUT, PLUGIN, command


def output_of(*args, cwd=CHECKOUT):
    done = subprocess.run([*map(str, args)], cwd=cwd, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def sources(tmp_path_factory, stack):
    """Return what can be installed, built from a copy of the working tree."""
    if stack != "current" or not shutil.which("uv"):
        pytest.skip("packaging is tested through scripts/test, on the current stack")
    folder = tmp_path_factory.mktemp("source")
    for name in ("fairseq_graphlog", "hydra_plugins"):
        shutil.copytree(
            CHECKOUT / name, folder / name, ignore=shutil.ignore_patterns("__pycache__")
        )
    for name in ("setup.py", "pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(CHECKOUT / name, folder)
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for step in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "-m", "Test"]):
        output_of(*git, *step, cwd=folder)
    output_of("uv", "build", "--python", sys.executable, cwd=folder)
    (wheel,), (sdist,) = folder.glob("dist/*.whl"), folder.glob("dist/*.tar.gz")
    return {"wheel": wheel, "sdist": sdist, "git": f"git+{folder.as_uri()}"}


@pytest.mark.parametrize(
    "kind", ["wheel", *(pytest.param(k, marks=pytest.mark.full) for k in ("sdist", "git"))]
)
def test_it_installs_and_replaces_nothing(fairseq, sources, kind):
    folder = fairseq.new_folder()
    pip = ["--python", folder / "env"]
    output_of("uv", "venv", "--python", sys.executable, folder / "env")
    output_of("uv", "pip", "install", *pip, "-r", CHECKOUT / "requirements/current.txt")
    before = set(output_of("uv", "pip", "freeze", *pip).splitlines())
    output_of("uv", "pip", "install", *pip, sources[kind])
    (added,) = set(output_of("uv", "pip", "freeze", *pip).splitlines()) ^ before
    assert added.startswith("fairseq-graphlog")

    def run(*args):
        return command(*args, folder=folder, cwd=folder, bin_folder=folder / "env/bin").succeeded()

    trained = run(
        "fairseq-train", *PLUGIN, "--log-graph", *fairseq.arguments("transformer", folder)
    )
    assert "input/src_tokens" in trained.graph.upstream("output/loss")
    assert "TransformerModel" in run("fairseq-graphlog", "show", "tb").log
    shutil.rmtree(trained.logdir)
    hydra = run(
        "fairseq-hydra-train",
        *fairseq.arguments("hydra_transformer_lm", folder),
        "common.log_graph=true",
    )
    assert "input/src_tokens" in hydra.graph.upstream("output/loss")
    replaced = ["env", "PYTHONPATH=.", folder / "env/bin/python", "-I", "-c"]
    step = "import torch; torch.nn.Linear(2, 2)(torch.ones(2)).sum().backward()"
    assert "wrote the graph of update 0" in run("fairseq-graphlog", "run", *replaced, step).log
    shutil.rmtree(folder / "env")


def resolved(sources, python, *more):
    """Return the pins that the extra resolves to, or uv's error."""
    wanted = "\n".join([f"fairseq_graphlog[fairseq] @ {sources['wheel'].as_uri()}", *more])
    words = ["uv", "pip", "compile", "-", "--python", sys.executable, "--python-version", python]
    done = subprocess.run(words, input=wanted, cwd=CHECKOUT, capture_output=True, text=True)
    return done.stderr if done.returncode else done.stdout


def test_the_extra_brings_a_fairseq_that_imports_or_none(sources):
    assert "\nfairseq==0.12.2\n" in resolved(sources, "3.10")
    # This is what is left to an installer that refuses the metadata of omegaconf 2.0.
    assert "No solution" in resolved(sources, "3.10", "omegaconf>=2.1")
    later = resolved(sources, "3.11")
    assert "\ntorch==" in later
    assert "\nfairseq==" not in later
