"""Fetch a data set once, from a URL or the Hugging Face Hub. Our own readers then keep its ids exact."""

import hashlib
import http.client
import logging
import os
import posixpath
import re
import urllib.request
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from itertools import chain
from pathlib import Path
from typing import Any

from datasets.data_files import DataFilesDict, get_data_patterns, sanitize_patterns
from filelock import FileLock
from huggingface_hub import DatasetCard, snapshot_download
from tqdm.auto import tqdm

from audience_reg.data.ingest.files import MAX_UNPACKED, Files
from audience_reg.data.ingest.layout import is_table_file, stem, table_by_name
from audience_reg.errors import InputError
from audience_reg.storage.cache import Lease, cache_folder, writing_to_cache
from audience_reg.storage.writing import DiskError, whole, write_text

logger = logging.getLogger(__name__)

_FAILURES = (OSError, ValueError, http.client.HTTPException)

_PREFIX = "hf://datasets/"
_TABLES = ["*.parquet", "*.csv*", "*.tsv*", "*.json*", "*.ndjson*", "*.xlsx"]


def _lease(address: str) -> Lease:
    return Lease(cache_folder("downloads") / hashlib.sha256(address.encode()).hexdigest()[:32])


def _request(url: str, method: str, timeout: float) -> http.client.HTTPResponse:
    request = urllib.request.Request(url, method=method, headers={"User-Agent": "audience-reg"})
    return urllib.request.urlopen(request, timeout=timeout)


def _version(response: http.client.HTTPResponse) -> str:
    return repr([response.headers[name] for name in ("ETag", "Last-Modified", "Content-Length")])


def _changed(url: str, version: str) -> bool:
    try:
        with _request(url, "HEAD", timeout=5) as response:
            return _version(response) != version
    except _FAILURES:  # offline, the copy that we have will do
        return False


def _fetch(url: str, path: Path) -> str:
    """Write the body to `path`, and return its version."""
    try:
        with _request(url, "GET", timeout=60) as response, writing_to_cache(), path.open("wb") as file:
            if response.status != 200:
                raise OSError(f"the server answered {response.status} {response.reason}, without the file")
            size = response.length
            with tqdm.wrapattr(file, "write", total=size, desc="Downloading", disable=None) as counted:
                while chunk := response.read(2**16):
                    counted.write(chunk)
                    if max(size or 0, file.tell()) > MAX_UNPACKED:
                        raise OSError(f"it is larger than {MAX_UNPACKED // 2**30} GiB")
            if size is not None and file.tell() != size:
                raise OSError(f"it was cut off after {file.tell():,} of {size:,} bytes")
            if not file.tell():
                raise OSError("the server sent nothing")
            return _version(response)
    except DiskError:
        raise
    except _FAILURES as error:
        raise InputError(f"Could not download {url}: {error}. Try again, or pass a local copy.") from error


def download(url: str, read: Callable[[Path, Path], Lease]) -> Lease:
    """Call `read` with a copy of `url` and its lasting place in the cache.

    It is fetched again only if the server says that it has changed, and the new copy replaces the old one only once
    it has been read: a server may answer with anything.
    """
    with _lease(url) as path, FileLock(path.with_suffix(".lock")):
        note = path.with_suffix(".version")
        version, _, size = (note.read_text("utf-8", "replace") if note.exists() else "").partition("\n")
        is_whole = path.exists() and size == str(path.stat().st_size)
        if is_whole and not _changed(url, version):
            return read(path, path)
        try:
            with whole(path) as part:
                version = _fetch(url, part)
                result = read(part, path)
        except InputError as error:
            if not is_whole or isinstance(error, DiskError):
                raise
            logger.warning("Using the earlier copy of %s, since a new one failed: %s", url, error)
            return read(path, path)
        write_text(note, f"{version}\n{path.stat().st_size}")
        return result


def hub_id(data: object) -> str | None:
    """The id in "owner/name", unless that is more likely a mistyped path: then the Hub is not asked."""
    name = data.removeprefix(_PREFIX) if isinstance(data, str) else ""
    if not re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", name):
        return None
    return name if name != data or not (Path(name).parent.exists() or stem(name) != name) else None


def _configuration(card: Path, name: str) -> dict[str, Any]:
    """The one that `datasets.load_dataset` takes by default."""
    configs: Any = card.exists() and DatasetCard.load(card, ignore_metadata_errors=True).data.get("configs")
    for one in configs or [{"default": True}]:
        if one.get("default") or len(configs) == 1 or one["config_name"] == "default":
            return one
    raise InputError(
        f"{name} has several configurations ({', '.join(one['config_name'] for one in configs[:8])}). "
        f'Choose one with datasets.load_dataset("{name}", NAME), and pass the result or save it as Parquet.'
    )


def _snapshot(name: str, entry: Path, patterns: list[str]) -> Path:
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


@contextmanager
def hub_files(name: str) -> Iterator[tuple[Files, Files, list[str]]]:
    """The files that may make a corpus, and the tables with the split of each, as `datasets.load_dataset` finds them.

    No code of the data set's own is fetched, let alone run.
    """
    with _lease(_PREFIX + name) as entry:
        configuration = _configuration(_snapshot(name, entry, ["README.md"]) / "README.md", name)
        data_dir = str(configuration.get("data_dir") or ".")
        patterns = (listed := configuration.get("data_files")) and sanitize_patterns(listed)
        wanted = []
        for pattern in chain(*patterns.values()) if patterns else _TABLES:
            path = posixpath.normpath(posixpath.join(data_dir, pattern))
            if path.startswith(("/", "../")) or re.search("://|::", f"{data_dir} {pattern}"):
                raise InputError(
                    f'The card of {name} names files outside it ("{path}"). Load it yourself, and pass that.'
                )
            wanted.append(path.replace("**/", "*"))  # for the Hub's client, "*" crosses folders and "**/" needs one
        folder = _snapshot(name, entry, wanted)
        base = folder / data_dir
        splits: dict[str, str] = {}
        with suppress(FileNotFoundError):
            found = DataFilesDict.from_patterns(patterns or get_data_patterns(base.as_posix()), base.as_posix())
            for split, files in found.items():
                for file in filter(is_table_file, files):
                    splits[Path(os.path.relpath(file, folder)).as_posix()] = str(split)
        named = sorted(splits) if all(map(table_by_name, splits)) else []
        yield Files(folder, named) if patterns else Files(base), Files(folder, splits), list(splits.values())
