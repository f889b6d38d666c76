"""Settle a corpus's task and its labels, from the articles' own column and any labels tables."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from datetime import datetime
from statistics import fmean
from typing import NamedTuple

import duckdb
import pyarrow as pa

from audience_reg.data.ingest import label_columns
from audience_reg.data.ingest.columns import expression
from audience_reg.data.ingest.label_columns import ACCEPTED, MISSING, REJECTED, SKIPPED, name_of, number_of
from audience_reg.data.ingest.label_names import Cell, Column, LabelNames, Meanings, Names
from audience_reg.data.ingest.tables import PART, Parts, arrow_batches, first_row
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


class Vote(NamedTuple):
    """With a `verdict`, it speaks of one label and leaves the others open. Without, it is a whole answer."""

    names: Names
    file: int  # a later file has a higher number
    voter: str | None = None
    verdict: str | None = None
    time: datetime | None = None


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
        self._replaced = 0  # articles whose label a later file changed

    def read(self, table: str, part: int, name: str, position: int, is_mapped: bool) -> dict[str, str]:
        """SQL for `label` and the `VOTE_COLUMNS` of a part, whose labels are in our column `name`, at `position`."""
        raw = self.parts[table][part]
        if table == "labels" and {"score", "scores"} <= set(map(plain, raw.header)):
            raise InputError(
                f"{raw.name} holds a model's guesses, which would be taken for true labels. "
                'Move or rename it. If you have checked them, remove its column "scores".'
            )
        title = raw.header[position]
        holds_lists = raw.kind(position).endswith("]") or plain(title) in raw.nested
        file = part if table == "articles" else len(self.parts["articles"]) + part
        self._columns[file] = Column(raw, title, name, is_mapped, holds_lists)
        values = {
            "label": expression(raw, position, name),
            "voter": label_columns.voter(raw),
            "verdict": label_columns.verdict(raw, table, position),
        }
        time = raw.position("cts", "_timestamp")
        if time is not None and values["verdict"] != "NULL" and raw.header[time] != "timestamp":
            values["voted_at"] = expression(raw, time, "time")
        return values

    def settle(self, aliases: Mapping[str, str]) -> str:
        """Give every row of an article its final label, as text. Returns the task."""
        self._match(aliases)
        rows = f"SELECT id, n % {PART} AS row, label, {', '.join(VOTE_COLUMNS)}, n // {PART}"
        self.db.execute(
            f"""CREATE TABLE said AS {rows} AS file FROM articles WHERE label NOTNULL
            UNION ALL {rows} + {len(self.parts["articles"])} FROM labels WHERE label NOTNULL"""
        )
        self._report_verdicts()
        self.db.execute(f"DELETE FROM said WHERE verdict = '{SKIPPED}'")
        cells = self._cells()
        is_regression = any(cell.column.name == "target" for cell in cells)
        meanings = self._names.targets(cells) if is_regression else self._names.classes_of(cells)
        self._number_cells(meanings)
        contested = {id_: standing_votes(votes) for id_, votes in self._contested(meanings).items()}
        task = REGRESSION if is_regression else SINGLE_LABEL
        if meanings.is_multi_label or any(len(vote.names) > 1 for votes in contested.values() for vote in votes):
            task = MULTI_LABEL
        self._write(meanings, self._elect(contested, task), task)
        if self._replaced:
            self.skipped[REPLACED] += self._replaced
            self.notes.append(
                f"{self._replaced:,} articles have different labels in two files; the later file's is used"
            )
        has_labels = first_row(self.db, "SELECT 1 FROM articles WHERE label NOTNULL LIMIT 1")
        return task if has_labels else SINGLE_LABEL

    def _match(self, aliases: Mapping[str, str]) -> None:
        """Find the article that each row of the labels tables names, and drop the rows that name none."""
        if not self.parts["labels"]:
            return
        row = first_row(self.db, "SELECT n FROM labels WHERE id IS NULL AND label NOTNULL ORDER BY n LIMIT 1")
        if row:
            raise self.parts["labels"].error(row[0], "the label has no id. Give it one, or remove the row.")
        unknown = "id NOT IN (SELECT id FROM articles)"
        spelled = [id_ for (id_,) in self.db.execute(f"SELECT DISTINCT id FROM labels WHERE {unknown}").fetchall()]
        if spelled:
            batches = list(arrow_batches(self.db, "SELECT id FROM articles"))
            ids = (id_ for batch in batches for id_ in batch[0].tolist())
            found = match_ids([id_ for id_ in spelled if id_ and id_ not in aliases], ids)
            found |= {id_: aliases[id_] for id_ in spelled if id_ in aliases}
            if found:
                self.db.register("found", pa.table({"spelled": list(found), "meant": list(found.values())}))
                self.db.execute("UPDATE labels SET id = meant FROM found WHERE id = spelled")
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
        query = f"""SELECT file, count(*) FILTER (verdict <> '{ACCEPTED}'), count(DISTINCT label)
            FROM said WHERE verdict NOTNULL GROUP BY 1 ORDER BY 1"""
        for file, count, names in self.db.execute(query).fetchall():
            if not count:
                continue
            self.skipped[NOT_ACCEPTED] += count
            column = self._columns[file]
            note = f"{column.raw.name}: rejected, withdrawn or skipped labels do not count ({count:,} of its rows)"
            if names == 1 and column.raw.position("answer") is not None and plain(column.title) != "answer":
                note += '. All ask about one label. To make classes of "accept" and "reject": --columns label=answer'
            self.notes.append(note)

    def _cells(self) -> list[Cell]:
        """A labels table sets the task. The articles' own column is left out if it is for another."""
        query = "SELECT file, label, min(row), count(*) FROM said GROUP BY ALL ORDER BY 1, 3"
        own: list[Cell] = []
        sheets: list[Cell] = []
        for file, text, row, times in self.db.execute(query).fetchall():
            cells = own if file < len(self.parts["articles"]) else sheets
            cells.append(Cell(self._columns[file], text, row, times))
        own_are_targets = {cell.column.name == "target" for cell in own}
        sheets_are_targets = {cell.column.name == "target" for cell in sheets}
        if not own or not sheets or own_are_targets & sheets_are_targets:
            return own + sheets
        if True in own_are_targets and all(_is_number_or_missing(cell.text) for cell in sheets):
            return own + sheets
        self.notes.append("the articles' own labels are for another task than the labels table's, and are not read")
        return sheets

    def _number_cells(self, meanings: Meanings) -> None:
        """Make `voted`: the rows that hold a vote, each with its `cell`'s position in `meanings`."""
        files = {column: file for file, column in self._columns.items()}
        cells = {
            "cell": pa.array(range(len(meanings.votes)), pa.int64()),
            "file": pa.array([files[cell.column] for cell in meanings.votes], pa.int64()),
            "label": pa.array([cell.text for cell in meanings.votes], pa.large_string()),
            "votes": pa.array(map(len, meanings.votes.values()), pa.int64()),
        }
        self.db.register("cells", pa.table(cells))
        self.db.execute(
            """CREATE TABLE voted AS SELECT * EXCLUDE (label) FROM said JOIN cells USING (file, label) WHERE votes > 0;
            DROP TABLE said"""
        )

    def _contested(self, meanings: Meanings) -> dict[str, list[Vote]]:
        """The votes on each article that has a verdict, or several votes in one file."""
        cells = list(meanings.votes)
        ids = "SELECT id FROM voted GROUP BY id, file HAVING sum(votes) > 1 OR count(verdict) > 0"
        query = f"SELECT id, cell, file, voter, verdict, voted_at FROM voted WHERE id IN ({ids}) ORDER BY file, row"
        contested: dict[str, list[Vote]] = defaultdict(list)
        for id_, number, file, voter, verdict, time in self.db.execute(query).fetchall():
            cell = cells[number]
            votes = contested[id_]
            for names in meanings.votes[cell]:
                if verdict and len(names) == 1 and cell not in meanings.whole and cell.column.name != "target":
                    votes.append(Vote(names, file, voter, verdict, time))
                elif verdict in (None, ACCEPTED):
                    votes.append(Vote(names, file, voter))
        self._refuse_unexplained_clashes(contested)
        return contested

    def _refuse_unexplained_clashes(self, contested: dict[str, list[Vote]]) -> None:
        """Two labels for one id may be votes, a correction, or labels that both apply.

        They are votes if the sheet names its annotators, or if some of its rows agree.
        """
        query = f"""SELECT id, file, min(row), max(row) FROM voted
            WHERE file >= {len(self.parts["articles"])} AND voter ISNULL AND verdict ISNULL
            GROUP BY id, file HAVING count(*) > 1 ORDER BY file, 4"""
        repeats = self.db.execute(query).fetchall()
        with_agreement = set()
        for id_, file, _, _ in repeats:
            answers = [vote.names for vote in contested[id_] if vote.file == file]
            if len(set(answers)) < len(answers):
                with_agreement.add(file)
        for id_, file, first, last in repeats:
            if file not in with_agreement:
                raw = self._columns[file].raw
                raise raw.error(
                    last,
                    f'id "{id_}" is also on {raw.place(first)}, with another label. Keep one, or write both as "a|b" '
                    'in a column "labels". If they are votes, say who gave each in a column "annotator".',
                )

    def _elect(self, contested: dict[str, list[Vote]], task: str) -> dict[str, Names | None]:
        """The votes in the last file that labels an article decide. Labels tables come after the articles."""
        elected: dict[str, Names | None] = dict.fromkeys(contested)
        disputed = 0
        tied = []
        for id_, votes in contested.items():
            if not votes:
                continue
            last_file = max(vote.file for vote in votes)
            answers = [vote.names for vote in votes if vote.file == last_file]
            elected[id_] = majority(answers, task)
            disputed += len(set(answers)) > 1
            self._replaced += any(vote.file < last_file and vote.names != elected[id_] for vote in votes)
            if elected[id_] is None:
                tied.append(id_)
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

    def _write(self, meanings: Meanings, elected: dict[str, Names | None], task: str) -> None:
        """An article that needed no election has one vote in a file at most, and takes that of the last file."""

        def as_text(names: Names | None) -> str | None:
            if names is None:
                return None
            return LIST.join(["", *names, ""]) if task == MULTI_LABEL else names[0]

        by_cell = {
            "cell": pa.array(range(len(meanings.votes)), pa.int64()),
            "final": pa.array(
                [as_text(votes[0]) if votes else None for votes in meanings.votes.values()], pa.large_string()
            ),
        }
        by_article = {
            "id": pa.array(list(elected), pa.large_string()),
            "final": pa.array(map(as_text, elected.values()), pa.large_string()),
        }
        self.db.register("by_cell", pa.table(by_cell))
        self.db.register("by_article", pa.table(by_article))
        self.db.execute(
            """CREATE TABLE outcome AS
                SELECT id, arg_max(final, file) AS final, min(final) <> max(final) AS is_replaced
                FROM voted JOIN by_cell USING (cell) ANTI JOIN by_article USING (id) GROUP BY id
                UNION ALL SELECT id, final, false FROM by_article;
            UPDATE articles SET label = NULL WHERE label NOTNULL;
            UPDATE articles SET label = final FROM outcome WHERE articles.id = outcome.id"""
        )
        self._replaced += first_row(self.db, "SELECT count(*) FROM outcome WHERE is_replaced")[0]


