"""Tables in JSON Lines, or saved whole as one JSON value: read their rows, or edit them and keep every other byte."""

import json
import mmap
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import chain, islice, repeat, tee
from operator import itemgetter
from pathlib import Path
from typing import Any

import duckdb

from audience_reg.data.ingest.json_text import edit_json, values_in
from audience_reg.data.ingest.tables import (
    GONE,
    NAMELESS,
    TOO_LONG,
    Edit,
    Pieces,
    StagedTable,
    all_rows,
    json_pointer,
    no_rows,
    nth_filled_line,
)
from audience_reg.data.schema import MAX_CELL, plain, plain_names
from audience_reg.errors import InputError

TASK_DATA = "data"  # Label Studio keeps the columns that it was given in a record of this name
_MOST_SHAPES = 1000
_WRAPPERS = {"data", "rows", "records", "items", "results"}


def _texts(lines: Iterator[str]) -> Iterator[tuple[int, str, bool]]:
    """Each line of JSON Lines, which alone can be larger than memory, or else the whole text.

    With each come its line number, and whether it is one line of several.
    """
    lines, ahead = tee(lines)
    start = (line.strip(" \t\r\n,") for line in islice(filter(str.strip, ahead), 2))
    whole = [line.startswith("{") and line.endswith("}") for line in start]
    del start, ahead  # or `tee` would keep every line for it
    for number, text in enumerate(lines if whole[0] else ["".join(lines)], 1):
        yield number, text, sum(whole) == 2


def _is_rows(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(row, dict) for row in value)


def rows_of(value: Any, wanted: list[str], is_a_line: bool = False) -> tuple[list[Any], Callable[[list[Any]], Any]]:
    """The rows of a JSON value, and the way from edited rows back to such a value.

    The value is a list, one of pandas's layouts, a list in a wrapper, or else a single row. A record of records is a
    table only if it is the whole file. If it `is_a_line` among others, it is a nested row.
    """
    if isinstance(value, list):
        return value, list
    single = [value], itemgetter(0)
    if not isinstance(value, dict) or isinstance(value.get("text"), str):  # whatever it holds, as Prodigy's options
        return single
    match value:
        case {"columns": list(titles), "data": list(data)} if all(
            isinstance(row, list) and len(row) == len(titles) for row in data
        ):
            index: Iterable[dict[str, Any]] = [{NAMELESS: key} for key in value.get("index") or ()] or repeat({})
            rows = [key | dict(zip(titles, row, strict=True)) for key, row in zip(index, data, strict=False)]
            return rows, partial(_as_split, value)
    names = plain_names(part for name in wanted for part in (name, name.partition(".")[0]))
    ours = [key for key in value if plain(key) in names]
    kinds = set(map(type, value.values()))
    if kinds == {dict}:
        if is_a_line:
            return single
        if not ours:
            return [{NAMELESS: key} | row for key, row in value.items()], partial(_as_indexed, value)
        if len(set(map(tuple, value.values()))) == 1:
            rows = [{NAMELESS: key} | {name: value[name][key] for name in value} for key in value[ours[0]]]
            return rows, lambda new: {name: dict(zip(value[name], _column(new, name), strict=True)) for name in value}
    if kinds == {list} and ours and len(set(map(len, value.values()))) == 1 and not _is_rows(value[ours[0]]):
        rows = [dict(zip(value, row, strict=True)) for row in zip(*value.values(), strict=True)]
        return rows, lambda new: {name: _column(new, name) for name in value}
    lists = [key for key, content in value.items() if _is_rows(content) and (content or key in _WRAPPERS)]
    match lists if len(lists) == 1 else list(_WRAPPERS.intersection(lists)):
        case [wrapper]:
            # A row may have a list of records in it, too. Then it is the row that has our columns.
            inside = names & plain_names(chain(*value[wrapper][:1]))
            if len(set(ours) - {wrapper}) < max(len(inside), 1):
                return value[wrapper], lambda new: value | {wrapper: new}
    return single


def _column(rows: list[Any], title: str) -> list[Any]:
    return [GONE if row is GONE else row[title] for row in rows]


def _as_split(value: dict[str, Any], rows: list[Any]) -> dict[str, Any]:
    data = [GONE if row is GONE else [row[title] for title in value["columns"]] for row in rows]
    return value | {"data": data} | ({"index": _column(rows, NAMELESS)} if value.get("index") else {})


def _as_indexed(value: dict[str, Any], rows: list[Any]) -> dict[str, Any]:
    pairs = zip(value, rows, strict=True)
    return {key: GONE if row is GONE else {title: row[title] for title in value[key]} for key, row in pairs}


def _pieces(wanted: list[str], edit: Edit, lines: Iterator[str]) -> Pieces:
    def edited(is_a_line: bool, value: Any) -> Any:
        rows, put_back = rows_of(value, wanted, is_a_line)
        return put_back(list(map(edit.row, rows)))

    for _, text, is_a_line in _texts(lines):
        yield text, edit_json(text, partial(edited, is_a_line)) if edit.may_concern(text) else text


