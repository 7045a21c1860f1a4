"""Imports fairseq once, then runs each requested command in a fork of this process.

The plugin is never imported here, so each run loads it as a user's would.
"""

import contextlib
import importlib
import json
import os
import sys
import traceback

import fairseq_cli.hydra_train  # noqa: F401

from tests.support import observer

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
    observed = observer.observe(request["probe_inputs"])
    try:
        module = importlib.import_module(request["module"])
        (getattr(module, "cli_main", None) or module.main)()
    except SystemExit:
        raise
    except BaseException:  # noqa: BLE001
        traceback.print_exc()
        raise SystemExit(1) from None
    finally:
        observed.save(request["report"])


def serve():
    for line in sys.stdin:
        child = os.fork()
        if child == 0:
            return run(json.loads(line))
        _, status = os.waitpid(child, 0)
        print(os.WEXITSTATUS(status) if os.WIFEXITED(status) else -1, flush=True)
    return None


if __name__ == "__main__":
    serve()
