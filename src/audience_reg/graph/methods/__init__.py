"""The ways to embed a graph."""
