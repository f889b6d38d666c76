"""One file for each way to embed a graph."""
