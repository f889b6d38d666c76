"""Fetch a data set's files from the Hugging Face Hub. Our own readers then keep its ids exact."""

import hashlib
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from datasets.data_files import DataFilesDict, get_data_patterns, sanitize_patterns
from huggingface_hub import DatasetCard, snapshot_download

from audience_reg.data.ingest.layout import is_table_file, stem
from audience_reg.errors import InputError
from audience_reg.storage.cache import Lease, cache_folder, writing_to_cache

_PREFIX = "hf://datasets/"
_TABLES = ["*.parquet", "*.csv*", "*.tsv*", "*.json*", "*.ndjson*", "*.xlsx"]


def hub_id(data: str) -> str | None:
    """The id in "owner/name", unless that is more likely a mistyped path: then the Hub is not asked."""
    name = data.removeprefix(_PREFIX)
    if not re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", name):
        return None
    return name if name != data or not (Path(name).parent.exists() or stem(name) != name) else None


def _patterns(folder: Path, name: str) -> dict[str, list[str]] | None:
    """The files of each split, if the data set's card names them."""
    card = folder / "README.md"
    configs: Any = DatasetCard.load(card, ignore_metadata_errors=True).data.get("configs") if card.exists() else None
    if not configs:
        return None
    chosen = [one for one in configs if len(configs) == 1 or one.get("default") or one["config_name"] == "default"]
    if not chosen:
        raise InputError(
            f"{name} has several configurations ({', '.join(one['config_name'] for one in configs[:8])}). "
            f'Choose one with datasets.load_dataset("{name}", NAME), and pass the result or save it as Parquet.'
        )
    return sanitize_patterns(chosen[0]["data_files"]) if chosen[0].get("data_files") else None


@contextmanager
def fetched(name: str) -> Iterator[Path]:
    """The folder that holds the data set's tables. No code of its own is fetched, let alone run."""
    entry = cache_folder("downloads") / hashlib.sha256(f"{_PREFIX}{name}".encode()).hexdigest()[:32]

    def fetch(patterns: list[str]) -> Path:
        try:
            with writing_to_cache():
                return Path(snapshot_download(name, repo_type="dataset", cache_dir=entry, allow_patterns=patterns))
        except InputError:
            raise
        except Exception as error:  # the Hub's client passes on the errors of whichever HTTP library it uses
            raise InputError(
                f"{name} does not exist on this machine, and the Hub did not give a data set of that name "
                f"({str(error).strip().partition(chr(10))[0]}). Check the path; for a private data set, log in first."
            ) from error

    with Lease(entry):
        patterns = _patterns(fetch(["README.md"]), name)
        yield fetch([pattern for some in patterns.values() for pattern in some] if patterns else _TABLES)


def split_files(folder: Path, name: str) -> dict[str, list[str]]:
    """The table files of each split, as `datasets.load_dataset` would find them."""
    try:
        patterns = _patterns(folder, name) or get_data_patterns(folder.as_posix())
        found = DataFilesDict.from_patterns(patterns, base_path=folder.as_posix())
    except FileNotFoundError:
        found = {}
    inside = {
        str(split): [Path(file).relative_to(folder).as_posix() for file in files if is_table_file(file)]
        for split, files in found.items()
    }
    if not any(inside.values()):
        raise InputError(f"{name} has no table in Parquet, CSV or JSON. Load it yourself, and pass the result.")
    return inside
