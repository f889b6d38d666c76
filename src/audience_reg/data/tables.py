"""Bring one table into DuckDB without changing a value, remembering where each row came from."""

import csv
import io
import json
import re
import uuid
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

import charset_normalizer
import duckdb
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
from datasets import ClassLabel, Dataset, Features

from audience_reg.data.files import DAMAGED, check_unpacked, open_bytes
from audience_reg.data.schema import MAX_CELL, plain
from audience_reg.errors import InputError

ENDING = r"\.(?:parquet|pq|(?:csv|tsv|jsonl|ndjson|json)(?:\.(?:gz|bz2|xz))?)"
ENCODINGS = ["utf_8", "utf_16", "utf_32", "cp1252"]
TOO_LONG = f"a cell is longer than the limit of {MAX_CELL // 2**20} MiB. Shorten it, or look for an unclosed quote."
_CHUNK = 2**22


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


def _new_table() -> str:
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
        return _from_batches(db, data.schema, data.to_batches(), name)
    except (pa.ArrowException, AttributeError, TypeError) as error:
        raise InputError(f"{name} is not a table ({error}). Pass a dict of equally long lists.") from error


def _column(values: Any) -> Any:
    if isinstance(values, pa.Array | pa.ChunkedArray):
        return values
    if isinstance(values, str):
        raise TypeError("a column is one string")
    return text_array(list(values)) if getattr(values, "dtype", object) == object else pa.array(values)  # noqa: E721


def _from_batches(db: duckdb.DuckDBPyConnection, schema: pa.Schema, batches: Any, name: str) -> Raw:
    raw = Raw(db, _new_table(), name, schema.names)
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


def from_file(db: duckdb.DuckDBPyConnection, path: Path, name: str, wanted: list[str], scratch: Path) -> Raw:
    """Read a table file. `wanted` are column names by which its header is told from a title above it."""
    try:
        with open_bytes(path) as file:
            start = file.read(4)
        if start == b"PAR1" or name.lower().endswith((".parquet", ".pq")):
            with pq.ParquetFile(path) as parquet:
                return _from_batches(db, parquet.schema_arrow, parquet.iter_batches(8192), name)
        if start in (b"PK\x03\x04", b"\xd0\xcf\x11\xe0"):
            raise InputError(f"{name} is a workbook or an archive, not a table file. Save it as CSV UTF-8.")
        text = _as_utf8(path, name, scratch / _new_table())
        with text.open(encoding="utf-8") as file:
            head = file.read(2**18)
        if not head.strip():
            raise InputError(f"{name} is empty. Give it a header row, or remove it.")
        if re.match(r'\s*(\[\s*)?\{\s*"', head):
            return _from_json(db, text, name)
        return _from_csv(db, text, name, head, wanted)
    except (*DAMAGED, pa.ArrowException, duckdb.InvalidInputException) as error:
        cause = str(error).splitlines()[0]
        raise InputError(f"{name} could not be read; it may be cut off or damaged ({cause}). Save it again.") from error


def _as_utf8(path: Path, name: str, copy: Path) -> Path:
    """Copy a text file as UTF-8 with Unix line ends, the only kind that DuckDB reads reliably."""
    sample, size = b"", 0
    with open_bytes(path) as file:
        while len(sample) < 2**16 and (chunk := file.read(2**16) + file.readline(_CHUNK)):
            size += len(chunk)
            check_unpacked(path, size)
            # The first letter outside ASCII, which alone tells encodings apart, may come late in a large file.
            sample += b"" if chunk.isascii() and b"\0" not in chunk else chunk
        sample += file.read(-len(sample) % 4 if b"\0" in sample else 0)
    match = charset_normalizer.from_bytes(sample, cp_isolation=ENCODINGS, threshold=10, preemptive_behaviour=False)
    encoding = next((found.encoding for found in sorted(match, key=lambda m: ENCODINGS.index(m.encoding))), "utf_8")
    try:
        with io.TextIOWrapper(open_bytes(path), encoding) as source, copy.open("wb") as target:
            while text := source.read(_CHUNK):
                target.write((text if target.tell() else text.lstrip("\ufeff")).encode())
                check_unpacked(path, target.tell())
    except UnicodeError as error:
        raise InputError(f"{name} is not text in one encoding that we know ({error}). Save it as UTF-8.") from error
    return copy


