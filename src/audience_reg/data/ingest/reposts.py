"""Posts and their reposts in one table: a row that names another post is a share of it, and no article."""

from collections import Counter

import duckdb

from audience_reg.data.ingest.columns import Reposts, expression
from audience_reg.data.ingest.tables import StagedTable, first_row, new_table

REPOST_COLUMNS = {
    "shared": "VARCHAR",
    "share_user_id": "VARCHAR",
    # Filled only where the shares' columns are mapped to others than the articles'.
    "share_id": "VARCHAR",
    "share_time": "TIMESTAMP",
    "share_text": "VARCHAR",
}
LABEL_OF_SHARE = "label on a row that is a share"
# How tools write that a post names no other. A tuple prints as SQL's list.
NO_POST = ("0", "-1", "na", "n/a", "nan", "null", "none", "false", "-")
_MOST_ROUNDS = 20  # each halves the way to a thread's first post; the limit ends a circle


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
