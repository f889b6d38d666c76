"""Uploads, and the model card."""
