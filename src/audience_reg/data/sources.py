"""What lies at a path: which files count, and which reader takes them. Our own format is a folder of tables."""

import posixpath
import re
from dataclasses import dataclass, field
from pathlib import Path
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
from audience_reg.data.ingest.table_files import ENDING
from audience_reg.data.ingest.tables import StagedTable
from audience_reg.data.ingest.workbooks import sheet_names
from audience_reg.data.readers import is_dump, read_dumps, read_public_set
from audience_reg.data.schema import FORMAT_VERSION, MANIFEST, READ, REQUIRED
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
            problem = f"{self.url} did not give a tar or zip archive, a table or a dump."
            raise InputError(f"{problem} Use the link to the file, not to a web page about it.")
        else:
            _read_one_file(path, self.name, draft)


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


def on_hub(folder: Path, hub_id: str) -> Source:
    files, splits = remote.hub_files(folder, hub_id)
    name = hub_id.split("/")[1]
    if homes(files):
        return Source(files, name)
    if not splits:
        raise InputError(f"{hub_id} has no table in Parquet, CSV or JSON. Load it yourself, and pass the result.")
    return HubSplits(Files(folder, splits), name, splits=list(splits.values()))


def near_top(folder: Path) -> Files:
    """A folder's own files, and those in folders that are named after a table."""
    names = []
    for entry in folder.glob("[!.]*"):
        if not entry.is_dir():
            names.append(entry.name)
        elif is_table_folder(entry.name):
            names += [f"{entry.name}/{name}" for name in Files(entry).names]
    return Files(folder, sorted(names))


def local(path: Path, options: Options) -> Source:
    if not path.is_dir():
        source = File(one_file(path, path.name), path.name)
        if options.reads_labels and not options.labels and not find_tables([path.name]).parts.get("labels"):
            others = [entry.name for entry in path.parent.glob("[!.]*") if entry != path and entry.is_file()]
            others += [f"labels/{name}" for name in Files(path.parent / "labels").names]
            sheets = sample_sheets(Files(path.parent, others))
            source.beside = Files(path.parent, sheets + find_tables(others).parts.get("labels", []))
        return source
    top = near_top(path)
    layout = find_tables(top.names)
    sheets = sample_sheets(top)
    used = {*layout.names(), *sheets, MANIFEST}
    notes = samples.unread_sheets(path, used)
    if not _has_articles(top, layout, options):
        everything = Files(path)
        if not layout.parts.get("follows") or _has_dump(everything, options):
            return Source(everything, path.name, notes)
    # A corpus folder may hold anything else too, such as training runs; none of that is looked at.
    unused = [name for name in top.names if name not in used]
    noted = [name for name in unused if any(note.startswith(f"{name} ") for note in notes)]
    notes += find_tables(top.without([*sheets, *noted]).names).notes
    for name in unused[:_MOST_SNIFFED]:
        if "/" in name or any(note.startswith(f"{name} ") for note in notes):
            continue
        if is_dump(path / name, options):
            notes.append(f"{name} is a platform's dump, and is not read beside tables. Keep dumps in their own folder")
        elif is_table_file(name) and (table := table_by_header(path / name)):
            notes.append(unread(name, table))
    return Source(top.without(unused), path.name, notes)


def _home(files: Files) -> str:
    """The folder that wraps all of an archive's files, with a slash at its end, or else ""."""
    home = ""
    while files.names and len(tops := {name[len(home) :].partition("/")[:2] for name in files.names}) == 1:
        top, slash = tops.pop()
        holds_parts = (
            stem(top).lower() in ("articles", "follows") and not find_tables(files.names, f"{home}{top}/").parts
        )
        if not slash or holds_parts:
            break
        home += top + slash
    return home


def sample_sheets(files: Files, home: str = "") -> list[str]:
    """The sheets from `sample` in the folder `home`, which are labels tables whatever they are called.

    Left out are spare copies, and those that are read by their name in any case.
    """
    by_name = find_tables(files.names, home).parts.get("labels", [])
    candidates = []
    for name in files.names:
        here = name.removeprefix(home)
        is_candidate = "/" not in here and samples.has_sheet_name(here) and stem(here).lower() not in READ
        if is_candidate and name not in by_name and not is_spare(here):
            candidates.append(name)
    return [name for name in sorted(candidates, key=natural_order) if samples.is_sample_sheet(files.path(name))]


