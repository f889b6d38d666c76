"""Read CSV and TSV files as people really save them."""

import csv
import os
import uuid
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any

import duckdb

from audience_reg.data.ingest.tables import NAMELESS, TOO_LONG, StagedTable, from_memory, new_table
from audience_reg.data.schema import MAX_CELL, plain
from audience_reg.errors import InputError

NO_SEPARATOR = "\x1f"
_OPEN_QUOTE = "a quote is not closed where its cell ends."
_INVALID = "the rows differ in their number of cells, are not valid CSV, or one is longer than 32 MiB."
_ADVICE = "Put quotes around cells that hold a separator or a line break, and double the quotes inside them."


def find_header(head: str, wanted: list[str]) -> tuple[int, str, list[str]]:
    """The line number, separator and cells of the first line that names the most wanted columns."""
    names = {plain(name) for name in wanted}
    options = [
        (number, separator, next(csv.reader([line[: 2**16]], delimiter=separator, skipinitialspace=True)))
        for number, line in enumerate(head.split("\n")[:30], 1)
        for separator in f"{NO_SEPARATOR},;\t|"  # the first wins if there is one column
        if plain(line)
    ]

    def merit(option: tuple[int, str, list[str]]) -> tuple[int, int, int]:
        return len(names & {plain(cell) for cell in option[2]}), -option[0], len(option[2])

    return max(options, key=merit, default=(1, ",", [""]))


