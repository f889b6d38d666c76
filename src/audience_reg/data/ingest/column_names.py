"""Find our columns in a table, under our names or those that the user has mapped."""

import logging
import re
from collections.abc import Collection, Mapping
from itertools import chain
from typing import NamedTuple

from audience_reg.data.ingest.json_files import TASK_DATA
from audience_reg.data.ingest.labels import tool_label_column
from audience_reg.data.ingest.samples import DRAW_COLUMNS, SAMPLE_ID, was_sampled
from audience_reg.data.ingest.tables import NAMELESS, StagedTable
from audience_reg.data.schema import (
    AUTHOR,
    AUTHOR_COLUMNS,
    ID_ENDINGS,
    LABEL_COLUMNS,
    READ,
    REQUIRED,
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
        self._used: set[str] = set()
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
        for name in found:
            if found[name] is None and positions:
                raise InputError(
                    f'{raw.name} has no column "{name}"; it has {_listed(raw.header)}. Check its spelling.'
                )
        return positions

    def _find_mapped(self, raw: StagedTable, table: str, column: str) -> int | None:
        """The column that the user has named for ours. Several, one for each label, become a column of records."""
        if not self.is_mapped(table, column) or raw.derived:
            return None
        name = self.theirs(table, column)
        position = self._find(raw, name, mapped=True)
        if position is None and column in ("label", "labels") and (marks := self._find_several(raw, name)):
            pairs = ", ".join(f"?, c{i}::VARCHAR" for i in marks)
            titles = (raw.header[i] for i in marks)
            return raw.add_column(name, f"if({raw.filled}, json_object({pairs}), NULL)", *titles)
        return position

    def _find_own_id(self, raw: StagedTable, table: str) -> int | None:
        """The column `id`, one under another name, or a pandas index."""
        own = _OWN_ID[table]
        is_the_tools = f"{TASK_DATA}.{own[0]}" in raw.header and f"{TASK_DATA}.id" not in raw.header
        names = ["id", self.theirs("shares", own[0]), *own]
        for name in names[is_the_tools:]:
            position = self._find(raw, name)
            # A column that only some rows fill names the posts that they share.
            gap = f"coalesce(c{position}::VARCHAR, '') = '' AND {raw.filled}"
            if position is not None and (name in ("id", *own) or not raw.first(gap)):
                return position
        # Beside a column such as "news_id", the index may only count the rows.
        if not raw.has(NAMELESS) or has_other_id(raw):
            return None
        [(is_distinct,)] = raw.select(f"count(DISTINCT {raw.text(NAMELESS)}) = count(*)", raw.filled)
        return raw.position(NAMELESS) if is_distinct else None

    def locate(self, raw: StagedTable, table: str) -> dict[str, int]:
        """The position in `raw` of each of our columns that it has. Of the label columns, only one is read."""
        found: dict[str, int] = {}
        mapped = []
        for column in READ[table]:
            key = self._key(table, column)
            position = self._find_mapped(raw, table, column)
            if column == "id" and was_sampled(raw):
                position = raw.position(SAMPLE_ID)
            # With {"id": "article_id"} for the articles, a share's article_id is still not its own id.
            elif position is not None and not (key == "id" and position in found.values()):
                self._used.add(key)
                mapped.append(column)
            elif column == "id" and table in _OWN_ID:
                position = self._find_own_id(raw, table)
            elif column != "author":
                position = self._find(raw, column)
            if position is not None:
                found[column] = position
            elif column in REQUIRED[table]:
                raise self.missing(raw, table, column)
        if "title" in found and found["title"] == found["text"]:
            del found["title"]
        if table in ("articles", "labels"):
            label = _take_label_column(raw, found, mapped)
            if table == "labels" and not label:
                raise self.missing(raw, table, "label")
            found |= label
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
        if not shared or (own_id := self.locate(raw, "articles").get("id")) in shared:
            return None
        if own_id is None:
            raise self.missing(raw, "articles", "id")
        user_id = self._find(raw, self.theirs("shares", "user_id"), mapped=True)
        if user_id is None:
            raise self.missing(raw, "shares", "user_id")
        others = {
            column: position
            for column in ("id", "time", "text")
            if f"shares.{column}" in self.given and (position := self._find_mapped(raw, "shares", column)) is not None
        }
        self._used |= {self._key("shares", column) for column in ("article_id", "user_id", *others)}
        return Reposts(shared, user_id, others)

    def has_mapped(self, raw: StagedTable, table: str, column: str) -> bool:
        return self._find_mapped(raw, table, column) is not None

    def missing(self, raw: StagedTable, table: str, column: str) -> InputError:
        has = _listed([title for title in raw.header if title not in raw.fields])
        if raw.fields:
            likely_first = sorted(raw.fields, key=lambda field: (column not in field.lower(), len(field)))
            has += f", and fields such as {_listed(likely_first[:5])}"
        cause = f'{raw.name} has no column "{self.theirs(table, column)}"; it has {has}. '
        fix = f'Rename one, or map it: columns={{"{table}.{column}": "NAME"}} (--columns {table}.{column}=NAME).'
        if table == "articles" and not self.is_mapped("shares", "article_id") and (advice := repost_advice(raw)):
            fix += f" {advice}."
        error = MissingColumn(cause + fix)
        error.cause = cause
        return error

    def require_all_used(self) -> None:
        for key, name in self.given.items():
            if key not in self._used:
                also = " If it leads through a list, map that list." if "." in name else ""
                raise InputError(
                    f'columns: no table has a column "{name}" to read as "{key}". Check its spelling.{also}'
                )


def _take_label_column(raw: StagedTable, found: dict[str, int], mapped: list[str]) -> dict[str, int]:
    """Take the label columns out of `found`. Give the mapped one, or else the first that is filled, or a tool's."""
    taken = set(map(found.get, mapped))
    offered = {column: found.pop(column) for column in LABEL_COLUMNS if column in found}
    chosen = [(column, position) for column, position in offered.items() if column in mapped]
    free = [(column, position) for column, position in offered.items() if position not in taken]
    best = sorted(chosen or free, key=lambda one: not raw.first(f"c{one[1]}::VARCHAR <> ''"))[:1]
    # A label that a task was given when it was imported is older than its annotations.
    is_open = not chosen and all(raw.header[position] in raw.fields for _, position in best)
    return {"label": tools} if is_open and (tools := tool_label_column(raw)) is not None else dict(best)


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
