"""Find our columns in a table, and read each value as what it is: an id, a label, a time or text."""

import logging
import re
from collections.abc import Mapping

from audience_reg.data.ingest.tables import NAMELESS, TOO_LONG, StagedTable
from audience_reg.data.ingest.times import time_expression
from audience_reg.data.schema import ID_COLUMNS, LABEL_COLUMNS, MAX_CELL, READ, SCIENTIFIC, plain
from audience_reg.errors import InputError

logger = logging.getLogger(__name__)

# A table may call its id what the shares call it.
_OWN_ID = {"articles": ["article_id"], "users": ["user_id"], "labels": ["article_id", "uri", "url", "link"]}
# How databases, R and Reddit write an empty cell. "NA", "nan", "null" and "None" can be someone's name.
_NOTHING = ("NULL", "\\N", "<NA>")
NOBODY = (*_NOTHING, "(null)", "N/A", "#N/A", "#REF!", "#VALUE!", "#NAME?", "[deleted]", "[removed]")
_LOST_DIGITS = "has lost digits, as ids do when a spreadsheet saves them as numbers. Export the column as text."


class ColumnNames:
    """The user's names for our columns: {"text": "body"} for any table, {"shares.time": "sent"} for one."""

    def __init__(self, columns: Mapping[str, str] | None) -> None:
        self.given = {key.strip().lower(): name for key, name in (columns or {}).items()}
        self._unused = dict(self.given)
        for key, name in self.given.items():
            table, _, column = key.rpartition(".")
            known = READ.get(table, []) if table else [c for names in READ.values() for c in names]
            if column not in known or not isinstance(name, str):
                raise InputError(
                    f'columns: "{key}" is not a column of a corpus. Put our name first and yours second, '
                    'as in "text" or "articles.text" for your "body".'
                )

    def theirs(self, table: str, column: str) -> str:
        return self.given.get(f"{table}.{column}") or self.given.get(column) or column

    def wanted(self, table: str) -> list[str]:
        return [*READ[table], *(self.theirs(table, column) for column in READ[table]), *_OWN_ID.get(table, ())]

    def _find(self, raw: StagedTable, name: str, mapped: bool) -> int | None:
        """The column of this name. Case and punctuation count only where two columns differ in nothing else."""
        found = [i for i, title in enumerate(raw.header) if plain(title) == plain(name)]
        if not found and mapped and plain(name) in ("", "index") and NAMELESS in raw.header:
            return raw.header.index(NAMELESS)
        if len(found) > 1:
            found = [i for i in found if raw.header[i].casefold() == name.casefold()] or found
        if len(found) > 1 and mapped:
            found = [i for i in found if raw.header[i] == name] or found
        if len(found) > 1:
            raise InputError(f'{raw.name} has two columns named "{name}". Rename or remove one.')
        return found[0] if found else None

    def _id(self, raw: StagedTable, table: str) -> int | None:
        """An id column under another name, or a pandas index."""
        own, *others = _OWN_ID[table]
        for name in (self.theirs("shares", own), own, *others):
            if (position := self._find(raw, name, mapped=False)) is not None:
                return position
        # Beside a column such as "news_id", the index may only count the rows.
        if NAMELESS in raw.header and not has_other_id(raw):
            cell = f"c{raw.header.index(NAMELESS)}"
            query = f"SELECT count(DISTINCT {cell}) = count(*) FROM {raw.table} WHERE {raw.filled}"
            if raw.db.execute(query).fetchall()[0][0]:
                return raw.header.index(NAMELESS)
        return None

    def locate(self, raw: StagedTable, table: str, required: list[str]) -> dict[str, int]:
        """The position in `raw` of each of our columns that it has. Of the label columns, only one is read."""
        found: dict[str, int] = {}
        mapped = []
        for column in READ[table]:
            key = f"{table}.{column}" if f"{table}.{column}" in self.given else column
            position = self._find(raw, self.given[key], mapped=True) if key in self.given else None
            # With {"id": "article_id"} for the articles, a share's article_id is still not its own id.
            if position is not None and not (key == "id" and position in found.values()):
                self._unused.pop(key, None)
                mapped.append(column)
            else:
                position = self._find(raw, column, mapped=False)
            if position is None and column == "id" and table in _OWN_ID:
                position = self._id(raw, table)
            if position is not None:
                found[column] = position
            elif column in required:
                raise self.missing(raw, table, column)
        if "title" in found and found["title"] == found["text"]:
            del found["title"]
        taken = {found[column] for column in mapped if column in found}
        offered = [c for c in LABEL_COLUMNS if c in found and (c in mapped or found[c] not in taken)]
        offered.sort(key=lambda c: (c not in mapped, not raw.first(f"c{found[c]}::VARCHAR <> ''")))
        found = {column: i for column, i in found.items() if column not in LABEL_COLUMNS or column in offered[:1]}
        if table == "labels" and not offered:
            raise self.missing(raw, table, "label")
        for i, name in enumerate(raw.header if table == "articles" else []):
            if i not in found.values() and re.fullmatch(r"split[_ -][a-z0-9_]+", name.lower()):
                found[f"split_{name[6:].lower()}"] = i
        if ignored := [name for i, name in enumerate(raw.header) if name and i not in found.values()]:
            logger.info("%s: not reading the columns %s", raw.name, _listed(ignored))
        return dict(sorted(found.items(), key=lambda item: item[0] if item[0].startswith("split_") else ""))

    def missing(self, raw: StagedTable, table: str, column: str) -> InputError:
        return InputError(
            f'{raw.name} has no column "{self.theirs(table, column)}"; it has {_listed(raw.header)}. '
            f'Rename one, or map it: columns={{"{table}.{column}": "NAME"}} (--columns {table}.{column}=NAME).'
        )

    def require_all_used(self) -> None:
        for key, name in self._unused.items():
            raise InputError(f'columns: no table has a column "{name}" to read as "{key}". Check its spelling.')