def _as_lines(path: Path, name: str, wanted: list[str]) -> tuple[Path, bool]:
    """Write the file again as JSON Lines that DuckDB takes. Also says whether each row is still on its line."""
    copy = path.with_suffix(".lines")
    written = 0
    in_place = True
    # Half an emoji becomes a question mark.
    with path.open(encoding="utf-8") as source, copy.open("w", encoding="utf-8", errors="replace") as file:
        for line, text, is_a_line in _texts(source):
            counted = 0
            for start, end, value, problem in values_in(text):
                line += text.count("\n", counted, min(end, len(text.rstrip())) if problem else start)
                counted = start
                if problem:
                    raise InputError(
                        f"{name}, line {line}: not JSON ({problem}). Write one object a line, and no more."
                    )
                for row in rows_of(value, wanted, is_a_line)[0]:
                    if len(plain_row := json.dumps(row, ensure_ascii=False)) > 2 * MAX_CELL:
                        raise InputError(f"{name}, line {line}: {TOO_LONG}")
                    in_place &= row is value and line > written
                    file.write("\n" * (line - written - 1) + plain_row + "\n")
                    written = max(line, written + 1)
    return copy, in_place


def _source(path: Path) -> str:
    with path.open("rb") as file:
        layout = "array" if file.read(2**16).lstrip().startswith(b"[") else "newline_delimited"
    return f"read_json_objects($1, format='{layout}', maximum_object_size={2 * MAX_CELL}, hive_partitioning=false)"


def _shapes(db: duckdb.DuckDBPyConnection, path: Path) -> list[Any]:
    shapes = all_rows(db, f"SELECT DISTINCT json_structure(json) FROM {_source(path)}", str(path))
    return [json.loads(shape) for (shape,) in shapes]


def _plain_shapes(db: duckdb.DuckDBPyConnection, path: Path, wanted: list[str]) -> list[Any] | None:
    """The kinds of rows in a file that DuckDB can read as it is, which is several times faster."""
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
        if content.find(b": NaN") >= 0 or content.find(b'":NaN') >= 0:
            return None
    try:
        shapes = _shapes(db, path)
    except duckdb.InvalidInputException:
        return None
    # A shape is a row whose values are the names of their types, so it shows a wrapper as the row would.
    for shape in shapes:
        is_all_nested = isinstance(shape, dict) and str not in map(type, shape.values())
        if is_all_nested or rows_of(shape, wanted)[0] != [shape]:
            return None
    return shapes


def _fields(shape: dict[str, Any], depth: int = 6) -> Iterator[str]:
    """The paths to the values in a record, such as "user.id"."""
    for key, inner in shape.items():
        match inner:
            case dict() if depth:
                yield from (f"{key}.{field}" for field in _fields(inner, depth - 1))
            case str() if inner != "NULL":
                yield key


def from_json(db: duckdb.DuckDBPyConnection, path: Path, name: str, wanted: list[str]) -> StagedTable:
    shapes = _plain_shapes(db, path, wanted)
    in_place = "array" not in _source(path)
    if shapes is None:
        path, in_place = _as_lines(path, name, wanted)
        shapes = _shapes(db, path)
    if not all(isinstance(shape, dict) for shape in shapes):
        raise InputError(f"{name} holds JSON that is not an object. Write one object a row.")
    keys = sorted(set().union(*shapes))
    if not keys:
        return no_rows(db, name)
    # Keys such as "userId" and "user_id" are one column, unless some row has both.
    apart = {key for shape in shapes for key, count in Counter(map(plain, shape)).items() if count > 1}
    groups: dict[str, list[str]] = {}
    for key in keys:
        groups.setdefault(key if plain(key) in apart else plain(key), []).append(key)
    raw = StagedTable(db, name, [spellings[-1] for spellings in groups.values()])
    raw.nested = frozenset(plain(key) for shape in shapes for key in shape if not isinstance(shape[key], str))
    raw.fields = sorted({field for shape in shapes[:_MOST_SHAPES] for field in _fields(shape) if field not in shape})
    raw.pieces = partial(_pieces, wanted)
    if in_place:
        raw.place = partial(nth_filled_line, path)
    choices = (", ".join(f"v[{keys.index(key) + 1}]" for key in spellings) for spellings in groups.values())
    values = ", ".join(f"coalesce({choice}) AS c{i}" for i, choice in enumerate(choices))
    rows = f"SELECT json_extract_string(json, $2) v FROM {_source(path)}"
    parameters = [str(path), [json_pointer([key]) for key in keys]]
    db.execute(f"CREATE TABLE {raw.table} AS SELECT {values} FROM ({rows})", parameters)
    raw.add_fields(wanted)
    if "text" not in groups:
        raw.add_fields(field for field in raw.fields if field.rpartition(".")[0] == TASK_DATA)
    return raw
