"""Finds outputs that depend on other examples, on later positions or on padding."""
