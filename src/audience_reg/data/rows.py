"""Read one table without making a corpus of it: articles to classify, a log of shares, an edge list."""

import os
import shutil
import sys
import uuid
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any
from weakref import finalize

import pyarrow as pa
from datasets import Dataset
from datasets.table import MemoryMappedTable

from audience_reg.data import readers, sources
from audience_reg.data.corpus import Corpus
from audience_reg.data.ingest import memory, remote
from audience_reg.data.ingest.columns import expression
from audience_reg.data.ingest.csv_files import find_header
from audience_reg.data.ingest.draft import CorpusBuilder
from audience_reg.data.ingest.files import Files, OneFile, is_archive
from audience_reg.data.ingest.layout import find_tables, is_table_file
from audience_reg.data.ingest.table_files import as_utf8, is_json, is_zipped_table, kind_of, reading
from audience_reg.data.ingest.tables import StagedTable, arrow_batches
from audience_reg.data.loading import Options, cached, is_url, local_path, new_draft, opening
from audience_reg.data.readers import own
from audience_reg.data.schema import COLUMNS, arrow_schema, plain
from audience_reg.errors import InputError
from audience_reg.storage import cache_folder, hold

_ARTICLE = ["id", "title", "text"]


def read_articles(data: Any, columns: Mapping[str, str] | None = None, *, articles: str = "posts") -> Dataset:
    """Read articles to classify: `id`, `title` and `text`, with a row for every row of the input, in order.

    `data` is a table file, a text file with one article a line, "-" for either on standard input, a list of texts,
    a DataFrame, a Dataset, a DatasetDict or a Hub data set's id. Rows without an id get their number, from 0.
    A Corpus, a folder, an archive or a platform's dump gives the articles of that corpus.

    Example:
        >>> articles = read_articles("new.csv", {"text": "body"})
    """
    options = Options(dict(columns or {}), articles, reads_labels=False)
    if isinstance(data, Corpus):
        return _articles_of(data)
    with opening(), new_draft(options) as draft:
        if isinstance(data, str) and data == "-":
            with (data := draft.scratch / "standard input").open("wb") as file:
                stream = getattr(sys.stdin, "buffer", None)
                shutil.copyfileobj(stream, file) if stream else file.write(sys.stdin.read().encode())
        if parts := _article_tables(data, draft):
            return _every_row(parts, draft)
        return _articles_of(Corpus.read(data, options))


def _articles_of(corpus: Corpus) -> Dataset:
    found = corpus.articles.select_columns(_ARTICLE)
    finalize(found, id, corpus)  # the corpus keeps its files in the cache
    return found


def _article_tables(data: Any, draft: CorpusBuilder) -> list[StagedTable]:
    """The plain tables of articles in `data`, or none if it is a corpus."""
    if not memory.is_path(data):
        return [raw for table, raw in memory.open_tables(draft, data) if table == "articles"]
    if isinstance(data, str) and (name := remote.hub_id(data)):
        with remote.fetched(name) as folder:
            if isinstance(source := sources.on_hub(folder, name), sources.HubSplits):
                source.read(draft)
        return draft.parts["articles"]
    if is_url(data) or (path := local_path(data)).is_dir():
        return []
    if (is_archive(path) and not is_zipped_table(path)) or readers.is_dump(path, draft.columns.given):
        return []
    if draft.articles == "links":
        raise InputError(f"{data} is no platform's dump, so it has no links to read. Leave out --articles links.")
    if not is_table_file(path.name) and kind_of(path, path.name) == "text":
        with reading(path.name):
            as_utf8(path, path.name, copy := draft.scratch / "lines")
        with copy.open(encoding="utf-8") as file:
            head = file.read(2**16)
            names = {"id", plain(draft.columns.theirs("articles", "text"))}
            if not is_json(head) and not names & set(map(plain, find_header(head.partition("\n")[0], [*names])[2])):
                file.seek(0)
                return [memory.open_table(draft, [line.removesuffix("\n") for line in file], "articles", path.name)]
    parts = own.open_part(OneFile(path, path.name), path.name, "articles", draft)
    return [raw for table, raw in parts if table == "articles"]


