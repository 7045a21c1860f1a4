"""`check` changes no file, with whatever help the kernel gives, and a job reads what it wrote."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from fairseq_graphlog._launch import interception, kernel
from fairseq_graphlog._launch.job import WRITABLE, Job
from tests.library.test_run_loops import LOOP, SET_UP
from tests.support import file_operations
from tests.support.scripts import forked, python, write

NO_KERNEL = ("overlay", "interception", "landlock")
OLD = b"the weights of a finished job"
SAVES = """
import os, pathlib, shutil, sqlite3, tempfile, numpy
os.chdir("job")
with open("last.pt", "wb") as file: torch.save(model.state_dict(), file)
torch.save(model.state_dict(), "best.pt"); model.load_state_dict(torch.load("best.pt"))
if not hasattr(torch.jit, "script"): os.truncate("scripted.pt", 0)
else: torch.jit.script(model).save("scripted.pt"); torch.jit.load("scripted.pt")
shutil.rmtree("step_1"); os.makedirs("step_2/shards")
numpy.save("step_2/shards/a.npy", [1]); assert numpy.load("step_2/shards/a.npy") == [1]
with open("log.txt", "a") as file: file.write("!")
assert pathlib.Path("log.txt").read_text().endswith("job!")
os.replace(tempfile.mkstemp()[1], "config.json"); assert not os.path.getsize("config.json")
sqlite3.connect("runs.db").execute("create table runs (loss)")
assert [x.name for x in pathlib.Path().glob("step_*")] == ["step_2"]
os.chdir("step_2"); assert os.getcwd().endswith("job/step_2") and os.listdir() == ["shards"]
"""
FILES = ["best.pt", "config.json", "last.pt", "log.txt", "scripted.pt", "step_1/model.pt"]


@pytest.fixture
def job(tmp_path):
    for name in FILES:
        (tmp_path / "job" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "job" / name).write_bytes(OLD)
    before = contents(tmp_path / "job")
    yield tmp_path / "job"
    assert contents(tmp_path / "job") == before


def contents(folder):
    return {x: x.is_file() and (x.read_bytes(), x.stat().st_mtime_ns) for x in folder.rglob("*")}


def report(folder, body, without=(), command=("python", "train.py")):
    """Check a script on a kernel `without` some of the means in `NO_KERNEL`."""
    write(folder, f"{SET_UP}{body}\n{LOOP}")
    run = forked(folder, "check", "--format", "json", *command, lacking=without)
    assert run.status == 0, run.err
    return json.loads(run.out)


def needs(feature, tmp_path):
    (scratch := tmp_path / "probe").mkdir()
    attempts = {
        "landlock": kernel.landlock_version,
        "overlay": lambda: kernel.overlay(str(scratch), [tmp_path], [str(scratch)]),
        "interception": interception.install_filter,
    }
    if not kernel.works(attempts[feature]):
        pytest.skip(f"this kernel has no {feature} for us")


@pytest.mark.parametrize("without", [(), ("overlay",), NO_KERNEL], ids=str)
def test_ordinary_writes_succeed_and_change_nothing(without, job):
    found = report(job.parent, SAVES, without)
    assert found["changes"].pop("remove")[0] == "job/step_1"
    assert found["changes"] == {
        "change": [f"job/{each}" for each in FILES[:-1]],
        "create": ["job/runs.db", "job/step_2/shards/a.npy"],
    }
    assert found["refused"] == []


SHELL = """
rm -r job/step_1; test ! -e job/step_1
echo new > job/best.pt; grep new job/best.pt
mkdir -p job/new; mkdir -p job/new/logs; mv job/last.pt job/new; cp job/new/last.pt job/new/logs
cd job/new/logs; echo more | tee -a last.pt; grep jobmore last.pt; ln -s last.pt link; test -s link
chmod +x last.pt; test -x last.pt; rm link; cd ../../..
python train.py
"""


@pytest.mark.parametrize("means", ["overlay", "interception"])
def test_a_shell_writes_and_reads_back(means, job):
    needs(means, job.parent)
    found = report(job.parent, "", {*NO_KERNEL} - {means}, ("sh", "-ec", SHELL))["changes"]
    assert found["remove"][:2] == ["job/last.pt", "job/step_1"]
    assert found["change"] == ["job/best.pt"]
    assert found["create"] == ["job/new/last.pt", "job/new/logs/last.pt"]


def test_what_cannot_be_diverted_is_refused_by_the_kernel(job):
    needs("landlock", job.parent)
    commands = ["echo > job/best.pt", "rm job/last.pt", "mv job/log.txt job/x", "mkdir job/new"]
    report(job.parent, f"import os\nassert all(map(os.system, {commands}))\n", NO_KERNEL[:2])


def test_a_write_around_the_wrappers_is_refused_and_named(job):
    body = "import contextlib, io\nwith contextlib.suppress(OSError): io.FileIO('job/best.pt', 'w')"
    found = report(job.parent, body, NO_KERNEL)
    assert found["refused"] == ["job/best.pt"]


def test_a_shell_is_refused_where_nothing_could_stop_it(job):
    run = forked(job.parent, "check", "sh", "-c", "rm job/best.pt", lacking=NO_KERNEL)
    assert (run.status, "cannot keep a shell" in run.err) == (2, True)


def test_only_the_known_caches_are_really_written(tmp_path):
    body = """
