"""Read each value of a column as what it is: an id, a label, a time or text."""

import re
from collections.abc import Iterable
from contextlib import suppress
from datetime import UTC, datetime

from dateutil import parser

from audience_reg.data.ingest.samples import SAMPLE_ID, was_sampled
from audience_reg.data.ingest.tables import TOO_LONG, StagedTable, new_table, register
from audience_reg.data.schema import (
    AUTHOR_COLUMNS,
    ID_COLUMNS,
    LABEL_COLUMNS,
    MAX_CELL,
    SCIENTIFIC,
    plain,
)
from audience_reg.errors import InputError

# How databases, R and Reddit write an empty cell. "NA", "nan", "null" and "None" can be someone's name.
_NOTHING = r"'NULL', '\N', '<NA>'"
_NOBODY = f"{_NOTHING}, '(null)', 'N/A', '#N/A', '#REF!', '#VALUE!', '#NAME?', '[deleted]', '[removed]'"
_LOST_DIGITS = "has lost digits, as ids do when a spreadsheet saves them as numbers. Export the column as text."

_NUMBER = r"-?\d+(\.\d*)?([eE]\+?\d+)?"
_ISO = r"\d{4}-\d\d-\d\d([T ]\d\d:\d\d(:\d\d(\.\d+)?)?)?"
_DAY_AND_MONTH = re.compile(r"(?<![\d:./-])(\d\d?)([./-]) ?(\d\d?)\2 ?(\d{4}|\d\d)(?![\d./-])")
_YEAR_FIRST = re.compile(r"\d\d[/-] ?(0?[1-9]|1[0-2])[/-] ?(0[1-9]|[12]\d|3[01])")  # as 24/02/13 may be read
_NO_TIME = "('', 'na', 'n/a', '#n/a', 'nan', 'nat', 'null', 'none', '-', '\\n', '<na>')"


class _UnclearTime(Exception):
    """A time as it is spelled, and what is wrong with it."""


def _trimmed(text: str) -> str:
    return f"nullif(trim({text}, ' \t\r\n\u00a0'), '')"


def expression(raw: StagedTable, position: int, column: str, is_user: bool = False) -> str:
    """SQL for the clean values of one column; NULL where a cell is empty. Refuses values that cannot be trusted."""
    cell = f"c{position}"
    kind = raw.kind(position)
    title = raw.header[position]
    text = raw.as_text(position)
    is_nested = plain(title) in raw.nested
    if column in AUTHOR_COLUMNS:  # nothing is learned from it, so nothing in it is refused
        ids = f"try_cast({text} AS JSON) ->> ['did', 'id_str', 'uri', 'id']"
        return f"if({text} LIKE '{{%', list_any_value({ids}), {text})" if is_nested else _trimmed(text)
    if title in raw.unreadable:
        raise InputError(f'{raw.name}: "{title}" has a type that we cannot read. Save it as text.')
    if is_nested and column not in ("label", "labels"):
        _refuse_nested(raw, text, title, column)
    if kind == "BLOB":
        text = f"try(decode({cell}))"
        if column in ID_COLUMNS:
            text = f"if(regexp_full_match({text}, '\\PC*'), {text}, lower(hex({cell})))"
        raw.refuse(f"{cell} NOTNULL AND {text} IS NULL", f'"{title}" holds bytes that are not UTF-8. Save it as text.')
    if kind in ("FLOAT", "DOUBLE"):
        text = f"nullif(nullif({text}, 'nan'), '-nan')"
    if kind in ("VARCHAR", "BLOB"):
        raw.refuse(f"strlen({text}) > {MAX_CELL}", TOO_LONG)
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
        return _time(raw, text)
    if "INT" in kind or column in LABEL_COLUMNS:
        return text
    if was_sampled(raw) and position == raw.position(SAMPLE_ID):
        return f"regexp_replace({text}, '^id:', '')"
    is_nothing = f"{text} IN ({_NOBODY if is_user else _NOTHING})"
    if not raw.stored and raw.first(is_nothing):
        text = f"if({is_nothing}, NULL, {text})"
    if column in ID_COLUMNS:
        return _id(raw, text, column, 2**24 if kind == "FLOAT" else 2**53, is_user)
    return f"lower({text})" if column.startswith("split") else text


def _refuse_nested(raw: StagedTable, text: str, title: str, column: str) -> None:
    if found := raw.first(f"left({text}, 1) IN ('[', '{{')", f"left({text}, 1)"):
        fix = f'Map one of its fields, as in --columns {column}="{title}.NAME".'
        if found[1] == "[":
            fix = "Join its pieces into one text." if column in ("text", "title") else "Give one value a cell."
        raise raw.error(found[0], f'"{title}" holds lists or records. {fix}')


