"""Read who follows whom from an edge list: with or without a header, comments, weights and commas."""

import re
from itertools import islice
from pathlib import Path

import duckdb

from audience_reg.data.ingest.csv_files import find_header, from_csv
from audience_reg.data.ingest.table_files import as_utf8, from_file, head_of, is_json, kind_of, reading, unzip_one
from audience_reg.data.ingest.tables import StagedTable, new_table, no_rows
from audience_reg.data.schema import plain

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
_COMMENT = ("#", "%", "//")


def from_edges(db: duckdb.DuckDBPyConnection, path: Path, name: str, wanted: list[str], scratch: Path) -> StagedTable:
    kind = kind_of(path, name)
    copy = scratch / new_table()
    wanted = [*wanted, *(end for pair in ENDS for end in pair)]
    with reading(name):
        if kind == "zip":
            return from_edges(db, copy, f"{name}/{unzip_one(path, name, copy)}", wanted, scratch)
        if kind == "text":
            as_utf8(path, name, copy)
            if not copy.stat().st_size:
                return no_rows(db, name)
        if kind != "text" or is_json(head := head_of(copy, name)):
            raw = from_file(db, path, name, wanted, scratch)
        elif _is_csv(head, wanted):
            raw = from_csv(db, copy, name, head, wanted)
        else:
            raw = _from_lines(db, copy, name, head, wanted)
    keys = [plain(title) for title in raw.header]
    for pair in (pair for start, end in ENDS for pair in ((start, end), (f"{start}id", f"{end}id"))):
        if set(pair) <= set(keys) and not set(map(plain, wanted[2:4])) <= set(keys):
            raw.header[keys.index(pair[0])] = "follower"
            raw.header[keys.index(pair[1])] = "followee"
            break
    return raw


def _is_csv(head: str, wanted: list[str]) -> bool:
    line, _, header = find_header(head, wanted)
    named = sum(plain(cell) in map(plain, wanted) and not re.fullmatch(f"{_NUMBERED}|.", cell) for cell in header) >= 2
    return named and not any(text.startswith(_COMMENT) for text in head.split("\n")[line - 1 :])


def _from_lines(db: duckdb.DuckDBPyConnection, path: Path, name: str, head: str, wanted: list[str]) -> StagedTable:
    lines = [line.strip() for line in head.split("\n") if line.strip() and not line.lstrip().startswith(_COMMENT)]
    if not lines:
        return no_rows(db, name)
    mark = next((mark for mark in "\t,;|" if mark in lines[0].partition("{")[0]), None)
    separator = rf"[ ]*[{mark}][ ]*" if mark else r"\s+"

    def place(row: int) -> str:
        with path.open(encoding="utf-8") as file:
            filled = (number for number, line in enumerate(file, 1) if line != "\n")
            return f"line {next(islice(filled, row, None))}"

    raw = StagedTable(db, new_table(), name, ["follower", "followee"], place=place)
    # Each line that is not empty is one cell. NetworkX ends a line with a dict of the edge's data.
    source = """read_csv($path, columns={'line': 'VARCHAR'}, auto_detect=false, header=false, delim='\x1f', quote='',
        escape='', new_line='\\n', nullstr='\x1e', parallel=false, hive_partitioning=false, compression='none')"""
    cells = rf"string_split_regex(regexp_replace(trim(line), '(^|\s)(#|%|//).*|\s*\{{.*', ''), '{separator}')"
    db.execute(
        f"""CREATE TABLE {raw.table} AS SELECT trim(v[1], '"') AS c0, trim(v[2], '"') AS c1, len(v) AS cells
        FROM (SELECT {cells} AS v FROM {source})""",
        {"path": str(path)},
    )
    db.execute(f"DELETE FROM {raw.table} WHERE coalesce(c0, '') = '' AND coalesce(c1, '') = ''")
    first = [cell.strip('"') for cell in re.split(separator, lines[0])]
    (row, _) = raw.first("true") or (0, None)
    if head.startswith("%%MatrixMarket"):  # its first line is the size of the matrix
        db.execute(f"DELETE FROM {raw.table} WHERE rowid = {row}")
    elif _is_header(raw, first[:2], row, wanted):
        raw.header = first[:2]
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
