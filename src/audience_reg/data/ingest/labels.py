"""Settle a corpus's task and its labels, from the articles' own column and any labels tables."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from statistics import mean, multimode
from typing import NamedTuple

import duckdb
import pyarrow as pa

from audience_reg.data.ingest import label_columns, samples
from audience_reg.data.ingest.columns import expression
from audience_reg.data.ingest.label_columns import ACCEPTED, MISSING, REJECTED, SKIPPED, name_of, number_of
from audience_reg.data.ingest.label_names import Cell, Column, LabelNames, Meanings, Names
from audience_reg.data.ingest.tables import PART, Parts, first_row
from audience_reg.data.ingest.urls import match_ids
from audience_reg.data.labels import MULTI_LABEL, REGRESSION, SINGLE_LABEL
from audience_reg.data.schema import plain
from audience_reg.errors import InputError

LIST = "\x1f"  # stands before and after each name where several labels are held as one text
VOTE_COLUMNS = {"voter": "VARCHAR", "verdict": "VARCHAR", "voted_at": "TIMESTAMP"}
UNKNOWN = "label that names no known article"
REPLACED = "label that a later file replaced"
NOT_ACCEPTED = "row that rejects, withdraws or skips a label"
TIED = "label of an article whose votes are tied"

_CELL = pa.struct(
    {"cell": "int64", "file": "int64", "rank": "int64", "label": "string", "votes": "int64", "answer": "string"}
)


class Vote(NamedTuple):
    """With a `verdict`, it speaks of one label and leaves the others open. Without, it is a whole answer."""

    names: Names
    rank: int  # that of its column
    voter: str | None = None
    verdict: str | None = None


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
        self._names = LabelNames(unlabelled, classes, notes)
        self._columns: dict[int, Column] = {}  # by file: the articles' parts, then the labels tables'
        self._first_sheets: dict[
            bool, int
        ] = {}  # the first file from `sample` that is called "labels…", and that is not

    def read(self, table: str, part: int, name: str, position: int, is_mapped: bool) -> dict[str, str]:
        """SQL for `label` and the `VOTE_COLUMNS` of a part, whose labels are in our column `name`, at `position`."""
        raw = self.parts[table][part]
        if table == "labels" and {"score", "scores"} <= set(map(plain, raw.header)):
            raise InputError(
                f"{raw.name} holds a model's guesses, which would be taken for true labels. "
                'Move or rename it. If you have checked them, remove its column "scores".'
            )
        if raw.stored and "target" in raw.header:  # also where it is empty
            name, position = "target", raw.header.index("target")
        title = raw.header[position]
        holds_lists = plain(title) in raw.nested
        file = part if table == "articles" else len(self.parts["articles"]) + part
        values = {
            "label": expression(raw, position, name),
            "voter": label_columns.voter(raw),
            "verdict": label_columns.verdict(raw, table, position),
        }
        column = self._columns[file] = Column(raw, title, name, is_mapped, holds_lists, file, rank=file)
        if table == "labels" and samples.was_sampled(raw):
            self._read_sheet(column, values["label"])
        time = raw.position("cts", "_timestamp")
        if time is not None and values["verdict"] != "NULL" and raw.header[time] != "timestamp":
            values["voted_at"] = expression(raw, time, "time")
        return values

    def _read_sheet(self, column: Column, label: str) -> None:
        """Sheets of `sample` vote together, as the rows of one file do."""
        raw = column.raw
        samples.require_whole_rows(raw)
        column.rank = self._first_sheets.setdefault(raw.name.lower().startswith("labels"), column.file)
        if column.name == "label" and 0 in self._columns and _takes_several(self._columns[0]):
            column.name = "labels"
        is_blank = not raw.first(f"{label} NOTNULL")
        for position, title in enumerate(raw.header):
            is_added = not re.fullmatch(r"id|title|text|sample\w+|(unnamed\d+)?", plain(title))
            may_hold_labels = is_added and (is_blank or column.name in title.lower())
            if may_hold_labels and raw.first(f"{label} ISNULL AND trim(c{position}::VARCHAR) <> ''"):
                self.notes.append(
                    f'{raw.name}: the column "{title}" is not read. If it holds labels, move them to "{column.title}", '
                    f'or pass --columns "labels.{column.name}={title}"'
                )

    def settle(self, aliases: Mapping[str, str]) -> str:
        """Give every row of an article its final label, as text. Returns the task."""
        if self.parts["labels"]:
            self._match(aliases)
            samples.check_draws(self.db, self.parts["labels"])
        rows = f"SELECT id, n % {PART} AS row, label, {', '.join(VOTE_COLUMNS)}, n // {PART}"
        self.db.execute(
            f"""CREATE TABLE said AS {rows} AS file FROM articles WHERE label NOTNULL
            UNION ALL {rows} + {len(self.parts["articles"])} FROM labels WHERE label NOTNULL"""
        )
        self._report_verdicts()
        self.db.execute(f"DELETE FROM said WHERE verdict = '{SKIPPED}'")
        cells, is_regression = self._cells()
        meanings = self._names.targets(cells) if is_regression else self._names.classes_of(cells)
        self._number_cells(meanings)
        self._refuse_unexplained_clashes()
        contested = self._contested(meanings)
        task = REGRESSION if is_regression else SINGLE_LABEL
        if meanings.is_multi_label or any(len(vote.names) > 1 for votes in contested.values() for vote in votes):
            task = MULTI_LABEL
        self._write(self._elect(contested, task), task)
        if is_regression or first_row(self.db, "SELECT 1 FROM articles WHERE label NOTNULL LIMIT 1"):
            return task
        # An empty column `labels` is kept, so that the sheets of `sample` ask for several labels.
        return MULTI_LABEL if any(map(_takes_several, self._columns.values())) else SINGLE_LABEL

    def _match(self, aliases: Mapping[str, str]) -> None:
        """Find the article that each row of the labels tables names, and drop the rows that name none."""
        row = first_row(self.db, "SELECT n FROM labels WHERE id IS NULL AND label NOTNULL ORDER BY n LIMIT 1")
        if row:
            raise self.parts["labels"].error(row[0], "the label has no id. Give it one, or remove the row.")
        unknown = "id NOT IN (SELECT id FROM articles)"
        spelled = [id_ for (id_,) in self.db.execute(f"SELECT DISTINCT id FROM labels WHERE {unknown}").fetchall()]
        if spelled:
            ids = self.db.execute("SELECT id FROM articles").fetchnumpy()["id"]
            found = match_ids([id_ for id_ in spelled if id_ and id_ not in aliases], ids)
            found |= {id_: aliases[id_] for id_ in spelled if id_ in aliases}
            self.db.register("found", _text_table(spelled=found, meant=found.values()))
            # The second step drops the apostrophes that keep a spreadsheet from finding a formula inside an id.
            self.db.execute(
                f"""UPDATE labels SET id = meant FROM found WHERE id = spelled;
                UPDATE labels SET id = regexp_replace(id, '([;|\t\n])''', '\\1', 'g') WHERE {unknown}"""
            )
        query = f"""SELECT n // {PART}, count(*), count(*) FILTER ({unknown}), min(id) FILTER ({unknown})
            FROM labels WHERE label NOTNULL GROUP BY 1 ORDER BY 1"""
        for part, rows, lost, example in self.db.execute(query).fetchall():
            raw = self.parts["labels"][part]
            if lost == rows and not raw.optional and len(self.parts["labels"]) == 1:
                (one,) = first_row(self.db, "SELECT min(id) FROM articles")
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

    def _report_verdicts(self) -> None:
        query = f"""SELECT file, count(*) FILTER (verdict <> '{ACCEPTED}') AS rows, count(DISTINCT label)
            FROM said WHERE verdict NOTNULL GROUP BY 1 HAVING rows > 0 ORDER BY 1"""
        for file, count, names in self.db.execute(query).fetchall():
            self.skipped[NOT_ACCEPTED] += count
            column = self._columns[file]
            note = f"{column.raw.name}: rejected, withdrawn or skipped labels do not count ({count:,} of its rows)"
            if names == 1 and column.raw.position("answer") is not None and plain(column.title) != "answer":
                note += '. All ask about one label. To make classes of "accept" and "reject": --columns label=answer'
            self.notes.append(note)

    def _cells(self) -> tuple[list[Cell], bool]:
        """The cells to read, and whether they are targets.

        A labels table sets the task. The articles' own column is left out if it is for another.
        """
        query = "SELECT file, label, min(row), count(*) FROM said GROUP BY ALL ORDER BY 1, 3"
        cells = [Cell(self._columns[file], *rest) for file, *rest in self.db.execute(query).fetchall()]
        own = [cell for cell in cells if cell.column.file < len(self.parts["articles"])]
        added = cells[len(own) :]
        # An empty column of targets declares the task, unless a table that is not from `sample` gives classes.
        is_declared = any(column.name == "target" for column in self._columns.values())
        is_declared &= all(samples.was_sampled(cell.column.raw) for cell in cells)
        are_numbers = all(number_of(cell.text) is not None or name_of(cell.text) in MISSING for cell in added)
        if are_numbers and (is_declared or _are_targets(own)):
            return cells, True
        if own and added and _are_targets(own) != _are_targets(added):
            self.notes.append("the articles' own labels are for another task than the labels table's, and are not read")
            cells = added
        return cells, _are_targets(cells)

    def _number_cells(self, meanings: Meanings) -> None:
        """Make `voted`: the rows that hold a vote, with their `cell`'s position in `meanings` and first answer."""
        cells = [
            (number, cell.column.file, cell.column.rank, cell.text, len(votes), _as_text(votes[0]))
            for number, (cell, votes) in enumerate(meanings.votes.items())
            if votes
        ]
        self.db.register("cells", pa.Table.from_struct_array(pa.array(cells, _CELL)))
        self.db.execute(
            "CREATE TABLE voted AS SELECT * EXCLUDE (label) FROM said JOIN cells USING (file, label); DROP TABLE said"
        )

    def _refuse_unexplained_clashes(self) -> None:
        """Two labels for one id may be votes, a correction, or labels that both apply.

        They are votes if the file names its annotators, or if some of its rows agree.
        """
        query = f"""SELECT id, file, min(row), max(row) FROM voted
            WHERE file >= {len(self.parts["articles"])} AND voter ISNULL AND verdict ISNULL
            GROUP BY id, file HAVING count(*) > 1
            QUALIFY bool_and(count(DISTINCT answer) = sum(votes)) OVER (PARTITION BY file) ORDER BY file, 4"""
        for id_, file, first, last in self.db.execute(query).fetchall():
            raw = self._columns[file].raw
            raise raw.error(
                last,
                f'id "{id_}" is also on {raw.place(first)}, with another label. Keep one, or write both as "a|b" '
                'in a column "labels". If they are votes, say who gave each in a column "annotator".',
            )

    def _contested(self, meanings: Meanings) -> dict[str, list[Vote]]:
        """The standing votes on each article that has a verdict, or several votes of one rank."""
        cells = list(meanings.votes)
        query = """SELECT id, cell, rank, voter, verdict FROM voted
            WHERE id IN (SELECT id FROM voted GROUP BY id, rank HAVING sum(votes) > 1 OR count(verdict) > 0)
            ORDER BY if(bool_and(voted_at NOTNULL OR verdict ISNULL) OVER (PARTITION BY id), voted_at, NULL),
                file, row"""
        contested: dict[str, list[Vote]] = defaultdict(list)
        for id_, number, rank, voter, verdict in self.db.execute(query).fetchall():
            cell = cells[number]
            votes = contested[id_]
            for names in meanings.votes[cell]:
                if verdict and len(names) == 1 and cell not in meanings.whole and cell.column.name != "target":
                    votes.append(Vote(names, rank, voter, verdict))
                elif verdict in (None, ACCEPTED):
                    votes.append(Vote(names, rank, voter))
        return {id_: standing_votes(votes) for id_, votes in contested.items()}

    def _elect(self, contested: dict[str, list[Vote]], task: str) -> dict[str, Names | None]:
        """The votes of the highest rank decide."""
        elected: dict[str, Names | None] = {}
        disputed = 0
        for id_, votes in contested.items():
            highest = max((vote.rank for vote in votes), default=0)
            answers = [vote.names for vote in votes if vote.rank == highest]
            elected[id_] = majority(answers, task) if answers else None
            disputed += len(set(answers)) > 1
        tied = [id_ for id_ in contested if contested[id_] and elected[id_] is None]
        self.skipped[TIED] += len(tied)
        if disputed:
            rule = "their mean" if task == REGRESSION else "the majority's label"
            self.notes.append(f"articles whose votes differ get {rule} ({disputed:,} of them)")
        if tied:
            self.notes.append(
                f'articles whose votes are tied stay unlabelled ({len(tied):,}, such as "{tied[0]}"). '
                'If both labels apply, write them in one row, as "a|b" in a column "labels"'
            )
        return elected

    def _write(self, elected: dict[str, Names | None], task: str) -> None:
        """An article that needed no election has one vote of each rank at most, and takes that of the highest."""
        self.db.register("elected", _text_table(id=elected, final=map(_as_text, elected.values())))
        self.db.execute(
            f"""CREATE TABLE outcome AS
                SELECT id, arg_max(answer, rank) AS final FROM voted ANTI JOIN elected USING (id) GROUP BY id
                UNION ALL FROM elected;
            UPDATE articles SET label = NULL WHERE label NOTNULL;
            UPDATE articles SET label = if({task == MULTI_LABEL}, final, final[2:-2])
                FROM outcome WHERE articles.id = outcome.id"""
        )
        (replaced,) = first_row(
            self.db,
            """SELECT count(DISTINCT id) FROM (FROM voted QUALIFY rank < max(rank) OVER (PARTITION BY id))
            JOIN outcome USING (id) WHERE verdict ISNULL AND answer IS DISTINCT FROM final""",
        )
        if replaced:
            self.skipped[REPLACED] += replaced
            self.notes.append(f"{replaced:,} articles have different labels in two files; the later file's is used")


