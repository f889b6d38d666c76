"""Read a table file of any format that we know, by its content."""

import io
import logging
import re
import shutil
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path

import chardet
import duckdb
import pyarrow as pa
import pyarrow.parquet as pq

from audience_reg.data.ingest.csv_files import from_csv
from audience_reg.data.ingest.files import DAMAGED, check_unpacked, is_workbook, refuse_page
from audience_reg.data.ingest.json_files import from_json
from audience_reg.data.ingest.json_text import TOO_DEEP
from audience_reg.data.ingest.tables import StagedTable, from_batches, new_table, no_rows
from audience_reg.data.ingest.workbooks import sheet_as_csv
from audience_reg.errors import InputError
from audience_reg.storage.formats import only_file, open_bytes

logger = logging.getLogger(__name__)

COMPRESSED = r"\.(?:gz|bz2|xz|zst|zstd)"
ENDING = rf"\.(?:xlsx|xlsm|(?:parquet|parq|pq|csv|tsv|jsonl|ndjson|json)(?:{COMPRESSED}|\.zip|\.gzip|\.snappy)?|zip)"
ENCODINGS = [
    "ascii",
    "utf-8",
    "utf-8-sig",
    "utf-16",
    "utf-16-le",
    "utf-16-be",
    "gb18030",
    *(f"cp{page}" for page in (874, 932, 949, 950, *range(1250, 1258))),
]
_CHUNK = 2**22
_ENCRYPTED = 1  # among the flags of a zip's member
_COMMENTS = r"(?:\s*+(?:(?:#|//).*+|/\*(?s:.*?)\*/))*+"


@contextmanager
def reading(name: str) -> Iterator[None]:
    try:
        yield
    except (FileNotFoundError, PermissionError):
        raise
    except RecursionError as error:
        raise InputError(f"{name} has a value that is {TOO_DEEP}. Save it without that field.") from error
    except (*DAMAGED, pa.ArrowException, duckdb.InvalidInputException) as error:
        cause = (str(error) or type(error).__name__).splitlines()[0]
        raise InputError(f"{name} could not be read; it may be cut off or damaged ({cause}). Save it again.") from error


def kind_of(path: Path, name: str) -> str:
    """One of "parquet", "workbook", "zip" and "text"."""
    with reading(name), open_bytes(path) as file:
        start = file.read(1024)
    refuse_page(start, name)
    if start.startswith(b"PAR1") or name.lower().endswith((".parquet", ".pq")):
        return "parquet"
    if start.startswith(b"\xd0\xcf\x11\xe0"):
        raise InputError(f"{name} is an old or password-protected workbook. Save it as .xlsx or as CSV UTF-8.")
    if start.startswith((b"PK\x03\x04", b"PK\x05\x06")):
        return "workbook" if is_workbook(path) else "zip"
    return "text"


def from_file(
    db: duckdb.DuckDBPyConnection, path: Path, name: str, wanted: list[str], scratch: Path, sheet: str | None = None
) -> StagedTable:
    """Read a table file. `wanted` are column names by which its header is told from a title above it."""
    kind = kind_of(path, name)
    copy = scratch / new_table()
    with reading(name):
        if kind == "zip":
            return from_file(db, copy, f"{name}/{unzip_one(path, name, copy)}", wanted, scratch)
        if kind == "parquet":
            with (
                open_bytes(path) as file,
                pq.ParquetFile(path if isinstance(file, io.BufferedReader) else file) as data,
            ):
                return from_batches(db, data.schema_arrow, data.iter_batches(8192), name, wanted)
        if kind == "workbook":
            sheet = sheet_as_csv(path, name, wanted, copy, sheet)
            name = f'{name}, sheet "{sheet}"'
            return replace(from_csv(db, copy, name, head_of(copy, name), wanted), sheet=sheet)
        as_utf8(path, name, copy)
        if not copy.stat().st_size and re.search(r"(?i)\.(jsonl|ndjson)\b", name):
            return no_rows(db, name)
        head = head_of(copy, name)
        return from_json(db, copy, name, wanted) if is_json(head) else from_csv(db, copy, name, head, wanted)


def unzip_one(path: Path, name: str, copy: Path) -> str:
    """Copy out the one file that a zip file holds, and give its name."""
    with zipfile.ZipFile(path) as archive:
        member = only_file(archive)
        if member is None or member.flag_bits & _ENCRYPTED or member.filename.lower().endswith(".zip"):
            raise InputError(f"{name} is not a zip of one table without a password. Unpack it, or save it as CSV.")
        check_unpacked(path, member.file_size)
        with archive.open(member) as source, copy.open("wb") as target:
            shutil.copyfileobj(source, target)
    return member.filename


def is_zipped_table(path: Path) -> bool:
    """Whether this is a zip of one table, in a format that no platform's dump has."""
    with suppress(OSError, zipfile.BadZipFile), zipfile.ZipFile(path) as archive:
        member = only_file(archive)
        return member is not None and member.filename.lower().endswith((".csv", ".tsv", ".parquet", ".xlsx"))
    return False


def is_json(head: str) -> bool:
    """Whether a text opens as a table in JSON does. Comments may come first, so that they are refused as comments."""
    return bool(re.match(rf'{_COMMENTS}\s*((\[{_COMMENTS}\s*)?\{{\s*["}}]|\[\s*\]\s*$)', head))


def head_of(text: Path, name: str) -> str:
    with text.open(encoding="utf-8") as file:
        head = file.read(2**18)
    if not head.strip():
        raise InputError(f"{name} is empty. Give it a header row, or remove it.")
    if "\0" in head[:8]:
        raise InputError(f"{name} is not text, or is UTF-16 without a byte-order mark. Save it as CSV UTF-8.")
    if head.lstrip().startswith("```"):
        raise InputError(f"{name} starts with a code fence from Markdown. Remove the lines with ``` around the data.")
    if re.match(r"\s*__label__\S+ ", head):
        raise InputError(f'{name} is in fastText\'s format. Save it as CSV, with the columns "label" and "text".')
    return head


def as_utf8(path: Path, name: str, copy: Path) -> str:
    """Copy a text file as UTF-8 with Unix line ends, the only kind that DuckDB reads reliably. Gives its encoding."""
    with open_bytes(path) as file:
        found = chardet.detect(file.read(2**26), max_bytes=2**26, include_encodings=ENCODINGS, compat_names=False)
    encoding = (found["encoding"] or "utf-8") if found["confidence"] > 0.01 else "utf-8"  # refused below, if it is not
    encoding = encoding.replace("ascii", "utf-8")
    if not encoding.startswith("utf"):
        logger.warning("%s is not UTF-8; reading it as %s. If that is wrong, save it as UTF-8", name, encoding)
    try:
        with io.TextIOWrapper(open_bytes(path), encoding) as source, copy.open("wb") as target:
            while text := source.read(_CHUNK):
                target.write((text if target.tell() else text.lstrip("\ufeff")).encode())
                check_unpacked(path, target.tell())
    except UnicodeError as error:
        raise InputError(f"{name} is not text in one encoding that we know ({error}). Save it as UTF-8.") from error
    return encoding
