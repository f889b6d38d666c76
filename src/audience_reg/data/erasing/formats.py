"""Write a file again in its own format, with each row or record passed through an editor."""

import csv
import io
import json
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import IO, Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from audience_reg.data.erasing.rows import RowEditor
from audience_reg.data.erasing.traces import Traces, as_id, unescaped
from audience_reg.data.ingest.json_files import decode_values, rows_of
from audience_reg.data.ingest.tables import NAMELESS
from audience_reg.data.ingest.workbooks import open_workbook
from audience_reg.errors import InputError
from audience_reg.storage.formats import open_bytes, opener


@contextmanager
def as_text(path: Path, target: Path, encoding: str) -> Iterator[tuple[IO[str], IO[str]]]:
    """The file and its successor, with the same compression, encoding and line ends."""
    options: dict[str, Any] = {"encoding": encoding, "errors": "surrogateescape", "newline": ""}
    with io.TextIOWrapper(open_bytes(path), **options) as old:  # noqa: SIM117
        with io.TextIOWrapper(opener(path)(target, "wb"), **options) as new:
            yield old, new


def _titles(header: list[str]) -> list[str]:
    return [title if title not in header[:i] else f"{title} {i}" for i, title in enumerate(header)]


def rewrite_csv(old: IO[str], new: IO[str], header: list[str], dialect: tuple[int, str, str], edit: RowEditor) -> None:
    skip, separator, quote = dialect
    for line in islice(old, skip - 1):
        new.write(cleaned := edit.traces.scrub(line))
        edit.changed |= cleaned != line
    new.writelines(islice(old, 1))
    source: list[str] = []
    lines = (line for line in old if not source.append(line))  # type: ignore[func-returns-value]
    options: dict[str, Any] = {"delimiter": separator, "quoting": csv.QUOTE_MINIMAL if quote else csv.QUOTE_NONE}
    titles = _titles(header)
    exact = edit.exact()
    for cells in csv.reader(lines, skipinitialspace=True, **options):
        text = "".join(source)
        source.clear()
        if edit.traces.keys_in(text.replace('""', '"')) or (exact and not exact.isdisjoint(map(as_id, cells))):
            row = dict(zip(titles, cells, strict=False))
            if (edited := edit(row)) is None:
                continue
            if edited is not row:
                values = [*(value or "" for value in edited.values()), *cells[len(titles) :]]
                written = io.StringIO()
                csv.writer(written, **options).writerow(values) if quote else written.write(separator.join(values))
                text = written.getvalue().removesuffix("\r\n") + text[len(text.rstrip("\r\n")) :]
        new.write(text)


def rewrite_edges(old: IO[str], new: IO[str], edit: RowEditor) -> None:
    for line in old:
        if not edit.traces.keys_in(line):
            new.write(line)
            continue
        text = line.lstrip("\ufeff").strip()
        separator = next((mark for mark in "\t,;|" if mark in text.partition("{")[0]), None)
        ends = [] if text.startswith(("#", "%", "//")) else [cell.strip(' "') for cell in text.split(separator)[:2]]
        if edit(dict(zip(edit.users, ends, strict=False))) is not None:
            new.write(cleaned := edit.traces.scrub(line))
            edit.changed |= cleaned != line


def rewrite_json(
    old: IO[str], new: IO[str], name: str, edit: Callable[[Any], list[Any]], look: Callable[[str], Any]
) -> bool:
    """`edit` gives the values that take a value's place; `look` says if a text needs it. Returns whether any did."""
    start = list(islice(old, 3))
    filled = [line.strip("\ufeff \t\r\n,") for line in start if line.strip()]
    # In JSON Lines the first line is whole, unless the capture began in the middle of it.
    by_line = bool(filled) and not filled[0].startswith("[") and filled[0].endswith("}")
    changed = False
    for text in (line for lines in (start, old) for line in lines) if by_line else ["".join(start) + old.read()]:
        if look(unescaped(text)):
            try:
                values = [value for _, value in decode_values(text.lstrip("\ufeff"), name, 1)]
            except InputError:
                if not by_line:
                    raise
                changed = True
                continue  # a line that was cut off, and that no reader takes
            if (edited := [one for value in values for one in edit(value)]) != values:
                indent = None if by_line or text.count("\n") < 2 else 1
                changed = True
                text = "".join(json.dumps(value, indent=indent) + "\n" for value in edited)
        new.write(text)
    return changed


def edit_json_rows(value: Any, wanted: list[str], edit: RowEditor) -> list[Any]:
    rows = rows_of(value, wanted)
    edited = [new for row in rows if (new := edit(row) if isinstance(row, dict) else row) is not None]
    if len(rows) == 1 and rows[0] is value:
        return edited
    if edited == rows:
        return [value]
    if isinstance(value, dict) and any(part is rows for part in value.values()):
        return [{key: edited if part is rows else edit.traces.clean(part, key) for key, part in value.items()}]
    return [edited]  # pandas's other layouts become a list of rows


