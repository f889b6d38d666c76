"""Write the successors of a corpus's files, check them with the readers, and find what still names the users."""

import json
import logging
import os
import re
import zipfile
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import IO

import pyarrow as pa
import pyarrow.parquet as pq

from audience_reg.data import readers, sources
from audience_reg.data.erasing import formats
from audience_reg.data.erasing.names import COUNTED, Names, as_id, words
from audience_reg.data.erasing.records import Columns, Editor
from audience_reg.data.erasing.swap import WORK, Swap, Swaps
from audience_reg.data.ingest.columns import expression
from audience_reg.data.ingest.draft import CorpusBuilder
from audience_reg.data.ingest.files import DAMAGED, Files, check_unpacked, is_archive
from audience_reg.data.ingest.json_files import has_several_lines
from audience_reg.data.ingest.layout import find_tables
from audience_reg.data.ingest.samples import was_sampled
from audience_reg.data.ingest.table_files import as_utf8, head_of, is_json, is_zipped_table, kind_of, reading, unzip_one
from audience_reg.data.ingest.tables import StagedTable, new_table
from audience_reg.data.loading import Options, local_path, new_draft
from audience_reg.data.readers import own
from audience_reg.data.schema import USER_COLUMNS
from audience_reg.errors import InputError
from audience_reg.storage import open_bytes

logger = logging.getLogger(__name__)

_ORDER = ["users", "dump", "articles", "posts", "shares", "follows", "labels"]  # those that tell the most come first
_CONVERT = "Convert it, erase the users from the result, and delete the original."

_FREE_TEXT = ("text", "title", "description", "source", "group")
_IN_A_DUMP = [("posts", "user_id"), ("reactions", "user_id"), ("profiles", "user_id"), ("follows", "user_id, followee")]

_OPAQUE = re.compile(r"(?i)\.(7z|rar|lz4|br|orc|avro|feather|rds|xlsb)$")
_NO_TEXT = re.compile(r"(?i)\.(safetensors|pt|bin|onnx|np[yz]|png|jpe?g|gif|webp|mp[34])$")


@dataclass(frozen=True)
class Findings:
    removed: dict[str, int]  # rows or records, for each file that changes
    found: set[str]  # the ids that were someone's
    left: list[Path]  # files that may still name them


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


def erase_users(
    folder: str | os.PathLike[str],
    ids: Iterable[str | int],
    *,
    columns: Mapping[str, str] | None = None,
    skip: Iterable[str | os.PathLike[str]] = (),
    dry_run: bool = False,
) -> dict[str, int]:
    """Remove users from a corpus's tables or dumps, and empty the cache.

    Their rows go, and the articles that an author's column or a platform's address shows to be theirs, with those
    articles' shares and labels. In a mention, such as "@name", "[erased]" takes the name's place. Only files that the
    corpus is read from are written. Ids that were not found, and other files that seem to name the users, are logged
    as warnings. If it is killed, call it again.

    Args:
        folder: A corpus folder, or one table or dump.
        ids: The users' ids, as the corpus spells them.
        columns: Your names for the columns, as in `Corpus.load`.
        skip: Files and folders that are not looked at, such as the list of these users.
        dry_run: Only count what would go.

    Returns:
        The number of rows removed from each file that changed.

    Example:
        >>> erase_users("corpus", ["007"])
        {'shares.csv': 2, 'users.csv': 1}
    """
    wanted = set(map(as_id, [ids] if isinstance(ids, str | int) else ids)) - {""}
    if not wanted:
        raise InputError("There is no user to erase. Give their ids.")
    path = local_path(folder).resolve()
    with Swaps(dry_run) as swaps:
        findings = prepare_corpus(path, swaps.open(path), wanted, columns, skip)
        swaps.commit()
    if wanted - findings.found:
        logger.warning("%s has no user with the id %s", folder, ", ".join(map(repr, sorted(wanted - findings.found))))
    for file in findings.left:
        logger.warning("%s may still name the users, and was left for you to check", file)
    return findings.removed


def prepare_corpus(
    path: Path, swap: Swap, ids: set[str], columns: Mapping[str, str] | None, skip: Iterable[str | os.PathLike[str]]
) -> Findings:
    """Fill `swap` for the corpus at `path`."""
    root = swap.folder
    skipped = [Path(one).expanduser().resolve() for one in skip]

    def is_skipped(name: str) -> bool:
        return any((root / name).is_relative_to(one) for one in skipped)

    present = all_files(root) if path.is_dir() else []
    options = Options(dict(columns or {}))
    source = sources.local(path, options.columns, labels_beside=True)
    source.files = source.files.without(filter(is_skipped, source.files.names))
    if not _is_corpus(source, options):
        raise InputError(f"{path} holds neither our tables nor a platform's dump, so we cannot rewrite it. {_CONVERT}")
    swap.watch([*source.files.names, *(source.beside.names if source.beside else ())])
    with new_draft(options) as draft:
        before = take_survey(source, draft, Names(ids))
        editor = Editor(Names(ids, draft.joined))
        editor.articles |= before.articles
        removed = _rewrite_all(before, swap, editor, draft)
    if removed or before.holders:
        _check(source, swap, options, Names(ids), before, removed)
    read = {*before.tables, *before.dumps}
    swap.watch_only(read)
    others = [name for name in sorted({*present, *read}) if not is_skipped(name)]
    left = _still_naming(ids | editor.names.handles, others, read, swap)
    arrived = set(sources.local(path, options.columns, labels_beside=True).files.names) - {
        *present,
        *source.files.names,
    }
    for name in sorted(arrived):
        if find_tables([name]).parts or readers.is_dump(root / name):
            raise InputError(f"{root / name} arrived meanwhile. Stop what writes to the folder, and erase again.")
    return Findings(removed, editor.found, left)


