"""Collect a corpus's tables, make them consistent, and write them as Arrow files that can be memory-mapped."""

import hashlib
import json
import os
import re
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any

import duckdb

from audience_reg.data.ingest import samples
from audience_reg.data.ingest.column_names import ColumnNames, has_other_id, repost_advice
from audience_reg.data.ingest.columns import expression
from audience_reg.data.ingest.csv_files import ENDS, name_ends
from audience_reg.data.ingest.files import Files
from audience_reg.data.ingest.label_columns import LabelNames
from audience_reg.data.ingest.labels import LIST, VOTE_COLUMNS, Labels
from audience_reg.data.ingest.table_files import from_file
from audience_reg.data.ingest.tables import PART, Parts, StagedTable, all_rows, from_memory, scalar, write_table
from audience_reg.data.labels import MULTI_LABEL, REGRESSION, SINGLE_LABEL
from audience_reg.data.schema import (
    AUTHOR_COLUMNS,
    COLUMNS,
    LABEL_COLUMNS,
    MANIFEST,
    PARTS,
    UNKNOWN_ARTICLE,
    USER_COLUMNS,
)
from audience_reg.errors import InputError
from audience_reg.parallel import progress

_NUMERIC_ID = "try_cast(id AS HUGEINT)"

REPOST_COLUMNS = {
    "shared": "VARCHAR",
    # Filled only where the shares' columns are mapped to others than the articles'.
    "share_id": "VARCHAR",
    "share_time": "TIMESTAMP",
    "share_text": "VARCHAR",
}
# What a table holds besides its own columns while it is being read.
_WORKING_COLUMNS = {
    "articles": VOTE_COLUMNS | samples.DRAW_COLUMNS | REPOST_COLUMNS | dict.fromkeys(AUTHOR_COLUMNS, "VARCHAR"),
    "labels": VOTE_COLUMNS | samples.DRAW_COLUMNS,
}
_NO_CONTENT = [*VOTE_COLUMNS, *AUTHOR_COLUMNS]  # a row with nothing else is blank
# Until the end, `label` holds the labels of any task as text. Two tasks then get a column of their own.
_FINAL_LABELS = {
    SINGLE_LABEL: "",
    MULTI_LABEL: f"string_split(articles.label, '{LIST}')[2:-2] AS labels,",
    REGRESSION: "articles.label::DOUBLE AS target,",
}
# How tools write that a post names no other. A tuple prints as SQL's list.
NO_POST = ("0", "-1", "na", "n/a", "nan", "null", "none", "false", "-")


@dataclass(frozen=True)
class Options:
    """How to read. `Corpus.load` describes the first five."""

    columns: Mapping[str, str] | None = None
    articles: str = "posts"
    labels: str | os.PathLike[str] | None = None
    unlabelled: Sequence[str] = ()
    classes: Sequence[str] = ()
    reads_labels: bool = True  # prediction and graphs need none, so no fault in them is in their way
    edges: bool = False  # whether a single table is an edge list


