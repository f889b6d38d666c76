"""What lies at a path: which files count, and which reader takes them. Our own format is a folder of tables."""

import posixpath
import re
from collections import Counter
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from audience_reg.data.ingest import remote, samples
from audience_reg.data.ingest.draft import CorpusBuilder, Options
from audience_reg.data.ingest.files import Archive, Files, is_workbook, kind_of, one_file
from audience_reg.data.ingest.layout import (
    Layout,
    find_tables,
    is_spare,
    is_table_file,
    is_table_folder,
    natural_order,
    stem,
    table_by_header,
    unread,
)
from audience_reg.data.ingest.table_files import ENDING, sheet_names
from audience_reg.data.ingest.tables import StagedTable
from audience_reg.data.readers import dumps_in, is_dump, read_dumps, read_public_set
from audience_reg.data.schema import COLUMNS, FORMAT_VERSION, MANIFEST, READ
from audience_reg.errors import InputError
from audience_reg.storage import check_version

_MOST_SNIFFED = 200
_PARTITION = re.compile(r"/([^/=]+)=([^/]*)(?=/)")  # Spark and pandas keep columns in paths


@dataclass
class Source:
    """A folder. `files` and `beside` are all that is read of it, so the cache goes by them."""

    files: Files
    name: str
    notes: list[str] = field(default_factory=list)
    beside: Files = field(default_factory=lambda: Files(Path(), []))  # labels tables next to a single file
    url: str = ""  # where a file came from

    def read(self, draft: CorpusBuilder) -> None:
        draft.notes += self.notes
        _read_folder(self.files, draft)


class File(Source):
    """An archive, a dump or a table."""

    def read(self, draft: CorpusBuilder) -> None:
        try:
            self._read(self.files.path(self.name), draft)
        except InputError as error:
            if not self.url:
                raise
            raise InputError(str(error).replace(str(self.files.root), self.url)) from error
        for name in self.beside.names:
            try:
                raw = draft.open("labels", self.beside, name)
                draft.locate(raw, "labels")
            except InputError as error:  # it may well belong to something else in that folder
                draft.notes.append(f"{name}, which lies beside it, is not read: {error}")
            else:
                raw.optional = True
                draft.put("labels", raw)

    def _read(self, path: Path, draft: CorpusBuilder) -> None:
        if kind_of(path, self.url or self.name) in ("zip", "tar"):
            archive = Archive(path, draft.scratch)
            if self.url:  # which may end in a bare number
                draft.name = _home(archive).partition("/")[0]
            _read_folder(archive, draft)
        elif self.url and not (is_table_file(self.name) or is_dump(path, draft.options)):
            raise InputError(
                f"{self.url} did not give a tar or zip archive, a table or a dump. "
                "Use the link to the file, not to a web page about it."
            )
        else:
            _read_one_file(self.files, draft)


@dataclass
class HubSplits(Source):
    """A data set on the Hub that is one table of articles, in splits."""

    splits: list[str] = field(default_factory=list)  # that of each file

    def read(self, draft: CorpusBuilder) -> None:
        for name in self.files.names:
            raw = draft.open("articles", self.files, name)
            raw.optional = True
            draft.put("articles", raw)
        draft.name_splits(self.splits)


@contextmanager
def on_hub(hub_id: str) -> Iterator[Source]:
    name = hub_id.split("/")[1]
    with remote.hub_files(hub_id) as (files, tables, splits):
        if homes(files):
            yield Source(files, name)
        elif splits:
            yield HubSplits(tables, name, splits=splits)
        else:
            raise InputError(f"{hub_id} has no table in Parquet, CSV or JSON. Load it yourself, and pass the result.")


def _inside(folder: Path) -> list[str]:
    """The names of a folder's files, with its own in front."""
    return [f"{folder.name}/{name}" for name in Files(folder).names]


def near_top(folder: Path) -> Files:
    """A folder's own files, and those in folders that are named after a table."""
    names = []
    for entry in folder.glob("[!.]*"):
        if not entry.is_dir():
            names.append(entry.name)
        elif is_table_folder(entry.name):
            names += _inside(entry)
    return Files(folder, sorted(names))


def shares_in(folder: Path) -> Files:
    """The parts in a folder of shares, or in a corpus's."""
    is_of_shares = find_tables([f"{folder.name}/part.csv"]).of("shares")
    files = Files(folder.parent, _inside(folder)) if is_of_shares else near_top(folder)
    return files.only(find_tables(files.names).of("shares"))


def local(path: Path, options: Options) -> Source:
    if path.is_dir():
        return _in_folder(path, options)
    source = File(one_file(path), path.name)
    if options.reads_labels and not options.labels and not find_tables([path.name]).of("labels"):
        names = [entry.name for entry in path.parent.glob("[!.]*") if entry != path and entry.is_file()]
        others = Files(path.parent, names + _inside(path.parent / "labels"))
        source.beside = others.only(sample_sheets(others) + find_tables(others.names).of("labels"))
    return source


