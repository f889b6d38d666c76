"""A corpus: articles, who shared them, and what is known of those users. Several can be joined as one."""

import json
import logging
import os
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import chain, combinations
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from datasets import Dataset
from datasets.table import InMemoryTable, MemoryMappedTable

from audience_reg.data import sources
from audience_reg.data.duplicates import copy_groups
from audience_reg.data.ingest.draft import Options
from audience_reg.data.labels import MULTI_LABEL, REGRESSION, SINGLE_LABEL
from audience_reg.data.loading import cached, cached_draft, is_path, local_path, new_draft, put_all
from audience_reg.data.schema import AUTHOR_COLUMNS, COLUMNS, FORMAT_VERSION, MANIFEST, UNKNOWN_ARTICLE, USER_COLUMNS
from audience_reg.data.values import number_ids, places
from audience_reg.errors import InputError, require_choice
from audience_reg.storage import hold, new_folder
from audience_reg.storage.cache import Lease

logger = logging.getLogger(__name__)

CorpusSource: TypeAlias = Any  # a `Corpus`, a path, a URL, a Hub id, or a table in memory: all that `Corpus.load` takes

_COUNTED = r"^\d{1,6}$"  # an id that a data set may well have made by counting its users


class Corpus:
    """Five memory-mapped tables: `articles`, `shares`, `users`, `posts` and `follows`.

    Every table has all its columns, null where the data has none. Shares hold one row per article and user, in the
    order of the articles and earliest first. Posts are grouped by user, oldest first. Follows are distinct edges
    without self-loops. Make one with `Corpus.load` or `Corpus.from_tables`.

    `task` is "single_label", "multi_label" (the articles then have a column `labels`) or "regression" (`target`).

    Example:
        >>> corpus = Corpus.load("corpus")  # a folder with articles.csv and shares.csv
        >>> corpus.label_names, len(corpus.shares)
    """

    def __init__(self, entry: Lease | Path, cut: pd.Timestamp | None = None) -> None:
        folder = entry if isinstance(entry, Path) else entry.entry
        manifest = json.loads((folder / MANIFEST).read_text(encoding="utf-8"))
        self._folder = folder
        self._cut = cut
        self._earlier: dict[pd.Timestamp, Corpus] = {}
        self._text_column: Callable[[], pa.Array | None] = lambda: None
        self.name: str = manifest["name"]
        self.stored_fingerprint: str = manifest["fingerprint"]  # the same for a corpus and its states `before` a time
        self.fingerprint = self.stored_fingerprint + (f"-{cut.value}" if cut else "")
        self.skipped: dict[str, int] = manifest["skipped"]
        self.twitter_ids: bool = manifest["twitter_ids"]
        self.joined: list[str] = manifest["joined"]
        self._notes: list[str] = manifest["notes"]
        self._tables = {name: MemoryMappedTable.from_file(str(folder / f"{name}.arrow")) for name in COLUMNS}
        articles = self.table("articles")
        if cut:
            later = articles.filter(pc.field("time") >= cut)["id"].combine_chunks()
            known = pc.field("time").is_null() | (pc.field("time") < cut)
            self._tables["shares"] = InMemoryTable(
                self.table("shares").filter(known | pc.field("article_id").isin(later))
            )
            self._tables["posts"] = InMemoryTable(self.table("posts").filter(known))
        datasets = [Dataset(table, fingerprint=f"{self.fingerprint}-{name}") for name, table in self._tables.items()]
        self.articles, self.shares, self.users, self.posts, self.follows = datasets
        hold(folder, self, *datasets)
        self.task = SINGLE_LABEL
        names = articles["label"]
        # An empty column only says how to head the sheets of `sample`.
        if self.fills("labels"):
            self.task = MULTI_LABEL
            names = pc.list_flatten(articles["labels"])
        elif "target" in articles.column_names:
            self.task = REGRESSION
            names = pa.array(["target"])
        self.label_names: list[str] = sorted(names.drop_null().unique().to_pylist())

    @classmethod
    def load(
        cls,
        data: CorpusSource,
        columns: Mapping[str, str] | None = None,
        *,
        articles: str = "posts",
        labels: Any = None,
        unlabelled: Sequence[str] = (),
        classes: Sequence[str] = (),
    ) -> "Corpus":
        """Read a corpus. What comes from files is cached until they change.

        Args:
            data: A corpus folder; one table of articles; a platform's dump; a public data set's folder, archive or
                URL; the id of a data set on the Hub; or a DataFrame, Dataset or DatasetDict.
            columns: Your names for our columns: `{"text": "body"}`, or `{"shares.user_id": "account"}` for one table.
                `{"labels": "spam,abuse"}` reads one column for each label. `{"shares.article_id": "repost_id"}` reads
                a table of posts in which a row that fills "repost_id" is a share of that post.
            articles: What is classified in a platform's dump: its "posts", or the "links" in them.
            labels: A table of `id` and `label`, or its path, if it does not lie beside the data.
            unlabelled: Labels that mean that an article has none, such as "unknown", or "[]" for an empty list.
            classes: Labels that are classes although they look like a missing value or a slip. "[]" says that an
                empty list means that no label applies.

        Several rows for one article are votes: it gets the majority's label, and none if they are tied.

        Example:
            >>> corpus = Corpus.load("corpus", unlabelled=["unknown"])
        """
        unlabelled, classes = ([str(one)] if np.isscalar(one) else list(one or ()) for one in (unlabelled, classes))
        sheet = labels if is_path(labels) else None
        options = Options(columns, articles, sheet, unlabelled, classes)
        if is_path(data):
            if labels is sheet:
                return cls.read(data, options)
            ours = dict(columns or {})
            theirs = {key: ours.pop(key) for key in list(ours) if key.startswith("labels.")}
            data = cls.read(data, replace(options, columns=ours))
            options = replace(options, columns=theirs)
        if isinstance(data, Corpus) and labels is None and not unlabelled:
            return data
        with new_draft(options) as draft:
            if isinstance(data, Corpus):
                draft.name = data.name
                draft.twitter_ids = data.twitter_ids
                draft.joined = data.joined
                draft.skipped.update(data.skipped)
                for table in COLUMNS:
                    draft.put_data(table, data.table(table)).stored = True
            else:
                put_all(draft, data)
            if is_path(labels):
                sources.put_parts("labels", sources.labels_at(local_path(labels)), draft)
            elif labels is not None:
                draft.put_data("labels", labels)
            return cls(cached_draft(draft, "corpus"))._checked("corpus")

    @classmethod
    def read(cls, data: str | os.PathLike[str], options: Options) -> "Corpus":
        return cls(cached(data, options))._checked(os.fspath(data))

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
        with new_draft(Options(columns)) as draft:
            for table, data in zip(COLUMNS, (articles, shares, users, posts, follows), strict=True):
                if data is not None:
                    draft.put_data(table, data)
            return cls(cached_draft(draft, name))._checked(name)

    def _checked(self, shown: str) -> "Corpus":
        for note in self._notes:
            logger.warning("%s: %s", self.name, note)
        if unknown := self.skipped.get(UNKNOWN_ARTICLE):
            logger.warning("%s: left out %d shares whose article_id is not among the articles", self.name, unknown)
        if not len(self.articles):
            reasons = "".join(f" Skipped: {reason} ({count})." for reason, count in self.skipped.items())
            raise InputError(f"{shown} has no articles.{reasons} A corpus needs an articles table with id and text.")
        return self

    def save(self, directory: str | os.PathLike[str]) -> None:
        """Write a corpus folder in Parquet. `directory` must be new or empty."""
        with new_folder(directory) as folder:
            for name in COLUMNS:
                if table := self.table(name):
                    pq.write_table(table, folder / f"{name}.parquet", compression="zstd")
            # Any release reads a corpus with one label an article. An early one would find no labels in the others.
            version = 1 if self.task == SINGLE_LABEL else FORMAT_VERSION
            manifest = {"format_version": version, "twitter_ids": self.twitter_ids, "skipped": self.skipped}
            manifest |= {"joined": self.joined} if self.joined else {}
            (folder / MANIFEST).write_text(json.dumps(manifest, indent=1) + "\n", encoding="utf-8")

    def table(self, name: str) -> pa.Table:
        """One of the five tables in Arrow, without a copy."""
        return self._tables[name].table

    def fills(self, column: str) -> bool:
        """Whether the articles have this column, with a value in some row."""
        articles = self.table("articles")
        return column in articles.column_names and articles[column].null_count < len(articles)

    def labels(self) -> np.ndarray:
        """The articles' labels, in the form that the task has.

        single_label: (n,) positions in `label_names`, and -1 where unlabelled.
        multi_label: (n, C) floats, 1 where `label_names[c]` applies, and a row of NaN where unlabelled.
        regression: (n,) floats, and NaN where unlabelled.
        """
        articles = self.table("articles")
        names = pa.array(self.label_names, pa.string())
        if self.task == REGRESSION:
            return articles["target"].to_numpy().copy()
        if self.task == SINGLE_LABEL:
            return places(articles["label"], names).astype(np.int64)
        lists = articles["labels"].combine_chunks()
        found = np.zeros((len(lists), len(names)), np.float32)
        found[pc.list_parent_indices(lists), places(lists.flatten(), names)] = 1
        found[np.asarray(lists.is_null())] = np.nan
        return found

    def text_column(self, rows: np.ndarray | None = None) -> pa.Array:
        """`texts()`, or those of some `rows`, as an Arrow array, which takes far less memory."""
        articles = self.table("articles").select(["title", "text"])
        every_row = np.arange(len(articles))
        if rows is not None and not np.array_equal(rows, every_row):
            distinct, order = np.unique(rows, return_inverse=True)
            # `take` would first copy all of the table's chunks into one.
            return joined_texts(articles.filter(np.isin(every_row, distinct))).take(order)
        column = self._text_column()
        if column is None:
            column = joined_texts(articles)
            self._text_column = weakref.ref(column)  # callers share it for as long as one holds it
        return column

    def texts(self) -> list[str]:
        """What a model reads of each article: the title, then the text."""
        return self.text_column().to_pylist()

    def user_ids(self, tables: Iterable[str] = USER_COLUMNS) -> pa.Array:
        """The distinct users that these tables name."""
        columns = (self.table(table)[name] for table in tables for name in USER_COLUMNS[table])
        return pa.chunked_array([chunk for column in columns for chunk in column.chunks], pa.string()).unique()

    @cached_property
    def share_offsets(self) -> np.ndarray:
        """The shares of article i are the rows `share_offsets[i]:share_offsets[i + 1]`."""
        ids = self.table("articles")["id"]
        return np.searchsorted(places(self.table("shares")["article_id"], ids), np.arange(len(ids) + 1))

    def shared_articles(self) -> np.ndarray:
        """The row of each share's article."""
        return np.arange(len(self.articles)).repeat(np.diff(self.share_offsets))

    @cached_property
    def sharers(self) -> tuple[pa.Array, np.ndarray]:
        """The distinct ids of those who shared anything, sorted, and each share's place among them."""
        return number_ids(self.table("shares")["user_id"], pa.string())

    @cached_property
    def _copies_and_keys(self) -> tuple[np.ndarray, np.ndarray]:
        return copy_groups(self.table("articles"))

    @property
    def text_keys(self) -> np.ndarray:
        """A 64-bit hash of each article's text, which is the same in any corpus."""
        return self._copies_and_keys[1]

    @property
    def copies(self) -> np.ndarray:
        """A number for each article, the same for articles with the same text."""
        return self._copies_and_keys[0]

    def before(self, cut: pd.Timestamp) -> "Corpus":
        """The corpus without the posts from `cut` on, or the shares that older articles got from then on."""
        if cut != self._cut and cut not in self._earlier:
            self._earlier[cut] = Corpus(self._folder, cut)
        return self._earlier.get(cut, self)

    def __reduce__(self) -> tuple[Any, ...]:
        return Corpus, (self._folder, self._cut)

    def __repr__(self) -> str:
        return f"Corpus({self.name!r}, {', '.join(f'{name}={self.table(name).num_rows}' for name in COLUMNS)})"


