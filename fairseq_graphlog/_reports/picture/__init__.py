"""A graph as a Graphviz picture."""
