"""Labels as people and labelling tools save them: in which column, who gave each, and what one cell says."""

import ast
import json
import math
import re
import unicodedata
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NamedTuple

from audience_reg.data.ingest.tables import StagedTable, first_row

# What a row says of its label. Without a verdict, a row gives an article's whole answer.
ACCEPTED = "accepted"
REJECTED = "rejected"
WITHDRAWN = "withdrawn"
SKIPPED = "skipped"

_VOTERS = ["annotator", "rater", "coder", "labeler", "labeller", "reviewer", "judge", "worker"]
# A tuple prints as SQL's list.
_TRUE = ("true", "1", "1.0", "yes")
_FALSE = ("false", "0", "0.0", "no", "", "na", "nan", "null", "none")
_ANSWERS = ("accept", "reject", "ignore")

MISSING = {"-100", "na", "<na>", "n/a", "#n/a", "nan", "null", "\\n"} | {
    f"{start}{end}" for start in ("un", "not ", "not_") for end in ("labeled", "labelled")
}
# Each is a class in some corpora, and stands for "not looked at yet" in others.
DOUBTFUL = re.compile(r"none|unknown|unk|undefined|missing|nil|tbd|todo|pending|no[ _]label|#\S+[!?]|\?+|[-–—]+|\.")
_QUOTED = re.compile(r"""'((?:[^'\\]|\\.)*)'|"((?:[^"\\]|\\.)*)"|([^,\s'"][^,'"]*)""")

_YES = {"1", "true", "yes", "y", "x", "✓"}
_NO = {"0", "false", "no", "n"}
_BLANK = {"", "none", "-1", *MISSING}
_RECORD = re.compile(r"""\[?\s*\{\s*['"}]|\[\s*\[""")
_LIST = re.compile(r"""\[\s*(['"\]]|[-\d.,\s]+\]$)""")


def tool_label_column(raw: StagedTable) -> int | None:
    """Where a table without any of our label columns has its labels, if its content shows that."""
    cats = raw.position("cats")  # spaCy
    if cats is not None and raw.first(f"starts_with({raw.as_text(cats)}, '{{')"):
        return cats
    for name in ("annotations", "completions"):  # Label Studio
        annotations = raw.position(name)
        has_choices = r"""'from_name' IN {0} AND regexp_matches({0}, '["''](choices|taxonomy)["'']')"""
        if annotations is not None and raw.first(has_choices.format(raw.as_text(annotations))):
            return annotations
    if _answer_column(raw) is not None:  # Prodigy
        return raw.position("accept")
    return raw.position("val") if _is_labellers(raw) else None


def add_marks(raw: StagedTable, positions: list[int], title: str) -> int:
    """Make one column of records, such as {"spam": 1, "abuse": 0}, from a column for each label."""
    position = len(raw.header)
    pairs = ", ".join(f"?, c{i}::VARCHAR" for i in positions)
    raw.db.execute(f"ALTER TABLE {raw.table} ADD COLUMN c{position} VARCHAR")
    raw.db.execute(
        f"UPDATE {raw.table} SET c{position} = json_object({pairs}) WHERE {raw.filled}",
        [raw.header[i] for i in positions],
    )
    raw.header = [*raw.header, title]
    return position


def verdict(raw: StagedTable, table: str, label: int) -> str:
    """SQL for what each row says of the label in the column `label`."""
    answer = _answer_column(raw)
    if answer == label:  # "accept" and "reject" are the classes
        return f"if({_word(label)} = 'ignore', '{SKIPPED}', NULL)"
    if answer is not None:
        word = _word(answer)
        if odd := raw.first(f"{word} NOT IN {(*_ANSWERS, '')}", word):
            raise raw.error(
                odd[0], f'"answer" is "{odd[1][:40]}". Write accept, reject or ignore, as in the other rows.'
            )
        return f"CASE {word} WHEN 'accept' THEN '{ACCEPTED}' WHEN 'reject' THEN '{REJECTED}' ELSE '{SKIPPED}' END"

    is_labellers = _is_labellers(raw)
    negated = raw.position("neg", "negated")  # among articles it may well be a score of sentiment
    if negated is not None and (table == "labels" or is_labellers):
        word = _word(negated)
        odd = raw.first(f"{word} NOT IN {_TRUE + _FALSE}", word)
        if odd is None:
            return f"if({word} IN {_TRUE}, '{WITHDRAWN}', '{ACCEPTED}')"
        if is_labellers:
            raise raw.error(odd[0], f'"{raw.header[negated]}" is "{odd[1][:40]}". Write true or false.')
    cancelled = raw.position("was_cancelled")
    if cancelled is not None:
        return f"if({_word(cancelled)} IN {_TRUE}, '{SKIPPED}', NULL)"
    return f"'{ACCEPTED}'" if is_labellers else "NULL"


