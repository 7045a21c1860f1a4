"""Where did this tensor come from? The edges between ops."""
