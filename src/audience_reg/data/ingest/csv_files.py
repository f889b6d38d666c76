"""CSV files and edge lists as people really save them: read their rows, or edit them and keep every other byte."""

import csv
import os
import re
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
    nth_filled_line,
)
from audience_reg.data.schema import MAX_CELL, plain, plain_names
from audience_reg.errors import InputError

NO_SEPARATOR = "\x1f"
MAX_COLUMNS = 4000
_QUOTE = '"'
_NO_QUOTE = ""
_OFTEN_UNQUOTED = "\t|"  # files with these separators often give quotes no meaning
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
_HEADING = re.compile(r"(?i)follow\D*|friends?|users?|accounts?|nodes?|text|weight|id|\D*[_ ]id")
_NUMBERED = r"(?i)(user|node|id)_?\d+"
_NO_EDGE = r"(^|\s)(#|%|//).*|\s*\{.*"  # a comment, or the dict of data with which NetworkX ends a line
_COMMENT = ("#", "%", "//")


def find_header(head: str, wanted: list[str]) -> tuple[int, str, list[str]]:
    """The line number, separator and cells of the first line that names the most wanted columns."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_CELL))
    names = plain_names(wanted)
    options = [
        (number, separator, next(csv.reader([line], delimiter=separator, skipinitialspace=True)))
        for number, line in enumerate(head.split("\n")[:30], 1)
        for separator in f"{NO_SEPARATOR},;\t|"  # the first wins if there is one column
        if plain(line)
    ]

    def merit(option: tuple[int, str, list[str]]) -> tuple[int, int, int]:
        number, _, cells = option
        return len(names & plain_names(cells)), -number, len(cells)

    return max(options, key=merit, default=(1, ",", [""]))


class CsvFile(StagedTable):
    """Read from a scratch copy in UTF-8 with Unix line ends, which starts with `head`. The copy is changed.

    DuckDB does the loading. The csv module finds the line of a fault, and edits the original's rows.
    """

    def __init__(self, db: duckdb.DuckDBPyConnection, path: Path, name: str, head: str, wanted: list[str]) -> None:
        self.path = path
        self.header_line, self.separator, header = find_header(head, wanted)
        self.width = len(header)
        super().__init__(db, name, list(map(str.strip, header)), self._line_of, is_csv=True, pieces=self._pieces)
        if self.width > MAX_COLUMNS:
            problem = f"the header has more than {MAX_COLUMNS:,} columns, the limit. Save only those that are needed."
            raise self._error_on(self.header_line, problem)
        self._mark_start_and_end()
        if not self._read(_QUOTE):
            self._recover()
        elif self.width > 1:
            self._look_for_swallowed_rows()
        if self.separator == NO_SEPARATOR:
            self._keep_blank_lines()
        elif self.width > 1:
            self._tidy(head.split("\n")[self.header_line - 1])

    def _pieces(self, edit: Edit, lines: Iterator[str]) -> Pieces:
        yield from ((line, line) for line in islice(lines, self.header_line))
        lines, sources = tee(lines)
        reader = self._reader(lines)
        titles = distinct_titles(self.header)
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

    def _records(self, strict: bool = False) -> Iterator[tuple[int, list[str]]]:
        """Each record with the line on which it starts. One whose quote is not closed is the last, and has no cells."""
        with self.path.open(encoding="utf-8", newline="") as file:
            reader = self._reader(islice(file, 1, None), strict)  # the first line stands for the title and header
            line = self.header_line + 1
            try:
                for cells in reader:
                    if cells or self.separator == NO_SEPARATOR:
                        yield line, cells or [""]
                    line = self.header_line + reader.line_num + 1
            except csv.Error as error:
                if "limit" in str(error):
                    raise self._error_on(line, TOO_LONG) from error
                yield line, []

    def _line_of(self, row: int) -> str:
        line, _ = next(islice(self._records(), row, None))
        return f"line {line}"

    def _error_on(self, line: int, problem: str) -> InputError:
        return InputError(f"{self.name}, line {line}: {problem}")

    def _mark_start_and_end(self) -> None:
        """DuckDB's releases differ in how they skip blank lines and quotes, so the title and header become one line.

        It also lets an unclosed quote swallow the rest in silence. A last row with the table's name shows that.
        """
        with self.path.open("r+b") as file:
            above = sum(map(len, islice(file, self.header_line)))
            file.seek(0)
            file.write(b"x" * (above - 1) + b"\n")
            tail = file.seek(max(file.seek(0, os.SEEK_END) - 2**16, 0))
            file.seek(tail + len(file.read().rstrip(b"\n")))
            file.write(f"\n{self.table}\n".encode())
            file.truncate()

    def _read(self, quote: str, width: int | None = None) -> bool:
        """Whether the file could be read to its end. Only absent cells become NULL, so that short rows show."""
        self.quote = quote
        width = width or self.width
        columns = {f"c{i}": "VARCHAR" for i in range(width + 1)}  # one to spare, so that long rows show
        try:
            self.db.execute(
                f"""CREATE OR REPLACE TABLE {self.table} AS FROM read_csv($1, columns={columns}, auto_detect=false,
                header=false, skip=1, delim=$2, quote=$3, escape=$3, new_line='\\n',
                nullstr='never-{self.table}', null_padding=true, parallel=false, hive_partitioning=false,
                compression='none', max_line_size={2 * MAX_CELL}, buffer_size={4 * MAX_CELL})""",
                [str(self.path), self.separator, quote],
            )
        except duckdb.InvalidInputException:
            return False
        if self.first(f"c{width} NOTNULL AND (c{width} <> '' OR {self.filled})"):
            return False
        for spare in list(columns)[self.width :]:
            self.db.execute(f"ALTER TABLE {self.table} DROP COLUMN {spare}")
        return self.delete(f"c0 = '{self.table}'") == 1

    def _read_unquoted(self) -> bool:
        """Whether, with quotes taken for text, every line is one whole row."""
        return self._read(_NO_QUOTE) and not self.first(f"c{self.width - 1} IS NULL AND {self.filled}")

    def _recover(self) -> None:
        """The file is not plain CSV. Read it in the one other way that fits it, or else name the fault."""
        may_be_unquoted = self.separator in _OFTEN_UNQUOTED
        if may_be_unquoted and self._read_unquoted():
            return
        self.quote = _QUOTE
        widths = set()
        long_rows = []
        for line, cells in self._records(strict=True):
            if not cells:
                if may_be_unquoted and self._read(_NO_QUOTE):
                    return
                raise self._error_on(line, f"a quote is not closed where its cell ends. {_ADVICE}")
            if any(cells[self.width :]):
                raise self._error_on(line, f"{len(cells)} cells, but the header has {self.width}. {_ADVICE}")
            if any(cells) and list(map(str.strip, cells)) not in (self.header, [self.table]):
                widths.add(len(cells))
            if len(cells) > self.width:
                long_rows.append(line)
        # All rows may end in the same empty cells. If only some do, a separator in their text has moved cells.
        if len(widths) != 1 or not self._read(_QUOTE, *widths):
            raise self._error_on(min(long_rows, default=line), f"{_INVALID} {_ADVICE}")

    def _look_for_swallowed_rows(self) -> None:
        """A text that starts with a quote swallows the rows up to one that ends with a quote.

        That is what happened if every line is a whole row without quotes. Where quotes are the rule, it is refused.
        """
        may_be_unquoted = self.separator in _OFTEN_UNQUOTED
        inner_widths = f"[len(string_split(line, '{self.separator}')) FOR line IN string_split(cell, '\n')[2:-2]]"
        sign = f"'{self.separator}' IN cell" if may_be_unquoted else f"list_contains({inner_widths}, {self.width})"
        cells = ", ".join(f"c{i}" for i in range(self.width))
        matching = f"[1 FOR cell IN [{cells}] IF contains(cell, '\n') AND {sign}]"
        found = self.first(f"CASE WHEN contains(concat({cells}), '\n') THEN len({matching}) > 0 END")
        if found and not self._read_unquoted():
            self._read(_QUOTE)
        elif found and not may_be_unquoted:
            self.quote = _QUOTE  # to count the rows as they were found
            raise self.error(
                found[0],
                f"a quote opens here and closes some rows later, so those rows would vanish. {_ADVICE} "
                "If they are meant as one cell, save the table as JSON Lines or Parquet.",
            )

    def _keep_blank_lines(self) -> None:
        """In a table of one column a blank line is a row, which DuckDB has dropped."""
        *column, _end_mark = (cells[0] for _, cells in self._records())
        self.db.execute(f"DROP TABLE {self.table}")
        self.table = from_memory(self.db, column, self.name).table

    def _tidy(self, header_text: str) -> None:
        """Refuse short rows, and take out what is no data: spaces after the separators, blank lines, more headers."""
        last_named = max((i for i, cell in enumerate(self.header) if cell), default=0)
        self.refuse(
            f"c{last_named} IS NULL AND {self.filled}",
            f"fewer cells than the header's {self.width}. Is the file cut off? Empty cells need separators too. "
            f"{_ADVICE}",
        )
        if header_text.count(f"{self.separator} ") == self.width - 1:  # as in "id, text"
            trimmed = ", ".join(f"c{i} = ltrim(c{i})" for i in range(self.width))
            self.db.execute(f"UPDATE {self.table} SET {trimmed}")
        self.delete(f"c1 IS NULL AND NOT {self.filled}")  # a line of spaces
        self._drop_repeated_headers(last_named)
        self.header[0] = self.header[0] or NAMELESS

    def _drop_repeated_headers(self, position: int) -> None:
        """Files that were strung together each bring their header."""
        keys = list(map(plain, self.header))
        named = list(filter(None, keys))
        if len(named) < 2:
            return
        spellings = "|".join(r"[\W_]*".join(["", *key, ""]) for key in named[-100:])
        for row, *cells in self.select("rowid, *", f"regexp_full_match(c{position}, '(?i){spellings}')"):
            found = [plain(cell or "") for cell in cells]
            if found == keys:
                self.delete(f"rowid = {row}")
            elif len(set(found).intersection(named)) >= max(2, len(keys) - 1):
                raise self.error(row, "a second header with other columns. Keep the two tables in files of their own.")


def name_ends(raw: StagedTable, wanted: list[str]) -> None:
    """Give the two ends our names, unless the table has the columns that they are mapped to."""
    ours, theirs = wanted[:2], wanted[2:4]
    for start, end in ENDS:
        for pair in ((start, end), (f"{start}id", f"{end}id")):
            if raw.has(*pair) and not raw.has(*theirs):
                renamed = dict(zip(pair, ours, strict=True))
                raw.header = [renamed.get(plain(title), title) for title in raw.header]
                return


def has_plain_header(head: str, wanted: list[str]) -> bool:
    line, _, header = find_header(head, wanted)
    named = sum(plain(cell) in plain_names(wanted) and not re.fullmatch(f"{_NUMBERED}|.", cell) for cell in header) >= 2
    return named and not any(text.startswith(_COMMENT) for text in head.split("\n")[line - 1 :])


def edges_from_lines(db: duckdb.DuckDBPyConnection, path: Path, name: str, head: str, wanted: list[str]) -> StagedTable:
    first_line = next((line for line in map(str.strip, head.split("\n")) if line and not line.startswith(_COMMENT)), "")
    separator = next((f" *[{mark}] *" for mark in "\t,;|" if mark in first_line.partition("{")[0]), r"\s+")

    def pieces(edit: Edit, lines: Iterator[str]) -> Pieces:
        for line in lines:
            ends = re.split(separator, re.sub(_NO_EDGE, "", line).strip()) if edit.may_concern(line) else []
            row = {title: end.strip('"') for title, end in zip(raw.header, ends, strict=False)}
            yield line, "" if row and edit.row(row) is GONE else line

    place = partial(nth_filled_line, path, is_filled=lambda line: line != "\n")
    raw = StagedTable(db, name, ["follower", "followee"], place, pieces=pieces)
    # Each line that is not empty is one cell.
    source = """read_csv(?, columns={'line': 'VARCHAR'}, auto_detect=false, header=false, delim='\x1f', quote='',
        escape='', new_line='\\n', nullstr='\x1e', parallel=false, hive_partitioning=false, compression='none')"""
    cells = f"string_split_regex(regexp_replace(trim(line), '{_NO_EDGE}', ''), '{separator}')"
    db.execute(
        f"""CREATE TABLE {raw.table} AS SELECT trim(v[1], '"') AS c0, trim(v[2], '"') AS c1, len(v) AS cells
        FROM (SELECT {cells} AS v FROM {source})""",
        [str(path)],
    )
    raw.delete("coalesce(c0, '') = '' AND coalesce(c1, '') = ''")
    first = raw.first("true", "[c0, c1][:cells]")
    if first and _is_header(raw, *first, wanted):
        row, raw.header = first
        raw.delete(f"rowid = {row}")
    raw.refuse(
        "cells NOT BETWEEN 2 AND 4",
        "an edge has two ids and perhaps a weight and a time, but this line has {} cells. Write one edge a line.",
        "cells",
    )
    return raw


def _is_header(raw: StagedTable, row: int, cells: list[str], wanted: list[str]) -> bool:
    below = f"rowid > {row}"
    if re.fullmatch(_NUMBERED, cells[0]) and raw.first(f"{below} AND regexp_full_match(c0, '{_NUMBERED}')"):
        return False  # "user1 user2" above "user2 user3" is an edge
    if {plain(cell).removesuffix("id") for cell in cells} <= {plain(name).removesuffix("id") for name in wanted}:
        return True
    if any(map(_HEADING.fullmatch, cells)):
        return True
    are_words = not any(map(str.isdigit, cells))
    return bool(are_words and raw.first(below) and not raw.first(f"{below} AND c0 || c1 NOT SIMILAR TO '\\d+'"))