def voter(raw: StagedTable) -> str:
    """SQL for who gave each row's label."""
    names = [*_VOTERS, *(f"{name}_id" for name in _VOTERS), "completed_by", "_session_id"]
    position = raw.position("src") if _is_labellers(raw) else raw.position(*names)
    return "NULL" if position is None else f"nullif(trim(c{position}::VARCHAR), '')"


def _word(position: int) -> str:
    return f"lower(trim(coalesce(c{position}::VARCHAR, '')))"


def _answer_column(raw: StagedTable) -> int | None:
    """Prodigy's verdicts. Any other column "answer" mostly has other words."""
    position = raw.position("answer")
    if position is None:
        return None
    word = _word(position)
    query = f"SELECT avg(({word} IN {_ANSWERS})::INTEGER) > 0.5 FROM {raw.table} WHERE {word} <> ''"
    return position if first_row(raw.db, query)[0] else None


def _is_labellers(raw: StagedTable) -> bool:
    """Whether the rows are labels as Bluesky's labellers publish them: one value each, which a later row may negate."""
    return raw.position("val") is not None and raw.position("uri") is not None


def name_of(text: object) -> str:
    """A label without case or padding, and "1" for "1.0"."""
    # Letter by letter, as DuckDB lowered the labels of stored corpora: no final sigma, and no dot on a Turkish i.
    lowered = "".join(letter.lower()[0] for letter in unicodedata.normalize("NFC", str(text)).strip(" \t\r\n\u00a0"))
    return re.sub(r"^(-?\d+)[.,]0+$", r"\1", lowered)


def listed(text: str) -> list[str] | None:
    """The names in a list as JSON, Python or NumPy writes it. None if the text is no list."""
    if not (text.startswith("[") and text.endswith("]")):
        return None
    with suppress(ValueError, RecursionError):
        return ["nan" if value is None else name_of(value) for value in json.loads(text)]
    if re.fullmatch(r"[-\d.\s]+", text[1:-1]):
        return [name_of(number.rstrip(".")) for number in text[1:-1].split()]
    return [name_of("".join(groups)) for groups in _QUOTED.findall(text[1:-1])]


def has_decimal_comma(text: str) -> bool:
    """True for "1,5". "1,500" could be two different numbers."""
    return bool(re.fullmatch(r"-?\d+,\d+", text)) and not re.fullmatch(r"-?[1-9]\d{0,2},\d{3}", text)


def number_of(text: str, decimal_comma: bool = False) -> float | None:
    """The finite number that a cell spells, if any. `decimal_comma` says that its column writes numbers so."""
    if decimal_comma and re.fullmatch(r"-?[1-9]\d{0,2}\.\d{3}", text):
        return None
    if decimal_comma or has_decimal_comma(text):
        text = text.replace(",", ".")
    with suppress(ValueError):
        if math.isfinite(number := float(text.replace("−", "-"))):
            return number
    return None


def bare(name: str) -> str:
    """A label without what a slip of the hand adds: a final stop, more spaces, wide letters, unseen characters.

    "y" and "n" are spelled out.
    """
    name = re.sub(r"\x1b\[[\d;]*m|[\x00-\x08\x7f\u200b-\u200f\ufeff]", "", name) or name
    name = " ".join(unicodedata.normalize("NFKC", name).split()).rstrip(".,;。") or name
    return {"y": "yes", "n": "no"}.get(name, name)


class NoLabelsError(ValueError):
    """A record that says something else than which labels apply. The message goes on from "the label ..."."""


class Answer(NamedTuple):
    """What one annotator said of one article."""

    names: list[str]
    denies: bool = False  # whether it says outright that some label does not apply
    has_blanks: bool = False  # whether it has a place for some label, and leaves that empty
    question: str = ""  # in Label Studio, the name of the control