def _from_json(db: duckdb.DuckDBPyConnection, path: Path, name: str) -> Raw:
    def lines() -> Iterator[tuple[int, str]]:
        with path.open(encoding="utf-8") as file:
            yield from ((number, line) for number, line in enumerate(file, 1) if line.strip())

    is_list = next(lines())[1].lstrip().startswith("[")
    layout = "array" if is_list else "newline_delimited"
    source = f"read_json_objects($path, format='{layout}', maximum_object_size={2 * MAX_CELL}, hive_partitioning=false)"
    try:
        query = f"SELECT DISTINCT unnest(json_keys(json)) FROM {source} ORDER BY 1"
        keys = [key for (key,) in db.execute(query, {"path": str(path)}).fetchall()]
    except duckdb.InvalidInputException as error:
        for number, line in () if is_list else lines():
            if len(line) > MAX_CELL:
                raise InputError(f"{name}, line {number}: {TOO_LONG}") from error
            try:
                json.loads(line)
            except ValueError as cause:
                raise InputError(f"{name}, line {number}: not JSON ({cause}). Write one object a line.") from error
        raise
    header = list({plain(key): key for key in keys}.values())
    raw = Raw(db, _new_table(), name, header)
    if not is_list:
        raw.place = lambda row: f"line {next(islice(lines(), row, None))[0]}"
    pointers = ["/" + key.replace("~", "~0").replace("/", "~1") for key in keys]
    spellings = [[f"v[{i}]" for i, key in enumerate(keys, 1) if plain(key) == plain(column)] for column in header]
    values = ", ".join(f"coalesce({', '.join(found)}) AS c{i}" for i, found in enumerate(spellings))
    db.execute(
        f"CREATE TABLE {raw.table} AS SELECT {values} FROM (SELECT json_extract_string(json, $keys) v FROM {source})",
        {"path": str(path), "keys": pointers},
    )
    return raw


def _header(head: str, wanted: list[str]) -> tuple[int, str, list[str]]:
    """The line number, separator and cells of the first line that names the most wanted columns."""
    names = {plain(name) for name in wanted}
    options = [
        (number, separator, next(csv.reader([line[: 2**16]], delimiter=separator, skipinitialspace=True)))
        for number, line in enumerate(head.split("\n")[:30], 1)
        for separator in "\x1f,;\t|"  # the first stands for "none", and wins if there is one column
        if plain(line)
    ]

    def merit(option: tuple[int, str, list[str]]) -> tuple[int, int, int]:
        return len(names & {plain(cell) for cell in option[2]}), -option[0], len(option[2])

    return max(options, key=merit, default=(1, ",", [""]))


def _records(path: Path, name: str, skip: int, separator: str, quote: str) -> Iterator[tuple[int, list[str]]]:
    """Each record with the line on which it starts. This is slow, and serves error messages only."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_CELL))
    with path.open(encoding="utf-8", newline="") as file:
        quoting: Any = csv.QUOTE_MINIMAL if quote else csv.QUOTE_NONE
        reader = csv.reader(islice(file, skip, None), delimiter=separator, quoting=quoting, skipinitialspace=True)
        line = skip + 1
        try:
            for cells in reader:
                if cells or separator == "\x1f":
                    yield line, cells
                line = skip + reader.line_num + 1
        except csv.Error as error:
            raise InputError(f"{name}, line {line}: {TOO_LONG}") from error


def _from_csv(db: duckdb.DuckDBPyConnection, path: Path, name: str, head: str, wanted: list[str]) -> Raw:
    skip, separator, header = _header(head, wanted)
    raw = Raw(db, _new_table(), name, [cell.strip() for cell in header])
    columns = {f"c{i}": "VARCHAR" for i in range(len(header))}
    advice = "Put quotes around cells that hold a separator or a line break, and double the quotes inside them."
    # Tab-separated files often give quotes no meaning; then a quote that opens a cell need not close it.
    for quote in ['"', ""] if separator == "\t" else ['"']:

        def records(quote: str = quote) -> Iterator[tuple[int, list[str]]]:
            return _records(path, name, skip, separator, quote)

        try:
            # Only a cell that is absent becomes NULL, so that short rows show.
            db.execute(
                f"""CREATE TABLE {raw.table} AS FROM read_csv($path, columns={columns}, auto_detect=false, header=false,
                skip={skip}, delim=$separator, quote=$quote, escape=$quote, new_line='\\n', nullstr=$never,
                null_padding=true, parallel=false, hive_partitioning=false, compression='none',
                max_line_size={2 * MAX_CELL}, buffer_size={4 * MAX_CELL})""",
                {"path": str(path), "separator": separator, "quote": quote, "never": uuid.uuid4().hex},
            )
            break
        except duckdb.InvalidInputException as error:
            if "quote" in str(error).partition("Possible")[0].strip().splitlines()[-1]:
                if quote and separator == "\t":
                    continue
                found = re.search(r"Line: (\d+)", str(error))
                line = next(islice(records(), max(int(found[1]) - skip - 1, 0), None), (0,))[0] if found else 0
                place = f"{name}, line {line}" if line else name
                raise InputError(f"{place}: a quote is not closed where its cell ends. {advice}") from error
            for line, cells in records():
                if any(cells[len(header) :]):
                    problem = f"{len(cells)} cells, but the header has {len(header)}."
                    raise InputError(f"{name}, line {line}: {problem} {advice}") from error
            raise
    raw.place = lambda row: f"line {next(islice(records(), row, None))[0]}"
    last = max((i for i, cell in enumerate(raw.header) if cell), default=0)
    if short := raw.first(f"c{last} IS NULL AND regexp_matches(concat({', '.join(columns)}), '\\S')"):
        raise raw.error(short[0], f"fewer cells than the header's {len(header)}; the file may be cut off. {advice}")
    return raw
