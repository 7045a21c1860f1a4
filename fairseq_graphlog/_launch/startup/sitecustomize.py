"""Runs first in every Python below `run` or `check`, so even Python 2 must be able to read it."""

import os
import sys

_folder = os.path.dirname(__file__)
try:
    if sys.version_info >= (3, 8):  # noqa: UP036
        __import__("graphlog_startup").start()
finally:
    sys.path[:] = [each for each in sys.path if each != _folder]
    # Python imports only the first module of this name, so import the one that ours hides.
    _ours = sys.modules.pop(__name__)
    try:
        __import__(__name__)
    except ImportError as _error:
        if getattr(_error, "name", __name__) != __name__:
            raise
    finally:
        sys.modules.setdefault(__name__, _ours)
