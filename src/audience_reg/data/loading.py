"""From a folder, file, URL or table in memory to a cached folder of Arrow files."""

import hashlib
import json
import os
import re
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any

from filelock import FileLock

from audience_reg.data import sources
from audience_reg.data.ingest import remote, tables
from audience_reg.data.ingest.draft import CorpusBuilder
from audience_reg.data.ingest.files import Files
from audience_reg.data.ingest.layout import stem
from audience_reg.data.ingest.remote import download
from audience_reg.data.schema import MANIFEST
from audience_reg.errors import InputError
from audience_reg.storage.cache import Lease, cache_folder, note_source, prune_cache, writing_to_cache
from audience_reg.storage.writing import remove

_READING = {"corpus", "loading", "schema", "sources"}


@dataclass(frozen=True)
class Options:
    """How to read. `Corpus.load` describes the first five."""

    columns: Mapping[str, str] = field(default_factory=dict)
    articles: str = "posts"
    labels: str | os.PathLike[str] | None = None
    unlabelled: Sequence[str] = ()
    classes: Sequence[str] = ()
    reads_labels: bool = True  # prediction and graphs need none, so no fault in them is in their way
    edges: bool = False  # whether a single table is an edge list


@cache
def _reader_version() -> str:
    """A hash of the code that reads data, so that no release is served what another made of the same files."""
    paths = sorted(Path(__file__).parent.rglob("*.py"))
    code = [path.read_bytes() for path in paths if path.parent.name in ("ingest", "readers") or path.stem in _READING]
    return hashlib.sha256(b"".join(code)).hexdigest()


def _hash(*values: Any) -> str:
    return hashlib.sha256(json.dumps([_reader_version(), *values], sort_keys=True, default=str).encode()).hexdigest()[
        :32
    ]


@contextmanager
def new_draft(options: Options | None = None) -> Iterator[CorpusBuilder]:
    options = options or Options()
    if options.articles not in ("posts", "links"):
        raise InputError(f'articles is "{options.articles}". Choose "posts" or "links".')
    scratch = cache_folder("scratch") / uuid.uuid4().hex
    with writing_to_cache(), Lease(scratch):
        scratch.mkdir(mode=0o700)
        try:
            with tables.connect(scratch) as db:
                draft = CorpusBuilder(
                    db, scratch, options.columns, options.articles, options.unlabelled, options.classes
                )
                draft.reads_labels = options.reads_labels
                draft.edges = options.edges
                yield draft
        finally:
            with suppress(OSError):
                remove(scratch)


def _state(files: Files) -> str:
    digest = hashlib.sha256(json.dumps(files.empty_folders).encode())
    for name in files.names:
        digest.update(os.fsencode(name) + b"\0")
        if len(files.names) <= 1000:
            with files.path(name).open("rb") as file:
                digest.update(hashlib.file_digest(file, "sha256").digest())
        else:  # reading a crawl to see whether it changed would cost what the cache saves
            stat = files.path(name).stat()
            digest.update(repr((stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns, stat.st_ino)).encode())
    return digest.hexdigest()


def _is_whole(folder: Path) -> bool:
    try:
        sizes = json.loads((folder / MANIFEST).read_bytes())["sizes"]
        return all((folder / name).stat().st_size == size for name, size in sizes.items())
    except (OSError, ValueError, KeyError, TypeError):
        return False


class Entry:
    """A corpus's folder in the cache, which stays there while this object lives."""

    def __init__(self, key: str, build: Callable[[Path], None]) -> None:
        self.folder = cache_folder("corpora") / key
        self._lease = Lease(self.folder)
        with writing_to_cache(), FileLock(self.folder.with_suffix(".lock")):
            if not _is_whole(self.folder):
                remove(self.folder)
                build(self.folder)


def _written(draft: CorpusBuilder, name: str) -> tuple[Path, str]:
    (built := draft.scratch / "built").mkdir()
    return built, draft.write(built, name)


def local_path(data: str | os.PathLike[str]) -> Path:
    path = Path(os.path.abspath(Path(data).expanduser()))  # noqa: PTH100 (links keep their names)
    if not os.fspath(data) or not os.path.exists(path):  # noqa: PTH110 (a text too long for a name must not raise)
        raise InputError(f"{data} does not exist. Pass a corpus folder, a table, or a data set's archive or URL.")
    return path


def is_url(data: str | os.PathLike[str]) -> bool:
    return bool(re.match(r"https?://", os.fspath(data), re.IGNORECASE))


@contextmanager
def opening() -> Iterator[None]:
    try:
        yield
    except (FileNotFoundError, PermissionError) as error:
        raise InputError(f"{error.filename}: {error.strerror}. Check its path and permissions.") from error


def cached(data: str | os.PathLike[str], options: Options) -> Entry:
    """The cache's entry for `data`, made now unless these very files were read before by this very code."""
    shown = os.fspath(data)
    with opening():
        if is_url(shown):
            filename = shown.split("?")[0].rstrip("/").rpartition("/")[2]
            return download(shown, lambda path, home: _entry(sources.Download(path, filename, shown), home, options))
        if isinstance(data, str) and (name := remote.hub_id(data)):
            with remote.fetched(name) as folder:
                return _entry(sources.on_hub(folder, name), folder, options)
        path = local_path(data)
        return _entry(sources.local(path, options.columns, options.reads_labels and not options.labels), path, options)


def _entry(source: sources.Source, origin: Path, options: Options) -> Entry:
    sheet = sources.labels_at(local_path(options.labels)) if options.labels else None
    state = _hash(_state(source.files), source.notes)
    others = [files for files in (source.beside, sheet) if files]
    sheets = [_state(files) for files in others]

    def build(folder: Path) -> None:
        prune_cache(origin, state)  # first, since the room may be needed
        with new_draft(options) as draft:
            source.read(draft)
            if sheet:
                sources.read_labels(sheet, draft)
            _written(draft, stem(source.name))[0].rename(folder)

    entry = Entry(_hash(origin, source.name, state, sheets, vars(options) | {"columns": dict(options.columns)}), build)
    paths = [files.path(name) for files in (source.files, *others) for name in files.names[:200]]
    with writing_to_cache():
        note_source(entry.folder, origin, [] if isinstance(source, sources.Download) else paths, state)
    prune_cache(origin, state)
    return entry


def cached_draft(draft: CorpusBuilder, name: str) -> Entry:
    """The cache's entry for tables that were held in memory."""
    built, fingerprint = _written(draft, name)
    key = _hash(fingerprint, name, draft.skipped, draft.twitter_ids, draft.joined, draft.notes)

    def build(folder: Path) -> None:
        built.rename(folder)
        prune_cache()

    return Entry(key, build)
