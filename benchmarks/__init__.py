"""Speed and memory, measured side by side. scripts/benchmark runs it."""
