"""Train a text classifier with its audience; predict from text alone."""
