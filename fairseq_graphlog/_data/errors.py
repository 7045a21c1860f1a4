"""The error for bad input."""


class InputError(ValueError):
    """What was asked for cannot be done. The message says why, in one line."""