import os, pathlib
for name in ("huggingface/hub/download", "my_project/model.pt"):
    file = pathlib.Path(os.environ["XDG_CACHE_HOME"], name)
    file.parent.mkdir(parents=True, exist_ok=True); file.touch()
"""
    write(tmp_path, SET_UP + body + LOOP)
    cache = tmp_path / "cache"
    env = {"XDG_CACHE_HOME": str(cache), "HF_HOME": "", "HF_HUB_CACHE": ""}
    assert forked(tmp_path, "check", "train.py", env=env).status == 0
    left = sorted(str(each.relative_to(cache)) for each in cache.rglob("*") if each.is_file())
    assert left == ["huggingface/hub/download"]


def test_pythons_diversion_behaves_as_the_real_file_system(tmp_path):
    """Seeded random operations give the same results and errors with it as without."""
    folder, scratch = tmp_path / "folder", tmp_path / "scratch"

    def outcomes(env):
        shutil.rmtree(folder, ignore_errors=True)
        file_operations.populate(folder)
        before = contents(folder)
        command = [sys.executable, file_operations.__file__]
        done = subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stdout.splitlines(), contents(folder) == before

    scratch.mkdir()
    env = {
        **Job(str(scratch)).environment(),
        WRITABLE: str(scratch),
        "PYTHONDONTWRITEBYTECODE": "1",
    }
    (real, was_kept), (diverted, is_kept) = outcomes(os.environ), outcomes(env)
    for one, other in zip(real, diverted):
        assert other == one
    assert (len(diverted), was_kept, is_kept) == (len(real), False, True)
    assert not Path(scratch, "refused").exists()


def test_safetensors_are_diverted_without_the_kernel(job):
    pytest.importorskip("safetensors")
    body = """
from safetensors.torch import load_file, save_file
save_file({"x": X}, "job/best.pt"); assert load_file("job/best.pt")["x"].equal(X)
"""
    found = report(job.parent, body, NO_KERNEL)
    assert found["changes"]["change"] == ["job/best.pt"]


def test_staged_data_is_found_and_shared_memory_is_real_until_the_end(job):
    needs("interception", job.parent)
    shared = Path(f"/dev/shm/graphlog-test-{os.getpid()}")
    script = f"""
        grep finished $TMPDIR/best.pt; echo new > $TMPDIR/best.pt
        echo new > {shared}; test $(stat -fc %T {shared}) = tmpfs
        python train.py
    """
    write(job.parent, SET_UP + LOOP)
    (staged := job.parent / "staged").mkdir()
    (staged / "best.pt").write_bytes(OLD)
    run = python(job.parent, "-m", "fairseq_graphlog", "check", "sh", "-ec", script, TMPDIR=staged)
    assert run.status == 0, run.err
    assert not shared.exists()
    assert [each.read_bytes() for each in staged.iterdir()] == [OLD]
