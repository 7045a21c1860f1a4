"""Folds and boxes a copy of the recording into the graph that is drawn."""
