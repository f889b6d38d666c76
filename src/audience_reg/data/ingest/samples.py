"""The sheets that `sample` writes: they say in which round, and with what chance, each article was drawn."""

import re
from contextlib import suppress
from pathlib import Path

import duckdb

from audience_reg.data.ingest.files import DAMAGED, is_workbook
from audience_reg.data.ingest.tables import PART, StagedTable
from audience_reg.data.ingest.workbooks import open_workbook
from audience_reg.data.schema import plain
from audience_reg.errors import InputError
from audience_reg.storage import open_bytes

SAMPLE_ID = "sample_id"  # "id:" and the article's id, which no spreadsheet takes for a number or a formula
DRAW_COLUMNS = {"sample_round": "BIGINT", "sample_chance": "DOUBLE", "sample_row": "BIGINT", "sample_pool": "BIGINT"}
_SHEET = re.compile(r"(?i)\.(csv|tsv|xlsx|xlsm)(\.\w+)?$")
_RULES = {
    "BIGINT": ("{0} BETWEEN 1 AND 1e12 AND {0} % 1 = 0", "a whole number from 1"),
    "DOUBLE": ("{0} > 0 AND {0} <= 1", "a number above 0 and up to 1"),
}


def has_sheet_name(name: str) -> bool:
    """Whether a file is in a format that spreadsheets save."""
    return bool(_SHEET.search(name))


def is_sample_sheet(path: Path) -> bool:
    """Whether a CSV file or a workbook has the header that `sample` wrote."""
    with suppress(*DAMAGED, InputError):
        if is_workbook(path):
            with open_workbook(path, path.name, read_only=True) as book:
                rows = (row for sheet in book.worksheets for row in sheet.iter_rows(max_row=30, values_only=True))
                return any(_is_header([str(cell) for cell in row]) for row in rows)
        with open_bytes(path) as file:
            lines = file.read(4096).decode(errors="replace").replace("\0", "").splitlines()
        return any(_is_header(re.split(r"[,;|\t]", line)) for line in lines)
    return False


def _is_header(cells: list[str]) -> bool:
    return {plain(SAMPLE_ID), plain("sample_chance")} <= set(map(plain, cells))


def was_sampled(raw: StagedTable) -> bool:
    return _is_header(raw.header)


def draw_values(raw: StagedTable) -> dict[str, str]:
    """SQL for the `DRAW_COLUMNS`, if a table has them. "sample_round" alone may be anyone's column."""
    if raw.position("sample_chance") is None:
        return {}
    if raw.position("sample_round") is None:
        raise InputError(f'{raw.name} has "sample_chance" but no "sample_round". Keep the columns that sample wrote.')
    values = {}
    for name, kind in DRAW_COLUMNS.items():
        position = raw.position(name)
        if position is None:
            continue
        rule, expected = _RULES[kind]
        text = f"nullif(nullif(trim(c{position}::VARCHAR), ''), 'nan')"
        number = text
        if name == "sample_pool":  # a spreadsheet may group its thousands
            number = f"regexp_replace({text}, '[,. \u00a0](\\d{{3}})', '\\1', 'g')"
        values[name] = f"try_cast(replace({number}, ',', '.') AS DOUBLE)"
        bad = raw.first(f"{text} NOTNULL AND ({rule.format(values[name])}) IS NOT TRUE", text)
        if bad:
            raise raw.error(bad[0], f'{name} "{bad[1][:40]}" is not {expected}. Put back what sample wrote there.')
    return values


def keep_draws(db: duckdb.DuckDBPyConnection, article_parts: int) -> bool:
    """Give each article the earliest draw that got it a label, or else its latest. Says whether any was drawn.

    It reads `voted`, the rows that `Labels.settle` found to hold a label.
    """
    rows = f"SELECT id, {', '.join(DRAW_COLUMNS)}, n % {PART} AS row, n // {PART}"
    db.execute(
        f"""CREATE TABLE draws AS SELECT drawn.* FROM (
            {rows} AS file FROM articles WHERE sample_chance NOTNULL
            UNION ALL {rows} + {article_parts} FROM labels WHERE sample_chance NOTNULL AND id NOTNULL
        ) drawn LEFT JOIN voted USING (file, row)
        QUALIFY 1 = row_number() OVER (
            PARTITION BY drawn.id ORDER BY if(cell NOTNULL, sample_round, NULL) NULLS LAST, sample_round DESC, file, row
        )"""
    )
    copied = ", ".join(f"{name} = draws.{name}" for name in DRAW_COLUMNS)
    changed = db.execute(f"UPDATE articles SET {copied} FROM draws WHERE articles.id = draws.id")
    return changed.fetchall()[0][0] > 0
