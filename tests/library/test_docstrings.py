"""Each public name has a docstring that describes its arguments, with an example that runs."""

import doctest
import importlib.util
import inspect
import pydoc
import re
import subprocess
import sys

import pytest

import fairseq_graphlog
from tests.support.runs import CHECKOUT, ENVIRONMENT


def public_names():
    for name in fairseq_graphlog.__all__:
        yield name
        if inspect.isclass(value := getattr(fairseq_graphlog, name)):
            yield from (f"{name}.{each}" for each in vars(value) if not each.startswith("_"))
    yield from ("lightning.GraphLogCallback", "transformers.GraphLogCallback")


NAMES = [f"fairseq_graphlog.{name}" for name in public_names()]


def find(name):
    if name.endswith("GraphLogCallback"):
        pytest.importorskip(name.split(".")[1])
    if ".transformers." in name:
        pytest.importorskip("accelerate")
    return pydoc.locate(name)


@pytest.mark.parametrize("name", ["fairseq_graphlog", *NAMES])
def test_the_example_runs(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    text = find(name).__doc__
    example = doctest.DocTestParser().get_doctest(text, {}, name, None, 0)
    assert example.examples
    if ">>> from fairseq." not in text:
        report = []
        result = doctest.DocTestRunner(verbose=False).run(example, out=report.append)
        assert not result.failed, "".join(report)
        return
    if importlib.util.find_spec("fairseq") is None:
        pytest.skip("this example needs fairseq")
    # In a process of its own, so that the other tests run without fairseq.
    (tmp_path / "example.txt").write_text(text)
    env = {**ENVIRONMENT, "PYTHONPATH": str(CHECKOUT)}
    subprocess.run([sys.executable, "-m", "doctest", "example.txt"], env=env, check=True)


@pytest.mark.parametrize("name", NAMES)
def test_each_argument_is_described(name):
    value = find(name)
    parameters = inspect.signature(value.fget if isinstance(value, property) else value).parameters
    public = [each for each in parameters if each != "self" and not each.startswith("_")]
    section = inspect.getdoc(value).partition("\nArgs:\n")[2].partition("\n\n")[0]
    entries = re.findall(r"^    (\w[\w, ]*): ", section, re.MULTILINE)  # "a, b: As for trace."
    assert [name for entry in entries for name in entry.split(", ")] == public
