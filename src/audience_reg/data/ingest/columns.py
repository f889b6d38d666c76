"""Read each value of a column as what it is: an id, a label, a time or text."""

from audience_reg.data.ingest.samples import SAMPLE_ID, was_sampled
from audience_reg.data.ingest.tables import TOO_LONG, StagedTable
from audience_reg.data.ingest.times import time_expression
from audience_reg.data.schema import (
    AUTHOR_COLUMNS,
    ID_COLUMNS,
    LABEL_COLUMNS,
    MAX_CELL,
    SCIENTIFIC,
    plain,
)
from audience_reg.errors import InputError

# How databases, R and Reddit write an empty cell. "NA", "nan", "null" and "None" can be someone's name.
_NOTHING = r"'NULL', '\N', '<NA>'"
_NOBODY = f"{_NOTHING}, '(null)', 'N/A', '#N/A', '#REF!', '#VALUE!', '#NAME?', '[deleted]', '[removed]'"
_LOST_DIGITS = "has lost digits, as ids do when a spreadsheet saves them as numbers. Export the column as text."


def _trimmed(text: str) -> str:
    return f"nullif(trim({text}, ' \t\r\n\u00a0'), '')"


def expression(raw: StagedTable, position: int, column: str, is_user: bool = False) -> str:
    """SQL for the clean values of one column; NULL where a cell is empty. Refuses values that cannot be trusted."""
    cell = f"c{position}"
    kind = raw.kind(position)
    title = raw.header[position]
    text = raw.as_text(position)
    is_nested = plain(title) in raw.nested
    if column in AUTHOR_COLUMNS:  # nothing is learned from it, so nothing in it is refused
        ids = f"try_cast({text} AS JSON) ->> ['did', 'id_str', 'uri', 'id']"
        return f"if({text} LIKE '{{%', list_any_value({ids}), {text})" if is_nested else _trimmed(text)
    if title in raw.unreadable:
        raise InputError(f'{raw.name}: "{title}" has a type that we cannot read. Save it as text.')
    if is_nested and column not in ("label", "labels"):
        _refuse_nested(raw, text, title, column)
    if kind == "BLOB":
        text = f"try(decode({cell}))"
        if column in ID_COLUMNS:
            text = f"if(regexp_full_match({text}, '\\PC*'), {text}, lower(hex({cell})))"
        raw.refuse(f"{cell} NOTNULL AND {text} IS NULL", f'"{title}" holds bytes that are not UTF-8. Save it as text.')
    if kind in ("FLOAT", "DOUBLE"):
        text = f"nullif(nullif({text}, 'nan'), '-nan')"
    if kind in ("VARCHAR", "BLOB"):
        raw.refuse(f"strlen({text}) > {MAX_CELL}", TOO_LONG)
    if column in ("text", "title", "description"):
        text = f"CASE WHEN regexp_matches({text}, '[^\\s\\p{{Z}}]') THEN {text} END"
        return text if raw.stored else f"if({cell}::VARCHAR IN ({_NOTHING}), NULL, {text})"
    if column == "time" and kind.startswith(("TIMESTAMP", "DATE")):
        return f"{cell}::TIMESTAMP"
    if "INT" in kind:
        return time_expression(raw, text) if column == "time" else text
    # Trimming is the costly step on ten million rows, and few tables need it.
    padded = raw.first(f"regexp_matches({text}, '^[\\s\u00a0]|[\\s\u00a0]$')")
    text = _trimmed(text) if padded else f"nullif({text}, '')"
    if column == "time":
        return time_expression(raw, text)
    if column in LABEL_COLUMNS:
        return text
    if was_sampled(raw) and position == raw.position(SAMPLE_ID):
        return f"regexp_replace({text}, '^id:', '')"
    is_nothing = f"{text} IN ({_NOBODY if is_user else _NOTHING})"
    if not raw.stored and raw.first(is_nothing):
        text = f"if({is_nothing}, NULL, {text})"
    if column in ID_COLUMNS:
        return _id(raw, text, column, 2**24 if kind == "FLOAT" else 2**53, is_user)
    return f"lower({text})" if column.startswith("split") else text


def _refuse_nested(raw: StagedTable, text: str, title: str, column: str) -> None:
    if found := raw.first(f"left({text}, 1) IN ('[', '{{')", f"left({text}, 1)"):
        fix = f'Map one of its fields, as in --columns {column}="{title}.NAME".'
        if found[1] == "[":
            fix = "Join its pieces into one text." if column in ("text", "title") else "Give one value a cell."
        raise raw.error(found[0], f'"{title}" holds lists or records. {fix}')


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
