"""What the distinct cells of the label columns mean, and the refusal of what could mean two things."""

import logging
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import NamedTuple, TypeAlias

from audience_reg.data.ingest.label_columns import (
    DOUBTFUL,
    MISSING,
    Answer,
    NoLabelsError,
    answers_in,
    bare,
    has_decimal_comma,
    name_of,
    number_of,
    with_indicators,
)
from audience_reg.data.ingest.samples import was_sampled
from audience_reg.data.ingest.tables import StagedTable
from audience_reg.errors import InputError

logger = logging.getLogger(__name__)

Names: TypeAlias = tuple[str, ...]  # the labels that apply, sorted; for a target, its number
NONE_APPLY = "[]"
_MOST_NUMBERED_CLASSES = 20


@dataclass(eq=False)
class Column:
    """The label column of one file."""

    raw: StagedTable
    title: str  # as the file calls it
    name: str  # "label", "labels" or "target"
    is_mapped: bool
    holds_lists: bool
    file: int  # the articles' parts come first, then the labels tables'
    rank: int  # a label of a higher rank overrides one of a lower


class Cell(NamedTuple):
    """One distinct value in a column, the first row that has it, and the number of such rows."""

    column: Column
    text: str
    row: int
    times: int

    def error(self, problem: str) -> InputError:
        return self.column.raw.error(self.row, problem)


class Meanings(NamedTuple):
    votes: dict[Cell, list[Names]]  # none if the cell is unlabelled, and several if it holds several annotations
    whole: set[Cell]  # the cells that list all the labels that apply
    is_multi_label: bool


