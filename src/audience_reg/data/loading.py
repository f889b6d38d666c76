"""From a folder, file, URL or table in memory to a cached folder of Arrow files."""

import hashlib
import json
import os
import uuid
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any

import pandas as pd
import pyarrow as pa
from datasets import Dataset, IterableDataset
from filelock import FileLock

from audience_reg.data import sources
from audience_reg.data.ingest import remote, tables
from audience_reg.data.ingest.draft import CorpusBuilder, Options
from audience_reg.data.ingest.files import Files, one_file
from audience_reg.data.ingest.layout import stem
from audience_reg.data.schema import MANIFEST
from audience_reg.errors import InputError, require_choice
from audience_reg.parallel import on_every_core
from audience_reg.storage.cache import Lease, cache_folder, note_source, prune_cache, writing_to_cache
from audience_reg.storage.writing import discard, file_digest, remove, stamp

_READING = {"corpus", "loading", "schema", "sources"}
_WHOLE_TABLES = (pd.DataFrame, pa.Table, Dataset, IterableDataset)


@cache
def _reader_version() -> str:
    """A hash of the code that reads data, so that no release is served what another made of the same files."""
    paths = sorted(Path(__file__).parent.rglob("*.py"))
    code = [path.read_bytes() for path in paths if path.parent.name in ("ingest", "readers") or path.stem in _READING]
    return hashlib.sha256(b"".join(code)).hexdigest()


def _entry(build: Callable[[Path], object], origin: Path | None, state: str, *more: Any) -> Lease:
    """The cache's folder for `origin` in this `state`. `build` makes it, unless this very code has done so before."""
    text = json.dumps([_reader_version(), origin, state, *more], sort_keys=True, default=str)
    lease = Lease(cache_folder("corpora") / hashlib.sha256(text.encode()).hexdigest()[:32])
    prune_cache(origin, state)  # first, since the room may be needed
    with writing_to_cache(), FileLock(lease.entry.with_suffix(".lock")), on_every_core():  # the others wait at the lock
        if not _is_whole(lease.entry):
            remove(lease.entry)
            build(lease.entry)
    return lease


@contextmanager
def new_draft(options: Options = Options()) -> Iterator[CorpusBuilder]:  # noqa: B008 (it is frozen)
    require_choice("kind of articles", options.articles, ("posts", "links"))
    with opening(), writing_to_cache(), Lease(cache_folder("scratch") / uuid.uuid4().hex) as scratch:
        scratch.mkdir(mode=0o700)
        try:
            with tables.connect(scratch) as db:
                yield CorpusBuilder(db, scratch, options)
        finally:
            discard(scratch)


def put_all(draft: CorpusBuilder, data: Any) -> None:
    """One table of articles, or a dict of its splits."""
    if not (isinstance(data, Mapping) and data and all(isinstance(one, _WHOLE_TABLES) for one in data.values())):
        draft.put_data("articles", data)
        return
    if "articles" in data:
        raise InputError("A dict of tables is read as splits of the articles. Pass these to Corpus.from_tables.")
    for split, one in data.items():
        draft.put_data("articles", one, str(split))
    draft.name_splits(list(map(str, data)))


def is_path(data: Any) -> bool:
    return isinstance(data, str | os.PathLike)


def is_url(data: str | os.PathLike[str]) -> bool:
    return os.fspath(data).lower().startswith(("http://", "https://"))


def _state(files: Files) -> str:
    tell = file_digest if len(files.names) <= 1000 else stamp  # reading a crawl would cost what the cache saves
    state = [files.listed_folders, files.names, [tell(files.path(name)) for name in files.names]]
    return hashlib.sha256(json.dumps(state).encode()).hexdigest()


def _is_whole(folder: Path) -> bool:
    try:
        sizes = json.loads((folder / MANIFEST).read_bytes())["sizes"]
        return all((folder / name).stat().st_size == size for name, size in sizes.items())
    except (OSError, ValueError, KeyError, TypeError):
        return False


def local_path(data: str | os.PathLike[str]) -> Path:
    path = Path(os.path.abspath(Path(data).expanduser()))  # noqa: PTH100 (links keep their names)
    if not os.fspath(data) or not os.path.exists(path):  # noqa: PTH110 (a text too long for a name must not raise)
        raise InputError(f"{data} does not exist. Pass a corpus folder, a table, or a data set's archive or URL.")
    return path


@contextmanager
def opening() -> Iterator[None]:
    try:
        yield
    except (FileNotFoundError, PermissionError) as error:
        raise InputError(f"{error.filename}: {error.strerror}. Check its path and permissions.") from error


def cached(data: str | os.PathLike[str], options: Options) -> Lease:
    """The cache's entry for `data`, made now unless these very files were read before."""
    with opening():
        if is_url(data):
            url = os.fspath(data)
            name = url.split("?")[0].rstrip("/").rpartition("/")[2]
            return remote.download(
                url, lambda path, home: _read(sources.File(one_file(path, name), name, url=url), home, options)
            )
        if hub_id := remote.hub_id(data):
            with sources.on_hub(hub_id) as source:
                return _read(source, source.files.root, options)
        path = local_path(data)
        return _read(sources.local(path, options), path, options)


def _read(source: sources.Source, origin: Path, options: Options) -> Lease:
    named = sources.labels_at(local_path(options.labels)) if options.labels else Files(origin, [])
    state = _state(source.files) + repr(source.notes)

    def build(folder: Path) -> None:
        with new_draft(options) as draft:
            source.read(draft)
            sources.put_parts("labels", named, draft)
            draft.write(stem(source.name))[0].rename(folder)

    settings = vars(options) | {"columns": dict(options.columns or {})}
    lease = _entry(build, origin, state, source.name, _state(source.beside), _state(named), settings)
    paths = [files.path(name) for files in (source.files, source.beside, named) for name in files.names[:200]]
    note_source(lease.entry, origin, [] if source.url else paths, state)
    return lease


def cached_draft(draft: CorpusBuilder, name: str) -> Lease:
    """The cache's entry for tables that were held in memory."""
    built, content = draft.write(name)
    return _entry(built.rename, None, content)
