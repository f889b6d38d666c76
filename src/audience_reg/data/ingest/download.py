"""Fetch a data set's archive once."""

import hashlib
import http.client
import urllib.request
from pathlib import Path

from filelock import FileLock
from tqdm.auto import tqdm

from audience_reg.data.ingest.files import MAX_UNPACKED
from audience_reg.errors import InputError
from audience_reg.storage import cache_folder, whole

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


def download(url: str) -> Path:
    """The cached copy of `url`, fetched again only if the server says that it has changed."""
    path = cache_folder("downloads") / hashlib.sha256(url.encode()).hexdigest()[:32]
    version = path.with_suffix(".version")
    with FileLock(path.with_suffix(".lock")):
        if path.exists() and version.exists() and not _changed(url, version.read_text(encoding="utf-8")):
            return path
        try:
            with _request(url, "GET", timeout=60) as response, whole(path) as part, part.open("wb") as file:
                size = response.length
                with tqdm.wrapattr(file, "write", total=size, desc="Downloading", disable=None) as counted:
                    while chunk := response.read(2**16):
                        counted.write(chunk)
                        if max(size or 0, file.tell()) > MAX_UNPACKED:
                            raise OSError(f"it is larger than {MAX_UNPACKED // 2**30} GiB")
                if size is not None and file.tell() != size:
                    raise OSError(f"it was cut off after {file.tell():,} of {size:,} bytes")
            version.write_text(_version(response), encoding="utf-8")
        except _FAILURES as error:
            raise InputError(f"Could not download {url}: {error}. Try again, or pass a local copy.") from error
    return path
