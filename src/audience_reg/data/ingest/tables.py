"""Bring one table into DuckDB without changing a value, remembering where each row came from, and out again."""

import errno
import hashlib
import json
import os
import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import duckdb
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from datasets import ClassLabel, Dataset, Features

from audience_reg.data.ingest.json_text import TOO_DEEP
from audience_reg.data.schema import MAX_CELL, REQUIRED, arrow_schema, plain
from audience_reg.errors import InputError

PART = 2**40
NAMELESS = "Unnamed: 0"  # a pandas index without a name, as pandas calls it on reading a CSV file
TOO_LONG = f"a cell is longer than the limit of {MAX_CELL // 2**20} MiB. Shorten it, or look for an unclosed quote."


def _row_number(row: int) -> str:
    return f"row {row + 1}"


@dataclass
class StagedTable:
    """A DuckDB table with columns c0, c1, ... in the order of `header`, and rows in the order of the file."""

    db: duckdb.DuckDBPyConnection
    table: str
    name: str
    header: list[str]
    place: Callable[[int], str] = _row_number
    nested: frozenset[str] = frozenset()  # plain names of columns whose text is a JSON list or object
    unreadable: frozenset[str] = frozenset()  # columns of a type that DuckDB lacks, which are left empty
    dialect: tuple[int, str, str] | None = None  # of a CSV file: the header's line, the separator and the quote
    sheet: str = ""  # of a workbook
    stored: bool = False  # whether it was part of a corpus before, so that its values are settled
    optional: bool = False  # a labels table that may be meant for other articles, or articles that need no ids
    classes: frozenset[str] = frozenset()  # names that the table itself declares to be classes
    fields: tuple[str, ...] = ()  # of a JSON file: what its records hold, such as "user.id", for messages
    derived: bool = False  # whether we made it from another table, so that its columns have our names

    def position(self, *names: str) -> int | None:
        """Where the first of these columns is that the table has."""
        titles = [plain(title) for title in self.header]
        return next((titles.index(plain(name)) for name in names if plain(name) in titles), None)

    def as_text(self, position: int) -> str:
        """SQL for a column as text, with its lists and records in JSON."""
        return f"to_json(c{position})::VARCHAR" if self.is_nested(position) else f"c{position}::VARCHAR"

    def is_nested(self, position: int) -> bool:
        """Whether a column's type is a list or a record."""
        kind = self.kind(position)
        return kind.endswith("]") or kind.startswith(("STRUCT", "MAP"))

    def add_column(self, name: str, value: str | None) -> None:
        """Give every row one value, such as the split that the file's name tells."""
        if plain(name) not in map(plain, self.header):
            self.db.execute(f"ALTER TABLE {self.table} ADD COLUMN c{len(self.header)} VARCHAR")
            self.db.execute(f"UPDATE {self.table} SET c{len(self.header)} = ?", [value])
            self.header = [*self.header, name]

    def kind(self, position: int) -> str:
        return str(self.db.sql(f"SELECT c{position} FROM {self.table}").types[0])

    @property
    def filled(self) -> str:
        """The SQL condition that a row is not blank."""
        return f"regexp_matches(concat({', '.join(f'c{i}::VARCHAR' for i in range(len(self.header)))}), '\\S')"

    def error(self, row: int, problem: str) -> InputError:
        return InputError(f"{self.name}, {self.place(row)}: {problem}")

    def first(self, condition: str, value: str = "NULL") -> tuple[int, Any] | None:
        """The first row that meets an SQL condition, and `value` there."""
        query = f"SELECT rowid, {value} FROM {self.table} WHERE {condition} ORDER BY rowid LIMIT 1"
        return first_row(self.db, query)

    def rows(self, *required: str) -> Iterator[dict[str, str]]:
        """Each row that is not blank, keyed by plain column names."""
        keys = [plain(name) for name in self.header]
        if missing := [name for name in required if plain(name) not in keys]:
            raise InputError(f'{self.name} has no column "{missing[0]}". Use the file as it is published.')
        result = self.db.cursor().execute(f"SELECT coalesce(COLUMNS(*)::VARCHAR, '') FROM {self.table}")
        while batch := result.fetchmany(2048):
            yield from (dict(zip(keys, row, strict=True)) for row in batch if any(map(str.strip, row)))