def _every_row(parts: list[StagedTable], draft: CorpusBuilder) -> Dataset:
    path = cache_folder("scratch") / f"{uuid.uuid4().hex}.arrow"
    schema = arrow_schema(_ARTICLE)
    done = 0
    hold(path, draft)
    with pa.OSFile(str(path), "wb") as file, pa.ipc.new_stream(file, schema) as writer:
        for raw in parts:
            found = draft.columns.locate(raw, "articles", required=["text"])
            draft.columns.locate_reposts(raw)  # so that the mapping of a corpus serves here too
            id_, title, text = (expression(raw, found[c], c) if c in found else "NULL" for c in _ARTICLE)
            # A row without text still gets its place, so that predictions line up with the input.
            # But where rows have ids, one with nothing at all is a spreadsheet's padding.
            rows = f"FROM {raw.table} WHERE {raw.filled if raw.dialect and 'id' in found else 'true'}"
            number = f"({done} + row_number() OVER (ORDER BY n) - 1)::VARCHAR"
            query = f"""SELECT coalesce({id_}, {number}) AS id, {title}::VARCHAR AS title, coalesce({text}, '') AS text
                FROM (SELECT rowid AS n, * {rows}) ORDER BY n"""
            for batch in arrow_batches(draft.db, query):
                writer.write_batch(batch.cast(schema))
                done += len(batch)
    draft.columns.require_all_used()
    dataset = Dataset(MemoryMappedTable.from_file(str(path)), fingerprint=path.stem)
    hold(path, dataset)
    finalize(dataset, _discard, path, os.getpid())
    return dataset


def _discard(path: Path, process: int) -> None:
    with suppress(OSError):
        if os.getpid() == process:
            path.unlink()


def read_shares(source: Any, columns: Mapping[str, str] | None = None) -> pa.Table:
    """Read a log of shares under the rules of a corpus: `article_id`, `user_id`, `id`, `time` and `text`.

    `source` is a DataFrame, a Dataset, an Arrow table, a table file, a folder of parts, or a corpus. Ids are text.
    There is one row for each article and user. Rows are grouped by article, earliest first.

    Example:
        >>> shares = read_shares("log.csv", columns={"user_id": "account"})
    """
    if isinstance(source, Corpus):
        return source.table("shares")
    with opening(), new_draft(Options(dict(columns or {}))) as draft:
        if not memory.is_path(source):
            draft.put("shares", memory.open_table(draft, source, "shares"))
        elif is_url(source) or not (parts := list(_share_files(local_path(source), draft))):
            return Corpus.read(source, Options(dict(columns or {}), reads_labels=False)).table("shares")
        else:
            draft.parts["shares"] += parts
        schema = arrow_schema(COLUMNS["shares"])
        batches = [batch.cast(schema) for batch in arrow_batches(draft.db, draft.shares_alone())]
        draft.columns.require_all_used()
        return pa.Table.from_batches(batches, schema)


def _share_files(path: Path, draft: CorpusBuilder) -> Iterator[StagedTable]:
    """The tables of shares at `path`, or none if it is a dump or a data set that needs its own reader."""
    files: Files = OneFile(path, path.name)
    names = files.names if not path.is_dir() and (not is_archive(path) or is_zipped_table(path)) else []
    if path.is_dir():
        is_parts = bool(find_tables([f"{path.name}/part.csv"]).parts.get("shares"))
        files = (
            Files(path.parent, [f"{path.name}/{n}" for n in Files(path).names]) if is_parts else sources.near_top(path)
        )
        names = find_tables(files.names).parts.get("shares", [])
    if not any(readers.is_dump(files.path(name), draft.columns.given) for name in names):
        yield from (raw for name in names for _, raw in own.open_part(files, name, "shares", draft))


def load_follows(data: Any, *, columns: Mapping[str, str] | None = None) -> pa.Table:
    """The `follower` and `followee` columns of a corpus, of a folder that has only follows, or of an edge list.

    Example:
        >>> follows = load_follows("follows.txt")
    """
    if memory.is_path(data):
        return Corpus(cached(data, Options(dict(columns or {}), reads_labels=False, edges=True))).table("follows")
    return Corpus.load(data, columns).table("follows")
