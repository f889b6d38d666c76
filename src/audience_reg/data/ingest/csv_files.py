"""CSV files and edge lists as people really save them: read their rows, or edit them and keep every other byte."""

import csv
import os
import re
import uuid
from collections.abc import Iterable, Iterator
from functools import partial
from itertools import islice, tee
from pathlib import Path
from typing import Any

import duckdb

from audience_reg.data.ingest.tables import (
    GONE,
    NAMELESS,
    TOO_LONG,
    Edit,
    Pieces,
    StagedTable,
    distinct_titles,
    from_memory,
    no_rows,
    nth_filled_line,
)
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

# What other programs call the start and the end of an edge.
ENDS = [
    ("follower", "followee"),
    ("follower", "followed"),
    ("follower", "following"),
    ("source", "target"),
    ("src", "dst"),
    ("src", "dest"),
    ("from", "to"),
    ("fromnode", "tonode"),
    ("node1", "node2"),
    ("user1", "user2"),
    ("id1", "id2"),
    ("u", "v"),
]
_HEADING = re.compile(r"(?i)follow.*|friends?|users?|accounts?|nodes?|text|weight|id|.*[_ ]id")
_NUMBERED = r"(?i)(user|node|id)_?\d+"
_NO_EDGE = r"(^|\s)(#|%|//).*|\s*\{.*"  # a comment, or the dict of data with which NetworkX ends a line
_COMMENT = ("#", "%", "//")


