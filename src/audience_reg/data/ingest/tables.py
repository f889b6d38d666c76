"""Bring one table into DuckDB without changing a value, remembering where each row came from, and out again."""

import errno
import hashlib
import json
import os
import re
import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import chain, count, islice
from pathlib import Path
from types import NoneType
from typing import Any, NamedTuple, TypeAlias

import duckdb
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from datasets import ClassLabel, Dataset, Features

from audience_reg.data.ingest.files import TOO_DEEP
from audience_reg.data.schema import MAX_CELL, REQUIRED, arrow_schema, plain, plain_names
from audience_reg.data.values import as_list
from audience_reg.errors import InputError
from audience_reg.parallel import thread_count

PART = 2**40
_NESTED = (list, tuple, set, frozenset, dict, np.ndarray)
NAMELESS = "Unnamed: 0"  # a pandas index without a name, as pandas calls it on reading a CSV file
TOO_LONG = f"a cell is longer than the limit of {MAX_CELL // 2**20} MiB. Shorten it, or look for an unclosed quote."


GONE: Any = object()  # in an edited value, stands where a row, an item or a member is to be taken out
Pieces: TypeAlias = Iterator[tuple[str, str]]  # each stretch of a text, as it was and as it will be


def new_table() -> str:
    return f"raw_{uuid.uuid4().hex}"


class Edit(NamedTuple):
    """How to change a table's rows."""

    may_concern: Callable[[str], bool]  # a quick test of a row's source, which most rows fail
    row: Callable[[dict[str, Any]], Any]  # the new row, or GONE


@dataclass(eq=False)
class StagedTable:
    """A DuckDB table with columns c0, c1, ... in the order of `header`, and rows in the order of the file."""

    db: duckdb.DuckDBPyConnection
    name: str
    header: list[str]
    place: Callable[[int], str] = lambda row: f"row {row + 1}"
    table: str = field(default_factory=new_table)
    file: str = ""  # the name of the file that it was read from, if any
    nested: frozenset[str] = frozenset()  # plain names of the columns that hold lists or records, perhaps as JSON
    unreadable: frozenset[str] = frozenset()  # columns of a type that DuckDB lacks, which are left empty
    is_csv: bool = False  # or a sheet of a workbook
    is_workbook: bool = False
    encoding: str = "utf-8"
    pieces: Callable[[Edit, Iterator[str]], Pieces] | None = None  # edits the lines of the text file that it came from
    stored: bool = False  # whether it was part of a corpus before, so that its values are settled
    optional: bool = False  # a labels table that may be meant for other articles, or articles that need no ids
    classes: frozenset[str] = frozenset()  # names that the table itself declares to be classes
    fields: Sequence[str] = ()  # of a JSON file: what its records hold, such as "user.id", for messages
    derived: bool = False  # whether we made it from another table, so that its columns have our names

    def position(self, *names: str) -> int | None:
        """Where the first of these columns is that the table has."""
        titles = list(map(plain, self.header))
        return next((titles.index(name) for name in map(plain, names) if name in titles), None)

    def has(self, *names: str) -> bool:
        """Whether the table has all of these columns."""
        return plain_names(names) <= plain_names(self.header)

    def kind(self, position: int) -> str:
        return str(self.db.sql(f"SELECT c{position} FROM {self.table}").types[0])

    def as_text(self, position: int) -> str:
        """SQL for a column as text, with its lists and records in JSON."""
        is_typed = re.search(r"^(STRUCT|MAP)|\]$", self.kind(position))
        return f"to_json(c{position})::VARCHAR" if is_typed else f"c{position}::VARCHAR"

    def text(self, *names: str) -> str:
        """`as_text` for the first of these columns that the table has, or NULL if it has none."""
        position = self.position(*names)
        return "NULL" if position is None else self.as_text(position)

    @property
    def filled(self) -> str:
        """The SQL condition that a row is not blank."""
        return f"regexp_matches(concat({', '.join(f'c{i}::VARCHAR' for i in range(len(self.header)))}), '\\S')"

    def select(self, values: str, condition: str = "true", *parameters: object) -> list[Any]:
        return all_rows(self.db, f"SELECT {values} FROM {self.table} WHERE {condition}", *parameters)

    def first(self, condition: str, value: str = "NULL") -> tuple[int, Any] | None:
        """The first row that meets an SQL condition, and `value` there."""
        return next(iter(self.select(f"rowid, {value}", f"{condition} ORDER BY rowid LIMIT 1")), None)

    def delete(self, condition: str) -> int:
        return scalar(self.db, f"DELETE FROM {self.table} WHERE {condition}")

    def error(self, row: int, problem: str) -> InputError:
        return InputError(f"{self.name}, {self.place(row)}: {problem}")

    def refuse(self, condition: str, problem: str, value: str = "NULL") -> None:
        """Raise an error at the first row that meets an SQL condition. Its `value` takes the place of "{}"."""
        if bad := self.first(condition, value):
            raise self.error(bad[0], problem.replace("{}", str(bad[1])[:40]))

    def add_column(self, name: str, expression: str, *parameters: object) -> int:
        """Add a column of text, and give its position."""
        position = len(self.header)
        self.db.execute(f"ALTER TABLE {self.table} ADD COLUMN c{position} VARCHAR")
        self.db.execute(f"UPDATE {self.table} SET c{position} = {expression}", parameters)
        self.header.append(name)
        return position

    def fill_in(self, name: str, value: str | None) -> None:
        """Give every row a value that the file's name tells, unless the table has such a column."""
        if not self.has(name):
            self.add_column(name, "?", value)

    def add_fields(self, wanted: Iterable[str]) -> None:
        """Make a column of each wanted field, such as "user.id" or "links.0.url", that a column of JSON holds."""
        for name in wanted:
            holder, *keys = name.split(".")
            if not keys or name in self.header or plain(holder) not in self.nested:
                continue
            record = f"try_cast(c{self.position(holder)} AS JSON)"
            pointer = json_pointer(keys)
            kinds = set(chain(*self.select(f"DISTINCT json_type({record}, ?)", "true", pointer)))
            if any(kinds):
                self.add_column(name, f"nullif(json_extract_string({record}, ?), 'NaN')", pointer)
            if kinds & {"OBJECT", "ARRAY"}:
                self.nested |= {plain(name)}


