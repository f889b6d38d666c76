"""Copy a file with its rows passed through an editor. In a text file, every other byte stays."""

import codecs
import csv
import io
import json
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import chain, islice
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from audience_reg.data.erasing.records import Editor, Record
from audience_reg.data.ingest.json_files import rows_of
from audience_reg.data.ingest.json_text import GONE, edit_json, without_gone
from audience_reg.data.ingest.tables import NAMELESS
from audience_reg.data.readers.dumps import PLATFORMS
from audience_reg.data.schema import MAX_CELL
from audience_reg.storage.formats import open_bytes, opener

EditRow: TypeAlias = Callable[[Record], Any]
Pieces: TypeAlias = Iterator[tuple[str, str]]  # each stretch of a text, as it was and as it will be

_BYTE_ORDERS = {
    codecs.BOM_UTF32_LE: "utf-32-le",
    codecs.BOM_UTF32_BE: "utf-32-be",
    codecs.BOM_UTF16_LE: "utf-16-le",
    codecs.BOM_UTF16_BE: "utf-16-be",
    codecs.BOM_UTF8: "utf-8",
}
_FIRST_AUTHOR = re.compile(r'"(?:did|author|author_id)":\s*"([^"]+)"')


def rewrite_text(path: Path, target: Path, encoding: str, edit: Callable[[Iterator[str]], Pieces]) -> bool:
    """Keeps the compression, the encoding and the line ends. Says whether anything changed."""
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


def csv_pieces(
    lines: Iterator[str], header: list[str], dialect: tuple[int, str, str], editor: Editor, edit: EditRow
) -> Pieces:
    header_line, separator, quote = dialect
    yield from ((line, line) for line in islice(lines, header_line))
    taken = []

    def noting() -> Iterator[str]:
        for line in lines:
            taken.append(line)
            yield line

    csv.field_size_limit(max(csv.field_size_limit(), MAX_CELL))
    quoting: Any = csv.QUOTE_MINIMAL if quote else csv.QUOTE_NONE
    one_cell = rf'(?: *"[^"]*(?:""[^"]*)*")?[^{separator}]*' if quote else f"[^{separator}]*"
    sources = re.compile(f"[{separator}]({one_cell})")
    for cells in csv.reader(noting(), delimiter=separator, quoting=quoting, skipinitialspace=True):
        text = "".join(taken)
        taken.clear()
        row = dict(zip(_distinct(header), cells, strict=False)) if editor.may_concern(text) else {}
        edited = edit(row) if row else row
        if edited is GONE or edited == row:
            yield text, "" if edited is GONE else text
            continue
        written = sources.findall(separator + text)
        for place, (old, new) in enumerate(zip(cells, edited.values(), strict=False)):
            escape = '""' if quote and written[place].lstrip(" ").startswith('"') else '"'
            written[place] = written[place].replace(old.replace('"', escape), (new or "").replace('"', escape), 1)
        yield text, separator.join(written)


def _distinct(header: list[str]) -> list[str]:
    return [f"{title} {place}" if title in header[:place] else title for place, title in enumerate(header)]


def edge_pieces(lines: Iterator[str], header: list[str], editor: Editor, edit: EditRow) -> Pieces:
    for line in lines:
        text = line.strip()
        goes = False
        if editor.may_concern(text) and not text.startswith(("#", "%", "//")):
            separator = next((mark for mark in "\t,;|" if mark in text.partition("{")[0]), None)
            ends = [end.strip(' "') for end in re.sub(r"\s*\{.*|\s(#|%|//).*", "", text).split(separator)]
            goes = edit(dict(zip(header, ends, strict=False))) is GONE
        yield line, "" if goes else line


def json_pieces(lines: Iterator[str], editor: Editor, edit: Callable[[Any], Any]) -> Pieces:
    start = list(islice(lines, 100))
    if _opens_a_document(next(filter(str.strip, start), "")):
        text = "".join(chain(start, lines))
        yield text, edit_json(text, edit) if editor.may_concern(text) else text
        return
    for line in chain(start, lines):
        try:
            yield line, edit_json(line, edit) if editor.may_concern(line) else line
        except ValueError:  # no reader takes a line that was cut off, but its start may still say whose it is
            author = _FIRST_AUTHOR.search(line)
            yield line, "" if author and editor.is_user(author[1]) else line


def _opens_a_document(line: str) -> bool:
    """Whether a first line is right as far as it goes, and needs more."""
    try:
        json.loads(line)
    except json.JSONDecodeError as error:
        return line.lstrip().startswith(("{", "[")) and error.pos >= len(line.rstrip(", \t\r\n"))
    return False


def edit_dump(value: Any, editor: Editor) -> Any:
    """A platform's record or page. One that is left as an empty shell goes too, since it would be no dump."""
    if isinstance(value, list):
        return [edit_dump(item, editor) for item in value]
    edited = editor.value(value)
    is_shell = edited is not GONE and edited != value and _is_known(value) and not _is_known(without_gone(edited))
    return GONE if is_shell else edited


