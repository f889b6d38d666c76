"""Read Parquet, CSV, TSV and JSON Lines files as people really save them."""

import csv
import io
import json
import logging
import re
import uuid
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any

import chardet
import duckdb
import pyarrow as pa
import pyarrow.parquet as pq

from audience_reg.data.ingest.files import DAMAGED, check_unpacked
from audience_reg.data.ingest.tables import TOO_LONG, Raw, from_batches, new_table
from audience_reg.data.schema import MAX_CELL, plain
from audience_reg.errors import InputError
from audience_reg.storage import open_bytes

logger = logging.getLogger(__name__)

ENDING = r"\.(?:parquet|pq|(?:csv|tsv|jsonl|ndjson|json)(?:\.(?:gz|bz2|xz))?)"
ENCODINGS = ["utf-8", "utf-16", "gb18030", *(f"cp{page}" for page in (874, 932, 949, 950, *range(1250, 1258)))]
_OPEN_QUOTE = "a quote is not closed where its cell ends."
_NO_SEPARATOR = "\x1f"
_CHUNK = 2**22


def from_file(db: duckdb.DuckDBPyConnection, path: Path, name: str, wanted: list[str], scratch: Path) -> Raw:
    """Read a table file. `wanted` are column names by which its header is told from a title above it."""
    try:
        with open_bytes(path) as file:
            start = file.read(4)
        if start == b"PAR1" or name.lower().endswith((".parquet", ".pq")):
            with pq.ParquetFile(path) as parquet:
                return from_batches(db, parquet.schema_arrow, parquet.iter_batches(8192), name)
        if start in (b"PK\x03\x04", b"\xd0\xcf\x11\xe0"):
            raise InputError(f"{name} is a workbook or an archive, not a table file. Save it as CSV UTF-8.")
        text = _as_utf8(path, name, scratch / new_table())
        with text.open(encoding="utf-8") as file:
            head = file.read(2**18)
        if not head.strip():
            raise InputError(f"{name} is empty. Give it a header row, or remove it.")
        if "\0" in head[:8]:
            raise InputError(f"{name} is not text, or is UTF-16 without a byte-order mark. Save it as CSV UTF-8.")
        if re.match(r'\s*(\[\s*)?\{\s*"', head):
            return _from_json(db, text, name)
        return _from_csv(db, text, name, head, wanted)
    except (*DAMAGED, pa.ArrowException, duckdb.InvalidInputException) as error:
        cause = str(error).splitlines()[0]
        raise InputError(f"{name} could not be read; it may be cut off or damaged ({cause}). Save it again.") from error


def _as_utf8(path: Path, name: str, copy: Path) -> Path:
    """Copy a text file as UTF-8 with Unix line ends, the only kind that DuckDB reads reliably."""
    with open_bytes(path) as file:
        found = chardet.detect(file.read(2**26), max_bytes=2**26, include_encodings=ENCODINGS, compat_names=False)
    encoding = (found["encoding"] or "utf-8") if found["confidence"] > 0.01 else "utf-8"  # refused below, if it is not
    if not encoding.startswith("utf"):
        logger.warning("%s is not UTF-8; reading it as %s. If that is wrong, save it as UTF-8", name, encoding)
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
        query = f"SELECT DISTINCT json_structure(json) FROM {source}"
        shapes = [json.loads(shape) for (shape,) in db.execute(query, {"path": str(path)}).fetchall()]
    except duckdb.InvalidInputException as error:
        for number, line in () if is_list else lines():
            if len(line) > MAX_CELL:
                raise InputError(f"{name}, line {number}: {TOO_LONG}") from error
            try:
                json.loads(line)
            except ValueError as cause:
                raise InputError(f"{name}, line {number}: not JSON ({cause}). Write one object a line.") from error
        raise
    if not all(isinstance(shape, dict) for shape in shapes):
        raise InputError(f"{name} holds JSON that is not an object. Write one object a row.")
    keys = sorted({key for shape in shapes for key in shape})
    header = list({plain(key): key for key in keys}.values())
    nested = {plain(key) for shape in shapes for key, kind in shape.items() if not isinstance(kind, str)}
    raw = Raw(db, new_table(), name, header, nested=frozenset(nested))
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
        for separator in f"{_NO_SEPARATOR},;\t|"  # the first wins if there is one column
        if plain(line)
    ]

    def merit(option: tuple[int, str, list[str]]) -> tuple[int, int, int]:
        return len(names & {plain(cell) for cell in option[2]}), -option[0], len(option[2])

    return max(options, key=merit, default=(1, ",", [""]))


