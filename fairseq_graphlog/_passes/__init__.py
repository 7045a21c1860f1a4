"""Everything that calls a model of its own accord, which a training job never does.

`sandbox.py` makes one such call. On it, `passes.py` repeats a call with changed inputs.
`batch.py`, `future.py` and `padding.py` each ask one question that way, and `search.py` runs them.
"""
