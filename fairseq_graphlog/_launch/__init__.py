"""Starts the user's command for `run` and `check`, and keeps it from changing files."""
