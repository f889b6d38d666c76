"""Settle a corpus's task and its labels, from the articles' own column and any labels tables."""

import re
from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from statistics import mean, multimode
from typing import NamedTuple

import duckdb

from audience_reg.data.ingest import samples
from audience_reg.data.ingest.columns import expression
from audience_reg.data.ingest.label_columns import MISSING, Cell, Column, LabelNames, Names, name_of, number_of
from audience_reg.data.ingest.tables import PART, Parts, StagedTable, all_rows, register, scalar
from audience_reg.data.ingest.urls import match_ids
from audience_reg.data.labels import MULTI_LABEL, REGRESSION, SINGLE_LABEL
from audience_reg.data.schema import plain
from audience_reg.errors import InputError

LIST = "\x1f"  # stands before and after each name where several labels are held as one text
VOTE_COLUMNS = {"voter": "VARCHAR", "verdict": "VARCHAR", "voted_at": "TIMESTAMP"}

# What a row says of its label, in Prodigy's words. Without a verdict, a row gives an article's whole answer.
ACCEPTED = "accept"
REJECTED = "reject"
SKIPPED = "ignore"
WITHDRAWN = "withdraw"
# A tuple prints as SQL's list.
_ANSWERS = (ACCEPTED, REJECTED, SKIPPED)
_TRUE = ("true", "1", "1.0", "yes")
_FALSE = ("false", "0", "0.0", "no", "", "na", "nan", "null", "none")

_VOTERS = ["annotator", "rater", "coder", "labeler", "labeller", "reviewer", "judge", "worker"]
_VOTERS += [*(f"{name}_id" for name in _VOTERS), "completed_by", "_session_id"]
_LABELLERS = ("val", "uri")  # Bluesky's labellers publish one value a row, which a later row may negate
# What some cell is like in the column of labels that spaCy writes, and in Label Studio's.
_HAS_CHOICES = r"""'from_name' IN {0} AND regexp_matches({0}, '["''](choices|taxonomy)["'']')"""
_TOOL_COLUMNS = {"cats": "starts_with({}, '{{')", "annotations": _HAS_CHOICES, "completions": _HAS_CHOICES}
_STRAY = "id NOT IN (SELECT id FROM articles)"


def tool_label_column(raw: StagedTable) -> int | None:
    """Where a table without any of our label columns has its labels, if its content shows that."""
    for name in filter(raw.has, _TOOL_COLUMNS):
        if raw.first(_TOOL_COLUMNS[name].format(raw.text(name))):
            return raw.position(name)
    if _has_answers(raw):
        return raw.position("accept")
    return raw.position("val") if raw.has(*_LABELLERS) else None


def _word(raw: StagedTable, name: str) -> str:
    return f"lower(trim(coalesce({raw.text(name)}, '')))"


def _has_answers(raw: StagedTable) -> bool:
    """Whether it has Prodigy's verdicts. Any other column "answer" mostly has other words."""
    word = _word(raw, "answer")
    return raw.has("answer") and raw.select(f"avg(({word} IN {_ANSWERS})::INTEGER) > 0.5", f"{word} <> ''")[0][0]


def _verdict(column: Column) -> str:
    """SQL for what each row says of its label."""
    raw = column.raw
    if _has_answers(raw):
        word = _word(raw, "answer")
        if plain(column.title) == "answer":  # "accept" and "reject" are the classes
            return f"if({word} = '{SKIPPED}', '{SKIPPED}', NULL)"
        problem = '"answer" is "{}". Write accept, reject or ignore, as in the other rows.'
        raw.refuse(f"{word} NOT IN {(*_ANSWERS, '')}", problem, word)
        return f"if({word} = '', '{SKIPPED}', {word})"

    is_labellers = raw.has(*_LABELLERS)
    negated = raw.position("neg", "negated")  # among articles it may well be a score of sentiment
    if negated is not None and (is_labellers or not column.is_own):
        title = raw.header[negated]
        word = _word(raw, title)
        is_odd = f"{word} NOT IN {_TRUE + _FALSE}"
        if is_labellers:
            raw.refuse(is_odd, f'"{title}" is "{{}}". Write true or false.', word)
        if is_labellers or not raw.first(is_odd):
            return f"if({word} IN {_TRUE}, '{WITHDRAWN}', '{ACCEPTED}')"
    if raw.has("was_cancelled"):
        return f"if({_word(raw, 'was_cancelled')} IN {_TRUE}, '{SKIPPED}', NULL)"
    return f"'{ACCEPTED}'" if is_labellers else "NULL"