def _worth_a_look(column: pa.Array, traces: Traces, exact: set[str]) -> np.ndarray:
    kind = column.type
    if pa.types.is_temporal(kind) or pa.types.is_boolean(kind) or pa.types.is_null(kind):
        return np.zeros(len(column), bool)
    if not (pa.types.is_string(kind) or pa.types.is_large_string(kind) or pa.types.is_integer(kind)):
        values = column.to_pylist()
        column = pa.array([f"{v!r} {as_id(v)}" if isinstance(v, bytes | list | dict) else as_id(v) for v in values])
    text = column.cast(pa.large_string())
    keys = list(traces.keys)
    found = pc.is_in(text, pa.array([*exact], pa.large_string())).to_numpy(zero_copy_only=False)
    for start in range(0, len(keys), 500):
        pattern = "|".join(map(re.escape, keys[start : start + 500]))
        found |= (
            pc.match_substring_regex(text, pattern, ignore_case=True).fill_null(False).to_numpy(zero_copy_only=False)
        )
    return found


def _counted_index(schema: pa.Schema) -> dict[str, Any] | None:
    """An index that pandas kept as a start and a step, which rows cannot be taken out of."""
    indexes = (schema.pandas_metadata or {}).get("index_columns", [])
    return next((i for i in indexes if isinstance(i, dict) and (i["name"] or (i["start"], i["step"]) != (0, 1))), None)


def rewrite_parquet(path: Path, target: Path, edit: RowEditor) -> None:
    with open_bytes(path) as file, pq.ParquetFile(file) as old, opener(path)(target, "wb") as sink:
        schema = old.schema_arrow
        exact = edit.exact()
        done = 0
        if index := _counted_index(schema):
            schema = schema.append(pa.field(str(index["name"] or NAMELESS), pa.int64())).remove_metadata()
        titles = _titles([NAMELESS if name == "__index_level_0__" else name for name in schema.names])
        with pq.ParquetWriter(sink, schema, compression="zstd") as new:
            for batch in old.iter_batches(2**17):
                # A dictionary would keep the values that no row uses any more.
                columns = [c.dictionary_decode() if pa.types.is_dictionary(c.type) else c for c in batch.columns]
                if index:
                    columns.append(pa.array(index["start"] + index["step"] * np.arange(done, done + len(batch))))
                done += len(batch)
                rows = np.flatnonzero(np.any([_worth_a_look(column, edit.traces, exact) for column in columns], 0))
                places = np.tile(np.arange(len(batch)), (len(columns), 1))
                kept = np.ones(len(batch), bool)
                added = [list[Any]() for _ in columns]
                for row, *values in zip(rows, *(column.take(rows).to_pylist() for column in columns), strict=True):
                    edited = edit(dict(zip(titles, values, strict=True)))
                    kept[row] = edited is not None
                    for i, value in enumerate((edited or {}).values()):
                        if value is not values[i]:
                            places[i, row] = len(batch) + len(added[i])
                            added[i].append(value)
                for i, (column, field) in enumerate(zip(columns, schema, strict=True)):
                    column = pa.concat_arrays([column, pa.array(added[i], column.type)]) if added[i] else column
                    column = column.take(places[i, kept])
                    columns[i] = column.dictionary_encode() if pa.types.is_dictionary(field.type) else column
                new.write_table(pa.table(columns, schema.names).cast(schema))


def rewrite_workbook(path: Path, target: Path, name: str, sheets: dict[str, tuple[list[str], int, RowEditor]]) -> None:
    """`sheets` has the header, its row's number and the editor for each sheet's title."""
    with open_workbook(path, name) as book:
        for title, (header, skip, edit) in sheets.items():
            sheet = book[title]
            dropped = []
            for cells in sheet.iter_rows(min_row=skip + 1, max_col=len(header)):
                row = dict(zip(_titles(header), (cell.value for cell in cells), strict=True))
                if (edited := edit(row)) is None:
                    dropped.append(cells[0].row)
                for cell, value in zip(cells, edited.values() if edited else [None] * len(cells), strict=True):
                    if value is not cell.value:
                        cell.value = value
                        cell.hyperlink = None
                        cell.comment = None
                        cell.data_type = "s" if isinstance(value, str) else cell.data_type  # never a formula
            for number in reversed(dropped):
                sheet.delete_rows(number)
        if not any(edit.changed for _, _, edit in sheets.values()):
            return
        if any(cell.data_type == "f" for sheet in book.worksheets for cells in sheet.iter_rows() for cell in cells):
            raise InputError(f"{name} has formulas, whose values we cannot keep. Save its tables as CSV.")
        book.save(target)
