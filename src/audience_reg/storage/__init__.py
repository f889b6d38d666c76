"""Where the cache is, which formats open, and how files are written whole or not at all."""

from audience_reg.storage.cache import cache_entry, cache_folder, clear_cache, hold, prune_cache
from audience_reg.storage.formats import ZstdError, check_version, open_bytes
from audience_reg.storage.writing import new_folder, require_unused, whole, write_text, writing_to
