"""Read JSON Lines, and the layouts in which a whole table is saved as one JSON value."""

import json
import mmap
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any

import duckdb

from audience_reg.data.ingest.json_text import values_in
from audience_reg.data.ingest.tables import NAMELESS, TOO_LONG, StagedTable, new_table, no_rows
from audience_reg.data.schema import MAX_CELL, plain
from audience_reg.errors import InputError

TASK_DATA = "data"  # Label Studio keeps the columns that it was given in a record of this name
_MOST_SHAPES = 1000
_WRAPPERS = ("data", "rows", "records", "items", "results")


def decode_values(text: str, name: str, line: int) -> Iterator[tuple[int, Any]]:
    """Each value in a text that starts on `line`, and the line on which the value starts."""
    counted = 0
    for found in values_in(text):
        if found.problem:
            line += text.count("\n", counted, min(found.end, len(text.rstrip())))
            raise InputError(f"{name}, line {line}: not JSON ({found.problem}). Write one object a line, and no more.")
        line += text.count("\n", counted, found.start)
        counted = found.start
        yield line, found.value


def _json_values(path: Path, name: str) -> Iterator[tuple[int, Any]]:
    """Each value at the top of a UTF-8 file, and the line on which it starts."""
    with path.open(encoding="utf-8") as file:
        first = next(filter(str.strip, file), "").strip(" \t\n,")
        file.seek(0)
        # Only JSON Lines can be larger than memory.
        pieces = enumerate(file, 1) if first.startswith("{") and first.endswith("}") else [(1, file.read())]
        for line, text in pieces:
            yield from decode_values(text, name, line)


def _is_rows(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(row, dict) for row in value)


def has_several_lines(path: Path) -> bool:
    """Whether a UTF-8 file is JSON Lines with two objects or more."""
    with path.open(encoding="utf-8") as file:
        start = [line.strip(" \t\n,") for line in islice(filter(str.strip, file), 2)]
    return sum(line.startswith("{") and line.endswith("}") for line in start) == 2


def rows_of(value: Any, wanted: list[str], *, is_a_line: bool = False) -> list[Any]:
    """The rows of a JSON value: a list, one of pandas's layouts, a list in a wrapper, or else a single row.

    A record of records is a table only if it is the whole file. If it `is_a_line` among others, it is a nested row.
    """
    if not isinstance(value, dict) or not value:
        return value if isinstance(value, list) else [value]
    if isinstance(value.get("text"), str):  # whatever lists it holds, such as Prodigy's options and tokens
        return [value]
    names = {plain(name) for name in wanted} | {plain(name.partition(".")[0]) for name in wanted}
    ours = [key for key in value if plain(key) in names]
    kinds = set(map(type, value.values()))
    if kinds == {dict} and is_a_line:
        return [value]
    if isinstance(value.get("columns"), list) and isinstance(data := value.get("data"), list):
        index = [{NAMELESS: key} for key in value.get("index") or ()] or [{}] * len(data)
        if all(isinstance(row, list) and len(row) == len(value["columns"]) for row in data):
            return [key | dict(zip(value["columns"], row, strict=True)) for key, row in zip(index, data, strict=False)]
    if kinds == {dict} and ours and len({tuple(column) for column in value.values()}) == 1:
        return [{NAMELESS: key} | {name: value[name][key] for name in value} for key in value[ours[0]]]
    if kinds == {list} and ours and len(set(map(len, value.values()))) == 1 and not _is_rows(value[ours[0]]):
        return [dict(zip(value, row, strict=True)) for row in zip(*value.values(), strict=True)]
    if kinds == {dict} and not ours:
        return [{NAMELESS: key} | row for key, row in value.items()]
    lists = [key for key in value if _is_rows(value[key]) and (value[key] or key in _WRAPPERS)]
    if len(lists) > 1:
        lists = [key for key in lists if key in _WRAPPERS]
    # A row may have a list of records in it, too. Then it is the row that has our columns.
    if len(lists) == 1 and len(set(ours) - set(lists)) < max(
        len(names & set(map(plain, [*value[lists[0]], {}][0]))), 1
    ):
        return value[lists[0]]
    return [value]


def _as_lines(path: Path, name: str, wanted: list[str]) -> tuple[Path, bool]:
    """Write the file again as JSON Lines that DuckDB takes. Also says whether each row is still on its line."""
    copy = path.with_suffix(".lines")
    written = 0
    in_place = True
    is_a_line = has_several_lines(path)
    with copy.open("w", encoding="utf-8", errors="replace") as file:  # half an emoji becomes a question mark
        for line, value in _json_values(path, name):
            for row in rows_of(value, wanted, is_a_line=is_a_line):
                if len(text := json.dumps(row, ensure_ascii=False)) > 2 * MAX_CELL:
                    raise InputError(f"{name}, line {line}: {TOO_LONG}")
                in_place &= row is value and line > written
                file.write("\n" * max(line - written - 1, 0) + text + "\n")
                written = max(line, written + 1)
    return copy, in_place


