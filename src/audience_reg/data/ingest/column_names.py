"""Find our columns in a table, under our names or those that the user has mapped."""

import logging
import re
from collections.abc import Collection, Mapping
from itertools import chain
from typing import NamedTuple

from audience_reg.data.ingest.json_files import TASK_DATA
from audience_reg.data.ingest.label_columns import add_marks, tool_label_column
from audience_reg.data.ingest.samples import DRAW_COLUMNS, SAMPLE_ID, was_sampled
from audience_reg.data.ingest.tables import NAMELESS, StagedTable, first_row
from audience_reg.data.schema import (
    AUTHOR,
    AUTHOR_COLUMNS,
    ID_ENDINGS,
    LABEL_COLUMNS,
    READ,
    plain,
)
from audience_reg.errors import InputError, MissingColumn

logger = logging.getLogger(__name__)

# A table may call its id what the shares call it.
_OWN_ID = {
    "articles": ["article_id", "_input_hash"],  # Prodigy's hash of the text
    "users": ["user_id"],
    "labels": ["article_id", "uri", "url", "link", "meta.id"],
}
_NAMES_A_POST = re.compile(
    r"(?i)(?!.*(user|author|account|conversation|valid))"
    r".*((repost|retweet|reblog|reshare|forward|reply|parent).*(id|id_str|uri)|subject\.cid)$"
).match


class Reposts(NamedTuple):
    """The positions of the columns by which a table of articles holds shares too."""

    shared: list[int]  # a row that fills one of these is a share of the post that it names
    user_id: int  # the author of each row
    others: dict[str, int]  # the shares' `id`, `time` and `text`, where they are mapped for the shares alone


