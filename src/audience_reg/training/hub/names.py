"""Names of models and data as they may be published: valid on the Hub, and without local paths."""

import re
from pathlib import Path, PureWindowsPath
from urllib.parse import urlsplit


def is_hub_id(name: object) -> bool:
    """Whether this reads as a repository's id, and not as a path on this machine."""
    pattern = r"\w[\w.-]*|\w[\w-]*/\w[\w.-]*"
    return isinstance(name, str) and bool(re.fullmatch(pattern, name, re.ASCII)) and not Path(name).exists()


def public_name(source: object) -> str:
    """A Hub id as it is; of a path or URL only the last part, since the rest may name people or hold a key."""
    text = str(source)
    if is_hub_id(source):
        return text
    return PureWindowsPath(urlsplit(text).path if "://" in text else text).name  # it splits at both kinds of slash


def as_hub_id(name: str) -> str:
    """The nearest name that the Hub accepts as a data set's id."""
    return name if is_hub_id(name) else re.sub(r"[^\w.]+", "-", name, flags=re.ASCII).strip(".-") or "corpus"
