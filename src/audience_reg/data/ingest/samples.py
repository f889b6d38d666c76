"""The sheets that `sample` writes, and the checks that people's edits have not spoiled them.

Each row of a sheet says in which round, and with what chance, its article was drawn. The round's *record* is a sheet
that nobody edits: it has no labels, and a row for every article that could have been drawn. Where it is at hand, it
overrules the sheet's own columns. Both end up as columns of the articles, so a saved corpus needs neither file.
"""

import re
from collections.abc import Collection
from itertools import islice

import duckdb

from audience_reg.data.ingest.files import Files
from audience_reg.data.ingest.table_files import headers
from audience_reg.data.ingest.tables import PART, Parts, StagedTable, all_rows
from audience_reg.errors import InputError
from audience_reg.storage import check_version

SAMPLE_ID = "sample_id"  # "id:" and the article's id, which no spreadsheet takes for a number or a formula
DRAW_COLUMNS = {
    "sample_round": "BIGINT",
    "sample_chance": "DOUBLE",
    "sample_row": "BIGINT",  # its place in the order of the draw, which is random
    "sample_pool": "BIGINT",  # how many articles could have been drawn
    "sample_first": "BIGINT",  # the first and the last round whose record has the article
    "sample_last": "BIGINT",
    "sample_among": "VARCHAR",  # as "4 7": the rounds that kept to what some classifiers had not seen, and had it
}
RECORD_FORMAT = "sample_format"  # the column of a record that holds its version
RECORD_VERSION = 1
_MARKS = {"sampleid", "samplechance"}
_MOST_SNIFFED = 1000  # files at each depth
_SORTED_APART = "as when only some columns are sorted. Undo that, or go back to an earlier copy of the sheet."


def is_sample_sheet(files: Files, name: str) -> bool:
    """Whether a file is in a format that a sheet or a record may have, and has the header that `sample` wrote."""
    is_table = re.search(r"(?i)\.(csv|tsv|txt|xlsx|xlsm|parquet)(\.\w+)?$", name)
    return bool(is_table) and any(map(_MARKS.issubset, headers(files.path(name))))


def was_sampled(raw: StagedTable) -> bool:
    return raw.has(*_MARKS)


def unread_sheets(files: Files, read: Collection[str]) -> dict[str, str]:
    """A note on each sheet in a corpus's folder, or up to two folders below it, that is not among those `read`."""
    folder = files.root
    notes = {}
    for pattern in ("[!.~]*", "[!.]*/[!.~]*", "[!.]*/[!.]*/[!.~]*"):
        for path in sorted(islice(folder.glob(pattern), _MOST_SNIFFED)):
            name = path.relative_to(folder).as_posix()
            if name.lower().endswith((".ods", ".xls", ".numbers")):
                notes[name] = f"{name} is not read. If it is a sheet of `sample`, save it as CSV UTF-8"
            elif name not in read and is_sample_sheet(files, name):
                notes[name] = (
                    f"{name} is not read. It is from `sample`: to use it, put it in the corpus's own folder, "
                    'under a name without a word such as "copy", "old" or "deleted"'
                )
    return notes


def draw_values(raw: StagedTable) -> dict[str, str]:
    """SQL for the `DRAW_COLUMNS`, if a table has them. "sample_round" alone may be anyone's column."""
    if not raw.has("sample_chance"):
        return {}
    if not raw.has("sample_round"):
        raise InputError(f'{raw.name} has "sample_chance" but no "sample_round". Keep the columns that sample wrote.')
    if raw.has(RECORD_FORMAT):
        [(version,)] = raw.select(f"coalesce(max(c{raw.position(RECORD_FORMAT)}), 1)")
        check_version(raw.name, version, RECORD_VERSION)
    values = {}
    for name in filter(raw.has, DRAW_COLUMNS):
        text = values[name] = f"nullif(nullif(trim({raw.text(name)}), ''), 'nan')"
        if name == "sample_among":
            continue
        # A spreadsheet may group the thousands.
        number = f"regexp_replace({text}, '[,. \u00a0](\\d{{3}})', '\\1', 'g')" if name == "sample_pool" else text
        value = values[name] = f"try_cast(replace({number}, ',', '.') AS DOUBLE)"
        rule, expected = f"BETWEEN 1 AND 1e12 AND {value} % 1 = 0", "a whole number from 1"
        if name == "sample_chance":
            rule, expected = "BETWEEN 0 AND 1", "a number from 0 to 1"
        problem = f'{name} "{{}}" is not {expected}. Put back what sample wrote there.'
        raw.refuse(f"{text} NOTNULL AND ({value} {rule}) IS NOT TRUE", problem, text)
    return values