def _records(
    path: Path, skip: int, separator: str, quote: str, strict: bool = False
) -> Iterator[tuple[int, list[str]]]:
    """Each record with the line on which it starts, for error messages. A csv.Error carries that line too."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_CELL))
    with path.open(encoding="utf-8", newline="") as file:
        quoting: Any = csv.QUOTE_MINIMAL if quote else csv.QUOTE_NONE
        lines = islice(file, skip, None)
        reader = csv.reader(lines, delimiter=separator, quoting=quoting, skipinitialspace=True, strict=strict)
        line = skip + 1
        try:
            for cells in reader:
                if cells or separator == _NO_SEPARATOR:
                    yield line, cells
                line = skip + reader.line_num + 1
        except csv.Error as error:
            raise csv.Error(str(error), line) from error


def _from_csv(db: duckdb.DuckDBPyConnection, path: Path, name: str, head: str, wanted: list[str]) -> Raw:
    skip, separator, header = _header(head, wanted)
    raw = Raw(db, new_table(), name, [cell.strip() for cell in header])
    columns = {f"c{i}": "VARCHAR" for i in range(len(header))}
    advice = "Put quotes around cells that hold a separator or a line break, and double the quotes inside them."
    # DuckDB lets an unclosed quote swallow the rest of the file in silence. A last row of our own shows when it did.
    end = uuid.uuid4().hex
    with path.open("ab") as file:
        file.write(f"\n{end}\n".encode())

    def read(quote: str) -> bool:
        """Whether the file could be read to its end. Only absent cells become NULL, so that short rows show."""
        try:
            db.execute(
                f"""CREATE OR REPLACE TABLE {raw.table} AS FROM read_csv($path, columns={columns}, auto_detect=false,
                header=false, skip={skip}, delim=$separator, quote=$quote, escape=$quote, new_line='\\n',
                nullstr='never-{end}', null_padding=true, parallel=false, hive_partitioning=false, compression='none',
                max_line_size={2 * MAX_CELL}, buffer_size={4 * MAX_CELL})""",
                {"path": str(path), "separator": separator, "quote": quote},
            )
        except duckdb.InvalidInputException:
            return False
        return db.execute(f"DELETE FROM {raw.table} WHERE c0 = '{end}'").fetchall() == [(1,)]

    def fault(quote: str) -> tuple[int, str]:
        line = skip + 1
        try:
            for line, cells in _records(path, skip, separator, quote, strict=True):
                if any(cells[len(header) :]):
                    return line, f"{len(cells)} cells, but the header has {len(header)}. {advice}"
        except csv.Error as error:
            return error.args[1], TOO_LONG if "limit" in error.args[0] else f"{_OPEN_QUOTE} {advice}"
        return line, f"the rows up to here are not valid CSV, or one is longer than 32 MiB. {advice}"

    quote = '"'
    if not read(quote):
        line, problem = fault(quote)
        quote = ""  # tab-separated files often give quotes no meaning
        if not (separator == "\t" and problem.startswith(_OPEN_QUOTE) and read(quote)):
            raise InputError(f"{name}, line {line}: {problem}")

    def place(row: int) -> str:
        try:
            return f"line {next(islice(_records(path, skip, separator, quote), row, None))[0]}"
        except csv.Error as error:  # a cell too long for the csv module, at or before this row
            raise InputError(f"{name}, line {error.args[1]}: {TOO_LONG}") from error

    raw.place = place
    last = max((i for i, cell in enumerate(raw.header) if cell), default=0)
    if short := raw.first(f"c{last} IS NULL AND {raw.filled}"):
        problem = f"fewer cells than the header's {len(header)}. Is the file cut off? Empty cells need separators too."
        raise raw.error(short[0], f"{problem} {advice}")
    if head.split("\n")[skip - 1].count(f"{separator} ") == len(header) - 1 > 0:  # "id, text": the space is no data
        db.execute(f"UPDATE {raw.table} SET {', '.join(f'{cell} = ltrim({cell})' for cell in columns)}")
    return raw