def _are_targets(cells: list[Cell]) -> bool:
    return any(cell.column.name == "target" for cell in cells)


def _as_text(names: Names | None) -> str | None:
    return None if names is None else LIST.join(["", *names, ""])


def _text_table(**columns: Iterable[str | None]) -> pa.Table:
    return pa.table({name: pa.array(list(values), pa.large_string()) for name, values in columns.items()})


def standing_votes(votes: list[Vote]) -> list[Vote]:
    """One article's votes, earliest first, as whole answers, without what was withdrawn or outvoted by rejections."""
    # Each voter's last word on each label.
    verdicts = {(vote.voter, vote.names): vote for vote in votes if vote.verdict}.values()
    balance: Counter[Names] = Counter()
    for vote in verdicts:
        balance[vote.names] += (vote.verdict == ACCEPTED) - (vote.verdict == REJECTED)
    highest = max((vote.rank for vote in verdicts), default=-1)
    denied = {name for (name,), lead in balance.items() if lead <= 0}

    # The labels that one voter accepts add up, over all files.
    by_voter: dict[str | None, list[str]] = defaultdict(list)
    for vote in verdicts:
        if vote.verdict == ACCEPTED and vote.names[0] not in denied:
            by_voter[vote.voter].append(vote.names[0])
    standing = [Vote(tuple(sorted(names)), highest, voter) for voter, names in by_voter.items()]

    for vote in votes:
        if vote.verdict or (vote.voter and vote in standing):  # an export may repeat a row
            continue
        names = tuple(name for name in vote.names if name not in denied or vote.rank > highest)
        if names or not vote.names:
            standing.append(vote._replace(names=names))
    return standing


def majority(answers: list[Names], task: str) -> Names | None:
    """What most voters gave, label by label if several may apply, or None for a tie. Targets give their mean."""
    if task == REGRESSION:
        return (repr(mean(float(number) for (number,) in answers)),)
    if task == MULTI_LABEL:
        counts = Counter(name for names in answers for name in names)
        half = len(answers) / 2
        return None if half in counts.values() else tuple(sorted(name for name in counts if counts[name] > half))
    leader, *others = multimode(answers)
    return None if others else leader


def _takes_several(column: Column) -> bool:
    """Whether its table has a column `labels`. A saved corpus has `label` beside it, and both may be empty."""
    return column.name == "labels" or (column.raw.stored and "labels" in column.raw.header)
