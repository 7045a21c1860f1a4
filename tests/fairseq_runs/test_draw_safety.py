"""`draw` runs no code that a checkpoint chose. Here such code only makes an empty file."""

import pickle
import shutil

import pytest
import torch

from tests.support import zoo
from tests.support.checkpoints import UNSAFE, data_of, draw, only_line, trained
from tests.support.runs import CHECKOUT

pytestmark = pytest.mark.every_fairseq
CODE = "open('ran', 'w').close()"


class Touch:
    def __reduce__(self):
        return open, ("ran", "w")


class Folder:
    """Draws checkpoints with more settings, under the user dir `tests/support/saved_code.py`."""

    def __init__(self, fairseq, path):
        self.fairseq, self.path = fairseq, path
        (path / "mine").mkdir()
        shutil.copy(CHECKOUT / "tests/support/saved_code.py", path / "mine/__init__.py")

    def save(self, name, settings, run="lstm"):
        args = (trained(self.fairseq, run)[1], self.path / name, repr(settings))
        self.fairseq.call("tests.support.saved_code", *args).succeeded()

    def draw(self, *more, run="lstm", **env):
        args = ("model.pt", "--user-dir", "mine", "--data", data_of(self.fairseq, run), *more)
        return draw(self.fairseq, *args, cwd=self.path, **env)

    def refusal(self, **options):
        line = only_line(self.draw(**options))
        assert not self.ran
        return line

    @property
    def ran(self):
        return (self.path / "ran").exists()


@pytest.fixture
def folder(fairseq, tmp_path):
    return Folder(fairseq, tmp_path)


def test_a_stock_models_setting_is_refused_even_where_any_class_may_load(folder, stack):
    if not zoo.trains_on("fconv_lm", stack):
        pytest.skip(f"stock fairseq does not train it on the {stack} stack")
    folder.save("model.pt", {"decoder_layers": f"{CODE} or [(16, 3)] * 2"}, run="fconv_lm")
    line = folder.refusal(run="fconv_lm", **{UNSAFE: "1"})
    assert "decoder_layers of model.pt (\"open('ran'" in line
    assert line.endswith("not just literals and arithmetic; if you trust the file, pass --trust")
    folder.draw("--trust", run="fconv_lm").succeeded()
    assert folder.ran


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("evaluated", CODE.encode()),
        ("executed", f"import os\n{CODE}"),
        ("caught", CODE),
        ("in_a_template", f"Tanh and {CODE} or torch.nn.Tanh"),
        ("nested", {"model": {"layers": CODE}}),
        ("interpolated", {"layers": "${a}${b}", "a": CODE[:2], "b": CODE[2:]}),
        ("interpolated", {"layers": "${touch:ran}"}),
        ("instantiated", {"_target_": "builtins.open", "file": "ran", "mode": "w"}),
        ("module_file", "theirs.py"),
        ("in_a_command", "; touch ran"),
    ],
)
def test_each_way_to_run_a_setting_is_refused_by_its_name(folder, name, value):
    (folder.path / "theirs.py").write_text(CODE)
    folder.save("model.pt", {name: value})
    setting = folder.refusal().partition("the setting ")[2].partition(" of model.pt")[0]
    assert name in setting.split(".")


def test_arithmetic_and_the_users_own_code_run_but_no_saved_user_dir(folder):
    (folder.path / "theirs").mkdir()
    (folder.path / "theirs/__init__.py").write_text(CODE)
    (folder.path / "words.pkl").write_bytes(pickle.dumps({"a": 1, "b": {2}}, 2))
    settings = {
        "evaluated": " [(512, 10, 5)] + [(512, -3, 2 ** 1)] * 4 + [{'a': None}]",
        "in_a_template": "Tanh",  # a word of the model's own source
        "default_name": None,
        "in_a_command": "word",
        "unused": CODE,
        "vocabulary": "words.pkl",
        "user_dir": str(folder.path / "theirs"),
    }
    folder.save("model.pt", settings)
    folder.draw("--model-overrides", "{'caught': 'list(range(3))'}").succeeded()
    assert not folder.ran


def test_a_second_checkpoints_settings_are_refused_too(folder):
    folder.save("first.pt", {"evaluated": CODE})
    folder.save("model.pt", {"pretrained": "first.pt"})
    assert "evaluated of first.pt" in folder.refusal()


@pytest.mark.parametrize("is_zip", [True, False])
def test_a_pickle_calls_nothing_on_any_torch(folder, is_zip):
    torch.save({"args": Touch()}, folder.path / "model.pt", _use_new_zipfile_serialization=is_zip)
    assert "model.pt holds io.open" in folder.refusal().replace("_io.", "io.")


def test_nor_does_one_that_a_setting_names(folder):
    torch.save(Touch(), folder.path / "other.pt")
    (folder.path / "other.pkl").write_bytes(pickle.dumps(Touch()))
    for settings in ({"weights": "other.pt"}, {"vocabulary": "other.pkl"}):
        folder.save("model.pt", settings)
        assert "io.open, which torch's safe loading does not allow" in folder.refusal()
    folder.draw(**{UNSAFE: "1"}).succeeded()
    assert folder.ran


@pytest.mark.skipif(torch.__version__ >= "2.6", reason="torch's own safe loading sees to these")
def test_old_torch_neither_loads_torchscript_nor_lets_a_pickle_change_a_class(folder):
    torch.jit.script(torch.nn.Tanh()).save(str(folder.path / "model.pt"))
    assert "is a TorchScript program" in folder.refusal()
    sets_an_attribute = b"\x80\x02cargparse\nNamespace\nN}X\x01\x00\x00\x00aK\x01s\x86b."
    (folder.path / "model.pt").write_bytes(sets_an_attribute)
    assert "holds a change to a class" in folder.refusal()
