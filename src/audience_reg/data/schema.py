"""The tables of a corpus, and the limits on what is read."""

import re
from collections.abc import Iterable

import pyarrow as pa

FORMAT_VERSION = 2  # version 2 adds `articles.labels` and `articles.target`; a corpus without them is saved as 1
SCIENTIFIC = r"-?\d([.,]\d+[eE]\+?|[eE]\+)\d+"  # how a spreadsheet saves a long id
MANIFEST = "corpus.json"
MAX_CELL = 16 * 2**20

COLUMNS = {
    "articles": ["id", "text", "title", "label", "source", "group", "time", "split"],
    "shares": ["article_id", "user_id", "id", "time", "text"],
    "users": ["id", "description"],
    "posts": ["user_id", "text", "id", "time"],
    "follows": ["follower", "followee"],
}
LABEL_COLUMNS = ["label", "labels", "target"]  # one for each task
# What people's files may hold. A `labels` table is merged into the articles.
READ = COLUMNS | {"articles": [*COLUMNS["articles"], "labels", "target", "author"], "labels": ["id", *LABEL_COLUMNS]}
# Kept for `erase` alone, where the articles name their authors. Every release that erases knows these names, and the
# others pass over them, so they need no new version. The second is for a table that has both a name and an id.
AUTHOR_COLUMNS = ["author", "author_id"]
# The plain names of the fields that say whose an article or a record is.
AUTHOR = re.compile(r"(author|user|account|poster|owner)(id|idstr|name|did|handle|screenname)?|screenname|did")
ID_ENDINGS = ("id", "idstr")
REQUIRED = {table: names[:2] for table, names in READ.items()} | {
    "articles": ["text"],
    "users": ["id"],
    "labels": ["id"],
}
ID_COLUMNS = {"id", "article_id", "user_id", "follower", "followee"}
USER_COLUMNS = {"shares": ["user_id"], "users": ["id"], "posts": ["user_id"], "follows": ["follower", "followee"]}
# What the column `split` may call each part.
PARTS = {
    "train": ["train", "training"],
    "validation": ["validation", "valid", "val", "dev", "development"],
    "test": ["test", "testing"],
}

# An id that a public set lists under two labels is kept twice, the second time as "ID~2".
SECOND_LABEL = re.compile(r"~\d+$")
UNKNOWN_ARTICLE = "share that names no known article"

_TYPES = {
    "time": pa.timestamp("us", "UTC"),
    "labels": pa.list_(pa.string()),
    "target": pa.float64(),
    "sample_chance": pa.float64(),
    **dict.fromkeys(["sample_round", "sample_row", "sample_pool", "sample_first", "sample_last"], pa.int64()),
}


def arrow_schema(names: list[str]) -> pa.Schema:
    return pa.schema([(name, _TYPES.get(name, pa.string())) for name in names])


def plain(name: str) -> str:
    """A column name without case or punctuation, so that "User ID", "userId" and "user_id" agree."""
    return re.sub(r"[\W_]", "", name).casefold()


def plain_names(names: Iterable[object]) -> set[str]:
    return {plain(str(name)) for name in names}
