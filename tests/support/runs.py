"""Runs fairseq's real commands for the tests."""

import itertools
import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

from fairseq_graphlog import load
from tests.support import zoo
from tests.support.events import only_graph

CHECKOUT = Path(__file__).resolve().parents[2]
# One thread keeps sums in one order, and makes forking safe.
ENVIRONMENT = {**os.environ, "OMP_NUM_THREADS": "1", "TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD": "1"}
ENVIRONMENT["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
ENVIRONMENT.pop("PYTHONPATH", None)
_USER_DIR = Path(__file__).with_name("user_dir.py")
PLUGIN = ["--user-dir", "fairseq_graphlog"]


class Run:
    def __init__(self, folder, status, log, facts=None):
        self.folder, self.status, self.log, self.facts = folder, status, log, facts or {}
        self.logdir = folder / "tb"

    @property
    def weights(self):
        return self.facts["weights"]

    @property
    def graph(self):
        return only_graph(self.logdir / "train")

    @property
    def parameters(self):
        """Return fairseq's own count of the model's parameters, as our tables write it."""
        count = re.search(r"num\.(?: shared)? model params: ([\d,]+)", self.log)[1]
        return f"{int(count.replace(',', '')):,}"

    def messages(self, level):
        """Return the plugin's log lines, in fairseq's format or in hydra's."""
        prefix = rf"(?:\| {level} \| fairseq_graphlog \| |\[fairseq_graphlog\]\[{level}\] - )"
        return re.findall(f"{prefix}(.*)", self.log)

    @property
    def warnings(self):
        return self.messages("WARNING")

    @property
    def stored_warnings(self):
        """Return the findings of the last graph that are warnings."""
        return [each for each in load(self.logdir / "train").findings if each.level == "warning"]

    def succeeded(self):
        assert self.status == 0, self.log[-4000:]
        return self


class Fairseq:
    def __init__(self, root):
        self._root = root
        self._numbers = itertools.count()
        self._server = subprocess.Popen(
            [sys.executable, "-m", "tests.support.fork_server"],
            cwd=CHECKOUT,
            env=ENVIRONMENT,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )
        self._cache = {}
        self.data = root / "data"
        self.own_model = ["--user-dir", root / "my_models", "--arch", "adapted_tiny"]
        (root / "my_models").mkdir()
        shutil.copy(_USER_DIR, root / "my_models/__init__.py")
        self.call("tests.support.zoo_data", self.data).succeeded()

    def close(self):
        self._server.stdin.close()
        self._server.wait()

    def new_folder(self):
        folder = self._root / f"run{next(self._numbers)}"
        folder.mkdir()
        return folder

    def call(self, module, *args, folder=None, cwd=CHECKOUT, env=(), plugin=True, probe=False):
        """Run a module's command line in a fork; without `plugin`, ours can't be imported."""
        folder = folder or self.new_folder()
        log, report = folder / "log.txt", folder / "report.json"
        request = {
            "module": module,
            "args": [str(each) for each in args],
            "cwd": str(cwd),
            "env": dict(env),
            "importable": plugin,
            "probe_inputs": probe,
            "log": str(log),
            "report": str(report),
        }
        print(json.dumps(request), file=self._server.stdin, flush=True)
        status = int(self._server.stdout.readline())
        return Run(folder, status, log.read_text(), json.loads(report.read_text()))

    def arguments(self, name, folder):
        if zoo.is_hydra(name):
            places = [f"common.tensorboard_logdir={folder}/tb", f"checkpoint.save_dir={folder}/ck"]
            places.append(f"hydra.run.dir={folder}")
        else:
            places = ["--tensorboard-logdir", f"{folder}/tb", "--save-dir", f"{folder}/ck"]
        return [*zoo.arguments(name, self.data), *places]

    def train(self, name, *extra, folder=None, without=(), **options):
        folder = folder or self.new_folder()
        module = "fairseq_cli.hydra_train" if zoo.is_hydra(name) else "fairseq_cli.train"
        args = [each for each in self.arguments(name, folder) if each not in without]
        return self.call(module, *args, *extra, folder=folder, **options)

    def logged(self, name, *extra):
        """Return a zoo run with the flag on. It is made once."""
        flag = ["common.log_graph=true"] if zoo.is_hydra(name) else [*PLUGIN, "--log-graph"]
        return self._once((name, "on", *extra), lambda: self.train(name, *extra, *flag))

    def stock(self, name, *extra, probe=False):
        """Return the same run where the plugin does not exist."""
        key = (name, probe, *extra)
        return self._once(key, lambda: self.train(name, *extra, plugin=False, probe=probe))

    def planted(self, fault, *extra, **env):
        """Train a user's own model, with a fault of tests/support/user_dir.py in it."""
        return self.train("transformer", *self.own_model, *extra, env={"FAULT": fault, **env})

    def _once(self, key, make):
        if key not in self._cache:
            self._cache[key] = make().succeeded()
        return self._cache[key]


def command(program, *args, folder, cwd=CHECKOUT, env=(), bin_folder=None):
    """Run an installed program in a process of its own."""
    program = Path(bin_folder or Path(sys.executable).parent) / program
    done = subprocess.run(
        [program, *map(str, args)],
        cwd=cwd,
        env={**ENVIRONMENT, **dict(env)},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        timeout=300,
    )
    return Run(folder, done.returncode, done.stdout)


def planted_line(marker):
    """Return `file:line` of a fault in the user dir that `Fairseq.planted` trains with."""
    lines = _USER_DIR.read_text().splitlines()
    (number,) = [n for n, line in enumerate(lines, 1) if line.endswith(f"# {marker}")]
    return f"my_models/__init__.py:{number}"