def has_other_id(raw: StagedTable) -> bool:
    names = (name for name in raw.header if re.search(r"(?i:^id|[\W_]id)(_str)?$|[a-z]I[dD]$", name))
    return any(not re.match(r"(?i)user|author|account", name) for name in names)


def _listed(names: list[str]) -> str:
    return ", ".join(f'"{name[:40]}"' for name in names[:20])


def _trimmed(text: str) -> str:
    return f"nullif(trim({text}, ' \t\r\n\u00a0'), '')"


def _quoted(values: tuple[str, ...]) -> str:
    return "('" + "', '".join(values) + "')"


def expression(raw: StagedTable, position: int, column: str, is_user: bool = False) -> str:
    """SQL for the clean values of one column; NULL where a cell is empty. Refuses values that cannot be trusted."""
    cell = f"c{position}"
    kind = raw.kind(position)
    title = raw.header[position]
    if title in raw.unreadable:
        raise InputError(f'{raw.name}: "{title}" has a type that we cannot read. Save it as text.')
    if kind.endswith("]") and column in ("label", "labels"):
        return f"to_json({cell})::VARCHAR"
    nested = kind.endswith("]") or kind.startswith(("STRUCT", "MAP"))
    if nested or (plain(title) in raw.nested and column not in ("label", "labels") and _holds_json(raw, cell)):
        fix = f'Give one value a cell, or map a field of it, as in --columns {column}="{title}.NAME".'
        raise InputError(f'{raw.name}: "{title}" holds lists or records. {fix}')
    text = f"{cell}::VARCHAR"
    if kind == "BLOB" and column in ID_COLUMNS:
        text = f"if(regexp_full_match(try(decode({cell})), '\\PC*'), try(decode({cell})), lower(hex({cell})))"
    elif kind == "BLOB":
        text = f"try(decode({cell}))"
        if bad := raw.first(f"{cell} NOTNULL AND {text} IS NULL"):
            raise raw.error(bad[0], f'"{title}" holds bytes that are not UTF-8. Save it as text.')
    if kind in ("FLOAT", "DOUBLE"):
        text = f"nullif(nullif({text}, 'nan'), '-nan')"
    if kind in ("VARCHAR", "BLOB") and (bad := raw.first(f"strlen({text}) > {MAX_CELL}")):
        raise raw.error(bad[0], TOO_LONG)
    if column in ("text", "title", "description"):
        text = f"CASE WHEN regexp_matches({text}, '[^\\s\\p{{Z}}]') THEN {text} END"
        return text if raw.stored else f"if({cell}::VARCHAR IN {_quoted(_NOTHING)}, NULL, {text})"
    if column == "time" and kind.startswith(("TIMESTAMP", "DATE")):
        return f"{cell}::TIMESTAMP"
    if "INT" not in kind:
        # Trimming is the costly step on ten million rows, and few tables need it.
        padded = raw.first(f"regexp_matches({text}, '^[\\s\u00a0]|[\\s\u00a0]$')")
        text = _trimmed(text) if padded else f"nullif({text}, '')"
    if column == "time":
        return time_expression(raw, text)
    if column in LABEL_COLUMNS:
        return text
    nothing = _quoted(NOBODY if is_user else _NOTHING)
    if "INT" not in kind and not raw.stored and raw.first(f"{text} IN {nothing}"):
        text = f"if({text} IN {nothing}, NULL, {text})"
    if column in ID_COLUMNS and "INT" not in kind:
        return _id(raw, text, column, 2**24 if kind == "FLOAT" else 2**53, is_user)
    return f"lower({text})" if column.startswith("split") else text


def _holds_json(raw: StagedTable, cell: str) -> bool:
    return bool(raw.first(f"left({cell}::VARCHAR, 1) IN ('[', '{{')"))


def _id(raw: StagedTable, text: str, column: str, exact_below: int, is_user: bool) -> str:
    if not raw.first(f"contains({text}, '.') OR contains({text}, '+')"):
        return text
    scientific = f"regexp_full_match({text}, '{SCIENTIFIC}')"
    float_like = f"regexp_full_match({text}, '-?\\d+\\.0+')"
    if bad := raw.first(f"{scientific} OR ({float_like} AND abs(try_cast({text} AS DOUBLE)) >= {exact_below})", text):
        raise raw.error(bad[0], f'{column} "{bad[1]}" {_LOST_DIGITS}')
    # One empty cell makes pandas write numbers as 12.0, 13.0. But beside "12.1", "12.0" is an article's name.
    others = f"NOT {float_like}" if raw.stored else f"regexp_full_match({text}, '-?\\d+\\.\\d*[1-9]\\d*')"
    if not raw.first(float_like) or ((raw.stored or not is_user) and raw.first(others)):
        return text
    return f"if({float_like}, split_part({text}, '.', 1), {text})"
