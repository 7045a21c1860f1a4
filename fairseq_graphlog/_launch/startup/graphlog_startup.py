"""Waits in a Python of the user's command until it imports torch, and loads the package then.

Launchers and helpers come here too. They pay for no import, and need not have the package.
"""

from __future__ import annotations

import atexit
import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_PACKAGE = "fairseq_graphlog"
# All that `_launch/follower.py` hooks. Each may be half imported by the time that it imports torch.
_FOLLOWED = frozenset({"torch", "fairseq", "transformers", "lightning", "pytorch_lightning"})


def start() -> None:
    folder = os.environ.get("FAIRSEQ_GRAPHLOG_FOLDER")
    if folder is None:
        return
    if "FAIRSEQ_GRAPHLOG_WRITABLE" in os.environ:
        if not os.path.isdir(folder):  # as in a job that a script has sent to a cluster
            os.write(2, b"fairseq-graphlog: this process is out of check's reach, and stops\n")
            os._exit(2)
        writable = os.environ["FAIRSEQ_GRAPHLOG_WRITABLE"].split("\n")
        __import__("graphlog_diversion").divert_writes(folder, writable)
        if ".resource_tracker" in " ".join(getattr(sys, "orig_argv", ())):
            sys.stderr = None  # it would blame the job for what was open when we killed it
    try:  # noqa: SIM105 - contextlib is an import
        open(os.path.join(folder, "python"), "a").close()
    except OSError:  # on another machine
        pass
    atexit.register(_at_exit)
    if _FOLLOWED.isdisjoint(sys.modules):
        sys.meta_path.insert(0, _Trigger())
    else:
        _call("follow")


class _Trigger:
    """An import hook that loads the package just before the first library that it follows."""

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if name not in _FOLLOWED:
            return None
        sys.meta_path = [each for each in sys.meta_path if each is not self]
        _call("follow")
        import importlib.util

        return importlib.util.find_spec(name)


def _at_exit() -> None:
    if os.environ.get("FAIRSEQ_GRAPHLOG_FIRST_PROCESS") == str(os.getpid()):
        _call("end_command")
    if isinstance(getattr(sys, "last_value", None), KeyboardInterrupt):
        # Python dies of the signal only if the last text that it ran raised this, and making a
        # named tuple runs text.
        try:
            exec("raise KeyboardInterrupt")
        except KeyboardInterrupt:
            return


def _call(function: str) -> None:
    """Call a function of `_launch/process.py`, from the launcher's own copy of the package."""
    import importlib.util

    try:
        if _PACKAGE not in sys.modules:
            file = os.path.abspath(os.path.join(__file__, "..", "..", "..", "__init__.py"))
            spec: Any = importlib.util.spec_from_file_location(_PACKAGE, file)
            sys.modules[_PACKAGE] = importlib.util.module_from_spec(spec)
            spec.loader.exec_module(sys.modules[_PACKAGE])
        getattr(importlib.import_module(f"{_PACKAGE}._launch.process"), function)()
    except Exception as error:  # noqa: BLE001 - no error of ours may stop the command
        sys.stderr.write(f"graphlog WARNING: could not follow {sys.executable} ({error!r})\n")
