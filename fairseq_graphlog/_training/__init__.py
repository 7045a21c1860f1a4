"""One step logger, and a thin adapter to it for each trainer."""