def labels_at(path: Path) -> Files:
    """A labels table that the caller names: one file, or a folder of parts."""
    if not path.is_dir():
        return one_file(path, path.name)
    names = find_tables(f"labels/{name}" for name in Files(path).names).parts.get("labels")
    if not names:
        raise InputError(f"{path} holds no table. Pass a file with the columns id and label.")
    return Files(path, [name.removeprefix("labels/") for name in names])


def read_labels(files: Files, draft: CorpusBuilder) -> None:
    for name in files.names:
        put_part("labels", files, name, draft)


def _has_articles(files: Files, layout: Layout, options: Options) -> bool:
    return any(not is_dump(files.path(name), options) for name in layout.parts.get("articles", ())[:1])


def _has_dump(files: Files, options: Options) -> bool:
    names = sorted(files.names, key=lambda name: name.count("/"))
    return any(is_dump(files.path(name), options) for name in names[:_MOST_SNIFFED])


def homes(files: Files) -> list[str]:
    """The folders that hold articles or follows, each as "" or with a slash at its end."""
    found = files.find(rf"(?:articles|follows)(?:[\W_\d][^/]*?)??(?:/.*)?{ENDING}")
    folders = sorted({match.string[: match.start() + bool(match.start())] for match in found})
    return [home for home in folders if {"articles", "follows"} & set(find_tables(files.names, home).parts)]


def _read_folder(files: Files, draft: CorpusBuilder) -> None:
    options = draft.options
    home = _home(files)
    sheets = sample_sheets(files, home) if len(files.names) > 1 else []
    for name in sheets:  # first, so that a plain labels table corrects them
        put_part("labels", files, name, draft)
    files = files.without(sheets)
    layout = find_tables(files.names, home)
    if _has_articles(files, layout, options):
        _read_corpus(files, home, draft)
        return
    # Labels may lie beside anything. Other tables of ours may lie beside a dump, and add to what it has.
    is_dump_with_tables = layout.parts.keys() - {"labels"} and _has_dump(files, options)
    extra = Layout(unreadable=[(table, name) for table, name in layout.unreadable if table == "labels"])
    for table, names in layout.parts.items():
        if table == "labels" or (is_dump_with_tables and table != "articles"):
            extra.parts[table] = [name for name in names if not is_dump(files.path(name), options)]
    rest = files.without(extra.names())
    if isinstance(files, Archive) and len(rest.names) == 1:
        _read_one_file(files.path(rest.names[0]), posixpath.basename(rest.names[0]), draft)
    else:
        _read_any_layout(rest, draft)
    _read_tables(files, extra, draft)


def _read_any_layout(files: Files, draft: CorpusBuilder) -> None:
    """A public set is known by its files' names, and a platform's dump by their content."""
    tables = map(files.path, files.named(f"articles{ENDING}"))
    if read_public_set(files, draft) or (
        all(is_dump(path, draft.options) for path in tables) and read_dumps(files, draft)
    ):
        return
    found = homes(files)
    if not found:
        seen = ", ".join(files.names[:5]) + (", ..." if len(files.names) > 5 else "") or "nothing"
        raise InputError(
            f"{files.root} is neither a corpus nor a data set that we know, nor a dump from Bluesky, Mastodon, Reddit "
            f"or X; it holds {seen}. A corpus needs articles.csv, articles.tsv, articles.jsonl or articles.parquet."
        )
    if len(found) > 1:
        listed = ", ".join(home.rstrip("/") or "." for home in found[:5])
        raise InputError(f"{files.root} holds several corpora ({listed}). Pass one of them.")
    _read_corpus(files, found[0], draft)


def _read_one_file(path: Path, name: str, draft: CorpusBuilder) -> None:
    """A file of a public set, a dump, or else a table under any name: of articles, or of follows."""
    files = one_file(path, name)
    if read_public_set(files, draft) or (is_dump(path, draft.options) and read_dumps(files, draft)):
        return
    draft.refuse_links(path)
    is_follows = draft.options.edges or "follows" in find_tables([name]).parts
    put_part("follows" if is_follows else "articles", files, name, draft)


