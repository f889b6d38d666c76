"""Settle a corpus's task and its labels, from the articles' own column and any labels tables."""

import logging
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import duckdb
import pyarrow as pa

from audience_reg.data.ingest.label_values import (
    DOUBTFUL,
    MISSING,
    bare,
    from_indicators,
    has_decimal_comma,
    listed,
    name_of,
    number_of,
)
from audience_reg.data.ingest.tables import PART, Parts, arrow_batches, first_row
from audience_reg.data.ingest.urls import match_ids
from audience_reg.data.labels import MULTI_LABEL, REGRESSION, SINGLE_LABEL
from audience_reg.data.schema import plain
from audience_reg.errors import InputError

logger = logging.getLogger(__name__)

LIST = "\x1f"  # stands before and after each name where several labels are held as one text
UNKNOWN = "label that names no known article"
_MOST_NUMBERED_CLASSES = 20


class _Cell(NamedTuple):
    """One distinct value in one part of a table."""

    table: str
    part: int
    text: str
    n: int
    times: int


class Labels:
    """Turns the `label` column of the DuckDB tables `articles` and `labels` into the articles' final labels."""

    def __init__(
        self,
        db: duckdb.DuckDBPyConnection,
        parts: Mapping[str, Parts],
        skipped: Counter[str],
        notes: list[str],
        unlabelled: Sequence[str],
        classes: Sequence[str],
    ) -> None:
        self.db = db
        self.parts = parts
        self.skipped = skipped
        self.notes = notes
        self.unlabelled = set(map(name_of, unlabelled))
        self.classes = set(map(name_of, classes))
        if both := self.unlabelled & self.classes:
            raise InputError(f'"{min(both)}" is given both as unlabelled and as a class. Choose one.')
        self._columns: dict[tuple[str, int], str] = {}

    def found(self, table: str, part: int, column: str, position: int) -> None:
        """Note which of our columns a part's labels came from."""
        raw = self.parts[table][part]
        if table == "labels" and {"score", "scores"} <= set(map(plain, raw.header)):
            raise InputError(
                f"{raw.name} holds a model's guesses, which would be taken for true labels. "
                'Move or rename it. If you have checked them, remove its column "scores".'
            )
        lists = raw.kind(position).endswith("]") or plain(raw.header[position]) in raw.nested
        self._columns[table, part] = "labels" if lists else column

    def settle(self, aliases: Mapping[str, str]) -> str:
        """Returns the task."""
        self._match(aliases)
        query = "SELECT '{0}', n // {1}, label, min(n), count(*) FROM {0} WHERE label NOTNULL GROUP BY ALL ORDER BY 4"
        rows = (row for table in ("articles", "labels") for row in self.db.sql(query.format(table, PART)).fetchall())
        cells = self._of_one_task([_Cell(*row) for row in rows])
        if any(self._column(cell) == "target" for cell in cells):
            task = REGRESSION
            values = self._targets(cells)
        else:
            task, values = self._names(cells)
        for table in ("articles", "labels"):
            own = [(cell.part, cell.text, value) for cell, value in zip(cells, values, strict=True) if cell[0] == table]
            kinds = {"part": pa.int64(), "cell": pa.large_string(), "value": pa.large_string()}
            columns = {name: pa.array([row[i] for row in own], kind) for i, (name, kind) in enumerate(kinds.items())}
            self.db.register("meanings", pa.table(columns))
            meaning = f"SELECT value FROM meanings WHERE part = n // {PART} AND cell = label"
            self.db.execute(f"UPDATE {table} SET label = ({meaning}) WHERE label NOTNULL")
        self._merge()
        return task if any(value is not None for value in values) else SINGLE_LABEL

    def _column(self, cell: _Cell) -> str:
        return self._columns[cell.table, cell.part]

    def _error(self, cell: _Cell, problem: str) -> InputError:
        return self.parts[cell.table].error(cell.n, problem)

    def _match(self, aliases: Mapping[str, str]) -> None:
        """Find the article that each row of the labels tables names, and drop the rows that name none."""
        if not self.parts["labels"]:
            return
        self.db.execute("DELETE FROM labels WHERE label IS NULL")
        if row := first_row(self.db, "SELECT n FROM labels WHERE id IS NULL ORDER BY n LIMIT 1"):
            raise self.parts["labels"].error(row[0], "the label has no id. Give it one, or remove the row.")
        unknown = "id NOT IN (SELECT id FROM articles)"
        if spelled := [id_ for (id_,) in self.db.execute(f"SELECT DISTINCT id FROM labels WHERE {unknown}").fetchall()]:
            ids = (
                id_ for batch in list(arrow_batches(self.db, "SELECT id FROM articles")) for id_ in batch[0].tolist()
            )
            found = match_ids([id_ for id_ in spelled if id_ not in aliases], ids)
            if found := found | {id_: aliases[id_] for id_ in spelled if id_ in aliases}:
                self.db.register("found", pa.table({"spelled": list(found), "meant": list(found.values())}))
                self.db.execute("UPDATE labels SET id = meant FROM found WHERE id = spelled")
        query = f"SELECT n // {PART}, count(*), count(*) FILTER ({unknown}), min(id) FILTER ({unknown}) FROM labels"
        for part, rows, lost, example in self.db.execute(f"{query} GROUP BY 1 ORDER BY 1").fetchall():
            raw = self.parts["labels"][part]
            if lost == rows and not raw.optional and len(self.parts["labels"]) == 1:
                (one,) = self.db.execute("SELECT min(id) FROM articles").fetchall()[0]
                problem = f'none of its ids names an article. It has "{example}", and an article\'s id is "{one}".'
                raise InputError(f"{raw.name}: {problem} Write them alike, or move the file away.")
            if raw.optional and lost < rows:
                self.notes.append(f"took {rows - lost:,} labels from {raw.name}, which lies beside it")
            if lost:
                self.notes.append(
                    f'{raw.name}: left out {lost:,} labels whose id names no article, such as "{example}"'
                )
            self.skipped[UNKNOWN] += 0 if raw.optional and lost == rows else lost
        self.db.execute(f"DELETE FROM labels WHERE {unknown}")

    def _of_one_task(self, cells: list[_Cell]) -> list[_Cell]:
        """A labels table sets the task. The articles' own column is left out if it is for another."""
        sheet = [cell for cell in cells if cell.table == "labels"]
        own = {self._column(cell) == "target" for cell in cells if cell.table == "articles"}
        theirs = {self._column(cell) == "target" for cell in sheet}
        numbers = all(number_of(cell.text) is not None or name_of(cell.text) in MISSING for cell in sheet)
        if own and theirs and not own & theirs and not (True in own and numbers):
            self.notes.append("the articles' own labels are for another task than the labels table's, and are not read")
            return sheet
        return cells

    def _targets(self, cells: list[_Cell]) -> list[str | None]:
        values: list[str | None] = []
        commas = {(cell.table, cell.part) for cell in cells if has_decimal_comma(cell.text)}
        for cell in cells:
            number = number_of(cell.text, (cell.table, cell.part) in commas)
            if number is None or self.unlabelled:
                name = name_of(cell.text)
                if number is None and name not in MISSING | self.unlabelled and not DOUBTFUL.fullmatch(name):
                    fix = "Write it as 1500 or 1.5. If the column holds classes, say so: --columns label=target."
                    raise self._error(cell, f'target "{cell.text[:80]}" is not a plain number. {fix}')
                number = None if name in self.unlabelled else number
            values.append(None if number is None else repr(number + 0.0))
        if set(values) - {None} == {"0.0", "1.0"}:
            self.notes.append("target is read as a number to predict. If 0 and 1 are classes: --columns label=target")
        return values

    def _names(self, cells: list[_Cell]) -> tuple[str, list[str | None]]:
        lists = {cell: listed(cell.text) for cell in cells if self._column(cell) == "labels"}
        written = {cell: names for cell, names in lists.items() if names is not None}
        several = bool(written) or any("|" in cell.text for cell in lists)
        own = [cell for cell in written if not self._is_settled(cell)]
        written |= dict(zip(own, from_indicators([written[cell] for cell in own]), strict=True))
        names: dict[_Cell, list[str] | None] = {}
        for cell in cells:
            split = several and not self._is_settled(cell)
            found = written.get(cell, [name_of(name) for name in (cell.text.split("|") if split else [cell.text])])
            kept = [name for name in found if name and not self._means_nothing(cell, name)]
            names[cell] = sorted(set(kept)) if kept or not any(found) else None
        if hidden := sum(cell.times for cell in cells if names[cell] is None):
            logger.info("%d labels such as -100 or NA are read as no label", hidden)
        self._check({cell: found for cell, found in names.items() if found})
        if several:
            return MULTI_LABEL, [None if found is None else LIST.join(["", *found, ""]) for found in names.values()]
        return SINGLE_LABEL, [found[0] if found else None for found in names.values()]

    def _is_settled(self, cell: _Cell) -> bool:
        return self.parts[cell.table][cell.part].stored

    def _is_class(self, cell: _Cell, name: str) -> bool:
        raw = self.parts[cell.table][cell.part]
        return raw.stored or name in self.classes or name in map(name_of, raw.classes)

    def _means_nothing(self, cell: _Cell, name: str) -> bool:
        return name in self.unlabelled or (name in MISSING and not self._is_class(cell, name))

    def _check(self, names: dict[_Cell, list[str]]) -> None:
        """Refuse what would become a class by accident: a stray "real." would be a third of the macro-F1."""
        counts: Counter[str] = Counter()
        first: dict[str, _Cell] = {}
        settled = set()
        for cell, found in names.items():
            for name in found:
                counts[name] += cell.times
                first.setdefault(name, cell)
                settled |= {name} if self._is_class(cell, name) else set()
        usual = {bare(name): name for name in settled}
        numbers = [number_of(name) for name in counts]
        measured = len(counts) > _MOST_NUMBERED_CLASSES and None not in numbers
        for name in sorted(counts.keys() - settled, key=lambda name: (-counts[name], name)):
            cell = first[name]
            keep = f'classes=["{name}"] (--classes="{name}")'
            if DOUBTFUL.fullmatch(name) or (name == "-1" and len(counts) > 2):
                fix = f'Say which: unlabelled=["{name}"] (--unlabelled="{name}"), or {keep}.'
                raise self._error(cell, f'label "{name}" could be a class, or mean that the article has none. {fix}')
            if usual.setdefault(bare(name), name) != name:
                problem = f'label "{name}" looks like another spelling of "{usual[bare(name)]}".'
                raise self._error(cell, f"{problem} Spell them alike, or keep both with {keep}.")
            pieces = listed(name) or re.split(r"\s*[|,;]\s*" if self._column(cell) == "labels" else r"\s*\|\s*", name)
            if re.match(r"""\[['"\]]""", name) or (len(pieces) > 1 and any(piece in counts for piece in pieces)):
                fix = f'Write them as "a|b" in a column "labels" (--columns labels=NAME), or keep it with {keep}.'
                raise self._error(cell, f'label "{name}" looks like several labels. {fix}')
            if measured and "." in name:
                fix = 'To predict a number, call the column "target" (--columns target=label).'
                raise self._error(cell, f'label "{name}" is one of {len(counts):,} numbers, not a class. {fix}')

    def _merge(self) -> None:
        """Of two files that label one article, the later by name wins, and a labels table wins over the articles."""
        sheets = self.parts["labels"]
        query = f"""SELECT id, min(n), max(n) FROM (SELECT id, label, min(n) AS n FROM labels WHERE label NOTNULL
            GROUP BY id, label, n // {PART}) GROUP BY id, n // {PART} HAVING count(*) > 1 ORDER BY 3 LIMIT 1"""
        if clash := first_row(self.db, query):
            problem = f'id "{clash[0]}" is also on {sheets.place(clash[1], clash[2])}, with another label.'
            raise sheets.error(clash[2], f'{problem} Keep one, or write both as "a|b" in a column "labels".')
        if not sheets and len(self.parts["articles"]) < 2:
            return
        self.db.execute(
            f"""CREATE TABLE latest AS SELECT id, arg_max(label, part) AS newest, max(part) AS last,
                count(DISTINCT label) > 1 AND count(DISTINCT part) > 1 AS replaced
            FROM (SELECT id, label, n // {PART} AS part FROM articles
                UNION ALL SELECT id, label, {len(self.parts["articles"])} + n // {PART} FROM labels)
            WHERE label NOTNULL GROUP BY id"""
        )
        self.db.execute(
            f"UPDATE articles SET label = newest FROM latest WHERE articles.id = latest.id AND n // {PART} < last"
        )
        if replaced := self.db.execute("SELECT count(*) FROM latest WHERE replaced").fetchall()[0][0]:
            self.skipped["label that a later file replaced"] += replaced
            self.notes.append(f"{replaced:,} articles have different labels in two files; the later file's is used")
