"""The columns in which labelling tools keep a label, who gave it, and whether it stands."""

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


def verdict_column(raw: StagedTable, table: str) -> int | None:
    """The column that says whether a row's label stands."""
    answer = _answer_column(raw)
    if answer is not None:
        return answer
    negated = raw.position("neg", "negated")  # among articles it may well be a score of sentiment
    if negated is not None and (table == "labels" or _is_labellers(raw)):
        odd = raw.first(f"{_word(negated)} NOT IN {_TRUE + _FALSE}", _word(negated))
        if odd is None:
            return negated
        if _is_labellers(raw):
            raise raw.error(odd[0], f'"{raw.header[negated]}" is "{odd[1][:40]}". Write true or false.')
    return raw.position("was_cancelled")


def verdict(raw: StagedTable, table: str, label: int) -> str:
    """SQL for what each row says of the label in the column `label`."""
    position = verdict_column(raw, table)
    if position is None:
        return f"'{ACCEPTED}'" if _is_labellers(raw) else "NULL"
    word = _word(position)
    if position == raw.position("was_cancelled"):
        return f"if({word} IN {_TRUE}, '{SKIPPED}', NULL)"
    if position != raw.position("answer"):
        return f"if({word} IN {_TRUE}, '{WITHDRAWN}', '{ACCEPTED}')"
    odd = raw.first(f"{word} NOT IN {(*_ANSWERS, '')}", word)
    if odd and position != label:
        raise raw.error(odd[0], f'"answer" is "{odd[1][:40]}". Write accept, reject or ignore, as in the other rows.')
    if position == label:  # "accept" and "reject" are the classes
        return f"if({word} = 'ignore', '{SKIPPED}', NULL)"
    return f"CASE {word} WHEN 'accept' THEN '{ACCEPTED}' WHEN 'reject' THEN '{REJECTED}' ELSE '{SKIPPED}' END"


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
