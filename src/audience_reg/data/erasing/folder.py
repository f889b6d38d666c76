"""Write the successors of a corpus's files, check them with the readers, and find what still names the users."""

import json
import logging
import os
import re
import zipfile
from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from functools import cache, cached_property, partial
from itertools import filterfalse
from pathlib import Path
from typing import IO, NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq

from audience_reg.data import sources
from audience_reg.data.erasing.names import COUNTED, Names, as_id, words
from audience_reg.data.erasing.records import Columns, Editor
from audience_reg.data.erasing.swap import WORK, Swap, Swaps
from audience_reg.data.ingest.columns import expression
from audience_reg.data.ingest.draft import CorpusBuilder, Options
from audience_reg.data.ingest.files import DAMAGED, check_unpacked, holds_several, reading
from audience_reg.data.ingest.layout import find_tables
from audience_reg.data.ingest.samples import was_sampled
from audience_reg.data.ingest.table_files import rewrite_table, rewrite_text
from audience_reg.data.ingest.tables import Edit, StagedTable, all_rows, arrow_batches
from audience_reg.data.loading import local_path, new_draft
from audience_reg.data.readers import dumps_in, is_dump
from audience_reg.data.readers.activity import DUMP_USERS
from audience_reg.data.schema import AUTHOR_COLUMNS, USER_COLUMNS, plain
from audience_reg.errors import InputError
from audience_reg.parallel import progress
from audience_reg.storage import open_bytes

logger = logging.getLogger(__name__)

SHARED_NAMES = "Someone else has these names too, so nothing was erased for bearing them"
_ORDER = ["users", "dump", "articles", "posts", "shares", "follows", "labels"]  # those that tell the most come first
_CONVERT = "Convert it, erase the users from the result, and delete the original."
_FREE_TEXT = ("text", "title", "description", "source", "group", *AUTHOR_COLUMNS)
_OPAQUE = re.compile(r"(?i)\.(7z|rar|lz4|br|orc|avro|feather|rds|xlsb|np[yz])$")
_NO_TEXT = re.compile(r"(?i)\.(safetensors|pt|bin|onnx|png|jpe?g|gif|webp|mp[34])$")


class Findings(NamedTuple):
    removed: dict[str, int]  # rows or records, for each file that changes
    found: set[str]  # the ids that were someone's
    left: list[Path]  # files that may still name them, or hold their articles
    shared_names: set[str]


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
    corpus is read from are written. A name that someone else has too erases nothing. Such names, ids that were not
    found, and other files that seem to name the users or to hold their articles are logged as warnings.
    If it is killed, call it again.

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
        removed, found, left, shared_names = prepare_corpus(path, swaps.open(path), wanted, columns, skip)
        swaps.commit()
    if unknown := sorted(wanted - found):
        logger.warning("%s has no user with the id %s", folder, ", ".join(map(repr, unknown)))
    if shared_names:
        logger.warning("%s: %s", SHARED_NAMES, ", ".join(sorted(shared_names)))
    for file in left:
        logger.warning("%s may still name the users or hold their articles, and was left for you to check", file)
    return removed


def prepare_corpus(
    path: Path, swap: Swap, ids: set[str], columns: Mapping[str, str] | None, skip: Iterable[str | os.PathLike[str]]
) -> Findings:
    """Fill `swap` for the corpus at `path`."""
    root = swap.folder
    skipped = [Path(one).expanduser().resolve() for one in skip]

    def is_skipped(name: str) -> bool:
        return any(map((root / name).is_relative_to, skipped))

    present = all_files(root) if path.is_dir() else [path.name]
    options = Options(columns)
    source = sources.local(path, options)
    files = source.files = source.files.without(filter(is_skipped, source.files.names))
    is_ours = (sources.homes(files) or any(dumps_in(files, options))) if path.is_dir() else not holds_several(path)
    if not is_ours:
        raise InputError(f"{path} holds neither our tables nor a platform's dump, so we cannot rewrite it. {_CONVERT}")
    swap.watch([*files.names, *source.beside.names])
    with new_draft(options) as draft, progress("Searching", unit=" values") as bar:
        before = Survey(source, draft, ids)
        editor = Editor(Names(ids, draft.joined), before.posts, cache(before.users_called), bar)
        removed = _rewrite_all(before, swap, editor)
    if removed or before.holders:
        _check(source, swap, before, removed)
    read = {*before.tables, *before.dumps}
    swap.watch_only(read)
    for name in sorted(set(sources.local(path, options).files.names) - {*present, *files.names}):
        if find_tables([name]).parts or is_dump(root / name, options):
            raise InputError(f"{root / name} arrived meanwhile. Stop what writes to the folder, and erase again.")
    others = sorted(filterfalse(is_skipped, {*present, *read}))
    return Findings(removed, editor.found, _still_naming(editor, others, read, swap), editor.names.shared)


