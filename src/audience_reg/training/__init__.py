"""Training a text classifier with its audience."""