class ColumnNames:
    """The user's names for our columns: {"text": "body"} for any table, {"shares.time": "sent"} for one."""

    def __init__(self, columns: Mapping[str, str] | None) -> None:
        self.given = {key.strip().lower(): name for key, name in (columns or {}).items()}
        self._unused = dict(self.given)
        for key, name in self.given.items():
            table, _, column = key.rpartition(".")
            known = READ.get(table, []) if table else chain(*READ.values())
            if column not in known or not isinstance(name, str):
                raise InputError(
                    f'columns: "{key}" is not a column of a corpus. Put our name first and yours second, '
                    'as in "text" or "articles.text" for your "body".'
                )

    def theirs(self, table: str, column: str) -> str:
        return self.given.get(self._key(table, column)) or column

    def is_mapped(self, table: str, column: str) -> bool:
        return self._key(table, column) in self.given

    def _key(self, table: str, column: str) -> str:
        return f"{table}.{column}" if f"{table}.{column}" in self.given else column

    def wanted(self, table: str) -> list[str]:
        """The names that a table's columns may have: ours, then the user's for each of those, then others."""
        theirs = [self.theirs(table, column) for column in READ[table]]
        if table == "articles" and self.is_mapped("shares", "article_id"):
            theirs += [self.theirs("shares", column) for column in READ["shares"]]
        several = re.split(r"\s*,\s*", ",".join(theirs))
        return [*READ[table], *theirs, *several, *_OWN_ID.get(table, ())]

    def _find(self, raw: StagedTable, name: str, mapped: bool = False) -> int | None:
        """The column of this name. Case and punctuation count only where two columns differ in nothing else."""
        inside = f"{TASK_DATA}.{name}"
        if inside in raw.header:  # the id in a task's data is the article's, and the one beside it the tool's
            return raw.header.index(inside)
        alike = [i for i, title in enumerate(raw.header) if plain(title) == plain(name)]
        spelling = str if mapped else str.casefold
        found = [i for i in alike if spelling(raw.header[i]) == spelling(name)] or alike
        if len(found) > 1:
            raise InputError(f'{raw.name} has two columns named "{name}". Rename or remove one.')
        return found[0] if found else None

    def _find_several(self, raw: StagedTable, names: str) -> list[int]:
        """The columns in "spam,abuse", or none if the table has none of them."""
        found = {name: self._find(raw, name.strip(), mapped=True) for name in names.split(",") if name.strip()}
        positions = [position for position in found.values() if position is not None]
        for name, position in found.items():
            if position is None and positions:
                raise InputError(
                    f'{raw.name} has no column "{name}"; it has {_listed(raw.header)}. Check its spelling.'
                )
        return positions

    def _find_mapped(self, raw: StagedTable, table: str, column: str) -> int | None:
        if not self.is_mapped(table, column) or raw.derived:
            return None
        name = self.theirs(table, column)
        position = self._find(raw, name, mapped=True)
        if position is None and column in ("label", "labels") and "," in name:
            positions = self._find_several(raw, name)
            return add_marks(raw, positions, name) if positions else None
        return position

    def _id(self, raw: StagedTable, table: str) -> int | None:
        """An id column under another name, or a pandas index."""
        own, *others = _OWN_ID[table]
        for name in (self.theirs("shares", own), own, *others):
            position = self._find(raw, name)
            # A column that only some rows fill names the posts that they share.
            gap = f"coalesce(c{position}::VARCHAR, '') = '' AND {raw.filled}"
            if position is not None and (name in _OWN_ID[table] or not raw.first(gap)):
                return position
        # Beside a column such as "news_id", the index may only count the rows.
        position = raw.position(NAMELESS)
        if position is None or has_other_id(raw):
            return None
        query = f"SELECT count(DISTINCT c{position}) = count(*) FROM {raw.table} WHERE {raw.filled}"
        return position if first_row(raw.db, query)[0] else None

    def _find_id(self, raw: StagedTable, table: str) -> int | None:
        position = self._find(raw, "id")
        if table not in _OWN_ID:
            return position
        if was_sampled(raw):
            return raw.position(SAMPLE_ID)
        is_the_tools = f"{TASK_DATA}.{_OWN_ID[table][0]}" in raw.header and f"{TASK_DATA}.id" not in raw.header
        return self._id(raw, table) if position is None or is_the_tools else position

    def locate(self, raw: StagedTable, table: str, required: list[str]) -> dict[str, int]:
        """The position in `raw` of each of our columns that it has. Of the label columns, only one is read."""
        found: dict[str, int] = {}
        mapped = []
        for column in READ[table]:
            key = self._key(table, column)
            position = None if was_sampled(raw) and column == "id" else self._find_mapped(raw, table, column)
            # With {"id": "article_id"} for the articles, a share's article_id is still not its own id.
            if position is not None and not (key == "id" and position in found.values()):
                self._unused.pop(key, None)
                mapped.append(column)
            elif column != "author":
                position = self._find_id(raw, table) if column == "id" else self._find(raw, column)
            if position is not None:
                found[column] = position
            elif column in required:
                raise self.missing(raw, table, column)
        if "title" in found and found["title"] == found["text"]:
            del found["title"]
        if table in ("articles", "labels"):
            found = _with_one_label_column(raw, found, mapped)
        if table == "labels" and found.keys().isdisjoint(LABEL_COLUMNS):
            raise self.missing(raw, table, "label")
        if table == "articles" and "author" not in found:
            found |= _authors(raw, found.values())
        ignored = []
        for i, name in enumerate(raw.header):
            if i in found.values() or name in ("", *DRAW_COLUMNS):
                continue
            if table == "articles" and re.fullmatch(r"split[_ -][a-z0-9_]+", name.lower()):
                found[f"split_{name[6:].lower()}"] = i
            else:
                ignored.append(name)
        if ignored and not was_sampled(raw):
            logger.info("%s: not reading the columns %s", raw.name, _listed(ignored))
        return found

    def locate_reposts(self, raw: StagedTable) -> Reposts | None:
        """Where a table of articles has the columns that the shares' `article_id` is mapped to, beside its own id."""
        if not self.is_mapped("shares", "article_id") or raw.stored:
            return None
        shared = self._find_several(raw, self.theirs("shares", "article_id"))
        if not shared or self.locate(raw, "articles", ["text", "id"])["id"] in shared:
            return None
        user_id = self._find(raw, self.theirs("shares", "user_id"), mapped=True)
        if user_id is None:
            raise self.missing(raw, "shares", "user_id")
        others = {}
        for column in ("id", "time", "text"):
            position = self._find_mapped(raw, "shares", column) if f"shares.{column}" in self.given else None
            if position is not None:
                others[column] = position
        for column in ("article_id", "user_id", *others):
            self._unused.pop(self._key("shares", column), None)
        return Reposts(shared, user_id, others)

    def has_mapped(self, raw: StagedTable, table: str, column: str) -> bool:
        return self._find_mapped(raw, table, column) is not None

    def missing(self, raw: StagedTable, table: str, column: str) -> InputError:
        has = _listed([title for title in raw.header if title not in raw.fields])
        if raw.fields:
            likely_first = sorted(raw.fields, key=lambda field: (column not in field.lower(), len(field)))
            has += f", and fields such as {_listed(likely_first[:5])}"
        has_no_shares = table == "articles" and not self.is_mapped("shares", "article_id")
        advice = repost_advice(raw) if has_no_shares else None
        cause = f'{raw.name} has no column "{self.theirs(table, column)}"; it has {has}. '
        fix = f'Rename one, or map it: columns={{"{table}.{column}": "NAME"}} (--columns {table}.{column}=NAME).'
        error = MissingColumn(cause + fix + (f" {advice}." if advice else ""))
        error.cause = cause
        return error

    def require_all_used(self) -> None:
        for key, name in self._unused.items():
            also = " If it leads through a list, map that list." if "." in name else ""
            raise InputError(f'columns: no table has a column "{name}" to read as "{key}". Check its spelling.{also}')


