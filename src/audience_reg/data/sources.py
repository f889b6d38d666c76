"""What lies at a path: which files count, and which reader takes them."""

from collections.abc import Mapping
from pathlib import Path

from audience_reg.data import readers
from audience_reg.data.ingest import remote, samples
from audience_reg.data.ingest.draft import CorpusBuilder
from audience_reg.data.ingest.files import Archive, Files, OneFile, is_archive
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
from audience_reg.data.ingest.memory import name_splits
from audience_reg.data.ingest.table_files import kind_of
from audience_reg.data.readers import own
from audience_reg.data.schema import MANIFEST, READ
from audience_reg.errors import InputError

_MOST_SNIFFED = 200


class Source:
    """A folder. `files` are all that is read of it, so the cache goes by them."""

    def __init__(self, files: Files, name: str, notes: list[str] | None = None) -> None:
        self.files = files
        self.name = name
        self.notes = notes or []
        self.beside: Files | None = None  # labels tables next to a single file

    def read(self, draft: CorpusBuilder) -> None:
        draft.notes += self.notes
        _read_folder(self.files, draft)


class File(Source):
    """An archive, a dump or a table."""

    def __init__(self, path: Path, name: str) -> None:
        super().__init__(OneFile(path, name), name)
        self.path = path

    def read(self, draft: CorpusBuilder) -> None:
        if is_archive(self.path):
            with (draft.scratch / "members").open("w+b") as spool:
                self._read_archive(Archive(self.path, spool, draft.scratch), draft)
        else:
            self._read_file(draft)
        for name in self.beside.names if self.beside else ():
            assert self.beside
            try:
                raw = draft.open(self.beside, name, draft.columns.wanted("labels"))
                draft.columns.locate(raw, "labels", ["id"])
            except InputError as error:  # it may well belong to something else in that folder
                draft.notes.append(f"{name}, which lies beside it, is not read: {error}")
            else:
                raw.optional = True
                draft.put("labels", raw)

    def _read_archive(self, archive: Archive, draft: CorpusBuilder) -> None:
        _read_folder(archive, draft, one_will_do=True)

    def _read_file(self, draft: CorpusBuilder) -> None:
        kind_of(self.path, self.name)  # refuses a web page
        readers.read_one_file(self.path, self.name, draft)


class Download(File):
    def __init__(self, path: Path, name: str, url: str) -> None:
        super().__init__(path, name)
        self.url = url

    def read(self, draft: CorpusBuilder) -> None:
        try:
            super().read(draft)
        except InputError as error:
            raise InputError(str(error).replace(str(self.path), self.url)) from error

    def _read_archive(self, archive: Archive, draft: CorpusBuilder) -> None:
        draft.name = _home(archive).partition("/")[0] or None  # a URL may end in a bare number
        super()._read_archive(archive, draft)

    def _read_file(self, draft: CorpusBuilder) -> None:
        if not (is_table_file(self.name) or readers.is_dump(self.path, draft.columns.given)):
            problem = f"{self.url} did not give a tar or zip archive, a table or a dump."
            raise InputError(f"{problem} Use the link to the file, not to a web page about it.")
        super()._read_file(draft)


class HubSplits(Source):
    """A data set on the Hub that is one table of articles, in splits."""

    def __init__(self, folder: Path, name: str) -> None:
        self.splits = remote.split_files(folder, name)
        super().__init__(Files(folder, [file for files in self.splits.values() for file in files]), name.split("/")[1])

    def read(self, draft: CorpusBuilder) -> None:
        wanted = draft.columns.wanted("articles")
        parts = [
            (split, draft.open(self.files, name, wanted)) for split, names in self.splits.items() for name in names
        ]
        name_splits(parts)
        for _, raw in parts:
            raw.optional = True
            draft.put("articles", raw)


def on_hub(folder: Path, name: str) -> Source:
    files = remote.corpus_files(folder, name)
    return Source(files, name.split("/")[1]) if own.recognises(files) else HubSplits(folder, name)


def near_top(folder: Path) -> Files:
    """A folder's own files, and those in folders that are named after a table."""
    names = []
    for entry in folder.iterdir():
        if not entry.name.startswith(".") and not entry.is_dir():
            names.append(entry.name)
        elif is_table_folder(entry.name):
            names += [f"{entry.name}/{name}" for name in Files(entry).names]
    return Files(folder, names)


