"""A corpus: articles, who shared them, and what is known of those users."""

import json
import logging
import os
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from datasets import Dataset
from datasets.table import MemoryMappedTable

from audience_reg.data.duplicates import copy_groups
from audience_reg.data.ingest.columns import expression
from audience_reg.data.ingest.files import is_archive
from audience_reg.data.ingest.table_files import from_file
from audience_reg.data.loading import cached, cached_tables, new_draft
from audience_reg.data.schema import COLUMNS, FORMAT_VERSION, MANIFEST, UNKNOWN_ARTICLE, arrow_schema
from audience_reg.errors import InputError
from audience_reg.storage import new_folder

logger = logging.getLogger(__name__)


class Corpus:
    """Five memory-mapped tables: `articles`, `shares`, `users`, `posts` and `follows`.

    Every table has all its columns, null where the data has none. Shares hold one row per article and user, in the
    order of the articles and earliest first. Posts are grouped by user, oldest first. Follows are distinct edges
    without self-loops. Make one with `Corpus.load` or `Corpus.from_tables`.
    """

    def __init__(self, folder: Path) -> None:
        manifest = json.loads((folder / MANIFEST).read_text(encoding="utf-8"))
        self._folder = folder
        self.name: str = manifest["name"]
        self.fingerprint: str = manifest["fingerprint"]
        self.skipped: dict[str, int] = manifest["skipped"]
        self.twitter_ids: bool = manifest["twitter_ids"]
        self._tables = {name: MemoryMappedTable.from_file(str(folder / f"{name}.arrow")) for name in COLUMNS}
        self.articles, self.shares, self.users, self.posts, self.follows = (
            Dataset(table, fingerprint=f"{self.fingerprint}-{name}") for name, table in self._tables.items()
        )
        self.label_names: list[str] = sorted(self.table("articles")["label"].drop_null().unique().to_pylist())

    @classmethod
    def load(cls, data: "str | os.PathLike[str] | Corpus", *, columns: Mapping[str, str] | None = None) -> "Corpus":
        """Read a corpus folder, one table of articles, or a public data set's folder, archive or URL.

        `columns` gives your names for our columns: `{"text": "body"}`, or `{"shares.user_id": "account"}` for one
        table. The result is cached until the files change.
        """
        if isinstance(data, Corpus):
            return data
        corpus = cls(cached(data, columns))._with_articles(os.fspath(data))
        if unknown := corpus.skipped.get(UNKNOWN_ARTICLE):
            logger.warning("%s: left out %d shares whose article_id is not among the articles", corpus.name, unknown)
        return corpus

    @classmethod
    def from_tables(
        cls,
        articles: Any,
        shares: Any = None,
        users: Any = None,
        posts: Any = None,
        follows: Any = None,
        *,
        columns: Mapping[str, str] | None = None,
        name: str = "corpus",
    ) -> "Corpus":
        """Make a corpus from dicts of lists, DataFrames, Arrow tables or Datasets, with the same checks as `load`."""
        with new_draft(columns) as draft:
            given = dict(zip(COLUMNS, (articles, shares, users, posts, follows), strict=True))
            return cls(cached_tables(given, name, draft))._with_articles(name)

    def _with_articles(self, shown: str) -> "Corpus":
        if not len(self.articles):
            reasons = "".join(f" Skipped: {reason} ({count})." for reason, count in self.skipped.items())
            raise InputError(f"{shown} has no articles.{reasons} A corpus needs an articles table with id and text.")
        return self

    def save(self, directory: str | os.PathLike[str]) -> None:
        """Write a corpus folder in Parquet. `directory` must be new or empty."""
        with new_folder(directory) as folder:
            for name in COLUMNS:
                if self.table(name).num_rows:
                    pq.write_table(self.table(name), folder / f"{name}.parquet", compression="zstd")
            manifest = {"format_version": FORMAT_VERSION, "twitter_ids": self.twitter_ids, "skipped": self.skipped}
            (folder / MANIFEST).write_text(json.dumps(manifest, indent=1) + "\n", encoding="utf-8")

    def table(self, name: str) -> pa.Table:
        """One of the five tables in Arrow, without a copy."""
        return self._tables[name].table

    def labels(self) -> np.ndarray:
        """Each article's position in `label_names`, or -1 if it has no label."""
        found = pc.index_in(self.table("articles")["label"], pa.array(self.label_names, pa.string()))
        return found.fill_null(-1).to_numpy().astype(np.int64)

    def texts(self) -> list[str]:
        """What a model reads of each article: the title, then the text."""
        return article_texts(self.table("articles"))

    @cached_property
    def share_offsets(self) -> np.ndarray:
        """The shares of article i are the rows `share_offsets[i]:share_offsets[i + 1]`."""
        ids = self.table("articles")["id"].combine_chunks()
        article = pc.index_in(self.table("shares")["article_id"], ids).to_numpy()
        return np.searchsorted(article, np.arange(len(ids) + 1))

    @cached_property
    def copies(self) -> np.ndarray:
        """A number for each article, the same for articles with the same text."""
        return copy_groups(self.table("articles"))

    def __reduce__(self) -> tuple[type["Corpus"], tuple[Path]]:
        return Corpus, (self._folder,)

    def __repr__(self) -> str:
        return f"Corpus({self.name!r}, {', '.join(f'{name}={self.table(name).num_rows}' for name in COLUMNS)})"


def article_texts(articles: Dataset | pa.Table) -> list[str]:
    """Each row's title, if it has one, then its text on a new line."""
    table = articles.with_format("arrow")[:] if isinstance(articles, Dataset) else articles
    parts = [table[name].to_pylist() for name in ("title", "text") if name in table.column_names]
    return ["\n".join(filter(None, row)) for row in zip(*parts, strict=True)]


def read_articles(file: str | os.PathLike[str], *, columns: Mapping[str, str] | None = None) -> Dataset:
    """Read articles to classify: `id`, `title` and `text` of each row of a table file, in order.

    Rows without an id get their number, from 0. A folder or an archive gives the articles of that corpus.
    """
    path = Path(file).expanduser()
    if not path.is_file() or (path.suffix.lower() != ".xlsx" and is_archive(path)):
        return Corpus.load(file, columns=columns).articles.select_columns(["id", "title", "text"])
    with new_draft(columns) as draft:
        raw = from_file(draft.db, path, str(file), draft.columns.wanted("articles"), draft.scratch)
        found = draft.columns.locate(raw, "articles", required=["text"])
        draft.columns.require_all_used()
        id_, title, text = (expression(raw, found[c], c) if c in found else "NULL" for c in ("id", "title", "text"))
        # A row without text still gets its place, so that predictions line up with the file.
        query = f"""SELECT coalesce({id_}, (row_number() OVER (ORDER BY n) - 1)::VARCHAR), {title}, coalesce({text}, '')
            FROM (SELECT rowid AS n, * FROM {raw.table} WHERE {raw.filled}) ORDER BY n"""
        schema = arrow_schema(["id", "title", "text"])
        return Dataset(draft.db.sql(query).to_arrow_table().rename_columns(schema.names).cast(schema))


def load_follows(data: str | os.PathLike[str] | Corpus, *, columns: Mapping[str, str] | None = None) -> pa.Table:
    """The `follower` and `followee` columns of a corpus, or of a folder that has only a `follows` table."""
    corpus = data if isinstance(data, Corpus) else Corpus(cached(data, columns))
    return corpus.table("follows")
