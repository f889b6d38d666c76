"""Which files of a folder are parts of which table, and which only look so."""

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from audience_reg.data.ingest.files import DAMAGED, is_workbook
from audience_reg.data.ingest.table_files import COMPRESSED, ENDING
from audience_reg.data.ingest.workbooks import open_workbook
from audience_reg.data.schema import READ, plain
from audience_reg.errors import InputError
from audience_reg.storage import open_bytes

_TABLES = "|".join(READ)
# A table's name, then perhaps more that does not make it another word: shares-2, shares_monday, shares.snappy.
_NAMED = re.compile(rf"({_TABLES})((?:[\W_\d][^/]*)?)(?:/(.+))?", re.IGNORECASE)
_ALIKE = re.compile(rf"(?i)(?<![a-z])({'|'.join(table[:-1] for table in READ)})(?:s|ers|(?![a-z]))")
_SPARE = re.compile(r"(?i)(?<![a-z])(old|bak|backup|copy|orig|original|raw|te?mp|pred\w*|erased?|deleted?)(?![a-z])")
_IS_TABLE = re.compile(f"{ENDING}$", re.IGNORECASE)
_OTHER_TABLE = re.compile(r"(?i)\.(xlsb?|ods|txt|tab|dat|arrow|feather|orc|avro|pkl|pickle|rds|dta|7z|rar|lz4|br)$")
_OF_A_RUN = re.compile(r"/(\w*config\.json|test_results\.json|verdicts\.json|checkpoint-\d+/)")
_HEADERS = {
    "shares": {"articleid", "userid"},
    "follows": {"follower", "followee"},
    "articles": {"id", "text", "label"},
    "labels": {"id", "label"},
}


@dataclass
class Layout:
    parts: dict[str, list[str]] = field(default_factory=lambda: defaultdict(list))
    unreadable: list[tuple[str, str]] = field(default_factory=list)  # (table, file) in a format that we do not read
    notes: list[str] = field(default_factory=list)

    def names(self) -> list[str]:
        return [name for names in self.parts.values() for name in names] + [name for _, name in self.unreadable]


def is_table_file(name: str) -> bool:
    return bool(_IS_TABLE.search(name))


def is_table_folder(name: str) -> bool:
    return bool(_NAMED.fullmatch(name))


def stem(name: str) -> str:
    return re.sub(rf"(?i)({ENDING}|(\.tar)?{COMPRESSED}|\.(tar|tgz|tbz2|txz))$", "", name)


def natural_order(name: str) -> list[str]:
    """The plain file first, then shares-2 before shares-10."""
    return [piece.zfill(30) if piece.isdigit() else piece for piece in re.split(r"(\d+)", stem(name).casefold())]


def find_tables(names: Iterable[str], home: str = "") -> Layout:
    """Sort out the files in the folder `home`, which is "" or ends in a slash."""
    layout = Layout()
    near = [n for n in names if n.startswith(home) and (n.find("/", len(home)) < 0 or _NAMED.match(n, len(home)))]
    runs = {name[len(home) :].partition("/")[0] for name in near if _OF_A_RUN.search(name, len(home))}
    for name in sorted(near, key=lambda name: (natural_order(name), name)):
        here = name[len(home) :]
        top, _, inside = here.partition("/")
        if not (match := _NAMED.fullmatch(here)):
            alike = not inside and not top.startswith("~$") and table_by_name(top)
            if alike and (is_table_file(top) or _OTHER_TABLE.search(top)):
                layout.notes.append(unread(name, alike))
            continue
        table = match[1].lower()
        rest = match[2]
        if top in runs or any(piece.startswith("_") for piece in inside.split("/")):  # or Spark's _SUCCESS
            continue
        # A folder may hold anything, so only a number after the table's name makes it a part.
        is_part = not inside or not re.search(r"[a-z]", stem(top)[len(table) :], re.I) or re.search(r"\d", rest)
        if is_spare(rest) or not is_part:
            if (note := unread(home + top, table)) not in layout.notes and _is_data(here):
                layout.notes.append(note)
        elif is_table_file(here):
            layout.parts[table].append(name)
        elif _is_data(here):
            layout.unreadable.append((table, name))
    return layout


def is_spare(name: str) -> bool:
    """Whether a file's name marks it as a copy that is not meant to be read."""
    return bool(_SPARE.search(name))


def table_by_name(name: str) -> str | None:
    """The table that a file's name speaks of, as "week2_shares.csv" does."""
    return f"{match[1].lower()}s" if (match := _ALIKE.search(name)) else None


def _is_data(name: str) -> bool:
    return bool(re.search(rf"(?i){ENDING}(\.|$)|{COMPRESSED}$|(^|/)[^.]*$", name) or _OTHER_TABLE.search(name))


def unread(name: str, table: str) -> str:
    return f"{name} is not read. If it is a part of the table {table}, give it a name such as {table}-2.csv"


def table_by_header(path: Path) -> str | None:
    """The table whose columns a file of another name has. What `predict` and `label` write has a score, and is none."""
    found = [header for header in headers(path) if "score" not in header]
    return next((table for header in found for table, columns in _HEADERS.items() if columns <= header), None)


def headers(path: Path) -> list[set[str]]:
    """The plain names in each of a file's first rows, one of which may be its header."""
    rows: list[Sequence[object]] = []
    with suppress(*DAMAGED, pa.ArrowException, InputError), open_bytes(path) as file:
        start = file.read(4096)
        if start.startswith(b"PAR1"):
            rows = [pq.read_schema(path).names]
        elif is_workbook(path):
            with open_workbook(path, path.name, read_only=True) as book:
                rows = [row for sheet in book.worksheets for row in sheet.iter_rows(max_row=30, values_only=True)]
        else:
            rows = [re.split(r"[,;:|\t]", line) for line in start.decode(errors="replace").splitlines()]
    return [{plain(str(cell)) for cell in row} for row in rows]