class Parts(list[StagedTable]):
    """The tables that a corpus is made from. A row's `n` is its table's number times `PART`, plus its place there."""

    def error(self, n: int, problem: str) -> InputError:
        return self[n // PART].error(n % PART, problem)


@contextmanager
def connect(scratch: Path) -> Iterator[duckdb.DuckDBPyConnection]:
    """A database that spills to `scratch`, so that memory does not grow with the data."""
    config: dict[str, Any] = {
        "memory_limit": "2GB",
        "threads": min(4, thread_count()),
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


def all_rows(db: duckdb.DuckDBPyConnection, query: str, *parameters: object) -> list[Any]:
    """`fetchone` would leave the result open, and DuckDB then refuses to take another table."""
    return db.execute(query, parameters).fetchall()


def scalar(db: duckdb.DuckDBPyConnection, query: str) -> Any:
    """The value that a query gives, or the number of rows that a statement changes."""
    return all_rows(db, query)[0][0]


def register(db: duckdb.DuckDBPyConnection, name: str, rows: Iterable[tuple[Any, ...]], **kinds: str) -> None:
    """Let queries read rows from Python as the table `name`. `kinds` has Arrow's type for each column."""
    db.register(name, pa.Table.from_struct_array(pa.array(list(rows), pa.struct(kinds.items()))))


def arrow_batches(db: duckdb.DuckDBPyConnection, query: str) -> pa.RecordBatchReader:
    result: Any = db.sql(query)
    return (getattr(result, "to_arrow_reader", None) or result.fetch_arrow_reader)(2**15)  # renamed in DuckDB 1.5


def nth_filled_line(path: Path, row: int, is_filled: Callable[[str], Any] = str.strip) -> str:
    """The place of a row in a file that has one a line."""
    with path.open(encoding="utf-8") as file:
        return f"line {next(islice((number for number, line in enumerate(file, 1) if is_filled(line)), row, None))}"


def distinct_titles(header: list[str]) -> list[str]:
    return [f"{title} {place}" if title in header[:place] else title for place, title in enumerate(header)]


def json_pointer(keys: list[str]) -> str:
    return "".join("/" + key.replace("~", "~0").replace("/", "~1") for key in keys)


def no_rows(db: duckdb.DuckDBPyConnection, name: str) -> StagedTable:
    """A table without rows in a format that then names no columns. It has all that any table needs."""
    return from_memory(db, dict.fromkeys(chain(*REQUIRED.values(), ["label"]), ()), name)


def _columns_of(data: Any) -> Iterable[tuple[Any, Any]]:
    """The name and values of each column. Bare texts are the column "text"."""
    match data:
        case pd.Series():
            return _columns_of(data.to_frame("text"))
        case pd.DataFrame(index=index) if index.name or not index.equals(pd.RangeIndex(len(data))):
            levels = index.to_frame().rename(columns={0: NAMELESS})  # they may well hold the ids
            return chain(levels.drop(columns=data.columns, errors="ignore").items(), data.items())
        case pd.DataFrame() | Mapping():
            return data.items()
    rows = as_list(data)
    if not rows or not all(isinstance(row, Mapping) for row in rows):
        return [("text", rows)]
    return [(key, [row.get(key) for row in rows]) for key in dict.fromkeys(chain.from_iterable(rows))]


def from_memory(db: duckdb.DuckDBPyConnection, data: Any, name: str, wanted: Sequence[str] = ()) -> StagedTable:
    """Read a dict of lists, a list of dicts or of texts, a DataFrame, an Arrow table or a Dataset."""
    in_json = []
    try:
        if isinstance(data, Dataset):
            data = data.with_format("arrow")[:].replace_schema_metadata(data.features.arrow_schema.metadata)
        elif not isinstance(data, pa.Table):
            columns = [(str(key), *_column(values)) for key, values in _columns_of(data)]
            in_json = [key for key, _, is_json in columns if is_json]
            data = pa.table([array for _, array, _ in columns], [key for key, _, _ in columns])
        return from_batches(db, data.schema, data.to_batches(), name, wanted, in_json)
    except RecursionError as error:
        raise InputError(f"{name} has a value that is {TOO_DEEP}. Leave out that column.") from error
    except (pa.ArrowException, AttributeError, TypeError) as error:
        raise InputError(
            f"{name} is not a table ({error}). Pass a path, a DataFrame, a Dataset or a dict of equally long lists."
        ) from error


def _column(values: Any) -> tuple[Any, bool]:
    """The values in Arrow, and whether lists or records among them have become JSON."""
    if isinstance(values, pa.Array | pa.ChunkedArray):
        return values, False
    if isinstance(values, str):
        raise TypeError("a column is one string")
    if getattr(values, "dtype", object) != object and values.ndim == 1:  # noqa: E721
        return pa.array(values), False
    values = list(values.values() if isinstance(values, Mapping) else values)
    kinds = set(map(type, values)) - {NoneType}
    if kinds == {bytes}:
        return pa.array(values, pa.large_binary()), False
    # Going by way of a number type would round long ids.
    texts = [value if value is None or isinstance(value, str) else _as_text(value) for value in values]
    try:
        array = pa.array(texts, pa.large_string())
    except UnicodeEncodeError:  # half an emoji, left where a tweet was cut short
        array = pa.array([text and text.encode(errors="replace") for text in texts], pa.large_string())
    return array, any(issubclass(kind, _NESTED) for kind in kinds)


def _as_text(value: Any) -> str | None:
    if isinstance(value, _NESTED):
        return json.dumps(value, default=_for_json, skipkeys=True)
    return None if pd.isna(value) is True else str(value)


def _for_json(value: Any) -> Any:
    if isinstance(value, set | frozenset):
        return list(value)
    return value.tolist() if hasattr(value, "tolist") else str(value)


def _readable(db: duckdb.DuckDBPyConnection, kind: pa.DataType) -> bool:
    """Whether DuckDB takes this type. A column that we do not even use must not stop the table."""
    if kind in (pa.string(), pa.large_string()) or pa.types.is_integer(kind):
        return True
    try:
        db.from_arrow(pa.table({"c": pa.nulls(0, kind)})).fetchall()
    except (duckdb.Error, pa.ArrowException):
        return False
    return True


def _with_fields(table: pa.Table, wanted: Sequence[str]) -> pa.Table:
    """With a column for each wanted field of its records, such as "user.id"."""
    flat = table
    while any(map(pa.types.is_struct, flat.schema.types)):
        flat = flat.flatten()
        for name in wanted:
            if name in flat.column_names and name not in table.column_names:
                table = table.append_column(name, flat[name])
    return table


def with_index(schema: pa.Schema, batches: Iterable[pa.RecordBatch]) -> tuple[pa.Schema, Iterable[pa.RecordBatch]]:
    """pandas keeps an evenly spaced index in the metadata alone. Make it a column."""
    match schema.pandas_metadata:
        case {"index_columns": [{"name": name, "start": start, "step": step}]} if name or (start, step) != (0, 1):
            column = pa.field(str(name or NAMELESS), pa.int64())
            numbers = count(start, step)
            if column.name not in schema.names:
                longer = (one.append_column(column, np.fromiter(numbers, np.int64, len(one))) for one in batches)
                return schema.append(column).remove_metadata(), longer
    return schema, batches


def titles_of(schema: pa.Schema) -> list[str]:
    return [NAMELESS if name == "__index_level_0__" else name for name in schema.names]


def from_batches(
    db: duckdb.DuckDBPyConnection,
    schema: pa.Schema,
    batches: Iterable[pa.RecordBatch],
    name: str,
    wanted: Sequence[str],
    in_json: Sequence[str] = (),
) -> StagedTable:
    """Read Arrow's batches. The columns `in_json` hold lists or records as text."""
    if not schema.names:
        raise InputError(f"{name} has no columns. Leave it out, or name its columns.")
    features = Features.from_arrow_schema(schema) if b"huggingface" in (schema.metadata or {}) else {}
    schema, batches = with_index(schema, batches)
    shape = _with_fields(pa.Table.from_batches([], schema), wanted).schema
    raw = StagedTable(db, name, titles_of(shape))
    kinds = {}
    values = []
    class_names = []
    for i, (title, kind) in enumerate(zip(raw.header, shape.types, strict=True)):
        value = f"c{i}"
        if kind == pa.float16():  # which DuckDB lacks
            kind = pa.float32()
        if title in in_json or pa.types.is_nested(kind):
            raw.nested |= {plain(title)}
        feature = features.get(title)
        each = feature[0] if isinstance(feature, list) else getattr(feature, "feature", feature)
        if _readable(db, kind):
            kinds[value] = kind
        else:
            raw.unreadable |= {title}
            value = "NULL::VARCHAR"
        if isinstance(each, ClassLabel):
            named = "if({0} NOTNULL, (?::VARCHAR[])[greatest({0}, -1) + 1], NULL)"  # -1, unlabelled, finds nothing
            value = named.format(value) if each is feature else f"[{named.format('k')} FOR k IN {value}]"
            class_names.append(each.names)
            raw.classes |= set(each.names)
        values.append(f"{value} AS c{i}")

    def numbered(batch: pa.RecordBatch) -> list[pa.RecordBatch]:
        columns = {f"c{i}": column for i, column in enumerate(_with_fields(pa.table(batch), wanted).columns)}
        return pa.table(columns, schema=pa.schema(kinds)).to_batches()  # it picks and casts

    incoming = chain.from_iterable(map(numbered, batches))
    db.register("incoming", pa.RecordBatchReader.from_batches(pa.schema(kinds), incoming))
    db.execute(f"CREATE TABLE {raw.table} AS SELECT {', '.join(values)} FROM incoming", class_names)
    db.unregister("incoming")
    raw.add_fields(wanted)
    return raw


def write_table(db: duckdb.DuckDBPyConnection, query: str, path: Path, digest: bool = True) -> dict[str, bytes]:
    """Write an Arrow file that can be memory-mapped, and give a `digest` of each column.

    Checkpoints store those, so the same content must always give the same digests.
    """
    batches = arrow_batches(db, query)
    schema = arrow_schema(batches.schema.names)
    # One digest for each column's sizes and one for its bytes, so that batch borders do not matter.
    digests = {name: (hashlib.sha256(name.encode()), hashlib.sha256()) for name in schema.names if digest}
    with pa.OSFile(str(path), "wb") as file, pa.ipc.new_stream(file, schema) as writer:
        for batch in batches:
            batch = batch.cast(schema)
            writer.write_batch(batch)
            for name, (sizes, content) in digests.items():
                column = batch[name]
                if pa.types.is_list(column.type):
                    content.update("".join(map(json.dumps, column.to_pylist())).encode())
                elif column.type == pa.float64():
                    sizes.update(column.fill_null(np.inf).to_numpy())
                elif column.type == pa.string():
                    lengths = pc.binary_length(column).fill_null(-1).to_numpy()
                    sizes.update(lengths)
                    content.update(memoryview(column.buffers()[2] or b"")[: lengths.clip(0).sum()])
                else:
                    sizes.update(column.cast(pa.int64()).fill_null(-(2**63)).to_numpy())
    return {name: sizes.digest() + content.digest() for name, (sizes, content) in digests.items()}
