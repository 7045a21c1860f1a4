"""Everything that touches torch: it turns a running step into a recording."""
