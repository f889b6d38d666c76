"""The five tables of a corpus, and the limits on what is read."""

import re

import pyarrow as pa

FORMAT_VERSION = 1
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
REQUIRED = {table: names[: 1 if table == "users" else 2] for table, names in COLUMNS.items()}
ID_COLUMNS = {"id", "article_id", "user_id", "follower", "followee"}

# An id that stands under two labels is kept twice, the second time as "ID~2".
SECOND_LABEL = re.compile(r"~\d+$")
UNKNOWN_ARTICLE = "share that names no known article"


def arrow_schema(names: list[str]) -> pa.Schema:
    return pa.schema([(name, pa.timestamp("us", "UTC") if name == "time" else pa.string()) for name in names])


def plain(name: str) -> str:
    """A column name without case or punctuation, so that "User ID", "userId" and "user_id" agree."""
    return re.sub(r"[\W_]", "", name).casefold()