def _read_corpus(files: Files, home: str, draft: CorpusBuilder) -> None:
    is_stored = home + MANIFEST in files.names and _read_manifest(files, home + MANIFEST, draft)
    if not is_stored:
        draft.refuse_links(files.root)
    _read_tables(files, find_tables(files.names, home), draft, home if is_stored else None)


def _read_tables(files: Files, layout: Layout, draft: CorpusBuilder, stored_in: str | None = None) -> None:
    """Add every part. In the folder `stored_in`, "articles.parquet" and its like are what `Corpus.save` wrote."""
    draft.notes += layout.notes
    for table, name in layout.unreadable:
        problem = f"{name} is not in a format that we read. Save it as {table}.csv"
        is_the_table = re.fullmatch(rf"(?i){table}(\.\w+)+", posixpath.basename(name)) and not layout.parts.get(table)
        if is_the_table and table != "labels":  # labels.txt is often a list of the classes
            raise InputError(f"{problem}.")
        if len(draft.notes) < 20:
            draft.notes.append(f"{problem}, if it is a part of that table")
    for table, names in layout.parts.items():
        if table == "labels" and not draft.options.reads_labels:
            continue
        stems: dict[str, str] = {}
        stored = f"{stored_in}{table}.parquet" if stored_in is not None and table != "labels" else None
        for name in sorted(names, key=lambda name: name != stored):
            if name != stored and (twin := stems.setdefault(stem(name).casefold(), name)) != name:
                both = f"{twin} and {name}"
                raise InputError(f"{files.root} has two files for one table, {both}. Keep one, or number them.")
            if len(names) > 1 and not files.path(name).stat().st_size:
                continue  # a worker that had no rows to write
            for raw in put_part(table, files, name, draft):
                raw.stored = name == stored
                if not raw.stored and len(names) == 1 and not raw.first("true"):
                    draft.notes.append(f"{raw.name} has no rows")
                _drop_if_foreign(raw, name, table, draft)


def _drop_if_foreign(raw: StagedTable, name: str, table: str, draft: CorpusBuilder) -> None:
    """Take back a file such as "articles_notes.csv": no numbered part, and without the table's columns."""
    if re.fullmatch(rf"(?i){table}[\W_]+[^\d]+", stem(posixpath.basename(name))) and raw in draft.parts[table]:
        try:
            draft.columns.locate(raw, table, ["text"] if table == "articles" else REQUIRED[table])
        except InputError as error:
            draft.notes.append(f"{name} is not read: {error}")
            draft.parts[table].remove(raw)


def put_part(table: str, files: Files, name: str, draft: CorpusBuilder) -> list[StagedTable]:
    """Add the table in a file. A workbook of articles may have more, on sheets that are named after them."""
    path = files.path(name)
    titles = sheet_names(path, name) if table == "articles" and is_workbook(path) else []
    sheets = find_tables(f"{title}.csv" for title in titles if len(titles) > 1).parts
    sheets.setdefault(table, [""])  # no sheet in particular
    if not draft.options.reads_labels:
        sheets.pop("labels", None)
    added = []
    for other, names in sheets.items():
        for title in names:
            raw = draft.open(other, files, name, title.removesuffix(".csv") or None)
            for key, value in _PARTITION.findall(name):
                if raw.position(key) is None:
                    raw.add_column(key, None if value == "__HIVE_DEFAULT_PARTITION__" else unquote(value))
            draft.put(other, raw)
            added.append(raw)
    return added


def _read_manifest(files: Files, name: str, draft: CorpusBuilder) -> bool:
    manifest = files.json(name)
    if not isinstance(manifest, dict) or "format_version" not in manifest:
        return False  # someone else's file of that name
    check_version(files.root, manifest["format_version"], FORMAT_VERSION)
    draft.twitter_ids = manifest.get("twitter_ids") is True
    skipped = manifest.get("skipped", {})
    joined = manifest.get("joined", [])
    if not isinstance(skipped, dict) or not all(isinstance(count, int) for count in skipped.values()):
        raise InputError(f'{name}: "skipped" must map reasons to counts. Correct it, or remove the file.')
    draft.skipped.update(skipped)
    draft.joined = [str(one) for one in joined] if isinstance(joined, list) else []
    return True
