"""Labels that come as a list or a record, as labelling tools save them."""

import ast
import json
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NamedTuple

from audience_reg.data.ingest.label_values import MISSING, from_indicators, listed, name_of, number_of

_YES = {"1", "true", "yes", "y", "x", "✓"}
_NO = {"0", "false", "no", "n"}
_BLANK = {"", "none", "-1", *MISSING}
_RECORD = re.compile(r"""\[?\s*\{\s*['"}]|\[\s*\[""")
_LIST = re.compile(r"""\[\s*(['"\]]|[-\d.,\s]+\]$)""")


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
    """The cells of a column, with rows such as [0, 1, 1] turned into the numbers of their places."""
    if any(len(answers) != 1 for answers in cells):
        return cells
    lists = [answers[0].names for answers in cells]
    places = from_indicators(lists)
    return cells if places is lists else [[Answer(names, denies=True)] for names in places]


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
    odd = {name: mark for name, mark in marks.items() if mark not in _YES | _NO | _BLANK}
    if odd:
        name, mark = next(iter(odd.items()))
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