def _records(
    path: Path, skip: int, separator: str, quote: str, strict: bool = False
) -> Iterator[tuple[int, list[str]]]:
    """Each record with the line on which it starts, for error messages. A csv.Error carries that line too."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_CELL))
    with path.open(encoding="utf-8", newline="") as file:
        quoting: Any = csv.QUOTE_MINIMAL if quote else csv.QUOTE_NONE
        lines = islice(file, 1, None)  # where the first `skip` lines were
        reader = csv.reader(lines, delimiter=separator, quoting=quoting, skipinitialspace=True, strict=strict)
        line = skip + 1
        try:
            for cells in reader:
                if cells or separator == NO_SEPARATOR:
                    yield line, cells
                line = skip + reader.line_num + 1
        except csv.Error as error:
            raise csv.Error(str(error), line) from error


def from_csv(db: duckdb.DuckDBPyConnection, path: Path, name: str, head: str, wanted: list[str]) -> StagedTable:
    skip, separator, header = find_header(head, wanted)
    raw = StagedTable(db, new_table(), name, [cell.strip() for cell in header])
    width = len(header)
    # DuckDB lets an unclosed quote swallow the rest of the file in silence. A last row of our own shows when it did.
    end = uuid.uuid4().hex
    with path.open("r+b") as file:
        # DuckDB's releases differ in how they skip blank lines and quotes, so the title and header become one line.
        above = sum(len(file.readline()) for _ in range(skip))
        file.seek(0)
        file.write(b"x" * (above - 1) + b"\n")
        file.seek(max(file.seek(0, os.SEEK_END) - 2**16, 0))
        file.seek(len((tail := file.read()).rstrip(b"\n")) - len(tail), os.SEEK_END)
        file.write(f"\n{end}\n".encode())
        file.truncate()

    def read(quote: str, cells: int = width) -> bool:
        """Whether the file could be read to its end. Only absent cells become NULL, so that short rows show."""
        columns = {f"c{i}": "VARCHAR" for i in range(cells + 1)}
        try:
            db.execute(
                f"""CREATE OR REPLACE TABLE {raw.table} AS FROM read_csv($path, columns={columns}, auto_detect=false,
                header=false, skip=1, delim=$separator, quote=$quote, escape=$quote, new_line='\\n',
                nullstr='never-{end}', null_padding=true, parallel=false, hive_partitioning=false, compression='none',
                max_line_size={2 * MAX_CELL}, buffer_size={4 * MAX_CELL})""",
                {"path": str(path), "separator": separator, "quote": quote},
            )
        except duckdb.InvalidInputException:
            return False
        too_long = raw.first(f"c{cells} NOTNULL AND (c{cells} <> '' OR {raw.filled})")
        for spare in range(width, cells + 1):
            db.execute(f"ALTER TABLE {raw.table} DROP COLUMN c{spare}")
        return not too_long and db.execute(f"DELETE FROM {raw.table} WHERE c0 = '{end}'").fetchall() == [(1,)]

    def fault(quote: str) -> tuple[int, str]:
        line = skip + 1
        longer = 0
        try:
            for line, cells in _records(path, skip, separator, quote, strict=True):
                longer = longer or line * (len(cells) > width)
                if any(cells[len(header) :]):
                    return line, f"{len(cells)} cells, but the header has {len(header)}. {_ADVICE}"
        except csv.Error as error:
            return error.args[1], TOO_LONG if "limit" in error.args[0] else f"{_OPEN_QUOTE} {_ADVICE}"
        return longer or line, f"{_INVALID} {_ADVICE}"

    def is_even() -> bool:
        """Whether the file has no quoting: read so, every line is one whole row."""
        return read("") and not raw.first(f"c{width - 1} IS NULL AND {raw.filled}")

    def has_spare_separators() -> bool:
        """Whether all rows end in the same empty cells. If only some do, a separator in their text has moved cells."""
        rows = (cells for _, cells in _records(path, skip, separator, '"') if any(cells) and cells != header)
        widths = {len(cells) for cells in rows if cells != [end]}
        return len(widths) == 1 and read('"', widths.pop())

    quote = '"'
    may_lack_quoting = separator in "\t|"  # such files often give quotes no meaning
    if not read(quote):
        line, problem = fault(quote)
        if may_lack_quoting and (is_even() or (problem.startswith(_OPEN_QUOTE) and read(""))):
            quote = ""
        elif not (problem.startswith(_INVALID) and has_spare_separators()):
            raise InputError(f"{name}, line {line}: {problem}")
    elif may_lack_quoting:
        # A text that starts with a quote swallows the rows up to one that ends with a quote.
        swallowed = " OR ".join(f"(contains(c{i}, '\n') AND contains(c{i}, '{separator}'))" for i in range(width))
        if raw.first(swallowed) and (is_even() or not read(quote)):
            quote = ""
    elif width > 1:
        # Here quotes are the rule. But if every line is a whole row without them, they were probably text.
        rows = f"\\n([^\\n{separator}]*{separator}){{{width - 1}}}[^\\n{separator}]*\\n"
        if found := raw.first(" OR ".join(f"regexp_matches(c{i}, '{rows}')" for i in range(width))):
            if is_even():
                line = next(islice(_records(path, skip, separator, quote), found[0], None))[0]
                raise InputError(
                    f"{name}, line {line}: a quote opens here and closes some rows later, so those rows would vanish. "
                    f"{_ADVICE} If they are meant as one cell, save the table as JSON Lines or Parquet."
                )
            read(quote)
    raw.dialect = skip, separator, quote
    if separator == NO_SEPARATOR:  # in a table of one column a blank line is a row, which DuckDB would drop
        column = ["".join(cells) for _, cells in _records(path, skip, separator, quote)][:-1]
        db.execute(f"DROP TABLE {raw.table}")
        raw.table = from_memory(db, {"c0": column}, name).table

    def place(row: int) -> str:
        try:
            return f"line {next(islice(_records(path, skip, separator, quote), row, None))[0]}"
        except csv.Error as error:  # a cell too long for the csv module, at or before this row
            raise InputError(f"{name}, line {error.args[1]}: {TOO_LONG}") from error

    raw.place = place
    last = max((i for i, cell in enumerate(raw.header) if cell), default=0)
    if short := raw.first(f"c{last} IS NULL AND {raw.filled}"):
        problem = f"fewer cells than the header's {len(header)}. Is the file cut off? Empty cells need separators too."
        raise raw.error(short[0], f"{problem} {_ADVICE}")
    if head.split("\n")[skip - 1].count(f"{separator} ") == len(header) - 1 > 0:  # "id, text": the space is no data
        cells = [f"c{i}" for i in range(width)]
        db.execute(f"UPDATE {raw.table} SET {', '.join(f'{cell} = ltrim({cell})' for cell in cells)}")
    if width > 1:
        db.execute(f"DELETE FROM {raw.table} WHERE c1 IS NULL AND NOT {raw.filled}")  # a line of spaces
        _drop_repeated_headers(raw, last)
        raw.header[0] = raw.header[0] or NAMELESS
    return raw


def _drop_repeated_headers(raw: StagedTable, position: int) -> None:
    """Files that were strung together each bring their header."""
    keys = [plain(name) for name in raw.header]
    spellings = "|".join(r"[\W_]*".join(["", *key, ""]) for key in keys if key)
    cells = ", ".join(f"coalesce(c{i}, '')" for i in range(len(keys)))
    query = f"SELECT rowid, [{cells}] FROM {raw.table} WHERE regexp_full_match(c{position}, '(?i){spellings}')"
    for row, values in raw.db.execute(query).fetchall() if sum(map(bool, keys)) > 1 else ():
        if (found := [plain(value) for value in values]) == keys:
            raw.db.execute(f"DELETE FROM {raw.table} WHERE rowid = {row}")
        elif len(set(found) & set(keys) - {""}) >= max(2, len(keys) - 1):
            raise raw.error(row, "a second header with other columns. Keep the two tables in files of their own.")