def _in_folder(path: Path, options: Options) -> Source:
    top = near_top(path)
    sheets = sample_sheets(top)
    layout = find_tables(top.without(sheets).names)
    used = {*layout.parts, *layout.unreadable, *sheets, MANIFEST}
    notes = samples.unread_sheets(top, used)
    if not _has_articles(top, layout, options):
        everything = Files(path)
        if not layout.of("follows") or _has_dump(everything, options):
            return Source(everything, path.name, list(notes.values()))
    # A corpus folder may hold anything else too, such as training runs; none of that is looked at.
    notes = layout.notes | notes
    unused = top.without(used).names
    for name in unused[:_MOST_SNIFFED]:
        if "/" in name or name in notes:
            continue
        if is_dump(path / name, options):
            notes[name] = f"{name} is a platform's dump, and is not read beside tables. Keep dumps in their own folder"
        elif is_table_file(name) and (table := table_by_header(path / name)):
            notes[name] = unread(name, table)
    return Source(top.without(unused), path.name, list(notes.values()))


def _home(files: Files) -> str:
    """The folder that wraps all of an archive's files, with a slash at its end, or else ""."""
    home = ""
    for folder in posixpath.commonprefix(files.names).split("/")[:-1]:
        if stem(folder).lower() in ("articles", "follows") and not find_tables(files.names, f"{home}{folder}/").parts:
            break  # it holds the parts of a table
        home += f"{folder}/"
    return home


def sample_sheets(files: Files, home: str = "") -> list[str]:
    """The sheets from `sample` in the folder `home`, which are labels tables whatever they are called.

    Left out are spare copies, and those that are read by their name in any case.
    """
    sheets = []
    for name in files.without(find_tables(files.names, home).of("labels")).names:
        here = name.removeprefix(home)
        if not ("/" in here or stem(here).lower() in READ or is_spare(here)) and samples.is_sample_sheet(files, name):
            sheets.append(name)
    return sorted(sheets, key=natural_order)


def labels_at(path: Path) -> Files:
    """A labels table that the caller names: one file, or a folder of parts."""
    if not path.is_dir():
        return one_file(path)
    names = find_tables(f"labels/{name}" for name in Files(path).names).parts
    if not names:
        raise InputError(f"{path} holds no table. Pass a file with the columns id and label.")
    return Files(path, [name.removeprefix("labels/") for name in names])


def _has_articles(files: Files, layout: Layout, options: Options) -> bool:
    return any(not is_dump(files.path(name), options) for name in layout.of("articles")[:1])


def _has_dump(files: Files, options: Options) -> bool:
    names = sorted(files.names, key=lambda name: name.count("/"))
    return any(dumps_in(files.only(names[:_MOST_SNIFFED]), options))


def homes(files: Files) -> list[str]:
    """The folders that hold articles or follows, each as "" or with a slash at its end."""
    found = files.find(rf"(?:articles|follows)(?:[\W_\d][^/]*?)??(?:/.*)?{ENDING}")
    folders = sorted({match.string[: match.start() + bool(match.start())] for match in found})
    return [home for home in folders if find_tables(files.names, home).of("articles", "follows")]


def _read_folder(files: Files, draft: CorpusBuilder) -> None:
    options = draft.options
    home = _home(files)
    sheets = sample_sheets(files, home) if len(files.names) > 1 else []
    put_parts("labels", files.only(sheets), draft)  # first, so that a plain labels table corrects them
    files = files.without(sheets)
    layout = find_tables(files.names, home)
    if _has_articles(files, layout, options):
        _read_corpus(files, home, draft)
        return
    # Labels may lie beside anything. Other tables of ours may lie beside a dump, and add to what it has.
    tables = READ.keys() - {"articles"} if layout.of(*COLUMNS) and _has_dump(files, options) else ["labels"]
    extra = [name for name in layout.of(*tables) if not is_dump(files.path(name), options)]
    extra += [name for name, table in layout.unreadable.items() if table == "labels"]
    rest = files.without(extra)
    match rest:
        case Archive(names=[name]):
            _read_one_file(one_file(rest.path(name), posixpath.basename(name)), draft)
        case _:
            _read_any_layout(rest, draft)
    _read_tables(files.only(extra), home, draft)


def _read_any_layout(files: Files, draft: CorpusBuilder) -> None:
    """A public set is known by its files' names, and a platform's dump by their content."""
    tables = map(files.path, files.named(f"articles{ENDING}"))
    if read_public_set(files, draft) or (
        all(is_dump(path, draft.options) for path in tables) and read_dumps(files, draft)
    ):
        return
    match homes(files):
        case [home]:
            _read_corpus(files, home, draft)
        case []:
            seen = ", ".join(files.names[:5]) + (", ..." if len(files.names) > 5 else "") or "nothing"
            raise InputError(
                f"{files.root} is neither a corpus nor a data set that we know, nor a dump from Bluesky, Mastodon, "
                f"Reddit or X; it holds {seen}. "
                "A corpus needs articles.csv, articles.tsv, articles.jsonl or articles.parquet."
            )
        case several:
            listed = ", ".join(home.rstrip("/") or "." for home in several[:5])
            raise InputError(f"{files.root} holds several corpora ({listed}). Pass one of them.")