def require_whole_rows(raw: StagedTable) -> None:
    """Refuse a sheet in which a row shows another article than the one that its `sample_id` names.

    A cell that is no article's, such as an id that was rounded or a text that was translated, proves nothing.
    """
    for name in filter(raw.has, ("id", "title", "text")):
        shown = raw.text(name)
        raw.refuse(
            f"""{shown} IN (SELECT {name} FROM articles) AND EXISTS (
                FROM articles WHERE 'id:' || id = {raw.text(SAMPLE_ID)} AND {name} IS DISTINCT FROM {shown}
                AND (try_cast({name} AS DOUBLE) = try_cast({shown} AS DOUBLE)) IS NOT TRUE
            )""",
            f'"{name}" and "{SAMPLE_ID}" are of different articles, {_SORTED_APART}',
        )


def check_draws(db: duckdb.DuckDBPyConnection, parts: Parts) -> None:
    """Hold the sheets in the table `labels` against the records, and refuse the edits that no record makes up for."""
    # A draw that was thrown away leaves a record with the same round as the draw that replaced it.
    db.execute(
        f"""DELETE FROM labels WHERE n // {PART} IN (
            SELECT file FROM (SELECT DISTINCT n // {PART} AS file, sample_round FROM labels WHERE sample_last NOTNULL)
            JOIN (FROM labels WHERE sample_chance NOTNULL AND label NOTNULL AND sample_last ISNULL) sheet
                USING (sample_round)
            ANTI JOIN (FROM labels WHERE sample_chance NOTNULL) drawn
                ON drawn.n // {PART} = file AND drawn.id = sheet.id
        )"""
    )
    # `sample` writes five digits. Equal chances may be rounded, since only their ratios count.
    rounded = all_rows(
        db,
        f"""SELECT arg_min(n, sample_chance), min(sample_chance) FROM labels
        ANTI JOIN (
            SELECT id, sample_round FROM labels WHERE sample_last NOTNULL
            UNION SELECT id, sample_round FROM articles WHERE sample_last NOTNULL
        ) recorded USING (id, sample_round)
        GROUP BY n // {PART}, sample_round HAVING min(sample_chance) = 0
            OR (count(DISTINCT sample_chance) > 3 AND bool_and(round(sample_chance, 4) = sample_chance))""",
    )
    for n, chance in rounded:
        raise parts.error(
            n,
            f'sample_chance "{chance:g}" has been rounded. Put the .parquet file that sample wrote with this sheet '
            "beside it, or save the sheet with all its decimals.",
        )
    # The rows were drawn in random order, so labels that hold 20 bits all but never come out sorted.
    ordered = all_rows(
        db,
        f"""SELECT min(n) FROM (SELECT *, lower(label) AS name FROM labels WHERE label NOTNULL AND sample_row NOTNULL)
        GROUP BY n // {PART}, sample_round HAVING count(*) * entropy(name) > 20
            AND list(name ORDER BY sample_row) IN (list(name ORDER BY name), list(name ORDER BY name DESC))""",
    )
    for (n,) in ordered:
        raise parts.error(n, f"the labels are in sorted order and the articles are not, {_SORTED_APART}")


def keep_draws(db: duckdb.DuckDBPyConnection) -> list[str]:
    """Give each article the earliest draw that was labelled down to it, or else its latest.

    Returns the columns to keep. It reads `voted`, the rows that `Labels.settle` found to hold a label.
    """
    rows = f"SELECT id, n, {', '.join(DRAW_COLUMNS)} FROM"
    db.execute(
        f"""CREATE TABLE draws AS FROM ({rows} articles UNION ALL {rows} labels)
            WHERE sample_chance NOTNULL OR sample_last NOTNULL OR sample_among NOTNULL;
        UPDATE articles SET sample_first = earliest, sample_last = latest, sample_among = among FROM (
            SELECT id, min(sample_first) AS earliest, max(sample_last) AS latest,
                string_agg(DISTINCT sample_among, ' ' ORDER BY sample_among) AS among
            FROM draws GROUP BY id
        ) pools WHERE articles.id = pools.id;
        UPDATE articles SET sample_round = one.sample_round, sample_chance = one.sample_chance,
            sample_row = one.sample_row, sample_pool = one.sample_pool
        FROM (
            FROM (
                SELECT draws.*, bool_or(cell NOTNULL) OVER (PARTITION BY draws.id, sample_round)
                    OR sample_row < max(sample_row) FILTER (cell NOTNULL) OVER (PARTITION BY sample_round) AS is_reached
                FROM draws LEFT JOIN voted USING (n) WHERE sample_chance NOTNULL
            ) QUALIFY 1 = row_number() OVER (
                PARTITION BY id
                ORDER BY if(is_reached, sample_round, NULL) NULLS LAST, sample_round DESC, sample_last ISNULL, n
            )
        ) one WHERE articles.id = one.id"""
    )
    counts = "SELECT count(sample_chance), count(sample_last), count(sample_among) FROM articles"
    [(drawn, recorded, among)] = all_rows(db, counts)
    return list(DRAW_COLUMNS)[: 7 if among else 6 if recorded else 4 if drawn else 0]
