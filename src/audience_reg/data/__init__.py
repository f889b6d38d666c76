"""Corpora: reading them, choosing audiences, splitting and auditing."""

from lazy_loader import attach_stub

# The names in __init__.pyi are imported when first used, so the trainer can take audiences and labels without a reader.
__getattr__, __dir__, __all__ = attach_stub(__name__, __file__)