def _is_number_or_missing(text: str) -> bool:
    return number_of(text) is not None or name_of(text) in MISSING


def standing_votes(votes: list[Vote]) -> list[Vote]:
    """One article's votes as whole answers, without what was withdrawn or outvoted by rejections."""
    verdicts = _latest_verdicts([vote for vote in votes if vote.verdict])
    accepted = Counter(vote.names[0] for vote in verdicts if vote.verdict == ACCEPTED)
    rejected = Counter(vote.names[0] for vote in verdicts if vote.verdict == REJECTED)
    last_file = max((vote.file for vote in verdicts), default=-1)
    denied = {name for vote in verdicts for name in vote.names if accepted[name] <= rejected[name]}

    # The labels that one voter accepts add up, over all files.
    by_voter: dict[str | None, list[str]] = defaultdict(list)
    for vote in verdicts:
        if vote.verdict == ACCEPTED and vote.names[0] not in denied:
            by_voter[vote.voter].append(vote.names[0])
    standing = [Vote(tuple(sorted(names)), last_file, voter) for voter, names in by_voter.items()]

    for vote in votes:
        if vote.verdict or (vote.voter and vote in standing):  # an export may repeat a row
            continue
        names = tuple(name for name in vote.names if name not in denied or vote.file > last_file)
        if names or not vote.names:
            standing.append(vote._replace(names=names))
    return standing


def _latest_verdicts(votes: list[Vote]) -> list[Vote]:
    """Each voter's last word on each label."""
    if all(vote.time for vote in votes):
        votes = sorted(votes, key=lambda vote: vote.time or datetime.min)
    return list({(vote.voter, vote.names): vote for vote in votes}.values())


def majority(answers: list[Names], task: str) -> Names | None:
    """What most voters gave, label by label if several may apply, or None for a tie. Targets give their mean."""
    if len(set(answers)) == 1:
        return answers[0]
    if task == REGRESSION:
        return (repr(fmean(float(number) for (number,) in answers)),)
    counts = Counter(name for names in answers for name in names)
    if task == MULTI_LABEL:
        if any(2 * count == len(answers) for count in counts.values()):
            return None
        return tuple(sorted(name for name, count in counts.items() if 2 * count > len(answers)))
    (leader, most), (_, second_most) = counts.most_common(2)
    return (leader,) if most > second_most else None
