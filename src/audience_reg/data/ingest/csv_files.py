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
MAX_COLUMNS = 4000
_QUOTE = '"'
_NO_QUOTE = ""
_OFTEN_UNQUOTED = "\t|"  # files with these separators often give quotes no meaning
_OPEN_QUOTE = "a quote is not closed where its cell ends."
_INVALID = "the rows differ in their number of cells, are not valid CSV, or one is longer than 32 MiB."
_ADVICE = "Put quotes around cells that hold a separator or a line break, and double the quotes inside them."


def find_header(head: str, wanted: list[str]) -> tuple[int, str, list[str]]:
    """The line number, separator and cells of the first line that names the most wanted columns."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_CELL))
    names = {plain(name) for name in wanted}
    options = [
        (number, separator, next(csv.reader([line], delimiter=separator, skipinitialspace=True)))
        for number, line in enumerate(head.split("\n")[:30], 1)
        for separator in f"{NO_SEPARATOR},;\t|"  # the first wins if there is one column
        if plain(line)
    ]

    def merit(option: tuple[int, str, list[str]]) -> tuple[int, int, int]:
        number, _, cells = option
        return len(names & {plain(cell) for cell in cells}), -number, len(cells)

    return max(options, key=merit, default=(1, ",", [""]))


def from_csv(db: duckdb.DuckDBPyConnection, path: Path, name: str, head: str, wanted: list[str]) -> StagedTable:
    """Read a scratch copy in UTF-8 with Unix line ends, which starts with `head`. The copy is changed."""
    header_line, separator, header = find_header(head, wanted)
    if len(header) > MAX_COLUMNS:
        raise InputError(
            f"{name}, line {header_line}: the header has more than {MAX_COLUMNS:,} columns, the limit. "
            "Save only the columns that are needed."
        )
    raw = StagedTable(db, new_table(), name, [cell.strip() for cell in header])
    file = _CsvFile(raw, path, header_line, separator, header)
    file.load()
    raw.dialect = header_line, separator, file.quote
    raw.place = file.place
    has_spaces = head.split("\n")[header_line - 1].count(f"{separator} ") == len(header) - 1
    _tidy(raw, has_spaces)
    return raw


class _CsvFile:
    """Loads a file's rows into `raw`. DuckDB does the loading, and the csv module finds the line of a fault."""

    def __init__(self, raw: StagedTable, path: Path, header_line: int, separator: str, header: list[str]) -> None:
        self.raw = raw
        self.path = path
        self.header_line = header_line
        self.separator = separator
        self.header = header
        self.width = len(header)
        self.quote = _QUOTE
        # DuckDB lets an unclosed quote swallow the rest of the file in silence. A last row of ours shows it.
        self.end_mark = uuid.uuid4().hex

    def load(self) -> None:
        self._mark_start_and_end()
        if not self._read(_QUOTE):
            self._recover()
        elif self.separator in _OFTEN_UNQUOTED:
            self._free_swallowed_rows()
        elif self.width > 1:
            self._refuse_swallowed_rows()
        if self.separator == NO_SEPARATOR:
            self._keep_blank_lines()

    def place(self, row: int) -> str:
        try:
            line, _ = next(islice(self._records(), row, None))
        except csv.Error as error:  # a cell too long for the csv module, at or before this row
            raise self._error(error.args[1], TOO_LONG) from error
        return f"line {line}"

    def _error(self, line: int, problem: str) -> InputError:
        return InputError(f"{self.raw.name}, line {line}: {problem}")

    def _mark_start_and_end(self) -> None:
        """DuckDB's releases differ in how they skip blank lines and quotes, so the title and header become one line."""
        with self.path.open("r+b") as file:
            above = sum(len(file.readline()) for _ in range(self.header_line))
            file.seek(0)
            file.write(b"x" * (above - 1) + b"\n")
            size = file.seek(0, os.SEEK_END)
            file.seek(max(size - 2**16, 0))
            tail = file.read()
            last_line_ends = len(tail) - len(tail.rstrip(b"\n"))
            file.seek(size - last_line_ends)
            file.write(f"\n{self.end_mark}\n".encode())
            file.truncate()

    def _read(self, quote: str, width: int | None = None) -> bool:
        """Whether the file could be read to its end. Only absent cells become NULL, so that short rows show."""
        raw = self.raw
        width = width or self.width
        columns = {f"c{i}": "VARCHAR" for i in range(width + 1)}  # one to spare, so that long rows show
        try:
            raw.db.execute(
                f"""CREATE OR REPLACE TABLE {raw.table} AS FROM read_csv($path, columns={columns}, auto_detect=false,
                header=false, skip=1, delim=$separator, quote=$quote, escape=$quote, new_line='\\n',
                nullstr='never-{self.end_mark}', null_padding=true, parallel=false, hive_partitioning=false,
                compression='none', max_line_size={2 * MAX_CELL}, buffer_size={4 * MAX_CELL})""",
                {"path": str(self.path), "separator": self.separator, "quote": quote},
            )
        except duckdb.InvalidInputException:
            return False
        if raw.first(f"c{width} NOTNULL AND (c{width} <> '' OR {raw.filled})"):
            return False
        for spare in range(self.width, width + 1):
            raw.db.execute(f"ALTER TABLE {raw.table} DROP COLUMN c{spare}")
        return raw.db.execute(f"DELETE FROM {raw.table} WHERE c0 = '{self.end_mark}'").fetchall() == [(1,)]

    def _read_unquoted(self) -> bool:
        """Whether, with quotes taken for text, every line is one whole row."""
        return self._read(_NO_QUOTE) and not self.raw.first(f"c{self.width - 1} IS NULL AND {self.raw.filled}")

    def _read_with_spare_separators(self) -> bool:
        """Whether all rows end in the same empty cells. If only some do, a separator in their text has moved cells."""
        rows = (cells for _, cells in self._records() if any(cells))
        widths = {len(cells) for cells in rows if cells not in (self.header, [self.end_mark])}
        return len(widths) == 1 and self._read(_QUOTE, widths.pop())

    def _recover(self) -> None:
        """The file is not plain CSV. Read it in the one other way that fits it, or else name the fault."""
        line, problem = self._first_fault()
        if self.separator in _OFTEN_UNQUOTED:
            is_unquoted = self._read_unquoted() or (problem == _OPEN_QUOTE and self._read(_NO_QUOTE))
            if is_unquoted:
                self.quote = _NO_QUOTE
                return
        if problem == _INVALID and self._read_with_spare_separators():
            return
        raise self._error(line, problem if problem == TOO_LONG else f"{problem} {_ADVICE}")

    def _first_fault(self) -> tuple[int, str]:
        line = self.header_line + 1
        first_long_row = None
        try:
            for line, cells in self._records(strict=True):
                if any(cells[self.width :]):
                    return line, f"{len(cells)} cells, but the header has {self.width}."
                if len(cells) > self.width and first_long_row is None:
                    first_long_row = line
        except csv.Error as error:
            cause, line = error.args
            return line, TOO_LONG if "limit" in cause else _OPEN_QUOTE
        return first_long_row or line, _INVALID

    def _first_with_cell(self, condition: str) -> int | None:
        """The first row in which a `cell` with a line break meets an SQL condition."""
        cells = ", ".join(f"c{i}" for i in range(self.width))
        matching = f"[1 FOR cell IN [{cells}] IF contains(cell, '\n') AND {condition}]"
        found = self.raw.first(f"CASE WHEN contains(concat({cells}), '\n') THEN len({matching}) > 0 END")
        return found[0] if found else None

    def _free_swallowed_rows(self) -> None:
        """A text that starts with a quote swallows the rows up to one that ends with a quote."""
        if self._first_with_cell(f"contains(cell, '{self.separator}')") is None:
            return
        if self._read_unquoted():
            self.quote = _NO_QUOTE
        else:
            self._read(_QUOTE)

    def _refuse_swallowed_rows(self) -> None:
        """Here quotes are the rule. But if every line is a whole row without them, they were probably text."""
        inner_widths = f"[len(string_split(line, '{self.separator}')) FOR line IN string_split(cell, '\n')[2:-2]]"
        row = self._first_with_cell(f"list_contains({inner_widths}, {self.width})")
        if row is None:
            return
        if self._read_unquoted():
            raise InputError(
                f"{self.raw.name}, {self.place(row)}: a quote opens here and closes some rows later, so those rows "
                f"would vanish. {_ADVICE} If they are meant as one cell, save the table as JSON Lines or Parquet."
            )
        self._read(_QUOTE)

    def _keep_blank_lines(self) -> None:
        """In a table of one column a blank line is a row, which DuckDB has dropped."""
        raw = self.raw
        *column, _end_mark = ("".join(cells) for _, cells in self._records())
        raw.db.execute(f"DROP TABLE {raw.table}")
        raw.table = from_memory(raw.db, {"c0": column}, raw.name).table

    def _records(self, strict: bool = False) -> Iterator[tuple[int, list[str]]]:
        """Each record with the line on which it starts. A csv.Error carries that line too."""
        quoting: Any = csv.QUOTE_MINIMAL if self.quote else csv.QUOTE_NONE
        with self.path.open(encoding="utf-8", newline="") as file:
            lines = islice(file, 1, None)  # the first stands for the title and header
            reader = csv.reader(lines, delimiter=self.separator, quoting=quoting, skipinitialspace=True, strict=strict)
            line = self.header_line + 1
            try:
                for cells in reader:
                    if cells or self.separator == NO_SEPARATOR:
                        yield line, cells
                    line = self.header_line + reader.line_num + 1
            except csv.Error as error:
                raise csv.Error(str(error), line) from error