def _still_naming(users: set[str], names: list[str], read: set[str], swap: Swap) -> list[Path]:
    """In the corpus's own files, a small number that is left is known to be no user's id."""
    everyone = Search(users)
    unmistakable = Search(user for user in users if not COUNTED.fullmatch(user))
    left = []
    for name in names:
        search = unmistakable if name in read else everyone
        if unmistakable.in_text(name) or search.may_be_in(swap.path(name)):
            left.append(swap.folder / name)
    return left


def _is_corpus(source: sources.Source, options: Options) -> bool:
    files = source.files
    if isinstance(source, sources.File):
        return not is_archive(source.path) or is_zipped_table(source.path)
    return own.recognises(files) or any(readers.is_dump(files.path(name), options.columns) for name in files.names)


def _rewrite_all(survey: Survey, swap: Swap, editor: Editor, draft: CorpusBuilder) -> dict[str, int]:
    kinds = dict.fromkeys(survey.dumps, "dump") | {name: tables[0].kind for name, tables in survey.tables.items()}
    names = sorted(kinds, key=lambda name: _ORDER.index(kinds[name]))
    knowledge: dict[str, int] = {}
    removed: dict[str, int] = {}
    teaches = {}
    while any(knowledge.get(name) != editor.knowledge for name in names):
        for name in (name for name in names if knowledge.get(name) != editor.knowledge):
            knowledge[name] = editor.knowledge
            editor.start_file()
            (swap.new / name).parent.mkdir(parents=True, exist_ok=True)
            removed.pop(name, None)
            if _rewrite(swap.folder / name, swap.new / name, name, survey.tables.get(name, []), editor, draft):
                removed[name] = editor.removed
            else:
                (swap.new / name).unlink(missing_ok=True)
            teaches[name] = editor.lessons > 0 or (kinds[name] == "dump" and bool(survey.articles))
    # What shows an article or a handle to be theirs goes last, so that a run after a kill can learn it again.
    for name in sorted(names, key=lambda name: (teaches[name], -_ORDER.index(kinds[name]))):
        if name in removed:
            swap.add(name)
    return dict(sorted(removed.items()))


def _rewrite(path: Path, new: Path, name: str, tables: list[Table], editor: Editor, draft: CorpusBuilder) -> bool:
    """Write a file's successor, and say whether it differs. A dump has no `tables`."""
    with reading(name):
        kind = kind_of(path, name)
        if kind == "workbook":
            _require_absent(name, tables, editor)
            return False
        if kind == "zip":
            member = unzip_one(path, name, draft.scratch / "unzipped")
            changed = _rewrite(draft.scratch / "unzipped", draft.scratch / "edited", member, tables, editor, draft)
            if changed:
                with zipfile.ZipFile(path) as old, zipfile.ZipFile(new, "w", zipfile.ZIP_DEFLATED) as archive:
                    for one in old.infolist():
                        is_edited = one.filename == member
                        archive.writestr(one, (draft.scratch / "edited").read_bytes() if is_edited else old.read(one))
            return changed
        try:
            return _rewrite_table(path, new, name, tables[0], editor, draft) if tables else _dump(path, new, editor)
        except (ValueError, RecursionError) as error:
            raise InputError(f"{name} cannot be rewritten safely ({error}). {_CONVERT}") from error


def _dump(path: Path, new: Path, editor: Editor) -> bool:
    with open_bytes(path) as file:
        encoding = json.detect_encoding(file.read(4))
    edit = partial(formats.edit_dump, editor=editor)
    return formats.rewrite_text(path, new, encoding, lambda lines: formats.json_pieces(lines, editor, edit))


def _rewrite_table(path: Path, new: Path, name: str, table: Table, editor: Editor, draft: CorpusBuilder) -> bool:
    staged = table.staged
    edit = partial(editor.row, columns=table.columns)
    if not staged.first("true"):
        return False
    if kind_of(path, name) == "parquet":
        return formats.rewrite_parquet(path, new, editor, edit)
    copy = draft.scratch / new_table()
    encoding = as_utf8(path, name, copy)
    if staged.dialect:
        pieces = partial(formats.csv_pieces, header=staged.header, dialect=staged.dialect, editor=editor, edit=edit)
    elif is_json(head_of(copy, name)):
        wanted = draft.columns.wanted(table.kind)
        edit_value = partial(formats.edit_json_table, wanted=wanted, edit=edit, is_a_line=has_several_lines(copy))
        pieces = partial(formats.json_pieces, editor=editor, edit=edit_value)
    else:
        pieces = partial(formats.edge_pieces, header=staged.header, editor=editor, edit=edit)
    copy.unlink()
    return formats.rewrite_text(path, new, encoding, pieces)