class Survey:
    """What the corpus's own readers say: which files they read, by which columns, and whether the users are there."""

    def __init__(self, source: sources.Source, draft: CorpusBuilder, ids: set[str]) -> None:
        self.draft = draft
        self.ids = ids
        self.tables: dict[str, list[tuple[StagedTable, Columns]]] = defaultdict(list)  # a workbook has several
        self.rows: dict[str, int] = defaultdict(int)  # of each file in `tables`
        self.dumps: list[str] = []
        self.holders: list[str] = []  # where one of the users is read as a user
        self.posts: set[str] = set()  # theirs in the dumps, by every id that labels may use
        source.read(draft)
        draft.db.execute("CREATE TABLE erased AS SELECT unnest(?) AS id", [list(ids)])
        draft.db.execute("CREATE TABLE everyone AS FROM erased")
        authors = []
        files = {*source.files.names, *source.beside.names}
        for table, parts in list(draft.parts.items()):
            for raw in parts:
                if raw.file:
                    name = raw.file if raw.file in files else source.name  # else it is the table in a zip file
                    columns = _columns(raw, table, draft)
                    self.tables[name].append((raw, columns))
                    self.rows[name] += draft.count(raw.table)
                    for title in columns.users:
                        self._note_users(name, _values(raw, title, "user_id"))
                    authors += [_values(raw, columns.titles[c], c) for c in AUTHOR_COLUMNS if c in columns.titles]
        if "shares" in draft.queries:
            self.dumps = list(dumps_in(source.files.without(self.tables), draft.options))
            self._note_users("A dump", DUMP_USERS)
            query = "SELECT id FROM dump_posts WHERE user_id IN (FROM erased)"
            self.posts = {id_ for (id_,) in all_rows(draft.db, query)}
            self.posts |= {alias for alias, id_ in draft.aliases.items() if id_ in self.posts}
        for query in authors:  # a column of authors holds ids, and no handles, if one of them is a user's id
            draft.db.execute(f"INSERT INTO everyone FROM ({query}) WHERE EXISTS ({query} INTERSECT FROM everyone)")

    def _note_users(self, place: str, query: str) -> None:
        self.draft.db.execute(f"INSERT INTO everyone SELECT DISTINCT * FROM ({query})")
        if self.draft.count(f"({query}) WHERE id IN (FROM erased)"):
            self.holders.append(place)

    @cached_property
    def _by_name(self) -> tuple[pa.Array, pa.Array]:
        query = "SELECT DISTINCT lower(id) AS name, id FROM everyone WHERE id NOTNULL ORDER BY ALL"
        return tuple(arrow_batches(self.draft.db, query).read_all().columns)

    def users_called(self, name: str) -> list[str]:
        """The user ids that spell this name, in any case."""
        names, ids = self._by_name
        start, end = (find(names, name.lower(), key=str) for find in (bisect_left, bisect_right))
        return ids[start:end].to_pylist()


def _values(raw: StagedTable, title: str, column: str) -> str:
    return f"SELECT {expression(raw, raw.header.index(title), column, is_user=True)} AS id FROM {raw.table}"


def _columns(raw: StagedTable, table: str, draft: CorpusBuilder) -> Columns:
    titles = {column: raw.header[position] for column, position in draft.locate(raw, table).items()}
    users = [titles[column] for column in USER_COLUMNS.get(table, ())]
    shared = [titles["id"]] if table == "labels" else [titles["article_id"]] if table == "shares" else []
    if table == "articles" and (reposts := draft.columns.locate_reposts(raw)):
        users = [raw.header[reposts.user_id]]
        shared = [raw.header[position] for position in reposts.shared]
    fixed = [part for column, title in titles.items() if column not in _FREE_TEXT for part in title.split(",")]
    return Columns(table, titles, users, shared, list(map(plain, fixed + users + shared)), "id:" * was_sampled(raw))