def joined_texts(articles: pa.Table) -> pa.Array:
    """Each row's title, if it has one, then its text on a new line."""
    title, text = (articles[name].cast(pa.large_string()) for name in ("title", "text"))
    if title.null_count < len(title):
        both = pc.binary_join_element_wise(title, text, pa.scalar("\n", pa.large_string()))
        text = pc.coalesce(pc.if_else(pc.equal(text, ""), title, both), text)
    return text.combine_chunks()


def join_corpora(corpora: Sequence[Corpus], users: str | None = None) -> Corpus:
    """Join corpora. Articles' ids become "NAME:ID", so none collide; one with the same id and text stays one article.

    Users keep their ids, so a user in two corpora is one user. With `users="separate"` their ids become "NAME:ID" too.
    Where the shared ids are small numbers, which may agree by chance, you must say "same" or "separate".

    An article without a `source` gets the name of its corpus. A split column is kept if every corpus has it.

    Example:
        >>> corpus = join_corpora([Corpus.load("monday"), Corpus.load("tuesday")], users="same")
    """
    require_choice("way to join users", users, (None, "same", "separate"))
    if not corpora:
        raise InputError("There is no corpus to join. Pass at least one.")
    if len(corpora) == 1:
        return corpora[0]
    if len({corpus.fingerprint for corpus in corpora}) < len(corpora):
        raise InputError("The same corpus is given twice. Pass each one once.")
    tasks = {corpus.task for corpus in corpora if corpus.label_names}
    if REGRESSION in tasks and len(tasks) > 1:
        listed = "; ".join(f"{corpus.name}: {corpus.task}" for corpus in corpora)
        raise InputError(f"Classes and numbers cannot be learned as one task ({listed}). Join corpora of one kind.")
    if users is None:
        _require_known_users(corpora)
    if len({tuple(corpus.label_names) for corpus in corpora if corpus.label_names}) > 1:
        listed = "; ".join(f"{corpus.name}: {', '.join(corpus.label_names)}" for corpus in corpora)
        logger.warning("The corpora have different labels, and each stays a class of its own (%s)", listed)
    names: list[str] = []
    for corpus in corpora:
        base = corpus.name.replace(":", "-")
        names.append(next(n for k in range(len(corpora)) if (n := f"{base}-{k + 1}" if k else base) not in names))
    first: dict[tuple[str, int], str] = {}
    with new_draft() as draft:
        draft.twitter_ids = users != "separate" and all(corpus.twitter_ids for corpus in corpora)
        draft.joined = list(dict.fromkeys(chain(names, *(corpus.joined for corpus in corpora))))
        parts = []
        for corpus, name in zip(corpora, names, strict=True):
            draft.skipped.update(corpus.skipped)
            rows = corpus.table("articles").select(["id", "title", "text"]).to_pylist()
            ids = [
                first.setdefault((row["id"], hash((row["title"], row["text"]))), f"{name}:{row['id']}") for row in rows
            ]
            parts.append(_renamed(corpus, name, pa.array(ids), users == "separate", MULTI_LABEL in tasks))
        for table, pieces in zip(COLUMNS, zip(*parts, strict=True), strict=True):
            data = pa.concat_tables(pieces, promote_options="default")
            splits = (name for name in data.column_names if name.startswith("split"))
            lacking = [name for name in splits if not all(corpus.fills(name) for corpus in corpora)]
            draft.put_data(table, data.drop_columns(lacking)).stored = True
        return Corpus(cached_draft(draft, "+".join(names)))


