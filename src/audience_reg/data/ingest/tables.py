"""Bring one table into DuckDB without changing a value, remembering where each row came from."""

import uuid
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import duckdb
import numpy as np
import pandas as pd
import pyarrow as pa
from datasets import ClassLabel, Dataset, Features

from audience_reg.data.schema import MAX_CELL, plain
from audience_reg.errors import InputError

TOO_LONG = f"a cell is longer than the limit of {MAX_CELL // 2**20} MiB. Shorten it, or look for an unclosed quote."


def _row_number(row: int) -> str:
    return f"row {row + 1}"


@dataclass
class Raw:
    """A DuckDB table with columns c0, c1, ... in the order of `header`, and rows in the order of the file."""

    db: duckdb.DuckDBPyConnection
    table: str
    name: str
    header: list[str]
    place: Callable[[int], str] = _row_number
    nested: frozenset[str] = frozenset()  # plain names of columns whose text is a JSON list or object

    @property
    def filled(self) -> str:
        """The SQL condition that a row is not blank."""
        return f"regexp_matches(concat({', '.join(f'c{i}::VARCHAR' for i in range(len(self.header)))}), '\\S')"

    def error(self, row: int, problem: str) -> InputError:
        return InputError(f"{self.name}, {self.place(row)}: {problem}")

    def first(self, condition: str, value: str = "NULL") -> tuple[int, Any] | None:
        """The first row that meets an SQL condition, and `value` there."""
        query = f"SELECT rowid, {value} FROM {self.table} WHERE {condition} ORDER BY rowid LIMIT 1"
        return self.db.execute(query).fetchone()

    def rows(self, *required: str) -> Iterator[dict[str, str]]:
        """Each row that is not blank, keyed by plain column names."""
        keys = [plain(name) for name in self.header]
        if missing := [name for name in required if plain(name) not in keys]:
            raise InputError(f'{self.name} has no column "{missing[0]}". Use the file as it is published.')
        result = self.db.cursor().execute(f"SELECT coalesce(COLUMNS(*)::VARCHAR, '') FROM {self.table}")
        while batch := result.fetchmany(2048):
            yield from (dict(zip(keys, row, strict=True)) for row in batch if any(map(str.strip, row)))


@contextmanager
def connect(scratch: Path) -> Iterator[duckdb.DuckDBPyConnection]:
    """A database that spills to `scratch`, so that memory does not grow with the data."""
    config: dict[str, Any] = {
        "memory_limit": "2GB",
        "threads": min(4, pa.cpu_count()),
        "temp_directory": str(scratch / "spill"),
        "autoinstall_known_extensions": False,
    }
    with duckdb.connect(config=config) as db:
        db.execute("SET GLOBAL TimeZone = 'UTC'; SET enable_progress_bar = false")
        yield db


def new_table() -> str:
    return f"raw_{uuid.uuid4().hex}"


def text_array(values: list[Any]) -> pa.Array:
    """Python values as text. Going by way of a number type would round long ids."""
    texts = [value if isinstance(value, str) else None if pd.isna(value) is True else str(value) for value in values]
    try:
        return pa.array(texts, pa.large_string())
    except UnicodeEncodeError:  # half an emoji, left where a tweet was cut short
        return pa.array([text and text.encode(errors="replace") for text in texts], pa.large_string())


def from_memory(db: duckdb.DuckDBPyConnection, data: Any, name: str) -> Raw:
    """Read a dict of lists, a list of dicts, a DataFrame, an Arrow table or a Dataset."""
    try:
        if isinstance(data, Dataset):
            data = data.with_format("arrow")[:].replace_schema_metadata(data.features.arrow_schema.metadata)
        if isinstance(data, list):
            data = {key: [row.get(key) for row in data] for key in dict.fromkeys(key for row in data for key in row)}
        if isinstance(data, Mapping | pd.DataFrame):
            data = pa.table({str(key): _column(values) for key, values in data.items()})
        return from_batches(db, data.schema, data.to_batches(), name)
    except (pa.ArrowException, AttributeError, TypeError) as error:
        raise InputError(f"{name} is not a table ({error}). Pass a dict of equally long lists.") from error


def _column(values: Any) -> Any:
    if isinstance(values, pa.Array | pa.ChunkedArray):
        return values
    if isinstance(values, str):
        raise TypeError("a column is one string")
    if isinstance(next(iter(values), None), list | dict | np.ndarray):
        return pa.array([[]] * len(values), pa.list_(pa.string()))  # never read: refused if it is one of our columns
    return text_array(list(values)) if getattr(values, "dtype", object) == object else pa.array(values)  # noqa: E721


def from_batches(db: duckdb.DuckDBPyConnection, schema: pa.Schema, batches: Any, name: str) -> Raw:
    raw = Raw(db, new_table(), name, schema.names)
    if not schema.names:
        raise InputError(f"{name} has no columns. Leave it out, or name its columns.")
    numbered = pa.schema([field.with_name(f"c{i}") for i, field in enumerate(schema)])
    renamed = (batch.rename_columns(numbered.names) for batch in batches)
    db.register("incoming", pa.RecordBatchReader.from_batches(numbered, renamed))
    features = Features.from_arrow_schema(schema) if b"huggingface" in (schema.metadata or {}) else {}
    values, parameters = [], []
    for i, field in enumerate(schema):
        value = f"c{i}::VARCHAR" if pa.types.is_null(field.type) else f"c{i}"
        if isinstance(feature := features.get(field.name), ClassLabel):
            value = f"(?::VARCHAR[])[c{i} + 1]"  # -1, unlabelled, finds nothing
            parameters.append(feature.names)
        values.append(f"{value} AS c{i}")
    db.execute(f"CREATE TABLE {raw.table} AS SELECT {', '.join(values)} FROM incoming", parameters)
    db.unregister("incoming")
    return raw
