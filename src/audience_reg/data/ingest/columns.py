"""Find our columns in a table, and read each value as what it is: an id, a label, a time or text."""

import logging
import re
from collections.abc import Collection, Mapping
from datetime import UTC, datetime
from itertools import chain
from typing import NamedTuple

import pyarrow as pa
from dateutil import parser

from audience_reg.data.ingest.json_files import TASK_DATA
from audience_reg.data.ingest.label_columns import add_marks, tool_label_column
from audience_reg.data.ingest.samples import DRAW_COLUMNS, SAMPLE_ID, was_sampled
from audience_reg.data.ingest.tables import NAMELESS, TOO_LONG, StagedTable, first_row
from audience_reg.data.schema import (
    AUTHOR,
    AUTHOR_COLUMNS,
    ID_COLUMNS,
    ID_ENDINGS,
    LABEL_COLUMNS,
    MAX_CELL,
    READ,
    SCIENTIFIC,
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
# How databases, R and Reddit write an empty cell. "NA", "nan", "null" and "None" can be someone's name.
_NOTHING = r"'NULL', '\N', '<NA>'"
_NOBODY = f"{_NOTHING}, '(null)', 'N/A', '#N/A', '#REF!', '#VALUE!', '#NAME?', '[deleted]', '[removed]'"
_NAMES_A_POST = re.compile(r"(?i)(repost|retweet|reblog|reshare|forward|reply|parent).*(id|id_str|uri)$|subject\.cid$")
_NAMES_NO_POST = re.compile(r"(?i)user|author|account|conversation|valid")
_LOST_DIGITS = "has lost digits, as ids do when a spreadsheet saves them as numbers. Export the column as text."

_NUMBER = r"-?\d+(\.\d*)?([eE]\+?\d+)?"
_ISO = r"\d{4}-\d\d-\d\d([T ]\d\d:\d\d(:\d\d(\.\d+)?)?)?"
_DAY_AND_MONTH = re.compile(r"(?<![\d:./-])(\d\d?)([./-]) ?(\d\d?)\2 ?(\d{4}|\d\d)(?![\d./-])")
_MISSING = "('', 'na', 'n/a', '#n/a', 'nan', 'nat', 'null', 'none', '-', '\\n', '<na>')"
_FIX = "Write times as 2024-02-01 or 2024-02-01T13:30:00Z."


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
        theirs = [self.theirs(table, column) for column in READ[table]]
        if table == "articles" and self.is_mapped("shares", "article_id"):
            theirs += [self.theirs("shares", column) for column in READ["shares"]]
        several = [name.strip() for names in theirs if "," in names for name in names.split(",")]
        return [*READ[table], *theirs, *several, *_OWN_ID.get(table, ())]

    def _find(self, raw: StagedTable, name: str, mapped: bool = False) -> int | None:
        """The column of this name. Case and punctuation count only where two columns differ in nothing else."""
        inside = f"{TASK_DATA}.{name}"
        if inside in raw.header:  # the id in a task's data is the article's, and the one beside it the tool's
            return raw.header.index(inside)
        found = [i for i, title in enumerate(raw.header) if plain(title) == plain(name)]
        if not found and mapped and plain(name) in ("", "index") and NAMELESS in raw.header:
            return raw.header.index(NAMELESS)
        if len(found) > 1:
            found = [i for i in found if raw.header[i].casefold() == name.casefold()] or found
        if len(found) > 1 and mapped:
            found = [i for i in found if raw.header[i] == name] or found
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
        if NAMELESS in raw.header and not has_other_id(raw):
            position = raw.header.index(NAMELESS)
            query = f"SELECT count(DISTINCT c{position}) = count(*) FROM {raw.table} WHERE {raw.filled}"
            if first_row(raw.db, query)[0]:
                return position
        return None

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
        for i, name in enumerate(raw.header if table == "articles" else []):
            if i not in found.values() and re.fullmatch(r"split[_ -][a-z0-9_]+", name.lower()):
                found[f"split_{name[6:].lower()}"] = i
        ignored = [
            name for i, name in enumerate(raw.header) if name not in ("", *DRAW_COLUMNS) and i not in found.values()
        ]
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
    taken = {found[column] for column in mapped if column in found}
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

    def names_a_post(name: str) -> bool:
        return bool(_NAMES_A_POST.search(name)) and not _NAMES_NO_POST.search(name)

    names = [name for i, name in enumerate(raw.header) if names_a_post(name) and raw.first(f"c{i}::VARCHAR <> ''")]
    names += filter(names_a_post, raw.fields)
    if not names:
        return None
    name = min(names, key=lambda name: (bool(re.search("(?i)reply|parent", name)), len(name)))
    return f'If "{name}" names the post that a row shares, add --columns shares.article_id={name} shares.user_id=NAME'


def has_other_id(raw: StagedTable) -> bool:
    names = (name for name in raw.header if re.search(r"(?i:^id|[\W_]id)(_str)?$|[a-z]I[dD]$", name))
    return any(not re.match(r"(?i)user|author|account", name) for name in names)


def _listed(names: list[str]) -> str:
    return ", ".join(f'"{name[:80]}"' for name in names[:20])


def _trimmed(text: str) -> str:
    return f"nullif(trim({text}, ' \t\r\n\u00a0'), '')"


def expression(raw: StagedTable, position: int, column: str, is_user: bool = False) -> str:
    """SQL for the clean values of one column; NULL where a cell is empty. Refuses values that cannot be trusted."""
    cell = f"c{position}"
    kind = raw.kind(position)
    title = raw.header[position]
    if column in AUTHOR_COLUMNS:  # nothing is learned from it, so nothing in it is refused
        if raw.is_nested(position) or plain(title) in raw.nested:
            ids = f"try_cast({raw.as_text(position)} AS JSON) ->> ['did', 'id_str', 'uri', 'id']"
            return f"if({raw.as_text(position)} LIKE '{{%', list_any_value({ids}), {raw.as_text(position)})"
        return _trimmed(f"{cell}::VARCHAR")
    if title in raw.unreadable:
        raise InputError(f'{raw.name}: "{title}" has a type that we cannot read. Save it as text.')
    if column not in ("label", "labels"):
        _refuse_nested(raw, position, column)
    elif raw.is_nested(position):
        return raw.as_text(position)
    text = f"{cell}::VARCHAR"
    if kind == "BLOB" and column in ID_COLUMNS:
        text = f"if(regexp_full_match(try(decode({cell})), '\\PC*'), try(decode({cell})), lower(hex({cell})))"
    elif kind == "BLOB":
        text = f"try(decode({cell}))"
        if bad := raw.first(f"{cell} NOTNULL AND {text} IS NULL"):
            raise raw.error(bad[0], f'"{title}" holds bytes that are not UTF-8. Save it as text.')
    if kind in ("FLOAT", "DOUBLE"):
        text = f"nullif(nullif({text}, 'nan'), '-nan')"
    if kind in ("VARCHAR", "BLOB") and (bad := raw.first(f"strlen({text}) > {MAX_CELL}")):
        raise raw.error(bad[0], TOO_LONG)
    if column in ("text", "title", "description"):
        text = f"CASE WHEN regexp_matches({text}, '[^\\s\\p{{Z}}]') THEN {text} END"
        return text if raw.stored else f"if({cell}::VARCHAR IN ({_NOTHING}), NULL, {text})"
    if column == "time" and kind.startswith(("TIMESTAMP", "DATE")):
        return f"{cell}::TIMESTAMP"
    if "INT" not in kind:
        # Trimming is the costly step on ten million rows, and few tables need it.
        padded = raw.first(f"regexp_matches({text}, '^[\\s\u00a0]|[\\s\u00a0]$')")
        text = _trimmed(text) if padded else f"nullif({text}, '')"
    if column == "time":
        return time_expression(raw, text)
    if column in LABEL_COLUMNS:
        return text
    if was_sampled(raw) and position == raw.position(SAMPLE_ID):
        return f"regexp_replace({text}, '^id:', '')"
    nothing = _NOBODY if is_user else _NOTHING
    if "INT" not in kind and not raw.stored and raw.first(f"{text} IN ({nothing})"):
        text = f"if({text} IN ({nothing}), NULL, {text})"
    if column in ID_COLUMNS and "INT" not in kind:
        return _id(raw, text, column, 2**24 if kind == "FLOAT" else 2**53, is_user)
    return f"lower({text})" if column.startswith("split") else text


def _refuse_nested(raw: StagedTable, position: int, column: str) -> None:
    title = raw.header[position]
    found = None
    if raw.is_nested(position) or plain(title) in raw.nested:
        start = f"left({raw.as_text(position)}, 1)"
        found = raw.first(f"{start} IN ('[', '{{')", start)
    if found:
        fix = f'Map one of its fields, as in --columns {column}="{title}.NAME".'
        if found[1] == "[":
            fix = "Join its pieces into one text." if column in ("text", "title") else "Give one value a cell."
        raise raw.error(found[0], f'"{title}" holds lists or records. {fix}')


def _id(raw: StagedTable, text: str, column: str, exact_below: int, is_user: bool) -> str:
    if not raw.first(f"contains({text}, '.') OR contains({text}, '+')"):
        return text
    scientific = f"regexp_full_match({text}, '{SCIENTIFIC}')"
    float_like = f"regexp_full_match({text}, '-?\\d+\\.0+')"
    if bad := raw.first(f"{scientific} OR ({float_like} AND abs(try_cast({text} AS DOUBLE)) >= {exact_below})", text):
        raise raw.error(bad[0], f'{column} "{bad[1]}" {_LOST_DIGITS}')
    # One empty cell makes pandas write numbers as 12.0, 13.0. But beside "12.1", "12.0" is an article's name.
    others = f"NOT {float_like}" if raw.stored else f"regexp_full_match({text}, '-?\\d+\\.\\d*[1-9]\\d*')"
    if not raw.first(float_like) or ((raw.stored or not is_user) and raw.first(others)):
        return text
    return f"if({float_like}, split_part({text}, '.', 1), {text})"


def time_expression(raw: StagedTable, text: str) -> str:
    """SQL for the UTC TIMESTAMP that the SQL `text` spells. Times without a zone count as UTC."""
    known = f"""CASE
        WHEN regexp_full_match({text}, '{_ISO}(Z|\\+00(:?00)?)?') THEN try_cast({text} AS TIMESTAMP)
        WHEN regexp_full_match({text}, '{_ISO}[+-]\\d\\d(:?\\d\\d)?') THEN try_cast({text} AS TIMESTAMPTZ)::TIMESTAMP
        WHEN regexp_full_match({text}, '{_NUMBER}') THEN try({_from_number(raw, text)})
        ELSE try_strptime({text}, '%a %b %d %H:%M:%S +0000 %Y') END"""
    query = f"SELECT {text}, min(rowid) FROM {raw.table} WHERE ({known}) IS NULL AND lower({text}) NOT IN {_MISSING}"
    others = dict(raw.db.execute(f"{query} GROUP BY 1 ORDER BY 2").fetchall())
    if not others:
        return known
    day_first = _day_first(raw, others)
    times = pa.array([_parse(raw, row, value, day_first) for value, row in others.items()], pa.timestamp("us"))
    raw.db.register(f"{raw.table}_times", pa.table({"spelled": list(others), "parsed": times}))
    return f"coalesce({known}, (SELECT parsed FROM {raw.table}_times WHERE spelled = {text}))"


def _from_number(raw: StagedTable, text: str) -> str:
    """The whole column decides what its numbers are, so that their order is kept."""
    number = f"try_cast({text} AS DOUBLE)"
    query = f"""SELECT min({number}), max({number}), bool_and({number} % 1 = 0) FROM {raw.table}
        WHERE isfinite({number})"""
    low, high, whole = raw.db.execute(query).fetchall()[0]
    if low is None:
        return "NULL::TIMESTAMP"
    for digits, spelling in ((4, "%Y"), (8, "%Y%m%d"), (14, "%Y%m%d%H%M%S")):
        if whole and 19 * 10 ** (digits - 2) <= low <= high < 21 * 10 ** (digits - 2):
            return f"strptime({number}::BIGINT::VARCHAR, '{spelling}')"
    if 30_000 <= low <= high < 60_000:  # a spreadsheet's count of days, 1982 to 2064
        return f"make_timestamp(round(({number} - 25569) * 86400)::BIGINT * 1000000)"
    # Each number since 1973 tells its unit by its size. Smaller ones, such as delays, go by the largest.
    size = f"if(abs({number}) < 1e8, {high}, {number})"
    microseconds = (
        f"CASE WHEN {size} < 1e11 THEN 1e6 WHEN {size} < 1e14 THEN 1e3 WHEN {size} < 1e17 THEN 1 ELSE 1e-3 END"
    )
    return f"make_timestamp(round({number} * {microseconds})::BIGINT)"


def _refuse_year_first(raw: StagedTable, values: dict[str, int]) -> None:
    """Refuse dates such as 24/02/13 if all of them can be read with the year first, too."""
    dates = [match for value in values if (match := _DAY_AND_MONTH.search(value))]

    def year_first(date: re.Match[str]) -> bool:
        try:
            datetime(2000 + int(date[1]), int(date[3]), int(date[4]))
        except ValueError:
            return False
        return date[2] != "." and len(date[1]) == len(date[4]) == 2

    if all(map(year_first, dates)):
        for date in (date for date in dates if date[1] != date[4]):
            raise raw.error(values[date.string], f'time "{date.string}" could have the year first or last. {_FIX}')


def _day_first(raw: StagedTable, values: dict[str, int]) -> bool:
    _refuse_year_first(raw, values)
    dates = [(int(m[1]), int(m[3]), m[2], value) for value in values if (m := _DAY_AND_MONTH.search(value))]
    day_first = next((value for first, _, _, value in dates if first > 12), None)
    month_first = next((value for _, second, _, value in dates if second > 12), None)
    if day_first and month_first:
        problem = f'time "{month_first}" has the month first, but "{day_first}" has the day first.'
        raise raw.error(values[month_first], f"{problem} {_FIX}")
    # Dates with dots have the day first wherever they are written.
    unclear = next((value for first, second, mark, value in dates if first != second and mark != "."), None)
    if unclear and not (day_first or month_first):
        raise raw.error(values[unclear], f'time "{unclear}" could have the day or the month first. {_FIX}')
    return not month_first


def _parse(raw: StagedTable, row: int, value: str, day_first: bool) -> datetime:
    def zone(name: str | None, offset: int | None) -> int:
        if name and offset is None:
            raise raw.error(row, f'time "{value}" names its zone, and such names are ambiguous. {_FIX}')
        return offset or 0

    day_first = day_first and bool(_DAY_AND_MONTH.search(value))
    spelled = re.sub(r"(?:GMT|UTC)(?=[+-]\d)", "", value)  # dateutil reads "GMT+2" as two hours behind
    try:
        # Two defaults show whether the year came from the text.
        time, again = (
            parser.parse(spelled, default=datetime(year, 1, 1), dayfirst=day_first, tzinfos=zone)
            for year in (2000, 2004)
        )
        if time == again:
            return time.astimezone(UTC).replace(tzinfo=None)
    except (parser.ParserError, OverflowError):
        pass
    raise raw.error(row, f'time "{value[:80]}" is not a date. {_FIX}')