def _source(path: Path) -> str:
    with path.open("rb") as file:
        layout = "array" if file.read(2**16).lstrip().startswith(b"[") else "newline_delimited"
    return f"read_json_objects($path, format='{layout}', maximum_object_size={2 * MAX_CELL}, hive_partitioning=false)"


def _shapes(db: duckdb.DuckDBPyConnection, path: Path) -> list[Any]:
    query = f"SELECT DISTINCT json_structure(json) FROM {_source(path)}"
    return [json.loads(shape) for (shape,) in db.execute(query, {"path": str(path)}).fetchall()]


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
    return shapes if all(rows_of(shape, wanted) == [shape] and not _all_lists(shape) for shape in shapes) else None


def _all_lists(shape: Any) -> bool:
    return isinstance(shape, dict) and not any(isinstance(kind, str) for kind in shape.values())


def _at(shape: Any, path: list[str]) -> Any:
    for key in path:
        if isinstance(shape, list) and key.isdigit():
            shape = next(iter(shape), None)  # the shape of a list has one item, which stands for all
        else:
            shape = shape.get(key) if isinstance(shape, dict) else None
    return shape


def _fields(shape: dict[str, Any], depth: int = 6) -> Iterator[str]:
    """The paths to the values in a record, such as "user.id"."""
    for key, inner in shape.items():
        if isinstance(inner, dict) and depth:
            yield from (f"{key}.{field}" for field in _fields(inner, depth - 1))
        elif isinstance(inner, str) and inner != "NULL":
            yield key


def from_json(db: duckdb.DuckDBPyConnection, path: Path, name: str, wanted: list[str]) -> StagedTable:
    shapes = _plain_shapes(db, path, wanted)
    in_place = "array" not in _source(path)
    if shapes is None:
        path, in_place = _as_lines(path, name, wanted)
        shapes = _shapes(db, path)
    if not all(isinstance(shape, dict) for shape in shapes):
        raise InputError(f"{name} holds JSON that is not an object. Write one object a row.")
    keys = sorted({key for shape in shapes for key in shape})
    if not keys:
        return no_rows(db, name)
    # Keys such as "userId" and "user_id" are one column, unless some row has both.
    apart = {plain(key) for shape in shapes for key in _alike(shape)}
    groups: dict[str, list[str]] = {}
    for key in keys:
        groups.setdefault(key if plain(key) in apart else plain(key), []).append(key)
    columns = {spellings[-1]: [[key] for key in spellings] for spellings in groups.values()}
    fields = sorted({field for shape in shapes[:_MOST_SHAPES] for field in _fields(shape) if field not in shape})
    own = [] if "text" in groups else [field for field in fields if field.rpartition(".")[0] == TASK_DATA]
    for field in dict.fromkeys([*wanted, *own]):
        if "." in field and any(_at(shape, field.split(".")) for shape in shapes):
            columns.setdefault(field, []).append(field.split("."))
    paths = [path for found in columns.values() for path in found]
    nested = (c for c in columns for p in columns[c] for shape in shapes if isinstance(_at(shape, p), list | dict))
    raw = StagedTable(db, new_table(), name, list(columns), nested=frozenset(map(plain, nested)), fields=tuple(fields))

    def place(row: int) -> str:
        with path.open(encoding="utf-8") as file:
            return f"line {next(islice((number for number, line in enumerate(file, 1) if line.strip()), row, None))}"

    if in_place:
        raw.place = place
    pointers = ["".join("/" + key.replace("~", "~0").replace("/", "~1") for key in path) for path in paths]
    choices = (", ".join(f"v[{paths.index(path) + 1}]" for path in found) for found in columns.values())
    values = ", ".join(f"coalesce({choice}) AS c{i}" for i, choice in enumerate(choices))
    rows = f"SELECT json_extract_string(json, $keys) v FROM {_source(path)}"
    db.execute(f"CREATE TABLE {raw.table} AS SELECT {values} FROM ({rows})", {"path": str(path), "keys": pointers})
    return raw


def _alike(shape: dict[str, Any]) -> Iterator[str]:
    seen: dict[str, str] = {}
    return (key for key in shape if seen.setdefault(plain(key), key) != key)