def find_header(head: str, wanted: list[str]) -> tuple[int, str, list[str]]:
    """The line number, separator and cells of the first line that names the most wanted columns."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_CELL))
    names = set(map(plain, wanted))
    options = [
        (number, separator, next(csv.reader([line], delimiter=separator, skipinitialspace=True)))
        for number, line in enumerate(head.split("\n")[:30], 1)
        for separator in f"{NO_SEPARATOR},;\t|"  # the first wins if there is one column
        if plain(line)
    ]

    def merit(option: tuple[int, str, list[str]]) -> tuple[int, int, int]:
        number, _, cells = option
        return len(names.intersection(map(plain, cells))), -number, len(cells)

    return max(options, key=merit, default=(1, ",", [""]))


class CsvFile:
    """A scratch copy in UTF-8 with Unix line ends, which starts with `head`. The copy is changed.

    DuckDB does the loading. The csv module finds the line of a fault, and edits the original's rows.
    """

    def __init__(self, db: duckdb.DuckDBPyConnection, path: Path, name: str, head: str, wanted: list[str]) -> None:
        self.path = path
        self.header_line, self.separator, self.header = find_header(head, wanted)
        self.width = len(self.header)
        self.has_spaces = head.split("\n")[self.header_line - 1].count(f"{self.separator} ") == self.width - 1
        self.quote = _QUOTE
        # DuckDB lets an unclosed quote swallow the rest of the file in silence. A last row of ours shows it.
        self.end_mark = uuid.uuid4().hex
        titles = [cell.strip() for cell in self.header]
        self.raw = StagedTable(db, name, titles, self.place, is_csv=True, pieces=self.pieces)

    def load(self) -> StagedTable:
        if self.width > MAX_COLUMNS:
            problem = f"the header has more than {MAX_COLUMNS:,} columns, the limit. Save only those that are needed."
            raise self._error(self.header_line, problem)
        self._mark_start_and_end()
        if not self._read(_QUOTE):
            self._recover()
        elif self.separator in _OFTEN_UNQUOTED:
            self._free_swallowed_rows()
        elif self.width > 1:
            self._refuse_swallowed_rows()
        if self.separator == NO_SEPARATOR:
            self._keep_blank_lines()
        _tidy(self.raw, self.has_spaces)
        return self.raw

    def pieces(self, edit: Edit, lines: Iterator[str]) -> Pieces:
        yield from ((line, line) for line in islice(lines, self.header_line))
        lines, sources = tee(lines)
        reader = self._reader(lines)
        titles = distinct_titles(self.raw.header)
        quoted = '(?: *"[^"]*(?:""[^"]*)*")?' if self.quote else ""
        done = 0
        for cells in reader:
            text = "".join(islice(sources, reader.line_num - done))
            done = reader.line_num
            row = dict(zip(titles, cells, strict=False)) if edit.may_concern(text) else {}
            edited = row and edit.row(row)
            if edited is GONE or edited == row:
                yield text, "" if edited is GONE else text
                continue
            written = re.findall(f"[{self.separator}]({quoted}[^{self.separator}]*)", self.separator + text)
            for place, (old, new) in enumerate(zip(cells, edited.values(), strict=False)):
                escape = '""' if self.quote and written[place].lstrip(" ").startswith('"') else '"'
                written[place] = written[place].replace(old.replace('"', escape), (new or "").replace('"', escape), 1)
            yield text, self.separator.join(written)

    def _reader(self, lines: Iterable[str], strict: bool = False) -> Any:
        quoting: Any = csv.QUOTE_MINIMAL if self.quote else csv.QUOTE_NONE
        return csv.reader(lines, delimiter=self.separator, quoting=quoting, skipinitialspace=True, strict=strict)

    def place(self, row: int) -> str:
        line, _ = next(islice(self._records(), row, None))
        return f"line {line}"

    def _error(self, line: int, problem: str) -> InputError:
        return InputError(f"{self.raw.name}, line {line}: {problem}")

    def _mark_start_and_end(self) -> None:
        """DuckDB's releases differ in how they skip blank lines and quotes, so the title and header become one line."""
        with self.path.open("r+b") as file:
            above = sum(len(file.readline()) for _ in range(self.header_line))
            file.seek(0)
            file.write(b"x" * (above - 1) + b"\n")
            tail = file.seek(max(file.seek(0, os.SEEK_END) - 2**16, 0))
            file.seek(tail + len(file.read().rstrip(b"\n")))
            file.write(f"\n{self.end_mark}\n".encode())
            file.truncate()

    def _read(self, quote: str, width: int | None = None) -> bool:
        """Whether the file could be read to its end. Only absent cells become NULL, so that short rows show."""
        self.quote = quote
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
        may_be_unquoted = self.separator in _OFTEN_UNQUOTED
        if may_be_unquoted and self._read_unquoted():
            return
        self.quote = _QUOTE
        line, problem = self._first_fault()
        if problem == _OPEN_QUOTE and may_be_unquoted and self._read(_NO_QUOTE):
            return
        if problem == _INVALID and self._read_with_spare_separators():
            return
        raise self._error(line, f"{problem} {_ADVICE}")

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
            return error.args[0], _OPEN_QUOTE
        return first_long_row or line, _INVALID

    def _first_with_cell(self, condition: str) -> tuple[int, Any] | None:
        """The first row in which a `cell` with a line break meets an SQL condition."""
        cells = ", ".join(f"c{i}" for i in range(self.width))
        matching = f"[1 FOR cell IN [{cells}] IF contains(cell, '\n') AND {condition}]"
        return self.raw.first(f"CASE WHEN contains(concat({cells}), '\n') THEN len({matching}) > 0 END")

    def _free_swallowed_rows(self) -> None:
        """A text that starts with a quote swallows the rows up to one that ends with a quote."""
        if self._first_with_cell(f"contains(cell, '{self.separator}')") and not self._read_unquoted():
            self._read(_QUOTE)

    def _refuse_swallowed_rows(self) -> None:
        """Here quotes are the rule. But if every line is a whole row without them, they were probably text."""
        inner_widths = f"[len(string_split(line, '{self.separator}')) FOR line IN string_split(cell, '\n')[2:-2]]"
        found = self._first_with_cell(f"list_contains({inner_widths}, {self.width})")
        if not found:
            return
        is_unquoted = self._read_unquoted()
        self._read(_QUOTE)
        if is_unquoted:
            raise self.raw.error(
                found[0],
                f"a quote opens here and closes some rows later, so those rows would vanish. {_ADVICE} "
                "If they are meant as one cell, save the table as JSON Lines or Parquet.",
            )

    def _keep_blank_lines(self) -> None:
        """In a table of one column a blank line is a row, which DuckDB has dropped."""
        raw = self.raw
        *column, _end_mark = ("".join(cells) for _, cells in self._records())
        raw.db.execute(f"DROP TABLE {raw.table}")
        raw.table = from_memory(raw.db, {"c0": column}, raw.name).table

    def _records(self, strict: bool = False) -> Iterator[tuple[int, list[str]]]:
        """Each record with the line on which it starts. A csv.Error holds that line."""
        with self.path.open(encoding="utf-8", newline="") as file:
            reader = self._reader(islice(file, 1, None), strict)  # the first line stands for the title and header
            line = self.header_line + 1
            try:
                for cells in reader:
                    if cells or self.separator == NO_SEPARATOR:
                        yield line, cells
                    line = self.header_line + reader.line_num + 1
            except csv.Error as error:
                if "limit" in str(error):
                    raise self._error(line, TOO_LONG) from error
                raise csv.Error(line) from error


