"""Imports fairseq once, then runs each requested command in a fork of this process.

The plugin is never imported here, so each run loads it as a user's would.
"""

import atexit
import contextlib
import gc
import importlib
import json
import os
import sys
import traceback

import fairseq_cli.train  # noqa: F401

from tests.support import in_place, observer

with contextlib.suppress(ImportError):
    importlib.import_module("fairseq_cli.hydra_train")  # fairseq 0.10 has none
with contextlib.suppress(ImportError):
    importlib.import_module("torch._dynamo")  # torch's optimizers import it, slowly


def run(request):
    log = os.open(request["log"], os.O_WRONLY | os.O_CREAT | os.O_TRUNC)
    os.dup2(log, 1)
    os.dup2(log, 2)
    os.chdir(request["cwd"])
    os.environ.update(request["env"])
    sys.argv = [request["module"], *request["args"]]
    if not request["importable"]:
        sys.path.remove(os.path.dirname(os.path.dirname(os.path.dirname(__file__))))
    in_place.install()
    observed = observer.observe(request["probe_inputs"])
    try:
        module = importlib.import_module(request["module"])
        return (getattr(module, "cli_main", None) or module.main)() or 0
    except SystemExit as stop:
        if isinstance(stop.code, str):
            print(stop.code)
        return bool(stop.code)
    except BaseException:  # noqa: BLE001
        traceback.print_exc()
        return 1
    finally:
        observed.save(request["report"])


def serve():
    gc.freeze()  # or each fork's collector would touch, and so copy, all of this memory
    for line in sys.stdin:
        child = os.fork()
        if child == 0:
            status = run(json.loads(line))
            atexit._run_exitfuncs()
            sys.stdout.flush()
            os._exit(status)  # a full shutdown takes longer than the run
        _, status = os.waitpid(child, 0)
        print(os.WEXITSTATUS(status) if os.WIFEXITED(status) else -1, flush=True)


if __name__ == "__main__":
    serve()
