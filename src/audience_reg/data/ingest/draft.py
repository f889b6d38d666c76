"""Collect a corpus's tables, make them consistent, and write them as Arrow files that can be memory-mapped."""

import hashlib
import json
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import duckdb

from audience_reg.data.ingest import samples, tables
from audience_reg.data.ingest.columns import ColumnNames, Reposts, expression, has_other_id, repost_advice
from audience_reg.data.ingest.files import Files
from audience_reg.data.ingest.labels import LIST, VOTE_COLUMNS, Labels
from audience_reg.data.ingest.table_files import from_file
from audience_reg.data.ingest.tables import PART, Parts, StagedTable, first_row, new_table, write_table
from audience_reg.data.labels import MULTI_LABEL, REGRESSION
from audience_reg.data.schema import COLUMNS, LABEL_COLUMNS, MANIFEST, REQUIRED, UNKNOWN_ARTICLE, USER_COLUMNS
from audience_reg.parallel import progress

_BATCH = 2**15
_NUMERIC_ID = "try_cast(id AS HUGEINT)"

REPOST_COLUMNS = {
    "shared": "VARCHAR",
    "share_user_id": "VARCHAR",
    # Filled only where the shares' columns are mapped to others than the articles'.
    "share_id": "VARCHAR",
    "share_time": "TIMESTAMP",
    "share_text": "VARCHAR",
}
# What a table holds besides its own columns while it is being read.
_WORKING_COLUMNS = {
    "articles": VOTE_COLUMNS | samples.DRAW_COLUMNS | REPOST_COLUMNS,
    "labels": VOTE_COLUMNS | samples.DRAW_COLUMNS,
}
LABEL_OF_SHARE = "label on a row that is a share"
# How tools write that a post names no other. A tuple prints as SQL's list.
NO_POST = ("0", "-1", "na", "n/a", "nan", "null", "none", "false", "-")
_MOST_ROUNDS = 20  # each halves the way to a thread's first post; the limit ends a circle


