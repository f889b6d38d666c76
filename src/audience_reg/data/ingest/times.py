"""Read a column of times, however they are spelled, and refuse those that could mean two things."""

import re
from datetime import UTC, datetime

import pyarrow as pa
from dateutil import parser

from audience_reg.data.ingest.tables import StagedTable, first_row
from audience_reg.errors import InputError

_NUMBER = r"-?\d+(\.\d*)?([eE]\+?\d+)?"
_ISO = r"\d{4}-\d\d-\d\d([T ]\d\d:\d\d(:\d\d(\.\d+)?)?)?"
_DAY_AND_MONTH = re.compile(r"(?<![\d:./-])(\d\d?)([./-]) ?(\d\d?)\2 ?(\d{4}|\d\d)(?![\d./-])")
_YEAR_FIRST = re.compile(r"\d\d[/-] ?(0?[1-9]|1[0-2])[/-] ?(0[1-9]|[12]\d|3[01])")  # as 24/02/13 may be read
_MISSING = "('', 'na', 'n/a', '#n/a', 'nan', 'nat', 'null', 'none', '-', '\\n', '<na>')"
_FIX = "Write times as 2024-02-01 or 2024-02-01T13:30:00Z."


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
    low, high, whole = first_row(raw.db, query)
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


def _day_first(raw: StagedTable, values: dict[str, int]) -> bool:
    """Whether dates such as 01/02/2024 have the day first. `values` has the row of each spelling."""

    def refuse(value: str, problem: str) -> InputError:
        return raw.error(values[value], f'time "{value}" {problem}. {_FIX}')

    dates = list(filter(None, map(_DAY_AND_MONTH.search, values)))
    unclear = [date.string for date in dates if date[1] != date[4]]
    if unclear and all(_YEAR_FIRST.fullmatch(date[0]) for date in dates):
        raise refuse(unclear[0], "could have the year first or last")
    day_first = [date.string for date in dates if int(date[1]) > 12]
    month_first = [date.string for date in dates if int(date[3]) > 12]
    if day_first and month_first:
        raise refuse(month_first[0], f'has the month first, but "{day_first[0]}" has the day first')
    # Dates with dots have the day first wherever they are written.
    unclear = [date.string for date in dates if int(date[1]) != int(date[3]) and date[2] != "."]
    if unclear and not (day_first or month_first):
        raise refuse(unclear[0], "could have the day or the month first")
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
