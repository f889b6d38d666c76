"""One reader for each layout. Each has `recognises(files)` and `read(files, draft)`."""

import re
from pathlib import Path

from audience_reg.data.ingest.draft import Draft
from audience_reg.data.ingest.files import Files
from audience_reg.data.ingest.table_files import ENDING
from audience_reg.data.readers import fakenewsnet, fakenewsnet_2017, fakenewsnet_index, fang, own, pheme, recovery
from audience_reg.errors import InputError

# A crawl often lies beside the index files that it was made from, and says more than they do.
_PUBLIC = [pheme, fang, fakenewsnet, fakenewsnet_2017, recovery, fakenewsnet_index]


def read(files: Files, draft: Draft) -> None:
    found = [reader for reader in _PUBLIC if reader.recognises(files)]
    if fakenewsnet in found and fakenewsnet_index in found:
        found.remove(fakenewsnet_index)
    if len(found) > 1:
        kinds = " and ".join(reader.__name__.rpartition(".")[2] for reader in found)
        raise InputError(f"{files.root} holds several data sets ({kinds}). Pass each on its own; convert joins them.")
    if not found and not own.recognises(files):
        seen = ", ".join(files.names[:5]) + (", ..." if len(files.names) > 5 else "") or "nothing"
        raise InputError(
            f"{files.root} is neither a corpus nor a data set that we know; it holds {seen}. "
            "A corpus needs articles.csv, articles.tsv, articles.jsonl or articles.parquet."
        )
    (found[0] if found else own).read(files, draft)


class _OneFile(Files):
    def __init__(self, path: Path, name: str) -> None:
        super().__init__(path, [name])

    def path(self, name: str) -> Path:
        return self.root


def read_one_file(path: Path, name: str, draft: Draft) -> None:
    """A file of a public set, or else a table of articles under any name."""
    files = _OneFile(path, name)
    if recovery.recognises(files) or fakenewsnet_index.recognises(files):
        read(files, draft)
    else:
        table = "follows" if re.fullmatch(f"follows{ENDING}", name, re.IGNORECASE) else "articles"
        draft.put(table, draft.open(files, name, draft.columns.wanted(table)))