class LabelNames:
    """Reads cells under the caller's `unlabelled` and `classes`."""

    def __init__(self, unlabelled: Sequence[str], classes: Sequence[str], notes: list[str]) -> None:
        self.unlabelled = set(map(name_of, unlabelled))
        self.classes = set(map(name_of, classes))
        self.notes = notes
        both = self.unlabelled & self.classes
        if both:
            raise InputError(f'"{min(both)}" is given both as unlabelled and as a class. Choose one.')

    def targets(self, cells: list[Cell]) -> Meanings:
        with_commas = {cell.column for cell in cells if has_decimal_comma(cell.text)}
        votes: dict[Cell, list[Names]] = {}
        for cell in cells:
            number = number_of(cell.text, cell.column in with_commas)
            if number is None or self.unlabelled:
                name = name_of(cell.text)
                if number is None and name not in MISSING | self.unlabelled and not DOUBTFUL.fullmatch(name):
                    fix = "Write it as 1500 or 1.5. If the column holds classes, say so: --columns label=target."
                    raise cell.error(f'target "{cell.text[:80]}" is not a plain number. {fix}')
                number = None if name in self.unlabelled else number
            votes[cell] = [] if number is None else [(repr(number + 0.0),)]
        if {number for found in votes.values() for (number,) in found} == {"0.0", "1.0"}:
            self.notes.append("target is read as a number to predict. If 0 and 1 are classes: --columns label=target")
        return Meanings(votes, set(), is_multi_label=False)

    def classes_of(self, cells: list[Cell]) -> Meanings:
        answers: dict[Cell, list[Answer]] = {}
        for column, own in groupby(cells, lambda cell: cell.column):
            answers |= self._lists_and_records(column, own)
        whole = set(answers)
        answers |= self._plain_texts([cell for cell in cells if cell not in whole], beside_lists=bool(whole))
        votes = {cell: self._votes(cell, answers[cell]) for cell in cells}
        hidden = sum(cell.times for cell in cells if not votes[cell])
        if hidden:
            logger.info("%d labels such as -100 or NA are read as no label", hidden)
        named = [(name, cell) for cell, found in votes.items() for names in found for name in names]
        self._check(named)
        self._check_sheets(named)
        self._check_empty_lists(votes, answers)
        is_asked_for = NONE_APPLY not in self.unlabelled and any(cell.column.name == "labels" for cell in whole)
        is_shown = any(len(names) != 1 for found in votes.values() for names in found)
        return Meanings(votes, whole, is_asked_for or is_shown)

    def _lists_and_records(self, column: Column, cells: Iterable[Cell]) -> dict[Cell, list[Answer]]:
        """The answers in those cells of one column that are no plain text."""
        expects_lists = column.holds_lists or column.name == "labels"
        if column.raw.stored and not expects_lists:
            return {}
        found = {}
        for cell in cells:
            try:
                answers = answers_in(cell.text, column.title, expects_lists)
            except NoLabelsError as error:
                raise cell.error(f"the label {error}") from None
            if answers is not None:
                found[cell] = answers
        if column.raw.stored:
            return found
        found = dict(zip(found, with_indicators(list(found.values())), strict=True))
        questions = sorted({answer.question for answers in found.values() for answer in answers} - {""})
        if len(questions) > 1:
            raise InputError(
                f'{column.raw.name}: "{column.title}" answers several questions ({", ".join(questions[:5])}). '
                f"Export it as CSV or JSON-MIN, and choose one: --columns label={questions[0]}."
            )
        if questions:  # then an empty list is a task without annotations
            found |= {cell: [] for cell in found if cell.text == NONE_APPLY}
        return self._without_partial_answers(found)

    def _without_partial_answers(self, found: dict[Cell, list[Answer]]) -> dict[Cell, list[Answer]]:
        """Where a column writes 0 for a label that does not apply, a blank means that nobody has judged it."""
        if not any(answer.denies for answers in found.values() for answer in answers):
            return found
        blank = [cell for cell, answers in found.items() if any(answer.has_blanks for answer in answers)]
        partial = [cell for cell in blank if found[cell][0].names or found[cell][0].denies]
        if partial:
            raw = partial[0].column.raw
            self.notes.append(
                f"{raw.name}: {sum(cell.times for cell in partial):,} rows, such as {raw.place(partial[0].row)}, leave "
                "some of the labels blank, and are read as unlabelled. Write 0 where a label does not apply"
            )
        return found | {cell: [] for cell in blank}

    def _plain_texts(self, cells: list[Cell], beside_lists: bool) -> dict[Cell, list[Answer]]:
        """Each text as one name, or as several: "a|b", or doccano's "a#b"."""
        has_bars = beside_lists or any(cell.column.name == "labels" and "|" in cell.text for cell in cells)
        alone = {name_of(cell.text) for cell in cells}
        joined = {cell: name_of(cell.text).split("#") for cell in cells if self._may_be_joined(cell)}
        # In "food#price" the sign is a part of the name, unless such parts also stand alone.
        has_hashes = any(
            not alone.isdisjoint(names) or (cell.column.name == "labels" and cell.column.is_mapped)
            for cell, names in joined.items()
        )
        answers = {}
        for cell in cells:
            names = [cell.text]
            if has_hashes and cell in joined:
                names = joined[cell]
            elif has_bars and not cell.column.raw.stored:
                names = cell.text.split("|")
            answers[cell] = [Answer([name_of(name) for name in names], denies=True)]
        return answers

    def _may_be_joined(self, cell: Cell) -> bool:
        has_hash = re.fullmatch(r"[^#|]*[^#|\s](#[^#|\s][^#|]*)+", cell.text)
        return bool(has_hash) and not self._is_class(cell, name_of(cell.text))

    def _votes(self, cell: Cell, answers: list[Answer]) -> list[Names]:
        votes = []
        for answer in answers:
            kept = {name for name in answer.names if name and not self._means_nothing(cell, name)}
            none_apply = not any(answer.names) and (answer.denies or NONE_APPLY not in self.unlabelled)
            if kept or none_apply:
                votes.append(tuple(sorted(kept)))
        return votes

    def _is_class(self, cell: Cell, name: str) -> bool:
        raw = cell.column.raw
        return raw.stored or name in self.classes or name in map(name_of, raw.classes)

    def _means_nothing(self, cell: Cell, name: str) -> bool:
        return name in self.unlabelled or (name in MISSING and not self._is_class(cell, name))

    def _check_empty_lists(self, votes: dict[Cell, list[Names]], answers: dict[Cell, list[Answer]]) -> None:
        """An empty list says that no label applies. But doccano also writes one for what nobody has seen yet."""
        if NONE_APPLY in self.classes or any(cell.column.raw.stored and cell.column.holds_lists for cell in votes):
            return
        empty = [cell for cell, found in votes.items() if () in found and not answers[cell][0].denies]
        has_several = any(len(names) > 1 for found in votes.values() for names in found)
        mostly_empty = 2 * sum(cell.times for cell in empty) >= sum(cell.times for cell in votes)
        for cell in empty:
            column = cell.column
            is_declared = bool(column.raw.classes) or (column.name == "labels" and (has_several or column.is_mapped))
            is_whole = not answers[cell][0].has_blanks
            if is_whole and is_declared:
                continue
            if is_whole and has_several and not mostly_empty:
                self.notes.append(
                    f"{column.raw.name}: [] is read as an article to which no label applies. "
                    'If nobody has seen those yet: --unlabelled "[]"'
                )
                continue
            raise cell.error(
                "no label is chosen here. That could mean that nobody has seen the article, or that no label applies. "
                'Say which: unlabelled=["[]"] (--unlabelled "[]") for the first, or classes=["[]"] (--classes "[]").'
            )

    def _check(self, named: list[tuple[str, Cell]]) -> None:
        """Refuse what would become a class by accident: a stray "real." would be a third of the macro-F1."""
        counts: Counter[str] = Counter()
        for name, cell in named:
            counts[name] += cell.times
        first = dict(reversed(named))
        settled = {name for name, cell in named if self._is_class(cell, name)}
        usual = {bare(name): name for name in settled}
        is_measured = len(counts) > _MOST_NUMBERED_CLASSES and all(number_of(name) is not None for name in counts)
        for name in sorted(counts.keys() - settled, key=lambda name: (-counts[name], name)):
            cell = first[name]
            keep = f'classes=["{name}"] (--classes="{name}")'
            if DOUBTFUL.fullmatch(name) or (name == "-1" and len(counts) > 2):
                fix = f'Say which: unlabelled=["{name}"] (--unlabelled="{name}"), or {keep}.'
                raise cell.error(f'label "{name}" could be a class, or mean that the article has none. {fix}')
            if usual.setdefault(bare(name), name) != name:
                problem = f'label "{name}" looks like another spelling of "{usual[bare(name)]}".'
                raise cell.error(f"{problem} Spell them alike, or keep both with {keep}.")
            if _looks_like_several(name, cell.column, counts):
                place = "" if cell.column.name == "labels" else ' in a column "labels" (--columns labels=NAME)'
                fix = f'Write them as "a|b"{place}, or keep it with {keep}.'
                raise cell.error(f'label "{name}" looks like several labels. {fix}')
            if is_measured and "." in name:
                fix = 'To predict a number, call the column "target" (--columns target=label).'
                raise cell.error(f'label "{name}" is one of {len(counts):,} numbers, not a class. {fix}')

    def _check_sheets(self, named: list[tuple[str, Cell]]) -> None:
        """Refuse a sheet of `sample` that has words of its own for the classes, such as Y and N for yes and no."""
        sheets = {cell.column: cell for _, cell in reversed(named) if was_sampled(cell.column.raw)}
        for column, first in sheets.items():
            own = {name for name, cell in named if cell.column is column}
            elsewhere = {name for name, cell in named if cell.column is not column}
            if min(len(own), len(elsewhere)) > 1 and own.isdisjoint(elsewhere | self.classes):
                name = min(own)
                raise first.error(
                    f"this sheet has the labels {_some(own)}, and the other files have {_some(elsewhere)}. "
                    f'Spell them alike, or keep them apart with classes=["{name}"] (--classes="{name}").'
                )


def _some(names: Iterable[str]) -> str:
    return ", ".join(f'"{name}"' for name in sorted(names)[:5])


def _looks_like_several(name: str, column: Column, known: Counter[str]) -> bool:
    is_bracketed = name.startswith("[") and name.endswith("]")
    separators = "|,;" if column.name == "labels" or column.holds_lists or is_bracketed else "|"
    pieces = re.split(rf"\s*[{separators}]\s*", name.strip("[]"))
    is_broken_list = bool(re.match(r"""\[['"\]]""", name))
    return is_broken_list or (len(pieces) > 1 and any(piece in known for piece in pieces))