def _is_known(record: Any) -> bool:
    with suppress(TypeError, AttributeError):
        return any(platform.recognises(record) for platform in PLATFORMS)
    return False


def edit_json_table(value: Any, wanted: list[str], edit: EditRow, *, is_a_line: bool) -> Any:
    """A row, a list of rows, or a table in one of the layouts that `rows_of` knows."""
    rows = rows_of(value, wanted, is_a_line=is_a_line)
    edited = [edit(row) for row in rows]
    if rows is value or not rows:
        return edited if rows else value
    if rows[0] is value:
        return edited[0]
    if any(member is rows for member in value.values()):
        return {key: edited if member is rows else member for key, member in value.items()}

    def column(title: str) -> list[Any]:
        return [GONE if row is GONE else row[title] for row in edited]

    if isinstance(value.get("columns"), list) and "data" in value:
        data = [GONE if row is GONE else [row[title] for title in value["columns"]] for row in edited]
        return value | {"data": data} | ({"index": column(NAMELESS)} if value.get("index") else {})
    if NAMELESS not in rows[0]:
        return {title: column(title) for title in value}
    if rows[0].keys() - {NAMELESS} == value.keys():
        return {title: dict(zip(value[title], column(title), strict=True)) for title in value}
    by_id = zip(value, edited, strict=True)
    return {key: GONE if row is GONE else {title: row[title] for title in value[key]} for key, row in by_id}


def rewrite_parquet(path: Path, target: Path, editor: Editor, edit: EditRow) -> bool:
    changed = False
    with open_bytes(path) as file, pq.ParquetFile(file) as old, opener(path)(target, "wb") as sink:
        schema = old.schema_arrow
        index = _counted_index(schema)
        if index:
            schema = schema.append(pa.field(str(index["name"] or NAMELESS), pa.int64())).remove_metadata()
        done = 0
        with pq.ParquetWriter(sink, schema, compression="zstd") as new:
            for batch in old.iter_batches(2**17):
                # A dictionary would keep the values that no row uses any more.
                columns = [c.dictionary_decode() if pa.types.is_dictionary(c.type) else c for c in batch.columns]
                if index:
                    columns.append(pa.array(index["start"] + index["step"] * np.arange(done, done + len(batch))))
                done += len(batch)
                edited = _edit_columns(columns, schema.names, editor, edit)
                changed |= edited is not columns
                coded = zip(edited, map(pa.types.is_dictionary, schema.types), strict=True)
                edited = [column.dictionary_encode() if is_coded else column for column, is_coded in coded]
                new.write_table(pa.table(edited, schema.names).cast(schema))
    return changed


def _counted_index(schema: pa.Schema) -> dict[str, Any] | None:
    """An index that pandas kept as a start and a step, which rows cannot be taken out of."""
    indexes = (schema.pandas_metadata or {}).get("index_columns", [])
    return next((i for i in indexes if isinstance(i, dict) and (i["name"] or (i["start"], i["step"]) != (0, 1))), None)


def _edit_columns(columns: list[pa.Array], names: list[str], editor: Editor, edit: EditRow) -> list[pa.Array]:
    """The same list, if nothing changes. Only cells that change go by way of Python, which would round some."""
    titles = _distinct([NAMELESS if name == "__index_level_0__" else name for name in names])
    read = {title: c for title, c in zip(titles, columns, strict=True) if not pa.types.is_temporal(c.type)}
    numbers = np.flatnonzero(np.any([_may_concern(column, editor) for column in read.values()], axis=0))
    kept = np.ones(len(columns[0]), bool)
    cells: dict[str, dict[int, Any]] = {title: {} for title in titles}
    for number, row in zip(numbers.tolist(), pa.table(read).take(numbers).to_pylist(), strict=True):
        edited = edit(row)
        kept[number] = edited is not GONE
        for title in row if kept[number] else ():
            if edited[title] is not row[title] and edited[title] != row[title]:
                cells[title][number] = without_gone(edited[title])
    if kept.all() and not any(cells.values()):
        return columns
    return [_with_cells(column, cells[title]).filter(kept) for title, column in zip(titles, columns, strict=True)]


def _with_cells(column: pa.Array, cells: dict[int, Any]) -> pa.Array:
    if not cells:
        return column
    places = np.arange(len(column))
    places[list(cells)] = len(column) + np.arange(len(cells))
    return pa.concat_arrays([column, pa.array(list(cells.values()), column.type)]).take(places)


def _may_concern(column: pa.Array, editor: Editor) -> np.ndarray:
    if pa.types.is_nested(column.type) or isinstance(column.type, pa.BaseExtensionType):
        return np.array([editor.may_concern(str(value).replace("\\n", " ")) for value in column.to_pylist()], bool)
    coded = column.dictionary_encode(null_encoding="encode")
    values = coded.dictionary.to_pylist()
    distinct = [isinstance(value, bytes) or editor.may_concern(str(value)) for value in values]
    return np.array(distinct, bool)[coded.indices.to_numpy()]
