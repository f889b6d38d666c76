"""What the distinct cells of the label columns say, and the refusal of what could mean two things."""

import ast
import json
import logging
import math
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain, groupby
from typing import Any, TypeAlias

from audience_reg.data.ingest.samples import was_sampled
from audience_reg.data.ingest.tables import StagedTable
from audience_reg.errors import InputError

logger = logging.getLogger(__name__)

Names: TypeAlias = tuple[str, ...]  # the labels that apply, sorted; for a target, its number
NONE_APPLY = "[]"
_MOST_NUMBERED_CLASSES = 20

MISSING = {"-100", "na", "<na>", "n/a", "#n/a", "nan", "null", "\\n"}
MISSING |= {"unlabeled", "unlabelled", "not labeled", "not labelled", "not_labeled", "not_labelled"}
# Each is a class in some corpora, and stands for "not looked at yet" in others.
_DOUBTFUL = re.compile(r"none|unknown|unk|undefined|missing|nil|tbd|todo|pending|no[ _]label|#\S+[!?]|\?+|[-–—]+|\.")
_QUOTED = re.compile(r"""'((?:[^'\\]|\\.)*)'|"((?:[^"\\]|\\.)*)"|([^,\s'"][^,'"]*)""")

_YES = {"1", "true", "yes", "y", "x", "✓"}
_NO = {"0", "false", "no", "n"}
_BLANK = {"", "none", "-1", *MISSING}
_RECORD = re.compile(r"""\[?\s*\{\s*['"}]|\[\s*\[""")
_LIST = re.compile(r"""\[\s*(['"\]]|[-\d.,\s]+\]$)""")


def name_of(text: object) -> str:
    """A label without case or padding, and "1" for "1.0"."""
    # Letter by letter, as DuckDB lowered the labels of stored corpora: no final sigma, and no dot on a Turkish i.
    lowered = "".join(letter.lower()[0] for letter in unicodedata.normalize("NFC", str(text)).strip(" \t\r\n\u00a0"))
    return re.sub(r"^(-?\d+)[.,]0+$", r"\1", lowered)


def _listed(text: str) -> list[str] | None:
    """The names in a list as JSON, Python or NumPy writes it. None if the text is no list."""
    if not (text.startswith("[") and text.endswith("]")):
        return None
    with suppress(ValueError, RecursionError):
        return ["nan" if value is None else name_of(value) for value in json.loads(text)]
    inside = text[1:-1]
    if re.fullmatch(r"[-\d.\s]+", inside):
        return [name_of(number.rstrip(".")) for number in inside.split()]
    return [name_of("".join(groups)) for groups in _QUOTED.findall(inside)]


def _has_decimal_comma(text: str) -> bool:
    """True for "1,5". "1,500" could be two different numbers."""
    return bool(re.fullmatch(r"-?\d+,\d+", text)) and not re.fullmatch(r"-?[1-9]\d{0,2},\d{3}", text)


def number_of(text: str, decimal_comma: bool = False) -> float | None:
    """The finite number that a cell spells, if any. `decimal_comma` says that its column writes numbers so."""
    if decimal_comma and re.fullmatch(r"-?[1-9]\d{0,2}\.\d{3}", text):
        return None
    if decimal_comma or _has_decimal_comma(text):
        text = text.replace(",", ".")
    with suppress(ValueError):
        if math.isfinite(number := float(text.replace("−", "-"))):
            return number
    return None


def _bare(name: str) -> str:
    """A label without what a slip of the hand adds: a final stop, more spaces, wide letters, unseen characters.

    "y" and "n" are spelled out.
    """
    name = re.sub(r"\x1b\[[\d;]*m|[\x00-\x08\x7f\u200b-\u200f\ufeff]", "", name) or name
    name = " ".join(unicodedata.normalize("NFKC", name).split()).rstrip(".,;。") or name
    return {"y": "yes", "n": "no"}.get(name, name)


@dataclass(eq=False)
class Column:
    """The label column of one file."""

    raw: StagedTable
    title: str  # as the file calls it
    name: str  # "label", "labels" or "target"
    is_mapped: bool
    holds_lists: bool
    is_own: bool  # whether it is among the articles' columns, and not in a labels table
    file: int  # its table's number in the draft
    rank: int  # a label of a higher rank overrides one of a lower
    questions: frozenset[str] = frozenset()  # in Label Studio, the names of the controls that it answers