class CorpusBuilder:
    """A corpus being read. Give it whole tables with `put`, or rows with `add`; then `write` it."""

    def __init__(
        self,
        db: duckdb.DuckDBPyConnection,
        scratch: Path,
        columns: Mapping[str, str] | None,
        articles: str = "posts",
        unlabelled: Sequence[str] = (),
        classes: Sequence[str] = (),
    ) -> None:
        self.db = db
        self.scratch = scratch
        self.columns = ColumnNames(columns)
        self.articles = articles  # what a platform's dump gives as articles: "posts" or "links"
        self.skipped: Counter[str] = Counter()
        self.notes: list[str] = []  # warnings, which are shown each time that the corpus is loaded
        self.name: str | None = None
        self.twitter_ids = False  # whether a user id means the same account in other corpora
        self.joined: list[str] = []  # the names that a join put before ids
        self.aliases: dict[str, str] = {}  # other ids by which a labels table may name articles
        self.reads_labels = True
        self.edges = False  # whether a single table is an edge list
        self.parts: dict[str, Parts] = defaultdict(Parts)
        self._labels = Labels(db, self.parts, self.skipped, self.notes, unlabelled, classes)
        self._queries: dict[str, str] = {}
        self._added: dict[str, StagedTable] = {}
        self._rows: dict[str, list[dict[str, Any]]] = defaultdict(list)
        self._names = dict(COLUMNS)
        self._ids: Counter[str] = Counter()
        self._has_reposts = False

    def open(self, files: Files, name: str, wanted: list[str], sheet: str | None = None) -> StagedTable:
        return from_file(self.db, files.path(name), name, wanted, self.scratch, sheet)

    def fields(self, files: Files, name: str, count: int) -> Iterator[list[str]]:
        """The first `count` fields of each line of a file without header or quotes. Shorter lines are counted."""
        for line in filter(str.strip, files.lines(name)):
            fields = [field.strip() for field in line.split("\t" if "\t" in line else None)]
            if len(fields) >= count:
                yield fields[:count]
            else:
                self.skipped[f"incomplete line in {name.rpartition('/')[2]}"] += 1

    def unused_id(self, article_id: str) -> str:
        """For public sets that list an id twice: the id itself, then "ID~2"."""
        self._ids[article_id] += 1
        return article_id if self._ids[article_id] == 1 else f"{article_id}~{self._ids[article_id]}"

    def put(self, table: str, raw: StagedTable) -> None:
        """Add a table, or one more part of it."""
        self.parts[table].append(raw)

    def put_query(self, table: str, query: str) -> None:
        """Add rows that need no cleaning: a SELECT of all the table's columns, and of an `n` that breaks ties."""
        self._queries[table] = query

    def add(self, table: str, **row: Any) -> None:
        rows = self._rows[table]
        rows.append(row)
        if table != "articles" and len(rows) >= _BATCH:
            self._flush(table)

    def _flush(self, table: str) -> None:
        rows = self._rows.pop(table)
        names = COLUMNS[table]
        if table == "articles":
            # Public sets come sorted by label, in folders or in ids. No model should find that in the row order.
            rows.sort(key=lambda row: hashlib.sha256(row["id"].encode(errors="replace")).digest())
            names = list(dict.fromkeys([*names, *(key for row in rows for key in row)]))
        raw = tables.from_memory(self.db, {name: [row.get(name) for row in rows] for name in names}, table)
        if (first := self._added.setdefault(table, raw)) is raw:
            self.parts[table].insert(0, raw)
        else:
            self.db.execute(f"INSERT INTO {first.table} FROM {raw.table}; DROP TABLE {raw.table}")

    def _count(self, source: str) -> int:
        return self.db.execute(f"SELECT count(*) FROM {source}").fetchall()[0][0]

    def locate(self, raw: StagedTable, table: str) -> dict[str, int]:
        """The position in `raw` of each of our columns that it has. Refuses a part that lacks a needed one."""
        if table != "articles":
            return self.columns.locate(raw, table, REQUIRED[table])
        found = self.columns.locate(raw, table, ["text"])
        # Articles that no other table names may go by their numbers, which `sample` then writes into its sheets.
        sheets = [sheet for sheet in self.parts["labels"] if not sheet.optional and not samples.was_sampled(sheet)]
        if "id" not in found and (self.parts["shares"] or sheets or (not raw.optional and has_other_id(raw))):
            raise self.columns.missing(raw, table, "id")
        return found

    def clean(self, table: str) -> None:
        """Make the DuckDB table `table`: our columns, and each row's part and position `n`, without blank rows."""
        located = [self.locate(raw, table) for raw in self.parts[table]]
        splits = sorted({name for found in located for name in found if name.startswith("split_")})
        self._names[table] = [*COLUMNS.get(table, ["id", "label"]), *splits]
        kinds = {name: "TIMESTAMP" if name == "time" else "VARCHAR" for name in self._names[table]}
        kinds |= _WORKING_COLUMNS.get(table, {})
        columns = ", ".join(f'"{name}" {kind}' for name, kind in kinds.items())
        self.db.execute(f"CREATE TABLE {table} (n BIGINT, {columns})")
        first = 0
        if table in self._queries:
            self.db.execute(f"INSERT INTO {table} BY NAME {self._queries[table]}")
            first = self.db.execute(f"SELECT coalesce(max(n), 0) // {PART} + 1 FROM {table}").fetchall()[0][0]
        for part, (raw, found) in enumerate(zip(self.parts[table], located, strict=True), first):
            values = self._values(table, part, raw, found)
            if table == "articles":
                self._take_audiences(raw, values.get("id") or f"({self._count(table)} + rowid)::VARCHAR")
                values |= self._repost_values(raw)
            select = ", ".join(f'{value} AS "{name}"' for name, value in values.items())
            rows = f"FROM (SELECT {part * PART} + rowid AS n, {select} FROM {raw.table})"
            if table == "articles" and "id" not in found:
                rows = f"SELECT *, ({self._count(table)} + row_number() OVER (ORDER BY n) - 1)::VARCHAR AS id {rows}"
                self.parts["labels"][:] = filter(samples.was_sampled, self.parts["labels"])
            else:
                rows += " WHERE " + " OR ".join(f'"{name}" NOTNULL' for name in values if name not in VOTE_COLUMNS)
            self.db.execute(f"INSERT INTO {table} BY NAME {rows}; DROP TABLE {raw.table}")

    def _values(self, table: str, part: int, raw: StagedTable, found: dict[str, int]) -> dict[str, str]:
        """SQL for each of our columns in one part of a table."""
        values = {}
        for name, position in found.items():
            if name not in LABEL_COLUMNS:
                values[name] = expression(raw, position, name, name in USER_COLUMNS.get(table, ()))
            elif self.reads_labels:
                values |= self._labels.read(table, part, name, position, self.columns.has_mapped(raw, table, name))
        if table in ("articles", "labels") and self.reads_labels:
            values |= samples.draw_values(raw)
        return values

    def _repost_values(self, raw: StagedTable) -> dict[str, str]:
        """SQL for the shares in a part of the articles, unless the mapping is meant for a table of shares."""
        if any(self.columns.has_mapped(shares, "shares", "article_id") for shares in self.parts["shares"]):
            return {}
        found = self.columns.locate_reposts(raw)
        if found:
            self._has_reposts = True
            return repost_values(raw, found)
        has_shares = self.parts["shares"] or "shares" in self._queries
        advice = repost_advice(raw) if self.reads_labels and not has_shares else None
        if advice:
            self.notes.append(f"{raw.name}: every row is read as an article, and none as a share. {advice}")
        return {}

    def _take_audiences(self, raw: StagedTable, article_id: str) -> None:
        """Rows made for `AudienceTrainer` list their sharers in `audience_ids`."""
        has_shares = "shares" in self._queries or any(not part.derived for part in self.parts["shares"])
        if has_shares or "audience_ids" not in raw.header:
            return
        position = raw.header.index("audience_ids")
        cell = f"c{position}" if raw.kind(position) == "VARCHAR" else f"to_json(c{position})::VARCHAR"
        if bad := raw.first(f"{cell} <> '' AND NOT (json_valid({cell}) AND starts_with({cell}, '['))"):
            raise raw.error(bad[0], 'audience_ids is not a list such as ["ann", "bob"]. Or give a shares table.')
        shares = StagedTable(self.db, tables.new_table(), "audience_ids", ["article_id", "user_id"], derived=True)
        self.db.execute(
            f"""CREATE TABLE {shares.table} AS SELECT {article_id} AS c0,
                nullif(unnest(json_extract_string(nullif({cell}, ''), '$[*]')), 'NaN') AS c1 FROM {raw.table}"""
        )
        self.put("shares", shares)

    def _drop(self, table: str, condition: str, reason: str) -> None:
        self.skipped[reason] += self.db.execute(f"DELETE FROM {table} WHERE {condition}").fetchall()[0][0]

    def _rename_articles(self, table: str, column: str) -> None:
        """Let a table name an article as it was before a join put "NAME:" in front, or "7" for "7.0"."""
        prefixes = "|".join(map(re.escape, self.joined)) or "$^"
        if self.joined or self._count("articles WHERE id LIKE '%.0'"):
            self.db.execute(
                f"""UPDATE {table} SET {column} = real_id FROM (
                    SELECT regexp_replace(id, $spare, '', 'g') AS other, min(id) AS real_id FROM articles
                    GROUP BY 1 HAVING count(DISTINCT id) = 1 AND other NOT IN (SELECT id FROM articles)
                ) WHERE {column} = other""",
                {"spare": rf"^(({prefixes}):)+|\.0$"},
            )

    def _articles(self) -> str:
        parts = self.parts["articles"]
        unsettled = [part for part, raw in enumerate(parts) if not raw.stored]
        total = "text ISNULL AND title ISNULL AND regexp_full_match(id, '(?i)(grand )?(total|sum|average):?')"
        self._drop("articles", f"{total} AND list_contains({unsettled}::BIGINT[], n // {PART})", "row of totals")
        if self._has_reposts:
            self.put("shares", split_off(self.db, self.skipped, self.notes))
        missing = first_row(self.db, "SELECT n FROM articles WHERE id IS NULL ORDER BY n LIMIT 1")
        if missing:
            raise parts.error(missing[0], "the article has no id. Give it one, or remove the row.")
        self.clean("labels")
        self._rename_articles("labels", "id")
        self._require_one_text_an_id()
        task = self._labels.settle(self.aliases)
        if samples.keep_draws(self.db, len(parts)):
            self._names["articles"] += samples.DRAW_COLUMNS
        spare = "SELECT n FROM articles QUALIFY row_number() OVER (PARTITION BY id ORDER BY n) > 1"
        self._drop("articles", f"n IN ({spare})", "repeated article")
        # Until here, `label` has held the labels of any task as text.
        label = "label"
        if task in (MULTI_LABEL, REGRESSION):
            name = "target" if task == REGRESSION else "labels"
            value = "articles.label::DOUBLE" if task == REGRESSION else f"string_split(articles.label, '{LIST}')[2:-2]"
            label = f"NULL::VARCHAR AS label, {value} AS {name}"
            self._names["articles"].insert(len(COLUMNS["articles"]), name)
        return f"SELECT * EXCLUDE (label, text), {label}, coalesce(text, '') AS text FROM articles ORDER BY n"

    def _require_one_text_an_id(self) -> None:
        parts = self.parts["articles"]
        repeated = "id IN (SELECT id FROM articles GROUP BY id HAVING count(*) > 1)"
        rows = self.db.execute(f"SELECT n, id, title, text FROM articles WHERE {repeated} ORDER BY n").fetchall()
        first: dict[str, tuple[int, tuple[str, str]]] = {}
        for n, id_, title, text in rows:
            first_n, content = first.setdefault(id_, (n, (title, text)))
            if content != (title, text):
                problem = f'id "{id_}" is also on {parts.place(first_n, seen_from=n)}, with different text.'
                raise parts.error(n, f"{problem} Give each article an id of its own.")

    def _in_time_order(self, table: str, owner: str) -> str:
        """An SQL ordering of one owner's rows, earliest first: by time, then id as a number, then position."""
        if not 0 < self._count(f"{table} WHERE time IS NULL") < self._count(table):
            return f"time, {_NUMERIC_ID}, n"
        # Where some times are missing and no id is, the ids know the order better.
        by_id = f"count(time) < count(*) AND count(*) = count({_NUMERIC_ID})"
        owners = f"SELECT {owner} FROM {table} GROUP BY 1 HAVING {by_id}"
        return f"CASE WHEN {owner} NOT IN ({owners}) THEN time END, {_NUMERIC_ID}, n"

    def _shares(self) -> str:
        self._drop("shares", "article_id IS NULL OR user_id IS NULL", "share without an article id or user id")
        self._rename_articles("shares", "article_id")
        self._drop("shares", "article_id NOT IN (SELECT id FROM articles)", UNKNOWN_ARTICLE)
        order = self._in_time_order("shares", "article_id")
        source = "shares JOIN (SELECT id AS article_id, n AS article FROM articles) USING (article_id)"
        self.db.execute(
            f"CREATE TABLE ordered AS SELECT {', '.join(COLUMNS['shares'])} FROM {source} ORDER BY article, {order}"
        )
        self.db.execute("DROP TABLE shares")
        # Hashes find the few candidates; grouping ten million pairs of strings would not fit in memory.
        pair = "hash(article_id, user_id)"
        repeated = f"SELECT {pair} FROM ordered GROUP BY 1 HAVING count(*) > 1"
        later = f"""SELECT rowid FROM ordered WHERE {pair} IN ({repeated})
            QUALIFY row_number() OVER (PARTITION BY article_id, user_id ORDER BY rowid) > 1"""
        self._drop("ordered", f"rowid IN ({later})", "later share of an article by the same user")
        return "FROM ordered"

    def shares_alone(self) -> str:
        """The query for a log of shares that comes without its articles."""
        self.clean("shares")
        self.db.execute("CREATE TABLE articles AS SELECT article_id AS id, min(n) AS n FROM shares GROUP BY 1")
        return self._shares()

    def _users(self) -> str:
        self._drop("users", "id IS NULL", "user without an id")
        spare = (
            "SELECT n FROM users QUALIFY row_number() OVER (PARTITION BY id ORDER BY description IS NULL, n DESC) > 1"
        )
        self._drop("users", f"n IN ({spare})", "repeated user")
        return "FROM users ORDER BY n"

    def _posts(self) -> str:
        self._drop("posts", "user_id IS NULL OR text IS NULL", "post without a user id or text")
        spare = (
            "SELECT n FROM posts WHERE id NOTNULL QUALIFY row_number() OVER (PARTITION BY user_id, id ORDER BY n) > 1"
        )
        self._drop("posts", f"n IN ({spare})", "repeated post")
        return f"FROM posts ORDER BY user_id, {self._in_time_order('posts', 'user_id')}"

    def _follows(self) -> str:
        self._drop("follows", "follower IS NULL OR followee IS NULL", "follow without both ids")
        self._drop("follows", "follower = followee", "user who follows themselves")
        self.db.execute("CREATE TABLE edges AS SELECT follower, followee, min(n) AS n FROM follows GROUP BY ALL")
        self.skipped["repeated follow"] += self._count("follows") - self._count("edges")
        return "FROM edges ORDER BY n"

    def write(self, folder: Path, name: str) -> str:
        """Write the five tables and a manifest. Returns the fingerprint of their content."""
        for table in list(self._rows):
            self._flush(table)
        steps = [self._articles, self._shares, self._users, self._posts, self._follows]
        digest = hashlib.sha256()
        tables = progress("Cleaning tables", COLUMNS)
        for table, step in zip(tables, steps, strict=True):
            self.clean(table)
            digest.update(write_table(self.db, step(), self._names[table], folder / f"{table}.arrow"))
        self.columns.require_all_used()
        fingerprint = digest.hexdigest()[:32]
        manifest = {
            "name": self.name or name,
            "fingerprint": fingerprint,
            "twitter_ids": self.twitter_ids,
            "joined": self.joined,
            "skipped": dict(sorted((+self.skipped).items())),
            "notes": self.notes,
            "sizes": {path.name: path.stat().st_size for path in folder.glob("*.arrow")},
        }
        (folder / MANIFEST).write_text(json.dumps(manifest), encoding="utf-8")
        return fingerprint


