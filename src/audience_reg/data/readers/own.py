"""Our own format: a folder of tables, found by name."""

import posixpath

from audience_reg.data.ingest.draft import Draft
from audience_reg.data.ingest.files import Files
from audience_reg.data.ingest.table_files import ENDING
from audience_reg.data.schema import COLUMNS, FORMAT_VERSION, MANIFEST
from audience_reg.errors import InputError
from audience_reg.storage import check_version


def recognises(files: Files) -> bool:
    return bool(files.find(f"(articles|follows){ENDING}"))


def members(files: Files) -> list[str]:
    """The files that are named like one of our tables, whatever their ending, and the manifest."""
    return [match.string for match in files.find(rf"({'|'.join(COLUMNS)})\.[^/]*|{MANIFEST}")]


def read(files: Files, draft: Draft) -> None:
    folders = sorted({posixpath.dirname(match.string) for match in files.find(f"(articles|follows){ENDING}")})
    if len(folders) > 1:
        raise InputError(f"{files.root} holds several corpora ({', '.join(folders[:5])}). Pass one of them.")
    beside = Files(files.root, [name for name in members(files) if posixpath.dirname(name) == folders[0]])
    for match in beside.find(MANIFEST):
        _read_manifest(files, match.string, draft)
    for table in COLUMNS:
        names = [match.string for match in beside.find(table + ENDING)]
        if len(names) > 1:
            raise InputError(f"{files.root} has two files for one table, {' and '.join(names)}. Keep one.")
        if names:
            draft.put(table, draft.open(files, names[0], draft.columns.wanted(table)))
        elif others := beside.find(rf"{table}\.(xlsx?|ods|txt|csv\.[^/]*|zip|arrow|feather|pkl)"):
            raise InputError(f"{others[0].string} is not in a format that we read. Save it as {table}.csv.")


def _read_manifest(files: Files, name: str, draft: Draft) -> None:
    manifest = files.json(name)
    if not isinstance(manifest, dict) or "format_version" not in manifest:
        return  # someone else's file of that name
    check_version(files.root, manifest["format_version"], FORMAT_VERSION)
    draft.stored = True
    draft.twitter_ids = manifest.get("twitter_ids") is True
    skipped = manifest.get("skipped", {})
    if not isinstance(skipped, dict) or not all(isinstance(count, int) for count in skipped.values()):
        raise InputError(f'{name}: "skipped" must map reasons to counts. Correct it, or remove the file.')
    draft.skipped.update(skipped)