def _require_known_users(corpora: Sequence[Corpus]) -> None:
    for (one, ours), (other, theirs) in combinations([(corpus, corpus.user_ids()) for corpus in corpora], 2):
        shared = ours.filter(pc.is_in(ours, theirs))
        counted = pc.match_substring_regex(shared, _COUNTED).true_count
        if counted > len(shared) / 2 and not (one.twitter_ids and other.twitter_ids):
            raise InputError(
                f"{one.name} and {other.name} have {len(shared):,} user ids in common, but those are small numbers, "
                'which may agree by chance. Say whether they are the same people: users="same" or users="separate" '
                "(--users same, --users separate)."
            )


def _renamed(corpus: Corpus, name: str, ids: pa.Array, separate: bool, lists: bool) -> Iterator[pa.Table]:
    """A corpus's tables as they are in a join."""
    for table in COLUMNS:
        data = corpus.table(table)
        columns = dict(zip(data.column_names, data.columns, strict=True))
        for column in columns.keys() & USER_COLUMNS.get(table, AUTHOR_COLUMNS) if separate else ():
            columns[column] = pc.binary_join_element_wise(name, columns[column], ":")
        if table == "shares":
            columns["article_id"] = ids.take(corpus.shared_articles())
        if table == "articles":
            columns |= {"id": ids, "source": data["source"].fill_null(name)}
            if lists and corpus.task == SINGLE_LABEL:
                labels = [label and [label] for label in columns.pop("label").to_pylist()]
                columns["labels"] = pa.array(labels, pa.list_(pa.string()))
        yield pa.table(columns)
