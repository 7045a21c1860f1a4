"""Finds outputs that depend on other examples, on later positions or on padding.

A *trial* is a pass on a changed batch. Its *region* is the examples and positions in which the
results must stay as they are in the *baseline*, the pass on the unchanged batch.
"""