def _require_absent(name: str, tables: list[Table], editor: Editor) -> None:
    """A workbook's links, formulas and formats would not survive its rewriting."""
    for table in tables:
        for cells in table.staged.db.execute(f"FROM {table.staged.table}").fetchall():
            row = dict(zip(table.staged.header, cells, strict=True))
            if editor.may_concern(" ".join(map(str, cells))) and editor.row(row, table.columns) != row:
                raise InputError(
                    f"{name} holds the users, and a workbook cannot be rewritten safely. Save its tables as CSV, "
                    "delete the workbook, and erase again."
                )


class _Rewritten(Files):
    """Some files as they will be after a swap."""

    def __init__(self, files: Files, swap: Swap) -> None:
        super().__init__(files.root, files.names)
        self._swap = swap

    def path(self, name: str) -> Path:
        return self._swap.path(name)


def _check(
    source: sources.Source, swap: Swap, options: Options, names: Names, before: Survey, removed: dict[str, int]
) -> None:
    """Read the result as a corpus. Whatever the rewriting missed or harmed is refused, and not passed off as clean."""
    files = _Rewritten(source.files, swap)
    if before.dumps and not any(readers.is_dump(files.path(name), options.columns) for name in before.dumps):
        return  # they were all that the dumps held
    result = sources.Source(files, source.name)
    if isinstance(source, sources.File):
        result = sources.File(files.path(source.name), source.name)
        result.beside = source.beside and _Rewritten(source.beside, swap)
    try:
        with new_draft(options) as draft:
            after = take_survey(result, draft, names)
    except InputError as error:
        raise InputError(f"Without the users, the corpus could not be read: {error} Or else: {_CONVERT}") from error
    for name in after.holders:
        raise InputError(f"{name} holds a user in a place that we cannot rewrite. {_CONVERT}")
    for name in before.tables:
        if before.rows[name] - after.rows[name] != removed.get(name, 0):
            raise InputError(f"{name} cannot be rewritten without harm to other rows. {_CONVERT}")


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


def all_files(root: Path) -> list[str]:
    """Hidden ones too. A hidden folder that we cannot search, or ".git", stands for its files."""
    names = []

    def cannot_list(error: OSError) -> None:
        name = Path(error.filename).relative_to(root).as_posix()
        if not re.search(r"(^|/)(\.[^/]|lost\+found)", name):
            raise InputError(f"{error.filename} cannot be read, and may hold the users. Allow that, or move it away.")
        names.append(name)

    for top, folders, files in os.walk(root, onerror=cannot_list):
        whole = [name for name in folders if name == ".git"]
        folders[:] = [name for name in folders if name not in (WORK, ".git")]
        names += [(Path(top) / name).relative_to(root).as_posix() for name in (*files, *whole)]
    return sorted(names)


class Search:
    """Looks for any of some names as a whole word, in any case."""

    def __init__(self, names: Iterable[str]) -> None:
        self._names = {name.lower(): set(words(name)) for name in names}

    def in_text(self, text: str) -> bool:
        text = text.lower()
        present = set(words(text))
        likely = (re.escape(name) for name, parts in self._names.items() if parts <= present)
        return any(re.search(rf"{name}(?<![a-z0-9_]{name})(?![a-z0-9_])", text) for name in likely)

    def may_be_in(self, path: Path) -> bool:
        """True also for a file that cannot be searched."""
        if not self._names or _NO_TEXT.search(path.name):
            return False
        if _OPAQUE.search(path.name) or not path.is_file():
            return True
        try:
            return any(map(self.in_text, _texts(path)))
        except (*DAMAGED, pa.ArrowException, InputError, RuntimeError):  # the last: a zip file with a password
            return True


def _texts(path: Path) -> Iterator[str]:
    if zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as archive:
            for name in archive.namelist():
                with archive.open(name) as file:
                    yield from _pieces(file, path)
        return
    with open_bytes(path) as file:
        if file.read(4) == b"PAR1":
            for batch in pq.ParquetFile(file).iter_batches():
                columns = (column for column in batch.columns if not pa.types.is_temporal(column.type))
                yield from ("\n".join(map(str, column.drop_null().to_pylist())) for column in columns)
        else:
            file.seek(0)
            yield from _pieces(file, path)


def _pieces(file: IO[bytes], path: Path) -> Iterator[str]:
    while piece := file.read(2**22) + file.readline(2**16):
        check_unpacked(path, file.tell())
        yield piece.replace(b"\0", b"").decode(errors="replace").replace("\\n", " ")  # UTF-16 and JSON, near enough