class Parts(list[StagedTable]):
    """The parts of one table. A row's `n` is its part's number times `PART`, plus its position there."""

    def place(self, n: int, seen_from: int) -> str:
        raw = self[n // PART]
        return raw.place(n % PART) + ("" if n // PART == seen_from // PART else f" of {raw.name}")

    def error(self, n: int, problem: str) -> InputError:
        return self[n // PART].error(n % PART, problem)


@contextmanager
def connect(scratch: Path) -> Iterator[duckdb.DuckDBPyConnection]:
    """A database that spills to `scratch`, so that memory does not grow with the data."""
    config: dict[str, Any] = {
        "memory_limit": "2GB",
        "threads": min(4, pa.cpu_count()),
        "temp_directory": str(scratch / "spill"),
        "autoinstall_known_extensions": False,
    }
    try:
        with duckdb.connect(config=config) as db:
            db.execute("SET GLOBAL TimeZone = 'UTC'; SET enable_progress_bar = false")
            yield db
    except (duckdb.Error, pa.ArrowException, OSError) as error:  # Arrow passes on DuckDB's errors as its own
        # DuckDB stops just short of a full disk, and calls that a lack of memory.
        if "max_temp_directory_size" in str(error):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC)) from error
        if "Out of Memory Error" in str(error):
            raise InputError(
                "The data did not fit in memory while it was read. Leave out the columns that are not needed, "
                "or split the largest table into parts."
            ) from error
        raise


def first_row(db: duckdb.DuckDBPyConnection, query: str) -> Any:
    """`fetchone` would leave the result open, and DuckDB then refuses to take another table."""
    return next(iter(db.execute(query).fetchall()), None)


def arrow_batches(db: duckdb.DuckDBPyConnection, query: str) -> pa.RecordBatchReader:
    result: Any = db.sql(query)
    return (getattr(result, "to_arrow_reader", None) or result.fetch_arrow_reader)(2**15)  # renamed in DuckDB 1.5


def new_table() -> str:
    return f"raw_{uuid.uuid4().hex}"


def no_rows(db: duckdb.DuckDBPyConnection, name: str) -> StagedTable:
    """A table without rows in a format that then names no columns. It has all that any table needs."""
    header = sorted({column for columns in REQUIRED.values() for column in columns} | {"label"})
    return from_memory(db, {column: [] for column in header}, name)


def text_array(values: list[Any]) -> pa.Array:
    """Python values as text. Going by way of a number type would round long ids."""
    texts = [value if isinstance(value, str) else None if pd.isna(value) is True else str(value) for value in values]
    try:
        return pa.array(texts, pa.large_string())
    except UnicodeEncodeError:  # half an emoji, left where a tweet was cut short
        return pa.array([text and text.encode(errors="replace") for text in texts], pa.large_string())


def is_table(data: Any) -> bool:
    return isinstance(data, Mapping | pd.DataFrame | pa.Table | Dataset)


def from_memory(db: duckdb.DuckDBPyConnection, data: Any, name: str, wanted: Sequence[str] = ()) -> StagedTable:
    """Read a dict of lists, a list of dicts, a DataFrame, an Arrow table or a Dataset."""
    try:
        if isinstance(data, Dataset):
            data = data.with_format("arrow")[:].replace_schema_metadata(data.features.arrow_schema.metadata)
        if isinstance(data, list):
            data = {key: [row.get(key) for row in data] for key in dict.fromkeys(key for row in data for key in row)}
        nested: dict[str, list[str | None]] = {}
        if isinstance(data, Mapping | pd.DataFrame):
            columns = [*_index(data), *((str(key), values) for key, values in data.items())]
            columns = [(key, list(v.values()) if isinstance(v, Mapping) else v) for key, v in columns]
            columns += _fields(dict(columns), wanted)
            nested = {key: _json(values) for key, values in columns if _is_nested(values)}
            arrays = [_column(nested.get(key, values)) for key, values in columns]
            data = pa.Table.from_arrays(arrays, [key for key, _ in columns])
        raw = from_batches(db, data.schema, data.to_batches(), name, wanted)
    except RecursionError as error:
        raise InputError(f"{name} has a value that is {TOO_DEEP}. Leave out that column.") from error
    except (pa.ArrowException, AttributeError, TypeError) as error:
        raise InputError(f"{name} is not a table ({error}). Pass a dict of equally long lists.") from error
    raw.nested |= set(map(plain, nested))
    return raw


def _index(data: Any) -> Iterator[tuple[str, Any]]:
    """The levels of a DataFrame's index, which may well hold the ids."""
    if isinstance(data, pd.DataFrame) and (data.index.name or not data.index.equals(pd.RangeIndex(len(data)))):
        for level, name in enumerate(data.index.names):
            if name not in data.columns and (name is not None or data.index.nlevels == 1):
                yield NAMELESS if name is None else str(name), data.index.get_level_values(level).to_series()


def _fields(columns: dict[str, Any], wanted: Sequence[str]) -> Iterator[tuple[str, list[Any]]]:
    """Wanted columns such as "user.id" that lie inside a column of dicts."""
    for name in dict.fromkeys(wanted):
        first, *path = name.split(".")
        if path and name not in columns and _is_nested(columns.get(first, ())):
            values = list(columns[first])
            for key in path:
                values = [value.get(key) if isinstance(value, Mapping) else None for value in values]
            if any(value is not None for value in values):
                yield name, values


_NESTED = (list, tuple, set, frozenset, dict, np.ndarray)


def _is_nested(values: Any) -> bool:
    if isinstance(values, str | pa.Array | pa.ChunkedArray) or getattr(values, "dtype", object) != object:  # noqa: E721
        return getattr(values, "ndim", 1) > 1
    return any(issubclass(kind, _NESTED) for kind in set(map(type, values)))


def _json(values: Any) -> list[str | None]:
    def simple(value: Any) -> Any:
        return value.tolist() if isinstance(value, np.ndarray | np.generic) else str(value)

    lists = (list(value) if isinstance(value, set | frozenset) else value for value in values)
    return [json.dumps(v, default=simple, skipkeys=True) if isinstance(v, _NESTED) else v for v in lists]


def _column(values: Any) -> Any:
    if isinstance(values, pa.Array | pa.ChunkedArray):
        return values
    if isinstance(values, str):
        raise TypeError("a column is one string")
    if getattr(values, "dtype", object) != object:  # noqa: E721
        return pa.array(values)
    values = list(values)
    kinds = set(map(type, values)) - {type(None)}
    return pa.array(values, pa.large_binary()) if kinds == {bytes} else text_array(values)


def _readable(db: duckdb.DuckDBPyConnection, kind: pa.DataType) -> bool:
    """Whether DuckDB takes this type. A column that we do not even use must not stop the table."""
    if pa.types.is_string(kind) or pa.types.is_large_string(kind) or pa.types.is_integer(kind):
        return True
    try:
        db.from_arrow(pa.table({"c": pa.nulls(0, kind)})).fetchall()
    except (duckdb.Error, pa.ArrowException):
        return False
    return True


def _paths(schema: pa.Schema, wanted: Sequence[str]) -> Iterator[tuple[str, int, list[int], pa.DataType]]:
    """The name, column, way into its records and type of each column, and of wanted fields such as "user.id"."""
    for i, field in enumerate(schema):
        yield NAMELESS if field.name == "__index_level_0__" else field.name, i, [], field.type
    for name in dict.fromkeys(wanted):
        kind = pa.struct(list(schema))
        path: list[int] = []
        for key in name.split(".") if name not in schema.names else ():
            if not pa.types.is_struct(kind) or (position := kind.get_field_index(key)) < 0:
                path = []
                break
            kind = kind.field(position).type
            path = [*path, position]
        if path:
            yield name, path[0], path[1:], kind


def _plain_type(kind: pa.DataType) -> pa.DataType:
    if pa.types.is_list(kind) or pa.types.is_large_list(kind) or pa.types.is_fixed_size_list(kind):
        return pa.list_(pa.float32()) if pa.types.is_float16(kind.value_type) else kind
    return pa.float32() if pa.types.is_float16(kind) else pa.string() if pa.types.is_null(kind) else kind


def from_batches(
    db: duckdb.DuckDBPyConnection,
    schema: pa.Schema,
    batches: Iterable[pa.RecordBatch],
    name: str,
    wanted: Sequence[str] = (),
) -> StagedTable:
    if not schema.names:
        raise InputError(f"{name} has no columns. Leave it out, or name its columns.")
    paths = [(title, i, path, _plain_type(kind)) for title, i, path, kind in _paths(schema, wanted)]
    odd = {title for title, _, _, kind in paths if not _readable(db, kind)}
    raw = StagedTable(db, new_table(), name, [path[0] for path in paths], unreadable=frozenset(odd))
    numbered = pa.schema([(f"c{i}", pa.string() if path[0] in odd else path[3]) for i, path in enumerate(paths)])

    def columns(batch: pa.RecordBatch) -> Iterator[pa.Array]:
        for title, column, path, kind in paths:
            values = pc.struct_field(batch[column], path) if path else batch[column]
            yield pa.nulls(len(batch), pa.string()) if title in odd else values.cast(kind)

    renamed = (pa.record_batch(list(columns(batch)), schema=numbered) for batch in batches)
    db.register("incoming", pa.RecordBatchReader.from_batches(numbered, renamed))
    features = Features.from_arrow_schema(schema) if b"huggingface" in (schema.metadata or {}) else {}
    values = []
    parameters = []
    for i, title in enumerate(raw.header):
        value = f"c{i}"
        feature = features.get(title)
        each = feature[0] if isinstance(feature, list) else getattr(feature, "feature", feature)
        if isinstance(each, ClassLabel):
            # -1, unlabelled, finds nothing.
            one = "(?::VARCHAR[])[greatest({}, -1) + 1]"
            value = f"if({value} NOTNULL, {one.format(value)}, NULL)"
            value = value if each is feature else f"[{one.format('k')} FOR k IN c{i}]"
            parameters.append(each.names)
            raw.classes |= set(each.names)
        values.append(f"{value} AS c{i}")
    for index in (schema.pandas_metadata or {}).get("index_columns", []):
        # pandas keeps an evenly spaced index in the metadata alone.
        if isinstance(index, dict) and (index["name"] or (index["start"], index["step"]) != (0, 1)):
            title = NAMELESS if index["name"] is None else str(index["name"])
            if title not in raw.header:
                counted = f"{int(index['start'])} + {int(index['step'])} * (row_number() OVER () - 1)"
                values.append(f"{counted} AS c{len(raw.header)}")
                raw.header.append(title)
    db.execute(f"CREATE TABLE {raw.table} AS SELECT {', '.join(values)} FROM incoming", parameters)
    db.unregister("incoming")
    return raw


def write_table(db: duckdb.DuckDBPyConnection, query: str, names: list[str], path: Path) -> bytes:
    """Returns a digest of the content. Checkpoints store it, so the same content must always give the same digest."""
    schema = arrow_schema(names)
    # One digest for each column's sizes and one for its bytes, so that batch borders do not matter.
    digests = [(hashlib.sha256(name.encode()), hashlib.sha256()) for name in names]
    with pa.OSFile(str(path), "wb") as file, pa.ipc.new_stream(file, schema) as writer:
        for batch in arrow_batches(db, query):
            batch = batch.select(names).cast(schema)
            writer.write_batch(batch)
            for column, (sizes, content) in zip(batch.columns, digests, strict=True):
                if pa.types.is_list(column.type):
                    content.update("".join(map(json.dumps, column.to_pylist())).encode())
                elif column.type == pa.float64():
                    sizes.update(column.fill_null(float("inf")).to_numpy())
                elif column.type == pa.string():
                    lengths = pc.binary_length(column).fill_null(-1).to_numpy()
                    sizes.update(lengths)
                    content.update(memoryview(column.buffers()[2] or b"")[: lengths.clip(0).sum()])
                else:
                    sizes.update(column.cast(pa.int64()).fill_null(-(2**63)).to_numpy())
    return b"".join(digest.digest() for pair in digests for digest in pair)
