"""Train a text classifier with its audience; predict from text alone."""

from importlib import import_module
from importlib.metadata import version

from lazy_loader import attach_stub
from wrapt import register_post_import_hook

__version__ = version("audience-reg")
__getattr__, __dir__, __all__ = attach_stub(__name__, __file__)  # the names in __init__.pyi, imported when first used

# The models register with the Auto classes as soon as transformers is loaded, before or after this package.
# Programs that only read data or embed graphs never load it, and save its seconds and memory.
register_post_import_hook(lambda _: import_module("audience_reg.models"), "transformers")
