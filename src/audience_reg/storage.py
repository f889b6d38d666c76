"""Where the cache is, which formats open, and how files are written whole or not at all."""

import bz2
import gzip
import lzma
import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from platformdirs import user_cache_path

from audience_reg.errors import InputError

_OPENERS: dict[bytes, Any] = {b"\x1f\x8b": gzip.open, b"BZh": bz2.open, b"\xfd7zXZ": lzma.open}


def open_bytes(path: Path) -> IO[bytes]:
    """Open a file, through gzip, bzip2 or xz if its first bytes say so."""
    with path.open("rb") as file:
        start = file.read(5)
    return next((opener for magic, opener in _OPENERS.items() if start.startswith(magic)), open)(path, "rb")


def check_version(stored: object, found: object, newest: int) -> None:
    """Refuse what a later release stored. Every earlier version of a format opens."""
    if found not in range(1, newest + 1):
        raise InputError(
            f"{stored} has format version {found!r}, and this release reads up to {newest}. Upgrade audience-reg."
        )


def cache_folder(kind: str) -> Path:
    """One part of the cache. It holds users' data, so only its owner may open it."""
    folder = Path(os.environ.get("AUDIENCE_REG_CACHE") or user_cache_path("audience-reg")) / kind
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    return folder


def require_unused(path: str | os.PathLike[str]) -> None:
    """Refuse a path that is a file, or a folder with something in it."""
    path = Path(path)
    if path.exists() and (not path.is_dir() or any(path.iterdir())):
        raise InputError(f"{path} already exists and is not an empty folder. Choose another, or remove it first.")


@contextmanager
def whole(path: str | os.PathLike[str]) -> Iterator[Path]:
    """Yield a scratch path. The file or folder made there becomes `path` only if the block ends without an error."""
    path = Path(path).resolve()
    scratch = path.with_name(f".{path.name}.{uuid.uuid4().hex}")
    try:
        yield scratch
        if path.is_dir():
            for entry in scratch.iterdir():  # the empty folder may be a mount point or someone's working directory
                shutil.move(entry, path)
        else:
            scratch.replace(path)
    finally:
        shutil.rmtree(scratch, ignore_errors=True) if scratch.is_dir() else scratch.unlink(missing_ok=True)


@contextmanager
def new_folder(path: str | os.PathLike[str]) -> Iterator[Path]:
    require_unused(path)
    with whole(path) as scratch:
        scratch.mkdir(parents=True)
        yield scratch


def write_text(path: Path, text: str) -> None:
    with whole(path) as scratch:
        scratch.write_text(text, encoding="utf-8", newline="\n")