def _with_one_label_column(raw: StagedTable, found: dict[str, int], mapped: list[str]) -> dict[str, int]:
    """Keep the label column that is mapped, or else the first that is filled, or else that of a labelling tool."""
    taken = set(map(found.get, mapped))
    offered = [
        column for column in LABEL_COLUMNS if column in found and (column in mapped or found[column] not in taken)
    ]
    offered.sort(key=lambda column: (column not in mapped, not raw.first(f"c{found[column]}::VARCHAR <> ''")))
    others = {column: position for column, position in found.items() if column not in LABEL_COLUMNS}
    # A label that a task was given when it was imported is older than its annotations.
    is_imported = bool(offered) and offered[0] not in mapped and raw.header[found[offered[0]]] in raw.fields
    tools = tool_label_column(raw) if not offered or is_imported else None
    if tools is not None:
        return others | {"label": tools}
    return others | {column: found[column] for column in offered[:1]}


def _authors(raw: StagedTable, taken: Collection[int]) -> dict[str, int]:
    """Of the columns that name an author, "author" itself or else an id, and one more if that is an id."""
    titles = {i: plain(title.removeprefix(f"{TASK_DATA}.")) for i, title in enumerate(raw.header) if i not in taken}
    named = [i for i, title in titles.items() if AUTHOR.fullmatch(title)]
    named.sort(key=lambda i: (titles[i] != "author", not titles[i].endswith(ID_ENDINGS)))
    ids = [i for i in named[1:] if titles[i].endswith(ID_ENDINGS)]
    return dict(zip(AUTHOR_COLUMNS, named[:1] + ids, strict=False))


def repost_advice(raw: StagedTable) -> str | None:
    """How to map the reposts, if a column's name says that it holds the id of another post."""
    names = [name for i, name in enumerate(raw.header) if _NAMES_A_POST(name) and raw.first(f"c{i}::VARCHAR <> ''")]
    names += filter(_NAMES_A_POST, raw.fields)
    if not names:
        return None
    name = min(names, key=lambda name: (bool(re.search("(?i)reply|parent", name)), len(name)))
    return f'If "{name}" names the post that a row shares, add --columns shares.article_id={name} shares.user_id=NAME'


def has_other_id(raw: StagedTable) -> bool:
    names = (name for name in raw.header if re.search(r"(?i:^id|[\W_]id)(_str)?$|[a-z]I[dD]$", name))
    return any(not re.match(r"(?i)user|author|account", name) for name in names)


def _listed(names: list[str]) -> str:
    return ", ".join(f'"{name[:80]}"' for name in names[:20])
