"""Our own format: a folder of tables, found by name."""

import posixpath
import re
from collections.abc import Iterator
from urllib.parse import unquote

from audience_reg.data.ingest.draft import CorpusBuilder
from audience_reg.data.ingest.edge_lists import from_edges
from audience_reg.data.ingest.files import Files, is_workbook
from audience_reg.data.ingest.layout import Layout, find_tables, stem
from audience_reg.data.ingest.table_files import ENDING
from audience_reg.data.ingest.tables import StagedTable
from audience_reg.data.ingest.workbooks import sheet_names
from audience_reg.data.schema import FORMAT_VERSION, MANIFEST, REQUIRED
from audience_reg.errors import InputError
from audience_reg.storage import check_version


def homes(files: Files) -> list[str]:
    """The folders that hold articles or follows, each as "" or with a slash at its end."""
    found = files.find(rf"(?:articles|follows)(?:[\W_\d][^/]*?)??(?:/.*)?{ENDING}")
    folders = sorted({match.string[: match.start() + bool(match.start())] for match in found})
    return [home for home in folders if {"articles", "follows"} & set(find_tables(files.names, home).parts)]


def recognises(files: Files) -> bool:
    return bool(homes(files))


def read(files: Files, draft: CorpusBuilder, home: str | None = None) -> None:
    found = homes(files) if home is None else [home]
    if len(found) > 1:
        listed = ", ".join(home.rstrip("/") or "." for home in found[:5])
        raise InputError(f"{files.root} holds several corpora ({listed}). Pass one of them.")
    manifest = found[0] + MANIFEST
    stored = manifest in files.names and _read_manifest(files, manifest, draft)
    if draft.articles == "links" and not stored:
        raise InputError(f"{files.root} is no platform's dump, so it has no links to read. Leave out --articles links.")
    read_tables(files, find_tables(files.names, found[0]), draft, found[0] if stored else None)


def read_tables(files: Files, layout: Layout, draft: CorpusBuilder, stored_in: str | None = None) -> None:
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
        stems: dict[str, str] = {}
        stored = f"{stored_in}{table}.parquet" if stored_in is not None and table != "labels" else None
        for name in sorted(names, key=lambda name: name != stored) if table != "labels" or draft.reads_labels else ():
            if name != stored and stems.setdefault(stem(name).casefold(), name) != name:
                both = f"{stems[stem(name).casefold()]} and {name}"
                raise InputError(f"{files.root} has two files for one table, {both}. Keep one, or number them.")
            if len(names) > 1 and not files.path(name).stat().st_size:
                continue  # a worker that had no rows to write
            for own_table, raw in open_part(files, name, table, draft):
                raw.stored = name == stored
                if not raw.stored and len(names) == 1 and not raw.first("true"):
                    draft.notes.append(f"{raw.name} has no rows")
                if _fits(raw, name, own_table, draft):
                    draft.put(own_table, raw)


def _fits(raw: StagedTable, name: str, table: str, draft: CorpusBuilder) -> bool:
    """False for a file such as "articles_notes.csv": no numbered part, and without the table's columns."""
    if re.fullmatch(rf"(?i){table}[\W_]+[^\d]+", stem(posixpath.basename(name))):
        try:
            draft.columns.locate(raw, table, ["text"] if table == "articles" else REQUIRED[table])
        except InputError as error:
            draft.notes.append(f"{name} is not read: {error}")
            return False
    return True


def open_part(files: Files, name: str, table: str, draft: CorpusBuilder) -> Iterator[tuple[str, StagedTable]]:
    """The table in a file. A workbook may have more, on sheets that are named after them."""
    path = files.path(name)
    titles = sheet_names(path, name) if table == "articles" and is_workbook(path) else []
    sheets = find_tables(f"{title}.csv" for title in titles if len(titles) > 1).parts
    for other, names in sheets.items():
        for title in names if other != "labels" or draft.reads_labels else ():
            yield other, draft.open(files, name, draft.columns.wanted(other), title.removesuffix(".csv"))
    if table not in sheets:
        wanted = draft.columns.wanted(table)
        edges = table == "follows"
        raw = from_edges(draft.db, path, name, wanted, draft.scratch) if edges else draft.open(files, name, wanted)
        for key, value in re.findall(r"(?<=/)([^/=]+)=([^/]*)(?=/)", name):  # Spark and pandas keep columns in paths
            raw.add_column(key, None if value == "__HIVE_DEFAULT_PARTITION__" else unquote(value))
        yield table, raw


def read_one_file(files: Files, name: str, draft: CorpusBuilder) -> None:
    """A table of articles under any name, or one of follows."""
    named = "follows" in find_tables([name]).parts
    for table, raw in open_part(files, name, "follows" if named or draft.edges else "articles", draft):
        draft.put(table, raw)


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
