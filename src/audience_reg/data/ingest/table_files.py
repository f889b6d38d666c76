"""A table file of any format that we know, told by its content: read it, or copy it with its rows edited."""

import csv
import io
import logging
import re
import shutil
import warnings
import zipfile
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from functools import partial
from itertools import chain, zip_longest
from pathlib import Path
from typing import Any
from xml.etree.ElementTree import ParseError

import chardet
import duckdb
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from audience_reg.data.ingest.csv_files import CsvFile, edges_from_lines, find_header, has_plain_header
from audience_reg.data.ingest.files import DAMAGED, check_unpacked, is_workbook, kind_of, reading
from audience_reg.data.ingest.json_files import from_json
from audience_reg.data.ingest.json_text import without_gone
from audience_reg.data.ingest.tables import (
    GONE,
    Edit,
    Pieces,
    StagedTable,
    distinct_titles,
    from_batches,
    new_table,
    no_rows,
    titles_of,
    with_index,
)
from audience_reg.data.schema import plain_names
from audience_reg.errors import InputError
from audience_reg.storage.formats import only_file, open_bytes, opener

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
_NO_TABLE = {
    r"\s*\Z": "is empty. Give it a header row, or remove it.",
    r"(?s).{,7}\0": "is not text, or is UTF-16 without a byte-order mark. Save it as CSV UTF-8.",
    r"\s*```": "starts with a code fence from Markdown. Remove the lines with ``` around the data.",
    r"\s*__label__\S+ ": 'is in fastText\'s format. Save it as CSV, with the columns "label" and "text".',
}

_BYTE_ORDERS = {"\ufeff".encode(name): name for name in ("utf-32-le", "utf-32-be", "utf-16-le", "utf-16-be", "utf-8")}


def from_file(
    db: duckdb.DuckDBPyConnection,
    path: Path,
    name: str,
    wanted: list[str],
    scratch: Path,
    sheet: str | None = None,
    edges: bool = False,
) -> StagedTable:
    """Read a table file. `wanted` are column names by which its header is told from a title above it."""
    kind = kind_of(path, name)
    copy = scratch / new_table()
    with reading(name):
        if kind == "zip":
            return from_file(db, copy, f"{name}/{unzip_one(path, name, copy)}", wanted, scratch, edges=edges)
        if kind == "parquet":
            with (
                open_bytes(path) as file,
                pq.ParquetFile(path if isinstance(file, io.BufferedReader) else file) as data,
            ):
                return from_batches(db, data.schema_arrow, data.iter_batches(8192), name, wanted)
        if kind == "workbook":
            name = f'{name}, sheet "{_sheet_as_csv(path, name, wanted, copy, sheet)}"'
            raw: StagedTable = CsvFile(db, copy, name, head_of(copy, name), wanted)
            raw.is_workbook = True
            return raw
        encoding = as_utf8(path, name, copy)
        if not copy.stat().st_size and (edges or re.search(r"(?i)\.(jsonl|ndjson)\b", name)):
            return no_rows(db, name)
        head = head_of(copy, name)
        if is_json(head):
            raw = from_json(db, copy, name, wanted)
        else:
            read = edges_from_lines if edges and not has_plain_header(head, wanted) else CsvFile
            raw = read(db, copy, name, head, wanted)
        raw.encoding = encoding
        return raw


def bare_lines(path: Path, titles: list[str], scratch: Path, header_within: int = 1) -> list[str] | None:
    """The lines of a text file, unless it is a table: JSON, or with one of these `titles` in its first lines."""
    if kind_of(path, path.name) != "text":
        return None
    copy = scratch / "lines"
    with reading(path.name):
        as_utf8(path, path.name, copy)
    with copy.open(encoding="utf-8") as file:
        head = file.read(2**16)
        header = find_header("\n".join(head.split("\n")[:header_within]), titles)[2]
        if is_json(head) or plain_names(titles) & plain_names(header):
            return None
        file.seek(0)
        return [line.removesuffix("\n") for line in file]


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