@dataclass(eq=False, slots=True)
class Cell:
    """One distinct value in a column, and what it is found to say."""

    column: Column
    text: str
    row: int  # the first that has it
    times: int
    answers: Sequence[list[str]] = ()  # the names that each annotator gave
    is_whole: bool = False  # whether it is a list or a record, which has all the labels that apply
    denies: bool = False  # whether it says outright that some label does not apply
    has_blanks: bool = False  # whether it has a place for some label, and leaves that empty
    votes: Sequence[Names] = ()  # the answers that count

    def error(self, problem: str) -> InputError:
        return self.column.raw.error(self.row, problem)

    def read_whole(self, expects_lists: bool) -> bool:
        """Read it if it is a list or a record. Unless the column `expects_lists`, "[Serious]" is plain text."""
        if _RECORD.match(self.text):
            self.answers = list(self._records())
        elif (expects_lists or _LIST.match(self.text)) and (names := _listed(self.text)) is not None:
            self.answers = [names]
        else:
            return False
        self.is_whole = True
        return True

    def _parsed(self) -> Any:
        for parse in (json.loads, ast.literal_eval):  # pandas writes a record into a CSV file as Python prints it
            with suppress(ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
                return parse(self.text)
        raise self.error(
            "the label is a record that is cut off or nested too deeply. Write the label's name in its place."
        )

    def _records(self) -> Iterator[list[str]]:
        value = self._parsed()
        records = value if isinstance(value, list) else [value]
        for record in records:
            match record:
                case {"result": list(results)}:
                    if not (record.get("was_cancelled") or record.get("skipped")):
                        yield from list(self._annotation(results)) or [[]]
                case dict() if len(records) == 1:
                    chosen = self._chosen(record)
                    yield self._marks(record) if chosen is None else chosen
                case dict():
                    raise self._no_class(record)
                case _:
                    raise self.error(
                        "the label holds lists or records in a list, such as spans. "
                        "Give each article a label as a whole."
                    )

    def _annotation(self, results: list[Any]) -> Iterator[list[str]]:
        """Label Studio's. Its notes and spans are no labels of the article."""
        for result in results:
            match result:
                case {"value": dict(value)} if value.get("start") is None:
                    if (chosen := self._chosen(value)) is not None:
                        self.column.questions |= {str(result.get("from_name"))}
                        yield chosen

    def _chosen(self, record: dict[str, Any]) -> list[str] | None:
        """The names under "choices", or the paths under "taxonomy"."""
        match record:
            case {"choices": list(choices)} | {"taxonomy": list(choices)}:
                paths = [choice if isinstance(choice, list) else [choice] for choice in choices]
                self._require_flat(chain(*paths), record)
                return ["/".join(map(name_of, path)) for path in paths]
        return None

    def _marks(self, record: dict[str, Any]) -> list[str]:
        """A yes or no for each label: spaCy's "cats", or one column for each label."""
        self._require_flat(record.values(), record)
        marks = {name_of(name): _mark(mark) for name, mark in record.items()}
        for name, mark in marks.items():
            if mark in _YES | _NO | _BLANK:
                continue
            if number_of(mark) is None and "," not in self.column.title:
                raise self._no_class(record)
            raise self.error(
                f'the label "{name:.40}" has the value "{mark:.40}" in this record. Write 1 or 0 for each label.'
            )
        self.denies = not _NO.isdisjoint(marks.values())
        self.has_blanks = not (marks and _BLANK.isdisjoint(marks.values()))
        return [name for name, mark in marks.items() if mark in _YES]

    def _require_flat(self, values: Iterable[Any], record: dict[str, Any]) -> None:
        if {dict, list}.intersection(map(type, values)):
            raise self._no_class(record)

    def _no_class(self, record: dict[str, Any]) -> InputError:
        fields = ", ".join(f'"{key!s:.40}"' for key in list(record)[:8])
        return self.error(
            f"the label is a record with the fields {fields}, which is no class. Write the label's name in its place, "
            f"or map the field that holds it: --columns label={self.column.title}.NAME."
        )


def _mark(value: Any) -> str:
    number = number_of(str(value))
    return name_of(value if number is None else number)


def _name_places(cells: list[Cell]) -> None:
    """If all of a column's cells are like [0, 1, 1], with a place for each label, they name the places' numbers."""
    if any(len(cell.answers) != 1 for cell in cells):
        return
    lists = [tuple(*cell.answers) for cell in cells]
    known = {marks for marks in lists if not marks or set(marks) - MISSING - {"-1"}}
    match list(set(map(len, known))):
        case [width] if width > 1 and set(chain(*known)) <= {"0", "1", "true", "false"}:
            digits = len(str(width - 1))
            for cell, marks in zip(cells, lists, strict=True):
                places = [f"{i:0{digits}}" for i, mark in enumerate(marks) if mark in _YES]
                cell.answers = [places if marks in known else ["nan"]]
                cell.denies = True


class LabelNames:
    """Reads cells under the caller's `unlabelled` and `classes`."""

    def __init__(self, unlabelled: Sequence[str], classes: Sequence[str], notes: list[str]) -> None:
        self.unlabelled = set(map(name_of, unlabelled))
        self.classes = set(map(name_of, classes))
        self.notes = notes
        if both := self.unlabelled & self.classes:
            raise InputError(f'"{min(both)}" is given both as unlabelled and as a class. Choose one.')

    def read_targets(self, cells: list[Cell]) -> None:
        """Give each cell that holds a number its vote."""
        with_commas = {cell.column for cell in cells if _has_decimal_comma(cell.text)}
        for cell in cells:
            number = number_of(cell.text, cell.column in with_commas)
            if self.unlabelled and name_of(cell.text) in self.unlabelled:
                continue
            if number is not None:
                cell.votes = [(repr(number + 0.0),)]
            elif (name := name_of(cell.text)) not in MISSING and not _DOUBTFUL.fullmatch(name):
                raise cell.error(
                    f'target "{cell.text[:80]}" is not a plain number. '
                    "Write it as 1500 or 1.5. If the column holds classes, say so: --columns label=target."
                )
        if {number for cell in cells for (number,) in cell.votes} == {"0.0", "1.0"}:
            self.notes.append("target is read as a number to predict. If 0 and 1 are classes: --columns label=target")

    def read_classes(self, cells: list[Cell]) -> bool:
        """Give each cell its votes, and say whether an article may have several labels."""
        for column, own in groupby(cells, lambda cell: cell.column):
            self._lists_and_records(column, own)
        self._plain_texts(cells)
        for cell in cells:
            cell.votes = list(self._votes(cell))
        if hidden := _times(cell for cell in cells if not cell.votes):
            logger.info("%d labels such as -100 or NA are read as no label", hidden)
        named = [(name, cell) for cell in cells for name in chain(*cell.votes)]
        self._check(named)
        self._check_sheets(named)
        sizes = {len(names) for cell in cells for names in cell.votes}
        self._check_empty_lists(cells, has_several=not sizes <= {0, 1})
        is_asked_for = any(cell.is_whole and cell.column.name == "labels" for cell in cells)
        return not sizes <= {1} or (is_asked_for and NONE_APPLY not in self.unlabelled)

    def _lists_and_records(self, column: Column, all_cells: Iterable[Cell]) -> None:
        """Read those cells of one column that are no plain text."""
        raw = column.raw
        expects_lists = column.holds_lists or column.name == "labels"
        cells = [cell for cell in all_cells if (expects_lists or not raw.stored) and cell.read_whole(expects_lists)]
        if raw.stored:
            return
        _name_places(cells)
        questions = sorted(column.questions)
        if len(questions) > 1:
            raise InputError(
                f'{raw.name}: "{column.title}" answers several questions ({", ".join(questions[:5])}). '
                f"Export it as CSV or JSON-MIN, and choose one: --columns label={questions[0]}."
            )
        # Where a column writes 0 for a label that does not apply, a blank means that nobody has judged it.
        writes_zeros = any(cell.denies for cell in cells)
        partial = [cell for cell in cells if writes_zeros and cell.has_blanks and (cell.denies or any(cell.answers))]
        if partial:
            self.notes.append(
                f"{raw.name}: {_times(partial):,} rows, such as {raw.place(partial[0].row)}, leave "
                "some of the labels blank, and are read as unlabelled. Write 0 where a label does not apply"
            )
        for cell in cells:
            # Among Label Studio's annotations, an empty list is a task without any.
            if (writes_zeros and cell.has_blanks) or (questions and cell.text == NONE_APPLY):
                cell.answers = []

    def _plain_texts(self, all_cells: list[Cell]) -> None:
        """Read each other cell as one name, or as several: "a|b", or doccano's "a#b"."""
        has_bars = any(cell.is_whole or (cell.column.name == "labels" and "|" in cell.text) for cell in all_cells)
        names = {cell: name_of(cell.text) for cell in all_cells if not cell.is_whole}
        alone = set(names.values())
        joined = {
            cell: name.split("#")
            for cell, name in names.items()
            if re.fullmatch(r"[^#|]*[^#|\s](#[^#|\s][^#|]*)+", name) and not self._is_class(cell, name)
        }
        # In "food#price" the sign is a part of the name, unless such parts also stand alone.
        has_hashes = any(
            alone.intersection(pieces) or (cell.column.name == "labels" and cell.column.is_mapped)
            for cell, pieces in joined.items()
        )
        for cell in names:
            pieces = cell.text.split("|") if has_bars and not cell.column.raw.stored else [cell.text]
            cell.answers = [list(map(name_of, joined.get(cell, pieces) if has_hashes else pieces))]
            cell.denies = True

    def _votes(self, cell: Cell) -> Iterator[Names]:
        for names in cell.answers:
            kept = {name for name in names if name not in MISSING or self._is_class(cell, name)}
            kept -= {"", *self.unlabelled}
            if kept or (not any(names) and (cell.denies or NONE_APPLY not in self.unlabelled)):
                yield tuple(sorted(kept))

    def _is_class(self, cell: Cell, name: str) -> bool:
        raw = cell.column.raw
        return raw.stored or name in self.classes or name in map(name_of, raw.classes)

    def _check_empty_lists(self, cells: list[Cell], has_several: bool) -> None:
        """An empty list says that no label applies. But doccano also writes one for what nobody has seen yet."""
        if NONE_APPLY in self.classes or any(cell.column.raw.stored and cell.column.holds_lists for cell in cells):
            return
        empty = [cell for cell in cells if () in cell.votes and not cell.denies]
        is_likely = has_several and 2 * _times(empty) < _times(cells)
        for cell in empty:
            column = cell.column
            is_declared = column.raw.classes or (column.name == "labels" and (has_several or column.is_mapped))
            if cell.has_blanks or not (is_declared or is_likely):
                raise cell.error(
                    "no label is chosen here. That could mean that nobody has seen the article, or that no label "
                    'applies. Say which: unlabelled=["[]"] (--unlabelled "[]") for the first, or classes=["[]"] '
                    '(--classes "[]").'
                )
            if not is_declared:
                self.notes.append(
                    f"{column.raw.name}: [] is read as an article to which no label applies. "
                    'If nobody has seen those yet: --unlabelled "[]"'
                )

    def _check(self, named: list[tuple[str, Cell]]) -> None:
        """Refuse what would become a class by accident: a stray "real." would be a third of the macro-F1."""
        counts: Counter[str] = Counter()
        for name, cell in named:
            counts[name] += cell.times
        first = dict(reversed(named))
        settled = {name for name, cell in named if self._is_class(cell, name)}
        usual = {_bare(name): name for name in settled}
        is_measured = len(counts) > _MOST_NUMBERED_CLASSES and all(number_of(name) is not None for name in counts)
        for name in sorted(counts.keys() - settled, key=lambda name: (-counts[name], name)):
            cell = first[name]
            keep = f'classes=["{name}"] (--classes="{name}")'
            if _DOUBTFUL.fullmatch(name) or (name == "-1" and len(counts) > 2):
                raise cell.error(
                    f'label "{name}" could be a class, or mean that the article has none. '
                    f'Say which: unlabelled=["{name}"] (--unlabelled="{name}"), or {keep}.'
                )
            if (other := usual.setdefault(_bare(name), name)) != name:
                raise cell.error(
                    f'label "{name}" looks like another spelling of "{other}". '
                    f"Spell them alike, or keep both with {keep}."
                )
            if _looks_like_several(name, cell.column, counts):
                place = "" if cell.column.name == "labels" else ' in a column "labels" (--columns labels=NAME)'
                raise cell.error(
                    f'label "{name}" looks like several labels. Write them as "a|b"{place}, or keep it with {keep}.'
                )
            if is_measured and "." in name:
                raise cell.error(
                    f'label "{name}" is one of {len(counts):,} numbers, not a class. '
                    'To predict a number, call the column "target" (--columns target=label).'
                )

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


def _times(cells: Iterable[Cell]) -> int:
    return sum(cell.times for cell in cells)


def _some(names: Iterable[str]) -> str:
    return ", ".join(f'"{name}"' for name in sorted(names)[:5])


def _looks_like_several(name: str, column: Column, known: Counter[str]) -> bool:
    is_bracketed = name.startswith("[") and name.endswith("]")
    separators = "|,;" if column.name == "labels" or column.holds_lists or is_bracketed else "|"
    pieces = re.split(rf"\s*[{separators}]\s*", name.strip("[]"))
    is_broken_list = bool(re.match(r"""\[['"\]]""", name))
    return is_broken_list or (len(pieces) > 1 and any(piece in known for piece in pieces))
