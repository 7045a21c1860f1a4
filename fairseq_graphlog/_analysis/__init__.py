"""Pure functions that turn a tape into a graph, and add a graph up."""
