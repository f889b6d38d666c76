"""Have the corpus's own readers say which files they read, by which columns, and whether the users are in them."""

from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path

from audience_reg.data import readers, sources
from audience_reg.data.erasing.names import Names
from audience_reg.data.erasing.records import Columns
from audience_reg.data.ingest.columns import expression
from audience_reg.data.ingest.draft import CorpusBuilder
from audience_reg.data.ingest.samples import was_sampled
from audience_reg.data.ingest.tables import StagedTable
from audience_reg.data.schema import USER_COLUMNS

_FREE_TEXT = ("text", "title", "description", "source", "group")
_IN_A_DUMP = [("posts", "user_id"), ("reactions", "user_id"), ("profiles", "user_id"), ("follows", "user_id, followee")]


@dataclass
class Table:
    kind: str  # "articles", "shares" and so on
    staged: StagedTable
    columns: Columns


@dataclass
class Survey:
    tables: dict[str, list[Table]] = field(default_factory=dict)  # by file; only a workbook has several
    dumps: list[str] = field(default_factory=list)
    rows: Counter[str] = field(default_factory=Counter)  # of each file in `tables`
    holders: list[str] = field(default_factory=list)  # where one of the users is read as a user
    articles: set[str] = field(default_factory=set)  # their posts in the dumps, by every id that labels may use


def take_survey(source: sources.Source, draft: CorpusBuilder, names: Names) -> Survey:
    survey = Survey()
    source.read(draft)
    files = {*source.files.names, *(source.beside.names if source.beside else ())}
    for kind, parts in list(draft.parts.items()):
        for staged in parts:
            name = _file_of(staged, files)
            if name is not None:
                survey.tables.setdefault(name, []).append(Table(kind, staged, _columns(staged, kind, draft)))
    for name, tables in survey.tables.items():
        for table in tables:
            staged = table.staged
            survey.rows[name] += draft.db.execute(f"SELECT count(*) FROM {staged.table}").fetchall()[0][0]
            users = [expression(staged, staged.header.index(title), "user_id", True) for title in table.columns.users]
            if users and _their_rows(draft, staged.table, ", ".join(users), names, "1"):
                survey.holders.append(name)
    if ("dump_posts",) in draft.db.execute("SHOW TABLES").fetchall():
        others = (name for name in source.files.names if name not in survey.tables)
        survey.dumps = [name for name in others if readers.is_dump(source.files.path(name), draft.columns.given)]
        if any(_their_rows(draft, f"dump_{table}", users, names, "1") for table, users in _IN_A_DUMP):
            survey.holders.append("A dump")
        survey.articles = _their_rows(draft, "dump_posts", "user_id", names, "id")
        survey.articles |= {alias for alias, id_ in draft.aliases.items() if id_ in survey.articles}
    return survey


def _file_of(staged: StagedTable, files: set[str]) -> str | None:
    """A table is named after its file, and then perhaps after its sheet, or its place in a zip file."""
    name = Path(staged.name.rsplit(', sheet "', 1)[0])
    return next((path.as_posix() for path in (name, *name.parents) if path.as_posix() in files), None)


def _columns(staged: StagedTable, kind: str, draft: CorpusBuilder) -> Columns:
    is_articles = kind == "articles"
    found = draft.locate(staged, kind)
    titles = {column: staged.header[position] for column, position in found.items()}
    users = [titles[column] for column in USER_COLUMNS.get(kind, ())]
    shared = [titles["id"]] if kind == "labels" else [titles["article_id"]] if kind == "shares" else []
    reposts = draft.columns.locate_reposts(staged) if is_articles else None
    if reposts:
        users = [staged.header[reposts.user_id]]
        shared = [staged.header[position] for position in reposts.shared]
    fixed = [part for column, title in titles.items() if column not in _FREE_TEXT for part in title.split(",")]
    prefix = "id:" if was_sampled(staged) else ""
    return Columns(users, shared, titles.get("id"), [*fixed, *users, *shared], is_articles, prefix)


def _their_rows(draft: CorpusBuilder, table: str, users: str, names: Names, value: str) -> set[str]:
    query = (
        f"SELECT DISTINCT {value} FROM (SELECT *, unnest([{users}]) AS named FROM {table}) WHERE named IN (FROM ids)"
    )
    rows = draft.db.execute(f"WITH ids AS (SELECT unnest(?)) {query}", [list(names.ids)]).fetchall()
    return {found for (found,) in rows}