def answers_in(text: str, column: str, expects_lists: bool) -> list[Answer] | None:
    """The answers in a cell, or None if it is plain text. Unless it `expects_lists`, "[Serious]" is plain text."""
    if _RECORD.match(text):
        return list(_answers(_parsed(text), column))
    names = listed(text) if expects_lists or _LIST.match(text) else None
    return None if names is None else [Answer(names)]


def with_indicators(cells: list[list[Answer]]) -> list[list[Answer]]:
    """The cells of a column. If all are like [0, 1, 1], with a place for each label, they name the places' numbers."""
    if any(len(answers) != 1 for answers in cells):
        return cells
    lists = [tuple(answer.names) for (answer,) in cells]
    known = {marks for marks in lists if not marks or set(marks) - MISSING - {"-1"}}
    widths = set(map(len, known))
    if len(widths) != 1 or min(widths) < 2 or set().union(*known) - {"0", "1", "true", "false"}:
        return cells
    digits = len(str(min(widths) - 1))
    places = {marks: [f"{i:0{digits}}" for i, mark in enumerate(marks) if mark in _YES] for marks in known}
    return [[Answer(places.get(marks, ["nan"]), denies=True)] for marks in lists]


def _parsed(text: str) -> Any:
    for parse in (json.loads, ast.literal_eval):  # pandas writes a record into a CSV file as Python prints it
        with suppress(ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
            return parse(text)
    raise NoLabelsError("is a record that is cut off or nested too deeply. Write the label's name in its place.")


def _answers(value: Any, column: str) -> Iterator[Answer]:
    records = value if isinstance(value, list) else [value]
    for record in records:
        if not isinstance(record, dict):
            raise _not_labels(record, column)
        if isinstance(record.get("result"), list):
            yield from _annotation(record, column)
        elif len(records) > 1:
            raise _not_labels(record, column)
        else:
            chosen = _chosen(record, column)
            yield _marks(record, column) if chosen is None else Answer(chosen)


def _annotation(annotation: dict[str, Any], column: str) -> Iterator[Answer]:
    """Label Studio's. Its notes and spans are no labels of the article."""
    if annotation.get("was_cancelled") or annotation.get("skipped"):
        return
    answers = []
    for result in annotation["result"]:
        if not isinstance(result, dict) or not isinstance(result.get("value"), dict):
            continue
        chosen = _chosen(result["value"], column)
        if chosen is not None and result["value"].get("start") is None:
            answers.append(Answer(chosen, question=str(result.get("from_name"))))
    yield from answers or [Answer([])]


def _chosen(record: dict[str, Any], column: str) -> list[str] | None:
    """The names under "choices", or the paths under "taxonomy"."""
    choices = record["choices"] if record.get("choices") is not None else record.get("taxonomy")
    if not isinstance(choices, list):
        return None
    paths = [choice if isinstance(choice, list) else [choice] for choice in choices]
    if any(isinstance(step, dict | list) for path in paths for step in path):
        raise _not_labels(record, column)
    return ["/".join(map(name_of, path)) for path in paths]


def _marks(record: dict[str, Any], column: str) -> Answer:
    """A yes or no for each label: spaCy's "cats", or one column for each label."""
    if any(isinstance(mark, dict | list) for mark in record.values()):
        raise _not_labels(record, column)
    marks = {name_of(name): _mark(mark) for name, mark in record.items()}
    for name, mark in marks.items():
        if mark in _YES | _NO | _BLANK:
            continue
        if number_of(mark) is None and "," not in column:
            raise _not_labels(record, column)
        raise NoLabelsError(f'"{name[:40]}" has the value "{mark[:40]}" in this record. Write 1 or 0 for each label.')
    said = set(marks.values())
    names = [name for name, mark in marks.items() if mark in _YES]
    return Answer(names, denies=bool(said & _NO), has_blanks=bool(said & _BLANK) or not marks)


def _mark(value: Any) -> str:
    number = number_of(str(value))
    return name_of(value if number is None else number)


def _not_labels(record: Any, column: str) -> NoLabelsError:
    if not isinstance(record, dict):
        return NoLabelsError("holds lists or records in a list, such as spans. Give each article a label as a whole.")
    fields = ", ".join(f'"{str(key)[:40]}"' for key in list(record)[:8])
    return NoLabelsError(
        f"is a record with the fields {fields}, which is no class. Write the label's name in its place, "
        f"or map the field that holds it: --columns label={column}.NAME."
    )