def repost_values(raw: StagedTable, found: Reposts) -> dict[str, str]:
    """SQL for the `REPOST_COLUMNS`. Of several columns that may name a post, the first that does counts."""
    ids = [expression(raw, position, "article_id") for position in found.shared]
    named = [f"if(lower({id_}) IN {NO_POST}, NULL, {id_})" for id_ in ids]
    values = {f"share_{column}": expression(raw, position, column) for column, position in found.others.items()}
    values["share_user_id"] = expression(raw, found.user_id, "user_id", is_user=True)
    values["shared"] = f"coalesce({', '.join([*named, *ids])})"
    return values


def split_off(db: duckdb.DuckDBPyConnection, skipped: Counter[str], notes: list[str]) -> StagedTable:
    """Move the shares out of the DuckDB table `articles`, into a table of shares."""
    is_placeholder = f"lower(shared) IN {NO_POST} AND shared NOT IN (SELECT id FROM articles WHERE id NOTNULL)"
    db.execute(
        f"""UPDATE articles SET shared = NULL WHERE shared = id OR ({is_placeholder});
        CREATE TABLE reposts AS SELECT n, shared, share_user_id, label, id, coalesce(share_id, id) AS share_id,
            coalesce(share_time, time) AS time, coalesce(share_text, text) AS text FROM articles WHERE shared NOTNULL;
        DELETE FROM articles WHERE shared NOTNULL"""
    )
    step = """UPDATE reposts SET shared = above.shared
        FROM (SELECT id, min(shared) AS shared FROM reposts GROUP BY id) above WHERE reposts.shared = above.id"""
    for _ in range(_MOST_ROUNDS):
        if not first_row(db, step)[0]:
            break
    (labelled,) = first_row(db, "SELECT count(label) FROM reposts")
    if labelled:
        skipped[LABEL_OF_SHARE] += labelled
        notes.append(f"{labelled:,} labels are on rows that share another post, and are not read. Label that post")

    # A repost's text is the article's, whole or cut short, and so no comment.
    shares = StagedTable(db, new_table(), "reposts", ["article_id", "user_id", "id", "time", "text"], derived=True)
    db.execute(
        f"""CREATE TABLE {shares.table} AS SELECT shared AS c0, share_user_id AS c1, share_id AS c2, time AS c3,
            if(starts_with(text, 'RT @') OR text = original, NULL, text) AS c4
        FROM reposts LEFT JOIN (SELECT id, min(text) AS original FROM articles GROUP BY id) post ON shared = post.id
        ORDER BY n;
        DROP TABLE reposts"""
    )
    return shares