class Vote(NamedTuple):
    """With a `verdict`, it speaks of one label and leaves the others open. Without, it is a whole answer."""

    names: Names
    rank: int  # that of its column
    voter: str | None
    verdict: str | None = None


@dataclass
class Labels:
    """Turns the `label` column of the DuckDB tables `articles` and `labels` into the articles' final labels."""

    db: duckdb.DuckDBPyConnection
    parts: Parts
    skipped: Counter[str]
    notes: list[str]
    names: LabelNames

    def __post_init__(self) -> None:
        self._columns: dict[int, Column] = {}  # by file: the articles' parts, then the labels tables
        self._sheet_ranks: dict[bool, int] = {}  # of the sheets that are called "labels…", and of the others

    def read(self, raw: StagedTable, is_own: bool, name: str, position: int, is_mapped: bool) -> dict[str, str]:
        """SQL for `label` and the `VOTE_COLUMNS` of a part, whose labels are in our column `name`, at `position`."""
        if raw.has("score", "scores") and not is_own:
            raise InputError(
                f"{raw.name} holds a model's guesses, which would be taken for true labels. "
                'Move or rename it. If you have checked them, remove its column "scores".'
            )
        if raw.stored and "target" in raw.header:  # also where it is empty
            name, position = "target", raw.header.index("target")
        title = raw.header[position]
        file = self.parts.index(raw)
        column = self._columns[file] = Column(
            raw, title, name, is_mapped, plain(title) in raw.nested, is_own, file, file
        )
        label = expression(raw, position, name)
        voter = raw.text("src") if raw.has(*_LABELLERS) else raw.text(*_VOTERS)
        verdict = _verdict(column)
        values = {"label": label, "voter": f"nullif(trim({voter}), '')", "verdict": verdict}
        if samples.was_sampled(raw) and not is_own:
            self._read_sheet(column, label)
        time = raw.position("cts", "_timestamp")
        if time is not None and verdict != "NULL" and raw.header[time] != "timestamp":
            values["voted_at"] = expression(raw, time, "time")
        return values

    def _read_sheet(self, column: Column, label: str) -> None:
        """Sheets of `sample` vote together, as the rows of one file do."""
        raw = column.raw
        samples.require_whole_rows(raw)
        column.rank = self._sheet_ranks.setdefault(raw.name.lower().startswith("labels"), column.file)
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
        columns = self._columns.values()
        if tables := sum(not column.is_own for column in columns):
            self._match(aliases)
            self._report_strays(is_alone=tables == 1)
            samples.check_draws(self.db, self.parts)
        self.db.execute(
            f"""CREATE TABLE said AS SELECT id, n, n // {PART} AS file, is_own, label, voter, verdict, voted_at
            FROM (SELECT *, true AS is_own FROM articles UNION ALL BY NAME FROM labels) WHERE label NOTNULL"""
        )
        self._report_verdicts()
        cells, is_regression = self._cells()
        if is_regression:
            self.names.read_targets(cells)
        is_multi_label = not is_regression and self.names.read_classes(cells)
        self._number_cells(cells)
        self._refuse_unexplained_clashes()
        contested = self._contested(cells)
        is_multi_label |= any(len(vote.names) > 1 for votes in contested.values() for vote in votes)
        task = REGRESSION if is_regression else MULTI_LABEL if is_multi_label else SINGLE_LABEL
        self._write(self._elect(contested, task), task)
        if is_regression or scalar(self.db, "SELECT count(label) FROM articles"):
            return task
        # An empty column `labels` is kept, so that the sheets of `sample` ask for several labels.
        return MULTI_LABEL if any(map(_takes_several, columns)) else SINGLE_LABEL

    def _match(self, aliases: Mapping[str, str]) -> None:
        """Give the rows of the labels tables the ids of the articles that they name in other ways."""
        for (n,) in all_rows(self.db, "SELECT n FROM labels WHERE id IS NULL AND label NOTNULL ORDER BY n LIMIT 1"):
            raise self.parts.error(n, "the label has no id. Give it one, or remove the row.")
        if spelled := {id_ for (id_,) in all_rows(self.db, f"SELECT id FROM labels WHERE id NOTNULL AND {_STRAY}")}:
            ids = self.db.execute("SELECT id FROM articles").fetchnumpy()["id"]
            found = match_ids(spelled - aliases.keys(), ids) | {id_: aliases[id_] for id_ in spelled & aliases.keys()}
            register(self.db, "found", found.items(), spelled="large_string", meant="large_string")
            # The second step drops the apostrophes that keep a spreadsheet from finding a formula inside an id.
            self.db.execute(
                f"""UPDATE labels SET id = meant FROM found WHERE id = spelled;
                UPDATE labels SET id = regexp_replace(id, '([;|\t\n])''', '\\1', 'g') WHERE {_STRAY}"""
            )

    def _report_strays(self, is_alone: bool) -> None:
        """Drop the rows that name no article. A labels table that `is_alone` must name some."""
        query = f"""SELECT n // {PART}, count(*) FILTER (({_STRAY}) IS NOT TRUE), count(*) FILTER ({_STRAY}),
            min(id) FILTER ({_STRAY}) FROM labels WHERE label NOTNULL GROUP BY 1 ORDER BY 1"""
        for file, kept, lost, example in all_rows(self.db, query):
            raw = self.parts[file]
            if is_alone and not (kept or raw.optional):
                one = scalar(self.db, "SELECT min(id) FROM articles")
                raise InputError(
                    f'{raw.name}: none of its ids names an article. It has "{example}", and an article\'s id is '
                    f'"{one}". Write them alike, or move the file away.'
                )
            if kept and raw.optional:
                self.notes.append(f"took {kept:,} labels from {raw.name}, which lies beside it")
            if lost:
                self.notes.append(
                    f'{raw.name}: left out {lost:,} labels whose id names no article, such as "{example}"'
                )
            if kept or not raw.optional:
                self.skipped["label that names no known article"] += lost
        self.db.execute(f"DELETE FROM labels WHERE {_STRAY}")

    def _report_verdicts(self) -> None:
        query = f"""SELECT file, count(*) FILTER (verdict <> '{ACCEPTED}') AS rows, count(DISTINCT label)
            FROM said WHERE verdict NOTNULL GROUP BY 1 HAVING rows > 0 ORDER BY 1"""
        for file, count, names in all_rows(self.db, query):
            self.skipped["row that rejects, withdraws or skips a label"] += count
            column = self._columns[file]
            note = f"{column.raw.name}: rejected, withdrawn or skipped labels do not count ({count:,} of its rows)"
            if names == 1 and column.raw.has("answer") and plain(column.title) != "answer":
                note += '. All ask about one label. To make classes of "accept" and "reject": --columns label=answer'
            self.notes.append(note)
            self.db.execute(f"DELETE FROM said WHERE verdict = '{SKIPPED}'")

    def _cells(self) -> tuple[list[Cell], bool]:
        """The cells to read, and whether they are targets.

        A labels table sets the task. The articles' own column is left out if it is for another.
        """
        query = f"SELECT file, label, min(n) % {PART}, count(*) FROM said GROUP BY 1, 2 ORDER BY 1, 3"
        cells = [Cell(self._columns[file], *rest) for file, *rest in all_rows(self.db, query)]
        own = [cell for cell in cells if cell.column.is_own]
        added = cells[len(own) :]
        # An empty column of targets declares the task, unless a table that is not from `sample` gives classes.
        is_declared = any(column.name == "target" for column in self._columns.values())
        is_declared &= all(map(samples.was_sampled, {cell.column.raw for cell in cells}))
        are_numbers = all(number_of(cell.text) is not None or name_of(cell.text) in MISSING for cell in added)
        if are_numbers and (is_declared or _are_targets(own)):
            return cells, True
        if own and added and _are_targets(own) != _are_targets(added):
            self.notes.append("the articles' own labels are for another task than the labels table's, and are not read")
            cells = added
        return cells, _are_targets(cells)

    def _number_cells(self, cells: list[Cell]) -> None:
        """Make `voted`: the rows that hold a vote, with their `cell`'s position in `cells` and first answer."""
        rows = [
            (number, cell.column.file, cell.column.rank, len(cell.votes), cell.text, _as_text(cell.votes[0]))
            for number, cell in enumerate(cells)
            if cell.votes
        ]
        register(
            self.db,
            "cells",
            rows,
            cell="int64",
            file="int64",
            rank="int64",
            votes="int64",
            label="string",
            answer="string",
        )
        self.db.execute(
            "CREATE TABLE voted AS SELECT * EXCLUDE (label) FROM said JOIN cells USING (file, label); DROP TABLE said"
        )

    def _refuse_unexplained_clashes(self) -> None:
        """Two labels for one id may be votes, a correction, or labels that both apply.

        They are votes if the file names its annotators, or if some of its rows agree.
        """
        query = f"""SELECT id, file, min(n) % {PART}, max(n) FROM voted
            WHERE is_own ISNULL AND voter ISNULL AND verdict ISNULL GROUP BY id, file HAVING count(*) > 1
            QUALIFY bool_and(count(DISTINCT answer) = sum(votes)) OVER (PARTITION BY file) ORDER BY 4"""
        for id_, file, first, n in all_rows(self.db, query):
            raise self.parts.error(
                n,
                f'id "{id_}" is also on {self.parts[file].place(first)}, with another label. Keep one, or write both '
                'as "a|b" in a column "labels". If they are votes, say who gave each in a column "annotator".',
            )

    def _contested(self, cells: list[Cell]) -> dict[str, list[Vote]]:
        """The standing votes on each article that has a verdict, or several votes of one rank."""
        query = """SELECT id, cell, rank, voter, verdict FROM voted
            WHERE id IN (SELECT id FROM voted GROUP BY id, rank HAVING sum(votes) > 1 OR count(verdict) > 0)
            ORDER BY if(bool_and(voted_at NOTNULL OR verdict ISNULL) OVER (PARTITION BY id), voted_at, NULL), n"""
        contested: dict[str, list[Vote]] = defaultdict(list)
        for id_, number, rank, voter, verdict in all_rows(self.db, query):
            cell = cells[number]
            votes = contested[id_]
            for names in cell.votes:
                if verdict and len(names) == 1 and not cell.is_whole and cell.column.name != "target":
                    votes.append(Vote(names, rank, voter, verdict))
                elif verdict in (None, ACCEPTED):
                    votes.append(Vote(names, rank, voter))
        return {id_: standing_votes(votes) for id_, votes in contested.items()}

    def _elect(self, contested: dict[str, list[Vote]], task: str) -> dict[str, str | None]:
        """The votes of the highest rank decide."""
        elected: dict[str, str | None] = dict.fromkeys(contested)
        disputed = 0
        for id_, votes in contested.items():
            if votes:
                highest = max(vote.rank for vote in votes)
                answers = [vote.names for vote in votes if vote.rank == highest]
                elected[id_] = _as_text(majority(answers, task))
                disputed += len(set(answers)) > 1
        if disputed:
            rule = "their mean" if task == REGRESSION else "the majority's label"
            self.notes.append(f"articles whose votes differ get {rule} ({disputed:,} of them)")
        if tied := [id_ for id_ in contested if contested[id_] and not elected[id_]]:
            self.skipped["label of an article whose votes are tied"] += len(tied)
            self.notes.append(
                f'articles whose votes are tied stay unlabelled ({len(tied):,}, such as "{tied[0]}"). '
                'If both labels apply, write them in one row, as "a|b" in a column "labels"'
            )
        return elected

    def _write(self, elected: dict[str, str | None], task: str) -> None:
        """An article that needed no election has one vote of each rank at most, and takes that of the highest."""
        register(self.db, "elected", elected.items(), id="large_string", final="large_string")
        self.db.execute(
            f"""CREATE TABLE outcome AS
                SELECT id, arg_max(answer, rank) AS final FROM voted ANTI JOIN elected USING (id) GROUP BY id
                UNION ALL FROM elected;
            UPDATE articles SET label = NULL WHERE label NOTNULL;
            UPDATE articles SET label = if({task == MULTI_LABEL}, final, final[2:-2])
                FROM outcome WHERE articles.id = outcome.id"""
        )
        query = """SELECT count(DISTINCT id) FROM (FROM voted QUALIFY rank < max(rank) OVER (PARTITION BY id))
            JOIN outcome USING (id) WHERE verdict ISNULL AND answer IS DISTINCT FROM final"""
        if replaced := scalar(self.db, query):
            self.skipped["label that a later file replaced"] += replaced
            self.notes.append(f"{replaced:,} articles have different labels in two files; the later file's is used")


def _are_targets(cells: list[Cell]) -> bool:
    return any(cell.column.name == "target" for cell in cells)


def _as_text(names: Names | None) -> str | None:
    return None if names is None else LIST.join(["", *names, ""])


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
