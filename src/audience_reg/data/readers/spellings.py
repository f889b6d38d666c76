"""What the platforms' Python clients save, spelled again as the API gives it."""

import json
import re
from typing import Any

MASTODON_PY = "_mastopy_data"  # where Mastodon.py's `to_json` puts a record, or a list of them
_FROM_MODEL = re.compile(r'"(py_type|indexed_at|created_at|reposted_by|not_found|display_name)":')


def in_camel_case(value: dict[str, Any]) -> dict[str, Any]:
    """atproto's models have "indexed_at" for Bluesky's "indexedAt", and null for every field that is absent."""
    text = json.dumps(value)
    return json.loads(text, object_hook=_respelled) if _FROM_MODEL.search(text) else value


def _respelled(record: dict[str, Any]) -> dict[str, Any]:
    return {_camel_case(key): value for key, value in record.items() if value is not None}


def _camel_case(key: str) -> str:
    return "$type" if key == "py_type" else re.sub(r"_(\w)", lambda match: match[1].upper(), key)
