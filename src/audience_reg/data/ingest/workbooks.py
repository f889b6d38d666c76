"""Read a sheet of an Excel workbook, by way of CSV, so that the same rules hold for both."""

import csv
import warnings
import zipfile
from collections.abc import Iterator
from contextlib import closing, contextmanager
from itertools import zip_longest
from pathlib import Path
from typing import Any
from xml.etree.ElementTree import ParseError

from audience_reg.data.ingest.files import check_unpacked
from audience_reg.data.schema import plain
from audience_reg.errors import InputError


@contextmanager
def open_workbook(path: Path, name: str, **options: bool) -> Iterator[Any]:
    import openpyxl  # slow to import

    with zipfile.ZipFile(path) as archive:
        check_unpacked(path, sum(member.file_size for member in archive.infolist()))
    try:
        with warnings.catch_warnings(), path.open("rb") as file:
            warnings.filterwarnings("ignore", module="openpyxl")  # about styles and drop-down lists
            with closing(openpyxl.load_workbook(file, **options)) as book:
                yield book
    except (KeyError, ParseError) as error:
        raise InputError(f"{name} is a damaged workbook ({error}). Save it again.") from error


def sheet_names(path: Path, name: str) -> list[str]:
    with open_workbook(path, name, read_only=True) as book:
        return [sheet.title for sheet in book.worksheets]


def cell_text(value: Any) -> str:
    if isinstance(value, int | float) and abs(value) >= 1e15:
        return f"{value:.14E}"  # a spreadsheet keeps 15 digits of a number; written so, it is refused as an id
    return "" if value is None else str(value).replace("\r\n", "\n").replace("\r", "\n")


def sheet_as_csv(path: Path, name: str, wanted: list[str], copy: Path, title: str | None) -> str:
    """Write the sheet with this title, or else the one with the most wanted columns, and give its title."""
    names = set(map(plain, wanted))

    def merit(sheet: Any) -> int:
        sheet.reset_dimensions()  # some programs declare a size of one cell
        rows = sheet.iter_rows(max_row=30, values_only=True)
        return max((len(names & {plain(cell_text(cell)) for cell in row}) for row in rows), default=-1)

    with open_workbook(path, name, read_only=True, data_only=True) as book:
        merits = {sheet.title: merit(sheet) for sheet in book.worksheets if title in (None, sheet.title)}
        best, *others = (title for title in merits if merits[title] == max(merits.values()))
        if others and merits[best] > 0:
            raise InputError(
                f'{name} has the same columns on the sheets "{best}" and "{others[0]}". '
                "Keep one, or save each as a file of its own."
            )
        rows = [list(map(cell_text, row)) for row in book[best].values]
    columns = zip_longest(*rows, fillvalue="")  # rows end at their last filled cell
    with copy.open("w", encoding="utf-8", newline="") as file:
        csv.writer(file, lineterminator="\n").writerows(zip(*columns, strict=True))
    return best
