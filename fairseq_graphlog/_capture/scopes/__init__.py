"""Whose code is this? The module, function and line of each op."""
