"""Lets `run` and `check` start a Python command in a fork that has imported torch already.

That saves seconds in each test. Everything else is real: the guard, `sitecustomize` and the notes.
tests/library/test_launcher.py starts new processes.
"""

import atexit
import importlib
import itertools
import os
import runpy
import signal
import sys
import tempfile

_EXEC = os.execvpe


def install():
    os.execvpe = _exec


def _exec(program, command, environment):
    if program == "env":
        variables = [*itertools.takewhile(lambda word: "=" in word, command[1:])]
        environment = {**environment, **dict(each.split("=", 1) for each in variables)}
        program, *_ = command = command[1 + len(variables) :]
    if not os.path.basename(program).startswith("python"):
        _EXEC(program, command, environment)
    os.execvpe, tempfile.tempdir = _EXEC, None
    os.environ.update(environment)
    sys.dont_write_bytecode = "PYTHONDONTWRITEBYTECODE" in environment
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    sys.path.insert(0, environment["PYTHONPATH"].split(os.pathsep)[0])
    sys.modules.pop("sitecustomize", None)
    atexit._clear()
    status = 0
    try:
        importlib.import_module("sitecustomize")
        _main([each for each in command[1:] if each not in ("-u", "-B")])
    except SystemExit as stop:
        status = stop.code if isinstance(stop.code, int) else int(stop.code is not None)
    except BaseException as error:  # noqa: BLE001
        sys.last_value, status = error, 1
        sys.excepthook(type(error), error, error.__traceback__)
    atexit._run_exitfuncs()
    sys.stdout.flush()
    os._exit(status)


def _main(words):
    sys.argv = words[1:] if words[0] in ("-c", "-m") else words
    if words[0] == "-c":
        exec(words[1], {})
    elif words[0] == "-m":
        runpy.run_module(words[1], run_name="__main__")
    else:
        runpy.run_path(words[0], run_name="__main__")
