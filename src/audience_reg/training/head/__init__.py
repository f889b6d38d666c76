"""The last layer of the classifier: the probe that it starts from, and the map that finishes its logits."""
