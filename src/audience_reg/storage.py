"""Where the cache is, and how a folder is written whole or not at all."""

import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from platformdirs import user_cache_path

from audience_reg.errors import InputError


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
def new_folder(path: str | os.PathLike[str]) -> Iterator[Path]:
    """Yield a scratch folder that becomes `path` only if the block ends without an error."""
    require_unused(path)
    path = Path(path).resolve()
    scratch = path.with_name(f".{path.name}.{uuid.uuid4().hex}")
    scratch.mkdir(parents=True)
    try:
        yield scratch
        if path.exists():
            for entry in scratch.iterdir():  # the empty folder may be a mount point or someone's working directory
                shutil.move(entry, path)
        else:
            scratch.rename(path)
    finally:
        shutil.rmtree(scratch, ignore_errors=True)