def _tidy(raw: StagedTable, has_spaces: bool) -> None:
    """Refuse short rows, and take out what is no data. `has_spaces` says that the header reads "id, text"."""
    width = len(raw.header)
    last_named = max((i for i, cell in enumerate(raw.header) if cell), default=0)
    raw.refuse(
        f"c{last_named} IS NULL AND {raw.filled}",
        f"fewer cells than the header's {width}. Is the file cut off? Empty cells need separators too. {_ADVICE}",
    )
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
    keys = list(map(plain, raw.header))
    named = list(filter(None, keys))
    if len(named) < 2:
        return
    spellings = "|".join(r"[\W_]*".join(["", *key, ""]) for key in named[-100:])
    query = f"SELECT rowid, * FROM {raw.table} WHERE regexp_full_match(c{position}, '(?i){spellings}')"
    for row, *cells in raw.db.execute(query).fetchall():
        found = [plain(cell or "") for cell in cells]
        if found == keys:
            raw.db.execute(f"DELETE FROM {raw.table} WHERE rowid = {row}")
        elif len(set(found) & set(named)) >= max(2, len(keys) - 1):
            raise raw.error(row, "a second header with other columns. Keep the two tables in files of their own.")


def name_ends(raw: StagedTable, wanted: list[str]) -> None:
    """Give the two ends our names, unless the table has the columns that they are mapped to."""
    keys = list(map(plain, raw.header))
    pairs = (pair for start, end in ENDS for pair in ((start, end), (f"{start}id", f"{end}id")))
    pair = next((pair for pair in pairs if set(pair) <= set(keys)), None)
    if pair and not set(map(plain, wanted[2:4])) <= set(keys):
        raw.header[keys.index(pair[0])] = "follower"
        raw.header[keys.index(pair[1])] = "followee"


def has_plain_header(head: str, wanted: list[str]) -> bool:
    line, _, header = find_header(head, wanted)
    named = sum(plain(cell) in map(plain, wanted) and not re.fullmatch(f"{_NUMBERED}|.", cell) for cell in header) >= 2
    return named and not any(text.startswith(_COMMENT) for text in head.split("\n")[line - 1 :])


def edges_from_lines(db: duckdb.DuckDBPyConnection, path: Path, name: str, head: str, wanted: list[str]) -> StagedTable:
    lines = [line.strip() for line in head.split("\n") if line.strip() and not line.lstrip().startswith(_COMMENT)]
    if not lines:
        return no_rows(db, name)
    mark = next((mark for mark in "\t,;|" if mark in lines[0].partition("{")[0]), None)
    separator = rf"[ ]*[{mark}][ ]*" if mark else r"\s+"

    def pieces(edit: Edit, lines: Iterator[str]) -> Pieces:
        for line in lines:
            ends = re.split(separator, re.sub(_NO_EDGE, "", line).strip()) if edit.may_concern(line) else []
            row = {title: end.strip('"') for title, end in zip(raw.header, ends, strict=False)}
            yield line, "" if row and edit.row(row) is GONE else line

    place = partial(nth_filled_line, path, is_filled=lambda line: line != "\n")
    raw = StagedTable(db, name, ["follower", "followee"], place, pieces=pieces)
    # Each line that is not empty is one cell.
    source = """read_csv($path, columns={'line': 'VARCHAR'}, auto_detect=false, header=false, delim='\x1f', quote='',
        escape='', new_line='\\n', nullstr='\x1e', parallel=false, hive_partitioning=false, compression='none')"""
    cells = f"string_split_regex(regexp_replace(trim(line), '{_NO_EDGE}', ''), '{separator}')"
    db.execute(
        f"""CREATE TABLE {raw.table} AS SELECT trim(v[1], '"') AS c0, trim(v[2], '"') AS c1, len(v) AS cells
        FROM (SELECT {cells} AS v FROM {source})""",
        {"path": str(path)},
    )
    db.execute(f"DELETE FROM {raw.table} WHERE coalesce(c0, '') = '' AND coalesce(c1, '') = ''")
    first = [cell.strip('"') for cell in re.split(separator, lines[0])[:2]]
    (row, _) = raw.first("true") or (0, None)
    if _is_header(raw, first, row, wanted):
        raw.header = first
        db.execute(f"DELETE FROM {raw.table} WHERE rowid = {row}")
    if bad := raw.first("cells NOT BETWEEN 2 AND 4", "cells"):
        problem = f"an edge has two ids and perhaps a weight and a time, but this line has {bad[1]} cells."
        raise raw.error(bad[0], f"{problem} Write one edge a line.")
    return raw


def _is_header(raw: StagedTable, cells: list[str], row: int, wanted: list[str]) -> bool:
    if re.fullmatch(_NUMBERED, cells[0]) and raw.first(f"rowid > {row} AND regexp_full_match(c0, '{_NUMBERED}')"):
        return False  # "user1 user2" above "user2 user3" is an edge
    if {plain(cell).removesuffix("id") for cell in cells} <= {plain(name).removesuffix("id") for name in wanted}:
        return True
    if any(_HEADING.fullmatch(cell) and not re.search(r"\d", cell) for cell in cells):
        return True
    words_over_numbers = not any(cell.isdigit() for cell in cells) and raw.first(f"rowid > {row}")
    return bool(words_over_numbers) and not raw.first(f"rowid > {row} AND NOT regexp_full_match(c0 || c1, '\\d+')")
