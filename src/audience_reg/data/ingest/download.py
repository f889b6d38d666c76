"""Fetch a data set's archive once."""

import hashlib
import http.client
import logging
import urllib.request
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from filelock import FileLock
from tqdm.auto import tqdm

from audience_reg.data.ingest.files import MAX_UNPACKED
from audience_reg.errors import InputError
from audience_reg.storage.cache import Lease, cache_folder, writing_to_cache
from audience_reg.storage.writing import DiskError, whole, write_text

logger = logging.getLogger(__name__)

Result = TypeVar("Result")
_FAILURES = (OSError, ValueError, http.client.HTTPException)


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


def download(url: str, read: Callable[[Path, Path], Result]) -> Result:
    """Call `read` with a copy of `url` and its lasting place in the cache.

    It is fetched again only if the server says that it has changed, and the new copy replaces the old one only once
    it has been read: a server may answer with anything.
    """
    path = cache_folder("downloads") / hashlib.sha256(url.encode()).hexdigest()[:32]
    note = path.with_suffix(".version")
    with Lease(path), FileLock(path.with_suffix(".lock")):
        version, _, size = (note.read_text("utf-8", "replace") if note.exists() else "").partition("\n")
        # Earlier releases noted no size, but the server's Content-Length is in the version.
        found = str(path.stat().st_size) if path.exists() else None
        is_whole = found == size or (not size and f"'{found}'" in version)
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
