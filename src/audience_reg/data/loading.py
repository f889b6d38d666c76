"""From a folder, file or URL to a cached folder of Arrow files."""

import hashlib
import json
import os
import re
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any

from filelock import FileLock

from audience_reg.data import readers
from audience_reg.data.ingest import tables
from audience_reg.data.ingest.download import download
from audience_reg.data.ingest.draft import Draft
from audience_reg.data.ingest.files import Archive, Files, is_archive
from audience_reg.data.ingest.table_files import ENDING
from audience_reg.data.readers import own
from audience_reg.errors import InputError
from audience_reg.storage import cache_folder, new_folder

_NOT_READING = {"__init__", "audiences", "audit", "duplicates", "join", "shortcuts", "splits", "synthetic"}


@cache
def _reader_version() -> str:
    """A hash of the code that reads data, so that no release is served what another made of the same files."""
    paths = sorted(Path(__file__).parent.rglob("*.py"))
    code = [path.read_bytes() for path in paths if path.parent.name == "readers" or path.stem not in _NOT_READING]
    return hashlib.sha256(b"".join(code)).hexdigest()


@contextmanager
def new_draft(columns: Mapping[str, str] | None = None) -> Iterator[Draft]:
    with tempfile.TemporaryDirectory(dir=cache_folder("scratch")) as scratch, tables.connect(Path(scratch)) as db:
        yield Draft(db, Path(scratch), columns)


def _key(files: Files, *settings: Any) -> str:
    digest = hashlib.sha256(json.dumps([_reader_version(), files.empty_folders, *settings], sort_keys=True).encode())
    for name in files.names:
        digest.update(os.fsencode(name) + b"\0")
        if len(files.names) <= 1000:
            with files.path(name).open("rb") as file:
                digest.update(hashlib.file_digest(file, "sha256").digest())
        else:  # reading a crawl to see whether it changed would cost what the cache saves
            stat = files.path(name).stat()
            digest.update(repr((stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns, stat.st_ino)).encode())
    return digest.hexdigest()[:32]


def _list(path: Path) -> Files:
    if not path.is_dir():
        return Files(path.parent, [path.name])
    top = Files(path, [entry.name for entry in path.iterdir()])
    for name in own.members(top):
        if (path / name).is_dir() and re.search(f"{ENDING}$", name, re.IGNORECASE):
            raise InputError(f"{path / name} is a folder of parts. Write the table as one file.")
    top = Files(path, [name for name in top.names if not (path / name).is_dir()])
    # A corpus folder may hold anything else too, such as training runs; none of that is looked at.
    return Files(path, own.members(top)) if own.recognises(top) else Files(path)


def cached(data: str | os.PathLike[str], columns: Mapping[str, str] | None) -> Path:
    """The cache folder for `data`, made now unless these very files were read before by this very code."""
    shown = os.fspath(data)
    is_url = bool(re.match(r"https?://", shown, re.IGNORECASE))
    path = download(shown) if is_url else Path(os.path.abspath(Path(data).expanduser()))  # noqa: PTH100 (links keep their names)
    if not shown or not path.exists():
        raise InputError(f"{shown} does not exist. Pass a corpus folder, or a data set's folder, archive or URL.")
    filename = shown.split("?")[0].rstrip("/").rpartition("/")[2] if is_url else path.name
    name = re.sub(rf"({ENDING}|(\.tar)?\.(gz|bz2|xz)|\.(tar|tgz|tbz2|txz|zip))$", "", filename, flags=re.I)
    try:
        files = _list(path)
        folder = cache_folder("corpora") / _key(files, name, dict(columns or {}))
        with FileLock(folder.with_suffix(".lock")):
            if not folder.exists():
                with new_draft(columns) as draft, new_folder(folder) as target:
                    _read(path, files, draft, filename, is_url)
                    draft.write(target, name)
    except InputError as error:
        if is_url:
            if not columns:  # the download itself is at fault, so the next try must fetch it again
                path.unlink(missing_ok=True)
            raise InputError(str(error).replace(str(path), shown)) from error
        raise
    except (FileNotFoundError, PermissionError) as error:
        raise InputError(f"{error.filename}: {error.strerror}. Check its path and permissions.") from error
    return folder


def _read(path: Path, files: Files, draft: Draft, filename: str, is_url: bool) -> None:
    if path.is_dir():
        readers.read(files, draft)
    elif is_archive(path):
        with (draft.scratch / "members").open("w+b") as spool:
            archive = Archive(path, spool, draft.scratch)
            tops = {name.partition("/")[0] if "/" in name else "" for name in archive.names}
            if is_url and len(tops) == 1:  # a URL may end in a bare number
                draft.name = tops.pop()
            readers.read(archive, draft)
    elif is_url and not re.search(f"{ENDING}$", filename, re.IGNORECASE):
        raise InputError(f"{path} did not give a tar or zip archive. Use the link to the file, not to a page about it.")
    else:
        readers.read_one_file(path, filename, draft)


def cached_tables(given: Mapping[str, Any], name: str, draft: Draft) -> Path:
    """The cache folder for tables held in memory."""
    for table, data in given.items():
        if data is not None:
            draft.put(table, tables.from_memory(draft.db, data, table))
    (built := draft.scratch / "built").mkdir()
    fingerprint = draft.write(built, name)
    folder = cache_folder("corpora") / _key(Files(built, []), fingerprint, name, draft.skipped, draft.twitter_ids)
    with FileLock(folder.with_suffix(".lock")):
        if not folder.exists():
            built.rename(folder)
    return folder