def is_json(head: str) -> bool:
    """Whether a text opens as a table in JSON does. Comments may come first, so that they are refused as comments."""
    return bool(re.match(rf'{_COMMENTS}\s*((\[{_COMMENTS}\s*)?\{{\s*["}}]|\[\s*\]\s*$)', head))


def head_of(text: Path, name: str) -> str:
    with text.open(encoding="utf-8") as file:
        head = file.read(2**18)
    for sign, problem in _NO_TABLE.items():
        if re.match(sign, head):
            raise InputError(f"{name} {problem}")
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


@contextmanager
def _open_workbook(path: Path, name: str) -> Iterator[Any]:
    import openpyxl  # slow to import

    with zipfile.ZipFile(path) as archive:
        check_unpacked(path, sum(member.file_size for member in archive.infolist()))
    try:
        with warnings.catch_warnings(), path.open("rb") as file:
            warnings.filterwarnings("ignore", module="openpyxl")  # about styles and drop-down lists
            with closing(openpyxl.load_workbook(file, read_only=True, data_only=True)) as book:
                yield book
    except (KeyError, ParseError) as error:
        raise InputError(f"{name} is a damaged workbook ({error}). Save it again.") from error


def sheet_names(path: Path, name: str) -> list[str]:
    with _open_workbook(path, name) as book:
        return [sheet.title for sheet in book.worksheets]


def _cell_text(value: Any) -> str:
    if isinstance(value, int | float) and abs(value) >= 1e15:
        return f"{value:.14E}"  # a spreadsheet keeps 15 digits of a number; written so, it is refused as an id
    return "" if value is None else str(value).replace("\r\n", "\n").replace("\r", "\n")


def _first_rows(sheet: Any) -> list[set[str]]:
    sheet.reset_dimensions()  # some programs declare a size of one cell
    return list(map(plain_names, sheet.iter_rows(max_row=30, values_only=True)))


def _sheet_as_csv(path: Path, name: str, wanted: list[str], copy: Path, title: str | None) -> str:
    """Write the sheet with this title, or else the one with the most wanted columns, and give its title.

    By way of CSV, the same rules hold for both.
    """
    names = plain_names(wanted)
    with _open_workbook(path, name) as book:
        merits = {
            sheet.title: max((len(names & row) for row in _first_rows(sheet)), default=-1)
            for sheet in book.worksheets
            if title in (None, sheet.title)
        }
        best, *others = (title for title in merits if merits[title] == max(merits.values()))
        if others and merits[best] > 0:
            raise InputError(
                f'{name} has the same columns on the sheets "{best}" and "{others[0]}". '
                "Keep one, or save each as a file of its own."
            )
        rows = [list(map(_cell_text, row)) for row in book[best].values]
    columns = zip_longest(*rows, fillvalue="")  # rows end at their last filled cell
    with copy.open("w", encoding="utf-8", newline="") as file:
        csv.writer(file, lineterminator="\n").writerows(zip(*columns, strict=True))
    return best


def headers(path: Path) -> list[set[str]]:
    """A quick look: the plain names in each of a file's first rows, one of which may be its header."""
    with suppress(*DAMAGED, pa.ArrowException, InputError), open_bytes(path) as file:
        start = file.read(4096)
        if start.startswith(b"PAR1"):
            return [plain_names(pq.read_schema(path).names)]
        if is_workbook(path):
            with _open_workbook(path, path.name) as book:
                return list(chain(*map(_first_rows, book.worksheets)))
        return [plain_names(re.split(r"[,;:|\t]", line)) for line in start.decode(errors="replace").splitlines()]
    return []


