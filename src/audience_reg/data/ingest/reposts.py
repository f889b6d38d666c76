"""Posts and their reposts in one table: a row that names another post is a share of it, and no article."""

import re
from collections import Counter

import duckdb

from audience_reg.data.ingest.columns import expression
from audience_reg.data.ingest.tables import StagedTable, first_row, new_table

REPOST_COLUMNS = {"shared": "VARCHAR", "sharer": "VARCHAR"}
LABEL_OF_SHARE = "label on a row that is a share"
_NO_POST = "('0', '-1', 'na', 'n/a', 'nan', 'null', 'none', 'false', '-')"  # how tools write that a post names no other
_NAMES_A_POST = re.compile(r"(?i)(repost|retweet|reblog|reshare|forward|reply|parent).*(id|id_str|uri)$|subject\.cid$")
_NAMES_A_USER = re.compile(r"(?i)user|author|account|conversation|is_?valid")
_MOST_ROUNDS = 20  # each halves the way to a thread's first post; the limit ends a circle


def repost_values(raw: StagedTable, shared: list[int], sharer: int) -> dict[str, str]:
    """SQL for the `REPOST_COLUMNS`. Of the columns `shared`, the first that names a post counts."""
    ids = [expression(raw, position, "article_id") for position in shared]
    named = [f"if(lower({id_}) IN {_NO_POST}, NULL, {id_})" for id_ in ids]
    return {
        "shared": f"coalesce({', '.join([*named, *ids])})",
        "sharer": expression(raw, sharer, "user_id", is_user=True),
    }


def split_off(db: duckdb.DuckDBPyConnection, skipped: Counter[str], notes: list[str]) -> StagedTable:
    """Move the shares out of the DuckDB table `articles`, into a table of shares."""
    is_placeholder = f"lower(shared) IN {_NO_POST} AND shared NOT IN (SELECT id FROM articles WHERE id NOTNULL)"
    db.execute(
        f"""UPDATE articles SET shared = NULL WHERE shared = id OR ({is_placeholder});
        CREATE TABLE reposts AS FROM articles WHERE shared NOTNULL;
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
        f"""CREATE TABLE {shares.table} AS SELECT shared AS c0, sharer AS c1, reposts.id AS c2, time AS c3,
            if(starts_with(text, 'RT @') OR text = original, NULL, text) AS c4
        FROM reposts LEFT JOIN (SELECT id, min(text) AS original FROM articles GROUP BY id) post ON shared = post.id
        ORDER BY n;
        DROP TABLE reposts"""
    )
    return shares


def likely_column(raw: StagedTable) -> str | None:
    """A column or field whose name says that it holds the id of another post."""
    filled = [
        title for i, title in enumerate(raw.header) if _NAMES_A_POST.search(title) and raw.first(f"c{i}::VARCHAR <> ''")
    ]
    names = [name for name in [*filled, *raw.fields] if _NAMES_A_POST.search(name) and not _NAMES_A_USER.search(name)]
    return min(names, key=lambda name: (bool(re.search("(?i)reply|parent", name)), name.count(".")), default=None)