def local(path: Path, columns: Mapping[str, str], labels_beside: bool) -> Source:
    if not path.is_dir():
        source = File(path, path.name)
        if labels_beside and not find_tables([path.name]).parts.get("labels"):
            names = [entry.name for entry in path.parent.glob("[lL][aA][bB][eE][lL][sS]*") if entry.is_file()]
            names += [f"labels/{name}" for name in Files(path.parent / "labels").names]
            labels = find_tables(names).parts.get("labels", [])
            others = [entry.name for entry in path.parent.glob("[!.]*") if entry != path and entry.name not in labels]
            source.beside = _in_order(path.parent, [*sample_sheets(Files(path.parent, others)), *labels])
        return source
    top = near_top(path)
    layout = find_tables(top.names)
    if not _has_articles(top, layout, columns):
        everything = Files(path)
        if not layout.parts.get("follows") or _has_dump(everything, columns):
            return Source(everything, path.name)
    # A corpus folder may hold anything else too, such as training runs; none of that is looked at.
    sheets = sample_sheets(top)
    used = {*layout.names(), *sheets, MANIFEST}
    notes = find_tables(top.without(sheets).names).notes
    for name in [name for name in top.names if name not in used and "/" not in name][:_MOST_SNIFFED]:
        if any(note.startswith(f"{name} ") for note in notes):
            continue
        if readers.is_dump(path / name, columns):
            notes.append(f"{name} is a platform's dump, and is not read beside tables. Keep dumps in their own folder")
        elif is_table_file(name) and (table := table_by_header(path / name)):
            notes.append(unread(name, table))
    return Source(top.without(set(top.names) - used), path.name, notes)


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


def _in_order(folder: Path, names: list[str]) -> Files | None:
    files = Files(folder, [])
    files.names = names
    return files if names else None


def labels_at(path: Path) -> Files:
    """A labels table that the caller names: one file, or a folder of parts."""
    if not path.is_dir():
        return OneFile(path, path.name)
    names = find_tables(f"labels/{name}" for name in Files(path).names).parts.get("labels", [])
    if files := _in_order(path, [name.removeprefix("labels/") for name in names]):
        return files
    raise InputError(f"{path} holds no table. Pass a file with the columns id and label.")


def read_labels(files: Files, draft: CorpusBuilder) -> None:
    for name in files.names:
        draft.put("labels", draft.open(files, name, draft.columns.wanted("labels")))


def _has_articles(files: Files, layout: Layout, columns: Mapping[str, str]) -> bool:
    return any(not readers.is_dump(files.path(name), columns) for name in layout.parts.get("articles", ())[:1])


def _has_dump(files: Files, columns: Mapping[str, str]) -> bool:
    names = sorted(files.names, key=lambda name: name.count("/"))
    return any(readers.is_dump(files.path(name), columns) for name in names[:_MOST_SNIFFED])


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


def _read_folder(files: Files, draft: CorpusBuilder, one_will_do: bool = False) -> None:
    columns = draft.columns.given
    home = _home(files)
    sheets = sample_sheets(files, home) if len(files.names) > 1 else []
    for name in sheets if draft.reads_labels else ():  # first, so that a plain labels table corrects them
        draft.put("labels", draft.open(files, name, draft.columns.wanted("labels")))
    files = files.without(sheets)
    layout = find_tables(files.names, home)
    if _has_articles(files, layout, columns):
        own.read(files, draft, home)
        return
    # Labels may lie beside anything. Other tables of ours may lie beside a dump, and add to what it has.
    tables = (
        layout.parts.items() if len(layout.parts) > ("labels" in layout.parts) and _has_dump(files, columns) else ()
    )
    beside = {table: names for table, names in tables if table != "articles"}
    beside |= {"labels": layout.parts.get("labels", [])}
    extra = Layout(
        {t: [n for n in names if not readers.is_dump(files.path(n), columns)] for t, names in beside.items()}
    )
    extra.unreadable = [(table, name) for table, name in layout.unreadable if table == "labels"]
    rest = files.without(extra.names())
    edges = [match.string for match in rest.find(r"[^/]*edge[^/]*")] if draft.edges else []
    if len(edges) == 1 and not own.recognises(rest):
        own.read_one_file(files, edges[0], draft)
    elif one_will_do and len(rest.names) == 1:
        readers.read_one_file(files.path(rest.names[0]), rest.names[0].rpartition("/")[2], draft)
    else:
        readers.read(rest, draft)
    own.read_tables(files, extra, draft)
