"""The fairseq plugin, and the parts of `check` and `draw` that use fairseq."""
