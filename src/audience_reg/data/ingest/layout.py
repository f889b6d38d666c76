"""Which files of a folder are parts of which table, and which only look so."""

import re
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from audience_reg.data.ingest.table_files import COMPRESSED, ENDING, headers
from audience_reg.data.schema import READ

_TABLES = "|".join(READ)
# A table's name, then perhaps more that does not make it another word: shares-2, shares_monday, shares.snappy.
_NAMED = re.compile(rf"({_TABLES})((?:[\W_\d][^/]*)?)(?:/(.+))?", re.IGNORECASE)
_ALIKE = re.compile(rf"(?i)(?<![a-z])({'|'.join(table[:-1] for table in READ)})(?:s|ers|(?![a-z]))")
_SPARE = r"old|bak|backup|copy|orig|original|raw|te?mp|pred\w*|erased?|deleted?"
_OTHER_TABLE = r"\.(xlsb?|ods|txt|tab|dat|arrow|feather|orc|avro|pkl|pickle|rds|dta|7z|rar|lz4|br)$"
_DATA = re.compile(rf"(?i){ENDING}(\.|$)|{COMPRESSED}$|(^|/)[^.]*$|{_OTHER_TABLE}")
_OF_A_RUN = re.compile(r"/(\w*config\.json|test_results\.json|verdicts\.json|checkpoint-\d+/)")
_HEADERS = {
    "shares": {"articleid", "userid"},
    "follows": {"follower", "followee"},
    "articles": {"id", "text", "label"},
    "labels": {"id", "label"},
}

is_table_file = re.compile(f"(?i){ENDING}$").search
is_table_folder = _NAMED.fullmatch
is_spare = re.compile(f"(?i)(?<![a-z])({_SPARE})(?![a-z])").search  # marked as a copy that is not meant to be read


class Layout(NamedTuple):
    """Each is keyed by a file's name, in natural order."""

    parts: dict[str, str]  # the table that it is a part of
    unreadable: dict[str, str]  # the same, in a format that we do not read
    notes: dict[str, str]  # that it looks like a part, and is not read

    def of(self, *tables: str) -> list[str]:
        return [name for name, table in self.parts.items() if table in tables]


def stem(name: str) -> str:
    return re.sub(rf"(?i)({ENDING}|(\.tar)?{COMPRESSED}|\.(tar|tgz|tbz2|txz))$", "", name)


def natural_order(name: str) -> list[str]:
    """The plain file first, then shares-2 before shares-10."""
    return [piece.zfill(30) if piece.isdigit() else piece for piece in re.split(r"(\d+)", stem(name).casefold())]


def find_tables(names: Iterable[str], home: str = "") -> Layout:
    """Sort out the files in the folder `home`, which is "" or ends in a slash."""
    layout = Layout({}, {}, {})
    near = [n for n in names if n.startswith(home) and (n.find("/", len(home)) < 0 or _NAMED.match(n, len(home)))]
    runs = {name[len(home) :].partition("/")[0] for name in near if _OF_A_RUN.search(name, len(home))}
    for name in sorted(sorted(near), key=natural_order):
        here = name.removeprefix(home)
        top, _, inside = here.partition("/")
        if not (match := _NAMED.fullmatch(here)):
            alike = not inside and re.search(f"(?i)^(?!~\\$).*({ENDING}$|{_OTHER_TABLE})", top) and table_by_name(top)
            if alike:
                layout.notes[name] = unread(name, alike)
            continue
        table = match[1].lower()
        rest = match[2]
        if top in runs or "/_" in here or not _DATA.search(here):  # Spark leaves a file _SUCCESS
            continue
        # A folder may hold anything, so only a number after the table's name makes it a part.
        is_part = not inside or not re.search(r"(?i)[a-z]", stem(top)[len(table) :]) or re.search(r"\d", rest)
        if is_spare(rest) or not is_part:
            layout.notes[home + top] = unread(home + top, table)
        else:
            (layout.parts if is_table_file(here) else layout.unreadable)[name] = table
    return layout


def table_by_name(name: str) -> str | None:
    """The table that a file's name speaks of, as "week2_shares.csv" does."""
    return f"{match[1].lower()}s" if (match := _ALIKE.search(name)) else None


def table_by_header(path: Path) -> str | None:
    """The table whose columns a file of another name has. What `predict` and `label` write has a score, and is none."""
    found = [header for header in headers(path) if "score" not in header]
    return next((table for header in found for table, columns in _HEADERS.items() if columns <= header), None)


def unread(name: str, table: str) -> str:
    return f"{name} is not read. If it is a part of the table {table}, give it a name such as {table}-2.csv"
