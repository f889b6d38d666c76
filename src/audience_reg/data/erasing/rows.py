"""What becomes of one row of a table."""

import re
from typing import Any

from audience_reg.data.erasing.traces import Traces, as_id
from audience_reg.data.schema import LABEL_COLUMNS, USER_COLUMNS, plain

Row = dict[str, Any]


def _get(row: Row, title: str) -> Any:
    if title in row:
        return row[title]
    value: Any = row
    for key in title.split("."):
        value = value.get(key) if isinstance(value, dict) else None
    return value if value is not None else next((v for k, v in row.items() if plain(k) == plain(title)), None)


class RowEditor:
    """Drops the users' rows and those about their articles, and takes their names out of the other rows.

    `titles` has the file's name for each of our columns. `table` is None for a table that is not one of ours.
    """

    def __init__(self, traces: Traces, table: str | None, titles: dict[str, str], joined: bool = False) -> None:
        self.traces = traces
        self.table = table
        self.titles = titles
        self.joined = joined
        self.users = [titles[column] for column in USER_COLUMNS.get(table or "", ()) if column in titles]
        self.article = titles.get("id" if table in ("articles", "labels") else "article_id")
        # A user called "spam" is not the label, and user 1234567 is not the article of that number.
        kept = [title for column, title in titles.items() if column in LABEL_COLUMNS or column.startswith("split")]
        self.kept = {plain(title) for title in (*kept, *self.users, self.article or "", titles.get("time", ""))} - {""}
        self.removed = 0
        self.changed = False

    def exact(self) -> set[str]:
        """Cells that make a row worth a look, although they name none of the users."""
        return self.traces.articles | (self.traces.posts.keys() if self.table == "articles" else set())

    def is_user(self, value: Any) -> bool:
        id_ = as_id(value)
        while self.joined and id_ not in self.traces.ids and ":" in id_:  # a join may have put "NAME:" in front
            id_ = id_.partition(":")[2]
            if re.fullmatch(r"\d{1,6}", id_):  # the same number in another corpus may be someone else
                return False
        return id_ in self.traces.ids

    def _value(self, row: Row, column: str) -> str:
        return as_id(_get(row, self.titles[column])) if column in self.titles else ""

    def _is_their_article(self, row: Row) -> bool:
        traces = self.traces
        id_ = as_id(_get(row, self.article)) if self.article else ""
        if id_ in traces.articles or (id_ not in traces.ids and traces.mentioned(id_)):  # as in at://DID/...
            return True
        if self.table != "articles":
            return False
        text = self._value(row, "text")
        posted = traces.posts.get(id_) or traces.posts.get(id_.partition(":")[2], "")
        return traces.wrote(row) or bool(text and posted.endswith(text))

    def __call__(self, row: Row) -> Row | None:
        traces = self.traces
        theirs = any(self.is_user(_get(row, title)) for title in self.users)
        theirs = theirs or (self.table is None and traces.wrote(row))
        if theirs:
            traces.learn({column: self._value(row, column) for column in ("text", "description")})
            if self.table != "users" and self._value(row, "id") and self._value(row, "text"):
                traces.posts[self._value(row, "id")] = self._value(row, "text")
        elif (theirs := self._is_their_article(row)) and self.table == "articles":
            traces.learn({column: self._value(row, column) for column in ("text", "title")})
            traces.articles |= {self._value(row, "id")} - {""}
        if theirs:
            self.removed += 1
            self.changed = True
            return None
        new = {key: value if plain(key) in self.kept else self._clean(key, value) for key, value in row.items()}
        ids = row.get("audience_ids")
        texts = row.get("audience_texts")
        if isinstance(ids, list) and isinstance(texts, list) and len(ids) == len(texts):
            new["audience_texts"] = traces.clean([t for u, t in zip(ids, texts, strict=True) if not self.is_user(u)])
        new = {key: row[key] if repr(value) == repr(row[key]) else value for key, value in new.items()}  # NaN is NaN
        if all(value is row[key] for key, value in new.items()):
            return row
        self.changed = True
        return new

    def _clean(self, key: str, value: Any) -> Any:
        if key == self.titles.get("id") and as_id(value) in self.traces.ids:
            return value
        return self.traces.clean(value, key)
