"""Everything that calls a model of its own accord, which a training job never does.

`sandbox.py` makes one such call, and repeats it with changed inputs: each is a *pass*.
The search for leaks, `compare` and the check of decoding compare passes, by `numerics.py`.
"""