class CorpusBuilder:
    """A corpus being read. Give it tables, or parts of them, with `put` and its like; then `write` it."""

    def __init__(self, db: duckdb.DuckDBPyConnection, scratch: Path, options: Options) -> None:
        self.db = db
        self.scratch = scratch
        self.options = options
        self.columns = ColumnNames(options.columns)
        self.skipped: Counter[str] = Counter()
        self.notes: list[str] = []  # warnings, which are shown each time that the corpus is loaded
        self.name: str | None = None
        self.twitter_ids = False  # whether a user id means the same account in other corpora
        self.joined: list[str] = []  # the names that a join put before ids
        self.aliases: dict[str, str] = {}  # other ids by which a labels table may name articles
        self.parts: dict[str, list[StagedTable]] = defaultdict(list)
        self.queries: dict[str, str] = {}  # of rows that need no cleaning: all columns, and an `n` that breaks ties
        self._cleaned = Parts()
        names = LabelNames(options.unlabelled, options.classes, self.notes)
        self._labels = Labels(db, self._cleaned, self.skipped, self.notes, names)

    def open(self, table: str, files: Files, name: str, sheet: str | None = None) -> StagedTable:
        """A file that is a part of `table`."""
        wanted = self.columns.wanted(table)
        edges = table == "follows"
        raw = from_file(
            self.db, files.path(name), name, [*wanted, *chain(*ENDS)] if edges else wanted, self.scratch, sheet, edges
        )
        raw.file = name
        if edges:
            name_ends(raw, wanted)
        return raw

    def put(self, table: str, raw: StagedTable) -> None:
        """Add a table, or one more part of it."""
        self.parts[table].append(raw)

    def put_data(self, table: str, data: Any, name: str | None = None) -> StagedTable:
        """Add a table that a program holds."""
        raw = from_memory(self.db, data, name or table, self.columns.wanted(table))
        raw.optional = table == "articles"
        self.put(table, raw)
        return raw

    def name_splits(self, splits: list[str]) -> None:
        """Say in a column which split each part of the articles is, if one is for testing."""
        splits = [split.lower() for split in splits]
        if set(splits) & set(PARTS["test"]) and len(set(splits)) > 1:
            for split, raw in zip(splits, self.parts["articles"], strict=True):
                raw.fill_in("split", split if split in chain(*PARTS.values()) else None)

    def refuse_links(self, source: object) -> None:
        if self.options.articles == "links":
            raise InputError(f"{source} is no platform's dump, so it has no links to read. Leave out --articles links.")

    def count(self, source: str) -> int:
        return scalar(self.db, f"SELECT count(*) FROM {source}")

    def drop(self, table: str, condition: str, reason: str) -> None:
        self.skipped[reason] += scalar(self.db, f"DELETE FROM {table} WHERE {condition}")

    def drop_repeats(self, table: str, key: str, order: str, reason: str) -> None:
        """Of the rows with one `key`, keep the first in `order`. Those without its last column all stay."""
        # Hashes find the few candidates; grouping ten million pairs of strings would not fit in memory.
        repeated = f"SELECT hash({key}) FROM {table} GROUP BY 1 HAVING count(*) > 1"
        later = f"""SELECT rowid FROM {table} WHERE hash({key}) IN ({repeated}) AND {key.split()[-1]} NOTNULL
            QUALIFY row_number() OVER (PARTITION BY {key} ORDER BY {order}) > 1"""
        self.drop(table, f"rowid IN ({later})", reason)

    def locate(self, raw: StagedTable, table: str) -> dict[str, int]:
        """The position in `raw` of each of our columns that it has. Refuses a part that lacks a needed one."""
        found = self.columns.locate(raw, table)
        if table == "articles" and "id" not in found:
            # Articles that no other table names may go by their numbers, which `sample` then writes into its sheets.
            is_named = not all(labels.optional or samples.was_sampled(labels) for labels in self.parts["labels"])
            if is_named or self.parts["shares"] or (not raw.optional and has_other_id(raw)):
                raise self.columns.missing(raw, table, "id")
        return found

    def clean(self, table: str) -> None:
        """Make the DuckDB table `table`: our columns, and each row's part and position `n`, without blank rows."""
        located = {raw: self.locate(raw, table) for raw in self.parts[table]}
        splits = sorted({name for name in chain(*located.values()) if name.startswith("split_")})
        names = [*COLUMNS.get(table, ["id", "label"]), *splits]
        kinds = {name: "TIMESTAMP" if name == "time" else "VARCHAR" for name in names} | _WORKING_COLUMNS.get(table, {})
        columns = ", ".join(f'"{name}" {kind}' for name, kind in kinds.items())
        self.db.execute(f"CREATE TABLE {table} (n BIGINT, {columns})")
        if query := self.queries.get(table):  # its rows come before those of any part
            self.db.execute(f"INSERT INTO {table} BY NAME SELECT * REPLACE (n - {2**62} AS n) FROM ({query})")
        for raw, found in located.items():
            first = len(self._cleaned) * PART
            self._cleaned.append(raw)
            values = self._values(table, raw, found)
            select = ", ".join(f'{value} AS "{name}"' for name, value in values.items())
            filled = " OR ".join(f'"{name}" NOTNULL' for name in values if name not in _NO_CONTENT)
            self.db.execute(
                f"""INSERT INTO {table} BY NAME
                    FROM (SELECT {first} + rowid AS n, {select} FROM {raw.table}) WHERE {filled};
                DROP TABLE {raw.table}"""
            )

    def _values(self, table: str, raw: StagedTable, found: dict[str, int]) -> dict[str, str]:
        """SQL for each of our columns in one part of a table."""
        values = {}
        is_articles = table == "articles"
        for name, position in found.items():
            if name not in LABEL_COLUMNS:
                values[name] = expression(raw, position, name, name in USER_COLUMNS.get(table, ()))
            elif self.options.reads_labels:
                values |= self._labels.read(raw, is_articles, name, position, self.columns.has_mapped(raw, table, name))
        if table in _WORKING_COLUMNS and self.options.reads_labels:
            values |= samples.draw_values(raw)
        if is_articles:
            if "id" not in found:
                values["id"] = f"({self.count(table)} + row_number() OVER (ORDER BY rowid) - 1)::VARCHAR"
                self.parts["labels"] = list(filter(samples.was_sampled, self.parts["labels"]))
            self._take_audiences(raw, values["id"])
            values |= self._repost_values(raw)
        return values

    def _repost_values(self, raw: StagedTable) -> dict[str, str]:
        """SQL for the `REPOST_COLUMNS` in a part of the articles, unless the mapping is meant for a table of shares."""
        if any(self.columns.has_mapped(shares, "shares", "article_id") for shares in self.parts["shares"]):
            return {}
        if found := self.columns.locate_reposts(raw):
            ids = [expression(raw, position, "article_id") for position in found.shared]
            named = [f"if(lower({id_}) IN {NO_POST}, NULL, {id_})" for id_ in ids]  # the first that names a post counts
            return {
                **{f"share_{column}": expression(raw, position, column) for column, position in found.others.items()},
                "author": expression(raw, found.user_id, "user_id", is_user=True),
                "shared": f"coalesce({', '.join(named + ids)})",
            }
        has_shares = self.parts["shares"] or "shares" in self.queries
        if self.options.reads_labels and not has_shares and (advice := repost_advice(raw)):
            self.notes.append(f"{raw.name}: every row is read as an article, and none as a share. {advice}")
        return {}

    def _take_audiences(self, raw: StagedTable, article_id: str) -> None:
        """Rows made for `AudienceTrainer` list their sharers in `audience_ids`."""
        has_shares = "shares" in self.queries or any(not part.derived for part in self.parts["shares"])
        if has_shares or "audience_ids" not in raw.header:
            return
        cell = raw.as_text(raw.header.index("audience_ids"))
        raw.refuse(
            f"{cell} <> '' AND NOT (json_valid({cell}) AND starts_with({cell}, '['))",
            'audience_ids is not a list such as ["ann", "bob"]. Or give a shares table.',
        )
        shares = StagedTable(self.db, "audience_ids", ["article_id", "user_id"], derived=True)
        self.db.execute(
            f"""CREATE TABLE {shares.table} AS SELECT {article_id} AS c0,
                nullif(unnest(json_extract_string(nullif({cell}, ''), '$[*]')), 'NaN') AS c1 FROM {raw.table}"""
        )
        self.put("shares", shares)

    def _split_off_reposts(self) -> None:
        """Move the shares out of the DuckDB table `articles`, into a table of shares."""
        is_placeholder = f"lower(shared) IN {NO_POST} AND shared NOT IN (SELECT id FROM articles WHERE id NOTNULL)"
        self.db.execute(
            f"""UPDATE articles SET shared = NULL WHERE shared = id OR ({is_placeholder});
            CREATE TABLE reposts AS SELECT n, shared, author, label, id, coalesce(share_id, id) AS share_id,
                coalesce(share_time, time) AS time, coalesce(share_text, text) AS text
            FROM articles WHERE shared NOTNULL;
            DELETE FROM articles WHERE shared NOTNULL"""
        )
        self.follow_chains(
            """UPDATE reposts SET shared = above.shared
            FROM (SELECT id, min(shared) AS shared FROM reposts GROUP BY id) above WHERE reposts.shared = above.id"""
        )
        if labelled := self.count("reposts WHERE label NOTNULL"):
            self.skipped["label on a row that is a share"] += labelled
            self.notes.append(
                f"{labelled:,} labels are on rows that share another post, and are not read. Label that post"
            )

        # A repost's text is the article's, whole or cut short, and so no comment.
        shares = StagedTable(self.db, "reposts", ["article_id", "user_id", "id", "time", "text"], derived=True)
        self.db.execute(
            f"""CREATE TABLE {shares.table} AS SELECT shared AS c0, author AS c1, share_id AS c2, time AS c3,
                if(starts_with(text, 'RT @') OR text = original, NULL, text) AS c4
            FROM reposts LEFT JOIN (SELECT id, min(text) AS original FROM articles GROUP BY id) post ON shared = post.id
            ORDER BY n;
            DROP TABLE reposts"""
        )
        self.put("shares", shares)

    def follow_chains(self, step: str) -> None:
        """Repeat an UPDATE that halves each reply's way to its thread's first post. The limit ends a circle."""
        for _ in range(20):
            if not scalar(self.db, step):
                break

    def _rename_articles(self, table: str, column: str) -> None:
        """Let a table name an article as it was before a join put "NAME:" in front, or "7" for "7.0"."""
        prefixes = "|".join(map(re.escape, self.joined)) or "$^"
        if self.joined or self.count("articles WHERE id LIKE '%.0'"):
            self.db.execute(
                f"""UPDATE {table} SET {column} = real_id FROM (
                    SELECT regexp_replace(id, $spare, '', 'g') AS other, min(id) AS real_id FROM articles
                    GROUP BY 1 HAVING count(DISTINCT id) = 1 AND other NOT IN (SELECT id FROM articles)
                ) WHERE {column} = other""",
                {"spare": rf"^(({prefixes}):)+|\.0$"},
            )

    def _articles(self) -> str:
        """The query for the finished table, as from each of the methods below."""
        unsettled = [part for part, raw in enumerate(self._cleaned) if not raw.stored]
        total = "text ISNULL AND title ISNULL AND regexp_full_match(id, '(?i)(grand )?(total|sum|average):?')"
        self.drop("articles", f"{total} AND list_contains({unsettled}::BIGINT[], n // {PART})", "row of totals")
        if self.count("articles WHERE shared NOTNULL"):
            self._split_off_reposts()
        for (n,) in all_rows(self.db, "SELECT n FROM articles WHERE id IS NULL ORDER BY n LIMIT 1"):
            raise self._cleaned.error(n, "the article has no id. Give it one, or remove the row.")
        self.clean("labels")
        self._rename_articles("labels", "id")
        has_repeats = scalar(self.db, "SELECT count(DISTINCT id) < count(*) FROM articles")
        if has_repeats:
            self._require_one_text_an_id()
        labels = _FINAL_LABELS[self._labels.settle(self.aliases)]
        others = [name for name in self.db.table("articles").columns if name.startswith("split_")]
        if any(raw.has("sample_chance") for raw in self._cleaned):
            others += samples.keep_draws(self.db)
        for name in AUTHOR_COLUMNS:
            if self.count(f"articles WHERE {name} NOTNULL"):
                others.append(name)
                # What several users posted is not for one of them to erase.
                shared = f"SELECT id FROM articles GROUP BY id HAVING min({name}) <> max({name})"
                self.db.execute(f"UPDATE articles SET {name} = NULL WHERE id IN ({shared})")
        if has_repeats:
            self.drop_repeats("articles", "id", "n", "repeated article")
        return f"""SELECT id, coalesce(text, '') AS text, title, {"NULL::VARCHAR" if labels else "label"} AS label,
            source, "group", time, split, {labels} {", ".join(others)} FROM articles ORDER BY n"""

    def _require_one_text_an_id(self) -> None:
        query = """
            WITH repeated AS (FROM articles WHERE id IN (SELECT id FROM articles GROUP BY id HAVING count(*) > 1))
            SELECT id, later.n, one.n FROM repeated later JOIN (SELECT DISTINCT ON (id) * FROM repeated ORDER BY n) one
            USING (id) WHERE later.title IS DISTINCT FROM one.title OR later.text IS DISTINCT FROM one.text
            ORDER BY later.n LIMIT 1"""
        for id_, n, first in all_rows(self.db, query):
            raw = self._cleaned[first // PART]
            place = raw.place(first % PART) + ("" if first // PART == n // PART else f" of {raw.name}")
            problem = f'id "{id_}" is also on {place}, with different text. Give each article an id of its own.'
            raise self._cleaned.error(n, problem)

    def _in_time_order(self, table: str, owner: str) -> str:
        """An SQL ordering of one owner's rows, earliest first: by time, then id as a number, then position."""
        if not 0 < self.count(f"{table} WHERE time IS NULL") < self.count(table):
            return f"time, {_NUMERIC_ID}, n"
        # Where some times are missing and no id is, the ids know the order better.
        by_id = f"count(time) < count(*) AND count(*) = count({_NUMERIC_ID})"
        owners = f"SELECT {owner} FROM {table} GROUP BY 1 HAVING {by_id}"
        return f"CASE WHEN {owner} NOT IN ({owners}) THEN time END, {_NUMERIC_ID}, n"

    def _shares(self) -> str:
        self.drop("shares", "article_id IS NULL OR user_id IS NULL", "share without an article id or user id")
        self._rename_articles("shares", "article_id")
        self.drop("shares", "article_id NOT IN (SELECT id FROM articles)", UNKNOWN_ARTICLE)
        order = self._in_time_order("shares", "article_id")
        self.db.execute(
            f"""CREATE TABLE ordered AS SELECT * EXCLUDE (n, article)
            FROM shares JOIN (SELECT id AS article_id, n AS article FROM articles) USING (article_id)
            ORDER BY article, {order};
            DROP TABLE shares"""
        )
        self.drop_repeats("ordered", "article_id, user_id", "rowid", "later share of an article by the same user")
        return "FROM ordered"

    def shares_alone(self) -> str:
        """The query for a log of shares that comes without its articles."""
        self.clean("shares")
        self.db.execute("CREATE TABLE articles AS SELECT article_id AS id, min(n) AS n FROM shares GROUP BY 1")
        return self._shares()

    def _users(self) -> str:
        self.drop("users", "id IS NULL", "user without an id")
        self.drop_repeats("users", "id", "description IS NULL, n DESC", "repeated user")
        return "SELECT * EXCLUDE (n) FROM users ORDER BY n"

    def _posts(self) -> str:
        self.drop("posts", "user_id IS NULL OR text IS NULL", "post without a user id or text")
        self.drop_repeats("posts", "user_id, id", "n", "repeated post")
        return f"SELECT * EXCLUDE (n) FROM posts ORDER BY user_id, {self._in_time_order('posts', 'user_id')}"

    def _follows(self) -> str:
        self.drop("follows", "follower IS NULL OR followee IS NULL", "follow without both ids")
        self.drop("follows", "follower = followee", "user who follows themselves")
        self.drop_repeats("follows", "follower, followee", "n", "repeated follow")
        return "SELECT * EXCLUDE (n) FROM follows ORDER BY n"

    def write(self, name: str) -> tuple[Path, str]:
        """Write the five tables and a manifest. Gives their folder, and a key for all that it holds."""
        folder = self.scratch / "built"
        folder.mkdir()
        steps = [self._articles, self._shares, self._users, self._posts, self._follows]
        digests: list[tuple[str, bytes]] = []
        for table, step in zip(progress("Cleaning tables", COLUMNS), steps, strict=True):
            self.clean(table)
            query = step() if table == "articles" or self.count(table) else f"SELECT * EXCLUDE (n) FROM {table}"
            digests += write_table(self.db, query, folder / f"{table}.arrow").items()
        self.columns.require_all_used()
        # Nothing is learned from the authors, and checkpoints from before they were kept must still fit.
        learned = b"".join(digest for column, digest in digests if column not in AUTHOR_COLUMNS)
        manifest = {
            "name": self.name or name,
            "fingerprint": hashlib.sha256(learned).hexdigest()[:32],
            "twitter_ids": self.twitter_ids,
            "joined": self.joined,
            "skipped": dict(sorted((+self.skipped).items())),
            "notes": self.notes,
        }
        content = repr([manifest, digests])
        manifest["sizes"] = {path.name: path.stat().st_size for path in folder.iterdir()}
        (folder / MANIFEST).write_text(json.dumps(manifest), encoding="utf-8")
        return folder, content