def _id(raw: StagedTable, text: str, column: str, exact_below: int, is_user: bool) -> str:
    if not raw.first(f"contains({text}, '.') OR contains({text}, '+')"):
        return text
    float_like = f"regexp_full_match({text}, '-?\\d+\\.0+')"
    is_rounded = f"{float_like} AND abs(try_cast({text} AS DOUBLE)) >= {exact_below}"
    raw.refuse(f"regexp_full_match({text}, '{SCIENTIFIC}') OR ({is_rounded})", f'{column} "{{}}" {_LOST_DIGITS}', text)
    # One empty cell makes pandas write numbers as 12.0, 13.0. But beside "12.1", "12.0" is an article's name.
    others = f"NOT {float_like}" if raw.stored else f"regexp_full_match({text}, '-?\\d+\\.\\d*[1-9]\\d*')"
    if not raw.first(float_like) or ((raw.stored or not is_user) and raw.first(others)):
        return text
    return f"if({float_like}, split_part({text}, '.', 1), {text})"


def _time(raw: StagedTable, text: str) -> str:
    """SQL for the UTC TIMESTAMP that the SQL `text` spells. Times without a zone count as UTC."""
    known = f"""CASE
        WHEN regexp_full_match({text}, '{_ISO}(Z|\\+00(:?00)?)?') THEN try_cast({text} AS TIMESTAMP)
        WHEN regexp_full_match({text}, '{_ISO}[+-]\\d\\d(:?\\d\\d)?') THEN try_cast({text} AS TIMESTAMPTZ)::TIMESTAMP
        WHEN regexp_full_match({text}, '{_NUMBER}') THEN try({_from_number(raw, text)})
        ELSE try_strptime({text}, '%a %b %d %H:%M:%S +0000 %Y') END"""
    is_other = f"({known}) IS NULL AND lower({text}) NOT IN {_NO_TIME}"
    others = dict(raw.select(f"{text}, min(rowid)", f"{is_other} GROUP BY 1 ORDER BY 2"))
    if not others:
        return known
    try:
        day_first = _day_first(others)
        times = [(value, _parse(value, day_first)) for value in others]
    except _UnclearTime as error:
        value, problem = error.args
        fix = "Write times as 2024-02-01 or 2024-02-01T13:30:00Z."
        raise raw.error(others[value], f'time "{value[:80]}" {problem}. {fix}') from None
    table = new_table()
    register(raw.db, table, times, spelled="string", parsed="timestamp[us]")
    return f"coalesce({known}, (SELECT parsed FROM {table} WHERE spelled = {text}))"


def _from_number(raw: StagedTable, text: str) -> str:
    """The whole column decides what its numbers are, so that their order is kept."""
    number = f"try_cast({text} AS DOUBLE)"
    [(low, high, whole)] = raw.select(
        f"min({number}), max({number}), bool_and({number} % 1 = 0)", f"isfinite({number})"
    )
    if low is None:
        return "NULL::TIMESTAMP"
    for year, spelling in ((1, "%Y"), (1e4, "%Y%m%d"), (1e10, "%Y%m%d%H%M%S")):
        if whole and 1900 * year <= low <= high < 2100 * year:
            return f"strptime({number}::BIGINT::VARCHAR, '{spelling}')"
    if 30_000 <= low <= high < 60_000:  # a spreadsheet's count of days, 1982 to 2064
        return f"make_timestamp(round(({number} - 25569) * 86400)::BIGINT * 1000000)"
    # Each number since 1973 tells its unit by its size. Smaller ones, such as delays, go by the largest.
    size = f"if(abs({number}) < 1e8, {high}, {number})"
    microseconds = (
        f"CASE WHEN {size} < 1e11 THEN 1e6 WHEN {size} < 1e14 THEN 1e3 WHEN {size} < 1e17 THEN 1 ELSE 1e-3 END"
    )
    return f"make_timestamp(round({number} * {microseconds})::BIGINT)"


def _day_first(values: Iterable[str]) -> bool:
    """Whether dates such as 01/02/2024 have the day first."""
    dates = list(filter(None, map(_DAY_AND_MONTH.search, values)))
    unclear = [date.string for date in dates if date[1] != date[4]]
    if unclear and all(_YEAR_FIRST.fullmatch(date[0]) for date in dates):
        raise _UnclearTime(unclear[0], "could have the year first or last")
    day_first, month_first = ([date.string for date in dates if int(date[group]) > 12] for group in (1, 3))
    if day_first and month_first:
        raise _UnclearTime(month_first[0], f'has the month first, but "{day_first[0]}" has the day first')
    for date in dates:
        # Dates with dots have the day first wherever they are written.
        if not (day_first or month_first or int(date[1]) == int(date[3]) or date[2] == "."):
            raise _UnclearTime(date.string, "could have the day or the month first")
    return not month_first


def _parse(value: str, day_first: bool) -> datetime:
    def zone(name: str | None, offset: int | None) -> int:
        if name and offset is None:
            raise _UnclearTime(value, "names its zone, and such names are ambiguous")
        return offset or 0

    day_first &= bool(_DAY_AND_MONTH.search(value))
    spelled = re.sub(r"(?:GMT|UTC)(?=[+-]\d)", "", value)  # dateutil reads "GMT+2" as two hours behind
    with suppress(parser.ParserError, OverflowError):
        # Two defaults show whether the year came from the text.
        time, again = (
            parser.parse(spelled, default=datetime(year, 1, 1), dayfirst=day_first, tzinfos=zone)
            for year in (2000, 2004)
        )
        if time == again:
            return time.astimezone(UTC)
    raise _UnclearTime(value, "is not a date")
