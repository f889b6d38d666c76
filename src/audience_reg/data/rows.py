"""Read one table without making a corpus of it: articles to classify, a log of shares, an edge list."""

import os
import shutil
import sys
import uuid
from collections.abc import Mapping
from pathlib import Path
from typing import Any
from weakref import finalize

import pyarrow as pa
from datasets import Dataset
from datasets.table import MemoryMappedTable

from audience_reg.data import sources
from audience_reg.data.corpus import Corpus
from audience_reg.data.ingest import remote
from audience_reg.data.ingest.columns import expression
from audience_reg.data.ingest.draft import CorpusBuilder, Options
from audience_reg.data.ingest.files import holds_several, one_file
from audience_reg.data.ingest.layout import is_table_file
from audience_reg.data.ingest.table_files import bare_lines
from audience_reg.data.ingest.tables import PART, arrow_batches, write_table
from audience_reg.data.loading import cached, is_path, is_url, local_path, new_draft, put_all
from audience_reg.data.readers import dumps_in, is_dump
from audience_reg.data.schema import arrow_schema
from audience_reg.storage import cache_entry, hold
from audience_reg.storage.writing import discard

_ARTICLE = ["id", "title", "text"]


def read_articles(data: Any, columns: Mapping[str, str] | None = None, *, articles: str = "posts") -> Dataset:
    """Read articles to classify: `id`, `title` and `text`, with a row for every row of the input, in order.

    `data` is a table file, a text file with one article a line, "-" for either on standard input, a list of texts,
    a DataFrame, a Dataset, a DatasetDict or a Hub data set's id. Rows without an id get their number, from 0.
    A Corpus, a folder, an archive or a platform's dump gives the articles of that corpus.

    Example:
        >>> articles = read_articles("new.csv", {"text": "body"})
    """
    options = Options(columns, articles, reads_labels=False)
    if not isinstance(data, Corpus):
        with new_draft(options) as draft:
            if isinstance(data, str) and data == "-":
                with (data := draft.scratch / "standard input").open("wb") as file:
                    shutil.copyfileobj(sys.stdin.buffer, file)
            _put_articles(data, draft)
            if draft.parts["articles"]:
                return _every_row(draft)
            data = Corpus.read(data, options)
    found = data.articles.select_columns(_ARTICLE)
    finalize(found, id, data)  # the corpus keeps its files in the cache
    return found


def _put_articles(data: Any, draft: CorpusBuilder) -> None:
    """Add the plain tables of articles in `data`, or none if it is a corpus."""
    if not is_path(data):
        put_all(draft, data)
    elif name := remote.hub_id(data):
        with sources.on_hub(name) as source:
            if isinstance(source, sources.HubSplits):
                source.read(draft)
    elif path := _table_at(data, draft):
        draft.refuse_links(data)
        titles = ["id", draft.columns.theirs("articles", "text")]
        if is_table_file(path.name) or (lines := bare_lines(path, titles, draft.scratch)) is None:
            sources.put_parts("articles", one_file(path), draft)
        else:
            draft.put_data("articles", lines, path.name)


def _table_at(data: str | os.PathLike[str], draft: CorpusBuilder) -> Path | None:
    """The file, if it is one table, and no folder, archive or dump."""
    if is_url(data):
        return None
    path = local_path(data)
    return None if path.is_dir() or holds_several(path) or is_dump(path, draft.options) else path


def _every_row(draft: CorpusBuilder) -> Dataset:
    selects = []
    for part, raw in enumerate(draft.parts["articles"]):
        found = draft.columns.locate(raw, "articles")
        draft.columns.locate_reposts(raw)  # so that the mapping of a corpus serves here too
        values = (f"{expression(raw, found[c], c) if c in found else 'NULL'}::VARCHAR AS {c}" for c in _ARTICLE)
        # A row without text still gets its place, so that predictions line up with the input.
        # But where rows have ids, one with nothing at all is a spreadsheet's padding.
        kept = raw.filled if raw.is_csv and "id" in found else "true"
        selects.append(f"SELECT {part * PART} + rowid AS n, {', '.join(values)} FROM {raw.table} WHERE {kept}")
    draft.columns.require_all_used()
    query = f"""SELECT coalesce(id, (row_number() OVER (ORDER BY n) - 1)::VARCHAR) AS id, title,
        coalesce(text, '') AS text FROM ({" UNION ALL ".join(selects)}) ORDER BY n"""
    path = cache_entry("scratch", f"{uuid.uuid4().hex}.arrow", draft)
    write_table(draft.db, query, path, digest=False)
    dataset = Dataset(MemoryMappedTable.from_file(str(path)), fingerprint=path.stem)
    hold(path, dataset)
    finalize(dataset, _discard, path, os.getpid())
    return dataset


def _discard(path: Path, process: int) -> None:
    if os.getpid() == process:  # a forked worker leaves it
        discard(path)


def read_shares(source: Any, columns: Mapping[str, str] | None = None) -> pa.Table:
    """Read a log of shares under the rules of a corpus: `article_id`, `user_id`, `id`, `time` and `text`.

    `source` is a DataFrame, a Dataset, an Arrow table, a table file, a folder of parts, or a corpus. Ids are text.
    There is one row for each article and user. Rows are grouped by article, earliest first.

    Example:
        >>> shares = read_shares("log.csv", columns={"user_id": "account"})
    """
    if isinstance(source, Corpus):
        return source.table("shares")
    options = Options(columns, reads_labels=False)
    with new_draft(options) as draft:
        if not is_path(source):
            draft.put_data("shares", source)
        elif path := _table_at(source, draft):
            sources.put_parts("shares", one_file(path), draft)
        elif Path(source).expanduser().is_dir():
            files = sources.shares_in(local_path(source))
            if not any(dumps_in(files, options)):
                sources.put_parts("shares", files, draft)
        if not draft.parts["shares"]:
            return Corpus.read(source, options).table("shares")
        shares = arrow_batches(draft.db, draft.shares_alone()).read_all()
        draft.columns.require_all_used()
        return shares.cast(arrow_schema(shares.column_names))


def load_follows(data: Any, *, columns: Mapping[str, str] | None = None) -> pa.Table:
    """The `follower` and `followee` columns of a corpus, of a folder that has only follows, or of an edge list.

    Example:
        >>> follows = load_follows("follows.txt")
    """
    if is_path(data):
        return Corpus(cached(data, Options(columns, reads_labels=False, edges=True))).table("follows")
    return Corpus.load(data, columns).table("follows")