def _rewrite_all(survey: Survey, swap: Swap, editor: Editor) -> dict[str, int]:
    kinds = dict.fromkeys(survey.dumps, "dump") | {name: tables[0][1].table for name, tables in survey.tables.items()}
    names = sorted(kinds, key=lambda name: _ORDER.index(kinds[name]))
    knowledge: dict[str, list[int]] = {}
    removed: dict[str, int] = {}
    teaches = {}
    while name := next((name for name in names if knowledge.get(name) != editor.knowledge), None):
        knowledge[name] = editor.knowledge
        editor.start_file()
        new = swap.new / name
        new.parent.mkdir(parents=True, exist_ok=True)
        if _rewrite(swap.folder / name, new, name, survey, editor):
            removed[name] = editor.removed
        else:
            removed.pop(name, None)
            new.unlink(missing_ok=True)
        teaches[name] = editor.has_learned or (name in survey.dumps and bool(survey.posts))
    # What shows an article or a handle to be theirs goes last, so that a run after a kill can learn it again.
    for name in sorted(removed, key=lambda name: (teaches[name], -names.index(name))):
        swap.add(name)
    return dict(sorted(removed.items()))


def _rewrite(path: Path, new: Path, name: str, survey: Survey, editor: Editor) -> bool:
    """Write a file's successor, and say whether it differs."""
    try:
        with reading(name):
            if name in survey.dumps:
                with open_bytes(path) as file:
                    return rewrite_text(path, new, json.detect_encoding(file.read(4)), editor.dump_pieces)
            for raw, columns in survey.tables[name]:
                edit = Edit(editor.may_concern, partial(editor.row, columns))
                if raw.is_workbook:
                    _require_absent(name, raw, edit)
                elif raw.first("true"):
                    return rewrite_table(path, new, name, raw, edit, survey.draft.scratch)
    except InputError:
        raise
    except ValueError as error:
        raise InputError(f"{name} cannot be rewritten safely ({error}). {_CONVERT}") from error
    return False


def _require_absent(name: str, raw: StagedTable, edit: Edit) -> None:
    """A workbook's links, formulas and formats would not survive its rewriting."""
    for cells in raw.select("*"):
        row = dict(zip(raw.header, cells, strict=True))
        if edit.may_concern(" ".join(map(str, cells))) and edit.row(row) != row:
            raise InputError(
                f"{name} holds the users, and a workbook cannot be rewritten safely. Save its tables as CSV, "
                "delete the workbook, and erase again."
            )


def _check(source: sources.Source, swap: Swap, before: Survey, removed: dict[str, int]) -> None:
    """Read the result as a corpus. Whatever the rewriting missed or harmed is refused, and not passed off as clean."""
    options = before.draft.options
    for files in (source.files, source.beside):
        files.elsewhere = {name: swap.path(name) for name in files.names}
    if before.dumps and not any(dumps_in(source.files, options)):
        return  # they were all that the dumps held
    try:
        with new_draft(options) as draft:
            after = Survey(source, draft, before.ids)
    except InputError as error:
        raise InputError(f"Without the users, the corpus could not be read: {error} Or else: {_CONVERT}") from error
    for name in after.holders:
        raise InputError(f"{name} holds a user in a place that we cannot rewrite. {_CONVERT}")
    for name in before.tables:
        if before.rows[name] - after.rows[name] != removed.get(name, 0):
            raise InputError(f"{name} cannot be rewritten without harm to other rows. {_CONVERT}")


def _still_naming(editor: Editor, names: list[str], read: set[str], swap: Swap) -> list[Path]:
    """The files that seem to name the users, or to hold their articles. They are only read, so a guess does no harm.

    In the corpus's own files, a small number that is left is known to be no user's id.
    """
    users = editor.names.ids | editor.names.handles | editor.names.shared
    unmistakable = Search(filterfalse(COUNTED.fullmatch, users))
    articles = (f"id:{id_}" if COUNTED.fullmatch(id_) else id_ for id_ in editor.articles)  # as `sample` writes it
    anything = Search([*users, *articles, *filter(None, editor.phrases)])
    return [
        swap.folder / name
        for name in progress("Searching the other files", names)
        if unmistakable.in_text(name) or (unmistakable if name in read else anything).may_be_in(swap.path(name))
    ]


def all_files(root: Path) -> list[str]:
    """Hidden ones too. A hidden folder that we cannot search, or ".git", stands for its files."""
    names = []

    def cannot_list(error: OSError) -> None:
        name = Path(error.filename).relative_to(root).as_posix()
        if not re.search(r"(^|/)(\.[^/]|lost\+found)", name):
            raise InputError(f"{error.filename} cannot be read, and may hold the users. Allow that, or move it away.")
        names.append(name)

    for top, folders, files in os.walk(root, onerror=cannot_list):
        names += [Path(top, name).relative_to(root).as_posix() for name in (*files, *{".git"}.intersection(folders))]
        folders[:] = set(folders) - {WORK, ".git"}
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
