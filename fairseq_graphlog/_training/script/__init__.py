"""The adapter for a script that knows nothing of us: `run` and `check`."""
