"""Turns a graph into event files, tables, pictures, pages and diffs. None of these changes it."""