def _read_one_file(file: Files, draft: CorpusBuilder) -> None:
    """A file of a public set, a dump, or else a table under any name: of articles, or of follows."""
    if read_public_set(file, draft) or (is_dump(file.root, draft.options) and read_dumps(file, draft)):
        return
    draft.refuse_links(file.root)
    is_follows = draft.options.edges or find_tables(file.names).of("follows")
    put_parts("follows" if is_follows else "articles", file, draft)


def _read_corpus(files: Files, home: str, draft: CorpusBuilder) -> None:
    """Our own tables. If `Corpus.save` wrote some of them, it wrote a manifest too."""
    name = home + MANIFEST
    manifest: Any = name in files.names and files.json(name)
    match manifest:
        case {"format_version": version}:
            check_version(files.root, version, FORMAT_VERSION)
            skipped = manifest.get("skipped", {})
            if not isinstance(skipped, dict) or not all(isinstance(count, int) for count in skipped.values()):
                raise InputError(f'{name}: "skipped" must map reasons to counts. Correct it, or remove the file.')
            draft.skipped.update(skipped)
            draft.twitter_ids = manifest.get("twitter_ids") is True
            draft.joined = list(map(str, joined)) if isinstance(joined := manifest.get("joined"), list) else []
            _read_tables(files, home, draft, [f"{home}{table}.parquet" for table in COLUMNS])
        case _:  # also if that is someone else's file
            draft.refuse_links(files.root)
            _read_tables(files, home, draft)


def _read_tables(files: Files, home: str, draft: CorpusBuilder, stored: Collection[str] = ()) -> None:
    """Add every part in the folder `home`. Those that are `stored` come first, and their values are settled."""
    parts, unreadable, notes = find_tables(files.names, home)
    draft.notes += notes.values()
    counts = Counter(parts.values())
    for name, table in unreadable.items():
        problem = f"{name} is not in a format that we read. Save it as {table}.csv"
        is_the_table = re.fullmatch(rf"(?i){table}(\.\w+)+", posixpath.basename(name)) and not counts[table]
        if is_the_table and table != "labels":  # labels.txt is often a list of the classes
            raise InputError(f"{problem}.")
        if len(draft.notes) < 20:
            draft.notes.append(f"{problem}, if it is a part of that table")
    stems: dict[str, str] = {}
    for name in sorted(parts, key=lambda name: name not in stored):
        table = parts[name]
        if table == "labels" and not draft.options.reads_labels:
            continue
        if name not in stored and (twin := stems.setdefault(stem(name).casefold(), name)) != name:
            raise InputError(f"{files.root} has two files for one table, {twin} and {name}. Keep one, or number them.")
        if counts[table] > 1 and not files.path(name).stat().st_size:
            continue  # a worker that had no rows to write
        for raw in _put_part(table, files, name, draft):
            raw.stored = name in stored
            if not raw.stored and counts[table] == 1 and not raw.first("true"):
                draft.notes.append(f"{raw.name} has no rows")
            _drop_if_foreign(raw, name, table, draft)


def _drop_if_foreign(raw: StagedTable, name: str, table: str, draft: CorpusBuilder) -> None:
    """Take back a file such as "articles_notes.csv": no numbered part, and without the table's columns."""
    if re.fullmatch(rf"(?i){table}[\W_]+[^\d]+", stem(posixpath.basename(name))) and raw in draft.parts[table]:
        try:
            draft.columns.locate(raw, table)
        except InputError as error:
            draft.notes.append(f"{name} is not read: {error}")
            draft.parts[table].remove(raw)


def put_parts(table: str, files: Files, draft: CorpusBuilder) -> None:
    for name in files.names:
        _put_part(table, files, name, draft)


def _put_part(table: str, files: Files, name: str, draft: CorpusBuilder) -> list[StagedTable]:
    """Add the table in a file. A workbook of articles may have more, on sheets that are named after them."""
    path = files.path(name)
    titles = sheet_names(path, name) if table == "articles" and is_workbook(path) else []
    sheets = find_tables(f"{title}.csv" for title in titles if len(titles) > 1).parts
    if table not in sheets.values():
        sheets[""] = table  # no sheet in particular
    added = []
    for title, other in sheets.items():
        if other != "labels" or draft.options.reads_labels:
            raw = draft.open(other, files, name, title.removesuffix(".csv") or None)
            for key, value in _PARTITION.findall(name):
                raw.fill_in(key, None if value == "__HIVE_DEFAULT_PARTITION__" else unquote(value))
            draft.put(other, raw)
            added.append(raw)
    return added
