"""Finds where two models first disagree, by pairing their ops' results by value.

A result's *twin* is the reference's result with the same values, in any order of the axes. A result
that has gone wrong has at most a *counterpart*: the one that it should have equalled.
"""
