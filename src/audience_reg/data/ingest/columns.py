"""Find our columns in a table, and read each value as what it is: an id, a label, a time or text."""

import logging
import re
from collections.abc import Mapping

from audience_reg.data.ingest.tables import TOO_LONG, Raw
from audience_reg.data.ingest.times import time_expression
from audience_reg.data.schema import COLUMNS, ID_COLUMNS, MAX_CELL, SCIENTIFIC, plain
from audience_reg.errors import InputError

logger = logging.getLogger(__name__)

_OWN_ID = {"articles": "article_id", "users": "user_id"}  # a table may call its id what the shares call it
_LOST_DIGITS = "has lost digits, as ids do when a spreadsheet saves them as numbers. Export the column as text."


class ColumnNames:
    """The user's names for our columns: {"text": "body"} for any table, {"shares.time": "sent"} for one."""

    def __init__(self, columns: Mapping[str, str] | None) -> None:
        self.given = {key.strip().lower(): name for key, name in (columns or {}).items()}
        self._unused = dict(self.given)
        for key, name in self.given.items():
            table, _, column = key.rpartition(".")
            known = COLUMNS.get(table, []) if table else [c for names in COLUMNS.values() for c in names]
            if column not in known or not isinstance(name, str):
                raise InputError(
                    f'columns: "{key}" is not a column of a corpus. Put our name first and yours second, '
                    'as in "text" or "articles.text" for your "body".'
                )

    def theirs(self, table: str, column: str) -> str:
        return self.given.get(f"{table}.{column}") or self.given.get(column) or column

    def wanted(self, table: str) -> list[str]:
        return [*COLUMNS[table], *(self.theirs(table, column) for column in COLUMNS[table])]

    def locate(self, raw: Raw, table: str, required: list[str]) -> dict[str, int]:
        """The position in `raw` of each of our columns that it has."""
        keys = [plain(name) for name in raw.header]
        found: dict[str, int] = {}
        for column in COLUMNS[table]:
            name = self.theirs(table, column)
            key = f"{table}.{column}" if f"{table}.{column}" in self.given else column
            # With {"id": "article_id"} for the articles, a share's article_id is still not its own id.
            taken = key == "id" and plain(name) in [keys[i] for i in found.values()]
            if key == column and (taken or plain(name) not in keys):
                name = column
            elif plain(name) in keys:
                self._unused.pop(key, None)
            if column == "id" and key == column and "id" not in keys and name == "id" and table in _OWN_ID:
                name = self.theirs("shares", _OWN_ID[table])
            if keys.count(plain(name)) > 1:
                raise InputError(f'{raw.name} has two columns named "{name}". Rename or remove one.')
            if plain(name) in keys:
                found[column] = keys.index(plain(name))
            elif column in required or key != column:
                raise InputError(
                    f'{raw.name} has no column "{self.theirs(table, column)}"; it has {_listed(raw.header)}. '
                    f'Rename one, or map it: columns={{"{table}.{column}": "NAME"}} '
                    f"(--columns {table}.{column}=NAME)."
                )
        if "title" in found and found["title"] == found["text"]:
            del found["title"]
        for i, name in enumerate(raw.header if table == "articles" else []):
            if i not in found.values() and re.fullmatch(r"split[_ -][a-z0-9_]+", name.lower()):
                found[f"split_{name[6:].lower()}"] = i
        if ignored := [name for i, name in enumerate(raw.header) if name and i not in found.values()]:
            logger.info("%s: not reading the columns %s", raw.name, _listed(ignored))
        return dict(sorted(found.items(), key=lambda item: item[0] if item[0].startswith("split_") else ""))

    def require_all_used(self) -> None:
        for key, name in self._unused.items():
            raise InputError(f'columns: no table has a column "{name}" to read as "{key}". Check its spelling.')


def _listed(names: list[str]) -> str:
    return ", ".join(f'"{name[:40]}"' for name in names[:20])


def _trimmed(text: str) -> str:
    return f"nullif(trim({text}, ' \t\r\n\u00a0'), '')"


def expression(raw: Raw, position: int, column: str) -> str:
    """SQL for the clean values of one column; NULL where a cell is empty. Refuses values that cannot be trusted."""
    cell = f"c{position}"
    kind = str(raw.db.sql(f"SELECT {cell} FROM {raw.table}").types[0])
    if kind.endswith("]") or kind.startswith(("STRUCT", "MAP")) or plain(raw.header[position]) in raw.nested:
        raise InputError(f'{raw.name}: "{raw.header[position]}" holds lists or records. Give one value a cell.')
    text = f"decode({cell})" if kind == "BLOB" else f"{cell}::VARCHAR"
    if kind in ("FLOAT", "DOUBLE"):
        text = f"nullif({text}, 'nan')"
    if kind in ("VARCHAR", "BLOB") and (bad := raw.first(f"strlen({text}) > {MAX_CELL}")):
        raise raw.error(bad[0], TOO_LONG)
    if column in ("text", "title", "description"):
        return f"CASE WHEN regexp_matches({text}, '[^\\s\\p{{Z}}]') THEN {text} END"
    if column == "time" and kind.startswith(("TIMESTAMP", "DATE")):
        return f"{cell}::TIMESTAMP"
    if "INT" not in kind:
        # Trimming is the costly step on ten million rows, and few tables need it.
        padded = raw.first(f"regexp_matches({text}, '^[\\s\u00a0]|[\\s\u00a0]$')")
        text = _trimmed(text) if padded else f"nullif({text}, '')"
    if column == "time":
        return time_expression(raw, text)
    if column in ID_COLUMNS:
        return text if "INT" in kind else _id(raw, text, column, exact_below=2**24 if kind == "FLOAT" else 2**53)
    if column == "label":
        if bad := raw.first(f"lower({text}) IN ('na', 'n/a', '#n/a', 'nan', 'null', '\\n')", text):
            fix = "Leave the cell empty if the article is unlabelled, or give the class another name."
            raise raw.error(bad[0], f'label "{bad[1]}" could be a class or a missing value. {fix}')
        return f"regexp_replace(lower(nfc_normalize({text})), '^(-?\\d+)[.,]0+$', '\\1')"
    return f"lower({text})" if column.startswith("split") else text


def _id(raw: Raw, text: str, column: str, exact_below: int) -> str:
    if not raw.first(f"contains({text}, '.') OR contains({text}, '+')"):
        return text
    scientific = f"regexp_full_match({text}, '{SCIENTIFIC}')"
    float_like = f"regexp_full_match({text}, '-?\\d+\\.0+')"
    if bad := raw.first(f"{scientific} OR ({float_like} AND abs(try_cast({text} AS DOUBLE)) >= {exact_below})", text):
        raise raw.error(bad[0], f'{column} "{bad[1]}" {_LOST_DIGITS}')
    # One empty cell makes pandas write a whole column as 12.0, 13.0; beside "12.1", "12.0" is a name.
    return text if raw.first(f"NOT {float_like}") else f"split_part({text}, '.', 1)"