def rewrite_table(path: Path, target: Path, name: str, raw: StagedTable, edit: Edit, scratch: Path) -> bool:
    """Copy the file that `raw` was read from, with its rows edited. Says whether anything changed."""
    if kind_of(path, name) == "zip":
        member = unzip_one(path, name, scratch / "unzipped")
        changed = rewrite_table(scratch / "unzipped", scratch / "edited", member, raw, edit, scratch)
        if changed:
            with zipfile.ZipFile(path) as old, zipfile.ZipFile(target, "w", zipfile.ZIP_DEFLATED) as new:
                for one in old.infolist():
                    new.writestr(one, (scratch / "edited").read_bytes() if one.filename == member else old.read(one))
        return changed
    if raw.pieces:
        return rewrite_text(path, target, raw.encoding, partial(raw.pieces, edit))
    return _rewrite_parquet(path, target, edit)


def rewrite_text(path: Path, target: Path, encoding: str, edit: Callable[[Iterator[str]], Pieces]) -> bool:
    """Every other byte stays, and so does the compression. Says whether anything changed."""
    changed = False
    with open_bytes(path) as file, opener(path)(target, "wb") as new:
        start = file.read(4)
        mark = next((mark for mark in _BYTE_ORDERS if start.startswith(mark)), b"")
        encoding = _BYTE_ORDERS.get(mark, encoding)
        file.seek(len(mark))
        new.write(mark)
        with io.TextIOWrapper(file, encoding, "surrogateescape", newline="") as lines:
            for before, after in edit(iter(lines)):
                changed |= after != before
                new.write(after.encode(encoding, "surrogateescape"))
    return changed


def _rewrite_parquet(path: Path, target: Path, edit: Edit) -> bool:
    changed = False
    with open_bytes(path) as file, pq.ParquetFile(file) as old, opener(path)(target, "wb") as sink:
        schema, batches = with_index(old.schema_arrow, old.iter_batches(2**17))
        with pq.ParquetWriter(sink, schema, compression="zstd") as new:
            for batch in batches:
                # A dictionary would keep the values that no row uses any more.
                arrays = (c.dictionary_decode() if pa.types.is_dictionary(c.type) else c for c in batch.columns)
                columns = dict(zip(distinct_titles(titles_of(schema)), arrays, strict=True))
                kept, cells = _edit_rows(columns, edit)
                changed |= bool(cells) or not kept.all()
                for title, values in cells.items():  # only these go by way of Python, which would round some others
                    places = np.arange(len(batch))
                    places[list(values)] = len(batch) + np.arange(len(values))
                    longer = pa.concat_arrays([columns[title], pa.array(values.values(), columns[title].type)])
                    columns[title] = longer.take(places)
                new.write_table(pa.table(columns).filter(kept).rename_columns(schema.names).cast(schema))
    return changed


def _edit_rows(columns: dict[str, pa.Array], edit: Edit) -> tuple[np.ndarray, dict[str, dict[int, Any]]]:
    """Whether each row stays, and the cells that change, by their column and row."""
    read = {title: column for title, column in columns.items() if not pa.types.is_temporal(column.type)}
    kept = ~np.any([_may_concern(column, edit) for column in read.values()], axis=0)
    numbers = np.flatnonzero(~kept)
    cells: dict[str, dict[int, Any]] = defaultdict(dict)
    for number, row in zip(numbers.tolist(), pa.table(read).take(numbers).to_pylist(), strict=True):
        edited = edit.row(row)
        kept[number] = edited is not GONE
        for title, old in row.items() if kept[number] else ():
            if edited[title] is not old and edited[title] != old:
                cells[title][number] = without_gone(edited[title])
    return kept, cells


def _may_concern(column: pa.Array, edit: Edit) -> np.ndarray:
    if pa.types.is_nested(column.type) or isinstance(column.type, pa.BaseExtensionType):
        return np.array([edit.may_concern(str(value).replace("\\n", " ")) for value in column.to_pylist()], bool)
    coded = column.dictionary_encode(null_encoding="encode")
    values = coded.dictionary.to_pylist()
    distinct = [isinstance(value, bytes) or edit.may_concern(str(value)) for value in values]
    return np.array(distinct, bool)[coded.indices.to_numpy()]