def _tidy(raw: StagedTable, has_spaces: bool) -> None:
    """Refuse short rows, and take out what is no data. `has_spaces` says that the header reads "id, text"."""
    width = len(raw.header)
    last_named = max((i for i, cell in enumerate(raw.header) if cell), default=0)
    short = raw.first(f"c{last_named} IS NULL AND {raw.filled}")
    if short:
        problem = f"fewer cells than the header's {width}. Is the file cut off? Empty cells need separators too."
        raise raw.error(short[0], f"{problem} {_ADVICE}")
    if width == 1:
        return
    if has_spaces:
        trimmed = ", ".join(f"c{i} = ltrim(c{i})" for i in range(width))
        raw.db.execute(f"UPDATE {raw.table} SET {trimmed}")
    raw.db.execute(f"DELETE FROM {raw.table} WHERE c1 IS NULL AND NOT {raw.filled}")  # a line of spaces
    _drop_repeated_headers(raw, last_named)
    raw.header[0] = raw.header[0] or NAMELESS


def _drop_repeated_headers(raw: StagedTable, position: int) -> None:
    """Files that were strung together each bring their header."""
    keys = [plain(name) for name in raw.header]
    named = [key for key in keys if key]
    if len(named) < 2:
        return
    spellings = "|".join(r"[\W_]*".join(["", *key, ""]) for key in named[-100:])
    cells = ", ".join(f"coalesce(c{i}, '')" for i in range(len(keys)))
    query = f"SELECT rowid, [{cells}] FROM {raw.table} WHERE regexp_full_match(c{position}, '(?i){spellings}')"
    for row, values in raw.db.execute(query).fetchall():
        found = [plain(value) for value in values]
        if found == keys:
            raw.db.execute(f"DELETE FROM {raw.table} WHERE rowid = {row}")
        elif len(set(found) & set(named)) >= max(2, len(keys) - 1):
            raise raw.error(row, "a second header with other columns. Keep the two tables in files of their own.")
